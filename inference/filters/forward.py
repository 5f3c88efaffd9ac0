"""The forward algorithm: a belief that holds the chance of each of a finite chain's regimes."""

import math
from collections.abc import Sequence
from functools import reduce

from ..graph.scalars import Scalar
from ..state_space.equations import Equations
from ..state_space.stage import guarded, summed_over_rows
from ..state_space.structure import Unit
from .beliefs import Belief, Rows, uniform


class RegimeBelief(Belief):
    def __init__(self, equations: Equations, unit: Unit) -> None:
        assert unit.chain is not None
        super().__init__(equations, unit, unit.chain.rows)
        self._chain = unit.chain
        self._chances = [self.tape.vector(len(regimes)) for regimes in unit.chain.regimes[:-1]]

    def slots(self, stage: int) -> list[Scalar]:
        return [*super().slots(stage), *self._chances[self.equations.layout(stage)]]

    def step(self, stage: int) -> tuple[list[Scalar], Scalar]:
        tape, moved, data = self.tape, self.moved(stage), self.equations.steps[stage].data
        predicted = [tape.sum(column) for column in self._joint(stage)]
        heights = []
        for regime, chance in zip(self._chain.regimes[stage], predicted, strict=True):
            values = moved | dict(zip(self._chain.rows[stage], map(tape.constant, regime), strict=True))
            height = summed_over_rows([tape.sum(term) for term in self.terms(stage, values)], data)
            heights.append(
                tape.apply("Both", tape.zero.below(chance), height.matches(height)).choose(height, -math.inf)
            )
        top = reduce(Scalar.at_least, heights)
        masses = [chance * (height - top).exp() for chance, height in zip(predicted, heights, strict=True)]
        total = tape.sum(masses)
        return [*moved.values(), *(mass / total for mass in masses)], guarded(
            top + total.log(), [*moved.values()]
        )

    def noise_size(self, stage: int) -> int:
        return 1

    def draw(self, stage: int, slots: Sequence[Scalar], noise: Sequence[Scalar]) -> Rows:
        return super().draw(stage, slots, ()) | self._pick(stage, slots[len(self.sampled[stage]) :], noise[0])

    def draw_back(
        self,
        stage: int,
        slots: Sequence[Scalar],
        rows: Rows,
        noise: Sequence[Scalar],
        earlier_noise: Sequence[Scalar],
    ) -> tuple[Rows, Rows]:
        rows, earlier = super().draw_back(stage, slots, rows, noise, earlier_noise)
        if not stage:
            return rows, earlier
        tape, reached = self.tape, []
        for regime in self._chain.regimes[stage]:
            matches = [rows[row].matches(x) for row, x in zip(self._chain.rows[stage], regime, strict=True)]
            reached.append(reduce(Scalar.__mul__, matches, tape.one))
        masses = [tape.dot(reached, line) for line in zip(*self._joint(stage), strict=True)]
        return rows, earlier | self._pick(stage - 1, masses, earlier_noise[0])

    def _joint(self, stage: int) -> list[list[Scalar]]:
        """Return the chance of each later regime and each earlier one, before the step's data."""
        chain, zero = self._chain, self.tape.zero
        earlier = (
            list(zip(chain.regimes[stage - 1], self._chances[stage - 1], strict=True))
            if stage
            else [((), self.tape.one)]
        )
        return [
            [chance * chain.moves[stage].get((start, end), zero) for start, chance in earlier]
            for end in chain.regimes[stage]
        ]

    def _pick(self, stage: int, masses: Sequence[Scalar], normal: Scalar) -> Rows:
        position, regimes = self.tape.choice(masses, uniform(normal)), self._chain.regimes[stage]
        return {
            row: self.tape.sum(position.matches(k) * regime[place] for k, regime in enumerate(regimes))
            for place, row in enumerate(self._chain.rows[stage])
        }
