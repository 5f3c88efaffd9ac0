"""Figures of a streaming classifier's recent history."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from scipy.special import ndtri

from driftbayes.estimators.inputs import encoding_of

from .text import literal

_MOST_FEATURES = 4
_LEAST_WEIGHT = 0.02  # that an account must reach to be drawn
_SHOWN: dict[str, Any] = {"mean": np.asarray, "log_variance": np.exp}


def plot_tracks(
    classifier: Any,
    truth: xr.Dataset | None = None,
    *,
    features: Sequence[Any] | None = None,
    ci_prob: float = 0.9,
    times: Any = None,
) -> Figure:
    """Draw each class's tracked mean and variance, with intervals.

    Parameters
    ----------
    classifier : DriftClassifier or KalmanParticleClassifier
        Fitted.
    truth : Dataset, optional
        A simulated stream's ``truth``, drawn as dotted lines. It must have one component for each class.
    features : sequence, optional
        Names, or positions if there are no names. By default, the four that separate the classes best.
    ci_prob : float, default 0.9
        The probability that each band holds.
    times : array-like, optional
        What to show on the time axis for each row of ``health_``, such as dates.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
    >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0]).partial_fit(stream.X[1])
    >>> len(db.plots.plot_tracks(clf).axes)
    4
    """
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, not {ci_prob!r}.")
    filtered = classifier.to_datatree(draws=1)["filtered"].to_dataset()
    if truth is not None and "component" in truth.dims:
        raise ValueError("This truth is by component, and the tracks are by class. Leave it out.")
    if "mean" not in filtered:
        raise ValueError(f"A {type(classifier).__name__} has no class means to draw. Use plot_health.")
    if features is None:
        separation = filtered["mean"].var("class") / np.exp(filtered["log_variance"]).mean("class")
        best = np.argsort(-separation.mean("time").to_numpy())[:_MOST_FEATURES]
        features = filtered["feature"].to_numpy()[np.sort(best)].tolist()
    tracked = filtered["feature"].to_numpy().tolist()
    if not len(features) or set(features) - set(tracked):
        raise ValueError(f"features must be among those tracked, {tracked}; got {list(features)}.")

    names = encoding_of(classifier).matrix_names.tolist()
    figure, axes = plt.subplots(
        len(features),
        2,
        sharex=True,
        squeeze=False,
        figsize=(10, 0.8 + 2 * len(features)),
        layout="constrained",
    )
    z, time = ndtri((1 + ci_prob) / 2), _axis(classifier, times)
    for row, feature in zip(axes, features, strict=True):
        for ax, (name, show) in zip(row, _SHOWN.items(), strict=True):
            for index, label in enumerate(filtered["class"].to_numpy()):
                track = filtered.sel(feature=feature).isel({"class": index})
                centre, reach = track[name], z * track[f"{name}_sd"]
                ax.fill_between(
                    time, show(centre - reach), show(centre + reach), color=f"C{index}", alpha=0.25, lw=0
                )
                ax.plot(time, show(centre), color=f"C{index}", lw=1.2, label=literal(label))
            if truth is not None:
                true = (
                    truth[name]
                    .isel(feature=names.index(feature))
                    .sel(time=filtered["time"], method="nearest")
                )
                ax.plot(time, show(true), "k:", lw=1)
        row[0].set_ylabel(literal(feature) if isinstance(feature, str) else f"feature {feature}")
        row[1].set_yscale("log")
        row[1].yaxis.set_major_formatter("{x:.3g}")
        row[1].minorticks_off()
        if (decades := np.ptp(np.log10(row[1].get_ylim()))) < 2:  # powers of ten might give one tick
            row[1].yaxis.set_major_locator(MaxNLocator(4) if decades < 1 else LogLocator(subs=(1, 2, 5)))
    for top, bottom, title in zip(axes[0], axes[-1], ("Mean", "Variance"), strict=True):
        top.set_title(f"{title}, with {ci_prob:.0%} interval")
        label_time(bottom, time)
    handles = axes[0, 0].get_legend_handles_labels()[0]
    if truth is not None:
        handles += axes[0, 0].plot([], [], "k:", lw=1, label="truth")
    figure.legend(handles=handles, loc="outside right upper", title="class", frameon=False)
    return figure


def plot_health(classifier: Any, *, times: Any = None) -> Figure:
    """Draw a streaming classifier's expected accuracy and other signs of health, with warnings shaded.

    Parameters
    ----------
    classifier : DriftClassifier, DriftGPClassifier or KalmanParticleClassifier
        Fitted.
    times : array-like, optional
        What to show on the time axis for each row of ``health_``, such as dates.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> stream = db.simulate.rotating(steps=3, rotation=0.1, random_seed=0)
    >>> clf = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0]).partial_fit(stream.X[1])
    >>> db.plots.plot_health(clf).axes[0].get_title()
    'Health: no warnings'
    """
    health = classifier.health_
    titles = {
        "expected_accuracy": "accuracy",
        "overlap": "class overlap",
        "unexplained": "rows that\nfit no class",
        "lowest_ess": "lowest effective\nsample size",
        "labelled": "labelled rows",
    }
    columns = [column for column in titles if column in health]
    if "doubted" in health and health["doubted"].all():  # the tracker's own fit is then beside the point
        titles["strange"] = "rows unlike\nthe labelled"
        columns[columns.index("unexplained")] = "strange"
    weights = health.filter(regex="^weight_").rename(columns=lambda name: name.removeprefix("weight_"))
    weights = weights.loc[:, weights.max() >= _LEAST_WEIGHT].fillna(0.0)
    heights = [2] + [1] * (len(columns) - 1) + [1.6] * (weights.shape[1] > 1)
    figure, axes = plt.subplots(
        len(heights),
        sharex=True,
        height_ratios=heights,
        figsize=(10, 0.6 + 1.1 * sum(heights)),
        layout="constrained",
    )
    time, marker = _axis(classifier, times), "." if len(health) < 40 else ""
    top = axes[0]
    top.plot(time, health["confidence"], color="0.5", ls="--", lw=1, label="confidence")
    top.fill_between(
        time, health["accuracy_low"], health["accuracy_high"], alpha=0.2, lw=0, label="90% interval"
    )
    edges = np.concatenate([time[:1], time[:-1] + np.diff(time) / 2, time[-1:]])
    warned = np.repeat(health["warning"].to_numpy() != "", 2)
    for ax, column in zip(axes, columns, strict=False):
        ax.plot(time, health[column], color="C0", marker=marker, lw=1.2, label="expected")
        shading = {"color": "C3", "alpha": 0.15, "lw": 0, "transform": ax.get_xaxis_transform()}
        ax.fill_between(np.repeat(edges, 2)[1:-1], 0, 1, where=warned, **shading)
        most = max(1.0, health[column].max())
        ax.set(ylabel=titles[column], ylim=(-0.05 * most, 1.05 * most))
    if health["label_accuracy"].notna().any():
        top.plot(time, health["label_accuracy"], "o", color="C2", ms=4, label="on labels")
        top.plot(time, health["static_accuracy"], "x", color="C1", ms=4, label="static, on labels")
    beside: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "fontsize": "small"}
    top.legend(**beside)
    if len(axes) > len(columns):
        axes[-1].stackplot(time, weights.to_numpy().T, labels=weights.columns)
        axes[-1].set(ylabel="accounts' weights", ylim=(0, 1))
        axes[-1].legend(reverse=True, labelspacing=0.15, **beside)
    top.set_title("Health; shaded steps carry a warning" if warned.any() else "Health: no warnings")
    label_time(axes[-1], time)
    return figure


def label_time(ax: Axes, time: Any) -> None:
    """Label the horizontal axis as dates, or as time since the first step."""
    dated = np.asarray(time).dtype.kind == "M"
    ax.set_xlabel("date" if dated else "time")
    if dated:
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def _axis(classifier: Any, times: Any) -> Any:
    own = classifier.health_["time"].to_numpy()
    if times is not None and len(times) != len(own):
        raise ValueError(
            f"times needs one value for each of the {len(own)} rows of health_, not {len(times)}."
        )
    return (
        own
        if times is None
        else (
            index.tz_localize(None) if isinstance(index := pd.Index(times), pd.DatetimeIndex) else index
        ).to_numpy()
    )
