"""Find what today's model has changed, and choose how to take that in."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm

from driftbayes.inference import errors, joint, smc, state_space

from .fitting import AS_IT_WAS, Earlier, Fitted, Report, by_joint_density, fit_table, of_state, support_of
from .knowledge import JointFit, Knowledge, Source, Stream

type StreamOf = Callable[[state_space.StateSpace], Stream | None]
"""From today's steps to the saved stream, if they are the steps that it was saved with."""

_COSTLY = 200_000  # operations for one point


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
    settings = (
        known.settings
        if known.settings.parameters != "kernel"
        else replace(known.settings, parameters="auto")
    )
    known, (source, model) = replace(known, time_dim=time_dim, settings=settings), Source.of(given, time_dim)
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
        for name, axis in fitted.known.fit.time_axes.items() if table.steps is None else ():
            before, now = earlier.draws.get(name), fitted.values.get(name)
            if before is not None and now is not None and now.shape[axis] < before.shape[axis]:
                raise _ends_early(f"step {before.shape[axis] - 1}")
        if not fitted.trouble or known.refusal:
            return fitted, model, words

    today = Knowledge.before_data(source, model, known.settings, known.threads)
    if today.held is not None:
        sampler = today.held.sampler
        _check_length(earlier, table, sampler.space)
        past = stream_of(sampler.space) if stream_of else None if known.fit else known.held
        if (
            past
            and not (earlier.given_steps and today.defers)
            and (continued := _continued(past, today, not changes, report))
        ):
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


def _check_length(earlier: Earlier, table: joint.Table, space: state_space.StateSpace) -> None:
    """Steps that were given one by one have no labels, so they are counted."""
    old = earlier.table
    if old is not None and old.steps and table.steps and earlier.given_steps:
        later = len(set(table.labels[table.time_dim]) - set(old.labels[old.time_dim]))
        if later < earlier.given_steps:
            raise _ends_early(f"{earlier.given_steps} steps after {old.labels[old.time_dim][-1]}")
    elif (
        old is None or earlier.given_steps or (not table.steps and space.is_ordered)
    ) and space.steps < earlier.steps:
        raise _ends_early(f"step {earlier.steps - 1}")


def _same_fit(known: Knowledge, today: Knowledge, model: pm.Model, earlier: Earlier) -> Fitted | None:
    """Keep the draws if they have the same density under today's model."""
    assert today.source is not None
    density = joint.JointDensity(model, known.threads)
    if known.fit is None or not is_fit_of(known.fit, density):
        return None
    today = replace(today, fit=replace(known.fit), absorbed=today.source.table)
    today.density = density
    return Fitted(today, earlier.draws, AS_IT_WAS, known.fit.diverged, known.fit.trouble)


def is_fit_of(fit: JointFit, density: joint.JointDensity) -> bool:
    """Whether the draws are of a model with this density."""
    shapes = {name: x.shape[:-1] for name, x in density.constrain(density.initial[:, None]).items()}
    if shapes != {name: x.shape[:-1] for name, x in fit.free.items()}:
        return False
    points = density.unconstrain(fit.free)
    chosen = np.arange(0, points.shape[1], 16 if density.cost > _COSTLY else 1)
    is_exact = np.isfinite(points[:, chosen]).all(axis=0)  # a value may have been rounded to its bound
    heights = density(points[:, chosen])[0]
    is_close = np.isclose(heights, fit.log_density[chosen], rtol=1e-7, atol=1e-3) | ~is_exact
    is_equal = (
        np.median(np.abs(heights - fit.log_density[chosen])[is_exact]) < 1e-7 + 1e-12 * np.abs(heights).max()
    )
    return bool(
        is_close.mean() > 0.995 and is_equal and np.array_equal(support_of(density, points), fit.support)
    )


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
    fitted = of_state(today, "filtering the new steps" if space.steps > first else AS_IT_WAS)
    return fitted._replace(trouble=max(troubles, key=len) or fitted.trouble)
