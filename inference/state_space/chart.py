"""A step's new entries as unconstrained coordinates: what NUTS would sample, one step at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from ..graph.concrete import Concrete
from ..graph.interpreter import BatchedFunction
from ..graph.nodes import Variable, is_draw, is_real, substitute
from .axes import viewed
from .noise import SLOW_QUANTILES, Noise


@dataclass(frozen=True)
class Chart:
    """Both functions take the stage's reads after the arguments listed."""

    size: int
    enter: BatchedFunction  # (last state, coordinates) -> the state's rows, and the coordinates' log density
    locate: BatchedFunction  # (last state, the new entries end to end) -> coordinates
    is_whole: bool = True  # if not, ``enter`` draws the discrete entries, which have no coordinates


def chart_of(
    entries: Sequence[tuple[Variable, Variable, Any]],
    contents: Sequence[Variable],
    past: Mapping[Variable, Variable],
    density: BatchedFunction | None,
) -> Chart | None:
    """Return the chart of a step, unless its continuous entries have no density of their own.

    Parameters
    ----------
    entries
        For each new entry: its graph, the model's free variable, and that variable's transform.
    contents
        What the state holds after the step.
    past
        What it held before, in terms of the last state.
    density
        From the last state and the state to the continuous entries' log density.
    """
    if density is None:
        return None
    concrete, (before, after) = Concrete(), density.particle_inputs
    coordinates, given = pt.dvector("coordinates"), pt.dvector("entries")
    forward, jacobian, size, used = [pt.zeros(0)], pt.constant(0.0, dtype="float64"), 0, 0
    known, parts = dict[Variable, Variable](), dict[Variable, list[tuple[Any, Variable]]]()
    for entry, variable, transform in entries:
        held, shape = viewed(entry), concrete.shape(entry)
        value = given[used : (used := used + math.prod(shape))].reshape(shape)
        if not is_real(entry):
            continue
        inputs = held.owner.inputs if held.owner and type(held.owner.op) is type(variable.owner.op) else ()
        try:
            moved = value if transform is None else transform.forward(value, *inputs)
            moved_shape = concrete.shape(entry if transform is None else transform.forward(entry, *inputs))
        except (TypeError, ValueError, IndexError, NotImplementedError):  # it needs bounds that are not here
            return None
        own = coordinates[size : (size := size + math.prod(moved_shape))].reshape(moved_shape)
        if transform is not None:
            jacobian += transform.log_jac_det(own, *inputs).sum()
        forward.append(moved.reshape((-1,)))
        numbers = pt.constant(
            np.arange(math.prod(concrete.shape(held))).reshape(concrete.shape(held)), dtype=held.dtype
        )
        places = np.ravel(concrete.value(substitute([entry], {held: numbers})[0])).astype(int)
        parts.setdefault(held, []).append(
            (places, own if transform is None else transform.backward(own, *inputs))
        )
    for held, pieces in parts.items():
        places, shape = np.concatenate([places for places, _ in pieces]), concrete.shape(held)
        if sorted(places) != list(range(math.prod(shape))):
            return None
        flat = pt.concatenate([value.reshape((-1,)) for _, value in pieces])
        known[held] = pt.specify_shape(flat[np.argsort(places)].reshape(shape), shape).astype(held.dtype)

    rows, is_whole = substitute(contents, known), all(is_real(entry) for entry, _, _ in entries)
    if not is_whole:
        noise = Noise(SLOW_QUANTILES)
        rows = noise.substitute(rows, known=past)
        if noise.size:
            return None
    state = pt.concatenate([pt.zeros(0), *(row.astype("float64").reshape((-1,)) for row in rows)])
    state = pt.specify_shape(state, after.type.shape)
    (log_density,) = substitute(density.outputs, {after: state})
    state, log_density, located = substitute([state, log_density + jacobian, pt.concatenate(forward)], past)
    if any(map(is_draw, ancestors([state, log_density, located] if is_whole else [located]))):
        return None
    return Chart(
        size,
        BatchedFunction([before, coordinates], density.data_inputs, [state, log_density]),
        BatchedFunction([before, given], density.data_inputs, [located]),
        is_whole,
    )
