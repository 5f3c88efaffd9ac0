"""The compiled passes over a batch: densities, soft labels, and the sums that an update needs.

Rows lie along the last axis, in blocks that fit the processor's cache, so that every inner loop vectorises.
"""

import math
from typing import NamedTuple

import numpy as np

from driftbayes.models import UNLABELLED

from ..numerics import vector_exp, vector_log
from ..numerics.arrays import Array
from . import constants as c
from .moments import Codes, Dynamics, Moments, Shape, blurred_covariance, compiled, forecast, private, whiten


class Blocks(NamedTuple):
    """A batch in standardised units. Rows that only pad the last block have a ``worth`` of 0."""

    x: Array  # (block, feature, row), NaN where missing
    label: Codes  # (block, row)
    worth: Array  # (block, row) how many rows each one counts as
    width: Array  # (block, row) how many features it has
    log_wild: Array  # (block, row) the log of c.WILD_SHARE times its density as a wild row
    complete: bool  # no value is missing
    labelled: bool  # some row has a label


class Components(NamedTuple):
    """A mixture, ready to evaluate."""

    owner: Codes
    weight: Array
    mean: Array  # at least (K, d)
    whitening: Array  # (K, d, d)
    log_determinant: Array  # (K,) of the whitening
    tail_df: float


class Sums(NamedTuple):
    """Sums over rows, by component, of soft labels ``r``, Student-t precisions ``u`` and residuals ``e``."""

    log_likelihood: float
    rows: Array  # r
    mass: Array  # r u
    first: Array  # r u e
    second: Array  # r u e e', lower triangle
    lost_on_mean: Array  # the rows' worth of information that doubt about membership takes away (Louis, 1982)
    lost_on_covariance: Array


@compiled
def to_blocks(X: Array, labels: Codes, columns: Codes, centre: Array, scale: Array, middle: Array) -> Blocks:
    """Standardise and lay out the tracked ``columns`` of ``X``. Wild rows are those far from ``middle``."""
    rows, features = len(X), len(columns)
    blocks = (rows + c.BLOCK - 1) // c.BLOCK
    size = (rows // max(blocks, 1) + 8) // 8 * 8
    x, label = np.zeros((blocks, features, size)), np.full((blocks, size), UNLABELLED)
    worth, width, log_wild = np.zeros((blocks, size)), np.zeros((blocks, size)), np.zeros((blocks, size))
    constant = np.empty(features + 1)
    for present in range(features + 1):
        constant[present] = math.log(c.WILD_SHARE) + _log_student_constant(1.0, float(present))
    complete, labelled = True, False
    for b in range(blocks):
        used = min(size, rows - b * size)
        for i in range(used):
            label[b, i], worth[b, i] = labels[b * size + i], 1.0
            labelled |= label[b, i] != UNLABELLED
        for j in range(features):
            column, inverse = columns[j], 1 / scale[j]
            for i in range(used):
                value = X[b * size + i, column] - centre[j]
                if math.isnan(value):
                    x[b, j, i], complete = value, False
                else:
                    x[b, j, i] = min(max(value * inverse, -c.FAR), c.FAR)
                    width[b, i] += 1
                    log_wild[b, i] += (x[b, j, i] - middle[j]) ** 2
        for i in range(size):
            log_wild[b, i] = -(1 + width[b, i]) / 2 * vector_log(1 + log_wild[b, i])
        for i in range(size):
            log_wild[b, i] += constant[int(width[b, i])]
    return Blocks(x, label, worth, width, log_wild, complete, labelled)


@private
def _log_student_constant(df: float, width: float) -> float:
    if math.isinf(df):
        return -width / 2 * math.log(2 * math.pi)
    return math.lgamma((df + width) / 2) - math.lgamma(df / 2) - width / 2 * math.log(df * math.pi)


@private
def _missing_block(x: Array, i: int, precision: Array) -> tuple[Codes, Array, float]:
    """Return row ``i``'s missing features, their covariance given the rest, and half its log determinant."""
    missing, size = np.empty(len(x), np.int64), 0
    for j in range(len(x)):
        if math.isnan(x[j, i]):
            missing[size] = j
            size += 1
    block = np.empty((1, size, size))
    for a in range(size):
        for b in range(size):
            block[0, a, b] = precision[missing[a], missing[b]]
    root, log_determinant = whiten(block)
    return missing[:size], _gram(root[0]), log_determinant[0]


@private
def _gram(lower: Array) -> Array:
    product = np.zeros_like(lower)
    for i in range(len(lower)):
        for a in range(i + 1):
            for b in range(i + 1):
                product[a, b] += lower[i, a] * lower[i, b]
    return product


@private
def _evaluate(
    data: Blocks, b: int, mixture: Components, k: int, residual: Array, distance: Array, log_joint: Array
) -> None:
    """Fill in component ``k``'s residuals, squared distances and weighted log densities in block ``b``.

    A missing residual becomes its conditional mean, at which the full distance equals the marginal one.
    """
    x, width, whitening, df = data.x[b], data.width[b], mixture.whitening[k], mixture.tail_df
    features, size = x.shape
    base = math.log(mixture.weight[k]) + mixture.log_determinant[k]
    constant = base + _log_student_constant(df, float(features))
    for i in range(size):
        log_joint[i], distance[i] = constant, 0.0
    for j in range(features):
        mean = mixture.mean[k, j]
        for i in range(size):
            residual[j, i] = x[j, i] - mean
    if not data.complete:
        precision = _gram(whitening)
        for i in range(size):
            if width[i] < features and data.worth[b, i] > 0:
                missing, conditional, log_root = _missing_block(x, i, precision)
                log_joint[i] = base + log_root + _log_student_constant(df, width[i])
                for j in missing:
                    residual[j, i] = 0.0
                for a in range(len(missing)):
                    pull = 0.0
                    for j in range(features):
                        pull += 0.0 if math.isnan(x[j, i]) else precision[missing[a], j] * residual[j, i]
                    for other in range(len(missing)):
                        residual[missing[other], i] -= conditional[other, a] * pull

    if features >= c.MATRIX_PRODUCTS_PAY:
        white = np.dot(whitening, residual)
        for j in range(features):
            for i in range(size):
                distance[i] += white[j, i] ** 2
    else:
        partial = np.empty(size)
        for j in range(features):
            for i in range(size):
                partial[i] = whitening[j, j] * residual[j, i]
            for m in range(j):
                factor = whitening[j, m]
                for i in range(size):
                    partial[i] += factor * residual[m, i]
            for i in range(size):
                distance[i] += partial[i] ** 2

    if math.isinf(df):
        for i in range(size):
            log_joint[i] -= distance[i] / 2
    else:
        for i in range(size):
            log_joint[i] -= (df + width[i]) / 2 * vector_log(1 + distance[i] * (1 / df))


@private
def _normalise_rows(log_joint: Array, log_other: Array, log_total: Array) -> None:
    """Turn each column into probabilities, in place, against one more outcome, ``log_other``."""
    count, size = log_joint.shape
    total = np.empty(size)
    for i in range(size):
        log_total[i] = log_other[i]
    for k in range(count):
        for i in range(size):
            log_total[i] = log_joint[k, i] if log_joint[k, i] > log_total[i] else log_total[i]
    for i in range(size):
        total[i] = vector_exp(max(log_other[i] - log_total[i], -300.0))
    for k in range(count):
        for i in range(size):
            # The floor keeps clear of subnormal numbers, on which arithmetic is many times slower.
            log_joint[k, i] = vector_exp(max(log_joint[k, i] - log_total[i], -300.0))
            total[i] += log_joint[k, i]
    for i in range(size):
        log_total[i] += vector_log(total[i])
        total[i] = 1 / total[i]
    for k in range(count):
        for i in range(size):
            log_joint[k, i] *= total[i]


@private
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@compiled
def sum_rows(data: Blocks, mixture: Components) -> Sums:
    """Give every row its soft label under ``mixture``, and sum: the E step."""
    blocks, features, size = data.x.shape
    count, df = len(mixture.owner), mixture.tail_df
    rows, mass = np.zeros(count), np.zeros(count)
    lost_on_mean, lost_on_covariance = np.zeros(count), np.zeros(count)
    first, second = np.zeros((count, features)), np.zeros((count, features, features))
    residual, weighted = np.empty((count, features, size)), np.empty((features, size))
    distance, soft = np.empty((count, size)), np.empty((count, size))
    log_total, share, log_wild = np.empty(size), np.empty(size), np.empty(size)
    log_likelihood, log_error = 0.0, math.log(c.LABEL_ERROR)

    for b in range(blocks):
        label, width, worth = data.label[b], data.width[b], data.worth[b]
        for k in range(count):
            _evaluate(data, b, mixture, k, residual[k], distance[k], soft[k])
            owner = mixture.owner[k]
            for i in range(size):
                soft[k, i] += log_error if (label[i] != UNLABELLED) & (label[i] != owner) else 0.0
        for i in range(size):
            log_wild[i] = data.log_wild[b, i] + (log_error if label[i] != UNLABELLED else 0.0)
        _normalise_rows(soft, log_wild, log_total)
        log_likelihood += _dot(log_total, worth)

        for k in range(count):
            members = weight = on_mean = on_covariance = 0.0
            for i in range(size):
                precision = 1.0 if math.isinf(df) else (df + width[i]) / (df + distance[k, i])
                member, reach = worth[i] * soft[k, i], precision * distance[k, i]
                doubt, absent = member * (1 - soft[k, i]), member * (features - width[i])
                share[i] = member * precision
                members += member
                weight += share[i]
                on_mean += doubt * precision * reach + absent
                on_covariance += doubt * (reach * reach - 2 * reach + features) + absent * (features + 1)
            rows[k] += members
            mass[k] += weight
            lost_on_mean[k] += on_mean / features
            lost_on_covariance[k] += on_covariance / (features * (features + 1))
            _add_moments(residual[k], share, weighted, first[k], second[k])
            if not data.complete:
                _add_hidden_spread(data, b, _gram(mixture.whitening[k]), soft[k], second[k])
    return Sums(log_likelihood, rows, mass, first, second, lost_on_mean, lost_on_covariance)


@private
def _add_moments(residual: Array, share: Array, weighted: Array, first: Array, second: Array) -> None:
    features, size = residual.shape
    for j in range(features):
        total = 0.0
        for i in range(size):
            weighted[j, i] = share[i] * residual[j, i]
            total += weighted[j, i]
        first[j] += total
    product = np.dot(weighted, residual.T) if features >= c.MATRIX_PRODUCTS_PAY else second
    for j in range(features):
        for m in range(j + 1):
            second[j, m] += (
                product[j, m] if features >= c.MATRIX_PRODUCTS_PAY else _dot(weighted[j], residual[m])
            )


@private
def _add_hidden_spread(data: Blocks, b: int, precision: Array, soft: Array, second: Array) -> None:
    """Add the conditional covariance of the values that were filled in."""
    for i in range(len(soft)):
        if data.width[b, i] < len(precision):
            missing, conditional, _ = _missing_block(data.x[b], i, precision)
            for a in range(len(missing)):
                for other in range(a + 1):
                    second[missing[a], missing[other]] += data.worth[b, i] * soft[i] * conditional[a, other]


@compiled
def classify_rows(
    data: Blocks,
    moments: Moments,
    shape: Shape,
    dynamics: Dynamics,
    dt: float,
    weight: float,
    probabilities: Array,
    nearest: Array,
) -> None:
    """Add ``weight`` times the forecast for ``dt`` ahead to ``probabilities``, of shape (class, row).

    ``nearest`` gets each row's least squared Mahalanobis distance to a component.
    """
    ahead = forecast(moments, shape, dynamics, dt)
    whitening, log_determinant = whiten(blurred_covariance(ahead))
    mixture = Components(ahead.owner, ahead.weight, ahead.motion, whitening, log_determinant, shape.tail_df)
    blocks, features, size = data.x.shape
    count = len(mixture.owner)
    residual, distance, soft = np.empty((features, size)), np.empty((count, size)), np.empty((count, size))
    log_total, nothing = np.empty(size), np.full(size, -math.inf)
    for b in range(blocks):
        for k in range(count):
            _evaluate(data, b, mixture, k, residual, distance[k], soft[k])
        _normalise_rows(soft, nothing, log_total)
        least = nearest[b * size : (b + 1) * size]
        for i in range(len(least)):
            least[i] = distance[0, i]
        for k in range(count):
            target = probabilities[mixture.owner[k]][b * size : (b + 1) * size]
            for i in range(len(target)):
                target[i] += weight * soft[k, i]
            for i in range(len(least)):
                least[i] = distance[k, i] if distance[k, i] < least[i] else least[i]


def standard_blocks(x: Array, labels: Codes) -> Blocks:
    """Lay out rows that are standardised already."""
    zeros = np.zeros(x.shape[1])
    return to_blocks(np.ascontiguousarray(x), labels, np.arange(x.shape[1]), zeros, zeros + 1, zeros)
