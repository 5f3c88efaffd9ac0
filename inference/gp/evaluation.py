"""Running a small PyTensor graph as a list of NumPy calls.

A fit evaluates its kernel dozens of times on small matrices. PyTensor's interpreter then spends more on its
checks than on arithmetic, while its compiler takes seconds and gives up NumPy's vectorised ``exp``.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant, FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum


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


def interpret(inputs: list[Any], outputs: list[Any], simplify: bool = True) -> Callable[..., list[Any]]:
    """Return :func:`as_numpy` of any graph, with checks of the arguments.

    To ``simplify`` the graph takes PyTensor about a tenth of a second, which repays only many calls.
    """
    outputs = rewrite_graph(outputs, include=(), custom_rewrite=in2out(_clip_by_ufuncs, _inline))
    if simplify:
        outputs = rewrite_graph(outputs, include=("fast_compile",), clone=True)
    shared = [variable for variable in graph_inputs(outputs) if isinstance(variable, SharedVariable)]
    program = as_numpy([*inputs, *shared], outputs)

    def run(*values: Any) -> list[Any]:
        given = [variable.type.filter(value) for variable, value in zip(inputs, values, strict=True)]
        with np.errstate(all="ignore"):  # a switch evaluates the branch that it does not take
            return program(*given, *(variable.get_value() for variable in shared))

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
        function: Any = getattr(np, name, None)
        if function in (np.add, np.multiply) and len(node.inputs) > 2:
            order = np.argsort([-sum(one.broadcastable) for one in node.inputs], kind="stable").tolist()
            return lambda *values: [reduce(function, [values[at] for at in order])]  # the smallest first
        if function and getattr(function, "nin", 3) == len(node.inputs):
            return lambda *values: [function(*values)]
    if isinstance(op, OpFromGraph) or op == pt.clip:
        inputs = [variable.type() for variable in node.inputs]
        return interpret(inputs, op.make_node(*inputs).outputs)

    def perform(*values: Any) -> list[Any]:
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, [np.asarray(one) for one in values] if isinstance(op, Elemwise) else values, cells)
        return [cell[0] for cell in cells]

    return perform


@node_rewriter([pt.clip])
def _clip_by_ufuncs(fgraph: Any, node: Any) -> list[Any]:
    """Without a compiler, PyTensor clips one element at a time in Python."""
    value, low, high = node.inputs
    return [pt.minimum(pt.maximum(value, low), high).astype(node.outputs[0].dtype)]


@node_rewriter([OpFromGraph])
def _inline(fgraph: Any, node: Any) -> list[Any]:
    """A nested graph, such as that of ``pt.diag``, would call the compiler after all."""
    return node.op.fgraph.bind(dict(zip(node.op.fgraph.inputs, node.inputs, strict=True)))
