"""The whole of ``DriftClassifier``'s step: the tracker alone while it can be trusted, and otherwise a pool.

A pool lasts for good if the first batch's classes are not Gaussian clusters. Otherwise one is built only when
a batch fits no class or its labels contradict the tracks, and it starts from rows that are drawn from the
last trusted classes. It ends once a batch fits and the tracker agrees with it.
"""

from typing import NamedTuple

import numpy as np

from driftbayes.models import UNLABELLED

from .. import mixture
from ..mixture import Diagnostics, HeldOut, Hypothesis, Pins, TrackerState, View
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from . import held_out
from . import pool as pools
from .learners import Fit
from .memory import Frame
from .pool import Pool

_ALONE = {"tracker": 1.0}
_STREAM = 2  # of random numbers; the tracker has the lower ones


class Follower(NamedTuple):
    """The tracker, and the pool if there is one."""

    tracker: TrackerState
    pool: Pool | None = None
    committee: tuple[Hypothesis, ...] = ()  # what answered in a state from format 1, until its next batch


class Report(NamedTuple):
    """What a step found."""

    probabilities: Array  # (row, class) after the update
    unaided: Array  # the same, had the batch come with no labels, and with no hedge against the unforeseen
    weights: dict[str, float]
    tracker: Diagnostics
    disagreement: float = 0.0  # among the accounts' unaided answers


def start(
    X: Array, labels: Codes, view: View, pins: Pins, seed: int, fit: Fit | None, categorical: bool
) -> tuple[Follower, Report, HeldOut]:
    """Start from a batch with labelled rows of every class. ``fit`` is the user's classifier, if any.

    With that, or with ``categorical`` columns, the tracker never answers alone unless it is told to.
    """
    tracker, checked = mixture.start(X, labels, view, pins, seed)
    state = Follower(tracker)
    if tracker.doubted or fit is not None or (categorical and _may_pool(pins)):
        tracker, rng = tracker._replace(doubted=True), _rng(tracker)
        pool = pools.start(tracker, X, labels, fit is not None, rng)
        learners, by_forest = pool.learners.smoothed()
        pool = pool._replace(learners=learners)
        if fit is not None:  # later failures are excused, but one on these rows is the user's to correct
            learners.estimator(fit)(learners.memory.x)
        answers, truth = held_out.answers(pool.blend.weights, learners, by_forest, view, pins, fit, rng)
        if len(truth):
            scores = pool.scores.with_held_out(answers, truth, tracker.rigid)
            pool = pools.weighed(pool._replace(scores=scores), tracker)
            checked = HeldOut.of(pool.blend.unhedged(answers), truth)
        state = _joined(tracker, pool)
    found = mixture.diagnose(state.tracker, X)
    answers = votes(state, X, 0.0, fit, found)
    unaided = answers["tracker"] if state.pool is None else state.pool.blend.unhedged(answers)
    return state, Report(_pooled(state, answers), unaided, weights_of(state), found), checked


def advance(state: Follower, X: Array, labels: Codes, dt: float, fit: Fit | None) -> tuple[Follower, Report]:
    """Absorb a batch, first without its labels, so that those can judge the answers."""
    (before, pool, _), known = state, labels != UNLABELLED
    labelled = bool(known.any())
    tracker = taught = before._replace(step=before.step + 1)
    found = learned = None
    doubt = before.doubted
    if before.shapes:
        tracker, found = mixture.advance(before, X, np.full(len(X), UNLABELLED) if labelled else labels, dt)
        taught, learned = mixture.advance(before, X, labels, dt) if labelled else (tracker, found)
        doubt |= not learned.fits or (
            labelled and _contradicts(labels[known], learned.probabilities[:, known])
        )
        if before.trusted is None and not (doubt and _may_pool(before.pins)):
            return _alone(taught, found, learned)

    rng, view = _rng(tracker), tracker.view
    trusted = before.reported[0]._replace(log_weight=0.0)
    if pool is None:
        drawn, classes = mixture.draw(trusted, c.MEMORY_ROWS // 2, 0.0, rng)
        pool = pools.start(before, view.restore(drawn, X.shape[1]), classes, False, rng)
    untied = view.standardise(view.without_ties(X, tracker.seed, tracker.step))
    met = pools.meet(pool, before, X, untied, dt, rng)
    state = _joined(tracker, met)
    answers = votes(state, X, 0.0, fit, found)
    probabilities, unaided = met.blend(answers), met.blend.unhedged(answers)
    if labelled:
        state = _joined(taught, pools.learn(met, pool, taught, (X, untied, labels, dt), answers, rng))
        probabilities = _pooled(state, votes(state, X, 0.0, fit, learned))
    weights, diagnostics = weights_of(state), learned or mixture.diagnose(state.tracker, X)
    report = Report(probabilities, unaided, weights, diagnostics, met.blend.disagreement(answers))
    if before.doubted or found is None or learned is None:
        return state, report

    if not doubt and len(X) > mixture.constants.STRAYS:
        agreement = np.mean(probabilities.argmax(axis=1) == learned.probabilities.argmax(axis=0))
        if max(agreement, weights["tracker"]) > c.AGREEMENT:
            return _alone(taught._replace(trusted=None), found, learned)
    trusted = mixture.with_classes(trusted, taught.pins, view.standardise(X), labels) if labelled else trusted
    return state._replace(tracker=taught._replace(trusted=trusted)), report


def probabilities(state: Follower, X: Array, steps_ahead: float, fit: Fit | None) -> Array:
    """Return class probabilities, of shape (row, class)."""
    return _pooled(state, votes(state, X, steps_ahead, fit))


def weights_of(state: Follower) -> dict[str, float]:
    """Return the weight of each account that answers."""
    return _ALONE if state.pool is None else state.pool.blend.weights


def votes(
    state: Follower, X: Array, steps_ahead: float, fit: Fit | None, found: Diagnostics | None = None
) -> dict[str, Array]:
    """Return each account's probabilities, of shape (row, class).

    ``found`` spares the tracker the work, if it has just classified these rows.
    """
    tracker, pool, committee = state
    answers = {} if pool is None else pools.votes(pool, tracker, X, steps_ahead, fit)
    if "tracker" in weights_of(state):
        own = found.probabilities if found else mixture.probabilities(tracker, X, steps_ahead, committee)
        answers["tracker"] = own.T
    return answers


def retrack(state: Follower, view: View, X: Array, membership: Array) -> Follower:
    """Move to the columns of ``view``. Remembered rows draw their new values from their classes in ``X``."""
    (before, pool, _), filters = state, state.pool.filters if state.pool else {}
    tracker = mixture.features.retrack(before, view, X, membership)
    if pool is None:
        return Follower(tracker)
    moved = mixture.features.retrack(before._replace(hypotheses=tuple(filters.values())), view, X, membership)
    old, x, memory = np.isin(view.columns, before.view.columns), tracker.view.standardise(X), pool.memory
    source, frame = np.searchsorted(before.view.columns, view.columns[old]), Frame.of(x)

    def widened(values: Array, new: Array) -> Array:
        result = np.broadcast_to(new, (len(values), len(old))).copy()
        result[:, old] = values[:, source]
        return result

    rng, donors = _rng(tracker), np.empty(len(memory.x), dtype=np.int64)
    for code, chances in enumerate(membership.T + 1e-9):
        own = memory.label == code
        donors[own] = rng.choice(len(x), np.count_nonzero(own), p=chances / chances.sum())
    memory = memory._replace(
        x=widened(memory.x, x[donors]),
        centre=widened(memory.centre, frame.centre),
        scale=widened(memory.scale, frame.scale),
    )
    filters = dict(zip(filters, moved.hypotheses, strict=True))
    pool = pool._replace(memory=memory, filters=filters, frame=frame)
    return _joined(tracker, pools.refitted(pool, tracker, X))


def _alone(tracker: TrackerState, unaided: Diagnostics, found: Diagnostics) -> tuple[Follower, Report]:
    answers = found.probabilities.T
    return Follower(tracker), Report(
        answers, answers if unaided is found else unaided.probabilities.T, _ALONE, found
    )


def _pooled(state: Follower, answers: dict[str, Array]) -> Array:
    return answers["tracker"] if state.pool is None else state.pool.blend(answers)


def _joined(tracker: TrackerState, pool: Pool) -> Follower:
    """With no beam search, the pool's filters are the hypotheses that describe the classes."""
    if tracker.shapes:
        return Follower(tracker, pool)
    weights = {name: pool.blend.weights.get(name, 0.0) + 1e-100 for name in pool.filters}
    ranked = sorted(weights, key=weights.__getitem__, reverse=True)
    hypotheses = tuple(
        pool.filters[name]._replace(log_weight=float(np.log(weights[name] / weights[ranked[0]])))
        for name in ranked
    )
    return Follower(tracker._replace(hypotheses=hypotheses), pool)


def _may_pool(pins: Pins) -> bool:
    return pins.cautious is not False and not pins.complete


def _contradicts(labels: Codes, probabilities: Array) -> bool:
    """Are more of the labels wrong than the tracker expects, even now that it has learned from them?"""
    expected = (1 - probabilities.max(axis=0)).sum()
    wrong = np.count_nonzero(probabilities.argmax(axis=0) != labels)
    return bool(wrong > expected + c.CONTRADICTION * (np.sqrt(expected) + 1))


def _rng(tracker: TrackerState) -> np.random.Generator:
    return np.random.default_rng([tracker.seed, tracker.step, _STREAM])
