"""Rolling-origin evaluation of a model's forecasts, in one pass through its data."""

import math
import warnings
from collections.abc import Iterator, Mapping
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from driftbayes.inference import errors, numerics, smc, state_space

from .arguments import build_sampler, check_count
from .running import progress
from .scores import Naive, Scores, of_draws

_COLUMNS = ["observations", *Scores._fields, *(f"naive_{field}" for field in Scores._fields)]


def backtest(
    model: Any,
    horizon: int = 1,
    start: int | None = None,
    *,
    stride: int = 1,
    draws: int = 1000,
    interval: float = 0.89,
    progressbar: bool | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Forecast from each step of the model's data in turn, and score the forecasts against what followed.

    Each forecast knows only the observations up to its origin, also in its static parameters. It is given
    the covariates that the model has for the later steps.

    Parameters
    ----------
    model : pm.Model
        A state-space model, with all the data.
    horizon : int, default 1
        Forecast 1, 2, ... up to this many steps ahead.
    start : int, optional
        How many steps the first forecast has seen. By default, half of them.
    stride : int, default 1
        The steps from one origin to the next.
    draws : int, default 1000
        Of each forecast.
    interval : float, default 0.89
        The probability of the central interval whose coverage is reported.
    progressbar : bool, optional
        As for :meth:`ParticleFilter.run`.
    **options
        For :class:`ParticleFilter`, such as ``particles`` and ``random_seed``.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``origin``, the time of the last step that was seen, and ``horizon``; and then by
        ``variable`` if several are observed. A step with nothing observed has no row. ``observations``
        counts the values that were scored, ``crps`` is their mean CRPS (lower is better), ``log_score`` their
        joint log density (higher is better), and ``coverage`` the share inside their intervals.
        ``naive_crps``, ``naive_log_score`` and ``naive_coverage`` are those of a normal forecast at the
        latest value, with the SD of its own past errors at that horizon.

    Raises
    ------
    ValueError
        If a covariate would give away an observation that comes after the origin.

    Warns
    -----
    CollapseWarning
        If the filter is not to be trusted at some step.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(40)}) as model:
    ...     level = pm.GaussianRandomWalk("level", sigma=0.1, init_dist=pm.Normal.dist(), dims="time")
    ...     y = pm.Normal("y", level, 1, observed=np.random.default_rng(0).normal(size=40), dims="time")
    >>> scores = db.backtest(model, horizon=2, start=10, random_seed=0).groupby("horizon").mean()
    >>> (scores["crps"] < scores["naive_crps"]).tolist()
    [True, True]
    """
    check_count("horizon", horizon)
    check_count("stride", stride)
    check_count("draws", draws, least=2)
    if not (isinstance(interval, Real) and 0 < interval < 1):
        raise ValueError(f"interval is a probability between 0 and 1, not {interval!r}.")
    sampler, threads = build_sampler(model, **options)
    space = sampler.space
    start = max(space.steps // 2, 1) if start is None else start
    check_count("start", start)
    if start >= space.steps:
        raise ValueError(f"start={start} leaves nothing to forecast: the model has {space.steps} steps.")
    horizon = min(horizon, space.steps - start)
    names = [name for name in space.variables if name in space.feeds.by_name]
    _refuse_leaks(space, names, horizon)

    naive = {name: Naive(math.prod(space.variables[name].other_shape), horizon) for name in names}
    times = space.coords.get(space.time_dim, pd.RangeIndex(space.steps))
    state, rows, troubles = sampler.start(), [], []
    with progress("Backtesting", space.steps - 1, progressbar) as report:
        for now in range(space.steps - 1):
            data = space.feeds.own(now)
            sampler, state, _ = smc.step_on(sampler, state, data, threads)
            if state.trouble:
                troubles.append(f"step {now}, {state.trouble}")
            for name in names:
                naive[name].absorb(_rows(space, name, data))
            if state.steps >= start and (state.steps - start) % stride == 0:
                rows += [(times[now], *x) for x in _scores(sampler, state, naive, horizon, draws, interval)]
            report(now + 1)
    if troubles:
        message = f"At {len(troubles)} of {space.steps} steps, and first at {troubles[0]}"
        warnings.warn(message, errors.CollapseWarning, stacklevel=2)
    if not rows:
        raise ValueError(f"Nothing is observed within {horizon} steps of any origin. Try an earlier start.")
    index = ["origin", "horizon", "variable"]
    table = pd.DataFrame(rows, columns=[*index, *_COLUMNS]).set_index(index)
    return table if len(names) > 1 else table.droplevel("variable")


def _scores(
    sampler: smc.Sampler[Any],
    state: Any,
    naive: Mapping[str, Naive],
    horizon: int,
    draws: int,
    interval: float,
) -> Iterator[tuple[Any, ...]]:
    """Yield the horizon, the variable and the columns of each forecast from one origin."""
    space = sampler.space
    future = [space.feeds.own(now) for now in range(state.steps, min(state.steps + horizon, space.steps))]
    drawn = smc.forecast(
        sampler, [state], state_space.withheld(space.echoes, space.feeds, future), draws
    ).values
    log_scores = smc.log_scores(sampler, [state], future, list(naive), draws)
    found = []
    for name in naive:
        feed, used = space.feeds.by_name[name], 0
        for ahead, data in enumerate(future, start=1):
            observed = _rows(space, name, data)
            present, rows = np.isfinite(observed), slice(used, used := used + len(observed))
            if not present.any():
                continue
            own = Scores(log_score=log_scores[ahead - 1][name])
            if name in drawn:
                entries = np.moveaxis(drawn[name], feed.axis, 0)[rows].reshape(*observed.shape, draws)
                own = of_draws(entries[present], observed[present], own.log_score, interval)
            simple = naive[name].score(observed, ahead, feed.whole_numbers, interval)
            found.append((ahead, name, present.sum(), *own, *simple))
    yield from sorted(found, key=lambda row: row[0])


def _rows(space: state_space.StateSpace, name: str, data: state_space.StepData) -> numerics.Array:
    """Return one step's observations, of shape (rows, series)."""
    series = math.prod(space.variables[name].other_shape)
    return np.reshape(data.get(name, np.full(series, np.nan)), (-1, series))


def _refuse_leaks(space: state_space.StateSpace, names: list[str], horizon: int) -> None:
    """Refuse covariates that hold later observations, since a forecast would be given their true values."""
    feeds = space.fed_back.feeds
    for read in space.stages[-1].reads:
        if read.name in feeds.observed or read.name not in feeds.by_name or read.lag >= horizon:
            continue
        feed = feeds.by_name[read.name]
        label = feed.plain or repr(feed.name)
        if read.lag and (feed.name in names or any(source == feed.name for _, source in feeds.computed_from)):
            raise ValueError(
                f"{label} holds the observations, and the model's draws cannot be fed back into it, so a "
                f"forecast {horizon} steps ahead would see the future. Use horizon={read.lag}, or observe "
                "the data themselves or a slice of them, as in observed=data[1:]."
            )
        for name, lag in product(names, range(read.lag, horizon if horizon > 1 else 0)):
            if _is_copy(feed, feeds.by_name[name], lag - read.lag):
                raise ValueError(
                    f"The model reads {name!r} at lag {lag} from {label}, so a forecast {horizon} steps "
                    f"ahead would see the future. Use horizon={max(lag, 1)}, or take the lags from one "
                    "pm.Data, as in data[:-1] with observed=data[1:]."
                )


def _is_copy(covariate: state_space.Feed, observed: state_space.Feed, shift: int) -> bool:
    """Whether a column of the covariate is an observed series ``shift`` steps before, in any units."""
    length = min(len(covariate.values), len(observed.values) - shift)
    if covariate.index or observed.index or length < 1:
        return False
    columns = covariate.values[-length:].reshape(length, -1)
    for series in observed.values[: len(observed.values) - shift][-length:].reshape(length, -1).T:
        present = np.isfinite(series)
        # Changes are compared, so that a trend is not taken for a copy of a series that rises evenly.
        changes, others = np.diff(series[present]), np.diff(columns[present], axis=0)
        if state_space.is_telling(series[present]):
            squares = (changes @ changes) * (others**2).sum(axis=0)
            if ((changes @ others) ** 2 > (1 - 1e-9) * squares).any():
                return True
    return False
