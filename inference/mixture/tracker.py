"""The whole filter: a pure function from a state and a batch to the next state and its diagnostics."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from driftbayes.models import UNLABELLED

from ..numerics.arrays import Array
from . import caution, proposals
from . import constants as c
from .beam import evolve
from .hypothesis import Hypothesis, Pins, classify
from .initialisation import first_hypotheses, with_first_dynamics
from .moments import Codes, Moments, Shape
from .rows import Blocks, to_blocks
from .view import View


class TrackerState(NamedTuple):
    """The filter's state."""

    seed: int
    step: int
    pins: Pins
    view: View
    shapes: tuple[Shape, ...]  # those that the first batch found trustworthy
    hypotheses: tuple[Hypothesis, ...]  # best first
    rigid: bool  # the hypotheses are a rigid committee
    holding: tuple[Hypothesis, ...] = ()  # the committee that answers while batches fit no class
    calm: int = 0  # batches that have fitted since the last that did not

    @property
    def classes(self) -> int:
        return max(self.hypotheses[0].moments.owner.tolist()) + 1

    @property
    def voters(self) -> tuple[Hypothesis, ...]:
        """The hypotheses whose predictions are averaged, the leading one first."""
        if self.holding or self.rigid:
            return self.holding or self.hypotheses
        return tuple(voter for voter in self.hypotheses[: c.VOTERS] if voter.log_weight > -c.CONTENDER_GAP)


class Diagnostics(NamedTuple):
    """What a step found."""

    probabilities: Array  # (class, row) after the update
    log_evidence: float  # per row, in standardised units
    unexplained: float  # the share of rows that fit no class


def start(X: Array, labels: Codes, view: View, pins: Pins, seed: int) -> tuple[TrackerState, Diagnostics]:
    """Start from a batch with labelled rows of every class."""
    x = view.standardise(view.without_ties(X, seed, 0))
    hypotheses, rigid = first_hypotheses(x, labels, pins, np.random.default_rng([seed, 0]))
    shapes = tuple(dict.fromkeys(hypothesis.shape for hypothesis in hypotheses))
    best = hypotheses[0].log_weight
    hypotheses = [hypothesis.child(best) for hypothesis in hypotheses]
    hypotheses = caution.rigid_committee(hypotheses, pins) if rigid else with_first_dynamics(hypotheses, pins)
    tracker = TrackerState(seed, 0, pins, view, shapes, tuple(hypotheses), rigid)
    return tracker, _diagnose(tracker, _blocks(tracker, X), len(X), np.nan)


def advance(tracker: TrackerState, X: Array, labels: Codes, dt: float) -> tuple[TrackerState, Diagnostics]:
    """Absorb one batch. Labels past the tracker's classes start new ones."""
    data = _blocks(tracker, X, labels)
    if data.labelled:
        tracker = _add_classes(tracker, X, labels)
    seed, step, pins, view, shapes, before, rigid, holding, calm = tracker
    rows, classes, untied = len(X), tracker.classes, view.without_ties(X, seed, step + 1)
    training = data if untied is X else _blocks(tracker, untied, labels)
    if rigid:
        tracker = tracker._replace(
            step=step + 1, hypotheses=tuple(caution.update_rigid(before, training, dt, pins))
        )
        return tracker, _diagnose(tracker, data, rows, np.nan)

    rng = np.random.default_rng([seed, step + 1]) if None in pins[:-1] else None
    returns = [holding[0]._replace(dynamics=before[0].dynamics, log_weight=-c.RETURN_COST)] if holding else []
    hypotheses, best, shocked = evolve([*before, *returns], training, dt, shapes, pins, rng)
    tracker = TrackerState(seed, step + 1, pins, view, shapes, tuple(hypotheses), rigid)
    found = _diagnose(tracker, data, rows, best.evidence, best.prior if best.surprised else None)
    fits = found.unexplained <= c.MOST_UNEXPLAINED or found.unexplained * rows <= c.STRAYS
    if shocked:  # a split or a jump may have hidden the strange rows since
        unforeseen = np.count_nonzero(_novelty(before[0], data, rows, dt) > c.UNFORESEEN) / max(rows, 1)
        found = found._replace(unexplained=max(found.unexplained, float(unforeseen)))
    if pins.cautious is False or (fits and not holding):
        return tracker, found

    committee = caution.update_holding(holding or caution.holding_committee(before), training, dt)
    cautious = classify(committee, data, rows, classes, 0.0)[0]
    calm = calm + (rows > 0) if fits else 0
    agreed = rows and np.mean(cautious.argmax(axis=0) == found.probabilities.argmax(axis=0)) > c.AGREEMENT
    if calm >= c.CALM_STEPS or (fits and agreed):
        return tracker, found
    return tracker._replace(holding=tuple(committee), calm=calm), found._replace(probabilities=cautious)


def probabilities(tracker: TrackerState, X: Array, steps_ahead: float) -> Array:
    """Return class probabilities, of shape (class, row)."""
    return classify(tracker.voters, _blocks(tracker, X), len(X), tracker.classes, steps_ahead)[0]


def votes(tracker: TrackerState, X: Array) -> tuple[Array, Array]:
    """Return every hypothesis's probabilities, of shape (hypothesis, class, row), and their weights."""
    data, members = _blocks(tracker, X), tracker.holding + tracker.hypotheses
    weights = special.softmax([member.log_weight for member in members])
    return np.array(
        [classify([member], data, len(X), tracker.classes, 0.0)[0] for member in members]
    ), weights


def novelty(tracker: TrackerState, X: Array, steps_ahead: float) -> Array:
    """Return ``-log10`` of the share of the nearest component that lies as far out as each row."""
    return _novelty(tracker.voters[0], _blocks(tracker, X), len(X), steps_ahead)


def _novelty(leader: Hypothesis, data: Blocks, rows: int, steps_ahead: float) -> Array:
    nearest = classify([leader], data, rows, len(leader.moments.owner), steps_ahead)[1]
    width, df = np.maximum(data.width.reshape(-1)[:rows], 1), leader.shape.tail_df
    tail = special.chdtrc(width, nearest) if np.isinf(df) else special.fdtrc(width, df, nearest / width)
    # Where the tail underflows, its leading term keeps the rows in order.
    return np.where(tail > 1e-300, -np.log10(np.maximum(tail, 1e-300)), 300 + np.log10(1 + nearest))


def _blocks(tracker: TrackerState, X: Array, labels: Codes | None = None) -> Blocks:
    moments = tracker.hypotheses[0].moments
    labels = np.full(len(X), UNLABELLED) if labels is None else labels
    return to_blocks(X, labels, *tracker.view[:3], moments.weight @ moments.mean)


def _diagnose(
    tracker: TrackerState, data: Blocks, rows: int, evidence: float, prior: Moments | None = None
) -> Diagnostics:
    """Classify a batch that has been absorbed. Given the leader's ``prior``, see what it did to that."""
    voters = tracker.voters
    leader = voters[0]
    probabilities, nearest = classify(voters, data, rows, tracker.classes, 0.0)
    limits = _unusual_distances(data.x.shape[1], leader.shape.tail_df)
    limit = limits[-1] if data.complete else limits[data.width.reshape(-1)[:rows].astype(int)]
    if prior is not None:
        # A bad batch stretches the covariances until it fits, so it is judged by the new means and the old
        # ones.
        unstretched = leader.child(0.0, moments=leader.moments._replace(covariance=prior.covariance))
        limit = np.minimum(limit, c.MOST_STRETCH * (nearest + 2))
        nearest = classify([unstretched], data, rows, tracker.classes, 0.0)[1]
    unexplained = np.count_nonzero(nearest > limit) / max(rows, 1)
    return Diagnostics(probabilities, evidence / max(rows, 1), unexplained)


@cache
def _unusual_distances(features: int, df: float) -> Array:
    """Return the squared distance past which a row is unusual, by its number of values, from 0 up."""
    width = np.maximum(np.arange(features + 1), 1)
    return (
        special.chdtri(width, c.UNUSUAL) if np.isinf(df) else width * special.fdtri(width, df, 1 - c.UNUSUAL)
    )


def _add_classes(tracker: TrackerState, X: Array, labels: Codes) -> TrackerState:
    for code in range(tracker.classes, labels.max() + 1):
        x = tracker.view.standardise(X[labels == code])
        share = min(max(len(x) / np.count_nonzero(labels != UNLABELLED), c.LEAST_NEW_SHARE), 1 / (code + 1))
        tracker = tracker._replace(
            hypotheses=tuple(
                proposals.add_class(member, tracker.pins, x, share) for member in tracker.hypotheses
            ),
            holding=tuple(proposals.add_class(member, tracker.pins, x, share) for member in tracker.holding),
        )
    return tracker
