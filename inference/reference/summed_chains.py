"""Hamiltonian chains in place of particle MCMC, where many finite chains would defeat a particle filter."""

from dataclasses import dataclass

import numpy as np

from ..filters.record import Record
from ..hmc.posterior import sample
from ..numerics.arrays import Array
from ..numerics.threads import one_blas_thread
from ..smc.path_sampler import PathSampler
from ..smc.pilot import general_route, sums_many_chains
from ..smc.runs import path_values
from ..smc.sampler import FilterSettings
from ..state_space.space import StateSpace


@dataclass(frozen=True)
class SummedChains:
    """They start from the prior, and share the filter's forward algorithm but none of its particles."""

    sampler: PathSampler
    steps: int
    name = "HMC"

    @classmethod
    def of(cls, space: StateSpace, steps: int) -> "SummedChains | None":
        """Return chains for the first ``steps`` of the data, if the model is of this kind."""
        sampler = general_route(space, FilterSettings(1000, "auto", "systematic", 0.5, 0))
        return cls(sampler, steps) if sampler and sums_many_chains(sampler) else None

    def sample(
        self, seed: int, *, tune: int, draws: int, thin: int, threads: int
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Do as :meth:`.Chains.sample`. They tune themselves, and many short ones stand end to end."""
        sampler, rng = self.sampler, np.random.default_rng(seed)
        segments = [sampler.space.own_segment(step) for step in range(self.steps)]
        record = Record.of(0, segments)
        with one_blas_thread():
            found = sample(
                sampler.posterior(record, threads), sampler.typical_point(record, rng), draws * thin, rng
            )
        points = found.points.take(np.arange(draws) * thin)
        path = sampler.density.states(record, range(self.steps), points.position)
        stats = {"lp": points.log_density, "moved": np.diff(points.log_density, prepend=np.nan) != 0}
        return path_values(sampler.space, 0, path, segments), stats
