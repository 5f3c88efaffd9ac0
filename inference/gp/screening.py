"""Cheap tests that propose features, from the residuals of the current fit. The evidence then judges them.

At a relevance of zero the evidence has no gradient, so an optimiser cannot bring a feature in. Each test here
asks instead whether the residuals correlate with some function of the feature. Variances are estimated from
the residuals themselves, because these are far larger near a boundary than away from it.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.spatial.distance import pdist, squareform

from ..numerics.arrays import Array
from .inducing import row_blocks

_PAIR_BUDGET = 2e10
"""Multiplications that the scan of all pairs may take. Past it, only promising features are paired."""


def normal_scores(X: Array) -> Array:
    """Standardise columns and trim their tails, so that no single row decides a test."""
    scores = X - X.mean(axis=0)
    for _ in range(2):
        scores /= np.where((spread := scores.std(axis=0)) > 0, spread, 1.0)
        np.clip(scores, -4, 4, out=scores)
        scores -= scores.mean(axis=0)
    return scores.astype(np.float32)


def differing_means(scores: Array, one_hot: Array, most: int) -> NDArray[np.int64]:
    """Return up to ``most`` features that pass an analysis of variance at a family-wise level of 1%.

    If more pass, the classes take turns to choose, so that one easy class does not use up every place.
    """
    one_hot = one_hot[:, one_hot.any(axis=0)]  # a class of no weight has no rows
    counts = one_hot.sum(axis=0)
    (n_rows, n_features), n_classes = scores.shape, len(counts)
    if n_rows <= n_classes:
        return np.empty(0, dtype=np.int64)
    total = np.einsum("ij,ij->j", scores, scores, dtype=np.float64) + 1e-30
    explained = np.square(one_hot.T.astype(np.float32) @ scores) / counts[:, None] / total
    unexplained = np.clip(1 - explained.sum(axis=0), 0, 1)
    p_values = special.betainc((n_rows - n_classes) / 2, (n_classes - 1) / 2, unexplained)
    passed = np.flatnonzero(p_values < 0.01 / n_features)
    turn = np.argsort(np.argsort(-explained[:, passed], axis=1), axis=1).min(axis=0)
    return passed[np.argsort(turn, kind="stable")[:most]]


def false_alarms(scores: Array, residuals: Array, kept_positions: Array) -> Array:
    """Return, for each feature, how many irrelevant features would be expected to look as promising.

    Parameters
    ----------
    scores : ndarray of shape (n_rows, n_features)
    residuals : ndarray of shape (n_rows, n_classes)
    kept_positions : ndarray of shape (n_rows, n_kept)
        The features already in use, times their relevance.
    """
    n_features = scores.shape[1]
    whitened = _whiten(residuals)
    if whitened.shape[1] == 0:
        return np.full(n_features, np.inf)
    squares = np.square(scores)
    p_values = np.minimum(_alone(scores, whitened), _alone(squares - squares.mean(axis=0), whitened))
    if kept_positions.size:
        p_values = np.minimum(p_values, _with_kept(scores, whitened, kept_positions))

    n_paired = min(n_features, int(np.sqrt(_PAIR_BUDGET / (whitened.size + len(whitened)))))
    paired = np.argsort(p_values, kind="stable")[:n_paired]
    alarms = n_features * p_values
    alarms[paired] = np.minimum(alarms[paired], n_paired**2 * _in_pairs(scores[:, paired], whitened))
    if n_features**3 * whitened.size < _PAIR_BUDGET / 20:
        triples = [_in_pairs(scores, whitened * third[:, None]) for third in scores.T]
        alarms = np.minimum(alarms, n_features**3 * np.min(triples, axis=0))
    return alarms


def joint_signal(scores: Array, residuals: Array) -> float:
    """Return a z-score for many weak linear effects, none of which shows on its own."""
    terms = (scores @ scores.T) * (residuals @ residuals.T)
    np.fill_diagonal(terms, 0)
    return float(terms.sum() / np.sqrt(2 * np.square(terms).sum() + 1e-300))


def _whiten(residuals: Array) -> Array:
    directions, sizes, _ = np.linalg.svd(residuals - residuals.mean(axis=0), full_matrices=False)
    return directions[:, sizes > 1e-6 * sizes[0]].astype(np.float32)


def _alone(terms: Array, whitened: Array) -> Array:
    variance = np.square(whitened).mean(axis=1) @ np.square(terms)
    statistic = np.square(whitened.T @ terms).sum(axis=0) / (variance + 1e-20)
    return special.chdtrc(whitened.shape[1], statistic.astype(np.float64))


def _in_pairs(scores: Array, whitened: Array) -> Array:
    """Return the smallest p-value among the products of each feature with every other."""
    n_features = scores.shape[1]
    squares, weights = np.square(scores), np.square(whitened).mean(axis=1, keepdims=True)
    best = np.zeros(n_features)
    for block in row_blocks(n_features, 4 * n_features):
        statistic = sum(np.square((scores[:, block] * column[:, None]).T @ scores) for column in whitened.T)
        best[block] = np.max(statistic / ((squares[:, block] * weights).T @ squares + 1e-20), axis=1)
    return special.chdtrc(whitened.shape[1], best)


def _with_kept(scores: Array, whitened: Array, positions: Array) -> Array:
    """Test for a slope that varies smoothly with the kept features: a quadratic form, by two moments."""
    distances = pdist(positions, "sqeuclidean")
    nearness = squareform(np.exp(-2 * distances / (distances.mean() + 1e-300)).astype(np.float32))
    np.fill_diagonal(nearness, 1)
    form = nearness * (whitened @ whitened.T)
    statistic = np.einsum("ij,ij->j", form @ scores, scores)
    mean = np.diag(form) @ np.square(scores)
    np.fill_diagonal(form, 0)
    spread = np.sqrt(2 * np.square(form).sum(dtype=np.float64)) + 1e-20
    freedom = max(2 * float(np.square(whitened).sum()) ** 2 / spread**2, 1e-3)
    return special.chdtrc(
        freedom, np.maximum(freedom + np.sqrt(2 * freedom) * (statistic - mean) / spread, 0)
    )
