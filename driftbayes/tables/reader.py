"""Gives each column of a table its role, and reads the rows in chunks."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from driftbayes.limits import check_limit

from .blocks import Block, Cells, list_names, name_key
from .cells import Source, open_cells
from .chunk import Chunk
from .columns import Columns, split_names
from .missing import MissingCodes
from .notes import Notes
from .times import TimeParser
from .values import (
    ERROR_CELL,
    UNCALCULATED,
    Notation,
    NumberParser,
    TableError,
    parse_labels,
    parse_names,
    quote,
)

_BOOKKEEPING = {"", "id", "index", "row", "unnamed: 0", "time", "timestamp", "date", "step", "batch"}
_COUNTER_ROWS = 20  # so many whole numbers that only go up are not measurements


class TableReader:
    """Iterates over a table in chunks of about a megabyte, or of whatever a pipe has delivered.

    A bad cell raises :class:`TableError`. In a table of many streams it is noted in ``faults`` instead,
    under the name of its stream, so that the other streams can go on.

    Attributes
    ----------
    columns : Columns
    labels_alone : bool
        Whether the table has late labels and no features; see :class:`Columns`.
    keep_stamps : bool
        Set it to get the times as they were written.
    """

    def __init__(self, cells: Cells, columns: Columns, notation: Notation) -> None:
        self.name, self.progress = cells.name, cells.progress
        self.faults: dict[str, str] = {}
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(cells.header):
            self._positions.setdefault(name_key(name), []).append(position)
        self._cells, self.columns = cells, columns.spelt_out(self._positions)
        self._numbers = NumberParser(notation, cells.delimiter)
        self.times = TimeParser(notation, NumberParser(Notation(decimal=notation.decimal), cells.delimiter))
        self.keep_stamps = False
        self.labels_alone = columns.has_labels_alone(set(self._positions))
        self._label, self._id, self._stream = map(self._find, (columns.label, columns.id, columns.stream))
        timed = columns.time is not None and not self.labels_alone
        time_names = split_names(str(columns.time), self._positions) if timed else []
        self._time: list[Any] = [self._find(name) for name in time_names]
        self.times.joined = len(self._time) > 1
        self._features, self._unnamed = ([], []) if self.labels_alone else self._choose_features()
        names = columns.trained_on or [cells.header[position] for position in self._features]
        self.features = () if self.labels_alone else tuple(names)
        categorical = {self._find(name) for name in self.columns.categorical}
        if not self.labels_alone and not categorical <= set(self._features):
            raise TableError("--categorical names a column that is not among the features.")
        self._is_category = np.isin(self._features, list(categorical - {None}))  # type: ignore[arg-type]
        self.categorical = tuple(compress(self.features, self._is_category))
        self._numeric = np.array(self._features, dtype=np.int64)[~self._is_category].tolist()
        self._named = list(compress(self._features, self._is_category))
        optional = {*map(name_key, (columns.label, *(columns.trained_on or ())))}
        self._missing = MissingCodes(notation.missing, cells, self._numbers, optional)

    def __iter__(self) -> Iterator[Chunk]:
        roles = self._numeric, self._time, self._id, self._label, self._named
        empty, notes = True, Notes(self.name, *roles, self._missing.includes)
        for block in map(notes.removed_from, self._cells.blocks):
            if len(block.lines):
                chunk = self._parse(block)
                if empty and not self.columns.features and not self.columns.trained_on:
                    self._refuse_bookkeeping(chunk)
                empty = False
                notes.add(chunk.X[:, ~self._is_category], chunk.lines, chunk.labels)
                yield chunk
        notes.check_the_end()
        if empty and not self.columns.trained_on:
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
        columns, header = self.columns, self._cells.header
        roles = {self._label, self._id, *self._time, self._stream}
        ignored = {at for name in columns.ignore for at in self._positions.get(name_key(name), [])}
        if self._label in (self._id, *self._time, self._stream, *ignored) and self._label is not None:
            raise TableError(f"Column {quote(columns.label)} is the label, and can have no other role.")
        free = [position for position in range(len(header)) if position not in roles | ignored]
        names = columns.features or [header[position] for position in free]
        offered: list[Any] = [self._find(name) for name in names if name]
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
        X, refused = self._missing.numbers(block, self._numeric)
        bad = np.zeros((len(X), block.width), dtype=bool, order="F")
        bad[:, self._numeric] = refused
        X, categories = self._with_categories(block, X) if self._named else (X, None)
        bad[:, self._unnamed] = block.lengths[:, self._unnamed] > 0
        for position in {self._label, self._id, self._stream, *self._named}:
            if position is not None:
                for row in block.matching(position, f"^{ERROR_CELL}$", among=block.lengths[:, position] > 4):
                    bad[row, position] = not self._missing.includes(position, block.row(row)[position])
        labels = np.full(len(X), None) if self._label is None else self._names(block, self._label)
        ids = None if self._id is None else block.column(self._id).to_numpy(zero_copy_only=False)
        streams = None if self._stream is None else parse_names(block.column(self._stream))
        if streams is not None and (streams == "").any() and not self.labels_alone:
            raise TableError(self._describe(block, int(np.argmax(streams == "")), self._stream))
        times = offsets = second_pass = stamps = None
        if self._time:
            stamps = self._stamps(block)
            times, offsets, second_pass = self.times(stamps, block.typed_in(self._time[:1]), streams)
            bad[:, self._time[0]] = np.isnan(times)
        for row in np.flatnonzero(bad.any(axis=1)).tolist():
            if streams is None:
                raise TableError(self._describe(block, row, int(bad[row].argmax())))
            if streams[row] not in self.faults:
                self.faults[streams[row]] = self._describe(block, row, int(bad[row].argmax()))
        if streams is None:  # before any time goes into fitting the first few hundred
            check_limit("classes", len(set(labels.tolist()) - {None}))
        stamps = parse_names(stamps) if stamps is not None and self.keep_stamps else None
        carried = ids, times, streams, stamps, offsets, second_pass, categories
        return Chunk(self.features, block.lines, X, labels, *carried)

    def _names(self, block: Block, position: int) -> NDArray[np.object_]:
        return parse_labels(block.column(position), partial(self._missing.includes, position))

    def _stamps(self, block: Block) -> pa.Array:
        """Return the time column, or several joined by spaces."""
        first, *others = map(block.column, self._time)
        if not others:
            return first
        date = pc.replace_substring_regex(first, r"[ T]00:00:00(\.0+)?$", "")  # how a date is often typed
        complete = np.all([pc.not_equal(part, "") for part in (first, *others)], axis=0)
        if self.times.ends_in_hhmm(others[-1]):
            others[-1] = pc.utf8_lpad(others[-1], 4, "0")
        return pc.if_else(complete, pc.binary_join_element_wise(date, *others, " "), "")

    def _with_categories(self, block: Block, numbers: NDArray[np.float64]) -> tuple[Any, Any]:
        """Return all the features as numbers, and the categorical ones as names."""
        X = np.empty((len(numbers), len(self.features)))
        X[:, ~self._is_category] = numbers
        indices = np.flatnonzero(self._is_category).tolist()
        categories = np.empty(len(X), dtype=[(self.features[index], object) for index in indices])
        for index in indices:
            codes, distinct = pd.factorize(self._names(block, self._features[index]))
            texts = [str(name) for name in distinct]
            categories[self.features[index]] = np.array([*texts, None], dtype=object)[codes]
            X[:, index] = np.array([*(zlib.crc32(text.encode()) for text in texts), np.nan])[codes]
        return X, categories

    def _describe(self, block: Block, row: int, position: Any) -> str:
        cell, name = block.cells[row * block.width + position].as_py(), self._cells.header[position]
        if cell is None:
            problem = "the line ends before this column. Complete it or remove it"
        elif cell == UNCALCULATED:
            problem = "the formula has no result. Open the workbook in a spreadsheet, and save it"
        elif position == self._stream and not cell:
            problem = "the cell is empty. Every row needs the name of its stream"
        elif position in (self._label, self._id, self._stream, *self._named):
            problem = f"{quote(cell)} is a spreadsheet's error. Correct it, or pass it to --missing"
        elif position in self._time:
            cell = self._stamps(block)[row].as_py()
            problem = f"{quote(cell) if cell else 'the cell'} {self.times.explain(cell)}"
        elif not name:
            problem = "the column has values but no name. Name it, or leave it out with --ignore ''"
        else:
            problem = f"{quote(cell)} {self._numbers.explain(cell)}"
        column = quote(name) if name else position + 1
        return f"{self.name}, line {block.lines[row]}, column {column}: {problem}."

    def _refuse_bookkeeping(self, chunk: Chunk) -> None:
        """Refuse row numbers and times among the features: they would be read as drift."""
        start = chunk.X[:1000]
        rising = (np.diff(start, axis=0) > 0).all(axis=0) & (start == start.round()).all(axis=0)
        counts = rising & (len(chunk) >= _COUNTER_ROWS)
        for name, counter, category in zip(self.features, counts, self._is_category, strict=True):
            if not category and (counter or name_key(name) in _BOOKKEEPING or name_key(name).endswith(" id")):
                raise TableError(
                    f"{self.name}, column {quote(name)}: this looks like an identifier or a time, not a "
                    "measurement. Pass it to --id, --time or --ignore, or list it in --features to use it."
                )


@contextmanager
def open_table(source: Source, columns: Columns, notation: Notation | None = None) -> Iterator[TableReader]:
    """Open CSV or TSV (plain or compressed), Parquet, a workbook, or ``-`` for standard input."""
    notation = notation or Notation()
    with open_cells(source, columns.lacking, notation.encoding) as cells:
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
