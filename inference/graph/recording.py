"""A list of scalar instructions, recorded a whole array at a time: a Wengert list.

An instruction is an input, one of the operations in :mod:`.derivatives`, or a quadratic form::

    value = offset + Σ weight[k] value[left[k]] value[right[k]],

where a term with no right factor is linear, and a form with no terms is a constant. Equal instructions are
recorded once, so rows of data that share their predictors share their arithmetic.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from ..numerics.arrays import Array, Indices
from ..numerics.vector_math import bits_of
from .derivatives import CODES, evaluate
from .scalars import Arithmetic

FORM, INPUT = -1, -2
NONE = -1

MOST_TERMS = 12_000_000
"""In one recording, which then takes about 1 GB. Matrices as large as that are better left to BLAS."""

_EXP, _LOG, _LT, _LE, _SWITCH, _BOTH = (CODES[name] for name in ("Exp", "Log", "LT", "LE", "Switch", "Both"))
_MIXER = 0x2545F4914F6CDD1D  # odd, with no pattern in its bits

compiled = njit(cache=True, nogil=True, error_model="numpy")


class Instructions(NamedTuple):
    """Instruction ``i`` has the terms from ``start[i]`` up to ``start[i + 1]``.

    An operation's operands are the left factors of its terms. An input's offset is its number.
    """

    code: Array
    offset: Array
    start: Array
    left: Array
    right: Array
    weight: Array

    @classmethod
    def empty(cls, size: int, terms: int) -> "Instructions":
        by_instruction = np.zeros(size, np.int8), np.zeros(size), np.zeros(size + 1, np.int32)
        return cls(*by_instruction, np.zeros(terms, np.int32), np.zeros(terms, np.int32), np.zeros(terms))


class Symbols(Arithmetic):
    """An array whose entries are instructions of a recording, by their ``numbers``."""

    __array_ufunc__ = None  # so that NumPy leaves ``array * symbols`` to this class

    def __init__(self, tape: "Recording", numbers: Any) -> None:
        self.tape = tape
        self.numbers = np.asarray(numbers)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    def __getitem__(self, index: Any) -> "Symbols":
        return Symbols(self.tape, self.numbers[index])


class Recording:
    """Records arithmetic on :class:`Symbols` and numbers, with NumPy's broadcasting."""

    def __init__(self) -> None:
        self.instructions = Instructions.empty(1024, 4096)
        self.inputs = 0
        self._size = np.zeros(1, np.int64)
        self._reserve(2048, 0)
        self._one, self._minus_one = self.lift(1.0), self.lift(-1.0)

    @property
    def size(self) -> int:
        return int(self._size[0])

    def input(self, shape: tuple[int, ...]) -> Symbols:
        """Return new inputs, which are numbered in the order of their making."""
        first = self.inputs
        self.inputs += math.prod(shape)
        return self._leaves(INPUT, np.arange(first, self.inputs, dtype=float).reshape(shape))

    def lift(self, values: Any) -> Symbols:
        """Return numbers as constants, and symbols as they are."""
        return values if isinstance(values, Symbols) else self._leaves(FORM, np.asarray(values, dtype=float))

    def apply(self, operation: str, *operands: Any) -> Symbols:
        """Record one of the compiler's operations."""
        a, b = operands[0], operands[-1]
        match operation:
            case "Add":
                return self._record(FORM, a, self._one, b, self._one)
            case "Sub":
                return self._record(FORM, a, self._one, b, self._minus_one)
            case "Neg":
                return self._record(FORM, a, self._minus_one)
            case "Mul" | "Sqr":
                return self._record(FORM, a, b)
            case "TrueDiv":  # many entries share a divisor, and a division is slow
                return self._record(FORM, a, self._record(CODES["TrueDiv"], self._one, b))
            case "Pow" if not isinstance(b, Symbols) and np.all(b == 2):
                return self._record(FORM, a, a) + np.zeros(np.shape(b))
        if operation not in CODES:
            raise NotImplementedError(f"the compiler has no derivative of {operation}")
        return self._record(CODES[operation], *operands)

    def dot(self, left: Any, right: Any = 1.0) -> Symbols:
        """Return the sums of products along the last axis."""
        factors = np.broadcast_arrays(self.lift(left).numbers, self.lift(right).numbers)
        self._reserve(math.prod(factors[0].shape[:-1]), factors[0].size)
        table = np.stack(factors, axis=-1)
        return self._rows(FORM, table.reshape(*table.shape[:-2], 2 * table.shape[-2]))

    def follow(self, lines: Indices, numbers: Indices) -> None:
        """Record ``lines``: a code, a place for the result, a count, and that many places of operands.

        ``numbers`` holds the instruction at each place.
        """
        self._reserve(len(lines), 3 * len(lines))
        _record_lines(self.instructions, self._size, self._known, self._places, lines, numbers)

    def _record(self, code: int, *operands: Any) -> Symbols:
        numbers = [self.lift(operand).numbers for operand in operands]
        table = np.empty((*np.broadcast(*numbers).shape, len(numbers)), np.int64)
        for place, column in enumerate(numbers):
            table[..., place] = column
        self._reserve(table.size // len(numbers), table.size)
        return self._rows(code, table)

    def _rows(self, code: int, table: Indices) -> Symbols:
        flat = np.ascontiguousarray(table).reshape(math.prod(table.shape[:-1]), table.shape[-1])
        numbers = _record_rows(self.instructions, self._size, self._known, self._places, code, flat)
        return Symbols(self, numbers.reshape(table.shape[:-1]))

    def _leaves(self, code: int, offsets: Array) -> Symbols:
        self._reserve(offsets.size, 0)
        numbers = _record_leaves(self.instructions, self._size, self._known, code, offsets.flatten())
        return Symbols(self, numbers.reshape(offsets.shape))

    def _reserve(self, instructions: int, terms: int) -> None:
        old = self.instructions
        instructions += self.size + 1
        terms += int(old.start[self.size])
        if instructions <= len(old.code) and terms <= len(old.left):
            return
        if max(instructions, terms) > MOST_TERMS:
            raise NotImplementedError("it has too many operations to write out")
        room = max(1 << instructions.bit_length(), len(old.code))
        self.instructions = Instructions.empty(room, max(2 * terms, len(old.left)))
        for new, part in zip(self.instructions, old, strict=True):
            new[: len(part)] = part
        self._places = np.zeros(room, np.int32)
        self._known = _hash_table(self.instructions, self.size, 2 * room)


@compiled
def _place_in(known: Array, tape: Instructions, number: int) -> int:
    """Return where a hash table has an instruction equal to this one, or else where it would go."""
    first, last = tape.start[number], tape.start[number + 1]
    key = bits_of(tape.offset[number]) + tape.code[number]
    for k in range(first, last):
        key = (key ^ (key >> 29)) * _MIXER + tape.left[k] + (np.int64(tape.right[k]) << 24)
        key += bits_of(tape.weight[k])
    key = (key ^ (key >> 32)) * _MIXER
    place = (key >> 32) & (len(known) - 1)
    while known[place] != NONE:
        other = known[place]
        shift = tape.start[other] - first
        is_same = tape.code[other] == tape.code[number] and tape.start[other + 1] - last == shift
        is_same &= bits_of(tape.offset[other]) == bits_of(tape.offset[number])
        for k in range(first, last if is_same else first):
            is_same &= tape.left[k] == tape.left[k + shift] and tape.right[k] == tape.right[k + shift]
            is_same &= tape.weight[k] == tape.weight[k + shift]
        if is_same:
            break
        place = (place + 1) & (len(known) - 1)
    return place


@compiled
def _hash_table(tape: Instructions, size: int, room: int) -> Array:
    known = np.full(room, NONE, np.int32)
    for number in range(size):
        known[_place_in(known, tape, number)] = number
    return known


@compiled
def _keep(tape: Instructions, size: Indices, known: Array, code: int, offset: float, end: int) -> int:
    """Finish the next instruction, whose terms are written up to ``end``. Return it, or its earlier twin."""
    number = size[0]
    tape.code[number] = code
    tape.offset[number] = offset
    tape.start[number + 1] = end
    place = _place_in(known, tape, number)
    if known[place] == NONE:
        known[place] = number
        size[0] += 1
    return known[place]


@compiled
def _record_leaves(tape: Instructions, size: Indices, known: Array, code: int, offsets: Array) -> Indices:
    numbers = np.empty(len(offsets), np.int64)
    for row in range(len(offsets)):
        numbers[row] = _keep(tape, size, known, code, offsets[row], np.int64(tape.start[size[0]]))
    return numbers


@njit(cache=True, inline="always")
def _is_constant(tape: Instructions, number: int) -> bool:
    return tape.code[number] == FORM and tape.start[number] == tape.start[number + 1]


@compiled
def _record_rows(
    tape: Instructions, size: Indices, known: Array, places: Array, code: int, table: Indices
) -> Indices:
    """Record an instruction for each row of operands. A form's operands are the pairs that it multiplies."""
    numbers = np.empty(len(table), np.int64)
    constants, folded = np.zeros((3, 1)), np.zeros(1)
    for row in range(len(table)):
        operands = table[row]
        first = end = np.int64(tape.start[size[0]])
        kind, offset, found = code, 0.0, NONE
        if code == FORM:
            offset, end = _write_terms(tape, places, operands, first)
            if end == first + 1 and offset == 0 and tape.right[first] == NONE and tape.weight[first] == 1:
                found = tape.left[first]
        else:
            is_known = True
            for k in range(len(operands)):
                is_known &= _is_constant(tape, operands[k])
                constants[k, 0] = tape.offset[operands[k]]
                tape.left[end], tape.right[end], tape.weight[end] = operands[k], NONE, 1.0
                end += 1
            a, b = operands[0], operands[-1]
            if is_known:
                evaluate(code, np.uint64(1), constants, folded, np.uint64(0))
                kind, offset, end = FORM, folded[0], first
            elif code in (_SWITCH, _BOTH) and _is_constant(tape, a):
                found = operands[1] if tape.offset[a] != 0 else b if code == _SWITCH else a
            elif code == _LOG and tape.code[a] == _EXP:
                found = tape.left[tape.start[a]]
            elif (
                code in (_LT, _LE) and tape.code[b] == _EXP and _is_constant(tape, a) and tape.offset[a] <= 0
            ):
                kind, offset, end = FORM, 1.0, first
        numbers[row] = _keep(tape, size, known, kind, offset, end) if found == NONE else found
    return numbers


@compiled
def _record_lines(
    tape: Instructions, size: Indices, known: Array, places: Array, lines: Indices, numbers: Indices
) -> None:
    for line in lines:
        operands = numbers[line[3 : 3 + line[2]]].reshape(1, -1)
        numbers[line[1]] = _record_rows(tape, size, known, places, line[0], operands)[0]


@compiled
def _write_terms(tape: Instructions, places: Array, factors: Indices, first: int) -> tuple[float, int]:
    """Write a sum of products as the terms from ``first`` on. Return its offset, and where the terms end."""
    offset, end = 0.0, first
    for k in range(0, len(factors), 2):
        a, b = factors[k], factors[k + 1]
        if _is_constant(tape, a):
            a, b = b, a
        if _is_constant(tape, a):
            offset += tape.offset[a] * tape.offset[b]
        elif not _is_constant(tape, b):
            tape.left[end], tape.right[end], tape.weight[end] = min(a, b), max(a, b), 1.0
            end += 1
        elif first <= places[a] < end and tape.left[places[a]] == a and tape.right[places[a]] == NONE:
            tape.weight[places[a]] += tape.offset[b]
        elif tape.offset[b] != 0:
            tape.left[end], tape.right[end], tape.weight[end] = a, NONE, tape.offset[b]
            places[a] = end
            end += 1
    return offset, end
