"""Any table, whatever its format, as a header and blocks of text cells."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import os
import stat
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .values import TableError, quote

type Source = str | os.PathLike[str]
"""A path, or ``-`` for standard input."""

_BLOCK_BYTES = 1 << 20
_BLOCK_CELLS = 1 << 17
_TITLE_LINES = 100  # how far down the header may be
_DELIMITERS = ",;\t|"
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclass(frozen=True)
class Block:
    """Consecutive rows. Their trimmed cells lie end to end, with null where a line stopped short."""

    lines: NDArray[np.int64]
    cells: pa.Array
    width: int

    def take(self, columns: Sequence[int]) -> pa.Array:
        """Return the cells of ``columns``, row by row."""
        starts = self.width * np.arange(len(self.lines))
        return self.cells.take(np.add.outer(starts, np.asarray(columns)).ravel())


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
def open_cells(source: Source, required: Sequence[str], encoding: str | None = None) -> Iterator[Cells]:
    """Open a table whose header is the first line that has all the ``required`` names."""
    path = Path(source)
    suffix = path.suffix.lower()
    with ExitStack() as stack:
        name = "standard input" if path == Path("-") else str(path)
        with _named_errors(name):
            file = sys.stdin.buffer if path == Path("-") else stack.enter_context(path.open("rb"))
            if suffix in (".parquet", ".pq"):
                cells = _parquet(name, file, required)
            elif suffix in _WORKBOOKS:
                cells = _workbook(name, file, required)
            else:
                binary = (
                    stack.enter_context(_DECOMPRESSORS[suffix](file)) if suffix in _DECOMPRESSORS else file
                )
                cells = _delimited(name, _Lines(name, binary, encoding), required, _progress(file))
        yield cells


@contextmanager
def _named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or f"{str(error).rstrip('.')}. Is the file complete?"
        raise TableError(f"Cannot read {name}: {reason}") from error


def _progress(file: Any) -> Callable[[], float] | None:
    try:
        status = os.fstat(file.fileno())
    except io.UnsupportedOperation:
        return None
    return (lambda: file.tell() / max(status.st_size, 1)) if stat.S_ISREG(status.st_mode) else None


def _encoding_of(start: bytes) -> str:
    if start.isascii():
        return "utf-8"
    from bs4 import UnicodeDammit  # slow to import

    whole_characters = start.rstrip(bytes(range(128, 256)))
    return UnicodeDammit(whole_characters, user_encodings=["utf-8", "cp1252"]).original_encoding or "utf-8"


class _Lines:
    """A text file's lines. ``arrived`` counts those that can be had without waiting for a pipe."""

    def __init__(self, name: str, binary: Any, encoding: str | None) -> None:
        self._name, self._binary, self._encoding = name, binary, encoding
        self.arrived, self.ended = 0, False

    def __iter__(self) -> Iterator[str]:
        data = self._binary.read1(_BLOCK_BYTES)
        encoding = self._encoding or _encoding_of(data)
        try:
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        except LookupError:
            raise TableError(f"{encoding!r} is not an encoding. Try utf-8, utf-16 or cp1252.") from None
        rest = ""
        while True:
            try:
                text = rest + decoder.decode(data, final=not data).replace("\N{BYTE ORDER MARK}", "")
            except UnicodeError as error:
                line = self.arrived + data.count(b"\n", 0, getattr(error, "start", 0)) + 1
                raise TableError(
                    f"{self._name}, line {line}: the text is not {encoding}. "
                    "Give its encoding, as in --encoding cp1252."
                ) from error
            end = text.rfind("\n") + 1 if data else len(text)
            lines, rest = io.StringIO(text[:end]).readlines(), text[end:]
            if "\0" in text or len(rest) > 16 * _BLOCK_BYTES:
                raise TableError(
                    f"{self._name} is not a table in plain text. End a file's name in .gz, .parquet or .xlsx "
                    "if it is one of those, or give its --encoding."
                )
            self.arrived += len(lines)
            yield from lines
            if not data:
                self.ended = True
                return
            data = self._binary.read1(_BLOCK_BYTES)


def _delimited(
    name: str, text: _Lines, required: Sequence[str], progress: Callable[[], float] | None
) -> Cells:
    lines = iter(text)

    def readings() -> Iterator[tuple[tuple[int, str], list[str]]]:
        for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
            for delimiter in _DELIMITERS:
                if delimiter in line:
                    try:
                        yield (number, delimiter), next(_split([line], delimiter))
                    except csv.Error:
                        continue

    (start, delimiter), header = _find_header(name, readings(), required)

    def quoted(arrived: list[str], done: int) -> tuple[list[int], list[list[str]]]:
        """Return the rows, and the lines at which they end. A quoted cell may run on past ``arrived``."""
        reader, ends, rows = _split(chain(arrived, lines), delimiter), [done], []
        try:
            for row in reader:
                if text.ended:
                    raise csv.Error("the file ends inside it")
                ends.append(done + reader.line_num)
                rows.append(row)
                if ends[-1] == text.arrived:
                    break
        except csv.Error as error:
            raise TableError(f"{name}, line {ends[-1] + 1}: a quote is not closed ({error}).") from error
        return ends[1:], rows

    def blocks() -> Iterator[Block]:
        done = start
        with _named_errors(name):
            for first in lines:
                arrived = [first, *islice(lines, text.arrived - done - 1)]
                if '"' in "".join(arrived):
                    yield _block(name, header, *quoted(arrived, done))
                else:  # several times as fast
                    rows = pc.split_pattern(pa.array(arrived, pa.string()), delimiter)
                    yield _block(name, header, np.arange(done, text.arrived) + 1, rows)
                done = text.arrived

    return Cells(name, header, blocks(), progress, delimiter)


def _split(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _workbook(name: str, file: Any, required: Sequence[str]) -> Cells:
    from python_calamine import CalamineError, CalamineWorkbook

    def text(row: Sequence[Any]) -> list[str]:
        return [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in row]

    try:
        book = CalamineWorkbook.from_filelike(file)
        sheets = [
            book.get_sheet_by_name(sheet).to_python(skip_empty_area=False) for sheet in book.sheet_names
        ]
    except CalamineError as error:
        raise TableError(f"Cannot read {name} as a workbook: {error}.") from error
    tops = (((sheet, at), text(row)) for sheet in sheets for at, row in enumerate(sheet[:_TITLE_LINES], 1))
    (sheet, done), header = _find_header(name, tops, required)

    def blocks() -> Iterator[Block]:
        nonlocal done
        while rows := sheet[done : done + _BLOCK_CELLS // len(header) + 1]:
            yield _block(name, header, range(done + 1, done + len(rows) + 1), [text(row) for row in rows])
            done += len(rows)

    return Cells(name, header, blocks(), lambda: done / len(sheet))


def _parquet(name: str, file: Any, required: Sequence[str]) -> Cells:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file)
    columns = [column for column in table.schema_arrow.names if not column.startswith("__index_level_")]
    _, header = _find_header(name, [(None, columns)], required)
    width, done = len(header), 0

    def text(column: pa.Array) -> pa.Array:
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
            return pa.array([str(cell) for cell in column.to_pylist()], pa.string())
        return column.cast(pa.string()).fill_null("")

    def blocks() -> Iterator[Block]:
        nonlocal done
        with _named_errors(name):
            for batch in table.iter_batches(_BLOCK_CELLS // width + 1, columns=columns):
                by_column = pa.concat_arrays([text(column) for column in batch.columns])
                cells = by_column.take(np.arange(len(by_column)).reshape(width, -1).T.ravel())
                yield Block(done + 1 + np.arange(len(batch)), pc.utf8_trim_whitespace(cells), width)
                done += len(batch)

    return Cells(name, header, blocks(), lambda: done / max(table.metadata.num_rows, 1))


def _find_header[Place](
    name: str, candidates: Iterable[tuple[Place, list[str]]], required: Sequence[str]
) -> tuple[Place, list[str]]:
    """Return the first row with every required name. This passes over titles, and never looks ahead."""
    closest: tuple[tuple[int, int], list[str], list[str]] | None = None
    keys = [name_key(column) for column in required]
    for place, row in candidates:
        header = [cell.strip() for cell in row]
        present = {name_key(cell) for cell in header} - {""}
        missing = [column for column, key in zip(required, keys, strict=True) if key not in present]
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
        "Correct the header, or name the right column with an option such as --label."
    )


def list_names(names: Sequence[str]) -> str:
    """Return the first few names for a message."""
    shown = ", ".join(quote(name) for name in names[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8:,} more"


def _block(name: str, header: list[str], lines: Any, rows: pa.ListArray | list[list[str]]) -> Block:
    """Square off ``rows``, and drop the empty ones and the headers that joining files leaves behind."""
    width = len(header)
    lists = pa.array(rows, pa.list_(pa.string()))
    counts = pc.list_value_length(lists).to_numpy()
    if (counts != width).any():
        extra = pc.list_slice(lists, width)
        filled = pc.not_equal(pc.utf8_trim_whitespace(extra.flatten()), "")
        if len(too_long := pc.list_parent_indices(extra).filter(filled)):
            index = too_long[0].as_py()
            raise TableError(
                f"{name}, line {lines[index]}: there are {counts[index]} cells, but the header has "
                f"{width}. Put quotes around any value that contains the separator."
            )
        lists = pc.list_slice(lists, 0, width, return_fixed_size_list=True)
    cells = pc.utf8_trim_whitespace(lists.flatten())
    lengths = pc.binary_length(cells).fill_null(0).to_numpy().reshape(-1, width)
    keep = lengths.any(axis=1)
    for index in np.flatnonzero((lengths == [len(cell.encode()) for cell in header]).all(axis=1)).tolist():
        keep[index] = cells[index * width : (index + 1) * width].to_pylist() != header
    return Block(np.asarray(lines)[keep], cells.filter(np.repeat(keep, width)), width)
