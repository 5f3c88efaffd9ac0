"""Metropolis-Hastings moves for parameter particles, which leave their posterior unchanged.

The likelihood may be an unbiased estimate, and the moves are then pseudo-marginal. Each half of the particles
takes its proposals from the other half, so that no particle's proposal depends on itself.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from ..filters.record import Keys
from ..numerics.arrays import Array
from .fitted_mixture import FittedMixture
from .loop import Weights
from .population import Population, Target


class Moved(NamedTuple):
    population: Population
    memory: float  # the worst parameter's rank correlation with where it began
    sweeps: int


def rejuvenate(
    target: Target, population: Population, rng: np.random.Generator, most: int | None = None
) -> Moved:
    """Move equally weighted particles until they have forgotten where they began, or that seems hopeless."""
    if (lean := target.lean()) is not target:
        moved_lean = rejuvenate(lean, lean.run(population.theta, population.keys), rng, most)
        return moved_lean._replace(population=target.run(moved_lean.population.theta, population.keys))
    (size, count), steps = population.theta.shape, target.record.last - target.origin.first
    # Where a sweep takes seconds, settle for particles that remember more.
    enough = float(
        np.interp(np.log10(target.inner.cost(target.effort) * steps * count), [8.5, 10], [0.15, 0.45])
    )
    most = most or (15 + 3 * size if target.inner.is_random else 30 + 10 * size)
    began, moved, proposal = _ranks(population.theta), np.zeros(count, bool), _Proposal(rng)
    distinct = np.unique(population.theta, axis=1).shape[1] if size else count
    density, refreshed = target.log_prior(population.theta) + target.log_likelihood(population), 0.5
    for sweep in range(most):
        theta, log_ratio = proposal.draw(population.theta, refit=sweep % 5 == 0)
        keys = new_keys(target, population.keys, refreshed, rng)
        log_prior = target.log_prior(theta)
        valid, accepted = np.flatnonzero(log_prior > -np.inf), np.zeros(count, bool)
        if valid.size:
            candidates = target.run(theta[:, valid], keys.take(valid))
            reached = log_prior[valid] + target.log_likelihood(candidates)
            with np.errstate(invalid="ignore"):
                accepted[valid] = np.log(rng.random(valid.size)) < reached - density[valid] + log_ratio[valid]
            chosen, previous = np.flatnonzero(accepted[valid]), population.theta
            moved |= accepted & (keys.table[-1] != population.keys.table[-1])
            population = population.replacing(valid[chosen], candidates.take(chosen))
            density[valid[chosen]] = reached[chosen]
            proposal.learn(previous, population.theta, accepted)
        refreshed = float(np.clip(refreshed * (1.5 if accepted.mean() > 0.35 else 0.6), 0.02, 1.0))
        memory = float(np.max((began * _ranks(population.theta)).mean(axis=1), initial=1 - moved.mean()))
        # Copies of a single value have no ranks to forget.
        is_one_point = (np.ptp(population.theta, axis=1) <= 1e-6 * np.abs(population.theta).max(axis=1)).any()
        memory = 1.0 if is_one_point and distinct == 1 else memory
        if memory < enough:
            break
    return Moved(population, memory, sweep + 1)


def _ranks(theta: Array) -> Array:
    ranks = rankdata(theta, axis=1) - (theta.shape[1] + 1) / 2 if len(theta) else theta
    return ranks / (np.sqrt((ranks**2).mean(axis=1, keepdims=True)) + 1e-300)


def new_keys(target: Target, keys: Keys, share: float, rng: np.random.Generator) -> Keys:
    """Where each filter is one path, keeping some of its keys keeps most of its weight."""
    fresh = Keys.fresh(keys.table.shape[1], rng, keys.firsts)
    if not target.inner.has_keyed_paths:
        return fresh
    chances = np.r_[np.full(len(keys.firsts) - 1, share), max(share, 0.7)]
    return Keys(
        keys.firsts, np.where(rng.random(keys.table.shape) < chances[:, None], fresh.table, keys.table)
    )


class _Proposal:
    """Independent draws from a fitted mixture, or steps along the differences of other particles.

    The first cross the posterior at once if the fit is good. The second follow any ridge at any scale. Each
    is used in proportion to how far it has been moving particles.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._share, self._scale = rng, 0.9, 1.0
        self._mixtures: list[FittedMixture] = []
        self._independent: Array = np.empty(0, bool)  # which particles had which kind in the last draw

    def draw(self, theta: Array, refit: bool) -> tuple[Array, Array]:
        """Return the proposals, and the log ratio of the chance of going back to that of coming."""
        rng, (size, count) = self._rng, theta.shape
        self._independent = rng.random((count,)) < self._share
        proposed, log_ratio = theta.copy(), np.zeros(count)
        halves = np.array_split(np.arange(count), 2) if size else []  # copies of one particle are neighbours
        if refit:
            self._mixtures = [FittedMixture.fit(theta[:, half], rng).with_tails() for half in halves[::-1]]
        for half, others, mixture in zip(halves, halves[::-1], self._mixtures, strict=True):
            jumping, stepping = half[self._independent[half]], half[~self._independent[half]]
            proposed[:, jumping] = mixture.draw(len(jumping), rng)
            log_ratio[jumping] = mixture.log_density(theta[:, jumping]) - mixture.log_density(
                proposed[:, jumping]
            )
            first, second = (theta[:, rng.choice(others, len(stepping))] for _ in range(2))
            jitter = (0.05 * theta[:, others].std(axis=1, keepdims=True) + 1e-9) * rng.standard_normal(
                first.shape
            )
            lengths = self._scale * 2.38 / np.sqrt(2 * size) * rng.uniform(0.3, 1.2, len(stepping))
            proposed[:, stepping] += lengths * (first - second + jitter)
        return proposed, log_ratio

    def learn(self, before: Array, after: Array, accepted: Array) -> None:
        if not len(before) or self._independent.all() or not self._independent.any():
            return
        jumps = np.minimum(((after - before) / (after.std(axis=1, keepdims=True) + 1e-300)) ** 2, 4).mean(
            axis=0
        )
        far, near = (
            jumps[self._independent].mean() ** 2 + 1e-12,
            jumps[~self._independent].mean() ** 2 + 1e-12,
        )
        self._share = float(np.clip(far / (far + near), 0.1, 0.92))
        rate = accepted[~self._independent].mean()
        self._scale *= 1.4 if rate > 0.4 else 0.75 if rate < 0.1 and self._scale > 0.1 else 1.0


def refiltered(target: Target, theta: Array, firsts: tuple[int, ...], rng: np.random.Generator) -> Population:
    """Give posterior draws new inner filters.

    A particle's filter should be drawn in proportion to its own estimate, and one of two is chosen so. That
    keeps the draws as they are. :func:`.tempering.exchanged` is exact, and replaces them.
    """
    first = target.run(theta, Keys.fresh(theta.shape[1], rng, firsts))
    if not target.inner.is_random:
        return first
    second = target.run(theta, Keys.fresh(theta.shape[1], rng, firsts))
    with np.errstate(invalid="ignore"):
        gain = target.log_likelihood(second) - target.log_likelihood(first)
    better = np.flatnonzero(np.log(rng.random(theta.shape[1])) < gain)
    return first.replacing(better, second.take(better))


def importance_sampled(
    target: Target, draws: Array, rng: np.random.Generator, epochs: tuple[int, ...] = (0,)
) -> tuple[Population, Weights]:
    """Draw new particles from a mixture fitted to ``draws``. The weights' total is the record's evidence."""
    count, theta, proposed = draws.shape[1], draws, np.zeros(1)
    if len(draws):
        mixture = FittedMixture.fit(draws, rng).with_tails()
        proposed = mixture.log_density(theta := mixture.draw(count, rng))
    population = target.run(theta, Keys.fresh(count, rng, epochs))
    heights = target.log_prior(theta) + target.log_likelihood(population)
    return population, Weights.equal(count).times(heights - proposed)
