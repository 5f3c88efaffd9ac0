"""How a filter's settings, states, fit and table are stored."""

from typing import Any

import numpy as np

from driftbayes.filtering.knowledge import JointFit
from driftbayes.inference import filters, joint, smc, state_space

from .archive import Tree
from .fields import BOOL, FLOAT, INT, TEXT, Array, ByName, Many, Maybe, SchemaError, Sizes, Struct, codes


class _Numbers:
    """A number, or an array of any shape."""

    def write(self, value: Any) -> Any:
        return value if np.ndim(value) else float(value)

    def read(self, stored: Any, sizes: Sizes) -> Any:
        return stored.astype(float) if isinstance(stored, np.ndarray) else FLOAT.read(stored, sizes)


class _Record:
    def write(self, record: filters.Record) -> Tree:
        starts = record.starts(record.first, record.last + 1)
        return {"first": record.first, "values": record.values[: record.size], "lengths": np.diff(starts)}

    def read(self, stored: Tree, sizes: Sizes) -> filters.Record:
        values, lengths = (
            Array(None).read(stored["values"], sizes),
            codes(None).read(stored["lengths"], sizes),
        )
        if lengths.sum() != values.size or (lengths < 0).any():
            raise SchemaError("the record's steps do not add up to its values")
        return filters.Record.of(INT.read(stored["first"], sizes), np.split(values, lengths.cumsum())[:-1])


class _Dropped:
    """What matters only until the next step."""

    def write(self, value: Any) -> None:
        return None

    def read(self, stored: Any, sizes: Sizes) -> None:
        return None


class _AnyArray:
    def write(self, value: Any) -> Any:
        return np.asarray(value)

    def read(self, stored: Any, sizes: Sizes) -> Any:
        if not isinstance(stored, np.ndarray):
            raise SchemaError(f"expected an array, found {type(stored).__name__}")
        return stored


class _Marks:
    def write(self, marks: dict[int, Any]) -> list[Tree]:
        return [{"steps": steps, "inner": list(state)} for steps, state in marks.items()]

    def read(self, stored: list[Tree], sizes: Sizes) -> dict[int, Any]:
        return {INT.read(mark["steps"], sizes): _INNER.read(mark["inner"], sizes) for mark in stored}


_DATA = Many(ByName(_Numbers()))
_INNER = Many(Array(None, "filters", None))
_WEIGHTS = Struct(smc.Weights, log=Array(None), log_total=FLOAT, ess=FLOAT)
SETTINGS = Struct(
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
STATES = {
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
            keys=Struct(filters.Keys, firsts=Many(INT), table=codes(None, None)),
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
        effort=Struct(filters.Effort, particles=INT, guided=BOOL, approximated=INT),
        found=_Dropped(),
    ),
    "paths": Struct(
        smc.PathState,
        **_SHARED,
        points=Array(None, "particles"),
        present=Array(None, "particles"),
        record=_Record(),
    ),
}
VALUES = ByName(_AnyArray())
TABLE = Struct(
    joint.Table,
    labels=VALUES,
    dims=ByName(Many(TEXT)),
    observed=VALUES,
    constant=VALUES,
    time_dim=TEXT,
    end=FLOAT,
)
FIT = Struct(
    JointFit,
    free=VALUES,
    log_density=Array("draws"),
    diverged=Array("draws", dtype=np.bool_),
    time_axes=ByName(INT),
    support=Array(None, dtype=np.bool_),
    trouble=TEXT,
    log_evidence=FLOAT,
)
READS = Many(Many(Struct(state_space.Read, name=TEXT, lag=INT, shape=Many(INT), index=Maybe(TEXT))))
