"""Step over a missing value of a series that the model reads back.

Until then the series is plain data, which is cheaper. At its first gap the filter moves, for good, to the
state space that holds its latest values, and takes its past steps again.
"""

from collections.abc import Mapping
from typing import Any

from ..state_space.echoes import has_gap, reads_gap
from ..state_space.feedback import with_echoes
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .cloud import CloudSampler
from .handover import step_on
from .nested import NestedSampler
from .routes import choose_sampler
from .sampler import Sampler, StepInfo


def step_given(
    sampler: Sampler[Any], state: Any, given: Mapping[str, Any], threads: int = 1
) -> tuple[Sampler[Any], Any, StepInfo]:
    """Do as :func:`step_on`, with a user's values."""
    space = sampler.space
    try:
        return step_on(sampler, state, space.feeds.observe(given, state.steps), threads)
    except ValueError:
        if (data := _with_gap(space, state, given)) is None:
            raise
    return step_on(*_widened(sampler, state, threads), data, threads)


def _with_gap(space: StateSpace, state: Any, given: Mapping[str, Any]) -> StepData | None:
    """Return the step's data, if all that is wrong with them is that they lack an observation."""
    try:
        data = space.fed_back.feeds.observe(given, state.steps)
    except ValueError:
        return None
    drawn = space.stage(state.steps).predictions
    echoes = [echo for echo in space.echoes if not echo.read_from <= space.feeds.skippable]
    is_missing = any(has_gap(echoes, one) for one in (*state.recent, data))
    can_draw = all(echo.name in drawn and state.steps >= max([0, *echo.copies.values()]) for echo in echoes)
    return data if is_missing and can_draw and reads_gap(echoes, data) else None


def _widened(sampler: Sampler[Any], state: Any, threads: int) -> tuple[Sampler[Any], Any]:
    space, settings = sampler.space, sampler.settings
    is_cloud, is_nested = isinstance(sampler, CloudSampler), isinstance(sampler, NestedSampler)
    is_recent = all(echo.lags <= space.data_memory for echo in space.echoes)
    if (
        is_cloud
        and is_recent
        and not settings.history
        and not any(has_gap(space.echoes, x) for x in state.recent)
    ):
        particles = with_echoes(space.echoes, state.particles, state.recent)
        return CloudSampler(space.fed_back, settings), state._replace(particles=particles)
    if is_cloud or (is_nested and state.origin.first):
        raise ValueError(
            f"Later steps read {[echo.name for echo in space.echoes]}, so to step over a missing value the "
            "filter must take its past data again, and it no longer holds them. Declare the series as an "
            "observed pm.AR, or as a CustomDist of a scan."
        )
    record = sampler.plain_record(state) if isinstance(sampler, NestedSampler) else state.record
    wide = choose_sampler(space.fed_back, settings)
    again = wide.start()
    for data in record.step_data(space.stages, state.recent):
        wide, again, _ = step_on(wide, again, data, threads)
    return wide, again._replace(log_evidence=state.log_evidence)
