"""Turn scalar formulas into a program for the machine.

Each value is computed as seldom as it can be: once for all steps if it depends on the parameters alone, once
for all lanes if it is the same in each, and outside the loop over rows if it is the same for every row.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from ..numerics.arrays import Array, Indices
from ..numerics.threads import LEAST_SHARED, share
from . import machine
from .linking import Line, Listing
from .operations import DRAWS, RANDOM
from .scalars import Fold, Scalar, support

type Lanes = Literal["particles", "filter", "filters"]

_NORMALS = {"particles": "Normal", "filter": "AntitheticNormal", "filters": "OwnNormal"}
_COSTS = dict.fromkeys(["Exp", "Log", "Log1p", "Sigmoid", "Normal", "Uniform"], 8) | dict.fromkeys(DRAWS, 200)
NO_KEYS, ONE_STEP = np.empty(0, np.int64), np.zeros(1, np.int64)


@dataclass(frozen=True)
class DataInputs:
    """The scalars that stand for one step's data.

    A program reads them from a vector that holds ``fixed``; then for each of ``rows``, how far on its
    first row is and the count of its rows; and then the rows.
    """

    fixed: Sequence[Scalar] = ()
    rows: Sequence[Sequence[Scalar]] = ()


class Program:
    """Computes ``outputs`` from ``parameters``, which last for many steps, ``inputs`` and ``data``.

    ``lanes`` says what they are: "particles" that share one key; the particles of one "filter", which also
    share their parameters; or "filters", each with parameters and a key of its own.
    """

    def __init__(
        self,
        parameters: Sequence[Scalar],
        inputs: Sequence[Scalar],
        data: DataInputs,
        outputs: Sequence[Scalar],
        lanes: Lanes = "particles",
    ) -> None:
        writer = _Writer(parameters, inputs, data, outputs, lanes)
        self.outputs = len(outputs)
        self.draws = any(line.operation.endswith(tuple(RANDOM)) for line in writer.step)
        self.cost = sum(_COSTS.get(line.operation, 1) for line in writer.step if line.wide) + len(inputs) + 1
        """A rough count of the arithmetic for one lane and one row."""
        # Lanes that share a key draw by their place in a block, so then the blocks must keep their width.
        self._listing = writer.assemble(keeps_width=self.draws and lanes != "filters")
        self._link()

    def _link(self) -> None:
        self._code = self._listing.link(fused=False)
        self._until_fused = self._listing.worth_fusing_after

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link()  # the addresses were another process's

    def code(self, work: int) -> Indices:
        """Return the instructions, for a caller that is about to run them on ``work`` lanes in all."""
        self._until_fused -= work
        if self._until_fused < 0:
            self._until_fused = math.inf
            self._code = self._listing.link(fused=True)
        return self._code

    def __call__(
        self,
        theta: Array,
        inputs: Array,
        values: Array,
        starts: Indices = ONE_STEP,
        keys: Indices = NO_KEYS,
        step: int = 0,
        threads: int = 1,
    ) -> Array:
        """Return the outputs, of shape (outputs, lanes); see :func:`.machine.run_lanes`."""
        lanes = inputs.shape[1]
        outputs, code = np.empty((self.outputs, lanes)), self.code(lanes * starts.size)
        given, blocks = (code, theta, inputs, outputs, values, starts, keys, step), -(-lanes // code.item(4))
        if self.cost * lanes * starts.size < LEAST_SHARED:
            machine.run_lanes(*given, 0, blocks)
        else:
            share(partial(machine.run_lanes, *given), blocks, threads, self.cost * lanes * starts.size)
        return outputs

    def each_step(self, inputs: Array, values: Array, starts: Indices, keys: Indices) -> Array:
        """Run on ``inputs`` of shape (steps, rows, lanes), each step with its own data and key."""
        outputs = np.empty((len(inputs), self.outputs, inputs.shape[2]))
        machine.run_steps(self.code(len(inputs) * inputs.shape[2]), inputs, outputs, values, starts, keys)
        return outputs

    def on_table(
        self, theta: Array, table: Array, places: Indices, values: Array, starts: Indices, steps: Indices
    ) -> None:
        """Run through ``steps`` in turn; see :func:`.machine.run_on_table`."""
        machine.run_on_table(
            self.code(steps.size * table.shape[1]), theta, table, places, values, starts, steps
        )


@dataclass(slots=True)
class _Line:
    """An instruction, whose registers are still any distinct objects."""

    operation: str
    result: Any = None
    operands: Sequence[Any] = ()
    wide: bool = False
    numbers: dict[int, int] = field(default_factory=dict)  # fields that are no register, by their column


class _Writer:
    def __init__(
        self,
        parameters: Sequence[Scalar],
        inputs: Sequence[Scalar],
        data: DataInputs,
        outputs: Sequence[Scalar],
        lanes: Lanes,
    ) -> None:
        self._counts, self._normal = (len(parameters), len(inputs), len(outputs)), _NORMALS[lanes]
        self._places = {scalar: place for place, scalar in enumerate(data.fixed)}
        self._columns = {scalar: place for row in data.rows for place, scalar in enumerate(row)}
        self._headers = {tuple(row): len(data.fixed) + 2 * place for place, row in enumerate(data.rows)}
        self._lasting = support(parameters)
        self._narrow = support([*data.fixed, *self._columns]) | (self._lasting if lanes == "filter" else 0)
        self._fixed: dict[Any, int] = {x: place for place, x in enumerate([*parameters, *inputs])}
        self.setup, self.step = list[_Line](), list[_Line]()
        self._spread: dict[Scalar, Any] = {}
        self._streams: dict[Scalar, int] = {}
        self._uses, self._needed = _needs(outputs)
        self._fused = set[Scalar]()
        for scalar in self._uses:
            if product := self._product_in(scalar):
                self._fused.add(product)

        direct: dict[Scalar, int] = {}
        for place, output in enumerate(outputs, start=len(self._fixed)):
            if self._is_wide(output) and output.operands and output.support & ~self._lasting:
                direct.setdefault(output, place)
        self._fixed |= direct
        inner = support(x for loop in self._needed for x in (*loop.row, *loop.carried))
        self._order = sorted(self._uses, key=lambda scalar: scalar.number)
        self._write([x for x in self._order if not x.support & inner], set())
        for place, output in enumerate(outputs, start=sum(self._counts[:2])):
            if direct.get(output) != place:
                self._fixed["output", place] = place
                self._section(output).append(_Line("Copy", ("output", place), [self._wide(output)], True))

    def _is_wide(self, scalar: Scalar) -> bool:
        return bool(scalar.support & ~self._narrow)

    def _section(self, scalar: Scalar) -> list[_Line]:
        return self.step if scalar.support & ~self._lasting else self.setup

    def _product_in(self, scalar: Scalar) -> Scalar | None:
        """Return the operand of a sum that is a product needed nowhere else, so that one loop can do both."""
        candidates = {"Add": scalar.operands, "Sub": scalar.operands[1:]}.get(scalar.operation, ())
        for x in candidates:
            alike = self._is_wide(x) and self._section(x) is self._section(scalar)
            if x.operation == "Mul" and self._uses[x] == 1 and alike:
                return x
        return None

    def _wide(self, scalar: Scalar) -> Any:
        """Return a register that has the value in every lane."""
        if self._is_wide(scalar):
            return scalar
        if scalar not in self._spread:
            self._spread[scalar] = object()
            self._section(scalar).append(_Line("Spread", self._spread[scalar], [scalar], True))
        return self._spread[scalar]

    def _write(self, scalars: list[Scalar], written: set[Fold]) -> None:
        for scalar in scalars:
            if scalar.operation == "Result":
                if (loop := scalar.value[0]) not in written:
                    written.add(loop)
                    self._write_loop(loop)
                self.step.append(_Line("Copy", scalar, [loop.carried[scalar.value[1]]], True))
            elif scalar not in self._fused and (line := self._line(scalar)):
                self._section(scalar).append(line)

    def _line(self, scalar: Scalar) -> _Line | None:
        operation, operands, wide = scalar.operation, _operands(scalar), self._is_wide(scalar)
        if operation == "Constant":
            return _Line(operation, scalar, numbers={2: int(scalar.value.view(np.int64))})
        if scalar in self._places:
            return _Line("Datum", scalar, numbers={2: self._places[scalar]})
        if scalar in self._columns:
            return _Line("RowDatum", scalar, numbers={2: self._columns[scalar]})
        if operation == "Input":
            return None
        numbers = {}
        if operation in RANDOM:
            numbers[4] = self._streams.setdefault(
                scalar.operands[-1], scalar.operands[-1].support.bit_length()
            )
            operation = self._normal if operation == "Normal" else operation
        elif operation == "Choice":
            operation = "Copy"
        elif product := self._product_in(scalar):
            other = operands[operands[0] is product]
            operation, operands = f"Mul{operation}", (*product.operands, other)
        return _Line(operation, scalar, [self._wide(x) if wide else x for x in operands], wide, numbers)

    def _write_loop(self, loop: Fold) -> None:
        places, inner = sorted(self._needed[loop]), support([*loop.row, *loop.carried])
        body = _within([loop.updated[place] for place in places], inner)
        for place in places:
            self.step.append(_Line("Copy", loop.carried[place], [self._wide(loop.initial[place])], True))
        top, before = len(self.step), dict(self._spread)
        self.step.append(_Line("Rows", numbers={2: self._headers[loop.row]}))
        self._write(body, set())
        changed = [place for place in places if loop.updated[place] is not loop.carried[place]]
        for place in changed:
            self.step.append(_Line("Copy", loop.carried[place], [self._wide(loop.updated[place])], True))
        self.step.append(_Line("NextRow", numbers={3: len(loop.row)}))
        self.step[top].numbers[4] = len(self.step) - 1 - top
        # With no rows the body is skipped, so what it spread is not there afterwards.
        self._spread = before | {x: r for x, r in self._spread.items() if self._section(x) is self.setup}

    def assemble(self, keeps_width: bool) -> Listing:
        """Give each value a register, which is free again after the value's last use."""
        lines = [*self.setup, *self.step]
        last_use, born, top = dict[Any, int](), dict[Any, int](), 0
        for place, line in enumerate(lines):
            born.setdefault(line.result, place)
            if line.operation == "Rows":
                top = place
            loop_end = top + lines[top].numbers[4] if lines and lines[top].operation == "Rows" else -1
            for x in (*line.operands, line.result):
                lasts = born.get(x, -1) < len(self.setup) <= place
                repeats = born.get(x, -1) < top < place <= loop_end
                last_use[x] = max(last_use.get(x, 0), len(lines) if lasts else loop_end if repeats else place)
        expiring: dict[int, list[Any]] = {}
        for x, place in last_use.items():
            if x is not None and x not in self._fixed:
                expiring.setdefault(place, []).append(x)

        registers, free, count = dict(self._fixed), list[int](), sum(self._counts)
        listed = []
        for place, line in enumerate(lines):
            if line.result is not None and line.result not in registers:
                count += not free
                registers[line.result] = free.pop() if free else count - 1
            used = [registers.get(line.result, 0), *[registers[x] for x in line.operands], 0, 0, 0][:4]
            needed_until = len(lines) if line.result in self._fixed else last_use[line.result]
            listed.append(Line(line.operation, used, line.numbers, line.wide, needed_until))
            # Only now, because a kernel of draws writes its result before it has read all its operands.
            free += [registers[x] for x in expiring.get(place, ())]
        return Listing(listed, *self._counts, count, len(self.setup), keeps_width)


def draws_anything(outputs: Sequence[Scalar]) -> bool:
    """Whether a program for these would, which is quicker to say than to write it."""
    return any(scalar.operation in RANDOM for scalar in _needs(outputs)[0])


def _operands(scalar: Scalar) -> tuple[Scalar, ...]:
    """Return those that the machine reads."""
    if scalar.operation == "Choice":
        return scalar.operands[:1]
    return scalar.operands[:-1] if scalar.operation in RANDOM else scalar.operands


def _within(scalars: list[Scalar], inner: int) -> list[Scalar]:
    seen, pending = set[Scalar](), list(scalars)
    while pending:
        if (scalar := pending.pop()).support & inner and scalar not in seen:
            seen.add(scalar)
            pending += _operands(scalar)
    return sorted(seen, key=lambda scalar: scalar.number)


def _needs(outputs: Sequence[Scalar]) -> tuple[Counter[Scalar], dict[Fold, set[int]]]:
    """Return how often each scalar is used, and which of each fold's values are."""
    uses, needed, pending = Counter[Scalar](), dict[Fold, set[int]](), list(outputs)
    carriers: dict[Scalar, tuple[Fold, int]] = {}
    while pending:
        scalar = pending.pop()
        uses[scalar] += 1
        if uses[scalar] > 1:
            continue
        pending += _operands(scalar)
        if scalar.operation == "Result" or scalar in carriers:
            loop, place = carriers.get(scalar, scalar.value)
            if loop not in needed:
                needed[loop] = set()
                carriers |= {carried: (loop, k) for k, carried in enumerate(loop.carried)}
            if place not in needed[loop]:
                needed[loop].add(place)
                pending += [loop.initial[place], loop.updated[place]]
    return uses, needed
