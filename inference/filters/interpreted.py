"""An inner filter for a model that cannot be compiled: the same steps, through the interpreter."""

from collections.abc import Callable

import numpy as np

from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import derive_key, derive_keys
from ..state_space.space import StateSpace
from .compiled_filters import RESAMPLE_BELOW, pick_particles
from .parts import trace_back
from .record import Keys, Record


class InterpretedPart:
    """Its slots are the rows of the model's state, and its methods are those of a compiled part.

    All filters share one stream of random numbers, so running one again gives another draw of it.
    """

    def __init__(self, space: StateSpace) -> None:
        self._space, self._given = space, space.prior.width
        self.sampled = any(stage.transition_noise or stage.transition.draws for stage in space.stages)
        self.rows = [np.arange(self._given, stage.width) for stage in space.stages]

    def stage(self, step: int) -> int:
        return min(step, len(self.rows) - 1)

    def size(self, stage: int) -> int:
        return len(self.rows[stage])

    def noise_size(self, step: int) -> int:
        return 0

    def initial(self, filters: int, particles: int) -> Array:
        particles = particles if self.sampled else 1
        return np.full((1, filters, particles), 1 / particles)

    def _step(
        self, theta: Array, state: Array, segment: Array, step: int, keys: Indices
    ) -> tuple[Array, Array, Indices]:
        (_, filters, count), weights = state.shape, state[-1]
        owners, unmoved = np.repeat(np.arange(filters), count), np.tile(np.arange(count), filters)
        shifts = (derive_keys(keys, step)[owners] % 2**52 + 0.5) / 2**52
        is_due = (weights**2).sum(axis=1) * RESAMPLE_BELOW * count > 1
        parents = np.where(
            is_due[owners], pick_particles(weights, owners, (unmoved + shifts) / count), unmoved
        )
        before = np.concatenate([theta[:, owners], state[:-1, owners, parents]])
        key = int(derive_key(int(np.bitwise_xor.reduce(keys)) ^ int(keys[0]) >> 1, step))
        moved, heights = self._space.stage(step).bootstrap(before, segment, key)
        with np.errstate(all="ignore"):
            heights = heights.reshape(filters, count) + np.log(np.where(is_due[:, None], 1 / count, weights))
            heights[~np.isfinite(heights)] = -np.inf
            total = np.logaddexp.reduce(heights, axis=1)
            weights = np.where(total[:, None] > -np.inf, np.exp(heights - total[:, None]), 1 / count)
        slots = moved[self._given :].reshape(-1, filters, count)
        return np.concatenate([slots, weights[None]]), total, parents.reshape(filters, count)

    def advance(
        self, theta: Array, state: Array, record: Record, first: int, last: int, keys: Keys, threads: int
    ) -> tuple[Array, Array]:
        total = np.zeros(state.shape[1])
        for step in range(first, last):
            state, increment, _ = self._step(theta, state, record.segment(step), step, keys.at(step))
            total += increment
        return state, total

    def pick(self, state: Array, owners: Indices, uniforms: Array) -> Array:
        return state[:-1, owners, pick_particles(state[-1], owners, uniforms)]

    def trail(
        self,
        theta: Array,
        state: Array,
        record: Record,
        first: int,
        last: int,
        keys: Keys,
        owners: Indices,
        uniforms: Array,
    ) -> list[Array]:
        start, runs = state, []
        for step in range(first, last):
            state, _, parents = self._step(theta, state, record.segment(step), step, keys.at(step))
            runs.append(
                (
                    np.ascontiguousarray(state[:-1].swapaxes(0, 1)[:, None]),
                    parents.astype(np.int32)[:, None].copy(),
                )
            )
        return trace_back(runs, start, owners, pick_particles(state[-1], owners, uniforms))

    def draw(self, step: int, slots: Array, noise: Array) -> Array:
        return slots

    def smooth(
        self, theta: Array, trail: list[Array], record: Record, first: int, noise: Callable[[int, int], Array]
    ) -> list[Array]:
        return trail[1:]
