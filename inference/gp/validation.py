"""Cross-validation of the members of a pool, in which every fold chooses its own features and components."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..numerics.arrays import Array
from . import pooling
from .evidence import Labels
from .fit import fit_latent
from .members import Learner
from .pooling import Score

_FOLDS_TO_WEIGH, _FOLDS_TO_SCORE = 5, 3
_MOST_ROWS = 1500
"""A longer table is cross-validated on a stratified sample."""
_ENOUGH_TO_WEIGH, _ENOUGH_TO_SCORE = 250, 100
"""The folds stop at so many held-out rows: with several members left, and with one."""
_COSTLY, _ONE_FOLD_ROWS = 3000, 300
"""From so many rows x classes, one fold weighs the members. It has about so many rows, or a quarter."""
_HOPELESS, _WORSE = 3.0, 2.0
"""A member goes if it trails the best by so many standard errors: after any fold, and after the last."""


@dataclass(frozen=True)
class Validation:
    """Scores on held-out rows.

    Attributes
    ----------
    members : dict
        Each member's score once calibrated on its own, on the rows that it predicted before it was dropped.
    pooled, majority : Score
        Of the pool, and of giving every row the class shares.
    lead : float
        By how many standard errors the pool beats the class shares in log-loss.
    """

    members: dict[str, Score]
    pooled: Score
    majority: Score
    lead: float


@dataclass(frozen=True)
class Verdict:
    """The exponents and weights of the members that stay in the pool, and the scores behind them.

    ``offsets`` is added to the pooled log probability of each class. It is zero unless rows have weights.
    """

    exponents: dict[str, float]
    weights: dict[str, float]
    offsets: NDArray[np.float64]
    validation: Validation | None

    @classmethod
    def alone(cls, name: str, n_classes: int) -> Self:
        """Return the verdict that leaves one member as it is."""
        return cls({name: 1.0}, {name: 1.0}, np.zeros(n_classes), None)


def cross_validate(
    learners: Mapping[str, Learner],
    X: Array,
    labels: Labels,
    *,
    calibrate: bool,
    sample: bool,
    n_inducing: int | None,
    rng: np.random.Generator,
) -> Verdict:
    """Predict held-out rows with each member, drop those that are clearly worse, and pool the others.

    Parameters
    ----------
    learners : mapping from names to learners
        If fewer than two rows can be held out, the first stays, alone and as it is.
    X : ndarray of shape (n_rows, n_features)
    labels : Labels
    calibrate : bool
        If false, there is one learner, and its probabilities are scored as they are.
    sample, n_inducing, rng
        As for :func:`fit_latent`.
    """
    rows, shares = labels.shuffled_rows(rng)[:_MOST_ROWS], labels.shares
    folds = _stratified_folds(rows, labels, _FOLDS_TO_WEIGH if calibrate else _FOLDS_TO_SCORE)
    if len(folds) < 2:
        return Verdict.alone(next(iter(learners)), labels.n_classes)
    costly = len(rows) * labels.n_classes >= _COSTLY and len(rows) > _ONE_FOLD_ROWS
    if calibrate and costly:
        folds = _stratified_folds(rows, labels, max(len(rows) // _ONE_FOLD_ROWS, 4))[:1]
    # Where the classes separate, weights hardly move a member's boundary. So the change that they make to the
    # class shares joins the pool, as one more member.
    tilt = np.log(shares / replace(labels, weights=None).shares)

    def with_tilt(members: list[Array]) -> Array:
        extra = [np.broadcast_to(np.log(shares) + tilt, members[0].shape)] * bool(np.ptp(tilt) > 1e-9)
        return np.array(members + extra)

    def predict(name: str, train: NDArray[np.int64], test: NDArray[np.int64]) -> Array:
        known, given = X[train], labels.take(train)
        prior = learners[name](known, given, rng)
        posterior, _ = fit_latent(
            prior.covariance,
            prior.hyperparameters,
            prior.project(known),
            given,
            sample=sample,
            n_inducing=n_inducing,
            rng=rng,
            brief=True,
        )
        return np.log(posterior.probabilities(prior.covariance, prior.inputs(X[test])))

    def on_its_own(member: Array) -> Array:
        if not calibrate:
            return member
        members = with_tilt([member])
        return pooling.pool(members, pooling.fit_exponents(members, held, shares), shares)

    predicted = dict.fromkeys(learners, np.empty((0, labels.n_classes)))
    scores: dict[str, Score] = {}
    for done, test in enumerate(folds, 1):
        train, held = np.setdiff1d(rows, test), labels.take(np.concatenate(folds[:done]))
        predicted = {name: np.vstack([past, predict(name, train, test)]) for name, past in predicted.items()}
        alone = {name: on_its_own(member) for name, member in predicted.items()}
        scores |= {name: Score.of(member, held) for name, member in alone.items()}
        best = alone[min(alone, key=lambda name: scores[name].log_loss)]
        last = done == len(folds) or len(held.codes) >= _ENOUGH_TO_WEIGH
        if last or len(held.codes) >= 20:  # fewer rows give no standard error worth the name
            margin = _WORSE if last else _HOPELESS
            predicted = {
                name: member
                for name, member in predicted.items()
                if pooling.lead(best, alone[name], held) <= margin
            }
        if last or (len(predicted) == 1 and len(held.codes) >= _ENOUGH_TO_SCORE):
            break

    if costly and len(predicted) > 1:  # each member then takes long to fit, and must earn that
        together = pooling.cross_pool(with_tilt([*predicted.values()]), held, shares)
        name = min(predicted, key=lambda name: scores[name].log_loss)
        if pooling.lead(together, pooling.cross_pool(with_tilt([predicted[name]]), held, shares), held) <= 0:
            predicted = {name: predicted[name]}
    members = with_tilt([*predicted.values()])
    exponents = pooling.fit_exponents(members, held, shares) if calibrate else np.ones(1)
    pooled = pooling.cross_pool(members, held, shares) if calibrate else members[0]
    exponents, of_tilt = np.split(exponents, [len(predicted)])
    sizes = exponents * np.array([_spread(member) for member in predicted.values()]) + 1e-300
    majority = np.broadcast_to(np.log(shares), pooled.shape)
    return Verdict(
        dict(zip(predicted, exponents.tolist(), strict=True)),
        dict(zip(predicted, (sizes / sizes.sum()).tolist(), strict=True)),
        of_tilt.sum() * tilt,
        Validation(
            scores, Score.of(pooled, held), Score.of(majority, held), pooling.lead(pooled, majority, held)
        ),
    )


def _spread(log_probabilities: Array) -> float:
    """Return how much the log odds vary from row to row."""
    return float((log_probabilities - log_probabilities.mean(axis=1, keepdims=True)).std(axis=0).mean())


def _stratified_folds(rows: NDArray[np.int64], labels: Labels, n_folds: int) -> list[NDArray[np.int64]]:
    """Deal the rows out class by class. A class of one row is never held out."""
    codes = labels.codes[rows]
    rows = rows[np.bincount(codes)[codes] > 1]
    rows = rows[np.argsort(labels.codes[rows], kind="stable")]
    return [rows[fold::n_folds] for fold in range(min(n_folds, len(rows)))]
