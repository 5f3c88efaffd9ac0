"""The hypotheses that a first labelled batch supports, and whether unlabelled rows may move them.

Unlabelled rows reward a better density, which on real data is often a worse classifier. So each structure is
refitted to the same rows with their labels hidden. If it wanders off to other clusters
than the classes, it would do the same on the stream, and it is not used.
"""

import warnings
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from driftbayes.models import COVARIANCES, UNLABELLED, Mixture, describe_groups, slice_classes

from ..numerics.arrays import Array
from . import constants as c
from .hypothesis import Hypothesis, Pins, classify, update_all
from .moments import POOLED, STILL, Codes, Dynamics, Moments, Shape, covariance_parameters
from .rows import Blocks, standard_blocks
from .update import absorb


class HeldOut(NamedTuple):
    """How a classifier did on labelled rows of the first batch to which it was not fitted."""

    claimed: Array  # (row,) the probability of each answer
    right: NDArray[np.bool]  # (row,)

    @classmethod
    def of(cls, probabilities: Array, labels: Codes) -> "HeldOut":
        """Mark probabilities of shape (row, class)."""
        return cls(probabilities.max(axis=1), probabilities.argmax(axis=1) == labels)


class Candidate(NamedTuple):
    """A structure fitted to the labelled rows, with its marks."""

    hypothesis: Hypothesis  # its weight is the held-out log density of rows and labels
    label_scores: Array  # (row,) the held-out log probability of each label
    held_out: HeldOut
    steady: bool  # with the labels hidden, few rows changed class
    well_specified: bool  # with the labels hidden, the density gained no more than chance would give


class Verdict(NamedTuple):
    """How far the first batch lets the tracker be trusted."""

    doubted: bool  # its classes are far from Gaussian, as in most measured data, or overlap and are not quite
    rigid: bool  # no structure kept to the classes once the labels were hidden
    search: bool  # the beam search is worth running: not if rigid, or if doubted with few rows for its width
    held_out: HeldOut  # of the leading structure


def first_hypotheses(
    x: Array, labels: Codes, pins: Pins, rng: np.random.Generator
) -> tuple[list[Hypothesis], Verdict]:
    """Return hypotheses for the standardised rows ``x``, best first, and how far to trust them."""
    x, labels = tame(x, labels)
    # Rows go to folds, and to the sample that is marked, evenly within each class.
    order = rng.permutation(len(x))
    order = order[np.argsort(labels[order], kind="stable")]
    x, labels = x[order], labels[order]
    rank = np.arange(len(x)) - np.searchsorted(labels, labels)
    stride = -(-len(x) // c.MOST_MARKED_ROWS)
    fold = np.where(
        (rank % stride == 0) & (np.bincount(labels)[labels] > stride), rank // stride % c.FOLDS, -1
    )

    covariances = ("diagonal", "pooled", "full") if pins.covariance is None else (pins.covariance,)
    tails = (np.inf, c.HEAVY_TAILS) if pins.tail_df is None else (pins.tail_df,)
    scarce = np.bincount(labels).min() < c.SCARCE_ROWS * x.shape[1]
    candidates = []
    partitions = list(_partitions(x, labels, pins, rng))
    for (membership, owner), covariance, tail_df in product(partitions, covariances, tails):
        options = [
            _mark(
                x,
                labels,
                fold,
                membership,
                owner,
                Shape(COVARIANCES.index(covariance), tail_df, ridge),
                shrinkage,
            )
            for shrinkage, ridge in c.REGULARISERS[: None if scarce else 1]
        ]
        best = max(options, key=lambda option: option.label_scores.sum())
        candidates.append(options[0] if _as_good(options[0], best, c.SCORE_ERRORS / 2) else best)

    best = max(candidates, key=lambda candidate: candidate.label_scores.sum())
    errors = c.SCORE_ERRORS / (1 + scarce)
    good = [candidate for candidate in candidates if _as_good(candidate, best, errors)]
    trusted = [candidate for candidate in good if candidate.steady or candidate.well_specified]
    marked = np.bincount(labels[fold >= 0], minlength=1)
    if entangled := bool(
        np.count_nonzero(~best.held_out.right) > c.ENTANGLED * (marked.sum() - marked.max())
    ):
        # With no gap between the classes, unlabelled rows place the boundary only if the model is right.
        densest = max(candidates, key=lambda candidate: candidate.hypothesis.log_weight)
        trusted = trusted if densest.well_specified else []
    ranked = sorted(trusted or good, key=lambda one: -one.hypothesis.log_weight)
    hypotheses, held_out = [one.hypothesis for one in ranked], ranked[0].held_out
    if pins.cautious is False or (pins.complete and not pins.cautious):
        return hypotheses, Verdict(doubted=False, rigid=False, search=True, held_out=held_out)
    rigid = bool(pins.cautious) or not trusted
    gaussian = [one.hypothesis.log_weight for one in candidates if np.isinf(one.hypothesis.shape.tail_df)]
    heavy = pins.tail_df is None and hypotheses[0].log_weight > max(gaussian) + c.HEAVY_TAILS_GAP
    component = partitions[-1][0].argmax(axis=1)
    heavy |= pins.tail_df is None and any(_far_from_normal(x[component == k]) for k in np.unique(component))
    vague = entangled and any(_jarque_bera(x[labels == code]) > c.NOT_NORMAL for code in np.unique(labels))
    return hypotheses, Verdict(rigid or heavy or vague, rigid, not (rigid or (heavy and scarce)), held_out)


def with_first_dynamics(hypotheses: list[Hypothesis], pins: Pins) -> list[Hypothesis]:
    """Pair each structure with a few very different kinds of drift."""
    return [
        hypothesis.child(
            0.0, dynamics=dynamics, moments=hypothesis.moments.with_unknown_velocity(dynamics.common_drift)
        )
        for hypothesis in hypotheses
        for dynamics in dict.fromkeys(pins.apply(Dynamics(*scales)) for scales in c.FIRST_DYNAMICS)
    ]


def first_mixture(x: Array, labels: Codes, hypothesis: Hypothesis, seed: int) -> Mixture:
    """Fit the structure of ``hypothesis`` to labelled, standardised rows."""
    x, labels = tame(x, labels)
    pins = Pins(components=tuple(np.bincount(hypothesis.moments.owner)))
    ((membership, owner),) = _partitions(x, labels, pins, np.random.default_rng(seed))
    moments = group_moments(x, membership, owner, hypothesis.shape, shrinkage=1.0)
    return Mixture(owner, moments.weight, moments.mean, moments.covariance)


def tame(x: Array, labels: Codes) -> tuple[Array, Codes]:
    """Return the labelled rows, less those that are wildly far from the rest of their class."""
    keep = labels != UNLABELLED
    for code in range(labels.max() + 1):
        own = np.ma.masked_invalid(x[labels == code])
        distance = np.ma.filled(np.abs(own - np.ma.median(own, axis=0)), 0.0).max(axis=1)
        keep[labels == code] = distance <= c.WILD_DISTANCE * max(
            np.quantile(distance, 0.75, method="lower"), 1.0
        )
    return x[keep], labels[keep]


def _jarque_bera(x: Array) -> float:
    """Return the largest, over columns, of that statistic against normality."""
    rows = np.ma.masked_invalid(x)
    z = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    statistic = rows.count(axis=0) / 6 * ((z**3).mean(axis=0) ** 2 + ((z**4).mean(axis=0) - 3) ** 2 / 4)
    return float(np.ma.filled(statistic, 0.0).max())


def _far_from_normal(x: Array) -> bool:
    """Is a column of these rows skewed, heavy-tailed or two-valued, both beyond doubt and by much?"""
    return _jarque_bera(x) > max(c.NOT_NORMAL, c.FAR_FROM_NORMAL * len(x))


def _as_good(candidate: Candidate, best: Candidate, errors: float) -> bool:
    """Is the labels' held-out score within so many standard errors, or a trifle, of the best?"""
    gap = best.label_scores - candidate.label_scores
    return gap.sum() <= errors * np.sqrt((gap**2).sum()) + c.SCORE_SLACK * len(gap)


def _partitions(
    x: Array, labels: Codes, pins: Pins, rng: np.random.Generator
) -> Iterator[tuple[Array, Codes]]:
    """Yield ``membership`` and ``owner`` for one component per class, and for as many as BIC prefers."""
    classes = labels.max() + 1
    if pins.components is None:
        yield slice_classes(x, labels, [1] * classes)
        choices = [range(1, c.MOST_COMPONENTS + 1)] * classes
    else:
        choices = [range(count, count + 1) for count in np.resize(pins.components, classes)]
    parts = [_cluster(x[labels == code], choices[code], rng) for code in range(classes)]
    owner = np.repeat(np.arange(classes), [part.shape[1] for part in parts])
    membership = np.zeros((len(x), len(owner)))
    for code, part in enumerate(parts):
        membership[np.ix_(labels == code, owner == code)] = part
    if pins.components is not None or len(owner) > classes:
        yield membership, owner


def _cluster(x: Array, counts: range, rng: np.random.Generator) -> Array:
    """Return the rows' membership of the Gaussian mixture, of one of ``counts``, with the best BIC."""
    rows, features = x.shape
    best, best_bic = slice_classes(x, np.zeros(rows, dtype=np.int64), [counts[0]])[0], np.inf
    # A component needs several rows for each of its parameters, or it is a fit to outliers or to ties.
    least = c.ROWS_PER_PARAMETER * (features + 1) * (features + 2) // 2
    if counts[-1] == 1 or rows < least * max(counts[0], 2):
        return best
    from sklearn.mixture import GaussianMixture  # slow to import, and a resumed stream never needs it

    x = np.ma.filled(np.ma.masked_invalid(x) - np.ma.masked_invalid(x).mean(axis=0), 0.0)
    x /= np.maximum(x.std(axis=0), 1e-12)
    sample = x[:: -(-rows // c.MOST_MARKED_ROWS)]
    for count in counts:
        if count > best.shape[1] + c.CLUSTER_PATIENCE or rows < least * count:
            break
        seed = int(rng.integers(2**32))
        mixture = GaussianMixture(
            count,
            reg_covar=c.CLUSTER_RIDGE,
            n_init=c.CLUSTER_STARTS,
            init_params="k-means++",
            random_state=seed,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            membership = mixture.fit(sample).predict_proba(x)
        if (bic := mixture.bic(sample)) < best_bic and membership.sum(axis=0).min() >= least:
            best, best_bic = membership, bic
    return best


def _mark(
    x: Array, labels: Codes, fold: Codes, membership: Array, owner: Codes, shape: Shape, shrinkage: float
) -> Candidate:
    """Fit a structure, score it by cross-validation, and refit it without labels."""

    def fit(rows: NDArray[np.bool] | slice) -> Hypothesis:
        return Hypothesis(
            shape, STILL, group_moments(x[rows], membership[rows], owner, shape, shrinkage), 0.0
        )

    classes = int(labels.max()) + 1
    probabilities, density = np.zeros((len(x), classes)), 0.0
    for part in range(fold.max() + 1):
        held, trained = fold == part, fit(fold != part)
        data = standard_blocks(x[held], labels[held])
        probabilities[held] = classify([trained], data, held.sum(), classes, 0.0)[0].T
        density += update_all([trained], data, 0.0)[0].evidence
    marked = np.flatnonzero(fold >= 0)
    label_scores = np.log(probabilities[marked, labels[marked]] + c.LABEL_ERROR)
    held_out = HeldOut.of(probabilities[marked], labels[marked])

    whole = fit(slice(None))._replace(log_weight=density)
    sample = x[fold >= 0]
    hidden = standard_blocks(sample, np.full(len(sample), UNLABELLED))
    return Candidate(whole, label_scores, held_out, *_refit_unlabelled(whole, hidden, len(sample), classes))


def group_moments(x: Array, membership: Array, owner: Codes, shape: Shape, shrinkage: float) -> Moments:
    """Return the belief that rows of known membership give. Heavy tails reweight the rows."""
    covariance = COVARIANCES[shape.covariance]
    rows = np.maximum(membership.sum(axis=0), 1e-3)
    moments = Moments.of(describe_groups(x, membership + 1e-9, owner, covariance, shrinkage), rows, shape)  # type: ignore[arg-type]
    for _ in range(c.REWEIGHTINGS if np.isfinite(shape.tail_df) else 0):
        residual = np.nan_to_num(x - moments.mean[:, None])
        distance = (residual @ np.linalg.inv(moments.covariance) * residual).sum(axis=2).T
        precision = (shape.tail_df + x.shape[1]) / (shape.tail_df + distance)
        mixture = describe_groups(x, membership * precision + 1e-9, owner, covariance, shrinkage)  # type: ignore[arg-type]
        moments = Moments.of(mixture, rows, shape)._replace(weight=moments.weight)
    return moments


def _refit_unlabelled(fitted: Hypothesis, hidden: Blocks, rows: int, classes: int) -> tuple[bool, bool]:
    """Refit without labels. Did few rows change class, and did the density gain no more than by chance?"""
    shape, moments = fitted.shape, fitted.moments
    count, features = moments.mean.shape
    loose = moments._replace(
        spread=moments.spread + np.diag(np.repeat([1.0, 0.0], count)),
        covariance_rows=moments.covariance_rows / c.REFIT_DISCOUNT,
        weight_rows=moments.weight_rows / c.REFIT_DISCOUNT,
    )
    refitted = absorb(hidden, loose, shape, STILL._replace(share_drift=1.0), 0.0, c.REFIT_PASSES)[0]
    frozen = [fitted.child(0.0, moments=belief.frozen()) for belief in (moments, refitted)]
    before, after = (
        classify([hypothesis], hidden, rows, classes, 0.0)[0].argmax(axis=0) for hypothesis in frozen
    )
    gain = np.diff([outcome.evidence for outcome in update_all(frozen, hidden, 0.0)])[0]
    # If the model is right, twice the gain is at most chi-squared on the number of parameters (Hausman,
    # 1978).
    covariances = 1 if shape.covariance == POOLED else count
    parameters = count * (features + 1) + covariances * covariance_parameters(shape, features)
    steady = bool(np.count_nonzero(before != after) <= c.MOST_DISAGREEMENT * rows)
    return steady, bool(2 * gain < parameters + c.REFIT_GAIN_ERRORS * np.sqrt(2 * parameters))
