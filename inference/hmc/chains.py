"""Many short Hamiltonian chains, which tune themselves and run until they agree.

With many chains the spread of their means measures the Monte Carlo error directly (Margossian and others,
2024, "Nested R-hat"). Each chain is split in two, so that a drift which they share shows too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..numerics.arrays import Array
from .kernel import ACCEPTANCE, MOST_LEAPS, Kernel, LogDensity, Points, leapfrog
from .metric import Metric, fit_metric
from .rescaling import RescalingKernel, fit_moves

ESS_SHARE = 0.4
"""The effective sample size that every coordinate must reach, as a share of the draws."""

_LEAST_ESS = 6  # for each half of a chain; chains that never move show 1
_USABLE_ESS = 3  # likewise, for chains that have spent their budget
_SETTLED_ESS = 1.6  # likewise: with this much the chains have forgotten their starts
_COSTLY = 200_000  # operations for a gradient
_MOST_MOVES = 6000
MOST_GRADIENTS = 150_000  # for one chain, which is what 1,000 draws of NUTS cost at a depth of 7
_FOR_THE_METRIC = 2048  # draws


@dataclass(frozen=True)
class Sample:
    """Draws of equal weight, one chain after another, and how far they can be trusted."""

    points: Points
    diverged: Array
    """Whether the move that led to each draw diverged."""
    kernel: Kernel
    ess: float
    """That of the worst coordinate, of its distance from the mean, or of the log density."""
    worst: int
    """That coordinate, or -1 for the log density."""
    has_converged: bool
    gradients: int
    """How many each chain has computed."""
    has_modes: bool = False
    """Whether each chain has settled, but in places between which they do not move."""
    log_mass: float | None = None
    """The log of the density's integral, if that was found on the way."""


def gradients_within(operations: float, cost: float, size: int) -> float:
    """Return how many gradients of that ``cost`` each chain can afford, with the moves' own work."""
    return operations / ((cost + 40 * size + 4000) * count_chains(cost))


def count_chains(cost: float) -> int:
    """Return how many chains to run, given the operations in a gradient. Each must warm up."""
    return 16 if cost > _COSTLY else 32


def rank_for(size: int, cost: float) -> int:
    """Return how many directions a metric may have, so that it costs no more than a few gradients."""
    return int(np.clip(8 * cost / size, 64, 400))


class Chains:
    """A sampler of ``density``, whose gradient takes about ``cost`` operations."""

    def __init__(
        self,
        density: LogDensity,
        cost: float,
        rng: np.random.Generator,
        report: Callable[[float], None] = lambda share: None,
        budget: float = MOST_GRADIENTS,
        count: int | None = None,
    ) -> None:
        self._budget = budget
        self._density, self._cost, self._rng, self._report = density, cost, rng, report
        self._count = count or count_chains(cost)
        self._moves = self._gradients = 0

    def from_scratch(self, centre: Array, draws: int) -> Sample:
        """Start within 1 of ``centre`` in each coordinate, as PyMC does."""
        return self._sample(*self.climbed(centre), draws, 16)

    def climbed(self, centre: Array) -> tuple[Points, Kernel]:
        """Return where chains from about ``centre`` are after a short warm-up, and a kernel for there."""
        points = self._scattered(centre)
        steps, history = np.full(self._count, 0.1), None
        scales = 1 / np.sqrt(np.clip(np.median(np.abs(points.gradient), axis=1, keepdims=True), 1, 1e12))
        metric = Metric.diagonal(centre[:, None], scales)
        for leaps in (4, 8, 8, 12, 16):  # far from the posterior, each chain needs a step size of its own
            history = _History(8)
            for _ in range(12):
                move = leapfrog(self._density, points, metric, steps, leaps, self._rng)
                steps = np.minimum(steps * np.exp(1.5 * (move.acceptance - 0.7)), 4.0)
                points = move.points
                history.add(points, move.diverged)
            self._gradients += 12 * leaps
            points, pooled, donors = self._without_stragglers(points, history)
            steps, metric = steps[donors], fit_metric(pooled.position, pooled.gradient, 0, self._rng)
        return points, Kernel(metric, float(np.median(steps)), most_leaps=16)

    def from_draws(self, near: Points, draws: int) -> Sample:
        """Start from valid draws of a posterior that is much like this one."""
        size, count = near.position.shape
        kernel = self._fitted(near, 1.2 * size**-0.25, MOST_LEAPS)
        return self._sample(near.take(np.arange(self._count) * count // self._count), kernel, draws, 12)

    def _fitted(self, draws: Points, step: float, most_leaps: int) -> Kernel:
        metric, moves = fit_moves(self._density, draws, rank_for(len(draws.position), self._cost), self._rng)
        return RescalingKernel(metric, step, most_leaps, moves)

    def _scattered(self, centre: Array) -> Points:
        for reach in (1.0, 0.1, 0.01, 0.0):
            shifts = self._rng.uniform(-reach, reach, (len(centre), 2 * self._count))
            points = Points.at(self._density, centre[:, None] + shifts)
            valid = np.flatnonzero(points.log_density > -math.inf)
            if len(valid) >= 4:
                return points.take(np.resize(valid, self._count))
        raise FloatingPointError("the density or its gradient is not finite at the start")

    def _sample(self, points: Points, kernel: Kernel, draws: int, length: int) -> Sample:
        """Run windows that double in length until one has settled, and then go on with that one."""
        each = max(-(-draws // self._count), 16)
        wanted = max(ESS_SHARE * draws, _LEAST_ESS * 2 * self._count)
        while True:
            for k in range(max(length // 2, 8)):
                move = kernel.move(self._density, points, self._rng)
                points, kernel = move.points, kernel.tuned(move, 2.0 / math.sqrt(1 + k / 2))
                self._spend(kernel)
            history, goal = _History(max(2 * each, 64)), length
            while True:
                acceptance = []
                while history.moves < goal and not (self._is_spent and history.moves >= each):
                    move = kernel.move(self._density, points, self._rng)
                    points = move.points
                    history.add(points, move.diverged)
                    acceptance.append(move.acceptance.mean())
                    self._spend(kernel)
                ess, worst = history.least_ess()
                self._report(min(ess / wanted, 1.0))
                is_spent = self._is_spent
                has_modes, halves = ess < wanted and history.is_divided(worst), 2 * self._count
                if history.moves >= each and (is_spent or has_modes or ess >= wanted):
                    kept, diverged = history.draws(draws)
                    is_usable = ess >= _USABLE_ESS * halves and not has_modes
                    return Sample(kept, diverged, kernel, ess, worst, is_usable, self._gradients, has_modes)
                is_settled = ess >= _SETTLED_ESS * halves and np.mean(acceptance) > ACCEPTANCE - 0.2
                goal = max(each, math.ceil(history.moves * np.clip(wanted / ess, 1.2, 2.0)))
                # A better metric may repay a new start, if much of the way and of the budget is left.
                is_slow = (
                    goal > 8 * max(length, each) and ess < wanted / 2 and self._gradients < self._budget / 8
                )
                if not is_spent and (is_slow or not is_settled):
                    break
            points, pooled, _ = self._without_stragglers(points, history)
            kernel = self._fitted(pooled, kernel.step, min(2 * kernel.most_leaps, MOST_LEAPS))
            length = max(2 * length, history.moves // 2)

    @property
    def _is_spent(self) -> bool:
        return self._moves > _MOST_MOVES or self._gradients > self._budget

    def _spend(self, kernel: Kernel) -> None:
        self._moves += 1
        self._gradients += kernel.gradients

    def _without_stragglers(self, points: Points, history: "_History") -> tuple[Points, Points, Array]:
        """Replace the chains that are far below the others (Vrugt and others, 2009), in warm-up only.

        Also return the recent draws of the rest, and the chain that each chain now copies.
        """
        heights = np.mean([one.log_density for one in history.points[len(history.points) // 2 :]], axis=0)
        low, high = np.quantile(heights, [0.25, 0.75])
        is_good = heights >= low - 3 * (high - low) - 2
        is_good &= (history.points[0].position != points.position).any(axis=0) | (heights >= low)
        good = np.flatnonzero(is_good)
        donors = np.where(is_good, np.arange(self._count), self._rng.choice(good, self._count))
        recent = history.points[len(history.points) // 4 :][-(_FOR_THE_METRIC // self._count) :]
        return points.take(donors), by_chain([one.take(good) for one in recent]), donors


class _History:
    """The chains' draws, thinned evenly so that at most ``room`` of each are held."""

    def __init__(self, room: int) -> None:
        self._room, self._stride, self.moves = room, 1, 0
        self.points: list[Points] = []
        self._diverged: list[Array] = []

    def add(self, points: Points, diverged: Array) -> None:
        self.moves += 1
        if self.moves % self._stride == 0:
            self.points.append(points)
            self._diverged.append(diverged)
        if len(self.points) > 2 * self._room:
            self.points, self._diverged = self.points[1::2], self._diverged[1::2]
            self._stride *= 2

    def draws(self, count: int) -> tuple[Points, Array]:
        """Return ``count`` draws, evenly spaced within each chain."""
        chains = len(self._diverged[0])
        times = np.linspace(len(self.points) - 1, 0, -(-count // chains)).round().astype(int)[::-1]
        chosen = np.linspace(0, chains * len(times) - 1, count).round().astype(int)
        diverged = np.stack([self._diverged[k] for k in times], axis=-1).ravel()
        return by_chain([self.points[k] for k in times]).take(chosen), diverged[chosen]

    def least_ess(self) -> tuple[float, int]:
        """Return the least of ``halves * variance / variance of the halves' means``, and where it is."""
        half = len(self.points) // 2
        values = np.stack([np.vstack([one.position, one.log_density]) for one in self.points[-2 * half :]])
        values -= values.mean(axis=(0, 2), keepdims=True)
        shares = []
        for _ in range(2):
            means = values.reshape(2, half, *values.shape[1:]).mean(axis=1)
            total = np.einsum("tic,tic->i", values, values) / (2 * half * values.shape[2])
            with np.errstate(all="ignore"):
                shares.append(np.where(total > 0, means.var(axis=(0, 2), ddof=1) / total, 1.0))
            np.abs(values, out=values)
            values -= values.mean(axis=(0, 2), keepdims=True)
        worst = np.maximum(*shares)
        where = int(worst.argmax())
        return 2 * values.shape[2] / max(worst[where], 1e-9), where if where < len(worst) - 1 else -1

    def is_divided(self, coordinate: int) -> bool:
        """Whether each chain agrees with itself in that coordinate, and not with the others."""
        half = len(self.points) // 2
        rows = [one.position[coordinate] if coordinate >= 0 else one.log_density for one in self.points]
        values = np.array(rows[-2 * half :])
        drift = np.mean((values[:half].mean(axis=0) - values[half:].mean(axis=0)) ** 2) / 4
        within, between = values.var(axis=0).mean(), values.mean(axis=0).var()
        return bool(self.moves >= 48 and drift < 0.12 * within and between > 12 * drift)


def by_chain(history: list[Points]) -> Points:
    """Put the draws of one chain after those of another."""
    parts = (np.stack(part, axis=-1) for part in zip(*history, strict=True))
    return Points(*(part.reshape(*part.shape[:-2], -1) for part in parts))
