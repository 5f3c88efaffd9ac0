"""The likelihood terms of a model, with missing values left out in place of being imputed."""

import warnings
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.transforms import _default_transform
from pymc.logprob import conditional_logp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.subtensor import AdvancedSubtensor

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.nodes import Variable, is_draw, is_tensor, substitute

NO_DENSITY = (NotImplementedError, RuntimeError, ValueError, UserWarning)
"""The ways in which PyMC says that it cannot derive one."""


@dataclass(frozen=True)
class Observation:
    """An observed variable as the user declared it, before PyMC split it around any missing values."""

    name: str
    distribution: Variable
    values: NDArray[np.float64]  # NaN where missing
    holder: Variable  # the constant or pm.Data that holds the values
    parts: tuple[Variable, ...]  # the model's variables that stand for it


def find_observations(model: Any) -> list[Observation]:
    """Return the model's observed variables."""
    concrete, found = Concrete(), []
    for observed in model.observed_RVs:
        holder = model.rvs_to_values[observed]
        values = np.asarray(concrete.value(holder), dtype=float)
        name = observed.name.removesuffix("_observed")
        imputed = model.named_vars.get(f"{name}_unobserved")
        if name == observed.name or imputed is None:
            found.append(Observation(observed.name, observed, values, holder, (observed,)))
            continue
        joined = model.named_vars[name]
        scatter = next(v.owner for v in ancestors([joined]) if v.owner and observed in v.owner.inputs[1:2])
        whole = np.full(concrete.shape(joined), np.nan)
        whole[tuple(concrete.value(index) for index in scatter.inputs[2:])] = values
        distribution = _undo_masking(observed, whole.shape)
        found.append(Observation(name, distribution, whole, holder, (observed, imputed, joined)))
    return found


def _undo_masking(observed: Variable, shape: tuple[int, ...]) -> Variable:
    node = observed.owner
    if isinstance(node.op, PartialObservedRV):
        return node.inputs[0]
    parameters = [
        parameter.owner.inputs[0]
        if parameter.owner and isinstance(parameter.owner.op, AdvancedSubtensor)
        else parameter
        for parameter in node.op.dist_params(node)
    ]
    unsized = node.op.make_node(node.inputs[0], None, *parameters).default_output()
    if Concrete().shape(unsized) == shape:  # with no length written in, the model can be cut short
        return unsized
    size = pt.as_tensor(shape[: len(shape) - node.op.ndim_supp])
    return node.op.make_node(node.inputs[0], size, *parameters).default_output()


def log_densities(values: dict[Variable, Variable], given: Iterable[Variable]) -> list[Variable]:
    """Return the log density of each key at its value, treating the variables ``given`` as known.

    PyMC copies and rewrites the graph that it is handed, so ``given`` is hidden from it and then put back.
    """
    given = set(given) - set(values)
    hidden = {v: v.type() for v in ancestors(list(values), blockers=given) if v in given}
    points = [value.type() for value in values.values()]
    variables = substitute(list(values), hidden)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Random variables detected")
        terms = conditional_logp(dict(zip(variables, points, strict=True)))
    restored = {stand_in: variable for variable, stand_in in hidden.items()}
    restored |= dict(zip(points, values.values(), strict=True))
    return substitute([terms[point] for point in points], restored)


def may_hold_time(op: Any) -> bool:
    """Whether ``op`` is a composite whose loops may run over time. An LKJ prior's run over its matrix."""
    return isinstance(op, OpFromGraph) and type(op).__module__ != pm.MvNormal.__module__


def is_recursive(distribution: Variable) -> bool:
    """Whether each entry of a draw is made from the entries before it."""
    op = distribution.owner.op
    inner = [node.op for node in op.fgraph.toposort()] if may_hold_time(op) else []
    loops = [part.info for part in inner if isinstance(part, Scan) and not part.info.as_while]
    return any(isinstance(part, CumOp) for part in inner) or any(x.n_mit_sot + x.n_sit_sot for x in loops)


def restricting_transforms(model: Any) -> dict[Variable, Any]:
    """Return the transforms other than a distribution's own. In PyMC they rule out what they cannot reach."""

    def identity(transform: Any) -> Any:
        return type(transform), getattr(getattr(transform, "args_fn", None), "__code__", None)

    return {
        variable: transform
        for variable in model.free_RVs
        if (transform := model.rvs_to_transforms.get(variable)) is not None
        and identity(transform) != identity(_default_transform(variable.owner.op, variable))
    }


def parameters_of(distribution: Variable, named: Container[Variable]) -> list[Variable]:
    """Return what a distribution is conditional on: its parameters, and those of its unnamed components."""
    found = []
    for parent in filter(is_tensor, distribution.owner.inputs):
        if parent not in named and is_draw(parent):
            found += parameters_of(parent, named)
        elif Concrete().is_random(parent):
            found.append(parent)
    return found


def likelihood_term(observation: Observation, value: Variable, named: Container[Variable]) -> Variable:
    """Return the log density of each entry of ``value``, a float tensor, with 0 where it is NaN."""
    distribution, missing = observation.distribution, pt.isnan(value)
    given = parameters_of(distribution, named)

    def density(variable: Variable, at: Variable) -> Variable:
        try:
            return log_densities({variable: at.astype(variable.dtype)}, given)[0]
        except (NotImplementedError, RuntimeError, UserWarning) as error:
            raise UnfilterableModelError(
                f"Cannot filter {observation.name!r}: PyMC finds no log density for it. "
                "Give it a logp, or observe it with noise."
            ) from error

    if is_recursive(distribution):
        return density(distribution, value)

    if isinstance(distribution.owner.op, MvNormalRV):
        # A missing entry becomes an independent standard normal at its mean, which is then divided out.
        mean, covariance = distribution.owner.op.dist_params(distribution.owner)
        marginal = pm.MvNormal.dist(mean, set_apart(missing, covariance))
        term = density(marginal, pt.switch(missing, mean, value))
        return term + missing.sum(axis=-1) * (np.log(2 * np.pi) / 2)

    if isinstance(distribution.owner.op, pm.MvStudentT.rv_type):
        return _student_t_marginal(value, *distribution.owner.op.dist_params(distribution.owner))

    # A term that is switched off must still be finite, or its gradient would be NaN and not 0.
    seen = observation.values[~np.isnan(observation.values)]
    filler = seen[0] if seen.size else 1.0
    support = tuple(range(value.ndim - (distribution.owner.op.ndim_supp or 0), value.ndim))
    absent = missing.all(axis=support, keepdims=True) if support else missing
    term = density(distribution, pt.switch(absent, filler, value))
    if term.ndim < value.ndim - len(support):  # a hand-written density that sums over its last axes
        absent = missing.all(axis=tuple(range(term.ndim, value.ndim)), keepdims=True)
        term = density(distribution, pt.switch(absent, filler, value))
    return pt.switch(absent.dimshuffle(*range(term.ndim)), 0.0, term)


def set_apart(missing: Variable, covariance: Variable) -> Variable:
    """Give the missing entries the rows and columns of the identity matrix."""
    return pt.switch(missing[..., None] | missing[..., None, :], pt.eye(covariance.shape[-1]), covariance)


def _student_t_marginal(value: Variable, freedom: Variable, mean: Variable, scale: Variable) -> Variable:
    """The entries that are present are Student-t too, with their own block of the scale matrix."""
    missing = pt.isnan(value)
    root, count = pt.linalg.cholesky(set_apart(missing, scale)), pt.switch(missing, 0.0, 1.0).sum(axis=-1)
    white = pt.linalg.solve_triangular(root, pt.switch(missing, mean, value) - mean, lower=True, b_ndim=1)
    freedom = freedom.astype("float64")
    return (
        pt.gammaln((freedom + count) / 2)
        - pt.gammaln(freedom / 2)
        - count * pt.log(freedom * np.pi) / 2
        - pt.log(pt.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)
        - (freedom + count) / 2 * pt.log1p((white**2).sum(axis=-1) / freedom)
    )
