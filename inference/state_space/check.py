"""Confirm that the derived steps are the model: by its log densities, or failing those by its draws."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.math import Sum
from scipy import stats

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.interpreter import Plan
from ..graph.nodes import Variable, is_real, is_tensor, substitute
from ..numerics.arrays import Array
from .observations import NO_DENSITY, log_densities, parameters_of
from .stage import Stage
from .steps import UnrolledModel
from .terms import Term

NOISE_SCALES = np.array([1.0, 0.3, 0.1, 0.01, 0.001])
"""A vague prior makes paths overflow, and two infinities agree for no good reason, so some paths are tame."""

AUDITED_STEPS = 200
"""Steps all look alike after the first few, so a longer model is checked on this many."""

_SIMULATED_STEPS = 20
_WIDE = 200  # rows of a state, past which only the stage that repeats is worth compiling for a check
_FALSE_ALARM_RATE = 1e-9
_TOLERANCE = 1e-6
_LOOSE_TOLERANCE = 1e-3  # well above the rounding of single precision


class _Beginning(Concrete):
    """A long model whose later values are NaN: sums over time pass over those, and checks over all times."""

    def __init__(self, given: Mapping[Variable, Any], steps: int, audited: int) -> None:
        super().__init__(given, iterations=2 * audited)
        self._long = steps - audited // 2

    def _compute(self, variable: Variable) -> Any:
        node = variable.owner
        if node is not None and isinstance(node.op, CheckParameterValue):
            return self.value(node.inputs[0])
        if node is not None and isinstance(node.op, Sum):
            values = self.value(node.inputs[0])
            axes = range(values.ndim) if node.op.axis is None else node.op.axis
            if any(values.shape[axis] >= self._long for axis in axes):
                return np.nansum(values, axis=tuple(axes))
        return super()._compute(variable)


def check_densities(unrolled: UnrolledModel, points: dict[str, Array], by_step: dict[str, Array]) -> None:
    """Score simulated paths by the model's own densities, and compare each variable's ``by_step``."""
    model, steps, audited = unrolled.model, unrolled.axes.steps, len(next(iter(by_step.values())))
    priors = _priors(unrolled, points, by_step, audited)
    is_single = any(v.dtype == "float32" for v in (*model.basic_RVs, *model.data_vars))
    tolerance = _LOOSE_TOLERANCE if is_single else _TOLERANCE
    data = {}
    for term in unrolled.terms:
        if term.recursive:
            data[term.value] = term.value.get_value()
            np.moveaxis(data[term.value], term.axis, 0)[audited:] = np.nan

    def scores(path: int, nudge: float) -> dict[str, Array]:
        given = dict(data)
        for name, values in points.items():
            variable, value = model[name], values[..., path]
            known = value * nudge if is_real(variable) else np.nan_to_num(value).astype(variable.dtype)
            given[variable] = np.asarray(known)
        whole = Concrete(given) if audited == steps else _Beginning(given, steps, audited)
        found = {term.name: _by_step(term, whole, steps)[:audited] for term in unrolled.terms}
        for name, prior in priors.items():
            entries, drawn = whole.value(prior), ~np.isnan(points[name][..., path])
            found[name] = np.atleast_1d(entries.sum(where=drawn if entries.shape == drawn.shape else True))
        return found

    for path in range(len(NOISE_SCALES)):
        drawn = {name: values[..., path] for name, values in points.items()}
        if any(
            np.isinf(v).any() or np.isnan(v).sum() > np.isnan(points[n]).all(-1).sum()
            for n, v in drawn.items()
        ):
            continue
        with np.errstate(all="ignore"):
            own = scores(path, 1.0)
            stepwise = {name: by_step[name][:, path] for name in own}
            stepwise = {
                name: x if len(own[name]) > 1 else x.sum(keepdims=True) for name, x in stepwise.items()
            }
            if any(_differs(stepwise[name], own[name], tolerance).any() for name in own):
                # In a chaotic model rounding alone separates the two, as it does two copies of the model.
                nudged = [scores(path, 1 + sign * 1e-13) for sign in (-1, 1)]
                for name in own:
                    unsteady = _differs(nudged[0][name], own[name], 1e-9) | _differs(
                        nudged[1][name], own[name], 1e-9
                    )
                    steady = ~np.logical_or.accumulate(unsteady)
                    _compare(name, stepwise[name][steady], own[name][steady], tolerance)


def _priors(
    unrolled: UnrolledModel, points: dict[str, Array], by_step: dict[str, Array], audited: int
) -> dict[str, Variable]:
    named, priors = set(unrolled.model.named_vars.values()), {}
    for variable in unrolled.free:
        name, is_long = variable.name, audited < unrolled.axes.steps
        if name not in by_step or name in unrolled.without_density:
            continue
        if not is_long and np.isnan(points[name]).all(axis=-1).any():
            raise UnfilterableModelError(
                f"Cannot filter {name!r}: some of its entries belong to no step, or are never finite. "
                "Give it one entry for each step that uses it, and check its parameters."
            )
        try:
            (prior,) = log_densities({variable: variable}, parameters_of(variable, named))
        except NO_DENSITY:
            unrolled.without_density.add(name)
            continue
        if is_long and not variable.dtype.startswith("float") and prior.ndim < variable.ndim:
            unrolled.without_density.add(name)  # whole numbers have no NaN to mark the later steps
        else:
            priors[name] = prior
    return priors


def _by_step(term: Term, whole: Concrete, steps: int) -> Array:
    own = whole.value(term.density)
    if term.clock is None or term.recursive:
        incomplete = (
            term.observation is not None and term.recursive and np.isnan(term.observation.values).any()
        )
        return np.atleast_1d(np.nan if incomplete else np.nansum(own) if term.recursive else own.sum())
    entries = own.sum(axis=tuple(axis for axis in range(own.ndim) if axis != term.axis))
    return np.bincount(term.steps(whole), entries, steps)


def _differs(found: Array, own: Array, tolerance: float) -> Array:
    # Where a parameter is invalid PyMC makes every time -inf, and rounding alone separates huge values.
    return (np.abs(own) < 1e12) & (found != -np.inf) & ~np.isclose(found, own, rtol=tolerance, atol=tolerance)


def _compare(name: str, stepwise: Array, own: Array, tolerance: float) -> None:
    if (wrong := _differs(stepwise, own, tolerance)).any():
        raise UnfilterableModelError(
            f"Cannot filter {name!r}: its one-step log densities add up to "
            f"{stepwise[wrong].sum():.8g} where the "
            f"model gives {own[wrong].sum():.8g}. So it mixes values from different times, or has a "
            "logp that is not the density of its draws. Use only each step's present and past."
        )


def check_compiled(steps: Sequence[tuple[Stage, Array]], states: Sequence[Array]) -> None:
    """Compare the compiled likelihood and transition with the interpreter's, along the audited paths.

    Rounding may part the two on a wild path, so they are taken to differ only where they do on every one.
    """
    rng = np.random.default_rng(0)
    for step, ((stage, segment), state) in enumerate(zip(steps, states, strict=True)):
        if stage.width > _WIDE and stage is not steps[-1][0]:
            continue
        pairs = {
            "likelihood": (stage.log_likelihood(state, segment), stage.interpreted_likelihood(state, segment))
        }
        if 0 < step <= _SIMULATED_STEPS and not stage.transition.draws:
            noise = rng.standard_normal((stage.transition_noise, state.shape[1]))
            (interpreted,) = stage.transition(states[step - 1], noise, *stage.arguments(segment))
            pairs["state"] = stage.evaluate(stage.transition, segment, states[step - 1], noise), interpreted
        for name, (compiled, interpreted) in pairs.items():
            if _differs(compiled, interpreted, _LOOSE_TOLERANCE).all(axis=-1).any():
                raise UnfilterableModelError(
                    f"Cannot filter the model: at step {step} its compiled {name} differs from PyTensor's. "
                    "Look for an operation that turns on the last digit of a number, or on an overflow."
                )


def check_forward_draws(unrolled: UnrolledModel, simulate: Callable[[int, int], dict[str, Array]]) -> None:
    """Compare each path that has no density with draws from the model's own graph, at the same parameters.

    Distributions are compared, and not single paths, so chaos does no harm.
    """
    variables = [variable for variable in unrolled.free if variable.name in unrolled.without_density]
    if not variables:
        return
    count = int(np.clip(10**7 // max(np.prod(unrolled.axes.concrete.shape(v)) for v in variables), 100, 2000))
    stepwise = simulate(count, _SIMULATED_STEPS)
    statics = {variable: variable.type() for variable in unrolled.unroller.statics}
    outputs = substitute(variables, statics)
    data = [v for v in ancestors(outputs) if isinstance(v, SharedVariable) and is_tensor(v)]
    plan = Plan(
        [], [*statics.values(), *data], outputs, iterations=2 * _SIMULATED_STEPS + len(unrolled.steps)
    )
    given = [stepwise[variable.name][..., 0].astype(variable.dtype) for variable in statics]
    with np.errstate(all="ignore"):
        own = plan.run([*given, *(shared.get_value() for shared in data)], count, seed=1)
    for variable, theirs in zip(variables, own, strict=True):
        axis = next(axis for path, axis, _ in unrolled.unroller.paths if path is variable)
        pair = [np.moveaxis(x, axis, 0)[: _SIMULATED_STEPS - 1] for x in (stepwise[variable.name], theirs)]
        entries = [np.concatenate([x, np.diff(x, axis=0)]).reshape(-1, count).astype(float) for x in pair]
        finite = np.isfinite(entries).all(axis=(0, 2))
        ours, theirs = (x[finite].astype(np.float32) for x in entries)  # equal but for rounding is equal
        if finite.any():
            p_values = stats.ks_2samp(ours, theirs, axis=1, method="asymp").pvalue
            if p_values.min() * len(p_values) < _FALSE_ALARM_RATE:
                raise UnfilterableModelError(
                    f"Cannot filter {variable.name!r}: drawn one step at a time, it has another "
                    "distribution than "
                    "in the model, so it mixes values from different times. Use only each step's "
                    "present and past."
                )
