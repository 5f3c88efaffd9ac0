"""The loops that run a program's instructions on many lanes.

A register holds one value for each of up to a few hundred lanes, which stay in the cache. An instruction is
six integers: the address of its :mod:`kernel <.kernels>`, the offsets of its result and of three operands,
and whether it is wide. :mod:`.program` writes them.
"""

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

from ..numerics import counter_rng
from ..numerics.arrays import Array, Indices
from .kernels import SIGNATURE
from .vectors import LANES

ROWS, NEXT_ROW = 0, 1
"""In place of a kernel: the start and the end of a loop over a step's rows."""

compiled = njit(cache=True, nogil=True, error_model="numpy")
_LANE_GAP = 0x5851F42D4C957F2D  # odd and large, so that the lanes' streams lie far apart


@intrinsic
def _call(
    _: Any, code: Any, at: Any, r: Any, values: Any, start: Any, row: Any, keys: Any, lanes: Any
) -> Any:
    """Call the kernel of instruction ``at``, with the step's and the row's data from those places on."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> None:
        code, at, r, values, start, row, keys, lanes = (
            context.make_array(kind)(context, builder, x).data if isinstance(kind, types.Array) else x
            for kind, x in zip(signature.args, given, strict=True)
        )
        line = builder.gep(code, [builder.mul(at, at.type(6))])
        kernel = builder.inttoptr(builder.load(line), SIGNATURE.as_pointer())
        builder.call(kernel, [line, r, builder.gep(values, [start]), builder.gep(values, [row]), keys, lanes])

    return types.void(code, types.int64, r, values, types.int64, types.int64, keys, types.int64), write


@compiled
def execute(
    code: Indices, first: int, last: int, r: Array, lanes: int, values: Array, start: int, keys: Indices
) -> None:
    """Run the instructions ``first`` to ``last``, on the data that begin at ``start`` in ``values``."""
    at, top, row, rows_left = first, first, start, 0
    while at < last:
        if code[at, 0] == ROWS:  # two of the data say how far on the rows start, and how many there are
            place = start + code[at, 2]
            row, rows_left, top = place + int(values[place]), int(values[place + 1]), at
            at += 0 if rows_left else code[at, 4]
        elif code[at, 0] == NEXT_ROW:
            row += code[at, 3]
            rows_left -= 1
            at = top if rows_left else at
        else:
            _call(code, at, r, values, start, row, keys, lanes if code[at, 5] else 1)
        at += 1


@compiled
def new_registers(count: int, width: int) -> Array:
    """Return registers that start at cache lines, each with room for one more vector."""
    size = count * (width + LANES)
    memory = np.zeros(size + LANES)
    first = -(np.int64(memory.ctypes.data) // 8) % LANES
    return memory[first : first + size].reshape(count, width + LANES)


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
    r, own = new_registers(registers, width), np.zeros(width, np.int64)
    written, total = parameters + reads, np.empty(width)
    flat, stride = r.reshape(-1), r.shape[1]
    inputs_from, outputs_from, last = (
        flat[parameters * stride :],
        flat[written * stride :],
        r[written + writes - 1],
    )
    for block in range(first_block, last_block):
        low = block * width
        lanes = min(width, outputs.shape[1] - low)
        for row in range(parameters):
            copy(r[row], theta[row, low:], lanes)
        for row in range(reads):
            copy(r[parameters + row], inputs[row, low:], lanes)
        execute(code, 1, setup, r, lanes, values, 0, own)
        for now in range(starts.size):
            if keys.size == outputs.shape[1]:
                for lane in range(lanes):
                    own[lane] = counter_rng.derive_key(keys[low + lane], step + now)
            elif keys.size:
                fill_keys(own, counter_rng.derive_key(keys[0], step + now), block)
            if now:
                copy(inputs_from, outputs_from, reads * stride)
            execute(code, setup, end, r, lanes, values, starts[now], own)
            if starts.size > 1:
                for lane in range(lanes):
                    total[lane] = last[lane] + (total[lane] if now else 0.0)
        for row in range(writes):
            summed = row == writes - 1 and starts.size > 1
            copy(outputs[row, low:], total if summed else r[written + row], lanes)


@compiled
def run_steps(
    code: Indices, inputs: Array, outputs: Array, values: Array, starts: Indices, keys: Indices
) -> None:
    """Run a program with no parameters on each step's own ``inputs``, of shape (steps, rows, lanes)."""
    blocks = -(-outputs.shape[2] // code[0, 4])
    zero = np.int64(0)  # a literal would have the loop compiled a second time
    for now in range(starts.size):
        given, key = inputs[now], keys[now : now + 1]
        run_lanes(code, given, given, outputs[now], values, starts[now : now + 1], key, zero, zero, blocks)


@compiled
def run_on_table(
    code: Indices,
    theta: Array,
    table: Array,
    places: Indices,
    values: Array,
    starts: Indices,
    steps: Indices,
) -> None:
    """Run a program at each of ``steps`` in turn, on a ``table`` with a column for each lane.

    Its input or output ``k`` is row ``places[k, 0] + step * places[k, 1]``, and its data begin at
    ``starts[step]``.
    """
    parameters, reads, writes, registers, width, setup, end = header(code)
    r, keys = new_registers(registers, width), np.zeros(width, np.int64)
    for low in range(0, table.shape[1], width):
        lanes = min(width, table.shape[1] - low)
        for row in range(parameters):
            copy(r[row], theta[row, low:], lanes)
        execute(code, 1, setup, r, lanes, values, 0, keys)
        for step in steps:
            for k in range(reads):
                copy(r[parameters + k], table[places[k, 0] + step * places[k, 1], low:], lanes)
            execute(code, setup, end, r, lanes, values, starts[step], keys)
            for k in range(reads, reads + writes):
                copy(table[places[k, 0] + step * places[k, 1], low:], r[parameters + k], lanes)
