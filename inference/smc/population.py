"""Parameter particles, each with its inner filter, and the posterior that they stand for."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array, Indices
from .fitted_mixture import FittedMixture
from .inner import Effort, InnerFilter, InnerState, take
from .record import Keys, Record


class Population(NamedTuple):
    """Every array has the particles along its last axis, or in an inner state its second."""

    theta: Array
    log_likelihood: Array  # of the steps that are scored
    latest: Array  # the latest step's share of that, while it is being tempered
    inner: InnerState
    marks: dict[int, InnerState]  # the inner state after a few earlier numbers of steps, for looking back
    keys: Keys

    def take(self, chosen: Indices) -> "Population":
        marks = {steps: take(state, chosen) for steps, state in self.marks.items()}
        flat = self.theta.take(chosen, axis=1), self.log_likelihood[chosen], self.latest[chosen]
        return Population(*flat, take(self.inner, chosen), marks, self.keys.take(chosen))

    def replacing(self, places: Indices, new: "Population") -> "Population":
        """Return a copy with the particles of ``new`` in those places."""

        def merged(old: Array, part: Array) -> Array:
            result = old.copy()
            result[(slice(None),) * min(old.ndim - 1, 1) + (places,)] = part
            return result

        return Population(
            *map(merged, self[:3], new[:3]),  # type: ignore[arg-type]
            tuple(map(merged, self.inner, new.inner)),
            {steps: tuple(map(merged, state, new.marks[steps])) for steps, state in self.marks.items()},
            Keys(self.keys.firsts, merged(self.keys.table, new.keys.table)),
        )  # type: ignore[call-arg]


class Origin(NamedTuple):
    """Where a filter that is run again begins: at step 0, until the stream outgrows the record.

    After that it begins from one typical filter's ``state``, at step ``first``. It forgets that state over
    the steps up to ``scored_from``, whose likelihood and that of all before them is in the fitted ``prior``.
    """

    first: int = 0
    scored_from: int = 0
    state: InnerState | None = None
    prior: FittedMixture | None = None


@dataclass(frozen=True)
class Target:
    """The posterior given the recorded steps, with the latest one's likelihood raised to ``power``."""

    inner: InnerFilter
    origin: Origin
    record: Record
    effort: Effort
    marks: tuple[int, ...] = ()
    power: float = 1.0
    threads: int = 1

    def log_prior(self, theta: Array) -> Array:
        density = self.inner.prior.log_density(self.inner.values(theta))
        if self.origin.prior is None:
            return density
        return np.where(density > -np.inf, self.origin.prior.log_density(theta), density)

    def log_likelihood(self, population: Population) -> Array:
        with np.errstate(invalid="ignore"):
            tempered = population.log_likelihood - (self.power < 1 and (1 - self.power) * population.latest)
        return np.where(np.isfinite(tempered), tempered, -np.inf)

    def start(self, filters: int) -> InnerState:
        if self.origin.state is None:
            return self.inner.initial(filters, self.effort)
        return self.inner.resized(self.origin.state, filters, self.effort)

    def run(self, theta: Array, keys: Keys) -> Population:
        """Filter the recorded steps afresh for each column of ``theta``."""
        theta, origin, last = np.ascontiguousarray(theta), self.origin, self.record.last
        state, total, marks = self.start(theta.shape[1]), np.zeros(theta.shape[1]), {}
        stops = {origin.first, origin.scored_from, *self.marks, last - (self.power < 1), last}
        part = total
        for first, stop in pairwise(sorted(stops)):
            state, part = self.inner.advance(
                theta, state, self.record, range(first, stop), keys, self.effort, self.threads
            )
            with np.errstate(invalid="ignore"):
                total = total + part if first >= origin.scored_from else total
            if stop in self.marks:
                marks[stop] = state
        return Population(theta, total, part, state, marks, keys)

    def with_better_sites(self, population: Population, rng: np.random.Generator) -> "Target":
        """Return the same posterior, with the sites that are still in use fitted to the particles' paths."""
        laplace, filters = self.inner.laplace, np.arange(population.theta.shape[1])
        assert laplace is not None
        steps, length = (
            range(self.origin.first, self.record.last),
            laplace.trail_length(population.inner[0], self.record.last),
        )
        path = self.inner.paths(
            population.theta,
            lambda some: self.start(len(some)),
            self.record,
            steps,
            population.keys,
            self.effort,
            filters,
            rng,
        )
        return replace(
            self, record=laplace.refitted(self.inner.values(population.theta), path[-length:], self.record)
        )
