"""Results as CSV, TSV, Parquet or Excel, with users' text kept inert."""

import gzip
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from driftbayes.files import replacing

from .values import TableError

_SHEET_ROWS = 1_048_575
_PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def prediction_frame(
    probabilities: NDArray[np.float64], classes: Sequence[Any], /, **leading: Any
) -> pd.DataFrame:
    """Return the ``leading`` columns that are not None, ``predicted``, and a ``p_<class>`` per class."""
    names = pd.array([str(label) for label in classes], dtype="str")
    columns = {name: values for name, values in leading.items() if values is not None}
    columns["predicted"] = names.take(probabilities.argmax(axis=1))
    # Seven digits are more than any posterior here is good for, and make files half the size.
    columns |= zip((f"p_{name}" for name in names), probabilities.astype(np.float32).T, strict=True)
    return pd.DataFrame(columns)


def with_carried(leading: dict[str, Any], *carried: tuple[str | None, Any]) -> dict[str, Any]:
    """Add input columns, as (name or None, values), to the ``leading`` ones, renaming any that clash."""
    leading = dict(leading)
    for name, values in carried:
        if name is not None:
            taken = name in (*leading, "predicted") or name.startswith("p_")
            leading[f"input_{name}" if taken else name] = values
    return leading


def check_output(path: Path | None, *inputs: str | os.PathLike[str] | None) -> None:
    """Refuse, before any work, a path that cannot be written or that is one of ``inputs``."""
    if path is None or path == Path("-"):
        return
    if path.is_dir():
        raise TableError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise TableError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise TableError(f"Cannot write {path}: permission denied.")
    if path.resolve() in (Path(other).resolve() for other in inputs if other is not None):
        raise TableError(f"{path} is given for two purposes, and would be overwritten. Choose another name.")


def write_table(rows: pd.DataFrame | Iterable[pa.Table], path: Path | None) -> None:
    """Write a frame, or tables with equal columns, in the format of the name's ending; by default, CSV.

    A file appears whole or not at all. With no ``path``, or ``-``, tables go to standard output one by one.
    """
    rows = [pa.Table.from_pandas(rows, preserve_index=False)] if isinstance(rows, pd.DataFrame) else rows
    tables = iter(rows)
    if path is None or path == Path("-"):
        if sys.stdout is None:
            raise TableError("Standard output is closed. Name a file with --out.")
        _write_text(tables, sys.stdout.buffer, ",")
        return
    with replacing(path) as file:
        match path.suffix.lower():
            case ".parquet" | ".pq":
                _write_parquet(tables, file)
            case ".xlsx":
                _write_workbook(tables, file)
            case suffix:
                # No name or time in the gzip header, so that equal results are equal files.
                packed = gzip.GzipFile("", "wb", 6, file, mtime=0) if suffix == ".gz" else nullcontext(file)
                with packed as sink:
                    _write_text(tables, sink, _delimiter(path))


def read_back(path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    """Read a file that :func:`write_table` wrote. Columns have the types in ``schema``, or else float32."""
    import pyarrow.parquet as pq

    def typed(table: pa.Table, names: dict[str, str]) -> pa.Table:
        table = table.rename_columns([names.get(name, name) for name in table.column_names])
        types = dict(zip(schema.names, schema.types, strict=True))
        return table.cast(pa.schema([(name, types.get(name, pa.float32())) for name in table.column_names]))

    if path.suffix.lower() == ".xlsx":
        from python_calamine import CalamineError

        try:
            frame = pd.read_excel(path, engine="calamine", dtype=str, na_filter=False)
        except CalamineError as error:
            raise TableError(f"Cannot read {path} as a workbook: {error}.") from error
        yield typed(pa.Table.from_pandas(frame), {})
        return
    if path.suffix.lower() in (".parquet", ".pq"):
        batches, names = pq.ParquetFile(path).iter_batches(), {}
        empty = pq.read_schema(path).empty_table()
    else:
        names = dict(zip(_inert(pa.array(schema.names)).to_pylist(), schema.names, strict=True))
        batches = pyarrow.csv.open_csv(
            pa.input_stream(path, compression="gzip" if path.suffix.lower() == ".gz" else None),
            read_options=pyarrow.csv.ReadOptions(block_size=1 << 22),
            parse_options=pyarrow.csv.ParseOptions(delimiter=_delimiter(path), newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=dict(zip(names, schema.types, strict=True))
            ),
        )
        empty = batches.schema.empty_table()
    yield typed(empty, names)  # so that a file with no rows still shows its columns
    for batch in batches:
        yield typed(pa.Table.from_batches([batch]), names)


def _delimiter(path: Path) -> str:
    return "\t" if path.name.lower().endswith((".tsv", ".tsv.gz")) else ","


def _write_text(tables: Iterator[pa.Table], sink: Any, delimiter: str) -> None:
    for index, table in enumerate(tables):
        if index == 0:
            sink.write(_as_text([pa.array([name]) for name in table.column_names], delimiter))
        sink.write(_as_text(table.columns, delimiter))
        sink.flush()


def _as_text(columns: Sequence[Any], delimiter: str) -> bytes:
    """Return lines with quotes only where needed. Arrow is much the faster, but quotes all text or none."""
    cells = [_inert(column) for column in columns]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style="none")
    with suppress(pa.ArrowInvalid):
        pyarrow.csv.write_csv(pa.table(cells, names=[""] * len(cells)), plain := io.BytesIO(), options)
        return plain.getvalue()
    for at, column in enumerate(cells):  # as in RFC 4180
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(column, '"', '""'), '"', "")
        cells[at] = pc.if_else(pc.match_substring_regex(column, f'["\r\n{delimiter}]'), quoted, column)
    lines = pc.binary_join_element_wise(*cells, delimiter, null_handling="replace")
    return "".join(f"{line}\n" for line in lines.to_pylist()).encode()


def _inert(column: Any) -> Any:
    """Return cells as text, with an apostrophe before any that a spreadsheet would run as a formula."""
    cells = column.cast(pa.string())
    if not pa.types.is_floating(column.type) and not pa.types.is_integer(column.type):
        formula = pc.match_substring_regex(cells, r"(?s)^[=+\-@\t\r].")
        risky = pc.and_not(formula, pc.match_substring_regex(cells, _PLAIN_NUMBER))
        cells = pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
    return cells


def _write_parquet(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    import pyarrow.parquet as pq

    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_workbook(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    table = pa.concat_tables(tables)
    if len(table) > _SHEET_ROWS:
        raise TableError(f"{len(table):,} rows do not fit in an Excel sheet. Write .csv or .parquet instead.")
    options = {"strings_to_formulas": False, "strings_to_urls": False}
    book = io.BytesIO()
    table.to_pandas().to_excel(book, index=False, engine="xlsxwriter", engine_kwargs={"options": options})
    file.write(book.getvalue())
