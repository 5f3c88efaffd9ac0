"""One step of the particle filter: resample if need be, move, and weight."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ImpossibleObservationError
from ..numerics.arrays import Array
from ..numerics.counter_rng import derive_key, fill_uniform, normal_noise
from ..numerics.resampling import SCHEMES
from ..numerics.threads import one_blas_thread
from ..numerics.weights import normalise
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .guide import Guide
from .rejuvenation import StaticsGivenState, rejuvenate

PROPOSALS = ("auto", "bootstrap", "guided")

GUIDE_BELOW = 0.15
"""``proposal="auto"`` guides a step where the bootstrap would keep less than this share of the ESS."""

UNFAVOURED_SHARE = 0.1
"""This share of a guided step's parents is chosen by weight alone, in case the look ahead is wrong."""

# Each use of random numbers within a step has its own stream.
_MOVE, _RESAMPLE, _REJUVENATE, _GUIDE, EXPORT, _STREAMS = range(6)


@dataclass(frozen=True)
class Settings:
    """What stays the same from step to step; see :class:`driftbayes.ParticleFilter`."""

    particles: int
    proposal: str
    resampling: str
    ess_threshold: float
    seed: int

    def replicate(self, number: int) -> "Settings":
        """Return the settings of an independent filter. Number 0 is this one."""
        return replace(self, seed=int(derive_key(self.seed, -number - 1))) if number else self

    def resamples_at(self, ess: float) -> bool:
        return ess < self.ess_threshold * self.particles or self.ess_threshold == 1

    def is_collapse(self, ess: float) -> bool:
        """Whether ``ess`` is below 10 or 0.1% of the particles, and also below a tenth of them."""
        return ess < min(max(10, self.particles / 1000), self.particles / 10)

    def key(self, step: int, stream: int) -> int:
        return derive_key(self.seed, step * _STREAMS + stream)


class StepInfo(NamedTuple):
    """What happened in one step.

    Attributes
    ----------
    ess : float
        The effective sample size of the new weights. Where a guided step chose its parents by looking ahead,
        the children of one parent count as one.
    log_evidence_increment : float
        The log density of this step's observations, given those before.
    resampled : bool
        Whether the step began by resampling.
    guided : bool
        Whether it used the guided proposal.
    """

    ess: float
    log_evidence_increment: float
    resampled: bool
    guided: bool


class FilterState(NamedTuple):
    """The filter between two steps. Its arrays are never changed."""

    steps: int  # taken so far
    particles: Array  # (width, particles)
    log_weights: Array  # (particles,) not normalised
    log_total: float
    ess: float
    log_evidence: float
    ancestors: NDArray[np.int64] | None  # in the state before; None if the step did not resample
    recent: tuple[StepData, ...]  # the latest steps' data
    needs_guide: bool

    @property
    def weights(self) -> Array:
        return normalise(self.log_weights)[0]


def initial_state(settings: Settings) -> FilterState:
    """Return the filter before any data."""
    count = settings.particles
    return FilterState(
        0, np.empty((0, count)), np.zeros(count), math.log(count), float(count), 0.0, None, (), False
    )


class _Parents(NamedTuple):
    """The particles from which a step sets out."""

    particles: Array
    log_weights: Array
    log_total: float
    ess: float
    ancestors: NDArray[np.int64] | None

    @classmethod
    def unchanged(cls, state: FilterState) -> "_Parents":
        return cls(state.particles, state.log_weights, state.log_total, state.ess, None)


def step(
    space: StateSpace, settings: Settings, state: FilterState, data: StepData, threads: int = 1
) -> tuple[FilterState, StepInfo]:
    """Absorb one step's data. The result does not depend on ``threads``.

    Raises
    ------
    ImpossibleObservationError
    """
    now, stage = state.steps, space.stage(state.steps)
    recent = (*state.recent[-space.data_memory :], data)
    arguments = stage.arguments(recent)

    guided = (state.needs_guide or settings.proposal == "guided") and stage.gradient is not None
    needs_guide = False
    if not guided:
        parents, key = _Parents.unchanged(state), settings.key(now, _MOVE)
        if now and settings.resamples_at(state.ess):
            weights = state.weights
            parents = _resample(space, settings, state, weights, chances=weights)
        previous, log_weights, log_total = parents.particles, parents.log_weights, parents.log_total
        if stage is space.stages[-1] and stage.fused:
            moved = stage.fused(previous, log_weights, log_total, arguments, key, threads)
        else:
            noise = normal_noise(key, stage.noise_size, settings.particles)
            with one_blas_thread():
                (particles,) = stage.advance(previous, noise, *arguments, seed=key)
                moved = _weigh(particles, log_weights - log_total, stage.log_likelihood(particles, arguments))
        # With few particles the ESS cannot fall far, so an ESS of about one is poor too.
        poor = moved[3] < max(GUIDE_BELOW * parents.ess, 1.5)
        guided = poor and settings.proposal == "auto" and stage.gradient is not None
    if guided:
        weights = state.weights
        with one_blas_thread():
            guide = Guide(stage, state.particles, weights, arguments, settings.key(now, _GUIDE))
            parents, log_choice = _foreseen_parents(space, settings, state, weights, guide)
            particles, log_ratio = guide.propose(parents.particles)
            log_ratio += log_choice
            log_weights = parents.log_weights - parents.log_total + log_ratio
            moved = _weigh(particles, log_weights, stage.log_likelihood(particles, arguments))
        # Stay guided, unless the bootstrap would have done well or the trouble was a vague prior.
        needs_guide = now > 0 and _bootstrap_ess(moved[1], moved[2], log_ratio) < GUIDE_BELOW * parents.ess

    particles, log_weights, increment, ess = moved
    if increment == -math.inf:
        raise ImpossibleObservationError(_impossible(space, data, now))
    evidence = state.log_evidence + increment
    new = FilterState(
        now + 1, particles, log_weights, increment, ess, evidence, parents.ancestors, recent, needs_guide
    )
    if guided and parents.ancestors is not None and log_choice.any():
        # Looking ahead evens out the weights, even if one parent had all the children.
        ess = min(ess, 1 / np.square(np.bincount(parents.ancestors, new.weights)).sum())
    return new, StepInfo(float(ess), increment, parents.ancestors is not None, guided)


def _foreseen_parents(
    space: StateSpace, settings: Settings, state: FilterState, weights: Array, guide: Guide
) -> tuple[_Parents, Array]:
    """Resample, if need be, in favour of the particles that can reach the data (Pitt and Shephard, 1999).

    Each copy of such a particle then takes its own step, where resampling afterwards would copy one step.
    Also return the log weights that undo the favour.
    """
    if state.steps and settings.ess_threshold:
        ahead = guide.look_ahead(state.particles)
        with np.errstate(invalid="ignore"):
            foreseen, _, ess = normalise(state.log_weights + ahead)
        if not (ess and ahead.any()):
            foreseen, ess = weights, state.ess
        if settings.resamples_at(ess):
            chances = foreseen + UNFAVOURED_SHARE * (weights - foreseen)
            parents = _resample(space, settings, state, weights, chances)
            return parents, np.log(weights[parents.ancestors] / chances[parents.ancestors])
    return _Parents.unchanged(state), np.zeros(settings.particles)


def _resample(
    space: StateSpace, settings: Settings, state: FilterState, weights: Array, chances: Array
) -> _Parents:
    """Draw parents by ``chances``, and move their static parameters within the posterior of ``weights``."""
    stage, count = space.stage(state.steps - 1), settings.particles
    uniforms, needed = np.empty(count), 1 if settings.resampling == "systematic" else count
    fill_uniform(settings.key(state.steps, _RESAMPLE), uniforms[:needed])
    ancestors = SCHEMES[settings.resampling](chances, uniforms)
    particles = state.particles.take(ancestors, axis=1)
    if size := stage.static_size:
        noise = normal_noise(settings.key(state.steps, _REJUVENATE), size, count)
        with one_blas_thread():
            fitted = StaticsGivenState.fit(stage, state.particles, weights)
            means = fitted.means[:, ancestors]
            particles[:size] = rejuvenate(particles[:size], means, fitted.axes, state.ess, noise)
    return _Parents(particles, np.zeros(count), math.log(count), count, ancestors)


def _weigh(particles: Array, log_weights: Array, log_likelihood: Array) -> tuple[Array, Array, float, float]:
    with np.errstate(invalid="ignore"):
        log_weights = log_weights + log_likelihood
    _, log_total, ess = normalise(log_weights)
    return np.array(particles, order="C"), log_weights, log_total, ess


def _bootstrap_ess(log_weights: Array, log_total: float, log_ratio: Array) -> float:
    """Estimate, from a guided step's own draws, the ESS that draws from the prior would have had."""
    with np.errstate(invalid="ignore"):
        return math.exp(min(2 * log_total - normalise(2 * log_weights - log_ratio)[1], 700.0))


def _impossible(space: StateSpace, data: StepData, now: int) -> str:
    names = sorted(space.feeds.observed & data.keys())
    message = f"No particle can explain the values of {names} at step {now}. The filter has not moved. "
    for name in names:
        if np.ndim(data[name]) and np.isnan(data[name]).any():
            return (
                message
                + f"If {name!r} is multivariate, its density may need a row to be all present or all NaN."
            )
    return message + "Check the covariates, and that the likelihood allows the values; NaN skips a value."
