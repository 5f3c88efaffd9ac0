"""Accounts of what has happened to a stream, weighed by how well each has predicted its rows and labels.

The tracker of ``mixture`` is one account: each class has moved on its own. Where its Gaussian model holds it
answers alone, and nothing here is built. Elsewhere it is one member of a *pool*.

- ``constants``: the accounts, and every number that can be tuned.
- ``memory``: the labelled rows that are kept, and the frames that say where their batches lay.
- ``boundary``: the softmax GP that is fitted to them.
- ``members``: each account's answers, and its forecast of the rows.
- ``weighing``: the scores, and the weights that follow from them.
- ``pool``: a step of all the accounts. ``follower`` decides when there is a pool, and runs the whole step.
"""

from . import constants
from .boundary import Boundary
from .follower import Follower, Report, advance, probabilities, retrack, start, votes
from .members import Alignment
from .memory import Frame, Memory
from .pool import Pool
from .weighing import Scores

__all__ = [
    "Alignment",
    "Boundary",
    "Follower",
    "Frame",
    "Memory",
    "Pool",
    "Report",
    "Scores",
    "advance",
    "constants",
    "probabilities",
    "retrack",
    "start",
    "votes",
]
