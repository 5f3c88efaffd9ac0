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
from ..numerics.arrays import Array, Indices
from ..numerics.resampling import equal_weight
from ..numerics.threads import one_blas_thread
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .checks import check_rng, distance
from .cloud import CloudSampler
from .fitted_mixture import FittedMixture
from .inner import Effort
from .moves import importance_sampled
from .nested import NestedSampler
from .nested_draws import NestedState
from .offline import taken_up
from .path_sampler import PathSampler, PathState
from .population import Origin, Target
from .record import Keys, Record
from .runs import run_filter
from .sampler import Sampler, SlowRouteError, StepInfo, too_far
from .tempering import tempered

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
    if earlier is not None and earlier.shape[1] >= count // 2:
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
    **options: Any,
) -> tuple[Sample, str]:
    """Run chains from the ``earlier`` draws, or afresh if those are lacking, not valid, or lead nowhere."""
    if earlier is not None:
        points = Points.at(density, earlier)
        valid = np.flatnonzero(points.log_density > -np.inf)
        if len(valid) >= max(earlier.shape[1] // 2, 32):
            found = sample(density, points.take(valid), count, rng, report, **options)
            if found.has_converged or found.has_modes:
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
    chosen = _equal_weight(sampler, state)
    if isinstance(sampler, PathSampler):
        return fit_paths(sampler, state.record, state.recent, state.points[:, chosen], threads, report)
    if is_exact(sampler) and not state.origin.first:
        return fit_exact(
            sampler, state.record, state.recent, state.population.theta[:, chosen], threads, report
        )
    if sampler.filters > 1:
        with one_blas_thread():
            steady = NestedSampler(sampler.inner, sampler.settings)
            state = steady.moved(state, 1.0, check_rng(sampler.settings, state.steps), threads)
    return Fitted(state, "moving the filter's own particles")


def _equal_weight(sampler: Sampler[Any], state: NestedState | PathState) -> Indices:
    if not np.ptp(state.weights.log):
        return np.arange(state.weights.log.size)
    rng = check_rng(sampler.settings, state.steps + 2**41)
    return np.sort(equal_weight(state.weights.normalised, state.weights.log.size, rng))


def whole_paths(sampler: Sampler[Any], state: Any, draws: int) -> tuple[int, list[Array], list[Array]]:
    """Return the first step that is kept, paths from there on in the particles' order, and the segments."""
    chosen, rng = _equal_weight(sampler, state), sampler.settings.rng(state.steps)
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


def parameter_draws(sampler: Sampler[Any], state: Any, probed: int) -> tuple[dict[str, Array], Array]:
    """Return the static parameters that have particles, by name and of equal weight.

    If the filters are exact, also return the log posterior density of the first few.
    """
    if not isinstance(sampler, NestedSampler):
        return {}, np.empty(0)
    space, chosen, last = sampler.space, _equal_weight(sampler, state), state.steps - 1
    theta, states = state.population.theta[:, chosen], np.zeros((space.stage(last).width, len(chosen)))
    states[sampler.inner.prior.rows] = sampler.inner.values(theta)
    segment = sampler.inner.segment(state.record, last)
    draws = {name: space.report(name, last, states, segment) for name in sampler.inner.prior.names}
    if sampler.inner.is_random or state.origin.first:
        return draws, np.empty(0)
    return draws, sampler.target(state).log_prior(theta[:, :probed]) + state.population.log_likelihood[
        chosen[:probed]
    ]


def heights_of(sampler: NestedSampler, record: Record, draws: Mapping[str, Array], count: int) -> Array:
    """Return the log posterior density of the first ``count`` draws, given a whole record."""
    theta = sampler.inner.prior.unconstrain(draws)[:, :count]
    target = Target(sampler.inner, Origin(), record, Effort(1, False))
    population = target.run(theta, Keys.fresh(theta.shape[1], np.random.default_rng(0)))
    return target.log_prior(theta) + target.log_likelihood(population)


def is_reproduced(sampler: Sampler[Any], state: Any) -> bool:
    """Whether a few particles, computed again from their parameters and the record, come out the same.

    They do not if the model differs, or if the code lays states out in another way.
    """
    if isinstance(sampler, CloudSampler) or not state.steps:
        return True
    few = np.argsort(-np.nan_to_num(state.weights.log, nan=-np.inf))[:2]
    if isinstance(sampler, PathSampler):
        held = [state.present[:, few]]
        again = sampler.density.states(
            state.record, range(state.steps - 1, state.steps), state.points[:, few]
        )
    else:
        assert isinstance(sampler, NestedSampler)
        if sampler.inner.is_random or state.origin.first:  # their history of efforts and origins is not kept
            return True
        some = state.population.take(few)
        held, again = list(some.inner), list(sampler.target(state).run(some.theta, some.keys).inner)
    return all(
        np.allclose(a, b, rtol=1e-6, atol=1e-9, equal_nan=True) for a, b in zip(held, again, strict=True)
    )


def is_past_of(old: Sampler[Any], state: Any, sampler: Sampler[Any]) -> bool:
    """Whether a nested state suits another sampler, and has absorbed just the first of its own steps."""
    if not (isinstance(old, NestedSampler) and isinstance(sampler, NestedSampler)) or state.origin.first:
        return False
    if (
        not 0 < state.steps <= sampler.space.steps
        or old.outline() != sampler.outline()
        or not sampler.fits(state)
    ):
        return False
    if not all(
        np.array_equal(old.inner.segment(state.record, step), sampler.space.own_segment(step), equal_nan=True)
        for step in range(state.steps)
    ):
        return False
    draws, heights = parameter_draws(old, state, 4)
    return not len(heights) or bool(
        np.allclose(heights_of(sampler, state.record, draws, 4), heights, 1e-9, 1e-7)
    )


def states_of_values(sampler: Sampler[Any], values: Mapping[str, Array], threads: int) -> Sequence[Any]:
    """Return the last states after the model's own data, from as many posterior draws as there are particles.

    The evidence may be NaN.
    """
    if isinstance(sampler, PathSampler):
        record, recent = own_record(sampler.space)
        points = sampler.points_of_values(values, record, sampler.settings.particles, sampler.settings.seed)
        return [sampler.settled(points, record, recent, math.nan)]
    if isinstance(sampler, NestedSampler) and sampler.inner.prior.parameters:
        return [taken_up(sampler, values, threads)]
    return run_filter(sampler, draws=1, smooth=False, threads=threads).past


def evidence_of(sampler: Sampler[Any], state: Any, threads: int) -> float:
    """Estimate the log evidence of a state's record from its particles."""
    rng = check_rng(sampler.settings, state.steps + 2**41)
    chosen = _equal_weight(sampler, state)
    with one_blas_thread():
        if isinstance(sampler, PathSampler):
            return log_mass(sampler.posterior(state.record, threads), state.points[:, chosen], rng)
        assert isinstance(sampler, NestedSampler)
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
        assert isinstance(sampler, NestedSampler)
        general, recent = (
            reason.successor,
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
