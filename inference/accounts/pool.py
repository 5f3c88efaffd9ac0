"""A step of all the accounts: they meet the rows, answer, are scored, and then learn from any labels.

Rows ``X`` are in the data's units, and ``x`` are their tracked columns, standardised. The beam search is run
by the caller, which passes its part in.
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
from .learners import Fit, Learners
from .members import Reading
from .memory import Frame, Memory, filled, thinned
from .strangeness import NOTHING_STRANGE, Strangeness
from .weighing import Blend, EnergyDistance, Scores, jumped


class Pool(NamedTuple):
    """The state of every account but the beam search."""

    time: float  # which a jump of the boundary puts forward
    recent: Array  # the latest rows X, to join a small batch
    memory: Memory  # of x
    frame: Frame  # of the latest x
    boundaries: dict[str, Boundary]
    readings: dict[str, Reading]
    settled: Hypothesis | None  # in the units of ``frame``
    filters: dict[str, Hypothesis]
    learners: Learners
    learners_frame: Frame  # of the latest X, in their units
    with_estimator: bool
    scores: Scores
    blend: Blend
    strangeness: Strangeness  # of the latest rows, before their labels


def accounts_of(tracker: TrackerState, pool: Pool) -> list[str]:
    """Return the accounts that the first batch, the user's arguments and the labels so far allow."""
    pins, memory, barred = tracker.pins, pool.memory, set()
    if not tracker.shapes:
        barred |= {"tracker"}
    if tracker.rigid:
        barred |= {*c.FILTERS}
    if pins.cautious:
        barred |= {"settled"}
    if pins.mean_drift == 0 or pins.variance_drift == 0:
        barred |= {"settled", "rescaled", "rescaled_forest"}
    if pins.components is not None and max(pins.components) > 1:
        barred |= {"settled"}
    # With fewer columns than classes, new shares alone could mimic any drift.
    if not _free_shares(pins) or memory.x.shape[1] < len(memory.shares):
        barred |= {"shares"}
    if len(memory.time) == 1:  # until then it is the same as "still"
        barred |= {"boundary"}
    if not pool.with_estimator:
        barred |= {"estimator"}
    return [name for name in c.ACCOUNTS if name not in barred]


def start(
    tracker: TrackerState, X: Array, labels: Codes, with_estimator: bool, rng: np.random.Generator
) -> Pool:
    """Start from a batch with labelled rows of every class."""
    x, known = tracker.view.standardise(X), labels != UNLABELLED
    learners = Learners.empty(X, tracker.view, tracker.seed % 2**63)
    frame, learners_frame = Frame.of(x), Frame.of(learners.standardise(X))
    memory = Memory.empty(x.shape[1]).joined(x[known], labels[known], 0.0, frame, rng)
    pool = Pool(
        time=0.0,
        recent=X[-c.FRAME_ROWS :],
        memory=memory,
        frame=frame,
        boundaries={},
        readings={},
        settled=None,
        filters=_fit_filters(tracker, x[known], labels[known]),
        learners=learners.joined(X[known], labels[known], 0.0, learners_frame, rng),
        learners_frame=learners_frame,
        with_estimator=with_estimator,
        scores=Scores.none(),
        blend=Blend({}, {}, 0.0),
        strangeness=NOTHING_STRANGE,
    )
    return refitted(pool, tracker, X)


def meet(
    pool: Pool, tracker: TrackerState, X: Array, untied: Array, dt: float, rng: np.random.Generator
) -> Pool:
    """Absorb a batch's rows, with no labels. ``tracker`` is as it was before them."""
    before = {"tracker": tracker.hypotheses[0], **pool.filters}
    pool = pool._replace(time=pool.time + dt)
    if not tracker.rigid:
        pool = pool._replace(filters=_followed(pool.filters, untied, np.full(len(X), UNLABELLED), dt))
    if not len(X):
        return weighed(pool, tracker)
    window = X if len(X) >= c.FRAME_ROWS else np.vstack([pool.recent, X])[-c.FRAME_ROWS :]
    pool = _aligned(pool._replace(recent=window[-c.FRAME_ROWS :]), tracker, window)
    x = thinned(filled(tracker.view.standardise(window), pool.frame.centre))
    accounts = accounts_of(tracker, pool)
    drawn = {
        name: mixture.draw(before[name], c.SCORED_ROWS, dt, rng)[0] for name in accounts if name in before
    }
    ignored = tracker.pins.cautious and tracker.pins.mean_drift == 0
    distances = {} if ignored else _distances(pool, accounts, x, drawn)
    pool = weighed(pool._replace(scores=pool.scores.with_rows(distances, len(X))), tracker)
    leader = max(accounts, key=pool.blend.weights.__getitem__)
    forecast = tracker.view.restore(drawn[leader], X.shape[1]) if leader in drawn else None
    return pool._replace(strangeness=_strangeness(pool, window, forecast))


def learn(
    pool: Pool,
    before: Pool,
    tracker: TrackerState,
    batch: tuple[Array, Array, Codes, float],
    answers: dict[str, Array],
    rng: np.random.Generator,
) -> Pool:
    """Use the labels of a batch that ``before`` has met, to become ``pool`` and give these ``answers``."""
    X, untied, labels, dt = batch
    x, known = tracker.view.standardise(X), labels != UNLABELLED
    scores, time, classes = pool.scores, pool.time, len(pool.memory.shares)
    if (old := known & (labels < classes)).any():
        votes = {name: answer[old] for name, answer in answers.items()}
        votes.setdefault("boundary", votes["still"])
        if jumped(votes, labels[old]):
            # A boundary that has jumped would have had to guess.
            votes["boundary"] = np.full_like(votes["still"], 1 / classes)
            time += c.JUMP_TIME
        scores = scores.with_labels(votes, labels[old], pool.blend)
    filters = pool.filters
    if not tracker.rigid:
        grown = {
            name: mixture.with_classes(one, _pinned(one), x, labels) for name, one in before.filters.items()
        }
        filters = _followed(grown, untied, labels, dt)
    pool = pool._replace(
        time=time,
        memory=pool.memory.joined(x[known], labels[known], time, pool.frame, rng),
        learners=pool.learners.joined(X[known], labels[known], time, pool.learners_frame, rng),
        filters=filters,
        scores=scores,
    )
    return refitted(pool, tracker, X if len(X) >= c.FRAME_ROWS else pool.recent)


def refitted(pool: Pool, tracker: TrackerState, X: Array) -> Pool:
    """Fit the boundaries to the memory as it now is, and align them with the latest rows."""
    boundaries = members.fit_boundaries(pool.memory, accounts_of(tracker, pool), pool.time)
    return weighed(_aligned(pool._replace(boundaries=boundaries), tracker, X), tracker)


def weighed(pool: Pool, tracker: TrackerState) -> Pool:
    """Bring the blend up to date with the scores."""
    return pool._replace(blend=pool.scores.blend(accounts_of(tracker, pool), tracker.rigid))


def votes(
    pool: Pool, tracker: TrackerState, X: Array, steps_ahead: float, fit: Fit | None
) -> dict[str, Array]:
    """Return the probabilities, of shape (row, class), of each account in the blend but the beam search."""
    x, accounts = tracker.view.standardise(X), pool.blend.weights
    found = pool.learners.votes(accounts, pool.learners_frame, X, fit)
    for name in accounts:
        if name in pool.readings:
            found[name] = pool.readings[name].answer(pool.boundaries, x)
        elif name in pool.filters:
            found[name] = mixture.answers(pool.filters[name], x, steps_ahead)
    if pool.settled is not None:
        found["settled"] = mixture.answers(pool.settled, pool.frame.into(x), 0.0)
    return found


def _distances(pool: Pool, accounts: Collection[str], x: Array, drawn: dict[str, Array]) -> dict[str, float]:
    """Return the energy distance of each account's forecast from the rows, with a charge for hindsight."""
    distance, labels = EnergyDistance(x), pool.memory.label
    found = {name: distance(sample) for name, sample in drawn.items()}
    readings = {name: pool.readings[name] for name in ("still", "shares", "rescaled") if name in accounts}
    if "rescaled" in accounts:
        readings["settled"] = Reading("rescaled", pool.frame, pool.memory.ratios)
    for name, reading in readings.items():
        charge = c.HINDSIGHT * (reading.boundary == "rescaled")
        charge += c.SHARES_HINDSIGHT * (len(reading.ratios) - 2) * (name in ("shares", "rescaled"))
        found[name] = distance(*reading.forecast(pool.boundaries, labels)) + charge / len(x)
    return {
        name: found[name if name in found else "settled" if "rescaled" in name else "still"]
        for name in accounts
    }


def _strangeness(pool: Pool, X: Array, forecast: Array | None) -> Strangeness:
    """Compare the rows with the labelled ones, unless a common shift or a ``forecast`` explains them."""
    learners = pool.learners
    x, known = (
        learners.standardise(thinned(X)),
        learners.standardise(thinned(learners.memory.x, c.MEMORY_ROWS)),
    )
    found = Strangeness.of(x, known)
    if not found.too_many:
        return found
    shift = np.median(filled(x), axis=0) - np.median(filled(known), axis=0)
    explanations = [known + shift * (np.ptp(filled(known), axis=0) > 0)]
    if forecast is not None and not pool.strangeness.too_many:  # or it has absorbed such
        explanations.append(learners.standardise(forecast))
    return min(found, *(Strangeness.of(x, rows) for rows in explanations), key=lambda one: one.share)


def _aligned(pool: Pool, tracker: TrackerState, X: Array) -> Pool:
    accounts, memory, x = accounts_of(tracker, pool), pool.memory, tracker.view.standardise(X)
    frame, x = Frame.of(x, pool.frame), thinned(x)
    readings, guesses = members.read(accounts, memory, pool.boundaries, frame, x, _free_shares(tracker.pins))
    learners_frame = Frame.of(pool.learners.standardise(X), pool.learners_frame)
    pool = pool._replace(frame=frame, readings=readings, settled=None, learners_frame=learners_frame)
    if tracker.rigid:  # its filters have no vote, and only describe where the labelled classes now lie
        shift = frame.centre - memory.frames.centre if "rescaled" in accounts else 0.0
        pool = pool._replace(filters=_fit_filters(tracker, memory.x + shift, memory.label))
    if "settled" not in accounts:
        return pool
    guesses += [mixture.answers(pool.filters[name], x, 0.0) for name in c.FILTERS if name in accounts]
    return pool._replace(settled=members.settle(memory, frame, tracker.pins, x, np.mean(guesses, axis=0)))


def _free_shares(pins: Pins) -> bool:
    return not pins.cautious and pins.share_drift != 0


def _fit_filters(tracker: TrackerState, x: Array, labels: Codes) -> dict[str, Hypothesis]:
    names = list(c.FILTERS)[: 1 if tracker.rigid else None]
    return {name: members.fit_filter(name, tracker.pins, x, labels) for name in names}


def _followed(filters: dict[str, Hypothesis], x: Array, labels: Codes, dt: float) -> dict[str, Hypothesis]:
    data = mixture.standard_blocks(x, labels)
    return {
        name: mixture.evolve([one], data, dt, (), _pinned(one), None)[0][0] for name, one in filters.items()
    }


def _pinned(hypothesis: Hypothesis) -> Pins:
    return Pins(**hypothesis.dynamics._asdict())
