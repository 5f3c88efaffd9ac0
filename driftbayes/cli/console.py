"""What commands say to the person at the terminal. All of it goes to standard error, and none is markup."""

import errno
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

FAILED = 1
"""The exit status after bad input. Typer gives 2 for a wrong option."""
SOME_STREAMS_FAILED = 3
_MOST_WARNINGS = 10


def say(text: str, *, heading: str = "", style: str = "") -> None:
    """Print a message on one line, whatever the width of the terminal, so that logs can be searched."""
    Console(stderr=True).print(Text.assemble((heading, style), text), soft_wrap=True)


def warn(text: str) -> None:
    """Print a warning."""
    say(text, heading="Warning: ", style="bold yellow")


def complain(text: str) -> None:
    """Print an error."""
    say(text, heading="Error: ", style="bold red")


def count(number: int, noun: str) -> str:
    """Return ``1 row`` or ``2,000 rows``."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


@contextmanager
def progress(description: str) -> Iterator[Callable[[float | None, str], None]]:
    """Show a bar, on a terminal only. The function takes the share that is done, if known, and a note."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    parts = (
        TextColumn(description, markup=False),
        BarColumn(),
        TextColumn("{task.fields[note]}"),
        TimeElapsedColumn(),
    )
    with Progress(
        *parts, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None, note="")
        yield lambda done, note: bar.update(
            task, total=None if done is None else 1, completed=done, note=note
        )


def plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command show warnings as single lines, and end bad input with one message and no traceback."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from driftbayes.parallel import WorkerError

        shown = 0

        def show(message: Any, *_: Any, **__: Any) -> None:
            nonlocal shown
            shown += 1
            if shown <= _MOST_WARNINGS:
                warn(str(message))
            elif shown == _MOST_WARNINGS + 1:
                warn("Further warnings are not shown. A --report lists them by step.")

        try:
            with warnings.catch_warnings(action="default", category=UserWarning):
                warnings.showwarning = show
                command(**arguments)
            return
        except BrokenPipeError:  # the reader, such as head, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        except OSError as error:
            cure = " Make room, and run again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
            complain(f"{error.filename or 'The output'}: {error.strerror or error}.{cure}")
        except MemoryError:
            complain("There is not enough memory. Use smaller batches or fewer features.")
        except (ValueError, WorkerError) as error:
            complain(str(error))
        raise typer.Exit(FAILED)

    return run
