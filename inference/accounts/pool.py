"""A step of all the accounts: they meet the rows, answer, are scored, and then learn from any labels.

Rows are in the tracker's standardised units. The beam search is run by the caller, which passes its part in.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from driftbayes.models import UNLABELLED

from .. import mixture
from ..mixture import Hypothesis, Pins, TrackerState
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from . import members
from .boundary import Boundary
from .members import Alignment
from .memory import Frame, Memory, filled
from .weighing import EnergyDistance, Scores, label_score


class Pool(NamedTuple):
    """The state of every account but the beam search."""

    time: float  # which a jump of the boundary puts forward
    memory: Memory
    boundaries: dict[str, Boundary]
    filters: dict[str, Hypothesis]
    recent: Array  # the latest rows, to join a small batch
    alignment: Alignment
    scores: Scores


def accounts_of(tracker: TrackerState, memory: Memory) -> list[str]:
    """Return the accounts that the first batch, the user's pins and the labels so far allow."""
    pins, barred = tracker.pins, set()
    if not tracker.shapes:
        barred |= {"tracker"}
    if tracker.rigid:
        barred |= {*c.FILTERS}
    if pins.cautious:
        barred |= {"settled", "shares", "rebalanced"}
    if pins.mean_drift == 0:
        barred |= {"settled", "shifted", "rescaled", "rebalanced"}
    if pins.variance_drift == 0:
        barred |= {"settled", "rescaled", "rebalanced"}
    if pins.share_drift == 0:
        barred |= {"shares", "rebalanced"}
    if pins.components is not None and max(pins.components) > 1:
        barred |= {"settled"}
    if memory.x.shape[1] < len(memory.shares):  # new shares alone could then mimic any drift
        barred |= {"shares"}
    if len(memory.time) == 1:  # until then it is the same as "still"
        barred |= {"boundary"}
    return [name for name in c.ACCOUNTS if name not in barred]


def start(tracker: TrackerState, x: Array, labels: Codes, rng: np.random.Generator) -> Pool:
    """Start from a batch with labelled rows of every class."""
    frame, known = Frame.of(x), labels != UNLABELLED
    memory = Memory.empty(x.shape[1]).joined(x[known], labels[known], 0.0, frame, rng)
    filters = _fit_filters(tracker, memory.x, memory.label)
    scores = Scores({}, 0.0, {}, 0.0)
    return refitted(
        Pool(0.0, memory, {}, filters, x[-c.FRAME_ROWS :], Alignment.at(frame, memory), scores), tracker, x
    )


def meet(
    pool: Pool, tracker: TrackerState, x: Array, untied: Array, dt: float, rng: np.random.Generator
) -> Pool:
    """Absorb a batch's rows, with no labels. ``tracker`` is as it was before them."""
    unlabelled = np.full(len(x), UNLABELLED)
    before = {"tracker": tracker.hypotheses[0], **pool.filters}
    pool = pool._replace(time=pool.time + dt)
    if not tracker.rigid:
        pool = pool._replace(filters=_followed(pool.filters, untied, unlabelled, dt))
    if not len(x):
        return pool
    window = x if len(x) >= c.FRAME_ROWS else np.vstack([pool.recent, x])[-c.FRAME_ROWS :]
    pool = _aligned(pool._replace(recent=window[-c.FRAME_ROWS :]), tracker, window)
    distance = EnergyDistance(members.thinned(filled(window, pool.alignment.frame.centre)))
    distances = {
        name: distance(mixture.draw(before[name], c.SCORED_ROWS, dt, rng)[0])
        if name in before
        else distance(*members.forecast(name, pool.memory, pool.alignment))
        for name in accounts_of(tracker, pool.memory)
    }
    for name in distances.keys() - {*before, *members.UNMOVED}:
        distances[name] += c.HINDSIGHT / min(len(window), c.SCORED_ROWS)
    return pool._replace(scores=pool.scores.with_rows(distances, len(x)))


def learn(
    pool: Pool,
    before: Pool,
    tracker: TrackerState,
    batch: tuple[Array, Array, Codes, float],
    answers: dict[str, Array],
    rng: np.random.Generator,
) -> Pool:
    """Use the labels of a batch that ``before`` has met, to become ``pool`` and give these ``answers``."""
    x, untied, labels, dt = batch
    known, classes = labels != UNLABELLED, len(pool.memory.shares)
    old, scores, time = known & (labels < classes), pool.scores, pool.time
    if count := int(old.sum()):
        marks = {name: label_score(answer[old], labels[old]) for name, answer in answers.items()}
        marks.setdefault("boundary", marks["still"])
        # A boundary that has jumped would have had to guess.
        jumped = -np.log(classes) - c.JUMP_COST / count
        if jumped > max(marks.values()):
            marks["boundary"], time = jumped, time + c.JUMP_TIME
        scores = scores.with_labels(marks, count)
    memory = pool.memory.joined(x[known], labels[known], time, pool.alignment.frame, rng)
    filters = pool.filters
    if not tracker.rigid:
        grown = {
            name: mixture.with_classes(one, _pinned(one), x, labels) for name, one in before.filters.items()
        }
        filters = _followed(grown, untied, labels, dt)
    pool = pool._replace(time=time, memory=memory, filters=filters, scores=scores)
    return refitted(pool, tracker, x if len(x) >= c.FRAME_ROWS else pool.recent)


def refitted(pool: Pool, tracker: TrackerState, x: Array) -> Pool:
    """Fit the boundaries to the memory as it now is, and align them with the latest rows ``x``."""
    boundaries = members.fit_boundaries(pool.memory, accounts_of(tracker, pool.memory), pool.time)
    return _aligned(pool._replace(boundaries=boundaries), tracker, x)


def votes(pool: Pool, accounts: Collection[str], x: Array, steps_ahead: float) -> dict[str, Array]:
    """Return the probabilities, of shape (row, class), of each of ``accounts`` but the beam search."""
    afresh = [name for name in accounts if name != "tracker" and name not in c.FILTERS]
    return members.answers(afresh, pool.memory, pool.boundaries, pool.alignment, x) | {
        name: mixture.answers(pool.filters[name], x, steps_ahead) for name in c.FILTERS if name in accounts
    }


def _aligned(pool: Pool, tracker: TrackerState, x: Array) -> Pool:
    accounts, memory = accounts_of(tracker, pool.memory), pool.memory
    frame, x = Frame.of(x, pool.alignment.frame), members.thinned(x)
    alignment, guesses = members.align(accounts, memory, pool.boundaries, frame, x)
    pool = pool._replace(alignment=alignment)
    if tracker.rigid:  # its filters have no vote, and only describe where the labelled classes now lie
        moved = "shifted" if "shifted" in accounts else "still"
        rows = pool.alignment.frame_of(moved).out_of(members.remembered(memory, moved))
        pool = pool._replace(filters=_fit_filters(tracker, rows, memory.label))
    if "settled" not in accounts:
        return pool
    guesses += votes(pool, set(c.FILTERS) & set(accounts), x, 0.0).values()
    settled = members.settle(memory, frame, tracker.pins, x, np.mean(guesses, axis=0))
    return pool._replace(alignment=pool.alignment._replace(settled=settled))


def _fit_filters(tracker: TrackerState, x: Array, labels: Codes) -> dict[str, Hypothesis]:
    pins = tracker.pins
    return {
        name: mixture.fit_classes(
            x, labels, mixture.shape_of(pins, covariance, c.TAIL_DF, c.RIDGE), scales, pins
        )
        for name, (covariance, scales) in list(c.FILTERS.items())[: 1 if tracker.rigid else None]
    }


def _followed(filters: dict[str, Hypothesis], x: Array, labels: Codes, dt: float) -> dict[str, Hypothesis]:
    data = mixture.standard_blocks(x, labels)
    return {
        name: mixture.evolve([one], data, dt, (), _pinned(one), None)[0][0] for name, one in filters.items()
    }


def _pinned(hypothesis: Hypothesis) -> Pins:
    return Pins(**hypothesis.dynamics._asdict())
