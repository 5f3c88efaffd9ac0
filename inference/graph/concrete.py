"""Shapes and values in a model's graph, worked out one node at a time with nothing compiled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.shape import Shape, Shape_i

from .interpreter import plain_call
from .nodes import Variable, is_draw, is_tensor


class Concrete:
    """Answers questions about a graph under the model's own data, remembering the answers.

    Parameters
    ----------
    given : mapping from variable to array
        Values for inputs and random variables. Shapes need none.
    iterations : int, optional
        Stop every loop after this many.
    """

    def __init__(self, given: Mapping[Variable, Any] | None = None, iterations: int | None = None) -> None:
        self._values, self._iterations = dict(given or {}), iterations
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
        if node is None or (is_draw(variable) and not isinstance(node.op, DiracDeltaRV)):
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
            results = plain_call(node, self._iterations)(1, *inputs)
        self._values.update(zip(node.outputs, results, strict=True))
        return results[variable.index]
