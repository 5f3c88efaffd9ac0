"""SMC²: the nested sampler, where the inner filters are particle filters.

Their estimates of the likelihood are unbiased, so the parameters' posterior stays exact (Chopin, Jacob and
Papaspiliopoulos, 2013). The estimates grow noisier with the record, and the filters are then exchanged for
better ones.
"""

from dataclasses import replace

import numpy as np

from ..filters.inner import LEAST_PARTICLES, Effort
from ..filters.record import Record
from ..hmc.tempering import TooFarError
from ..numerics.arrays import Array
from ..numerics.threads import one_blas_thread
from .checks import SUSPECT, check_rng, distance, is_rugged, reconciled, scouting
from .effort import approximation_serves, choose_effort
from .moves import refiltered
from .nested import TEMPER_BELOW, NestedSampler
from .nested_draws import NestedState
from .population import Population, Target
from .sampler import GUIDE, GUIDE_BELOW, too_far
from .tempering import exchanged

APPROXIMATED_WINDOW = 2**15
"""The most steps that a move runs over, where a Gaussian approximation stands in for the particles."""

_SLOW_SWEEP, _SHARP = 1.5e9, 8  # operations, and inner particles for each step
_HOPELESS_VARIANCE = 5.0
_MOST_CHECKED = 2000  # entries of a path
_SWEEPS_SO_FAR = 10  # about what a run has cost, in passes over all its data


class EstimatingSampler(NestedSampler):
    """Any nested sampler whose inner filters only estimate the likelihood."""

    _has_exact_filters = False

    def _has_precise_likelihood(self, state: NestedState) -> bool:
        return bool(state.effort.approximated)

    def _exchanged(
        self,
        state: NestedState,
        target: Target,
        draws: Array,
        rng: np.random.Generator,
        epochs: tuple[int, ...] = (0,),
    ) -> NestedState:
        """Return particles of equal weight with the filters of ``target``, in place of ``draws``."""
        population, weights = exchanged(target, draws, rng, epochs)
        state = state._replace(
            population=population, weights=weights, record=target.record, effort=target.effort
        )
        return self._resampled(state, rng)

    def checked(self, state: NestedState, threads: int) -> NestedState:
        """Inner filters are tuned where the particles are, so a region in which they are poor may vanish."""
        if not self._has_theta or state.origin.first:
            return state
        rng = check_rng(self.settings, state.steps)
        ours = self._equal_draws(state, rng)
        with one_blas_thread():
            if self.settings.proposal == "auto" and approximation_serves(
                self.target(state, threads), ours, rng
            ):
                effort = state.effort._replace(approximated=min([state.steps, *state.population.marks]))
                better = self._with_lost_mass(state._replace(effort=effort), ours, rng, threads)
                return state if better.population is state.population else better
            if self.general and state.steps * self.space.chart(state.steps).size <= _MOST_CHECKED:
                return self._checked_by_paths(state, ours, rng, threads)
        return state

    def _checked_by_paths(
        self, state: NestedState, ours: Array, rng: np.random.Generator, threads: int
    ) -> NestedState:
        """Give way if chains find other mass, and move once more if they differ by a little."""
        assert self.general is not None
        record = self.plain_record(state)
        rows = [list(self.general.density.prior.rows).index(row) for row in self.inner.prior.rows]
        density = self.general.posterior(record, threads)
        spent = _SWEEPS_SO_FAR * self.inner.cost(state.effort) * state.steps * self.filters
        scouts = scouting(
            density, self.general.typical_point(record, rng), rng, spent / 3, weighs_modes=False
        )
        gap = 0.0 if scouts is None else distance(ours, scouts.points.position[rows])
        if gap > SUSPECT:
            paths = self.general.points_of_states(self.paths([state], state.steps, 512, rng)[0], record)
            found = reconciled(density, paths, scouts, rng)
            if found and distance(ours, found.points.position[rows]) > SUSPECT:
                self._give_way(state, "a fit of all the data found mass that the inner filters had lost")
        return self.moved(state, 1.0, rng, threads) if gap > SUSPECT / 2 and not state.trouble else state


class InnerParticleSampler(EstimatingSampler):
    """With no parameters it is one filter, whose units have the ``particles`` that were asked for."""

    def window(self, state: NestedState) -> int:
        return max(super().window(state), APPROXIMATED_WINDOW if state.effort.approximated else 0)

    def _first_effort(self) -> Effort:
        particles = LEAST_PARTICLES if self._has_theta else self.settings.particles
        return Effort(particles, self.settings.proposal == "guided")

    def _extended(
        self, state: NestedState, segment: Array, threads: int
    ) -> tuple[NestedState, NestedState, bool]:
        record = state.record.appended(segment)
        after = self._reweighted(state, record, state.effort, threads)
        if self.filters == 1:
            guided = self._guided_if_better(state, after)
            return state, guided or after, state.effort.guided or guided is not None
        if after.weights.ess < min(TEMPER_BELOW, self.settings.resampler.threshold) * self.filters:
            # The fault may be the inner filters'. Tempering must keep to one estimate, so mend them first.
            retuned = self._retuned(state, record, threads)
            if retuned is not state:
                state, after = retuned, self._reweighted(retuned, record, retuned.effort, threads)
        return state, after, state.effort.guided

    def _guided_if_better(self, before: NestedState, after: NestedState) -> NestedState | None:
        """A lone filter has a set number of particles, so it takes a poor step again with the guide."""
        ess = self.inner.least_ess(after.population.inner) if after.weights.ess else 0.0
        is_poor = ess < GUIDE_BELOW * before.effort.particles
        if not (self.settings.proposal == "auto" and is_poor and self.inner.guided_parts):
            return None
        guided = self._reweighted(before, after.record, before.effort._replace(guided=True), 1)
        return (
            guided if guided.weights.ess and self.inner.least_ess(guided.population.inner) > 2 * ess else None
        )

    def _retuned(self, state: NestedState, record: Record, threads: int) -> NestedState:
        """Return the state before a step, with inner filters that are good enough for that step too."""
        rng, target = self.settings.rng(state.steps, GUIDE), self.target(state, threads)
        with one_blas_thread():
            draws = self._equal_draws(state, rng)
            effort, _ = self._effort(replace(target, record=record, power=0.0), draws, rng)
            if effort == state.effort:
                return state
            self._check_effort(state, effort)
            if not state.steps:
                return state._replace(
                    population=state.population._replace(inner=self.inner.initial(self.filters, effort)),
                    effort=effort,
                )
            try:
                return self._exchanged(state, replace(target, effort=effort), draws, rng)
            except TooFarError as error:
                raise too_far(state.steps, error) from error

    def _adapted(self, state: NestedState, rng: np.random.Generator, threads: int) -> NestedState:
        target, theta = self.target(state, threads), state.population.theta
        effort, variance = self._effort(target, theta, rng)
        if effort != state.effort:
            self._check_effort(state, effort)
        target = replace(target, effort=effort)
        if variance <= _HOPELESS_VARIANCE:
            return state if effort == state.effort else self._exchanged(state, target, theta, rng)
        self._give_way(state, "the inner filters are too poor for the moves")
        return state._replace(
            population=state.population if effort == state.effort else refiltered(target, theta, (0,), rng),
            effort=effort,
            trouble=f"the log likelihood's estimate has a variance of {variance:.0f} with {effort.particles} "
            "inner particles, the most allowed, so the posterior is not to be trusted. Look for a wild "
            "observation, or try a likelihood with heavier tails or a state of fewer dimensions.",
        )

    def _filtered(self, target: Target, theta: Array, rng: np.random.Generator) -> tuple[Population, Effort]:
        effort = self._effort(target, theta, rng)[0] if self._has_theta else target.effort
        return super()._filtered(replace(target, effort=effort), theta, rng)

    def _effort(self, target: Target, draws: Array, rng: np.random.Generator) -> tuple[Effort, float]:
        return choose_effort(target, draws, self.settings.proposal == "auto", rng)

    def _check_effort(self, state: NestedState, effort: Effort) -> None:
        """Give way where the filters would be slow, unless whole paths would be slower still."""
        general, steps = self.general, state.steps
        is_slow = (
            effort.particles > _SHARP * steps and self.inner.cost(effort) * steps * self.filters > _SLOW_SWEEP
        )
        if general is None or state.origin.first or not is_slow:
            return
        record, rng = self.plain_record(state), check_rng(self.settings, steps)
        if not is_rugged(general.posterior(record, 1), general.typical_point(record, rng), rng):
            self._give_way(state, f"each inner filter would need {effort.particles} particles")
