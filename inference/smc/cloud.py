"""One cloud of particles, each a whole state of the model: the plain particle filter.

Any static parameters ride in the particles, and Liu and West's kernel keeps them diverse. That costs the same
at every step, and is only approximate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import normal_noise
from ..numerics.threads import one_blas_thread
from ..numerics.weights import normalise
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from . import loop
from .guide import Guide
from .liu_west import StaticsGivenState, rejuvenate
from .loop import Weights
from .sampler import (
    GUIDE,
    GUIDE_BELOW,
    MOVE,
    REJUVENATE,
    RESAMPLE,
    FilterSettings,
    StepInfo,
    collapse,
    impossible,
)
from .smoothing import CloudState, parents, sample_paths

UNFAVOURED_SHARE = 0.1
"""This share of a guided step's parents is chosen by weight alone, in case the look ahead is wrong."""

WORN_OUT = 0.15
"""Each resampling adds about 1 / ESS of a parameter's variance to its error. This much is too much."""


@dataclass(slots=True)
class _Bootstrap:
    """The loop's kernel: particles move by the prior."""

    space: StateSpace
    settings: FilterSettings
    state: CloudState
    threads: int = 1

    def take(self, particles: Array, ancestors: Indices) -> Array:
        """Copy the parents, and move their static parameters within the posterior."""
        state, taken = self.state, particles.take(ancestors, axis=1)
        stage = self.space.stage(state.steps - 1)
        if size := stage.static_size:
            noise = normal_noise(self.settings.key(state.steps, REJUVENATE), size, len(ancestors))
            with one_blas_thread():
                fitted = StaticsGivenState.fit(stage, particles, state.weights.normalised)
                taken[:size] = rejuvenate(
                    taken[:size], fitted.means[:, ancestors], fitted.axes, state.weights.ess, noise
                )
        return taken

    def propagate(self, theta: None, particles: Array, segment: Array) -> tuple[Array, Array]:
        now, key = self.state.steps, self.settings.key(self.state.steps, MOVE)
        stage = self.space.stage(now)
        if now:
            return stage.bootstrap(particles, segment, key, self.threads)
        noise = normal_noise(key, stage.noise_size, particles.shape[1])
        moved = np.ascontiguousarray(stage.evaluate(stage.advance, segment, particles, noise, key=key))
        return moved, self.log_likelihood(moved, segment)

    def log_likelihood(self, particles: Array, segment: Array) -> Array:
        # A draw that its transform rules out, such as an unordered one, is outside the prior.
        is_valid = np.isfinite(particles[: self.space.prior.width]).all(axis=0)
        return np.where(
            is_valid, self.space.stage(self.state.steps).log_likelihood(particles, segment), -np.inf
        )


class _Moved(NamedTuple):
    particles: Array
    weights: Weights
    ancestors: Indices | None


@dataclass(frozen=True)
class CloudSampler:
    space: StateSpace
    settings: FilterSettings

    def with_settings(self, settings: FilterSettings, exact_steps: int = 0) -> "CloudSampler":
        return CloudSampler(self.space, settings)

    def memory(self, steps_back: int) -> int:
        return steps_back + 1

    def outline(self) -> str:
        return "one cloud"

    def fits(self, state: Any) -> bool:
        if not isinstance(state, CloudState) or state.steps < 0:
            return False
        count, width = self.settings.particles, self.space.stage(state.steps - 1).width if state.steps else 0
        has_parents = state.ancestors is None or 0 <= state.ancestors.min() <= state.ancestors.max() < count
        return state.particles.shape == (width, count) == (width, state.weights.log.size) and bool(
            has_parents
        )

    def footprint(self, state: CloudState) -> int:
        return state.particles.size + 2 * self.settings.particles

    def checked(self, state: CloudState, threads: int) -> CloudState:
        return state  # it keeps no past data

    def start(self) -> CloudState:
        count = self.settings.particles
        return CloudState(0, 0.0, (), np.empty((0, count)), Weights.equal(count), None, False, 0.0)

    def step(self, state: CloudState, data: StepData, threads: int = 1) -> tuple[CloudState, StepInfo]:
        settings, now, stage = self.settings, state.steps, self.space.stage(state.steps)
        recent = (*state.recent[-self.space.data_memory :], data)
        segment, kernel = stage.segment(recent), _Bootstrap(self.space, settings, state, threads)

        guided = self._guided(kernel, segment) if state.needs_guide or settings.proposal == "guided" else None
        if guided is None:
            resampler, key = settings.resampler if now else loop.NEVER, settings.key(now, RESAMPLE)
            particles, weights, ancestors = loop.step(
                kernel, None, state.particles, state.weights, segment, resampler, key
            )
            ess, needs_guide = weights.ess, False
            # With few particles the ESS cannot fall far, so an ESS of about one is poor too.
            is_poor = ess < max(
                GUIDE_BELOW * (state.weights.ess if ancestors is None else settings.particles), 1.5
            )
            if is_poor and settings.proposal == "auto" and not state.needs_guide:
                guided = self._guided(kernel, segment)
        if guided is not None:
            (particles, weights, ancestors), ess, needs_guide = guided
        if not weights.ess:
            raise impossible(self.space, data, now, segment)

        trouble, wear = collapse(ess, settings.particles, settings.proposal), state.wear
        if stage.static_size and ancestors is not None:
            wear += 1 / state.weights.ess
            if wear >= WORN_OUT and math.frexp(wear / WORN_OUT)[1] > math.frexp(state.wear / WORN_OUT)[1] * (
                state.wear >= WORN_OUT
            ):
                trouble = trouble or (
                    "the kernel's errors have added up to much of the static parameters' posterior "
                    "spread, so they "
                    "have degenerated and are not to be trusted. Use parameters='auto', or many more "
                    "particles."
                )
        evidence = state.log_evidence + weights.log_total
        new = CloudState(now + 1, evidence, recent, particles, weights, ancestors, needs_guide, wear, trouble)
        return new, StepInfo(float(ess), weights.log_total, ancestors is not None, guided is not None)

    def _guided(self, kernel: _Bootstrap, segment: Array) -> tuple[_Moved, float, bool] | None:
        """Take the step with the guide, if it has one. Also return its ESS, and whether to stay guided."""
        state, stage = kernel.state, self.space.stage(kernel.state.steps)
        if stage.gradient is None:
            return None
        with one_blas_thread():
            guide = Guide(
                stage,
                state.particles,
                state.weights.normalised,
                segment,
                self.settings.key(state.steps, GUIDE),
            )
            if guide.has_other_modes:
                return None
            (origins, before, ancestors), log_choice = self._foreseen_parents(kernel, guide)
            particles, log_ratio = guide.propose(origins)
        log_ratio += log_choice
        with np.errstate(invalid="ignore"):
            weights = before.times(log_ratio + kernel.log_likelihood(particles, segment))
            # What the ESS would have been with draws from the prior, as these draws estimate it
            unguided = math.exp(min(2 * weights.log_total - normalise(2 * weights.log - log_ratio)[1], 700.0))
        ess = weights.ess
        if ess and ancestors is not None and log_choice.any():
            # Looking ahead evens out the weights, even if one parent had all the children.
            ess = min(ess, 1 / np.square(np.bincount(ancestors, weights.normalised)).sum())
        stay = (
            state.steps > 0 and unguided < GUIDE_BELOW * before.ess
        )  # at step 0 the trouble is a vague prior
        return _Moved(np.ascontiguousarray(particles), weights, ancestors), ess, stay

    def _foreseen_parents(self, kernel: _Bootstrap, guide: Guide) -> tuple[_Moved, Array]:
        """Resample, if need be, in favour of the particles that can reach the data (Pitt and Shephard, 1999).

        Each copy of such a particle then takes its own step, where resampling afterwards would copy one step.
        Also return the log weights that undo the favour.
        """
        state, settings, count = kernel.state, self.settings, self.settings.particles
        if state.steps and settings.ess_threshold:
            ahead, weights = guide.look_ahead(state.particles), state.weights.normalised
            foreseen = state.weights.times(ahead)
            foreseen = foreseen if foreseen.ess and ahead.any() else state.weights
            if settings.resampler.is_due(foreseen.ess, count):
                chances = foreseen.normalised + UNFAVOURED_SHARE * (weights - foreseen.normalised)
                ancestors = settings.resampler.ancestors(chances, settings.key(state.steps, RESAMPLE))
                moved = _Moved(kernel.take(state.particles, ancestors), Weights.equal(count), ancestors)
                return moved, np.log(weights[ancestors] / chances[ancestors])
        return _Moved(state.particles, state.weights, None), np.zeros(count)

    def weights(self, state: CloudState) -> Array:
        return state.weights.normalised

    def ess(self, state: CloudState) -> float:
        return state.weights.ess

    def particles(self, states: Sequence[CloudState]) -> Array:
        return np.array([state.particles for state in states])

    def lagged(self, past: Sequence[CloudState], lag: int) -> tuple[Array, Array]:
        then, chosen = past[-1 - lag], np.arange(self.settings.particles)
        for back in range(1, lag + 1):
            chosen = parents(past[-back], chosen)
        return then.particles[:, chosen], self.space.stage(then.steps - 1).segment(then.recent)

    def paths(
        self, past: Sequence[CloudState], steps: int, draws: int, rng: np.random.Generator
    ) -> tuple[list[Array], list[Array]]:
        past = list(past)[-steps:]
        segments = [self.space.stage(state.steps - 1).segment(state.recent) for state in past]
        return sample_paths(self.space, past, segments, draws, rng), segments
