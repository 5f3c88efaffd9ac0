"""Which axis is time, in a model that does not say."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Shape, Shape_i

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.nodes import Variable, is_tensor
from .axes import Axes
from .observations import find_observations, is_recursive, may_hold_time

_DATES = ("date", "period")  # as pandas calls them


def find_time(model: Any, time_dim: str) -> Axes:
    """Return the model's axes. With no dimension ``time``, it is what paths and observations run along."""
    concrete = Concrete()
    if time_dim in model.dim_lengths:
        return Axes(model, time_dim, int(concrete.value(model.dim_lengths[time_dim])), concrete)
    if time_dim != "time":
        raise UnfilterableModelError(
            f"The model has no dimension {time_dim!r}; it has {list(model.dim_lengths)}. "
            "Declare it in the model's coords, and name it in the dims of what varies in time."
        )
    axes = Axes(model, time_dim, steps := _count_steps(model, concrete), concrete)
    if steps == 1 and any(_recursions(model.basic_RVs, concrete)):
        _refuse("any axis, since there is only one step")
    uses = [
        (dim, variable, axis)
        for variable, dims in axes.dims.items()
        for axis, dim in enumerate(dims)
        if dim and concrete.shape(variable)[axis] == steps
    ]
    names = {dim for dim, variable, axis in uses if axes.recurs(variable, axis)}
    if not names and not any(_recursions(model.basic_RVs, concrete)):
        names = {dim for dim, _, _ in uses}
        names = set(_dated(model)) & names or names
    elif not names:  # a name on another axis of the same length is no name for time
        names = {dim for dim, variable, _ in uses if concrete.shape(variable).count(steps) == 1}
    if len(names) > 1:
        _refuse(f"any of {sorted(names)}")
    return Axes(model, names.pop(), steps, concrete) if names else axes


def check_order(model: Any, time_dim: str, remembers: bool) -> None:
    """Refuse numbers or dates as the coordinate of time, unless they run forwards.

    If a step ``remembers`` the last, the model itself is wrong. Otherwise only its steps are.
    """
    labels = pd.Index(list(model.coords.get(time_dim) or ()), tupleize_cols=False)
    if not labels.inferred_type.startswith(("integer", "floating", "mixed-integer-float", *_DATES, "time")):
        return
    if (back := np.flatnonzero(labels[1:] < labels[:-1])).size:
        raise (ValueError if remembers else UnfilterableModelError)(
            f"The coordinate {time_dim!r} is not in order: {labels[back[0] + 1]} comes after "
            f"{labels[back[0]]}. A filter takes its steps as they lie, so sort the data by time."
        )


def _count_steps(model: Any, concrete: Concrete) -> int:
    observations = find_observations(model)
    observed = {length for observation in observations for length in observation.values.shape}
    free, derived, walks = (
        {n for variable in variables for n in concrete.shape(variable)}
        for variables in (model.free_RVs, model.deterministics, filter(is_recursive, model.free_RVs))
    )
    declared, lengths = free | derived, set()
    for length, lags in _recursions([*model.observed_RVs, *model.potentials], concrete):
        # A path may have its first values apart from its recursion, or one more that is not observed.
        near = [n for n in observed if -1 <= n - length <= lags]
        whole = max((n for n in declared if 0 <= n - length <= lags), default=length)
        if whole in free:  # and where only y[1:] is observed, time is still the axis of the path to report
            near = [n for n in near if n in (free if whole in walks else declared)]
        lengths.add(min(near, key=lambda n: abs(n - whole)) if near else whole)
    dated = {len(model.coords[dim]) for dim in _dated(model)}
    lengths = lengths & observed or lengths or observed - {1} or observed
    lengths = lengths & dated or lengths
    if not lengths:
        raise UnfilterableModelError("No observed variable of the model varies in time. Observe a series.")
    if len(lengths) > 1:
        _refuse(f"an axis of any of the lengths {sorted(lengths)}")
    return lengths.pop()


def _recursions(outputs: list[Variable], concrete: Concrete) -> Iterator[tuple[int, int]]:
    """Yield the length of each random cumulative sum and scan, and how many values it may start from."""
    seen, pending = set[Variable](), list(outputs)
    while pending:
        variable = pending.pop()
        if variable in seen or not (is_tensor(variable) and concrete.is_random(variable)):
            continue
        seen.add(variable)
        node = variable.owner
        if isinstance(node.op, CumOp):
            yield concrete.shape(variable)[node.op.axis or 0], 1
        elif isinstance(node.op, Scan) and not node.op.info.as_while:
            lags = [-min(taps) for taps in node.op.info.mit_sot_in_slices]
            yield int(concrete.value(node.inputs[0])), max([1, *lags])
        if not isinstance(node.op, Shape | Shape_i):
            pending += [concrete.inline(variable)] if may_hold_time(node.op) else node.inputs


def _dated(model: Any) -> list[str]:
    kinds = {dim: pd.api.types.infer_dtype(labels[:9]) for dim, labels in model.coords.items() if labels}
    return [dim for dim, kind in kinds.items() if kind.startswith(_DATES)]


def _refuse(choices: str) -> NoReturn:
    raise UnfilterableModelError(
        f"Cannot tell which axis is time: it could be {choices}. "
        "Name that dimension in the model's dims, and pass it as time_dim=."
    )
