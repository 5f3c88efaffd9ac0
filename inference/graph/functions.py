"""The interpreter as a plain NumPy function, for graphs of whole-array operations such as a kernel's.

A fit evaluates its kernel dozens of times on small matrices. PyTensor's own interpreter then spends more on
its checks than on arithmetic, while its compiler takes seconds and gives up NumPy's vectorised ``exp``.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs

from .interpreter import Plan, inline_composites


def as_numpy(inputs: list[Any], outputs: list[Any]) -> Callable[..., list[Any]]:
    """Return a function of ``inputs``. It keeps nothing between calls, so threads may share it."""
    graph = FunctionGraph(inputs, inline_composites(outputs), clone=True)
    MergeOptimizer().rewrite(graph)
    plan = Plan([], graph.inputs, graph.outputs)
    return lambda *given: plan.values(given, 1)


def interpret(inputs: list[Any], outputs: list[Any], simplify: bool = True) -> Callable[..., list[Any]]:
    """Return :func:`as_numpy` of any graph, with checks of the arguments.

    To ``simplify`` the graph takes PyTensor about a tenth of a second, which repays only many calls.
    """
    if simplify:
        outputs = rewrite_graph(inline_composites(outputs), include=("fast_compile",), clone=True)
    shared = [variable for variable in graph_inputs(outputs) if isinstance(variable, SharedVariable)]
    program = as_numpy([*inputs, *shared], outputs)

    def run(*values: Any) -> list[Any]:
        given = [variable.type.filter(value) for variable, value in zip(inputs, values, strict=True)]
        with np.errstate(all="ignore"):  # a switch evaluates the branch that it does not take
            return program(*given, *(variable.get_value() for variable in shared))

    return run
