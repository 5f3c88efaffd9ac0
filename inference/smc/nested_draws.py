"""A nested filter's state, and the draws of the model's variables that it stands for."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from ..filters.inner import MOST_PARTICLES, Effort, InnerFilter, take
from ..filters.record import Keys, Record
from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import generator
from ..numerics.resampling import equal_weight
from ..state_space.feeds import StepData
from .fitted_mixture import FittedMixture
from .loop import Weights
from .population import Origin, Population, Target
from .sampler import EXPORT, FilterSettings

MOST_SAMPLED_FILTERS = 2000
"""Further particles are drawn from within those filters."""


class NestedState(NamedTuple):
    steps: int
    log_evidence: float
    recent: tuple[StepData, ...]
    population: Population
    weights: Weights
    record: Record
    origin: Origin
    effort: Effort
    trouble: str = ""
    found: FittedMixture | None = None  # where a check at this step found mass that had been lost


class NestedDraws:
    """Each particle that a user sees is a parameter value with one draw from its inner filter."""

    def __init__(self, inner: InnerFilter, settings: FilterSettings) -> None:
        self.inner, self.space, self.settings = inner, inner.space, settings
        self._has_theta = bool(inner.prior.parameters)
        # With no parameters there is one filter, unless its only particles would be a single path.
        self.filters = settings.particles if self._has_theta or (inner.is_random and not inner.sampled) else 1
        if inner.sampled:
            self.filters = min(self.filters, MOST_SAMPLED_FILTERS)
        self._owners = np.arange(settings.particles) * self.filters // settings.particles
        self._shares = 1 / np.bincount(self._owners)[self._owners]

    def memory(self, steps_back: int) -> int:
        return 1

    def outline(self) -> str:
        sizes = [(part.sampled, [part.size(k) for k in range(len(part.rows))]) for part in self.inner.parts]
        kinds = Counter(f"{'sampled' if sampled else 'exact'} slots {slots}" for sampled, slots in sizes)
        return f"parameters {self.inner.prior.names}, and " + ", ".join(
            f"{n} of {kind}" for kind, n in kinds.items()
        )

    def fits(self, state: Any) -> bool:
        if not isinstance(state, NestedState):
            return False
        population, origin, record, keys = state.population, state.origin, state.record, state.population.keys
        inners = [
            (state.steps, population.inner, self.filters),
            *((k, x, self.filters) for k, x in population.marks.items()),
        ]
        return (
            population.theta.shape == (len(self.inner.prior.rows), self.filters)
            and keys.table.shape
            == (len(keys.firsts), state.weights.log.size)
            == (len(keys.firsts) or 1, self.filters)
            and 0 <= record.first <= origin.first <= origin.scored_from <= record.last == state.steps
            and all(origin.first < steps <= state.steps for steps in population.marks)
            and all(self.inner.fits(*x) for x in inners)
            and (self.inner.fits(origin.first, origin.state, 1) if origin.state else origin.first == 0)
            and (origin.slopes is None or len(origin.slopes) == len(origin.state[0] if origin.state else ()))
            and self.inner.reads_within(record)
            and 0
            <= state.effort.approximated
            <= (state.steps if state.effort.approximated and self.inner.approximations else 0)
            and 1 <= state.effort.particles <= max(self.settings.particles, MOST_PARTICLES)
        )

    def footprint(self, state: NestedState) -> int:
        return sum(slots.size for slots in state.population.inner)

    def target(self, state: NestedState, threads: int = 1) -> Target:
        return Target(
            self.inner, state.origin, state.record, state.effort, tuple(state.population.marks), 1.0, threads
        )

    def weights(self, state: NestedState) -> Array:
        if self.filters == 1:
            return self._shares.copy()
        weights = state.weights.normalised
        return weights if self.filters == len(self._owners) else weights[self._owners] * self._shares

    def ess(self, state: NestedState) -> float:
        if self.filters > 1:
            return state.weights.ess
        return min(self.inner.least_ess(state.population.inner), float(self.settings.particles))

    @cached_property
    def _stratified(self) -> tuple[Array, Array]:
        """Rows of uniforms and of normals, each with one value in every quantile: one shuffle, rotated."""
        count, rng = self.settings.particles, generator(self.settings.key(0, EXPORT) + 1)
        uniforms = np.tile(rng.permutation((np.arange(count) + rng.uniform(1e-9, 1, count)) / count), 2)
        return tuple(
            np.lib.stride_tricks.sliding_window_view(x, count)[:count] for x in (uniforms, ndtri(uniforms))
        )  # type: ignore[return-value]

    def particles(self, states: Sequence[NestedState]) -> Array:
        inner, owners, step, count = self.inner, self._owners, states[0].steps - 1, self.settings.particles
        shifts = np.array([self.settings.key(state.steps, EXPORT) % count for state in states])
        uniforms, normals, rows, used = *self._stratified, [], 0
        for place, part in enumerate(inner.parts):
            size, used = part.noise_size(step), used + 1
            picks = [
                inner.pick(place, step, s.population.inner, owners, uniforms[(k + used) % count])
                for s, k in zip(states, shifts, strict=True)
            ]
            if inner.has_keyed_paths and not part.sampled:
                noise = np.stack([inner.keyed_noise(s.population.keys, s.steps - 1, size) for s in states])
            elif 4 * (used + size) < count:
                noise = normals[(shifts[:, None] + used + 1 + np.arange(size)) % count]
            else:
                noise = np.stack(
                    [
                        generator(self.settings.key(s.steps, EXPORT) + used).standard_normal((size, count))
                        for s in states
                    ]
                )
            rows.append(part.draw(step, np.array(picks), noise))
            used += size
        theta = np.array([inner.values(state.population.theta) for state in states])
        return inner.assemble(step, theta if self.filters == count else theta[..., owners], rows)

    def paths_of(
        self, state: NestedState, first: int, owners: Indices, rng: np.random.Generator
    ) -> list[Array]:
        population, target = state.population, self.target(state)
        since = max((steps for steps in population.marks if steps <= first), default=state.origin.first)
        theta, keys, start = population.theta, population.keys, lambda some: target.initial(theta[:, some])
        if since in population.marks:
            start = lambda some: take(population.marks[since], some)  # noqa: E731
        elif self.filters == 1 and self.inner.sampled and state.steps - since > self.settings.history + 1:
            # One filter's paths merge in the past, so have many, as far as that is affordable.
            filters = int(
                np.clip(2e10 // (self.inner.cost(state.effort) * (state.steps - since)), 1, len(owners))
            )
            theta, keys = np.empty((0, filters)), Keys.fresh(filters, rng)
            owners = np.arange(len(owners)) * filters // len(owners)
        steps = range(since, state.steps)
        return self.inner.paths(theta, start, state.record, steps, keys, state.effort, owners, rng)[
            first - since :
        ]

    def lagged(self, past: Sequence[NestedState], lag: int) -> tuple[Array, Array]:
        state, then = past[-1], past[-1].steps - 1 - lag
        path = self.paths_of(state, then, self._owners, self.settings.rng(state.steps))
        return path[0], self.inner.segment(state.record, then)

    def paths(
        self, past: Sequence[NestedState], steps: int, draws: int, rng: np.random.Generator
    ) -> tuple[list[Array], list[Array]]:
        state, first = past[-1], past[-1].steps - steps
        segments = [self.inner.segment(state.record, step) for step in range(first, state.steps)]
        if steps == 1:
            return [self.particles([state])[0][:, equal_weight(self.weights(state), draws, rng)]], segments
        owners, order = np.sort(equal_weight(state.weights.normalised, draws, rng)), rng.permutation(draws)
        return [part[:, order] for part in self.paths_of(state, first, owners, rng)], segments
