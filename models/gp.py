"""Multiclass Gaussian-process classification with automatic relevance determination.

::

    amplitude          ~ LogNormal
    typical_relevance  ~ LogNormal
    relevance[j]       ~ HalfCauchy(typical_relevance)                    for each feature j
    latent[:, c]       ~ GP(0, amplitude^2 k(relevance x, relevance x'))  for each class c
    label[i]           ~ Categorical(softmax(latent[i, :]))

A feature's relevance is the standard deviation of the latent slope along it, up to a common factor. So the
half-Cauchy puts a horseshoe prior on slopes: most are shrunk to nearly nothing, and a few are left alone.

That prior suits a few strong features. ``MEMBERS`` declares it beside three for other kinds of table. One
is on the features' ranks, and two share one relevance among the principal components of the rows.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike, NDArray

from .kernels import JITTER, Hyperprior, KernelForm, Projection
from .labels import UNLABELLED, encode_labels


class _Member(NamedTuple):
    kernel: str
    on_components: bool = False
    whiten: bool = False
    on_ranks: bool = False


MEMBERS = {
    "sparse": _Member("default"),  # a few strong features, and a boundary of any shape
    "ranked": _Member("matern32", on_ranks=True),  # the same in skewed columns, and a rough boundary
    "dense": _Member("default", on_components=True),  # many weak, correlated ones, and any shape
    "whitened": _Member("linear", on_components=True, whiten=True),  # signal in directions of small variance
}
"""The priors that ``GPClassifier`` pools by default."""


def softmax_gp(
    X: ArrayLike,
    y: ArrayLike,
    kernel: pm.gp.cov.BaseCovariance | str | None = None,
    *,
    ard: bool = True,
    learn_kernel: bool = True,
    columns: Sequence[int] | NDArray[np.int64] | None = None,
    feature_names: Sequence[Hashable] | None = None,
    projection: Projection | None = None,
    sample_weight: ArrayLike | None = None,
    classes: Sequence[Hashable] = (),
) -> pm.Model:
    """Declare one latent Gaussian process for each class, under a softmax likelihood.

    Parameters
    ----------
    X : array-like of shape (n_rows, n_features)
        Finite. The relevance prior treats columns alike, so standardise them first.
    y : array-like of shape (n_rows,)
        Rows with no label are left out.
    kernel : pm.gp.cov object or str, optional
        See :mod:`driftbayes.models.kernels`. By default, squared exponential plus neural network.
    ard : bool, default True
        Whether each feature has a relevance of its own, or all share one.
    learn_kernel : bool, default True
        If false there are no hyperparameters, and the kernel is used as given.
    columns : sequence of int, optional
        The features that may be relevant. The others have a relevance of zero.
    feature_names : sequence of length n_features, optional
        By default a DataFrame's columns, or positions.
    projection : kernels.Projection, optional
        Use these principal components as the features. ``kernel`` and ``columns`` then refer to them.
    sample_weight : array-like of shape (n_rows,), optional
        How many times each row counts in the likelihood. By default, once.
    classes : sequence, default ()
        Classes that come first, in this order, and have a latent function even if no row shows them.

    Returns
    -------
    pm.Model
        With the dimensions ``row``, ``class``, ``feature`` and ``parameter``. The non-centred values
        ``whitened`` lie along ``ordered_row``.

    Examples
    --------
    >>> model = db.models.softmax_gp([[-1.0], [0.0], [1.0]], ["a", "a", "b"], "matern52")
    >>> [variable.name for variable in model.free_RVs]
    ['amplitude', 'typical_relevance', 'relevance', 'whitened']
    """
    names = getattr(X, "columns", None) if feature_names is None else feature_names
    X = np.asarray(X, dtype=np.float64)
    if X.ndim != 2 or not np.isfinite(X).all():
        raise ValueError("X must be a matrix of finite numbers, with one row for each label.")
    if projection is not None:
        X, names = projection(X), projection.names
    counts = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, dtype=np.float64)
    if counts.shape != (len(X),) or not (np.isfinite(counts) & (counts >= 0)).all():
        raise ValueError("sample_weight must have one finite number for each row, and none below zero.")
    codes, classes = encode_labels(y, len(X), classes)
    if len(classes) < 2:
        raise ValueError(f"At least two classes are needed, but the labels show {len(classes)}.")
    rows = np.flatnonzero(codes != UNLABELLED)
    used = np.arange(X.shape[1]) if columns is None else np.asarray(columns)
    if (
        used.ndim != 1
        or used.dtype.kind not in "iu"
        or not 0 < len(used) == len({*used} & {*range(X.shape[1])})
    ):
        raise ValueError(f"columns must be different positions from 0 to {X.shape[1] - 1}, not {columns}.")
    form = KernelForm.of(kernel, X.shape[1])
    if form.stationary:
        X = X - X.mean(axis=0)  # distances between rows far from the origin drown in rounding error
    order = _coarse_to_fine(X[np.ix_(rows, used)])
    coords = {
        "row": rows,
        "ordered_row": rows[order],
        "class": classes,
        "feature": used if names is None else [names[column] for column in used.tolist()],
        "parameter": list(form.parameters),
    }

    with pm.Model(coords=coords) as model:
        if learn_kernel:
            prior = Hyperprior.scaled_to(form, X[rows])
            amplitude, relevance, parameters = prior.declare(len(used), ard, ("feature", "parameter"))
        else:
            amplitude, relevance, parameters = 1.0, pt.as_tensor(np.ones(len(used))), None
        covariance = form.covariance(amplitude, relevance, parameters, used)(X[np.ix_(rows[order], used)])
        covariance += JITTER * pt.diagonal(covariance).mean() * np.eye(len(rows))

        # Labels say little about each latent value, so NUTS needs the non-centred form.
        whitened = pm.Normal("whitened", dims=("ordered_row", "class"))
        ordered = pt.linalg.cholesky(covariance) @ whitened
        latent = pm.Deterministic("latent", ordered[np.argsort(order)], dims=("row", "class"))
        label = pm.Categorical("label", logit_p=latent, observed=codes[rows], dims="row")
        if sample_weight is not None:
            pm.Potential("repeats", (counts[rows] - 1) * pm.logp(label, codes[rows]), dims="row")
    return model


def _coarse_to_fine(X: NDArray[np.float64]) -> NDArray[np.int64]:
    """Order rows so that each is the farthest from those before it.

    The first whitened values then set the broad shape and later ones add detail, whatever the length scales.
    In an arbitrary order their meaning shifts with the length scales, and NUTS mixes slowly.
    """
    order = [int(np.argmin(np.square(X - X.mean(axis=0)).sum(axis=1)))]
    nearest = np.full(len(X), np.inf)
    for _ in range(len(X) - 1):
        nearest = np.minimum(nearest, np.square(X - X[order[-1]]).sum(axis=1))
        nearest[order[-1]] = -1
        order.append(int(np.argmax(nearest)))
    return np.array(order)
