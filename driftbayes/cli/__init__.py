"""The ``driftbayes`` command. Each subcommand is one function in the module of its name."""

import atexit
import gc
from typing import Annotated

import typer

import driftbayes

from .classify import classify
from .console import plain_errors
from .demo import demo
from .evaluate import evaluate
from .gp import gp
from .undo import undo
from .validate import validate

app = typer.Typer(
    name="driftbayes",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (demo, classify, undo, evaluate, gp, validate):
    app.command()(plain_errors(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"driftbayes {driftbayes.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Bayesian classification of drifting streams and wide tables."""


def main() -> None:
    """Run the command line."""
    # Imports and table rows are many small objects with no cycles. Searching them for garbage, as they are
    # made and again at exit, is a good part of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="driftbayes")
