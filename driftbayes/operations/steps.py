"""Cutting a table's rows into time steps, and measuring the gaps between them."""

import re
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from driftbayes.limits import check_limit
from driftbayes.tables import Chunk, TableError, TableReader

DEFAULT_BATCH_SIZE = 200
_MONDAY = 4 * 86_400.0  # dates are binned from 5 January 1970, so that weeks start on Mondays
_DAY, _MONTH = 86_400.0, 2_629_746.0
_MONTHS = {"M|MS|ME|(?i:mo|months?)": 1, "(?i:q|qs|qe|quarters?)": 3, "(?i:y|ys|ye|years?)": 12}
_GAPS_TO_SETTLE = 25
_AN_INSTANT = 1e-6  # in usual gaps: the wait before more rows of a time that has already been absorbed


class TimeStep(NamedTuple):
    """The rows of one time step, and its time or the number of its bin; None without a time column."""

    rows: Chunk
    moment: float | None


@dataclass(frozen=True)
class Schedule:
    """How rows fall into steps: ``batch_size`` at a time, or else by equal times or by bins of ``every``.

    ``every`` is in seconds if ``dated``, and otherwise in the time column's own units. With
    ``calendar``, it is in months.
    """

    batch_size: int | None = None
    every: float | None = None
    dated: bool = False
    calendar: bool = False

    @classmethod
    def from_options(
        cls, time: str | Sequence[str] | None, every: str | None, batch_size: int | None
    ) -> Self:
        """Check and interpret ``--time``, ``--every`` and ``--batch-size``."""
        if time is None:
            if every is not None:
                raise ValueError("--every bins a time column. Name that column with --time.")
            check_limit("batch rows", batch_size or 0)
            return cls(batch_size or DEFAULT_BATCH_SIZE)
        if batch_size is not None:
            raise ValueError("Give either --time or --batch-size, not both.")
        return cls() if every is None else cls(None, *_span(every))

    def read(self, reader: TableReader) -> Iterator[Chunk]:
        """Yield the reader's chunks, having checked that its times are of the kind that ``every`` is."""
        if self.every is not None:
            reader.times.dates_wanted = self.dated
        for chunk in reader:
            if self.every is not None and self.dated != reader.times.has_dates:
                kind = "plain numbers" if self.dated else "dates"
                span = "a number in their unit, as 1 is for days" if self.dated else "like 1D or 6h"
                raise TableError(f"The times in {reader.name} are {kind}, so --every needs to be {span}.")
            yield chunk

    def cut(
        self, chunks: Iterable[Chunk], name: str, column: str | Sequence[str] | None
    ) -> Iterator[TimeStep]:
        """Yield each step once it is complete: at its last row, or with times at the next step's first."""
        waiting: list[Chunk] = []
        held, moment = 0, None
        column = column if isinstance(column, str | None) else ",".join(column)
        for chunk in chunks:
            if self.batch_size is not None:
                moments, ends = None, np.arange(self.batch_size - held, len(chunk) + 1, self.batch_size)
            else:
                moments = self.moments(chunk)
                gaps = np.diff(moments, prepend=moments[0] if moment is None else moment)
                if (gaps < 0).any():
                    raise TableError(
                        f"{name}, line {chunk.lines[np.argmax(gaps < 0)]}, column {column!r}: time runs "
                        "backwards. Correct it, remove rows that are there twice, or sort by time. For "
                        "several streams give --stream-id, and if the clocks went back, --timezone."
                    )
                ends = np.flatnonzero(gaps)
            start = 0
            for end in ends.tolist():
                moment = moment if moments is None or end == 0 else float(moments[end - 1])
                yield TimeStep(Chunk.join([*waiting, chunk[start:end]]), moment)
                waiting, held, start = [], 0, end
            if start < len(chunk):
                waiting.append(chunk[start:])
                held += len(chunk) - start
                moment = None if moments is None else float(moments[-1])
                check_limit("batch rows", held)
        if waiting:
            yield TimeStep(Chunk.join(waiting), moment)

    def moments(self, chunk: Chunk) -> NDArray[np.float64]:
        """Return each row's time, or the number of its bin."""
        times = np.asarray(chunk.times)
        if self.every is None:
            return times
        if chunk.offsets is not None:
            # Days begin at local midnight. Bins too short to hold an hour twice follow true time instead.
            local = self.calendar or (self.every >= 7200 and self.every % 3600 == 0)
            times = times + (chunk.offsets if local else chunk.offsets % 3600)
        if self.calendar:
            months = np.floor(times).astype("datetime64[s]").astype("datetime64[M]")
            return months.astype(np.float64) // self.every
        return np.floor(np.round((times - _MONDAY * self.dated) / self.every, 9))  # 0.3 / 0.1 is below 3

    @property
    def length(self) -> float:
        """The difference between moments 0 and 1, in seconds or in the time column's own units."""
        return (self.every or 1.0) * (_MONTH if self.calendar else 1.0)

    def time_of(self, moment: float) -> float:
        """Return about the time at which a moment begins."""
        return moment * self.length + _MONDAY * (self.dated and not self.calendar)


def _span(text: str) -> tuple[float, bool, bool]:
    for names, months in _MONTHS.items():
        if whole_months := re.fullmatch(rf"([1-9]\d{{0,3}})? ?(?:{names})", text):
            return months * float(whole_months[1] or 1), True, True
    try:
        length, dated = float(text), False
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # pandas still reads 1d, but prefers 1D
                whole = text if text[:1].isdigit() else f"1{text}"
                length, dated = pd.Timedelta(whole).total_seconds(), True
        except ValueError:
            length, dated = np.nan, True
    if not 0 < length < np.inf:
        raise ValueError(
            f"--every takes a fixed span such as 15min, 6h, 1D or 1W, months such as 1M or 1Y, or a number, "
            f"not {text!r}."
        )
    return length, dated, False


@dataclass(frozen=True)
class Clock:
    """Turns the steps' moments into ``dt``, the time since the last step in units of the usual gap.

    With bins, the usual gap is one bin. Otherwise it is the median of the stream's first gaps, so that a long
    wait after calibration, or a weekend, does not become the unit.
    """

    binned: bool
    moment: float | None = None
    gaps: tuple[float, ...] = ()

    def advance(self, moment: float | None) -> tuple[Self, float]:
        """Return the clock at ``moment``, and the ``dt`` that has passed."""
        if moment is None or self.moment is None:
            return replace(self, moment=moment), 1.0
        gap = moment - self.moment
        if gap == 0:
            return self, _AN_INSTANT
        gaps = (*self.gaps, gap)[:_GAPS_TO_SETTLE]
        usual = 1 if self.binned else statistics.median_low(gaps)
        return replace(self, moment=moment, gaps=gaps), gap / usual

    def describe_leap(self, moment: float, seconds: float | None) -> str | None:
        """Return the gap to ``moment`` in words, if it is far beyond the usual.

        Nights, weekends and holidays are not, however often a logger writes between them. ``seconds`` is the
        length of one unit of the moments, if that is known.
        """
        if self.moment is None or (gap := moment - self.moment) <= 1.5 * max(self.gaps, default=0):
            return None
        usual = statistics.median_low(self.gaps) if self.gaps else 1.0 if self.binned else None
        times = gap / usual if usual else np.inf
        if seconds is None:
            far = usual is not None and times > (100 if self.binned or len(self.gaps) > 2 else 10_000)
            return f"{times:,.0f} times the usual gap" if far else None
        days = gap * seconds / _DAY
        far = (days > 300 and times > 10) or (days > 21 and times > 50 and bool(self.gaps))
        return f"{days:,.0f} days" if far else None
