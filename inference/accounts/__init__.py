"""Accounts of what has happened to a stream, weighed by how well each has predicted its rows and labels.

The tracker of ``mixture`` is one account: each class has moved on its own. Where its Gaussian model holds it
answers alone, and nothing here is built. Elsewhere it is one member of a *pool*.

- ``constants``: the accounts, and every number that can be tuned.
- ``memory``: the labelled rows that are kept, and the frames that say where their batches lay.
- ``boundary``: the softmax GP that is fitted to them.
- ``members``: the answers of the accounts that use it, and their forecasts of the rows.
- ``forest``, ``learners``: randomised trees, and the accounts that they and the user's classifier give.
- ``held_out``: every account's answers for rows of the first batch to which it was not fitted.
- ``weighing``: the scores, and the weights and calibration that follow from them.
- ``strangeness``: rows that are unlike the labelled ones.
- ``pool``: a step of all the accounts. ``follower`` decides when there is a pool, and runs the whole step.
"""

from . import constants
from .boundary import Boundary
from .follower import Follower, Report, advance, probabilities, retrack, start, votes, weights_of
from .learners import Classify, Fit, Learners
from .members import Reading
from .memory import Frame, Memory
from .pool import Pool
from .strangeness import NOTHING_STRANGE, Strangeness
from .weighing import Blend, Caution, Scores

__all__ = [
    "NOTHING_STRANGE",
    "Blend",
    "Boundary",
    "Caution",
    "Classify",
    "Fit",
    "Follower",
    "Frame",
    "Learners",
    "Memory",
    "Pool",
    "Reading",
    "Report",
    "Scores",
    "Strangeness",
    "advance",
    "constants",
    "probabilities",
    "retrack",
    "start",
    "votes",
    "weights_of",
]
