"""Give a program's instructions their kernels: one each at first, and fused ones when that pays."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Indices
from .kernels import FUSIBLE, Instruction, Kernel, fused_kernel, own_kernel
from .machine import NEXT_ROW, ROWS
from .vectors import LANES

_SECOND_CACHE, _FIRST_CACHE = 2**15, 2**12  # floats that may be counted on to stay in each
_LONGEST_RUN = 1000  # instructions in one kernel, past which LLVM takes more than linear time
_MOST_FUSED = 20_000  # in a program; more code than this would not stay in the cache
_LANES_TO_REPAY = 1e6  # runs of an instruction that save as much time as fusing it takes
_OVERHEAD = 50  # instructions' worth of the time that any kernel takes to compile


class Line(NamedTuple):
    """An instruction whose registers are still numbers."""

    operation: str
    registers: list[int]  # of the result and three operands
    numbers: dict[int, int]  # fields that are no register, by their column
    is_wide: bool
    needed_until: int  # the last line that reads the result


@dataclass(eq=False)
class Listing:
    """A program's lines, of which the first ``setup`` read the parameters alone."""

    lines: list[Line]
    parameters: int
    inputs: int
    outputs: int
    registers: int
    setup: int
    keeps_width: bool
    _kernels: list[Kernel] = field(default_factory=list)  # which must outlast the code that calls them

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kernels": []}

    @property
    def worth_fusing_after(self) -> float:
        """How many lanes it runs on before the time that fusing would have saved equals what it takes."""
        count = len(self.lines) - self.setup
        return _LANES_TO_REPAY * (1 + _OVERHEAD / count) if 1 < count <= _MOST_FUSED else np.inf

    def link(self, *, fused: bool) -> Indices:
        """Return the machine's code, whose first row is its header."""
        room = _SECOND_CACHE // max(self.registers, 1)
        if fused and not self.keeps_width:  # little else is in memory then
            room = _FIRST_CACHE // (self.inputs + self.outputs)
        width = min(max(room // 16 * 16, 32), 256)
        code = [[self.parameters, self.inputs, self.outputs, self.registers, width, self.setup + 1]]
        top = 0
        for run in self._runs(fused):
            lines = tuple(self._placed(self.lines[k], width + LANES, run.stop) for k in run)
            first = lines[0]
            if first.operation == "Rows":
                address, top = ROWS, len(code)
            elif first.operation == "NextRow":
                address = NEXT_ROW
                code[top][4] = len(code) - top  # how far to jump if there are no rows
            elif len(lines) == 1:
                address = own_kernel(first.operation).address
            else:
                self._kernels.append(fused_kernel(lines))
                address = self._kernels[-1].address
            code.append([address, first.to, first.a, first.b, first.c, any(x.is_wide for x in lines)])
        return np.array(code, np.int64)

    def _runs(self, fused: bool) -> Iterator[range]:
        start = 0
        for stop in range(1, len(self.lines) + 1):
            goes_on = (
                fused
                and self.setup < stop < min(len(self.lines), start + _LONGEST_RUN)
                and self.lines[start].operation in FUSIBLE
                and self.lines[stop].operation in FUSIBLE
            )
            if not goes_on:
                yield range(start, stop)
                start = stop

    @staticmethod
    def _placed(line: Line, stride: int, run_end: int) -> Instruction:
        to, a, b, c = (line.numbers.get(k, stride * x) for k, x in enumerate(line.registers, start=1))
        return Instruction(line.operation, to, a, b, c, line.is_wide, line.needed_until >= run_end)
