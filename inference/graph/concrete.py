"""Shapes and values in a model's graph, worked out one node at a time with nothing compiled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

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


def can_inline(op: Any) -> bool:
    """Whether ``op`` is a composite of other operations, with no loop among them."""
    return isinstance(op, OpFromGraph) and not any(isinstance(node.op, Scan) for node in op.fgraph.toposort())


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


class Concrete:
    """Answers questions about a graph under the model's own data, remembering the answers.

    Parameters
    ----------
    given : mapping from variable to array
        Values for inputs and random variables. Shapes need none.
    """

    def __init__(self, given: Mapping[Variable, Any] | None = None) -> None:
        self._values = dict(given or {})
        self._shapes: dict[Variable, tuple[int, ...]] = {}
        self._random: dict[Variable, bool] = {}
        self._inlined: dict[Any, list[Variable]] = {}

    def inline(self, variable: Variable) -> Variable:
        """Return the output of a composite operation in terms of the operations inside it."""
        node = variable.owner
        if node not in self._inlined:
            self._inlined[node] = node.op.fgraph.bind(node.inputs)
        return self._inlined[node][variable.index]

    def is_random(self, variable: Variable) -> bool:
        """Whether the value, and not just the shape, depends on a random variable."""
        if variable not in self._random:
            node = variable.owner
            self._random[variable] = (
                node is not None
                and not isinstance(node.op, Shape | Shape_i)
                and (
                    any(isinstance(parent.type, pt.random.type.RandomType) for parent in node.inputs)
                    or any(self.is_random(parent) for parent in node.inputs)
                )
            )
        return self._random[variable]

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """Return the shape of a tensor."""
        if variable not in self._shapes:
            self._shapes[variable] = self._infer_shape(variable)
        return self._shapes[variable]

    def _infer_shape(self, variable: Variable) -> tuple[int, ...]:
        node = variable.owner
        if None not in variable.type.shape:
            return variable.type.shape
        if node is not None and isinstance(node.op, TruncatedRV):  # it may draw by rejection, in a loop
            return self.shape(node.op.base_rv_op.make_node(*node.inputs[:-2]).default_output())
        if node is not None and isinstance(node.op, Scan) and node.op.info.as_while:
            raise NotImplementedError("it uses a loop whose length is not known beforehand")
        if node is not None and isinstance(node.op, OpFromGraph):
            return self.shape(self.inline(variable))
        if node is None or variable in self._values or not hasattr(node.op, "infer_shape"):
            return np.shape(self.value(variable))
        shapes = [
            tuple(pt.constant(length, dtype="int64") for length in self.shape(parent))
            if is_tensor(parent)
            else None
            for parent in node.inputs
        ]
        try:
            lengths = node.op.infer_shape(node, shapes)[variable.index]
        except (NotImplementedError, ShapeError):
            return np.shape(self.value(variable))
        return tuple(int(self.value(pt.as_tensor(length))) for length in lengths)

    def value(self, variable: Variable) -> NDArray[Any]:
        """Return the value. As in a PyMC model, an invalid parameter makes a log density ``-inf``."""
        if variable not in self._values:
            self._values[variable] = self._compute(variable)
        return self._values[variable]

    def _compute(self, variable: Variable) -> Any:
        node = variable.owner
        if isinstance(variable, Constant):
            return variable.data
        if isinstance(variable, SharedVariable):
            return variable.get_value()
        if node is None or is_draw(variable):
            raise NotImplementedError(f"the value of {variable} is needed where only data may be used")
        if isinstance(node.op, Shape | Shape_i):
            shape = np.array(self.shape(node.inputs[0]), dtype=np.int64)
            return shape if isinstance(node.op, Shape) else shape[node.op.i, ...]
        if isinstance(node.op, OpFromGraph):
            return self.value(self.inline(variable))
        if isinstance(node.op, CheckAndRaise) and not isinstance(node.op, CheckParameterValue):
            return self.value(node.inputs[0])  # PyMC leaves some assertions that it never means to evaluate
        inputs = [self.value(parent) for parent in node.inputs]
        if isinstance(node.op, CheckParameterValue):
            return np.where(all(inputs[1:]), inputs[0], -np.inf)
        with np.errstate(all="ignore"):
            return perform(node, inputs)[variable.index]
