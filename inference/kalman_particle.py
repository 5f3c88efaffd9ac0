"""Algorithms 1 to 3 of Khan, Bouaynaya and Polikar: Kalman filters for means, particles for variances.

Each class and feature is a *track* of its own. Rows are given their most probable class, and each track then
takes those rows as if they were labelled. ``docs/first-paper.md`` lists where this departs from the paper.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.special import softmax

from driftbayes.models import UNLABELLED

from .numerics import derive_key, fill_normal, fill_uniform, normalise, systematic, vector_exp
from .numerics.arrays import Array
from .numerics.threads import share_items

_VARIANCE_FLOOR = 1e-6  # as a share of the feature's variance in the first batch
_ABSENT = 0.1  # of a class's usual share
_FAR = 1e100  # standardised values are clipped here, so that their squares stay finite


@dataclass(frozen=True)
class KalmanSettings:
    """The constants of the algorithm; see :class:`driftbayes.KalmanParticleClassifier`."""

    mean_walk: float
    variance_walk: float
    relative: bool
    particles: int
    initial_variance: float
    resample_threshold: float


@dataclass(frozen=True)
class Tracks:
    """All tracks at one time step, in standardised units. Arrays are (class, feature) unless noted."""

    settings: KalmanSettings
    key: int
    centre: Array  # (feature,) a standardised value is (x - centre) / scale
    scale: Array  # (feature,)
    labelled: Array  # (class,) labelled rows so far, which give the classes' prior probabilities
    mean: Array
    mean_variance: Array  # P
    walk_variance: Array  # Q
    variance: Array
    unpaired: Array  # the square of a residual that waits for its partner, or NaN
    log_variances: Array  # (class, feature, particle)
    log_weights: Array  # (class, feature, particle), normalised


def kalman_update(mean: float, mean_variance: float, values: Array, variance: float) -> tuple[float, float]:
    """Algorithm 1's measurement update, for all of a step's values at once: their average is sufficient."""
    if not values.size:
        return mean, mean_variance
    noise = variance / values.size
    gain = mean_variance / (mean_variance + noise)
    return mean + gain * (values.mean() - mean), gain * noise


def pair_up(unpaired: float, residuals: Array) -> tuple[Array, float]:
    """Return ``s / 2`` of eq. 6 for each pair of residuals, and the square of the odd one out or NaN."""
    squares = residuals**2 if math.isnan(unpaired) else np.append(unpaired, residuals**2)
    pairs, odd = divmod(squares.size, 2)
    return squares[: 2 * pairs].reshape(pairs, 2).mean(axis=1), squares[-1] if odd else math.nan


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def filter_log_variance(
    particles: Array, log_weights: Array, half_sums: Array, step_sd: float, threshold: float, key: int
) -> float:
    """Run Algorithm 2 over ``half_sums``, in place, and return the lowest effective sample size that it met.

    With ``z = log(s / 2)`` (eq. 7), the log of eq. 8 is ``z - t - exp(z - t)``. The leading ``z`` is the same
    for every particle, and without it a pair of zeros needs no special case. With no pair, the particles only
    move.
    """
    # This is not `smc.loop`: a step here is one pair of rows, for which that loop's calls from Python took 29
    # microseconds with 1,000 particles against 10 here, and would hold the lock that threads need.
    size = particles.size
    noise, floor, lowest = np.empty(size), math.log(_VARIANCE_FLOOR), float(size)
    for pair in range(max(half_sums.size, 1)):
        fill_normal(derive_key(key, 2 * pair), noise)
        for i in range(size):
            particles[i] = max(particles[i] + step_sd * noise[i], floor)  # eq. 9
        if not half_sums.size:
            break
        for i in range(size):
            log_weights[i] -= particles[i] + half_sums[pair] * vector_exp(-particles[i])  # eq. 11
        weights, log_total, ess = normalise(log_weights)  # eq. 12
        lowest = min(lowest, ess)
        if ess < threshold * size:
            fill_uniform(derive_key(key, 2 * pair + 1), noise[:1])
            particles[:] = particles[systematic(weights, noise)]
            log_weights[:] = -math.log(size)
        else:
            log_weights -= log_total
    return lowest


def start(
    settings: KalmanSettings, centre: Array, scale: Array, X: Array, labels: NDArray[np.int64], seed: int
) -> tuple[Tracks, float]:
    """Start every class from its labelled rows. Return the state and the lowest effective sample size."""
    tracks, clouds = np.empty((0, X.shape[1])), np.empty((0, X.shape[1], settings.particles))
    key = int(derive_key(seed % 2**63, 0))
    empty = Tracks(
        settings, key, centre, scale, np.empty(0), tracks, tracks, tracks, tracks, tracks, clouds, clouds
    )
    return _add_classes(empty, _standardise(empty, X), labels)


def advance(state: Tracks, X: Array, labels: NDArray[np.int64], dt: float) -> tuple[Tracks, float]:
    """Run one round of Algorithm 3. Return the new state and the lowest effective sample size."""
    classes, features = state.mean.shape
    assigned = np.where(labels == UNLABELLED, probabilities(state, X).argmax(axis=1), labels)
    # A class that wins almost none of its usual share is absent. What it wins are other classes' tails, and
    # following them would draw it into those classes.
    usual = len(X) * state.labelled / state.labelled.sum()
    absent = np.flatnonzero(np.bincount(assigned, minlength=classes)[:classes] < _ABSENT * usual)
    assigned[np.isin(assigned, absent) & (labels == UNLABELLED)] = UNLABELLED
    x = _standardise(state, X)
    new = replace(
        state,
        key=int(derive_key(state.key, 0)),
        labelled=state.labelled + np.bincount(labels[labels != UNLABELLED], minlength=classes)[:classes],
        mean=state.mean.copy(),
        mean_variance=state.mean_variance + state.walk_variance * dt,
        variance=state.variance.copy(),
        unpaired=state.unpaired.copy(),
        log_variances=state.log_variances.copy(),
        log_weights=state.log_weights.copy(),
    )
    rows = [x[assigned == code] for code in range(classes)]

    def follow(track: tuple[int, int]) -> float:
        values = rows[track[0]][:, track[1]]
        values = values[~np.isnan(values)]
        new.mean[track], new.mean_variance[track] = kalman_update(
            new.mean[track], new.mean_variance[track], values, state.variance[track]
        )
        # The updated mean has followed these values, which leaves them P less variance about it.
        left = max(1 - new.mean_variance[track] / state.variance[track], _VARIANCE_FLOOR)
        ess = _follow_variance(new, track, (values - new.mean[track]) / math.sqrt(left), dt)
        new.variance[track] = np.exp(np.exp(new.log_weights[track]) @ new.log_variances[track])
        return ess

    tracks = list(product(range(classes), range(features)))
    lowest = min(share_items(follow, tracks, operations=10 * x.size * state.settings.particles))
    grown, lowest_new = _add_classes(new, x, labels)
    return grown, min(lowest, lowest_new)


def probabilities(state: Tracks, X: Array) -> Array:
    """Return the Bayes classifier's probabilities, of shape (rows, classes), at the current estimates."""
    x = _standardise(state, X)
    deviance = [
        np.nansum((x - mean) ** 2 / variance + np.log(variance), axis=1)
        for mean, variance in zip(state.mean, state.variance, strict=True)
    ]
    return softmax(np.log(state.labelled) - np.column_stack(deviance) / 2, axis=1)


def log_variance_sd(state: Tracks) -> Array:
    """Return the posterior standard deviation of each log-variance, of shape (class, feature)."""
    weights = np.exp(state.log_weights)
    centred = state.log_variances - (weights * state.log_variances).sum(axis=2, keepdims=True)
    return np.sqrt((weights * centred**2).sum(axis=2))


def _standardise(state: Tracks, X: Array) -> Array:
    return np.clip((X - state.centre) / state.scale, -_FAR, _FAR)


def _follow_variance(state: Tracks, track: tuple[int, int], residuals: Array, dt: float) -> float:
    """Move one track's particles, in a state that is still being built."""
    half_sums, state.unpaired[track] = pair_up(state.unpaired[track], residuals)
    return filter_log_variance(
        state.log_variances[track],
        state.log_weights[track],
        half_sums,
        math.sqrt(state.settings.variance_walk * dt),
        state.settings.resample_threshold,
        derive_key(state.key, 2 + track[0] * state.mean.shape[1] + track[1]),
    )


def _add_classes(state: Tracks, x: Array, labels: NDArray[np.int64]) -> tuple[Tracks, float]:
    """Start tracks for the labels past the state's classes, at their sample means and variances."""
    settings, known = state.settings, len(state.mean)
    codes = range(known, labels.max(initial=UNLABELLED) + 1)
    if not codes:
        return state, float(settings.particles)
    rows = [np.ma.masked_invalid(x[labels == code]) for code in codes]
    counts = np.array([own.count(axis=0) for own in rows])
    mean = np.array([np.ma.filled(own.mean(axis=0), 0.0) for own in rows])
    variance = (
        np.array([np.ma.filled(own.var(axis=0), 0.0) for own in rows]) * counts / np.maximum(counts - 1, 1)
    )
    # One value shows no spread, so such a track borrows the other classes'.
    others = np.ma.masked_array(np.vstack([state.variance, variance]))
    others[known:][counts < 2] = np.ma.masked
    variance = np.maximum(
        np.where(counts < 2, np.ma.filled(others.mean(axis=0), 1.0), variance), _VARIANCE_FLOOR
    )

    unit = variance if settings.relative else np.broadcast_to(state.scale**-2, variance.shape)
    noise = np.empty((*variance.shape, settings.particles))
    fill_normal(derive_key(state.key, 1), noise.reshape(-1))
    additions = {
        "labelled": np.array([len(own) for own in rows]),
        "mean": mean,
        "mean_variance": unit,
        "walk_variance": settings.mean_walk * unit,
        "variance": variance,
        "unpaired": np.full_like(variance, np.nan),
        "log_variances": np.log(unit)[..., None] + math.sqrt(settings.initial_variance) * noise,
        "log_weights": np.full_like(noise, -math.log(settings.particles)),
    }
    grown: dict[str, Any] = {
        name: np.concatenate([getattr(state, name), more]) for name, more in additions.items()
    }
    new = replace(state, **grown)

    def prime(track: tuple[int, int]) -> float:
        values = rows[track[0] - known][:, track[1]].compressed()
        # Their mean square is sufficient. Taken as they come, a first pair near the mean would put all the
        # weight on the wide prior's smallest variance, and a slow walk never leaves it.
        size = np.linalg.norm(values - new.mean[track]) / math.sqrt(max(values.size, 1))
        return _follow_variance(new, track, np.full(values.size if values.size > 1 else 0, size), 1.0)

    tracks = list(product(codes, range(x.shape[1])))
    return new, min(share_items(prime, tracks, operations=10 * x.size * settings.particles))
