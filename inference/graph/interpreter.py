"""The one interpreter: a graph written for one particle, run on all particles at once with nothing compiled.

A value that differs between particles gets one extra axis, *last*; see :mod:`.rules`. An operation that has
no rule is run particle by particle, which is slow and always possible.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from ..numerics.arrays import Array
from .nodes import Variable, can_inline, perform, stabilised
from .rules import Rule, draw, gather, numpy_rule, plain_rule, spread

_OPERANDS = {
    **dict.fromkeys(
        [subtensor.Subtensor, subtensor.AdvancedSubtensor, basic.Alloc, Reshape, SpecifyShape], 1
    ),
    **dict.fromkeys([subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor], 2),
}
"""How many inputs hold values. The rest are indices and shapes."""


class BatchedFunction:
    """A function of one particle's arrays and of data common to all, stabilised as PyMC would.

    Parameters
    ----------
    particle_inputs, data_inputs, outputs : sequences of variables
        Arguments for ``particle_inputs``, and all results, have particles on an extra last axis.
    """

    def __init__(
        self,
        particle_inputs: Sequence[Variable],
        data_inputs: Sequence[Variable],
        outputs: Sequence[Variable],
    ) -> None:
        self.particle_inputs, self.data_inputs = list(particle_inputs), list(data_inputs)
        self.outputs = list(outputs)

    def __reduce__(self) -> Any:
        return BatchedFunction, (self.particle_inputs, self.data_inputs, self.outputs)

    @cached_property
    def stable_outputs(self) -> list[Variable]:
        return stabilised(self.outputs)

    @cached_property
    def _plan(self) -> "Plan":
        return Plan(self.particle_inputs, self.data_inputs, self.stable_outputs)

    @property
    def draws(self) -> bool:
        """Whether the result depends on the seed."""
        return self._plan.draws

    def __call__(self, *arguments: Any, seed: int = 0) -> list[Array]:
        """Evaluate. ``seed`` is for any random variables in the graph."""
        with np.errstate(all="ignore"):
            return self._plan.run(arguments, arguments[0].shape[-1], seed)


class Plan:
    """A graph as a list of calls. A subclass may run the same graph on other things than numbers.

    Parameters
    ----------
    particle_inputs, data_inputs, outputs
        As for :class:`BatchedFunction`.
    iterations : int, optional
        Stop every loop after this many, and leave the rest of its results undefined.
    """

    def __init__(
        self,
        particle_inputs: Sequence[Variable],
        data_inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        iterations: int | None = None,
    ) -> None:
        self._inputs, self._iterations = [*particle_inputs, *data_inputs], iterations
        self._outputs = inline_composites(outputs)
        self._batched = set(particle_inputs)
        self._constants = {output: output.data for output in self._outputs if isinstance(output, Constant)}
        self._generators: set[Variable] = set()
        self._calls: list[tuple[Any, Rule]] = []
        for node in toposort(self._outputs):
            self._add(node)
        # Draws that depend on no input can be slow, as an LKJ prior's are, and the guide asks for them often.
        reached = set(self._inputs)
        for node, _ in self._calls:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        first = [(node, call) for node, call in self._calls if node.outputs[0] not in reached]
        rest = [(node, call) for node, call in self._calls if node.outputs[0] in reached]
        # Values live in a list, and are dropped after their last use: freed memory is still in the cache.
        places: dict[Variable, int] = defaultdict(lambda: len(places))
        self._given, self._wanted = ([places[x] for x in ends] for ends in (self._inputs, self._outputs))
        last_use = {x: node for node, _ in (*first, *rest) for x in node.inputs} | dict.fromkeys(
            self._outputs
        )
        self._first, self._rest = (
            [
                (call, *([places[x] for x in part] for part in (node.inputs, node.outputs, finished)))
                for node, call in calls
                for finished in [[x for x in node.inputs if last_use[x] is node]]
            ]
            for calls in (first, rest)
        )
        self._random = [places[generator] for generator in self._generators]
        self._initial = [self._constants.get(variable) for variable in places]
        self._start = lru_cache(maxsize=2)(self._start_afresh)

    @property
    def draws(self) -> bool:
        """Whether the graph has random variables."""
        return bool(self._generators)

    def run(self, arguments: Sequence[Any], count: int, seed: int = 0) -> list[Array]:
        """Return the outputs for ``count`` particles."""
        results = self.values([np.asarray(argument) for argument in arguments], count, seed)
        return [
            spread(result if x in self._batched else np.asarray(result)[..., None], count)
            for x, result in zip(self._outputs, results, strict=True)
        ]

    def values(self, arguments: Sequence[Any], count: int, seed: int = 0) -> list[Any]:
        """Return the outputs, with a particle axis only where they differ between particles."""
        values = (self._start(count, seed) if self._first else self._initial).copy()
        for place, argument in zip(self._given, arguments, strict=True):
            values[place] = argument
        self._perform(self._rest, values, count, seed % 2**64)
        return [values[place] for place in self._wanted]

    def rule(self, node: Any) -> Rule | None:
        """Return the code for a node whose operands all have a particle axis."""
        return numpy_rule(node)

    def gather(self, x: Array, indices: tuple[Any, ...]) -> Array:
        """Look entries up by indices that differ between particles."""
        return gather(x, indices)

    def call(self, node: Any, batched: list[bool]) -> Rule:
        """Return the function ``(count, *inputs) -> outputs`` of a node that differs between particles."""
        if isinstance(node.op, RandomVariable):
            return lambda count, *inputs: draw(node, batched, count, *inputs)
        if isinstance(node.op, Scan) and not (node.op.info.as_while or node.op.info.n_mit_mot):
            return _Loop(node, batched, self._iterations)
        operands = _OPERANDS.get(type(node.op), len(batched))
        if operands == 1 and any(batched[1:]) and _is_lookup(node):
            return lambda _, *inputs: [self._lookup(node.op, _padded(inputs, batched, len(batched)))]
        rule = self.rule(node)
        if rule is None or any(batched[operands:]):
            return self.slow_call(node, batched)
        if all(batched[:operands]):
            return lambda _, *inputs: [rule(*inputs)]
        return lambda _, *inputs: [rule(*_padded(inputs, batched, operands))]

    def slow_call(self, node: Any, batched: list[bool]) -> Rule:
        """Return the call for a node that has no rule."""
        return lambda count, *inputs: _one_by_one(node, batched, count, inputs)

    def _lookup(self, op: Any, inputs: list[Any]) -> Array:
        def bound(entry: Any) -> int | None:
            return None if entry is None else int(entry[0])

        indices = [
            slice(bound(index.start), bound(index.stop), bound(index.step))
            if isinstance(index, slice)
            else index
            for index in subtensor.unflatten_index_variables(inputs[1:], op.idx_list)
        ]
        return self.gather(inputs[0], tuple(indices))

    def _add(self, node: Any) -> None:
        self._constants |= {parent: parent.data for parent in node.inputs if isinstance(parent, Constant)}
        generators = {parent for parent in node.inputs if isinstance(parent.type, RandomType)}
        self._generators |= generators
        batched = [parent in self._batched for parent in node.inputs]
        if isinstance(node.op, Shape | Shape_i) and batched[0]:
            part = getattr(node.op, "i", slice(None))
            self._calls.append((node, lambda _, x: [np.array(x.shape[:-1], dtype=np.int64)[part, ...]]))
        elif generators or any(batched):
            self._batched.update(output for output in node.outputs if not isinstance(output.type, RandomType))
            self._calls.append((node, self.call(node, batched)))
        elif all(parent in self._constants for parent in node.inputs):
            with np.errstate(all="ignore"):
                values = plain_call(node, self._iterations)(1, *(self._constants[x] for x in node.inputs))
            self._constants.update(zip(node.outputs, values, strict=True))
        else:
            self._calls.append((node, plain_call(node, self._iterations)))

    def _perform(self, calls: list[Any], values: list[Any], count: int, seed: Any) -> None:
        rng = np.random.default_rng(seed) if self._random else None
        for place in self._random:
            values[place] = rng
        for call, reads, writes, finished in calls:
            for place, value in zip(writes, call(count, *[values[read] for read in reads]), strict=True):
                values[place] = value
            for place in finished:
                values[place] = None

    def _start_afresh(self, count: int, seed: int) -> list[Any]:
        values = self._initial.copy()
        self._perform(self._first, values, count, [seed % 2**64, 1])
        return values


def plain_call(node: Any, iterations: int | None = None) -> Rule:
    """Return the function ``(count, *inputs) -> outputs`` of a node that is the same in every particle."""
    if isinstance(node.op, Scan) and not (node.op.info.as_while or node.op.info.n_mit_mot):
        loop = _Loop(node, [False] * len(node.inputs), iterations)
        return lambda _, *inputs: [result[..., 0] for result in loop(1, *inputs)]
    if isinstance(node.op, IfElse):
        return lambda _, condition, *both: both[: len(both) // 2] if condition else both[len(both) // 2 :]
    if (quick := plain_rule(node)) is not None:
        return quick
    # PyTensor's own Python code for these is slow, or raises an error where one particle should die.
    if isinstance(node.op, CheckAndRaise | Blockwise | Elemwise | CAReduce | DimShuffle) and (
        rule := numpy_rule(node)
    ):
        return lambda _, *inputs: [rule(*(np.asarray(x)[..., None] for x in inputs))[..., 0]]
    return lambda _, *inputs: perform(node, list(inputs))


class _Loop:
    """A ``scan``, with all particles going through each iteration together."""

    def __init__(self, node: Any, batched: list[bool], iterations: int | None) -> None:
        self._op, self._batched, self._iterations = node.op, batched, iterations
        op, inner = node.op, [x.type() for x in node.op.inner_inputs]
        self._inner, self._results = inner, op.fgraph.bind(inner)  # the loop's own graph is frozen
        fixed = dict(zip(op.inner_seqs(inner), op.outer_seqs(batched), strict=True))
        fixed |= dict(zip(op.inner_non_seqs(inner), op.outer_non_seqs(batched), strict=True))
        self._particle = [x for x in inner if fixed.get(x, True) and not isinstance(x.type, RandomType)]
        self._data = [x for x in inner if not fixed.get(x, True) and not isinstance(x.type, RandomType)]
        self._outputs = [x for x in self._results if not isinstance(x.type, RandomType)]
        self._plan = Plan(self._particle, self._data, self._outputs, iterations)

    def __call__(self, count: int, *inputs: Any) -> list[Any]:
        op, inner, steps = self._op, self._inner, int(inputs[0])
        padded = _padded(inputs, self._batched, len(inputs))
        rng = next((x for x in inputs if isinstance(x, np.random.Generator)), None)
        taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
        buffers = [spread(x, count).copy() for x in (*op.outer_mitsot(padded), *op.outer_sitsot(padded))]
        carried, plain = op.outer_untraced_sit_sot(padded), list[list[Array]]()
        for now in range(min(steps, self._iterations or steps)):
            values = [sequence[now] for sequence in op.outer_seqs(list(inputs))]
            for buffer, lags in zip(buffers, taps, strict=True):
                values += [buffer[now - min(lags) + lag] for lag in lags]
            given = dict(zip(inner, [*values, *carried, *op.outer_non_seqs(list(inputs))], strict=True))
            seed = int(rng.integers(2**63)) if rng else 0
            found = self._plan.run([given[x] for x in (*self._particle, *self._data)], count, seed)
            made = dict(zip(self._outputs, found, strict=True))
            results: list[Any] = [made.get(output, rng) for output in self._results]
            for buffer, lags, result in zip(buffers, taps, results, strict=False):
                buffer[now - min(lags)] = result
            plain.append(results[len(taps) : len(taps) + op.info.n_nit_sot])
            carried = results[len(taps) + op.info.n_nit_sot :]
        last = np.minimum(np.arange(steps), len(plain) - 1)
        for buffer, lags in zip(buffers, taps, strict=True):
            buffer[len(plain) - min(lags) :] = buffer[len(plain) - min(lags) - 1]
        return [*buffers, *(np.stack(column)[last] for column in zip(*plain, strict=True)), *carried]


def _padded(inputs: Sequence[Any], batched: list[bool], operands: int) -> list[Any]:
    """Give each of the first ``operands`` inputs a particle axis, of length 1 if it has none."""
    return [
        x if differs or place >= operands or isinstance(x, np.random.Generator) else np.asarray(x)[..., None]
        for place, (x, differs) in enumerate(zip(inputs, batched, strict=True))
    ]


def _is_lookup(node: Any) -> bool:
    indexing = isinstance(node.op, subtensor.Subtensor | subtensor.AdvancedSubtensor)
    return indexing and all(index.type.dtype != "bool" for index in node.inputs[1:])


def _is_masked_assignment(node: Any) -> bool:
    """Whether a node is ``x[mask] = one value``, which needs no index."""
    if not isinstance(node.op, subtensor.AdvancedIncSubtensor) or len(node.op.idx_list) != 1:
        return False
    return (
        node.inputs[-1].type.dtype == "bool"
        and all(node.inputs[1].type.broadcastable)
        and node.inputs[1].ndim <= 1
    )


def inline_composites(outputs: Sequence[Variable]) -> list[Variable]:
    """Return ``outputs`` in terms of plain operations."""
    done: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        inputs = [done.get(parent, parent) for parent in node.inputs]
        if isinstance(node.op, IfElse):  # particles may take either branch, so both are computed
            branches = zip(inputs[1 : 1 + len(node.outputs)], inputs[1 + len(node.outputs) :], strict=True)
            done.update(zip(node.outputs, [basic.switch(inputs[0], *pair) for pair in branches], strict=True))
        elif _is_masked_assignment(node):
            x, y, mask = inputs
            mask = basic.expand_dims(mask, tuple(range(mask.ndim, x.ndim)))
            done[node.outputs[0]] = basic.switch(mask, y if node.op.set_instead_of_inc else x + y, x).astype(
                x.dtype
            )
        elif can_inline(node.op):
            done.update(zip(node.outputs, inline_composites(node.op.fgraph.bind(inputs)), strict=True))
        elif any(new is not old for new, old in zip(inputs, node.inputs, strict=True)):
            done.update(
                zip(node.outputs, node.clone_with_new_inputs(inputs, strict=False).outputs, strict=True)
            )
    return [done.get(output, output) for output in outputs]


def _one_by_one(node: Any, batched: list[bool], count: int, inputs: Sequence[Any]) -> list[Any]:
    results = []
    for particle in range(count):
        own = [
            spread(x, count)[..., particle]
            if differs
            else x.spawn(1)[0]
            if isinstance(x, np.random.Generator)
            else x
            for x, differs in zip(inputs, batched, strict=True)
        ]
        results.append(perform(node, own))
    return [
        column[0] if isinstance(output.type, RandomType) else np.stack(column, axis=-1)
        for output, column in zip(node.outputs, zip(*results, strict=True), strict=True)
    ]
