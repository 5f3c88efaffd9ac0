"""What :func:`driftbayes.models.drifting_softmax_gp` assumes, taken from its graph so that it is stated once."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from scipy.special import stdtrit

from driftbayes.models import drifting_softmax_gp, kernels

from ..gp.covariance import interpret
from ..gp.softmax import Array
from .evaluation import as_numpy

_LEAP_SHARE = 0.25  # of the particles, whose drift rates take a long step, in case the stream has jumped
_LEAP_LENGTH = 5.0


class Particles(NamedTuple):
    """The model's hyperparameters, with particles along the first axis."""

    drift: Array
    level_drift: Array
    amplitude: Array
    relevance: Array
    parameters: Array


class Prior:
    """The model's hyperparameters and kernel as NumPy functions. ``scores`` have shape (particles, scores)."""

    def __init__(self, form: kernels.KernelForm, drift: float | None, learn_kernel: bool) -> None:
        with pm.Model(model=None):  # keeps the declaration out of any model that the caller has open
            model = drifting_softmax_gp(
                [(np.zeros((2, form.n_features)), [0, 1])],
                form.kernel(),
                drift=drift,
                learn_kernel=learn_kernel,
            )
        self.form, self.drift, self.learn_kernel = form, drift, learn_kernel
        self.level_sd, unit, self._nugget = (
            float(model[name].get_value()) for name in ("level_sd", "kernel_unit", "nugget")
        )
        names = model.coords.get("hyperparameter", ())
        self.is_rate = np.isin(names, ["drift", "level_drift"])
        self._memory, self._tail_df = (
            model[name].get_value() if names else np.empty(0) for name in ("memory", "tail_df")
        )
        # Each step's hyperparameters depend on its own scores alone, so particles can stand in for time.
        scores = pt.dmatrix("scores")
        outputs = [model[name] for name in Particles._fields if name in model.named_vars]
        self._decode = interpret(
            [scores], graph_replace(outputs, {model["score"]: scores}) if names else outputs
        )
        shape, rows, points = [pt.dvector(), pt.dvector()], pt.dmatrix(), pt.dmatrix()
        covariance = form.covariance(np.float64(unit), *shape, np.arange(form.n_features))
        self._among = as_numpy([*shape, points], pt.cast(covariance(points), "float64"))
        self._between = as_numpy([*shape, rows, points], pt.cast(covariance(rows, points), "float64"))

    @classmethod
    def of(cls, form: kernels.KernelForm, drift: float | None, learn_kernel: bool) -> "Prior":
        """Return the prior, shared with recent classifiers that have the same one."""
        if form.key is None:
            return cls(form, drift, learn_kernel)
        return _shared(_Keyed(form), drift, learn_kernel)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prior.of, (self.form, self.drift, self.learn_kernel)

    def decode(self, scores: Array) -> Particles:
        """Return the hyperparameters that the scores stand for."""
        values = self._decode(scores)
        return Particles(*values) if self.form.parameters else Particles(*values, np.empty((len(scores), 0)))

    def draw(self, particles: int, rng: np.random.Generator) -> Array:
        """Draw the first step's scores, or any step's innovations, as a Latin hypercube."""
        strata = rng.permuted(np.tile(np.arange(particles)[:, None], len(self._tail_df)), axis=0)
        return stdtrit(self._tail_df, (strata + rng.uniform(1e-9, 1.0, strata.shape)) / particles)

    def move(self, scores: Array, dt: float, innovations: Array) -> Array:
        """Return the scores ``dt`` later."""
        kept = np.exp(-dt / self._memory)
        return kept * scores + np.sqrt(1 - kept**2) * innovations

    def propose(self, particles: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw innovations that overstate the chance of a jump, and the log weights that correct for it."""
        innovations = self.draw(particles, rng)
        leaping = (rng.permutation(particles) + rng.random()) < _LEAP_SHARE * particles
        innovations[np.ix_(leaping, self.is_rate)] *= _LEAP_LENGTH
        squares, df = np.square(innovations[:, self.is_rate]), self._tail_df[self.is_rate]
        leap_odds = ((df + squares) / (df + squares / _LEAP_LENGTH**2)) ** ((df + 1) / 2) / _LEAP_LENGTH
        return innovations, -np.log(1 - _LEAP_SHARE + _LEAP_SHARE * leap_odds.prod(axis=1))

    def kernel(self, particles: Particles, index: int) -> "Kernel":
        """Return one particle's kernel."""
        shape = particles.relevance[index], particles.parameters[index]

        def among(points: Array) -> Array:
            matrix = self._among(*shape, points)
            return matrix + (self._nugget * matrix.trace() / len(points) + 1e-100) * np.eye(len(points))

        return Kernel(among, partial(self._between, *shape))


class Kernel(NamedTuple):
    """A kernel at fixed hyperparameters."""

    among: Callable[[Array], Array]  # the covariance of the values at inducing points, with the nugget
    between: Callable[[Array, Array], Array]  # of shape (rows, points)


class _Keyed:
    def __init__(self, form: kernels.KernelForm) -> None:
        self.form, self._key = form, (form.key, form.n_features)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return self._key == other._key


@lru_cache(maxsize=32)
def _shared(entry: _Keyed, drift: float | None, learn_kernel: bool) -> Prior:
    return Prior(entry.form, drift, learn_kernel)
