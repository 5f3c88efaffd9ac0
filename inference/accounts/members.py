"""The accounts that start afresh from the remembered rows at every batch, so that they cannot wander off."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from .. import mixture
from ..mixture import Hypothesis, Pins
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from .boundary import Boundary
from .memory import Frame, Memory, filled, thinned

# The boundary that each account uses. "rescaled" sees each remembered row in the frame of its own batch.
BOUNDARY_OF = {"rescaled": "rescaled", "shares": "still", "still": "still", "boundary": "boundary"}


class Reading(NamedTuple):
    """How an account reads the latest rows: it puts them into a frame, asks a boundary, and reweights."""

    boundary: str
    frame: Frame
    ratios: Array  # (class,) the shares that it answers with, over those of the boundary's rows
    forecast_ratios: Array | None = None  # the same for the shares that it expects, if they differ

    def answer(self, boundaries: Mapping[str, Boundary], x: Array) -> Array:
        """Return probabilities of shape (row, class)."""
        return reweighted(boundaries[self.boundary].probabilities(self.frame.into(x)), self.ratios)

    def forecast(self, boundaries: Mapping[str, Boundary], labels: Codes) -> tuple[Array, Array]:
        """Return the rows that it expects, and their weights. ``labels`` are those of the boundary's rows."""
        rows = filled(thinned(boundaries[self.boundary].rows))
        ratios = self.ratios if self.forecast_ratios is None else self.forecast_ratios
        return self.frame.out_of(rows), ratios[thinned(labels)]


def fit_boundaries(memory: Memory, accounts: Collection[str], time: float) -> dict[str, Boundary]:
    ages = time - memory.time[memory.batch]
    return {
        name: Boundary.fit(
            memory.frames.into(memory.x) if name == "rescaled" else memory.x,
            memory.label,
            ages if name == "boundary" else None,
        )
        for name in dict.fromkeys(BOUNDARY_OF[account] for account in accounts if account in BOUNDARY_OF)
    }


def fit_filter(name: str, pins: Pins, x: Array, labels: Codes) -> Hypothesis:
    """Start one of the ``FILTERS`` from labelled rows."""
    covariance, scales = c.FILTERS[name]
    return mixture.fit_classes(
        x, labels, mixture.shape_of(pins, covariance, c.TAIL_DF, c.RIDGE), scales, pins
    )


def read(
    accounts: Collection[str],
    memory: Memory,
    boundaries: Mapping[str, Boundary],
    frame: Frame,
    x: Array,
    free_shares: bool,
) -> tuple[dict[str, Reading], list[Array]]:
    """Fit the accounts' shares and frames to the rows ``x``, whose own frame is ``frame``.

    Also returns the answers that were found on the way, as first guesses for :func:`settle`.
    """
    usual, kept, unmoved = memory.shares, memory.kept_shares, Frame.identity(x.shape[1])
    readings = {
        name: Reading(name, frame if name == "rescaled" else unmoved, usual / kept) for name in boundaries
    }
    found = {name: readings[name].answer(boundaries, x) for name in ("still", "rescaled") if name in accounts}
    guesses = list(found.values())
    if "shares" in accounts:
        shares = usual
        for _ in range(c.SHARE_PASSES):
            shares = _shares(reweighted(found["still"], shares / usual), usual)
        readings["shares"] = Reading("still", unmoved, shares / kept)
    if "rescaled" in accounts and free_shares:
        # New shares move a batch's mean and scale. Take the frame that it would have at the usual ones.
        rows = np.clip(filled(boundaries["rescaled"].rows), -c.WILD_DISTANCE, c.WILD_DISTANCE)
        answer = found["rescaled"]
        for _ in range(c.REBALANCING_PASSES):
            ratios = _shares(answer, usual) / kept
            weights = ratios[memory.label] / len(rows)
            mean = weights @ rows
            scale = frame.scale / np.sqrt(weights @ (rows - mean) ** 2 + c.LEAST_SCALE**2)
            reading = Reading("rescaled", Frame(frame.centre - mean * scale, scale), usual / kept)
            answer = reading.answer(boundaries, x)
        readings["rescaled"] = reading._replace(forecast_ratios=ratios)
        guesses.append(answer)
    return readings, guesses


def settle(memory: Memory, frame: Frame, pins: Pins, x: Array, guesses: Array) -> Hypothesis:
    """Fit Gaussian classes to the remembered rows and to ``x``, each in its own frame, by self-training.

    ``guesses`` are the first answers for ``x``. Its rows together count as much as the remembered ones.
    """
    x = frame.into(x)
    known = np.diag(memory.ratios)[memory.label]
    tame = ~(np.abs(x) > c.WILD_DISTANCE).any(axis=1)
    x, guesses = x[tame], guesses[tame]
    rows = np.vstack([np.clip(memory.frames.into(memory.x), -c.WILD_DISTANCE, c.WILD_DISTANCE), x])
    shape = mixture.shape_of(pins, "pooled", np.inf, c.RIDGE)
    worth = max(len(x), c.FRAME_ROWS) / len(known)
    for _ in range(c.SETTLING_PASSES):
        settled = mixture.fit_groups(rows, np.vstack([worth * known, guesses]), shape)
        guesses = mixture.answers(settled, x, 0.0)
    return settled


def reweighted(probabilities: Array, ratios: Array) -> Array:
    """Return the probabilities, of shape (row, class), after each class's share has changed by its ratio."""
    odds = probabilities * ratios
    return odds / odds.sum(axis=1, keepdims=True)


def _shares(probabilities: Array, prior: Array) -> Array:
    return (probabilities.sum(axis=0) + c.SHARE_PRIOR_ROWS * prior) / (
        len(probabilities) + c.SHARE_PRIOR_ROWS
    )
