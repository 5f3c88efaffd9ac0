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

from driftbayes.estimators.columns import Encoding
from driftbayes.estimators.inputs import encoding_of
from driftbayes.models import UNLABELLED, encode_labels

from .text import literal


def plot_relevance(classifier: Any, *, top: int = 25, ax: Axes | None = None) -> Axes:
    """Draw a bar for each of the most relevant features.

    Parameters
    ----------
    classifier : GPClassifier
        Fitted.
    top : int, default 25
        The most bars to draw.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=["u", "v", "w"])
    >>> y = X["u"] + X["w"] > 0
    >>> db.plots.plot_relevance(db.GPClassifier(random_state=0).fit(X, y)).get_title()
    '2 of 3 features kept'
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
    ax.set(xlabel="Relevance", title=title)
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
        From ``predict_proba``.
    classes : sequence, optional
        The classifier's ``classes_``. By default, the sorted labels in ``y``.
    bins : int, default 8
        The most groups of equal size to form. Each has at least ten rows, where there are that many.
    label : str, optional
        For the legend, when several classifiers share ``ax``.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=["u", "v", "w"])
    >>> y = X["u"] + X["w"] > 0
    >>> gp = db.GPClassifier(random_state=0).fit(X[:40], y[:40])
    >>> db.plots.plot_reliability(y[40:], gp.predict_proba(X[40:]), gp.classes_).get_ylabel()
    'Share predicted correctly'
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
    features: Sequence[Hashable] | None = None,
    resolution: int = 80,
    ax: Axes | None = None,
) -> Axes:
    """Colour the plane of two features by class probability, as in Oloyede's figure 4.1.

    Each class has a colour, which fades to white where all are equally probable. The other features are held
    at their medians or commonest categories, so with more than two the picture is a slice, and rows may lie
    on another class's colour.

    Parameters
    ----------
    classifier : GPClassifier
        Fitted.
    X : array-like of shape (n_rows, n_features)
        Sets the range of the axes.
    y : array-like of shape (n_rows,), optional
        If given, the rows are drawn.
    features : pair of positions or column names, optional
        Of numeric columns. By default, the two most relevant.
    resolution : int, default 80
        Grid points along each axis.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=["u", "v", "w"])
    >>> y = X["u"] + X["w"] > 0
    >>> ax = db.plots.plot_probability_surface(db.GPClassifier(random_state=0).fit(X, y), X, y, resolution=20)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('u', 'w')
    """
    check_is_fitted(classifier)
    encoding, names = encoding_of(classifier), _feature_names(classifier)
    table = encoding.in_order(pd.DataFrame(X))
    if table.shape[1] != len(names):
        raise ValueError(f"X has {table.shape[1]} features, but the classifier was fitted on {len(names)}.")
    matrix = encoding.numbers(table).to_numpy(dtype=np.float64, na_value=np.nan)
    pair = _choose_pair(classifier, encoding, features)

    low, high = np.nanmin(matrix[:, pair], axis=0), np.nanmax(matrix[:, pair], axis=0)
    margin = np.where(high > low, 0.1 * (high - low), 1.0)
    across, up = np.linspace(low - margin, high + margin, resolution).T
    line = np.tile(pd.DataFrame(matrix).median().to_numpy(), (resolution, 1))
    line[:, pair[0]] = across
    surface = []
    for heights in np.array_split(up, min(resolution, 1 + line.size * resolution // 2**22)):
        grid = np.tile(line, (len(heights), 1))
        grid[:, pair[1]] = np.repeat(heights, resolution)
        rows = pd.DataFrame(grid, columns=getattr(classifier, "feature_names_in_", None))
        for at, categories in encoding.categories.items():
            commonest = pd.Series(matrix[:, at]).mode()
            rows.isetitem(at, categories[int(commonest[0])] if len(commonest) else np.nan)
        surface.append(classifier.predict_proba(rows))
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


def _choose_pair(classifier: Any, encoding: Encoding, features: Sequence[Hashable] | None) -> list[int]:
    numeric = [at for at in range(encoding.n_columns) if at not in encoding.categories]
    if len(numeric) < 2:
        raise ValueError(f"A surface needs two numeric features, but the classifier has {len(numeric)}.")
    if features is None:
        return sorted(numeric[at] for at in np.argsort(-classifier.relevance_[numeric], kind="stable")[:2])
    position: dict[Hashable, int] = {at: at for at in numeric}
    for names in (_feature_names(classifier), encoding.names or ()):
        position = {name: at for at, name in enumerate(names) if at not in encoding.categories} | position
    pair = [position.get(feature, -1) for feature in features]
    if len(pair) != 2 or len({*pair} - {-1}) != 2:
        raise ValueError(f"features must name or number two different numeric columns, not {features!r}.")
    return pair


def _feature_names(classifier: Any) -> list[str]:
    encoding = encoding_of(classifier)
    return [f"x{name}" if encoding.names is None else str(name) for name in encoding.column_names]


def _new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]
