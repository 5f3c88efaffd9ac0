"""How well each account has predicted the rows and the labels, and the blend of answers that follows.

Rows are scored by the energy distance between them and an account's forecast of them (Székely and Rizzo,
2013). That is a proper score which needs only a sample, so it compares a Gaussian filter with a set of
remembered rows. A log density would not do: on real data it rewards the account that bends furthest, which is
often the worst classifier. With ``d`` that distance and ``h`` the log-loss on held-out rows of the first
batch::

    prior[k]  proportional to  exp(ACCOUNTS[k]) (d[k] + ROW_NOISE)^-ROW_POWER
                               (h[k] + HELD_OUT_NOISE)^-HELD_OUT_POWER

Labels are used by stacking (Yao, Vehtari, Simpson and Gelman, 2018). If account k gave the probability
``p[i, k]`` to label i before it had seen it, and that label is now worth ``r[i]``, the weights maximise::

    sum_i r[i] log sum_k weight[k] p[i, k]  +  PRIOR_LABELS sum_k prior[k] log weight[k]

Each account's answer, and then the blend, is calibrated by raising it to a power (Guo et al., 2017).
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from .boundary import distances
from .memory import thinned

BLEND = "blend"
"""The name under which the accounts' weighted mean is calibrated."""


class Caution(NamedTuple):
    """A shrinking of answers towards the classes' shares, to ``shares (p / shares)^exponent``."""

    exponent: float
    shares: Array  # (class,) of the first batch

    def __call__(self, probabilities: Array) -> Array:
        if self.exponent == 1:
            return probabilities
        shares = np.pad(self.shares, (0, probabilities.shape[1] - len(self.shares)), mode="mean")
        odds = probabilities**self.exponent * shares ** (1 - self.exponent)
        return odds / odds.sum(axis=1, keepdims=True)


NO_CAUTION = Caution(1.0, np.empty(0))


class Blend(NamedTuple):
    """How the accounts' answers become one."""

    weights: dict[str, float]
    exponents: dict[str, float]  # for accounts and for ``BLEND``; 1 if absent
    hedge: float  # the share that is spread over all classes
    caution: Caution = NO_CAUTION

    def mean(self, votes: Mapping[str, Array]) -> Array:
        """Return the weighted mean of the calibrated ``votes``, each of shape (row, class), with caution."""
        parts = [weight * self.calibrated(votes, name) for name, weight in self.weights.items()]
        return self.caution(np.sum(parts, axis=0))

    def calibrated(self, votes: Mapping[str, Array], name: str) -> Array:
        return tempered(votes[name], self.exponents.get(name, 1.0))

    def unhedged(self, votes: Mapping[str, Array]) -> Array:
        return tempered(self.mean(votes), self.exponents.get(BLEND, 1.0))

    def __call__(self, votes: Mapping[str, Array]) -> Array:
        return hedged(self.unhedged(votes), self.hedge)

    def disagreement(self, votes: Mapping[str, Array]) -> float:
        """Return the share of the weight, on average over the rows, that favours another class."""
        chosen = self.mean(votes).argmax(axis=1)
        dissent = {name: np.count_nonzero(votes[name].argmax(axis=1) != chosen) for name in self.weights}
        return float(sum(self.weights[name] * count for name, count in dissent.items()) / max(len(chosen), 1))


class Scores(NamedTuple):
    """The accounts' records."""

    held_out: dict[str, float]  # log-loss on the first batch; empty if there were no real rows to hold out
    caution: Caution  # that calibrated the blend on those rows
    distance: dict[str, float]  # from the rows, as a mean over the recent past
    rows: float  # that those means are worth
    likelihood: dict[str, Array]  # (label,) the probability that each recent label was given
    worth: Array  # (label,)
    by_exponent: dict[str, Array]  # (exponent,) the labels' log likelihood at each of ``EXPONENTS``

    @classmethod
    def none(cls) -> "Scores":
        return cls({}, NO_CAUTION, {}, 0.0, {}, np.empty(0), {})

    def with_held_out(self, votes: Mapping[str, Array], labels: Codes, rigid: bool) -> "Scores":
        """Take the accounts' answers for rows of the first batch to which they were not fitted."""
        losses = {name: -float(np.log(given(vote, labels)).mean()) for name, vote in votes.items()}
        scores = self._replace(held_out=losses)
        # A drift can only make answers worse, so held-out rows may flatten them, but never sharpen them.
        mean = scores.blend(votes, rigid).mean(votes)
        counts = np.bincount(labels, minlength=mean.shape[1]) + 0.5
        trials = [Caution(exponent, counts / counts.sum()) for exponent in c.EXPONENTS]
        log_likelihood = [np.log(given(caution(mean), labels)).sum() for caution in trials]
        exponent = float(softmax(log_likelihood + _log_prior(1.0)) @ c.EXPONENTS)
        return scores._replace(caution=trials[0]._replace(exponent=min(exponent, 1.0)))

    def with_rows(self, distance: Mapping[str, float], rows: int) -> "Scores":
        """Take the accounts' distances from a batch of so many ``rows``. Older scores fade."""
        rows = min(rows, c.FULL_BATCH)
        had = self.rows * c.ROW_MEMORY ** (rows / c.FULL_BATCH)
        mean = {
            name: (had * self.distance.get(name, value) + rows * value) / (had + rows)
            for name, value in distance.items()
        }
        kept = c.LABEL_MEMORY ** (rows / c.FULL_BATCH)
        by_exponent = {name: kept * values for name, values in self.by_exponent.items()}
        return self._replace(distance=mean, rows=had + rows, worth=kept * self.worth, by_exponent=by_exponent)

    def with_labels(self, votes: Mapping[str, Array], labels: Codes, blend: Blend) -> "Scores":
        """Take the answers that the accounts gave before they saw these ``labels``, and their ``blend``."""
        rows = thinned(np.arange(len(labels)))
        each = len(labels) / len(rows) / (1 + len(labels) / c.BATCH_LABELS)
        votes = {name: vote[rows] for name, vote in votes.items()}
        labels = labels[rows]
        likelihood = {}
        for name in votes:
            past = self.likelihood.get(name, np.zeros(len(self.worth)))
            now = given(blend.calibrated(votes, name), labels)
            likelihood[name] = np.append(past, now)[-c.STACKED_ROWS :]
        by_exponent = {
            name: self.by_exponent.get(name, 0.0) + _bounded(each * _by_exponent(vote, labels))
            for name, vote in (votes | {BLEND: blend.mean(votes)}).items()
        }
        worth = np.append(self.worth, np.full(len(labels), each))[-c.STACKED_ROWS :]
        return self._replace(likelihood=likelihood, worth=worth, by_exponent=by_exponent)

    def blend(self, accounts: Collection[str], rigid: bool) -> Blend:
        """Return the weights and the calibration of these accounts."""
        priors = c.ACCOUNTS | ({"settled": c.SETTLED_IF_RIGID} if rigid else {})
        # "boundary" joins with the first later labels, after the rows are scored. Until then it was "still".
        sources = ["still" if name == "boundary" else name for name in accounts]
        distance = np.maximum([self.distance.get(name, 0.0) for name in sources], 0.0)
        loss = np.array([self.held_out.get(name, 0.0) for name in sources])
        weights = softmax(
            np.array([priors[name] for name in accounts])
            - c.ROW_POWER * np.log(distance + c.ROW_NOISE)
            - c.HELD_OUT_POWER * np.log(loss + c.HELD_OUT_NOISE)
        )
        if len(self.worth):
            likelihood = [self.likelihood.get(name, np.zeros(len(self.worth))) for name in accounts]
            weights = stacked(np.transpose(likelihood), self.worth, weights)
        exponents = {}
        for name, log_likelihood in self.by_exponent.items():
            chances = softmax(log_likelihood + _log_prior(c.EXPONENT_PRECISION))
            exponents[name] = float(np.exp(chances @ np.log(c.EXPONENTS)))
        unchecked = c.HEDGE_LABELS / (c.HEDGE_LABELS + self.worth.sum())
        hedge = c.FLOOR + unchecked * min(c.HEDGE * weights @ distance, c.MOST_HEDGE)
        caution = self.caution._replace(exponent=float(1 - unchecked * (1 - self.caution.exponent)))
        return Blend(dict(zip(accounts, weights.tolist(), strict=True)), exponents, float(hedge), caution)


def stacked(likelihood: Array, worth: Array, prior: Array) -> Array:
    """Return the stacking weights by expectation-maximisation. ``likelihood`` has shape (label, account)."""
    weights = (prior + 1 / len(prior)) / 2
    for _ in range(c.STACKING_PASSES):
        credit = weights * ((worth / (likelihood @ weights + 1e-300)) @ likelihood) + c.PRIOR_LABELS * prior
        weights = credit / credit.sum()
    return weights


def tempered(probabilities: Array, exponent: float) -> Array:
    """Raise probabilities of shape (row, class) to a power, and normalise them."""
    if exponent == 1:
        return probabilities
    odds = (probabilities + c.LEAST_PROBABILITY / probabilities.shape[1]) ** exponent
    return odds / odds.sum(axis=1, keepdims=True)


def hedged(probabilities: Array, share: float) -> Array:
    """Spread a share of each row's probability over all classes."""
    return (1 - share) * probabilities + share / probabilities.shape[1]


def given(probabilities: Array, labels: Codes) -> Array:
    """Return the probability of each label, as it is scored."""
    return hedged(probabilities, c.SCORE_FLOOR)[np.arange(len(labels)), labels]


def jumped(votes: Mapping[str, Array], labels: Codes) -> bool:
    """Did every account predict the labels clearly worse than a guess, even if told their shares?"""
    classes = next(iter(votes.values())).shape[1]
    shares = np.bincount(labels, minlength=classes) / len(labels)
    guess = len(labels) * -np.log(classes)
    informed_guess = np.log(given(np.tile(shares, (len(labels), 1)), labels)).sum()
    for vote in votes.values():
        if np.log(given(vote, labels)).sum() > guess - c.JUMP_COST:
            return False
        informed = hedged(vote, c.SCORE_FLOOR)
        for _ in range(c.SHARE_PASSES):
            informed = informed * shares / (informed.mean(axis=0) + 1e-300)
            informed /= informed.sum(axis=1, keepdims=True)
        if np.log(given(informed, labels)).sum() > informed_guess - c.JUMP_COST:
            return False
    return True


def _by_exponent(probabilities: Array, labels: Codes) -> Array:
    return np.array([np.log(given(tempered(probabilities, power), labels)).sum() for power in c.EXPONENTS])


def _bounded(log_likelihood: Array) -> Array:
    """Shrink a batch's evidence, so that one that took every account by surprise does not outweigh many."""
    return -c.EVIDENCE_SCALE * np.log1p((log_likelihood.max() - log_likelihood) / c.EVIDENCE_SCALE)


def _log_prior(precision: float) -> Array:
    return -precision / 2 * np.log(c.EXPONENTS) ** 2


class EnergyDistance:
    """Unbiased distances from ``rows``, as a share of the mean distance between two of them."""

    def __init__(self, rows: Array) -> None:
        self._centre = np.median(rows, axis=0)
        self._reach = c.WILD_DISTANCE * max(np.quantile(np.abs(rows - self._centre), 0.9), 1.0)
        self._rows = self._tamed(rows)
        pairs = max(len(rows) * (len(rows) - 1), 1)
        self._spread = distances(self._rows, self._rows).sum() / pairs

    def __call__(self, sample: Array, weights: Array | None = None) -> float:
        sample = self._tamed(sample)
        weights = np.full(len(sample), 1 / len(sample)) if weights is None else weights / weights.sum()
        between = distances(self._rows, sample).mean(axis=0) @ weights
        within = weights @ distances(sample, sample) @ weights / (1 - weights @ weights + 1e-12)
        return float((2 * between - within - self._spread) / (self._spread + c.LEAST_SCALE))

    def _tamed(self, x: Array) -> Array:
        return np.clip(np.nan_to_num(x - self._centre), -self._reach, self._reach)
