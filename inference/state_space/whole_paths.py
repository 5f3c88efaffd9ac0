"""Deterministics that no single step can report: those by row, and those of the whole path."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from ..graph.interpreter import BatchedFunction
from ..graph.nodes import Variable, is_tensor, substitute
from ..numerics.arrays import Array
from .steps import UnrolledModel

_BATCH_VALUES = 2**20  # in one pass of the interpreter


@dataclass(frozen=True, eq=False)
class PathFunction:
    """A ``Deterministic`` as a function of whole free variables, on the model's own data."""

    inputs: tuple[str, ...]
    function: BatchedFunction
    shape: tuple[int, ...]

    @classmethod
    def of(cls, variable: Variable, unrolled: UnrolledModel) -> Self | None:
        """Return its function, or None if it reads something that is not drawn, such as a missing value."""
        model, concrete = unrolled.model, unrolled.axes.concrete
        known = {*unrolled.free, *model.observed_RVs}
        free: dict[Variable, Variable] = {}
        data: dict[Variable, Variable] = {}
        for parent in ancestors([variable], known):
            if parent in model.observed_RVs or (isinstance(parent, SharedVariable) and is_tensor(parent)):
                value: Any = concrete.value(model.rvs_to_values.get(parent, parent))
                data[parent] = pt.constant(np.array(value, parent.dtype))
            elif parent in known:
                free[parent] = parent.type()
            elif isinstance(parent.type, RandomType):
                return None
        function = BatchedFunction([pt.vector(), *free.values()], [], substitute([variable], free | data))
        return cls(tuple(parent.name for parent in free), function, concrete.shape(variable))

    def __call__(self, values: Mapping[str, Array]) -> Array:
        """Evaluate at draws of the free variables, which are their last axis and the result's."""
        count = next(iter(values.values())).shape[-1]
        inputs = [
            values[name].astype(variable.dtype, copy=False)
            for name, variable in zip(self.inputs, self.function.particle_inputs[1:], strict=True)
        ]
        inputs.insert(0, np.empty((0, count)))
        size = max(_BATCH_VALUES // max(1, math.prod(self.shape), *(x.size // count for x in inputs)), 1)
        result = np.empty((*self.shape, count), self.function.outputs[0].dtype)
        for start in range(0, count, size):
            (result[..., start : start + size],) = self.function(
                *(x[..., start : start + size] for x in inputs)
            )
        return result
