"""A filter's posterior given a whole record at once."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import ImpossibleObservationError
from ..filters.record import Record
from ..hmc.chains import Sample
from ..hmc.kernel import Points
from ..hmc.posterior import Density, finds_more, log_mass, sample
from ..numerics.arrays import Array, Indices
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .checks import check_rng, distance
from .effort import can_approximate, choose_effort
from .fitted_mixture import FittedMixture
from .loop import Weights
from .moves import importance_sampled
from .nested import NestedSampler
from .nested_draws import NestedState
from .path_sampler import PathSampler, PathState
from .population import Origin, Target
from .sampler import Sampler, too_far
from .tempering import tempered

type Report = Callable[[float], None]

_LEAST_TEMPERED = 256  # particles
_WORN = 0.2  # an ESS, as a share, that is too low to start from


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
    if earlier is not None and earlier.shape[1] >= max(count // 2, 32):
        start, method = FittedMixture.fit(earlier, rng), "tempering from the last posterior"
        scouts = tempered(target, None, 256, rng, is_rough=True)[0].theta
        start = (
            start.joined(FittedMixture.fit(scouts, rng)) if distance(earlier, scouts) > 1 else start
        ).with_tails()
    population, evidence = tempered(
        target.lean(), start, enough := max(count, _LEAST_TEMPERED), rng, report=report
    )
    return population.theta[:, np.arange(count) * enough // count], evidence, method


def fit_approximated(
    sampler: NestedSampler, record: Record, recent: Sequence[StepData], threads: int, report: Report
) -> Fitted | None:
    """Fit the parameters of Gaussian walks by tempering, if a few paths estimate their likelihood well."""
    inner, count = sampler.inner, sampler.filters
    if not (inner.sampled and inner.prior.parameters and sampler.settings.proposal == "auto"):
        return None
    rng, target = check_rng(sampler.settings, record.last + 2**40), sampler.whole_target(record, threads)
    with one_blas_thread(), suppress(ArithmeticError):
        if not can_approximate(target, inner.typical, rng):
            return None
        rough = replace(target, effort=target.effort._replace(approximated=record.last), marks=())
        scouts = tempered(rough, None, _LEAST_TEMPERED, rng, is_rough=True, report=report)[0].theta
        effort, _ = choose_effort(target, scouts, True, rng)
        if effort.approximated:
            start, enough = FittedMixture.fit(scouts, rng).with_tails(), max(count, _LEAST_TEMPERED)
            population, evidence = tempered(replace(target, effort=effort), start, enough, rng)
            if np.unique(population.theta[0]).size < enough / 2:  # the moves were stuck
                return None
            population = population.take(np.arange(count) * enough // count)
            population = population._replace(keys=population.keys.branching(record.last, rng))
            weights = Weights.equal(count)
            state = NestedState(
                record.last, evidence, tuple(recent), population, weights, record, Origin(), effort
            )
            return Fitted(state, "tempering from the prior, with paths of a Gaussian for the state")
    return None


def by_chains(
    density: Density,
    earlier: Array | None,
    centre: Callable[[], Array],
    count: int,
    rng: np.random.Generator,
    report: Report,
    **options: Any,
) -> tuple[Sample, str]:
    """Run chains from the ``earlier`` draws, or afresh if those lead nowhere or miss a mode."""
    if earlier is not None:
        points = Points.at(density, earlier)
        valid = np.flatnonzero(points.log_density > -np.inf)
        if len(valid) >= max(earlier.shape[1] // 2, 32):
            found = sample(density, points.take(valid), count, rng, report, **options)
            is_done = found.has_converged or found.has_modes
            if is_done and not finds_more(density, centre(), found.points, rng):
                return found, "Hamiltonian moves from the last posterior"
    return sample(density, centre(), count, rng, report, **options), "Hamiltonian moves from a fresh start"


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


def refit(sampler: Sampler[Any], state: Any, threads: int, report: Report) -> Fitted:
    """Fit the steps that a state has absorbed.

    Raises
    ------
    ValueError
        If the sampler keeps no record of them.
    """
    if not isinstance(sampler, NestedSampler | PathSampler):
        raise ValueError(
            "This filter keeps no past data, so the steps that were given to it cannot be fitted again. Its "
            "posterior of the latest step is up to date. For whole paths, give update() all the data."
        )
    chosen, is_worn = equally_weighted(sampler, state), state.weights.ess < _WORN * state.weights.log.size
    if isinstance(sampler, PathSampler):
        points = None if is_worn else state.points[:, chosen]
        return fit_paths(sampler, state.record, state.recent, points, threads, report)
    if is_exact(sampler) and not state.origin.first:
        theta = None if is_worn else state.population.theta[:, chosen]
        return fit_exact(sampler, state.record, state.recent, theta, threads, report)
    if not state.origin.first and (
        fitted := fit_approximated(sampler, state.record, state.recent, threads, report)
    ):
        return fitted
    steady = sampler.with_general(None)
    if is_worn and not state.origin.first:
        steps = state.steps
        past, state = (
            sampler.plain_record(state).step_data(sampler.space.stages, state.recent),
            steady.start(),
        )
        for data in past:
            state = steady.step(state, data, threads)[0]
            report(state.steps / steps)
        return Fitted(state, "filtering step by step")
    if sampler.filters > 1:
        with one_blas_thread():
            state = steady.moved(state, 1.0, check_rng(sampler.settings, state.steps), threads)
    return Fitted(state, "moving the filter's own particles")


def equally_weighted(sampler: Sampler[Any], state: NestedState | PathState) -> Indices:
    if not np.ptp(state.weights.log):
        return np.arange(state.weights.log.size)
    rng = check_rng(sampler.settings, state.steps + 2**41)
    return np.sort(equal_weight(state.weights.normalised, state.weights.log.size, rng))


def whole_paths(sampler: Sampler[Any], state: Any, draws: int) -> tuple[int, list[Array], list[Array]]:
    """Return the first step that is kept, paths from there on in the particles' order, and the segments."""
    chosen, rng = equally_weighted(sampler, state), sampler.settings.rng(state.steps)
    owners = chosen[np.arange(draws) * len(chosen) // draws]
    if isinstance(sampler, PathSampler):
        steps = range(state.steps)
        return (
            0,
            sampler.density.states(state.record, steps, state.points[:, owners]),
            [*map(state.record.segment, steps)],
        )
    assert isinstance(sampler, NestedSampler)
    steps = range(state.origin.first, state.steps)
    if not any(
        sampler.space.variables[name].time_axis is not None
        for name in (*sampler.space.reported, *sampler.space.free)
    ):
        steps = steps[-1:]
        return (
            steps.start,
            [sampler.particles([state])[0][:, owners if sampler.filters == draws else np.arange(draws)]],
            [sampler.inner.segment(state.record, steps.start)],
        )
    segments = [sampler.inner.segment(state.record, step) for step in steps]
    return steps.start, sampler.paths_of(state, steps.start, owners, rng), segments


def evidence_of(sampler: Sampler[Any], state: Any, threads: int) -> float:
    """Estimate the log evidence of a state's record from its particles."""
    rng = check_rng(sampler.settings, state.steps + 2**41)
    chosen = equally_weighted(sampler, state)
    with one_blas_thread():
        if isinstance(sampler, PathSampler):
            return log_mass(sampler.posterior(state.record, threads), state.points[:, chosen], rng)
        assert isinstance(sampler, NestedSampler)
        theta = state.population.theta[:, chosen]
        if (density := sampler.posterior(state, threads)) is not None:
            return log_mass(density, theta, rng)
        return importance_sampled(sampler.target(state, threads), theta, rng)[1].log_total
