"""Tables in and out. One reader and one writer serve every command.

``cells`` turns any file into text cells, ``values`` and ``times`` turn cells into numbers, labels and times,
``reader`` gives each column its role, and ``writer`` writes results.
"""

from .cells import Source
from .reader import Chunk, Columns, TableReader, open_table, read_table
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
