"""The schema of what a ``--state`` holds beside its classifiers, and its migration."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from driftbayes.checkpoint import CheckpointError, Tree, fields
from driftbayes.checkpoint.fields import BOOL, FLOAT, INT, TEXT, Array, Many, Maybe, Struct, codes

from .marks import NO_MARKS, Marks
from .seen import KEPT_FEATURES, Keys, Rows, digest_numbers, row_type
from .steps import Clock


@dataclass
class StreamRecord:
    """One stream's clock, its steps' fingerprints, its rows' keys, and its recent rows."""

    clock: Clock
    ledger: NDArray[np.int64]
    keys: Keys
    recent: Rows


@dataclass
class RunRecord:
    """The manifest's ``run``; ``docs/checkpoints.md`` describes each field."""

    options: Tree
    rows: int = 0
    columns: list[str] = field(default_factory=list)
    journal_bytes: int = 0
    streams: list[StreamRecord] = field(default_factory=list)
    marks: Marks = field(default_factory=NO_MARKS.copy)
    unmarked_rows: int = 0
    out: str | None = None
    time_shift: float = 0.0
    plain_times: bool = False
    missing: list[str] = field(default_factory=list)


_STREAM = Struct(
    StreamRecord,
    clock=Struct(Clock, binned=BOOL, moment=Maybe(FLOAT), gaps=Many(FLOAT)),
    ledger=codes(None, 5),
    keys=codes(None),
    recent=fields.Records(lambda stored: row_type(stored["values"].shape[1])),
)
RUN = Struct(
    RunRecord,
    options=fields.ByName(fields.Plain()),
    rows=INT,
    columns=Many(TEXT, list),
    journal_bytes=INT,
    streams=Many(_STREAM, list),
    marks=Array(None, NO_MARKS.shape[1]),
    unmarked_rows=INT,
    out=Maybe(TEXT),
    time_shift=FLOAT,
    plain_times=BOOL,
    missing=Many(TEXT, list),
)


def read_record(manifest: Tree, path: Path) -> RunRecord | None:
    """Return the manifest's record, or None for a classifier that was saved from Python."""
    if "run" not in manifest:
        return None
    try:
        tree = _from_format_1(manifest) if manifest["format"] < 2 else manifest["run"]
        record = RUN.read({"missing": []} | tree)  # which not every earlier state has
        if len(record.streams) != (len(manifest["content"]) if manifest["kind"] == "streams" else 1):
            raise ValueError("its parts do not fit together")
        if record.columns[:2] != ["row", "step"] or "predicted" not in record.columns:
            raise ValueError("the output's columns are missing")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"{path} is damaged: its record of earlier runs is incomplete ({error!r}). Restore a copy of it."
        ) from error
    return record


def _from_format_1(manifest: Tree) -> Tree:
    """Format 1 knew steps but not rows. Its classifiers have the recent rows, but no times or ids."""
    run = manifest["run"]
    classifiers = manifest["content"] if manifest["kind"] == "streams" else [manifest]
    streams = []
    for stream, classifier in zip(run["streams"], classifiers, strict=True):
        steps = classifier["content"]["steps"]
        X, sizes = np.concatenate([step["X"] for step in steps]), [len(step["X"]) for step in steps]
        rows = np.zeros(len(X), row_type(X.shape[1]))
        rows["step"] = np.repeat([step["index"] for step in steps], sizes)
        rows["position"] = np.concatenate([np.arange(size) for size in sizes])
        rows["content"], rows["values"] = digest_numbers(X), X[:, :KEPT_FEATURES]
        if (moment := stream["clock"]["moment"]) is not None:
            rows["time"], rows["moment"] = np.nan, np.where(rows["step"] == rows["step"][-1], moment, np.nan)
        streams.append(stream | {"keys": np.empty(0, dtype=np.int64), "recent": rows})
    # It read stamps such as 2025013123 as numbers, which are larger than any date's seconds until 2030.
    plain = any(not one["clock"]["binned"] and (one["clock"]["moment"] or 0) > 1.9e9 for one in streams)
    added = {"marks": NO_MARKS, "unmarked_rows": run["rows"], "out": None, "time_shift": 0.0}
    options = run["options"] | {"--keep-time": None, "--timezone": None}
    return run | added | {"options": options, "streams": streams, "plain_times": plain}
