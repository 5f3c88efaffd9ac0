"""Figures of a filter's validation and calibration."""

import math
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from .text import literal

if TYPE_CHECKING:
    from driftbayes import CalibrationReport, ValidationReport

_BINS = 10


def plot_validation(report: "ValidationReport") -> Figure:
    """Draw the differences from NUTS and the SD ratios by step, with the tolerance shaded.

    Examples
    --------
    >>> figure = plot_validation(db.validate_filter(model))
    """
    table, tolerance = report.table, report.tolerance
    figure, axes = plt.subplots(2, 2, figsize=(10, 5.5), sharex=True, sharey="row", layout="constrained")
    names = list(table["variable"].unique())
    sampler = next(iter(report.references.values())).attrs.get("sampler", "NUTS")
    measures = (
        ("difference_sd", 0, f"Mean less that of {sampler}\n(posterior SDs)"),
        ("sd_ratio", 1, f"SD over that of {sampler}"),
    )
    for row, (measure, ideal, label) in zip(axes, measures, strict=True):
        row[0].set_ylabel(label)
        for ax, kind in zip(row, ("filtered", "smoothed"), strict=True):
            ax.axhspan(ideal - tolerance, ideal + tolerance, color="0.92", label="tolerance")
            ax.axhline(ideal, color="0.5", linewidth=0.8)
            for number, name in enumerate(names):
                own = table[(table["kind"] == kind) & (table["variable"] == name)]
                x, failed = own["step"] + 0.6 * (number + 0.5) / len(names) - 0.3, ~own["passed"]
                ax.scatter(x, own[measure], s=12, color=f"C{number}", label=literal(name))
                ax.scatter(x[failed], own[measure][failed], s=60, facecolors="none", edgecolors="black")
    if not table["passed"].all():
        axes[0, 0].scatter([], [], s=60, facecolors="none", edgecolors="black", label="failed")
    axes[0, 0].set_title("Filtered: given the data so far", fontsize="medium")
    axes[0, 1].set_title("Smoothed: given all the data", fontsize="medium")
    for ax in axes[1]:
        ax.set_xlabel("Step")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"Particle filter against {sampler}: {report.verdict}")
    return figure


def plot_calibration(report: "CalibrationReport") -> Figure:
    """Draw histograms of the truth's ranks, one line for each entry, with the 99% band of a uniform bin.

    A U shape means that the filter is too sure, a hump that it is too unsure, and a slope that it is biased.

    Examples
    --------
    >>> figure = plot_calibration(db.calibrate_filter(model))
    """
    count, simulations = len(report.ranks), report.ranks.sizes["simulation"]
    columns = min(count, 4)
    rows = math.ceil(count / columns)
    figure, axes = plt.subplots(
        rows,
        columns,
        figsize=(max(2.7 * columns, 4.5), 2.3 * rows + 0.7),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    edges = np.linspace(0, 1, _BINS + 1)
    for ax, (name, ranks) in zip(axes.flat, report.ranks.items(), strict=False):
        ax.axhspan(*stats.binom.interval(0.99, simulations, 1 / _BINS), color="0.92")
        for entry in ranks.to_numpy().reshape(simulations, -1).T:
            ax.stairs(np.histogram(entry.clip(0, 1), edges)[0], edges, baseline=None)
        ax.set_title(literal(name), fontsize="medium")
    for ax in axes.flat[count:]:
        ax.remove()
    axes[0, 0].set_ylim(bottom=0)
    figure.supxlabel("Posterior mass below the truth", fontsize="medium")
    figure.supylabel("Simulations", fontsize="medium")
    figure.suptitle(f"Calibration: {'passed' if report.passed else 'failed'}")
    return figure
