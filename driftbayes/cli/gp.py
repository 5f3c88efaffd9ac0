"""``driftbayes gp``."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options
from .console import count, progress, say

if TYPE_CHECKING:
    from driftbayes.tables import Chunk

_FOLDS = 3


class Inference(StrEnum):
    """The values of ``GPClassifier(inference=...)``."""

    AUTO = "auto"
    LAPLACE = "laplace"
    NUTS = "nuts"


Train = Annotated[
    Path,
    typer.Argument(
        metavar="TRAIN", help="A labelled table: CSV, TSV, .gz, Parquet, Excel, or - for standard input."
    ),
]
Predict = Annotated[
    Path | None,
    typer.Option(
        "--predict", metavar="TEST", help="Classify this table's rows, not TRAIN's. Any labels are scored."
    ),
]
Kernel = Annotated[
    str,
    typer.Option("--kernel", metavar="NAME", help="Such as matern52, neural_network or 'periodic + linear'."),
]
InferenceChoice = Annotated[
    Inference,
    typer.Option("--inference", help="laplace is faster but under-confident. nuts is the slow reference."),
]


def gp(
    train: Train,
    predict: Predict = None,
    out: options.Out = None,
    report: options.Report = None,
    kernel: Kernel = "default",
    inference: InferenceChoice = Inference.AUTO,
    seed: options.Seed = 0,
    label: options.Label = "label",
    features: options.Features = None,
    ignore: options.Ignore = None,
    id: options.Id = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
) -> None:
    """Fit a Gaussian-process classifier to a table, and find its relevant features.

    Writes one line per row: its class and probabilities. A report's calibration is on rows not trained on.
    """
    import numpy as np

    from driftbayes import GPClassifier
    from driftbayes.tables import check_output, prediction_frame, read_table, with_carried, write_table

    out = None if out == Path("-") else out
    check_output(out, train, predict)
    check_output(report, train, predict, out)
    notation = options.notation(encoding, decimal)
    training = queries = read_table(train, options.columns(label, features, ignore, id=id), notation)
    if predict is not None:
        columns = options.columns(label, features, ignore, id=id, trained_on=training.features)
        queries = read_table(predict, columns, notation)

    classifier = GPClassifier(kernel, inference=inference.value, random_state=seed)
    with progress("Fitting"):
        probabilities = classifier.fit(training.frame, training.labels).predict_proba(queries.frame)
    leading = with_carried({"row": np.arange(len(queries))}, (id, queries.ids))
    write_table(prediction_frame(probabilities, classifier.classes_.tolist(), **leading), out)

    kept = np.argsort(-classifier.relevance_, kind="stable")[: np.count_nonzero(classifier.relevance_)]
    leaders = ", ".join(training.features[column] for column in kept[:8]) + (
        " and others" if len(kept) > 8 else ""
    )
    say(f"Kept {len(kept):,} of {count(len(training.features), 'feature')}{leaders and f': {leaders}'}.")
    if predict is None:
        say("These are the training rows, so labelled ones look more certain than new rows would.")

    labels, held_out = queries.labels, f"the labelled rows of {predict.name}" if predict else ""
    if predict is None or all(value is None for value in labels):
        labels, probabilities = (
            _cross_validate(classifier, training, seed) if report else (labels[:0], probabilities[:0])
        )
        held_out = f"the training rows, by {_FOLDS}-fold cross-validation"
    if scores := _scores(labels, probabilities, classifier.classes_.tolist()):
        say(f"On {held_out}: " + ", ".join(f"{name.lower()} {value}" for name, value in scores.items()) + ".")
    if report is not None:
        from driftbayes.report import write_gp_report

        write_gp_report(
            report, train.name, classifier, labels, probabilities, held_out=held_out, facts=scores
        )


def _cross_validate(classifier: Any, training: "Chunk", seed: int) -> tuple[Any, Any]:
    """Return the labels of the rows that can be held out, and their probabilities when they are."""
    import numpy as np

    from driftbayes.estimators.kernel_comparison import cross_predict, make_splits
    from driftbayes.models import UNLABELLED, encode_labels

    codes, classes = encode_labels(training.labels, len(training))
    if np.count_nonzero(codes != UNLABELLED) == len(classes):
        return training.labels[:0], np.empty((0, len(classes)))
    with progress("Cross-validating"):
        held_out = cross_predict(classifier, training.X, codes, make_splits(training.X, codes, _FOLDS, seed))
    return classifier.classes_[held_out.codes], held_out.probabilities


def _scores(labels: Any, probabilities: Any, classes: list[Any]) -> dict[str, str]:
    import numpy as np

    from driftbayes.models import UNLABELLED, encode_labels

    codes, _ = encode_labels(labels, len(labels), classes)
    if not (labelled := codes != UNLABELLED).any():
        return {}
    right = probabilities.argmax(axis=1) == codes
    scores = {"Accuracy": f"{right[labelled].mean():.1%}"}
    if unseen := np.count_nonzero(codes >= len(classes)):
        return scores | {"Rows of classes not trained on": f"{unseen:,}"}
    return scores | {"Log-loss": f"{-np.log(probabilities[labelled, codes[labelled]]).mean():.3f}"}
