"""The labelled rows that are kept, and the frames that say where their batches lay."""

from typing import NamedTuple

import numpy as np

from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c


class Frame(NamedTuple):
    """A centre and a scale for each column."""

    centre: Array
    scale: Array

    @classmethod
    def of(cls, x: Array, otherwise: "Frame | None" = None) -> "Frame":
        """Take the rows' moments, less wild values. A column with no values keeps that of ``otherwise``."""
        empty = np.isnan(x).all(axis=0)
        x = np.where(empty, 0.0, x)
        distance = np.abs(x - np.nanmedian(x, axis=0))
        typical = np.maximum(np.quantile(np.nan_to_num(distance), 0.9, axis=0, method="lower"), 1.0)
        x = np.where(distance > c.WILD_DISTANCE * typical, np.nan, x)
        centre, scale = np.nanmean(x, axis=0), np.hypot(np.nanstd(x, axis=0), c.LEAST_SCALE)
        kept = otherwise or (0.0, 1.0)
        return cls(np.where(empty, kept[0], centre), np.where(empty, kept[1], scale))

    @classmethod
    def identity(cls, features: int) -> "Frame":
        return cls(np.zeros(features), np.ones(features))

    def into(self, x: Array) -> Array:
        return (x - self.centre) / self.scale

    def out_of(self, x: Array) -> Array:
        return self.centre + self.scale * x

    def unscaled(self) -> "Frame":
        return self._replace(scale=np.ones_like(self.scale))


class Memory(NamedTuple):
    """Labelled rows in standardised units, oldest first."""

    x: Array  # (row, feature), NaN where missing
    label: Codes  # (row,)
    batch: Codes  # (row,) positions in the three arrays below
    time: Array  # (batch,)
    centre: Array  # (batch, feature)
    scale: Array  # (batch, feature)

    @classmethod
    def empty(cls, features: int) -> "Memory":
        rows, codes = np.empty((0, features)), np.empty(0, dtype=np.int64)
        return cls(rows, codes, codes, np.empty(0), rows, rows)

    @property
    def frames(self) -> Frame:
        """The frame of each row's own batch."""
        return Frame(self.centre[self.batch], self.scale[self.batch])

    @property
    def shares(self) -> Array:
        return np.bincount(self.label) / len(self.label)

    def joined(self, x: Array, label: Codes, time: float, frame: Frame, rng: np.random.Generator) -> "Memory":
        """Add a batch's labelled rows. Past the limit, old rows go first, but never the last of a class."""
        x, label = np.vstack([self.x, x]), np.append(self.label, label)
        batch = np.append(self.batch, np.full(len(x) - len(self.x), len(self.time)))
        times = np.append(self.time, time)
        key = rng.exponential(size=len(x)) * (1 + time - times[batch])
        for code in range(label.max() + 1):
            key[np.flatnonzero(label == code)[-c.CLASS_ROWS :]] = -1.0
        kept = np.sort(np.argsort(key, kind="stable")[: max(c.MEMORY_ROWS, np.count_nonzero(key < 0))])
        used, batch = np.unique(batch[kept], return_inverse=True)
        centre, scale = np.vstack([self.centre, frame.centre]), np.vstack([self.scale, frame.scale])
        return Memory(x[kept], label[kept], batch, times[used], centre[used], scale[used])


def filled(x: Array, values: Array | None = None) -> Array:
    """Replace missing values by ``values``, or by their columns' means."""
    missing = np.isnan(x)
    if not missing.any():
        return x
    if values is None:
        values = np.nansum(x, axis=0) / np.maximum((~missing).sum(axis=0), 1)
    return np.where(missing, values, x)
