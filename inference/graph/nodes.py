"""Small questions about a PyTensor graph, and replacing parts of one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

type Variable = Any
"""A PyTensor variable."""


def is_draw(variable: Variable) -> bool:
    """Whether ``variable`` is the output of a distribution."""
    return variable.owner is not None and isinstance(
        variable.owner.op, RandomVariable | SymbolicRandomVariable
    )


def is_tensor(variable: Variable) -> bool:
    """Whether ``variable`` is an array, and not a generator, a slice bound or ``None``."""
    return isinstance(variable.type, pt.TensorType)


def is_real(variable: Variable) -> bool:
    """Whether a tensor holds floats, of any precision."""
    return variable.dtype.startswith("float")


def can_inline(op: Any) -> bool:
    """Whether ``op`` is a composite of other operations, with no open-ended loop among them."""
    return isinstance(op, OpFromGraph) and not any(
        isinstance(node.op, Scan) and node.op.info.as_while for node in op.fgraph.toposort()
    )


def bound(node: Any, inputs: Sequence[Variable]) -> list[Variable]:
    """Return the outputs of a composite operation on ``inputs``, in terms of the operations inside it."""
    return node.op.fgraph.bind(list(inputs))


def substitute(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """Return ``outputs`` with variables replaced. What does not depend on them is shared, not copied."""
    done = dict(replacements)
    for node in toposort(outputs, blockers=replacements):
        if any(parent in done for parent in node.inputs):
            copy = node.clone_with_new_inputs(
                [done.get(parent, parent) for parent in node.inputs], strict=False
            )
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                done.setdefault(old, new)
    return [done.get(output, output) for output in outputs]


def perform(node: Any, inputs: list[Any]) -> list[Any]:
    """Run one node's Python implementation."""
    if isinstance(node.op, Elemwise) and node.outputs[0].dtype.startswith("float"):
        inputs = [np.asarray(x, dtype=float) for x in inputs]  # or NumPy takes the reciprocal of 8 to be 0
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, inputs, storage)
    return [cell[0] for cell in storage]


def stabilised(outputs: Sequence[Variable]) -> list[Variable]:
    """Apply the rewrites that PyMC relies on for accuracy, such as log(sigmoid(x)) -> -softplus(-x)."""
    return rewrite_graph(clone_replace(list(outputs)), include=("canonicalize", "stabilize"))
