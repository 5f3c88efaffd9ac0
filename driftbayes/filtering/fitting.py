"""The posterior of a whole table, by the quickest exact way, and from yesterday's where there is one.

Where filters sum the state out exactly, only the parameters are sampled. Otherwise Hamiltonian chains sample
the joint density. What has no gradient, or defeats the chains, goes through the filter step by step.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from driftbayes.inference import errors, hmc, joint, numerics, smc, state_space

from .knowledge import PROBED, JointFit, Knowledge, Source, Stream, Values

type Report = Callable[[float], None]
type StreamOf = Callable[[state_space.StateSpace], Stream | None]
"""From today's steps to the saved stream, if they are the steps that it was saved with."""

_TRIAL_OPERATIONS, _TRIAL_GRADIENTS = 2.5e10, 30_000  # chains may use the more, where a filter can take over
_AS_IT_WAS = "the posterior is as it was"
_MOST_DIVERGENT = 0.2  # a share of the draws


@dataclass(frozen=True)
class Earlier:
    """What an update starts from. A checkpoint holds it too, so yesterday's model is not needed."""

    table: joint.Table | None
    steps: int
    given_steps: int
    draws: Values  # of equal weight: every free variable if ``is_joint``, and else the static parameters
    heights: numerics.Array  # the log density of the first few
    is_joint: bool

    @classmethod
    def of(cls, known: Knowledge) -> "Earlier":
        table, steps = known.absorbed, known.held.states[-1].steps if known.held else 0
        if (fit := known.fit) is not None:
            return cls(table, steps, 0, fit.free, fit.log_density[:PROBED], True)
        draws, heights = dict[str, numerics.Array](), np.empty(0)
        if known.held and steps:
            draws, heights = smc.parameter_draws(known.held.sampler, known.held.states[-1], PROBED)
        return cls(table, steps, known.given_steps, draws, heights, False)


class Fitted(NamedTuple):
    """``values`` have the free variables at least. ``method`` says in words how they were drawn."""

    known: Knowledge
    values: Values
    method: str
    diverged: numerics.Array | None = None
    trouble: str = ""

    def summary(self, changes: str = "") -> str:
        """Say in one line what has changed, if this is an update, and how it was taken in."""
        verb = "" if self.method == _AS_IT_WAS else "taken in by " if changes else "fitted by "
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
        return _exactly(known, earlier, report)
    is_smooth = (
        known.settings.proposal == known.settings.parameters == "auto" and not joint.discrete_unknowns(model)
    )
    if sampler is None or isinstance(sampler, smc.PathSampler):
        return by_joint_density(known, model, earlier, report)
    if is_smooth:
        try:
            fitted = by_joint_density(known, model, earlier, report, is_trial=True)
            if not fitted.trouble:
                return fitted
        except (errors.UnfilterableModelError, errors.ImpossibleObservationError):
            pass
    return _step_by_step(known, report)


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
    return Fitted(known, values, method, chains.diverged if chains else None, trouble)


def _carried_over(earlier: Earlier, known: Knowledge, shapes: dict[str, tuple[int, ...]]) -> Values:
    assert known.source is not None
    table = known.source.table
    return joint.carried_over(earlier.draws, earlier.table or table, table, shapes, known.settings.rng(-2))


def by_joint_density(
    known: Knowledge, model: pm.Model, earlier: Earlier | None, report: Report, is_trial: bool = False
) -> Fitted:
    """Run Hamiltonian chains on all the model's unknowns.

    A trial gives up sooner, and at separate modes: a path may have some for each step, which only a filter
    can weigh.
    """
    assert known.source is not None
    table, count = known.source.table, known.settings.particles
    density = joint.JointDensity(model, known.threads)
    rng, points = np.random.default_rng([known.settings.seed % 2**64, table.digest]), None
    budget = max(hmc.gradients_within(_TRIAL_OPERATIONS, density.cost, density.size), _TRIAL_GRADIENTS)
    options = {"budget": budget, "weighs_modes": False} if is_trial else {}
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
    fit = JointFit(free, chains.points.log_density, chains.diverged, axes, evidence)
    known = replace(known, held=None, fit=fit, absorbed=table, given_steps=0)
    known.density = density
    worst = repr(density.name_of(chains.worst)) if chains.worst >= 0 else "the log density"
    return Fitted(known, free, method, chains.diverged, _trouble(chains, worst))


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
    variables = known.held.sampler.space.variables if known.held else {}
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


def update(
    known: Knowledge, earlier: Earlier, given: Any, report: Report, stream_of: StreamOf | None = None
) -> tuple[Fitted, pm.Model, str]:
    """Return the posterior of the ``given`` model, that model in plain tensors, and what has changed.

    Raises
    ------
    ValueError
        If its table ends before what has been absorbed.
    """
    time_dim = known.time_dim if known.time_dim in getattr(given, "coords", ()) else "time"
    known, (source, model) = replace(known, time_dim=time_dim), Source.of(given, time_dim)
    old, table = earlier.table, source.table
    if old is not None and old.is_longer_than(table):
        raise _ends_early(old.labels[old.time_dim][-1] if old.steps else None)
    changes = old.changes(table) if old is not None and not earlier.given_steps else ["a new table"]
    words = ", ".join(changes) or "the model has changed"
    today = Knowledge(known.settings, known.threads, known.time_dim, source)
    if earlier.is_joint and not joint.discrete_unknowns(model) and _runs_forwards(model, known.time_dim):
        if not changes and (same := _same_fit(known, today, model, earlier)):
            return same, model, "nothing has changed"
        fitted = by_joint_density(today, model, earlier, report, is_trial=not known.refusal)
        assert fitted.known.fit is not None
        fitted.known.fit.time_axes |= known.fit.time_axes if known.fit else {}
        if not fitted.trouble or known.refusal:
            return fitted, model, words

    today = Knowledge.before_data(source, model, known.settings, known.threads)
    if today.held is not None:
        sampler = today.held.sampler
        _check_length(earlier, table, sampler.space.steps)
        past = stream_of(sampler.space) if stream_of else None if known.fit else known.held
        if past and (continued := _continued(past, today, not changes, report)):
            is_same = continued.known.steps == earlier.steps and not changes
            return continued, model, "nothing has changed" if is_same else words
    return fit_table(today, model, earlier, report), model, words


def update_on_loading(known: Knowledge, earlier: Earlier, given: Any, stream_of: StreamOf) -> Knowledge:
    """Do as :func:`update`, for a checkpoint, and say what was done."""
    with pm.Model(model=None):
        fitted, _, changes = update(known, earlier, given, lambda share: None, stream_of)
    if fitted.trouble:
        warnings.warn(f"In this update {fitted.trouble}", errors.CollapseWarning, stacklevel=7)
    print(fitted.summary(changes), file=sys.stderr)
    return fitted.known


def _runs_forwards(model: pm.Model, time_dim: str) -> bool:
    """Whether times that are out of order matter is known only when the steps are derived."""
    try:
        state_space.check_order(model, time_dim, remembers=True)
    except ValueError:
        return False
    return True


def _ends_early(last: str | None) -> ValueError:
    end = "what the filter has absorbed" + (f", which runs to {last}" if last else "")
    return ValueError(
        f"The model's table ends before {end}. The filter has not moved. If that is meant, build a new "
        "filter and call fit()."
    )


def _check_length(earlier: Earlier, table: joint.Table, steps: int) -> None:
    """Steps that were given one by one have no labels, so they are counted."""
    old = earlier.table
    if old is not None and old.steps and table.steps and earlier.given_steps:
        later = len(set(table.labels[table.time_dim]) - set(old.labels[old.time_dim]))
        if later < earlier.given_steps:
            raise _ends_early(f"{earlier.given_steps} steps after {old.labels[old.time_dim][-1]}")
    elif (old is None or earlier.given_steps) and steps < earlier.steps:
        raise _ends_early(f"step {earlier.steps - 1}")


def _same_fit(known: Knowledge, today: Knowledge, model: pm.Model, earlier: Earlier) -> Fitted | None:
    """Keep the draws if they have the same density under today's model."""
    assert today.source is not None
    density = joint.JointDensity(model, known.threads)
    if known.fit is None or not is_fit_of(known.fit, density):
        return None
    today = replace(today, fit=replace(known.fit), absorbed=today.source.table)
    today.density = density
    return Fitted(today, earlier.draws, _AS_IT_WAS, known.fit.diverged)


def is_fit_of(fit: JointFit, density: joint.JointDensity) -> bool:
    """Whether the draws are of a model with this density."""
    shapes = {name: x.shape[:-1] for name, x in density.constrain(density.initial[:, None]).items()}
    if shapes != {name: x.shape[:-1] for name, x in fit.free.items()}:
        return False
    heights = density(density.unconstrain({name: x[..., :PROBED] for name, x in fit.free.items()}))[0]
    return bool(np.allclose(heights, fit.log_density[:PROBED], rtol=1e-10, atol=1e-7))


def _continued(old: Stream, today: Knowledge, is_same_table: bool, report: Report) -> Fitted | None:
    """Go on from the old state, if today's model is the old one with no more than new steps.

    Exact filters do so only if there are none: a fit from the last posterior costs them no more than steps.
    """
    assert today.source is not None
    sampler, state = today.stream.sampler, old.states[-1]
    if not smc.is_past_of(old.sampler, state, sampler):
        return None
    space = sampler.space
    if (space.steps > state.steps and smc.is_exact(sampler)) or (
        space.steps == state.steps and not is_same_table
    ):
        return None
    probe = state_space.probe_of(old.sampler.space, state.recent)
    if state_space.difference(space, state_space.fingerprint(old.sampler.space, probe)):
        return None
    first, troubles = state.steps, [""]
    for now in range(first, space.steps):
        sampler, state, _ = smc.step_on(sampler, state, space.feeds.own(now), today.threads)
        troubles.append(state.trouble)
        report((now + 1 - first) / (space.steps - first))
    today = replace(today, held=Stream.at(sampler, state), absorbed=today.source.table)
    fitted = of_state(today, "filtering the new steps" if space.steps > first else _AS_IT_WAS)
    return fitted._replace(trouble=max(troubles, key=len) or fitted.trouble)
