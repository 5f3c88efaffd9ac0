"""One hypothesis absorbs one batch.

Expectation-maximisation finds the mode of the forecast times the batch's mixture likelihood. The posterior is
then taken to be in the forecast's own families, centred there, with the observed information; and Laplace's
approximation at the same point gives the batch's evidence. With labelled Gaussian rows and a pooled
covariance, the means' update is exactly Kalman's.
"""

import math

import numpy as np

from ..numerics.arrays import Array
from . import constants as c
from .moments import (
    FULL,
    POOLED,
    SPHERICAL,
    Dynamics,
    Moments,
    Shape,
    blurred_covariance,
    compiled,
    covariance_parameters,
    forecast,
    private,
    trace_against,
    whiten,
)
from .rows import Blocks, Components, Sums, sum_rows


@compiled
def absorb(
    data: Blocks, moments: Moments, shape: Shape, dynamics: Dynamics, dt: float, passes: int
) -> tuple[Moments, float, bool, bool]:
    """Move ``moments`` on by ``dt``, and update them in at most ``passes`` passes over ``data``.

    Returns the posterior; the log evidence of ``data``; whether the forecast failed, by being pulled much
    further than it allows for or left with many wild rows; and whether its shares were far from the batch's.
    """
    prior = forecast(moments, shape, dynamics, dt)
    count, features = len(prior.owner), len(prior.unit)
    unit_whitening = whiten(prior.unit.reshape(1, features, features))[0][0]
    weight, motion, covariance = prior.weight, prior.motion, prior.covariance
    fixed_shares = dynamics.share_drift == 0

    # The first pass cannot know where the means have gone, so it uses the predictive covariances.
    whitening, log_determinant = whiten(blurred_covariance(prior))
    sums = sum_rows(data, Components(prior.owner, weight, motion, whitening, log_determinant, shape.tail_df))
    misfit = 0.0  # half a chi-squared, if the shares are right
    for k in range(count):
        expected = max(_total(sums.rows) * weight[k], 1e-300)
        misfit += sums.rows[k] * math.log(max(sums.rows[k], 1e-300) / expected)
    whitening, prior_log_determinant = whiten(covariance)
    log_determinant, precision, objective = prior_log_determinant, np.empty(count), -math.inf
    for k in range(count):
        precision[k] = trace_against(whitening[k], prior.unit) / features

    for attempt in range(1, passes):
        centre = motion
        motion, spread, penalty, _ = _condition(
            prior, centre, sums.first, sums.mass, precision, unit_whitening
        )
        if attempt > 1:
            covariance = _covariances(prior, shape, sums, centre, motion, spread, precision)
            whitening, log_determinant = whiten(covariance)
            for k in range(1 if shape.covariance == POOLED else count):
                stein = trace_against(whitening[k], prior.covariance[k]) - features
                penalty += prior.covariance_rows[k] * (
                    stein / 2 + prior_log_determinant[k] - log_determinant[k]
                )
            weight = _weights(prior, sums.rows, fixed_shares)
            for k in range(count):
                penalty += prior.weight_rows * prior.weight[k] * math.log(prior.weight[k] / weight[k])
        sums = sum_rows(
            data, Components(prior.owner, weight, motion, whitening, log_determinant, shape.tail_df)
        )
        gain, objective = sums.log_likelihood - penalty - objective, sums.log_likelihood - penalty
        if gain < c.TOLERANCE:
            break

    # Soft labels and heavy tails tell less than as many labelled Gaussian rows would.
    efficiency = 1.0 if math.isinf(shape.tail_df) else 1 - 2 / (shape.tail_df + features + 2)
    on_mean, on_covariance = np.empty(count), np.empty(count)
    for k in range(count):
        least = c.LEAST_INFORMATION * sums.rows[k]
        on_mean[k] = max(efficiency * sums.rows[k] - sums.lost_on_mean[k], least)
        on_covariance[k] = max(efficiency * sums.rows[k] - sums.lost_on_covariance[k], least)
    _, spread, _, occam = _condition(prior, motion, sums.first, on_mean, precision, unit_whitening)

    covariance_rows = prior.covariance_rows.copy()
    for k in range(count):
        on_covariance[k] = max(on_covariance[k] - spread[k, k] * precision[k] * on_mean[k], 0.0)
    parameters = covariance_parameters(shape, features)
    for k in range(count):
        covariance_rows[k] += _total(on_covariance) if shape.covariance == POOLED else on_covariance[k]
        if k == 0 or shape.covariance != POOLED:
            occam += parameters / 2 * math.log(covariance_rows[k] / prior.covariance_rows[k])
    weight_rows = prior.weight_rows + _total(on_mean)
    last_class = 0
    for owner in prior.owner:
        last_class = max(last_class, owner)
    free_weights = count - 1 - (last_class if fixed_shares else 0)
    occam += free_weights / 2 * math.log(weight_rows / prior.weight_rows)
    posterior = Moments(
        prior.owner, weight, weight_rows, motion, spread, prior.unit, covariance, covariance_rows
    )
    moved = sums.log_likelihood - objective  # half a chi-squared, if the prior is right
    wild = _total(data.worth.reshape(-1)) - _total(sums.rows)
    most_wild = c.SURPRISING_WILD_ROWS + c.SURPRISING_WILD_SHARE * _total(sums.rows)
    surprised = moved > count * features + c.SURPRISING_MOVE or wild > most_wild
    return posterior, objective - occam, surprised, misfit > count + c.SURPRISING_SHARES


@private
def _total(values: Array) -> float:
    total = 0.0
    for value in values:
        total += value
    return total


@private
def _weights(prior: Moments, rows: Array, fixed_shares: bool) -> Array:
    """Update the Dirichlet weights; with ``fixed_shares``, only within each class."""
    count = len(rows)
    weight, before, after = np.empty(count), np.zeros(count), np.zeros(count)
    for k in range(count):
        group = prior.owner[k] if fixed_shares else 0
        weight[k] = prior.weight_rows * prior.weight[k] + rows[k]
        before[group] += prior.weight[k]
        after[group] += weight[k]
    for k in range(count):
        group = prior.owner[k] if fixed_shares else 0
        weight[k] *= before[group] / after[group]
    return weight


@private
def _condition(
    prior: Moments, centre: Array, first: Array, mass: Array, precision: Array, unit_whitening: Array
) -> tuple[Array, Array, float, float]:
    """Run Kalman's update on each component's average, ``centre + first / mass``, one after another.

    Returns the new ``motion`` and ``spread``; half the squared prior distance that the means have moved; and
    half the log of the ratio of the prior's and the posterior's determinants.
    """
    count, features = first.shape
    motion, spread = prior.motion.copy(), prior.spread.copy()
    column, occam = np.empty(2 * count), 0.0
    for k in range(count):
        information = mass[k] * precision[k]
        shrink = 1 / (1 + information * spread[k, k])
        occam -= features / 2 * math.log(shrink)
        for a in range(2 * count):
            column[a] = spread[a, k]
        for j in range(features):
            pull = shrink * precision[k] * (first[k, j] + mass[k] * (centre[k, j] - motion[k, j]))
            for a in range(2 * count):
                motion[a, j] += column[a] * pull
        for a in range(2 * count):
            for b in range(2 * count):
                # For row and column k this form avoids subtracting nearly equal numbers.
                exact = a == k or b == k
                loss = column[a] * column[b] * information * shrink
                spread[a, b] = spread[a, b] * shrink if exact else spread[a, b] - loss

    # At the optimum the prior pulls back as hard as the rows pull, which gives the distance with no inverse.
    distance = 0.0
    for k in range(count):
        for i in range(features):
            moved = pulled = 0.0
            for j in range(i + 1):
                moved += unit_whitening[i, j] * (motion[k, j] - prior.motion[k, j])
                pulled += unit_whitening[i, j] * (first[k, j] + mass[k] * (centre[k, j] - motion[k, j]))
            distance += precision[k] * moved * pulled / 2
    return motion, spread, distance, occam


@private
def _covariances(
    prior: Moments, shape: Shape, sums: Sums, centre: Array, motion: Array, spread: Array, precision: Array
) -> Array:
    """Average the prior's covariances with the rows' scatter about the new means."""
    count, features = sums.first.shape
    groups = 1 if shape.covariance == POOLED else count
    scatter, freedom = np.zeros((groups, features, features)), np.zeros(groups)
    for k in range(count):
        # Fitting the mean uses up as much of one row as the Kalman gain.
        freedom[k % groups] += max(sums.rows[k] - spread[k, k] * precision[k] * sums.mass[k], 0.0)
        for i in range(features):
            along = motion[k, i] - centre[k, i]
            for j in range(i + 1):
                across = motion[k, j] - centre[k, j]
                change = (sums.mass[k] * along - sums.first[k, i]) * across - along * sums.first[k, j]
                scatter[k % groups, i, j] += sums.second[k, i, j] + change

    covariance = np.zeros_like(prior.covariance)
    for k in range(count):
        own, rows = scatter[k % groups], prior.covariance_rows[k]
        average = 0.0
        for i in range(features):
            average += own[i, i] / features
        for i in range(features):
            for j in range(0 if shape.covariance in (POOLED, FULL) else i, i + 1):
                seen = average if shape.covariance == SPHERICAL else own[i, j]
                seen += freedom[k % groups] * shape.ridge if i == j else 0.0
                value = (rows * prior.covariance[k, i, j] + seen) / (rows + freedom[k % groups])
                covariance[k, i, j] = covariance[k, j, i] = value
    return covariance
