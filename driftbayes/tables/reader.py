"""Gives each column of a table its role, and reads the rows in chunks."""

import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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
from .times import TimeParser
from .values import ERROR_CELL, Notation, NumberParser, TableError, parse_labels, parse_names, quote

_BOOKKEEPING = {"", "id", "index", "row", "unnamed: 0", "time", "timestamp", "date", "step", "batch"}
_COUNTER_ROWS = 20  # so many whole numbers that only go up are not measurements
_UNIT_ROWS = 3
_LIKE_A_NUMBER = re.compile(r"(?!1 ?/|10\^)[-+\N{MINUS SIGN}<>=.,\s]*\d")  # but 1/s and 10^9/L are units
_FAILED_READING = re.compile("[<>\N{LESS-THAN OR EQUAL TO}\N{GREATER-THAN OR EQUAL TO}]|" + ERROR_CELL)
_LIKE_A_TIME = re.compile(r"[A-Za-z ,.+-]*\d")


class TableReader:
    """Iterates over a table in chunks of about a megabyte, or of whatever a pipe has delivered.

    A bad cell raises :class:`TableError`. In a table of many streams it is noted in ``faults`` instead,
    under the name of its stream, so that the other streams can go on.

    Attributes
    ----------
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
        self._cells, self._columns = cells, columns.spelt_out(self._positions)
        self._numbers = NumberParser(notation, cells.delimiter)
        self.times = TimeParser(notation, NumberParser(Notation(decimal=notation.decimal), cells.delimiter))
        self.keep_stamps = False
        self.labels_alone = columns.has_labels_alone(set(self._positions))
        self._label, self._id, self._stream = map(self._find, (columns.label, columns.id, columns.stream))
        timed = columns.time is not None and not self.labels_alone
        self._time: list[Any] = [*map(self._find, split_names(str(columns.time), self._positions))] * timed
        self.times.joined = len(self._time) > 1
        self._features, self._unnamed = ([], []) if self.labels_alone else self._choose_features()
        names = columns.trained_on or [cells.header[position] for position in self._features]
        self.features = () if self.labels_alone else tuple(names)
        categorical = {self._find(name) for name in self._columns.categorical}
        if not self.labels_alone and not categorical <= set(self._features):
            raise TableError("--categorical names a column that is not among the features.")
        self._is_category = np.isin(self._features, list(categorical - {None}))  # type: ignore[arg-type]
        self.categorical = tuple(compress(self.features, self._is_category))
        self._numeric = np.array(self._features, dtype=np.int64)[~self._is_category].tolist()

    def __iter__(self) -> Iterator[Chunk]:
        empty, units = True, list[Any]()
        for block in self._cells.blocks:
            while empty and len(block.lines) and len(units) < _UNIT_ROWS and self._starts_with_units(block):
                where = f"{self.name}, line {block.lines[0]}"
                warnings.warn(
                    f"{where} has no numbers, so it is taken for units and passed over.", stacklevel=1
                )
                units.append(block.row(0))
                block = block.without(units)
            block = block.without(units) if units else block  # joined files have them again
            if len(block.lines):
                chunk = self._parse(block)
                if empty and not self._columns.features and not self._columns.trained_on:
                    self._refuse_bookkeeping(chunk)
                empty = False
                yield chunk
        if empty and not self._columns.trained_on:
            raise TableError(f"{self.name} has a header but no rows.")

    def _starts_with_units(self, block: Block) -> bool:
        """Whether the first row has text, but no number, no time, and no label that other rows have."""
        row = [cell or "" for cell in block.row(0)]
        cells = [row[position] for position in self._numeric]
        if not cells or any(_LIKE_A_NUMBER.match(cell) or _FAILED_READING.match(cell) for cell in cells):
            return False
        values, text = self._numbers(pa.array(cells, pa.string()))
        if not np.isnan(values).all() or any(_LIKE_A_TIME.match(row[position]) for position in self._time):
            return False
        label, others = "" if self._label is None else row[self._label], block.without([block.row(0)])
        if label and label in others.take([self._label or 0]).to_pylist():
            return False
        return bool(text.any()) or any(row[position] or "-" in cells for position in self._time)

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
        roles = {self._label, self._id, *self._time, self._stream}
        ignored = {
            position for name in columns.ignore for position in self._positions.get(name_key(name), [])
        }
        if self._label in (self._id, *self._time, self._stream, *ignored) and self._label is not None:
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
        numbers, refused = self._numbers(
            block.take(self._numeric).fill_null("absent"), block.typed_in(self._numeric)
        )
        X, categories = numbers.reshape(rows, -1), None
        bad = np.zeros((rows, block.width), dtype=bool)
        bad[:, self._numeric] = refused.reshape(rows, -1)
        if self._is_category.any():
            X, categories = self._with_categories(block, X)
        for position in self._unnamed:
            bad[:, position] = text(position) != ""
        labels = np.full(rows, None)
        if self._label is not None:
            labels = parse_labels(column(self._label), self._numbers.is_missing_code)
            errors = pc.match_substring_regex(column(self._label), f"^{ERROR_CELL}$")
            bad[:, self._label] = errors.to_numpy(zero_copy_only=False) & ~pd.isna(labels)
        streams = None if self._stream is None else parse_names(column(self._stream))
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
        return Chunk(
            self.features,
            block.lines,
            X,
            labels,
            text(self._id),
            times,
            streams,
            stamps,
            offsets,
            second_pass,
            categories,
        )

    def _stamps(self, block: Block) -> pa.Array:
        """Return the time column, or several joined by spaces."""
        first, *others = (block.take([position]).fill_null("") for position in self._time)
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
            names = parse_labels(
                block.take([self._features[index]]).fill_null(""), self._numbers.is_missing_code
            )
            codes, distinct = pd.factorize(names)
            texts = [str(name) for name in distinct]
            categories[self.features[index]] = np.array([*texts, None], dtype=object)[codes]
            X[:, index] = np.array([*(zlib.crc32(text.encode()) for text in texts), np.nan])[codes]
        return X, categories

    def _describe(self, block: Block, row: int, position: Any) -> str:
        cell, name = block.cells[row * block.width + position].as_py(), self._cells.header[position]
        if cell is None:
            problem = "the line ends before this column. Complete it or remove it"
        elif position == self._stream:
            problem = "the cell is empty. Every row needs the name of its stream"
        elif position == self._label:
            problem = (
                f"{quote(cell)} is a spreadsheet's error, not a class. Correct it, or pass it to --missing"
            )
        elif position in self._time:
            cell = self._stamps(block)[row].as_py()
            problem = f"{quote(cell) if cell else 'the cell'} {self.times.explain(cell)}"
        elif not name:
            problem = "the column has values but no name. Name it, or leave it out with --ignore ''"
        elif reason := self._numbers.explain(cell):
            problem = f"{quote(cell)} {reason}"
        else:
            problem = (
                f"{quote(cell)} is not a number. Correct it, or if it means that the value is missing, pass "
                "it to --missing. If the column holds no measurements, pass it to --ignore, --id, --time or "
                "--categorical"
            )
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
