"""Rewrite variables that span all of time as their slices at one step.

``window(x, axis, at)`` returns a graph for ``x`` cut down to one time along ``axis``, by asking the same of
``x``'s inputs. Most operations just pass the question on. A cumulative sum or a scan also asks for its own
past, a random variable answers with a fresh draw, and ``pm.Data`` answers with an input to be fed at that
step. Nothing refers to the length of the series, so the answers go on past the model's own data.
"""

from .data import misaligned, stretched
from .observed import observe_series
from .rules import apply_rule
from .unroller import At, RowsAt, Unroller

__all__ = ["At", "RowsAt", "Unroller", "apply_rule", "misaligned", "observe_series", "stretched"]
