"""Classes whose means and variances follow random walks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from .batches import Rows, stack_batches
from .labels import UNLABELLED
from .mixtures import COVARIANCES, START_SPEED, Covariance, Mixture, describe_groups, slice_classes
from .row_likelihood import mixture_rows
from .walks import drift_scale, random_walk


def drifting_gaussians(
    batches: Iterable[Any] | Rows,
    *,
    mean_drift: float | None = None,
    variance_drift: float | None = None,
    velocity_drift: float | None = 0.0,
    share_drift: float | None = 0.0,
    common_drift: float = 0.0,
    covariance: Covariance = "diagonal",
    components: int | Sequence[int] = 1,
    tail_df: float = np.inf,
    start: Mixture | None = None,
) -> pm.Model:
    """Declare a stream of drifting classes. The defaults give the model of Khan, Bouaynaya and Polikar::

        mean[c, t]         ~ Normal(mean[c, t-1], mean_drift² dt[t] S)
        log_variance[c, t] ~ Normal(log_variance[c, t-1], variance_drift² dt[t])
        x[i] | label c     ~ Normal(mean[c, step[i]], exp(log_variance[c, step[i]]))

    An unlabelled row has its class summed out. ``S`` is the average within-class covariance of the first
    labelled rows, on which the weak priors at time 0 are centred too, so no argument has the data's units.

    Parameters
    ----------
    batches : iterable
        One for each time step: ``X``, ``(X, y)`` or ``(X, y, dt)``; see :class:`Batch`.
    mean_drift, variance_drift, velocity_drift, share_drift : float or None, default None, None, 0 and 0
        Standard deviations of one unit of time's step: of a mean and of its velocity (in within-class
        standard deviations), of a log-variance, and of a log class share. None gives the scale a prior. With
        0 a mean or a variance is an unknown constant, there is no velocity, and the class shares are the
        first labelled rows'.
    common_drift : float, default 0
        The share, from 0 to 1, of the variance of the means' and velocities' steps that all classes have in
        common.
    covariance : {"diagonal", "spherical", "full", "pooled"}, default "diagonal"
        A variance for each class and feature, or one shared by a class's features; or correlated features,
        with a drifting covariance matrix for each class, or one for all.
    components : int or sequence of int, default 1
        Mixture components in each class. With more than one, the dimension ``class`` becomes ``component``.
    tail_df : float, default inf
        If finite, rows are Student-t with these degrees of freedom.
    start : Mixture, optional
        The centre of the priors at time 0, in place of the labelled rows' moments and ``components``.

    Returns
    -------
    pm.Model
        With ``mean`` and ``log_variance`` by (class, feature, time), the observed ``x`` by (row, feature),
        and the data ``dt`` (time), ``step`` (row) and ``label`` (row; a position in ``class``, or -1 for
        none).

    Examples
    --------
    >>> stream = db.simulate.rotating(steps=10, random_seed=0)
    >>> model = db.models.drifting_gaussians(stream.batches(), mean_drift=0.3)
    """
    rows = stack_batches(batches)
    _check(rows, covariance, common_drift, tail_df)
    start = start or _labelled_moments(rows, components, covariance)
    part = "class" if len(start.owner) == len(rows.classes) else "component"
    coords = {
        "time": rows.dt.cumsum(),
        "row": np.arange(len(rows.x)),
        "feature": rows.features,
        "component": np.arange(len(start.owner)),
        "class": rows.classes,
    }

    with pm.Model(coords={dim: coords[dim] for dim in ("time", "row", "feature", "class", part)}) as model:
        dt = pm.Data("dt", rows.dt, dims="time")
        step = pm.Data("step", rows.step, dims="row")
        label = pm.Data("label", rows.label, dims="row")[:, None]
        missing = np.isnan(rows.x)
        present = pm.Data("present", 1.0 - missing, dims=("row", "feature")) if missing.any() else None

        mean = _means(start, part, dt, mean_drift, velocity_drift, common_drift)
        log_variance, decorrelation = _covariances(start, part, dt, variance_drift, covariance)
        log_share = _log_shares(start, part, dt, share_drift)

        def by_row(path: Any) -> Any:
            return pt.moveaxis(path, -1, 0)[step]

        possible = pt.eq(label, UNLABELLED) | pt.eq(label, start.owner)
        mixture_rows(
            "x",
            log_weight=pt.switch(possible, by_row(log_share), -np.inf),
            mean=by_row(mean),
            log_variance=by_row(log_variance),
            decorrelation=None if decorrelation is None else by_row(decorrelation),
            present=present,
            tail_df=tail_df,
            centre=start.mean,
            observed=np.where(missing, start.weight @ start.mean, rows.x),
        )
    return model


def _means(
    start: Mixture, part: str, dt: Any, mean_drift: float | None, velocity_drift: float | None, common: float
) -> Any:
    """Return the means. They move in whitened units, so that a step is shaped like the classes themselves."""
    dims = (part, "feature", "time")
    drift = drift_scale("mean_drift", mean_drift, typical=0.2)
    own, shared = float(np.sqrt(1 - common)), float(np.sqrt(common))
    shift = random_walk("shift", start_sd=1.0, drift=own and own * drift, dt=dt, dims=dims, centred=True)
    if common and mean_drift != 0:
        shift += random_walk("common_shift", start_sd=0.0, drift=shared * drift, dt=dt, dims=dims[1:])

    if velocity_drift != 0:
        drift = drift_scale("velocity_drift", velocity_drift, typical=0.03)
        for name, weight, over in (("velocity", own, dims), ("common_velocity", shared, dims[1:])):
            if weight:
                velocity = random_walk(
                    name, start_sd=weight * START_SPEED, drift=weight * drift, dt=dt, dims=over
                )
                shift += (velocity * dt).cumsum(axis=-1)

    root = np.linalg.cholesky(start.average_covariance)
    if np.any(np.tril(root, -1)):
        moved = (root[:, :, None] * shift[:, None]).sum(axis=2)
    else:
        moved = np.diag(root)[:, None] * shift
    return pm.Deterministic("mean", start.mean[..., None] + moved, dims=dims)


def _covariances(
    start: Mixture, part: str, dt: Any, variance_drift: float | None, covariance: Covariance
) -> tuple[Any, Any | None]:
    """Return ``log_variance`` and ``A`` in ``A Σ A' = diag(exp(log_variance))``, with ``A`` unit triangular.

    With correlated features, a log-variance is that of a feature given the features before it.
    """
    drift = drift_scale("variance_drift", variance_drift, typical=0.05)
    root = np.linalg.cholesky(start.covariance)
    sd = np.einsum("kii->ki", root)
    whose = () if covariance == "pooled" else (part,)
    dims = (*whose, "time") if covariance == "spherical" else (*whose, "feature", "time")
    change = random_walk("log_variance_change", start_sd=1.0, drift=drift, dt=dt, dims=dims)
    change = change[:, None] if covariance == "spherical" else change
    log_variance = pm.Deterministic(
        "log_variance", 2 * np.log(sd)[..., None] + change, dims=(part, "feature", "time")
    )

    later, earlier = np.tril_indices(sd.shape[1], -1)
    if covariance in ("spherical", "diagonal") or not len(later):
        return log_variance, None
    # Half the variance of a log-variance's step makes the walk equally fast in every direction of Fisher's
    # metric.
    pm.modelcontext(None).add_coord("pair", np.arange(len(later)))
    shear = random_walk(
        "shear", start_sd=0.5**0.5, drift=drift * 0.5**0.5, dt=dt, dims=(*whose, "pair", "time")
    )
    whitening = np.linalg.inv(root)
    effect = np.zeros((*sd.shape, sd.shape[1], len(later)))  # of each pair's shear on each entry of A
    effect[:, later, :, np.arange(len(later))] = (sd[:, later, None] * whitening[:, earlier]).swapaxes(0, 1)
    moved = (effect[..., None] * shear[..., None, None, :, :]).sum(axis=-2)
    return log_variance, (sd[..., None] * whitening)[..., None] + moved


def _log_shares(start: Mixture, part: str, dt: Any, share_drift: float | None) -> Any:
    log_weight = np.log(start.weight)[:, None] + pt.zeros_like(dt)
    same_class = start.owner[:, None] == start.owner
    if share_drift == 0 and part == "class":
        return log_weight
    drift = drift_scale("share_drift", share_drift, typical=0.1)
    log_weight += random_walk("log_share_change", start_sd=1.0, drift=drift, dt=dt, dims=(part, "time"))
    if share_drift == 0:  # only the components' shares of their own class are unknown
        class_weight = (same_class[..., None] * pt.exp(log_weight)).sum(axis=1)
        log_weight += np.log(same_class @ start.weight)[:, None] - pt.log(class_weight)
    log_share = log_weight - pt.logsumexp(log_weight, axis=0, keepdims=True)
    pm.Deterministic("share", pt.exp(log_share), dims=(part, "time"))
    return log_share


def _labelled_moments(rows: Rows, components: int | Sequence[int], covariance: Covariance) -> Mixture:
    counts = np.full(len(rows.classes), components) if np.ndim(components) == 0 else np.asarray(components)
    if counts.shape != (len(rows.classes),) or counts.dtype.kind != "i" or counts.min() < 1:
        raise ValueError(f"components must be a positive whole number, or one for each of {rows.classes}.")
    x, label = rows.first_labelled()
    return describe_groups(x, *slice_classes(x, label, counts.tolist()), covariance)


def _check(rows: Rows, covariance: str, common_drift: float, tail_df: float) -> None:
    if not rows.classes:
        raise ValueError("There are no labelled rows. Give the first batch as (X, y).")
    if covariance not in COVARIANCES:
        raise ValueError(f"covariance must be one of {COVARIANCES}, not {covariance!r}.")
    if not 0 <= common_drift <= 1:
        raise ValueError(f"common_drift is a share from 0 to 1, not {common_drift!r}.")
    if not tail_df > 0:
        raise ValueError(f"tail_df must be positive, or infinite for Gaussian rows; got {tail_df!r}.")
