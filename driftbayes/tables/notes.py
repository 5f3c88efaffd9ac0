"""Rows that are no observations: units, column formats, closing lines and totals."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from .blocks import Block
from .values import BEYOND, ERROR_CELL, MISSING, TableError, quote

_UNIT_ROWS = 3
_FEW_ROWS = 5  # could add up, or all differ, by accident
_ROUNDING = 0.005  # of a total that is written to three digits
# 1/s and 10^9/L are units.
_READING = re.compile(rf"(?!1 ?/|10\^)[-+\N{{MINUS SIGN}}=.,\s]*\d|{BEYOND}|{ERROR_CELL}|(?i:true|false)$")
_LIKE_A_TIME = re.compile(r"[A-Za-z ,.+-]*\d")
_FORMAT = re.compile(r"(?i)\d*[sdn]|[aifeg]\d+(\.\d+)?|%[-\d.]*[a-z]")  # of RDB, Fortran and printf
_CLOSING = (
    r"(?i)^\W*(eof|end|end[ _-]?(of )?(data|file|report|table|export))\W*$"
    r"|^(exported|generated|printed) |\d (rows?|records?)\b|^(rows|records)\b|^\W{3,}$|^\x1a$"
)
_PROSE = r"(?i:[a-z]+ [a-z]+ [a-z]+|^(#|//|end ))"
_SUMMARY = r"(?i)^((grand |sub-? ?)?totals?|sum(me)?|gesamt|average|avg|mean|median|st(d\.? ?)?dev)\s*:?$"


@dataclass
class Notes:
    """Takes such rows out of a table, each with a warning. The integers are the positions of columns."""

    name: str
    numeric: list[int]
    time: list[int]
    id: int | None
    label: int | None
    categorical: list[int]
    is_missing_code: Callable[[int, str], bool]
    _units: list[list[Any]] = field(default_factory=list)
    _rows: int = 0
    _sums: Any = 0.0
    _largest: Any = 0.0
    _totals_line: int | None = None

    def removed_from(self, block: Block) -> Block:
        """Return the block's other rows."""
        while not self._rows and len(block.lines) and len(self._units) < _UNIT_ROWS and self._is_units(block):
            self._mention(block.lines[0], "has no numbers, so it is taken for units")
            self._units.append(block.row(0))
            block = block.without(self._units)
        block = block.without(self._units) if self._units else block  # joined files have them again
        keep = np.ones(len(block.lines), dtype=bool)
        lone = np.flatnonzero(np.count_nonzero(block.lengths, axis=1) == 1)
        cells = block.cells.take(lone * block.width + block.lengths[lone].argmax(axis=1))
        for index in lone[np.flatnonzero(pc.match_substring_regex(cells, f"{_CLOSING}|{_PROSE}"))].tolist():
            keep[index] = not self._is_remark(block.row(index), block.lines[index])
        for position in {0, self.id or 0} - {self.label, *self.categorical}:
            cells = block.column(position)
            found = block.matching(position, _SUMMARY, among=pc.greater_equal(cells, "A"))
            has_role = position in (self.id, *self.numeric, *self.time)
            if found and (has_role or len(cells.unique()) == len(cells) > _FEW_ROWS):  # names of samples
                for index in found:
                    keep[index] &= not self._is_summary(block.row(index), position, block.lines[index])
        return block.only(keep)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, X: NDArray[np.float64], last_line: int) -> None:
        """Keep the columns' sums, and note whether the latest row is that of all before it."""
        columns, last = np.nan_to_num(X[:-1].T.copy()), np.nan_to_num(X[-1])
        sums = self._sums + columns.sum(axis=1)
        largest = np.maximum(self._largest, np.abs(columns).max(axis=1, initial=0))
        self._rows += len(X)
        adds_up = (np.isclose(last, sums, rtol=_ROUNDING, atol=0) | np.isnan(X[-1])).all()
        self._totals_line = (
            last_line if self._rows > _FEW_ROWS and adds_up and (abs(last) > largest).any() else None
        )
        self._sums, self._largest = sums + last, np.maximum(largest, abs(last))

    def check_the_end(self) -> None:
        """Refuse a table that ends in its own totals, whatever that row is called."""
        if line := self._totals_line:
            raise TableError(f"{self.name}, line {line}: this is the total of the rows above it. Remove it.")

    def _is_units(self, block: Block) -> bool:
        """Whether the first row has text, but no number, no time, and no label that other rows have."""
        row = [cell or "" for cell in block.row(0)]
        cells, times = [row[at] for at in self.numeric], [row[at] for at in self.time]
        if cells and all(map(_FORMAT.fullmatch, row)):
            return True
        if not cells or any(map(_READING.match, cells)) or any(map(_LIKE_A_TIME.match, times)):
            return False
        label = "" if self.label is None else row[self.label]
        if label and label in block.without([block.row(0)]).column(self.label or 0).to_pylist():
            return False
        filled = (at for at in self.numeric if row[at].lower() not in MISSING)
        has_text = any(not self.is_missing_code(at, row[at]) for at in filled)
        return has_text or any(time or "-" in cells for time in times)

    def _is_remark(self, row: list[Any], line: int) -> bool:
        """Whether a row's only cell is prose, and could not be all that was known of an observation."""
        position, cell = next((position, cell) for position, cell in enumerate(row) if cell)
        if self.is_missing_code(position, cell) or re.match(ERROR_CELL, cell) or cell.lower() in MISSING:
            return False
        is_whole = None not in row
        if is_whole and (position in (self.label, *self.categorical) or self.numeric == [position]):
            return False
        could_be_a_name = is_whole and position == self.id and not self.time
        is_remark = re.search(_CLOSING, cell) or (re.search(_PROSE, cell) and not could_be_a_name)
        return bool(is_remark) and self._mention(line, f"has only the remark {quote(cell)}")

    def _is_summary(self, row: list[Any], position: int, line: int) -> bool:
        """A row that has such a name is passed over if it could be no sample, and refused if it could."""
        if position in (*self.numeric, *self.time) or not all(row[at] for at in self.time):
            return self._mention(line, f"is taken for a summary, {quote(row[position])},")
        if self.label is not None and row[self.label]:
            return False
        raise TableError(
            f"{self.name}, line {line}: {quote(row[position])} looks like a summary of other rows. "
            "Remove it, or if it is a sample, rename it."
        )

    def _mention(self, line: int, finding: str) -> bool:
        warnings.warn(f"{self.name}, line {line} {finding} and is passed over.", stacklevel=1)
        return True
