"""Numbers and labels, as people write them."""

import re
import unicodedata
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = ("", *"?-.\N{EN DASH}\N{EM DASH}", "na", "n/a", "n.a.", "#n/a", "nan", "<na>", "null", "none")
# "-" and "none" are plausible classes, so fewer spellings mean that a row has no label.
_NO_LABEL = frozenset(["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "NULL", "null"])
_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})(?:[.,]0+)?", re.ASCII)
_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 is about one, or about a thousand
UNCALCULATED = "#UNCALCULATED!"  # our own error cell, for a formula that has no result
ERROR_CELL = r"(#(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR|FIELD|BUSY|UNCALCULATED)!|#NAME\?|Err:\d{3})"
BEYOND = "^[<>\N{LESS-THAN OR EQUAL TO}\N{GREATER-THAN OR EQUAL TO}]=? *"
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
        In the codes of ``strptime``; or ``"epoch"``, or ``"number"``.
    timezone : str, optional
        The zone of the times that have no offset, such as ``"Europe/Berlin"``.
    missing : tuple of str
        More ways to write a missing value, such as ``"-9999,ERR"``, or ``"depth=0"`` for one column.
    censored : {"half", "limit"}, optional
        Whether ``<0.05`` is read as half of its limit or as the limit. ``>9`` is the limit in both.
    """

    encoding: str | None = None
    decimal: str | None = None
    time_format: str | None = None
    timezone: str | None = None
    missing: tuple[str, ...] = ()
    censored: str | None = None


class NumberParser:
    """Reads one file's numbers. The first cells that show a decimal mark settle it for the whole file."""

    def __init__(self, notation: Notation, delimiter: str | None = None) -> None:
        self._notation, self._decimal = notation, notation.decimal
        self._comma_is_likely = delimiter == ";"  # the reason for which spreadsheets write semicolons

    def __call__(
        self, cells: pa.Array, typed: NDArray[np.bool_] | None = None
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return the values, with NaN where one is missing, and which cells are not finite numbers."""
        if typed is None:
            return self._read(cells)
        values, refused = np.empty(len(cells)), np.empty(len(cells), dtype=bool)
        for parser, chosen in (self, ~typed), (NumberParser(Notation(decimal=".")), typed):
            values[chosen], refused[chosen] = parser._read(cells.filter(chosen))
        return values, refused

    @property
    def has_commas(self) -> bool:
        """Whether the decimal mark is a comma, as far as is known."""
        return self._decimal == "," or (self._decimal is None and self._comma_is_likely)

    def _read(self, cells: pa.Array) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING))
        cells, numbers, below = pc.if_else(missing, None, cells), None, None
        if self._notation.censored:
            below = pc.match_substring_regex(cells, "^[<\N{LESS-THAN OR EQUAL TO}]").fill_null(False)
            cells = pc.replace_substring_regex(cells, BEYOND, "")
        if self._decimal == "." or not pc.any(pc.match_substring(cells, ".")).as_py():
            with suppress(pa.ArrowInvalid):  # the quick way, which serves nearly every file
                numbers = cells.cast(pa.float64())
        if numbers is None:
            numbers = self._in_plain_form(cells).cast(pa.float64())
        values = numbers.to_numpy(zero_copy_only=False, writable=True)
        if below is not None and self._notation.censored == "half":
            values[below.to_numpy(zero_copy_only=False) & (values > 0)] /= 2
        return values, ~np.isfinite(values) & ~missing.to_numpy(zero_copy_only=False)

    def _in_plain_form(self, cells: pa.Array) -> pa.Array:
        """Return the cells with decimal points and no thousands separators; null if not numbers."""
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        for word, digit in (("true", "1"), ("false", "0")):
            cells = pc.if_else(pc.equal(pc.utf8_lower(cells), word), digit, cells)
        valid = {mark: pc.match_substring_regex(cells, pattern) for mark, pattern in _NUMBER.items()}
        if self._decimal is None:
            points, commas = (len(cells.filter(pc.and_not(valid[a], valid[b]))) for a, b in (".,", ",."))
            either = pc.match_substring_regex(cells, _EITHER_WAY)
            unclear = pc.and_(either, pc.match_substring(cells, ","))
            if points or commas:
                self._decimal = "." if points >= commas else ","
            elif pc.any(unclear).as_py():
                if not self._comma_is_likely:
                    return pc.if_else(pc.and_not(valid["."], unclear), _without_separators(cells, "."), None)
                self._decimal = ","
            elif pc.any(either).as_py():
                self._decimal = "."  # having read 1.234 so, we must refuse any decimal comma further down
        mark = self._decimal or "."
        return pc.if_else(valid[mark], _without_separators(cells, mark), None)

    def explain(self, cell: str) -> str:
        """Say what is wrong with a refused cell and how to cure it."""
        if beyond := re.match(BEYOND, cell):
            limit = cell[beyond.end() :]
            has_number = re.match(r"[-.,]*\d", limit)
            if has_number and self._notation.censored:
                return self.explain(limit)
            number = "" if has_number else "write the limit, as in <0.05, and "
            return (
                f"is beyond a limit of measurement. To read it, {number}give --censored half or "
                "--censored limit. Do not blank such cells: that would hide the very values that are extreme"
            )
        fits = [mark for mark, pattern in _NUMBER.items() if re.match(pattern, cell, re.ASCII)]
        if len(fits) == 2 and re.match(_EITHER_WAY, cell):
            return "could have a decimal comma or a thousands separator. Give --decimal ',' or --decimal '.'"
        if fits and (self._decimal or ".") not in fits:
            return f"does not have the decimal mark {self._decimal!r} of the other numbers. Use one mark"
        if fits or cell.lower().lstrip("+-") in ("inf", "infinity", "\N{INFINITY}"):
            return "is infinite. Correct it, or leave the cell empty"
        # Beside a number, text is a unit, a flag or a date, and blanking the cell would lose a value.
        cure = "Correct it, or if it means that the value is missing, pass it to --missing"
        if re.search(r"(^|[^\w-])-?\d", cell) and not re.match(ERROR_CELL, cell):
            cure = "Write the number alone, with no unit, and a duration in one unit such as seconds"
        roles = "--ignore, --id, --time or --categorical"
        return f"is not a number. {cure}. If the column holds no measurements, pass it to {roles}"


def _without_separators(cells: pa.Array, mark: str) -> pa.Array:
    return pc.replace_substring(pc.replace_substring_regex(cells, _THOUSANDS[mark], ""), ",", ".")


def parse_labels(cells: pa.Array, is_missing_code: Callable[[str], bool]) -> NDArray[np.object_]:
    """Return each label as text, as an integer (``1``, ``1.0``), or as None where the row has none."""

    def label(cell: str) -> Hashable:
        if cell in _NO_LABEL or is_missing_code(cell):
            return None
        return int(whole[1]) if (whole := _WHOLE.fullmatch(cell)) else cell

    return parse_names(cells, label)


def parse_names(cells: pa.Array, interpret: Callable[[str], Hashable] = str) -> NDArray[np.object_]:
    """Read a column of few distinct names. An accent is the same in one character as in two."""
    encoded = cells.dictionary_encode()
    distinct = [interpret(unicodedata.normalize("NFC", cell)) for cell in encoded.dictionary.to_pylist()]
    return np.array(distinct, dtype=object)[encoded.indices.to_numpy()]


def quote(cell: str) -> str:
    """Return a cell as a message should show it: in quotes, on one line, and short."""
    return repr(cell if len(cell) <= 40 else cell[:39] + "\N{HORIZONTAL ELLIPSIS}")
