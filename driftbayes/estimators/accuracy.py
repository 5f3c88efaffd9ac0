"""The accuracy to expect at each step: the classifier's confidence, corrected by the labels that arrive.

A *correction* ``g`` lies between -1 and 1. Below zero, that share of the answers that should be right are
wrong, as when tracks have swapped. Above it, that share of those that should be wrong are right. Each label
is a Bernoulli trial at its own row's corrected confidence, so labels on the hard rows that ``query`` names do
not drag the estimate down. The posterior is kept on a grid, and returns towards its prior as time passes.

Two things are added. Held-out rows of the first batch anchor the confidence: the share by which it was too
high there is taken off. And the interval allows for swings, with a variance that adds the mean square of its
own past errors to the square of any *doubt* that the classifier has about rows that no label has checked.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

_POINTS = 401
_SCALES = (0.055, 0.25)  # of the prior's exponential tails, below zero and above it
_ANYTHING = 0.025  # the prior chance of any correction at all
_MEMORY = 0.6  # the chance that the correction outlasts a batch,
_FULL_BATCH = 100  # if it has this many rows; a smaller one wears it less
_LABEL_ERROR = 1e-3
_LEVELS = (0.05, 0.5, 0.95)
_Z = float(ndtri(_LEVELS[-1]))
_FALL = 0.1  # below the first batch's accuracy, that earns a warning
_RECENT_ROWS = 30  # smaller batches are averaged over about so many rows before they can earn one
_CHECK_LABELS = 10  # so many labels are half a check of a batch's accuracy
_PRIOR_CHECKS = 1.5  # that are taken to have shown no swing
_SWING_MEMORY = 0.9  # the share of past checks that outlasts a new one, or a full batch with no labels
_TRIAL_VARIANCE = 0.25  # of one label's outcome, at most
_RISE = 0.5  # a doubt leaves this much as much room above the estimate as below it

type Vector = NDArray[np.float64]


class Audit(NamedTuple):
    """What is known about the classifier's accuracy after a step."""

    first: float  # the confidence in the first batch
    recent: float  # the expected accuracy of the latest rows
    belief: Vector | None = None  # over corrections, evenly spaced from -1 to 1; None is the prior
    excess: float = 0.0  # the share of the confidence that held-out rows did not bear out
    swing: float = 0.0  # the mean square of past errors, less that of the labels' own noise
    checks: float = 0.0  # the batches that this mean is worth

    @classmethod
    def anchored(cls, claimed: Vector, right: NDArray[np.bool]) -> "Audit":
        """Start from answers for held-out rows. An excess of confidence counts as far as it is clear."""
        confidence, error = float(claimed.mean()), float(np.mean(claimed - right))
        noise = float(np.var(claimed - right)) / len(right) + 1e-12
        excess = max(error, 0.0) * error**2 / (error**2 + noise)
        return cls(confidence - excess, confidence - excess, excess=excess / confidence)

    def after(
        self,
        confidence: float,
        rows: int,
        claimed: Vector,
        right: NDArray[np.bool],
        doubt: float = 0.0,
        least_doubt: float = 0.0,
    ) -> tuple["Audit", dict[str, float]]:
        """Return the audit after a batch, and its entries for ``health_``.

        ``confidence`` is the mean over the batch's ``rows``. ``claimed`` is that of each labelled one, and
        ``right`` says whether its answer was. ``doubt`` is a standard deviation of accuracy, which
        recent checks by labels reduce, but not below ``least_doubt``.
        """
        belief, quantiles, swing, checks = self.belief, _PRIOR_QUANTILES, self.swing, self.checks
        confidence *= 1 - self.excess
        if belief is not None or len(right):
            belief = _faded(belief, rows)
            if len(right):
                claimed = (1 - self.excess) * claimed
                swing, checks = self._swing_after(_corrected(claimed.mean(), _quantiles(belief)[1]), right)
                belief = _updated(belief, claimed, right)
            quantiles = _quantiles(belief)
        low, expected, high = (_corrected(confidence, correction) for correction in quantiles)
        noise = expected * (1 - expected) / max(rows, 1)
        if not len(right):
            checks *= _SWING_MEMORY ** min(rows / _FULL_BATCH, 1)
        doubt = max(doubt / (1 + checks), least_doubt)
        # The step's own labels leave less room for a swing.
        fall, rise = (
            variance / (1 + len(right) * variance / _TRIAL_VARIANCE)
            for variance in (max(swing, 0.0) + doubt**2, max(swing, 0.0) + (_RISE * doubt) ** 2)
        )
        recent = self.recent + min(rows / _RECENT_ROWS, 1) * (expected - self.recent) if rows else self.recent
        excess = self.excess / (1 + len(right) / _FULL_BATCH)
        return Audit(self.first, recent, belief, excess, swing, checks), {
            "expected_accuracy": expected,
            "accuracy_low": max(expected - ((expected - low) ** 2 + _Z**2 * (noise + fall)) ** 0.5, 0.0),
            "accuracy_high": min(expected + ((high - expected) ** 2 + _Z**2 * (noise + rise)) ** 0.5, 1.0),
            "label_accuracy": float(right.mean()) if len(right) else np.nan,
            "accuracy_fell": bool(recent < self.first - _FALL),
        }

    def _swing_after(self, forecast: float, right: NDArray[np.bool]) -> tuple[float, float]:
        """Add the error of a ``forecast`` of the labels' accuracy, weighted by their number."""
        worth = len(right) / (len(right) + _CHECK_LABELS)
        square = (right.mean() - forecast) ** 2 - forecast * (1 - forecast) / len(right)
        checks = self.checks * _SWING_MEMORY**worth + worth
        return float(self.swing + worth / (checks + _PRIOR_CHECKS) * (square - self.swing)), checks


def _corrected(confidence: float, correction: float) -> float:
    return confidence + correction * (confidence if correction < 0 else 1 - confidence)


def _prior(points: int) -> Vector:
    grid = np.linspace(-1, 1, points)
    below, above = np.exp(grid / _SCALES[0]) * (grid <= 0), np.exp(-grid / _SCALES[1]) * (grid >= 0)
    return (1 - _ANYTHING) / 2 * (below / below.sum() + above / above.sum()) + _ANYTHING / points


def _quantiles(belief: Vector) -> list[float]:
    at = np.searchsorted(belief.cumsum(), _LEVELS)
    return (2 * at / (len(belief) - 1) - 1).tolist()


def _faded(belief: Vector | None, rows: int) -> Vector:
    prior = _prior(_POINTS if belief is None else len(belief))
    kept = _MEMORY ** min(rows / _FULL_BATCH, 1)
    return prior if belief is None else kept * belief + (1 - kept) * prior


def _updated(belief: Vector, claimed: Vector, right: NDArray[np.bool]) -> Vector:
    log_belief = np.log(belief + 1e-300)
    # Rows with the same confidence, to a thousandth, and the same outcome are one term.
    terms, counts = np.unique(np.round(claimed, 3) + 2 * right, return_counts=True)
    confidence, grid = terms % 2, np.linspace(-1, 1, len(belief))[:, None]
    chance = confidence + grid * np.where(grid < 0, confidence, 1 - confidence)
    log_belief += np.log(np.where(terms >= 2, chance, 1 - chance) + _LABEL_ERROR) @ counts
    belief = np.exp(log_belief - log_belief.max())
    return belief / belief.sum()


_PRIOR_QUANTILES = _quantiles(_prior(_POINTS))
