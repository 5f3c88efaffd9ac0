"""The schema of what a ``--state`` holds beside its classifiers, and its migration."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cattrs
import numpy as np

from driftbayes.checkpoint import CheckpointError, Tree

from .marks import NO_MARKS
from .seen import KEPT_FEATURES, Rows, digest_numbers, row_type
from .steps import Clock

_converter = cattrs.Converter()
_converter.register_structure_hook(np.ndarray, lambda value, _: value.view())


@dataclass
class StreamRecord:
    """One stream's clock, its steps' fingerprints, its rows' keys, and its recent rows by field."""

    clock: Clock
    ledger: np.ndarray
    keys: np.ndarray
    recent: dict[str, np.ndarray]

    def recent_rows(self) -> Rows:
        """Return ``recent`` as one structured array."""
        rows = np.empty(len(self.recent["step"]), row_type(self.recent["values"].shape[1]))
        for name in rows.dtype.names or ():
            rows[name] = self.recent[name]
        return rows


@dataclass
class RunRecord:
    """The manifest's ``run``; ``docs/checkpoints.md`` describes each field."""

    options: dict[str, Any]
    rows: int
    columns: list[str]
    journal_bytes: int
    streams: list[StreamRecord]
    marks: np.ndarray
    unmarked_rows: int
    out: str | None
    time_shift: float
    plain_times: bool
    missing: list[str] = field(default_factory=list)

    def to_tree(self) -> Tree:
        """Return the record as plain data."""
        return _converter.unstructure(self)


def read_record(manifest: Tree, path: Path) -> RunRecord | None:
    """Return the manifest's record, or None for a classifier that was saved from Python."""
    if "run" not in manifest:
        return None
    try:
        tree = _from_format_1(manifest) if manifest["format"] < 2 else manifest["run"]
        record = _converter.structure(tree, RunRecord)
        streams = len(manifest["content"]) if manifest["kind"] == "streams" else 1
        if len(record.streams) != streams or record.marks.shape[1] != NO_MARKS.shape[1]:
            raise ValueError("its parts do not fit together")
        if record.columns[:2] != ["row", "step"] or "predicted" not in record.columns:
            raise ValueError("the output's columns are missing")
        for stream in record.streams:
            stream.ledger, stream.keys = stream.ledger.reshape(-1, 5), stream.keys.ravel()
            stream.recent_rows()
    except (cattrs.BaseValidationError, LookupError, TypeError, ValueError, AttributeError) as error:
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
        recent = {name: rows[name] for name in rows.dtype.names or ()}
        streams.append(stream | {"keys": np.empty(0, dtype=np.int64), "recent": recent})
    # It read stamps such as 2025013123 as numbers, which are larger than any date's seconds until 2030.
    plain = any(not one["clock"]["binned"] and (one["clock"]["moment"] or 0) > 1.9e9 for one in streams)
    added = {"marks": NO_MARKS, "unmarked_rows": run["rows"], "out": None, "time_shift": 0.0}
    options = run["options"] | {"--keep-time": None, "--timezone": None}
    return run | added | {"options": options, "streams": streams, "plain_times": plain}
