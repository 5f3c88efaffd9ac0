"""What :func:`driftbayes.models.drifting_softmax_gp` assumes, with its numbers read from its graph."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph.replace import graph_replace
from scipy.special import stdtrit

from driftbayes.models import drifting_softmax_gp, kernels

from ...graph.functions import as_numpy
from ...numerics.arrays import Array

_LEAP_SHARE = 0.1875  # of the particles, for each drift rate, leap upwards in case the stream has jumped
_LEAP_LENGTH = 5.0
_HIGH_SCORE = 3.0  # a step at this rate forgets nearly everything, so from here the leap is back down
_FALL = 3.0  # that leap's length, in scores: in one unit of time it about cancels the score
_FOR_EVER = 1e100  # a longer time could overflow, and would forget no more
_TEAM = 4  # particles that share a kernel, whose matrices cost more than all the rest of a step


class Particles(NamedTuple):
    """The model's hyperparameters, with particles along the first axis."""

    drift: Array
    level_drift: Array
    amplitude: Array
    relevance: Array
    parameters: Array


class Walk(NamedTuple):
    """One step of a class's latent function: noise is added, and the sum is damped."""

    value_variance: float  # in units of the kernel
    level_variance: float
    damping: float


class Prior:
    """The model's dynamics and kernel as NumPy functions. ``scores`` have shape (particles, scores)."""

    def __init__(self, form: kernels.KernelForm, drift: float | None, learn_kernel: bool) -> None:
        with pm.Model(model=None):  # keeps the declaration out of any model that the caller has open
            model = drifting_softmax_gp(
                [(np.zeros((2, form.n_features)), [0, 1])],
                form.kernel(),
                drift=drift,
                learn_kernel=learn_kernel,
            )
        self.form, self.drift, self.learn_kernel = form, drift, learn_kernel
        self.level_sd, self._ceiling, unit, self._nugget = (
            float(model[name].get_value()) for name in ("level_sd", "ceiling", "kernel_unit", "nugget")
        )
        names = model.coords.get("hyperparameter", ())
        self.is_rate = np.isin(names, ["drift", "level_drift"])
        self._memory, self._tail_df = (
            model[name].get_value() if names else np.empty(0) for name in ("memory", "tail_df")
        )
        # Each step's hyperparameters depend on its own scores alone, so particles can stand in for time.
        scores = pt.dmatrix("scores")
        outputs = [model[name] for name in Particles._fields if name in model.named_vars]
        if names:
            outputs = graph_replace(outputs, {model["score"]: scores})
        else:  # nothing is unknown
            outputs = [pt.constant(output.eval(mode="FAST_COMPILE")) for output in outputs]
        self._decode = as_numpy([scores], outputs)
        shape, rows, points = (pt.dvector(), pt.dvector()), pt.dmatrix(), pt.dmatrix()
        covariance = form.covariance(np.float64(unit), *shape, np.arange(form.n_features))
        self._among = as_numpy([*shape, points], [pt.cast(covariance(points), "float64")])
        self._between = as_numpy([*shape, rows, points], [pt.cast(covariance(rows, points), "float64")])

    @classmethod
    def of(cls, form: kernels.KernelForm, drift: float | None, learn_kernel: bool) -> "Prior":
        """Return the prior, shared with recent classifiers that have the same one."""
        if form.key is None:
            return cls(form, drift, learn_kernel)
        return _shared(json.dumps(form.tree), form.n_features, drift, learn_kernel)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prior.of, (self.form, self.drift, self.learn_kernel)

    def decode(self, scores: Array) -> Particles:
        """Return the hyperparameters that the scores stand for."""
        values = self._decode(scores)
        return Particles._make(values if self.form.parameters else [*values, np.empty((len(scores), 0))])

    def draw(self, particles: int, rng: np.random.Generator) -> Array:
        """Draw the first step's scores, or any step's innovations, as a Latin hypercube."""
        return stdtrit(self._tail_df, _latin_hypercube(particles, len(self._tail_df), rng))

    def move(self, scores: Array, dt: float, innovations: Array) -> Array:
        """Return the scores ``dt`` later."""
        kept = np.exp(-dt / self._memory)
        return kept * scores + np.sqrt(1 - kept**2) * innovations

    def walks(self, scores: Array, dt: float) -> list[Walk]:
        """Return each particle's step of the latent functions, over ``dt``."""
        particles = self.decode(scores)
        value, level = np.square([particles.drift, particles.level_drift]) * min(dt, _FOR_EVER)
        return list(map(Walk, value, level, (1 + (value + level) / self._ceiling**2) ** -0.5))

    def first_walks(self, scores: Array) -> list[Walk]:
        """Return each particle's step from zero to the first batch's latent functions."""
        return [Walk(amplitude**2, self.level_sd**2, 1.0) for amplitude in self.decode(scores).amplitude]

    def propose(self, scores: Array, rng: np.random.Generator, *, leap: bool) -> tuple[Array, Array]:
        """Draw a step's innovations, and the log weights that make them draws from the prior.

        A few particles with one kernel take one step together. That correlates them, but leaves each one's
        distribution as it was. With ``leap``, the chance that the drift rates jump, or fall back, is
        overstated.
        """
        particles = len(scores)
        teams = [
            len(team)
            for group in self.same_kernel(scores)
            for team in np.array_split(group, max(len(group) // _TEAM, 1))
        ]
        shared = self.draw(len(teams), rng).repeat(teams, axis=0)
        innovations = np.where(self.is_rate, self.draw(particles, rng), shared)
        if not leap:
            return innovations, np.zeros(particles)
        # Both parts of the mixture are stratified, so some particle always leaps far.
        df, stay = self._tail_df[self.is_rate], 1 - _LEAP_SHARE
        uniform = _latin_hypercube(particles, len(df), rng)
        leaping = uniform > stay
        quantile = np.where(leaping, 1 - (uniform - stay) / (2 * _LEAP_SHARE), uniform / stay)
        rates = scores[:, self.is_rate]
        length = np.where(rates > _HIGH_SCORE, -_FALL * rates, _LEAP_LENGTH)
        steps = innovations[:, self.is_rate] = stdtrit(df, quantile) * np.where(leaping, length, 1.0)
        stretched = ((df + steps**2) / (df + (steps / length) ** 2)) ** ((df + 1) / 2) / np.abs(length)
        return innovations, -np.log(stay + _LEAP_SHARE * 2 * (steps / length > 0) * stretched).sum(axis=1)

    def same_kernel(self, scores: Array) -> list[NDArray[np.int64]]:
        """Split the particles' positions into runs that differ in their drift rates at most."""
        changes = np.diff(scores[:, ~self.is_rate], axis=0).any(axis=1)
        return np.split(np.arange(len(scores)), np.flatnonzero(changes) + 1)

    def kernel(self, particles: Particles, index: int) -> "Kernel":
        """Return one particle's kernel."""
        shape = particles.relevance[index], particles.parameters[index]

        def among(points: Array) -> Array:
            (matrix,) = self._among(*shape, points)
            return matrix + (self._nugget * matrix.trace() / len(points) + 1e-100) * np.eye(len(points))

        return Kernel(among, lambda X, points: self._between(*shape, X, points)[0])


class Kernel(NamedTuple):
    """A kernel at fixed hyperparameters."""

    among: Callable[[Array], Array]  # the covariance of the values at inducing points, with the nugget
    between: Callable[[Array, Array], Array]  # of shape (rows, points)


def _latin_hypercube(rows: int, columns: int, rng: np.random.Generator) -> Array:
    strata = rng.permuted(np.tile(np.arange(rows)[:, None], columns), axis=0)
    return (strata + rng.uniform(1e-9, 1.0, strata.shape)) / rows


@lru_cache(maxsize=32)
def _shared(tree: str, n_features: int, drift: float | None, learn_kernel: bool) -> Prior:
    return Prior(kernels.KernelForm(json.loads(tree), n_features), drift, learn_kernel)
