"""``driftbayes gp``."""

import warnings
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from . import options
from .console import count, progress, say

if TYPE_CHECKING:
    from driftbayes.tables import Chunk, Columns

_FOLDS = 3


class Inference(StrEnum):
    """The values of ``GPClassifier(inference=...)``."""

    AUTO = "auto"
    LAPLACE = "laplace"
    NUTS = "nuts"


Train = Annotated[
    Path | None,
    typer.Argument(
        metavar="TRAIN",
        help="A labelled table: CSV, TSV, .gz, Parquet, Excel, or - for standard input. "
        "With --model, the table to classify.",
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
Save = Annotated[
    Path | None, typer.Option("--save", metavar="FILE", help="Save the fitted model, for --model or db.load.")
]
Model = Annotated[
    Path | None,
    typer.Option("--model", metavar="FILE", help="Fit nothing: classify the table with this saved model."),
]


def gp(
    train: Train = None,
    predict: Predict = None,
    out: options.Out = None,
    report: options.Report = None,
    save: Save = None,
    model: Model = None,
    kernel: Kernel = "default",
    inference: InferenceChoice = Inference.AUTO,
    seed: options.Seed = 0,
    label: options.Label = "label",
    features: options.Features = None,
    ignore: options.Ignore = None,
    id: options.Id = None,
    encoding: options.Encoding = None,
    decimal: options.Decimal = None,
    missing: options.Missing = None,
    censored: options.Censored = None,
    categorical: options.Categorical = None,
) -> None:
    """Fit a Gaussian-process classifier to a table, and find its relevant features.

    Writes one line per row: its class and probabilities. A report's scores are on rows not trained on.
    """
    if model is None and train is None:
        raise typer.BadParameter("Give a labelled table to fit, or --model and a table to classify.")
    if model is not None and (train is None) == (predict is None):
        raise typer.BadParameter("With --model, give just the one table to classify.")
    if model is not None and (save or kernel != "default" or inference != Inference.AUTO):
        raise typer.BadParameter(
            "--save, --kernel and --inference are for fitting, and --model fits nothing."
        )

    import numpy as np

    from driftbayes import GPClassifier
    from driftbayes.tables import check_output, prediction_frame, read_table, with_carried, write_table

    out = None if out == Path("-") else out
    if save == Path("-"):
        raise typer.BadParameter("--save needs the name of a file.")
    check_output(out, train, predict, model)
    check_output(report, train, predict, model, out)
    check_output(save, train, predict, out, report)
    notation = options.notation(encoding, decimal, missing=missing, censored=censored)
    columns = options.columns(label, features, ignore, id=id, categorical=categorical)

    training = None
    if model is None:
        assert train is not None
        training = queries = read_table(train, columns, notation)
        if predict is not None:
            queries = read_table(predict, replace(columns, trained_on=training.features), notation)
        classifier = GPClassifier(kernel, inference=inference.value, random_state=seed)
        with progress("Fitting"):
            classifier.fit(training.frame, training.labels)
        if save is not None:
            classifier.save(save)
    else:
        classifier, predict = GPClassifier.load(model), predict or train
        assert predict is not None
        queries = read_table(predict, _as_fitted(columns, classifier), notation)

    rows = _frame(queries, classifier)
    probabilities = classifier.predict_proba(rows)
    leading = with_carried({"row": np.arange(len(queries))}, (id, queries.ids))
    write_table(prediction_frame(probabilities, classifier.classes_.tolist(), **leading), out)
    _describe(classifier)
    if predict is None:
        say("These are the training rows, so labelled ones look more certain than new rows would.")

    test = None
    if predict is not None and any(value is not None for value in queries.labels):
        baselines = _baselines(classifier, rows) if report else {}
        labels = _labels(queries, classifier)
        test = _Test(f"the labelled rows of {predict.name}", labels, probabilities, baselines)
    elif report is not None and training is not None:
        test = _cross_validate(classifier, training, seed)
    _conclude(classifier, test, report, (model or train or Path()).name)


class _Test(NamedTuple):
    """Rows that were not trained on: which they are, their labels, and each method's probabilities."""

    source: str
    labels: Any
    probabilities: Any
    baselines: dict[str, Any]


def _as_fitted(columns: "Columns", classifier: Any) -> "Columns":
    """Ask for the columns that a saved classifier was fitted on."""
    from driftbayes.estimators.inputs import encoding_of

    fitted = encoding_of(classifier)
    if fitted.names is None:
        raise ValueError(
            "The model was fitted on columns with no names, so a table's cannot be matched to them. "
            "Fit it on a DataFrame, or with this command."
        )
    names = tuple(map(str, fitted.column_names))
    return replace(columns, trained_on=names, categorical=tuple(names[at] for at in fitted.categories))


def _frame(rows: "Chunk", classifier: Any) -> Any:
    """Return the rows under the classifier's own names, which a file's header can only give as text."""
    from driftbayes.estimators.inputs import encoding_of

    return rows.frame.set_axis(list(encoding_of(classifier).names or ()), axis=1)


def _labels(rows: "Chunk", classifier: Any) -> Any:
    """Return the labels as the classifier's own, although a file gives True as text and "1" as a number."""
    import numpy as np
    import pyarrow as pa

    from driftbayes.tables.values import parse_labels

    classes = classifier.classes_.tolist()
    read = parse_labels(pa.array([str(label) for label in classes]), lambda _: False)
    own = dict(zip(read, classes, strict=True)) | {label: label for label in classes} | {None: None}
    for truth in (label for label in classes if isinstance(label, bool)):
        own |= {str(truth).lower(): truth, str(truth).upper(): truth}
    return np.array([own.get(label, label) for label in rows.labels], dtype=object)


def _describe(classifier: Any) -> None:
    import numpy as np

    from driftbayes.estimators.inputs import encoding_of

    names, members = encoding_of(classifier).column_names, classifier.members_
    kept = np.argsort(-classifier.relevance_, kind="stable")[: np.count_nonzero(classifier.relevance_)]
    leaders = ", ".join(map(str, names[kept[:8]])) + (" and others" if len(kept) > 8 else "")
    say(f"Kept {len(kept):,} of {count(len(names), 'feature')}{leaders and f': {leaders}'}.")
    if len(members) > 1:
        say(
            "Priors: " + ", ".join(f"{name} {weight:.0%}" for name, weight in members["weight"].items()) + "."
        )
    if members["rows"].notna().all():  # otherwise nothing has been cross-validated, and that takes time
        ours, majority = classifier.cv_scores_.itertuples()
        say(
            f"Cross-validated on {count(int(ours.rows), 'training row')}: accuracy {ours.accuracy:.1%}, "
            f"against {majority.accuracy:.1%} for the majority class."
        )


def _baselines(classifier: Any, rows: Any) -> dict[str, Any]:
    from driftbayes import InputWarning
    from driftbayes.estimators.baselines import baseline_probabilities

    warned_already = warnings.catch_warnings(action="ignore", category=InputWarning)
    with warned_already, progress("Fitting logistic regression"):
        return baseline_probabilities(classifier, rows)


def _cross_validate(classifier: Any, training: "Chunk", seed: int) -> _Test | None:
    """Refit on folds of the training rows, and predict every row that can be held out."""
    import numpy as np

    from driftbayes.estimators.inputs import encoding_of
    from driftbayes.estimators.kernel_comparison import cross_predict, make_splits
    from driftbayes.models import UNLABELLED, encode_labels

    codes, classes = encode_labels(training.labels, len(training))
    if np.count_nonzero(codes != UNLABELLED) == len(classes):
        return None
    encoding = encoding_of(classifier)
    X = encoding.expand(encoding.numbers(training.frame).to_numpy(dtype=np.float64))
    with progress("Cross-validating"):
        found = cross_predict(classifier, X, codes, make_splits(X, codes, _FOLDS, seed), with_baselines=True)
    source = f"the training rows, by {_FOLDS}-fold cross-validation"
    return _Test(source, classifier.classes_[found.codes], found.probabilities, found.baselines)


def _conclude(classifier: Any, test: _Test | None, report: Path | None, name: str) -> None:
    """Say the held-out scores, and write the report."""
    from driftbayes.estimators.baselines import describe_scores
    from driftbayes.models import UNLABELLED, encode_labels

    shown: dict[str, Any] = {}
    if test is not None:
        codes, _ = encode_labels(test.labels, len(test.labels), classifier.classes_.tolist())
        scores = describe_scores(codes[codes != UNLABELLED], test.probabilities[codes != UNLABELLED])
        say(
            f"On {test.source}: " + ", ".join(f"{key.lower()} {value}" for key, value in scores.items()) + "."
        )
        shown = {"labels": test.labels, "probabilities": test.probabilities, "held_out": test.source}
        shown |= {"facts": scores, "baselines": test.baselines}
    if report is not None:
        from driftbayes.report import write_gp_report

        write_gp_report(report, name, classifier, **shown)
