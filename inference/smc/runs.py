"""One filter's pass through the model's own data, summarised a batch of steps at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ..numerics.arrays import Array
from ..numerics.resampling import systematic_rows
from ..numerics.weights import summarise
from ..state_space.space import StateSpace
from .checks import is_final_check_due
from .cloud import CloudSampler
from .fitted_mixture import FittedMixture
from .nested import NestedSampler
from .nested_draws import NestedState
from .predictive import predict_steps
from .routes import nested_sampler
from .sampler import Sampler, SlowRouteError, StepInfo

PREDICTIVE_VALUES = 2**24
"""The most that a run's one-step predictive holds. A long run keeps fewer draws of each step."""

_BATCH_VALUES = 2**17  # so that a batch stays in the cache


@dataclass
class Run:
    """Filtered arrays have time first. The others have the model's axes. All have draws last."""

    past: Sequence[Any] = ()  # the last states
    gave_way: str = ""  # why whole paths took the place of the sampler that was given, if they did
    infos: list[StepInfo] = field(default_factory=list)
    troubles: dict[int, str] = field(default_factory=dict)  # by step
    means: dict[str, Array] = field(default_factory=dict)
    sds: dict[str, Array] = field(default_factory=dict)
    filtered: dict[str, Array] = field(default_factory=dict)
    predictive: dict[str, Array] = field(default_factory=dict)
    posterior: dict[str, Array] = field(default_factory=dict)


def run_filter(
    sampler: Sampler[Any],
    *,
    draws: int,
    smooth: bool,
    predictive: bool = False,
    threads: int = 1,
    progress: Callable[[int], None] | None = None,
) -> Run:
    """Filter the model's own data. ``progress`` is told of each step.

    If a check finds mass that was lost, the steps before it were wrong too, so the run begins again and keeps
    some particles there. It also begins again if its route gives way to whole paths.
    """
    attempt = partial(
        _run, draws=draws, smooth=smooth, predictive=predictive, threads=threads, progress=progress
    )
    try:
        run, found = attempt(sampler)
    except SlowRouteError as reason:
        return replace(attempt(reason.successor)[0], gave_way=str(reason))
    if found and isinstance(sampler, NestedSampler):
        return attempt(sampler.with_hint(reduce(FittedMixture.joined, found).with_tails()))[0]
    return run


def sampler_after(sampler: Sampler[Any], run: Run) -> Sampler[Any]:
    """Return the sampler that goes on from the end of a run."""
    if run.gave_way and isinstance(sampler, NestedSampler) and sampler.general:
        return sampler.general.because(run.gave_way)
    return sampler


def _run(
    sampler: Sampler[Any],
    *,
    draws: int,
    smooth: bool,
    predictive: bool,
    threads: int,
    progress: Callable[[int], None] | None,
) -> tuple[Run, list[FittedMixture]]:
    hints = list[FittedMixture]()
    space, settings, run = sampler.space, sampler.settings, Run()
    sampler = sampler.with_settings(settings, space.steps if smooth else 0)
    by_other_filters = smooth and _paths_would_merge(sampler)
    past = deque[Any](
        maxlen=sampler.memory(space.steps if smooth and not by_other_filters else settings.history)
    )
    rng, observed = (
        settings.rng(0),
        sum(space.feeds.by_name[name].values.size for name in space.stages[-1].predictions),
    )
    predicted = int(np.clip(PREDICTIVE_VALUES // max(observed, 1), 1, draws)) * predictive
    order, parents = rng.permutation(draws), np.empty((1, 0, predicted))
    for states in _batches(sampler, run, past, threads, progress):
        hints += [state.found for state in states if isinstance(state, NestedState) and state.found]
        first, stage = states[0].steps - 1, space.stage(states[0].steps - 1)
        particles, weights = sampler.particles(states), np.array([sampler.weights(state) for state in states])
        chosen = systematic_rows(weights, rng.random(len(states)), order)
        found = report_steps(space, first, particles, [stage.segment(state.recent) for state in states])
        for name, values in found.items():
            if not first:
                shape = space.steps, *values.shape[1:-1]
                run.means[name], run.sds[name] = np.empty(shape), np.empty(shape)
                run.filtered[name] = np.empty((*shape, draws), values.dtype)
            flat = np.ascontiguousarray(values).reshape(len(states), -1, values.shape[-1])
            means, sds, kept = (
                x[name][first : first + len(flat)] for x in (run.means, run.sds, run.filtered)
            )
            shape = flat.shape[:2]
            summarise(
                flat, weights, chosen, means.reshape(shape), sds.reshape(shape), kept.reshape(*shape, draws)
            )
        if predicted:
            kept = np.take_along_axis(particles, chosen[:, None, :predicted], axis=2)
            parents = np.concatenate([parents, kept[:-1]]) if len(kept) > 1 else parents
            _store_predictions(
                space,
                run,
                first,
                predict_steps(space, first, parents, [s.recent for s in states], settings.rng(-first - 1)),
            )
            parents = kept[-1:]
    run.past, steps = list(past)[-sampler.memory(settings.history) :], space.steps if smooth else 1
    if by_other_filters:
        sampler = nested_sampler(space, settings, space.steps)
        deque(_batches(sampler, Run(), past, threads, None), maxlen=0)
    run.posterior = path_values(space, space.steps - steps, *sampler.paths(past, steps, draws, rng))
    return run, hints


def _paths_would_merge(sampler: Sampler[Any]) -> bool:
    """Whether a cloud's paths can only follow their parents, so that independent filters should give them."""
    is_plain = isinstance(sampler, CloudSampler) and sampler.settings.parameters != "kernel"
    return (
        is_plain
        and not sampler.space.prior.parameters
        and sampler.space.stages[-1].transition_density is None
    )


def _batches(
    sampler: Sampler[Any], run: Run, past: deque[Any], threads: int, progress: Callable[[int], None] | None
) -> Iterator[list[Any]]:
    """Yield the states after each step, in runs that share a stage and whose parents do."""
    space, state, states, size = sampler.space, sampler.start(), [], 1
    for now in range(space.steps):
        state, info = sampler.step(state, space.feeds.own(now), threads)
        if now == space.steps - 1 and is_final_check_due(state.steps, sampler.settings):
            state = sampler.checked(state, threads)
        run.infos.append(info)
        if state.trouble:
            run.troubles[now] = state.trouble
        past.append(state)
        states.append(state)
        if progress:
            progress(now)
        if len(states) >= size or now < len(space.stages) - 1 or now == space.steps - 1:
            yield states
            values = sampler.footprint(state) + space.stages[-1].width * sampler.settings.particles
            states, size = [], _BATCH_VALUES // max(values, 1)


def report_steps(space: StateSpace, first: int, states: Array, segments: Sequence[Array]) -> dict[str, Array]:
    """Return the named variables at steps of one stage, each of shape (steps, ..., particles)."""
    stage, keys, found = space.stage(first), np.zeros(len(states), np.int64), {}
    for name in space.reported:
        variable = space.variables[name]
        values = np.asarray(stage.evaluate_steps(stage.reports[name], segments, keys, states))
        values = values.reshape(len(states), *variable.other_shape, states.shape[-1])
        found[name] = (
            values if variable.dtype.startswith("float") else np.nan_to_num(values).astype(variable.dtype)
        )
    return found


def _store_predictions(space: StateSpace, run: Run, first: int, found: dict[str, list[Array]]) -> None:
    for name, parts in found.items():
        variable, feed = space.variables[name], space.feeds.by_name[name]
        if name not in run.predictive:
            run.predictive[name] = np.full((*variable.shape, parts[0].shape[-1]), np.nan)
        steps = range(first, first + len(parts))
        places = (
            np.concatenate([space.feeds.rows(feed.index, step) for step in steps])
            if feed.index
            else np.array(steps) - feed.first_step
        )
        run.predictive[name][(slice(None),) * (variable.time_axis or 0) + (places,)] = np.concatenate(
            parts, variable.time_axis
        )


def path_values(
    space: StateSpace, first: int, path: Sequence[Array], segments: Sequence[Array]
) -> dict[str, Array]:
    """Return the named variables along a path from step ``first``, with the model's axes and draws."""
    settled, size = max(len(space.stages) - 1 - first, 0), max(_BATCH_VALUES // max(path[-1].size, 1), 1)
    starts = [*range(min(settled, len(path))), *range(settled, len(path), size)]
    batches = [
        report_steps(space, first + start, np.stack(path[start:stop]), segments[start:stop])
        for start, stop in zip(starts, [*starts[1:], len(path)], strict=True)
    ]
    values = {}
    for name in space.reported:
        axis = space.variables[name].time_axis
        values[name] = (
            batches[-1][name][-1]
            if axis is None
            else np.moveaxis(np.concatenate([b[name] for b in batches]), 0, axis)
        )
    if len(path) == space.steps and not first and not set(space.free) <= set(values):
        # Those with an entry more or less than the steps, such as a moving average's shocks
        values = space.free_values(path) | values
    return values


def disagreements(runs: Sequence[Run]) -> dict[str, float]:
    """Return how far each variable's last mean differs between replicates, in their own posterior SDs."""
    found = {}
    for name in runs[0].means if len(runs) > 1 else ():
        means, sds = np.stack([(run.means[name][-1], run.sds[name][-1]) for run in runs], axis=1)
        rounding = 1e-12 * np.abs(means).max(axis=0) + np.finfo(float).tiny
        found[name] = float(np.max(means.std(axis=0, ddof=1) / (sds.mean(axis=0) + rounding), initial=0.0))
    return found
