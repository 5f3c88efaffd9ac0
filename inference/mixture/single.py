"""One Gaussian filter on its own, outside the beam. Rows are in standardised units."""

import numpy as np

from driftbayes.models import COVARIANCES, UNLABELLED, slice_classes

from ..numerics.arrays import Array
from . import constants as c
from . import proposals
from .hypothesis import Hypothesis, Pins, classify
from .initialisation import group_moments, tame
from .moments import STILL, Codes, Dynamics, Shape, forecast
from .rows import standard_blocks


def shape_of(pins: Pins, covariance: str, tail_df: float, ridge: float) -> Shape:
    """Return this shape, except where ``pins`` say otherwise."""
    return Shape(COVARIANCES.index(pins.covariance or covariance), pins.tail_df or tail_df, ridge)


def fit_classes(x: Array, labels: Codes, shape: Shape, scales: tuple[float, ...], pins: Pins) -> Hypothesis:
    """Start a filter with these drift ``scales`` and one component for each class, unless pinned."""
    x, labels = tame(x, labels)
    membership, owner = slice_classes(x, labels, np.resize(pins.components or 1, labels.max() + 1).tolist())
    dynamics, moments = pins.apply(Dynamics(*scales)), group_moments(x, membership, owner, shape, 1.0)
    return Hypothesis(shape, dynamics, moments.with_unknown_velocity(dynamics.common_drift), 0.0)


def fit_groups(x: Array, membership: Array, shape: Shape) -> Hypothesis:
    """Fit classes that do not move to rows with soft labels, of shape (row, class)."""
    moments = group_moments(x, membership, np.arange(membership.shape[1]), shape, 1.0)
    return Hypothesis(shape, STILL, moments, 0.0)


def with_classes(hypothesis: Hypothesis, pins: Pins, x: Array, labels: Codes) -> Hypothesis:
    """Start a class for each label past the hypothesis's own."""
    labelled = np.count_nonzero(labels != UNLABELLED)
    for code in range(hypothesis.moments.owner.max() + 1, labels.max() + 1):
        own = x[labels == code]
        share = min(max(len(own) / labelled, c.LEAST_NEW_SHARE), 1 / (code + 1))
        hypothesis = proposals.add_class(hypothesis, pins, own, share)
    return hypothesis


def answers(hypothesis: Hypothesis, x: Array, steps_ahead: float) -> Array:
    """Return class probabilities, of shape (row, class)."""
    data, classes = standard_blocks(x, np.full(len(x), UNLABELLED)), int(hypothesis.moments.owner.max()) + 1
    return classify([hypothesis], data, len(x), classes, steps_ahead)[0].T


def draw(
    hypothesis: Hypothesis, rows: int, steps_ahead: float, rng: np.random.Generator
) -> tuple[Array, Codes]:
    """Draw about so many rows, and their labels. Each component has its share and its mean, and two rows."""
    shape, dynamics, moments, _ = hypothesis
    ahead, parts = forecast(moments, shape, dynamics, steps_ahead), []
    counts = np.maximum(np.round(rows * ahead.weight), 2).astype(int)
    for count, mean, covariance in zip(counts, ahead.mean, ahead.covariance, strict=True):
        noise = rng.standard_normal((-(-count // 2), len(mean)))
        if np.isfinite(shape.tail_df):
            noise /= np.sqrt(rng.chisquare(shape.tail_df, (len(noise), 1)) / shape.tail_df + 1e-12)
        noise = noise @ np.linalg.cholesky(covariance + 1e-9 * np.diag(np.diag(covariance))).T
        parts.append(mean + np.vstack([noise, -noise])[:count])
    return np.vstack(parts), np.repeat(ahead.owner, counts)
