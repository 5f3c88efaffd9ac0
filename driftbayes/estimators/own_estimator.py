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
from sklearn.utils import get_tags

from driftbayes.inference import accounts

from .columns import Encoding
from .inputs import class_array

type Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class OwnEstimator:
    """Fits copies of ``template`` to rows of the matrix, in the columns and labels that the user gave."""

    template: Any
    encoding: Encoding
    classes: Sequence[Hashable]
    seed: int

    def __call__(self, X: Matrix, codes: NDArray[np.int64]) -> accounts.Classify:
        """Fit to the table as it was given. One that cannot take text gets indicators of the categories."""
        if self.encoding.categories:
            try:
                return self._fit(X, codes, as_text=True)
            except (TypeError, ValueError):
                pass
        return self._fit(X, codes, as_text=False)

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
            probabilities = model.predict_proba(table(rows)) @ to_ours + 1e-9
            if not np.isfinite(probabilities).all():
                raise ValueError(
                    f"The estimator, {type(model).__name__}, gave probabilities that are not finite."
                )
            return probabilities / probabilities.sum(axis=1, keepdims=True)

        return classify
