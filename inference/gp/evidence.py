"""The posterior of the hyperparameters, with the latent values integrated out by Laplace's method."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgError, cholesky, lapack
from scipy.optimize import minimize

from driftbayes.models import kernels

from ..numerics.arrays import Array
from .covariance import (
    Covariance,
    Hyperparameters,
    IndefiniteKernelError,
    check_semidefinite,
    hyperprior_density,
)
from .inducing import InducingLaplace
from .laplace import ExactLaplace


@dataclass(frozen=True)
class Labels:
    """Class codes, and how they are split into softmax problems.

    One class against the rest under a logistic link is a softmax of two classes with half the kernel each.
    A row with a weight counts that many times in the likelihood. Weights are positive.
    """

    codes: NDArray[np.int64]
    n_classes: int
    one_vs_rest: bool = False
    weights: NDArray[np.float64] | None = None

    @property
    def one_hot(self) -> Array:
        return np.eye(self.n_classes)[self.codes]

    @property
    def counts(self) -> Array:
        """How many times each row counts."""
        return np.ones(len(self.codes)) if self.weights is None else self.weights

    @property
    def shares(self) -> Array:
        """Each class's share of the rows, with half a row added so that none is zero."""
        totals = self.counts @ self.one_hot + self.counts.mean() / 2
        return totals / totals.sum()

    @property
    def problems(self) -> list[Array]:
        """The weighted one-hot targets of each softmax problem."""
        counts = self.counts[:, None]
        if not self.one_vs_rest:
            return [counts * self.one_hot]
        return [counts * np.column_stack([member, 1 - member]) for member in self.one_hot.T]

    @property
    def kernel_share(self) -> float:
        return 0.5 if self.one_vs_rest else 1.0

    def take(self, rows: NDArray[np.int64] | slice) -> Self:
        return replace(
            self, codes=self.codes[rows], weights=None if self.weights is None else self.weights[rows]
        )

    def shuffled_rows(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """Return a random order in which any first few hundred rows hold every class, about in proportion."""
        order = rng.permutation(len(self.codes))
        position = np.empty(len(order))
        for label in range(self.n_classes):
            members = order[self.codes[order] == label]
            position[members] = np.maximum(np.arange(len(members)) - 4, 0) / len(members)
        return order[np.argsort(position[order], kind="stable")]


class Evidence:
    """The Laplace evidence of fixed data as a function of the hyperparameters.

    Each evaluation starts Newton's method from the mode of the last.

    Parameters
    ----------
    covariance : Covariance
    X : ndarray of shape (n_rows, n_features)
    labels : Labels
    n_inducing : int, optional
        Use this many of the first rows as inducing points, in place of the full kernel matrix.

    Attributes
    ----------
    residuals : ndarray of shape (n_rows, n_classes)
        Targets less probabilities, at the last evaluation.
    """

    def __init__(
        self, covariance: Covariance, X: Array, labels: Labels, n_inducing: int | None = None
    ) -> None:
        self.covariance, self.X, self.labels, self.n_inducing = covariance, X, labels, n_inducing
        self.residuals = labels.one_hot - labels.one_hot.mean(axis=0)
        self._starts: dict[int, Any] = {}

    def __call__(self, at: Hyperparameters) -> float:
        """Return the log evidence."""
        return self._evaluate(at, with_gradient=False)[0]

    def with_gradient(self, at: Hyperparameters) -> tuple[float, Array]:
        """Return the log evidence and its derivative in amplitude, relevance and parameters, end to end."""
        return self._evaluate(at, with_gradient=True)

    def _evaluate(self, at: Hyperparameters, with_gradient: bool) -> tuple[float, Array]:
        X, share = self.X[:, at.columns], self.labels.kernel_share
        points = X[: self.n_inducing]
        square = share * self.covariance(at, points)
        check_semidefinite(square)
        if self.n_inducing is None:
            value, slope = self._sum_over_problems(ExactLaplace, square, with_gradient)
            return value, share * self.covariance.pull_back(slope, at, X) if with_gradient else np.empty(0)

        identity = np.eye(len(points))
        factor = cholesky(square + 2 * kernels.JITTER * np.diag(square).mean() * identity, lower=True)
        whitening, _ = lapack.dtrtri(factor, lower=True)
        basis = share * self.covariance(at, X, points) @ whitening.T
        value, slope = self._sum_over_problems(InducingLaplace, basis, with_gradient)
        if not with_gradient:
            return value, np.empty(0)
        # The evidence depends on the basis through basis basis' = cross square^-1 cross' alone.
        by_square = -0.5 * whitening.T @ (basis.T @ slope) @ whitening
        by_square += 2 * kernels.JITTER * np.diag(by_square).mean() * identity
        gradient = self.covariance.pull_back(slope @ whitening, at, X, points)
        return value, share * (gradient + self.covariance.pull_back(by_square, at, points))

    def _sum_over_problems(
        self, method: type[ExactLaplace | InducingLaplace], matrix: Array, with_gradient: bool
    ) -> tuple[float, Array]:
        value, slope, residuals = 0.0, np.zeros_like(matrix), []
        for index, targets in enumerate(self.labels.problems):
            laplace = method(matrix, targets, self._starts.get(index))
            self._starts[index] = laplace.restart
            value += laplace.log_evidence
            expected = self.labels.counts[:, None] * laplace.probabilities
            residuals.append((targets - expected)[:, : 1 if self.labels.one_vs_rest else None])
            if with_gradient:
                slope += laplace.gradient()
        self.residuals = np.hstack(residuals)
        return value, slope


def maximise(
    evidence: Evidence, prior: kernels.Hyperprior, start: Hyperparameters, ard: bool, tolerance: float
) -> Hyperparameters:
    """Find the posterior mode of the hyperparameters' logarithms, to about ``tolerance`` in log density.

    Past 1,000 rows the tolerance is for each 1,000.
    On the log scale no relevance collapses to zero, so the mode is a fair stand-in for the posterior's bulk.
    """
    n_kept = len(start.columns)
    n_own = n_kept if ard else 0
    density = hyperprior_density(ard)
    tolerance *= max(1.0, len(evidence.X) / 1000)

    # Relevance is measured from its typical value, so that one coordinate moves all the features together.
    def unpack(point: Array) -> Hyperparameters:
        amplitude, typical, *_ = values = np.exp(point)
        relevance = typical * (values[2 : 2 + n_own] if ard else np.ones(n_kept))
        return Hyperparameters(
            start.columns, relevance, float(typical), float(amplitude), values[2 + n_own :]
        )

    def objective(point: Array) -> tuple[float, Array]:
        if np.abs(point - first).max() > 12:
            return step_back()
        at = unpack(point)
        try:
            value, gradient = evidence.with_gradient(at)
        except (LinAlgError, IndefiniteKernelError):
            if not heights:
                raise
            return step_back()
        gradient = gradient * np.hstack([at.amplitude, at.relevance, at.parameters])
        logs = [point[0], point[1], *([np.log(at.relevance)] if ard else []), np.log(at.parameters)]
        log_prior, *slopes = density(prior.amplitude, prior.relevance, prior.parameters, n_kept, *logs)
        by_relevance = gradient[1 : 1 + n_kept] + (slopes[2] if ard else 0)
        by_typical = slopes[1] + by_relevance.sum()
        by_parameters = gradient[1 + n_kept :] + slopes[-1]
        heights.append(value + float(log_prior))
        return -heights[-1], -np.hstack(
            [gradient[0] + slopes[0], by_typical, by_relevance[:n_own], by_parameters]
        )

    def step_back() -> tuple[float, Array]:
        return 100 - min(heights), np.zeros_like(first)

    def stop_when_level(intermediate_result: Any) -> None:
        path.append(intermediate_result.fun)
        if len(path) > 2 and path[-3] - path[-1] < tolerance:
            raise StopIteration

    heights: list[float] = []
    path: list[float] = []
    own = (start.relevance / start.typical_relevance)[:n_own]
    first = np.log(np.hstack([start.amplitude, start.typical_relevance, own, start.parameters]))
    result = minimize(
        objective,
        first,
        jac=True,
        method="L-BFGS-B",
        callback=stop_when_level,
        options={"maxfun": 60, "maxls": 8, "maxcor": 20},
    )
    return unpack(result.x)
