"""The user's scikit-learn classifier, as one more account of a stream."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags

from driftbayes.inference import accounts

from .columns import Encoding, warn
from .inputs import class_array
from .stream import DriftWarning

type Matrix = NDArray[np.float64]

_SAME = 1e-3  # probabilities that differ by less than this
_AS_TEXT = (
    "Categories reach it as text with no surrounding spaces, such as '1' for 1, so a frozen model must have "
    "been fitted to categories in that form. Text that spells numbers needs the dtype 'category'."
)


@dataclass(frozen=True)
class OwnEstimator:
    """Fits copies of ``template`` to rows of the matrix, in the columns and labels that the user gave."""

    template: Any
    encoding: Encoding
    classes: Sequence[Hashable]
    seed: int

    @property
    def frozen(self) -> bool:
        """Whether the classifier, which may end a pipeline, was fitted beforehand."""
        model = self.template
        while isinstance(model, Pipeline):
            model = model[-1]
        return isinstance(model, FrozenEstimator)

    @property
    def version(self) -> Hashable:
        """The categories that have been met since the first batch, which are part of a fit's table."""
        return tuple(sorted((self.encoding.late or {}).items()))

    def __call__(self, X: Matrix, codes: NDArray[np.int64]) -> accounts.Classify:
        """Fit to the table as it was given. One that cannot take text gets indicators of the categories."""
        with_text = ""
        if self.encoding.categories:
            try:
                return self._fit(X, codes, as_text=True)
            except (TypeError, ValueError) as error:
                with_text = f"With categories as text: {_sentence(error)} With indicators: "
        try:
            return self._fit(X, codes, as_text=False)
        except ValueError as error:
            raise ValueError(f"{self._title} could not be fitted. {with_text}{_sentence(error)}") from error

    def excuse(self, error: ValueError) -> None:
        """Warn that the estimator has failed on some rows."""
        warn(f"{error} The forest answers in its place where it fails.", DriftWarning)

    def check_categories(self, given: Any, X: Matrix) -> None:
        """Refuse a frozen model that answers otherwise for the matrix ``X`` than for the table ``given``."""
        encoding = self.encoding
        if not (self.frozen and (encoding.categories or isinstance(given, pd.DataFrame))):
            return
        table = encoding.frame(X[:, : encoding.width], X[:, encoding.width :])
        present = table.notna().to_numpy()
        for needed in present[:, list(encoding.categories)], present:  # the model may take no gaps
            rows = np.flatnonzero(needed.all(axis=1))
            try:
                with warnings.catch_warnings(action="ignore"):
                    theirs = self.template.predict_proba(_safe_indexing(given, rows))
                    ours = self.template.predict_proba(table.iloc[rows])
            except (TypeError, ValueError):
                continue
            if not np.allclose(ours, theirs, rtol=0, atol=_SAME):
                raise ValueError(f"{self._title} would not answer as it does for your table. {_AS_TEXT}")
            return

    @property
    def _title(self) -> str:
        model = self.template.estimator if isinstance(self.template, FrozenEstimator) else self.template
        return f"The estimator, {type(model).__name__},"

    def _fit(self, X: Matrix, codes: NDArray[np.int64], as_text: bool) -> accounts.Classify:
        model = clone(self.template)
        unseeded = [key for key, value in model.get_params().items() if value is None]
        model.set_params(**{key: self.seed % 2**32 for key in unseeded if key.endswith("random_state")})
        encoding = self.encoding
        fill = pd.DataFrame(encoding.with_late_indicators(X)).median().fillna(0.0).to_numpy()
        takes_gaps = get_tags(model).input_tags.allow_nan

        def table(rows: Matrix) -> Any:
            matrix = encoding.with_late_indicators(rows)
            if not takes_gaps:
                matrix = np.where(np.isnan(matrix), fill, matrix)
            if as_text:
                return encoding.frame(matrix[:, : encoding.width], rows[:, encoding.width :])
            named = encoding.names is not None and not encoding.categories
            return pd.DataFrame(matrix, columns=encoding.names) if named else matrix

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(table(X), class_array(self.classes)[codes])
        known = np.asarray(model.classes_).tolist()
        classes = self.classes[: int(codes.max()) + 1]
        to_ours = np.array([[theirs == ours for ours in classes] for theirs in known], dtype=float)
        if not to_ours.any():
            raise ValueError(f"The estimator's classes are {known}, but the stream's are {list(classes)}.")

        def classify(rows: Matrix) -> Matrix:
            if not len(rows):
                return np.empty((0, len(classes)))
            try:
                probabilities = model.predict_proba(table(rows)) @ to_ours + 1e-9
            except (TypeError, ValueError) as error:
                hint = f" {_AS_TEXT}" if self.frozen and (as_text or isinstance(error, TypeError)) else ""
                raise ValueError(f"{self._title} could not answer. {_sentence(error)}{hint}") from error
            if not np.isfinite(probabilities).all():
                raise ValueError(f"{self._title} gave probabilities that are not finite.")
            return probabilities / probabilities.sum(axis=1, keepdims=True)

        return classify


def _sentence(error: Exception) -> str:
    return f"{str(error).strip().rstrip('.')}."
