"""A model's stages as scalar formulas, with some of its parameters as an input ``theta``.

The other parameters are *absorbed*: drawn at step 0 and carried along, like any other part of the state.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..graph.program import DataInputs
from ..graph.scalars import Scalar, Tape, support
from ..graph.tracing import trace
from .space import StateSpace
from .stage import Stage


@dataclass(frozen=True)
class StepEquations:
    """One stage. Each list has a scalar for every row of a state, and ``theta`` stands in its own rows."""

    before: list[Scalar]  # inputs: the last state, or nothing at step 0
    present: list[Scalar]  # inputs: the new state
    state: list[Scalar]  # the new state, from the last and fresh draws
    terms: list[Scalar]  # the log likelihood from ``present``: what has no rows, then one row of each set
    data: DataInputs


class Equations:
    """All the stages. The last repeats, so its ``present`` rows mean what its ``before`` rows do.

    Raises
    ------
    NotImplementedError
        If the compiler has no scalar form for some part of the model.
    """

    def __init__(self, space: StateSpace, absorbed: Collection[str]) -> None:
        self.space, self.absorbed, self.tape = space, set(absorbed), Tape()
        self.prior = space.prior.of(set(space.prior.names) - self.absorbed)
        self.theta = self.tape.vector(len(self.prior.rows))
        self._given = dict(zip(self.prior.rows.tolist(), self.theta, strict=True))
        self.steps: list[StepEquations] = []
        self.spare_stream = self.tape.input()
        """For a proposal's own draw. Made now, its number does not depend on what is compiled first."""
        self.statics = self._draw_absorbed()
        before: list[Scalar] = []
        for stage in space.stages:
            data, arguments = stage.data_inputs(self.tape)
            present = [self._given.get(row) or self.tape.input() for row in range(stage.width)]
            state = self._moved(stage, before or self.statics, arguments)
            if support(state) & support(x for row in data.rows for x in row):
                raise NotImplementedError("its state depends on the rows")
            terms = stage.trace_terms(self.tape, present, data, arguments)
            self.steps.append(StepEquations(before, present, state, terms, data))
            before = present

    @property
    def given(self) -> int:
        """The bits of the inputs that join no units, however many read them."""
        data = (x for step in self.steps for row in (step.data.fixed, *step.data.rows) for x in row)
        return support([*self.theta, *data])

    def _moved(self, stage: Stage, before: list[Scalar], arguments: list[Any]) -> list[Scalar]:
        return stage.trace_transition(self.tape, before, arguments)

    def _draw_absorbed(self) -> list[Scalar]:
        statics = [self._given.get(row, self.tape.zero) for row in range(self.space.prior.width)]
        for parameter in self.space.prior.of(self.absorbed).parameters:
            noise = [self.tape.draw("Normal") for _ in range(parameter.noise_size)]
            rows = parameter.rows
            statics[rows.start : rows.stop] = trace(self.tape, parameter.draw, statics, noise)[0]
        return statics

    def rows(self, stage: int) -> list[int]:
        """Return the rows of a stage's state that are not ``theta``."""
        return [row for row in range(len(self.steps[stage].present)) if row not in self._given]

    def layout(self, stage: int) -> int:
        """Return the first stage whose state is laid out as this one's is."""
        return min(stage, len(self.steps) - 2)

    def static_bits(self, rows: Collection[int]) -> int:
        """Return the bits of the inputs that stand for some static rows, at any stage."""
        return support(step.present[row] for step in self.steps for row in rows)

    def definitions(self) -> list[tuple[int, int]]:
        """Return for each row of each stage its bits, which include any twin's, and those of its formula."""
        found = []
        for stage, step in enumerate(self.steps):
            twins = [step] if stage < len(self.steps) - 2 else self.steps[-2:]
            found += [
                (support(x.present[row] for x in twins), step.state[row].support) for row in self.rows(stage)
            ]
        return found
