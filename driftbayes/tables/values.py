"""Numbers and labels, as people write them."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_MISSING = (
    "",
    "?",
    "-",
    "\N{EN DASH}",
    "\N{EM DASH}",
    ".",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "nan",
    "<na>",
    "null",
    "none",
)
# "-" and "none" are plausible classes, so fewer spellings mean that a row has no label.
_NO_LABEL = frozenset(["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "NULL", "null"])
_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})(?:[.,]0+)?", re.ASCII)
_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 is about one, or about a thousand
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_THOUSANDS = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_NUMBER = {
    mark: rf"(?i)^[+-]?(([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"
    for mark, group in _THOUSANDS.items()
}


class TableError(ValueError):
    """A table cannot be read or written. The message names the file, the place in it, and the cure."""


@dataclass(frozen=True)
class Notation:
    """How a file is written, for the cases in which the file itself leaves that open.

    Attributes
    ----------
    encoding : str, optional
        By default UTF-8, UTF-16 or Windows-1252, whichever the start of the file is.
    decimal : {".", ","}, optional
    time_format : str, optional
        In the codes of ``strptime``.
    """

    encoding: str | None = None
    decimal: str | None = None
    time_format: str | None = None


class NumberParser:
    """Reads one file's numbers. The first cells that show a decimal mark settle it for the whole file."""

    def __init__(self, decimal: str | None, delimiter: str | None) -> None:
        self._decimal = decimal
        self._comma_is_likely = delimiter == ";"  # the reason for which spreadsheets write semicolons

    def __call__(self, cells: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return the values, with NaN where one is missing, and which cells are not finite numbers."""
        if self._decimal == ".":
            try:
                values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
                return values, np.isinf(values)
            except pa.ArrowInvalid:
                pass  # some cell is not a plain number
        missing = pc.is_in(pc.utf8_lower(cells), pa.array(_MISSING))
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        for word, digit in (("true", "1"), ("false", "0")):
            cells = pc.if_else(pc.equal(pc.utf8_lower(cells), word), digit, cells)
        valid = {mark: pc.match_substring_regex(cells, pattern) for mark, pattern in _NUMBER.items()}
        if self._decimal is None:
            points, commas = (pc.sum(pc.and_not(valid[a], valid[b])).as_py() or 0 for a, b in (".,", ",."))
            if points or commas:
                self._decimal = "." if points >= commas else ","
        readable, mark = valid[self._decimal or "."], self._decimal or "."
        if self._decimal is None:
            unclear = pc.and_(pc.match_substring_regex(cells, _EITHER_WAY), pc.match_substring(cells, ","))
            if self._comma_is_likely and pc.any(unclear).as_py():
                mark = self._decimal = ","
            else:
                readable = pc.and_not(readable, unclear)
        plain = pc.replace_substring(pc.replace_substring_regex(cells, _THOUSANDS[mark], ""), ",", ".")
        values = pc.if_else(readable, plain, None).cast(pa.float64())
        values = values.to_numpy(zero_copy_only=False, writable=True)
        return values, ~np.isfinite(values) & ~missing.to_numpy(zero_copy_only=False)

    def explain(self, cell: str) -> str | None:
        """Say what is wrong with a refused cell and how to cure it, or return None if it is simply text."""
        fits = [mark for mark, pattern in _NUMBER.items() if re.match(pattern, cell, re.ASCII)]
        if len(fits) == 2 and re.match(_EITHER_WAY, cell):
            return "could have a decimal comma or a thousands separator. Give --decimal ',' or --decimal '.'"
        if fits and (self._decimal or ".") not in fits:
            return f"does not have the decimal mark {self._decimal!r} of the other numbers. Use one mark"
        if fits or cell.lower().lstrip("+-") in ("inf", "infinity", "\N{INFINITY}"):
            return "is infinite. Correct it, or leave the cell empty"
        return None


def parse_labels(cells: pa.Array) -> NDArray[np.object_]:
    """Return each label as text, as an integer (``1``, ``1.0``), or as None where the row has none."""
    encoded = cells.dictionary_encode()
    distinct = np.array([_label(cell) for cell in encoded.dictionary.to_pylist()], dtype=object)
    return distinct[encoded.indices.to_numpy()]


def _label(cell: str) -> Hashable:
    if whole := _WHOLE.fullmatch(cell):
        return int(whole[1])
    return None if cell in _NO_LABEL else cell


def quote(cell: str) -> str:
    """Return a cell as a message should show it: in quotes, on one line, and short."""
    return repr(cell if len(cell) <= 40 else cell[:39] + "\N{HORIZONTAL ELLIPSIS}")
