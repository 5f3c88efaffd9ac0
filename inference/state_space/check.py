"""Confirm that a model's one-step densities add up to its own joint log density."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.interpreter import BatchedFunction
from .axes import TIME
from .observations import log_densities, parameters_of
from .steps import UnrolledModel

if TYPE_CHECKING:
    from .space import StateSpace

# A vague prior makes paths overflow, and two infinities agree for no good reason, so some paths are tame.
_NOISE_SCALES = np.array([1.0, 0.3, 0.1, 0.01, 0.001])


def check_joint_density(
    space: "StateSpace", unrolled: UnrolledModel, audits: Sequence[tuple[BatchedFunction, list[str]]]
) -> None:
    """Simulate paths one step at a time, and score them both ways, variable by variable."""
    rng, count = np.random.default_rng(0), len(_NOISE_SCALES)
    by_step: dict[str, Any] = defaultdict(lambda: np.zeros((space.steps, count)))
    states, recent = [np.empty((0, count))], list[Any]()
    for step in range(space.steps):
        stage, (audit, names) = space.stage(step), audits[min(step, len(audits) - 1)]
        recent = [*recent[-space.data_memory :], space.feeds.own(step)]
        noise = rng.standard_normal((stage.noise_size, count)) * _NOISE_SCALES
        state, *densities = audit(states[-1], noise, *stage.arguments(recent), seed=step)
        states.append(state)
        for name, density in zip(names, densities, strict=True):
            by_step[name][step] = density

    model, named = unrolled.model, set(unrolled.model.named_vars.values())
    points = space.free_values(states[1:])
    priors = {}
    for variable in unrolled.free:
        if variable.name in by_step:
            with unrolled.unroller.inside(variable):
                if np.isnan(points[variable.name]).all(axis=-1).any():
                    unrolled.unroller.refuse("some of its entries belong to no step, or are not finite")
                priors[variable.name] = log_densities({variable: variable}, parameters_of(variable, named))[0]
    for path in range(count):
        point = {model[name]: value[..., path] for name, value in points.items()}
        if not all(np.isfinite(value).all() for value in point.values()):
            continue
        whole = Concrete({variable: value.astype(variable.dtype) for variable, value in point.items()})
        for name, prior in priors.items():
            _compare(name, by_step[name][:, path].sum(), whole.value(prior).sum())
        for term in unrolled.terms:
            own = whole.value(term.density)
            if term.clock is None:
                _compare(term.name, by_step[term.name][0, path], own.sum())
                continue
            steps = np.arange(space.steps) if term.clock is TIME else whole.value(term.clock)
            entries = own.sum(axis=tuple(axis for axis in range(own.ndim) if axis != term.axis))
            _compare(term.name, by_step[term.name][:, path], np.bincount(steps, entries, space.steps))


def _compare(name: str, stepwise: Any, own: Any) -> None:
    stepwise, own = np.atleast_1d(stepwise, own)
    # Where a parameter is invalid PyMC makes every time -inf, and rounding alone separates huge values.
    comparable = np.abs(own) < 1e12
    if not np.allclose(stepwise[comparable], own[comparable], rtol=1e-6, atol=1e-6):
        raise UnfilterableModelError(
            f"Cannot filter {name!r}: its one-step log densities add up to {stepwise[comparable].sum():.8g} "
            f"where the model gives {own[comparable].sum():.8g}. It must mix values from different times."
        )
