"""The posterior of the latent functions at fixed hyperparameters, exact for few rows and sparse for many."""

import warnings

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, solve_triangular
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from ..numerics.arrays import Array
from .covariance import Covariance, Hyperparameters, check_semidefinite
from .evidence import Labels
from .inducing import InducingLaplace, row_blocks
from .laplace import ExactLaplace
from .posterior import Posterior
from .sampling import sample_weights

_BRIEF = 12, 5, 8
"""Chains, warm-up iterations and draws."""


def fit_latent(
    covariance: Covariance,
    at: Hyperparameters,
    X: Array,
    labels: Labels,
    *,
    sample: bool,
    n_inducing: int | None,
    rng: np.random.Generator,
    brief: bool = False,
    n_members: int = 1,
) -> tuple[Posterior, float]:
    """Return the posterior, and Laplace's log evidence averaged over the softmax problems.

    Parameters
    ----------
    covariance : Covariance
    at : Hyperparameters
    X : ndarray of shape (n_rows, n_features)
    labels : Labels
    sample : bool
        Whether to correct Laplace's approximation by Hamiltonian Monte Carlo.
    n_inducing : int or None
        None uses the full kernel matrix as long as that is affordable.
    rng : numpy.random.Generator
    brief : bool
        Take about a hundred draws, which is enough to score a fold.
    n_members : int
        How many models share the cost of sampling. Pooling averages their Monte Carlo errors.
    """
    X = X[:, at.columns]
    n_inducing = n_inducing or _affordable_points(len(X), labels.problems[0].shape[1])
    exact = n_inducing >= len(X)
    points = X if exact else _cluster_centres(X, at.relevance, n_inducing, rng)
    matrix = covariance(at, points)
    check_semidefinite(matrix)
    pivots, basis = _pivoted_cholesky(matrix)
    points = points[pivots]
    if not exact:
        factor, basis = basis[pivots], np.empty((len(X), len(pivots)))
        for rows in row_blocks(*basis.shape):
            basis[rows] = solve_triangular(factor, covariance(at, points, X[rows]), lower=True).T
    basis *= np.sqrt(labels.kernel_share)

    n_chains, n_warmup, n_draws = _BRIEF if brief else _schedule(basis.shape, labels.n_classes, n_members)
    n_pairs = 64 if brief else int(np.clip(4e6 / (len(X) * labels.n_classes), 128, 1024))
    log_evidence, parts = [], []
    for targets in labels.problems:
        # Where a few points span all the rows, the posterior of their weights is as exact and costs less.
        if exact and basis.shape[1] * (targets.shape[1] - 1) > len(X):
            laplace: ExactLaplace | InducingLaplace = ExactLaplace(labels.kernel_share * matrix, targets)
        else:
            laplace = InducingLaplace(basis, targets)
        log_evidence.append(laplace.log_evidence)
        draws = laplace.draw_weights(basis, n_chains // 2 if sample else n_pairs, rng)
        probabilities = laplace.probabilities
        del laplace  # its factors are the largest arrays of the whole fit
        if sample:
            chains = sample_weights(basis, targets, probabilities, draws, n_warmup, n_draws, rng)
            parts.append(chains.reshape(-1, *chains.shape[2:]))
        else:
            parts.append(draws.transpose(2, 0, 1).astype(np.float32))

    weights = parts[0]
    if labels.one_vs_rest:
        weights = np.stack([(part[..., 0] - part[..., 1]) * 0.5**0.5 for part in parts], axis=2)
    noise = rng.standard_normal((len(weights) // 2, labels.n_classes), dtype=np.float32)
    noise = np.concatenate([noise, -noise])
    posterior = Posterior(
        points=points,
        point_rows=pivots if exact else pivots[:0],
        hyperparameters=[at],
        weights=np.ascontiguousarray(weights),
        noise=noise,
        n_chains=n_chains if sample else 1,
        jitter=0.0,
        one_vs_rest=labels.one_vs_rest,
    )
    return posterior, float(np.mean(log_evidence))


def _affordable_points(n_rows: int, n_classes: int) -> int:
    if n_rows <= 2500 and n_classes * n_rows**2 <= 4e7:
        return n_rows
    return min(512, 5000 // (n_classes - 1), 5 * 10**7 // n_rows)


def _schedule(basis_shape: tuple[int, ...], n_classes: int, n_members: int) -> tuple[int, int, int]:
    """Return the numbers of chains, warm-up iterations and draws: fewer when they cost more."""
    n_rows, rank = basis_shape
    cost = n_rows * (rank + 100) * n_classes * n_members
    n_draws = int(np.clip(4e8 / cost, 16, 60))
    return 2 * (16 if cost < 5e5 else 8 if cost < 1e7 else 4), max(n_draws // 3, 12), n_draws


def _cluster_centres(X: Array, relevance: Array, n_points: int, rng: np.random.Generator) -> Array:
    """Spread points over the data by k-means, in the metric that the kernel sees."""
    sample = X[rng.permutation(len(X))[: 20 * n_points]]
    metric = np.maximum(relevance, 1e-12)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer distinct rows than points
        clusters = KMeans(n_points, max_iter=10, random_state=rng.integers(2**32)).fit(sample * metric)
    return clusters.cluster_centers_ / metric


def _pivoted_cholesky(matrix: Array) -> tuple[NDArray[np.int64], Array]:
    """Return the rows that span ``matrix``, and a basis that is lower triangular on those rows.

    A latent variance of 1e-5 is nothing to the softmax, and a smooth kernel needs few rows to leave no more.
    """
    largest = np.diag(matrix).max()
    if largest <= 0:
        raise ValueError("The kernel gives every row a variance of zero. Add a constant to it.")
    factor, order, rank, _ = lapack.dpstrf(
        matrix, lower=True, tol=max(1e-5 * min(largest, 1), 1e-10 * largest)
    )
    basis = np.empty((len(matrix), rank))
    basis[order - 1] = np.tril(factor[:, :rank])
    return order[:rank].astype(np.int64) - 1, basis
