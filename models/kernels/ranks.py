"""Kernels on the ranks of the features, for skewed columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.gp import cov

from .families import Tensor
from .projection import Mapped

_KNOTS = 129


@dataclass(frozen=True)
class Ranks:
    """The map of each feature to ``sqrt(12) (F(x) - 1/2)``, where F is its empirical distribution function.

    A length scale on a skewed column is too long where its rows crowd, or too short in its tail. Its ranks
    are uniform, with variance 1. The two values of an indicator are the same distance apart however rare one
    is.

    Parameters
    ----------
    knots : ndarray of shape (n_features, n_knots)
        Quantiles of each feature. The map is linear between them, and flat beyond.
    scores : ndarray of shape (n_features, n_knots)
        Its values there. Tied rows have their middle rank.

    Examples
    --------
    >>> X = np.array([[1.0], [10.0], [1000.0]])
    >>> db.models.kernels.Ranks.of(X)(X).round(2).ravel().tolist()
    [-1.15, 0.0, 1.15]
    """

    knots: NDArray[np.float64]
    scores: NDArray[np.float64]

    @classmethod
    def of(cls, X: NDArray[np.float64]) -> Self:
        """Find the map of the columns of ``X``.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            Finite.

        Returns
        -------
        Ranks

        Examples
        --------
        >>> db.models.kernels.Ranks.of(np.eye(3)).knots.shape
        (3, 129)
        """
        columns = np.sort(X, axis=0).T
        knots = columns[:, np.linspace(0, len(X) - 1, _KNOTS).round().astype(int)]
        twice_the_rank = [
            column.searchsorted(own) + column.searchsorted(own, "right")
            for column, own in zip(columns, knots, strict=True)
        ]
        return cls(knots, 12**0.5 * (np.array(twice_the_rank) / (2 * len(X)) - 0.5))

    def __call__(self, X: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the scores of rows, of shape (n_rows, n_features)."""
        return np.column_stack([np.interp(*own) for own in zip(X.T, self.knots, self.scores, strict=True)])


class Ranked(Mapped):
    """Any kernel on ranks: ``kernel(ranks(x), ranks(x'))``.

    Parameters
    ----------
    kernel : pm.gp.cov object
        With one input dimension for each feature.
    ranks : Ranks
        From the features to their scores.

    Examples
    --------
    >>> kernels = db.models.kernels
    >>> kernels.Ranked(kernels.Linear(3), kernels.Ranks.of(np.eye(3))).input_dim
    3
    """

    def __init__(self, kernel: cov.BaseCovariance, ranks: Ranks) -> None:
        super().__init__(len(ranks.knots))
        self.kernel = kernel
        self.ranks = ranks

    def _mapped(self, X: Tensor) -> Tensor:
        knots, scores = self.ranks.knots, self.ranks.scores
        widths = np.diff(knots)
        covered = pt.clip(
            (pt.as_tensor(X)[..., None] - knots[:, :-1]) / np.where(widths > 0, widths, 1), 0, 1
        )
        return scores[:, 0] + (covered * np.diff(scores)).sum(axis=-1)
