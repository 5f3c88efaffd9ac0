"""Parameter particles, each with its inner filter, and the posterior that they stand for."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..filters.inner import Effort, InnerFilter, InnerState, take
from ..filters.record import Keys, Record
from ..numerics.arrays import Array, Indices
from .fitted_mixture import FittedMixture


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

    After that it begins at step ``first``, from the ``state`` of a filter at the typical parameters
    ``centre``. It forgets that state over the steps up to ``scored_from``, whose likelihood and that of all
    before them is in the fitted ``prior``. Some states never forget, so an exact one follows the parameters
    by its ``slopes``.
    """

    first: int = 0
    scored_from: int = 0
    state: InnerState | None = None
    prior: FittedMixture | None = None
    centre: Array | None = None  # (rows of theta,)
    slopes: Array | None = None  # (slots, rows of theta)
    bounds: Array | None = None  # (2, rows of theta) the cells that discrete rows still occupied


@dataclass(frozen=True)
class Target:
    """The posterior given the recorded steps, with the latest one's likelihood raised to ``power``.

    If it ``is_whole``, every step's is. With a ``start``, that stands at a power of 0 in place of the prior.
    """

    inner: InnerFilter
    origin: Origin
    record: Record
    effort: Effort
    marks: tuple[int, ...] = ()
    power: float = 1.0
    threads: int = 1
    is_whole: bool = False
    start: FittedMixture | None = None

    def lean(self) -> "Target":
        """Return the same posterior, with filters that keep only what the likelihood reads."""
        if self.origin.first or self.inner.lean is self.inner:
            return self
        return replace(self, inner=self.inner.lean, marks=())

    def log_prior(self, theta: Array) -> Array:
        density = self._log_prior(theta)
        if self.start is None or self.power == 1:
            return density
        return self.power * density + (1 - self.power) * self.start.log_density(theta)

    def slope(self, population: Population) -> Array:
        """Return the derivative of each particle's log density by the power."""
        slope, theta = population.latest, population.theta
        with np.errstate(invalid="ignore"):
            if self.start is not None:
                slope = slope + self._log_prior(theta) - self.start.log_density(theta)
        return np.where(np.isfinite(slope), slope, -np.inf)

    def _log_prior(self, theta: Array) -> Array:
        density = self.inner.prior.log_density(self.inner.values(theta))
        prior, bounds = self.origin.prior, self.origin.bounds
        if prior is None or bounds is None:
            return density
        is_allowed = (density > -np.inf) & ((bounds[0] <= theta.T) & (bounds[1] >= theta.T)).all(axis=1)
        return np.where(is_allowed, prior.log_density(theta), -np.inf)

    def log_likelihood(self, population: Population) -> Array:
        with np.errstate(invalid="ignore"):
            tempered = population.log_likelihood - (self.power < 1 and (1 - self.power) * population.latest)
            if self.is_whole:  # the difference would lose a tiny power to rounding
                tempered = self.power * population.log_likelihood
        return np.where(np.isfinite(tempered), tempered, -np.inf)

    def initial(self, theta: Array) -> InnerState:
        origin, filters = self.origin, theta.shape[1]
        if origin.state is None:
            return self.inner.initial(filters, self.effort)
        state = self.inner.resized(origin.state, filters, self.effort)
        if origin.slopes is None or origin.centre is None:
            return state
        return (state[0] + np.einsum("sr,fr->sf", origin.slopes, theta.T - origin.centre)[:, :, None],)

    def origin_at(self, first: int, population: Population, rng: np.random.Generator) -> Origin:
        """Return the origin that stands for the record up to now, from equally weighted particles."""
        inner, theta, now = self.inner, population.theta, self.record.last
        if not len(theta):
            return Origin(
                first, now, self._state_at(first, theta[:, :1], population.keys.take(np.zeros(1, np.int64)))
            )
        fits = [FittedMixture.fit(theta, rng, components) for components in (1, 4)]
        prior = fits[int(fits[1].log_density(theta).mean() > fits[0].log_density(theta).mean() + 0.1)]
        typical, discrete = prior.log_density(theta).argmax(), inner.prior.discrete
        centre, gaps, slopes = theta[:, typical].copy(), 0.5 * theta.std(axis=1) + 1e-12, None
        if not inner.is_random:
            nudged = centre[:, None] + np.c_[np.diag(gaps), -np.diag(gaps)] * ~discrete[:, None]
            up, down = np.split(
                self._state_at(first, nudged, Keys.fresh(2 * len(gaps), rng))[0][:, :, 0], 2, axis=1
            )
            slopes = np.nan_to_num((up - down) / (2 * gaps), posinf=0.0, neginf=0.0)
        cells = np.rint([theta.min(axis=1), theta.max(axis=1)]) + np.array([[-0.5], [0.5]])
        state = self._state_at(first, centre[:, None], population.keys.take(np.array([typical])))
        return Origin(
            first, now, state, prior, centre, slopes, np.where(discrete, cells, [[-np.inf], [np.inf]])
        )

    def _state_at(self, step: int, theta: Array, keys: Keys) -> InnerState:
        theta, steps = np.ascontiguousarray(theta), range(self.origin.first, step)
        return self.inner.advance(theta, self.initial(theta), self.record, steps, keys, self.effort)[0]

    def run(self, theta: Array, keys: Keys) -> Population:
        """Filter the recorded steps afresh for each column of ``theta``."""
        theta, origin, last = np.ascontiguousarray(theta), self.origin, self.record.last
        state, total, marks = self.initial(theta), np.zeros(theta.shape[1]), {}
        stops = {
            origin.first,
            origin.scored_from,
            *self.marks,
            last - (self.power < 1 and not self.is_whole),
            last,
        }
        part = total
        for first, stop in pairwise(sorted(stops)):
            state, part = self.inner.advance(
                theta, state, self.record, range(first, stop), keys, self.effort, self.threads
            )
            with np.errstate(invalid="ignore"):
                total = total + part if first >= origin.scored_from else total
            if stop in self.marks:
                marks[stop] = state
        return Population(theta, total, total if self.is_whole else part, state, marks, keys)
