"""Rows of a table, as numbers, labels and times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray


@dataclass(frozen=True)
class Chunk:
    """Rows of a table. A role that no column has is None.

    Attributes
    ----------
    lines : ndarray of shape (rows,)
        Where each row is in its file, counting from 1.
    X : ndarray of shape (rows, features)
        NaN where a value is missing. A category is here as a checksum of its name.
    labels : ndarray of shape (rows,)
        Integers and text, with None where a row has no label.
    stamps : ndarray of shape (rows,)
        The times as they were written, if they were asked for.
    offsets : ndarray of shape (rows,)
        With a time zone, what turns ``times`` into local time.
    second_pass : ndarray of shape (rows,)
        With a time zone, the seconds until a local time comes again when the clocks go back; or else 0.
    categories : structured ndarray of shape (rows,)
        The names in each categorical column, with None where one is missing.
    """

    features: tuple[str, ...]
    lines: NDArray[np.int64]
    X: NDArray[np.float64]
    labels: NDArray[np.object_]
    ids: NDArray[np.object_] | None = None
    times: NDArray[np.float64] | None = None
    streams: NDArray[np.object_] | None = None
    stamps: NDArray[np.object_] | None = None
    offsets: NDArray[np.float64] | None = None
    second_pass: NDArray[np.float64] | None = None
    categories: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        arrays: Any = (None if array is None else array[rows] for array in self._arrays())
        return type(self)(self.features, *arrays)

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self:
        """Return the rows of all ``chunks`` as one."""
        if len(chunks) == 1:
            return chunks[0]
        columns: Any = zip(*(chunk._arrays() for chunk in chunks), strict=True)
        arrays: Any = (None if parts[0] is None else np.concatenate(parts) for parts in columns)
        return cls(chunks[0].features, *arrays)

    @property
    def frame(self) -> pd.DataFrame:
        """The features by name, with the dtype ``category`` for the categorical ones."""
        frame = pd.DataFrame(self.X, columns=self.features, copy=False)
        if self.categories is None:
            return frame
        for name in self.categories.dtype.names or ():
            frame[name] = pd.Categorical(self.categories[name])
        return frame

    def _arrays(self) -> list[Any]:
        return list(vars(self).values())[1:]
