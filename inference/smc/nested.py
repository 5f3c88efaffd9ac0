"""Exact static parameters: particles over them, each with an inner filter for the state.

With exact inner filters this is IBIS (Chopin, 2002), and with particle filters SMC² (Chopin, Jacob and
Papaspiliopoulos, 2013). A step reweights each particle by its filter's likelihood. When the weights have
grown uneven the particles are resampled, and moved by MCMC that runs their filters over the record again.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import ImpossibleObservationError
from ..hmc.tempering import TooFarError, largest_rise, temper
from ..numerics.arrays import Array, Indices
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from . import loop
from .checks import (
    SUSPECT,
    better_draws,
    check_rng,
    distance,
    is_check_due,
    lost_mass,
    reconciled,
    scouting,
    seeded,
)
from .fitted_mixture import FittedMixture
from .gradients import RecordedDensity
from .inner import Effort, InnerFilter
from .loop import Weights
from .moves import (
    LEAST_PARTICLES,
    MOST_PARTICLES,
    choose_effort,
    importance_sampled,
    refiltered,
    rejuvenate,
    wasted_paths,
    with_better_sites,
)
from .nested_draws import NestedDraws, NestedState
from .path_sampler import PathSampler
from .population import Origin, Population, Target
from .record import Keys, Record
from .sampler import (
    EXPORT,
    GUIDE,
    GUIDE_BELOW,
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

_RECORD_VALUES = 2**23
_TEMPER_BELOW, _TEMPER_TO = 0.15, 0.35  # shares of the particles
_MOST_TEMPERATURES, _MANY_TEMPERATURES = 100, 25  # in one step; after many, another way is tried
_BURN_IN = 4096  # steps, at most, in which a filter forgets a start that is not its own
_BEYOND_SUMMARY = 3.0  # SDs past a fitted prior's own draws
_SLOW_SWEEP, _SHARP = 1.5e9, 8  # operations, and inner particles for each step
_HOPELESS_VARIANCE = 5.0
_POOR_SITES = 0.7  # the SD of the log ratios
_FEW_WASTED, _MOST_WASTED = 0.04, 0.2  # shares of fresh paths
_USABLE = 0.05  # the ESS of a direct importance sample, as a share
_MOST_CHECKED = 2000  # entries of a path
_SWEEPS_SO_FAR = 10  # about what a run has cost, in passes over all its data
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

    def __init__(
        self,
        inner: InnerFilter,
        settings: FilterSettings,
        exact_steps: int = 0,
        general: PathSampler | None = None,
        hint: FittedMixture | None = None,
    ) -> None:
        super().__init__(inner, settings)
        self.exact_steps, self.general, self.hint = exact_steps, general, hint
        costly = inner.sampled or inner.laplace is not None
        window = SAMPLED_WINDOW if costly else EXACT_WINDOW
        self._burn_in = max(min(window // 8, _BURN_IN), 2 * settings.history + 2)
        self.window = max(window, 8 * self._burn_in, exact_steps)

    def __reduce__(self) -> tuple[object, ...]:
        return nested_sampler, (self.space, self.settings, self.exact_steps, self.general)

    def with_settings(self, settings: FilterSettings, exact_steps: int = 0) -> "NestedSampler":
        general = self.general and self.general.with_settings(settings)
        return NestedSampler(self.inner, settings, exact_steps, general, self.hint)

    def with_hint(self, hint: FittedMixture) -> "NestedSampler":
        """Return a sampler that keeps some particles where ``hint`` is, however little they weigh."""
        return NestedSampler(self.inner, self.settings, self.exact_steps, self.general, hint)

    def memory(self, steps_back: int) -> int:
        return 1

    def outline(self) -> str:
        sizes = [(part.sampled, [part.size(k) for k in range(len(part.rows))]) for part in self.inner.parts]
        kinds = Counter(f"{'sampled' if sampled else 'exact'} slots {slots}" for sampled, slots in sizes)
        return f"parameters {self.inner.prior.names}, and " + ", ".join(
            f"{n} of {kind}" for kind, n in kinds.items()
        )

    def fits(self, state: Any) -> bool:
        if not isinstance(state, NestedState):
            return False
        population, origin, record, keys = state.population, state.origin, state.record, state.population.keys
        inners = [
            (state.steps, population.inner, self.filters),
            *((k, x, self.filters) for k, x in population.marks.items()),
        ]
        return (
            population.theta.shape == (len(self.inner.prior.rows), self.filters)
            and keys.table.shape
            == (len(keys.firsts), state.weights.log.size)
            == (len(keys.firsts) or 1, self.filters)
            and 0 <= record.first <= origin.first <= origin.scored_from <= record.last == state.steps
            and all(origin.first < steps <= state.steps for steps in population.marks)
            and all(self.inner.fits(*x) for x in inners)
            and (self.inner.fits(origin.first, origin.state, 1) if origin.state else origin.first == 0)
            and (origin.slopes is None or len(origin.slopes) == len(origin.state[0] if origin.state else ()))
            and self.inner.reads_within(record)
            and 1 <= state.effort.particles <= max(self.settings.particles, MOST_PARTICLES)
        )

    def footprint(self, state: NestedState) -> int:
        return sum(slots.size for slots in state.population.inner)

    # Moving on

    def start(self, theta: Array | None = None) -> NestedState:
        """Return the filter before any data, with draws from the prior unless ``theta`` is given."""
        settings, prior, rng = self.settings, self.inner.prior, self.settings.rng(0, MOVE)
        allowed = 1.0
        if theta is None:
            with one_blas_thread():
                theta, allowed = prior.draw_valid(self.filters, rng)
        theta = np.ascontiguousarray(
            theta + prior.discrete[:, None] * rng.uniform(-0.49999, 0.49999, theta.shape)
        )
        inner_particles = LEAST_PARTICLES if self._has_theta else settings.particles
        effort = Effort(inner_particles if self.inner.sampled else 1, settings.proposal == "guided")
        zeros, keys = np.zeros(self.filters), Keys.fresh(self.filters, rng)
        population = Population(theta, zeros, zeros, self.inner.initial(self.filters, effort), {}, keys)
        # The share of the prior that a transform rules out is lost to the evidence, as in PyMC.
        weights = Weights(np.zeros(self.filters), math.log(self.filters / allowed), self.filters)
        return NestedState(0, 0.0, (), population, weights, Record.of(0, []), Origin(), effort)

    def step(self, state: NestedState, data: StepData, threads: int = 1) -> tuple[NestedState, StepInfo]:
        new, info = self._absorbed(state, data, threads)
        if info.resampled and (summary := new.origin.prior) is not None:
            reach = np.median(summary.distances(new.population.theta)) - math.sqrt(len(new.population.theta))
            if reach > _BEYOND_SUMMARY:
                raise ImpossibleObservationError(
                    f"At step {state.steps} the parameters {self.inner.prior.names} have left the region in "
                    f"which a summary can stand for the steps before {new.origin.scored_from}, which are no "
                    "longer kept. The filter has not moved. They seem to have changed: let them vary in "
                    "time, or start a filter on the recent data."
                )
        return (self.checked(new, threads) if is_check_due(new.steps, self.settings) else new), info

    def checked(self, state: NestedState, threads: int) -> NestedState:
        if not self._has_theta or state.origin.first or not (self.general or not self.inner.is_random):
            return state
        rng, target = check_rng(self.settings, state.steps), self.target(state, threads)
        ours = state.population.theta[:, np.sort(equal_weight(state.weights.normalised, self.filters, rng))]
        with one_blas_thread():
            if self.inner.is_random:
                self._check_by_paths(state, ours, rng, threads)
            elif (density := self.posterior(state, threads)) is not None:
                if better := better_draws(density, ours, self.typical_point(rng), rng):
                    state = self.settled(better[0], state.record, state.recent, better[1], threads)
                    return state._replace(trouble=better[2])
            elif lost := lost_mass(target, ours, rng):
                weights = Weights.equal(self.filters)
                return state._replace(
                    population=lost[0], weights=weights, log_evidence=lost[1], found=lost[2], trouble=""
                )
        return state

    def _check_by_paths(
        self, state: NestedState, ours: Array, rng: np.random.Generator, threads: int
    ) -> None:
        """Inner filters are tuned where the particles are, so a region in which they are poor may vanish."""
        assert self.general is not None
        record, rows = (
            self.plain_record(state),
            [list(self.space.prior.rows).index(row) for row in self.inner.prior.rows],
        )
        if (state.steps * self.space.chart(state.steps).size) > _MOST_CHECKED:
            return
        density = self.general.posterior(record, threads)
        spent = _SWEEPS_SO_FAR * self.inner.cost(state.effort) * state.steps * self.filters
        scouts = scouting(
            density, self.general.typical_point(record, rng), rng, spent / 3, weighs_modes=False
        )
        if scouts is None or distance(ours, scouts.points.position[rows]) <= SUSPECT:
            return
        paths = self.general.points_of_states(self.paths([state], state.steps, 512, rng)[0], record)
        found = reconciled(density, paths, scouts, rng)
        if found and distance(ours, found.points.position[rows]) > SUSPECT:
            reason = "a fit of all the data found mass that the inner filters had lost"
            raise SlowRouteError(reason, self.general.because(reason))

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

    def settled(
        self, theta: Array, record: Record, recent: Sequence[StepData], log_evidence: float, threads: int
    ) -> NestedState:
        """Return the state whose parameters are these draws of equal weight, with new inner filters."""
        state, rng, span = self.start(theta), self.settings.rng(record.last, MOVE), self.settings.history + 1
        theta = theta if self.inner.prior.discrete.any() and (theta % 1).any() else state.population.theta
        marks = tuple(
            m for m in (record.last // span * span - span, record.last // span * span) if m > 0 and span > 1
        )
        target = Target(self.inner, Origin(), record, state.effort, marks, threads=threads)
        if self.inner.sampled and self._has_theta:
            target = replace(
                target, effort=choose_effort(target, theta, self.settings.proposal == "auto", rng)[0]
            )
        population = refiltered(
            target, theta, tuple(range(0, record.last, 8)) if self.inner.laplace else (0,), rng
        )
        weights = Weights.equal(self.filters).times(
            np.where(target.log_likelihood(population) > -np.inf, 0.0, -np.inf)
        )
        return NestedState(
            record.last, log_evidence, tuple(recent), population, weights, record, Origin(), target.effort
        )

    def _absorbed(self, state: NestedState, data: StepData, threads: int) -> tuple[NestedState, StepInfo]:
        now, recent, record = state.steps, (*state.recent[-self.space.data_memory :], data), state.record
        if now - record.first >= self.window or (
            record.size > _RECORD_VALUES and now - record.first > self.exact_steps
        ):
            state = self._forgetting(state, threads)
        population, weights, effort = state.population, state.weights, state.effort
        segment = recorded = self.space.stage(now).segment(recent)
        doubt = ""
        if laplace := self.inner.laplace:
            theta, slots = self.inner.values(population.theta), population.inner[0]
            with one_blas_thread():
                recorded, doubt = laplace.with_sites(
                    theta, slots, weights.normalised, state.record, population.keys, segment
                )
        record = state.record.appended(recorded)
        moved, after = self._propagated(state, record, effort, threads)
        if self.filters == 1 and self.inner.sampled:
            moved, after, effort = self._guided_if_better(state, record, moved, after)
        elif (
            self.inner.sampled
            and after.ess < min(_TEMPER_BELOW, self.settings.resampler.threshold) * self.filters
        ):
            # The fault may be the inner filters'. Tempering must keep to one estimate, so mend them first.
            state = self._retuned(state, record, threads)
            if state.effort != effort:
                moved, after = self._propagated(state, record, effort := state.effort, threads)
        if not after.ess:
            raise impossible(self.space, data, now, segment)
        if self.settings.history and (now + 1) % (self.settings.history + 1) == 0:
            kept = {
                steps: mark for steps, mark in moved.marks.items() if steps >= now - self.settings.history
            }
            moved = moved._replace(marks=kept | {now + 1: moved.inner})
        new = NestedState(
            now + 1,
            state.log_evidence + after.log_total,
            recent,
            moved,
            after,
            record,
            state.origin,
            state.effort,
        )
        guided = effort.guided or self.inner.laplace is not None
        if now and self.filters > 1 and self.settings.resampler.threshold and self._redraws_all(new):
            rng = self.settings.rng(new.steps, GUIDE)
            with one_blas_thread():
                wasted = wasted_paths(self.target(state, threads), population, weights, rng)
                if wasted >= _FEW_WASTED and (afresh := self._afresh(state, new, rng, threads)):
                    new, info = afresh
                    return new._replace(trouble=doubt or new.trouble), info
            doubt = doubt or self._unless_relieved(
                state, _waste(wasted), "the paths that a Gaussian proposes are wasted"
            )
        if self.filters > 1 and self.settings.resampler.is_due(after.ess, self.filters):
            with one_blas_thread():
                new, increment, ess = self._rejuvenated(new, weights, state.log_evidence, threads)
                evidence = self._direct_evidence(new, threads)
                new = new._replace(
                    log_evidence=state.log_evidence + increment if evidence is None else evidence
                )
                if self.hint is not None:
                    rng, target = self.settings.rng(new.steps, EXPORT), self.target(new, threads)
                    population, weights = seeded(target, new.population, self.hint, new.log_evidence, rng)
                    new = new._replace(
                        population=population,
                        weights=weights,
                        log_evidence=new.log_evidence + weights.log_total,
                    )
            return new._replace(trouble=doubt or new.trouble), StepInfo(ess, increment, True, guided)
        ess = self.ess(new) if self.filters > 1 or self.inner.sampled else float(self.settings.particles)
        if trouble := doubt or collapse(ess, self.settings.particles, self.settings.proposal):
            new = new._replace(trouble=trouble)
        return new, StepInfo(ess, after.log_total, False, guided)

    def _direct_evidence(self, state: NestedState, threads: int) -> float | None:
        """Estimate the whole record's evidence afresh, if that is precise. A running sum gathers errors."""
        if self.inner.sampled or self.inner.laplace or state.origin.first:
            return None
        rng = self.settings.rng(state.steps, GUIDE)
        _, weights = importance_sampled(self.target(state, threads), state.population.theta, rng)
        return weights.log_total if weights.ess > PRECISE * self.filters else None

    def _redraws_all(self, state: NestedState) -> bool:
        """Say whether each particle draws its whole path from the sites, back to the first step."""
        laplace = self.inner.laplace
        return bool(laplace and laplace.trail_length(state.population.inner[0], state.steps) == state.steps)

    def _afresh(
        self, before: NestedState, after: NestedState, rng: np.random.Generator, threads: int
    ) -> tuple[NestedState, StepInfo] | None:
        """Take a step by direct importance sampling, unless that leaves too few particles."""
        guide = after.weights if after.weights.ess > _TEMPER_BELOW * self.filters else before.weights
        draws = after.population.theta[:, equal_weight(guide.normalised, self.filters, rng)]
        population, weights = importance_sampled(self.target(after, threads), draws, rng)
        if weights.ess < _USABLE * self.filters:
            return None
        state = after._replace(population=population, weights=weights, log_evidence=weights.log_total)
        if is_due := self.settings.resampler.is_due(weights.ess, self.filters):
            state = self.moved(state, 1.0, rng, threads)
        return state, StepInfo(weights.ess, after.weights.log_total, is_due, True)

    def _propagated(
        self, state: NestedState, record: Record, effort: Effort, threads: int
    ) -> tuple[Population, Weights]:
        kernel, population = _Propagation(self.inner, effort, threads), state.population
        return loop.step(kernel, population.theta, population, state.weights, record, loop.NEVER, 0)[:2]

    def _retuned(self, state: NestedState, record: Record, threads: int) -> NestedState:
        """Return the state before a step, with inner filters that are good enough for that step too."""
        rng, target, population = (
            self.settings.rng(state.steps, GUIDE),
            self.target(state, threads),
            state.population,
        )
        theta = population.theta[:, equal_weight(state.weights.normalised, self.filters, rng)]
        effort, _ = choose_effort(
            replace(target, record=record, power=0.0), theta, self.settings.proposal == "auto", rng
        )
        if effort == state.effort:
            return state
        self._check_effort(state, effort)
        population = refiltered(
            replace(target, effort=effort), population.theta, population.keys.firsts[:1], rng
        )
        return state._replace(population=population, effort=effort)

    def _guided_if_better(
        self, state: NestedState, record: Record, moved: Population, weights: Weights
    ) -> tuple[Population, Weights, Effort]:
        """A lone filter has a set number of particles, so it takes a poor step again with the guide."""
        ess = self.inner.least_ess(moved.inner) if weights.ess else 0.0
        if (
            self.settings.proposal == "auto"
            and ess < GUIDE_BELOW * state.effort.particles
            and self.inner.guided_parts
        ):
            effort = state.effort._replace(guided=True)
            guided, after = self._propagated(state, record, effort, 1)
            if after.ess and self.inner.least_ess(guided.inner) > 2 * ess:
                return guided, after, effort
        return moved, weights, state.effort

    def _unless_relieved(self, state: NestedState, trouble: str, reason: str) -> str:
        """Return ``trouble``, or if there is any and whole paths can take over, give way to them."""
        if trouble and self.general and not state.origin.first:
            raise SlowRouteError(reason, self.general.because(reason))
        return trouble

    def _check_effort(self, state: NestedState, effort: Effort) -> None:
        steps = state.steps - state.origin.first
        if effort.particles > _SHARP * steps and self.inner.cost(effort) * steps * self.filters > _SLOW_SWEEP:
            reason = f"each inner filter would need {effort.particles} particles"
            self._unless_relieved(state, reason, reason)

    def _rejuvenated(
        self, state: NestedState, before: Weights, log_evidence: float, threads: int
    ) -> tuple[NestedState, float, float]:
        """Resample and move. If the step left few particles, take it again by degrees, with moves between.

        Also return the step's log evidence, and the least ESS on the way. ``log_evidence`` is that before it.
        """
        rng, count = self.settings.rng(state.steps, REJUVENATE), self.filters
        try:
            if (density := self.posterior(state, threads, state.steps - 1)) is not None:
                found = temper(density.at, state.population.theta, before.log, density.cost, rng)
                population = self.target(state, threads).run(found.points.position, Keys.fresh(count, rng))
                state = state._replace(population=population, weights=Weights.equal(count))
                return state, found.log_ratio + before.times(np.zeros(count)).log_total, found.least_ess
            if taken := self._by_degrees(state, before, rng, threads):
                return taken
            # From where the particles are, the way is long. From the prior it may be short.
            population, evidence = tempered(self.target(state, threads), None, count, rng)
        except TooFarError as error:
            raise too_far(state.steps - 1, error) from error
        state = state._replace(population=population, weights=Weights.equal(count))
        return state, evidence - log_evidence, count / 2

    def _by_degrees(
        self, state: NestedState, weights: Weights, rng: np.random.Generator, threads: int
    ) -> tuple[NestedState, float, float] | None:
        """Temper the latest step in. Return nothing if that is slow, and the whole record can be instead."""
        count, power, increment, least, trouble = self.filters, 0.0, 0.0, float(self.filters), ""
        for temperatures in range(1, _MOST_TEMPERATURES + 1):
            latest, rise = np.nan_to_num(state.population.latest, nan=-np.inf, neginf=-np.inf), 1 - power
            if weights.times(rise * latest).ess < _TEMPER_BELOW * count:
                rise = largest_rise(weights.log, latest, rise, _TEMPER_TO)
            weights, power = weights.times(rise * latest), 1.0 if rise == 1 - power else power + rise
            increment, least = increment + weights.log_total, min(least, weights.ess)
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
                self._unless_relieved(state, "slow", "an observation was far from all the particles")
        raise TooFarError(f"{temperatures} temperatures reached a power of {power:.2g}")

    def moved(self, state: NestedState, power: float, rng: np.random.Generator, threads: int) -> NestedState:
        """Resample, give the inner filters the particles that they need, and move."""
        resampler, kernel = (
            replace(self.settings.resampler, threshold=1.0),
            _Propagation(self.inner, state.effort, 1),
        )
        population, weights, _ = loop.resample(
            kernel, state.population, state.weights, resampler, int(rng.integers(2**63))
        )
        target, trouble = replace(self.target(state, threads), power=power), ""
        if self.inner.sampled and power == 1:
            effort, variance = choose_effort(target, population.theta, self.settings.proposal == "auto", rng)
            if effort != target.effort:
                self._check_effort(state, effort)
                target = replace(target, effort=effort)
                population = refiltered(target, population.theta, population.keys.firsts[:1], rng)
            if variance > _HOPELESS_VARIANCE:
                trouble = (
                    f"the log likelihood's estimate has a variance of {variance:.0f} with "
                    f"{effort.particles} inner "
                    "particles, the most allowed, so the posterior is not to be trusted. Look for a "
                    "wild observation, "
                    "or try a likelihood with heavier tails or a state of fewer dimensions."
                )
        elif power == 1 and self.inner.laplace:
            if self.inner.laplace.ratio_spread(population.inner[0]) > _POOR_SITES:
                target, population = with_better_sites(target, population, rng)
            if not self._redraws_all(state):
                trouble = _waste(wasted_paths(target, population, weights, rng))
        population, memory, sweeps = rejuvenate(target, population, rng)
        if memory > _STUCK and not trouble:
            trouble = (
                f"{sweeps} rounds of moves left the parameters {self.inner.prior.names} much where "
                "they were, so their "
                "posterior is not to be trusted. Look for a wild observation, or try more particles, "
                "narrower priors or fewer parameters."
            )
        self._unless_relieved(state, trouble, "the inner filters are too poor for the moves")
        if power == 1 and self.inner.is_random:
            population = population._replace(keys=population.keys.branching(state.steps, rng))
        return state._replace(
            population=population,
            weights=weights,
            record=target.record,
            effort=target.effort,
            trouble=trouble,
        )

    def _forgetting(self, state: NestedState, threads: int) -> NestedState:
        """Replace the record, but for its last steps, by a prior fitted to the present posterior."""
        now, record, rng = state.steps, state.record, self.settings.rng(state.steps, MOVE)
        first = now - min(self._burn_in, max((now - record.first) // 2, self.settings.history + 1))
        if first <= state.origin.first:
            return state
        with one_blas_thread():
            if self.filters > 1:
                state = self.moved(state, 1.0, rng, threads)
            population, origin = (
                state.population,
                self.target(state, threads).origin_at(first, state.population, rng),
            )
        laplace = self.inner.laplace
        kept = state.record.since(
            first - (laplace.trail_length(origin.state[0], first) if laplace and origin.state else 0)
        )
        population = population._replace(
            log_likelihood=np.zeros(self.filters),
            marks={steps: mark for steps, mark in population.marks.items() if steps > first},
            keys=population.keys.since(kept.first),
        )
        return state._replace(population=population, record=kept, origin=origin)


def nested_sampler(
    space: StateSpace, settings: FilterSettings, exact_steps: int = 0, general: PathSampler | None = None
) -> NestedSampler:
    """Asking for a proposal by name is asking for particles, so then nothing is marginalised."""
    inner = InnerFilter(space, marginalise=settings.proposal == "auto")
    return NestedSampler(inner, settings, exact_steps, general)


def _waste(share: float) -> str:
    return (share > _MOST_WASTED) * (
        f"the state's posterior is far from Gaussian, so {share:.0%} of the proposed paths are "
        "wasted and the log evidence may be much too low. Narrow the vague priors."
    )
