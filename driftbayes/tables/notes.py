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
_FOOTER_ROWS = 8  # at the end of a table, among which its statistics are looked for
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
_SETTING = r"(?i:^[a-z][a-z .]*(: | = )\S)"  # such as "Operator: JS"
_SUMMARY = (
    r"(?i)^(([a-z]+ |sub-? ?)?(totals?|sum(me)?|average|avg|mean)|gesamt|median|(min|max)(imum)?|count"
    r"|sd|std|st(d|andard)?\.? ?dev(iation)?|variance)\.?( \(.*\)| (of|for) .*)?\s*:?$"
)
_LIKE_A_SUMMARY = "looks like a summary of other rows. Remove it, or if it is a sample, rename it."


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
    _counts: Any = 0
    _labels: set[Any] = field(default_factory=set)
    _footer: list[tuple[NDArray[np.float64], int, Any]] = field(default_factory=list)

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
        remarks = f"{_CLOSING}|{_PROSE}|{_SETTING}"
        for index in lone[np.flatnonzero(pc.match_substring_regex(cells, remarks))].tolist():
            keep[index] = not self._is_remark(block, index)
        for position in {0, self.id or 0} - {self.label, *self.categorical}:
            cells = block.column(position)
            found = block.matching(position, _SUMMARY, among=pc.greater_equal(cells, "A"))
            has_role = position in (self.id, *self.numeric, *self.time)
            if found and (has_role or len(cells.unique()) > len(cells) - len(found) >= _FEW_ROWS):  # names
                for index in found:
                    keep[index] &= not self._is_summary(block.row(index), position, block.lines[index])
        return block.only(keep)

    def add(self, X: NDArray[np.float64], lines: NDArray[np.int64], labels: NDArray[np.object_]) -> None:
        """Keep the latest rows, and the columns' sums over those before them."""
        self._rows += len(X)
        body, end = slice(-_FOOTER_ROWS), slice(-_FOOTER_ROWS, None)
        self._tally(X[body], labels[body].tolist())
        self._footer += zip(X[end].copy(), lines[end].tolist(), labels[end], strict=True)
        while len(self._footer) > _FOOTER_ROWS:
            self._tally_next()

    def check_the_end(self) -> None:
        """Refuse a table that ends in its own statistics: a total by its values, or any by its label."""
        while self._footer:
            if self._rows - len(self._footer) >= _FEW_ROWS and (finding := self._footer_finding()):
                raise TableError(f"{self.name}, line {finding}")
            self._tally_next()

    @np.errstate(over="ignore", invalid="ignore")
    def _tally(self, X: NDArray[np.float64], labels: list[Any]) -> None:
        columns = X.T.copy()
        self._counts = self._counts + np.count_nonzero(~np.isnan(columns), axis=1)
        columns = np.nan_to_num(columns, copy=False)
        self._sums = self._sums + columns.sum(axis=1)
        self._largest = np.maximum(self._largest, np.abs(columns).max(axis=1, initial=0))
        self._labels.update(labels)

    def _tally_next(self) -> None:
        values, _, label = self._footer.pop(0)
        self._tally(values[None], [label])

    @np.errstate(over="ignore", invalid="ignore")
    def _footer_finding(self) -> str | None:
        """Say why the rows that are not yet tallied begin a summary of the others, if they do."""
        values, lines, labels = zip(*self._footer, strict=True)
        X = np.array(values)
        blank, means = np.isnan(X), self._sums / np.maximum(self._counts, 1)
        is_total = (np.isclose(X, self._sums, rtol=_ROUNDING, atol=0) | blank).all(axis=1)
        is_total &= (abs(X) > self._largest).any(axis=1)
        is_mean = ((abs(X - means) <= _ROUNDING * self._largest) | blank).all(axis=1) & ~blank.all(axis=1)
        # Small whole numbers add up by accident, so such a total must be the last row, or come with a mean.
        no_accident = len(X) == 1 or is_mean.any() or (self._sums % 1).any()
        if (is_total[0] and no_accident) or (is_mean[0] and is_total.any()):
            return f"{lines[is_total.argmax()]}: this is the total of the rows above it. Remove it."
        named = all(re.match(_SUMMARY, str(label)) for label in labels)
        once = labels[0] not in self._labels and labels[0] not in labels[1:]
        if named and once and (labels[0].lower() != "average" or is_mean[0]):  # which is also a grade
            return f"{lines[0]}: {quote(labels[0])} {_LIKE_A_SUMMARY}"
        return None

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

    def _is_remark(self, block: Block, index: int) -> bool:
        """Whether a row's only cell is prose, and could not be all that was known of an observation."""
        row, line = block.row(index), block.lines[index]
        position, cell = next((position, cell) for position, cell in enumerate(row) if cell)
        if self.is_missing_code(position, cell) or re.match(ERROR_CELL, cell) or cell.lower() in MISSING:
            return False
        is_whole = None not in row
        if is_whole and (position in (self.label, *self.categorical) or self.numeric == [position]):
            return False
        could_be_a_name = is_whole and position == self.id and not self.time
        is_remark = bool(re.search(_CLOSING, cell))
        if not could_be_a_name:
            is_remark |= bool(re.search(f"{_PROSE}|{_SETTING}", cell))
        elif re.search(_SETTING, cell):  # unless that is how the samples are named
            measured = block.lengths[:, self.numeric].any(axis=1) & (block.lengths[:, position] > 0)
            is_remark |= not block.matching(position, _SETTING, among=measured)
        return is_remark and self._mention(line, f"has only the remark {quote(cell)}")

    def _is_summary(self, row: list[Any], position: int, line: int) -> bool:
        """A row that has such a name is passed over if it could be no sample, and refused if it could."""
        if position in (*self.numeric, *self.time) or not all(row[at] for at in self.time):
            return self._mention(line, f"is taken for a summary, {quote(row[position])},")
        if self.label is not None and row[self.label]:
            return False
        raise TableError(f"{self.name}, line {line}: {quote(row[position])} {_LIKE_A_SUMMARY}")

    def _mention(self, line: int, finding: str) -> bool:
        warnings.warn(f"{self.name}, line {line} {finding} and is passed over.", stacklevel=1)
        return True
