"""Scalar Python, read as arithmetic on SIMD vectors.

The compiler's formulas and the functions that they call are written once, for one float. Given a
:class:`Vector` in place of a float, :func:`vectorised` code builds an expression, which LLVM can then be
given. No step of that may reorder or approximate, so an operation gives the same bits in any kernel.
"""

import ast
import inspect
import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import is_jitted

LANES = 8

FLOATS = ir.VectorType(ir.DoubleType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(64), LANES)
_TYPES = {"float": FLOATS, "int": INTEGERS, "unsigned": INTEGERS}


class Vector:
    """One value of an expression: ``write(builder, *operands)``, or a leaf if there is no ``write``.

    ``kind`` is "float", "int", "unsigned" or "truth".
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave their arithmetic with it to this class

    def __init__(self, kind: str, write: Callable[..., Any] | None = None, *operands: "Vector") -> None:
        self.kind = kind
        self.write = write
        self.operands = operands

    def emit(self, builder: ir.IRBuilder, known: dict[int, Any]) -> Any:
        """Write the instructions. ``known`` has the leaves' values by their ``id``, and gains others."""
        if id(self) not in known:
            assert self.write is not None
            known[id(self)] = self.write(builder, *(x.emit(builder, known) for x in self.operands))
        return known[id(self)]

    def __add__(self, other: Any) -> "Vector":
        a, b = _alike(self, other)
        if a.kind != "float":
            return Vector(a.kind, ir.IRBuilder.add, a, b)
        for product, rest in (a, b), (b, a):
            if product.write is ir.IRBuilder.fmul:
                return _intrinsic("fmuladd", *product.operands, rest)
        return Vector("float", ir.IRBuilder.fadd, a, b)

    def __sub__(self, other: Any) -> "Vector":
        a, b = _alike(self, other)
        if a.kind != "float":
            return Vector(a.kind, ir.IRBuilder.sub, a, b)
        if b.write is ir.IRBuilder.fmul:
            return _intrinsic("fmuladd", -b.operands[0], b.operands[1], a)
        return Vector("float", ir.IRBuilder.fsub, a, b)

    def __rsub__(self, other: Any) -> "Vector":
        return operator.sub(*_alike(other, self))

    def __mul__(self, other: Any) -> "Vector":
        a, b = _alike(self, other)
        return Vector(a.kind, ir.IRBuilder.fmul if a.kind == "float" else ir.IRBuilder.mul, a, b)

    def __truediv__(self, other: Any) -> "Vector":
        return Vector("float", ir.IRBuilder.fdiv, *_alike(self, other))

    def __rtruediv__(self, other: Any) -> "Vector":
        return Vector("float", ir.IRBuilder.fdiv, *_alike(other, self))

    def __neg__(self) -> "Vector":
        return Vector("float", ir.IRBuilder.fneg, self)

    def __abs__(self) -> "Vector":
        return _intrinsic("fabs", self)

    def __and__(self, other: Any) -> "Vector":
        return Vector(self.kind, ir.IRBuilder.and_, *_alike(self, other))

    def __or__(self, other: Any) -> "Vector":
        return Vector(self.kind, ir.IRBuilder.or_, *_alike(self, other))

    def __xor__(self, other: Any) -> "Vector":
        return Vector(self.kind, ir.IRBuilder.xor, *_alike(self, other))

    def __lshift__(self, other: Any) -> "Vector":
        return Vector(self.kind, ir.IRBuilder.shl, *_alike(self, other))

    def __rshift__(self, other: Any) -> "Vector":
        shift = ir.IRBuilder.lshr if self.kind == "unsigned" else ir.IRBuilder.ashr
        return Vector(self.kind, shift, *_alike(self, other))

    __radd__ = __add__
    __rmul__ = __mul__


def _constant(kind: str, number: Any) -> Vector:
    value = float(number) if kind == "float" else (int(number) + 2**63) % 2**64 - 2**63
    return Vector(kind, lambda _: _repeated(kind, value.hex() if kind == "float" else value))  # type: ignore[union-attr]


@cache
def _repeated(kind: str, value: Any) -> ir.Constant:
    """Floats come as text, in which the two zeros differ."""
    return ir.Constant(_TYPES[kind], [float.fromhex(value) if kind == "float" else value] * LANES)


def _alike(*given: Any) -> list[Vector]:
    """Make vectors of plain numbers, of the kind of the vectors beside them, or else of floats."""
    kind = next((x.kind for x in given if isinstance(x, Vector)), "float")
    return [x if isinstance(x, Vector) else _constant(kind, x) for x in given]


def _intrinsic(name: str, *operands: Vector) -> Vector:
    def call(builder: ir.IRBuilder, *values: Any) -> Any:
        whole_name = f"llvm.{name}.v{LANES}f64"
        signature = ir.FunctionType(FLOATS, [FLOATS] * len(values))
        function = builder.module.globals.get(whole_name) or ir.Function(
            builder.module, signature, whole_name
        )
        return builder.call(function, values)

    return Vector("float", call, *operands)


def _compare(sign: str, left: Any, right: Any) -> Vector:
    def write(builder: ir.IRBuilder, a: Any, b: Any) -> Any:
        if a.type != FLOATS:
            return builder.icmp_signed(sign, a, b)
        return builder.fcmp_unordered(sign, a, b) if sign == "!=" else builder.fcmp_ordered(sign, a, b)

    return Vector("truth", write, *_alike(left, right))


def _select(test: Vector, if_true: Any, if_false: Any) -> Vector:
    a, b = _alike(if_true, if_false)
    return Vector(
        a.kind, ir.IRBuilder.select, test if test.kind == "truth" else _compare("!=", test, 0), a, b
    )


def _same_bits(kind: str) -> Callable[[Any], Vector]:
    def cast(x: Any) -> Vector:
        if not isinstance(x, Vector):
            return _constant(kind, np.float64(x).view(np.int64) if isinstance(x, float) else x)
        return Vector(kind, lambda builder, value: builder.bitcast(value, _TYPES[kind]), x)

    return cast


_CALLS: dict[str, Callable[..., Vector]] = {
    "math.sqrt": lambda x: _intrinsic("sqrt", x),
    "np.sqrt": lambda x: _intrinsic("sqrt", x),
    "np.floor": lambda x: _intrinsic("floor", x),
    "np.trunc": lambda x: _intrinsic("trunc", x),
    "np.rint": lambda x: _intrinsic("rint", x),
    "np.uint64": _same_bits("unsigned"),
    "bits_of": _same_bits("int"),
    "float_of": _same_bits("float"),
}
_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_HELPERS = {"np": np, "math": math, "_calls": _CALLS, "_compare": _compare, "_select": _select}


class _WithoutBranches(ast.NodeTransformer):
    """Rewrites what Python does not let a class overload."""

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return ast.Call(ast.Name("_select"), [*map(self.visit, (node.test, node.body, node.orelse))], [])

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        sides = [self.visit(x) for x in (node.left, *node.comparators)]
        tests: list[ast.expr] = [
            ast.Call(ast.Name("_compare"), [ast.Constant(_SIGNS[type(sign)]), *sides[k : k + 2]], [])
            for k, sign in enumerate(node.ops)
        ]
        return reduce(lambda a, b: ast.BinOp(a, ast.BitAnd(), b), tests)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        sign = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda a, b: ast.BinOp(a, sign, b), map(self.visit, node.values))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if (name := ast.unparse(node.func)) in _CALLS:
            node.func = ast.Subscript(ast.Name("_calls"), ast.Constant(name))
        return node


def vectorised(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    """Return the function that ``source`` defines, for vectors. ``names`` has what it reads and calls."""
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    read = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)} & names.keys()
    namespace = {name: _of_compiled(names[name]) if is_jitted(names[name]) else names[name] for name in read}
    namespace |= _HELPERS
    exec(ast.unparse(_WithoutBranches().visit(definition)), namespace)
    return namespace[definition.name]


@cache
def _of_compiled(function: Any) -> Callable[..., Any]:
    return vectorised(inspect.getsource(function.py_func), function.py_func.__globals__)
