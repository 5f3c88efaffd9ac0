"""Models side by side, by how well each predicted every step from the steps before."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from .arguments import check_count


def compare_filters(results: Mapping[str, xr.DataTree], *, skip: int = 0) -> pd.DataFrame:
    """Rank models of the same data by their one-step log score.

    A step's score is the log density that the model gave its observations before it saw them, so no data are
    used twice. The scores add up to the log evidence.

    Parameters
    ----------
    results : mapping from name to xarray.DataTree
        Two or more results of :meth:`ParticleFilter.run`.
    skip : int, default 0
        Leave out this many first steps, whose scores mostly reflect how vague the priors are.

    Returns
    -------
    pandas.DataFrame
        One row for each model, best first. ``log_score`` is the sum over steps and ``se`` its standard error.
        ``difference`` is the score less the best model's, and ``difference_se`` its standard error from the
        paired steps. ``mcse`` is the Monte Carlo error, which needs replicates.

    Raises
    ------
    ValueError
        If the results are not all of the same observations.

    Examples
    --------
    >>> y, results = np.random.default_rng(0).normal(size=40).cumsum(), {}
    >>> for drift in 0.1, 1.0:
    ...     with pm.Model() as model:
    ...         level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), shape=40)
    ...         _ = pm.Normal("y", level, 0.3, observed=y)
    ...     results[f"drift {drift}"] = db.ParticleFilter(model, random_seed=0).run()
    >>> db.compare_filters(results).index[0]
    'drift 1.0'
    """
    if not isinstance(results, Mapping) or len(results) < 2:
        raise ValueError("results must map two or more names to what ParticleFilter.run() returned.")
    check_count("skip", skip, least=0)
    for name, result in results.items():
        if not isinstance(result, xr.DataTree) or not {"filter_stats", "observed_data"} <= set(
            result.children
        ):
            raise ValueError(f"{name!r} is not a result of ParticleFilter.run().")
    increments = {
        name: result["filter_stats"]["log_evidence_increment"].to_numpy() for name, result in results.items()
    }
    first, *others = results
    for name in others:
        if increments[name].shape[1] != increments[first].shape[1] or _data(results[name]) != _data(
            results[first]
        ):
            raise ValueError(
                f"{first!r} and {name!r} are of different data, so their scores cannot be compared. "
                "Observe the same values in each model, on the same scale and at the same steps."
            )
    if skip > increments[first].shape[1] - 2:
        raise ValueError(f"skip={skip} leaves fewer than two of the {increments[first].shape[1]} steps.")
    scores = pd.DataFrame({name: values[:, skip:].mean(axis=0) for name, values in increments.items()})
    behind = scores.sub(scores[scores.sum().idxmax()], axis=0)
    table = {
        "log_score": scores.sum(),
        "se": scores.sem() * len(scores),
        "difference": behind.sum(),
        "difference_se": behind.sem() * len(scores),
        "mcse": {name: pd.Series(values[:, skip:].sum(axis=1)).sem() for name, values in increments.items()},
    }
    return pd.DataFrame(table).sort_values("log_score", ascending=False, kind="stable")


def _data(result: xr.DataTree) -> list[bytes]:
    """Return the observed values and their steps, whatever they are called and however their axes lie."""
    time, found = result["filter_stats"]["log_evidence_increment"].dims[1], []
    for name, values in result["observed_data"].data_vars.items():
        rows = values.coords.get(f"{name}_step")
        along = time if rows is None else rows.dims[0]
        by_time = values.transpose(along, ..., missing_dims="ignore").to_numpy().astype(float)
        steps = np.arange(len(by_time)) if rows is None else rows.to_numpy()
        found += [np.c_[steps, x + 0.0][~np.isnan(x)].tobytes() for x in by_time.reshape(len(by_time), -1).T]
    return sorted(found)
