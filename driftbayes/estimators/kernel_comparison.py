"""Kernels side by side: their evidence, and how they predict rows that they have not seen."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.model_selection import check_cv

from driftbayes.inference import gp
from driftbayes.models import UNLABELLED
from driftbayes.models import kernels as library

from .baselines import baseline_probabilities
from .columns import InputWarning
from .gp import GPClassifier, NoSkillWarning
from .inputs import check_features, check_training_labels, check_weights, encoding_of, resolve_seed

type Split = tuple[NDArray[np.int64], NDArray[np.int64]]

_USUAL_KERNELS = (
    "default",
    "linear",
    "squared_exponential",
    "matern52",
    "rational_quadratic",
    "neural_network",
)


def compare_kernels(
    X: ArrayLike,
    y: ArrayLike,
    kernels: Mapping[str, Any] | Iterable[Any] = _USUAL_KERNELS,
    *,
    cv: Any = 3,
    rank_by: Literal["log_marginal_likelihood", "log_loss", "accuracy"] = "log_marginal_likelihood",
    random_state: Any = 0,
    **options: Any,
) -> pd.DataFrame:
    """Fit a :class:`GPClassifier` with each kernel on the same splits, and rank them, best first.

    Parameters
    ----------
    X : array-like or DataFrame of shape (n_rows, n_features)
        As for :meth:`GPClassifier.fit`.
    y : array-like of shape (n_rows,)
        Rows with no label are left out.
    kernels : mapping from titles to kernels, or a sequence of kernels, optional
        Each is a ``pm.gp.cov`` object or a name. By default ``"default"``, which is the classifier's pool,
        ``"linear"``, ``"squared_exponential"``, ``"matern52"``, ``"rational_quadratic"`` and
        ``"neural_network"``.
    cv : int, scikit-learn splitter, or iterable of (train, test) positions, default 3
        A number means that many shuffled, stratified folds.
    rank_by : {"log_marginal_likelihood", "log_loss", "accuracy"}, default "log_marginal_likelihood"
        Higher is better, except for log-loss.
    random_state : int, RandomState or Generator, default 0
        Sets the folds and every fit.
    **options
        For :class:`GPClassifier`. To compare kernels exactly as given, pass ``learn_kernel=False``.

    Returns
    -------
    pandas.DataFrame
        One row for each kernel. ``log_marginal_likelihood`` and ``features_kept`` are means over the training
        sets; ``accuracy``, ``log_loss`` and its standard error ``log_loss_se`` are over the held-out rows. A
        kernel that is not positive semi-definite on these rows comes last, with the reason under ``refused``.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(90, 2))
    >>> db.compare_kernels(X, np.hypot(*X.T) > 1.2, ["linear", "matern52"]).index.tolist()
    ['matern52', 'linear']
    """
    if rank_by not in (criteria := ("log_marginal_likelihood", "log_loss", "accuracy")):
        raise ValueError(f"rank_by must be one of {criteria}, not {rank_by!r}.")
    seed = resolve_seed(random_state)
    reader = GPClassifier()
    matrix = check_features(reader, X, first=True)
    codes, classes = check_training_labels(y, len(matrix))
    weights = check_weights(None, options.pop("class_weight", None), codes, classes)
    splits = make_splits(matrix, codes, cv, seed)
    titled = _with_titles(kernels)
    for kernel in titled.values():  # a slip in the last kernel should not cost the fits of the others
        library.KernelForm.of(kernel, matrix.shape[1])

    records: dict[str, dict[str, Any]] = {}
    for title, kernel in titled.items():
        try:
            classifier = GPClassifier(kernel, random_state=seed, **options)
            held_out = cross_predict(classifier, matrix, codes, splits, weights)
        except gp.IndefiniteKernelError as error:
            records[title] = {"refused": str(error)}
        else:
            records[title] = held_out.summary(encoding_of(reader).sources) | {"refused": ""}
    columns = ["log_marginal_likelihood", "accuracy", "log_loss", "log_loss_se", "features_kept", "refused"]
    table = pd.DataFrame(list(records.values()), pd.Index(list(records), name="kernel"), columns)
    return table.sort_values(rank_by, ascending=rank_by == "log_loss", kind="stable")


@dataclass(frozen=True)
class HeldOut:
    """The class codes and predicted probabilities of held-out rows, and facts about each split's fit."""

    codes: NDArray[np.int64]
    probabilities: NDArray[np.float64]
    log_marginal_likelihoods: list[float]
    kept: list[NDArray[np.int64]]
    baselines: dict[str, NDArray[np.float64]]

    def summary(self, sources: NDArray[np.int64]) -> dict[str, Any]:
        """Return the scores. ``sources`` gives the user's column behind each column of the matrix."""
        losses = -np.log(np.maximum(self.probabilities[np.arange(len(self.codes)), self.codes], 1e-15))
        return {
            "log_marginal_likelihood": np.mean(self.log_marginal_likelihoods),
            "accuracy": np.mean(self.probabilities.argmax(axis=1) == self.codes),
            "log_loss": losses.mean(),
            "log_loss_se": losses.std() / np.sqrt(max(len(losses) - 1, 1)),
            "features_kept": np.mean([len(set(sources[kept])) for kept in self.kept]),
        }


def cross_predict(
    classifier: GPClassifier,
    X: NDArray[np.float64],
    codes: NDArray[np.int64],
    splits: list[Split],
    weights: NDArray[np.float64] | None = None,
    *,
    with_baselines: bool = False,
) -> HeldOut:
    """Refit from scratch on each training set, choice of features included, and predict its test set."""
    tested = np.concatenate([test for _, test in splits])
    found: dict[str, NDArray[np.float64]] = {}
    evidence, kept, start = [], [], 0
    for train, test in splits:
        with warnings.catch_warnings():  # the caller has checked the input, and sees the scores
            warnings.simplefilter("ignore", InputWarning)
            warnings.simplefilter("ignore", NoSkillWarning)
            fitted = clone(classifier).fit(
                X[train], codes[train], None if weights is None else weights[train]
            )
            others = baseline_probabilities(fitted, X[test]) if with_baselines else {}
            predicted = {"": fitted.predict_proba(X[test])} | others
        for name, probabilities in predicted.items():
            table = found.setdefault(name, np.zeros((len(tested), codes.max() + 1)))
            table[start : start + len(test), fitted.classes_] = probabilities
        start += len(test)
        evidence.append(fitted.log_marginal_likelihood_)
        kept.append(np.flatnonzero(fitted.relevance_))
    return HeldOut(codes[tested], found.pop(""), evidence, kept, found)


def make_splits(X: NDArray[np.float64], codes: NDArray[np.int64], cv: Any, seed: int) -> list[Split]:
    """Return training and test positions of labelled rows. Numbered folds never test a class of one."""
    labelled = codes != UNLABELLED
    if isinstance(cv, Integral):
        if int(cv) < 2:
            raise ValueError(f"cv must be at least 2 folds, not {cv}.")
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(labelled))
        rows = rows[np.bincount(codes[rows])[codes[rows]] > 1]
        rows = rows[np.argsort(codes[rows], kind="stable")]
        tests = [np.sort(rows[fold :: int(cv)]) for fold in range(int(cv))]
        pairs = [(np.setdiff1d(np.arange(len(X)), test), test) for test in tests]
    else:
        pairs = [(np.asarray(train), np.asarray(test)) for train, test in check_cv(cv).split(X, codes)]
    splits = [(train[labelled[train]], test[labelled[test]]) for train, test in pairs if labelled[test].any()]
    if not splits:
        raise ValueError("No labelled row can be held out. Some class needs at least two rows.")
    return splits


def _with_titles(kernels: Mapping[str, Any] | Iterable[Any]) -> dict[str, Any]:
    if isinstance(kernels, str) or not isinstance(kernels, Iterable):
        kernels = [kernels]
    if isinstance(kernels, Mapping):
        titled = dict(kernels)
    else:
        titled = {}
        for position, kernel in enumerate(kernels):
            title = (kernel or "default") if isinstance(kernel, str | None) else type(kernel).__name__
            titled[f"{title} [{position}]" if title in titled else title] = kernel
    if not titled:
        raise ValueError("There are no kernels to compare.")
    return titled
