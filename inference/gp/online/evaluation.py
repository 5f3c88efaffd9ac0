"""Running a small PyTensor graph as a list of NumPy calls.

A step evaluates its kernel dozens of times on small matrices. PyTensor's interpreter then spends more on its
checks than on arithmetic, while its compiler takes seconds and gives up NumPy's vectorised ``exp``.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Constant, FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from ..covariance import interpret


def as_numpy(inputs: list[Any], outputs: list[Any]) -> Callable[..., list[Any]]:
    """Return a function of ``inputs``. It keeps nothing between calls, so threads may share it."""
    graph = FunctionGraph(inputs, outputs, clone=True)
    MergeOptimizer().rewrite(graph)
    slot = {
        variable: index for index, variable in enumerate({*graph.inputs, *graph.variables, *graph.outputs})
    }
    constants = [variable.data if isinstance(variable, Constant) else None for variable in slot]
    nodes = graph.toposort()
    last_use = {variable: node for node in nodes for variable in node.inputs}
    program = [
        (
            _operation(node),
            [slot[variable] for variable in node.inputs],
            [slot[variable] for variable in node.outputs],
            [slot[used] for used in node.inputs if last_use[used] is node and used not in graph.outputs],
        )
        for node in nodes
    ]
    arguments, results = ([slot[variable] for variable in ends] for ends in (graph.inputs, graph.outputs))

    def run(*given: Any) -> list[Any]:
        values = constants.copy()
        for index, value in zip(arguments, given, strict=True):
            values[index] = value
        for operation, reads, writes, finished in program:
            computed = operation(*[values[index] for index in reads])
            for index, value in zip(writes, computed, strict=True):
                values[index] = value
            for index in finished:  # freed memory is still in the cache when it is next handed out
                values[index] = None
        return [values[index] for index in results]

    return run


def _operation(node: Any) -> Callable[..., Any]:
    """Return a function from a node's inputs to the list of its outputs."""
    op = node.op
    if isinstance(op, DimShuffle) and not op.drop:
        expanded = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        return lambda value: [np.asarray(value).transpose(op.shuffle)[expanded]]
    if isinstance(op, Sum) and node.outputs[0].dtype == "float64":
        return lambda value: [np.add.reduce(value, axis=op.axis)]
    if isinstance(op, Elemwise) and node.outputs[0].dtype == "float64":
        name = "clip" if op == pt.clip else getattr(op.scalar_op, "nfunc_spec", ("",))[0]
        function = getattr(np, name, None)
        if function and getattr(function, "nin", 3) == len(node.inputs):
            return lambda *values: [function(*values)]
    if isinstance(op, Elemwise | OpFromGraph):
        inputs = [variable.type() for variable in node.inputs]
        return interpret(inputs, op.make_node(*inputs).outputs)

    def perform(*values: Any) -> list[Any]:
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, values, cells)
        return [cell[0] for cell in cells]

    return perform
