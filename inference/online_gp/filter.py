"""A Rao-Blackwellised particle filter for the drifting softmax GP.

A particle is a path of hyperparameters: drift rates, length scales and so on. Given one, the latent values
are nearly Gaussian, so they are integrated out and never sampled. A step moves the inducing points, proposes
new hyperparameters, weights each particle by its evidence for the labels, and resamples.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftbayes.models import UNLABELLED

from ..gp.missing import impute
from ..gp.softmax import Array
from ..smc.errors import ImpossibleObservationError
from ..smc.resampling import systematic
from ..smc.weights import normalise
from . import inducing
from .belief import Basis, Belief
from .prior import Particles, Prior
from .softmax import expected_softmax

type Codes = NDArray[np.int64]

_FIRST_DRAWS = 4  # for each particle: the first batch meets the whole prior, later ones only a step from it
_SWEEPS = 3
_FEW_LABELS = 100  # with more, past the first batch, one sweep is enough
_BLOCK = 512  # rows at a time, which keeps the kernel's temporary arrays in the cache
_FARTHEST = 1e4  # standard deviations; beyond, squared distances would lose their precision
_ADVANCE, _FORECAST = range(2)  # streams of random numbers


@dataclass(frozen=True)
class Settings:
    """What stays the same from step to step."""

    particles: int
    n_inducing: int
    seed: int
    centre: NDArray[np.float64]
    scale: NDArray[np.float64]


@dataclass(frozen=True)
class State:
    """The filter after a step. Particles have equal weights, and copies share one belief."""

    settings: Settings
    step: int
    classes: int
    recent: NDArray[np.float64]  # (rows, features), standardised
    points: NDArray[np.float64]  # (inducing points, features), standardised
    scores: NDArray[np.float64]  # (particles, scores)
    family: NDArray[np.int64]  # (particles,) positions in beliefs, in increasing order
    beliefs: tuple[Belief, ...]


class Diagnostics(NamedTuple):
    """How a step went."""

    log_evidence: float  # of the batch's labels, given its features and all earlier batches
    ess: float  # before resampling
    moved: int  # inducing points


def start(prior: Prior, settings: Settings, X: Array, labels: Codes) -> tuple[State, Diagnostics]:
    """Absorb the first batch. ``labels`` run from 0 with no gap, or are ``UNLABELLED``."""
    rng = np.random.default_rng([settings.seed, 0, _ADVANCE])
    X = _standardise(settings, X)
    X = _fill(X, np.nan_to_num(X))
    recent = inducing.remember(X[:0], X, rng)
    points = inducing.follow(X[:0], recent, len(X), settings.n_inducing, rng)[1]
    classes = int(labels.max()) + 1

    count = settings.particles if prior.is_rate.size else 1
    scores = prior.draw(count if prior.is_rate.all() else _FIRST_DRAWS * count, rng)
    family = np.zeros(len(scores), dtype=np.int64)
    origin = State(settings, 0, classes, recent, points, scores, family, (Belief.zero(classes, len(points)),))
    variances = np.square(prior.decode(scores).amplitude), np.full(len(scores), prior.level_sd**2)
    state, log_evidence, ess = _select(prior, origin, variances, np.zeros(len(scores)), X, labels, count, rng)
    # One batch says nothing about the drift rates, so the copies that resampling made draw their own.
    scores = np.where(prior.is_rate, prior.draw(count, rng), state.scores)
    return replace(state, scores=scores), Diagnostics(log_evidence, ess, len(points))


def advance(prior: Prior, state: State, X: Array, labels: Codes, dt: float) -> tuple[State, Diagnostics]:
    """Absorb a batch, perhaps empty or unlabelled. Codes past the state's classes start new ones."""
    rng = np.random.default_rng([state.settings.seed, state.step + 1, _ADVANCE])
    X, count = complete(state, X), len(state.scores)
    state, moved = _make_room(prior, state, X, max(state.classes, int(labels.max(initial=0)) + 1), rng)
    if (labels != UNLABELLED).any():
        innovations, log_weights = prior.propose(count, rng)
    else:
        innovations, log_weights = prior.draw(count, rng), np.zeros(count)
    state = replace(state, step=state.step + 1, scores=prior.move(state.scores, dt, innovations))
    particles = prior.decode(state.scores)
    variances = np.square(particles.drift) * dt, np.square(particles.level_drift) * dt
    state, log_evidence, ess = _select(prior, state, variances, log_weights, X, labels, count, rng)
    return state, Diagnostics(log_evidence, ess, moved)


def probabilities(prior: Prior, state: State, X: Array, steps_ahead: float) -> Array:
    """Return class probabilities of shape (rows, classes).

    In a forecast each particle draws its next drift rates, but keeps its kernel, which changes slowly.
    """
    X = complete(state, X)
    rng = np.random.default_rng([state.settings.seed, state.step, _FORECAST])
    ahead = prior.decode(prior.move(state.scores, steps_ahead, prior.draw(len(state.scores), rng)))
    rates = np.square([ahead.drift, ahead.level_drift]).T * steps_ahead
    total = np.zeros((len(X), state.classes))
    basis = Basis(prior.kernel(prior.decode(state.scores.mean(axis=0, keepdims=True)), 0), state.points)
    for block in _blocks(len(X)):
        weights, reach = basis.at(X[block])
        for position, belief in enumerate(state.beliefs):
            mean, variance = belief.logits(weights)
            steps = Counter(map(tuple, belief.walks_per_logit * rates[state.family == position]))
            for (value_step, level_step), copies in steps.items():
                added = value_step * reach + level_step
                total[block] += copies * expected_softmax(mean, variance + added[:, None])
    return total / len(state.scores)


def complete(state: State, X: Array) -> Array:
    """Standardise rows, and fill in their missing values from the recent rows' correlations."""
    return _fill(_standardise(state.settings, X), state.recent)


def _make_room(
    prior: Prior, state: State, X: Array, classes: int, rng: np.random.Generator
) -> tuple[State, int]:
    """Bring the inducing points to the batch and add its new classes. Also return how many points moved."""
    recent = inducing.remember(state.recent, X, rng)
    kept, new = inducing.follow(state.points, recent, len(X), state.settings.n_inducing, rng)
    if len(new) or classes > state.classes:
        beliefs = []
        for belief, basis in _families(prior, state):
            if classes > state.classes:
                belief = belief.with_classes(classes, basis, prior.level_sd)
            beliefs.append(belief.relocated(basis, new, kept) if len(new) else belief)
        state = replace(state, points=np.vstack([state.points[kept], new]), beliefs=tuple(beliefs))
    return replace(state, classes=classes, recent=recent), len(new)


def _select(
    prior: Prior,
    state: State,
    variances: tuple[Array, Array],
    log_weights: Array,
    X: Array,
    labels: Codes,
    count: int,
    rng: np.random.Generator,
) -> tuple[State, float, float]:
    """Walk each particle's latent values by its ``variances``, weight it by the labels, and keep ``count``.

    Returns the new state, the log evidence and the effective sample size.
    """
    # One sweep depends on the order of the rows, and rows that come sorted by class are its worst case.
    order = rng.permutation(np.flatnonzero(labels != UNLABELLED))
    X, labels = X[order], labels[order]
    sweeps = _SWEEPS if state.step == 0 or len(X) <= _FEW_LABELS else 1
    particles = prior.decode(state.scores)
    beliefs, evidence = [], np.zeros(len(state.scores))
    for index, parent in enumerate(state.family):
        basis = Basis(prior.kernel(particles, index), state.points)
        belief = state.beliefs[parent].widened(basis, variances[0][index], variances[1][index])
        for block in _blocks(len(X)):
            belief, log_evidence = belief.conditioned(basis.at(X[block])[0], labels[block], sweeps)
            evidence[index] += log_evidence
        beliefs.append(belief)

    weights, log_total, ess = normalise(log_weights + evidence)
    if not ess:
        raise ImpossibleObservationError("No particle can explain these labels. Check the kernel and dt.")
    ancestors = systematic(weights, rng.random(count)) if len(X) else np.arange(count)
    survivors, family = np.unique(ancestors, return_inverse=True)
    kept = tuple(beliefs[index] for index in survivors)
    state = replace(state, scores=state.scores[ancestors], family=family, beliefs=kept)
    return state, log_total - normalise(log_weights)[1], ess


def _families(prior: Prior, state: State) -> Iterator[tuple[Belief, Basis]]:
    particles: Particles = prior.decode(state.scores)
    for position, belief in enumerate(state.beliefs):
        yield (
            belief,
            Basis(prior.kernel(particles, int(np.searchsorted(state.family, position))), state.points),
        )


def _blocks(rows: int) -> Iterator[slice]:
    return (slice(first, first + _BLOCK) for first in range(0, rows, _BLOCK))


def _standardise(settings: Settings, X: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.clip((X - settings.centre) / settings.scale, -_FARTHEST, _FARTHEST)


def _fill(X: Array, known: Array) -> Array:
    missing = np.isnan(X)
    if not missing.any():
        return X
    tame = np.clip(known, *np.quantile(known, [0.01, 0.99], axis=0, method="nearest"))
    return impute(np.where(missing, tame.mean(axis=0), X), missing, tame)
