"""Chains of particle MCMC: the pilot that tunes them, and one chain as a job."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..errors import UnfilterableModelError
from ..filters.inner import Effort
from ..numerics.arrays import Array
from ..numerics.threads import one_blas_thread
from ..smc.nested import NestedSampler
from ..smc.nested_draws import NestedState
from ..smc.routes import nested_sampler
from ..smc.runs import path_values
from ..smc.sampler import MOVE, FilterSettings
from ..state_space.space import StateSpace
from .pmmh import sample_pmmh

_PILOT_PARTICLES = 500


@dataclass(frozen=True)
class Chains:
    """What the chains of one model share."""

    sampler: NestedSampler
    pilot: NestedState
    name = "PMMH"

    @classmethod
    def tuned(
        cls,
        space: StateSpace,
        steps: int,
        particles: int | None,
        seed: int,
        threads: int,
        progress: Callable[[int], None],
    ) -> "Chains":
        """Filter the first ``steps`` of the data, for starts, proposals and the number of particles."""
        if unscored := [
            parameter.name for parameter in space.prior.parameters if parameter.log_prior is None
        ]:
            raise UnfilterableModelError(
                f"Particle MCMC needs a prior density for {unscored}. Give each a logp."
            )
        sampler = nested_sampler(
            space, FilterSettings(_PILOT_PARTICLES, "auto", "systematic", 0.5, seed), steps
        )
        state = sampler.start()
        for step in range(steps):
            state, _ = sampler.step(state, space.feeds.own(step), threads)
            progress(step)
        with one_blas_thread():
            state = (
                sampler.moved(state, 1.0, sampler.settings.rng(steps, MOVE), threads)
                if sampler.filters > 1
                else state
            )
        if sampler.inner.sampled:  # a chain has no other particles to make up for a noisy estimate
            effort = state.effort._replace(particles=2 * state.effort.particles)
            state = state._replace(effort=Effort(particles, effort.guided) if particles else effort)
        # The chains run filters of their own, and need not carry the pilot's to other processes.
        return cls(sampler, state._replace(population=state.population._replace(inner=())))

    def sample(
        self, seed: int, *, tune: int, draws: int, thin: int, threads: int
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return one chain's named variables, with draws last, and its statistics."""
        space, rng, pilot = self.sampler.space, np.random.default_rng(seed), self.pilot
        with one_blas_thread():
            path, stats = sample_pmmh(self.sampler, pilot, tune, draws, thin, threads, rng)
        return path_values(space, 0, path, [space.own_segment(step) for step in range(pilot.steps)]), stats
