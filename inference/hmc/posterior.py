"""Draws of a density and its mass: chains where they agree, and tempering where they find several modes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
from scipy.special import logsumexp

from ..numerics.arrays import Array
from .chains import MOST_GRADIENTS, Chains, Sample, count_chains, rank_for
from .kernel import Points
from .metric import fit_metric
from .rescaling import without_funnels
from .tempering import between, temper

_FOR_THE_MASS = 600  # particles
_MOST_WEIGHINGS, _MOST_PAIRS = 3, 4
_MOST_TEMPERATURES = 60  # for weighing modes; over more, their weights would be noise


class Density(Protocol):
    """A log density with its gradient, which takes about ``cost`` operations for one point."""

    @property
    def cost(self) -> float: ...

    def __call__(self, points: Array, /) -> tuple[Array, Array]: ...


def sample(
    density: Density,
    start: Array | Points,
    draws: int,
    rng: np.random.Generator,
    report: Callable[[float], None] = lambda share: None,
    budget: float = MOST_GRADIENTS,
    weighs_modes: bool = True,
) -> Sample:
    """Draw from ``density``, starting about one point, or from valid draws of a density much like it.

    Each chain computes at most about ``budget`` gradients.

    Raises
    ------
    ArithmeticError
        If the density is not finite at the start, or its modes cannot be weighed.
    """
    chains = Chains(density, density.cost, rng, report, budget)
    found = (
        chains.from_draws(start, draws) if isinstance(start, Points) else chains.from_scratch(start, draws)
    )
    if not (found.has_modes and weighs_modes):
        return found
    count = max(draws, _FOR_THE_MASS)
    for _ in range(_MOST_WEIGHINGS):
        mixture = _ChainMixture(found.points, count_chains(density.cost))
        family, highest = between(mixture, density), np.quantile(found.points.log_density, 0.995)
        weighed = temper(
            family, mixture.draws(count, rng), np.zeros(count), density.cost, rng, _MOST_TEMPERATURES
        )
        found = Chains(density, density.cost, rng, report, budget).from_draws(weighed.points, draws)
        if not found.has_modes:
            return replace(found, log_mass=weighed.log_ratio)
        # If tempering came upon a better mode than any chain had, there may be better ones still.
        if np.median(weighed.points.log_density) <= highest:
            kept = np.arange(draws) * count // draws  # chains would keep the shares in which they began
            points, diverged = weighed.points.take(kept), weighed.diverged[kept]
            weighed_sample = replace(found, points=points, diverged=diverged, log_mass=weighed.log_ratio)
            return replace(weighed_sample, ess=weighed.least_ess, has_converged=True)
    return found


def finds_more(density: Density, centre: Array, known: Points, rng: np.random.Generator) -> bool:
    """Whether one of a few chains from ``centre`` climbs as high as the ``known`` draws, far from them."""
    try:
        scouts, _ = Chains(density, density.cost, rng, count=count_chains(density.cost) // 2).climbed(centre)
    except ArithmeticError:
        return False
    low, high = (f(known.position, axis=1, keepdims=True) for f in (np.min, np.max))
    is_far = (np.abs(scouts.position - (low + high) / 2) > 1.25 * (high - low)).any(axis=0)
    return bool((is_far & (scouts.log_density > np.quantile(known.log_density, 0.02))).any())


def log_mass(density: Density, draws: Array, rng: np.random.Generator) -> float:
    """Return the log of the density's integral, by tempering between it and a Gaussian fitted to ``draws``.

    Imperfect moves make the way there too low and the way back too high, so this is the mean of both. The gap
    between them shows their noise too, and where it is wide both are taken again.
    """
    cost, count = density.cost, _FOR_THE_MASS
    straight, draws = without_funnels(density, draws, rng)
    halves = [Points.at(straight, half) for half in np.array_split(draws, 2, axis=1)]
    pairs = list[tuple[float, float]]()
    while not pairs or len(pairs) < min(2 * np.ptp(np.mean(pairs, axis=0)), _MOST_PAIRS):
        # The Gaussian would overrate the draws that it was fitted to, so the way back starts from others.
        fitted, others = halves = halves[::-1]
        gaussian = fit_metric(fitted.position, fitted.gradient, rank_for(len(draws), cost), rng)
        end = others.position[:, np.arange(count) * len(others.log_density) // count]
        start = gaussian.draws(rng.standard_normal((len(draws), count)))
        there = temper(between(gaussian, straight), start, np.zeros(count), cost, rng)
        back = temper(between(straight, gaussian), end, np.zeros(count), cost, rng)
        pairs.append((there.log_ratio, -back.log_ratio))
    return float(np.mean(pairs))


class _ChainMixture:
    """An equal mixture of diagonal Gaussians, one for each chain."""

    def __init__(self, points: Points, chains: int) -> None:
        count = len(points.log_density)
        parts = [points.take(own) for own in np.array_split(np.arange(count), min(chains, count // 4))]
        spread, steepness = (np.array([one[k].var(axis=1) for one in parts]) + 1e-300 for k in (0, 2))
        # A few draws measure a variance poorly, so each chain's leans on that of all.
        spread, steepness = (np.sqrt(x * np.median(x, axis=0)) for x in (spread, steepness))
        self._centre = points.position.mean(axis=1, keepdims=True)
        self._means = np.array([one.position.mean(axis=1) for one in parts]) - self._centre.T
        self._precisions = np.sqrt(steepness / spread)
        volumes = (np.log(self._precisions / (2 * math.pi)) - self._precisions * self._means**2).sum(axis=1)
        self._constants = volumes[:, None] / 2 - math.log(len(parts))

    def draws(self, count: int, rng: np.random.Generator) -> Array:
        chosen = np.arange(count) * len(self._means) // count
        noise = rng.standard_normal((count, self._means.shape[1]))
        return np.ascontiguousarray(
            self._centre + (self._means[chosen] + noise / np.sqrt(self._precisions[chosen])).T
        )

    def __call__(self, points: Array) -> tuple[Array, Array]:
        x, pulls = points - self._centre, self._precisions * self._means
        heights = self._constants + pulls @ x - self._precisions @ x**2 / 2
        total = logsumexp(heights, axis=0)
        shares = np.exp(heights - total)
        return total, pulls.T @ shares - x * (self._precisions.T @ shares)
