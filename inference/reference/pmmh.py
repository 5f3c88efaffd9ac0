"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010), on the inner filters.

Where those are exact this is plain Metropolis-Hastings on the marginal likelihood. A pilot filter supplies
the start, the proposals and the number of particles. Most proposals are independent of the chain, so a
block of them is filtered at once.
"""

from dataclasses import replace

import numpy as np

from ..filters.record import Keys
from ..numerics.arrays import Array
from ..smc.fitted_mixture import FittedMixture
from ..smc.moves import new_keys
from ..smc.nested import NestedSampler
from ..smc.nested_draws import NestedState

_BLOCK = 64


def sample_pmmh(
    sampler: NestedSampler,
    pilot: NestedState,
    tune: int,
    draws: int,
    thin: int,
    threads: int,
    rng: np.random.Generator,
) -> tuple[list[Array], dict[str, Array]]:
    """Return one chain's states at every step, each of shape (width, draws), and its statistics."""
    inner, target = sampler.inner, replace(sampler.target(pilot, threads), marks=())
    cloud, size = pilot.population.theta, len(pilot.population.theta)
    mixture = FittedMixture.fit(cloud, rng).with_tails() if size else None
    root = FittedMixture.fit(cloud, rng, 1).roots[0] * 2.38 / np.sqrt(size) if size else np.empty((0, 0))
    firsts = pilot.population.keys.firsts if inner.has_keyed_paths else (0,)

    def evaluate(theta: Array, keys: Keys) -> tuple[Array, Array]:
        """Return the log posterior, and that over the mixture's density."""
        density = target.log_prior(theta) + target.log_likelihood(target.run(theta, keys))
        return density, density - (mixture.log_density(theta) if mixture else 0.0)

    start = int(rng.integers(sampler.filters))
    theta, keys = (
        cloud[:, [start]],
        pilot.population.keys.take(np.array([start])) if inner.has_keyed_paths else Keys.fresh(1, rng),
    )
    (density,), (weight,) = evaluate(theta, keys)
    visited, chain, walks, scale, refreshed = [(theta, keys.table, density)], list[int](), 4, 1.0, 0.5
    while len(chain) < tune + draws * thin:
        is_tuning, began = len(chain) < tune, len(visited)
        # Keys that are only partly refreshed depend on the chain, so then proposals come one at a time.
        for count in [1] * 8 if inner.has_keyed_paths else [_BLOCK]:
            tried = mixture.draw(count, rng) if mixture else np.empty((0, count))
            own = new_keys(target, keys.take(np.zeros(count, np.int64)), refreshed, rng)
            for place, (height, ratio, u) in enumerate(
                zip(*evaluate(tried, own), rng.random(count), strict=True)
            ):
                if ratio > -np.inf and np.log(u) + weight < ratio:
                    theta, keys, density, weight = (
                        tried[:, [place]],
                        Keys(firsts, own.table[:, [place]]),
                        height,
                        ratio,
                    )
                    visited.append((theta, keys.table, density))
                chain.append(len(visited) - 1)
        if is_tuning:
            rate = (len(visited) - began) / (8 if inner.has_keyed_paths else _BLOCK)
            walks = int(np.clip(walks * 2 if rate < 0.08 else walks // 2, 2, 4 * _BLOCK))
            refreshed = float(np.clip(refreshed * (1.1 if rate > 0.35 else 0.9), 0.02, 1.0))
        for _ in range(walks if size else 0):
            tried, own = (
                theta + scale * root @ rng.standard_normal((size, 1)),
                new_keys(target, keys, refreshed, rng),
            )
            (height,), (ratio,) = evaluate(tried, own)
            if accepted := height > -np.inf and np.log(rng.random()) + density < height:
                theta, keys, density, weight = tried, own, height, ratio
                visited.append((theta, keys.table, density))
            chain.append(len(visited) - 1)
            scale *= np.exp(0.05 * (accepted - 0.18) * is_tuning)

    kept = np.array(chain[-draws * thin :][thin - 1 :: thin])
    distinct, owners = np.unique(kept, return_inverse=True)
    thetas, tables, densities = (
        np.hstack(part) for part in zip(*(visited[place] for place in distinct), strict=True)
    )
    # A state's own keys give the very filter whose estimate was accepted, so its path is exact too.
    steps, keys = range(pilot.steps), Keys(firsts, np.ascontiguousarray(tables))
    path = inner.paths(
        thetas,
        lambda some: target.initial(thetas[:, some]),
        pilot.record,
        steps,
        keys,
        pilot.effort,
        owners,
        rng,
    )
    return path, {"lp": densities[owners], "moved": np.diff(kept, prepend=kept[0]) > 0}
