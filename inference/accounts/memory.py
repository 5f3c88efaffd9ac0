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


class Memory(NamedTuple):
    """Labelled rows, oldest first."""

    x: Array  # (row, feature), NaN where missing
    label: Codes  # (row,)
    worth: Array  # (row,) below 1 for one that was kept because its class is rare
    batch: Codes  # (row,) positions in the three arrays below
    time: Array  # (batch,)
    centre: Array  # (batch, feature)
    scale: Array  # (batch, feature)

    @classmethod
    def empty(cls, features: int) -> "Memory":
        rows, codes = np.empty((0, features)), np.empty(0, dtype=np.int64)
        return cls(rows, codes, np.empty(0), codes, np.empty(0), rows, rows)

    @property
    def frames(self) -> Frame:
        """The frame of each row's own batch."""
        return Frame(self.centre[self.batch], self.scale[self.batch])

    @property
    def kept_shares(self) -> Array:
        """Each class's share of the remembered rows."""
        return np.bincount(self.label) / len(self.label)

    @property
    def shares(self) -> Array:
        """The shares that the classes would have, had no rows been kept for being rare."""
        least = np.minimum(np.bincount(self.label), c.LEAST_CLASS_WORTH)
        totals = np.maximum(np.bincount(self.label, self.worth), least)
        return totals / totals.sum()

    @property
    def ratios(self) -> Array:
        """The factors that correct the probabilities of a classifier that is fitted to these rows."""
        return self.shares / self.kept_shares

    def joined(
        self,
        x: Array,
        label: Codes,
        time: float,
        frame: Frame,
        rng: np.random.Generator,
        most: int = c.MEMORY_ROWS,
    ) -> "Memory":
        """Add a batch's labelled rows, and keep the ``most`` that have the smallest random keys.

        Keys are exponential, with a mean of one plus the row's age, so old rows go first. A rare class has
        a higher threshold, and its rows' worth falls by the ratio of their chances under the two.
        """
        worth = np.append(self.worth, np.ones(len(x)))
        batch = np.append(self.batch, np.full(len(x), len(self.time)))
        x, label, times = np.vstack([self.x, x]), np.append(self.label, label), np.append(self.time, time)
        kept = np.arange(len(x))
        if len(x) > most:
            mean_key = 1 + time - times[batch]
            key = rng.exponential(size=len(x)) * mean_key
            common, own = _thresholds(key, label, most)
            worth *= np.expm1(-common / mean_key) / np.expm1(-own[label] / mean_key)
            kept = kept[key < own[label]]
        used, batch = np.unique(batch[kept], return_inverse=True)
        centre, scale = np.vstack([self.centre, frame.centre]), np.vstack([self.scale, frame.scale])
        return Memory(x[kept], label[kept], worth[kept], batch, times[used], centre[used], scale[used])


def _thresholds(key: Array, label: Codes, most: int) -> tuple[float, Array]:
    """Return the common threshold that keeps ``most`` keys, and each class's, which keeps its reserve too."""
    classes = label.max() + 1
    reserve = max(int(c.RESERVED_SHARE * most / classes), c.CLASS_ROWS)
    own = np.full(classes, np.inf)
    for code in np.flatnonzero(np.bincount(label) > reserve):
        own[code] = np.partition(key[label == code], reserve)[reserve]
    others = np.append(np.sort(key[key >= own[label]]), np.inf)
    common = float(others[max(most - int(np.count_nonzero(key < own[label])), 0)])
    return common, np.maximum(own, common)


def thinned[Rows: np.ndarray](rows: Rows, most: int = c.SCORED_ROWS) -> Rows:
    """Return at ``most`` so many of the rows, spread evenly with no period that labels could share."""
    if len(rows) <= most:
        return rows
    golden = (np.arange(most) * (1 + 5**0.5) / 2) % 1
    return rows[((np.arange(most) + golden) * len(rows) / most).astype(int)]


def filled(x: Array, values: Array | None = None) -> Array:
    """Replace missing values by ``values``, or by their columns' means."""
    missing = np.isnan(x)
    if not missing.any():
        return x
    if values is None:
        values = np.nansum(x, axis=0) / np.maximum((~missing).sum(axis=0), 1)
    return np.where(missing, values, x)
