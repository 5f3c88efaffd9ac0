"""Which columns to track, when there are too many to track them all or some have been constant so far.

Two things choose. A relevance model, which sees interactions, is fitted to recent labelled rows. And every
batch is screened for columns that have come to differ between the classes as they are tracked, which needs no
labels.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from driftbayes.models import UNLABELLED, describe_groups

from ..numerics.arrays import Array
from . import constants as c
from .hypothesis import Hypothesis
from .moments import Codes
from .proposals import reshape
from .tracker import TrackerState
from .view import View

type Relevance = Callable[[Array, Codes], Array]
"""From labelled rows to a number for each column, zero for those of no use."""


class Watch(NamedTuple):
    """What is known about all the columns, tracked or not."""

    most: int  # columns to track
    score: Array  # (column,) a discounted sum of chi-squared statistics for a difference between classes
    freedom: float  # and of their degrees of freedom
    X: Array  # the latest labelled rows, if the stream is wide
    labels: Codes
    patience: (
        int  # labelled rows between fits of the relevance model, or 0 for none; doubles while nothing changes
    )
    waited: int

    @property
    def flagged(self) -> Codes:
        """The columns that differ between classes, the clearest first."""
        limit = chdtri(self.freedom, c.SCREEN_FALSE_ALARMS / len(self.score)) if self.freedom else np.inf
        return np.argsort(-self.score, kind="stable")[: np.count_nonzero(self.score > limit)]


def is_wide(features: int, labelled: int) -> bool:
    """Are there so many features, for the labelled rows, that they would drown the useful ones?"""
    return features > c.ALWAYS_WIDE or features > max(c.NEVER_WIDE, labelled / 2)


def varying(X: Array) -> Codes:
    """Return the columns with more than one value."""
    return np.flatnonzero(np.fmax.reduce(X, axis=0) > np.fmin.reduce(X, axis=0))


def first_choice(X: Array, labels: Codes, relevance: Relevance) -> tuple[Codes, Watch | None]:
    """Return the columns to track from the first batch, and a watch on the rest if there are any."""
    known, columns = labels != UNLABELLED, varying(X)
    X, labels = X[known], labels[known]
    if not is_wide(len(columns), len(X)):
        watch = Watch(min(X.shape[1], c.ALWAYS_WIDE), np.zeros(X.shape[1]), 0.0, X[:0], labels[:0], 0, 0)
        return columns if len(columns) else np.arange(1), watch if len(columns) < X.shape[1] else None
    latest = slice(-c.RELEVANCE_ROWS, None)
    patience = min(max(len(X), c.RELEVANCE_WAIT[0]), c.RELEVANCE_ROWS)
    most = int(np.clip(len(X) // c.ROWS_PER_COLUMN, *c.TRACKED_COLUMNS))
    watch = Watch(most, np.zeros(X.shape[1]), 0.0, X[latest], labels[latest], patience, 0)
    watch = _screen(watch, X, np.eye(labels.max() + 1)[labels])
    chosen = _choose(watch, _relevant(relevance(X, labels)))
    return chosen if len(chosen) else np.sort(np.argsort(-watch.score, kind="stable")[:2]), watch


def revisit(
    tracker: TrackerState, watch: Watch, X: Array, labels: Codes, probabilities: Array, relevance: Relevance
) -> tuple[Watch, Codes | None, Array]:
    """After a batch, return the watch, the columns to track if they change, and the rows' classes."""
    known = labels != UNLABELLED
    membership = probabilities.T.copy()
    membership[known] = np.eye(tracker.classes)[labels[known]]
    trusted = known if tracker.rigid or tracker.trusted else np.ones(len(X), dtype=bool)
    watch = _screen(watch, X[trusted], membership[trusted])
    if watch.patience and known.any():
        watch = watch._replace(
            X=np.vstack([watch.X, X[known]])[-c.RELEVANCE_ROWS :],
            labels=np.append(watch.labels, labels[known])[-c.RELEVANCE_ROWS :],
            waited=watch.waited + int(known.sum()),
        )
    current = tracker.view.columns
    if len(X) < c.LEAST_ROWS:
        return watch, None, membership

    keep = current
    if due := (0 < watch.patience <= watch.waited and len(np.unique(watch.labels)) > 1):
        keep = _relevant(relevance(watch.X, watch.labels))
    chosen = np.intersect1d(_choose(watch, keep), np.union1d(current, varying(X)))
    changed = len(chosen) > 0 and not np.array_equal(chosen, np.sort(current))
    if due:
        patience = len(watch.X) if changed else min(2 * watch.patience, c.RELEVANCE_WAIT[1])
        watch = watch._replace(patience=patience, waited=0)
    return watch, chosen if changed else None, membership


def retrack(tracker: TrackerState, view: View, X: Array, membership: Array) -> TrackerState:
    """Move every hypothesis to the columns of ``view``. New ones start from their moments in ``X``."""
    old = np.isin(view.columns, tracker.view.columns)
    source = np.searchsorted(tracker.view.columns, view.columns[old])
    view = view._replace(centre=view.centre.copy(), scale=view.scale.copy())
    view.centre[old], view.scale[old] = tracker.view.centre[source], tracker.view.scale[source]
    x = view.standardise(view.without_ties(X, tracker.seed, 0))
    seen = describe_groups(x, membership + 1e-6, np.arange(tracker.classes), "diagonal")

    def move(hypothesis: Hypothesis) -> Hypothesis:
        moments = hypothesis.moments
        motion = np.vstack([seen.mean[moments.owner], np.zeros_like(seen.mean[moments.owner])])
        covariance, unit = seen.covariance[moments.owner], seen.average_covariance
        motion[:, old] = moments.motion[:, source]
        covariance[:, *np.ix_(old, old)] = moments.covariance[:, *np.ix_(source, source)]
        unit[np.ix_(old, old)] = moments.unit[np.ix_(source, source)]
        rows = np.minimum(moments.covariance_rows, float(len(X)))
        moved = moments._replace(motion=motion, covariance=covariance, unit=unit, covariance_rows=rows)
        return hypothesis._replace(moments=reshape(moved, hypothesis.shape))

    trusted = tracker.trusted and move(tracker.trusted)
    return tracker._replace(view=view, hypotheses=tuple(map(move, tracker.hypotheses)), trusted=trusted)


def _relevant(relevance: Array) -> Codes:
    return np.argsort(-relevance, kind="stable")[: np.count_nonzero(relevance)]


def _choose(watch: Watch, first: Codes) -> Codes:
    return np.sort(np.array(list(dict.fromkeys([*first, *watch.flagged]))[: watch.most], dtype=np.int64))


def _screen(watch: Watch, X: Array, membership: Array) -> Watch:
    """Add ``n R²`` of each column on the memberships, which is chi-squared if the column is noise."""
    if len(X) < c.LEAST_ROWS:
        return watch
    directions, sizes, _ = np.linalg.svd(membership - membership.mean(axis=0), full_matrices=False)
    directions = directions[:, sizes > 0.5]
    # Measuring from one of a column's own values keeps a constant column at exactly zero.
    x = np.clip(X, -1e100, 1e100)
    x -= np.fmax.reduce(x, axis=0)
    present = ~np.isnan(x)
    x = np.where(present, x - np.nansum(x, axis=0) / np.maximum(present.sum(axis=0), 1), 0.0)
    total = (x**2).sum(axis=0)
    score = len(X) * ((directions.T @ x) ** 2).sum(axis=0) / np.where(total > 0, total, 1.0)
    return watch._replace(
        score=c.SCREEN_MEMORY * watch.score + score,
        freedom=c.SCREEN_MEMORY * watch.freedom + directions.shape[1],
    )
