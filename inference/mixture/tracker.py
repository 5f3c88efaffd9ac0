"""A step of the tracker: a pure function from a state and a batch to the next state and its diagnostics."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from driftbayes.models import UNLABELLED

from ..numerics.arrays import Array
from . import constants as c
from .beam import evolve
from .hypothesis import Hypothesis, Pins, classify
from .initialisation import HeldOut, first_hypotheses, with_first_dynamics
from .moments import Codes, Moments, Shape
from .rows import Blocks, to_blocks
from .single import with_classes
from .view import View


class TrackerState(NamedTuple):
    """The beam search after a step."""

    seed: int
    step: int
    pins: Pins
    view: View
    shapes: tuple[Shape, ...]  # those that the first batch found trustworthy; with none there is no search
    hypotheses: tuple[Hypothesis, ...]  # best first
    doubted: bool  # the first batch's classes are not Gaussian, so the search never answers alone
    rigid: bool  # nor are they clusters, so unlabelled rows must not move them one by one
    trusted: Hypothesis | None = None  # the last leader before batches stopped fitting

    @property
    def classes(self) -> int:
        return max(self.hypotheses[0].moments.owner.tolist()) + 1

    @property
    def reported(self) -> tuple[Hypothesis, ...]:
        """The hypotheses that describe the classes to the user, the leading one first."""
        return self.hypotheses if self.trusted is None else (self.trusted,)


class Diagnostics(NamedTuple):
    """What a step found."""

    probabilities: Array  # (class, row) after the update
    log_evidence: float  # per row, in standardised units
    unexplained: float  # the share of rows that fit no class
    fits: bool  # once the classes have moved, few rows do


def start(X: Array, labels: Codes, view: View, pins: Pins, seed: int) -> tuple[TrackerState, HeldOut]:
    """Start from a batch with labelled rows of every class."""
    x = view.standardise(view.without_ties(X, seed, 0))
    hypotheses, verdict = first_hypotheses(x, labels, pins, np.random.default_rng([seed, 0]))
    shapes = tuple(dict.fromkeys(hypothesis.shape for hypothesis in hypotheses)) if verdict.search else ()
    best = hypotheses[0].log_weight
    hypotheses = with_first_dynamics([hypothesis.child(best) for hypothesis in hypotheses], pins)
    tracker = TrackerState(seed, 0, pins, view, shapes, tuple(hypotheses), verdict.doubted, verdict.rigid)
    return tracker, verdict.held_out


def advance(tracker: TrackerState, X: Array, labels: Codes, dt: float) -> tuple[TrackerState, Diagnostics]:
    """Absorb one batch. Labels past the tracker's classes start new ones."""
    seed, step, pins, view, shapes, before, doubted, rigid, trusted = tracker
    data, rows, untied = _blocks(tracker, X, labels), len(X), view.without_ties(X, seed, step + 1)
    training = data if untied is X else _blocks(tracker, untied, labels)
    if trusted is not None:  # the batches that fitted no class may have been a passing fault
        before += (trusted._replace(dynamics=before[0].dynamics, log_weight=-c.RETURN_COST),)
    if data.labelled and labels.max() >= tracker.classes:
        before = tuple(with_classes(one, pins, view.standardise(X), labels) for one in before)

    rng = None if pins.complete else np.random.default_rng([seed, step + 1])
    hypotheses, best, shocked = evolve(before, training, dt, shapes, pins, rng)
    tracker = TrackerState(seed, step + 1, pins, view, shapes, tuple(hypotheses), doubted, rigid, trusted)
    found = _diagnose(tracker, data, rows, best.evidence, best.prior if best.surprised else None)
    if shocked:  # a split or a jump may have hidden the strange rows since
        unforeseen = np.count_nonzero(_novelty(before[0], data, rows, dt) > c.UNFORESEEN) / max(rows, 1)
        found = found._replace(unexplained=max(found.unexplained, float(unforeseen)))
    return tracker, found


def diagnose(tracker: TrackerState, X: Array) -> Diagnostics:
    """Classify a batch that the hypotheses have absorbed, but whose evidence is not known."""
    return _diagnose(tracker, _blocks(tracker, X), len(X), np.nan)


def too_many(unexplained: float, rows: int) -> bool:
    """Is this share of rows that fit no class more than stray rows would make?"""
    return bool(unexplained * rows > c.STRAYS + c.MOST_UNEXPLAINED * rows)


def probabilities(
    tracker: TrackerState, X: Array, steps_ahead: float, voters: Sequence[Hypothesis] = ()
) -> Array:
    """Return the leader's class probabilities, or the average of ``voters``', of shape (class, row)."""
    voters = voters or tracker.hypotheses[:1]
    return classify(voters, _blocks(tracker, X), len(X), tracker.classes, steps_ahead)[0]


def novelty(tracker: TrackerState, X: Array, steps_ahead: float) -> Array:
    """Return ``-log10`` of the share of the nearest component that lies as far out as each row."""
    return _novelty(tracker.reported[0], _blocks(tracker, X), len(X), steps_ahead)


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
    leader = tracker.hypotheses[0]
    probabilities, nearest = classify([leader], data, rows, tracker.classes, 0.0)
    limits = _unusual_distances(data.x.shape[1], leader.shape.tail_df)
    limit = limits[-1] if data.complete else limits[data.width.reshape(-1)[:rows].astype(int)]
    if prior is not None:
        # A bad batch stretches the covariances until it fits, so it is judged by the new means and the old
        # ones.
        unstretched = leader.child(0.0, moments=leader.moments._replace(covariance=prior.covariance))
        limit = np.minimum(limit, c.MOST_STRETCH * (nearest + 2))
        nearest = classify([unstretched], data, rows, tracker.classes, 0.0)[1]
    unexplained = np.count_nonzero(nearest > limit) / max(rows, 1)
    return Diagnostics(probabilities, evidence / max(rows, 1), unexplained, not too_many(unexplained, rows))


@cache
def _unusual_distances(features: int, df: float) -> Array:
    """Return the squared distance past which a row is unusual, by its number of values, from 0 up."""
    width = np.maximum(np.arange(features + 1), 1)
    return (
        special.chdtri(width, c.UNUSUAL) if np.isinf(df) else width * special.fdtri(width, df, 1 - c.UNUSUAL)
    )
