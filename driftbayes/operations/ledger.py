"""Fingerprints of the steps that a stream has absorbed, by which an exact repeat is known at any age."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftbayes.tables import Chunk

START = 0
"""The place of a file's first row, when there is no time column."""


class Entry(NamedTuple):
    """One absorbed step.

    Its ``place`` stands for its time. Without a time column it is the ``digest`` of the step before it in
    the same file, so that equal rows at different places in a file are different rows.
    """

    place: int
    rows: int
    digest: int
    step: int
    labels: int  # a digest of their own: rows that come again with labels are still the same rows


class Ledger:
    """The entries of one stream, by place. It costs 40 bytes a step in a checkpoint."""

    def __init__(self, entries: NDArray[np.int64] | None = None) -> None:
        self._entries: dict[int, dict[int, Entry]] = {}
        for fields in [] if entries is None else entries.tolist():
            self.record(Entry(*fields))

    def __contains__(self, place: int) -> bool:
        return place in self._entries

    def record(self, entry: Entry) -> None:
        """Add an entry, or replace the one for the same rows."""
        self._entries.setdefault(entry.place, {})[entry.digest] = entry

    def append(self, place: int, rows: Chunk, step: int) -> Entry:
        """Record the rows that have just been absorbed."""
        entry = Entry(place, len(rows), digest_rows(place, rows), step, digest_labels(rows))
        self.record(entry)
        return entry

    def find(self, place: int, rows: Chunk) -> Entry | None:
        """Return the entry that ``rows`` begin with. A file that has grown has more rows in its last step."""
        entries = self._entries.get(place, {})
        lengths = {entry.rows for entry in entries.values() if entry.rows <= len(rows)}
        for length in sorted(lengths, reverse=True):
            if entry := entries.get(digest_rows(place, rows[:length])):
                return entry
        return None

    def to_array(self) -> NDArray[np.int64]:
        """Return one row for each entry."""
        entries = [entry for by_digest in self._entries.values() for entry in by_digest.values()]
        return np.array(entries, dtype=np.int64).reshape(-1, len(Entry._fields))


def place_of(moment: float) -> int:
    """Return the place of the rows at a time."""
    return _digest(repr(moment + 0.0).encode())


def digest_rows(place: int, rows: Chunk) -> int:
    """Fingerprint values, not text, so that the same rows match in any file format."""
    numbers = rows.X if rows.times is None else np.column_stack([rows.X, rows.times])
    canonical = np.where(np.isnan(numbers), np.inf, numbers + 0.0).astype("<f8")  # one NaN, and one zero
    ids = [] if rows.ids is None else rows.ids.tolist()
    return _digest(str(place).encode() + canonical.tobytes() + "\0".join(ids).encode())


def digest_labels(rows: Chunk) -> int:
    """Fingerprint the labels."""
    return _digest(repr(rows.labels.tolist()).encode())


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)
