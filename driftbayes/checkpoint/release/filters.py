"""A ``ParticleFilter`` of version 0.1.0: its pickle held the steps, and its checkpoint their response."""

from typing import Any

import numpy as np
import pandas as pd

from driftbayes.inference import graph, numerics, state_space

from ..archive import Tree
from .names import NAMED_TUPLES, loads

ATTRIBUTES = ("_settings", "_space", "_states", "_threads")


def tree(attributes: dict[str, Any]) -> Tree:
    """Return a pickled filter as a tree of format 1, with the steps in place of the model."""
    space, fields = _space(loads(attributes["_space"]).state), NAMED_TUPLES["FilterState"].split()
    return {
        "settings": dict(attributes["_settings"].state),
        "time_dim": space.time_dim,
        "history": attributes["_states"].maxlen - 1,
        "states": [dict(zip(fields, state.args, strict=True)) for state in attributes["_states"]],
        "space": space,
        "threads": attributes["_threads"],
    }


def _space(old: dict[str, Any]) -> state_space.StateSpace:
    """The steps had no separate prior, so the filter can go on by the kernel alone."""
    feeds = {name: state_space.Feed(**feed.state) for name, feed in old["feeds"].state["by_name"].items()}
    stages = tuple(_stage(stage.state, feeds) for stage in old["stages"])
    drawn = stages[-1].reports | stages[-1].predictions
    return state_space.StateSpace(
        stages=stages,
        prior=state_space.Prior((), stages[0].static_size),
        feeds=state_space.Feeds(
            feeds, old["feeds"].state["observed"], old["feeds"].state["aliases"], old["steps"]
        ),
        steps=old["steps"],
        time_dim=old["time_dim"],
        variables={
            name: state_space.Description(
                **one.state, dtype=drawn[name].outputs[0].dtype if name in drawn else "float64"
            )
            for name, one in old["variables"].items()
        },
        free=old["free"],
        potentials=(),
        coords={dim: pd.Index(list(labels), tupleize_cols=False) for dim, labels in old["coords"].items()},
        constant_data=old["constant_data"],
        data_memory=old["data_memory"],
    )


def _stage(old: dict[str, Any], feeds: dict[str, state_space.Feed]) -> state_space.Stage:
    def function(record: Any) -> Any:
        return record and graph.BatchedFunction(*record.args)

    advance, reads = function(old["advance"]), []
    for (name, lag), given in zip(old["reads"], advance.data_inputs, strict=True):
        index = feeds[name].index if name in feeds else None
        reads.append(state_space.Read(name, lag, given.type.shape[index is not None :], index))
    kept = ["width", "noise_size", "static_size", "core_rows", "signal_rows", "guided_noise", "path_keys"]
    return state_space.Stage(
        **{name: old[name] for name in kept},
        reads=tuple(reads),
        advance=advance,
        transition=advance,
        transition_noise=old["noise_size"],
        terms={None: function(old["raw_likelihood"])},
        reports={name: function(report) for name, report in old["reports"].items()},
        predictions={name: function(draw) for name, draw in old["predictions"].items()},
        transition_density=function(old["transition_density"]),
        path_density=None,
        paths=function(old["paths"]),
    )


def difference(space: state_space.StateSpace, saved: Tree) -> str:
    """Say how the model differs from that whose states and likelihoods, under fixed noise, were saved."""
    if space.outline() != saved["outline"]:
        return f"it has {saved['outline']}, not {space.outline()}"
    response, before = saved["response"].reshape(-1, 3), np.empty((0, 3))
    for now, (stage, segment) in enumerate(state_space.probe_segments(space, saved["probe"])):
        state, likelihood, response = (
            response[: stage.width],
            response[stage.width],
            response[stage.width + 1 :],
        )
        pairs = [(stage.interpreted_likelihood(state, segment), likelihood)]
        if not stage.advance.draws:  # whose order may have changed
            noise = numerics.normal_noise(now, stage.noise_size, 3) * [1.0, 0.1, 0.001]
            pairs.append((stage.advance(before, noise, *stage.arguments(segment))[0], state))
        if not all(np.isclose(ours, theirs, rtol=1e-7)[np.isfinite(theirs)].all() for ours, theirs in pairs):
            return "the variables match, but not their densities"
        before = state
    return ""
