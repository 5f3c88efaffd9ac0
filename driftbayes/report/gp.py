"""The report of ``driftbayes gp``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from driftbayes import plots
from driftbayes.estimators.baselines import describe_scores
from driftbayes.estimators.inputs import encoding_of
from driftbayes.models import UNLABELLED, encode_labels

from .page import Picture, Section, write_page

_MOST_LISTED = 200
_SUITS = {
    "sparse": "A few strong features",
    "dense": "Many weak features",
    "ranked": "A few strong features, skewed or with a rough boundary",
    "whitened": "Signal in directions of small variance",
}


def write_gp_report(
    path: Path,
    name: str,
    classifier: Any,
    labels: Any = None,
    probabilities: NDArray[np.float64] | None = None,
    *,
    held_out: str = "rows that were not trained on",
    facts: Mapping[str, str] | None = None,
    baselines: Mapping[str, NDArray[np.float64]] | None = None,
) -> None:
    """Write a page on how well a ``GPClassifier`` predicts, and which features it found relevant.

    Parameters
    ----------
    path : Path
    name : str
        The training table's name, for the title.
    classifier : GPClassifier
    labels, probabilities : arrays of shapes (rows,) and (rows, classes), optional
        For rows that were not trained on. Rows without a label are skipped.
    held_out : str
        Says which rows those are.
    facts : mapping, optional
        More figures for the top of the page.
    baselines : mapping from titles to arrays of shape (rows, classes), optional
        Other methods' probabilities for the same rows.
    """
    scores = [Section("Scores", "These need labelled rows that were not trained on, and there were none.")]
    if labels is not None and probabilities is not None and not pd.isna(labels).all():
        codes, classes = encode_labels(labels, len(labels), classifier.classes_.tolist())
        rows = codes != UNLABELLED
        methods = {"Gaussian process": probabilities, **(baselines or {})}
        scores = [
            _comparison(codes[rows], {title: found[rows] for title, found in methods.items()}, held_out),
            _confusion(codes[rows], probabilities[rows], classes),
            Section(
                "Calibration",
                "On the diagonal, a stated probability is right as often as it says. Points below it are "
                "over-confident, and those above under-confident. Bars are 89% intervals.",
                Picture.of(
                    lambda: plots.plot_reliability(labels, probabilities, classifier.classes_),
                    "The share of correct predictions against their stated probability",
                ),
            ),
        ]
    basics = {
        "Classes": str(len(classifier.classes_)),
        "Features kept": f"{np.count_nonzero(classifier.relevance_):,} of {classifier.n_features_in_:,}",
        "Log marginal likelihood": f"{classifier.log_marginal_likelihood_:,.1f}",
    }
    write_page(
        path,
        f"Gaussian-process classification of {name}",
        {**basics, **(facts or {})},
        [*scores, _features(classifier), *_members(classifier.members_)],
    )


def _comparison(codes: NDArray[np.int64], methods: dict[str, NDArray[np.float64]], held_out: str) -> Section:
    return Section(
        "Scores",
        f"Measured on {held_out}: {len(codes):,} rows. Lower log-loss is better. Balanced accuracy is the "
        "mean of each class's own accuracy, so always naming the commonest class does not raise it.",
        table=pd.DataFrame(
            [{"Method": title} | describe_scores(codes, found) for title, found in methods.items()]
        ),
    )


def _confusion(codes: NDArray[np.int64], probabilities: NDArray[np.float64], classes: list[Any]) -> Section:
    counts = np.zeros((len(classes), probabilities.shape[1]), dtype=np.int64)
    np.add.at(counts, (codes, probabilities.argmax(axis=1)), 1)
    rows = [
        [
            label,
            *(f"{count:,}" for count in counts[code]),
            f"{counts[code, code : code + 1].sum() / total:.1%}",
        ]
        for code, (label, total) in enumerate(zip(classes, counts.sum(axis=1), strict=True))
        if total
    ]
    columns = ["True class", *map(str, classes[: counts.shape[1]]), "Right"]
    return Section(
        "Confusion matrix",
        "How many rows of each true class were predicted as the class at the head of each column.",
        table=pd.DataFrame(rows, columns=columns),
    )


def _features(classifier: Any) -> Section:
    relevance, names = classifier.relevance_, encoding_of(classifier).column_names
    n_kept = np.count_nonzero(relevance)
    kept = np.argsort(-relevance, kind="stable")[: min(n_kept, _MOST_LISTED)]
    return Section(
        "Relevant features",
        "The larger a feature's relevance, the faster the class probabilities change along it. "
        + (f"The table lists the first {_MOST_LISTED}. " if n_kept > _MOST_LISTED else "")
        + ("The rest were dropped. " if len(kept) == n_kept < len(relevance) else "")
        + "Of several features that carry the same information, only some may stand out.",
        Picture.of(lambda: plots.plot_relevance(classifier), "The relevance of the features that were kept"),
        pd.DataFrame({"Feature": names[kept], "Relevance": [f"{value:.3g}" for value in relevance[kept]]}),
    )


def _members(members: pd.DataFrame) -> list[Section]:
    if len(members) == 1:
        return []
    rows = [
        [name, _SUITS.get(name, ""), f"{weight:.0%}", f"{accuracy:.1%}", f"{loss:.3f}", f"{count:,.0f}"]
        for name, weight, _, accuracy, loss, count in members.itertuples()
    ]
    return [
        Section(
            "Priors",
            "Each was cross-validated on the training rows. Those that were clearly worse have no weight.",
            table=pd.DataFrame(rows, columns=["Prior", "Suits", "Weight", "Accuracy", "Log-loss", "Rows"]),
        )
    ]
