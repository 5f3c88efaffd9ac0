"""The user's columns, and how they become the columns of a matrix of numbers."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from driftbayes import locks
from driftbayes.limits import LimitError, check_limit

MAX_CATEGORIES = 1000
_FEW_CATEGORIES = 20
"""A text column with more values than this, most of them used once, is an identifier."""
_INSIDE = (os.path.dirname(__file__), os.path.splitext(locks.__file__)[0])
NOTES: ContextVar[list[str]] = ContextVar("notes")
"""While a stream takes a batch, the list to which each :class:`InputWarning` is added."""


class InputWarning(UserWarning):
    """The input was accepted, but may not mean what it was taken to mean.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     _ = db.DriftClassifier().fit([[0], [1], [5], [6], [3]], ["ok", "ok", "bad", "bad", -1])
    >>> caught[0].category.__name__
    'InputWarning'
    """


def warn(message: str, category: type[Warning] = InputWarning) -> None:
    """Warn at the line that called the estimator."""
    if category is InputWarning:
        NOTES.get([]).append(message)
    warnings.warn(message, category, skip_file_prefixes=_INSIDE)


@dataclass(frozen=True)
class Encoding:
    """The columns that an estimator was fitted on.

    A column of numbers stays one column. A categorical one becomes an indicator for each category, or a
    single indicator if there are at most two. A missing or unseen category is NaN in all of them.

    Attributes
    ----------
    n_columns : int
    names : tuple or None
        Text, numbers, or tuples of those. None if the columns had no names.
    categories : mapping from position to tuple of str
        Categories are matched as text, so ``1``, ``1.0`` and ``"1"`` are the same.
    late : mapping from position to tuple of str, or None
        Categories that a stream has met since its first batch; None if it does not learn them. If it does,
        the matrix is followed by a *late column* for each categorical one, in which the n-th of these is n,
        and anything else is 0.
    """

    n_columns: int
    names: tuple[Hashable, ...] | None = None
    categories: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    late: Mapping[int, tuple[str, ...]] | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame) -> Self:
        """Take the frame's names, and the categories in its columns of text or of dtype ``category``."""
        check_limit("features", frame.shape[1])
        found = {at: _categories(frame.iloc[:, at]) for at in _not_numeric(frame)}
        names = names_of(frame)
        self = cls(
            frame.shape[1],
            None if names == tuple(range(len(names))) else names,
            {at: categories for at, categories in found.items() if categories},
        )
        check_limit("features", self.width)
        return self

    @cached_property
    def sources(self) -> NDArray[np.int64]:
        """For each column of the matrix, the position of the user's column that it comes from."""
        widths = np.ones(self.n_columns, dtype=np.int64)
        for at in self.categories:
            widths[at] = len(self._indicated(at))
        return np.repeat(np.arange(self.n_columns), widths)

    @property
    def width(self) -> int:
        """The number of columns of the matrix."""
        return len(self.sources)

    @cached_property
    def column_names(self) -> NDArray[Any]:
        """A name for each of the user's columns, fit for a coordinate: positions, numbers or text."""
        if self.names is None:
            return np.arange(self.n_columns)
        if all(isinstance(name, int | float) for name in self.names):
            return np.array(self.names)
        return np.array([_title(name) for name in self.names], dtype=object)

    @cached_property
    def matrix_names(self) -> NDArray[Any]:
        """A name for each column of the matrix. An indicator's is such as ``wind=N``."""
        if not self.categories:
            return self.column_names
        names: list[str] = []
        for at, name in enumerate(self.column_names):
            indicators = at in self.categories
            names += [f"{name}={category}" for category in self._indicated(at)] if indicators else [str(name)]
        return np.array(names, dtype=object)

    def by_column(self, sizes: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn a size for each column of the matrix into a root sum of squares for each of the user's."""
        return np.sqrt(np.bincount(self.sources, np.square(sizes))) if self.categories else sizes

    def in_order(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the frame with its columns matched by name, if both it and the fitted table have names."""
        given = names_of(frame)
        fitted = self.names or tuple(range(self.n_columns))
        if given == fitted:
            return frame
        position = {name: at for at, name in enumerate(given)}
        if len(position) == len(given) == len(fitted) and position.keys() == set(fitted):
            return frame.iloc[:, [position[name] for name in fitted]]
        all_text = all(isinstance(name, str) for name in (*given, *fitted))  # scikit-learn words that refusal
        if self.names is None or given == tuple(range(len(given))) or all_text:
            return frame
        known = set(fitted)
        raise ValueError(
            "The columns are not those that were fitted. "
            f"Missing: {listed([name for name in fitted if name not in position])}. "
            f"Not seen before: {listed([name for name in given if name not in known])}."
        )

    def meeting(self, frame: pd.DataFrame) -> Self:
        """Return the encoding that knows the frame's categories too, if it learns them and there is room."""
        if self.late is None or frame.shape[1] != self.n_columns:
            return self
        late = dict(self.late)
        for at in self.categories:
            known = self._known(at)
            new = sorted(set(_texts(frame.iloc[:, at])[1]) - {"", *known})[
                : max(MAX_CATEGORIES - len(known), 0)
            ]
            if new:
                late[at] = (*late.get(at, ()), *new)
                _warn_of_unseen(frame.columns[at], new, "They will be learned from the labels of their rows.")
        return self if late == self.late else replace(self, late=late)

    def numbers(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the frame with every column numeric, and each category as its position in the list."""
        if frame.shape[1] != self.n_columns:
            return pd.DataFrame(0.0, frame.index, frame.columns)  # to be refused for its width or its names
        frame = frame.copy(deep=False)
        for at in sorted({*_not_numeric(frame), *self.categories}):
            column = frame.iloc[:, at]
            frame.isetitem(at, self._codes(column, at) if at in self.categories else _as_numbers(column))
        return frame

    def expand(self, table: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn the values of :meth:`numbers` into the matrix."""
        if not self.categories:
            return table
        matrix = np.ascontiguousarray(table[:, self.sources])
        for at, categories in self.categories.items():
            codes = table[:, [at]]
            indicators = codes == np.arange(len(categories))[-len(self._indicated(at)) :]
            matrix[:, self.sources == at] = np.where(codes < len(categories), indicators, np.nan)
        if self.late is None:
            return matrix
        late = [np.fmax(table[:, at] - len(categories) + 1, 0) for at, categories in self.categories.items()]
        return np.column_stack([matrix, *late])

    def with_late_indicators(self, X: NDArray[np.float64]) -> NDArray[np.float64]:
        """Replace the late columns of ``X`` by an indicator for each late category."""
        matrix, indicators = X[:, : self.width].copy(), []
        for at, late in zip(self.categories, X[:, self.width :].T, strict=True):
            matrix[np.ix_(late > 0, self.sources == at)] = 0.0
            indicators += [
                late == number for number in range(1, len(self._known(at)) - len(self.categories[at]) + 1)
            ]
        return np.column_stack([matrix, *indicators])

    def frame(self, matrix: NDArray[np.float64], late: NDArray[np.float64]) -> pd.DataFrame:
        """Return the user's table from the matrix and its ``late`` columns. Categories are text."""
        table = pd.DataFrame(
            matrix[:, np.searchsorted(self.sources, range(self.n_columns))], columns=self.names
        )
        for (at, categories), numbers in zip(self.categories.items(), late.T, strict=True):
            indicators = matrix[:, self.sources == at]
            codes = np.nan_to_num(indicators) @ np.arange(len(categories))[-indicators.shape[1] :]
            codes = np.where(np.isnan(indicators[:, 0]), -1, np.minimum(codes, len(categories) - 1))
            codes = np.where(numbers > 0, len(categories) - 1 + numbers, codes)
            table.isetitem(at, pd.Categorical.from_codes(codes.astype(int), pd.Index(self._known(at))))
        return table

    def to_tree(self) -> dict[str, Any]:
        """Return plain data, for a checkpoint."""
        return {
            "n_columns": self.n_columns,
            "names": None if self.names is None else [_nested(name, list) for name in self.names],
            "categories": [[at, list(categories)] for at, categories in self.categories.items()],
            "late": None if self.late is None else [[at, list(found)] for at, found in self.late.items()],
        }

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        """Undo :meth:`to_tree`."""
        names = None if tree["names"] is None else tuple(_nested(name, tuple) for name in tree["names"])
        late = None if tree.get("late") is None else {at: tuple(found) for at, found in tree["late"]}
        return cls(tree["n_columns"], names, {at: tuple(found) for at, found in tree["categories"]}, late)

    def _known(self, at: int) -> tuple[str, ...]:
        return (*self.categories[at], *(self.late or {}).get(at, ()))

    def _indicated(self, at: int) -> tuple[str, ...]:
        categories = self.categories[at]
        return categories if len(categories) > 2 else categories[-1:]

    def _codes(self, column: pd.Series, at: int) -> NDArray[np.float64]:
        rows, texts = _texts(column)
        position = {category: code for code, category in enumerate(self._known(at))}
        if unseen := sorted({text for text in texts if text and text not in position}):
            _warn_of_unseen(column.name, unseen, "They are treated as missing values.")
        return np.array([position.get(text, np.nan) for text in texts] + [np.nan])[rows]


def _warn_of_unseen(name: Any, unseen: list[str], fate: str) -> None:
    warn(
        f"Column {_plain(name)!r} has categories that were not there when it was fitted: "
        f"{listed(unseen)}. {fate}"
    )


def _not_numeric(frame: pd.DataFrame) -> list[int]:
    dtypes = frame.dtypes.tolist()
    others = {dtype for dtype in set(dtypes) if not pd.api.types.is_numeric_dtype(dtype)}
    return [at for at, dtype in enumerate(dtypes) if dtype in others] if others else []


def _categories(column: pd.Series) -> tuple[str, ...]:
    """Return the categories in a column whose dtype is not numeric, or none if it is meant as numbers."""
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    if column.dtype.kind in "mM":
        return ()
    rows, texts = _texts(column)
    categories = sorted(set(texts) - {""})
    if declared and not categories:  # an empty column has only its declaration to go by
        categories = sorted(set(_texts(pd.Series(column.cat.categories))[1]) - {""})
    present = np.array([text != "" for text in texts] + [False])[rows]
    if not declared:
        if pd.api.types.infer_dtype(column) in ("boolean", "date", "datetime", "time", "timedelta"):
            return ()
        # Numbers with a slip or a decimal comma among them must be refused, not taken for categories.
        numeric = (
            pd.Series(texts, dtype=str).str.replace(",", "").pipe(pd.to_numeric, errors="coerce").notna()
        )
        if (
            max(
                numeric.sum() / max(len(texts), 1),
                numeric.to_numpy()[rows[present]].sum() / max(present.sum(), 1),
            )
            >= 0.5
        ):
            return ()
        if len(categories) > max(_FEW_CATEGORIES, present.sum() / 2):
            raise ValueError(
                f"Column {_plain(column.name)!r} has {len(categories):,} different texts in {len(column):,} "
                "rows, so it looks like an identifier, a time or free text. Drop it, or give it the dtype "
                "'category' if they are categories."
            )
    if len(categories) > MAX_CATEGORIES:
        if pd.api.types.is_numeric_dtype(getattr(column.dtype, "categories", column)):
            return ()
        raise LimitError(
            f"Column {_plain(column.name)!r} has {len(categories):,} categories, which is past the limit of "
            f"{MAX_CATEGORIES:,}. Merge the rare ones, or drop the column."
        )
    return tuple(categories)


def _as_numbers(column: pd.Series) -> NDArray[np.float64]:
    name = _plain(column.name)
    if column.dtype.kind in "mM":
        raise ValueError(f"Column {name!r} holds times, not numbers. Drop it from the features.")
    try:
        return pd.to_numeric(column.astype(object)).to_numpy(dtype=np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Column {name!r} is not numeric ({error}). Correct it or drop it; if it holds categories, "
            "give it the dtype 'category' when fitting."
        ) from error


def _texts(column: pd.Series) -> tuple[NDArray[np.int64], list[str]]:
    """Return each row's position among the distinct values, which is -1 if missing, and those as text."""
    try:
        rows, distinct = pd.factorize(column)
    except TypeError as error:
        raise ValueError(f"Column {_plain(column.name)!r} must hold numbers or text: {error}.") from error
    values = (int(value) if isinstance(value, float) and value.is_integer() else value for value in distinct)
    return rows, [str(value).strip() for value in values]


def names_of(frame: pd.DataFrame) -> tuple[Hashable, ...]:
    """Return a frame's column names as text, numbers, or tuples of those."""
    return tuple(_plain(name) for name in frame.columns.tolist())


def _plain(name: Any) -> Hashable:
    """Return a name as a checkpoint can hold it."""
    if isinstance(name, tuple):
        return tuple(_plain(part) for part in name)
    name = name.item() if isinstance(name, np.generic) else name
    return (
        name if isinstance(name, str | int) or (isinstance(name, float) and np.isfinite(name)) else str(name)
    )


def _nested(name: Any, kind: type) -> Any:
    return kind(_nested(part, kind) for part in name) if isinstance(name, list | tuple) else name


def _title(name: Hashable) -> str:
    return " / ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def listed(values: Sequence[Any]) -> str:
    """Return the first few values, for a message."""
    more = f" and {len(values) - 5:,} more" if len(values) > 5 else ""
    return ", ".join(map(repr, values[:5])) + more or "none"
