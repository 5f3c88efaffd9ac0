"""A model's data with their labels, and what has changed between one day's and the next."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from ..graph.concrete import Concrete
from ..graph.nodes import substitute
from ..numerics.arrays import Array, Indices


@dataclass(frozen=True)
class Table:
    """Labels are held as text, which is all that matching them needs."""

    labels: dict[str, Array]  # by dimension
    dims: dict[str, tuple[str, ...]]  # by variable; an axis with no name has ""
    observed: dict[str, Array]  # with NaN for what is missing
    constant: dict[str, Array]
    time_dim: str
    end: float  # the latest time as a number, or NaN if times have no order

    @classmethod
    def of(cls, model: Any, time_dim: str) -> Self:
        """Copy the data of a model of plain tensors."""
        concrete, observed = Concrete(), {}
        for rv in model.observed_RVs:
            whole, value = rv.name.removesuffix("_observed"), model.rvs_to_values[rv]
            if (
                gaps := model.named_vars.get(f"{whole}_unobserved")
            ) is not None and whole in model.named_vars:
                # PyMC has split a variable with missing values in two, and joined them in a deterministic.
                marks = [
                    pt.constant(np.full(concrete.shape(x), k, x.dtype)) for k, x in enumerate((gaps, rv))
                ]
                is_seen = concrete.value(substitute([model[whole]], {gaps: marks[0], rv: marks[1]})[0]) == 1
                observed[whole] = np.full(is_seen.shape, np.nan)
                observed[whole][is_seen] = np.ravel(concrete.value(value))
            else:
                observed[rv.name] = np.array(concrete.value(value), float)
        read = set(ancestors([model.rvs_to_values[rv] for rv in model.observed_RVs]))
        times = model.coords.get(time_dim)
        return cls(
            {dim: np.array([str(label) for label in x]) for dim, x in model.coords.items() if x},
            {name: tuple(dim or "" for dim in dims) for name, dims in model.named_vars_to_dims.items()},
            observed,
            {x.name: np.array(concrete.value(x), float) for x in model.data_vars if x not in read},
            time_dim,
            _as_number(times[-1]) if times else math.nan,
        )

    @property
    def steps(self) -> int | None:
        """How many times there are, if they are labelled."""
        return len(self.labels[self.time_dim]) if self.time_dim in self.labels else None

    @property
    def digest(self) -> int:
        """A number that changes with the observations, to give each day's fit its own random numbers."""
        return zlib.crc32(b"".join(x.tobytes() for x in self.observed.values()))

    def without_data(self) -> Self:
        """Return the labels alone."""
        return replace(self, observed={}, constant={})

    def places(
        self, new: "Table", name: str, old_shape: tuple[int, ...], shape: tuple[int, ...]
    ) -> list[Indices]:
        """For each axis of a variable in ``new``, return where each entry was in this table, or -1."""
        found = []
        for axis, (before, length) in enumerate(zip(old_shape, shape, strict=True)):
            dim = (*new.dims.get(name, ()), *[""] * len(shape))[axis]
            old, labels = pd.Index(self.labels.get(dim, [])), new.labels.get(dim, ())
            is_labelled = (len(old), len(labels)) == (before, length) and old.is_unique
            by_position = np.where(np.arange(length) < before, np.arange(length), -1)
            found.append(old.get_indexer(pd.Index(labels)) if is_labelled else by_position)
        return found

    def _common(
        self, new: "Table", old_arrays: Mapping[str, Array], arrays: Mapping[str, Array]
    ) -> Iterator[tuple[str, Array, Array]]:
        for name, values in arrays.items():
            if (before := old_arrays.get(name)) is not None and before.ndim == values.ndim:
                places = self.places(new, name, before.shape, values.shape)
                now = values[np.ix_(*(np.flatnonzero(x >= 0) for x in places))]
                yield name, before[np.ix_(*(x[x >= 0] for x in places))], now

    def revisions(self, new: "Table") -> list[str]:
        """Say in words where both tables have an entry and do not agree."""
        found = []
        for name, before, now in (
            *self._common(new, self.observed, new.observed),
            *self._common(new, self.constant, new.constant),
        ):
            was, is_given = ~np.isnan(before), ~np.isnan(now)
            counts = {
                "revised": was & is_given & (before != now),
                "late": ~was & is_given,
                "withdrawn": was & ~is_given,
            }
            found += [
                _counted(int(x.sum()), f"{kind} value") + f" of {name!r}"
                for kind, x in counts.items()
                if x.any()
            ]
        return found

    def changes(self, new: "Table") -> list[str]:
        """Say in words how the labels and the data of ``new`` differ."""
        found = []
        for dim in (dim for dim in new.labels if dim in self.labels):
            old, labels = list(self.labels[dim]), list(new.labels[dim])
            kept, noun, of = (
                set(old) & set(labels),
                *(("step", "") if dim == new.time_dim else ("label", f" of {dim!r}")),
            )
            for kind, count in ("new", len(set(labels) - kept)), ("dropped", len(set(old) - kept)):
                found += [_counted(count, f"{kind} {noun}") + of] * bool(count)
            found += [f"{dim!r} reordered"] * (
                [x for x in old if x in kept] != [x for x in labels if x in kept]
            )
        for name, values in new.observed.items():
            more = values.size - self.observed.get(name, values).size
            found += [_counted(more, "new value") + f" of {name!r}"] * (more > 0 and not found)
        return found + self.revisions(new)

    def is_longer_than(self, new: "Table") -> bool:
        """Whether ``new`` ends at an earlier time or, if there are no times, only lacks the last entries."""
        if self.time_dim in self.labels and self.time_dim in new.labels:
            old, labels = self.labels[self.time_dim], new.labels[self.time_dim]
            if math.isfinite(self.end + new.end):
                return new.end < self.end
            return labels[-1] in old and old[-1] not in labels
        gains = [
            x.size - self.observed[name].size for name, x in new.observed.items() if name in self.observed
        ]
        return bool(gains) and max(gains) <= 0 > min(gains) and not self.revisions(new)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _as_number(time: Any) -> float:
    if isinstance(time, Real):
        return float(time)
    try:
        stamp = time.to_timestamp() if isinstance(time, pd.Period) else time
        return (
            pd.Timestamp.fromisoformat(stamp) if isinstance(stamp, str) else pd.Timestamp(stamp)
        ).timestamp()
    except (TypeError, ValueError):
        return math.nan


def carried_over(
    values: Mapping[str, Array],
    old: Table,
    new: Table,
    shapes: Mapping[str, tuple[int, ...]],
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Return draws under ``old`` as a start under ``new``, for those variables that both have.

    Entries keep their labels. A new one follows the entry before it: by a step like the last if the two
    before it go together, as in a walk, and otherwise as a copy from another draw. It is only a start.
    """
    carried = {}
    for name, shape in shapes.items():
        x = values.get(name)
        if x is None or x.ndim != len(shape) + 1 or not x.size:
            continue
        for axis, places in enumerate(old.places(new, name, x.shape[:-1], shape)):
            x = np.moveaxis(x, axis, 0)
            known, grown = np.flatnonzero(places >= 0), x[np.maximum(places, 0)]
            last = x[places[known[-1]] if len(known) else -1]
            change = last - x[places[known[-2]]] if len(known) > 1 else last
            is_walk = change.var(axis=-1, keepdims=True) < 0.8 * last.var(axis=-1, keepdims=True)
            for place in np.flatnonzero(places < 0):
                others, before = rng.permutation(x.shape[-1]), grown[place - 1] if place else last
                walked = before + change[..., others] * rng.choice([-1, 1], x.shape[-1])
                walked = np.where((x.min() > 0) & (walked <= 0), before, walked)
                grown[place] = np.where(is_walk, walked, last[..., others])
            x = np.moveaxis(grown, 0, axis)
        carried[name] = x
    return carried
