"""What follows from draws of a model's free variables: deterministics, missing values and log likelihoods."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from ..graph.interpreter import Plan
from ..graph.nodes import Variable, stabilised, substitute
from ..numerics.arrays import Array
from .density import data_of, unread_missing_values

MOST_LOG_LIKELIHOODS = 2**25
"""A result holds the log likelihood of each observation at each draw, up to this many in all."""

_CHUNK = 2**22  # numbers in the arrays of one call, roughly


class Outcomes(NamedTuple):
    """Arrays by name, with the draws on a last axis."""

    posterior: dict[str, Array]
    log_likelihood: dict[str, Array]


def outcomes_of(
    model: Any, values: Mapping[str, Array], rng: np.random.Generator, cost: float = 0
) -> Outcomes:
    """Complete ``values``. What reads a free variable that they lack is left out.

    ``cost`` is the operations for one draw, if they are known, which bounds the memory that it needs.
    """
    inputs = {rv: rv.type() for rv in model.free_RVs if rv.name in values}
    missing = [rv for rv in unread_missing_values(model) if rv not in inputs]
    data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    lacking = set(model.free_RVs) - {*inputs, *missing}

    def is_known(variable: Variable) -> bool:
        return lacking.isdisjoint(ancestors([variable], [x for x in (*inputs, *data) if x is not variable]))

    derived = [x for x in (*missing, *model.deterministics) if is_known(x)]
    graphs, scored = substitute(derived, inputs | data), list[str]()
    count = next(iter(values.values())).shape[-1]
    for rv in filter(is_known, data):
        # PyMC takes each random parent for an unknown unless it has been replaced first.
        (alone,) = substitute(
            [rv], inputs | {other: value for other, value in data.items() if other is not rv}
        )
        with suppress(NotImplementedError, RuntimeError, ValueError):
            graphs.append(pm.logp(alone, data[rv], warn_rvs=False))
            scored.append(rv.name)

    graphs = stabilised(graphs) if graphs else []
    shared = data_of(graphs)
    plan, given = Plan(list(inputs.values()), list(shared), graphs), [values[rv.name] for rv in inputs]
    results, done, width = list[Array](), 0, 1
    while done < count and graphs:
        arguments = [x[..., done : done + width] for x in given]
        with np.errstate(all="ignore"):
            parts = plan.run(
                [*arguments, *shared.values()], min(width, count - done), int(rng.integers(2**63))
            )
        if not done:
            if sum(x.size for x in parts[len(derived) :]) * count > MOST_LOG_LIKELIHOODS:
                parts, scored = parts[: len(derived)], []
            kinds = [float if x.dtype.startswith("float") else x.dtype for x in graphs]
            results = [np.empty((*x.shape[:-1], count), kind) for x, kind in zip(parts, kinds, strict=False)]
        for result, part in zip(results, parts, strict=False):
            result[..., done : done + width] = part
        done, width = (
            done + width,
            max(int(_CHUNK // max(cost / 8, 8 * sum(x[..., 0].size for x in parts), 1)), 1),
        )
    free = {
        rv.name: values[rv.name].astype(float if rv.dtype.startswith("float") else rv.dtype, copy=False)
        for rv in inputs
    }
    posterior = free | {x.name: result for x, result in zip(derived, results, strict=False)}
    return Outcomes(posterior, dict(zip(scored, results[len(derived) :], strict=True)))
