"""The accounts that start afresh from the remembered rows at every batch, so that they cannot wander off."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from .. import mixture
from ..mixture import Hypothesis, Pins
from ..numerics.arrays import Array
from . import constants as c
from .boundary import Boundary
from .memory import Frame, Memory, filled

# The boundary that each account uses, and so the frames in which it sees the remembered rows.
BOUNDARY_OF = {
    "shifted": "shifted",
    "rescaled": "rescaled",
    "rebalanced": "rescaled",
    "shares": "still",
    "still": "still",
    "boundary": "boundary",
}
UNMOVED = ("shares", "still", "boundary")


class Alignment(NamedTuple):
    """What the accounts make of the latest rows."""

    frame: Frame  # the rows' own
    rebalanced: Frame  # the frame that the rows would have at the remembered shares
    rebalanced_shares: Array
    shares: Array  # if nothing else has changed
    settled: Hypothesis | None  # in the units of ``frame``

    @classmethod
    def at(cls, frame: Frame, memory: Memory) -> "Alignment":
        """Return the alignment of rows that are taken to have the remembered shares."""
        return cls(frame, frame, memory.shares, memory.shares, None)

    def frame_of(self, account: str) -> Frame:
        if account in UNMOVED:
            return Frame.identity(len(self.frame.centre))
        return {"shifted": self.frame.unscaled(), "rebalanced": self.rebalanced}.get(account, self.frame)


def remembered(memory: Memory, account: str) -> Array:
    """Return the remembered rows as an account sees them."""
    if account in UNMOVED:
        return memory.x
    return (memory.frames.unscaled() if account == "shifted" else memory.frames).into(memory.x)


def fit_boundaries(memory: Memory, accounts: Collection[str], time: float) -> dict[str, Boundary]:
    ages = time - memory.time[memory.batch]
    return {
        name: Boundary.fit(remembered(memory, name), memory.label, ages if name == "boundary" else None)
        for name in dict.fromkeys(BOUNDARY_OF[account] for account in accounts if account in BOUNDARY_OF)
    }


def answers(
    accounts: Collection[str],
    memory: Memory,
    boundaries: Mapping[str, Boundary],
    alignment: Alignment,
    x: Array,
) -> dict[str, Array]:
    """Return the accounts' probabilities for the rows ``x``, each of shape (row, class)."""

    @cache
    def answer(account: str) -> Array:
        if account == "shares":
            return _reweighted(answer("still"), alignment.shares / memory.shares)
        moved = alignment.frame_of(account).into(x)
        if account == "settled":
            assert alignment.settled is not None
            return mixture.answers(alignment.settled, moved, 0.0)
        return boundaries[BOUNDARY_OF[account]].probabilities(remembered(memory, account), moved)

    return {account: answer(account) for account in accounts}


def forecast(account: str, memory: Memory, alignment: Alignment) -> tuple[Array, Array]:
    """Return the rows that an account expects, and their weights: the latest remembered ones, moved."""
    shares = {"shares": alignment.shares, "rebalanced": alignment.rebalanced_shares}.get(
        account, memory.shares
    )
    rows, label = thinned(remembered(memory, account)), thinned(memory.label)
    return alignment.frame_of(account).out_of(filled(rows)), (shares / memory.shares)[label]


def align(
    accounts: Collection[str], memory: Memory, boundaries: Mapping[str, Boundary], frame: Frame, x: Array
) -> tuple[Alignment, list[Array]]:
    """Fit the accounts' shares and frames to the rows ``x``, whose own frame is ``frame``.

    Also returns the answers that were found on the way, as first guesses for :func:`settle`.
    """
    alignment, old = Alignment.at(frame, memory), memory.shares
    found = answers(
        [name for name in ("still", "rescaled") if name in accounts], memory, boundaries, alignment, x
    )
    if "shares" in accounts:
        shares = old
        for _ in range(c.SHARE_PASSES):
            shares = _shares(_reweighted(found["still"], shares / old), old)
        alignment = alignment._replace(shares=shares)
    rows = np.clip(filled(remembered(memory, "rescaled")), -c.WILD_DISTANCE, c.WILD_DISTANCE)
    for attempt in range(c.REBALANCING_PASSES if "rebalanced" in accounts else 0):
        if attempt:
            found |= answers(["rebalanced"], memory, boundaries, alignment, x)
        shares = _shares(found.get("rebalanced", found["rescaled"]), old)
        weights = (shares / old)[memory.label] / len(rows)
        mean = weights @ rows
        scale = frame.scale / np.sqrt(weights @ (rows - mean) ** 2 + c.LEAST_SCALE**2)
        alignment = alignment._replace(
            rebalanced=Frame(frame.centre - mean * scale, scale), rebalanced_shares=shares
        )
    return alignment, list(found.values())


def settle(memory: Memory, frame: Frame, pins: Pins, x: Array, guesses: Array) -> Hypothesis:
    """Fit Gaussian classes to the remembered rows and to ``x``, each in its own frame, by self-training.

    ``guesses`` are the first answers for ``x``. Its rows together count as much as the remembered ones.
    """
    x, known = frame.into(x), np.eye(guesses.shape[1])[memory.label]
    tame = ~(np.abs(x) > c.WILD_DISTANCE).any(axis=1)
    x, guesses = x[tame], guesses[tame]
    rows = np.vstack([np.clip(remembered(memory, "settled"), -c.WILD_DISTANCE, c.WILD_DISTANCE), x])
    shape = mixture.shape_of(pins, "pooled", np.inf, c.RIDGE)
    worth = max(len(x), c.FRAME_ROWS) / len(known)
    for _ in range(c.SETTLING_PASSES):
        settled = mixture.fit_groups(rows, np.vstack([worth * known, guesses]), shape)
        guesses = mixture.answers(settled, x, 0.0)
    return settled


def thinned[Rows: np.ndarray](rows: Rows) -> Rows:
    """Return at most ``SCORED_ROWS`` of the rows, spread evenly with no period that labels could share."""
    if len(rows) <= c.SCORED_ROWS:
        return rows
    golden = (np.arange(c.SCORED_ROWS) * (1 + 5**0.5) / 2) % 1
    return rows[((np.arange(c.SCORED_ROWS) + golden) * len(rows) / c.SCORED_ROWS).astype(int)]


def _reweighted(probabilities: Array, ratios: Array) -> Array:
    odds = probabilities * ratios
    return odds / odds.sum(axis=1, keepdims=True)


def _shares(probabilities: Array, prior: Array) -> Array:
    return (probabilities.sum(axis=0) + c.SHARE_PRIOR_ROWS * prior) / (
        len(probabilities) + c.SHARE_PRIOR_ROWS
    )
