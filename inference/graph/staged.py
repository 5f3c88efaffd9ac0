"""Programs with a part that runs on arrays, because it would take too many scalars to write out."""

from collections.abc import Sequence

import numpy as np

from ..numerics.arrays import Array, Indices
from .program import ONE_STEP, DataInputs, Program
from .scalars import ArrayCall, Scalar, support

_LANES = 128  # at a time, since a call's operands are many


class StagedProgram:
    """A :class:`.Program` with no draws, whose outputs read calls on arrays. No call reads another."""

    def __init__(
        self,
        parameters: Sequence[Scalar],
        inputs: Sequence[Scalar],
        data: DataInputs,
        outputs: Sequence[Scalar],
        calls: Sequence[ArrayCall],
    ) -> None:
        self._calls = [(call.function, Program(parameters, inputs, data, call.operands)) for call in calls]
        results = [x for call in calls for x in call.results]
        self._rest = Program(parameters, [*inputs, *results], data, outputs)

    def __call__(self, theta: Array, inputs: Array, values: Array, starts: Indices = ONE_STEP) -> Array:
        """Return the outputs of one step, of shape (outputs, lanes)."""
        parts = []
        for low in range(0, inputs.shape[1], _LANES):
            own_theta, own = (np.ascontiguousarray(x[:, low : low + _LANES]) for x in (theta, inputs))
            results = [call(operands(own_theta, own, values, starts)) for call, operands in self._calls]
            parts.append(self._rest(own_theta, np.concatenate([own, *results]), values, starts))
        return np.hstack(parts)

    def each_step(self, inputs: Array, values: Array, starts: Indices, keys: Indices) -> Array:
        """Run on ``inputs`` of shape (steps, rows, lanes)."""
        return np.array([self(given, given, values, starts[k : k + 1]) for k, given in enumerate(inputs)])


def program_for(
    parameters: Sequence[Scalar], inputs: Sequence[Scalar], data: DataInputs, outputs: Sequence[Scalar]
) -> Program | StagedProgram:
    """Return a program for formulas that may read the results of :meth:`.Tape.on_arrays`."""
    read = support(outputs)
    calls = [call for call in outputs[0].tape.calls if support(call.results) & read] if outputs else []
    return (
        StagedProgram(parameters, inputs, data, outputs, calls)
        if calls
        else Program(parameters, inputs, data, outputs)
    )
