"""The tracker behind ``DriftClassifier``: a beam search over Gaussian filters.

A *hypothesis* fixes the structure and the drift scales of :func:`driftbayes.models.drifting_gaussians`, and
carries an approximate Gaussian filter for the rest. In each step the leader proposes changes, every
hypothesis is weighted by its evidence, and the best few are kept. Nothing is resampled, so the weights rank
hypotheses and are not posterior probabilities. ``docs/drift-classifier.md`` lists all that the tracker does
beyond the model.

- ``constants``: every number that can be tuned, with its meaning.
- ``moments``, ``rows``, ``update``: what one hypothesis believes, and its compiled update by one batch.
- ``hypothesis``, ``proposals``, ``beam``: hypotheses, how they may change, and their weighting and pruning.
- ``initialisation``: the hypotheses that the first labelled batch supports.
- ``single``: one filter outside the beam, as the other accounts use it.
- ``tracker``: one whole step. ``features`` chooses its columns, ``view`` prepares them, and ``summary`` reads
  its results.
"""

from . import constants, features
from .beam import evolve
from .constants import MOST_COMPONENTS
from .hypothesis import Hypothesis, Pins
from .initialisation import HeldOut, first_mixture
from .rows import standard_blocks
from .single import answers, draw, fit_classes, fit_groups, shape_of, with_classes
from .summary import class_tracks, overlap
from .tracker import Diagnostics, TrackerState, advance, diagnose, novelty, probabilities, start, too_many
from .view import View

__all__ = [
    "MOST_COMPONENTS",
    "Diagnostics",
    "HeldOut",
    "Hypothesis",
    "Pins",
    "TrackerState",
    "View",
    "advance",
    "answers",
    "class_tracks",
    "constants",
    "diagnose",
    "draw",
    "evolve",
    "features",
    "first_mixture",
    "fit_classes",
    "fit_groups",
    "novelty",
    "overlap",
    "probabilities",
    "shape_of",
    "standard_blocks",
    "start",
    "too_many",
    "with_classes",
]
