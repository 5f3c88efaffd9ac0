"""What it takes to run an inner filter again, exactly: the past steps' data, and its random keys."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..numerics.arrays import Array, Indices
from ..state_space.feeds import StepData
from ..state_space.stage import Stage


@dataclass
class _Buffers:
    values: Array
    starts: Indices
    filled: int  # steps


class Record(NamedTuple):
    """The segments of the steps from ``first`` up to ``last``, end to end.

    A record never changes. A longer one shares its buffers and writes past its end, so a step copies nothing.
    """

    first: int
    last: int
    buffers: _Buffers

    @classmethod
    def of(cls, first: int, segments: Sequence[Array]) -> Self:
        starts = np.cumsum([0, *map(len, segments)], dtype=np.int64)
        return cls(
            first,
            first + len(segments),
            _Buffers(np.concatenate([np.empty(0), *segments]), starts, len(segments)),
        )

    @property
    def values(self) -> Array:
        return self.buffers.values

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return int(self.buffers.starts[self.last - self.first])

    def starts(self, first: int, last: int) -> Indices:
        """Return where those steps begin in :attr:`values`."""
        return self.buffers.starts[first - self.first : last - self.first]

    def segment(self, step: int) -> Array:
        start, stop = self.starts(step, step + 2)
        return self.values[start:stop]

    def appended(self, segment: Array) -> "Record":
        buffers, steps, end = self.buffers, self.last - self.first, self.size
        if (
            buffers.filled != steps
            or steps + 2 > len(buffers.starts)
            or end + len(segment) > len(buffers.values)
        ):
            values, starts = np.zeros(2 * (end + len(segment))), np.zeros(2 * steps + 2, np.int64)
            values[:end], starts[: steps + 1] = buffers.values[:end], buffers.starts[: steps + 1]
            buffers = _Buffers(values, starts, steps)
        buffers.values[end : end + len(segment)] = segment
        buffers.starts[steps + 1], buffers.filled = end + len(segment), steps + 1
        return Record(self.first, self.last + 1, buffers)

    def step_data(self, stages: Sequence[Stage], recent: Sequence[StepData]) -> list[StepData]:
        """Return the data by name of a whole record that has no sites, given those of its last steps."""
        steps: list[StepData] = [{} for _ in range(self.last)]
        for now in range(self.last):
            stage = stages[min(now, len(stages) - 1)]
            for read, values in zip(stage.reads, stage.arguments(self.segment(now)), strict=True):
                steps[now - read.lag][read.name] = values
        for data, whole in zip(steps[::-1], recent[::-1], strict=False):
            data |= whole
        return steps

    def since(self, first: int) -> "Record":
        return Record.of(first, [self.segment(step) for step in range(first, self.last)])


class Keys(NamedTuple):
    """Each filter's key in each *epoch*. Resampling begins a new one, so that copies part ways."""

    firsts: tuple[int, ...]  # each epoch's first step; the first epoch also has all the steps before
    table: Indices  # (epochs, filters)

    @classmethod
    def fresh(cls, filters: int, rng: np.random.Generator, firsts: tuple[int, ...] = (0,)) -> Self:
        return cls(firsts, rng.integers(2**63, size=(len(firsts), filters)))

    def at(self, step: int) -> Indices:
        return self.table[bisect_right(self.firsts, step, 1) - 1]

    def spans(self, first: int, last: int) -> Iterator[tuple[int, int, Indices]]:
        """Cut a range of steps at the epochs, and yield each part with its keys."""
        for stop in (*self.firsts[bisect_right(self.firsts, first) :], last):
            if first < (stop := min(stop, last)):
                yield first, stop, self.at(first)
                first = stop

    def take(self, filters: Indices) -> "Keys":
        return Keys(self.firsts, self.table.take(filters, axis=1))

    def since(self, step: int) -> "Keys":
        """Drop the epochs that ended before ``step``."""
        start = bisect_right(self.firsts, step, 1) - 1
        return Keys(self.firsts[start:], self.table[start:])

    def branching(self, step: int, rng: np.random.Generator) -> "Keys":
        kept = sum(first < step for first in self.firsts)
        new = rng.integers(2**63, size=(1, self.table.shape[1]))
        return Keys((*self.firsts[:kept], step), np.concatenate([self.table[:kept], new]))
