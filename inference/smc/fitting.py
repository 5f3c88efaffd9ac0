"""A filter's posterior given a whole record at once, and a step that may change the route."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ImpossibleObservationError
from ..hmc.chains import Sample
from ..hmc.kernel import Points
from ..hmc.posterior import Density, log_mass, sample
from ..hmc.tempering import TooFarError
from ..numerics.arrays import Array
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .checks import check_rng, distance
from .fitted_mixture import FittedMixture
from .moves import importance_sampled
from .nested import NestedSampler, NestedState
from .offline import taken_up
from .population import Target
from .record import Record
from .sampler import Sampler, SlowRouteError, StepInfo, too_far
from .tempering import tempered
from .whole_paths import PathSampler, PathState

type Report = Callable[[float], None]


@dataclass(frozen=True)
class Fitted:
    """A state, how it was reached in words, and the chains' own account if there were any."""

    state: Any
    method: str
    chains: Sample | None = None


def is_exact(sampler: Sampler[Any]) -> bool:
    """Whether the state is summed out exactly, so that only static parameters need particles."""
    return isinstance(sampler, NestedSampler) and not sampler.inner.is_random


def own_record(space: StateSpace) -> tuple[Record, list[StepData]]:
    """Return the model's own data as a record, and as the data of its last steps."""
    return Record.of(0, [space.own_segment(step) for step in range(space.steps)]), space.own_recent(
        space.steps - 1
    )


def fit_exact(
    sampler: NestedSampler,
    record: Record,
    recent: Sequence[StepData],
    earlier: Array | None,
    threads: int,
    report: Report,
) -> Fitted:
    """Fit the parameters of exact filters. ``earlier`` are draws of equal weight from a posterior like this.

    Raises
    ------
    ImpossibleObservationError
    """
    rng, count = check_rng(sampler.settings, record.last + 2**40), sampler.filters
    state = sampler.start()._replace(steps=record.last, record=record, recent=tuple(recent))
    target = sampler.target(state, threads)
    with one_blas_thread():
        if not sampler.inner.prior.parameters:
            state = sampler.settled(np.empty((0, count)), record, recent, 0.0, threads)
            if not state.weights.ess:
                raise ImpossibleObservationError("The model gives its data no density. Check their values.")
            return Fitted(
                state._replace(log_evidence=float(state.population.log_likelihood[0])), "an exact filter"
            )
        try:
            if (density := sampler.posterior(state, threads)) is not None:
                chains, method = by_chains(
                    density, earlier, lambda: sampler.typical_point(rng), count, rng, report
                )
                evidence = math.nan if chains.log_mass is None else chains.log_mass
                state = sampler.settled(chains.points.position, record, recent, evidence, threads)
                return Fitted(state, method, chains)
            theta, evidence, method = _by_tempering(target, earlier, count, rng, report)
        except ArithmeticError as error:
            raise ImpossibleObservationError(
                f"No value of {sampler.inner.prior.names} that was tried explains the data: {error}. Check "
                "their values, or use a likelihood with heavier tails."
            ) from error
        return Fitted(sampler.settled(theta, record, recent, evidence, threads), method)


def _by_tempering(
    target: Target, earlier: Array | None, count: int, rng: np.random.Generator, report: Report
) -> tuple[Array, float, str]:
    """Start from the earlier draws, and from a rough fit that looks for mass where they have none."""
    start, method = None, "tempering from the prior"
    if earlier is not None:
        start, method = FittedMixture.fit(earlier, rng), "tempering from the last posterior"
        scouts = tempered(target, None, 256, rng, is_rough=True)[0].theta
        start = (
            start.joined(FittedMixture.fit(scouts, rng)) if distance(earlier, scouts) > 1 else start
        ).with_tails()
    population, evidence = tempered(target, start, count, rng, report=report)
    return population.theta, evidence, method


def by_chains(
    density: Density,
    earlier: Array | None,
    centre: Callable[[], Array],
    count: int,
    rng: np.random.Generator,
    report: Report,
) -> tuple[Sample, str]:
    """Run chains from the ``earlier`` draws, or afresh if those are lacking, not valid, or lead nowhere."""
    if earlier is not None:
        points = Points.at(density, earlier)
        valid = np.flatnonzero(points.log_density > -np.inf)
        if len(valid) >= max(earlier.shape[1] // 2, 32):
            found = sample(density, points.take(valid), count, rng, report)
            if found.has_converged:
                return found, "Hamiltonian moves from the last posterior"
    return sample(density, centre(), count, rng, report), "Hamiltonian moves from a fresh start"


def fit_paths(
    sampler: PathSampler,
    record: Record,
    recent: Sequence[StepData],
    earlier: Array | None,
    threads: int,
    report: Report,
) -> Fitted:
    """Fit the parameters and whole paths. ``earlier`` is as for :func:`fit_exact`."""
    rng, density = check_rng(sampler.settings, record.last + 2**40), sampler.posterior(record, threads)
    with one_blas_thread():
        try:
            chains, method = by_chains(
                density,
                earlier,
                lambda: sampler.typical_point(record, rng),
                sampler.settings.particles,
                rng,
                report,
            )
        except ArithmeticError as error:
            raise too_far(record.last - 1, error) from error
    evidence = math.nan if chains.log_mass is None else chains.log_mass
    return Fitted(sampler.settled(chains.points.position, record, recent, evidence), method, chains)


def state_of_values(sampler: Sampler[Any], values: Mapping[str, Array], threads: int) -> Any:
    """Return the state after the model's own data, from as many posterior draws as it has particles.

    Its evidence is NaN.
    """
    space, count = sampler.space, sampler.settings.particles
    if isinstance(sampler, PathSampler):
        record, recent = own_record(space)
        return sampler.settled(
            sampler.points_of_values(values, record, count, sampler.settings.seed), record, recent, math.nan
        )
    if isinstance(sampler, NestedSampler) and sampler.inner.prior.parameters:
        return taken_up(sampler, values, threads)
    return None


def evidence_of(sampler: Sampler[Any], state: NestedState | PathState, threads: int) -> float:
    """Estimate the log evidence of a state's record from its particles."""
    rng = check_rng(sampler.settings, state.steps + 2**41)
    chosen = np.sort(equal_weight(state.weights.normalised, state.weights.log.size, rng))
    with one_blas_thread():
        if isinstance(sampler, PathSampler) and isinstance(state, PathState):
            return log_mass(sampler.posterior(state.record, threads), state.points[:, chosen], rng)
        assert isinstance(sampler, NestedSampler) and isinstance(state, NestedState)
        theta = state.population.theta[:, chosen]
        if (density := sampler.posterior(state, threads)) is not None:
            return log_mass(density, theta, rng)
        return importance_sampled(sampler.target(state, threads), theta, rng)[1].log_total


def step_on(
    sampler: Sampler[Any], state: Any, data: StepData, threads: int = 1
) -> tuple[Sampler[Any], Any, StepInfo]:
    """Absorb one step. Return the sampler that goes on, which is another if this one had to give way."""
    try:
        return sampler, *sampler.step(state, data, threads)
    except SlowRouteError as reason:
        assert isinstance(sampler, NestedSampler) and sampler.general is not None
        general, recent = (
            sampler.general.because(str(reason)),
            (*state.recent[-sampler.space.data_memory :], data),
        )
        record = sampler.plain_record(state).appended(sampler.space.stage(state.steps).segment(recent))
        fitted = fit_paths(general, record, recent, None, threads, lambda share: None)
        assert fitted.chains is not None
        if not fitted.chains.has_converged:
            raise too_far(
                state.steps, TooFarError(f"{reason}, and chains over whole paths do not converge")
            ) from None
        evidence = evidence_of(general, fitted.state, threads)
        info = StepInfo(
            min(fitted.chains.ess, general.settings.particles), evidence - state.log_evidence, True, False
        )
        return general, fitted.state._replace(log_evidence=evidence), info
