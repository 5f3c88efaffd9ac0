"""The nested sampler, where each inner filter draws one path from Gaussian pseudo-observations, or *sites*.

All the filters share the sites, which the record holds; see :mod:`..filters.laplace`.
"""

import numpy as np

from ..filters.inner import Effort
from ..filters.laplace import LaplacePart
from ..filters.record import Keys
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
            better, epochs = (
                self.target(state, threads).with_better_sites(population, rng),
                population.keys.firsts,
            )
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


def _waste(share: float) -> str:
    return (
        f"the state's posterior is far from Gaussian, so {share:.0%} of the proposed paths are wasted and "
        "the log evidence may be much too low. Narrow the vague priors."
    )
