"""Output lines that have been computed but not yet delivered.

They wait on disk until the input has ended well. So bad input leaves no partial output, the header can name a
class that came late, and memory does not grow with the file.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from driftbayes.tables import TableError, read_back, write_table

from .marks import ForeignOutput, marks_for, verified
from .record import RunRecord


class Journal:
    """Arrow streams end to end in an unbuffered ``file``. It keeps the ``record``'s columns and marks."""

    def __init__(self, file: BinaryIO, record: RunRecord) -> None:
        self._file, self._record = file, record

    @property
    def schema(self) -> pa.Schema:
        """The columns of the output, with their types."""
        return _schema(self._record.columns)

    def admit(self, lines: pd.DataFrame) -> pa.Table:
        """Return ``lines`` as the output has them, and add any new class to the columns."""
        self._record.columns += [name for name in lines if name not in self._record.columns]
        return _conform(pa.Table.from_pandas(lines, preserve_index=False), self.schema)

    def append(self, lines: pd.DataFrame) -> None:
        """Add lines."""
        table = self.admit(lines)
        self._record.marks = np.concatenate([self._record.marks, marks_for(table)])
        encoded = pa.BufferOutputStream()
        with pa.ipc.new_stream(encoded, table.schema) as stream:
            stream.write_table(table, max_chunksize=1 << 16)
        unwritten = memoryview(encoded.getvalue())
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            place = self._file.name if isinstance(self._file.name, str) else tempfile.gettempdir()
            raise OSError(error.errno, error.strerror, place) from error

    def sync(self) -> int:
        """Make the lines durable, and return their length in bytes."""
        os.fsync(self._file.fileno())
        return self._file.tell()

    def cut(self, length: int) -> None:
        """Forget everything after ``length`` bytes."""
        self._file.truncate(length)
        self._file.seek(length)

    def deliver(self, out: Path | None, *, replace: bool) -> None:
        """Write the lines to ``out`` after any earlier rows that it holds.

        Twice is the same as once. With ``replace``, whatever ``out`` holds is dropped unread.
        """
        schema, tables = self.schema, self._tables()
        first = next(tables, None)
        exists = holds_data(out)
        if first is None:
            if not exists:
                write_table([schema.empty_table()], out)
            return
        start = first["row"][0].as_py()
        earlier: Iterable[pa.Table] = ()
        if out is not None and exists and not replace:
            earlier = lines_before(start, out, self._record)
        write_table((_conform(table, schema) for table in chain(earlier, [first], tables)), out)

    def _tables(self) -> Iterator[pa.Table]:
        end = self._file.tell()
        self._file.seek(0)
        while self._file.tell() < end:
            for batch in pa.ipc.open_stream(self._file):
                yield pa.Table.from_batches([batch])


def _schema(columns: list[str]) -> pa.Schema:
    """Return an output's columns: positions, then text up to ``predicted``, then probabilities."""
    probabilities = columns[columns.index("predicted") + 1 :]
    types = {"row": pa.int64(), "step": pa.int64()} | dict.fromkeys(probabilities, pa.float32())
    return pa.schema([(name, types.get(name, pa.string())) for name in columns])


def holds_data(out: Path | None) -> bool:
    """Whether ``out`` is a file with something in it."""
    return out is not None and out.is_file() and out.stat().st_size > 0


def _conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give a class that was not known yet the probability that it had: zero."""
    zeros = np.zeros(len(table), dtype=np.float32)
    present = set(table.column_names)
    return pa.table([table[name] if name in present else zeros for name in schema.names], schema=schema)


def lines_before(start: int, out: Path, record: RunRecord) -> Iterator[pa.Table]:
    """Yield the lines of ``out`` before row ``start``. All must be those that ``record`` knows."""
    schema = _schema(record.columns)

    def tables() -> Iterator[pa.Table]:
        for table in read_back(out, schema):
            names = table.column_names
            if "predicted" not in names or names != schema.names[: len(names)]:
                raise ForeignOutput
            if table["row"].null_count or len(table.filter(pc.field("row") >= record.rows)):
                raise ForeignOutput
            yield _conform(table, schema)

    try:
        for table in verified(tables(), record.marks, record.unmarked_rows):
            yield table.filter(pc.field("row") < start)
    except (ForeignOutput, pa.ArrowException, TableError, UnicodeError) as error:
        raise TableError(
            f"{out} exists, and is not an output of this state, or has been edited. "
            "Remove it or choose another --out, and run again: no answer has been lost."
        ) from error
