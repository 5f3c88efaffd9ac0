"""A few of the lines that a state has answered with, by which it knows its own output from any other."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .seen import digest_texts

type Marks = NDArray[np.float64]
"""For each marked line: its row, its step, the runner-up's probability, and a digest of its text."""

NO_MARKS: Marks = np.empty((0, 4))
_PER_TABLE = 8


class ForeignOutput(Exception):
    """The lines are not the state's."""


def marks_for(lines: pa.Table) -> Marks:
    """Return marks for the first line, the last, and some between."""
    return _marks(lines.take(np.unique(np.linspace(0, len(lines) - 1, _PER_TABLE).astype(np.int64))))


def _marks(lines: pa.Table) -> Marks:
    """Nothing here changes when a class is added, a formula is made inert or a spreadsheet drops digits."""
    end = lines.column_names.index("predicted") + 1
    probabilities = np.column_stack([np.zeros(len(lines)), *lines.columns[end:]])
    cells = zip(*(column.to_pylist() for column in lines.columns[2:end]), strict=True)
    texts = digest_texts(re.sub(r"_x\w{4}_|\W", "", "".join(map(str, row)))[:100] for row in cells)
    return np.column_stack([lines["row"], lines["step"], np.sort(probabilities)[:, -2], texts >> 16])


def verified(tables: Iterable[pa.Table], marks: Marks, unmarked_rows: int) -> Iterator[pa.Table]:
    """Yield ``tables``, and raise :class:`ForeignOutput` at their end if they are not the state's lines.

    Lines before row ``unmarked_rows`` were written before states kept marks, and are taken on trust.
    """
    numbers, texts, vouched = [], [], None
    for table in tables:
        rows = table["row"].to_numpy()
        if len(rows):
            marked = np.flatnonzero(np.isin(rows, marks[:, 0]))
            found, expected = _marks(table.take(marked)), marks[np.searchsorted(marks[:, 0], rows[marked])]
            numbers += np.isclose(found[:, 1:3], expected[:, 1:3], [0, 0.02], 1e-30).all(axis=1).tolist()
            texts += (found[:, 3] == expected[:, 3]).tolist()
            vouched = bool(vouched or len(marked) or rows.min() < unmarked_rows)
        yield table
    if vouched is False or not all(numbers) or (vouched is not None and sum(texts) < 0.75 * len(texts)):
        raise ForeignOutput
