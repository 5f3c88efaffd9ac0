"""Write random draws as functions of standard normal noise.

A step is then a plain function of the last state and a noise vector. The bootstrap filter feeds it fresh
noise, and the guided filter feeds it noise that leans towards the observation; either way the prior density
of the noise is known, so the weights are exact. A draw with no such form stays in the graph and comes from
its prior.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _icdf
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import LogNormalRV, MvNormalRV, NormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from ..graph.concrete import Concrete
from ..graph.nodes import Variable, bound, can_inline, is_draw, is_tensor
from .validity import valid_inputs

SLOW_QUANTILES = ("gamma", "invgamma", "beta", "halfnormal", "exponential", "uniform")
"""Families that are quicker to draw from than to invert."""

_ROUNDING = 1e-12  # of a variance
_FAR_TAIL = 20.0  # erfc underflows a little further out, at 26


class Noise:
    """Hands out consecutive parts of one noise vector, ``vector``, of which ``size`` entries are in use.

    Draws from the families in ``direct`` stay as they are.
    """

    def __init__(self, direct: Container[str] = ()) -> None:
        self._direct = direct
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
            inputs = valid_inputs(variable) if is_draw(variable) and is_tensor(variable) else node.inputs
            if is_draw(variable) and can_inline(node.op):
                self._done[variable] = self._visit(bound(node, inputs)[variable.index])
                return self._done[variable]
            copy = node.clone_with_new_inputs([self._visit(parent) for parent in inputs], strict=False)
            self._done.update(zip(node.outputs, copy.outputs, strict=True))
            drawn = isinstance(node.op, RandomVariable) and node.op.name not in self._direct
            if drawn and node.outputs[1].dtype.startswith("float"):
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
    if isinstance(op, MvNormalRV) and op.method != "cholesky":  # the other methods allow a singular matrix
        return parameters[0] + (_semidefinite_root(parameters[1], shape[-1]) * take()[..., None, :]).sum(-1)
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
    # A probability near 1 rounds to it above 8 SDs, so the upper tail goes by the log of the mass above it.
    noise = take()
    if op.name in _BY_NOISE:
        return _BY_NOISE[op.name](noise, *parameters).astype(draw.dtype)
    lower = graph_replace(quantile, {probability: pt.erfc(-noise / np.sqrt(2)) / 2})
    if op.name not in _BY_UPPER_TAIL:
        return lower
    value = pt.switch(noise > 0, _BY_UPPER_TAIL[op.name](_log_tail(noise), *parameters), lower)
    return pt.switch(pt.eq(parameters[0], 0), 0.0, value) if op.name == "gamma" else value


def _semidefinite_root(covariance: Variable, size: int) -> Variable:
    """Return a Cholesky factor, with a column of zeros for each entry that those before it determine."""
    rest, columns = covariance, []
    for j in range(size):
        pivot, rounding = rest[..., j, j, None], _ROUNDING * covariance[..., j, j, None]
        scale = pt.switch(abs(pivot) <= rounding, 0.0, 1 / pt.sqrt(pivot))
        columns.append(rest[..., j] * scale * (np.arange(size) >= j))
        rest = rest - columns[-1][..., :, None] * columns[-1][..., None, :]
    return pt.stack(columns, axis=-1)


def _log_tail(noise: Variable) -> Variable:
    """Return the log of a standard normal's mass beyond ``abs(noise)``, which never underflows."""
    return pt.log(pt.erfcx(abs(noise) / np.sqrt(2)) / 2) - noise**2 / 2


def _symmetric(distance: Callable[[Variable], Variable]) -> Callable[..., Variable]:
    return lambda noise, centre, scale: (
        centre + _scaled(scale, pt.sign(noise) * distance(_log_tail(noise)), 0)
    )


def _truncated_normal(noise: Variable, mean: Any, sd: Any, low: Any, high: Any) -> Variable:
    below = pt.erfc(-noise / np.sqrt(2)) / 2
    above = pt.erfc(noise / np.sqrt(2)) / 2
    low = (low - mean) / sd / np.sqrt(2)
    high = (high - mean) / sd / np.sqrt(2)
    under = above * pt.erfc(-low) + below * pt.erfc(-high)
    over = above * pt.erfc(low) + below * pt.erfc(high)
    central = pt.switch(under < over, -1, 1) * pt.erfcinv(pt.minimum(under, over))
    mirrored = [
        pt.switch(low > 0, *pair) for pair in ((low, -high), (high, -low), (above, below), (below, above))
    ]
    far = pt.switch(low > 0, 1, -1) * _far_quantile(*mirrored)
    return mean + _scaled(sd, np.sqrt(2) * pt.switch(mirrored[0] > _FAR_TAIL, far, central), 0)


def _far_quantile(near: Variable, far: Variable, outer: Variable, inner: Variable) -> Variable:
    """Solve ``erfc(x) = outer erfc(near) + inner erfc(far)`` for a large ``near``, by one Newton step."""
    near = pt.maximum(near, _FAR_TAIL)  # so that it is finite where it is not used
    far = pt.maximum(far, near)
    ratio = pt.erfcx(far) / pt.erfcx(near) * pt.exp(near**2 - far**2)
    start = pt.sqrt(near**2 - pt.log(outer + inner * ratio))
    return start + pt.log(pt.erfcx(start) / pt.erfcx(near)) * pt.erfcx(start) * np.sqrt(np.pi) / 2


def _gumbel(tail: Variable, centre: Variable, scale: Variable) -> Variable:
    return centre - _scaled(scale, pt.switch(tail < -40, tail, pt.log(-pt.log1mexp(tail))), 0)


_BY_NOISE: dict[str, Callable[..., Variable]] = {
    "laplace": _symmetric(lambda tail: -np.log(2) - tail),
    "logistic": _symmetric(lambda tail: pt.log1mexp(tail) - tail),
    "cauchy": _symmetric(lambda tail: 1 / pt.tan(np.pi * pt.exp(tail))),
    "truncated_normal": _truncated_normal,
}
_BY_UPPER_TAIL: dict[str, Callable[..., Variable]] = {
    "exponential": lambda tail, scale: _scaled(scale, -tail, 0),
    "gumbel": _gumbel,
    "weibull": lambda tail, shape, scale: _scaled(scale, (-tail) ** (1 / shape), 0),
    "pareto": lambda tail, shape, least: least * pt.exp(-tail / shape),
    "halfnormal": lambda tail, low, sd: low + _scaled(sd, np.sqrt(2) * pt.erfcinv(pt.exp(tail)), 0),
    "halfcauchy": lambda tail, *scale: _scaled(scale[-1], 1 / pt.tan(np.pi * pt.exp(tail) / 2), 0),
    "gamma": lambda tail, shape, scale: _scaled(scale, pt.gammainccinv(shape, pt.exp(tail)), 0),
    "invgamma": lambda tail, shape, scale: _scaled(scale, 1 / pt.gammaincinv(shape, pt.exp(tail)), 0),
    "moyal": lambda tail, centre, scale: centre - _scaled(scale, pt.log(2 * pt.erfinv(pt.exp(tail)) ** 2), 0),
}


def _scaled(spread: Variable, noise: Variable, support: int) -> Variable:
    """Multiply by a standard deviation, or by the root of a covariance matrix."""
    if support:
        return (pt.linalg.cholesky(spread) * noise[..., None, :]).sum(axis=-1)
    return pt.switch(spread >= 0, spread, np.nan) * noise
