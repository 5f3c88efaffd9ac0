"""Kernels on the principal components of the training rows. These depend on the features, not on labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.gp import cov

from .families import Kernel, Tensor

_MOST_ROWS = 2000
"""The components come from at most this many rows, evenly spaced."""


@dataclass(frozen=True)
class Projection:
    """The linear map ``(x - centre) @ loadings`` from features to principal components.

    With more features than rows, most of a new row lies outside the span of the training rows. No label says
    anything about those directions, so a prior that gives them variance pulls every prediction towards equal
    probabilities. A kernel on the components gives them none.

    Parameters
    ----------
    centre : ndarray of shape (n_features,)
        The mean of the rows.
    loadings : ndarray of shape (n_features, n_components)
        Each component's direction, times its scale.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(10, 500))
    >>> db.models.kernels.Projection.of(X)(X).shape
    (10, 9)
    """

    centre: NDArray[np.float64]
    loadings: NDArray[np.float64]

    @classmethod
    def of(cls, X: NDArray[np.float64], whiten: bool = False) -> Self:
        """Find the components of ``X``, scaled so that their variances add up to 1.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            Finite.
        whiten : bool, default False
            Divide a component of variance v by ``sqrt(v + floor)``, so that a signal in a direction of small
            variance is as plausible as any other. The floor is the variance of component ``n_rows // 4``:
            the rows cannot tell those past it from noise.

        Returns
        -------
        Projection
            With at most ``n_rows - 1`` components.

        Examples
        --------
        >>> X = np.random.default_rng(0).normal(size=(200, 2)) * [1000, 1]
        >>> db.models.kernels.Projection.of(X, whiten=True)(X).var(axis=0).round(1).tolist()
        [0.7, 0.3]
        """
        centre = X.mean(axis=0)
        rows = X[:: -(-len(X) // _MOST_ROWS)] - centre
        wide = rows.shape[1] > len(rows)
        squares, axes = np.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
        kept = np.flatnonzero(squares > 1e-12 * squares[-1])[::-1]
        if len(kept) == 0:
            return cls(centre, np.zeros((X.shape[1], 1)))
        squares, axes = squares[kept], axes[:, kept]
        if wide:
            axes = rows.T @ (axes / np.sqrt(squares))
        floor = squares[min(len(rows) // 4, len(squares) - 1)]
        scales = (squares + floor) ** -0.5 if whiten else np.ones(len(squares))
        return cls(centre, axes * (scales / np.sqrt(squares @ scales**2 / len(rows))))

    @property
    def names(self) -> list[str]:
        """A name for each component, from ``"component 1"`` for that of the greatest variance."""
        return [f"component {index + 1}" for index in range(self.loadings.shape[1])]

    def __call__(self, X: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the components of rows, of shape (n_rows, n_components)."""
        return (X - self.centre) @ self.loadings


class Mapped(Kernel):
    """A ``kernel`` on a fixed function of the rows."""

    kernel: cov.BaseCovariance

    def full(self, X: Tensor, Xs: Tensor = None) -> Tensor:
        return self.kernel(self._mapped(X), None if Xs is None else self._mapped(Xs))

    def diag(self, X: Tensor) -> Tensor:
        return self.kernel(self._mapped(X), diag=True)

    def _mapped(self, X: Tensor) -> Tensor:
        raise NotImplementedError


class Projected(Mapped):
    """Any kernel on principal components: ``kernel(projection(x), projection(x'))``.

    Parameters
    ----------
    kernel : pm.gp.cov object
        With one input dimension for each component.
    projection : Projection
        From the features to those components.

    Examples
    --------
    >>> kernels, X = db.models.kernels, np.random.default_rng(0).normal(size=(10, 500))
    >>> kernels.Projected(kernels.Linear(9), kernels.Projection.of(X)).input_dim
    500
    """

    def __init__(self, kernel: cov.BaseCovariance, projection: Projection) -> None:
        super().__init__(len(projection.centre))
        self.kernel = kernel
        self.projection = projection

    def _mapped(self, X: Tensor) -> Tensor:
        return pt.dot(X - self.projection.centre, self.projection.loadings)
