"""Taking back the latest run.

When a run first changes a state, the state as it was goes to ``FILE.started``. When the run ends, that
becomes ``FILE.previous``. So a run that is killed and run again is taken back as one, and one that is refused
or changes nothing leaves the one before it to be taken back.
"""

from pathlib import Path

from driftbayes.checkpoint import CheckpointError, read_manifest
from driftbayes.files import remove_partial_files, replacing
from driftbayes.tables import write_table

from .journal import holds_data, lines_before, output_schema
from .record import read_record


class UndoPoint:
    """The copies of the state at ``path``. An empty one means that there was no state."""

    def __init__(self, path: Path) -> None:
        self.started, self.previous = (Path(f"{path.resolve()}.{name}") for name in ("started", "previous"))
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
    earlier = copy.read_bytes()
    then = read_record(read_manifest(copy), copy) if earlier else None
    rows = 0 if then is None else then.rows
    if rows > now.rows or (then is not None and then.journal_bytes):
        raise CheckpointError(f"{copy} is not a finished state from which {path} went on.")
    if out is None and now.out is not None:
        out = path.resolve().parent / now.out
    elif out is not None and not out.exists():
        raise CheckpointError(f"{out} does not exist. Name the file that holds this state's answers.")
    if out is not None and holds_data(out):
        kept = lines_before(rows, now.rows, out, output_schema(now.columns), now.marks, now.unmarked_rows)
        if then is None:
            for _ in kept:  # which checks that the lines are this state's
                pass
            out.unlink()
        else:
            write_table((table.select(then.columns) for table in kept), out)
    if earlier:
        with replacing(path) as file:
            file.write(earlier)
    else:
        path.unlink()
    for stale in (point.started, point.previous, Path(f"{path.resolve()}.journal")):
        stale.unlink(missing_ok=True)
    return now.rows - rows, out
