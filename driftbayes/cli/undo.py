"""``driftbayes undo``."""

from pathlib import Path
from typing import Annotated

import typer

from .console import count, say

StateFile = Annotated[Path, typer.Argument(metavar="STATE", help="The file that was given to --state.")]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", help="The state's output, if it has since been moved.")
]


def undo(state: StateFile, out: Out = None) -> None:
    """Take back the latest run of classify that changed a state, and remove its lines from the output."""
    from driftbayes.operations.state import locked
    from driftbayes.operations.undo import beside, take_back

    if not state.is_file() and not beside(state, "undoing").exists():
        raise ValueError(f"There is no state at {state}.")
    with locked(state) as finished_an_undo:
        if finished_an_undo:
            say(f"Finished taking back the latest run of {state}.")
            return
        rows, out = take_back(state, out)
    what = count(rows, "row") if rows else "late labels only"
    say(f"Took back the latest run of {state}: {what}." + (f" {out} is as it was before." if out else ""))
