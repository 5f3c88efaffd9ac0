"""What every format is read into: a header, and blocks of cells."""

import lzma
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from driftbayes.limits import LIMITS, check_limit

from .values import TableError, quote

TITLE_LINES = 100
"""How far down the header may be."""

_MOST_CELLS = 1 << 20  # in a block, once its short rows have been filled out

type Wanted = Callable[[set[str]], list[str]]
"""Given the keys of a row's names, returns the columns that it lacks to be the header."""


@dataclass(frozen=True)
class Block:
    """Consecutive rows. Their trimmed cells lie end to end as text, with null where a line stopped short.

    ``typed`` marks the cells that the file held as numbers or dates. Their text is our own, with a decimal
    point or in ISO 8601, so no guess or option about the file's notation applies to it.
    """

    lines: NDArray[np.int64]
    cells: pa.Array
    width: int
    typed: NDArray[np.bool_] | None = None  # of shape (rows, width)

    def take(self, columns: Sequence[int]) -> pa.Array:
        """Return the cells of ``columns``, row by row."""
        starts = self.width * np.arange(len(self.lines))
        return self.cells.take(np.add.outer(starts, np.asarray(columns, dtype=np.int64)).ravel())

    def column(self, position: int) -> pa.Array:
        """Return one column's cells, which are empty where a line stopped short."""
        return self.take([position]).fill_null("")

    def matching(self, position: int, pattern: str, among: Any) -> list[int]:
        """Return the rows whose cell matches. Patterns are slow, so only those marked ``among`` are tried."""
        rows = np.flatnonzero(among)
        found = pc.match_substring_regex(self.cells.take(rows * self.width + position), pattern)
        return rows[np.flatnonzero(found)].tolist()

    def typed_in(self, columns: Sequence[int]) -> NDArray[np.bool_] | None:
        """Return which of the cells of ``columns`` are typed, or None if the format has no types."""
        return None if self.typed is None else self.typed[:, columns].ravel()

    def row(self, index: int) -> list[Any]:
        """Return one row's cells."""
        return self.cells[index * self.width : (index + 1) * self.width].to_pylist()

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """The bytes in each cell, by row and column. In this order, sums over short rows are quick."""
        return np.asfortranarray(pc.binary_length(self.cells).fill_null(0).to_numpy().reshape(-1, self.width))

    def without(self, unwanted: Sequence[Sequence[str | None]]) -> Self:
        """Drop the empty rows, and each that equals one of ``unwanted``."""
        keep = self.lengths.any(axis=1)
        for row in unwanted:
            alike = (self.lengths == [len((cell or "").encode()) for cell in row]).all(axis=1)
            keep[alike] &= np.array(
                [self.row(index) != row for index in np.flatnonzero(alike).tolist()], bool
            )
        return self.only(keep)

    def only(self, keep: NDArray[np.bool_]) -> Self:
        """Return the rows that ``keep`` marks."""
        if keep.all():
            return self
        typed = None if self.typed is None else self.typed[keep]
        return type(self)(self.lines[keep], self.cells.filter(np.repeat(keep, self.width)), self.width, typed)


@dataclass(frozen=True)
class Cells:
    """An open table. ``progress`` gives the share read so far, and is None for a pipe."""

    name: str
    header: list[str]
    blocks: Iterator[Block]
    progress: Callable[[], float] | None
    delimiter: str | None = None


def name_key(name: str) -> str:
    """Return the form in which column names are compared."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    """Turn a failure to read or to decompress into a :class:`TableError`."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or f"{str(error).rstrip('.')}. Is the file complete?"
        raise TableError(f"Cannot read {name}: {reason}") from error


def find_header[Place](
    name: str, candidates: Iterable[tuple[Place, list[str]]], wanted: Wanted
) -> tuple[Place, list[str]]:
    """Return the first row with every wanted name. This passes over titles, and never looks ahead."""
    closest: tuple[tuple[int, int], list[str], list[str]] | None = None
    for place, row in candidates:
        if len(row) > 2 * LIMITS["features"][0]:  # whatever is ignored, and before any work on the names
            check_limit("features", len(row))
        header = [cell.strip() for cell in row]
        present = {name_key(cell) for cell in header} - {""}
        missing = wanted(present)
        if not missing and len(present) > 1:
            return place, header
        rank = (len(missing), -sum(any(map(str.isalpha, cell)) for cell in header))
        if present and (closest is None or rank < closest[0]):
            closest = rank, missing, header
    if closest is None or not closest[1]:
        raise TableError(f"{name} holds no table. It needs a header line that names at least two columns.")
    _, missing, header = closest
    raise TableError(
        f"{name} has no column {list_names(missing)}. Its header seems to be {list_names(header)}. "
        "Correct the header, or the option that names the column, which for the labels is --label."
    )


def list_names(names: Sequence[str]) -> str:
    """Return the first few names for a message."""
    shown = ", ".join(quote(name) for name in names[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8:,} more"


def square(
    name: str, header: list[str], lines: Any, rows: Any, typed: NDArray[np.bool_] | None = None
) -> Iterator[Block]:
    """Square off ``rows``, and drop the empty ones and the headers that joining files leaves behind."""
    width, lines = len(header), np.asarray(lines)
    lists = pa.array(rows, pa.list_(pa.string()))
    counts = pc.list_value_length(lists).to_numpy()
    if ragged := (counts != width).any():
        if len(too_long := _filled(pc.list_slice(lists, width))):
            raise TableError(
                f"{name}, line {lines[too_long[0]]}: there are {counts[too_long[0]]} cells, but the header "
                f"has {width}. Put quotes around any value that contains the separator."
            )
        kept = _filled(lists)  # filled out, the blank lines of a wide table would take gigabytes
        lines, lists, typed = lines[kept], lists.take(kept), None if typed is None else typed[kept]
    for start in range(0, len(lines), size := _MOST_CELLS // width + 1):
        part = slice(start, start + size)
        cells = pc.list_slice(lists[part], 0, width, return_fixed_size_list=True) if ragged else lists[part]
        trimmed = pc.utf8_trim_whitespace(cells.flatten())
        yield Block(lines[part], trimmed, width, None if typed is None else typed[part]).without([header])


def _filled(rows: pa.ListArray) -> NDArray[np.int64]:
    """Return the positions of the rows that have anything in them."""
    filled = pc.not_equal(pc.utf8_trim_whitespace(rows.flatten()), "")
    return pc.unique(pc.list_parent_indices(rows).filter(filled)).to_numpy()
