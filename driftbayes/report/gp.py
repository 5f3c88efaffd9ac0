"""The report of ``driftbayes gp``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from driftbayes import plots

from .page import Picture, Section, write_page


def write_gp_report(
    path: Path,
    name: str,
    classifier: Any,
    labels: Any = None,
    probabilities: NDArray[np.float64] | None = None,
    *,
    held_out: str = "rows that were not trained on",
    facts: Mapping[str, str] | None = None,
) -> None:
    """Write a page on which features a ``GPClassifier`` found relevant, and how well it is calibrated.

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
    """
    relevance = classifier.relevance_
    kept = np.argsort(-relevance, kind="stable")[: np.count_nonzero(relevance)]
    names = getattr(classifier, "feature_names_in_", np.arange(len(relevance)))
    features = Section(
        "Relevant features",
        "The larger a feature's relevance, the faster the class probabilities change along it. The rest were "
        "dropped. Of several features that carry the same information, only some may be kept.",
        Picture.of(lambda: plots.plot_relevance(classifier), "The relevance of the features that were kept"),
        pd.DataFrame({"Feature": names[kept], "Relevance": [f"{value:.3g}" for value in relevance[kept]]}),
    )
    calibration = Section(
        "Calibration", "This needs labelled rows that were not trained on, and there were none."
    )
    if labels is not None and probabilities is not None and not pd.isna(labels).all():
        calibration = Section(
            "Calibration",
            f"Measured on {held_out}. On the diagonal, a stated probability is right as often as it says. "
            "Points below it are over-confident, and those above under-confident. Bars are 89% intervals.",
            Picture.of(
                lambda: plots.plot_reliability(labels, probabilities, classifier.classes_),
                "The share of correct predictions against their stated probability",
            ),
        )
    basics = {
        "Classes": str(len(classifier.classes_)),
        "Features kept": f"{len(kept):,} of {len(relevance):,}",
        "Log marginal likelihood": f"{classifier.log_marginal_likelihood_:,.1f}",
    }
    write_page(
        path,
        f"Gaussian-process classification of {name}",
        {**basics, **(facts or {})},
        [features, calibration],
    )
