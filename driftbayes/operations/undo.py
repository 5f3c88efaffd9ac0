"""Taking back the latest run.

When a run first changes a state, the state as it was goes to ``FILE.started``. When the run ends, that
becomes ``FILE.previous``. So a run that is killed and run again is taken back as one, and one that is refused
or changes nothing leaves the one before it to be taken back.

``undo`` changes two files, so it first writes the shorter output under another name, and notes that name in
``FILE.undoing``. Renaming the copy over the state then decides it. What is left needs no room on the disk,
and after a kill it is done by whichever command next locks the state.
"""

import json
import os
import shutil
from pathlib import Path

from driftbayes.checkpoint import CheckpointError, read_manifest
from driftbayes.files import remove_partial_files, rename, replacing
from driftbayes.tables import write_table

from .journal import holds_data, lines_before
from .record import read_record


def beside(path: Path, ending: str) -> Path:
    """Return one of the files that may lie beside the state at ``path``."""
    return Path(f"{path.resolve()}.{ending}")


class UndoPoint:
    """The copies of the state at ``path``. An empty one means that there was no state."""

    def __init__(self, path: Path) -> None:
        self.started, self.previous = beside(path, "started"), beside(path, "previous")
        self._ours = False

    def begin(self, as_found: bytes | None) -> None:
        """Keep the state as it was found, unless an unfinished run has kept an earlier one."""
        if as_found is None and not self._ours:  # any copies are of a state that has been deleted
            self.started.unlink(missing_ok=True)
        if not self.started.exists():
            remove_partial_files(self.started)
            with replacing(self.started) as file:
                file.write(as_found or b"")
            self._ours = True

    def abandon(self) -> None:
        """Undo :meth:`begin`."""
        if self._ours:
            self.started.unlink()

    def finish(self) -> None:
        """Make this run the one that would be taken back."""
        if self.started.exists():
            self.started.replace(self.previous)


def take_back(path: Path, out: Path | None) -> tuple[int, Path | None]:
    """Put a locked state and its output back. Return the number of rows taken back, and the output."""
    point, now = UndoPoint(path), read_record(read_manifest(path), path)
    copy = point.started if point.started.exists() else point.previous
    if now is None or not copy.exists():
        raise CheckpointError(f"{path} has no run to take back. Only the latest can be, and only once.")
    then = read_record(read_manifest(copy), copy) if holds_data(copy) else None
    rows = 0 if then is None else then.rows
    if rows > now.rows or (then is not None and then.journal_bytes):
        raise CheckpointError(f"{copy} is not a finished state from which {path} went on.")
    if out is None and now.out is not None:
        out = path.resolve().parent / now.out
    elif out is not None and not out.exists():
        raise CheckpointError(f"{out} does not exist. Name the file that holds this state's answers.")
    plan = {"copy": copy.suffix[1:], "out": name_from(path, out) if out and holds_data(out) else None}
    try:
        with replacing(beside(path, "undoing")) as file:
            file.write(json.dumps(plan).encode())
        if out is not None and plan["out"]:
            kept = (table.select((then or now).columns) for table in lines_before(rows, out, now))
            write_table(kept, _shortened(out))
            shutil.copymode(out, _shortened(out))
        shutil.copymode(path, copy)
        rename(copy, path.resolve())
    finally:
        settle(path)
    return now.rows - rows, out


def settle(path: Path) -> bool:
    """Finish an ``undo`` of the locked state if it was decided, or else drop it. Return which."""
    note = beside(path, "undoing")
    remove_partial_files(note)
    if not note.exists():
        return False
    plan = json.loads(note.read_bytes())
    decided = not beside(path, plan["copy"]).exists()
    if plan["out"]:
        out = path.resolve().parent / plan["out"]
        if decided and not holds_data(path):  # the run was the first
            out.unlink(missing_ok=True)
        elif decided and _shortened(out).exists():
            rename(_shortened(out), out)
        remove_partial_files(_shortened(out))
        _shortened(out).unlink(missing_ok=True)
    if decided:
        beside(path, "previous").unlink(missing_ok=True)
        beside(path, "journal").unlink(missing_ok=True)
        if not holds_data(path):
            path.resolve().unlink(missing_ok=True)
    note.unlink()
    return decided


def name_from(state: Path, out: Path) -> str:
    """Name the output from the state's folder, so that the two can be moved together."""
    try:
        return os.path.relpath(out.resolve(), state.resolve().parent)
    except ValueError:  # another drive
        return str(out.resolve())


def _shortened(out: Path) -> Path:
    return out.resolve().with_name(f".undo.{out.resolve().name}")
