"""The user's codes for a missing value, and the columns in which each is one."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from .blocks import Block, Cells, name_key
from .values import NumberParser, TableError, quote

_ONE_CODE_OR_TWO = re.compile(r"-?\d+,\d{1,3}")
_NEAR = 0.25  # a code within this share of a column's range from its values could be one of them


class MissingCodes:
    """Applies ``entries`` such as ``-9999,ERR`` and ``depth=0``. A table may lack ``optional`` columns."""

    def __init__(
        self, entries: Sequence[str], cells: Cells, numbers: NumberParser, optional: set[str]
    ) -> None:
        self._cells, self._numbers, self._keys = cells, numbers, [*map(name_key, cells.header)]
        self._entries: list[tuple[str | None, str]] = []
        self._ranges: dict[str, list[NDArray[np.float64]]] = {}
        self._spared: set[tuple[int, str]] = set()
        for entry in entries:
            whole = name_key(entry.rpartition("=")[0]) in {*self._keys, *optional}
            for part in [entry] if whole else re.split(r",(?=[^,]+=)", entry):
                column, _, codes = part.rpartition("=")
                if not any(map(str.isalnum, column)):
                    self._entries.append((None, part))
                elif name_key(column) in {*self._keys, *optional}:
                    self._entries.append((name_key(column), codes))
                else:
                    raise TableError(f"--missing {part}: {cells.name} has no column {quote(column)}.")

    def includes(self, position: int, cell: str) -> bool:
        """Whether a cell is a code, by its text or its value. A bare code leaves the classes 0 to 9 alone."""
        return any(
            (cell.lower() == code or _value(cell) == _value(code))
            and (self._keys[position] in columns if columns else _value(cell) not in range(10))
            for code, columns in self._codes().items()
        )

    def numbers(self, block: Block, positions: list[int]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return these columns as numbers, with NaN for the codes, and which cells are not numbers."""
        cells, typed = block.take(positions).fill_null("absent"), block.typed_in(positions)
        shape, keys = (len(block.lines), len(positions)), [self._keys[position] for position in positions]
        # A code says nothing of the decimal mark, and what -99,9 means is known only once the cells have.
        for code, columns in self._codes(undecided=False).items():
            chosen = np.tile([not columns or key in columns for key in keys], shape[0]).astype(bool)
            chosen &= pc.equal(pc.utf8_lower(cells), code).to_numpy(zero_copy_only=False)
            cells = pc.if_else(chosen, repr(_value(code)) if np.isfinite(_value(code)) else "", cells)
            typed = chosen if typed is None else typed | chosen
        values, refused = self._numbers(cells, typed)
        X, codes = values.reshape(shape), self._codes()
        others = np.where(np.isin(X, [*map(_value, codes), np.inf, -np.inf]), np.nan, X) if codes else X
        for code, columns in codes.items():
            found = np.equal(X, _value(code))
            if columns:
                found &= np.isin(keys, [*columns])
            elif len(positions) > 1 and np.isfinite(_value(code)):
                found &= self._where_it_is_a_code(code, positions, found.sum(axis=0), others)
            X[found] = np.nan
        return X, refused.reshape(shape)

    def _codes(self, undecided: bool = True) -> dict[str, set[str]]:
        """Return the columns that are named for each code. ``-99,9`` is one if there are decimal commas."""
        codes: dict[str, set[str]] = {}
        for column, entry in self._entries:
            either = _ONE_CODE_OR_TWO.fullmatch(entry)
            if undecided or not either:
                for code in [entry] if either and self._numbers.has_commas else entry.lower().split(","):
                    codes.setdefault(code.strip(), set()).update([column] if column else [])
        return codes

    def _where_it_is_a_code(
        self, code: str, positions: list[int], counts: NDArray[np.int64], others: NDArray[np.float64]
    ) -> list[bool]:
        """Blank a bare code where it stands apart, keep it where it plainly does not, and else refuse it."""
        value = _value(code)
        before = self._ranges.get(code, [np.full(len(positions), np.nan)])
        low, high = self._ranges[code] = [f.reduce(np.vstack([*before, others])) for f in (np.fmin, np.fmax)]
        whole = (low == low.round()) & (high == high.round())
        margin = np.maximum(_NEAR * (high - low), whole)  # the next whole number is always near
        near = (low - margin <= value) & (value <= high + margin) & ((value >= 0) | (low < 0))
        for at in np.flatnonzero(near & (counts > 0)).tolist():
            if (positions[at], code) in self._spared:
                continue
            name = self._cells.header[positions[at]]
            text = f"{self._cells.name}, column {quote(name)}: --missing {code} is an ordinary value here"
            cure = f"Name each column in which it means no value, as in --missing 'COLUMN={code}'."
            ties = np.unique(others[:, at], return_counts=True, equal_nan=False)[1].max()
            common = low[at] < value < high[at] and ties > 1 and counts[at] <= 2 * ties
            if not common or not counts[~near].any():
                raise TableError(f"{text}. {cure}")
            warnings.warn(f"{text}, and is kept as one. {cure}", stacklevel=1)
            self._spared.add((positions[at], code))
        return [(position, code) not in self._spared for position in positions]


def _value(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan
