"""What an inner filter's particle holds of one unit, and how a step changes that, as scalar formulas.

A belief's *slots* are its numbers: a sampled state's own values, a Gaussian's moments, or regimes' chances.
Marginalising rewrites the model's step as a step on slots, which the one compiled loop then runs.
"""

import math
from collections.abc import Sequence

from ..graph.scalars import Scalar, replace
from ..state_space.equations import Equations
from ..state_space.stage import guarded, summed_over_rows
from ..state_space.structure import Unit

type Rows = dict[int, Scalar]
"""Values by their row in the model's state."""


class Belief:
    """A unit that is simply sampled. Subclasses integrate out some of its rows, and leave it the rest."""

    def __init__(self, equations: Equations, unit: Unit, marginal_rows: Sequence[Sequence[int]] = ()) -> None:
        self.equations, self.unit, self.tape = equations, unit, equations.tape
        marginal = marginal_rows or [()] * len(unit.rows)
        self.sampled = [
            [r for r in rows if r not in gone] for rows, gone in zip(unit.rows, marginal, strict=True)
        ]

    def slots(self, stage: int) -> list[Scalar]:
        """Return the inputs that stand for the belief after a stage, where the next stage reads them."""
        present = self.equations.steps[self.equations.layout(stage)].present
        return [present[row] for row in self.sampled[stage]]

    def step(self, stage: int) -> tuple[list[Scalar], Scalar]:
        """Return the slots after a stage, and the log weight, from the slots before it."""
        moved = self.moved(stage)
        terms = [self.tape.sum(term) for term in self.terms(stage, moved)]
        return [*moved.values()], guarded(
            summed_over_rows(terms, self.equations.steps[stage].data), [*moved.values()]
        )

    def noise_size(self, stage: int) -> int:
        """Return how many standard normals :meth:`draw` takes."""
        return 0

    def draw(self, stage: int, slots: Sequence[Scalar], noise: Sequence[Scalar]) -> Rows:
        """Return a draw of the unit's rows from its belief."""
        return dict(zip(self.sampled[stage], slots, strict=False))

    def draw_back(
        self,
        stage: int,
        slots: Sequence[Scalar],
        rows: Rows,
        noise: Sequence[Scalar],
        earlier_noise: Sequence[Scalar],
    ) -> tuple[Rows, Rows]:
        """Take a path one step back, from ``rows`` that were drawn at a stage whose belief was ``slots``.

        Return that stage's rows, of which those that the future ignores may be drawn afresh, and those of the
        rows before that are integrated out.
        """
        return rows | Belief.draw(self, stage, slots, ()), {}

    def read_back(self, stage: int) -> list[Scalar]:
        """Return the slots that :meth:`draw_back` reads at the next stage, even if :meth:`step` does not."""
        return []

    def moved(self, stage: int) -> Rows:
        return {row: self.equations.steps[stage].state[row] for row in self.sampled[stage]}

    def terms(self, stage: int, values: Rows) -> list[list[Scalar]]:
        """Return the unit's summands with ``values`` in place of those rows of the present state."""
        present = self.equations.steps[stage].present
        return [
            replace(term, {present[row]: x for row, x in values.items()}) for term in self.unit.terms[stage]
        ]


def uniform(normal: Scalar) -> Scalar:
    """Return a standard normal's distribution function."""
    return 0.5 * normal.tape.apply("Erfc", normal * -math.sqrt(0.5))
