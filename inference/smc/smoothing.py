"""A cloud of particles, and paths through its past given all the data so far."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array, Indices
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from ..state_space.stage import Stage
from .liu_west import StaticsGivenState, log_kernel
from .loop import Weights

CANDIDATES = 64
"""How many other parents a path weighs against its own at each step back."""


class CloudState(NamedTuple):
    """A cloud of particles between two steps. Its arrays are never changed."""

    steps: int  # taken so far
    log_evidence: float
    recent: tuple[StepData, ...]  # the latest steps' data
    particles: Array  # (width, particles)
    weights: Weights
    ancestors: Indices | None  # in the state before; None if the step did not resample
    needs_guide: bool
    wear: float  # the sum of 1 / ESS over the resamplings that moved static parameters
    trouble: str = ""


def parents(state: CloudState, chosen: Indices) -> Indices:
    """Return where the ``chosen`` particles of ``state`` were in the state before."""
    return chosen if state.ancestors is None else state.ancestors[chosen]


def sample_paths(
    space: StateSpace,
    history: Sequence[CloudState],
    segments: Sequence[Array],
    draws: int,
    rng: np.random.Generator,
) -> list[Array]:
    """Draw paths through consecutive states, and return each step's part, of shape (width, draws).

    Following particles' parents gives valid paths that soon all merge. So each path
    redraws its parent at every step from among its own and some others, in proportion to the transition
    density. That leaves the smoothing posterior unchanged and takes time linear in the particles. A step
    whose transition has no density keeps its own parent.
    """
    chosen = equal_weight(history[-1].weights.normalised, draws, rng)
    path = [history[-1].particles[:, chosen]]
    statics = path[0][: space.stages[0].static_size]
    for later, earlier in zip(history[:0:-1], history[-2::-1], strict=True):
        chosen = parents(later, chosen)
        if space.stage(earlier.steps).transition_density:
            with one_blas_thread():
                chosen = _redraw_parents(space, earlier, later, path[-1], chosen, rng)
        path.append(earlier.particles[:, chosen])
        path[-1][: len(statics)] = statics
    path.reverse()
    with one_blas_thread():
        for place, state in enumerate(history):
            if place or state.steps == 1:
                before = path[place - 1] if place else np.empty((0, draws))
                path[place] = rejoin(space.stage(state.steps - 1), before, path[place], segments[place])
    return path


def rejoin(stage: Stage, before: Array, state: Array, segment: Array) -> Array:
    """Return ``state`` with the standardised steps that lead to it from ``before``.

    A non-centred path carries its latest step, which belongs to its own parent and static parameters. Once
    those are replaced, the steps no longer add up to the path. Newton's method finds the ones that do, where
    the path determines them.
    """
    drawn = np.arange(0 if len(before) else stage.static_size)
    rows, arguments = np.r_[drawn, stage.core_rows], stage.arguments(segment)
    if len(rows) != stage.noise_size or stage.static_size + len(stage.core_rows) == stage.width:
        return state
    noise, nudges = np.zeros((len(rows), state.shape[1])), 1e-3 * np.eye(len(rows))[..., None]
    with np.errstate(all="ignore"):
        for _ in range(20):
            (reached,) = stage.advance(before, noise, *arguments)
            nudged = [stage.advance(before, noise + nudge, *arguments)[0] - reached for nudge in nudges]
            slopes = np.stack(nudged)[:, rows].T / 1e-3  # (path, row, noise)
            slopes[~np.isfinite(np.linalg.slogdet(slopes)[1])] = np.nan
            change = np.linalg.solve(slopes, (state - reached)[rows].T[..., None])[..., 0].T
            change[drawn] = change[drawn].clip(-1, 1)  # a whole step can overshoot a prior's tail
            noise += change
            if not (np.abs(change) > 1e-5).any():
                break
    (reached,) = stage.advance(before, noise, *arguments)
    reached = np.where((np.abs(change) <= 1e-5).all(axis=0), reached, state)
    reached[rows] = state[rows]
    return reached


def _redraw_parents(
    space: StateSpace,
    earlier: CloudState,
    later: CloudState,
    children: Array,
    own: Indices,
    rng: np.random.Generator,
) -> Indices:
    stage, weights = space.stage(earlier.steps), earlier.weights.normalised
    assert stage.transition_density is not None
    others = equal_weight(weights, CANDIDATES * len(own), rng).reshape(CANDIDATES, -1)
    candidates = np.vstack([own, others])  # (candidate, path)
    repeated = np.tile(children, len(candidates))
    origins = earlier.particles.take(candidates.ravel(), axis=1)
    (scores,) = stage.evaluate(stage.transition_density, stage.segment(later.recent), origins, repeated)
    if size := stage.static_size:
        # A path keeps its static parameters, so its parent's must be near them.
        fitted = StaticsGivenState.fit(space.stage(earlier.steps - 1), earlier.particles, weights)
        means = fitted.means.take(candidates.ravel(), axis=1)
        scores = scores + log_kernel(repeated[:size], origins[:size], means, fitted.axes, CANDIDATES)
    scores = np.where(np.isfinite(scores), scores, -np.inf).reshape(candidates.shape)
    return candidates[(scores + rng.gumbel(size=scores.shape)).argmax(axis=0), np.arange(len(own))]
