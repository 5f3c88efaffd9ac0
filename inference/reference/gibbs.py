"""Particle Gibbs with ancestor sampling (Lindsten, Jordan and Schön, 2014).

A sweep redraws the path by a particle filter that keeps the old path as one particle, and then moves the
parameters given the path. It needs few particles however long the series, but needs the transition's density,
and is slow where the path all but determines a parameter.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit

from ..errors import UnfilterableModelError
from ..graph import machine
from ..graph.machine import run_lanes
from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import derive_key, fill_uniform
from ..numerics.resampling import multinomial
from ..numerics.weights import normalise
from ..smc.record import Record
from ..smc.smoothing import rejoin
from ..state_space.space import StateSpace

_TRIES, _ROUNDS = 24, 3
_MOST_PARTICLES = 4096


@njit(cache=True, nogil=True)
def _conditional_steps(
    address: int,
    move: Indices,
    density: Indices,
    likelihood: Indices,
    before: Array,
    log_weights: Array,
    kept: Array,
    values: Array,
    starts: Indices,
    key: int,
) -> tuple[Array, Indices, Array]:
    """Filter one stage's steps with the path ``kept``, of shape (steps, width), as particle 0."""
    (steps, width), count, rows = kept.shape, log_weights.size, len(before)
    trail, parents = np.empty((steps, width + 1, count)), np.empty((steps, count), np.int64)
    both, scores, uniforms = np.empty((rows + width, count)), np.empty((1, count)), np.empty(count)
    for now in range(steps):
        start, keys = starts[now : now + 1], np.full(1, derive_key(key, now))
        for row in range(rows + width):
            for i in range(count):
                both[row, i] = before[row, i] if row < rows else kept[now, row - rows]
        run_lanes(address, density, both, both, scores, values, start, keys, 0, 0, -(-count // density[0, 4]))
        fill_uniform(keys[0], uniforms)
        chances, _, ess = normalise(log_weights + scores[0])
        parents[now, 0] = multinomial(chances, uniforms[:1])[0] if ess else 0
        for i, parent in enumerate(multinomial(normalise(log_weights)[0], uniforms[1:])):
            parents[now, i + 1] = parent
        for row in range(rows):
            for i in range(count):
                both[row, i] = before[row, parents[now, i]]
        run_lanes(address, move, both, both, trail[now], values, start, keys, 1, 0, -(-count // move[0, 4]))
        own = kept[now].copy().reshape(width, 1)
        height = np.empty((1, 1))
        run_lanes(address, likelihood, own, own, height, values, start, keys, 0, 0, 1)
        for row in range(width + 1):
            trail[now, row, 0] = kept[now, row] if row < width else height[0, 0]
        before, log_weights = trail[now, :width], trail[now, width]
    return trail, parents, log_weights


class _Gibbs:
    """A path is a list of arrays of shape (steps, width), one for each stage."""

    def __init__(self, space: StateSpace, steps: int) -> None:
        self.space, self.record = space, Record.of(0, [space.own_segment(step) for step in range(steps)])
        firsts = range(min(len(space.stages), steps))
        self.runs = [(space.stages[k], range(k, k + 1 if k < firsts[-1] else steps)) for k in firsts]
        self.programs = [stage.conditional_programs() for stage, _ in self.runs]

    def redrawn(self, path: list[Array], particles: int, rng: np.random.Generator) -> list[Array]:
        before = np.repeat(path[0][0, : self.space.prior.width, None], particles, axis=1)
        log_weights, runs, values = np.zeros(particles), [], self.record.values
        for (_, steps), kept, programs in zip(self.runs, path, self.programs, strict=True):
            codes, starts = (
                [program.code for program in programs or ()],
                self.record.starts(steps.start, steps.stop),
            )
            key = int(rng.integers(2**63))
            trail, parents, log_weights = _conditional_steps(
                machine.address(), *codes, before, log_weights, kept, values, starts, key
            )
            runs.append((trail, parents))
            before = trail[-1, :-1]
        chosen, new = rng.choice(particles, p=normalise(log_weights)[0]), []
        for trail, parents in reversed(runs):
            line = np.empty(len(trail), np.int64)
            for now in range(len(trail) - 1, -1, -1):
                line[now], chosen = chosen, parents[now, chosen]
            new.append(trail[np.arange(len(trail)), :-1, line])
        return new[::-1]

    def log_joint(self, theta: Array, path: list[Array]) -> Array:
        """Return the log density of the path and the data with each column of ``theta``."""
        prior = self.space.prior
        total, last, values = (
            prior.log_density(_on_grid(self.space, theta)[prior.rows]),
            theta[None],
            self.record.values,
        )
        for (_, steps), kept, programs in zip(self.runs, path, self.programs, strict=True):
            assert programs is not None
            states = np.repeat(kept[:, :, None], theta.shape[1], axis=2)
            states[:, : len(theta)] = _on_grid(self.space, theta)
            last = states[:1, : len(theta)] if not steps.start else last
            before = np.concatenate([last, states[:-1]]) if len(states) > 1 else last
            starts, keys = self.record.starts(steps.start, steps.stop), np.zeros(len(steps), np.int64)
            with np.errstate(invalid="ignore"):
                total = total + programs[1].each_step(
                    np.concatenate([before, states], axis=1), values, starts, keys
                ).sum(axis=(0, 1))
                total = total + programs[2].each_step(states, values, starts, keys).sum(axis=(0, 1))
            last = states[-1:]
        return np.where(np.isfinite(total), total, -np.inf)


def _discrete(space: StateSpace) -> Array:
    """Whether each static row holds whole numbers, which move as the unit cells around them."""
    return space.prior.discrete[np.argsort(space.prior.rows)]


def _on_grid(space: StateSpace, theta: Array) -> Array:
    return np.where(_discrete(space)[:, None], np.rint(theta), theta)


def check_gibbs(space: StateSpace) -> None:
    """Refuse a model whose steps have no compiled density."""
    if any(stage.conditional_programs() is None for stage in space.stages):
        raise UnfilterableModelError(
            "Particle Gibbs needs each step's density given the last, and this model's has none that "
            "can be compiled, as when it keeps lags, takes sub-steps or has more states than draws. "
            "Use method='pmmh'."
        )


def sample_gibbs(
    space: StateSpace,
    start: Sequence[Array],
    spread: Array,
    tune: int,
    draws: int,
    thin: int,
    rng: np.random.Generator,
) -> tuple[list[Array], dict[str, Array]]:
    """Like :func:`.sample_pmmh`, from the path ``start``. ``spread`` is each parameter's SD."""
    gibbs, size = _Gibbs(space, len(start)), space.prior.width
    path = [np.array([start[step] for step in steps]) for _, steps in gibbs.runs]
    theta, covariance, particles = (
        path[0][0, :size].copy(),
        np.diag(spread**2 / 4 + _discrete(space) / 4 + 1e-12),
        32,
    )
    kept, heights, changed = [], [], list[float]()
    for sweep in range(tune + draws * thin):
        old, path = path, gibbs.redrawn(path, particles, rng)
        changed.append(
            float(np.mean(np.concatenate([(a != b).any(axis=1) for a, b in zip(old, path, strict=True)])))
        )
        if (
            sweep < tune
            and sweep % 20 == 19
            and np.mean(changed[-20:]) < 0.6
            and space.stages[-1].transition_noise
        ):
            particles = min(2 * particles, _MOST_PARTICLES)
        for _ in range(_ROUNDS if size else 0):
            # The present value and the tries are exchangeable about a hidden centre, so choose by density
            # alone.
            steps = np.linalg.cholesky(covariance) @ rng.standard_normal((size, _TRIES + 1))
            tried = theta[:, None] + steps - steps[:, :1]
            densities = gibbs.log_joint(tried, path)
            chances = normalise(densities)[0]
            if sweep < tune:
                jumps = tried - theta[:, None]
                covariance += 0.05 * (0.8 * (jumps * chances) @ jumps.T - covariance) + 1e-15 * np.eye(size)
            theta = tried[:, rng.choice(_TRIES + 1, p=chances)]
        for part in path:
            part[:, :size] = _on_grid(space, theta[:, None])[:, 0]
        if sweep >= tune and (sweep - tune) % thin == thin - 1:
            kept.append(path)
            heights.append(gibbs.log_joint(theta[:, None], path)[0])
    states = [step for parts in zip(*kept, strict=True) for step in np.stack(parts, axis=-1)]
    for step, state in enumerate(states):
        before = states[step - 1] if step else np.empty((0, draws))
        states[step] = rejoin(space.stage(step), before, state, gibbs.record.segment(step))
    return states, {"lp": np.array(heights), "moved": np.array(changed[tune:][thin - 1 :: thin])}
