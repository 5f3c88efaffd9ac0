"""Copy one step's formulas into a recording, for step after step, so that a whole filter has a gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array, Indices
from .derivatives import CODES
from .program import DataInputs
from .recording import FORM, Recording, Symbols
from .scalars import Fold, Scalar, ancestry, support

_ONE, _MINUS_ONE, _MINUS_INFINITY = range(3)  # the first places

type _Line = tuple[int, ...]
"""A code, the place of the result, the count of operands, and their places."""


class _Loop(NamedTuple):
    table: int  # which set of rows
    carried: Indices
    initial: Indices
    updated: Indices
    results: Indices
    body: "list[Indices | _Loop]"


class Replay:
    """Records ``outputs`` as functions of ``inputs``, with one step's ``data`` as constants.

    Raises
    ------
    NotImplementedError
        If the formulas draw random numbers.
    """

    def __init__(self, inputs: Sequence[Scalar], data: DataInputs, outputs: Sequence[Scalar]) -> None:
        self._constants, self._data = {_ONE: 1.0, _MINUS_ONE: -1.0, _MINUS_INFINITY: -np.inf}, data
        self._size = len(self._constants)
        places = {x: self._new() for x in (*inputs, *data.fixed, *(x for row in data.rows for x in row))}
        self._inputs, self._fixed = _at(places, inputs), _at(places, data.fixed)
        self._rows = [_at(places, row) for row in data.rows]
        self._script = self._write(outputs, places)
        self._outputs = _at(places, outputs)

    def __call__(self, tape: Recording, inputs: Symbols, segment: Array) -> Symbols:
        numbers, data = np.zeros(self._size, np.int64), tape.lift(segment).numbers
        numbers[list(self._constants)] = tape.lift(list(self._constants.values())).numbers
        numbers[self._inputs], numbers[self._fixed] = inputs.numbers, data[: len(self._fixed)]
        tables = []
        for place, row in enumerate(self._rows):
            at = len(self._fixed) + 2 * place
            start, count = at + int(segment[at]), int(segment[at + 1])
            tables.append(data[start : start + count * len(row)].reshape(count, len(row)))
        self._perform(self._script, tape, numbers, tables)
        return Symbols(tape, numbers[self._outputs])

    def _perform(
        self, script: list[Indices | _Loop], tape: Recording, numbers: Indices, tables: list[Indices]
    ) -> None:
        for part in script:
            if not isinstance(part, _Loop):
                tape.follow(part, numbers)
                continue
            numbers[part.carried] = numbers[part.initial]
            for row in tables[part.table]:
                numbers[self._rows[part.table]] = row
                self._perform(part.body, tape, numbers, tables)
                numbers[part.carried] = numbers[part.updated]
            numbers[part.results] = numbers[part.carried]

    def _new(self) -> int:
        self._size += 1
        return self._size - 1

    def _write(self, outputs: Sequence[Scalar], places: dict[Scalar, int]) -> list[Indices | _Loop]:
        script: list[Indices | _Loop] = []
        lines, loops = list[_Line](), dict[Fold, _Loop]()

        def flush() -> None:
            script.append(_scheduled(lines))
            lines.clear()

        for scalar in ancestry(outputs) + [x for x in outputs if not x.support]:
            for x in (*(x for x in scalar.operands if not x.support), scalar):
                if x in places:
                    continue
                if x.operation == "Constant":
                    self._constants[places.setdefault(x, self._new())] = float(x.value)
                elif x.operation == "Result":
                    fold, position = x.value
                    if fold not in loops:
                        flush()
                        loops[fold] = self._loop(fold, places, script)
                    places[x] = int(loops[fold].results[position])
                else:
                    places[x] = self._operation(x.operation, [places[y] for y in x.operands], lines)
        flush()
        return script

    def _loop(self, fold: Fold, places: dict[Scalar, int], script: list[Indices | _Loop]) -> _Loop:
        varying = support(fold.row) | support(fold.carried)
        outside = [x for x in ancestry(fold.updated) if not x.support & varying]
        script += self._write([*fold.initial, *outside], places)
        inside = places | {x: self._new() for x in fold.carried}
        body = self._write(fold.updated, inside)
        table = next(k for k, row in enumerate(self._data.rows) if tuple(row) == fold.row)
        carried, initial, updated = (_at(inside, part) for part in (fold.carried, fold.initial, fold.updated))
        results = np.array([self._new() for _ in fold.carried], np.int64)
        script.append(loop := _Loop(table, carried, initial, updated, results, body))
        return loop

    def _operation(self, name: str, operands: list[int], lines: list[_Line]) -> int:
        def line(code: int, *given: int) -> int:
            lines.append((code, self._new(), len(given), *given))
            return lines[-1][1]

        if name not in (*CODES, "Add", "Sub", "Neg", "Mul", "Sqr", "UnlessNaN"):
            raise NotImplementedError(f"the compiler has no derivative of {name}")
        a, b = operands[0], operands[-1]
        match name:
            case "Add" | "Sub":
                return line(FORM, a, _ONE, b, _ONE if name == "Add" else _MINUS_ONE)
            case "Neg" | "Mul" | "Sqr":
                return line(FORM, a, _MINUS_ONE if name == "Neg" else b)
            case "TrueDiv":
                return line(FORM, a, line(CODES[name], _ONE, b))
            case "UnlessNaN":
                return line(CODES["Switch"], line(CODES["EQ"], a, a), b, _MINUS_INFINITY)
        return line(CODES[name], *operands)


def _scheduled(lines: list[_Line]) -> Indices:
    """Put like operations together where none reads another, since the sweeps do those as one vector."""
    depths: dict[int, int] = {}
    for code, place, _, *operands in lines:
        depths[place] = max(depths.get(operand, 0) for operand in operands) + (code != FORM)
    ordered = sorted(lines, key=lambda line: (depths[line[1]], line[0] == FORM, line[0]))
    return np.array([(*line, *[0] * (7 - len(line))) for line in ordered], np.int64).reshape(-1, 7)


def _at(places: dict[Scalar, int], scalars: Sequence[Scalar]) -> Indices:
    return np.array([places[x] for x in scalars], np.int64)
