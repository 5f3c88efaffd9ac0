"""The whole of ``DriftClassifier``'s step: the tracker alone while it can be trusted, and otherwise a pool.

A pool lasts for good if the first batch's classes are not Gaussian clusters. Otherwise one is built only when
a batch fits no class or its labels contradict the tracks, and it starts from rows that are drawn from the
last trusted classes. It ends once a batch fits and the tracker agrees with it.
"""

from typing import NamedTuple

import numpy as np

from driftbayes.models import UNLABELLED

from .. import mixture
from ..mixture import Diagnostics, Hypothesis, Pins, TrackerState, View
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from . import pool as pools
from .memory import Frame
from .pool import Pool
from .weighing import pooled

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
    unaided: Array  # the same, had the batch come with no labels
    weights: dict[str, float]
    tracker: Diagnostics


def start(X: Array, labels: Codes, view: View, pins: Pins, seed: int) -> tuple[Follower, Report]:
    """Start from a batch with labelled rows of every class."""
    tracker = mixture.start(X, labels, view, pins, seed)
    state = Follower(tracker)
    if tracker.doubted:
        state = _joined(tracker, pools.start(tracker, view.standardise(X), labels, _rng(tracker)))
    found = mixture.diagnose(state.tracker, X)
    answers, weights = votes(state, X, 0.0, found)
    probabilities = _pooled(state, answers, weights)
    return state, Report(probabilities, probabilities, weights, found)


def advance(state: Follower, X: Array, labels: Codes, dt: float) -> tuple[Follower, Report]:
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
        pool = pools.start(before, *mixture.draw(trusted, c.MEMORY_ROWS // 2, 0.0, rng), rng)
    x, untied = view.standardise(X), view.standardise(view.without_ties(X, tracker.seed, tracker.step))
    met = pools.meet(pool, before, x, untied, dt, rng)
    state = _joined(tracker, met)
    answers, weights = votes(state, X, 0.0, found)
    probabilities = unaided = _pooled(state, answers, weights)
    if labelled:
        state = _joined(taught, pools.learn(met, pool, taught, (x, untied, labels, dt), answers, rng))
        answers, weights = votes(state, X, 0.0, learned)
        probabilities = _pooled(state, answers, weights)
    report = Report(probabilities, unaided, weights, learned or mixture.diagnose(state.tracker, X))
    if before.doubted or found is None or learned is None:
        return state, report

    if not doubt and len(X) > mixture.constants.STRAYS:
        agreement = np.mean(probabilities.argmax(axis=1) == learned.probabilities.argmax(axis=0))
        if max(agreement, weights["tracker"]) > c.AGREEMENT:
            return _alone(taught._replace(trusted=None), found, learned)
    trusted = mixture.with_classes(trusted, taught.pins, x, labels) if labelled else trusted
    return state._replace(tracker=taught._replace(trusted=trusted)), report


def probabilities(state: Follower, X: Array, steps_ahead: float) -> Array:
    """Return class probabilities, of shape (row, class)."""
    return _pooled(state, *votes(state, X, steps_ahead))


def votes(
    state: Follower, X: Array, steps_ahead: float, found: Diagnostics | None = None
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return each account's probabilities, of shape (row, class), and its weight.

    ``found`` spares the tracker the work, if it has just classified these rows.
    """
    tracker, pool, committee = state
    answers, weights = {}, _ALONE
    if pool is not None:
        weights = pool.scores.weights(pools.accounts_of(tracker, pool.memory))
        answers = pools.votes(pool, weights, tracker.view.standardise(X), steps_ahead)
    if "tracker" in weights:
        own = found.probabilities if found else mixture.probabilities(tracker, X, steps_ahead, committee)
        answers["tracker"] = own.T
    return answers, weights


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
    pool = pool._replace(
        memory=memory,
        filters=dict(zip(filters, moved.hypotheses, strict=True)),
        recent=x[-c.FRAME_ROWS :],
        alignment=pool.alignment._replace(frame=frame),
    )
    return _joined(tracker, pools.refitted(pool, tracker, x))


def _alone(tracker: TrackerState, unaided: Diagnostics, found: Diagnostics) -> tuple[Follower, Report]:
    return Follower(tracker), Report(found.probabilities.T, unaided.probabilities.T, _ALONE, found)


def _pooled(state: Follower, answers: dict[str, Array], weights: dict[str, float]) -> Array:
    return answers["tracker"] if state.pool is None else pooled(answers, weights)


def _joined(tracker: TrackerState, pool: Pool) -> Follower:
    """With no beam search, the pool's filters are the hypotheses that describe the classes."""
    if tracker.shapes:
        return Follower(tracker, pool)
    weights = pool.scores.weights(pool.filters)
    ranked = sorted(weights, key=weights.__getitem__, reverse=True)
    hypotheses = tuple(
        pool.filters[name]._replace(log_weight=float(np.log(weights[name] / weights[ranked[0]] + 1e-300)))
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
