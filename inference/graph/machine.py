"""A small vector machine, compiled once, that runs any program of scalar operations on many lanes.

A register holds one value for each of a few hundred lanes, which stay in the cache, and an instruction is
one SIMD loop over them. So a model costs nothing to compile, and runs at nearly the speed of code written
for it. :mod:`.program` writes the programs.

An instruction is six integers: the operation, the offsets of its result and of three operands, and whether
it is *wide*. One that is not wide computes a single value, the same for all lanes.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic

from ..numerics import counter_rng, variates, vector_math
from ..numerics.arrays import Array, Indices
from .operations import DRAWS, FORMULAS, erfcinv, erfcx, operands

_CONTROL = {
    "Constant": "r[to] = float_of(code[at + 2])",
    "Spread": "value = r[a]\nfor i in range(n): r[to + i] = value",
    "Datum": "r[to] = data[a]",
    "RowDatum": "r[to] = data[row + a]",
    # The data's entries a and a + 1 say how far on the rows start and how many there are; b is a row's
    # length.
    "Rows": "row, left, top = a + np.uint64(data[a]), int(data[a + one]), at\n"
    "if left == 0: at += 6 * code[at + 4]",
    "NextRow": "row, left = row + b, left - 1\nif left: at = top",
    "Uniform": "for i in range(n): r[to + i] = open_unit(random_bits(keys[i], 2 * stream))",
    "OwnNormal": "for i in range(n): r[to + i] = normal_pair(keys[i], stream)[0]",
    # Two lanes share one key, which halves the cost. Registers have room for an odd lane's partner.
    "Normal": "half = (n + one) >> one\n"
    "for i in range(half): r[to + i], r[to + half + i] = normal_pair(keys[i], stream)",
    "AntitheticNormal": "quarter = (n + np.uint64(3)) >> np.uint64(2)\nhalf = quarter + quarter\n"
    "for i in range(quarter): r[to + i], r[to + quarter + i] = normal_pair(keys[i], stream)\n"
    "for i in range(half): r[to + half + i] = -r[to + i]",
}

_WORDS = re.compile(r"(\w+)")
CODES = {name: code for code, name in enumerate([*FORMULAS, *DRAWS, *_CONTROL])}

_POINTERS = types.CPointer(types.int64), types.CPointer(types.float64)
_SIGNATURE = types.void(_POINTERS[0], types.int64, types.int64, _POINTERS[1], types.int64, *_POINTERS[::-1])


def _source() -> str:
    def loop(formula: str) -> str:
        reads = "".join(f"x{name} = r[{name} + i]; " for name in operands(formula))
        renamed = "".join(
            f"x{part}" if part in ("a", "b", "c") else part for part in _WORDS.split(formula) if part
        )
        key = "key = np.int64(random_bits(keys[i], 2 * stream)); " if "key" in formula else ""
        return f"for i in range(n): {reads}{key}r[to + i] = {renamed}"

    bodies = {name: loop(formula) for name, formula in (FORMULAS | DRAWS).items()} | _CONTROL
    cases = [
        f"        {'elif' if CODES[name] else 'if'} operation == {CODES[name]}:\n"
        + "".join(f"            {line}\n" for line in body.splitlines())
        for name, body in bodies.items()
    ]
    return (
        "def execute(code, first, last, r, lanes, data, keys):\n"
        "    at, one, row, left, top = 6 * first, np.uint64(1), np.uint64(0), 0, 0\n"
        "    while at < 6 * last:\n"
        "        operation, stream, n = code[at], code[at + 4], np.uint64(lanes if code[at + 5] else 1)\n"
        "        to, a = np.uint64(code[at + 1]), np.uint64(code[at + 2])\n"
        "        b, c = np.uint64(code[at + 3]), np.uint64(stream)\n"
        f"{''.join(cases)}"
        "        at += 6\n"
    )


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": vector_math.vector_exp,
    "log": vector_math.vector_log,
    "log1p": vector_math.vector_log1p,
    "float_of": vector_math.float_of,
    **{function.__name__: njit(error_model="numpy")(function) for function in (erfcx, erfcinv)},
    **{name: getattr(math, name) for name in ("erf", "erfc", "lgamma")},
    **{name: getattr(variates, name) for name in ("gamma", "beta", "poisson", "binomial")},
    **{name: getattr(counter_rng, name) for name in ("normal_pair", "open_unit", "random_bits")},
}


@cache
def _machine() -> Any:
    namespace = {"__name__": __name__, "np": np, **_FUNCTIONS}
    exec(compile(_source(), __file__, "exec"), namespace)  # under this file's name, for Numba's cache
    return cfunc(_SIGNATURE, cache=True, error_model="numpy", fastmath={"contract"})(namespace["execute"])


def address() -> int:
    """Return the machine's entry point. Callers that take it as a number need not be compiled with it."""
    return _machine().address


@intrinsic
def execute(
    _: Any, machine: Any, code: Any, first: Any, last: Any, registers: Any, lanes: Any, data: Any, keys: Any
) -> Any:
    """From compiled code, run the instructions ``first`` to ``last``. All the arrays are contiguous."""
    signature = types.void(types.int64, code, types.int64, types.int64, registers, types.int64, data, keys)

    def call(context: Any, builder: Any, _: Any, given: Any) -> None:
        values = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args[1:], given[1:], strict=True)
        ]
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(given[0], function.as_pointer()), values)

    return signature, call


compiled = njit(cache=True, nogil=True, error_model="numpy")
_LANE_GAP = 0x5851F42D4C957F2D  # odd and large, so that the lanes' streams lie far apart


@njit(cache=True, nogil=True, inline="always")
def header(code: Indices) -> tuple[int, int, int, int, int, int, int]:
    """Return the counts of parameters, inputs, outputs and registers; the lanes, and where two parts end."""
    return code[0, 0], code[0, 1], code[0, 2], code[0, 3], code[0, 4], code[0, 5], len(code)


@njit(cache=True, nogil=True, inline="always")
def copy(target: Array, source: Array, count: int) -> None:
    """Copy the start of a vector. Numba's own slice assignment is several times slower."""
    for index in range(count):
        target[index] = source[index]


@compiled
def fill_keys(keys: Indices, key: int, block: int) -> None:
    """Give each lane of one block a stream, all from one key."""
    base = counter_rng.derive_key(key, block)
    for lane in range(keys.size):
        keys[lane] = base + lane * _LANE_GAP


@compiled
def run_lanes(
    machine: int,
    code: Indices,
    theta: Array,
    inputs: Array,
    outputs: Array,
    values: Array,
    starts: Indices,
    keys: Indices,
    step: int,
    first_block: int,
    last_block: int,
) -> None:
    """Run a program once for each of ``starts``, with the data that begin there in ``values``.

    ``theta``, ``inputs`` and ``outputs`` have a column for each lane. Over several steps the outputs become
    the next inputs, and the last output is summed. There is one key for each lane, or one for all; ``step``
    is the number of the first step.
    """
    parameters, reads, writes, registers, width, setup, end = header(code)
    r, own = np.empty((registers, width + 8)), np.empty(width, np.int64)
    written, total = parameters + reads, np.empty(width)
    for block in range(first_block, last_block):
        low = block * width
        lanes = min(width, outputs.shape[1] - low)
        for row in range(parameters):
            copy(r[row], theta[row, low:], lanes)
        for row in range(reads):
            copy(r[parameters + row], inputs[row, low:], lanes)
        execute(machine, code, 1, setup, r, lanes, values, own)
        for now in range(starts.size):
            if keys.size == outputs.shape[1]:
                for lane in range(lanes):
                    own[lane] = counter_rng.derive_key(keys[low + lane], step + now)
            elif keys.size:
                fill_keys(own, counter_rng.derive_key(keys[0], step + now), block)
            for row in range(reads if now else 0):
                copy(r[parameters + row], r[written + row], lanes)
            execute(machine, code, setup, end, r, lanes, values[starts[now] :], own)
            if starts.size > 1:
                last = r[written + writes - 1]
                for lane in range(lanes):
                    total[lane] = last[lane] + (total[lane] if now else 0.0)
        for row in range(writes):
            summed = row == writes - 1 and starts.size > 1
            copy(outputs[row, low:], total if summed else r[written + row], lanes)


@compiled
def run_steps(
    machine: int, code: Indices, inputs: Array, outputs: Array, values: Array, starts: Indices, keys: Indices
) -> None:
    """Run a program with no parameters on each step's own ``inputs``, of shape (steps, rows, lanes)."""
    blocks = -(-outputs.shape[2] // code[0, 4])
    for now in range(starts.size):
        given, key = inputs[now], keys[now : now + 1]
        run_lanes(machine, code, given, given, outputs[now], values, starts[now : now + 1], key, 0, 0, blocks)
