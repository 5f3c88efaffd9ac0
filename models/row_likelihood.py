"""The distribution of one row: a Gaussian or Student-t mixture, less the classes that its label rules out."""

from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none


def mixture_rows(
    name: str,
    *,
    log_weight: Any,
    mean: Any,
    log_variance: Any,
    decorrelation: Any | None,
    present: Any | None,
    tail_df: float,
    centre: Any,
    observed: Any,
) -> Any:
    """Declare rows with density ``sum_k weight[k] f(x; mean[k], covariance[k])``.

    The weights need not sum to one. Where a label has set some to zero, the density is that of the row and
    its label together, and a draw is from the labelled class.

    Parameters
    ----------
    log_weight : tensor of shape (row, component)
    mean, log_variance : tensors of shape (row, component, feature)
    decorrelation : tensor of shape (row, component, feature, feature), or None for independent features
        Unit lower-triangular ``A``, such that ``A (x - mean)`` has independent entries of that log-variance.
    present : tensor of shape (row, feature), or None if no value is missing
        Features with a 0 here are integrated out.
    tail_df : float
        Degrees of freedom; infinite for Gaussians.
    centre : array of shape (component, feature)
        Roughly the means. It affects only the rounding.
    observed : array of shape (row, feature)
    """
    optional = {"decorrelation": (decorrelation, "(k,d,d)"), "present": (present, "(d)")}
    given = {key: pair for key, pair in optional.items() if pair[0] is not None}
    settings: dict[str, Any] = {"tail_df": tail_df, "names": tuple(given)}
    return pm.CustomDist(
        name,
        log_weight,
        mean,
        log_variance,
        *(tensor for tensor, _ in given.values()),
        logp=partial(_log_density, centre=centre, **settings),
        dist=partial(_draw, **settings),
        signature=",".join(["(k)", "(k,d)", "(k,d)", *(core for _, core in given.values())]) + "->(d)",
        observed=observed,
        dims=("row", "feature"),
    )


def _log_density(
    x: Any,
    log_weight: Any,
    mean: Any,
    log_variance: Any,
    *rest: Any,
    centre: Any,
    tail_df: float,
    names: tuple[str, ...],
) -> Any:
    given = dict(zip(names, rest, strict=True))
    present = given.get("present", pt.ones_like(x))
    if "present" in given or "decorrelation" not in given:  # a filter's later rows mark their gaps with NaN
        x, present = pt.switch(pt.isnan(x), 0.0, x), pt.switch(pt.isnan(x), 0.0, present)
    present = present[..., None, :]
    if "decorrelation" not in given:
        # With the square multiplied out, the rows of a step share all that depends on the unknowns.
        offset, shift, precision = (x[..., None, :] - centre) * present, mean - centre, pt.exp(-log_variance)
        distance = (offset**2 * precision - 2 * offset * (shift * precision)).sum(axis=-1)
        distance += (present * (shift**2 * precision)).sum(axis=-1)
        log_determinant = (log_variance * present).sum(axis=-1)
    else:
        residual = (x[..., None, :] - mean) * present
        whitening = given["decorrelation"] * pt.exp(-log_variance / 2)[..., None]
        white = (whitening * residual[..., None, :]).sum(axis=-1)
        distance, log_determinant = (white**2).sum(axis=-1), log_variance.sum(axis=-1)
        if "present" in given:
            # Integrating out a block leaves the Schur complement of the precision matrix.
            absent = whitening * (1 - present)[..., None, :]
            root = pt.linalg.cholesky(absent.mT @ absent + pt.eye(x.shape[-1]) * present[..., None])
            pull = pt.linalg.solve_triangular(
                root, (absent * white[..., None]).sum(axis=-2), lower=True, b_ndim=1
            )
            distance -= (pull**2).sum(axis=-1)
            log_determinant += 2 * pt.log(pt.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)

    width = present.sum(axis=-1)
    if np.isinf(tail_df):
        kernel = -(distance + width * np.log(2 * np.pi)) / 2
    else:
        kernel = (
            pt.gammaln((tail_df + width) / 2) - pt.gammaln(tail_df / 2) - width * np.log(tail_df * np.pi) / 2
        )
        kernel -= (tail_df + width) / 2 * pt.log1p(distance / tail_df)
    return pt.logsumexp(log_weight + kernel - log_determinant / 2, axis=-1)


def _draw(
    log_weight: Any, mean: Any, log_variance: Any, *rest: Any, tail_df: float, names: tuple[str, ...]
) -> Any:
    *optional, size = rest
    given = dict(zip(names, optional, strict=True))
    rows = tuple(mean.shape)[:-2] if rv_size_is_none(size) else tuple(size)
    noise = pt.exp(log_variance / 2) * pm.Normal.dist(size=(*rows, 1, mean.shape[-1]))
    if "decorrelation" in given:
        noise = pt.linalg.solve_triangular(given["decorrelation"], noise, lower=True, b_ndim=1)
    if np.isfinite(tail_df):
        noise /= pt.sqrt(pm.ChiSquared.dist(tail_df, size=(*rows, 1, 1)) / tail_df)
    chosen = pm.Categorical.dist(logit_p=log_weight, size=rows)
    return (pt.eq(chosen[..., None], pt.arange(mean.shape[-2]))[..., None] * (mean + noise)).sum(axis=-2)
