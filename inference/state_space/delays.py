"""Rows that read a path at a step that their own data give, such as reports that come late."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph.interpreter import BatchedFunction


@dataclass(frozen=True, eq=False)
class Delay:
    """How far back the rows of the variable ``name`` may read."""

    name: str
    reads: tuple[str, ...]
    position: BatchedFunction  # (nothing, *reads) -> the step that each row reads
    allowed: range  # of delays; the state holds no other steps

    def check(self, data: Mapping[str, Any], step: int) -> None:
        """Raise ValueError if a row of this step reads a step that the state does not hold."""
        (positions,) = self.position(np.empty((0, 1)), *(data[name] for name in self.reads))
        first = step - self.allowed[-1]
        last = step - self.allowed[0]
        wrong = positions[(positions < max(first, 0)) | (positions > last)]
        if wrong.size:
            raise ValueError(
                f"By {list(self.reads)}, a row of {self.name!r} at step {step} reads step {wrong[0]:.0f}. "
                f"It may read steps {max(first, 0)} to {last}, as the model's own rows do. "
                "For later reports, index by path[reported - late], both pm.Data, "
                "and give the model a row that is as late, with NaN for its value."
            )
