"""Gaussian random walks at unevenly spaced times, for use inside a ``pm.Model``."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt


def drift_scale(name: str, value: float | None, typical: float) -> Any:
    """Return ``value``, or for None a log-normal variable within a factor of about 4 of ``typical``.

    Parameters
    ----------
    name : str
        Of the variable, if one is declared.
    value : float or None
        Zero or more, or None for a prior.
    typical : float
        That prior's median.

    Returns
    -------
    float or tensor
        For the ``drift`` of :func:`random_walk`.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     drift = db.models.drift_scale("drift", None, typical=0.1)
    >>> model.free_RVs
    [drift]
    """
    if value is None:
        return pm.LogNormal(name, mu=pt.log(typical), sigma=0.75)
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be zero, positive, or None for a prior; got {value!r}.")
    return float(value)


def random_walk(
    name: str, *, start_sd: Any, drift: Any, dt: Any, dims: tuple[str, ...], centred: bool = False
) -> Any:
    """Declare ``w[0] ~ N(0, start_sd²)`` and ``w[t] ~ N(w[t-1], drift² dt[t])``.

    Parameters
    ----------
    name : str
        Of the walk.
    start_sd : float
        The standard deviation of its first value.
    drift : float or tensor
        The standard deviation of one unit of time's step. At 0 the walk is one unknown constant.
    dt : tensor of shape (time,)
        Time since the step before, with 0 marking the first step.
    dims : tuple of str
        The walk's dimensions, ``time`` last.
    centred : bool, default False
        Let the sampler move the path itself, which suits steps that the data pin down. Otherwise it moves the
        standardised steps, ``{name}_step``, which suits steps that the data say little about.

    Returns
    -------
    tensor
        The walk, with ``dims``.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(3)}):
    ...     dt = pm.Data("dt", [0.0, 1.0, 2.5], dims="time")
    ...     level = db.models.random_walk("level", start_sd=1.0, drift=0.2, dt=dt, dims=("time",))
    """
    if isinstance(drift, float) and drift == 0:
        level = pm.Normal(f"{name}_level", sigma=start_sd, dims=dims[:-1])
        return pm.Deterministic(name, level[..., None] + pt.zeros_like(dt), dims=dims)
    step_sd = pt.switch(pt.eq(dt, 0), start_sd, drift * pt.sqrt(pt.switch(pt.eq(dt, 0), 1.0, dt)))
    if centred:
        return pm.CustomDist(name, step_sd, dist=_summed_steps, dims=dims)
    steps = pm.Normal(f"{name}_step", dims=dims)
    return pm.Deterministic(name, (step_sd * steps).cumsum(axis=-1), dims=dims)


def _summed_steps(step_sd: Any, size: Any) -> Any:
    return pm.Normal.dist(0.0, step_sd, size=size).cumsum(axis=-1)
