"""Which features matter, and how much: a search that alternates proposing, optimising and pruning.

Optimising a thousand length scales at once overfits, so features must earn their place:

1. Those whose class means differ beyond doubt are kept. Redundant ones share the weight.
2. Score tests on the residuals propose others, alone, in pairs and, where few enough, in threes.
3. The hyperparameters move to their posterior mode.
4. A proposal stays only if it raises the log evidence by more than the log prior odds against it.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from driftbayes.models import kernels

from ..numerics.arrays import Array
from . import screening
from .covariance import Covariance, Hyperparameters
from .evidence import Evidence, Labels, maximise
from .laplace import exact_mode

type Columns = NDArray[np.int64]

FEW_FEATURES = 20
"""Up to this many all start in the model, where the optimiser can find interactions of any order."""
_MOST_FEATURES = 1000
_PROPOSALS = 10
_ROUNDS = 8
_SCREENED_ROWS = 2000
_INDUCING_POINTS = 150
_ROUGH, _FINE = 0.3, 0.03
"""Tolerances in log density: while searching, and at the end."""


def learn_hyperparameters(
    form: kernels.KernelForm, X: Array, labels: Labels, ard: bool, rng: np.random.Generator
) -> Hyperparameters:
    """Choose features, and return the posterior mode of the hyperparameters given that choice.

    Parameters
    ----------
    form : KernelForm
    X : ndarray of shape (n_rows, n_features)
    labels : Labels
    ard : bool
        If false, every feature that varies is kept, and all share one relevance.
    rng : numpy.random.Generator
    """
    problem = Problem(form, X, labels, rng)
    return problem.or_shared(problem.choose_features()[0]) if ard else problem.share_relevance()


class Problem:
    """Labelled rows and a kernel, with the evidence on as many of the rows as is affordable.

    Parameters
    ----------
    form : KernelForm
    X : ndarray of shape (n_rows, n_features)
    labels : Labels
    rng : numpy.random.Generator
    rough : bool
        Stop short of the exact mode, as a fold of a cross-validation may.
    """

    def __init__(
        self,
        form: kernels.KernelForm,
        X: Array,
        labels: Labels,
        rng: np.random.Generator,
        rough: bool = False,
    ) -> None:
        self._covariance, self._X, self._labels, self._rough = Covariance.of(form), X, labels, rough
        self._prior = kernels.Hyperprior.scaled_to(form, X)
        self._order = labels.shuffled_rows(rng)
        self._usable = np.flatnonzero((np.ptp(X, axis=0) > 0) & (form.sensitivity > 0))
        exact_rows, inducing_rows = _row_budgets(len(X), labels.n_classes)
        self._exact = self._evidence = self._evidence_on(exact_rows)
        if inducing_rows > 1.2 * exact_rows:
            self._evidence = self._evidence_on(inducing_rows, _INDUCING_POINTS)

    def share_relevance(self, start: Hyperparameters | None = None) -> Hyperparameters:
        """Keep every feature that varies, with one relevance for all, which may ``start`` from a guess."""
        usable, prior = self._usable, self._prior
        if len(usable) == 0:
            return self._nothing()
        # A few inducing points cannot span many features of equal relevance.
        evidence = self._evidence if len(usable) <= 2 * FEW_FEATURES else self._exact
        start = _start(evidence, prior, usable) if start is None else start.sharing(usable)
        return maximise(evidence, prior, start, False, _ROUGH if self._rough else _FINE)

    def choose_features(self, rounds: int = _ROUNDS) -> tuple[Hyperparameters, int]:
        """Return the mode given the chosen features, and how many of the ``rounds`` of search found any."""
        if len(self._usable) == 0:
            return self._nothing(), 0
        scores, certain = self._screened
        at, useful = _search(self._evidence, self._prior, scores, self._usable, certain, rounds)
        at = _keeping(at, np.argsort(at.columns))
        if not self._rough:
            at = maximise(self._evidence, self._prior, at, True, _FINE)
        if self._evidence is self._exact and len(self._X) > 1.5 * len(self._exact.X):
            at = _sharpen(self._evidence_on(_SCREENED_ROWS), at)
        return at, useful

    def or_shared(self, at: Hyperparameters) -> Hyperparameters:
        """Return the chosen features, unless the dropped ones carry signal and keeping all beats them."""
        usable, exact = self._usable, self._exact
        dropped = np.setdiff1d(usable, at.columns)
        if len(dropped) <= FEW_FEATURES:
            return at
        scores, certain = self._screened
        if screening.joint_signal(scores[:, dropped], self._evidence.residuals[: len(scores)]) <= 3:
            return at
        dense = maximise(exact, self._prior, _at_prior(self._prior, usable), False, _FINE)
        price = _price(len(usable), len(at.columns)) * len(np.setdiff1d(at.columns, certain))
        return dense if exact(dense) > exact(at) - price else at

    @cached_property
    def _screened(self) -> tuple[NDArray[np.float32], Columns]:
        """The rows as the score tests see them, and the features whose class means differ beyond doubt."""
        X, usable = self._X, self._usable
        tested = self._order[: max(_SCREENED_ROWS, 10**7 // X.shape[1])]
        scores = screening.normal_scores(X[tested])
        # Past one feature for every two rows, more of them blur the boundary instead of sharpening it.
        most = min(len(X) // 2, _MOST_FEATURES)
        passed = screening.differing_means(scores[:, usable], self._labels.take(tested).one_hot, most)
        return scores[: min(len(self._evidence.X), _SCREENED_ROWS)], usable[passed]

    def _evidence_on(self, n_rows: int, n_inducing: int | None = None) -> Evidence:
        rows = self._order[:n_rows]
        return Evidence(self._covariance, self._X[rows], self._labels.take(rows), n_inducing)

    def _nothing(self) -> Hyperparameters:
        return replace(_at_prior(self._prior, np.arange(1)), relevance=np.zeros(1))


def _sharpen(rows: Evidence, at: Hyperparameters) -> Hyperparameters:
    """Shorten all length scales for as long as that predicts held-out rows clearly better.

    With many classes the evidence can afford only a few rows of each, and settles on too smooth a function.
    """
    X, targets, split = (
        rows.X[:, at.columns],
        rows.labels.counts[:, None] * rows.labels.one_hot,
        len(rows.X) * 2 // 3,
    )

    def losses(trial: Hyperparameters) -> Array:
        coefficients, *_ = exact_mode(rows.covariance(trial, X[:split]), targets[:split])
        latent = rows.covariance(trial, X[split:], X[:split]) @ coefficients
        return -np.sum(targets[split:] * log_softmax(latent, axis=1), axis=1)

    current = losses(at)
    for _ in range(4):
        finer = replace(at, relevance=1.6 * at.relevance, typical_relevance=1.6 * at.typical_relevance)
        gains = current - (after := losses(finer))
        if gains.mean() <= gains.std() / np.sqrt(len(gains)):
            break
        at, current = finer, after
    return at


def _row_budgets(n_rows: int, n_classes: int) -> tuple[int, int]:
    """Return how many rows an evaluation of the evidence can afford: exactly, and with inducing points."""
    exact = max(int((2.2e8 / n_classes) ** (1 / 3)), 300)
    inducing = int(np.clip(n_rows / 4, 2000, 4000) * 3 / max(n_classes * (n_classes - 1) / 2, 3))
    return min(exact, n_rows), min(inducing, n_rows)


def _search(
    evidence: Evidence,
    prior: kernels.Hyperprior,
    scores: NDArray[np.float32],
    usable: Columns,
    certain: Columns,
    rounds: int,
) -> tuple[Hyperparameters, int]:
    tries = np.full(scores.shape[1], np.inf)
    tries[usable] = 0

    def propose(kept: Columns, relevance: Array) -> Columns:
        tries[kept] = np.maximum(tries[kept], 1)
        waiting = np.setdiff1d(np.flatnonzero(tries < 2), kept)
        if len(waiting) == 0:
            return waiting
        positions = evidence.X[: len(scores), kept] * relevance
        alarms = screening.false_alarms(scores, evidence.residuals[: len(scores)], positions)
        best = waiting[np.argsort(alarms[waiting], kind="stable")[:_PROPOSALS]]
        best = best[alarms[best] < 1] if len(kept) or alarms[best[0]] < 1 else best[:1]
        tries[best] += 1
        return best

    if len(usable) <= FEW_FEATURES:
        columns = usable
    else:
        columns = np.sort(certain) if len(certain) else propose(certain, np.empty(0))
    at = _start(evidence, prior, columns)
    settled = np.empty(0, dtype=np.int64)
    useful = -1
    while True:
        at = _prune(evidence, maximise(evidence, prior, at, True, _ROUGH), certain, len(usable))
        if np.isin(at.columns, settled).all():
            break
        settled, useful = at.columns, useful + 1
        if useful == rounds:
            break
        evidence(at)
        proposals = propose(at.columns, at.relevance)
        if len(proposals) == 0:
            break
        columns = np.append(at.columns, proposals)
        relevance = np.append(at.relevance, np.full(len(proposals), at.typical_relevance))
        # A fit that has found little has a tiny amplitude, from which no gradient leads to an interaction.
        if at.amplitude < prior.amplitude / 2:
            at = _start(evidence, prior, columns)
        else:
            at = replace(at, columns=columns, relevance=relevance)
    return at, useful


def _prune(evidence: Evidence, at: Hyperparameters, certain: Columns, n_features: int) -> Hyperparameters:
    """Drop doubtful features that do not pay their way, one at a time so that one of two twins survives."""
    if np.isin(at.columns, certain).all():
        return at
    current = evidence(at)
    for column in at.columns[np.argsort(at.relevance)]:
        if column in certain or len(at.columns) == 1:
            continue
        without = _keeping(at, at.columns != column)
        if (value := evidence(without)) > current - _price(n_features, len(at.columns)):
            at, current = without, value
    return at


def _price(n_features: int, n_kept: int) -> float:
    """Return the log prior odds against the last of ``n_kept`` features, if a priori few are relevant."""
    return float(np.log(n_features / n_kept)) + 0.5


def _keeping(at: Hyperparameters, index: NDArray[np.int64] | NDArray[np.bool_]) -> Hyperparameters:
    return replace(at, columns=at.columns[index], relevance=at.relevance[index])


def _at_prior(prior: kernels.Hyperprior, columns: Columns) -> Hyperparameters:
    typical = prior.relevance / np.sqrt(len(columns))
    return Hyperparameters(
        columns, np.full(len(columns), typical), typical, prior.amplitude, prior.parameters
    )


def _start(evidence: Evidence, prior: kernels.Hyperprior, columns: Columns) -> Hyperparameters:
    """Start at the prior's median, unless a finer scale or the kernel's own is clearly better."""
    median = _at_prior(prior, columns)
    if len(columns) > FEW_FEATURES:
        return median  # at a finer scale, so many features would leave every row unrelated to every other
    scales = [median.typical_relevance, 3 * median.typical_relevance, 1.0]
    options = [
        replace(median, relevance=np.full(len(columns), scale), typical_relevance=scale) for scale in scales
    ]
    return max(options, key=lambda at: evidence(at) - 5 * abs(np.log(at.typical_relevance / scales[0])))
