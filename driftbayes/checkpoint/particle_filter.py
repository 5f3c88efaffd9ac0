"""The schema of a ``ParticleFilter``, and its migrations."""

from collections import deque
from typing import Any

import cloudpickle
import joblib
import numpy as np

from driftbayes.inference import numerics, smc, state_space
from driftbayes.limits import check_limit

from .archive import CheckpointError, Tree
from .fields import BOOL, FLOAT, INT, TEXT, Array, ByName, Many, Maybe, SchemaError, Sizes, Struct, codes
from .release import filters as released

ATTRIBUTES = ("_sampler", "_states", "_threads")


class _Numbers:
    """A number, or an array of any shape."""

    def write(self, value: Any) -> Any:
        return value if np.ndim(value) else float(value)

    def read(self, stored: Any, sizes: Sizes) -> Any:
        return stored.astype(float) if isinstance(stored, np.ndarray) else FLOAT.read(stored, sizes)


class _Record:
    def write(self, record: smc.Record) -> Tree:
        starts = record.starts(record.first, record.last + 1)
        return {"first": record.first, "values": record.values[: record.size], "lengths": np.diff(starts)}

    def read(self, stored: Tree, sizes: Sizes) -> smc.Record:
        values, lengths = (
            Array(None).read(stored["values"], sizes),
            codes(None).read(stored["lengths"], sizes),
        )
        if lengths.sum() != values.size or (lengths < 0).any():
            raise SchemaError("the record's steps do not add up to its values")
        return smc.Record.of(INT.read(stored["first"], sizes), np.split(values, lengths.cumsum())[:-1])


class _Marks:
    def write(self, marks: dict[int, Any]) -> list[Tree]:
        return [{"steps": steps, "inner": list(state)} for steps, state in marks.items()]

    def read(self, stored: list[Tree], sizes: Sizes) -> dict[int, Any]:
        return {INT.read(mark["steps"], sizes): _INNER.read(mark["inner"], sizes) for mark in stored}


_DATA = Many(ByName(_Numbers()))
_INNER = Many(Array(None, "filters", None))
_WEIGHTS = Struct(smc.Weights, log=Array(None), log_total=FLOAT, ess=FLOAT)
_SETTINGS = Struct(
    smc.FilterSettings,
    particles=INT,
    proposal=TEXT,
    resampling=TEXT,
    ess_threshold=FLOAT,
    seed=INT,
    parameters=TEXT,
    history=INT,
)
_SHARED: dict[str, Any] = {
    "steps": INT,
    "log_evidence": FLOAT,
    "recent": _DATA,
    "weights": _WEIGHTS,
    "trouble": TEXT,
}
_STATES = {
    "cloud": Struct(
        smc.CloudState,
        **_SHARED,
        particles=Array(None, "particles"),
        ancestors=Maybe(codes("particles")),
        needs_guide=BOOL,
        wear=FLOAT,
    ),
    "nested": Struct(
        smc.NestedState,
        **_SHARED,
        population=Struct(
            smc.Population,
            theta=Array(None, "filters"),
            log_likelihood=Array("filters"),
            latest=Array("filters"),
            inner=_INNER,
            marks=_Marks(),
            keys=Struct(smc.Keys, firsts=Many(INT), table=codes(None, None)),
        ),
        record=_Record(),
        origin=Struct(
            smc.Origin,
            first=INT,
            scored_from=INT,
            state=Maybe(_INNER),
            centre=Maybe(Array("rows")),
            slopes=Maybe(Array(None, "rows")),
            bounds=Maybe(Array(None, "rows")),
            prior=Maybe(
                Struct(
                    smc.FittedMixture,
                    weights=Array("components"),
                    means=Array("components", "rows"),
                    roots=Array("components", "rows", "rows"),
                    freedom=FLOAT,
                )
            ),
        ),
        effort=Struct(smc.Effort, particles=INT, guided=BOOL),
    ),
}


def write(saved: Any, with_code: bool) -> Tree:
    sampler, space = saved._sampler, saved._sampler.space
    kind = "nested" if isinstance(sampler, smc.NestedSampler) else "cloud"
    tree = {
        "settings": _SETTINGS.write(sampler.settings),
        "time_dim": space.time_dim,
        "sampler": kind,
        "route": sampler.outline(),
        "states": Many(_STATES[kind]).write(saved._states),
    }
    if with_code:  # PyTensor's graphs hold local functions
        return tree | {"space": cloudpickle.dumps(space), "threads": saved._threads}
    # An early step lacks what starts late, which the model's own last step has.
    recent = saved._states[-1].recent
    latest = space.feeds.own(space.steps - 1) | (recent[-1] if recent else {})
    probe = [*map(space.feeds.own, range(min(space.steps, 3))), latest]
    return tree | {"model": state_space.fingerprint(space, probe)}


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    settings = _SETTINGS.read(tree["settings"])
    space = _space(tree, code)
    check_limit("particles", settings.particles)
    if settings.resampling not in numerics.SCHEMES or settings.history < 0 or settings.particles < 1:
        raise SchemaError("its settings are not valid")
    sampler = smc.choose_sampler(space, settings)
    if tree["route"] not in (None, sampler.outline()):
        raise CheckpointError(
            f"The checkpoint is of another model: its filter held {tree['route']}, not {sampler.outline()}."
        )
    states = Many(_STATES[tree["sampler"]]).read(tree["states"], {})
    if not states or not all(map(sampler.fits, states)):
        raise SchemaError("its states do not fit its settings and model")
    restored = cls.__new__(cls)
    restored._sampler, restored._threads = sampler, tree.get("threads") or joblib.cpu_count()
    restored._states = deque(states, maxlen=sampler.memory(settings.history))
    return restored


def _space(tree: Tree, code: dict[str, Any]) -> state_space.StateSpace:
    if "space" in tree and not code:
        return (
            tree["space"] if isinstance(tree["space"], state_space.StateSpace) else _unpickled(tree["space"])
        )
    if set(code) != {"model"}:
        raise CheckpointError(
            "A ParticleFilter's checkpoint holds no code: load it with model=, and only that."
        )
    space, saved = (
        state_space.StateSpace.from_model(code["model"], _time_dim(tree, code["model"])),
        tree["model"],
    )
    if differs := (released.difference if "response" in saved else state_space.difference)(space, saved):
        raise CheckpointError(f"The checkpoint is of another model: {differs}.")
    return space


def _time_dim(tree: Tree, model: Any) -> str:
    return tree["time_dim"] if tree["time_dim"] in getattr(model, "coords", ()) else "time"


def _unpickled(space: Any) -> state_space.StateSpace:
    if not isinstance(space, bytes):  # a checkpoint's manifest cannot hold bytes, so it never gets further
        raise SchemaError("it has no model")
    return cloudpickle.loads(space)


def migrate(tree: Tree, version: int) -> Tree:
    if version == 1:  # every filter was a cloud, with the kernel for its parameters
        settings = tree["settings"] | {"parameters": "kernel", "history": tree.pop("history")}
        for state in tree["states"]:
            state["weights"] = {
                "log": state.pop("log_weights"),
                "log_total": state.pop("log_total"),
                "ess": state.pop("ess"),
            }
            # It was not counted. This takes every fourth step to have resampled.
            state |= {"wear": state["steps"] / settings["particles"] / 2, "trouble": ""}
        tree |= {"settings": settings, "sampler": "cloud", "route": None}
    return tree


def from_release(attributes: dict[str, Any]) -> tuple[Tree | None, dict[str, Any]]:
    return released.tree(attributes), {k: v for k, v in attributes.items() if k not in released.ATTRIBUTES}
