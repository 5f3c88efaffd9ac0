"""The nested sampler, where each inner filter draws one path from Gaussian pseudo-observations, or *sites*.

All the filters share the sites, which the record holds; see :mod:`..filters.laplace`.
"""

from dataclasses import replace

import numpy as np

from ..filters.inner import Effort, InnerFilter
from ..filters.laplace import LaplacePart
from ..filters.record import Keys, Record
from ..numerics.arrays import Array
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from .inner_particles import EstimatingSampler
from .moves import importance_sampled, refiltered
from .nested import TEMPER_BELOW
from .nested_draws import NestedState
from .population import Origin, Population, Target
from .sampler import GUIDE, StepInfo

_POOR_SITES = 0.7  # the SD of the log ratios
_BETTER = 0.7  # the share of that which new sites may leave, to be worth an exchange
_FEW_WASTED, _MOST_WASTED = 0.04, 0.2  # shares of fresh paths
_USABLE = 0.05  # the ESS of a direct importance sample, as a share
_TEST_PATHS, _NEGLIGIBLE = 96, 5.0  # a path is wasted if its log weight is so far below a particle's
_EPOCH = 8  # steps whose random numbers a move keeps or renews together


class SiteSampler(EstimatingSampler):
    """Fits each step's sites, and watches that the paths which they propose are not wasted."""

    @property
    def _sites(self) -> LaplacePart:
        assert self.inner.laplace is not None
        return self.inner.laplace

    def _extended(
        self, state: NestedState, segment: Array, threads: int
    ) -> tuple[NestedState, NestedState, bool]:
        population = state.population
        theta, weights = self.inner.values(population.theta), state.weights.normalised
        with one_blas_thread():
            recorded, trouble = self._sites.with_sites(
                theta, population.inner[0], weights, state.record, population.keys, segment
            )
        after = self._reweighted(state, state.record.appended(recorded), state.effort, threads)
        return state, after._replace(trouble=trouble), True

    def _renewed(
        self, before: NestedState, after: NestedState, is_guided: bool, threads: int
    ) -> tuple[NestedState, StepInfo]:
        if (
            before.steps
            and self.filters > 1
            and self.settings.resampler.threshold
            and self._redraws_all(after)
        ):
            rng = self.settings.rng(after.steps, GUIDE)
            with one_blas_thread():
                wasted = self._wasted(before, rng, threads)
                if wasted >= _FEW_WASTED and (afresh := self._afresh(before, after, rng, threads)):
                    new, info = afresh
                    return new._replace(trouble=after.trouble or new.trouble), info
            if wasted > _MOST_WASTED and not after.trouble:
                self._give_way(before, "the paths that a Gaussian proposes are wasted")
                after = after._replace(trouble=_waste(wasted))
        return super()._renewed(before, after, is_guided, threads)

    def _adapted(self, state: NestedState, rng: np.random.Generator, threads: int) -> NestedState:
        """Fit the sites again to the particles' paths, and keep them if they steady the weights."""
        population, spread = state.population, self._sites.ratio_spread
        if spread(population.inner[0]) > _POOR_SITES:
            better = _with_better_sites(self.target(state, threads), population, rng)
            epochs = population.keys.firsts
            tried = refiltered(better, population.theta, epochs, rng)
            if spread(tried.inner[0]) < _BETTER * spread(population.inner[0]):
                state = self._exchanged(state, better, population.theta, rng, epochs)
        if not self._redraws_all(state) and (wasted := self._wasted(state, rng, threads)) > _MOST_WASTED:
            return state._replace(trouble=_waste(wasted))
        return state

    def _filtered(self, target: Target, theta: Array, rng: np.random.Generator) -> tuple[Population, Effort]:
        return refiltered(target, theta, tuple(range(0, target.record.last, _EPOCH)), rng), target.effort

    def _steps_read_before(self, origin: Origin) -> int:
        return self._sites.trail_length(origin.state[0], origin.first) if origin.state else 0

    def _redraws_all(self, state: NestedState) -> bool:
        """Say whether each particle draws its whole path from the sites, back to the first step."""
        return self._sites.trail_length(state.population.inner[0], state.steps) == state.steps

    def _wasted(self, state: NestedState, rng: np.random.Generator, threads: int) -> float:
        """Return the share of fresh paths from the sites that weigh nothing beside the particles' own.

        Resampling has removed such paths, so the ESS cannot show them. But where a path is slow to forget,
        the next step's weights need them, and the evidence loses about that share at every step.
        """
        few = state.population.take(equal_weight(state.weights.normalised, _TEST_PATHS, rng))
        fresh = self.target(state, threads).run(few.theta, Keys.fresh(_TEST_PATHS, rng, few.keys.firsts))
        return float(np.mean(~(fresh.inner[0][-1] > few.inner[0][-1] - _NEGLIGIBLE)))

    def _afresh(
        self, before: NestedState, after: NestedState, rng: np.random.Generator, threads: int
    ) -> tuple[NestedState, StepInfo] | None:
        """Take a step by direct importance sampling, unless that leaves too few particles."""
        guide = after.weights if after.weights.ess > TEMPER_BELOW * self.filters else before.weights
        draws = after.population.theta[:, equal_weight(guide.normalised, self.filters, rng)]
        population, weights = importance_sampled(self.target(after, threads), draws, rng)
        if weights.ess < _USABLE * self.filters:
            return None
        state = after._replace(population=population, weights=weights, log_evidence=weights.log_total)
        if is_due := self.settings.resampler.is_due(weights.ess, self.filters):
            state = self.moved(state, 1.0, rng, threads)
        return state, StepInfo(weights.ess, after.weights.log_total, is_due, True)


def record_with_sites(inner: InnerFilter, theta: Array, rng: np.random.Generator) -> Record:
    """Return the model's own data as a record, with any sites that the filters need, fitted for ``theta``."""
    space, sites, filters = inner.space, inner.laplace, theta.shape[1]
    effort, keys = Effort(1, False), Keys.fresh(filters, rng)
    if sites is None:
        return Record.of(0, [space.own_segment(step) for step in range(space.steps)])
    record, state, weights = Record.of(0, []), inner.initial(filters, effort), np.ones(filters)
    for step in range(space.steps):
        segment, _ = sites.with_sites(
            inner.values(theta), state[0], weights, record, keys, space.own_segment(step)
        )
        record = record.appended(segment)
        state, _ = inner.advance(theta, state, record, range(step, step + 1), keys, effort)
        if step >= 3 and ((step + 1).bit_count() == 1 or step == space.steps - 1):
            target = Target(inner, Origin(), record, effort)
            target = _with_better_sites(target, target.run(theta, keys), rng)
            record, state = target.record, target.run(theta, keys).inner
    return record


def _with_better_sites(target: Target, population: Population, rng: np.random.Generator) -> Target:
    """Return the same posterior, with the sites that are still in use fitted to the particles' paths."""
    inner, theta, record = target.inner, population.theta, target.record
    assert inner.laplace is not None
    path = inner.paths(
        theta,
        lambda some: target.initial(theta[:, some]),
        record,
        range(target.origin.first, record.last),
        population.keys,
        target.effort,
        np.arange(theta.shape[1]),
        rng,
    )
    length = inner.laplace.trail_length(population.inner[0], record.last)
    return replace(target, record=inner.laplace.refitted(inner.values(theta), path[-length:], record))


def _waste(share: float) -> str:
    return (
        f"the state's posterior is far from Gaussian, so {share:.0%} of the proposed paths are wasted and "
        "the log evidence may be much too low. Narrow the vague priors."
    )
