"""Figures for static classifiers: which features matter, how honest the probabilities are, and where."""

from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from numpy.typing import ArrayLike, NDArray
from scipy.stats import beta
from sklearn.utils.validation import check_is_fitted

from driftbayes.models import UNLABELLED, encode_labels

from .text import literal


def plot_relevance(classifier: Any, *, top: int = 25, ax: Axes | None = None) -> Axes:
    """Draw a bar for each of the most relevant features.

    Parameters
    ----------
    classifier : GPClassifier
        Fitted.
    top : int
        The most bars to draw.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> plot_relevance(GPClassifier().fit(X, y), top=10)  # doctest: +SKIP
    """
    check_is_fitted(classifier)
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}.")
    relevance, names = classifier.relevance_, _feature_names(classifier)
    n_kept = np.count_nonzero(relevance)
    shown = np.argsort(-relevance, kind="stable")[: min(top, n_kept)]
    ax = ax or _new_axes(6, 1.4 + 0.22 * len(shown))
    ax.barh(np.arange(len(shown)), relevance[shown])
    ax.set_yticks(np.arange(len(shown)), [literal(names[column]) for column in shown])
    ax.set_ylim(max(len(shown), 1) - 0.4, -0.6)
    title = f"{n_kept:,} of {len(relevance):,} features kept" + (f"; the top {top}" if n_kept > top else "")
    ax.set(xlabel="Relevance (inverse length scale)", title=title)
    return ax


def plot_reliability(
    y: ArrayLike,
    probabilities: ArrayLike,
    classes: Sequence[Hashable] | NDArray[Any] | None = None,
    *,
    bins: int = 8,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Compare the probability given to the predicted class with how often that class was right.

    Points above the diagonal are under-confident. Bars are 89% intervals. Use rows that were not trained on.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        True labels. Rows with none are skipped.
    probabilities : array-like of shape (n_rows, n_classes)
    classes : sequence, optional
        The classifier's ``classes_``. By default, the sorted labels in ``y``.
    bins : int
        The most groups of equal size to form. Each has at least ten rows, where there are that many.
    label : str, optional
        For the legend, when several classifiers share ``ax``.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> plot_reliability(y_test, gp.predict_proba(X_test), gp.classes_)  # doctest: +SKIP
    """
    table = np.asarray(probabilities, dtype=np.float64)
    given = [] if classes is None else np.asarray(classes, dtype=object).tolist()
    codes, found = encode_labels(y, len(table), given)
    if table.ndim != 2 or table.shape[1] != len(given or found):
        raise ValueError(
            f"probabilities has shape {table.shape}, for {len(given or found)} classes. Pass the "
            "classifier's predict_proba and its classes_."
        )
    table, codes = table[codes != UNLABELLED], codes[codes != UNLABELLED]
    if len(codes) == 0 or bins < 1:
        raise ValueError("A reliability diagram needs labelled rows and at least one bin.")
    confidence, right = table.max(axis=1), table.argmax(axis=1) == codes
    groups = np.array_split(np.argsort(confidence), np.clip(len(codes) // 10, 1, bins))
    stated, hits, sizes = np.array(
        [(confidence[rows].mean(), right[rows].sum(), len(rows)) for rows in groups]
    ).T
    low, high = beta.ppf([[0.055], [0.945]], hits + 0.5, sizes - hits + 0.5)

    ax = ax or _new_axes(4.8, 4.4)
    if not ax.lines:
        ax.axline((1, 1), slope=1, color="0.6", linestyle="--", linewidth=1)
    (line,) = ax.plot(stated, hits / sizes, "o-", label=None if label is None else literal(label))
    ax.vlines(stated, low, high, color=line.get_color(), alpha=0.5)
    ax.update_datalim([(1 / table.shape[1],) * 2])
    ax.autoscale_view()
    ax.set(xlabel="Probability given to the predicted class", ylabel="Share predicted correctly")
    if label is not None:
        ax.legend(loc="lower right")
    return ax


def plot_probability_surface(
    classifier: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    features: Sequence[int | str] | None = None,
    resolution: int = 80,
    ax: Axes | None = None,
) -> Axes:
    """Colour the plane of two features by class probability, as in Oloyede's figure 4.1.

    Each class has a colour, which fades to white where all are equally probable. The other features are held
    at their medians, so with more than two the picture is a slice, and rows may lie on another class's
    colour.

    Parameters
    ----------
    classifier : GPClassifier
        Fitted.
    X : array-like of shape (n_rows, n_features)
        Sets the range of the axes.
    y : array-like of shape (n_rows,), optional
        If given, the rows are drawn.
    features : pair of positions or column names, optional
        By default, the two most relevant.
    resolution : int
        Grid points along each axis.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> plot_probability_surface(gp, X, y, features=("petal length", "petal width"))  # doctest: +SKIP
    """
    check_is_fitted(classifier)
    names, named = _feature_names(classifier), hasattr(classifier, "feature_names_in_")
    if named and isinstance(X, pd.DataFrame) and set(X.columns) == set(names):
        X = X[names]
    matrix = pd.DataFrame(X).to_numpy(dtype=np.float64, na_value=np.nan)
    if matrix.shape[1] != len(names):
        raise ValueError(f"X has {matrix.shape[1]} features, but the classifier was fitted on {len(names)}.")
    pair = _choose_pair(classifier, names, features)

    low, high = np.nanmin(matrix[:, pair], axis=0), np.nanmax(matrix[:, pair], axis=0)
    margin = np.where(high > low, 0.1 * (high - low), 1.0)
    across, up = np.linspace(low - margin, high + margin, resolution).T
    line = np.tile(pd.DataFrame(matrix).median().to_numpy(), (resolution, 1))
    line[:, pair[0]] = across
    surface = []
    for heights in np.array_split(up, min(resolution, 1 + line.size * resolution // 2**22)):
        grid = np.tile(line, (len(heights), 1))
        grid[:, pair[1]] = np.repeat(heights, resolution)
        surface.append(classifier.predict_proba(pd.DataFrame(grid, columns=names) if named else grid))
    probabilities = np.vstack(surface).reshape(resolution, resolution, -1)

    classes = classifier.classes_.tolist()
    colours = to_rgba_array([f"C{index}" for index in range(len(classes))])[:, :3]
    certainty = (probabilities.max(axis=2, keepdims=True) * len(classes) - 1) / (len(classes) - 1)
    image = 1 - 0.7 * certainty * (1 - colours[probabilities.argmax(axis=2)])
    ax = ax or _new_axes(5.6, 4.4)
    ax.pcolormesh(across, up, np.clip(image, 0, 1), rasterized=True)
    codes, _ = encode_labels(y, len(matrix), classes)
    for code, (name, colour) in enumerate(zip(classes, colours, strict=True)):
        left, right = matrix[codes == code][:, pair].T
        ax.scatter(left, right, s=16, color=colour, edgecolors="black", linewidths=0.4, label=literal(name))
    ax.legend(fontsize="small", ncols=1 + len(classes) // 8, loc="upper right")
    ax.set(xlabel=literal(names[pair[0]]), ylabel=literal(names[pair[1]]))
    return ax


def _choose_pair(classifier: Any, names: list[str], features: Sequence[int | str] | None) -> list[int]:
    if len(names) < 2:
        raise ValueError("A surface needs two features, but the classifier was fitted on one.")
    if features is None:
        return sorted(np.argsort(-classifier.relevance_, kind="stable")[:2].tolist())
    pair = [names.index(feature) if feature in names else feature for feature in features]
    if len(set(pair)) != 2 or len(pair) != 2 or not all(position in range(len(names)) for position in pair):
        raise ValueError(f"features must be two different column names or positions, not {features!r}.")
    return [int(position) for position in pair]


def _feature_names(classifier: Any) -> list[str]:
    return list(getattr(classifier, "feature_names_in_", (f"x{j}" for j in range(classifier.n_features_in_))))


def _new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]
