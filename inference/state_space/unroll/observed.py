"""An observed time series distribution, such as ``AR`` or ``GARCH11``, whose past is its own data."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from ...graph.nodes import Variable, substitute
from ..axes import viewed
from ..observations import log_densities
from .unroller import Unroller


def observe_series(
    unroller: Unroller, distribution: Variable, value: Variable, axis: int
) -> tuple[Variable, Variable]:
    """Return the log density of this step's value given the past, and the value that later steps will see.

    That is the observed value or, where it is missing as in a forecast, a draw.
    """
    known, seen = set(unroller.sites), unroller.window(value, axis, unroller.step)
    unroller.observing = True
    window = unroller.redraw(distribution, axis, unroller.step)
    unroller.observing = False
    own = {site for site, owner in unroller.sites.items() if owner is None and site not in known}
    older = {variable for variable, born in unroller.born.items() if born < unroller.step}
    given = older | {v for v in unroller.born if own.isdisjoint(ancestors([v], older))}

    drawn = viewed(window)
    entries = np.arange(np.prod(shape := unroller.concrete.shape(drawn))).reshape(shape)
    order = unroller.concrete.value(substitute([window], {drawn: pt.constant(entries, dtype=drawn.dtype)})[0])
    seen = pt.specify_shape(seen.ravel()[np.argsort(order.ravel())].reshape(shape), shape)
    missing = pt.isnan(seen)
    try:
        (density,) = log_densities({drawn: pt.switch(missing, 1.0, seen).astype(drawn.dtype)}, given)
    except (RuntimeError, ValueError, UserWarning) as error:
        raise NotImplementedError("PyMC finds no density for one step of it. Use one draw a step") from error
    absent = missing.all(axis=tuple(range(density.ndim, missing.ndim)))
    filled = pt.switch(missing, drawn, seen).astype(drawn.dtype)
    unroller.replace(drawn, filled)
    return pt.switch(absent, 0.0, density).sum(), substitute([window], {drawn: filled})[0]
