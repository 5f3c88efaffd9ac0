"""The options that several commands share.

Nothing heavy is imported at the top of any module that defines a command, so that ``--help`` answers at once.
"""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import driftbayes

if TYPE_CHECKING:
    from driftbayes.tables import Columns, Notation


class Method(StrEnum):
    """The stream classifiers, by their names on the command line."""

    DRIFT = "drift"
    KALMAN_PARTICLE = "kalman-particle"
    GP = "gp"

    @property
    def kind(self) -> str:
        """The name of the estimator."""
        kinds = {"drift": "DriftClassifier", "kalman-particle": "KalmanParticleClassifier"}
        return kinds.get(self.value, "DriftGPClassifier")

    def build(self, **parameters: Any) -> Any:
        """Return a new classifier."""
        return getattr(driftbayes, self.kind)(**parameters)


class Censoring(StrEnum):
    """How a value below a limit of measurement is read."""

    HALF = "half"
    LIMIT = "limit"


def _option(flag: str, metavar: str, text: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, **settings)


def _decimal_mark(value: str | None) -> str | None:
    if value not in (None, ".", ","):
        raise typer.BadParameter("must be '.' or ','.")
    return value


def _written_format(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() in _NOT_WRITTEN:
        raise typer.BadParameter(f"{path.suffix} files cannot be written. Use {_WRITTEN}.")
    return path


_WRITTEN = ".csv, .tsv, .csv.gz, .parquet or .xlsx"
# Any other name gets CSV, but these would promise something else.
_NOT_WRITTEN = (
    ".bz2",
    ".xz",
    ".zip",
    ".zst",
    ".xls",
    ".xlsb",
    ".xlsm",
    ".ods",
    ".json",
    ".jsonl",
    ".feather",
)
_COLUMNS, _STEPS, _NOTATION, _PARALLEL = "Columns", "Time steps", "Ambiguous files", "Parallel work"

Stream = Annotated[
    Path,
    typer.Argument(
        metavar="STREAM",
        help="A table in time order: CSV, TSV, .gz, Parquet, Excel, or - for standard input.",
    ),
]
Out = Annotated[
    Path | None,
    _option("--out", "FILE", f"Write here, as {_WRITTEN}, not to standard output.", callback=_written_format),
]
Scores = Annotated[
    Path | None, _option("--out", "FILE", "Also write each step's scores.", callback=_written_format)
]
Report = Annotated[
    Path | None, _option("--report", "FILE.html", "Write a report, as one self-contained page.")
]
Seed = Annotated[int, _option("--seed", "N", "The same seed gives the same results.", min=0, max=2**32 - 1)]
MethodChoice = Annotated[
    Method,
    typer.Option(
        "--method",
        help="drift: tracks classes without labels. kalman-particle: the algorithm of Khan et al. "
        "gp: any boundary, if some labels keep coming.",
    ),
]

Label = Annotated[str, _option("--label", "COL", "The labels. An empty cell is a row without one.", _COLUMNS)]
Features = Annotated[
    list[str] | None, _option("--features", "COL,...", "Use just these, not all other columns.", _COLUMNS)
]
Ignore = Annotated[list[str] | None, _option("--ignore", "COL,...", "Leave these columns out.", _COLUMNS)]
Id = Annotated[
    str | None, _option("--id", "COL", "An identifier: no feature, and copied to any predictions.", _COLUMNS)
]

Categorical = Annotated[
    list[str] | None, _option("--categorical", "COL,...", "Features that are names, not numbers.", _COLUMNS)
]

Time = Annotated[
    list[str] | None,
    _option(
        "--time", "COL,...", "Numbers or dates, in one column or several. Equal times are one step.", _STEPS
    ),
]
Every = Annotated[
    str | None, _option("--every", "SPAN", "Bin the times: 15min, 6h, 1D, 1W, 1M, or a plain number.", _STEPS)
]
BatchSize = Annotated[
    int | None,
    _option("--batch-size", "N", "Rows per step, without --time; 200 if not given.", _STEPS, min=1),
]

Encoding = Annotated[
    str | None, _option("--encoding", "NAME", "For text not in UTF-8, UTF-16 or Windows-1252.", _NOTATION)
]
Decimal = Annotated[
    str | None,
    _option("--decimal", "MARK", "The decimal mark, '.' or ','.", _NOTATION, callback=_decimal_mark),
]
TimeFormat = Annotated[
    str | None, _option("--time-format", "FORMAT", "Such as '%d/%m/%Y'; or epoch, or number.", _NOTATION)
]
Timezone = Annotated[
    str | None, _option("--timezone", "ZONE", "Of local times, such as Europe/Berlin.", _NOTATION)
]
Missing = Annotated[
    list[str] | None,
    _option("--missing", "[COL=]CODE,...", "Cells that mean no value, such as -9999 or depth=0.", _NOTATION),
]
Censored = Annotated[
    Censoring | None,
    typer.Option(
        "--censored", help="Read <0.05 as half its limit, or as the limit.", rich_help_panel=_NOTATION
    ),
]

Workers = Annotated[
    int | None, _option("--workers", "N", "Local processes; one per core if not given.", _PARALLEL, min=1)
]
Scheduler = Annotated[str | None, _option("--scheduler", "ADDRESS", "Run on this Dask cluster.", _PARALLEL)]


def columns(
    label: str,
    features: list[str] | None,
    ignore: list[str] | None,
    *,
    time: list[str] | None = None,
    categorical: Sequence[str] | None = None,
    **roles: Any,
) -> "Columns":
    """Gather the column options. Those that take several names may be repeated, or have commas."""
    from driftbayes.tables import Columns

    joined, names = ",".join(time) if time else None, tuple(categorical or ())
    return Columns(label, tuple(features or ()), tuple(ignore or ()), time=joined, categorical=names, **roles)


def notation(
    encoding: str | None,
    decimal: str | None,
    time_format: str | None = None,
    timezone: str | None = None,
    *,
    missing: list[str] | None = None,
    censored: Censoring | None = None,
) -> "Notation":
    """Gather the options for ambiguous files."""
    from driftbayes.tables import Notation

    return Notation(encoding, decimal, time_format, timezone, tuple(missing or ()), censored)
