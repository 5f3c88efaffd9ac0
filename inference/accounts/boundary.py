"""A softmax GP on the remembered rows, at its posterior mode, with a kernel that needs no search.

No one metric suits every table, so the kernel sums a linear and an exponential kernel over three: the columns
as they are, weighted by how far each parts the classes, and whitened within classes. A boundary that moves
multiplies that by an exponential kernel in time.
"""

from typing import NamedTuple

import numpy as np

from ..gp.laplace import exact_mode
from ..gp.softmax import softmax
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from .memory import Frame, filled

_BLOCK = 1024  # rows at a time, which bounds the kernel's temporary arrays


class Boundary(NamedTuple):
    """The rows of the fit, the metrics, and the mode."""

    rows: Array  # (row, feature)
    centre: Array  # (feature,)
    reach: Array  # (feature,) values further than this from the centre are cut off
    column_weights: Array  # (2, feature) the first two metrics
    whitening: Array  # (feature, feature) the third
    coefficients: Array  # (row, class) the logits are the kernel times these

    @classmethod
    def fit(cls, rows: Array, labels: Codes, ages: Array | None = None) -> "Boundary":
        """Fit to ``rows``. Given their ``ages``, the boundary has been moving, and is that of today."""
        (centre, scale), targets = Frame.of(rows), np.eye(labels.max() + 1)[labels]
        reach = c.FARTHEST * np.maximum(scale, 1.0)
        x = _centred(rows, centre, reach)
        residual = x - (targets.T @ x / targets.sum(axis=0)[:, None])[labels]
        within, total = residual.T @ residual / len(x), (x**2).mean(axis=0) + c.LEAST_SCALE**2
        unexplained = np.minimum(np.diag(within) / total, 1.0)
        relevance = (1 - unexplained + c.LEAST_RELEVANCE[0]) / (unexplained + c.LEAST_RELEVANCE[1])
        weights = np.sqrt([np.ones_like(total), relevance / (total + c.LEAST_SCALE)])
        ridge = c.WHITENING_RIDGE * np.diag(within).mean() + c.LEAST_SCALE**2
        whitening = np.linalg.inv(np.linalg.cholesky(within + ridge * np.eye(len(total)))).T
        # In each metric, the rows' mean squared length is one.
        weights /= np.sqrt(weights**2 @ total)[:, None]
        whitening = whitening / np.sqrt(((x @ whitening) ** 2).sum() / len(x) + c.LEAST_SCALE**2)
        boundary = cls(rows, centre, reach, weights, whitening, targets)
        views = boundary._views(rows)
        kernel = _kernel(views, views)
        if ages is None:
            return boundary._replace(coefficients=exact_mode(kernel, targets)[0])
        kernel *= np.exp(-np.abs(ages[:, None] - ages) / c.BOUNDARY_MEMORY)
        fading = np.exp(-ages / c.BOUNDARY_MEMORY)
        return boundary._replace(coefficients=fading[:, None] * exact_mode(kernel, targets)[0])

    def probabilities(self, x: Array) -> Array:
        """Return the probabilities of ``x``, of shape (row, class)."""
        known, logits = self._views(self.rows), np.empty((len(x), self.coefficients.shape[1]))
        for first in range(0, len(x), _BLOCK):
            block = slice(first, first + _BLOCK)
            logits[block] = _kernel(self._views(x[block]), known) @ self.coefficients
        return softmax(logits)

    def _views(self, x: Array) -> list[Array]:
        x = _centred(x, self.centre, self.reach)
        return [*(x * weights for weights in self.column_weights), x @ self.whitening]


def distances(left: Array, right: Array) -> Array:
    """Return the distances between all pairs of rows, by one matrix product."""
    return _to_distances(left @ right.T, left, right)


def _centred(x: Array, centre: Array, reach: Array) -> Array:
    return np.clip(filled(x, centre) - centre, -reach, reach)


def _kernel(left: list[Array], right: list[Array]) -> Array:
    kernel = np.full((len(left[0]), len(right[0])), c.LEVEL_VARIANCE)
    for one, other in zip(left, right, strict=True):
        products = one @ other.T
        kernel += c.LINEAR_VARIANCE * products
        local = _to_distances(products, one, other)
        kernel += np.exp(np.subtract(np.log(c.LOCAL_VARIANCE), local, out=local), out=local)
    return kernel


def _to_distances(products: Array, left: Array, right: Array) -> Array:
    """Overwrite the rows' inner products."""
    products *= -2
    products += (left**2).sum(axis=1)[:, None]
    products += (right**2).sum(axis=1)
    return np.sqrt(np.abs(products, out=products), out=products)
