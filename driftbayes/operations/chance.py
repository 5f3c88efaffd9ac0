"""To how many digits numbers are written, and how likely two rows are to agree in them by accident."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

type Table = NDArray[np.float64]

BY_CHANCE = 1e-5  # an agreement that is less probable than this is no accident
NEARLY_ALL = 0.9  # leaves room for the odd cell that was corrected by hand
_MOST_DIGITS = 12  # the rest of a double changes when a spreadsheet saves it


def last_digits(values: Table) -> Table:
    """Return the unit of each cell's last digit. Its column tells whether ``2.5`` stands for ``2.500``."""
    sizes = np.where(np.abs(values) > 1e-280, np.abs(values), 1.0)  # 0 and NaN count as whole numbers
    leading = np.floor(np.log10(sizes))
    digits = np.full(values.shape, _MOST_DIGITS)
    for count in range(_MOST_DIGITS - 1, 0, -1):
        scaled = sizes / 10 ** (leading - count + 1)
        digits[np.isclose(scaled, scaled.round(), rtol=1e-14, atol=0)] = count
    own = leading - digits + 1
    by_decimals = np.quantile(own, 1 - NEARLY_ALL, axis=0, method="lower")
    by_significant_digits = leading + 1 - np.quantile(digits, NEARLY_ALL, axis=0, method="higher")
    return 10 ** np.minimum(own, np.maximum(by_decimals, by_significant_digits))


def agree(one: Table, other: Table, *units: Table) -> NDArray[np.bool_]:
    """Return where one cell could be the other, rounded or with digits cut off, given their last digits."""
    close = np.abs(one - other) < np.maximum(*units) - np.minimum(*units) / 2
    return close | (np.isnan(one) & np.isnan(other))


def improbable(hits: int, trials: int, chance: float, tries: int = 1) -> bool:
    """Whether so many ``hits`` are no accident, although there have been ``tries`` at getting them."""
    return bool(hits and tries * bdtrc(hits - 1, trials, chance) < BY_CHANCE)


def collisions(*sides: NDArray[Any]) -> float:
    """Return the chance that two entries of a side are equal, for the side in which that is greatest."""
    counts = [np.unique(side, return_counts=True)[1] for side in sides]
    return max(float(one @ (one - 1)) / max(float(one.sum() * (one.sum() - 1)), 1.0) for one in counts)


def accident_rates(rows: Table, units: Table) -> Table:
    """Return, for each column, the chance that a value agrees with a given one by accident.

    A value that has moved by ``n`` units since the row before could as well have been any of ``n + 1``.
    """
    moves = np.abs(np.diff(np.nan_to_num(rows), axis=0)) / np.median(units, axis=0)
    by_moves = np.exp(-np.log1p(moves).sum(axis=0) / max(len(moves), 1))
    return np.maximum(by_moves, [collisions(column) for column in rows.T])
