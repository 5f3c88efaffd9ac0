"""Workbooks and Parquet: the formats whose cells have types."""

import datetime
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import batched, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .blocks import TITLE_LINES, Block, Cells, Wanted, find_header, square
from .values import TableError

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BLOCK_CELLS = 1 << 17


@contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    """The libraries raise errors of many kinds for a damaged file, and warn of formatting that they skip."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except (TableError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        raise TableError(f"Cannot read {name} as {kind}: {reason}. Is the file complete?") from error


def _next(parts: Iterator[Any], name: str, kind: str) -> Any:
    with _reading(name, kind):
        return next(parts, None)


def _texts(row: Sequence[Any]) -> list[str]:
    """Return the cells as text, without the empty ones that formatting leaves at the end of a row."""
    end = len(row)
    while end and row[end - 1] is None:
        end -= 1
    return [_text(cell) for cell in row[:end]]


def _text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if cell is None else str(cell)


def open_workbook(name: str, file: Any, wanted: Wanted) -> Cells:
    """Open the first visible sheet that has the header."""
    from .workbooks import visible_sheets  # slow to import

    def tops() -> Iterator[tuple[tuple[Any, int], list[str]]]:
        for sheet in visible_sheets(file):
            for line, row in enumerate(islice(sheet[0], TITLE_LINES), 1):
                yield (sheet, line), _texts(row)

    with _reading(name, "a workbook"):
        ((rows, height), done), header = find_header(name, tops(), wanted)
    width = len(header)
    parts: Iterator[Iterable[Any]] = batched(
        ((line, row) for line, row in enumerate(rows, done + 1) if row), _BLOCK_CELLS // width + 1
    )

    def blocks() -> Iterator[Block]:
        nonlocal done
        while part := _next(parts, name, "a workbook"):
            lines, values = zip(*part, strict=True)
            filled = [[*row[:width], *[None] * (width - len(row))] for row in values]
            typed = np.array([[not isinstance(cell, str | None) for cell in row] for row in filled])
            texts = [[*cells, *[""] * (width - len(cells))] for cells in map(_texts, values)]
            yield from square(name, header, lines, texts, typed)
            done = lines[-1]

    return Cells(name, header, blocks(), lambda: min(done / (height or done), 1.0))


def open_parquet(name: str, file: Any, wanted: Wanted) -> Cells:
    """Open a Parquet file. A row's line is its position."""
    import pyarrow.parquet as pq

    with _reading(name, "Parquet"):
        table = pq.ParquetFile(file)
        fields = [field for field in table.schema_arrow if not field.name.startswith("__index_level_")]
    columns = [field.name for field in fields]
    _, header = find_header(name, [(None, columns)], wanted)
    width, done = len(header), 0
    typed = np.array([_is_typed(field.type) for field in fields])

    def blocks() -> Iterator[Block]:
        nonlocal done
        batches = table.iter_batches(_BLOCK_CELLS // width + 1, columns=columns)
        while (batch := _next(batches, name, "Parquet")) is not None:
            by_column = pa.concat_arrays([_as_text(column) for column in batch.columns])
            cells = by_column.take(np.arange(len(by_column)).reshape(width, -1).T.ravel())
            cells = pc.utf8_trim_whitespace(cells)
            yield Block(done + 1 + np.arange(len(batch)), cells, width, np.tile(typed, (len(batch), 1)))
            done += len(batch)

    return Cells(name, header, blocks(), lambda: done / max(table.metadata.num_rows, 1))


def _is_typed(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_primitive(kind) or pa.types.is_decimal(kind)


def _as_text(column: pa.Array) -> pa.Array:
    """Return any column as text. One that is not, such as raw bytes, does no harm unless it is used."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    try:
        cells = None if pa.types.is_duration(column.type) else column.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        cells = None
    if cells is None:  # Arrow would also write a duration without its unit
        return pa.array(map(_text, column.to_pylist()), pa.string())
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        # An identifier or a class must not come as 1.2345678901234e+13 or 0E-10.
        short = pc.or_(pc.match_substring(cells, "e+"), pc.match_substring(cells, "E"))
        in_full = [f"{Decimal(cell):f}" for cell in cells.filter(short).to_pylist()]
        cells = pc.replace_with_mask(cells, short, pa.array(in_full, pa.string()))
    return pc.replace_substring_regex(cells, r"\.0+$", "") if pa.types.is_decimal(column.type) else cells
