"""What form a scalar formula has in some of its inputs: affine, or a sum of separate terms."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .scalars import Scalar, ancestry, support


@dataclass(frozen=True)
class Affine:
    """``offset + sum(slope * variable)``, where neither the offset nor a slope depends on the variables."""

    offset: Scalar
    slopes: dict[Scalar, Scalar]


def _linear_operands(scalar: Scalar, bits: int) -> Sequence[int]:
    """Return the places of the operands in which ``scalar`` is jointly linear, if the others are known."""
    match scalar.operation:
        case "Add" | "Sub" | "Neg":
            return range(len(scalar.operands))
        case "Mul":
            return [1] if not scalar.operands[0].support & bits else [0]
        case "TrueDiv":
            return [0]
        case "Switch" | "Both":
            return range(1, len(scalar.operands))
    return []


def nonlinearities(
    scalars: Sequence[Scalar], variables: Collection[Scalar]
) -> tuple[int, list[tuple[int, int]]]:
    """Return the bits of the ``variables`` that do not enter linearly, and of each product's two sides."""
    bits, curved, products = support(variables), 0, []
    for scalar in ancestry(scalars, bits):
        if scalar in variables:
            continue
        linear = _linear_operands(scalar, bits)
        others = support(x for place, x in enumerate(scalar.operands) if place not in linear) & bits
        if others and scalar.operation == "Mul":
            products.append((scalar.operands[0].support & bits, others))
        elif scalar.operands:
            curved |= others
    return curved, products


def affine(scalars: Sequence[Scalar], variables: Collection[Scalar]) -> list[Affine]:
    """Take apart ``scalars``, which have no :func:`nonlinearities` in ``variables``."""
    bits, forms = support(variables), dict[Scalar, Affine]()

    def form(scalar: Scalar) -> Affine:
        return forms.get(scalar) or Affine(scalar, {})

    for scalar in ancestry(scalars, bits):
        tape = scalar.tape
        if scalar in variables:
            forms[scalar] = Affine(tape.zero, {scalar: tape.one})
        elif scalar.operands:
            linear, parts = _linear_operands(scalar, bits), [form(x) for x in scalar.operands]
            slopes = {}
            for variable in {key: None for part in parts for key in part.slopes}:
                given = [
                    part.slopes.get(variable, tape.zero) if place in linear else part.offset
                    for place, part in enumerate(parts)
                ]
                slopes[variable] = tape.apply(scalar.operation, *given)
            forms[scalar] = Affine(tape.apply(scalar.operation, *[part.offset for part in parts]), slopes)
    return [form(scalar) for scalar in scalars]


@dataclass(frozen=True)
class Summand:
    """``factor * body`` where ``gate`` is true, and zero elsewhere."""

    gate: Scalar
    factor: Scalar
    body: Scalar

    @property
    def value(self) -> Scalar:
        return self.gate.tape.apply("Both", self.gate, self.factor * self.body)


def summands(scalar: Scalar, bits: int) -> list[Summand]:
    """Split a log density into as many terms as can be, with gates and factors free of ``bits``."""
    tape, found = scalar.tape, []
    pending = [(tape.one, tape.one, scalar)]
    while pending:
        gate, factor, body = pending.pop()
        operation, operands = body.operation, body.operands
        free = [not operand.support & bits for operand in operands]
        if body is tape.zero:
            continue
        if not body.support & bits:
            found.append(Summand(gate, factor, body))
        elif operation in ("Add", "Sub"):
            pending += [
                (gate, factor if operation == "Add" else -factor, operands[1]),
                (gate, factor, operands[0]),
            ]
        elif operation == "Neg":
            pending.append((gate, -factor, operands[0]))
        elif operation == "Mul" and any(free):
            pending.append((gate, factor * operands[free[1]], operands[free[0]]))
        elif operation == "TrueDiv" and free[1]:
            pending.append((gate, factor / operands[1], operands[0]))
        elif operation in ("Switch", "Both") and free[0]:
            conditions = operands[0], operands[0].matches(0.0)
            pending += [
                (tape.apply("Both", gate, c), factor, x)
                for c, x in zip(conditions, operands[1:], strict=False)
            ]
        elif operation == "Switch" and operands[2].equals(-math.inf) and operands[1] is not tape.zero:
            # PyMC checks the parameters of all entries together. Each check is a term of its own.
            pending.append((gate, factor, operands[1]))
            found += [Summand(gate, factor, c.choose(0.0, -math.inf)) for c in _conjuncts(operands[0])]
        else:
            found.append(Summand(gate, factor, body))
    return found


def _conjuncts(condition: Scalar) -> list[Scalar]:
    found, pending = [], [condition]
    while pending:
        part = pending.pop()
        if part.operation == "Both":
            pending += part.operands
        else:
            found.append(part)
    return found
