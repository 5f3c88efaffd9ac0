"""What a user reads from a hypothesis and from a batch's probabilities."""

import math
from collections.abc import Sequence

import numpy as np

from ..numerics.arrays import Array
from . import constants as c
from .hypothesis import Hypothesis, weights
from .moments import SPHERICAL, Moments, Shape, compiled, trace_against, whiten


def class_tracks(hypotheses: Sequence[Hypothesis], classes: int, centre: Array, scale: Array) -> Array:
    """Return each class's mean, its SD, its log-variance and that SD: (4, class, feature), in data units.

    These are the moments of the mixture of the hypotheses, so the SDs include their disagreement.
    """
    likely = [hypothesis for hypothesis in hypotheses if hypothesis.log_weight > -c.TRACK_GAP]
    each = np.empty((len(likely), 4, classes, len(scale)))
    for hypothesis, tracks in zip(likely, each, strict=True):
        _describe(hypothesis.moments, hypothesis.shape, tracks)
    return _mix(each, np.array(weights(likely)), centre, scale)


@compiled
def _describe(moments: Moments, shape: Shape, tracks: Array) -> None:
    """Fill in one hypothesis's standardised tracks, with variances in place of SDs."""
    count, features = len(moments.owner), len(moments.unit)
    # With two degrees of freedom or fewer there is no variance, and the squared scale stands in for it.
    heavy = shape.tail_df / (shape.tail_df - 2) if 2 < shape.tail_df < math.inf else 1.0
    values_per_row = features if shape.covariance == SPHERICAL else 1
    whitening, share, precision = whiten(moments.covariance)[0], np.empty(count), np.empty(count)
    for k in range(count):
        precision[k] = trace_against(whitening[k], moments.unit) / features
    for code in range(tracks.shape[1]):
        total = spread = vagueness = 0.0
        for k in range(count):
            share[k] = moments.weight[k] if moments.owner[k] == code else 0.0
            total += share[k]
        for k in range(count):
            share[k] /= total
            vagueness += share[k] ** 2 * 2 / (moments.covariance_rows[k] * values_per_row)
        for k in range(count):
            for other in range(count):
                spread += share[k] * share[other] * moments.spread[k, other]
        for j in range(features):
            mean = variance = noise = 0.0
            for k in range(count):
                mean += share[k] * moments.motion[k, j]
                noise += share[k] * precision[k] * moments.covariance[k, j, j]
            for k in range(count):
                variance += share[k] * (
                    heavy * moments.covariance[k, j, j] + (moments.motion[k, j] - mean) ** 2
                )
            # The Kalman filter takes the rows' noise to be shaped like `unit`. Its error has their true
            # shape.
            tracks[0, code, j] = mean
            tracks[1, code, j] = spread * (
                c.ERROR_FROM_NOISE * noise + (1 - c.ERROR_FROM_NOISE) * moments.unit[j, j]
            )
            tracks[2, code, j] = math.log(variance)
            tracks[3, code, j] = vagueness


@compiled
def _mix(each: Array, weight: Array, centre: Array, scale: Array) -> Array:
    tracks = np.zeros(each.shape[1:])
    for code in range(tracks.shape[1]):
        for j in range(len(scale)):
            for row in (0, 2):
                mean = variance = 0.0
                for h in range(len(weight)):
                    mean += weight[h] * each[h, row, code, j]
                for h in range(len(weight)):
                    variance += weight[h] * (each[h, row + 1, code, j] + (each[h, row, code, j] - mean) ** 2)
                tracks[row, code, j], tracks[row + 1, code, j] = mean, math.sqrt(variance)
            tracks[0, code, j] = centre[j] + scale[j] * tracks[0, code, j]
            tracks[1, code, j] *= scale[j]
            tracks[2, code, j] += 2 * math.log(scale[j])
    return tracks


@compiled
def overlap(probabilities: Array) -> float:
    """Return the worst class's overlap with the rest: 0 if it is apart, 1 if it is a copy of them.

    This is the share of the variance of membership that the features leave unexplained. For two equal
    Gaussian classes it is 0.2 at three standard deviations apart, 0.45 at two and 0.8 at one.
    """
    worst = 0.0
    for row in probabilities:
        members = doubt = 0.0
        for probability in row:
            members += probability
            doubt += probability * (1 - probability)
        if min(members, len(row) - members) >= c.LEAST_OVERLAP_ROWS:
            worst = max(worst, doubt / (members * (1 - members / len(row))))
    return worst
