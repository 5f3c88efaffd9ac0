"""Where the drift model starts: classes as mixtures, with priors centred on the first labelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

Covariance = Literal["spherical", "diagonal", "pooled", "full"]
COVARIANCES: tuple[str, ...] = get_args(Covariance)

START_SPEED = 0.3
"""The prior standard deviation of a velocity, in within-class standard deviations per unit of time."""

_VARIANCE_FLOOR = 1e-6  # as a share of the feature's variance over all classes


@dataclass(frozen=True)
class Mixture:
    """Gaussian components, each of which belongs to one class.

    Attributes
    ----------
    owner : ndarray of shape (component,)
        Each one's class.
    weight : ndarray of shape (component,)
        Summing to one over all classes.
    mean : ndarray of shape (component, feature)
        Their centres.
    covariance : ndarray of shape (component, feature, feature)
        Their spreads.

    Examples
    --------
    >>> one = db.models.Mixture(np.array([0]), np.ones(1), np.zeros((1, 2)), np.eye(2)[None])
    >>> one.average_covariance.shape
    (2, 2)
    """

    owner: NDArray[np.int64]
    weight: NDArray[np.float64]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @property
    def average_covariance(self) -> NDArray[np.float64]:
        """The unit in which drift is measured, which makes drift scales independent of the data's units."""
        return np.einsum("k,kij->ij", self.weight, self.covariance)


def describe_groups(
    x: NDArray[np.float64],
    membership: NDArray[np.float64],
    owner: NDArray[np.int64],
    covariance: Covariance,
    shrinkage: float = 1.0,
) -> Mixture:
    """Return the moments of groups of rows, shrunk so that they exist for any group and any width.

    A group's covariance is shrunk towards the pooled one, and the pooled one towards its own diagonal, each
    by ``shrinkage`` imaginary rows for every feature that a feature can be correlated with, and itself.

    Parameters
    ----------
    x : ndarray of shape (row, feature)
        May have missing values.
    membership : ndarray of shape (row, group)
        Each row's share in each group.
    owner : ndarray of shape (group,)
        Each group's class.
    covariance : {"spherical", "diagonal", "pooled", "full"}
        As for :func:`drifting_gaussians`.
    shrinkage : float, default 1.0
        The imaginary rows for each feature.

    Returns
    -------
    Mixture
        With a component for each group.

    Examples
    --------
    >>> x, membership = np.array([[0.0], [2.0], [5.0], [7.0]]), np.eye(2).repeat(2, axis=0)
    >>> db.models.describe_groups(x, membership, np.arange(2), "diagonal").mean.tolist()
    [[1.0], [6.0]]
    """
    present = ~np.isnan(x)
    features = x.shape[1]
    centre = np.nansum(x, axis=0) / np.maximum(present.sum(axis=0), 1)
    x = np.where(present, x - centre, 0.0)
    spread = (x**2).mean(axis=0)
    spread = np.where(spread > 0, spread, np.where(centre != 0, centre**2, 1.0))

    size, seen = membership.sum(axis=0), np.maximum(membership.T @ present, 1e-12)
    mean = membership.T @ x / seen
    scatter = np.empty((len(owner), features, features))
    for group, share in enumerate(membership.T):
        # Filling gaps with the mean hides some spread, which the scaling puts back.
        residual = (x - mean[group]) * present * np.sqrt(share[:, None] * size[group] / seen[group])
        scatter[group] = residual.T @ residual
    freedom = np.maximum(size - 1, 0)
    total = scatter.sum(axis=0)
    within = np.diag(total) / freedom.sum() if freedom.sum() > 0 else spread
    diagonal = np.diag(np.maximum(within, _VARIANCE_FLOOR * spread))

    correlated = covariance in ("pooled", "full")
    imaginary = shrinkage * (features if correlated else 1)
    pooled = (total + imaginary * diagonal) / (freedom.sum() + imaginary)
    pooled = pooled + _VARIANCE_FLOOR * diagonal
    shaped = (scatter + imaginary * pooled) / (freedom + imaginary)[:, None, None]
    if covariance == "pooled":
        shaped[:] = pooled
    elif covariance == "diagonal":
        shaped *= np.eye(features)
    elif covariance == "spherical":
        shaped = np.einsum("kii->k", shaped)[:, None, None] / features * np.eye(features)
    return Mixture(owner, size / size.sum(), mean + centre, shaped)


def slice_classes(
    x: NDArray[np.float64], label: NDArray[np.int64], components: Sequence[int]
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Cut each class into equal slices along its longest axis.

    Parameters
    ----------
    x : ndarray of shape (row, feature)
        May have missing values.
    label : ndarray of shape (row,)
        Each row's class, counting from 0.
    components : sequence of int
        How many slices each class is to have.

    Returns
    -------
    membership : ndarray of shape (row, group)
        For :func:`describe_groups`.
    owner : ndarray of shape (group,)
        Each slice's class.

    Examples
    --------
    >>> db.models.slice_classes(np.arange(6.0)[:, None], np.array([0, 0, 0, 0, 1, 1]), [2, 1])[1].tolist()
    [0, 0, 1]
    """
    owner = np.repeat(np.arange(len(components)), components)
    membership = np.zeros((len(x), len(owner)))
    for code, count in enumerate(components):
        rows, first = np.flatnonzero(label == code), np.searchsorted(owner, code)
        if count == 1 or len(rows) < count:
            membership[rows, first : first + count] = 1 / count
            continue
        own = np.ma.masked_invalid(x[rows])
        centred = np.ma.filled(own - own.mean(axis=0), 0.0)
        along = np.linalg.svd(centred, full_matrices=False)[0][:, 0]
        membership[rows, first + along.argsort().argsort() * count // len(rows)] = 1.0
    return membership, owner
