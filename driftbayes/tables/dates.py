"""Dates and times of day as text. The column as a whole decides which of their fields is which."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .values import TableError

type Seconds = NDArray[np.float64]

_DAY = 86_400
_CLOCK = (
    r"(?P<hour>\d+):(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:[.,]\d+)?))?\s*(?P<half>[ap]\.?m\b\.?)?"
    r"\s*(?P<utc>z\b|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?\b)?"
)
_SPAN = r"(^|\s)\d\d?:?\d\d(\s*[ap]m)?-\d[\d:]*$"  # or a time with an offset, west of Greenwich
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = r"(\d{8}|\d+[-/.]\w+[-/.]\d+)"
_WITH_COLONS = (
    ("[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]", " "),
    ("\N{MINUS SIGN}", "-"),
    (r"(?:上午|午前|오전) ?([\d:]+)", r" \1 am"),
    (r"(?:下午|午後|오후) ?([\d:]+)", r" \1 pm"),
    (r"(\d)h ?(\d\d)m(?:in)? ?(\d\d)s?\b", r"\1:\2:\3"),
    (r"(\d)h ?(\d\d)(?:m|min)?\b", r"\1:\2"),
    (r"(\d)h$", r"\1:00"),
    (r" (\d\d?) ?([ap]\.?m)\b", r" \1:00 \2"),
    (r"^(\d{8})(\d{6})\.?(\d+)$", r"\1 \2.\3"),
    (r"^(\d{8})(\d\d|\d{4}|\d{6})$", r"\1 \2"),
    (rf"^{_DATE}[t_ ](\d\d)\.?(\d\d)\.?(\d\d)([.,z+-].*)?$", r"\1 \2:\3:\4\5"),
    (rf"^{_DATE}[t_ ](\d\d)\.?(\d\d)([z+-].*)?$", r"\1 \2:\3\4"),
    (rf"^{_DATE}[t_ ](\d\d?)( ?[ap]m|z|[+-]\d\d:\d\d)?$", r"\1 \2:00\3"),
)
"""Rewritings that give every time of day its colons."""
_BARE = (
    (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bat\b|\bof\b|\(\pL\)", " "),
    (r"(\d)(st|nd|rd|th|t)\b", r"\1"),
    (f"({_MONTHS})[a-z]*", r" \1 "),
    (r"^\s*(\d{4})(\d\d)(\d\d)\s*$", r"\1 \2 \3"),
    (r"([^\pL0-9]|[年月日時时分秒년월일시분초])+", " "),  # any other word may change the meaning
)
"""Rewritings that leave a date's fields with single spaces between them."""
_ORDERS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%y %b %d"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %m %d %H", "%Y %m %d %H %M", "%Y %m %d %H %M %S", "clock only"),
)


class DateReader:
    """Reads dates in ``time_format``, or else in the one order of fields that fits them all."""

    def __init__(self, time_format: str | None = None) -> None:
        self._format, self._orders = time_format, list(_ORDERS)
        self._rivals: list[str] = []
        self._first: list[str] = []
        self._offsets_shown = False

    def __call__(self, cells: pa.Array) -> tuple[Seconds, NDArray[np.bool_]]:
        """Return seconds since 1970, or NaN, and which cells have an offset, which has been taken off."""
        if self._format is not None:
            has_offset = np.full(len(cells), "%z" in self._format.lower())
            return in_format(cells.to_pylist(), self._format), has_offset
        dates, clock, offset = _take_apart(cells)
        has_offset = ~np.isnan(offset)
        if not self._offsets_shown:
            # Each span has an end of its own, whereas a zone has at most two offsets for all times of day.
            unclear = _has(cells, f"(?i){_SPAN}").to_numpy(zero_copy_only=False)
            zone_like = len(set(clock[unclear])) > 2 >= len(set(offset[unclear]))
            self._offsets_shown = zone_like or bool((has_offset & ~unclear & ~np.isnan(clock)).any())
            clock[unclear & (not self._offsets_shown)] = np.nan
        clock -= np.nan_to_num(offset)
        encoded = dates.dictionary_encode()
        days = self._days(encoded.dictionary, dotted=bool(pc.any(_has(dates, r"\d\. ?\d+\. ?\d")).as_py()))
        microseconds = (days[encoded.indices.to_numpy()] * 1e6 + np.round(clock * 1e6)).round()
        return np.where(pc.equal(cells, ""), np.nan, microseconds / 1e6), has_offset

    def explain(self, cell: str) -> str:
        """Say what is wrong with a refused cell and how to cure it."""
        date, clock, _ = _take_apart(pa.array([cell]))
        if re.search(rf"(?i){_SPAN}|:\d\d(\s*[ap]m)?\s*([-\N{{EN DASH}}]|to)\s*\d\d?:\d", cell):
            if np.isnan(clock[0]):
                return "is a span of time. Keep only its start"
            if not self._offsets_shown and self._format is None:
                return "could be a span. Keep only its start, or for an offset give --time-format with %z"
        if self._rivals and not np.isnan(in_format(_bare(date), self._rivals[0])[0]):
            fields = "day and year" if self._rivals[-1].startswith("%y") else "day and month"
            choices = " or ".join(f"--time-format '{_as_format(cell, order)}'" for order in self._rivals)
            return f"could have its {fields} either way round. Give {choices}"
        if self._format is not None:
            return f"is not a date in the format {self._format}. Correct it, or that format"
        return "is not a date, or not one like the others in its column. Correct it, or give --time-format"

    def _days(self, dates: pa.Array, dotted: bool) -> Seconds:
        """Return each date's midnight. Orders that fit worse than the best are ruled out for good."""
        bare = _bare(dates)
        texts = self._first + bare
        # No one writes the month first with dots.
        orders = [order for order in self._orders if not dotted or not order.startswith("%m %d")]
        readings = {order: in_format(texts, order) for order in orders}
        fewest = min((np.isnan(days).sum() for days in readings.values()), default=len(texts))
        if fewest == len(texts):
            return np.full(len(bare), np.nan)
        readings = {order: days for order, days in readings.items() if np.isnan(days).sum() == fewest}
        self._orders = list(readings)
        # 14/03/25 is more often in 2025 than in 2014, so the year comes first only if the column suggests it,
        # by spanning less time that way.
        spans = {order: np.nanmax(days) - np.nanmin(days) for order, days in readings.items()}
        usual = min((span for order, span in spans.items() if not order.startswith("%y")), default=np.inf)
        rivals = [order for order, span in spans.items() if not order.startswith("%y") or span < usual]
        days = readings[rivals[0]]
        agreed = np.all([readings[order] == days for order in rivals], axis=0)
        self._rivals = rivals if (~agreed & ~np.isnan(days)).any() else []
        self._first = [texts[int(np.argmin(np.isnan(days)))]]
        return np.where(agreed, days, np.nan)[len(texts) - len(bare) :]


def in_format(cells: list[str], form: str) -> Seconds:
    """Return seconds since 1970, or NaN. The hour 24 is the next day's midnight."""
    if form == "clock only":
        return np.where(np.array(cells) == "", in_format(["1900"], "%Y"), np.nan)
    if "%d" in form and "%M" in form and not re.search("%[mbBHI]", form):
        raise TableError(f"--time-format {form!r} has %M, which is the minute. The month is %m.")
    try:
        moments = pd.to_datetime(cells, format=form, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise TableError(f"--time-format {form!r} is not in the codes of strptime: {error}.") from error
    seconds = (moments - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds().to_numpy(copy=True)
    seconds[np.isin(cells, ["now", "today"])] = np.nan  # pandas reads these whatever the format
    if "%H" in form and "%p" in form:  # strptime would read 1 PM as 1:00
        halves = in_format(cells, form.replace("%H", "%I"))
        seconds = np.where(np.isnan(halves), seconds, halves)
    if "%H" in form and len(failed := np.flatnonzero(np.isnan(seconds))):
        seconds[failed] = in_format([cells[index] for index in failed], form.replace("%H", "24")) + _DAY
    return seconds


def _has(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)


def _rewritten(cells: pa.Array, rewritings: tuple[tuple[str, str], ...]) -> pa.Array:
    for pattern, replacement in rewritings:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _bare(dates: pa.Array) -> list[str]:
    return pc.utf8_trim_whitespace(_rewritten(dates, _BARE)).to_pylist()


def _take_apart(cells: pa.Array) -> tuple[pa.Array, Seconds, Seconds]:
    """Return each cell without its time of day, that time, and its offset, or NaN if it has none."""
    cells = pc.utf8_lower(cells)
    if not pc.all(_has(cells, r"^([ -~]*[ t])?\d+:\d[ -~]*$")).as_py():
        cells = _rewritten(cells, _WITH_COLONS)
    found = pc.extract_regex(cells, _CLOCK)

    def text(group: str) -> pa.Array:
        return pc.struct_field(found, group).fill_null("")

    def number(group: str) -> Seconds:
        digits = pc.replace_substring(text(group), ",", ".")
        return pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()).to_numpy()

    def flag(group: str, pattern: str = ".") -> NDArray[np.bool_]:
        return _has(text(group), pattern).to_numpy(zero_copy_only=False)

    dates = pc.replace_substring_regex(cells, _CLOCK, " ", max_replacements=1)
    hour, minute, second = number("hour"), number("minute"), number("second")
    elapsed = ~_has(dates, r"\S").to_numpy(zero_copy_only=False)  # a stopwatch goes past 24 hours
    valid = np.where(flag("half"), hour <= 12, (hour <= 24) | elapsed) & (minute < 60) & (second < 61)
    # Neither a span such as 22:00-23:00, nor a time before zero, nor a cell of mere signs is a time of day.
    offset = (3600 * number("zone_hour") + 60 * number("zone_minute")) * np.where(flag("sign", "-"), -1, 1)
    valid &= (offset >= -12 * 3600) & (offset <= 14 * 3600)
    valid &= ~_has(dates, r"[\d ]:\d|\b[ap]m\b|^-\s*$").to_numpy(zero_copy_only=False)
    valid &= flag("hour") | _has(dates, r"\d").to_numpy(zero_copy_only=False)
    hour = np.where(flag("half"), hour % 12 + 12 * flag("half", "p"), hour)
    clock = np.where(valid, 3600 * hour + 60 * minute + second, np.nan)
    return dates, clock, np.where(flag("utc") | flag("sign"), offset, np.nan)


def _as_format(cell: str, order: str) -> str:
    """Return the ``--time-format`` that reads ``cell`` with its date in ``order``."""

    def clock(found: re.Match[str]) -> str:
        seconds = re.sub(r"\d+$", "%f", re.sub(r"^\d+", ":%S", found["second"] or ""))
        codes = ("%I" if found["half"] else "%H") + ":%M" + seconds
        rest = found[0][found.end("second" if found["second"] else "minute") - found.start() :]
        return codes + re.sub(r"[+-][\d:]+|Z", "%z", re.sub(r"(?i)[ap]m", "%p", rest))

    fields = iter(order.split())
    dated = re.sub(_CLOCK, clock, cell, count=1, flags=re.IGNORECASE)
    if dated == cell:  # a time of day without colons
        half = re.search(r"(?i)[ap]m$", cell)
        fields = iter([*order.split(), "%I" if half else "%H", "%M", "%S"])
        dated = cell[: half.start()] + "%p" if half else cell
    return re.sub(rf"(?i)\d+|{_MONTHS}", lambda _: next(fields, ""), dated)
