"""The moves of the beam search: how the kind of drift, and the classes' structure, may change.

Each change has a cost in nats, the negative log of its prior probability in one step. The next batches'
evidence must repay it.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from driftbayes.models import Mixture

from ..numerics.arrays import Array
from . import constants as c
from .hypothesis import Hypothesis, Pins, classify
from .moments import DIAGONAL, POOLED, SPHERICAL, Codes, Moments, Shape
from .rows import Blocks


def dynamics_moves(parent: Hypothesis, pins: Pins) -> list[tuple[str, float]]:
    """List the moves to a neighbouring point on the grid of any drift scale that is not pinned."""
    moves = []
    for (name, grid), value in zip(c.GRIDS.items(), parent.dynamics, strict=True):
        if getattr(pins, name) is None:
            # The value need not be on the grid: a checkpoint may come from a version with another.
            below, above = bisect_left(grid, value) - 1, bisect_right(grid, value)
            moves += [(name, grid[other]) for other in (below, above) if 0 <= other < len(grid)]
    # Shares that have once left the labelled ones have no reason to stand still again.
    return [move for move in moves if move != ("share_drift", 0.0)]


def complexity_penalty(hypothesis: Hypothesis, unlabelled: float, fullness: float) -> float:
    """Return what a hypothesis pays, in nats, to keep its freedoms for a batch that is so full.

    Spare components and drifting shares are how one class takes another's rows. No model is exactly right, so
    they always gain a little density, and must gain more than this.
    """
    shares = c.SHARE_PENALTY * unlabelled if hypothesis.dynamics.share_drift else 0.0
    return shares + c.COMPONENT_PENALTY * fullness * len(hypothesis.moments.owner)


def free_shares(parent: Hypothesis, pins: Pins, cost: float, moments: Moments) -> Hypothesis:
    """Return a child whose class shares are to be learned afresh, unless they are pinned."""
    dynamics = pins.apply(
        parent.dynamics._replace(share_drift=parent.dynamics.share_drift or c.FREED_SHARE_DRIFT)
    )
    return parent.child(
        cost, dynamics=dynamics, moments=moments._replace(weight_rows=float(len(moments.owner)))
    )


def switch_dynamics(parent: Hypothesis, name: str, value: float) -> Hypothesis:
    moments = parent.moments
    if name == "velocity_drift" and parent.dynamics.velocity_drift == 0:
        moments = moments.with_unknown_velocity(parent.dynamics.common_drift)
    # Too much drift only widens the intervals, but too little leaves the truth outside them.
    cost = c.GRID_MOVE_COST
    if name in ("mean_drift", "variance_drift"):
        cost -= math.copysign(c.UPWARD_DISCOUNT, value - getattr(parent.dynamics, name))
    return parent.child(cost, dynamics=parent.dynamics._replace(**{name: value}), moments=moments)


def restructure(
    parent: Hypothesis, shapes: Sequence[Shape], pins: Pins, rng: np.random.Generator
) -> list[Hypothesis]:
    """Propose another of the trusted ``shapes``, or a split of a component."""
    moments = parent.moments
    if rng.random() < c.RESHAPE_CHANCE:
        near = [
            shape
            for shape in shapes
            if (shape.covariance == parent.shape.covariance) != (shape.tail_df == parent.shape.tail_df)
        ]
        if not near:
            return []
        shape = near[rng.integers(len(near))]
        return [parent.child(c.RESHAPE_COST, shape=shape, moments=reshape(moments, shape))]
    if pins.components is not None:
        return []
    # Modes that are parting show first as a component that has grown long.
    length = np.einsum("kii->k", np.linalg.solve(moments.unit, moments.covariance))
    chosen = int(
        np.argmax(np.log(moments.weight) + c.SPLIT_PREFERENCE * np.log(length) + rng.gumbel(size=len(length)))
    )
    if np.count_nonzero(moments.owner == moments.owner[chosen]) < c.MOST_COMPONENTS:
        return [parent.child(c.SPLIT_COST, moments=reshape(_split(moments, chosen), parent.shape))]
    return []


def shocks(parent: Hypothesis, pins: Pins) -> Iterator[Hypothesis]:
    """For a batch that no hypothesis had forecast, propose jumps, turns, new shares and new spreads."""
    moments, count = parent.moments, len(parent.moments.owner)
    if pins.mean_drift is None:
        for common, own in c.JUMP_VARIANCES:
            spread = moments.spread.copy()
            spread[:count, :count] += common + own * np.eye(count)
            yield parent.child(c.SHOCK_COST, moments=moments._replace(spread=spread))
    if pins.velocity_drift is None and parent.dynamics.velocity_drift > 0:
        motion = moments.motion.copy()
        motion[count:] = 0
        turned = moments._replace(motion=motion).with_unknown_velocity(parent.dynamics.common_drift)
        yield parent.child(c.SHOCK_COST, moments=turned)
    if pins.share_drift is None:
        weight = (1 - c.SHOCK_EVEN_SHARE) * moments.weight + c.SHOCK_EVEN_SHARE / count
        yield free_shares(parent, pins, c.SHOCK_COST, moments._replace(weight=weight))
    if pins.variance_drift is None:
        rows = np.minimum(moments.covariance_rows, c.SHOCK_COVARIANCE_ROWS * len(moments.unit))
        yield parent.child(c.SHOCK_COST, moments=moments._replace(covariance_rows=rows))


def new_shares(parent: Hypothesis, pins: Pins, data: Blocks, dt: float) -> list[Hypothesis]:
    """Propose that only the shares have changed, as when a class is absent, if that explains enough.

    The update moves means first, and would draw an absent class into its neighbour before it tried this.
    """
    old, worth = parent.moments.weight, data.worth.reshape(-1)
    even = parent.child(0.0, moments=parent.moments._replace(weight=np.full_like(old, 1 / len(old))))
    density, new = classify([even.by_component()], data, len(worth), len(old), dt)[0], even.moments.weight
    for _ in range(c.SHARE_PASSES):
        rows = new * (density @ (worth / (new @ density))) + c.SHARE_PRIOR_ROWS
        new = rows / rows.sum()
    if worth @ np.log(new @ density / (old @ density)) < c.SHOCK_COST + len(old):
        return []
    return [free_shares(parent, pins, c.SHOCK_COST, parent.moments._replace(weight=new))]


def repairs(
    parent: Hypothesis, pins: Pins, x: Array, labels: Codes, membership: Array
) -> Iterator[Hypothesis]:
    """Propose that tracks have been swapped or lost, given labelled rows that contradict them.

    ``membership``, of shape (component, row), is where the rows ``x`` would go without their labels.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    moments = parent.moments
    classes, count = moments.owner.max() + 1, len(moments.owner)
    labelled = labels[:, None] == np.arange(classes)
    votes = membership @ labelled  # (component, class)
    owned = moments.owner[:, None] == np.arange(classes)

    swapped = linear_sum_assignment(owned.T @ votes + c.SWAP_TIE_VOTES * np.eye(classes), maximize=True)[1][
        moments.owner
    ]
    outvoted = (votes + c.OWNER_VOTES * owned).argmax(axis=1)
    for owner in np.unique([swapped, outvoted], axis=0):
        if (owner != moments.owner).any() and len(np.unique(owner)) == classes:
            yield parent.child(c.RELABEL_COST, moments=moments._replace(owner=owner))

    motion, spread, weight = moments.motion.copy(), moments.spread.copy(), moments.weight.copy()
    for code in np.flatnonzero((votes * owned).sum(axis=0) < labelled.sum(axis=0) / 2):
        own = np.flatnonzero(owned[:, code])
        centre = np.average(motion[own], axis=0, weights=weight[own])
        motion[own] += _median(x[labels == code], centre) - centre
        motion[count + own] = 0
        spread[own, own] += c.RESTART_VARIANCE
        weight[own] = np.maximum(weight[own], c.RESTART_SHARE * labelled[:, code].mean() / len(own))
    found = moments._replace(motion=motion, spread=spread, weight=weight / weight.sum())
    yield free_shares(parent, pins, c.RELABEL_COST, found)


def add_class(parent: Hypothesis, pins: Pins, x: Array, share: float) -> Hypothesis:
    """Add a class at its first labelled rows ``x``, shaped at first like the average component."""
    moments, count = parent.moments, len(parent.moments.owner)
    grown = moments.select(np.append(np.arange(count), 0))
    average = Mixture(moments.owner, moments.weight, moments.mean, moments.covariance).average_covariance
    grown.owner[count] = moments.owner.max() + 1
    grown.motion[count], grown.motion[-1] = _median(x, moments.weight @ moments.mean), 0.0
    grown.spread[[count, -1]] = grown.spread[:, [count, -1]] = 0.0
    grown.spread[count, count] = c.RESTART_VARIANCE
    if parent.shape.covariance != POOLED:
        grown.covariance[count], grown.covariance_rows[count] = average, len(average) + 2.0
    grown = grown._replace(weight=np.append((1 - share) * moments.weight, share))
    return free_shares(parent, pins, 0.0, grown.with_unknown_velocity(0.0, only=count))


def reshape(moments: Moments, shape: Shape) -> Moments:
    """Return the nearest belief whose covariances have ``shape``."""
    covariance, rows = moments.covariance, moments.covariance_rows
    if shape.covariance == POOLED:
        covariance = np.zeros_like(covariance) + np.einsum("k,kij->ij", moments.weight, covariance)
        rows = np.full_like(rows, rows.max())
    elif shape.covariance == DIAGONAL:
        covariance = covariance * np.eye(len(moments.unit))
    elif shape.covariance == SPHERICAL:
        covariance = np.einsum("kii->ki", covariance).mean(axis=1)[:, None, None] * np.eye(len(moments.unit))
    return moments._replace(covariance=covariance, covariance_rows=rows)


def _median(x: Array, otherwise: Array) -> Array:
    """Return each column's median, or ``otherwise`` where it has no values."""
    return np.nanmedian(np.where(np.isnan(x).all(axis=0), otherwise, x), axis=0)


def _split(moments: Moments, k: int) -> Moments:
    """Part component ``k`` along its longest axis, keeping its mean and covariance."""
    count = len(moments.owner)
    lengths, axes = np.linalg.eigh(moments.covariance[k])
    offset = c.SPLIT_OFFSET * np.sqrt(lengths[-1]) * axes[:, -1]
    halves = [k, k + 1]
    parted = moments.select(np.array([*range(k + 1), *range(k, count)]))
    parted = parted._replace(weight_rows=min(moments.weight_rows, c.SPLIT_WEIGHT_ROWS * count))
    parted.weight[halves] /= 2
    parted.motion[halves] += [offset, -offset]
    parted.covariance[halves] -= np.outer(offset, offset)
    parted.covariance_rows[halves] = min(
        moments.covariance_rows[k] / 2, c.SPLIT_COVARIANCE_ROWS * len(offset)
    )
    parted.spread[halves, halves] += c.SPLIT_MEAN_VARIANCE
    velocities = [k + count + 1, k + count + 2]
    parted.spread[velocities, velocities] += c.SPLIT_VELOCITY_VARIANCE
    return parted
