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

from ...errors import ImpossibleObservationError
from ...numerics.arrays import Array
from ...numerics.resampling import systematic
from ...numerics.weights import normalise
from ...smc import loop
from ..missing import impute
from . import inducing
from .belief import Basis, Belief
from .prior import Prior
from .softmax import expected_softmax

type Codes = NDArray[np.int64]

_FIRST_DRAWS = 4  # for each particle: the first batch meets the whole prior, later ones only a step from it
_SWEEPS = 3
_FEW_LABELS = 100  # with more, past the first batch, one sweep is enough
_BLOCK = 512  # rows at a time, which keeps the kernel's temporary arrays in the cache
_FARTHEST = 1e4  # standard deviations; beyond, squared distances would lose their precision
_NEVER, _ALWAYS = loop.Resampling(threshold=0), loop.Resampling(threshold=1)
_ADVANCE, _FORECAST = range(2)  # streams of random numbers


@dataclass(frozen=True)
class GPSettings:
    """What stays the same from step to step."""

    particles: int
    n_inducing: int
    seed: int
    centre: NDArray[np.float64]
    scale: NDArray[np.float64]


@dataclass(frozen=True)
class GPState:
    """The filter after a step. Particles have equal weights, and copies share one belief."""

    settings: GPSettings
    step: int
    classes: int
    recent: inducing.Recent  # standardised
    points: NDArray[np.float64]  # (inducing points, features), standardised
    scores: NDArray[np.float64]  # (particles, scores)
    family: NDArray[np.int64]  # (particles,) increasing positions in beliefs; a family has one kernel
    beliefs: tuple[Belief, ...]


class Diagnostics(NamedTuple):
    """How a step went."""

    log_evidence: float  # of the batch's labels, given its features and all earlier batches
    ess: float  # before resampling
    moved: int  # inducing points


def start(prior: Prior, settings: GPSettings, X: Array, labels: Codes) -> tuple[GPState, Diagnostics]:
    """Absorb the first batch. ``labels`` run from 0 with no gap, or are ``UNLABELLED``."""
    rng = np.random.default_rng([settings.seed, 0, _ADVANCE])
    X = _standardise(settings, X)
    X = _fill(X, np.nan_to_num(X))
    nothing = inducing.Recent(X[:0], np.empty(0))
    arrivals = nothing.sample(X, rng)
    recent = nothing.joined(arrivals, np.ones(len(arrivals)))
    points = inducing.follow(X[:0], recent, len(arrivals), settings.n_inducing, rng)[1]
    classes = int(labels.max()) + 1
    X, labels = _shuffled(X, labels, rng)

    def at_origin(scores: Array) -> GPState:
        origin = (Belief.zero(classes, len(points)),)
        return GPState(settings, 0, classes, recent, points, scores, np.zeros(len(scores), np.int64), origin)

    count = settings.particles if prior.is_rate.size else 1
    draws = at_origin(prior.draw(1 if prior.is_rate.all() else _FIRST_DRAWS * count, rng))
    evidence = np.array([evidence for _, evidence in _offspring(prior, draws, 0.0, X, labels, 1)])
    weights, log_total, ess = normalise(evidence)
    _check_possible(ess)
    ancestors = systematic(weights, rng.random(count))  # fewer than were drawn, which the loop cannot do
    survivors, family = np.unique(ancestors, return_inverse=True)
    refined = _offspring(prior, at_origin(draws.scores[survivors]), 0.0, X, labels, _SWEEPS)
    # One batch says nothing about the drift rates, so the copies that resampling made draw their own.
    scores = np.where(prior.is_rate, prior.draw(count, rng), draws.scores[ancestors])
    state = replace(draws, scores=scores, family=family, beliefs=tuple(belief for belief, _ in refined))
    return state, Diagnostics(log_total - np.log(len(evidence)), ess, len(points))


def advance(prior: Prior, state: GPState, X: Array, labels: Codes, dt: float) -> tuple[GPState, Diagnostics]:
    """Absorb a batch, perhaps empty or unlabelled. Codes past the state's classes start new ones."""
    rng = np.random.default_rng([state.settings.seed, state.step + 1, _ADVANCE])
    X, count = complete(state, X), len(state.scores)
    state, moved = _make_room(prior, state, X, max(state.classes, int(labels.max(initial=0)) + 1), rng)
    X, labels = _shuffled(X, labels, rng)
    # Weights are equal between steps, so the loop has nothing to resample before the move, and does after it.
    move, key = _Move(rng), int(rng.integers(2**63))
    state, weights, _ = loop.step(move, prior, state, loop.Weights.equal(count), (X, labels, dt), _NEVER, key)
    if not len(X):
        return state, Diagnostics(0.0, float(count), moved)
    _check_possible(weights.ess)
    state = loop.resample(move, state, weights, _ALWAYS, key)[0]
    return state, Diagnostics(weights.log_total, weights.ess, moved)


@dataclass(frozen=True)
class _Move:
    """The particles' kernel, for the filter loop."""

    rng: np.random.Generator

    def propagate(
        self, theta: Prior, state: GPState, data: tuple[Array, Codes, float]
    ) -> tuple[GPState, Array]:
        (X, labels, dt), count = data, len(state.scores)
        innovations, log_weights = theta.propose(state.scores, self.rng, leap=len(X) > 0)
        state = replace(state, step=state.step + 1, scores=theta.move(state.scores, dt, innovations))
        sweeps = _SWEEPS if len(X) <= _FEW_LABELS else 1
        beliefs, evidence = zip(*_offspring(theta, state, dt, X, labels, sweeps), strict=True)
        log_weights += np.log(count) - normalise(log_weights)[1]  # the proposal's weights average one
        return replace(state, family=np.arange(count), beliefs=beliefs), log_weights + evidence

    def take(self, state: GPState, ancestors: Codes) -> GPState:
        survivors, family = np.unique(state.family[ancestors], return_inverse=True)
        beliefs = tuple(state.beliefs[index] for index in survivors)
        return replace(state, scores=state.scores[ancestors], family=family, beliefs=beliefs)


def probabilities(prior: Prior, state: GPState, X: Array, steps_ahead: float) -> Array:
    """Return class probabilities of shape (rows, classes).

    In a forecast each particle draws its next drift rates, but keeps its kernel, which changes slowly.
    """
    X = complete(state, X)
    rng = np.random.default_rng([state.settings.seed, state.step, _FORECAST])
    walks = prior.walks(
        prior.move(state.scores, steps_ahead, prior.draw(len(state.scores), rng)), steps_ahead
    )
    total = np.zeros((len(X), state.classes))
    for basis, group in _bases(prior, state):
        families = [group[state.family[group] == family] for family in np.unique(state.family[group])]
        for block in _blocks(len(X)):
            weights, reach = basis.at(X[block])
            for members in families:
                belief = state.beliefs[state.family[members[0]]]
                mean, variance = belief.logits(weights)
                for walk, copies in Counter(walks[member] for member in members).items():
                    added = belief.walks_per_logit * (walk.value_variance * reach + walk.level_variance)
                    spread = walk.damping**2 * (variance + added[:, None])
                    total[block] += copies * expected_softmax(walk.damping * mean, spread)
    return total / len(state.scores)


def complete(state: GPState, X: Array) -> Array:
    """Standardise rows, and fill in their missing values from the recent rows' correlations."""
    return _fill(_standardise(state.settings, X), state.recent.rows)


def _make_room(
    prior: Prior, state: GPState, X: Array, classes: int, rng: np.random.Generator
) -> tuple[GPState, int]:
    """Bring the inducing points to the batch and add its new classes. Also return how many points moved."""
    arrivals = state.recent.sample(X, rng)
    bases = list(_bases(prior, state))
    # Any one particle knows well enough where the boundaries are.
    guess = expected_softmax(*state.beliefs[0].logits(bases[0][0].at(arrivals)[0]))
    recent = state.recent.joined(arrivals, guess.max(axis=1))
    kept, new = inducing.follow(state.points, recent, len(arrivals), state.settings.n_inducing, rng)
    if len(new) or classes > state.classes:
        beliefs = []
        for basis, group in bases:
            change = basis.relocation(kept, new)
            for family in np.unique(state.family[group]):
                belief = state.beliefs[family]
                if classes > state.classes:
                    belief = belief.with_classes(classes, basis, prior.level_sd)
                beliefs.append(belief.relocated(basis, change))
        state = replace(state, points=np.vstack([state.points[kept], new]), beliefs=tuple(beliefs))
    return replace(state, classes=classes, recent=recent), len(new)


def _offspring(
    prior: Prior, state: GPState, dt: float, X: Array, labels: Codes, sweeps: int
) -> Iterator[tuple[Belief, float]]:
    """Yield each particle's belief after a step of the random walk and the labels, and its log evidence."""
    walks = prior.walks(state.scores, dt) if state.step else prior.first_walks(state.scores)
    for basis, group in _bases(prior, state):
        beliefs = [state.beliefs[state.family[index]].walked(basis, walks[index]) for index in group]
        evidence = [0.0] * len(group)
        for block in _blocks(len(X)):
            weights = basis.at(X[block])[0]
            for member, belief in enumerate(beliefs):
                beliefs[member], log_evidence = belief.conditioned(weights, labels[block], sweeps)
                evidence[member] += log_evidence
        yield from zip(beliefs, evidence, strict=True)


def _check_possible(ess: float) -> None:
    if not ess:
        raise ImpossibleObservationError("No particle can explain these labels. Check the kernel and dt.")


def _shuffled(X: Array, labels: Codes, rng: np.random.Generator) -> tuple[Array, Codes]:
    """Return the labelled rows in random order: rows sorted by class are the worst case for one sweep."""
    order = rng.permutation(np.flatnonzero(labels != UNLABELLED))
    return X[order], labels[order]


def _bases(prior: Prior, state: GPState) -> Iterator[tuple[Basis, Codes]]:
    """Yield each distinct kernel's basis, and the positions of the particles that have it."""
    particles = prior.decode(state.scores)
    for group in prior.same_kernel(state.scores):
        yield Basis(prior.kernel(particles, group[0]), state.points), group


def _blocks(rows: int) -> Iterator[slice]:
    return (slice(first, first + _BLOCK) for first in range(0, rows, _BLOCK))


def _standardise(settings: GPSettings, X: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.clip((X - settings.centre) / settings.scale, -_FARTHEST, _FARTHEST)


def _fill(X: Array, known: Array) -> Array:
    missing = np.isnan(X)
    if not missing.any():
        return X
    tame = np.clip(known, *np.quantile(known, [0.01, 0.99], axis=0, method="nearest"))
    return impute(np.where(missing, tame.mean(axis=0), X), missing, tame)
