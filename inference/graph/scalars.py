"""Symbolic scalars: arithmetic on them records a formula in place of computing a number.

Equal formulas are one object, and zeros and ones vanish as they are met. So dense matrix code, run on these,
records only the arithmetic that the matrices' patterns leave.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from .operations import FORMULAS, on_numbers

LARGEST_TAPE = 1_500_000
"""Scalars. Recording this many takes about ten seconds and 500 MB."""

LARGEST_RESERVE = 1_500_000
"""Further scalars that every run may need, for programs that are written only when they are first used."""

type Operand = Scalar | float


class Arithmetic:
    """Operators that record themselves on a ``tape``."""

    __slots__ = ()
    tape: Any

    def __add__(self, other: Any) -> Self:
        return self.tape.apply("Add", self, other)

    def __sub__(self, other: Any) -> Self:
        return self.tape.apply("Sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.tape.apply("Sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.tape.apply("Mul", self, other)

    def __truediv__(self, other: Any) -> Self:
        return self.tape.apply("TrueDiv", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.tape.apply("TrueDiv", other, self)

    def __neg__(self) -> Self:
        return self.tape.apply("Neg", self)

    __radd__, __rmul__ = __add__, __mul__

    def sqrt(self) -> Self:
        return self.tape.apply("Sqrt", self)

    def exp(self) -> Self:
        return self.tape.apply("Exp", self)

    def log(self) -> Self:
        return self.tape.apply("Log", self)

    def below(self, other: Any) -> Self:
        return self.tape.apply("LT", self, other)

    def matches(self, other: Any) -> Self:
        return self.tape.apply("EQ", self, other)

    def at_least(self, other: Any) -> Self:
        return self.tape.apply("Maximum", self, other)

    def choose(self, if_true: Any, if_false: Any) -> Self:
        return self.tape.apply("Switch", self, if_true, if_false)


class Scalar(Arithmetic):
    """One value in a formula.

    Attributes
    ----------
    operation : str
        A key of ``FORMULAS`` or ``DRAWS``, or Constant, Input, Normal, Uniform, Choice or Result.
    value
        A constant's number, or a result's fold and position in it.
    support : int
        One bit for each input on which the value depends.
    number : int
        Greater than that of every operand.
    """

    __slots__ = ("number", "operands", "operation", "support", "tape", "value")
    tape: "Tape"

    def __init__(
        self, tape: "Tape", operation: str, operands: tuple["Scalar", ...], value: Any = None
    ) -> None:
        self.tape, self.operation, self.operands, self.value = tape, operation, operands, value
        self.support = 0
        for operand in operands:
            self.support |= operand.support
        self.number = tape.size = tape.size + 1
        if tape.size > LARGEST_TAPE + tape.reserved:
            raise NotImplementedError("it has too many operations to write out")

    def equals(self, number: float) -> bool:
        """Whether this is just that constant."""
        return self.operation == "Constant" and self.value == number


@dataclass(frozen=True, eq=False)
class Fold:
    """A loop over a step's rows: ``carried`` start as ``initial``, and each row makes them ``updated``."""

    row: tuple[Scalar, ...]  # the inputs that hold one row's data
    carried: tuple[Scalar, ...]
    initial: tuple[Scalar, ...]
    updated: tuple[Scalar, ...]


@dataclass(frozen=True, eq=False)
class ArrayCall:
    """A function from an array of shape (operands, lanes) to one of shape (results, lanes)."""

    function: Callable[[Any], Any]
    operands: Sequence[Scalar]
    results: Sequence[Scalar]  # inputs, to the formulas that read them


class Tape:
    """The scalars that may be combined with each other."""

    def __init__(self) -> None:
        self.size = self.reserved = self._needed = 0
        self.inputs: list[Scalar] = []
        self.calls: list[ArrayCall] = []
        self._known: dict[Any, Scalar] = {}
        self.zero, self.one = self.constant(0.0), self.constant(1.0)

    def reserve(self, needed: int, possible: int) -> bool:
        """Make room for scalars that may be recorded later, unless too many of them are sure to be."""
        self._needed += needed
        self.reserved += possible
        return self._needed <= LARGEST_RESERVE

    def constant(self, number: Any) -> Scalar:
        key = float(number) if number == number else "nan"
        if key not in self._known:
            self._known[key] = Scalar(self, "Constant", (), np.float64(number))
        return self._known[key]

    def input(self) -> Scalar:
        scalar = Scalar(self, "Input", ())
        scalar.support = 1 << len(self.inputs)
        self.inputs.append(scalar)
        return scalar

    def vector(self, size: int) -> list[Scalar]:
        return [self.input() for _ in range(size)]

    def draw(self, operation: str, *parameters: Operand) -> Scalar:
        """Return a fresh random value. Its last operand is an input that stands for its own stream."""
        return self.apply(operation, *parameters, self.input())

    def on_arrays(
        self, function: Callable[[Any], Any], operands: Sequence[Scalar], count: int
    ) -> list[Scalar]:
        """Return the ``count`` results of an :class:`ArrayCall`, which only a staged program can run."""
        self.calls.append(ArrayCall(function, operands, self.vector(count)))
        return list(self.calls[-1].results)

    def sum(self, terms: Iterable[Scalar]) -> Scalar:
        return reduce(Scalar.__add__, terms, self.zero)

    def dot(self, left: Iterable[Scalar], right: Iterable[Scalar]) -> Scalar:
        zero = self.zero
        return self.sum(a * b for a, b in zip(left, right, strict=True) if a is not zero and b is not zero)

    def choice(self, masses: Sequence[Scalar], uniform: Scalar) -> Scalar:
        """Return the position that ``uniform`` picks among ``masses``, which need not sum to one."""
        point, passed, position = uniform * self.sum(masses), self.zero, self.zero
        for mass in masses[:-1]:
            passed += mass
            position += passed.below(point)
        return position

    def apply(self, operation: str, *given: Operand) -> Scalar:
        operands = tuple([x if type(x) is Scalar else self.constant(x) for x in given])
        if operation in ("Add", "Mul") and operands[0].number > operands[1].number:
            operands = operands[::-1]
        key = (operation, *operands)
        found = self._known.get(key)
        if found is None:
            found = self._simplified(operation, operands) or Scalar(self, operation, operands)
            self._known[key] = found
        return found

    def fold(
        self,
        row: Sequence[Scalar],
        initial: Sequence[Scalar],
        body: Callable[[list[Scalar]], Sequence[Scalar]],
    ) -> list[Scalar]:
        """Return what ``initial`` becomes when ``body``, which may read ``row``, is applied for each row."""
        carried = self.vector(len(initial))
        loop = Fold(tuple(row), tuple(carried), tuple(initial), tuple(body(carried)))
        outside = (support(initial) | support(loop.updated)) & ~(support(carried) | support(row))
        outside |= self.input().support  # which no section of a program can take for fixed
        results = [Scalar(self, "Result", (), (loop, place)) for place in range(len(initial))]
        for result in results:
            result.support = outside
        return results

    def _simplified(self, operation: str, operands: tuple[Scalar, ...]) -> Scalar | None:
        a, b = operands[0], operands[-1]
        if not (a.support or b.support or operands[len(operands) // 2].support) and operation in FORMULAS:
            with np.errstate(all="ignore"):
                return self.constant(on_numbers(operation)(*(operand.value for operand in operands)))
        match operation:
            case "Add" | "Mul":
                for x, y in (a, b), (b, a):
                    if x is (self.zero if operation == "Add" else self.one):
                        return y
                    if operation == "Add" and x.operation == "Neg":
                        return y - x.operands[0]
                    if operation == "Mul" and (x is self.zero or x.equals(-1)):
                        return x if x is self.zero else -y
                    if operation == "Mul" and not x.support and (scaled := _scaled(y)):
                        return (x * scaled[0]) * scaled[1]
                if operation == "Mul" and a.operation == b.operation == "Exp":
                    return (a.operands[0] + b.operands[0]).exp()
                if operation == "Mul" and a is b:
                    return self.apply("Sqr", a)
            case "Sub" if b is self.zero or a is self.zero:
                return a if b is self.zero else -b
            case "Sub" if b.operation == "Neg":
                return a + b.operands[0]
            case "Neg" if a.operation == "Neg":
                return a.operands[0]
            case "Neg" if scaled := _scaled(a):
                return -scaled[0] * scaled[1]
            case "Sqr" if a.operation == "Exp":
                return (2.0 * a.operands[0]).exp()
            case "Log" if a.operation == "Mul" and (
                powers := [x for x in a.operands if x.operation == "Exp"]
            ):
                return powers[0].operands[0] + a.operands[a.operands[0] is powers[0]].log()
            case "LT" | "LE" if self.zero in operands and "Neg" in (a.operation, b.operation):
                return self.apply(operation, -b, -a)
            case "TrueDiv" if b.operation == "Constant" and abs(math.frexp(b.value)[0]) == 0.5:
                return a * (1 / b.value)  # which for a power of 2 is exact
            case "TrueDiv" if a is self.zero or b is self.one:
                return a
            case "TrueDiv" if b.operation == "Exp":
                return a * (-b.operands[0]).exp()
            case "Log" if a.operation == "Exp":
                return a.operands[0]
            case "Sqrt" if a.operation == "Exp":
                return (0.5 * a.operands[0]).exp()
            case "Abs" if a.operation in ("Exp", "Sqr", "Abs"):
                return a
            case "Pow" if not b.support:
                return self._power(a, b.value)
            case "LT" | "LE" if a is self.zero and b.operation == "Exp":
                return self.one
            case "LT" | "LE" | "EQ" if b is self.zero and a.operation == "Exp":
                return self.zero
            case "Switch" if not a.support or operands[1] is b:
                return b if a is self.zero else operands[1]
            case "Both" if not a.support or b is self.zero:
                return self.zero if a is self.zero else b
            case "Both" if b is self.one and a.operation in ("LT", "LE", "EQ", "NEQ"):
                return a
        return None

    def _power(self, base: Scalar, power: float) -> Scalar | None:
        if base.operation == "Exp":
            return (base.operands[0] * power).exp()
        if not (math.isfinite(power) and 2 * power % 1 == 0 and abs(power) <= 8):
            return None
        whole = reduce(Scalar.__mul__, [base] * int(abs(power)), self.one)
        result = whole * base.sqrt() if power % 1 else whole
        return result if power >= 0 else 1.0 / result


def _scaled(scalar: Scalar) -> tuple[Scalar, Scalar] | None:
    """Return the constant and the rest, if ``scalar`` is such a product."""
    if scalar.operation == "Neg":
        return scalar.tape.constant(-1.0), scalar.operands[0]
    if scalar.operation == "Mul" and not all(x.support for x in scalar.operands):
        return min(scalar.operands, key=lambda x: x.support), max(scalar.operands, key=lambda x: x.support)
    return None


def support(scalars: Iterable[Scalar]) -> int:
    """Return the bits of all the inputs on which any of ``scalars`` depends."""
    return reduce(int.__or__, (scalar.support for scalar in scalars), 0)


def ancestry(scalars: Iterable[Scalar], within: int = -1) -> list[Scalar]:
    """Return ``scalars`` and all that they are made of, operands first, if their support meets ``within``."""
    seen, pending = set[Scalar](), list(scalars)
    while pending:
        scalar = pending.pop()
        if scalar.support & within and scalar not in seen:
            seen.add(scalar)
            pending += scalar.operands
    return sorted(seen, key=lambda scalar: scalar.number)


def replace(scalars: Sequence[Scalar], replacements: Mapping[Scalar, Scalar]) -> list[Scalar]:
    """Return ``scalars``, which hold no fold, with some of what they are made of replaced."""
    done = dict(replacements)
    for scalar in ancestry(scalars, support(replacements)):
        if scalar not in done and not done.keys().isdisjoint(scalar.operands):
            done[scalar] = scalar.tape.apply(scalar.operation, *[done.get(x, x) for x in scalar.operands])
    return [done.get(scalar, scalar) for scalar in scalars]
