"""Missing entries of an observation: how a model marks them, and draws of them given the other entries."""

from collections.abc import Collection, Iterable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.scalar import EQ, OR, IsNan
from pytensor.tensor.random.basic import MvNormalRV

from ..graph.concrete import Concrete
from ..graph.nodes import Variable, is_draw, substitute
from .feeds import Feeds
from .observations import set_apart
from .stage import Stage


def missing_codes(graph: Iterable[Variable], inputs: Collection[Variable]) -> dict[Variable, float]:
    """Return the ``inputs`` that a graph tests for NaN, each with any number that it treats alike, or NaN.

    pymc-extras writes that test as ``isnan(y) | eq(y, -9999)``.
    """

    def applies(variable: Variable, operation: type) -> bool:
        return isinstance(getattr(variable.owner and variable.owner.op, "scalar_op", None), operation)

    def roots(variable: Variable) -> list[Variable]:
        return [v for v in ancestors([variable]) if v.owner is None and not isinstance(v, Constant)]

    graph = list(graph)
    tests = {v: found[0] for v in graph if applies(v, IsNan) and len(found := roots(v)) == 1}
    codes = {tested: np.nan for tested in tests.values() if tested in inputs}
    for either in (v for v in graph if applies(v, OR)):
        test, other = sorted(either.owner.inputs, key=lambda v: v not in tests)[:2]
        if tests.get(test) in codes and applies(other, EQ) and roots(other) == [tests[test]]:
            for constant in (v for v in other.owner.inputs if not roots(v)):
                codes[tests[test]] = float(np.ravel(Concrete().value(constant))[0])
    return codes


def completed(stage: Stage, feeds: Feeds, name: str) -> Variable:
    """Return an observed variable's entries at one step: as given, or else drawn given the state.

    In a multivariate normal with covariance ``S``, a draw ``d`` becomes a draw given the entries ``g`` by
    ``d + S[:, g] @ inv(S[g, g]) @ (y[g] - d[g])``. For other multivariate rows, see :func:`can_complete`.
    """
    feed, function = feeds.by_name[name], stage.predictions[name]
    inputs = zip(stage.reads, function.data_inputs, strict=True)
    read = next(variable for read, variable in inputs if read.name == name and not read.lag)
    given = pt.expand_dims(read, feed.axis) if feed.index is None else pt.moveaxis(read, 0, feed.axis)
    missing, (drawn,) = pt.isnan(given), function.outputs
    if name in feeds.skippable:  # its distribution is blanked out wherever it is missing
        (drawn,) = substitute([drawn], {read: pt.ones_like(read)})
    if _is_normal_row(drawn) and feed.values.shape[-1] > 1:
        _, covariance = drawn.owner.op.dist_params(drawn.owner)
        root = pt.linalg.cholesky(set_apart(missing, covariance))
        white = pt.linalg.solve_triangular(root, pt.switch(missing, 0.0, given - drawn), lower=True, b_ndim=1)
        weights = pt.linalg.solve_triangular(root.mT, white, lower=False, b_ndim=1)
        drawn = drawn + (covariance * weights[..., None, :]).sum(axis=-1)
    return pt.switch(missing, drawn, given).astype(drawn.dtype)


def can_complete(stage: Stage, name: str) -> bool:
    """Whether :func:`completed` is right for a row that is partly given."""
    (drawn,) = stage.predictions[name].outputs
    is_joint = any(is_draw(v) and v.owner.op.ndim_supp for v in ancestors([drawn]))
    return not is_joint or _is_normal_row(drawn)


def _is_normal_row(drawn: Variable) -> bool:
    return drawn.owner is not None and isinstance(drawn.owner.op, MvNormalRV)
