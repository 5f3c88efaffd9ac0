"""The rows that a stream has absorbed, one by one: a key for each, and more for the recent ones."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftbayes.tables import Chunk

type Keys = NDArray[np.int64]
type Rows = NDArray[Any]
"""A structured array; see :func:`row_type`."""

KEPT_FEATURES = 8
_PADDED = re.compile(r"^0*(\d+?)(\.0+)?$", re.ASCII)


def row_type(features: int) -> np.dtype[Any]:
    """Return what is kept of a recent row. ``id`` and ``label`` are 0 where it had none."""
    digests = [(name, np.int64) for name in ("step", "position", "id", "label", "content")]
    values = ("values", np.float64, (min(features, KEPT_FEATURES),))
    return np.dtype([*digests, ("moment", np.float64), ("time", np.float64), values])


def describe(rows: Chunk, by_id: bool) -> Rows:
    """Return ``rows`` in the form in which they are compared and kept."""
    described = np.zeros(len(rows), row_type(rows.X.shape[1]))
    described["content"], described["values"] = digest_numbers(rows.X), rows.X[:, :KEPT_FEATURES]
    described["label"] = label_keys(rows.labels)
    if rows.times is not None:
        described["time"] = rows.times
    if rows.ids is not None and by_id:
        described["id"] = id_keys(rows.ids)
    return described


def digest_numbers(X: NDArray[np.float64]) -> Keys:
    """Return a digest of each row of numbers, by the mixing function of SplitMix64."""
    bits: Any = np.where(np.isnan(X), np.inf, X + 0.0).view(np.uint64)  # one NaN, and one zero
    bits = bits + np.arange(1, X.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits.sum(axis=1, dtype=np.uint64).view(np.int64)


def digest_texts(texts: Iterable[str]) -> Keys:
    """Return a digest of each text, and 0 for an empty one."""
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() if text else bytes(8) for text in texts)
    return np.frombuffer(b"".join(digests), "<i8")


def id_keys(ids: Iterable[str]) -> Keys:
    """Digest identifiers, whatever a spreadsheet does to them: ``007``, ``7.0`` and ``'7`` are all 7."""
    return digest_texts(_PADDED.sub(r"\1", one.lstrip("'")) for one in ids)


def label_keys(labels: NDArray[np.object_]) -> Keys:
    """Digest labels."""
    keys, given = np.zeros(len(labels), dtype=np.int64), np.not_equal(labels, None)  # type: ignore[call-overload]
    keys[given] = digest_texts(map(str, labels[given]))
    return keys


def keys_of(rows: Rows) -> Keys:
    """Return what each row is known by for good: its identifier, or else its time and content."""
    return np.where(rows["id"] != 0, rows["id"], rows["content"] ^ digest_numbers(rows["time"][:, None]))


class Seen:
    """What earlier runs absorbed. The rows of this run are added, but only count from the next.

    Attributes
    ----------
    recent : structured ndarray
        In the order of absorption: all steps that can still take labels, and at least ``least_rows`` rows.
    """

    def __init__(self, keys: Keys | None = None, recent: Rows | None = None) -> None:
        self._keys = np.empty(0, dtype=np.int64) if keys is None else keys
        self.recent = np.empty(0, row_type(0)) if recent is None else recent
        self._new_keys: list[Keys] = []
        self._new_steps: deque[Rows] = deque()
        self._new_rows, self._window, self.least_rows = 0, 0, 10_000

    def add(self, rows: Rows, step: int, label_window: int) -> None:
        """Record a step that has just been absorbed."""
        rows["step"], rows["position"] = step, np.arange(len(rows))
        self._new_keys.append(keys_of(rows))
        self._new_steps.append(rows)
        self._new_rows, self._window = self._new_rows + len(rows), label_window
        steps = self._new_steps
        while len(steps) > label_window + 1 and self._new_rows - len(steps[0]) > self.least_rows:
            self._new_rows -= len(steps.popleft())

    def count(self, keys: Keys) -> NDArray[np.int64]:
        """Return how many rows have had each key."""
        return np.searchsorted(self._sorted, keys, "right") - np.searchsorted(self._sorted, keys, "left")

    @cached_property
    def repeated_share(self) -> float:
        """The share of rows whose key an earlier row had, and at least that of one row."""
        return max(self._repeats, 1) / max(len(self._sorted), 1)

    @cached_property
    def ids_are_unique(self) -> bool:
        """Whether identifiers have each stood for one row, but for the odd slip."""
        return self._repeats <= 0.01 * len(self._sorted)

    def to_arrays(self) -> tuple[Keys, Rows]:
        """Return the arguments from which the next run starts."""
        keys = np.concatenate([self._keys, *self._new_keys])
        self._new_keys = [keys[len(self._keys) :]]  # so that they are not held twice
        if not self._new_steps:
            return keys, self.recent
        parts = [self.recent, *self._new_steps]
        rows = np.frombuffer(b"".join(one.tobytes() for one in parts), parts[-1].dtype)  # concatenate is slow
        first = min(rows["step"][-1] - self._window, rows["step"][-min(self.least_rows, len(rows))])
        return keys, rows[rows["step"] >= first]

    @cached_property
    def _sorted(self) -> Keys:
        return np.sort(self._keys)

    @cached_property
    def _repeats(self) -> int:
        return int(np.count_nonzero(np.diff(self._sorted) == 0))
