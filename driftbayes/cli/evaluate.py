"""``driftbayes evaluate``."""

from typing import TYPE_CHECKING, Annotated, cast

import typer

from . import options
from .console import count, progress, say

if TYPE_CHECKING:
    import pandas as pd

_WIDTH = 120  # more than the table needs, so that a row is never folded
_RECALLS = 10  # classes that are shown
_SUPPLY = "Labels after the first step (none, unless one of these is given)"

LabelFraction = Annotated[
    float | None,
    typer.Option(
        "--label-fraction",
        metavar="SHARE",
        min=0,
        max=1,
        help="The share of rows, drawn at random, whose labels arrive; 1 if not given.",
        rich_help_panel=_SUPPLY,
    ),
]
LabelDelay = Annotated[
    int | None,
    typer.Option(
        "--label-delay",
        metavar="STEPS",
        min=0,
        help="How late they arrive; 0, if not given, is just after their own step is scored.",
        rich_help_panel=_SUPPLY,
    ),
]


def evaluate(
    stream: options.Stream,
    method: options.MethodChoice = options.Method.DRIFT,
    out: options.Scores = None,
    seed: options.Seed = 0,
    label_fraction: LabelFraction = None,
    label_delay: LabelDelay = None,
    label: options.Label = "label",
    features: options.Features = None,
    ignore: options.Ignore = None,
    id: options.Id = None,
    time: options.Time = None,
    every: options.Every = None,
    batch_size: options.BatchSize = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    time_format: options.TimeFormat = None,
    timezone: options.Timezone = None,
    missing: options.Missing = None,
    censored: options.Censored = None,
    categorical: options.Categorical = None,
) -> None:
    """Hide the labels of a labelled stream, and score a method beside baselines.

    They include logistic regression, a random forest and boosting: static, standardised, and refitted.
    """
    import pandas as pd

    from driftbayes.operations.evaluation import overall, score_steps, with_recalls
    from driftbayes.operations.steps import Clock, Schedule
    from driftbayes.tables import check_output, open_table, write_table

    schedule = Schedule.from_options(time, every, batch_size)
    check_output(out, stream)
    fraction = float(label_delay is not None) if label_fraction is None else label_fraction
    delay = label_delay or 0
    classifier = method.build(random_state=seed, label_window=delay)
    columns = options.columns(label, features, ignore, id=id, time=time, categorical=categorical)
    notation = options.notation(encoding, decimal, time_format, timezone, missing=missing, censored=censored)

    records = []
    with open_table(stream, columns, notation) as reader, progress("Evaluating") as show:
        steps = schedule.cut(schedule.read(reader), reader.name, time)
        clock = Clock(binned=every is not None)
        for record in score_steps(
            classifier, steps, clock, reader.name, delay=delay, fraction=fraction, seed=seed
        ):
            records.append(record)
            show(reader.progress and reader.progress(), f"step {record['step']:,}")
    scores = pd.DataFrame(records)
    summary = with_recalls(overall(scores, reader.name))
    if out is not None:
        write_table(with_recalls(scores), out)

    late = f"{count(delay, 'step')} late" if delay else "once that step is scored"
    supply = f", then {100 * fraction:g}% of each step's, {late}" if fraction else " only"
    scored = count(summary["rows"][0], "row"), count(scores["step"].nunique(), "step")
    say(f"Scored {scored[0]} in {scored[1]} after the first.")
    say(f"{type(classifier).__name__} had the first step's labels{supply}.")
    print_scores(summary)
    print_recalls(summary)
    say("Before update: a forecast of the batch. After update: having seen its features, not its labels.")
    say("Gap: mean confidence less accuracy, in points. Above zero is too sure.")


def print_scores(summary: "pd.DataFrame") -> None:
    """Print each classifier's scores to standard output."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(title, justify="right") for title in ("Gap", "Balanced", "Accuracy", "Log-loss"))
    table = Table("Classifier", "Scored", *numbers, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in summary.itertuples():
        gap, balanced = f"{100 * cast(float, row.confidence_gap):+.1f}", f"{row.balanced_accuracy:.2%}"
        table.add_row(row.classifier, row.scored, gap, balanced, f"{row.accuracy:.2%}", f"{row.log_loss:.3f}")
    Console(width=_WIDTH).print(table)


def print_recalls(summary: "pd.DataFrame") -> None:
    """Say what share of each class's rows the method found after its update, the worst class first."""
    own = summary[summary["scored"] == "after update"].filter(regex="^recall_").iloc[0].sort_values()
    shown = [f"{str(name).removeprefix('recall_')} {value:.1%}" for name, value in own[:_RECALLS].items()]
    more = f", and {len(own) - _RECALLS} more" if len(own) > _RECALLS else ""
    say(f"Recall after update: {', '.join(shown)}{more}. --out has every classifier's, by step.")
