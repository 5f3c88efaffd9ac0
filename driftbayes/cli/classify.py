"""``driftbayes classify``."""

import sys
import time as clock
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options
from .console import SOME_STREAMS_FAILED, complain, count, progress, say, warn

if TYPE_CHECKING:
    from driftbayes.operations.run import Run

StateFile = Annotated[
    Path | None,
    typer.Option(
        "--state",
        metavar="FILE",
        help="Resume from this checkpoint, and keep it. Rows seen before are skipped, and --out is added to.",
    ),
]
StreamId = Annotated[
    str | None,
    typer.Option(
        "--stream-id",
        metavar="COL",
        help="Each value is an independent stream, with its own classifier.",
        rich_help_panel="Columns",
    ),
]
KeepTime = Annotated[
    bool, typer.Option("--keep-time", help="Copy the time to the output.", rich_help_panel="Time steps")
]
AllowGap = Annotated[
    bool,
    typer.Option(
        "--allow-gap", help="Confirm that a very long gap is no mistake.", rich_help_panel="Time steps"
    ),
]
ExactRepeats = Annotated[
    bool,
    typer.Option(
        "--exact-repeats",
        help="Take a row for an old one only if all its values agree, whatever its --id.",
        rich_help_panel="Columns",
    ),
]


def classify(
    stream: options.Stream,
    method: options.MethodChoice = options.Method.DRIFT,
    out: options.Out = None,
    state: StateFile = None,
    report: options.Report = None,
    seed: options.Seed = 0,
    label: options.Label = "label",
    features: options.Features = None,
    ignore: options.Ignore = None,
    id: options.Id = None,
    stream_id: StreamId = None,
    time: options.Time = None,
    every: options.Every = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    time_format: options.TimeFormat = None,
    categorical: options.Categorical = None,
    timezone: options.Timezone = None,
    missing: options.Missing = None,
    censored: options.Censored = None,
    keep_time: KeepTime = False,
    allow_gap: AllowGap = False,
    exact_repeats: ExactRepeats = False,
) -> None:
    """Classify a drifting stream whose first rows are labelled.

    Writes one line per row, in order, with its class probabilities after the update on its time step.
    """
    from driftbayes.operations.run import Run
    from driftbayes.operations.state import files_of, open_state
    from driftbayes.operations.steps import Schedule
    from driftbayes.tables import check_output, open_table

    began = clock.perf_counter()
    out = None if out == Path("-") else out
    if stream_id is None and (workers is not None or scheduler is not None):
        raise ValueError(
            "--workers and --scheduler share out many streams. Name their column with --stream-id."
        )
    if not time and (keep_time or timezone):
        raise ValueError("--keep-time and --timezone are about a time column. Name it with --time.")
    if out is None and sys.stdout is None:  # before a state takes its answers for delivered
        raise ValueError("Standard output is closed. Name a file with --out.")
    schedule = Schedule.from_options(time, every, batch_size)
    own = [] if state is None else files_of(state)
    check_output(out, stream, *own)
    check_output(state, stream)
    check_output(report, stream, out, *own)
    lasting = {"--method": method.value, "--seed": seed, "--stream-id": stream_id, "--id": id}
    lasting |= {
        "--time": ",".join(time) if time else None,
        "--every": every,
        "--batch-size": schedule.batch_size,
    }
    lasting |= {"--timezone": timezone, "--keep-time": keep_time or None}
    classifier = method.build(random_state=seed)
    if state is None:
        classifier.set_params(label_window=0)  # no later run can bring late labels, so keep no batches
        if report is None:
            classifier.set_params(history=1)  # nothing will read it, and workers would send it back

    with open_state(state, classifier, lasting) as kept:
        roles: dict[str, Any] = {"id": id, "stream": stream_id, "trained_on": kept.features}
        roles["categorical"] = [*(categorical or ()), *kept.categorical]
        columns = options.columns(label, features, ignore, time=time, labels_alone=True, **roles)
        kept.record.missing = list(dict.fromkeys([*kept.record.missing, *(missing or ())]))
        notation = options.notation(
            encoding, decimal, time_format, timezone, missing=kept.record.missing, censored=censored
        )
        with open_table(stream, columns, notation) as reader, progress("Classifying") as show:
            reader.keep_stamps = keep_time
            run = Run(reader, schedule, kept, show, allow_gap, exact_repeats)
            run.classify(out, workers, scheduler)
    if report is not None:
        from driftbayes.report import write_stream_report

        time_of = schedule.time_of if reader.times.has_dates else None
        write_stream_report(report, reader.name, kept.feeders, run.failures, time_of)
    _summarise(run, clock.perf_counter() - began)
    if written := [str(path) for path in (out, state, report) if path is not None]:
        say(f"Up to date: {', '.join(written)}")
    for name, reason in run.failures.items():
        complain(f"Stream {name!r} failed: {reason}")
    if run.failures:
        raise typer.Exit(SOME_STREAMS_FAILED)


def _summarise(run: "Run", seconds: float) -> None:
    feeders = run.state.feeders.values()
    if repeated := sum(feeder.repeated_rows for feeder in feeders):
        say(f"Skipped {count(repeated, 'row')} that the state had already absorbed.")
    if changed := sum(feeder.changed_rows for feeder in feeders):
        warn(
            f"{changed:,} of them had other values before, and those stand. To correct the latest run, take "
            "it back with driftbayes undo, and feed it again."
            + (" If identifiers are reused, give --exact-repeats." if run.reader.columns.id else "")
        )
    if relabelled := sum(feeder.relabelled_steps for feeder in feeders):
        say(f"Used new labels for {count(relabelled, 'earlier step')}.")
    if not run.rows:
        say("There were no new rows.")
        return
    size = f" of up to {count(run.schedule.batch_size, 'row')}" if run.schedule.batch_size else ""
    streams = f" over {count(len(feeders), 'stream')}" if run.reader.columns.stream else ""
    steps = f"{count(run.steps, 'step')}{size}{streams}"
    say(f"Classified {count(run.rows, 'row')} in {steps} ({seconds:.1f} s).")
    shares = [f"{label} {rows / run.rows:.1%}" for label, rows in run.predicted.most_common(8)]
    say(f"Predicted: {', '.join(shares)}{' and others' if len(run.predicted) > 8 else ''}")
