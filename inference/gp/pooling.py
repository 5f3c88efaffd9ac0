"""Combining several models' probabilities, and calibrating them, from predictions of held-out rows.

The pool is logarithmic::

    log p(c | x) = log share[c] + sum_m exponent[m] (log p_m(c | x) - log share[c]) + constant
    exponent[m] ~ LogNormal(-log n_members, 1)

A priori it is the members' geometric mean. Exponents that add up to more than 1 sharpen it, which cures the
under-confidence of a Gaussian prior on far more features than rows. Exponents near 0 leave the class shares.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from ..numerics.arrays import Array
from .evidence import Labels

_GROUPS = 4


@dataclass(frozen=True)
class Score:
    """How well some held-out rows were predicted. Means are weighted as the rows are."""

    accuracy: float
    log_loss: float
    rows: int

    @classmethod
    def of(cls, log_probabilities: Array, labels: Labels) -> Self:
        right = log_probabilities.argmax(axis=1) == labels.codes
        accuracy, loss = np.average([right, losses(log_probabilities, labels)], axis=1, weights=labels.counts)
        return cls(float(accuracy), float(loss), len(right))


def pool(members: Array, exponents: Array, shares: Array) -> Array:
    """Pool log probabilities of shape (n_members, n_rows, n_classes) into (n_rows, n_classes)."""
    base = np.log(shares)
    return log_softmax(base + np.tensordot(exponents, members - base, 1), axis=1)


def fit_exponents(members: Array, labels: Labels, shares: Array) -> Array:
    """Return the posterior mode of the exponents, on the log scale, given predictions of held-out rows."""
    # Weights say which rows matter, but add no evidence: scale them to their effective sample size.
    counts = labels.counts[:, None] * (labels.counts.sum() / np.square(labels.counts).sum())
    targets, departures = counts * labels.one_hot, members - np.log(shares)
    median = np.full(len(members), -np.log(len(members)))

    def objective(logs: Array) -> tuple[float, Array]:
        pooled = pool(members, np.exp(logs), shares)
        slope = np.tensordot(departures, counts * np.exp(pooled) - targets, 2) * np.exp(logs)
        return float(0.5 * np.square(logs - median).sum() - np.vdot(targets, pooled)), slope + logs - median

    return np.exp(minimize(objective, median, jac=True, method="L-BFGS-B", bounds=[(-9, 5)] * len(median)).x)


def cross_pool(members: Array, labels: Labels, shares: Array) -> Array:
    """Pool each row with exponents that were fitted to other rows, so that its score flatters nothing."""
    pooled, group = np.empty(members.shape[1:]), np.arange(members.shape[1]) % _GROUPS
    for held in (group == index for index in np.unique(group)):
        exponents = fit_exponents(members[:, ~held], labels.take(np.flatnonzero(~held)), shares)
        pooled[held] = pool(members[:, held], exponents, shares)
    return pooled


def losses(log_probabilities: Array, labels: Labels) -> Array:
    """Return each row's log-loss."""
    return -log_probabilities[np.arange(len(labels.codes)), labels.codes]


def lead(ahead: Array, behind: Array, labels: Labels) -> float:
    """Return by how many standard errors the first log probabilities beat the second in log-loss."""
    gains, weights = losses(behind, labels) - losses(ahead, labels), labels.counts / labels.counts.sum()
    mean = weights @ gains
    return float(mean / (np.linalg.norm(weights * (gains - mean)) + 1e-12))
