"""Figures of a streaming classifier's recent history."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from scipy.special import ndtri

from .text import literal

_MOST_FEATURES = 4
_SHOWN: dict[str, Any] = {"mean": np.asarray, "log_variance": np.exp}


def plot_tracks(
    classifier: Any,
    truth: xr.Dataset | None = None,
    *,
    features: Sequence[Any] | None = None,
    ci_prob: float = 0.9,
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

    names = list(getattr(classifier, "feature_names_in_", range(classifier.n_features_in_)))
    figure, axes = plt.subplots(
        len(features),
        2,
        sharex=True,
        squeeze=False,
        figsize=(10, 0.8 + 2 * len(features)),
        layout="constrained",
    )
    z, time = ndtri((1 + ci_prob) / 2), filtered["time"]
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
                true = truth[name].isel(feature=names.index(feature)).sel(time=slice(*time.values[[0, -1]]))
                ax.plot(true["time"], show(true), "k:", lw=1)
        row[0].set_ylabel(literal(feature) if isinstance(feature, str) else f"feature {feature}")
        row[1].set_yscale("log")
        row[1].yaxis.set_major_formatter("{x:.3g}")
        row[1].minorticks_off()
        if (decades := np.ptp(np.log10(row[1].get_ylim()))) < 2:  # powers of ten might give one tick
            row[1].yaxis.set_major_locator(MaxNLocator(4) if decades < 1 else LogLocator(subs=(1, 2, 5)))
    for top, bottom, title in zip(axes[0], axes[-1], ("Mean", "Variance"), strict=True):
        top.set_title(f"{title}, with {ci_prob:.0%} interval")
        bottom.set_xlabel("time")
    handles = axes[0, 0].get_legend_handles_labels()[0]
    if truth is not None:
        handles += axes[0, 0].plot([], [], "k:", lw=1, label="truth")
    figure.legend(handles=handles, loc="outside right upper", title="class", frameon=False)
    return figure


def plot_health(classifier: Any) -> Figure:
    """Draw a streaming classifier's ``health_``, with the steps that carry a warning shaded.

    Parameters
    ----------
    classifier : DriftClassifier, DriftGPClassifier or KalmanParticleClassifier
        Fitted.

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
        "confidence": "confidence",
        "overlap": "class overlap",
        "unexplained": "rows that\nfit no class",
        "lowest_ess": "lowest effective\nsample size",
        "labelled": "labelled rows",
    }
    columns = [column for column in titles if column in health]
    figure, axes = plt.subplots(
        len(columns), sharex=True, figsize=(10, 0.6 + 1.4 * len(columns)), layout="constrained"
    )
    time = health["time"].to_numpy()
    edges = np.concatenate([[time[0] - 0.5], (time[1:] + time[:-1]) / 2, [time[-1] + 0.5]])
    warned = np.repeat(health["warning"].to_numpy() != "", 2)
    for ax, column in zip(axes, columns, strict=True):
        ax.plot(time, health[column], marker="." if len(time) < 40 else "", lw=1.2)
        ax.fill_between(
            np.repeat(edges, 2)[1:-1],
            0,
            1,
            where=warned,
            color="C3",
            alpha=0.15,
            lw=0,
            transform=ax.get_xaxis_transform(),
        )
        top = max(1.0, health[column].max())
        ax.set(ylabel=titles[column], ylim=(-0.05 * top, 1.05 * top))
    axes[0].set_title("Health; shaded steps carry a warning" if warned.any() else "Health: no warnings")
    axes[-1].set_xlabel("time")
    return figure
