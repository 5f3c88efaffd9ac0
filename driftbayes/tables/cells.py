"""Opens a table of any format, and splits text into cells."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .blocks import TITLE_LINES, Block, Cells, Wanted, find_header, name_key, named_errors, square
from .typed import WORKBOOKS, open_parquet, open_workbook
from .values import ERROR_CELL, TableError

type Source = str | os.PathLike[str]
"""A path, or ``-`` for standard input."""

_BLOCK_BYTES = 1 << 20
_HEADER_LINES = 20
_DELIMITERS = ",;\t|"
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WORD = re.compile(r'(?:"[^"]*")+|\S+')


@contextmanager
def open_cells(
    source: Source, required: Sequence[str] | Wanted, encoding: str | None = None
) -> Iterator[Cells]:
    """Open a table whose header is the first line that has all the ``required`` names."""

    def wanted(present: set[str]) -> list[str]:
        if callable(required):
            return required(present)
        return [column for column in required if name_key(column) not in present]

    path = Path(source)
    suffix = path.suffix.lower()
    with ExitStack() as stack:
        name = "standard input" if path == Path("-") else str(path)
        with named_errors(name):
            if path == Path("-") and sys.stdin is None:
                raise TableError("Standard input is closed. Name a file in place of -.")
            file: Any = sys.stdin.buffer if path == Path("-") else stack.enter_context(path.open("rb"))
            if suffix in (".parquet", ".pq"):
                cells = open_parquet(name, file, wanted)
            elif suffix in WORKBOOKS and file.peek().startswith((b"PK", b"\xd0\xcf")):  # some are text
                cells = open_workbook(name, file, wanted)
            else:
                binary = stack.enter_context(_DECOMPRESSORS.get(suffix, nullcontext)(file))
                cells = _delimited(name, _Lines(name, binary, encoding), wanted, _progress(file))
        yield cells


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
        self.arrived = 0

    def batches(self) -> Iterator[list[str]]:
        """Yield the lines that each read completes."""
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
            # Other formats and encodings have a NUL within their first line.
            if "\0" in text and (before := self.arrived + text.count("\n", 0, text.index("\0"))):
                raise TableError(
                    f"{self._name}, line {before + 1}: there are NUL bytes here, as padding or an "
                    "interrupted write leaves. Check that no rows are missing, "
                    "and remove the NULs, as with tr -d '\\000'."
                )
            if "\0" in text or len(rest) > 16 * _BLOCK_BYTES:
                raise TableError(
                    f"{self._name} is not a table in plain text. End a file's name in .gz, .parquet or .xlsx "
                    "if it is one of those, or give its --encoding."
                )
            self.arrived += len(lines)
            yield lines
            if not data:
                return
            data = self._binary.read1(_BLOCK_BYTES)


def _delimited(name: str, text: _Lines, wanted: Wanted, progress: Callable[[], float] | None) -> Cells:
    source, top, ended = chain.from_iterable(text.batches()), list[str](), False

    def readings() -> Iterator[tuple[tuple[int, str], list[str]]]:
        for line in islice(source, TITLE_LINES):
            top.append(line)
            # A quoted name may have begun on an earlier line.
            opened = [at for at in range(len(top) - 1)[-_HEADER_LINES:] if top[at].count('"') % 2]
            for first, delimiter in product([*opened, len(top) - 1], _DELIMITERS):
                reader = _split([*top[first:], ""], delimiter, strict=first in opened)
                with suppress(csv.Error):
                    if len(row := next(reader)) > 1 and first + reader.line_num == len(top):
                        yield (len(top), delimiter), row
                        yield (len(top), delimiter), [row[0].lstrip("# "), *row[1:]]
        # Spaces come last, and only for a plausible header, since any title has them too.
        delimited = any(mark in line for line in top for mark in _DELIMITERS)
        for number, line in enumerate(top, 1):
            words = [word.strip('"') for word in _WORD.findall(line.lstrip("# "))]
            if not delimited or not wanted(set(map(name_key, words))):
                yield (number, " "), words

    (start, delimiter), header = find_header(name, readings(), wanted)

    def end() -> Iterator[str]:
        nonlocal ended
        ended = True
        yield from ()

    lines: Iterator[str] = chain(top[start:], source, end())
    if delimiter == " ":
        lines, delimiter = _with_tabs(name, enumerate(lines, start + 1), len(header), top[start - 1]), "\t"

    def quoted(arrived: list[str], done: int) -> tuple[list[int], list[list[str]]]:
        """Return the rows, and the lines at which they end. A quoted cell may run on past ``arrived``."""
        ends, rows = [done], []
        uncommented = (
            "\n" if before == ends[-1] and _is_comment(line, delimiter, len(header)) else line
            for before, line in enumerate(chain(arrived, lines), done)
        )
        reader = _split(uncommented, delimiter)
        try:
            for row in reader:
                if ended:
                    raise csv.Error("the file ends inside it")
                first, last = ends[-1] + 1, done + reader.line_num
                if last > first and _holds_rows(row, delimiter, len(header)):
                    raise TableError(
                        f"{name}, lines {first} to {last}: quotes join these lines into one row, "
                        "but they look like several. Write out any ditto marks and remove stray quotes. "
                        "If it is one row, put it on one line."
                    )
                ends.append(last)
                rows.append(row)
                if ends[-1] == text.arrived:
                    break
        except csv.Error as error:
            raise TableError(f"{name}, line {ends[-1] + 1}: a quote is not closed ({error}).") from error
        return ends[1:], rows

    def blocks() -> Iterator[Block]:
        done = start
        with named_errors(name):
            for first in lines:
                arrived = [first, *islice(lines, text.arrived - done - 1)]
                joined = "".join(arrived)
                if '"' in joined or "#" in joined or "//" in joined:
                    yield from square(name, header, *quoted(arrived, done))
                else:  # several times as fast
                    rows = pc.split_pattern(pa.array(arrived, pa.string()), delimiter)
                    yield from square(name, header, np.arange(done, text.arrived) + 1, rows)
                done = text.arrived

    return Cells(name, header, blocks(), progress, delimiter)


def _split(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _holds_rows(row: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines that a row spans look like rows themselves."""
    full = [line.count(delimiter) == width - 1 for line in delimiter.join(row).split("\n")]
    # Ditto marks on neighbouring lines leave no inner line, but a cell that begins where one should end.
    ditto = any("\n" in cell and cell.lstrip(" ").startswith((delimiter, "\n")) for cell in row)
    return any(full[1:-1]) or (ditto and full[0] and full[-1])


def _is_comment(line: str, delimiter: str, width: int) -> bool:
    """A row may begin with ``#`` too, as ``#12`` and ``#N/A`` do. It then has numbers, or all its cells."""
    if not line.startswith(("#", "//")) or re.match(rf"#\d|#N/A|{ERROR_CELL}", line):
        return False
    first, *others = line.split(delimiter)
    has_number = any(re.fullmatch(r'[\s"+-]*[.,]?\d[-+\d.,eE]*[\s"]*', cell) for cell in others)
    return not has_number and (len(others) != width - 1 or first.split()[0] in ("#", "##", "//"))


def _with_tabs(name: str, lines: Iterable[tuple[int, str]], width: int, header: str) -> Iterator[str]:
    """Put a tab in place of each run of spaces between cells."""
    aligned = "  " in header
    margin = len(header.rsplit(maxsplit=1)[0])  # nothing but the last column has stood beyond it
    for number, line in lines:
        words = [] if line.startswith(("# ", "// ")) else _WORD.findall(line)
        before_last = line.rstrip().removesuffix(words[-1]) if words else ""
        if len(words) >= width:
            margin, has_hole = max(margin, len(before_last.rstrip())), False
        elif aligned:
            has_hole = len(before_last) > margin and "   " in before_last
        else:
            singly = line.rstrip("\n").split(" ")
            has_hole = width == len(singly) and singly[: len(words)] != words
        if has_hole:
            raise TableError(
                f"{name}, line {number}: among spaces, an empty cell cannot be told from padding. Write NA "
                "in each empty cell, or separate the columns with commas or tabs."
            )
        yield "\t".join(words) + "\n"
