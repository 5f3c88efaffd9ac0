"""A PyMC model's joint density over its unconstrained values, for many points at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import compile as compile_graph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from ..errors import UnfilterableModelError
from ..graph.interpreter import Plan
from ..graph.nodes import Variable, is_tensor, stabilised, substitute
from ..graph.recorder import Recorder
from ..graph.recording import Recording
from ..graph.sweeps import Sweeps
from ..numerics.arrays import Array
from ..state_space.distributions import has_atoms

MOST_UNKNOWNS = 50_000
_IMPROPER = {"flat", "half_flat", "icar"}
_ONE = np.ones(1)


class JointDensity:
    """The density that NUTS would sample, with PyMC's transforms. Points are of shape (size, particles).

    The data are read once, so later changes to the model have no effect. A missing observation that nothing
    else reads is integrated out.

    Raises
    ------
    UnfilterableModelError
        If the model has a discrete unknown, no density, or too many unknowns.
    """

    def __init__(self, model: Any, threads: int = 1) -> None:
        self._threads = threads
        missing = unread_missing_values(model)
        self._free = [rv for rv in model.free_RVs if rv not in missing]
        self._values = [model.rvs_to_values[rv] for rv in self._free]
        self._transforms = [model.rvs_to_transforms[rv] for rv in self._free]
        self._observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self.names = [rv.name for rv in self._free]
        """The free variables that a point holds."""
        self.is_proper = not any(getattr(rv.owner.op, "name", "") in _IMPROPER for rv in self._free)
        if not self._free:
            raise UnfilterableModelError("The model has no free variable.")
        if discrete := discrete_unknowns(model):
            raise UnfilterableModelError(f"{discrete[0]!r} is discrete, or partly so, and has no gradient.")

        constrained = model.replace_rvs_by_values(self._free)
        (log_density,) = stabilised([_log_density(model, missing)])
        if any(isinstance(x.type, RandomType) for x in ancestors([log_density])):
            raise UnfilterableModelError("The model's density is random, as with minibatches or a simulator.")
        initial = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=model.rvs_to_initial_values,
            return_transformed=True,
        )
        initial = [x for rv, x in zip(model.free_RVs, initial, strict=True) if rv not in missing]
        self._constrained, self._data = constrained, data_of([log_density, *initial, *self._free])
        starts = [x[..., 0] for x in self._evaluate({}, initial, 1)]
        self._shapes = [x.shape for x in starts]
        self.initial = np.concatenate([np.empty(0), *(x.ravel() for x in starts)])
        """The point at which PyMC would start."""
        self.size = len(self.initial)
        if self.size > MOST_UNKNOWNS:
            raise UnfilterableModelError(
                f"The model has {self.size:,} unknowns, and the limit is {MOST_UNKNOWNS:,}."
            )
        self._sweeps = self._recorded(log_density) or self._compiled(log_density)
        self.cost = self._sweeps.cost
        """A rough count of the arithmetic for one point."""

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """Return the log density of each point, and its gradient."""
        values, gradient = self._sweeps.gradient(points, _ONE, self._threads)
        return values[0], gradient

    def constrain(self, points: Array) -> dict[str, Array]:
        """Return the free variables as declared, with the particles on a last axis."""
        given = dict(zip(self._values, self._split(points), strict=True))
        return dict(zip(self.names, self._evaluate(given, self._constrained, points.shape[1]), strict=True))

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        """Return the points of the free variables' ``values``. They are not finite outside the support."""
        inputs = {rv: rv.type() for rv in self._free}
        forward = [
            rv if transform is None else transform.forward(rv, *rv.owner.inputs)
            for rv, transform in zip(self._free, self._transforms, strict=True)
        ]
        given = {x: values[rv.name] for rv, x in inputs.items()}
        count = values[self.names[0]].shape[-1]
        results = self._evaluate(given, substitute(forward, inputs | self._observed), count)
        return np.concatenate([x.reshape(-1, count) for x in results], dtype=float)

    def name_of(self, coordinate: int) -> str:
        """Return the variable that a coordinate of a point belongs to."""
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])
        return self.names[int(np.searchsorted(ends, coordinate, side="right"))]

    def _evaluate(self, given: Mapping[Variable, Array], outputs: Sequence[Variable], n: int) -> list[Array]:
        with np.errstate(all="ignore"):
            return Plan(list(given), list(self._data), outputs).run(
                [*given.values(), *self._data.values()], n
            )

    def _split(self, points: Array) -> list[Array]:
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])
        parts = np.split(points, ends[:-1]) if self._shapes else []
        return [x.reshape(*shape, points.shape[1]) for x, shape in zip(parts, self._shapes, strict=True)]

    def _recorded(self, log_density: Variable) -> Sweeps | None:
        tape = Recording()
        inputs = {x: tape.input(shape) for x, shape in zip(self._values, self._shapes, strict=True)}
        try:
            return Sweeps(tape, Recorder(tape, [log_density])(inputs))
        except NotImplementedError:
            return None

    def _compiled(self, log_density: Variable) -> "_OneAtATime":
        point = pt.dvector("point")
        ends = np.cumsum([0, *(math.prod(shape) for shape in self._shapes)])
        inputs = {
            x: pt.specify_shape(point[low:high].reshape(shape), shape).astype(x.dtype)
            for x, shape, low, high in zip(self._values, self._shapes, ends, ends[1:], strict=False)
        }
        frozen = {leaf: pytensor.shared(value, shape=leaf.type.shape) for leaf, value in self._data.items()}
        (log_density,) = substitute([log_density], inputs | frozen)
        try:
            gradient = pt.grad(log_density, point)
        except (NotImplementedError, pytensor.gradient.NullTypeGradError) as error:
            raise UnfilterableModelError(f"The model's density has no gradient: {error}") from error
        return _OneAtATime(compile_graph([point], [log_density, gradient]))


class _OneAtATime:
    """PyTensor's own compiled gradient, for a graph that is too large to record or has other operations."""

    cost = 2**22

    def __init__(self, function: Any) -> None:
        self._function = function

    def gradient(self, points: Array, weights: Array, threads: int) -> tuple[Array, Array]:
        values, gradient = np.full((1, points.shape[1]), -math.inf), np.zeros(points.shape)
        for k in np.flatnonzero(np.isfinite(points).all(axis=0)):
            try:
                values[0, k], gradient[:, k] = self._function(np.ascontiguousarray(points[:, k]))
            except np.linalg.LinAlgError:
                continue
        return values, gradient


def data_of(graphs: Sequence[Variable]) -> dict[Variable, Array]:
    """Return a copy of each shared array that the graphs read."""
    leaves = (leaf for leaf in ancestors(graphs) if isinstance(leaf, SharedVariable) and is_tensor(leaf))
    return {leaf: leaf.get_value() for leaf in leaves}


def unread_missing_values(model: Any) -> list[Variable]:
    """Return the variables that PyMC made for missing observations, where no density reads them."""
    parents = [x for rv in model.basic_RVs for x in rv.owner.inputs]
    read = set(ancestors([*parents, *model.potentials]))
    joint = {rv.owner for rv in model.observed_RVs}  # a vector that is partly observed has one density
    observed = {rv.name.removesuffix("_observed") + "_unobserved" for rv in model.observed_RVs}
    return [rv for rv in model.free_RVs if rv.name in observed and rv not in read and rv.owner not in joint]


def discrete_unknowns(model: Any) -> list[str]:
    """Return the names of the free variables that bar gradient moves."""
    missing = unread_missing_values(model)
    unknowns = [rv for rv in model.free_RVs if rv not in missing]
    return [rv.name for rv in unknowns if not rv.dtype.startswith("float") or has_atoms(rv)]


def _log_density(model: Any, missing: list[Variable]) -> Variable:
    parts = [x for x in (*model.basic_RVs, *model.potentials) if x not in missing]
    try:
        total = pt.add(0.0, *(term.sum(dtype="float64") for term in model.logp(parts, sum=False)))
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise UnfilterableModelError(f"PyMC finds no density for the model: {error}") from error
    return total
