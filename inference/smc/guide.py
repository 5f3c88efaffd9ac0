"""The guided proposal: noise that leans towards the observation.

One Newton search finds where the likelihood meets the predicted cloud of particles, and the log likelihood is
replaced by its quadratic there. Each particle's transition is linear in its noise, or nearly, so that
quadratic gives each particle a Gaussian posterior for its noise. The approximations only shape the proposal:
the weights use the true likelihood and the true density of what was drawn.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..numerics.arrays import Array
from ..numerics.counter_rng import generator
from ..numerics.resampling import systematic
from ..numerics.weights import normalise
from ..state_space.stage import Stage

PILOT_PARTICLES = 512
PRIOR_SHARES = (0.02, 0.5, 0.9)
"""Some of the noise comes from its prior, which bounds the weights. The poorer the quadratic, the more."""

_STEP_LENGTHS = 2.0 ** np.arange(1, -12, -1)
_CHUNK_ENTRIES = 2**21


@dataclass(frozen=True)
class Quadratic:
    """``log likelihood ≈ slope @ u - u @ curvature @ u / 2``, where ``u = whiten @ (signals - mode)``."""

    mode: Array
    whiten: Array
    slope: Array
    curvature: Array


class Guide:
    """The proposal for one step's data, fitted to the particles ``previous`` and their ``weights``."""

    def __init__(self, stage: Stage, previous: Array, weights: Array, segment: Array, key: int) -> None:
        self._stage, self._segment, self._rng = stage, segment, generator(key)
        count = PILOT_PARTICLES + 2 * len(stage.signal_rows)
        move = self._mover(previous[:, systematic(weights, self._rng.random(count))])
        with np.errstate(all="ignore"):
            pilot = move(self._rng.standard_normal((stage.noise_size, count)))
            self._quadratic = _expand(stage, pilot, segment)
            self.has_other_modes = bool(
                self._quadratic and _has_valley(stage, pilot, self._quadratic, segment)
            )
            """If so, the guide would lose them, and the bootstrap is safer."""
            self._share = PRIOR_SHARES[0] if self.has_other_modes else self._best_share(move, count)

    def _best_share(self, move: Callable[..., Array], count: int) -> float:
        """Return the prior's share that gives the weights of pilot draws the least second moment."""
        stage, noise = self._stage, self._rng.standard_normal((self._stage.noise_size, count))
        if self._quadratic is None:
            return PRIOR_SHARES[0]
        odds = _steer(stage, move, self._quadratic, noise, 0.5, self._rng)
        squares = 2 * stage.log_likelihood(move(noise), self._segment) + _log_ratio(odds, 0.5)
        return min(PRIOR_SHARES, key=lambda share: normalise(squares + _log_ratio(odds, share))[1])

    def look_ahead(self, previous: Array) -> Array:
        """Return each particle's approximate log density of the data, less a constant.

        It is flat where the step has draws that are not guided, since it would then hang on their luck,
        and where the quadratic is poor.
        """
        stage, quadratic = self._stage, self._quadratic
        if quadratic is None or _is_partly_guided(stage) or self._share > PRIOR_SHARES[0]:
            return np.zeros(previous.shape[1])
        with np.errstate(all="ignore"):
            parts = [_condition(stage, move, quadratic, noise)[2] for move, noise in self._chunks(previous)]
        return np.concatenate(parts)

    def propose(self, previous: Array) -> tuple[Array, Array]:
        """Return the new state, and each particle's log ratio of prior to proposal density."""
        states, ratios = [], []
        with np.errstate(all="ignore"):
            for move, noise in self._chunks(previous):
                odds = np.zeros(noise.shape[1])
                if self._quadratic is not None:
                    odds = _steer(self._stage, move, self._quadratic, noise, self._share, self._rng)
                ratios.append(_log_ratio(odds, self._share))
                states.append(move(noise))
        return np.concatenate(states, axis=1), np.concatenate(ratios)

    def _chunks(self, previous: Array) -> Iterator[tuple[Callable[..., Array], Array]]:
        """Yield a mover and prior noise for as many particles at a time as their matrices allow."""
        size = self._stage.noise_size
        chunk = max(_CHUNK_ENTRIES // (size * max(size, len(self._stage.signal_rows))), 16)
        for start in range(0, previous.shape[1], chunk):
            origins = previous[:, start : start + chunk]
            yield self._mover(origins), self._rng.standard_normal((size, origins.shape[1]))

    def _mover(self, origins: Array) -> Callable[..., Array]:
        seed = int(self._rng.integers(2**63))  # draws that are not guided stay put while the noise is varied
        stage, segment = self._stage, self._segment
        return lambda noise, among=slice(None): stage.evaluate(
            stage.advance, segment, origins[:, among], noise, key=seed
        )


def _is_partly_guided(stage: Stage) -> bool:
    return bool(stage.advance.draws) or len(stage.guided_noise) < stage.noise_size


def _has_valley(stage: Stage, pilot: Array, quadratic: Quadratic, segment: Array) -> bool:
    """Whether the likelihood dips on the way from the pilot's better particles to the mode."""
    heights = np.nan_to_num(stage.log_likelihood(pilot, segment), nan=-np.inf, neginf=-np.inf)
    best, rows = np.argsort(-heights)[: len(heights) // 4], stage.signal_rows
    between = np.tile(pilot[:, best], 3)
    between[rows] += np.repeat([0.25, 0.5, 0.75], len(best)) * (quadratic.mode[:, None] - between[rows])
    return bool((stage.log_likelihood(between, segment).reshape(3, -1) < heights[best] - 1).any())


def _expand(stage: Stage, pilot: Array, segment: Array) -> Quadratic | None:
    """Expand the log likelihood about the mode of its product with a Gaussian fitted to ``pilot``."""
    assert stage.gradient is not None
    rows, gradient, arguments = stage.signal_rows, stage.gradient, stage.arguments(segment)
    pilot = pilot[:, (np.abs(pilot[rows]) < 1e150).all(axis=0)]
    if pilot.shape[1] < 2:
        return None
    centre, spread = pilot[rows].mean(axis=1), pilot[rows].std(axis=1)
    spread[spread == 0] = 1.0
    standard = (pilot[rows] - centre[:, None]) / spread[:, None]
    variances, directions = np.linalg.eigh(standard @ standard.T / pilot.shape[1])
    sd, directions = np.sqrt(variances[variances > 1e-10]), directions[:, variances > 1e-10]
    if not len(sd):
        return None
    # In these coordinates the prediction is standard normal, so the search is free of the model's units.
    basis, whiten = spread[:, None] * directions * sd, (directions / sd).T / spread

    def states(points: Array) -> Array:
        state = np.repeat(pilot[:, :1], points.shape[1], axis=1)
        state[rows] = centre[:, None] + basis @ points
        return state

    def best_of(points: Array) -> tuple[Array, float]:
        heights = stage.log_likelihood(states(points), segment) - (points**2).sum(axis=0) / 2
        heights[~np.isfinite(heights)] = -np.inf
        return points[:, heights.argmax()], heights.max()

    point, height = best_of(np.zeros((len(sd), 1)))
    if height == -np.inf:
        point, height = best_of(whiten @ (pilot[rows] - centre[:, None]))
    offsets, quadratic = 1e-5 * np.c_[np.zeros(len(sd)), np.eye(len(sd))], None
    for _ in range(100):
        slopes = basis.T @ gradient(states(point[:, None] + offsets), *arguments)[0][rows]
        if not np.isfinite(slopes).all():
            break
        bend = (slopes[:, :1] - slopes[:, 1:]) / 1e-5
        values, vectors = np.linalg.eigh((bend + bend.T) / 2)
        curvature = (vectors * np.maximum(values, 0)) @ vectors.T
        quadratic = Quadratic(centre + basis @ point, whiten, slopes[:, 0], curvature)
        direction = vectors @ (vectors.T @ (slopes[:, 0] - point) / np.maximum(np.abs(1 + values), 1))
        if direction @ (slopes[:, 0] - point) < 1e-2:
            break
        candidate, higher = best_of(point[:, None] + direction[:, None] * _STEP_LENGTHS)
        if not higher > height:
            break
        point, height = candidate, higher
    return quadratic


def _condition(
    stage: Stage, move: Callable[..., Array], quadratic: Quadratic, noise: Array
) -> tuple[Array, Array, Array]:
    """Return each particle's Gaussian for its guided noise: a mean, a precision's root, and a log mass."""
    guided, point = stage.guided_noise, noise.copy()
    point[guided] = 0.0

    def position(at: Array, among: slice = slice(None)) -> Array:
        return (quadratic.whiten @ (move(at, among)[stage.signal_rows] - quadratic.mode[:, None])).T

    def jacobian(among: slice) -> Array:
        base, nudges = position(point[:, among], among), 0.05 * np.eye(stage.noise_size)[guided]
        columns = [position(point[:, among] + nudge[:, None], among) - base for nudge in nudges]
        return np.nan_to_num(
            np.stack(columns, axis=1) / 0.05, posinf=0.0, neginf=0.0
        )  # (particles, noise, u)

    here = position(point)
    for _ in range(15):  # once, if the transition is linear in the noise
        few = jacobian(slice(None, None, max(noise.shape[1] // 8, 1)))
        slopes = few[:1] if np.allclose(few, few[0], rtol=1e-4) and few[0].any() else jacobian(slice(None))
        pulled = slopes @ quadratic.curvature
        precision = pulled @ slopes.mT
        precision[~(np.abs(precision).max(axis=(1, 2)) < 1e13)] = 0.0
        root = np.linalg.cholesky(precision + np.eye(len(guided)))
        at_zero = here - _times(slopes.mT, point[guided].T)
        force = slopes @ quadratic.slope - _times(pulled, at_zero)
        mean = _solve(root, _solve(root, force, transposed=False), transposed=True)
        mean = np.where(np.isfinite(mean), mean, 0.0)
        point[guided] = mean.T
        here = position(point)
        error = here - at_zero - _times(slopes.mT, mean)
        if not np.median(np.nan_to_num(((error @ quadratic.curvature) * error).sum(axis=1))) > 0.05:
            break
    height = here @ quadratic.slope - ((here @ quadratic.curvature) * here).sum(axis=1) / 2
    return mean, root, height - (mean**2).sum(axis=1) / 2 - _log_determinant(root)


def _log_determinant(root: Array) -> Array:
    return np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1)


def _times(matrices: Array, vectors: Array) -> Array:
    return vectors @ matrices[0].T if len(matrices) == 1 else np.matvec(matrices, vectors)


def _solve(root: Array, vectors: Array, *, transposed: bool) -> Array:
    """Solve with lower-triangular matrices or their transposes, for all particles at once."""
    solution, size = vectors.copy(), vectors.shape[1]
    for i in reversed(range(size)) if transposed else range(size):
        known = root[:, i + 1 :, i] * solution[:, i + 1 :] if transposed else root[:, i, :i] * solution[:, :i]
        solution[:, i] = (solution[:, i] - known.sum(axis=1)) / root[:, i, i]
    return solution


def _steer(
    stage: Stage,
    move: Callable[..., Array],
    quadratic: Quadratic,
    noise: Array,
    share: float,
    rng: np.random.Generator,
) -> Array:
    """Replace the guided part of ``noise`` by draws from the proposal, and return the guide's log odds."""
    mean, root, _ = _condition(stage, move, quadratic, noise)
    count, size = mean.shape
    # Student-t tails cover a skewed posterior. With this many degrees of freedom they cost a few percent.
    freedom = 12 + 4 * size
    prior = noise[stage.guided_noise].T
    stretch = np.sqrt(freedom / rng.chisquare(freedom, (count, 1)))
    drawn = np.where(
        rng.random((count, 1)) < share, prior, mean + _solve(root, prior * stretch, transposed=True)
    )
    noise[stage.guided_noise] = drawn.T

    distance = (_times(root.mT, drawn - mean) ** 2).sum(axis=1)
    log_guide = (
        math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2) - size / 2 * math.log(freedom * math.pi)
    )
    log_guide += _log_determinant(root) - (freedom + size) / 2 * np.log1p(distance / freedom)
    log_prior = -((drawn**2).sum(axis=1) + size * math.log(2 * math.pi)) / 2
    return log_guide - log_prior


def _log_ratio(odds: Array, share: float) -> Array:
    """Return the log ratio of the prior to its mixture with the guide, from the guide's ``odds`` on it."""
    return -np.logaddexp(math.log(share), math.log1p(-share) + odds)
