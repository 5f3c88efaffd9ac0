"""The filter behind ``DriftClassifier``: sequential Monte Carlo over hypotheses that carry Gaussian moments.

- ``moments``, ``rows``, ``update``: what one hypothesis believes, and its compiled update by one batch.
- ``hypothesis``, ``proposals``, ``population``: particles, how they may change, and their weighting and
  pruning.
- ``beginning``: the hypotheses that the first labelled batch supports.
- ``caution``: the fallbacks for when unlabelled rows cannot be trusted.
- ``tracker``: one whole step. ``features`` chooses its columns, ``view`` prepares them, and ``summary`` reads
  its results.
"""

from . import features
from .beginning import first_mixture
from .hypothesis import Pins
from .proposals import MOST_COMPONENTS
from .summary import class_tracks, overlap
from .tracker import (
    Diagnostics,
    Tracker,
    advance,
    novelty,
    probabilities,
    start,
    votes,
)
from .view import View

__all__ = [
    "MOST_COMPONENTS",
    "Diagnostics",
    "Pins",
    "Tracker",
    "View",
    "advance",
    "class_tracks",
    "features",
    "first_mixture",
    "novelty",
    "overlap",
    "probabilities",
    "start",
    "votes",
]
