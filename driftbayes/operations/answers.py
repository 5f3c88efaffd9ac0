"""Class probabilities on their way from a feeder to the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from driftbayes.tables import Chunk


@dataclass(frozen=True)
class Answers:
    """The probabilities of some rows, each after the update on its step.

    Of the rows themselves, only what the output needs is kept, since workers send these back.
    """

    lines: NDArray[np.int64]
    ids: NDArray[np.object_] | None
    stamps: NDArray[np.object_] | None
    step: NDArray[np.float64]  # for each row; NaN where its stream failed
    probabilities: NDArray[np.float64]
    classes: list[Any]
    steps: int

    def __len__(self) -> int:
        return len(self.lines)

    @classmethod
    def of_step(cls, rows: Chunk, step: float, probabilities: Any, classes: list[Any]) -> Self:
        """Return the answers for one step's ``rows``; or with a ``step`` of NaN, for a stream that failed."""
        steps = np.full(len(rows), float(step))
        return cls(rows.lines, rows.ids, rows.stamps, steps, probabilities, classes, int(step >= 0))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Lay ``parts`` end to end. A class that one of them did not know has probability zero there."""
        classes = list(dict.fromkeys(label for part in parts for label in part.classes))
        column = {label: position for position, label in enumerate(classes)}
        step = np.concatenate([part.step for part in parts])
        probabilities, end = np.zeros((len(step), len(classes))), 0
        for part in parts:
            start, end = end, end + len(part)
            probabilities[start:end, [column[label] for label in part.classes]] = part.probabilities
        probabilities[np.isnan(step)] = np.nan
        lines = np.concatenate([part.lines for part in parts])
        carried: Any = [part.ids for part in parts], [part.stamps for part in parts]
        ids, stamps = (None if arrays[0] is None else np.concatenate(arrays) for arrays in carried)
        steps = sum(part.steps for part in parts)
        return cls(lines, ids, stamps, step, probabilities, classes, steps)
