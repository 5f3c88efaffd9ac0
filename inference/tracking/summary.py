"""What a user reads from a hypothesis and from a batch's probabilities."""

import math

import numpy as np

from .moments import Array, Moments, compiled


@compiled
def class_tracks(moments: Moments, tail_df: float, classes: int, centre: Array, scale: Array) -> Array:
    """Return each class's mean, its SD, its log-variance and that SD, in the data's units: (4, class, feature)."""
    features = len(scale)
    tracks = np.zeros((4, classes, features))
    # With two degrees of freedom or fewer there is no variance, and the squared scale stands in for it.
    heavy = tail_df / (tail_df - 2) if 2 < tail_df < math.inf else 1.0
    for code in range(classes):
        share = np.empty(len(moments.owner))
        for k in range(len(share)):
            share[k] = moments.weight[k] if moments.owner[k] == code else 0.0
        total, spread, vagueness = share.sum(), 0.0, 0.0
        for k in range(len(share)):
            share[k] /= total
            vagueness += share[k] ** 2 * 2 / moments.covariance_rows[k]
        for k in range(len(share)):
            for other in range(len(share)):
                spread += share[k] * share[other] * moments.spread[k, other]
        for j in range(features):
            mean = variance = 0.0
            for k in range(len(share)):
                mean += share[k] * moments.motion[k, j]
            for k in range(len(share)):
                variance += share[k] * (
                    heavy * moments.covariance[k, j, j] + (moments.motion[k, j] - mean) ** 2
                )
            tracks[0, code, j] = centre[j] + scale[j] * mean
            tracks[1, code, j] = scale[j] * math.sqrt(spread * moments.unit[j, j])
            tracks[2, code, j] = math.log(variance) + 2 * math.log(scale[j])
            tracks[3, code, j] = math.sqrt(vagueness)
    return tracks


@compiled
def overlap(probabilities: Array) -> float:
    """Return how far the worst class is from having rows of its own: 0 if it is apart, 1 if it is a copy of the rest.

    This is the share of the variance of membership that the features leave unexplained. For two equal Gaussian
    classes it is 0.2 at three standard deviations apart, 0.45 at two and 0.8 at one.
    """
    worst = 0.0
    for row in probabilities:
        members = doubt = 0.0
        for probability in row:
            members += probability
            doubt += probability * (1 - probability)
        if min(members, len(row) - members) >= 5:
            worst = max(worst, doubt / (members * (1 - members / len(row))))
    return worst
