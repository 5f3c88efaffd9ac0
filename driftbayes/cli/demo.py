"""``driftbayes demo``."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .console import count, progress, say

Folder = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the demo's files.")]


def demo(out: Folder = Path("driftbayes-demo"), seed: options.Seed = 0) -> None:
    """Follow two simulated classes that swap places, with labels for the first step only.

    Writes the stream, the predictions, and a figure that compares the tracks with the truth.
    """
    import numpy as np
    import pandas as pd

    import driftbayes as db
    from driftbayes.files import replacing
    from driftbayes.plots.demo import plot_demo
    from driftbayes.tables import prediction_frame, write_table

    out.mkdir(parents=True, exist_ok=True)
    stream = db.simulate.rotating(random_seed=seed)
    classifier, probabilities = db.DriftClassifier(random_state=seed), []
    with progress("Classifying") as show:
        show(None, "compiling, the first time only")
        for step, batch in enumerate(stream.batches()):
            probabilities.append(classifier.update(*batch))
            show((step + 1) / len(stream.X), f"step {step}")

    static = db.DriftClassifier(random_state=seed).fit(stream.X[0], stream.y[0])
    tracked = [
        np.mean(classifier.classes_[p.argmax(axis=1)] != y)
        for p, y in zip(probabilities, stream.y, strict=True)
    ]
    frozen = [np.mean(static.predict(X) != y) for X, y in zip(stream.X, stream.y, strict=True)]
    errors = pd.DataFrame({"tracker": tracked, "oracle": stream.oracle_error(), "static": frozen})[1:]

    table = stream.to_frame().astype({"time": int, "label": "Int64"})
    lines = prediction_frame(
        np.concatenate(probabilities), classifier.classes_.tolist(), row=table.index, step=table["time"]
    )
    write_table(lines, out / "predictions.csv")
    write_table(table, out / "labelled.csv")
    write_table(table.assign(label=table["label"].where(table["time"] == 0)), out / "stream.csv")
    with replacing(out / "demo.png") as image:
        figure = plot_demo(stream, classifier.to_datatree()["filtered"].to_dataset(), errors)
        figure.savefig(image, format="png", dpi=130)

    say(f"Classified {count(len(table), 'row')} in {count(len(stream.X), 'step')}. Only step 0 had labels.")
    say("Error on the unlabelled steps:")
    say(f"  {errors['tracker'].mean():6.2%}  DriftClassifier, after each step's update")
    say(f"  {errors['oracle'].mean():6.2%}  the oracle, which knows the true parameters")
    say(f"  {errors['static'].mean():6.2%}  a static classifier, fitted to step 0")
    say(f"Wrote demo.png, predictions.csv, stream.csv and labelled.csv to {out}. Try next:")
    unlabelled, labelled = (shlex.quote(str(out / name)) for name in ("stream.csv", "labelled.csv"))
    say(f"  driftbayes classify {unlabelled} --time time --out mine.csv --report report.html")
    say(f"  driftbayes evaluate {labelled} --time time")
