"""Which rows are unlike the labelled ones, and in which columns.

A value is strange if it lies well outside its column's labelled range. A row is strange if it has such a
value, or is much further from every labelled row than those are from each other. Neither assumes any
distribution, so skewed and heavy-tailed columns raise no alarm by their shape.
"""

from typing import NamedTuple

import numpy as np

from ..mixture import too_many
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from .boundary import distances
from .memory import filled

_NAMED_SHARE = 0.3  # of the worst column's blame, for another to be named beside it


class Strangeness(NamedTuple):
    """The share of a batch's rows that are strange, and the columns to blame, worst first."""

    share: float
    columns: Codes
    too_many: bool  # for stray rows

    @classmethod
    def of(cls, x: Array, known: Array) -> "Strangeness":
        """Compare the rows ``x`` with the ``known`` ones: both (row, feature), in standard units."""
        x = np.where(np.isnan(known).all(axis=0), np.nan, x)
        known = filled(known)
        x = filled(x, known.mean(axis=0))

        low, high = np.quantile(known, [1 - c.USUAL, c.USUAL], axis=0)
        margin = c.MARGIN * np.maximum(high - low, 1.0)
        unseen = (x < known.min(axis=0)) | (x > known.max(axis=0))
        outside = unseen * _degree(np.maximum(low - x, x - high) / margin)

        x = np.clip(x, low - 4 * margin, high + 4 * margin)
        known = np.clip(known, low - margin, high + margin)
        among = distances(known, known)
        np.fill_diagonal(among, among.max())
        apart = distances(x, known)
        far = _degree(apart.min(axis=1) / max(c.GAP * np.quantile(among.min(axis=1), c.USUAL), 1.0))
        squares = (x - known[apart.argmin(axis=1)]) ** 2

        blame = outside.sum(axis=0) + far @ (squares / (squares.sum(axis=1, keepdims=True) + 1e-300))
        worst = np.argsort(-blame, kind="stable")[: np.count_nonzero(blame > _NAMED_SHARE * blame.max())]
        share = float(np.maximum(far, outside[:, outside.sum(axis=0).argmax()]).mean())
        return cls(share, worst, too_many(share, len(x)))


def _degree(ratio: Array) -> Array:
    """Count a half for what is just past its limit, and one from twice the limit on."""
    return (ratio > 1) * np.minimum(ratio / 2, 1.0)


NOTHING_STRANGE = Strangeness(0.0, np.empty(0, dtype=np.int64), False)
