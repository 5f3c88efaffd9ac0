"""Recognise a model by its log densities at named values, which no change to the random numbers can move."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..numerics.arrays import Array
from .feeds import StepData
from .space import StateSpace
from .stage import Stage

_DRAWS = 2000
_COLUMNS, _MOST_PROBED = 16, 24
_NOISE_SCALES = np.array([1.0, 0.1, 0.001])


def probe_of(space: StateSpace, recent: Sequence[StepData]) -> list[StepData]:
    """Return data on which two models will differ if they do anywhere.

    They are the first steps', those at which each feed is largest or first present, and the latest.
    """
    steps = set(range(min(space.steps, 3)))
    for name, feed in space.feeds.by_name.items():
        sizes = np.nan_to_num(np.abs(feed.values), nan=-1.0).reshape(len(feed.values), -1)
        if sizes.size:
            steps |= {int(step) for step in space.feeds.steps_of(name)[sizes.argmax(axis=0)[:_COLUMNS]]}
    chosen = sorted(step for step in steps if 0 <= step < space.steps)[:_MOST_PROBED]
    # An early step lacks what starts late, which the model's own last step has.
    return [*map(space.feeds.own, chosen), space.feeds.own(space.steps - 1) | (recent[-1] if recent else {})]


def fingerprint(space: StateSpace, probe: Sequence[StepData]) -> dict[str, Any]:
    """Return a few short paths on the data ``probe``, with what the model says of each of their steps."""
    rng, state, states = np.random.default_rng(0), np.empty((0, 3)), []
    for now, (stage, segment) in enumerate(probe_segments(space, probe)):
        noise = rng.standard_normal((stage.noise_size, 3)) * _NOISE_SCALES
        (state,) = stage.advance(state, noise, *stage.arguments(segment), seed=now)
        states.append(np.array(state))
    return {
        "outline": space.outline(),
        "probe": list(probe),
        "states": states,
        "values": _values(space, probe, states),
    }


def difference(space: StateSpace, saved: dict[str, Any]) -> str:
    """Say how the model of a :func:`fingerprint` differs from this one, or nothing if it does not."""
    if space.outline() != saved["outline"]:
        return f"it has {saved['outline']}, not {space.outline()}"
    found = _values(space, saved["probe"], saved["states"])
    for name in [name for name in saved["values"] if name in found]:
        ours, theirs = found[name], saved["values"][name]
        if ours.shape != theirs.shape:
            return f"the variables match, but not the shape of {name}"
        # Quartiles of draws have Monte Carlo errors of 0.03 of their range.
        slack = (
            0.2 * np.ptp([ours, theirs], axis=(0, 1)) + np.all(theirs % 1 == 0, axis=0)
            if "quartiles" in name
            else 1e-9
        )
        if not np.allclose(ours, theirs, rtol=1e-7, atol=np.nan_to_num(slack), equal_nan=True):
            return f"the variables match, but not {name}"
    return ""


def probe_segments(space: StateSpace, probe: Sequence[StepData]) -> list[tuple[Stage, Array]]:
    """Return a step for each of ``probe``, and at least one of each stage."""
    found = []
    for now in range(max(len(probe), len(space.stages))):
        data = probe[-1] | probe[min(now, len(probe) - 1)]
        found.append((space.stage(now), space.stage(now).segment([data] * (space.data_memory + 1))))
    return found


def _values(space: StateSpace, probe: Sequence[StepData], states: Sequence[Array]) -> dict[str, Array]:
    before = states[0][: space.prior.width]
    found = {
        f"the prior of {p.name!r}": p.log_prior(before)[0] for p in space.prior.parameters if p.log_prior
    }
    found |= {
        f"the steps of {name!r}": space.feeds.by_name[index].values for index, name in space.feeds.fixed_rows
    }
    for now, ((stage, segment), state) in enumerate(zip(probe_segments(space, probe), states, strict=True)):
        arguments = stage.arguments(segment)
        found[f"the likelihood at step {now}"] = stage.interpreted_likelihood(state, segment)
        for name in space.free:
            if name in stage.reports:
                found[f"{name!r} at step {now}"] = stage.reports[name](state, *arguments)[0]
        for name, density in ("paths'", stage.path_density), ("transition's", stage.transition_density):
            if density is not None:
                found[f"the {name} density at step {now}"] = density(before, state, *arguments)[0]
        if (
            stage.transition_density is None
            and stage.transition.particle_inputs[0].type.shape == before.shape[:1]
        ):
            noise = np.random.default_rng(now).standard_normal((stage.transition_noise, _DRAWS))
            (drawn,) = stage.transition(
                np.repeat(before[:, 1:2], _DRAWS, axis=1), noise, *arguments, seed=now
            )
            with np.errstate(invalid="ignore"):
                found[f"the state's quartiles at step {now}"] = np.quantile(
                    drawn, [0.25, 0.5, 0.75], axis=1, method="lower"
                )
        before = state
    return {name: np.array(values, dtype=float) for name, values in found.items()}
