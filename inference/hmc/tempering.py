"""Sequential Monte Carlo from one density to another (Del Moral, Doucet and Jasra, 2006).

The densities between are ``start^(1 - β) end^β``. Each rise of β halves the effective sample size. A quarter
of the particles then survive, and each leaves four states of its own Hamiltonian chain (Dau and Chopin, 2022,
"Waste-free sequential Monte Carlo"). Each half of the particles moves by a metric fitted to the other half.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..numerics.arrays import Array
from ..numerics.lanes import LANES
from ..numerics.resampling import equal_weight
from ..numerics.weights import normalise
from .chains import by_chain, rank_for
from .kernel import LogDensity, Move, Points
from .rescaling import RescalingKernel, fit_moves

type Family = Callable[[float], LogDensity]
"""The density at each β from 0 to 1."""

MOST_TEMPERATURES = 400
_KEPT_ESS = 0.5
_STATES = 4  # that each survivor leaves
_MOST_MOVES, _MOST_LEAPS = 12, 48  # at one temperature, and in one move
_MEMORY = 0.6  # moves go on while a coordinate's correlation with its start is higher


class TooFarError(ArithmeticError):
    """Tempering did not arrive within its limit of temperatures, or lost all its particles."""


@dataclass(frozen=True)
class Tempered:
    """Particles of equal weight at the end of a family."""

    points: Points
    diverged: Array
    log_ratio: float
    """The log of the end's mass over the start's."""
    least_ess: float
    temperatures: int


def between(start: LogDensity, end: LogDensity) -> Family:
    """Return the geometric path between two densities."""

    def at(power: float) -> LogDensity:
        def density(position: Array) -> tuple[Array, Array]:
            (low, low_gradient), (high, high_gradient) = start(position), end(position)
            return (1 - power) * low + power * high, (1 - power) * low_gradient + power * high_gradient

        return start if power == 0 else end if power == 1 else density

    return at


def largest_rise(log_weights: Array, slope: Array, most: float, share: float) -> float:
    """Return the power of ``exp(slope)``, up to ``most``, that leaves about that share of the particles.

    Where the zeros or the weights alone leave less, it is most of what they leave.
    """

    def ess(power: float) -> float:
        return normalise(log_weights + power * slope)[2]

    wanted = min(share * len(slope), 0.7 * ess(1e-300))
    if ess(most) >= wanted:
        return most
    low, high = math.log(1e-300), math.log(most)
    for _ in range(18):
        middle = (low + high) / 2
        low, high = (middle, high) if ess(math.exp(middle)) >= wanted else (low, middle)
    return math.exp(low)


def temper(
    family: Family,
    position: Array,
    log_weights: Array,
    cost: float,
    rng: np.random.Generator,
    most: int = MOST_TEMPERATURES,
    report: Callable[[float], None] = lambda share: None,
) -> Tempered:
    """Carry weighted draws of ``family(0)``, whose gradient takes ``cost`` operations, to ``family(1)``.

    Raises
    ------
    TooFarError
        If that takes more than ``most`` temperatures.
    """
    (size, count), power = position.shape, 0.0
    log_ratio, least, step = 0.0, float(count), 1.2 * size**-0.25
    for temperatures in range(1, most + 1):
        low, high = Points.at(family(0.0), position), Points.at(family(1.0), position)
        with np.errstate(invalid="ignore"):
            slope = np.nan_to_num(high.log_density - low.log_density, False, -np.inf, -np.inf, -np.inf)
        rise = largest_rise(log_weights, slope, 1 - power, _KEPT_ESS)
        weights, log_total, ess = normalise(log_weights + rise * slope)
        if not ess:
            break
        log_ratio += log_total - normalise(log_weights)[1]
        power, least = 1.0 if rise == 1 - power else power + rise, min(least, ess)
        chosen = np.sort(equal_weight(weights, count, rng))
        low, high = low.take(chosen), high.take(chosen)
        points = Points(
            low.position, *((1 - power) * a + power * b for a, b in zip(low[1:], high[1:], strict=True))
        )
        points, diverged, step = _moved(family(power), points, step, rank_for(size, cost), power == 1, rng)
        position, log_weights = points.position, np.zeros(count)
        report(power)
        if power == 1:
            return Tempered(points, diverged, log_ratio, least, temperatures)
    raise TooFarError(f"{temperatures} temperatures reached a power of {power:.2g}")


def _moved(
    density: LogDensity, points: Points, step: float, rank: int, is_last: bool, rng: np.random.Generator
) -> tuple[Points, Array, float]:
    """Renew resampled particles, in which copies are neighbours. Also return divergences, and a step size."""
    halves = np.array_split(np.arange(len(points.log_density)), 2)
    parts, diverged = [], []
    for own, others in zip(halves, halves[::-1], strict=True):
        # Measuring a funnel costs 12 gradients a coordinate, which is as much as the moves at this size.
        metric, funnels = fit_moves(density, points.take(others), rank, rng, len(own) if is_last else 0)
        kernel = RescalingKernel(metric, step, _MOST_LEAPS, funnels)
        survivors = -(-len(own) // (_STATES * LANES)) * LANES
        start = points.take(own[((np.arange(survivors) + rng.random()) * len(own) / survivors).astype(int)])
        moves, latest, failures, memories = list[Move](), start, 0, [1.0]
        while len(moves) < _STATES or (len(moves) < _MOST_MOVES and _is_worth_going_on(memories)):
            move = kernel.move(density, latest, rng)
            latest, kernel = move.points, kernel.tuned(move, 2.0 / math.sqrt(1 + len(moves)))
            if move.acceptance.mean() < 0.25 and failures < 20:  # the step size is still far out
                failures += 1
            else:
                moves.append(move)
                memories.append(_memory(start, latest))
        kept = [moves[(k + 1) * len(moves) // _STATES - 1] for k in range(_STATES)]
        spaced = np.arange(len(own)) * survivors * _STATES // len(own)
        parts.append(by_chain([move.points for move in kept]).take(spaced))
        diverged.append(np.stack([move.diverged for move in kept], axis=-1).ravel()[spaced])
        step = kernel.step
    return (
        Points(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True))),
        np.hstack(diverged),
        step,
    )


def _is_worth_going_on(memories: list[float]) -> bool:
    """Moves never make a particle forget its mode, so they stop when they gain little."""
    return memories[-1] > _MEMORY and memories[-3] - memories[-1] > 0.06


def _memory(start: Points, end: Points) -> float:
    """Return the highest correlation of a coordinate with its start."""
    a, b = (x.position - x.position.mean(axis=1, keepdims=True) for x in (start, end))
    with np.errstate(all="ignore"):
        correlations = (a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1))
    return float(np.nan_to_num(correlations, nan=1.0).max())
