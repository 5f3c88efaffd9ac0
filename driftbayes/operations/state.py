"""Everything that ``classify`` carries from one run to the next, and the files that hold it.

The checkpoint is the only truth. It records how many bytes of the journal are valid, so whatever a killed run
wrote after its last checkpoint is dropped, and computed again from the same classifier with the same seed.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, BinaryIO

import cattrs
import filelock

from driftbayes.checkpoint import (
    CheckpointError,
    Tree,
    pack,
    read_manifest,
    unpack,
    write_manifest,
)
from driftbayes.files import remove_partial_files, replacing

from .feeder import Feeder
from .journal import Journal
from .ledger import Ledger
from .steps import Clock

ONLY_STREAM = ""
"""The name of the stream in a table without ``--stream-id``. No named stream can have it."""

_WORK_PER_SAVE = 20  # work lasts this many times as long as saving it, so checkpoints cost 5%


class RunState:
    """The feeders of all streams, the count of rows answered, and the journal of undelivered answers.

    Parameters
    ----------
    path : Path or None
        The checkpoint. With None, nothing is kept.
    journal : binary file
    classifier
        Unfitted. Each new stream starts from a copy.
    options : dict
        The command-line options that must not change between runs, by their flags.
    """

    def __init__(self, path: Path | None, journal: BinaryIO, classifier: Any, options: Tree) -> None:
        self.path, self._classifier, self._options = path, classifier, options
        self.feeders: dict[str, Feeder] = {}
        self.features: tuple[str, ...] | None = None
        self.rows = 0
        self.journal = Journal(journal, [])
        self._as_found: bytes | None = None
        self._journal_as_found = 0
        self._saved: Tree | None = None
        self._next_save = 0.0
        if path is not None and path.exists():
            self._resume(path, journal.seek(0, os.SEEK_END))
        self.journal.cut(self._journal_as_found)

    def feeder(self, stream: str) -> Feeder:
        """Return the stream's feeder, or a new one that is not yet among ``feeders``."""
        return self.feeders.get(stream) or self._new_feeder(deepcopy(self._classifier))

    @property
    def due(self) -> bool:
        """Whether it is time for another checkpoint."""
        return self.path is not None and time.monotonic() >= self._next_save

    def save(self) -> None:
        """Write the checkpoint."""
        if self.path is None or not self.feeders:
            return
        began = time.monotonic()
        classifiers = {name: feeder.classifier for name, feeder in self.feeders.items()}
        run = {
            "options": self._options,
            "rows": self.rows,
            "columns": self.journal.columns,
            "journal_bytes": self.journal.sync(),
            "streams": [
                {
                    "clock": cattrs.unstructure(feeder.clock),
                    "ledger": feeder.ledger.to_array(),
                    "tail": feeder.ledger.tail,
                }
                for feeder in self.feeders.values()
                if feeder.ledger is not None
            ],
        }
        self._saved = pack(classifiers.get(ONLY_STREAM, classifiers)) | {"run": run}
        write_manifest(self.path, self._saved)
        self._next_save = began + _WORK_PER_SAVE * (time.monotonic() - began)

    def deliver(self, out: Path | None) -> None:
        """Save, move the journal's lines to ``out``, and only then record that they have arrived."""
        self.save()
        if self.path is not None and out is not None:
            remove_partial_files(out)
        self.journal.deliver(out, self.rows)
        if self.path is not None and self._saved and self._saved["run"]["journal_bytes"]:
            self._saved["run"]["journal_bytes"] = 0
            write_manifest(self.path, self._saved)
            self.journal.cut(0)

    def roll_back(self) -> None:
        """Put the files back as this run found them."""
        if self.path is not None and self._saved:
            if self._as_found is None:
                self.path.unlink()
            else:
                with replacing(self.path) as file:
                    file.write(self._as_found)
        self.journal.cut(self._journal_as_found)

    def _new_feeder(self, classifier: Any) -> Feeder:
        return Feeder(
            classifier, Clock(self._options["--every"] is not None), Ledger() if self.path else None
        )

    def _resume(self, path: Path, journal_bytes: int) -> None:
        manifest = read_manifest(path)
        run = manifest.get("run")  # a classifier saved from Python has none
        for flag, before in run["options"].items() if run else ():
            if before != self._options[flag]:
                was, now = (
                    f"no {flag}" if v is None else f"{flag} {v}" for v in (before, self._options[flag])
                )
                raise CheckpointError(
                    f"{path} was started with {was}, but this run has {now}. "
                    "Give the same options, or start a new state."
                )
        saved = unpack(manifest, path)
        classifiers = saved if isinstance(saved, dict) else {ONLY_STREAM: saved}
        first = next(iter(classifiers.values()))
        if type(first) is not type(self._classifier):
            raise CheckpointError(f"{path} holds a {type(first).__name__}, which is not this run's --method.")
        if not run and (self._options["--stream-id"] or not hasattr(first, "feature_names_in_")):
            raise CheckpointError(
                f"{path} was saved from Python. It can be resumed only as a single stream, "
                "and only if it was fitted on a DataFrame, whose column names it then knows."
            )
        self.features = tuple(first.feature_names_in_)
        self.feeders = {name: self._new_feeder(classifier) for name, classifier in classifiers.items()}
        self._as_found = path.read_bytes()
        if not run:
            return
        for feeder, stream in zip(self.feeders.values(), run["streams"], strict=True):
            feeder.clock = cattrs.structure(stream["clock"], Clock)
            feeder.ledger = Ledger(stream["ledger"], stream["tail"])
        self.rows, self.journal.columns = run["rows"], run["columns"]
        self._journal_as_found = run["journal_bytes"]
        if journal_bytes < self._journal_as_found:
            raise CheckpointError(
                f"{path} is from a run that did not finish, and its answers in {path}.journal are missing or "
                "cut short. Restore that file, or start a new state."
            )


@contextmanager
def open_state(path: Path | None, classifier: Any, options: Tree) -> Iterator[RunState]:
    """Lock and open the state at ``path``, or a new one if there is no such file; see :class:`RunState`."""
    if path is None:
        with tempfile.TemporaryFile(buffering=0) as scratch:
            yield RunState(None, scratch, classifier, options)
        return
    journal = Path(f"{path.resolve()}.journal")
    try:
        lock = filelock.FileLock(f"{path.resolve()}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise CheckpointError(
            f"Another run is using {path}. Wait for it to end, or use another state."
        ) from None
    with lock:
        remove_partial_files(path)
        journal.touch()
        try:
            with journal.open("r+b", buffering=0) as file:
                yield RunState(path, file, classifier, options)
        finally:
            if not journal.stat().st_size:
                journal.unlink()
