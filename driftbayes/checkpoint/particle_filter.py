"""The schema of a ``ParticleFilter``, and its migrations.

A checkpoint holds the filter twice. Its states are as the code lays them out, so that it goes on exactly as
it would have. Its parameters, data and labels are by name, which no change to the code can put out of date.
Those serve ``update=True``, and a version that lays its states out in another way.
"""

from dataclasses import replace
from typing import Any

import cloudpickle
import joblib
import numpy as np

import driftbayes
from driftbayes.filtering import fitting, updating
from driftbayes.filtering.freezing import freeze, thaw
from driftbayes.filtering.knowledge import Knowledge, Source, Stream
from driftbayes.inference import errors, filters, joint, numerics, smc, state_space
from driftbayes.limits import check_limit

from .archive import CheckpointError, Tree
from .fields import INT, Array, Many, Maybe, SchemaError, codes
from .filter_fields import FIT, READS, SETTINGS, STATES, TABLE, VALUES
from .release import filters as released

ATTRIBUTES = ("_known",)

_EVIDENCE_ERROR = 3.0  # between two filters of one model, where the likelihood is estimated
_USE_UPDATE = "To take today's data in, load it with update=True."


def write(saved: Any, with_code: bool) -> Tree:
    known: Knowledge = saved._known
    earlier = fitting.Earlier.of(known)
    tree = {
        "settings": SETTINGS.write(known.settings),
        "time_dim": known.time_dim,
        "labels": Maybe(TABLE).write(known.source and known.source.table.without_data()),
        "absorbed": Maybe(TABLE).write(known.absorbed),
        "steps": earlier.steps,
        "given_steps": known.given_steps,
        "fit": Maybe(FIT).write(known.fit),
        "draws": {} if known.fit else VALUES.write(earlier.draws),
        "heights": earlier.heights,
        "sampler": None,
    }
    if known.held and not known.fit:
        tree |= _stream_tree(known.held) | {"digests": known.own_digests()}
    if not with_code:
        return tree
    if known.source is None:
        return tree | {"space": cloudpickle.dumps(known.stream.sampler.space), "threads": known.threads}
    frozen = known.source.frozen  # PyTensor's graphs hold local functions
    return tree | {
        "code": frozen if isinstance(frozen, bytes) else freeze(frozen),
        "threads": known.threads,
    }


def _stream_tree(stream: Stream) -> Tree:
    sampler, states = stream
    space = sampler.space
    kind = {smc.NestedState: "nested", smc.PathState: "paths", smc.CloudState: "cloud"}[type(states[-1])]
    sites = sampler.inner.laplace if isinstance(sampler, smc.NestedSampler) else None
    return {
        "sampler": kind,
        "route": sampler.outline(),
        "reason": getattr(sampler, "reason", ""),
        "states": Many(STATES[kind]).write(states),
        "model": state_space.fingerprint(space, state_space.probe_of(space, states[-1].recent)),
        "layout": {
            "version": driftbayes.__version__,
            "free": sorted(space.free),
            "reads": READS.write([stage.reads for stage in space.stages]),
            "sites": [sites.site_size(step) if sites else 0 for step in range(len(space.stages))],
        },
    }


def read(cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
    settings, is_update = SETTINGS.read(tree["settings"]), code.pop("update", False)
    check_limit("particles", settings.particles)
    if settings.resampling not in numerics.SCHEMES or settings.history < 0 or settings.particles < 1:
        raise SchemaError("its settings are not valid")
    known = Knowledge(settings, tree.get("threads") or joblib.cpu_count(), tree["time_dim"], None)
    known.fit, known.absorbed = Maybe(FIT).read(tree["fit"], {}), Maybe(TABLE).read(tree["absorbed"], {})
    known.given_steps = INT.read(tree["given_steps"], {})
    known.digests = (
        codes(None).read(tree["digests"], {}) if tree["sampler"] and _is_ours(tree) else np.empty(0, np.int64)
    )
    restored = cls.__new__(cls)
    if "space" in tree and not code:
        space = (
            tree["space"]
            if isinstance(tree["space"], state_space.StateSpace)
            else cloudpickle.loads(_bytes(tree["space"]))
        )
        restored._known = replace(known, held=_stream(tree, space, settings))
        return restored
    if set(code) != {"model"} and (code or "code" not in tree):
        raise CheckpointError(
            "A ParticleFilter's checkpoint holds no code: load it with model=, and at most update= besides."
        )
    model = code["model"] if code else thaw(_bytes(tree["code"]))
    if known.time_dim not in getattr(model, "coords", ()):
        known.time_dim = "time"
    restored._known = _updated(known, tree, model) if is_update else _resumed(known, tree, model)
    return restored


def _bytes(code: Any) -> bytes:
    if not isinstance(code, bytes):  # a checkpoint's manifest cannot hold bytes, so it never gets further
        raise SchemaError("it has no model")
    return code


def _updated(known: Knowledge, tree: Tree, model: Any) -> Knowledge:
    draws = known.fit.free if known.fit else VALUES.read(tree["draws"], {})
    steps, heights = INT.read(tree["steps"], {}), Array(None).read(tree["heights"], {})
    earlier = fitting.Earlier(known.absorbed, steps, known.given_steps, draws, heights, known.fit is not None)

    def stream_of(space: state_space.StateSpace) -> Stream | None:
        try:
            return _recognised(tree, space, known.settings) if tree["sampler"] else None
        except CheckpointError:
            return None

    try:
        return updating.update_on_loading(known, earlier, model, stream_of)
    except ValueError as error:
        raise CheckpointError(f"The checkpoint cannot be updated. {error}") from error


def _resumed(known: Knowledge, tree: Tree, given: Any) -> Knowledge:
    known.source, model = Source.of(given, known.time_dim)
    table, labels = known.source.table, Maybe(TABLE).read(tree["labels"], {})
    is_placeholder = all(np.isnan(values).all() for values in table.observed.values())
    if known.absorbed and not is_placeholder and (revisions := known.absorbed.revisions(table)):
        raise CheckpointError(
            f"The model's data contradict what the filter absorbed: {', '.join(revisions)}. {_USE_UPDATE}"
        )
    if known.fit is not None:
        known.density = joint.JointDensity(model, known.threads)
        if (known.absorbed and known.absorbed.changes(table)) or not updating.is_fit_of(
            known.fit, known.density
        ):
            raise CheckpointError(
                f"The checkpoint holds a fit of another model, or of other data. {_USE_UPDATE}"
            )
        return known
    if tree["sampler"] is None:  # a model with no steps, before any fit
        return Knowledge.before_data(known.source, model, known.settings, known.threads)

    known.held = _stream_of_model(tree, model, known)
    if known.absorbed and not is_placeholder and _starts_alike(known.absorbed, table) and _is_ours(tree):
        # The table has what is named. The steps also have NumPy's arrays, and which value goes where.
        saved, own = known.own_digests(), known.held.sampler.space.digests()
        if (differing := np.flatnonzero(saved[: len(own)] != own[: len(saved)])).size:
            raise CheckpointError(
                f"The model's data at step {differing[0]} contradict what the filter absorbed. {_USE_UPDATE}"
            )
    units = {dim for one in known.held.sampler.space.variables.values() for dim in one.other_dims}
    for dim in sorted(units & labels.labels.keys() & table.labels.keys()) if labels else ():
        if list(labels.labels[dim]) != list(table.labels[dim]):
            raise CheckpointError(
                f"The labels of {dim!r} are not those that were saved, or are in another order. {_USE_UPDATE}"
            )
    return known


def _starts_alike(old: joint.Table, new: joint.Table) -> bool:
    return not (old.steps and new.steps) or old.labels[old.time_dim][0] == new.labels[new.time_dim][0]


def _is_ours(tree: Tree) -> bool:
    return bool(tree["layout"]) and tree["layout"]["version"] == driftbayes.__version__


def _stream_of_model(tree: Tree, model: Any, known: Knowledge) -> Stream:
    try:
        space = state_space.StateSpace.from_model(model, known.time_dim)
        return _recognised(tree, space, known.settings)
    except (CheckpointError, errors.UnfilterableModelError, SchemaError) as error:
        failure = error
    try:  # the steps as version 0.1.0 cut them, which a filter keeps for as long as it goes on
        return _recognised(
            tree, state_space.StateSpace.from_model(model, known.time_dim, fixed_indexes=True), known.settings
        )
    except (CheckpointError, errors.UnfilterableModelError, SchemaError):
        if isinstance(failure, errors.UnfilterableModelError) or not tree["layout"] or _is_ours(tree):
            raise failure from None
    if rebuilt := _rebuilt(tree, space, known):
        return rebuilt
    raise failure


def _recognised(tree: Tree, space: state_space.StateSpace, settings: smc.FilterSettings) -> Stream:
    saved = tree["model"]
    if saved.get("outline") != space.outline() and saved.get("outline") == space.fed_back.outline():
        space = space.fed_back  # it has stepped over a gap in a series that it reads back
    if differs := (released.difference if "response" in saved else state_space.difference)(space, saved):
        raise CheckpointError(f"The checkpoint is of another model: {differs}.")
    stream = _stream(tree, space, settings)
    if not _has_its_heights(tree, stream):
        raise CheckpointError(
            "The checkpoint is of another model: it gives the same data another likelihood."
        )
    if not smc.is_reproduced(stream.sampler, stream.states[-1]):
        raise CheckpointError("The checkpoint is of another model: its filters do not follow from its data.")
    return stream


def _has_its_heights(tree: Tree, stream: Stream) -> bool:
    """Exact filters can tell whether the parameters have the posterior density that was saved."""
    sampler, heights = stream.sampler, Array(None).read(tree["heights"], {})
    if not (len(heights) and isinstance(sampler, smc.NestedSampler)):
        return True
    found = smc.heights_of(sampler, stream.states[-1].record, VALUES.read(tree["draws"], {}))
    return bool(np.allclose(found, heights, rtol=1e-7, atol=1e-5))


def _stream(tree: Tree, space: state_space.StateSpace, settings: smc.FilterSettings) -> Stream:
    sampler: smc.Sampler[Any]
    if tree["sampler"] == "paths":
        sampler = smc.PathSampler(space, settings, tree["reason"])
    elif tree["sampler"] == "cloud":
        sampler = smc.CloudSampler(space, settings)
    else:
        sampler = smc.choose_sampler(space, settings, may_start_with_paths=False)
    if tree["route"] not in (None, sampler.outline()):
        raise CheckpointError(
            f"The checkpoint is of another model: its filter held {tree['route']}, not {sampler.outline()}."
        )
    states = Many(STATES[tree["sampler"]]).read(tree["states"], {})
    if not states or not all(map(sampler.fits, states)):
        raise SchemaError("its states do not fit its settings and model")
    return Stream.at(sampler, *states)


def _rebuilt(tree: Tree, space: state_space.StateSpace, known: Knowledge) -> Stream | None:
    """Filter the saved data again, for a checkpoint whose states another version laid out.

    Return nothing if it lacks some of its data, or if the model gives them another evidence.
    """
    layout, saved = tree["layout"], Many(STATES[tree["sampler"]]).read(tree["states"], {})[-1]
    if tree["sampler"] == "cloud" or saved.record.first or layout["free"] != sorted(space.free):
        return None
    stages = [replace(space.stages[0], reads=reads) for reads in READS.read(layout["reads"], {})]
    sites = [layout["sites"][min(now, len(stages) - 1)] for now in range(saved.steps)]
    record = filters.Record.of(0, [saved.record.segment(now)[size:] for now, size in enumerate(sites)])
    sampler = smc.choose_sampler(space, known.settings)
    state = sampler.start()
    for data in record.step_data(stages, saved.recent):
        sampler, state, _ = smc.step_on(sampler, state, data, known.threads)
    stream = Stream.at(sampler, state)
    is_same = (
        _has_its_heights(tree, stream) and not abs(state.log_evidence - saved.log_evidence) > _EVIDENCE_ERROR
    )
    return stream if is_same else None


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
    if version <= 2:  # nothing was held by name, and it is not known which steps came from the model
        for state in tree["states"]:
            state["found"] = None
            state.get("effort", {})["approximated"] = 0
        steps = tree["states"][-1]["steps"]
        tree |= {"fit": None, "labels": None, "absorbed": None, "steps": steps, "given_steps": steps}
        tree |= {"draws": {}, "heights": np.empty(0), "layout": None}
    return tree


def from_release(attributes: dict[str, Any]) -> tuple[Tree | None, dict[str, Any]]:
    return released.tree(attributes), {k: v for k, v in attributes.items() if k not in released.ATTRIBUTES}
