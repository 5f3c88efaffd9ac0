"""The posterior of a whole table, by the quickest exact way, and from yesterday's where there is one.

Where filters sum the state out exactly, or a few Gaussian paths nearly do, only the parameters are
sampled. Otherwise Hamiltonian chains sample the joint density.
What has no gradient, or defeats the chains, goes through the filter step by step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm

from driftbayes.inference import errors, filters, hmc, joint, numerics, smc

from .knowledge import JointFit, Knowledge, Stream, Values

type Report = Callable[[float], None]

_TRIAL_OPERATIONS, _TRIAL_GRADIENTS = 2.5e10, 30_000  # chains may use the more, where a filter can take over
AS_IT_WAS = "the posterior is as it was"
_LONG_WALK = 100  # steps; over fewer, chains are as quick as Gaussian paths, and far quicker to update
_CHEAP_FILTER, _GAIN_OF_SUMMING = 200_000, 100  # operations for a likelihood, and gradients that one saves
_MOST_DIVERGENT = 0.2  # a share of the draws


@dataclass(frozen=True)
class Earlier:
    """What an update starts from. A checkpoint holds it too, so yesterday's model is not needed."""

    table: joint.Table | None
    steps: int
    given_steps: int
    draws: Values  # of equal weight: every free variable if ``is_joint``, and else the static parameters
    heights: numerics.Array  # see :func:`smc.heights_of`
    is_joint: bool

    @classmethod
    def of(cls, known: Knowledge) -> "Earlier":
        table, steps = known.absorbed, known.held.states[-1].steps if known.held else 0
        if (fit := known.fit) is not None:
            return cls(table, steps, 0, fit.free, np.empty(0), True)
        draws, heights = dict[str, numerics.Array](), np.empty(0)
        if known.held and steps and not known.is_worn:
            draws, heights = smc.parameter_draws(known.held.sampler, known.held.states[-1])
        return cls(table, steps, known.given_steps, draws, heights, False)


class Fitted(NamedTuple):
    """``values`` have the free variables at least. ``method`` says in words how they were drawn."""

    known: Knowledge
    values: Values
    method: str
    diverged: numerics.Array | None = None
    trouble: str = ""
    has_modes: bool = False

    def summary(self, changes: str = "") -> str:
        """Say in one line what has changed, if this is an update, and how it was taken in."""
        verb = "" if self.method == AS_IT_WAS else "taken in by " if changes else "fitted by "
        divergences = 0 if self.diverged is None else int(self.diverged.sum())
        parts = changes, verb + self.method, f"{divergences} of the draws diverged" * bool(divergences)
        line = "; ".join(filter(None, parts))
        return f"{line[0].upper()}{line[1:]}."


def fit_table(known: Knowledge, model: pm.Model, earlier: Earlier | None, report: Report) -> Fitted:
    """Return the posterior of the data of ``model``, which is that of ``known``."""
    assert known.source is not None
    known = replace(known, absorbed=known.source.table, given_steps=0, fit=None)
    sampler = known.held.sampler if known.held else None
    if isinstance(sampler, smc.NestedSampler) and smc.is_exact(sampler):
        if sampler.inner.marginal and set(sampler.space.free) <= set(sampler.inner.prior.names):
            return by_joint_density(known, model, earlier, report)  # there is nothing to sum out
        by_chains = _by_trial(known, model, earlier, report) if _is_unwieldy(sampler, model) else None
        return by_chains or _exactly(known, earlier, report)
    if sampler is None:
        return by_joint_density(known, model, earlier, report)
    if isinstance(sampler, smc.PathSampler) and sampler.density.chains:
        paths = smc.fit_paths(sampler, *smc.own_record(sampler.space), None, known.threads, report)
        return of_state(replace(known, held=Stream.at(sampler, paths.state)), paths.method, paths.chains)
    if isinstance(sampler, smc.PathSampler):
        fitted = by_joint_density(known, model, earlier, report, weighs_modes=False)
        return _step_by_step(known, report) if fitted.has_modes else fitted
    ways = [partial(_by_trial, known, model, earlier, report), partial(_approximated, known, report)]
    for way in ways if sampler.space.steps < _LONG_WALK else reversed(ways):
        if (found := way()) is not None:
            return found
    return _step_by_step(known, report)


def _is_unwieldy(sampler: smc.NestedSampler, model: pm.Model) -> bool:
    """Whether summing out costs more than it saves, as for many static effects, whose covariance is dense."""
    cost = sampler.inner.lean.cost(filters.Effort(1, False)) * sampler.space.steps
    try:
        return cost > _CHEAP_FILTER and cost > _GAIN_OF_SUMMING * joint.JointDensity(model).cost
    except errors.UnfilterableModelError:
        return False


def _by_trial(known: Knowledge, model: pm.Model, earlier: Earlier | None, report: Report) -> Fitted | None:
    if not known.settings.is_free or joint.discrete_unknowns(model):
        return None
    try:
        fitted = by_joint_density(known, model, earlier, report, is_trial=True)
    except (errors.UnfilterableModelError, errors.ImpossibleObservationError):
        return None
    return None if fitted.trouble else fitted


def _approximated(known: Knowledge, report: Report) -> Fitted | None:
    sampler = known.stream.sampler
    if not (isinstance(sampler, smc.NestedSampler) and sampler.inner.approximations):
        return None
    walks = smc.fit_approximated(sampler, *smc.own_record(sampler.space), known.threads, report)
    if walks is None:
        return None
    return of_state(replace(known, held=Stream.at(sampler, walks.state)), walks.method)


def _exactly(known: Knowledge, earlier: Earlier | None, report: Report) -> Fitted:
    assert known.held is not None
    assert known.absorbed is not None
    sampler, theta = known.held.sampler, None
    assert isinstance(sampler, smc.NestedSampler)
    prior = sampler.inner.prior
    if earlier and prior.parameters:
        shapes = {parameter.name: parameter.shape for parameter in prior.parameters}
        values = _carried_over(earlier, known, shapes)
        if len(values) == len(shapes):
            theta = prior.unconstrain(values)
            theta = theta[:, np.isfinite(theta).all(axis=0)]
    fitted = smc.fit_exact(sampler, *smc.own_record(sampler.space), theta, known.threads, report)
    return of_state(replace(known, held=Stream.at(sampler, fitted.state)), fitted.method, fitted.chains)


def of_state(known: Knowledge, method: str, chains: hmc.Sample | None = None) -> Fitted:
    """Return whole paths from the present state of the stream."""
    sampler, states = known.stream
    state, count = states[-1], known.settings.particles
    with numerics.one_blas_thread():
        first, path, segments = smc.whole_paths(sampler, state, count)
        values = smc.path_values(sampler.space, first, path, segments)
    trouble = _trouble(chains, "a parameter") if chains else state.trouble
    if trouble != state.trouble:  # so that the same table again says so again
        states[-1] = state._replace(trouble=trouble)
    return Fitted(known, values, method, chains.diverged if chains else None, trouble)


def _carried_over(earlier: Earlier, known: Knowledge, shapes: dict[str, tuple[int, ...]]) -> Values:
    assert known.source is not None
    table = known.source.table
    return joint.carried_over(earlier.draws, earlier.table or table, table, shapes, known.settings.rng(-2))


def by_joint_density(
    known: Knowledge,
    model: pm.Model,
    earlier: Earlier | None,
    report: Report,
    *,
    is_trial: bool = False,
    weighs_modes: bool = True,
) -> Fitted:
    """Run Hamiltonian chains on all the model's unknowns.

    A trial gives up sooner, and weighs no modes: a path may have some for each step, which only a filter can
    weigh.
    """
    assert known.source is not None
    table, count = known.source.table, known.settings.particles
    density = joint.JointDensity(model, known.threads)
    rng, points = np.random.default_rng([known.settings.seed % 2**64, table.digest]), None
    budget = max(hmc.gradients_within(_TRIAL_OPERATIONS, density.cost, density.size), _TRIAL_GRADIENTS)
    options = {"budget": budget, "weighs_modes": False} if is_trial else {"weighs_modes": weighs_modes}
    with numerics.one_blas_thread():
        if earlier and earlier.is_joint:
            points = _starts(density, earlier, known, rng)
        try:
            chains, method = smc.by_chains(
                density, points, lambda: density.initial, count, rng, report, **options
            )
        except ArithmeticError as error:
            raise errors.ImpossibleObservationError(
                f"Cannot fit the model: {error}. Check that it allows its data, as with model.debug()."
            ) from error
    evidence = np.nan if chains.log_mass is None or not density.is_proper else chains.log_mass
    free, axes = density.constrain(chains.points.position), time_axes(known)
    worst = repr(density.name_of(chains.worst)) if chains.worst >= 0 else "the log density"
    support, trouble = support_of(density, density.unconstrain(free)), _trouble(chains, worst)
    fit = JointFit(free, chains.points.log_density, chains.diverged, axes, support, trouble, evidence)
    known = replace(known, held=None, fit=fit, absorbed=table, given_steps=0)
    known.density = density
    return Fitted(known, free, method, chains.diverged, trouble, chains.has_modes)


def support_of(density: joint.JointDensity, points: numerics.Array) -> numerics.Array:
    """A constraint that is relaxed changes nothing at the draws themselves."""
    with np.errstate(all="ignore"):
        return density(smc.scattered(points))[0] > -np.inf


def _starts(
    density: joint.JointDensity, earlier: Earlier, known: Knowledge, rng: np.random.Generator
) -> numerics.Array:
    """Return the earlier draws as points of today's density, filled in from near PyMC's start."""
    count = next(iter(earlier.draws.values())).shape[-1]
    near = density.initial[:, None] + rng.uniform(-1, 1, (density.size, count))
    values = density.constrain(near)
    values |= _carried_over(earlier, known, {name: x.shape[:-1] for name, x in values.items()})
    points = density.unconstrain(values)
    return np.where(np.isfinite(points), points, near)


def time_axes(known: Knowledge) -> dict[str, int]:
    """Return the axis of time in each variable that has one."""
    assert known.source is not None
    axes = {
        name: dims.index(known.time_dim)
        for name, dims in known.source.table.dims.items()
        if known.time_dim in dims
    }
    space = known.held.sampler.space if known.held else None
    variables = space.variables if space and space.is_ordered else {}
    return axes | {name: one.time_axis for name, one in variables.items() if one.time_axis is not None}


def _trouble(chains: hmc.Sample, worst: str) -> str:
    if chains.has_modes and not chains.has_converged:
        return (
            f"the chains found more modes of {worst} than could be weighed, so the posterior is not to be "
            "trusted. Narrow the priors, or give the model initial values."
        )
    if not chains.has_converged:
        return (
            f"the chains did not converge: {worst} has an effective sample size of at most {chains.ess:.0f}. "
            "The posterior is not to be trusted. Try a non-centred form of the model, or narrower priors."
        )
    return bool(chains.diverged.mean() > _MOST_DIVERGENT) * (
        f"{chains.diverged.mean():.0%} of the moves diverged, so the posterior may lack a narrow region. "
        "Try a non-centred form of the model."
    )


def _step_by_step(known: Knowledge, report: Report) -> Fitted:
    sampler = known.stream.sampler
    count, steps = known.settings.particles, sampler.space.steps
    run = smc.run_filter(
        sampler, draws=count, smooth=True, threads=known.threads, progress=lambda now: report(now / steps)
    )
    stream = Stream.at(smc.sampler_after(sampler, run), *run.past)
    trouble = next(reversed(run.troubles.values()), "")
    return Fitted(replace(known, held=stream), run.posterior, "filtering step by step", trouble=trouble)


def fit_stream(known: Knowledge, report: Report) -> Fitted:
    """Return the posterior of the steps that a stream has absorbed, which are not the model's own."""
    sampler, states = known.stream
    fitted = smc.refit(sampler, states[-1], known.threads, report)
    return of_state(replace(known, held=Stream.at(sampler, fitted.state)), fitted.method, fitted.chains)
