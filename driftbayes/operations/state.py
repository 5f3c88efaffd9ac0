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
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from driftbayes.checkpoint import CheckpointError, Tree, pack, read_manifest, unpack, write_manifest
from driftbayes.estimators.inputs import encoding_of
from driftbayes.files import remove_partial_files, replacing

from .feeder import Feeder
from .journal import Journal
from .ledger import Ledger
from .record import RUN, RunRecord, StreamRecord, read_record
from .seen import Seen
from .steps import Clock
from .undo import UndoPoint, beside, name_from, settle

ONLY_STREAM = ""
"""The name of the stream in a table without ``--stream-id``. No named stream can have it."""

_WORK_PER_SAVE = 20  # work lasts this many times as long as saving it, so checkpoints cost 5%
_RECENT_ROWS_OF_MANY = 1_000  # for each of many streams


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

    Attributes
    ----------
    record : RunRecord
        What is saved beside the classifiers.
    adopting_zone : bool
        Whether this is the first run with ``--timezone``.
    """

    def __init__(self, path: Path | None, journal: BinaryIO, classifier: Any, options: Tree) -> None:
        self.path, self._classifier = path, classifier
        self.record = RunRecord(options)
        self.feeders: dict[str, Feeder] = {}
        self.features: tuple[str, ...] | None = None
        self.categorical: tuple[str, ...] = ()
        self.adopting_zone = False
        self._undo = None if path is None else UndoPoint(path)
        self._as_found: bytes | None = None
        self._saved: Tree | None = None
        self._next_save = 0.0
        if path is not None and path.exists():
            self._resume(path, journal.seek(0, os.SEEK_END))
        self._record_as_found = replace(self.record)
        self.journal = Journal(journal, self.record)
        self.journal.cut(self.record.journal_bytes)

    def feeder(self, stream: str) -> Feeder:
        """Return the stream's feeder, or a new one that is not yet among ``feeders``."""
        return self.feeders.get(stream) or self._new_feeder(deepcopy(self._classifier))

    @property
    def due(self) -> bool:
        """Whether it is time for another checkpoint."""
        return self.path is not None and time.monotonic() >= self._next_save

    def save(self) -> None:
        """Write the checkpoint."""
        if self.path is None or self._undo is None or not self.feeders:
            return
        began = time.monotonic()
        classifiers = {name: feeder.classifier for name, feeder in self.feeders.items()}
        relabelled = any(feeder.relabelled_steps for feeder in self.feeders.values())
        if relabelled or self.record.rows > self._record_as_found.rows:
            self._undo.begin(self._as_found)
        self.record.journal_bytes = self.journal.sync()
        self.record.streams = [
            StreamRecord(feeder.clock, (feeder.ledger or Ledger()).to_array(), *feeder.seen.to_arrays())
            for feeder in self.feeders.values()
        ]
        self._saved = pack(classifiers.get(ONLY_STREAM, classifiers))
        write_manifest(self.path, self._saved | {"run": RUN.write(self.record)})
        self._next_save = began + _WORK_PER_SAVE * (time.monotonic() - began)

    def deliver(self, out: Path | None) -> None:
        """Save, move the journal's lines to ``out``, and only then record that they have arrived."""
        if self.path is not None and out is not None:
            remove_partial_files(out)
        self.save()
        self.journal.deliver(out, replace=self.path is None)
        if self.path is not None and self._saved and self.record.journal_bytes:
            self.record.journal_bytes = 0
            if out is not None:
                self.record.out = name_from(self.path, out)
                self.record.unmarked_rows = 0
            write_manifest(self.path, self._saved | {"run": RUN.write(self.record)})
            self.journal.cut(0)
        self.finish()

    def finish(self) -> None:
        """Make this the run that ``undo`` takes back, if it changed anything."""
        if self._undo is not None:
            self._undo.finish()

    def roll_back(self) -> None:
        """Put the files back as this run found them."""
        if self.path is not None and self._saved:
            if self._as_found is None:
                self.path.unlink()
            else:
                with replacing(self.path) as file:
                    file.write(self._as_found)
        if self._undo is not None:
            self._undo.abandon()
        self.journal.cut(self._record_as_found.journal_bytes)

    def _new_feeder(self, classifier: Any, stream: StreamRecord | None = None) -> Feeder:
        options = self.record.options
        if stream is None:
            clock = Clock(binned=options["--every"] is not None)
            feeder = Feeder(classifier, clock, Ledger() if self.path else None)
        else:
            feeder = Feeder(classifier, stream.clock, Ledger(stream.ledger), Seen(stream.keys, stream.recent))
        if options["--stream-id"]:
            feeder.seen.least_rows = _RECENT_ROWS_OF_MANY
        return feeder

    def _check_options(self, path: Path, before: Tree) -> None:
        options = self.record.options
        self.adopting_zone = before.get("--timezone") is None and options["--timezone"] is not None
        for flag, value in options.items():
            if before.get(flag) != value and not (flag == "--timezone" and self.adopting_zone):
                was, now = (
                    f"no {flag}" if one is None else flag if one is True else f"{flag} {one}"
                    for one in (before.get(flag), value)
                )
                raise CheckpointError(
                    f"{path} was started with {was}, but this run has {now}. "
                    "Give the same options, or start a new state."
                )

    def _resume(self, path: Path, journal_bytes: int) -> None:
        manifest = read_manifest(path)
        if run := read_record(manifest, path):
            self._check_options(path, run.options)
            self.record = replace(run, options=self.record.options)
        saved = unpack(manifest, path)
        classifiers = saved if isinstance(saved, dict) else {ONLY_STREAM: saved}
        first: Any = next(iter(classifiers.values()), None)
        if type(first) is not type(self._classifier):
            raise CheckpointError(f"{path} holds a {type(first).__name__}, which is not this run's --method.")
        if (not run and self.record.options["--stream-id"]) or not hasattr(first, "feature_names_in_"):
            raise CheckpointError(
                f"{path} was saved from Python. It can be resumed only as a single stream, "
                "and only if it was fitted on a DataFrame, whose column names it then knows."
            )
        self.features = tuple(first.feature_names_in_)
        self.categorical = tuple(self.features[column] for column in encoding_of(first).categories)
        for (name, classifier), stream in zip_longest(classifiers.items(), self.record.streams):
            self.feeders[name] = self._new_feeder(classifier, stream)
        self._as_found = path.read_bytes()
        if journal_bytes < self.record.journal_bytes:
            raise CheckpointError(
                f"{path} is from a run that did not finish, and its answers in {path}.journal are missing or "
                "cut short. Restore that file, or start a new state."
            )


def files_of(path: Path) -> list[Path]:
    """Return the state at ``path``, and the files that may lie beside it."""
    return [path, *(beside(path, name) for name in ("journal", "lock", "started", "previous", "undoing"))]


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Keep other runs from the state at ``path``. Yield whether an interrupted ``undo`` was finished."""
    try:
        with filelock.FileLock(beside(path, "lock"), blocking=False):
            yield settle(path)
    except filelock.Timeout:
        raise CheckpointError(f"Another run is using {path}. Wait for it, or use another state.") from None


@contextmanager
def open_state(path: Path | None, classifier: Any, options: Tree) -> Iterator[RunState]:
    """Lock and open the state at ``path``, or a new one if there is no such file; see :class:`RunState`."""
    if path is None:
        with tempfile.TemporaryFile(buffering=0) as scratch:
            yield RunState(None, scratch, classifier, options)
        return
    journal = beside(path, "journal")
    with locked(path):
        remove_partial_files(path)
        journal.touch()
        try:
            with journal.open("r+b", buffering=0) as file:
                yield RunState(path, file, classifier, options)
        finally:
            if not journal.stat().st_size:
                journal.unlink()
