"""Moves along funnels: a scale changes, and all that it scales changes with it.

In a hierarchy the spread δ sets how narrow the effects are, so a Hamiltonian move can hardly change it. Given
δ, the other coordinates are taken to be Gaussian. In a basis that suits every δ, each has the precision

    p(δ) = 1 - λ + λ exp(κδ),

where λ is the share that the scale is responsible for, and κ is -2 in a centred model and 2 in a non-centred
one. A move proposes another δ and keeps each coordinate's z-score. Where the Gaussian is right this samples
δ's marginal, and elsewhere the Metropolis rule corrects it. It does for any form of a model what interweaving
(Yu and Meng, 2011) does with two. The map is that of Kleppe (2019), "Dynamically rescaled Hamiltonian Monte
Carlo for Bayesian hierarchical models".
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import eigh

from ..numerics.arrays import Array
from .kernel import Kernel, LogDensity, Move, Points
from .metric import Metric, fit_metric

_MOST_COORDINATES = 1200  # the basis is a dense matrix
_MIDDLE = 0.6  # of the draws
_MOST_SCALES, _MOST_ROUNDS = 8, 4
_BASES, _DRAWS = 4, 256  # at which curvatures are averaged, and gradients
_ACCEPTANCE = 0.45
_LEAST_SCALED = 1.5  # the sum of the squares of λ
_EXPONENTS = np.array([0, 0.5, 1])
_WORTHWHILE = 3.0  # a step, in the coordinate's SDs given the rest, of which a third must be accepted


@dataclass(frozen=True)
class Rescaling:
    """The move of one ``coordinate``. The basis spans the others, and has a row of zeros for this one."""

    coordinate: int
    centre: Array  # (size, 1)
    basis: Array  # (size, directions)
    dual: Array  # (directions, size), its inverse
    shares: Array  # λ, of shape (directions, 1)
    rate: float  # κ
    pulls: Array  # p(δ) times the mean is these (directions, 3) times 1, exp(κδ/2) and exp(κδ)
    step: float

    def _powers(self, position: Array) -> Array:
        return _powers(self.rate, position[self.coordinate] - self.centre[self.coordinate])

    def _given(self, position: Array) -> tuple[Array, Array]:
        """Return each direction's mean and SD."""
        powers = self._powers(position)
        precision = 1 - self.shares + self.shares * powers[2]
        return self.pulls @ powers / precision, precision**-0.5

    def straightened(self, position: Array) -> Array:
        """Return the points with z-scores in place of the other coordinates, along the same basis."""
        (mean, sd), held = self._given(position), self.dual @ (position - self.centre)
        return position + self.basis @ ((held - mean) / sd - held)

    def straighten(self, density: LogDensity) -> LogDensity:
        """Return the density of :meth:`straightened` points, which has the same mass and no funnel."""

        def straight(position: Array) -> tuple[Array, Array]:
            (mean, sd), z = self._given(position), self.dual @ (position - self.centre)
            log_density, gradient = density(position + self.basis @ (mean + sd * z - z))
            pull, powers = self.basis.T @ gradient, self._powers(position)
            # These are the derivatives of log p(δ), and of the mean, by δ.
            tightening = self.rate * self.shares * powers[2] * sd**2
            shift = self.rate * (self.pulls * _EXPONENTS) @ powers * sd**2 - mean * tightening
            gradient = gradient + self.dual.T @ ((sd - 1) * pull)
            gradient[self.coordinate] += (pull * shift - (1 + pull * sd * z) * tightening / 2).sum(axis=0)
            return log_density + np.log(sd).sum(axis=0), gradient

        return straight

    def move(self, density: LogDensity, start: Points, rng: np.random.Generator) -> tuple[Points, float]:
        """Make one move, which leaves ``density`` unchanged. Also return the mean chance of acceptance."""
        count, position = len(start.log_density), start.position.copy()
        position[self.coordinate] += self.step * rng.standard_normal(count)
        with np.errstate(all="ignore"):
            (mean, sd), (new_mean, new_sd) = self._given(start.position), self._given(position)
            held = self.dual @ (start.position - self.centre)
            position += self.basis @ (new_mean + (held - mean) * (new_sd / sd) - held)
            end = Points.at(density, position)
            gain = end.log_density - start.log_density + np.log(new_sd / sd).sum(axis=0)
        acceptance = np.exp(np.minimum(np.where(np.isfinite(gain), gain, -math.inf), 0.0))
        accepted = rng.random(count) < acceptance
        points = Points(*(np.where(accepted, new, old) for new, old in zip(end, start, strict=True)))
        return points, float(acceptance.mean())


@dataclass(frozen=True)
class RescalingKernel(Kernel):
    """A Hamiltonian move, and then a few rounds of moves along funnels."""

    rescalings: tuple[Rescaling, ...] = ()

    @property
    def _rounds(self) -> int:
        return min(1 + self.leaps // 8, _MOST_ROUNDS)

    @property
    def gradients(self) -> int:
        return self.leaps + self._rounds * len(self.rescalings)

    def tuned(self, move: Move, gain: float) -> Self:
        pairs = zip(self.rescalings, move.rescaled, strict=True)
        tuned = [replace(one, step=one.step * math.exp(gain * (rate - _ACCEPTANCE))) for one, rate in pairs]
        return replace(super().tuned(move, gain), rescalings=tuple(tuned))

    def move(self, density: LogDensity, start: Points, rng: np.random.Generator) -> Move:
        move, rates = super().move(density, start, rng), np.empty((self._rounds, len(self.rescalings)))
        points = move.points
        for turn, place in np.ndindex(rates.shape):
            points, rates[turn, place] = self.rescalings[place].move(density, points, rng)
        return move._replace(points=points, rescaled=tuple(rates.mean(axis=0)))


def fit_moves(
    density: LogDensity, draws: Points, rank: int, rng: np.random.Generator, largest: int = _MOST_COORDINATES
) -> tuple[Metric, tuple[Rescaling, ...]]:
    """Return a metric of that ``rank``, and moves along the funnels of a density of up to ``largest`` size.

    A neck's gradients would swamp all others, so the metric is that of the funnels' middles.
    """
    moves = _fit_rescalings(density, draws, rng) if 2 < len(draws.position) <= largest else ()
    if moves:
        scales = draws.position[[move.coordinate for move in moves]]
        distances = np.abs(scales - np.median(scales, axis=1, keepdims=True)) / scales.std(axis=1)[:, None]
        furthest = distances.max(axis=0)
        draws = draws.take(np.flatnonzero(furthest <= np.quantile(furthest, _MIDDLE)))
    return fit_metric(draws.position, draws.gradient, rank, rng), moves


def without_funnels(density: LogDensity, draws: Array, rng: np.random.Generator) -> tuple[LogDensity, Array]:
    """Return a density of the same mass that is more like a Gaussian, and the draws in its coordinates."""
    for move in fit_moves(density, Points.at(density, draws), 0, rng)[1]:
        density, draws = move.straighten(density), move.straightened(draws)
    return density, draws


def _powers(rate: float, shifts: Array) -> Array:
    return np.exp(rate * np.outer(_EXPONENTS, shifts))


def _fit_rescalings(density: LogDensity, draws: Points, rng: np.random.Generator) -> tuple[Rescaling, ...]:
    slowest, spreads = _slowest(draws), draws.position.std(axis=1)
    some = draws.take(rng.permutation(len(draws.log_density))[:_DRAWS]) if slowest else draws
    moves = (_fit(density, some, k, float(spreads[k])) for k in slowest if _scales_others(density, some, k))
    return tuple(move for move in moves if move is not None and _is_worthwhile(move, density, some, rng))


def _slowest(draws: Points) -> list[int]:
    """Return the few coordinates that the log density follows most, by forward selection.

    Fresh momenta change the log density by a variance of about half the size, so one that explains a good
    part of that is slow to move (Betancourt, 2016).
    """
    x = draws.position - draws.position.mean(axis=1, keepdims=True)
    x /= x.std(axis=1, keepdims=True) + 1e-300
    chosen, rest = list[int](), draws.log_density - draws.log_density.mean()
    while len(chosen) < _MOST_SCALES:
        slopes = x @ rest / len(rest)
        slopes[chosen] = 0.0
        best = int(np.abs(slopes).argmax())
        if not slopes[best] ** 2 > max(len(x) / 8, 2, rest.var() / 12):  # the last is past chance
            break
        chosen.append(best)
        rest = rest - slopes[best] * x[best]
    return chosen


def _scales_others(density: LogDensity, draws: Points, coordinate: int) -> bool:
    """Tell from a few draws whether the coordinate changes the others' curvature, and not just their mean."""
    position, level = draws.position[:, :32].copy(), draws.position[coordinate]
    shift, gradients = min(level.std(), 0.5), []
    with np.errstate(all="ignore"):
        for sign in -1, 1:
            position[coordinate] = level.mean() + sign * shift
            gradients.append(np.delete(density(position)[1], coordinate, axis=0))
        low, high = gradients
        changes = (high - low).var(axis=1) / (high + low).var(axis=1) / shift**2
    return bool(np.nansum(changes) > _LEAST_SCALED)


def _is_worthwhile(move: Rescaling, density: LogDensity, draws: Points, rng: np.random.Generator) -> bool:
    """Where the others are far from Gaussian, it goes no further than a Hamiltonian move."""
    step = min(_WORTHWHILE / draws.gradient[move.coordinate].std(), move.step)
    return replace(move, step=step).move(density, draws, rng)[1] > 1 / 3


def _fit(density: LogDensity, draws: Points, coordinate: int, spread: float) -> Rescaling | None:
    """Measure the others' curvature and mean gradient at three values of the coordinate."""
    centre, others = draws.position.mean(axis=1, keepdims=True), np.arange(len(draws.position)) != coordinate
    shifts = min(spread, 0.5) * np.array([-1.0, 0.0, 1.0])
    widths = 1 / (draws.gradient.std(axis=1) + 1e-300)  # each coordinate's SD given the rest
    curvatures, gradients = [], []
    with np.errstate(all="ignore"):
        for shift in shifts:
            position = draws.position.copy()
            position[coordinate] = centre[coordinate] + shift
            gradient = density(position)[1]
            gradients.append((widths * gradient.mean(axis=1))[others])
            each = [
                _curvature(density, position[:, k], gradient[:, k], widths * (-1) ** k) for k in range(_BASES)
            ]
            curvatures.append(np.mean(each, axis=0)[others][:, others])
    low, middle, high = curvatures
    if not (np.isfinite(curvatures).all() and np.isfinite(gradients).all()):
        return None
    rise = math.log((np.linalg.norm(high - middle) + 1e-9) / (np.linalg.norm(middle - low) + 1e-9))
    rate = math.copysign(np.clip(abs(rise) / shifts[2], 1, 2), rise)
    values, vectors = np.linalg.eigh(middle)
    middle = (vectors * np.maximum(np.abs(values), 1e-6)) @ vectors.T
    shares, directions = eigh((high - low) / (2 * math.sinh(rate * shifts[2])), middle)
    shares = np.clip(shares, 0, 1)[:, None]
    if (shares**2).sum() < _LEAST_SCALED:
        return None
    pulls = np.linalg.solve(_powers(rate, shifts).T, np.array(gradients) @ directions).T
    basis, dual = np.zeros((2, len(centre), len(shares)))
    basis[others], dual[others] = (
        widths[others, None] * directions,
        middle @ directions / widths[others, None],
    )
    return Rescaling(coordinate, centre, basis, dual.T, shares, rate, pulls, spread)


def _curvature(density: LogDensity, point: Array, gradient: Array, nudges: Array) -> Array:
    """Return minus the Hessian in units of the ``nudges``, from secants of the gradient."""
    slopes = nudges[:, None] * (gradient[:, None] - density(point[:, None] + np.diag(nudges / 2))[1]) * 2
    return (slopes + slopes.T) / 2
