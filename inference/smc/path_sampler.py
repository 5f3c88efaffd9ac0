"""The general route: each particle is the parameters with a whole path, and Hamiltonian moves renew both.

This is resample-move (Gilks and Berzuini, 2001). A step extends each path from the prior and weighs it by the
likelihood. When the weights have grown uneven, that likelihood is tempered in. A move goes over all the
steps so far, so its cost grows with them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ImpossibleObservationError
from ..filters.gradients import PathDensity, RecordedDensity
from ..filters.record import Record
from ..filters.summed import SummedDensity
from ..hmc.tempering import TooFarError, temper
from ..numerics.arrays import Array
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .checks import better_draws, check_rng, is_check_due
from .loop import Weights
from .sampler import MOVE, REJUVENATE, FilterSettings, StepInfo, collapse, impossible, too_far

LEAST_PARTICLES = 64
"""With fewer, half of them could not give the other half a metric."""


class PathState(NamedTuple):
    steps: int
    log_evidence: float
    recent: tuple[StepData, ...]
    points: Array  # the parameters, and then each step's coordinates
    present: Array  # the model's state at the latest step
    weights: Weights
    record: Record
    trouble: str = ""


class PathSampler:
    """``reason`` says why no cheaper route serves."""

    def __init__(
        self, space: StateSpace, settings: FilterSettings, reason: str, density: PathDensity | None = None
    ) -> None:
        self.space, self.settings, self.reason = space, settings, reason
        self.density = density or (PathDensity if space.is_smooth else SummedDensity)(space)

    def __reduce__(self) -> tuple[object, ...]:
        return PathSampler, (self.space, self.settings, self.reason)

    def with_settings(self, settings: FilterSettings, exact_steps: int = 0) -> "PathSampler":
        return PathSampler(self.space, settings, self.reason, self.density)

    def because(self, reason: str) -> "PathSampler":
        return PathSampler(self.space, self.settings, reason, self.density)

    def memory(self, steps_back: int) -> int:
        return 1

    def outline(self) -> str:
        return "whole paths"

    def fits(self, state: Any) -> bool:
        if not isinstance(state, PathState) or (state.record.first, state.record.last) != (0, state.steps):
            return False
        space, count, steps = self.space, self.settings.particles, range(state.steps)
        size = len(self.density.prior.rows) + sum(space.chart(step).size for step in steps)
        width = space.stage(state.steps - 1).width if state.steps else space.prior.width
        return (
            (state.points.shape, state.present.shape) == ((size, count), (width, count))
            and state.weights.log.size == count
            and all(space.stage(step).is_segment(state.record.segment(step)) for step in steps)
        )

    def footprint(self, state: PathState) -> int:
        return state.points.size

    # Moving on

    def start(self) -> PathState:
        prior, count = self.space.prior, self.settings.particles
        with one_blas_thread():
            theta, allowed = prior.draw_valid(count, self.settings.rng(0, MOVE))
        statics = np.empty((prior.width, count))
        statics[prior.rows] = theta
        weights = Weights(np.zeros(count), math.log(count / allowed), count)
        return PathState(0, 0.0, (), statics[self.density.prior.rows], statics, weights, Record.of(0, []))

    def step(self, state: PathState, data: StepData, threads: int = 1) -> tuple[PathState, StepInfo]:
        now, recent, stage = (
            state.steps,
            (*state.recent[-self.space.data_memory :], data),
            self.space.stage(state.steps),
        )
        segment, count = stage.segment(recent), self.settings.particles
        record = state.record.appended(segment)
        drawn = self._drawn(now, state.present, segment, self.settings.key(now + 1, MOVE))
        coordinates = self._located(now, state.present, self._entries(now, drawn, segment), segment)
        points = np.vstack([state.points, coordinates])
        try:
            present, log_likelihood = self.density.latest(record, points, drawn)
        except NotImplementedError as error:
            raise _too_long(record, error) from error
        weights = state.weights.times(np.where(np.isfinite(coordinates).all(axis=0), log_likelihood, -np.inf))
        if not weights.ess:
            raise impossible(self.space, data, now, segment)
        increment, ess = weights.log_total, weights.ess
        if is_due := self.settings.resampler.is_due(ess, count):
            rng, density = self.settings.rng(now + 1, REJUVENATE), self.posterior(record, threads, now)
            try:
                with one_blas_thread():
                    tempered = temper(density.at, points, state.weights.log, density.cost, rng)
            except TooFarError as error:
                raise too_far(now, error) from error
            points, weights = tempered.points.position, Weights.equal(count)
            # The first weights fall short of 1 by the share of the prior that a transform rules out.
            increment = tempered.log_ratio + state.weights.times(np.zeros(count)).log_total
            ess, (present,) = tempered.least_ess, self.density.states(record, range(now, now + 1), points)
        trouble = collapse(ess, count, self.settings.proposal)
        new = PathState(
            now + 1, state.log_evidence + increment, recent, points, present, weights, record, trouble
        )
        if is_check_due(new.steps, self.settings):
            new = self.checked(new, threads)
        return new, StepInfo(ess, increment, is_due, False)

    def checked(self, state: PathState, threads: int) -> PathState:
        """Return the state, or a better one if chains that share none of its particles disagree with it."""
        rng, density = check_rng(self.settings, state.steps), self.posterior(state.record, threads)
        ours = state.points[:, np.sort(equal_weight(self.weights(state), self.settings.particles, rng))]
        with one_blas_thread():
            better = better_draws(density, ours, self.typical_point(state.record, rng), rng)
        if better is None:
            return state
        return self.settled(better[0], state.record, state.recent, better[1])._replace(trouble=better[2])

    def posterior(self, record: Record, threads: int, tempered_from: int = 0) -> RecordedDensity:
        try:
            return self.density.posterior(record, threads, tempered_from)
        except NotImplementedError as error:
            raise _too_long(record, error) from error

    def settled(
        self, points: Array, record: Record, recent: Sequence[StepData], log_evidence: float
    ) -> PathState:
        """Return the state whose particles are these draws of equal weight."""
        (present,) = self.density.states(record, range(record.last - 1, record.last), points)
        weights = Weights.equal(points.shape[1])
        return PathState(record.last, log_evidence, tuple(recent), points, present, weights, record)

    # Coordinates

    def _drawn(self, now: int, before: Array, segment: Array, key: int) -> Array:
        stage, rng = self.space.stage(now), np.random.default_rng(key)
        noise = rng.standard_normal((stage.transition_noise, before.shape[1]))
        with one_blas_thread():
            (state,) = stage.transition(before, noise, *stage.arguments(segment), seed=key)
        return state

    def _entries(self, now: int, state: Array, segment: Array) -> list[Array]:
        stage = self.space.stage(now)
        return stage.paths(state, *stage.arguments(segment))

    def _located(self, now: int, before: Array, entries: Sequence[Array], segment: Array) -> Array:
        count = before.shape[1]
        flat = np.vstack([np.empty((0, count)), *(entry.reshape(-1, count) for entry in entries)])
        return self.space.chart(now).locate(before, flat, *self.space.stage(now).arguments(segment))[0]

    def points_of_states(self, path: Sequence[Array], record: Record) -> Array:
        """Return the points of whole paths that another sampler drew."""
        before = path[0][: self.space.prior.width]
        parts = [before[self.density.prior.rows]]
        for now, state in enumerate(path):
            segment = record.segment(now)
            parts.append(self._located(now, before, self._entries(now, state, segment), segment))
            before = state
        return np.vstack(parts)

    def points_of_values(self, values: Mapping[str, Array], record: Record, count: int, key: int) -> Array:
        """Return the points of free variables' ``values``. Whatever these lack is drawn from the prior."""
        prior, rng = self.space.prior, np.random.default_rng(key)
        is_given = prior.parameters and prior.parameters[0].name in values
        before = np.empty((prior.width, count))
        before[prior.rows] = prior.unconstrain(values) if is_given else prior.draw_valid(count, rng)[0]
        parts = [before[self.density.prior.rows]]
        for now in range(record.last):
            stage, segment = self.space.stage(now), record.segment(now)
            given = [
                np.take(values[name], [now + lead], axis)
                if name in values and now + lead < values[name].shape[axis]
                else None
                for name, axis, lead in stage.path_keys
            ]
            drawn: Sequence[Any] = given
            if any(x is None for x in given):
                drawn = self._entries(
                    now, self._drawn(now, before, segment, int(rng.integers(2**62))), segment
                )
            entries = [own if x is None else x for x, own in zip(given, drawn, strict=True)]
            parts.append(self._located(now, before, entries, segment))
            before = self.space.chart(now).enter(before, parts[-1], *stage.arguments(segment))[0]
        return np.vstack(parts)

    def typical_point(self, record: Record, rng: np.random.Generator) -> Array:
        """Return the median of some paths from the prior, as a start for chains."""
        with np.errstate(all="ignore"):
            points = self.points_of_values({}, record, 128, int(rng.integers(2**62)))
            return np.nan_to_num(np.median(np.nan_to_num(points), axis=1))

    # The posterior

    def weights(self, state: PathState) -> Array:
        return state.weights.normalised

    def ess(self, state: PathState) -> float:
        return state.weights.ess

    def particles(self, states: Sequence[PathState]) -> Array:
        return np.array([state.present for state in states])

    def lagged(self, past: Sequence[PathState], lag: int) -> tuple[Array, Array]:
        state, then = past[-1], past[-1].steps - 1 - lag
        return self.density.states(state.record, range(then, then + 1), state.points)[
            0
        ], state.record.segment(then)

    def paths(
        self, past: Sequence[PathState], steps: int, draws: int, rng: np.random.Generator
    ) -> tuple[list[Array], list[Array]]:
        state = past[-1]
        chosen, times = equal_weight(self.weights(state), draws, rng), range(state.steps - steps, state.steps)
        segments = [state.record.segment(step) for step in times]
        if steps == 1:
            return [state.present[:, chosen]], segments
        return self.density.states(state.record, times, state.points[:, chosen]), segments


def _too_long(record: Record, error: NotImplementedError) -> Exception:
    return ImpossibleObservationError(
        f"Moves cannot go over {record.last} steps of this model: {error}. The filter has not moved. "
        "Use update() on a model of the latest steps."
    )
