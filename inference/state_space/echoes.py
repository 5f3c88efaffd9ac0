"""Find the observations that a model reads back, as autoregressions and exponential smoothing do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import numpy as np
from pytensor.graph.traversal import ancestors

from ..graph.interpreter import BatchedFunction
from ..graph.nodes import is_draw
from ..numerics.arrays import Array
from .feeds import Feed, Feeds, StepData
from .stage import Stage

_CONVINCING = 8
"""Two series that agree through this many changes of slope do not do so by chance."""


@dataclass(frozen=True)
class Echo:
    """An observed variable that the model reads back."""

    name: str
    source: str  # the feed that holds it: the variable itself, or the pm.Data that it is a slice of
    copies: dict[str, int]  # covariates whose values are its own, from so many steps before
    read_from: frozenset[str]  # the copies, and the source unless it is only scored
    lags: int  # the furthest back that it is read
    shape: tuple[int, ...]  # at one step

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def find_echoes(stages: Sequence[Stage], feeds: Feeds) -> tuple[Echo, ...]:
    """Return the observed variables that are read back, each after those that it reads at its own step."""
    last, echoes = stages[-1], {}
    sources = {name: dict(feeds.slices).get(name, name) for name in last.predictions}
    covariates = [feed for name, feed in feeds.by_name.items() if name not in (*sources, *sources.values())]
    for name, prediction in last.predictions.items():
        feed, source, own = feeds.by_name[name], sources[name], _read_now(last, [prediction])
        shifts = {covariate.name: _shift(covariate, feed) for covariate in covariates}
        copies = {x: shift for x, shift in shifts.items() if shift or (shift == 0 and x not in own)}
        held = copies | {source: 0}
        lags = [read.lag + held[read.name] for stage in stages for read in stage.reads if read.name in held]
        others = [function for other, function in last.predictions.items() if other != name]
        # An observed series, such as pm.AR, holds its own draw in the state, and its prediction draws none.
        is_drawn = any(map(is_draw, ancestors(prediction.outputs)))
        is_read_now = source in _read_now(last, [last.advance, *last.reports.values(), *others])
        is_lagged = any(read.lag and read.name == source for stage in stages for read in stage.reads)
        read_from = frozenset([*copies, source] if is_lagged or (is_drawn and is_read_now) else copies)
        if feed.index is None and read_from:
            echoes[name] = Echo(name, source, copies, read_from, max(lags, default=0), feed.values.shape[1:])
    needs = {}
    for name in echoes:
        own = _read_now(last, [last.predictions[name]]) - ({name} & feeds.skippable)
        needs[name] = [
            other.name
            for other in echoes.values()
            if other.source in own or any(other.copies.get(x) == 0 for x in own)
        ]
    try:
        return tuple(echoes[name] for name in TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise ValueError(
            f"Cannot draw {sorted(set(error.args[1]))}: the distribution at a step depends on the value "
            "at that same step. Use only earlier values."
        ) from error


def _read_now(stage: Stage, functions: Sequence[BatchedFunction]) -> set[str]:
    used = set(ancestors([output for function in functions for output in function.outputs]))
    inputs = zip(stage.reads, stage.advance.data_inputs, strict=True)
    return {read.name for read, variable in inputs if variable in used and not read.lag}


def _shift(covariate: Feed, observed: Feed) -> int | None:
    """Return how many steps behind the observations a covariate is, if it is a copy of them."""
    if covariate.index or observed.index or covariate.values.shape[1:] != observed.values.shape[1:]:
        return None
    for shift in range(len(observed.values) // 2):
        length = min(len(covariate.values), len(observed.values) - shift)
        copy, series = covariate.values[-length:], observed.values[: len(observed.values) - shift][-length:]
        is_like = not np.any(np.abs(copy[-_CONVINCING:] - series[-_CONVINCING:]) > 0)  # a quick first look
        if is_like and np.all((copy == series) | np.isnan(series)) and is_telling(series):
            return shift
    return None


def is_telling(series: Array) -> bool:
    """Whether a series is irregular enough that whatever agrees with it must have been made from it."""
    return bool((np.abs(np.diff(series, 2, axis=0)) > 1e-9 * np.abs(series[2:])).sum() >= _CONVINCING)


def has_gap(echoes: Sequence[Echo], data: StepData) -> bool:
    """Whether a step lacks a value that the model reads back."""
    return any(np.isnan(data.get(echo.source, 0.0)).any() for echo in echoes)


def reads_gap(echoes: Sequence[Echo], data: StepData) -> bool:
    """Whether the model would read a missing value from a step's data."""
    return any(np.isnan(data.get(name, 0.0)).any() for echo in echoes for name in echo.read_from)


def withheld(echoes: Sequence[Echo], feeds: Feeds, future: Sequence[StepData]) -> list[StepData]:
    """Return some steps' data with all their observations missing, wherever the model holds them."""
    shifts = dict.fromkeys(feeds.observed, 0)
    for echo in echoes:
        shifts |= {echo.name: 0, echo.source: 0, **echo.copies}
    return [
        data | {name: data[name] * np.nan for name in shifts.keys() & data.keys() if shifts[name] <= ahead}
        for ahead, data in enumerate(future)
    ]
