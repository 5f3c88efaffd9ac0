"""Gives each column of a table its role, and reads the rows in chunks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from driftbayes.limits import check_limit

from .cells import Block, Cells, Source, list_names, name_key, open_cells
from .times import TimeParser
from .values import Notation, NumberParser, TableError, parse_labels, parse_names, quote

_BOOKKEEPING = {"", "id", "index", "row", "unnamed: 0", "time", "timestamp", "date", "step", "batch"}
_COUNTER_ROWS = 20  # so many whole numbers that only go up are not measurements


@dataclass(frozen=True)
class Columns:
    """The role of each column. Names match whatever their case and the spaces around them.

    Attributes
    ----------
    label : str
    features : tuple of str
        By default, every column that has no other role.
    ignore : tuple of str
    id, time, stream : str, optional
        A row's identifier, its time, and the stream that it belongs to.
    trained_on : tuple of str, optional
        The features of a fitted model. The table must have just these, in any order, and may lack ``label``.
    """

    label: str = "label"
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    id: str | None = None
    time: str | None = None
    stream: str | None = None
    trained_on: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Chunk:
    """Rows of a table. A role that no column has is None.

    Attributes
    ----------
    lines : ndarray of shape (rows,)
        Where each row is in its file, counting from 1.
    X : ndarray of shape (rows, features)
        NaN where a value is missing.
    labels : ndarray of shape (rows,)
        Integers and text, with None where a row has no label.
    """

    features: tuple[str, ...]
    lines: NDArray[np.int64]
    X: NDArray[np.float64]
    labels: NDArray[np.object_]
    ids: NDArray[np.object_] | None = None
    times: NDArray[np.float64] | None = None
    streams: NDArray[np.object_] | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        arrays: Any = (None if array is None else array[rows] for array in self._arrays())
        return type(self)(self.features, *arrays)

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self:
        """Return the rows of all ``chunks`` as one."""
        columns: Any = zip(*(chunk._arrays() for chunk in chunks), strict=True)
        arrays: Any = (None if parts[0] is None else np.concatenate(parts) for parts in columns)
        return cls(chunks[0].features, *arrays)

    @property
    def frame(self) -> pd.DataFrame:
        """``X`` with its column names."""
        return pd.DataFrame(self.X, columns=self.features, copy=False)

    def _arrays(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)[1:]]


class TableReader:
    """Iterates over a table in chunks of about a megabyte, or of whatever a pipe has delivered.

    A bad cell raises :class:`TableError`. In a table of many streams it is noted in ``faults`` instead,
    under the name of its stream, so that the other streams can go on.
    """

    def __init__(self, cells: Cells, columns: Columns, notation: Notation) -> None:
        self.name, self.progress = cells.name, cells.progress
        self.faults: dict[str, str] = {}
        self._cells, self._columns = cells, columns
        self._numbers = NumberParser(notation.decimal, cells.delimiter)
        self._times = TimeParser(notation.time_format, NumberParser(notation.decimal, cells.delimiter))
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(cells.header):
            self._positions.setdefault(name_key(name), []).append(position)
        self._label, self._id, self._time, self._stream = (
            self._find(name) for name in (columns.label, columns.id, columns.time, columns.stream)
        )
        self._features, self._unnamed = self._choose_features()
        self.features = columns.trained_on or tuple(cells.header[position] for position in self._features)

    @property
    def has_dates(self) -> bool:
        """Whether the time column holds dates, as opposed to numbers. Known once a chunk has been read."""
        return self._times.has_dates

    def __iter__(self) -> Iterator[Chunk]:
        empty = True
        for block in self._cells.blocks:
            if len(block.lines):
                chunk = self._parse(block)
                if empty and not self._columns.features and not self._columns.trained_on:
                    self._refuse_bookkeeping(chunk)
                empty = False
                yield chunk
        if empty and not self._columns.trained_on:
            raise TableError(f"{self.name} has a header but no rows.")

    def _find(self, name: str | None) -> int | None:
        if name is None:
            return None
        found = self._positions.get(name_key(name), [])
        if len(found) > 1:
            found = [position for position in found if self._cells.header[position] == name] or found
        if len(found) > 1:
            raise TableError(f"{self.name} has {len(found)} columns named {quote(name)}. Rename all but one.")
        return found[0] if found else None

    def _choose_features(self) -> tuple[list[int], list[int]]:
        """Return the positions of the features, and of the nameless columns, which had better be empty."""
        columns, header = self._columns, self._cells.header
        roles = {self._label, self._id, self._time, self._stream}
        ignored = {
            position for name in columns.ignore for position in self._positions.get(name_key(name), [])
        }
        if self._label in (self._id, self._time, self._stream, *ignored) and self._label is not None:
            raise TableError(f"Column {quote(columns.label)} is the label, and can have no other role.")
        free = [position for position in range(len(header)) if position not in roles | ignored]
        offered: list[Any] = [
            self._find(name) for name in columns.features or (header[at] for at in free) if name
        ]
        if self._label in offered:
            raise TableError(f"Column {quote(columns.label)} is the label, so it cannot be in --features.")
        if repeated := [header[position] for position, count in Counter(offered).items() if count > 1]:
            raise TableError(f"--features names {list_names(repeated)} twice.")
        chosen: list[Any] = [self._find(name) for name in columns.trained_on or ()] or offered
        if extra := [header[position] for position in sorted(set(offered) - set(chosen))]:
            raise TableError(
                f"{self.name} has columns that the classifier did not start with: {list_names(extra)}. "
                "Leave them out with --ignore."
            )
        if not chosen:
            raise TableError(f"{self.name} has no columns left to be features.")
        check_limit("features", len(chosen))
        return chosen, [] if columns.features else [position for position in free if not header[position]]

    def _parse(self, block: Block) -> Chunk:
        def column(position: int) -> pa.Array:
            return block.take([position]).fill_null("")

        def text(position: int | None) -> NDArray[np.object_] | None:
            return None if position is None else column(position).to_numpy(zero_copy_only=False)

        rows = len(block.lines)
        cells = block.take(self._features)
        values, refused = self._numbers(cells.fill_null("absent"))
        bad = np.zeros((rows, block.width), dtype=bool)
        bad[:, self._features] = refused.reshape(rows, -1)
        for position in self._unnamed:
            bad[:, position] = text(position) != ""
        times = None
        if self._time is not None:
            times = self._times(column(self._time))
            bad[:, self._time] = np.isnan(times)
        streams = None if self._stream is None else parse_names(column(self._stream))
        if streams is not None and (streams == "").any():
            raise TableError(self._describe(block, int(np.argmax(streams == "")), self._stream))
        for row in np.flatnonzero(bad.any(axis=1)).tolist():
            if streams is None:
                raise TableError(self._describe(block, row, int(bad[row].argmax())))
            if streams[row] not in self.faults:
                self.faults[streams[row]] = self._describe(block, row, int(bad[row].argmax()))
        labels = np.full(rows, None) if self._label is None else parse_labels(column(self._label))
        if streams is None:  # before any time goes into fitting the first few hundred
            check_limit("classes", len(set(labels.tolist()) - {None}))
        return Chunk(
            self.features, block.lines, values.reshape(rows, -1), labels, text(self._id), times, streams
        )

    def _describe(self, block: Block, row: int, position: Any) -> str:
        cell, name = block.cells[row * block.width + position].as_py(), self._cells.header[position]
        if cell is None:
            problem = "the line ends before this column. Complete it or remove it"
        elif position == self._stream:
            problem = "the cell is empty. Every row needs the name of its stream"
        elif position == self._time:
            problem = f"{quote(cell) if cell else 'the cell'} {self._times.explain(cell)}"
        elif not name:
            problem = "the column has values but no name. Name it, or leave it out with --ignore ''"
        elif reason := self._numbers.explain(cell):
            problem = f"{quote(cell)} {reason}"
        else:
            problem = (
                f"{quote(cell)} is not a number. Correct it or leave the cell empty; "
                f"if the column is not a feature, pass it to --ignore, --id or --time"
            )
        column = quote(name) if name else position + 1
        return f"{self.name}, line {block.lines[row]}, column {column}: {problem}."

    def _refuse_bookkeeping(self, chunk: Chunk) -> None:
        """Refuse row numbers and times among the features: they would be read as drift."""
        start = chunk.X[:1000]
        rising = (np.diff(start, axis=0) > 0).all(axis=0) & (start == start.round()).all(axis=0)
        counts = rising & (len(chunk) >= _COUNTER_ROWS)
        for name, counter in zip(self.features, counts, strict=True):
            if counter or name_key(name) in _BOOKKEEPING or name_key(name).endswith(" id"):
                raise TableError(
                    f"{self.name}, column {quote(name)}: this looks like an identifier or a time, not a "
                    "measurement. Pass it to --id, --time or --ignore, or list it in --features to use it."
                )


@contextmanager
def open_table(source: Source, columns: Columns, notation: Notation | None = None) -> Iterator[TableReader]:
    """Open CSV or TSV (plain or compressed), Parquet, a workbook, or ``-`` for standard input."""
    notation = notation or Notation()
    # Once a model is fitted, a table may lack the label and the columns that would be ignored anyway.
    named = (*(columns.trained_on or (columns.label, *columns.ignore)), *columns.features)
    required = [name for name in (*named, columns.id, columns.time, columns.stream) if name]
    with open_cells(source, list(dict.fromkeys(required)), notation.encoding) as cells:
        yield TableReader(cells, columns, notation)


def read_table(source: Source, columns: Columns, notation: Notation | None = None) -> Chunk:
    """Read a whole table; see :func:`open_table`.

    Examples
    --------
    >>> train = read_table("train.csv", Columns(label="species"))
    >>> test = read_table("test.xlsx", Columns(label="species", trained_on=train.features))
    >>> db.GPClassifier().fit(train.frame, train.labels).predict_proba(test.frame)
    """
    with open_table(source, columns, notation) as reader:
        chunks = list(reader)
    if not chunks:
        raise TableError(f"{reader.name} has a header but no rows.")
    return Chunk.join(chunks)
