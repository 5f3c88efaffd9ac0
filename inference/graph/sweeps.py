"""Values and gradients of a recording, for eight particles at a time.

This is reverse-mode differentiation (Griewank and Walther, 2008): one sweep forwards for the values, and one
backwards for the *adjoints*, which are the derivatives of the result by each value. The two sweeps are
compiled once and serve every model, so a new model costs no compiling.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..numerics.arrays import Array, Indices
from ..numerics.lanes import LANES, load, plus, spread, store, times, times_unless_zero
from ..numerics.threads import share
from .derivatives import ARITY, PARTIALS, evaluate, pull_back
from .recording import FORM, INPUT, NONE, Instructions, Recording, Symbols, compiled

_LONGEST_RUN = 32  # instructions whose operands are gathered together; they stay in the first-level cache
_DIFFERENTIABLE = len(PARTIALS)
_NO_GRADIENT = np.empty((0, 0))

at: Any = np.uint32
"""Makes an index unsigned, which spares Numba a test for one that counts from the end."""


class Sweeps:
    """The part of a recording that ``outputs`` need. Points are of shape (inputs, particles)."""

    def __init__(self, recording: Recording, outputs: Sequence[Symbols]) -> None:
        wanted = np.concatenate([recording.lift(output).numbers.ravel() for output in outputs])
        pruned = Instructions.empty(recording.size, int(recording.instructions.start[recording.size]))
        size, self._outputs = _prune(recording.instructions, recording.size, wanted, pruned)
        terms = int(pruned.start[size])
        lengths = size, size, size + 1, terms, terms, terms
        self._tape = Instructions(
            *(part[:length].copy() for part, length in zip(pruned, lengths, strict=True))
        )
        self._runs = _runs(self._tape)
        self._buffers = threading.local()
        self.cost = terms + size + 8 * int((self._tape.code >= 0).sum())
        """A rough count of the arithmetic for one particle."""

    def values(self, points: Array, threads: int = 1) -> Array:
        """Return the entries of all the outputs, end to end, of shape (entries, particles)."""
        return self._run(points, np.empty(0), threads)[0]

    def gradient(self, points: Array, weights: Array, threads: int = 1) -> tuple[Array, Array]:
        """Return the :meth:`values`, and the gradient of their sum under ``weights``."""
        return self._run(points, weights, threads)

    def _run(self, points: Array, weights: Array, threads: int) -> tuple[Array, Array]:
        count = points.shape[1]
        if count % LANES:
            points = np.hstack([points, np.repeat(points[:, -1:], -count % LANES, axis=1)])
        values = np.empty((len(self._outputs), points.shape[1]))
        gradient = np.zeros(points.shape) if len(weights) else _NO_GRADIENT
        work = partial(self._blocks, np.ascontiguousarray(points), weights, values, gradient)
        share(work, points.shape[1] // LANES, threads, 4 * self.cost * count)
        return values[:, :count], gradient[:, :count]

    def _blocks(
        self, points: Array, weights: Array, values: Array, gradient: Array, low: int, high: int
    ) -> None:
        if not hasattr(self._buffers, "arrays"):
            size = len(self._tape.code) * LANES
            self._buffers.arrays = _aligned(size), _aligned(size)
        given = self._tape, self._runs, self._outputs, *self._buffers.arrays
        _sweep(*given, points, weights, values, gradient, low, high)


def _aligned(size: int) -> Array:
    """Return zeros in which each row of lanes fills one line of the cache."""
    zeros = np.zeros(size + LANES)
    return zeros[-zeros.ctypes.data // 8 % LANES :][:size]


@compiled
def _prune(tape: Instructions, size: int, outputs: Indices, new: Instructions) -> tuple[int, Indices]:
    """Copy what the outputs need to ``new``. A form that is only added into another is merged with it."""
    uses = np.zeros(size, np.int32)  # a use that bars merging counts twice
    for number in outputs:
        uses[number] += 2
    for number in range(size - 1, -1, -1):
        for k in range(tape.start[number], tape.start[number + 1] if uses[number] else 0):
            is_added = tape.code[number] == FORM and tape.right[k] == NONE and np.isfinite(tape.weight[k])
            uses[tape.left[k]] += 1 if is_added and tape.code[tape.left[k]] == FORM else 2
            if tape.right[k] != NONE:
                uses[tape.right[k]] += 2

    renumbered = np.full(size, NONE, np.int64)
    waiting, factors = np.empty(size, np.int64), np.empty(size)
    count, end = 0, 0
    for number in range(size):
        if uses[number] < 2:
            continue
        waiting[0], factors[0], depth = number, 1.0, 1
        while depth:
            depth -= 1
            part, factor = waiting[depth], factors[depth]
            new.offset[count] += factor * tape.offset[part]
            for k in range(tape.start[part], tape.start[part + 1]):
                if uses[tape.left[k]] == 1:
                    waiting[depth], factors[depth] = tape.left[k], factor * tape.weight[k]
                    depth += 1
                    continue
                new.left[end] = renumbered[tape.left[k]]
                new.right[end] = NONE if tape.right[k] == NONE else renumbered[tape.right[k]]
                new.weight[end] = factor * tape.weight[k]
                end += 1
        new.code[count] = tape.code[number]
        new.start[count + 1] = end
        renumbered[number] = count
        count += 1
    return count, renumbered[outputs]


@compiled
def _runs(tape: Instructions) -> Indices:
    """Return the bounds of runs of one code. In a run of operations none reads another."""
    bounds, count = np.zeros(len(tape.code) + 1, np.int64), 0
    for number in range(1, len(tape.code)):
        first = bounds[count]
        goes_on = tape.code[number] == tape.code[first]
        if tape.code[number] >= 0:
            goes_on &= number - first < _LONGEST_RUN
            for k in range(tape.start[number], tape.start[number + 1]):
                goes_on &= tape.left[k] < first
        if not goes_on:
            count += 1
            bounds[count] = number
    bounds[count + 1] = len(tape.code)
    return bounds[: count + 2]


@compiled
def _sweep(
    tape: Instructions,
    runs: Indices,
    outputs: Indices,
    values: Array,
    adjoints: Array,
    points: Array,
    weights: Array,
    results: Array,
    gradient: Array,
    low: int,
    high: int,
) -> None:
    """Fill in the ``results``, and with ``weights`` the ``gradient``, of those blocks of particles.

    The ``adjoints`` are zero before and after.
    """
    code, offset, start, left, right, weight = tape
    operands, pulled = np.empty((3, _LONGEST_RUN * LANES)), np.empty((3, _LONGEST_RUN * LANES))
    blocks, zero = points.shape[1] // LANES, spread(0.0)
    for block in range(low, high):
        for run in range(len(runs) - 1):
            first, last = at(runs[run]), at(runs[run + 1])
            kind = np.int64(code[first])
            if kind == INPUT:
                for i in range(first, last):
                    store(values, i, load(points, int(offset[i]) * blocks + block))
            elif kind == FORM:
                for i in range(first, last):
                    total = spread(offset[i])
                    for k in range(at(start[i]), at(start[at(i + 1)])):
                        factor = spread(weight[k])
                        if right[k] != NONE:
                            factor = times(factor, load(values, right[k]))
                        total = plus(total, times(factor, load(values, left[k])))
                    store(values, i, total)
            else:
                k = at(start[first])
                for i in range(last - first):
                    for place in range(ARITY[kind]):
                        store(operands, place * _LONGEST_RUN + i, load(values, left[k]))
                        k = at(k + 1)
                evaluate(kind, np.uint64((last - first) * LANES), operands, values, np.uint64(first * LANES))
        for row in range(len(outputs)):
            store(results, row * blocks + block, load(values, outputs[row]))

        for row in range(len(weights)):
            store(adjoints, outputs[row], plus(load(adjoints, outputs[row]), spread(weights[row])))
        for run in range(len(runs) - 2 if len(weights) else -1, -1, -1):
            first, last = at(runs[run]), at(runs[run + 1])
            kind = np.int64(code[first])
            if kind == FORM:
                for back in range(last - first):
                    i = at(last - 1 - back)
                    adjoint = load(adjoints, i)
                    store(adjoints, i, zero)
                    for k in range(at(start[i]), at(start[at(i + 1)])):
                        a, b, part = left[k], right[k], times(adjoint, spread(weight[k]))
                        if b != NONE:
                            store(
                                adjoints, b, plus(load(adjoints, b), times_unless_zero(part, load(values, a)))
                            )
                            part = times_unless_zero(part, load(values, b))
                        store(adjoints, a, plus(load(adjoints, a), part))
                continue
            if kind == INPUT:
                for i in range(first, last):
                    store(gradient, int(offset[i]) * blocks + block, load(adjoints, i))
            elif kind < _DIFFERENTIABLE:
                k = at(start[first])
                for i in range(last - first):
                    for place in range(ARITY[kind]):
                        store(operands, place * _LONGEST_RUN + i, load(values, left[k]))
                        k = at(k + 1)
                size = np.uint64((last - first) * LANES)
                pull_back(kind, size, operands, values, adjoints, np.uint64(first * LANES), pulled)
                k = at(start[first])
                for i in range(last - first):
                    for place in range(ARITY[kind]):
                        part = load(pulled, place * _LONGEST_RUN + i)
                        store(adjoints, left[k], plus(load(adjoints, left[k]), part))
                        k = at(k + 1)
            for i in range(first, last):
                store(adjoints, i, zero)
