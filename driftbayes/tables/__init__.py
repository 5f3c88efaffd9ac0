"""Tables in and out. One reader and one writer serve every command.

``cells``, ``typed`` and ``workbooks`` turn any file into ``blocks`` of cells, less its ``notes``. ``values``,
``missing``, ``times`` and ``dates`` turn cells into numbers, labels and times. ``reader`` finds the
``columns`` and gives their rows as a ``chunk`` at a time, and ``writer`` writes results.
"""

from .cells import Source
from .chunk import Chunk
from .columns import Columns
from .reader import TableReader, open_table, read_table
from .values import Notation, TableError
from .writer import check_output, prediction_frame, read_back, with_carried, write_table

__all__ = [
    "Chunk",
    "Columns",
    "Notation",
    "Source",
    "TableError",
    "TableReader",
    "check_output",
    "open_table",
    "prediction_frame",
    "read_back",
    "read_table",
    "with_carried",
    "write_table",
]
