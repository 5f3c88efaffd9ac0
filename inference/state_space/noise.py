"""Write random draws as functions of standard normal noise.

A step is then a plain function of the last state and a noise vector. The bootstrap filter feeds it fresh
noise, and the guided filter feeds it noise that leans towards the observation; either way the prior density
of the noise is known, so the weights are exact. A draw with no such form stays in the graph and comes from
its prior.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _icdf
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import LogNormalRV, MvNormalRV, NormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from ..graph.concrete import Concrete, Variable, can_inline, is_draw


class Noise:
    """Hands out consecutive parts of one noise vector, ``vector``, of which ``size`` entries are in use."""

    def __init__(self) -> None:
        self.vector = pt.vector("noise", dtype="float64")
        self.size = 0
        self._concrete = Concrete()
        self._done: dict[Variable, Variable] = {}

    def substitute(self, outputs: Sequence[Variable], known: Iterable[Variable] = ()) -> list[Variable]:
        """Rewrite the draws in ``outputs``, short of ``known``. Calls agree on the draws that they share."""
        self._done |= {variable: variable for variable in known}
        results = [self._visit(output) for output in outputs]
        self._done |= {variable: variable for variable in ancestors(results) if variable not in self._done}
        return results

    def _visit(self, variable: Variable) -> Variable:
        node = variable.owner
        if node is None:
            return variable
        if isinstance(node.op, Shape | Shape_i):
            with suppress(NotImplementedError):  # only a count of rows is unknown
                return pt.constant(self._concrete.value(variable))
        if variable not in self._done:
            if is_draw(variable) and can_inline(node.op):
                self._done[variable] = self._visit(self._concrete.inline(variable))
                return self._done[variable]
            copy = node.clone_with_new_inputs([self._visit(parent) for parent in node.inputs], strict=False)
            self._done.update(zip(node.outputs, copy.outputs, strict=True))
            if isinstance(node.op, RandomVariable) and node.outputs[1].dtype.startswith("float"):
                shape = self._concrete.shape(node.outputs[1])
                self._done[node.outputs[1]] = _from_noise(copy.outputs[1], shape, lambda: self._take(shape))
        return self._done[variable]

    def _take(self, shape: tuple[int, ...]) -> Variable:
        start, self.size = self.size, self.size + math.prod(shape)
        return self.vector[start : self.size].reshape(shape)


def _from_noise(draw: Variable, shape: tuple[int, ...], take: Callable[[], Variable]) -> Variable:
    op = draw.owner.op
    parameters = op.dist_params(draw.owner)
    if isinstance(op, pm.StudentT.rv_type | pm.MvStudentT.rv_type):
        # Given its random scale a Student-t is Gaussian, which the guided proposal handles best.
        freedom, centre, spread = parameters
        stretch = pt.sqrt(freedom / pm.ChiSquared.dist(freedom, size=shape[: len(shape) - op.ndim_supp]))
        return centre + pt.shape_padright(stretch, op.ndim_supp) * _scaled(spread, take(), op.ndim_supp)
    if isinstance(op, NormalRV | LogNormalRV | MvNormalRV):
        value = parameters[0] + _scaled(parameters[1], take(), op.ndim_supp)
        return pt.exp(value) if isinstance(op, LogNormalRV) else value
    if _icdf.dispatch(type(op)) is _icdf.dispatch(object):
        return draw
    probability = pt.tensor(dtype="float64", shape=shape)
    try:
        quantile = _icdf(op, probability, *draw.owner.inputs)
    except NotImplementedError:
        return draw
    return graph_replace(quantile, {probability: pt.erfc(-take() / np.sqrt(2)) / 2})


def _scaled(spread: Variable, noise: Variable, support: int) -> Variable:
    """Multiply by a standard deviation, or by the root of a covariance matrix."""
    if support:
        return (pt.linalg.cholesky(spread) * noise[..., None, :]).sum(axis=-1)
    return pt.switch(spread >= 0, spread, np.nan) * noise
