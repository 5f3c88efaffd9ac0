"""Native code for a program's instructions: a *kernel* is one loop over the lanes.

Each operation has a kernel of its own, which reads from its instruction where its registers are. A run of
instructions can also be *fused* into one kernel, which keeps what passes between them in the processor.
That takes time to compile and gives the same bits, so a program does it once it has run for long enough.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import carray, cfunc, njit, types
from numba.core.compiler_lock import global_compiler_lock

from ..numerics import counter_rng, variates, vector_math
from . import operations
from .operations import DRAWS, FORMULAS, operands
from .vectors import FLOATS, INTEGERS, LANES, Vector, vectorised

_ONE_LANE_AT_A_TIME = {
    *("IntDiv", "Mod", "Pow", "AND", "Expm1", "Sin", "Cos", "Tan", "Tanh", "Cosh", "ArcTan2"),
    *("Erf", "Erfc", "Erfcx", "Erfcinv", "GammaLn", *DRAWS),
}
_LANEWISE = {name: formula for name, formula in FORMULAS.items() if name not in _ONE_LANE_AT_A_TIME} | {
    "Spread": "a",
    "Uniform": "open_unit(random_bits(key, 2 * stream))",
    "OwnNormal": "normal_pair(key, stream)[0]",
}
_PAIRED = {"Normal": 2, "AntitheticNormal": 4}  # how many lanes share one of Box and Muller's transforms
FUSIBLE = {*_LANEWISE, "Constant", "Datum", "RowDatum"}

_FUNCTIONS = {
    "exp": vector_math.vector_exp,
    "log": vector_math.vector_log,
    "log1p": vector_math.vector_log1p,
    **{name: getattr(counter_rng, name) for name in ("normal_pair", "open_unit", "random_bits")},
}
_INTEGER, _FLOAT = ir.IntType(64), ir.DoubleType()
SIGNATURE = ir.FunctionType(
    ir.VoidType(), [kind.as_pointer() for kind in (_INTEGER, _FLOAT, _FLOAT, _FLOAT, _INTEGER)] + [_INTEGER]
)
"""(instruction, registers, the step's data, the row's data, keys, lanes)"""


class Instruction(NamedTuple):
    """``to``, ``a``, ``b`` and ``c`` are the offsets of registers, where the operation has that many.

    A constant has its bits in ``a``, a datum its place in ``a``, and a draw its stream in ``c``.
    """

    operation: str
    to: Any
    a: Any
    b: Any
    c: Any
    is_wide: bool  # if not, it has one value, the same for all lanes
    is_stored: bool = True  # whether anything reads it after its kernel


class Kernel(NamedTuple):
    address: int
    owner: Any  # the code lasts as long as this does


@cache
def own_kernel(operation: str) -> Kernel:
    """Return the kernel that serves any instruction with this operation."""
    if operation in _ONE_LANE_AT_A_TIME:
        return _by_numba(operation)
    writer = _Writer()
    to, a, b, c = writer.fields()
    line = Instruction(operation, to, a, b, c, is_wide=operation in _LANEWISE)
    if operation in _PAIRED:
        writer.normals(line, _PAIRED[operation])
    else:
        writer.run([line])
    return writer.compiled()


@lru_cache(maxsize=256)
def fused_kernel(lines: tuple[Instruction, ...]) -> Kernel:
    """Return one kernel for all these instructions. A model with other data has the same ones."""
    writer = _Writer()
    writer.run(lines)
    return writer.compiled()


_LEAVES = {name: Vector("float") for name in "abc"} | {"key": Vector("int"), "stream": Vector("int")}


@cache
def _expression(formula: str) -> Any:
    return vectorised(f"def formula({', '.join(_LEAVES)}): return {formula}", _FUNCTIONS)(**_LEAVES)


class _Writer:
    """Writes one kernel. A register has room past its last lane, so every loop takes whole vectors."""

    def __init__(self) -> None:
        function = ir.Function(ir.Module(), SIGNATURE, "kernel")
        self._line, self._registers, self._data, self._row, self._keys, self._lanes = function.args
        self._builder = ir.IRBuilder(function.append_basic_block())

    def fields(self) -> list[Any]:
        """Return the instruction's own offsets."""
        return [self._builder.load(self._builder.gep(self._line, [_INTEGER(k)])) for k in range(1, 5)]

    def run(self, lines: Sequence[Instruction]) -> None:
        """Compute the values that are not wide, and then the rest in one loop."""
        narrow: dict[Any, Any] = {}  # by register
        shared: dict[int, Any] = {}  # by the line's place

        def read_narrow(at: Any) -> Any:
            return narrow[at] if at in narrow else self._spread(self._entry(self._registers, at))

        for place, line in enumerate(lines):
            if not line.is_wide or line.operation == "Spread":
                shared[place] = narrow[line.to] = self._value(line, read_narrow, None)

        with self._loop(self._lanes) as lane:
            held: dict[Any, Any] = {}

            def read(at: Any) -> Any:
                return held[at] if at in held else self._load(self._registers, FLOATS, at, lane)

            for place, line in enumerate(lines):
                held[line.to] = shared[place] if place in shared else self._value(line, read, lane)
                if line.is_wide and line.is_stored:
                    self._store(held[line.to], line.to, lane)

        for place, line in enumerate(lines):
            if line.is_stored and not line.is_wide:
                self._store(shared[place], line.to)
        self._builder.ret_void()

    def normals(self, line: Instruction, share: int) -> None:
        """Fill the lanes in ``share`` equal parts: with each pair's first and second, and their negatives."""
        builder = self._builder
        part = builder.udiv(builder.add(self._lanes, _INTEGER(share - 1)), _INTEGER(share))
        last = builder.and_(builder.sub(part, _INTEGER(1)), _INTEGER(-LANES))
        with self._loop(part) as done:
            lane = builder.sub(last, done)  # backwards, to write over what spills into the next part
            known = self._random_leaves(line, lane)
            pair = [x.emit(builder, known) for x in _expression("normal_pair(key, stream)")]
            for number, values in enumerate([*pair, *map(builder.fneg, pair)][:share]):
                self._store(values, line.to, lane, builder.mul(part, _INTEGER(number)))
        builder.ret_void()

    def compiled(self) -> Kernel:
        with global_compiler_lock:
            module = llvm.parse_assembly(str(self._builder.module))
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(*_host(), opt=2, codemodel="jitdefault", jit=True)
            engine = llvm.create_mcjit_compiler(module, machine)
            engine.finalize_object()
            return Kernel(engine.get_function_address("kernel"), engine)

    def _value(self, line: Instruction, read: Callable[[Any], Any], lane: Any) -> Any:
        if line.operation == "Constant":
            return self._builder.bitcast(self._spread(_integer(line.a)), FLOATS)
        if line.operation in ("Datum", "RowDatum"):
            return self._spread(self._entry(self._data if line.operation == "Datum" else self._row, line.a))
        formula = _LANEWISE[line.operation]
        known = {id(_LEAVES[name]): read(getattr(line, name)) for name in operands(formula)}
        if "key" in formula:
            known |= self._random_leaves(line, lane)
        return _expression(formula).emit(self._builder, known)

    def _random_leaves(self, line: Instruction, lane: Any) -> dict[int, Any]:
        return {
            id(_LEAVES["key"]): self._load(self._keys, INTEGERS, lane),
            id(_LEAVES["stream"]): self._spread(_integer(line.c)),
        }

    @contextmanager
    def _loop(self, count: Any) -> Iterator[Any]:
        """Yield the first lane of each vector. There is at least one."""
        builder, before = self._builder, self._builder.block
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        lane = builder.phi(_INTEGER)
        lane.add_incoming(_INTEGER(0), before)
        yield lane
        following = builder.add(lane, _INTEGER(LANES))
        lane.add_incoming(following, body)
        builder.cbranch(builder.icmp_signed("<", following, count), body, after)
        builder.position_at_end(after)

    def _address(self, array: Any, kind: ir.Type, offsets: Sequence[Any]) -> Any:
        for offset in reversed(offsets):
            array = self._builder.gep(array, [_integer(offset)])
        return self._builder.bitcast(array, kind.as_pointer())

    def _entry(self, array: Any, offset: Any) -> Any:
        return self._builder.load(self._address(array, _FLOAT, [offset]))

    def _load(self, array: Any, kind: ir.Type, *offsets: Any) -> Any:
        return self._builder.load(self._address(array, kind, offsets), align=8)

    def _store(self, value: Any, *offsets: Any) -> None:
        self._builder.store(value, self._address(self._registers, FLOATS, offsets), align=8)

    def _spread(self, value: Any) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
        first = self._builder.insert_element(empty, value, ir.IntType(32)(0))
        return self._builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), LANES)(None))


def _integer(number: Any) -> Any:
    return _INTEGER(number) if isinstance(number, int) else number


@cache
def _host() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _by_numba(operation: str) -> Kernel:
    """Compile an operation that calls the C library, or that loops."""
    formula = (FORMULAS | DRAWS)[operation]
    source = [f"def {operation}(line, r, data, row, keys, lanes):", "    to, stream = line[1], line[4]"]
    source += [f"    at_{name} = line[{k}]" for k, name in enumerate(operands(formula), start=2)]
    if operation in DRAWS:
        source.append("    out, all_r = carray(r, to + lanes)[to:], carray(r, 2**40)")
        source += [f"    {name} = all_r[at_{name} : at_{name} + lanes]" for name in operands(formula)]
        source.append(f"    key = stream_keys(carray(keys, lanes), stream); {formula}")
    else:
        source.append("    for i in range(lanes):")
        source += [f"        {name} = r[at_{name} + i]" for name in operands(formula)]
        source.append(f"        r[to + i] = {formula}")
    namespace = {"__name__": __name__, "np": np, "carray": carray, **_FUNCTIONS}
    namespace |= {name: getattr(math, name) for name in ("erf", "erfc", "lgamma")}
    namespace |= {name: njit(error_model="numpy")(getattr(operations, name)) for name in ("erfcx", "erfcinv")}
    namespace |= {name: getattr(variates, name) for name in variates.__all__}
    exec(compile("\n".join(source), __file__, "exec"), namespace)  # under this file's name, for Numba's cache
    integers, floats = types.CPointer(types.int64), types.CPointer(types.float64)
    signature = types.void(integers, floats, floats, floats, integers, types.int64)
    function = cfunc(signature, cache=True, error_model="numpy")(namespace[operation])
    return Kernel(function.address, function)
