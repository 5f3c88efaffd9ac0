"""The time column: plain numbers, seconds since 1970, or dates, perhaps in a time zone."""

import re
from collections.abc import Hashable
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .dates import DateReader, Seconds, in_format
from .values import Notation, NumberParser, TableError

_NUMBER = r"^[+-]?[\d ,]*([.,]\d*)?([eE][+-]?\d+)?$"
_STAMP = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_STAMP_CLOCK = r"(([01]\d|2[0-4])([0-5]\d([0-5]\d(\d{3}|\.\d+)?)?)?)?$"
_OTHER_STAMPS = {
    6: ("%y%m%d", "%Y%m", "%H%M%S"),
    7: ("%Y%j",),
    8: ("%y%m%d%H", "%m%d%Y"),
    10: ("%y%m%d%H%M",),
    12: ("%y%m%d%H%M%S",),
}
"""By their length, runs of digits that could as well be plain numbers."""
_EPOCH = (3e8, 5e9)  # seconds from 1979 to 2128; a smaller count is likelier the time since a logger started


class TimeParser:
    """Reads one file's times. Dates become seconds since 1970 in UTC, and numbers stay as they are.

    Attributes
    ----------
    dates_wanted : bool or None
        Set it before reading, to settle digits that could be either a date or a plain number.
    joined : bool
        Set it if each cell is several columns joined by spaces, and so no number with its thousands apart.
    shift : float
        Added to times in a zone, so that a state that began without one goes on along the same time line.
    has_dates : bool
        Whether the column holds dates. Known once a block has been read.
    unit : float or None
        The seconds in one unit of the results, if that can be told.
    """

    def __init__(self, notation: Notation, numbers: NumberParser) -> None:
        self.dates_wanted: bool | None = None
        self.shift, self.has_dates, self.joined, self._hhmm = 0.0, False, False, False
        self.unit: float | None = None
        self.zone = None if notation.timezone is None else find_zone(notation.timezone)
        self._format, self._numbers = notation.time_format, numbers
        self._kind: str | None = None
        self._dates, self._typed_dates = DateReader(self._format), DateReader()
        self._doubt: str | None = None
        self._skipped: set[str] = set()
        self._latest: dict[Hashable, float] = {}

    def __call__(
        self, cells: pa.Array, typed: NDArray[np.bool_] | None, streams: Any
    ) -> tuple[Seconds, Seconds | None, Seconds | None]:
        """Return the times, with NaN for each cell that is not one, and a chunk's two fields for a zone."""
        if self._kind is None:
            self._decide(cells, typed)
        if self._kind == "date":
            times, absolute = self._read_dates(cells, typed)
        else:
            values, refused = self._numbers(cells, typed)
            times, absolute = np.where(refused, np.nan, values), np.ones(len(cells), dtype=bool)
            if self._kind == "epoch":
                times /= self._per_second
            elif self._format is None and self.dates_wanted is not False:
                self._doubt = _stamp_format(pc.unique(cells).to_pylist())
                times[:] = np.nan if self._doubt else times
        if self.zone is None or not self.has_dates:
            return times, None, None
        local, late = self._localise(np.where(absolute, np.nan, times), streams)
        instants = np.where(absolute, times, local)
        self._skipped = set(cells.filter(np.isnan(instants) & ~np.isnan(times)).to_pylist())
        shift = np.where(absolute, 0.0, self.shift)
        return instants + shift, _offsets(instants, self.zone) - shift, np.nan_to_num(late - local)

    def ends_in_hhmm(self, cells: pa.Array) -> bool:
        """Whether the last of the joined columns is a clock kept as a number, so that 00:30 is just 30."""
        if self._format is not None:
            return self._format.endswith(" %H%M")
        self._hhmm |= bool(pc.any(pc.match_substring_regex(cells, r"^[12]?\d[0-5]\d$")).as_py())
        return self._hhmm and bool(pc.all(pc.match_substring_regex(cells, r"^\d{0,4}$")).as_py())

    def explain(self, cell: str) -> str:
        """Say what is wrong with a refused cell and how to cure it."""
        if not cell:
            return "is empty. Every row needs a time"
        if cell in self._skipped:
            return (
                f"does not exist in {self.zone}, whose clocks skip that hour. If the logger's clock ignores "
                "summer time, leave out --timezone"
            )
        if self._doubt:
            choices = f"--time-format '{self._doubt}' or --time-format number"
            return f"could be a date or a plain number. Give {choices}"
        if self._kind == "date":
            return self._dates.explain(cell)
        return "is not a number or a date such as 2025-03-31 14:00. Correct it, or give --time-format"

    def _decide(self, cells: pa.Array, typed: NDArray[np.bool_] | None) -> None:
        """Go by most of the cells, so that it is the odd one that is refused."""

        def mostly(pattern: str) -> bool:
            return bool(2 * (pc.sum(pc.match_substring_regex(filled, pattern)).as_py() or 0) > len(filled))

        filled = cells.filter(pc.not_equal(cells, ""))
        # As numbers, the last day of a month and the next would be 70 apart.
        stamped = mostly(_STAMP + ("$" if self.dates_wanted is False else _STAMP_CLOCK))
        spaced = self.joined or mostly(r"^\d{4,} \d")  # a date and an hour; not thousands
        numeric = self._format is None and mostly(_NUMBER) and not stamped and not spaced
        if not numeric and self._format not in ("number", "epoch", "%s"):
            self._kind, self.has_dates, self.unit = "date", True, 1.0
            return
        values = self._numbers(cells, typed)[0]
        typical = np.median(np.abs(values[np.isfinite(values)])) if np.isfinite(values).any() else 0.0
        self._per_second = next((scale for scale in (1, 1e3, 1e6) if typical / scale < 1e11), 1e9)
        looks_like_epoch = _EPOCH[0] < typical / self._per_second < _EPOCH[1]
        wanted = self._format is None and self.dates_wanted and looks_like_epoch
        if self._format in ("epoch", "%s") or (wanted and not _stamp_format(pc.unique(cells).to_pylist())):
            self._kind, self.has_dates, self.unit = "epoch", True, 1.0
        else:
            self._kind, self.unit = "number", 1 / self._per_second if looks_like_epoch else None

    def _read_dates(self, cells: pa.Array, typed: NDArray[np.bool_] | None) -> tuple[Seconds, Any]:
        ours = np.zeros(len(cells), dtype=bool)
        if typed is not None:
            ours = typed & pc.match_substring_regex(cells, r"^\d{4}-\d\d-\d\d").to_numpy(zero_copy_only=False)
        times, absolute = np.empty(len(cells)), np.empty(len(cells), dtype=bool)
        for reader, chosen in (self._dates, ~ours), (self._typed_dates, ours):
            if chosen.any():
                encoded = cells.filter(chosen).dictionary_encode()
                rows = encoded.indices.to_numpy()
                times[chosen], absolute[chosen] = (result[rows] for result in reader(encoded.dictionary))
        return times, absolute

    def _localise(self, wall: Seconds, streams: Any) -> tuple[Seconds, Seconds]:
        """Return the instants, and the latest that each could be.

        In the hour that repeats, the second pass begins where the clock goes back.
        """
        index = _datetimes(wall)
        readings = (index.tz_localize(self.zone, np.full(len(wall), dst), "NaT") for dst in (True, False))
        early, late = np.sort([wall + (_seconds(one) - _seconds(index)) for one in readings], axis=0)
        instants = early.copy()
        groups = {None: np.arange(len(wall))} if streams is None else pd.Series(wall).groupby(streams).indices
        for stream, rows in groups.items():
            twice = np.flatnonzero(late[rows] > early[rows])
            for at in twice:
                before = instants[rows[at - 1]] if at else self._latest.get(stream, -np.inf)
                if early[rows[at]] < before - 60:  # rows within a minute may just be out of order
                    instants[rows[at]] = late[rows[at]]
            # Hourly times never go back: that hour just has twice the rows of the one before it.
            if len(twice) and twice[0] and (wall[rows[twice]] == wall[rows[twice[0] - 1]] + 3600).all():
                usual = np.count_nonzero(wall[rows] == wall[rows[twice[0] - 1]])
                if len(twice) == 2 * usual:
                    instants[rows[twice[usual:]]] = late[rows[twice[usual:]]]
            self._latest[stream] = instants[rows[-1]]
        return instants, late


def find_zone(name: str) -> ZoneInfo:
    """Return the zone of that name."""
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise TableError(f"{name!r} is not a time zone. Give one such as Europe/Berlin or UTC.") from None


def _datetimes(seconds: Seconds) -> pd.DatetimeIndex:
    return pd.to_datetime(np.where(np.abs(seconds) < 9e9, np.floor(seconds), np.nan), unit="s")


def _seconds(moments: pd.DatetimeIndex) -> Seconds:
    epoch = pd.Timestamp(0, unit="s", tz=None if moments.tz is None else "UTC")
    return (moments - epoch).total_seconds().to_numpy()


def _offsets(instants: Seconds, zone: ZoneInfo) -> Seconds:
    utc = _datetimes(instants)
    return np.nan_to_num(_seconds(utc.tz_localize("UTC").tz_convert(zone).tz_localize(None)) - _seconds(utc))


def _stamp_format(cells: list[str]) -> str | None:
    """Return a format in which all these are dates, if they jump as numbers where they do not as dates."""
    if len(cells) < 3 or not all(re.fullmatch(rf"[0-9]{{{len(cells[0])}}}", cell) for cell in cells):
        return None
    cells = sorted(cells)
    steps = np.diff(np.array(cells, dtype=np.float64))
    for form in _OTHER_STAMPS.get(len(cells[0]), ()):
        gaps = np.diff(in_format(cells, form))
        if (gaps > 0).all() and steps.max() / steps.min() > 3 * gaps.max() / gaps.min():
            return form
    return None
