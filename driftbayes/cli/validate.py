"""``driftbayes validate``."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .console import count, progress, say

EXIT_CODES = {"passed": 0, "failed": 3, "reference not converged": 4}

Stream = Annotated[
    Path | None,
    typer.Argument(
        metavar="[STREAM]", help="A table in time order. Without one, two rotating classes are simulated."
    ),
]
Steps = Annotated[
    int, typer.Option("--steps", metavar="N", min=2, help="Use this many steps from the start.")
]
Particles = Annotated[
    int, typer.Option("--particles", metavar="N", min=1, help="In each of 8 replicate filters.")
]
Draws = Annotated[
    int,
    typer.Option("--draws", metavar="N", min=10, help="For each of 4 NUTS chains, after as many to tune."),
]
Table = Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Also write every comparison.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw them, as .png, .svg or .pdf.")
]


def validate(
    stream: Stream = None,
    steps: Steps = 15,
    particles: Particles = 5000,
    draws: Draws = 1000,
    out: Table = None,
    plot: Plot = None,
    seed: options.Seed = 0,
    label: options.Label = "label",
    features: options.Features = None,
    ignore: options.Ignore = None,
    time: options.Time = None,
    every: options.Every = None,
    batch_size: options.BatchSize = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    time_format: options.TimeFormat = None,
    timezone: options.Timezone = None,
    missing: options.Missing = None,
    censored: options.Censored = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Check the particle filter against NUTS, on the drifting Gaussians model of a stream's first steps.

    This takes a few minutes. The exit code is 0 if it passes, 3 if it fails, and 4 if NUTS does not converge.
    """
    import pandas as pd

    import driftbayes as db
    from driftbayes.operations.steps import Clock, Schedule
    from driftbayes.tables import check_output, open_table, write_table

    schedule = Schedule.from_options(time, every, batch_size)
    check_output(out, stream)
    if plot is not None and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise ValueError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {plot}.")
    if stream is None:
        simulated = db.simulate.rotating(steps=max(steps, 30), rows_per_class=50, random_seed=seed)
        batches = simulated.batches()[:steps]
    else:
        columns = options.columns(label, features, ignore, time=time)
        clock, batches = Clock(every is not None), []
        notation = options.notation(
            encoding, decimal, time_format, timezone, missing=missing, censored=censored
        )
        with open_table(stream, columns, notation) as reader:
            for rows, moment in islice(schedule.cut(schedule.read(reader), reader.name, time), steps):
                clock, dt = clock.advance(moment)
                batches.append(db.Batch(pd.DataFrame(rows.X, columns=list(rows.features)), rows.labels, dt))

    model = db.models.drifting_gaussians(batches)
    say(f"Comparing {count(particles, 'particle')} with NUTS on {count(len(batches), 'step')}.")
    with progress("Validating"):
        report = db.validate_filter(
            model,
            particles=particles,
            var_names=["mean", "log_variance", "mean_drift", "variance_drift"],
            draws=draws,
            tune=draws,
            workers=workers,
            scheduler=scheduler,
            random_seed=seed,
        )
    typer.echo(report)
    if out is not None:
        write_table(report.table, out)
    if plot is not None:
        report.plot().savefig(plot)
    raise typer.Exit(EXIT_CODES[report.verdict])
