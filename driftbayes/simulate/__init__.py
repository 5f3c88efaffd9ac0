"""Streams with known truth, and the oracle Bayes classifier that knows it."""

from .prior import from_model
from .scenarios import SCENARIOS, rotating, scenario
from .stream import SimulatedStream

__all__ = ["SCENARIOS", "SimulatedStream", "from_model", "rotating", "scenario"]
