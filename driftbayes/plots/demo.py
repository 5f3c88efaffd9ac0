"""The figure of ``driftbayes demo``: a tracked stream beside its truth."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse
from scipy.stats import norm

from driftbayes.simulate import SimulatedStream

_Z = norm.ppf(0.95)
_SNAPSHOTS = 4
_SMOOTHING = 5


def plot_demo(stream: SimulatedStream, filtered: xr.Dataset, errors: pd.DataFrame) -> Figure:
    """Draw the classes at a few steps, the tracks of the first feature, and the error rates.

    Parameters
    ----------
    stream : SimulatedStream
        With two features.
    filtered : Dataset
        The group of that name in a classifier's ``to_datatree()``.
    errors : DataFrame
        The error rate by step of the tracker, the oracle and a static classifier, in that order.
    """
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[1.08, 1], squeeze=False)[:, 0]
    steps = np.linspace(0, len(stream.X) - 1, _SNAPSHOTS).round().astype(int)
    for ax, step in zip(top.subplots(1, _SNAPSHOTS, sharex=True, sharey=True), steps, strict=True):
        _draw_step(ax, stream, filtered, step)
    keys = [Line2D([], [], color="0.2"), Line2D([], [], color="0.2", linestyle="--", linewidth=1)]
    top.legend(keys, ["tracked, at 2 sd", "truth"], loc="outside upper center", ncols=2, frameon=False)

    means, variances, error = bottom.subplots(1, 3)
    _draw_track(means, stream.truth, filtered, "mean", lambda values: values)
    _draw_track(variances, stream.truth, filtered, "log_variance", np.exp)
    means.set_title("Mean of feature 1, 90% interval")
    variances.set_title("Variance of feature 1, 90% interval")
    smooth = 100 * errors.rolling(_SMOOTHING, center=True, min_periods=1).mean()
    styles: list[dict[str, Any]] = [
        {"color": "C2", "linewidth": 2.2},
        {"color": "k", "linewidth": 1, "linestyle": "--"},
        {"color": "C3"},
    ]
    for name, style in zip(errors, styles, strict=True):
        error.plot(smooth[name], label=f"{name}: {errors[name].mean():.1%}", **style)
    error.set_yscale("symlog", linthresh=5, linscale=1)
    ticks = [0, 2, 5, 10, 20, 50, 100]
    error.set_yticks(ticks, [f"{tick}%" for tick in ticks])
    error.set(title=f"Error, averaged over {_SMOOTHING} steps", xlabel="Step", ylim=(0, 110))
    error.legend(loc="center right", bbox_to_anchor=(1, 0.62), frameon=False, fontsize="small")
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_step(ax: Axes, stream: SimulatedStream, filtered: xr.Dataset, step: int) -> None:
    colours = [f"C{label}" for label in stream.y[0]] if step == 0 else "0.6"
    ax.scatter(stream.X[step][:, 0], stream.X[step][:, 1], s=7, color=colours, linewidths=0)
    for index in range(filtered.sizes["class"]):
        ax.plot(
            *filtered["mean"][: step + 1, index].to_numpy().T, color=f"C{index}", linewidth=0.8, alpha=0.8
        )
        tracked: dict[str, Any] = {"edgecolor": f"C{index}", "linewidth": 2}
        true: dict[str, Any] = {"edgecolor": "0.2", "linestyle": "--"}
        for source, style in ((filtered, tracked), (stream.truth, true)):
            centre, (width, height) = (
                source["mean"][step, index],
                4 * np.exp(source["log_variance"][step, index].to_numpy() / 2),
            )
            ax.add_patch(Ellipse(tuple(centre.to_numpy()), width, height, fill=False, **style))
    ax.set(title=f"Step {step}: {'no labels' if step else 'labelled'}", aspect="equal")


def _draw_track(ax: Axes, truth: xr.Dataset, filtered: xr.Dataset, name: str, transform: Any) -> None:
    time = filtered["time"]
    for index in range(filtered.sizes["class"]):
        centre, reach = filtered[name][:, index, 0], _Z * filtered[f"{name}_sd"][:, index, 0]
        colour = f"C{index}"
        ax.fill_between(
            time, transform(centre - reach), transform(centre + reach), color=colour, alpha=0.3, linewidth=0
        )
        ax.plot(time, transform(centre), color=colour, linewidth=1.2)
        ax.plot(time, transform(truth[name][:, index, 0]), color="0.2", linestyle="--", linewidth=0.7)
    ax.set_xlabel("Step")
