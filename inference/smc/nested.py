"""Exact static parameters: particles over them, each with an inner filter for the state.

The target after t steps is p(θ | y₁ … yₜ) ∝ p(θ) Πₛ p(yₛ | y₁ … yₛ₋₁, θ). A step multiplies each particle's
weight by the last factor, which its filter gives. When the weights have grown uneven the particles are
resampled, and moved by MCMC that runs their filters over the record again (Chopin, 2002).

This sampler takes the filters to be exact. Those that only estimate the likelihood need looking after, which
:mod:`.inner_particles` and :mod:`.inner_sites` add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..errors import ImpossibleObservationError
from ..filters.gradients import RecordedDensity
from ..filters.inner import Effort, InnerFilter
from ..filters.record import Keys, Record
from ..hmc.tempering import TooFarError, largest_rise, temper
from ..numerics.arrays import Array, Indices
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from . import loop
from .checks import better_draws, check_rng, is_check_due, lost_mass, seeded
from .fitted_mixture import FittedMixture
from .loop import Weights
from .moves import importance_sampled, refiltered, rejuvenate
from .nested_draws import NestedDraws, NestedState
from .path_sampler import PathSampler
from .population import Origin, Population, Target
from .sampler import (
    EXPORT,
    GUIDE,
    MOVE,
    REJUVENATE,
    FilterSettings,
    SlowRouteError,
    StepInfo,
    collapse,
    impossible,
    too_far,
)
from .tempering import PRECISE, tempered

EXACT_WINDOW, SAMPLED_WINDOW = 2**23, 2**12
"""The most steps that a move runs over. Older ones are summed up in a fitted prior."""

TEMPER_BELOW = 0.15
"""A step that leaves an ESS under this share of the particles is taken by degrees."""

_TEMPER_TO = 0.35  # the share that each degree leaves
_RECORD_VALUES = 2**23
_MOST_TEMPERATURES, _MANY_TEMPERATURES = 100, 25  # in one step; after many, another way is tried
_BURN_IN = 4096  # steps, at most, in which a filter forgets a start that is not its own
_BEYOND_SUMMARY = 3.0  # SDs past a fitted prior's own draws
_STUCK = 0.85  # the rank correlation between particles before and after all their moves


@dataclass(frozen=True)
class _Propagation:
    """The loop's kernel: a particle is a parameter value with its whole filter."""

    inner: InnerFilter
    effort: Effort
    threads: int

    def propagate(self, theta: Array, population: Population, record: Record) -> tuple[Population, Array]:
        steps, keys = range(record.last - 1, record.last), population.keys
        state, latest = self.inner.advance(
            theta, population.inner, record, steps, keys, self.effort, self.threads
        )
        return Population(
            theta, population.log_likelihood + latest, latest, state, population.marks, keys
        ), latest

    def take(self, population: Population, ancestors: Indices) -> Population:
        return population.take(ancestors)


class NestedSampler(NestedDraws):
    """``general`` can take over where the inner filters fail. A ``hint`` covers a mode yet to come."""

    _has_exact_filters = True

    def __init__(
        self,
        inner: InnerFilter,
        settings: FilterSettings,
        exact_steps: int = 0,
        general: PathSampler | None = None,
        hint: FittedMixture | None = None,
    ) -> None:
        super().__init__(inner, settings)
        self.exact_steps = exact_steps
        self.general = general
        self.hint = hint
        window = EXACT_WINDOW if self._has_exact_filters else SAMPLED_WINDOW
        self._burn_in = max(min(window // 8, _BURN_IN), 2 * settings.history + 2)
        self._least_window = max(window, 8 * self._burn_in, exact_steps)

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (type(self), self.space, self.settings, self.exact_steps, self.general)

    def with_settings(self, settings: FilterSettings, exact_steps: int = 0) -> Self:
        general = self.general and self.general.with_settings(settings)
        return type(self)(self.inner, settings, exact_steps, general, self.hint)

    def with_general(self, general: PathSampler | None) -> Self:
        """Return a sampler that gives way to that one, or never does."""
        return type(self)(self.inner, self.settings, self.exact_steps, general)

    def with_hint(self, hint: FittedMixture) -> Self:
        """Return a sampler that keeps some particles where ``hint`` is, however little they weigh."""
        return type(self)(self.inner, self.settings, self.exact_steps, self.general, hint)

    # The algorithm

    def start(self, theta: Array | None = None) -> NestedState:
        """Return the filter before any data, with draws from the prior unless ``theta`` is given."""
        prior, rng, allowed = self.inner.prior, self.settings.rng(0, MOVE), 1.0
        if theta is None:
            with one_blas_thread():
                theta, allowed = prior.draw_valid(self.filters, rng)
        theta = np.ascontiguousarray(
            theta + prior.discrete[:, None] * rng.uniform(-0.49999, 0.49999, theta.shape)
        )
        effort, zeros = self._first_effort(), np.zeros(self.filters)
        inner = self.inner.initial(self.filters, effort)
        population = Population(theta, zeros, zeros, inner, {}, Keys.fresh(self.filters, rng))
        # The share of the prior that a transform rules out is lost to the evidence, as in PyMC.
        weights = Weights(np.zeros(self.filters), math.log(self.filters / allowed), self.filters)
        return NestedState(0, 0.0, (), population, weights, Record.of(0, []), Origin(), effort)

    def step(self, state: NestedState, data: StepData, threads: int = 1) -> tuple[NestedState, StepInfo]:
        if self._is_full(state):
            state = self._forgetting(state, threads)
        recent = (*state.recent[-self.space.data_memory :], data)
        segment = self.space.stage(state.steps).segment(recent)

        before, after, is_guided = self._extended(state, segment, threads)
        if not after.weights.ess:
            raise impossible(self.space, data, state.steps, segment)
        new, info = self._renewed(before, self._marked(after._replace(recent=recent)), is_guided, threads)

        if info.resampled:
            self._check_summary(new)
        return (self.checked(new, threads) if is_check_due(new.steps, self.settings) else new), info

    def _reweighted(self, state: NestedState, record: Record, effort: Effort, threads: int) -> NestedState:
        """Take each filter through the record's last step, and multiply its weight by the likelihood."""
        kernel, theta = _Propagation(self.inner, effort, threads), state.population.theta
        population, weights, _ = loop.step(
            kernel, theta, state.population, state.weights, record, loop.NEVER, 0
        )
        evidence = state.log_evidence + weights.log_total
        return NestedState(
            record.last, evidence, state.recent, population, weights, record, state.origin, state.effort
        )

    def _renewed(
        self, before: NestedState, after: NestedState, is_guided: bool, threads: int
    ) -> tuple[NestedState, StepInfo]:
        """Resample and move, if the step from ``before`` has left the weights uneven."""
        settings = self.settings
        if self.filters == 1 or not settings.resampler.is_due(after.weights.ess, self.filters):
            ess = self.ess(after)
            if trouble := after.trouble or collapse(ess, settings.particles, settings.proposal):
                after = after._replace(trouble=trouble)
            return after, StepInfo(ess, after.weights.log_total, False, is_guided)
        with one_blas_thread():
            new, increment, ess = self._rejuvenated(after, before, threads)
            evidence = self._direct_evidence(new, threads)
            new = new._replace(
                log_evidence=before.log_evidence + increment if evidence is None else evidence,
                trouble=after.trouble or new.trouble,
            )
            return self._hinted(new, threads), StepInfo(ess, increment, True, is_guided)

    def _rejuvenated(
        self, state: NestedState, before: NestedState, threads: int
    ) -> tuple[NestedState, float, float]:
        """Also return the step's log evidence, and the least ESS on the way."""
        rng, count = self.settings.rng(state.steps, REJUVENATE), self.filters
        try:
            if (density := self.posterior(state, threads, before.steps)) is not None:
                found = temper(density.at, state.population.theta, before.weights.log, density.cost, rng)
                population = self.target(state, threads).run(found.points.position, Keys.fresh(count, rng))
                increment = found.log_ratio + before.weights.times(np.zeros(count)).log_total
                return (
                    state._replace(population=population, weights=Weights.equal(count)),
                    increment,
                    found.least_ess,
                )
            if taken := self._by_degrees(state, before.weights, rng, threads):
                return taken
            # From where the particles are, the way is long. From the prior it may be short.
            population, evidence = tempered(self.target(state, threads), None, count, rng)
        except TooFarError as error:
            raise too_far(before.steps, error) from error
        state = state._replace(population=population, weights=Weights.equal(count))
        return state, evidence - before.log_evidence, count / 2

    def _by_degrees(
        self, state: NestedState, weights: Weights, rng: np.random.Generator, threads: int
    ) -> tuple[NestedState, float, float] | None:
        """Temper the latest step in. Return nothing if that is slow, and the whole record can be instead."""
        count, power, increment, least, trouble = self.filters, 0.0, 0.0, float(self.filters), ""
        for temperatures in range(1, _MOST_TEMPERATURES + 1):
            latest = np.nan_to_num(state.population.latest, nan=-np.inf, neginf=-np.inf)
            rise = 1 - power
            if weights.times(rise * latest).ess < TEMPER_BELOW * count:
                rise = largest_rise(weights.log, latest, rise, _TEMPER_TO)
            weights = weights.times(rise * latest)
            power = 1.0 if rise == 1 - power else power + rise
            increment += weights.log_total
            least = min(least, weights.ess)
            state = state._replace(weights=weights)
            if power < 1 or self.settings.resampler.is_due(weights.ess, count):
                state = self.moved(state, power, rng, threads)
                weights, trouble = state.weights, state.trouble
            if power == 1:
                trouble = collapse(least, count, self.settings.proposal) or trouble
                return state._replace(trouble=trouble), increment, least
            if temperatures == _MANY_TEMPERATURES and not (self.inner.is_random or state.origin.first):
                return None
            if temperatures == _MANY_TEMPERATURES and state.steps > len(self.space.stages):
                self._give_way(state, "an observation was far from all the particles")
        raise TooFarError(f"{temperatures} temperatures reached a power of {power:.2g}")

    def moved(self, state: NestedState, power: float, rng: np.random.Generator, threads: int) -> NestedState:
        """Resample and move, with the latest step's likelihood raised to ``power``."""
        state = self._resampled(state, rng)._replace(trouble="")
        if power == 1:
            state = self._adapted(state, rng, threads)
        target = replace(self.target(state, threads), power=power)
        population, memory, sweeps = rejuvenate(target, state.population, rng)
        trouble = state.trouble
        if memory > _STUCK and not trouble:
            trouble = (
                f"{sweeps} rounds of moves left the parameters {self.inner.prior.names} much where they "
                "were, so their posterior is not to be trusted. Look for a wild observation, or try more "
                "particles, narrower priors or fewer parameters."
            )
        if trouble:
            self._give_way(state, "the inner filters are too poor for the moves")
        if power == 1 and self.inner.is_random:
            population = population._replace(keys=population.keys.branching(state.steps, rng))
        return state._replace(population=population, trouble=trouble)

    def _resampled(self, state: NestedState, rng: np.random.Generator) -> NestedState:
        ancestors = self.settings.resampler.ancestors(state.weights.normalised, int(rng.integers(2**63)))
        return state._replace(
            population=state.population.take(ancestors), weights=Weights.equal(self.filters)
        )

    # What filters that are not exact do in another way

    def _first_effort(self) -> Effort:
        return Effort(1, self.settings.proposal == "guided")

    def _extended(
        self, state: NestedState, segment: Array, threads: int
    ) -> tuple[NestedState, NestedState, bool]:
        """Return the states just before and after a step, and whether its proposal leant towards the data."""
        after = self._reweighted(state, state.record.appended(segment), state.effort, threads)
        return state, after, state.effort.guided

    def _adapted(self, state: NestedState, rng: np.random.Generator, threads: int) -> NestedState:
        """Return particles of equal weight whose filters are good enough for a move, or say why not."""
        return state

    def _filtered(self, target: Target, theta: Array, rng: np.random.Generator) -> tuple[Population, Effort]:
        """Give posterior draws their first filters."""
        return refiltered(target, theta, (0,), rng), target.effort

    def _has_precise_likelihood(self, state: NestedState) -> bool:
        return True

    def _give_way(self, state: NestedState, reason: str) -> None:
        """Let whole paths take over, if they can."""
        if self.general and not state.origin.first:
            raise SlowRouteError(reason, self.general.because(reason))

    # Checks, and the evidence

    def checked(self, state: NestedState, threads: int) -> NestedState:
        if not self._has_theta or state.origin.first or self.inner.is_random:
            return state
        rng = check_rng(self.settings, state.steps)
        ours = self._equal_draws(state, rng)
        with one_blas_thread():
            if (density := self.posterior(state, threads)) is None:
                return self._with_lost_mass(state, ours, rng, threads)
            if better := better_draws(density, ours, self.typical_point(rng), rng):
                theta, evidence, trouble = better
                return self.settled(theta, state.record, state.recent, evidence, threads)._replace(
                    trouble=trouble
                )
        return state

    def _equal_draws(self, state: NestedState, rng: np.random.Generator) -> Array:
        return state.population.theta[:, np.sort(equal_weight(state.weights.normalised, self.filters, rng))]

    def _with_lost_mass(
        self, state: NestedState, ours: Array, rng: np.random.Generator, threads: int
    ) -> NestedState:
        if not (lost := lost_mass(self.target(state, threads), ours, rng)):
            return state
        population, evidence, found = lost
        weights = Weights.equal(self.filters)
        return state._replace(
            population=population, weights=weights, log_evidence=evidence, found=found, trouble=""
        )

    def _hinted(self, state: NestedState, threads: int) -> NestedState:
        if self.hint is None:
            return state
        rng, target = self.settings.rng(state.steps, EXPORT), self.target(state, threads)
        population, weights = seeded(target, state.population, self.hint, state.log_evidence, rng)
        evidence = state.log_evidence + weights.log_total
        return state._replace(population=population, weights=weights, log_evidence=evidence)

    def _direct_evidence(self, state: NestedState, threads: int) -> float | None:
        """Estimate the whole record's evidence afresh, if that is precise. A running sum gathers errors."""
        if state.origin.first or not self._has_precise_likelihood(state):
            return None
        rng = self.settings.rng(state.steps, GUIDE)
        _, weights = importance_sampled(self.target(state, threads).lean(), state.population.theta, rng)
        return weights.log_total if weights.ess > PRECISE * self.filters else None

    # Starting from a fit

    def plain_record(self, state: NestedState) -> Record:
        """Return the record with nothing but the data."""
        steps = range(state.record.first, state.steps)
        return Record.of(steps.start, [self.inner.segment(state.record, step) for step in steps])

    def posterior(self, state: NestedState, threads: int, tempered_from: int = 0) -> RecordedDensity | None:
        """Return the parameters' density with its gradient, if they are many and it has one."""
        if state.origin.first or self.inner.marginal is None:
            return None
        try:
            return self.inner.marginal.posterior(state.record, threads, tempered_from)
        except NotImplementedError:
            return None

    def typical_point(self, rng: np.random.Generator) -> Array:
        """Return the prior's median, as a start for chains."""
        return np.median(self.inner.prior.draw_valid(1024, rng)[0], axis=1)

    def whole_target(self, record: Record, threads: int) -> Target:
        """Return the posterior given a record, for a filter that is to go on from its end."""
        span = self.settings.history + 1
        latest = record.last // span * span
        marks = tuple(steps for steps in (latest - span, latest) if steps > 0 and span > 1)
        return Target(self.inner, Origin(), record, self._first_effort(), marks, threads=threads)

    def settled(
        self, theta: Array, record: Record, recent: Sequence[StepData], log_evidence: float, threads: int
    ) -> NestedState:
        """Return the state whose parameters are these draws of equal weight, with new inner filters."""
        if not (self.inner.prior.discrete.any() and (theta % 1).any()):
            theta = self.start(theta).population.theta  # whole numbers are spread over their cells
        target = self.whole_target(record, threads)
        population, effort = self._filtered(target, theta, self.settings.rng(record.last, MOVE))
        weights = Weights.equal(self.filters).times(
            np.where(target.log_likelihood(population) > -np.inf, 0.0, -np.inf)
        )
        return NestedState(
            record.last, log_evidence, tuple(recent), population, weights, record, Origin(), effort
        )

    # Looking back, and forgetting

    def _marked(self, state: NestedState) -> NestedState:
        """Now and then keep the filters' states, from which the steps of the ``history`` can be run again."""
        history, population = self.settings.history, state.population
        if not history or state.steps % (history + 1):
            return state
        kept = {steps: mark for steps, mark in population.marks.items() if steps >= state.steps - 1 - history}
        return state._replace(population=population._replace(marks=kept | {state.steps: population.inner}))

    def window(self, state: NestedState) -> int:
        """Return the most steps that a move may run over."""
        return self._least_window

    def _is_full(self, state: NestedState) -> bool:
        held = state.steps - state.record.first
        return held >= self.window(state) or (state.record.size > _RECORD_VALUES and held > self.exact_steps)

    def _forgetting(self, state: NestedState, threads: int) -> NestedState:
        """Replace the record, but for its last steps, by a prior fitted to the present posterior."""
        now, rng = state.steps, self.settings.rng(state.steps, MOVE)
        first = now - min(self._burn_in, max((now - state.record.first) // 2, self.settings.history + 1))
        if first <= state.origin.first:
            return state
        with one_blas_thread():
            if self.filters > 1:
                state = self.moved(state, 1.0, rng, threads)
            origin = self.target(state, threads).origin_at(first, state.population, rng)
        kept = state.record.since(first - self._steps_read_before(origin))
        population = state.population._replace(
            log_likelihood=np.zeros(self.filters),
            marks={steps: mark for steps, mark in state.population.marks.items() if steps > first},
            keys=state.population.keys.since(kept.first),
        )
        effort = state.effort._replace(approximated=0)
        return state._replace(population=population, record=kept, origin=origin, effort=effort)

    def _steps_read_before(self, origin: Origin) -> int:
        return 0

    def _check_summary(self, state: NestedState) -> None:
        if (summary := state.origin.prior) is None:
            return
        theta = state.population.theta
        if np.median(summary.distances(theta)) - math.sqrt(len(theta)) > _BEYOND_SUMMARY:
            raise ImpossibleObservationError(
                f"At step {state.steps - 1} the parameters {self.inner.prior.names} have left the region in "
                f"which a summary can stand for the steps before {state.origin.scored_from}, which are no "
                "longer kept. The filter has not moved. They seem to have changed: let them vary in "
                "time, or start a filter on the recent data."
            )


def _rebuilt(
    kind: type[NestedSampler], space: StateSpace, settings: FilterSettings, *rest: Any
) -> NestedSampler:
    return kind(InnerFilter(space, marginalise=settings.proposal == "auto"), settings, *rest)
