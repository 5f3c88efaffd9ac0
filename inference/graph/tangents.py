"""Derivatives of scalar formulas, as formulas, by the chain rule taken forwards."""

import ast
from collections.abc import Sequence
from functools import cache

from .derivatives import CODES, PARTIALS
from .scalars import Scalar, Tape, ancestry

_OPERATIONS: dict[object, str] = {
    ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "TrueDiv", ast.Pow: "Pow", ast.USub: "Neg",
    ast.NotEq: "NEQ", "exp": "Exp", "log": "Log", "np.sin": "Sin", "np.cos": "Cos",
}  # fmt: skip


def tangents(scalars: Sequence[Scalar], variable: Scalar) -> list[Scalar]:
    """Return the derivative of each of ``scalars``, which hold no fold, by an input.

    Raises
    ------
    NotImplementedError
        If a derivative has no formula.
    """
    tape = variable.tape
    known = {variable: tape.one}
    for scalar in ancestry(scalars, variable.support):
        if scalar is not variable:
            known[scalar] = _tangent(scalar, [known.get(x, tape.zero) for x in scalar.operands])
    return [known.get(scalar, tape.zero) for scalar in scalars]


def _tangent(scalar: Scalar, given: list[Scalar]) -> Scalar:
    tape, operation, operands = scalar.tape, scalar.operation, scalar.operands
    match operation:
        case "Add" | "Sub" | "Neg":
            return tape.apply(operation, *given)
        case "Mul":
            return tape.dot(given, operands[::-1])
        case "Sqr":
            return 2.0 * operands[0] * given[0]
        case "Switch" | "Both":  # a branch that is switched off may be NaN, so it is not multiplied by zero
            return tape.apply(operation, operands[0], *given[1:])
    if operation not in CODES:
        raise NotImplementedError(f"{operation} has no derivative")
    names = dict(zip("abc", operands, strict=False)) | {"v": scalar}
    return tape.sum(
        _written(_parsed(partial), names, tape) * tangent
        for partial, tangent in zip(PARTIALS.get(operation, ()), given, strict=False)
        if tangent is not tape.zero
    )


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _written(node: ast.expr, names: dict[str, Scalar], tape: Tape) -> Scalar:
    """Record one of the ``PARTIALS`` on the tape."""
    operation: str | None = None
    parts: list[ast.expr] = []
    match node:
        case ast.Constant(value):
            return tape.constant(value)
        case ast.Name(name):
            return names[name]
        case ast.IfExp(test, if_true, if_false):
            operation, parts = "Switch", [test, if_true, if_false]
        case ast.Compare(left, [ast.Gt()], [right]):
            operation, parts = "LT", [right, left]
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            operation, parts = _OPERATIONS.get(type(sign)), [left, right]
        case ast.UnaryOp(sign, operand):
            operation, parts = _OPERATIONS.get(type(sign)), [operand]
        case ast.Call(function, arguments):
            operation, parts = _OPERATIONS.get(ast.unparse(function)), arguments
    if operation is None:
        raise NotImplementedError(f"{ast.unparse(node)} has no scalar form")
    return tape.apply(operation, *(_written(part, names, tape) for part in parts))
