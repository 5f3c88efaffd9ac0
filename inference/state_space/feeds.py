"""The data that one step takes: checked, and in the arrays that the step's functions expect."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from .delays import Delay
from .labels import Axis, in_order

STEP_NUMBER = "step number"
"""The name under which a step reads its own number. No keyword can clash with it."""

type StepData = dict[str, Any]
"""Floats and float arrays by name. Rows come first in arrays that have them."""


@dataclass(frozen=True)
class Feed:
    """An observed variable, or ``pm.Data`` that varies in time."""

    name: str
    values: NDArray[np.float64]  # the model's own, with the time or row axis first
    axis: int  # where the model has that axis
    whole_numbers: bool
    index: str | None = None  # the feed that gives each row's step; None if there is one entry for each step
    first_step: int = 0
    labels: tuple[Any, ...] = ()  # the model's coordinates for the last axis of a step's value
    plain: str = ""  # describes a NumPy array, which has values for the model's own steps alone
    axes: tuple[Axis, ...] = ()  # those of a step's value, or of a row
    read_by: tuple[str, ...] = ()  # the observed variables that read a covariate, if nothing else does


@dataclass(frozen=True)
class Feeds:
    """Everything that a model's steps take."""

    by_name: dict[str, Feed]
    observed: frozenset[str]
    aliases: dict[str, str]  # pm.Data that holds an observed variable's values -> that variable
    steps: int  # in the model's own data
    computed_from: tuple[tuple[str, str], ...] = ()  # an observed variable, and a feed that it comes from
    ambiguous: tuple[str, ...] = ()  # observed variables whose slice could be a lag or a hold-out
    ending: tuple[str, ...] = ()  # potentials whose slice has no meaning past the model's own steps
    fixed_rows: tuple[tuple[str, str], ...] = ()  # a time index, and a potential on it with no data by row
    slices: tuple[tuple[str, str], ...] = ()  # an observed variable, and the feed that it is the end of
    skippable: frozenset[str] = frozenset()  # observed variables that the model reads back, testing for NaN
    delays: tuple[Delay, ...] = ()

    @cached_property
    def _rows_by_step(self) -> dict[str, dict[Any, NDArray[np.int64]]]:
        indexes = [feed for feed in self.by_name.values() if feed.index == feed.name]
        return {feed.name: pd.Series(feed.values).groupby(feed.values).indices for feed in indexes}

    @cached_property
    def _late(self) -> list[str]:
        """The observed variables that the first steps lack."""
        return sorted(name for name in self.observed & self.by_name.keys() if self._first_step(name))

    @cached_property
    def _optional(self) -> list[str]:
        """The covariates that may be missing where their observations are."""
        return [name for name, feed in self.by_name.items() if feed.read_by and not feed.plain]

    def _check_gaps(self, name: str, data: StepData) -> None:
        gaps, feed = np.isnan(data.get(name, 0.0)), self.by_name[name]
        for reader in feed.read_by if gaps.any() else ():
            seen = ~np.isnan(data.get(reader, np.nan))
            shared = seen.ndim if gaps.shape[: seen.ndim] == seen.shape else feed.index is not None
            by_entry = [x.any(axis=tuple(range(shared, x.ndim))) for x in (gaps, seen)]
            if np.logical_and(*by_entry).any():
                raise ValueError(f"{name!r} has missing values where {reader!r} has none. Leave out both.")

    def _first_step(self, name: str) -> int:
        return self.by_name[self.by_name[name].index or name].first_step

    def rows(self, index: str, step: int) -> NDArray[np.int64]:
        """Return the positions of one step's rows in the model's own data."""
        return self._rows_by_step[index].get(step, np.empty(0, dtype=np.int64))

    def steps_of(self, name: str) -> NDArray[np.int64]:
        """Return the step of each of a feed's entries in the model's own data."""
        feed = self.by_name[name]
        if feed.index is None:
            return feed.first_step + np.arange(len(feed.values))
        return self.by_name[feed.index].values.astype(np.int64)

    def own(self, step: int) -> StepData:
        """Return the model's own data at ``step``."""
        data: StepData = {STEP_NUMBER: float(step)}
        for name, feed in self.by_name.items():
            if feed.index is not None:
                data[name] = feed.values[self.rows(feed.index, step)]
            elif step >= feed.first_step:
                data[name] = feed.values[step - feed.first_step]
        return data

    def observe(self, given: Mapping[str, Any], step: int) -> StepData:
        """Like :meth:`parse`, for a step that is to be filtered and not only simulated."""
        for name, source in self.computed_from:
            if source in given and name not in given and step >= self._first_step(name):
                raise ValueError(
                    f"The model computes the observed {name!r} from {source!r}, so give the step both. "
                    "Use NaN for a missing observation."
                )
        self.check_unambiguous(given)
        return self.parse(given, step)

    def check_unambiguous(self, given: Mapping[str, Any]) -> None:
        """Refuse values of an observed variable whose slice does not say which step they belong to."""
        for name in self.ambiguous:
            if not np.all(pd.isna(given.get(name))):
                raise ValueError(
                    f"{name!r} reads a slice that counts back from the last step, so its next value could be "
                    "of this step or of an earlier one. For a lag, observe a slice of pm.Data, as in "
                    "observed=data[1:]. For a hold-out, count from 0, as in path[:80]."
                )

    def parse(self, given: Mapping[str, Any], step: int) -> StepData:
        """Check a user's values for one step. An observed variable that is left out is missing."""
        if self.ending and step >= self.steps:
            raise ValueError(
                f"Step {step} is past the end of {self.ending[0]!r}, which has a stride or a mask, or "
                "counts back from the last step. Give it an entry for every step, "
                "and multiply that by 0 or 1 from pm.Data."
            )
        data: StepData = {STEP_NUMBER: float(step)}
        for key, value in given.items():
            feed = self.by_name.get(self.aliases.get(key, key))
            if feed is None:
                choices = sorted(
                    name for name, feed in self.by_name.items() if feed.index != name and not feed.plain
                )
                raise ValueError(f"The model takes no {key!r} at each step. It takes {choices}.")
            data[feed.name] = self._checked(feed, value)
        if len(data) <= len(self.by_name) or self._rows_by_step:
            self._complete(data, step)
        for name in self._optional:
            self._check_gaps(name, data)
        for delay in self.delays:
            delay.check(data, step)
        for name in self._late:
            if step < (first := self._first_step(name)) and not np.isnan(data.get(name, np.nan)).all():
                raise ValueError(
                    f"{name!r} starts at step {first} in the model, and this is step {step}. Leave it out."
                )
        return data

    def unobserved(self, data: StepData) -> StepData:
        """Return a step's data with every observation missing."""
        return data | {name: data[name] * np.nan for name in self.observed & data.keys()}

    def split(self, given: Mapping[str, Any], steps: int) -> list[dict[str, Any]]:
        """Turn values for several steps, each one value or a sequence of them, into one mapping a step."""
        by_step: list[dict[str, Any]] = [{} for _ in range(steps)]
        for key, value in given.items():
            feed = self.by_name.get(self.aliases.get(key, key))
            if feed is not None and isinstance(value, pd.Series | pd.DataFrame | xr.DataArray):
                value = _by_name(feed, value) if value.ndim > _depth(feed) else value
            ragged = isinstance(value, list | tuple) and len(value) > 0
            depth = 1 + np.ndim(value[0]) if ragged else np.ndim(value)
            several = feed is not None and depth > _depth(feed)
            if several and len(value) != steps:
                raise ValueError(f"{key!r} has values for {len(value)} steps, not {steps}.")
            entries = (value if ragged else np.asarray(value)) if several else [value] * steps
            for data, entry in zip(by_step, entries, strict=True):
                data[key] = entry
        return by_step

    def _checked(self, feed: Feed, value: Any) -> Any:
        name, shape = feed.name, feed.values.shape[1:]
        plain = isinstance(value, float) and not (shape or feed.index)
        if plain and (value.is_integer() if feed.whole_numbers else math.isfinite(value)):
            return value
        if isinstance(value, pd.Series | pd.DataFrame | xr.DataArray) and value.ndim == _depth(feed):
            value = _by_name(feed, value)
        try:
            array = _floats(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name!r} must be numeric: {error}.") from error
        if feed.index is not None:
            array = array.reshape(0, *shape) if array.shape == (0,) else array
            shape = (len(array) if array.ndim else -1, *shape)
        elif value is None:
            array = np.full(shape, np.nan)
        if array.shape != shape:
            expected = shape if feed.index is None else ("rows", *shape[1:])
            raise ValueError(f"{name!r} has shape {array.shape}; one step takes shape {expected}.")
        if np.isinf(array).any():
            raise ValueError(f"{name!r} has infinite values. Use NaN for a missing observation.")
        if name not in self.observed and not feed.read_by and np.isnan(array).any():
            raise ValueError(f"{name!r} has missing values, which only an observed variable may have.")
        if feed.whole_numbers and (array % 1 > 0).any():
            raise ValueError(f"{name!r} must be whole numbers, as it is in the model.")
        return array

    def _complete(self, data: StepData, step: int) -> None:
        """Fill in time indexes and missing observations, and insist on the rest."""
        for name, feed in self.by_name.items():
            if feed.plain and step >= self.steps:
                raise ValueError(
                    f"Step {step} is past the end of {feed.plain}. "
                    "Wrap that in pm.Data, so that each step can be given its value."
                )
            if feed.plain and step >= feed.first_step:
                data[name] = self.own(step)[name]
        for index in self._rows_by_step:
            counts = {
                name: len(data[name]) for name, f in self.by_name.items() if f.index == index and name in data
            }
            if len(set(counts.values())) > 1:
                raise ValueError(f"These must have the same number of rows: {counts}.")
            if index in data and (data[index] != step).any():
                raise ValueError(f"{index!r} must be {step}, the number of this step. It may be left out.")
            # Rows that need no data, such as a potential's, come where the model has them.
            alone = all(f.index != index or name == index for name, f in self.by_name.items())
            potential = dict(self.fixed_rows).get(index)
            own = len(self.rows(index, step)) if alone or potential else 0
            if potential and set(counts.values()) - {own}:
                raise ValueError(
                    f"{sorted(counts)} share their rows with {potential!r}, which has {own} at step {step}. "
                    "Give that many, with NaN for a missing observation."
                )
            data[index] = np.full(max(counts.values(), default=own), float(step))
        for name, feed in self.by_name.items():
            rows = () if feed.index is None else (len(data[feed.index]),)
            if name in data or step < feed.first_step:
                continue
            if name not in self.observed and rows != (0,):
                raise ValueError(f"The step needs a value for {name!r}, which varies in time.")
            data[name] = np.full((*rows, *feed.values.shape[1:]), np.nan)


def _depth(feed: Feed) -> int:
    """Return how many axes one step's value has."""
    return feed.values.ndim - (feed.index is None)


def _by_name(feed: Feed, value: Any) -> Any:
    """Put labelled entries in the model's order. Of an older pickle's axes only the last is known."""
    return in_order(feed.name, value, feed.axes or [(None, feed.labels)])


def _floats(value: Any) -> NDArray[np.float64]:
    """Return a copy as floats, with NaN for None, ``pd.NA`` and masked entries."""
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"got {array.dtype.name}")
    return (np.where(pd.isna(array), np.nan, array) if array.dtype.kind == "O" else array).astype(float)
