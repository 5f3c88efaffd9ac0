"""Extremely randomised trees (Geurts, Ernst and Wehenkel, 2006), each on a random part of the rows.

A node draws some splits at random, and keeps that with the least Gini impurity, ``sum_side n (1 - sum_c
p_c^2)``. A threshold lies between two of the node's own values, so a skewed column is split where its rows
are. The trees are a function of the rows and a key alone. So a checkpoint need not hold them, which is why
they are not scikit-learn's, whose random choices may change with its version.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..mixture.moments import Codes
from ..numerics.arrays import Array
from ..numerics.counter_rng import derive_key, open_unit, random_bits
from ..numerics.threads import share_items
from . import constants as c

_LEAF = -1
_PATIENCE = 4  # columns that may be drawn for each split that is wanted, since some are constant in a node


class Tree(NamedTuple):
    """Nodes by number, with the root first."""

    column: NDArray[np.int32]  # (node,) or _LEAF
    threshold: Array  # (node,) greater values go to the second child
    missing_side: NDArray[np.int8]  # (node,) the child, 0 or 1, that takes a missing value
    first: NDArray[np.int32]  # (node,) the first child, or a leaf's first entry in ``label``
    size: NDArray[np.int32]  # (node,) a leaf's number of entries
    label: NDArray[np.int32]  # (entry,) the classes in each leaf
    share: NDArray[np.float32]  # (entry,) and their shares of it


class Forest(NamedTuple):
    """The trees, and which rows each was grown on."""

    trees: list[Tree]
    in_bag: NDArray[np.bool]  # (tree, row)
    classes: int

    @classmethod
    def grow(cls, x: Array, labels: Codes, chances: Array, key: int, splits: int, least: int = 2) -> "Forest":
        """Grow trees on rows ``x``, of shape (row, feature). A tree takes each row with its own chance, and a
        node tries so many ``splits`` if it has at ``least`` so many rows."""
        columns, classes = np.ascontiguousarray(x.T), int(labels.max()) + 1
        keys = [derive_key(key, number) for number in range(c.TREES)]
        in_bag = np.array([_bag(chances, own) for own in keys])

        def grow_tree(number: int) -> Tree:
            rows = np.flatnonzero(in_bag[number])
            return Tree(*_grow(columns, labels, rows, classes, splits, least, keys[number]))

        return cls(share_items(grow_tree, range(c.TREES), 30 * splits * int(in_bag.sum())), in_bag, classes)

    def probabilities(self, x: Array, held_out: bool = False) -> Array:
        """Return the trees' mean leaf, of shape (row, class).

        With ``held_out`` the rows are those of the fit, and each is put only to trees that were not grown on
        it.
        """
        x, everything = np.ascontiguousarray(x), np.ones(len(x), dtype=bool)
        total = np.full((len(x), self.classes), 1e-9)
        for tree, in_bag in zip(self.trees, self.in_bag, strict=True):
            _add_leaves(*tree, x, ~in_bag if held_out else everything, total)
        return total / total.sum(axis=1, keepdims=True)


@njit(cache=True, nogil=True)
def _bag(chances: Array, key: int) -> NDArray[np.bool]:
    chosen = np.empty(len(chances), dtype=np.bool_)
    for row in range(len(chances)):
        chosen[row] = open_unit(random_bits(key, row)) < chances[row]
    return chosen


@njit(cache=True, nogil=True)
def _grow(
    columns: Array, labels: Codes, rows: Codes, classes: int, splits: int, least: int, key: int
) -> tuple[np.ndarray, ...]:
    """Return the fields of a :class:`Tree`. A node's rows are a range of ``rows``, which is reordered."""
    most = 2 * len(rows) + 1
    column, first, size = np.empty(most, np.int32), np.empty(most, np.int32), np.empty(most, np.int32)
    threshold, missing_side = np.empty(most), np.empty(most, np.int8)
    label, share = np.empty(most, np.int32), np.empty(most, np.float32)
    counts, sides = np.empty(classes, np.int64), np.empty((3, classes), np.int64)
    first[0], size[0] = 0, len(rows)
    node, nodes, entries = 0, 1, 0
    while node < nodes:
        start, own = first[node], rows[first[node] : first[node] + size[node]]
        counts[:] = 0
        mixed = False
        for row in own:
            counts[labels[row]] += 1
            mixed |= labels[row] != labels[own[0]]
        column[node], threshold[node], missing_side[node] = _LEAF, 0.0, 0
        if mixed and len(own) >= least:
            found = _best_split(columns, labels, own, sides, splits, derive_key(key, node))
            column[node], threshold[node], missing_side[node] = found
        if column[node] == _LEAF:
            first[node] = entries
            for code in range(classes):
                if counts[code]:
                    label[entries], share[entries] = code, counts[code] / len(own)
                    entries += 1
            size[node] = entries - first[node]
        else:
            lower = 0
            for at in range(len(own)):
                if not _side(columns[column[node], own[at]], threshold[node], missing_side[node]):
                    own[lower], own[at] = own[at], own[lower]
                    lower += 1
            first[nodes], size[nodes] = start, lower
            first[nodes + 1], size[nodes + 1] = start + lower, len(own) - lower
            first[node] = nodes
            nodes += 2
        node += 1
    return (
        column[:nodes].copy(),
        threshold[:nodes].copy(),
        missing_side[:nodes].copy(),
        first[:nodes].copy(),
        size[:nodes].copy(),
        label[:entries].copy(),
        share[:entries].copy(),
    )


@njit(nogil=True)
def _best_split(
    columns: Array, labels: Codes, rows: Codes, sides: Codes, splits: int, key: int
) -> tuple[int, float, int]:
    """Return the column, threshold and missing side of the best of some random splits.

    ``sides`` is room for the class counts of the rows below the threshold, above it, and missing.
    """
    best = (_LEAF, 0.0, 0)
    purest = 0.0
    tried = 0
    for attempt in range(_PATIENCE * splits):
        column = int(open_unit(random_bits(key, 4 * attempt)) * len(columns))
        values = columns[column]
        one = _other_value(values, rows, open_unit(random_bits(key, 4 * attempt + 1)), np.inf)
        other = _other_value(values, rows, open_unit(random_bits(key, 4 * attempt + 2)), one)
        if np.isnan(other):
            continue
        threshold = one + open_unit(random_bits(key, 4 * attempt + 3)) * (other - one)
        sides[:] = 0
        for row in rows:
            sides[int(values[row] > threshold) + 2 * int(np.isnan(values[row])), labels[row]] += 1
        below = above = missing = 0
        for code in range(sides.shape[1]):
            below += sides[0, code]
            above += sides[1, code]
            missing += sides[2, code]
        missing_side = attempt % 2 if missing else int(above > below)
        below += missing * (1 - missing_side)
        above += missing * missing_side
        squares_below = squares_above = 0
        for code in range(sides.shape[1]):
            sides[missing_side, code] += sides[2, code]
            squares_below += sides[0, code] ** 2
            squares_above += sides[1, code] ** 2
        purity = squares_below / max(below, 1) + squares_above / max(above, 1)
        if min(below, above) > 0 and purity > purest:
            best = (column, threshold, missing_side)
            purest = purity
        tried += 1
        if tried == splits:
            break
    return best


@njit(nogil=True)
def _other_value(values: Array, rows: Codes, position: float, unwanted: float) -> float:
    """Return the first value, from this relative position on, that is not missing or ``unwanted``; or NaN."""
    start = int(position * len(rows))
    for at in range(start - len(rows), start):
        if values[rows[at]] < unwanted or values[rows[at]] > unwanted:
            return values[rows[at]]
    return np.nan


@njit(nogil=True, inline="always")
def _side(value: float, threshold: float, missing_side: int) -> int:
    return int(missing_side) if np.isnan(value) else int(value > threshold)


@njit(cache=True, nogil=True)
def _add_leaves(
    column: Codes,
    threshold: Array,
    missing_side: Codes,
    first: Codes,
    size: Codes,
    label: Codes,
    share: Array,
    x: Array,
    wanted: NDArray[np.bool],
    total: Array,
) -> None:
    for row in range(len(x)):
        if wanted[row]:
            node = 0
            while column[node] != _LEAF:
                node = first[node] + _side(x[row, column[node]], threshold[node], missing_side[node])
            for entry in range(first[node], first[node] + size[node]):
                total[row, label[entry]] += share[entry]
