"""The dates that follow a model's own: by the calendar that those keep, or none if that is not clear."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

_LATEST = 2000
"""How many of the latest dates the calendar is taken from."""

_FILLED = 0.8
"""The dates must fill more than this share of a calendar. The rest are holidays, or data that were lost."""

_MONTHLY = (
    pd.offsets.BusinessMonthEnd(),
    pd.offsets.BusinessMonthBegin(),
    pd.offsets.SemiMonthEnd(),
    pd.offsets.SemiMonthBegin(),
)

type Calendar = Callable[[pd.Timestamp, pd.Timestamp], pd.DatetimeIndex]
"""Gives its dates from one that is among them, up to a time."""


def following(dates: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex | None:
    """Return the next dates of the calendar that ``dates`` fill best. Holidays to come are not known."""
    dates = dates[-_LATEST:]
    if len(dates) < 2 or dates.hasnans or not (dates.is_monotonic_increasing and dates.is_unique):
        return None
    best, share = None, _FILLED
    for calendar in _calendars(dates):
        # A calendar of days has no answer for an hour that summer time skips or repeats.
        with suppress(ValueError):
            grid = calendar(dates[0], dates[-1])
            if dates.isin(grid).all() and len(dates) / len(grid) > share:
                best, share = calendar, len(dates) / len(grid)
    if best is None:
        return None
    reach = (dates[-1] - dates[0]) / (len(dates) - 1) * (count + 1)
    with suppress(ValueError, OverflowError):
        while len(later := best(dates[-1], dates[-1] + reach)[1:]) < count:
            reach *= 2
        return later[:count]
    return None


def _calendars(dates: pd.DatetimeIndex) -> Iterator[Calendar]:
    """Yield the calendars to try. Of two that fit equally well, the first is taken."""
    local = dates.tz_localize(None)
    months = np.diff(12 * local.year + local.month)
    if months.all():
        day = 31 if local.is_month_end.all() else int(local.day.max())
        yield partial(_by_months, int(months.min()), day)
    if len(dates) > 2:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # text or an offset
            interval = pd.infer_freq(dates)
        if interval is not None:
            yield partial(_by_offset, interval)
    shortest, span = (dates[1:] - dates[:-1]).min(), dates[-1] - dates[0]
    days = local.normalize()
    times = (local - days).unique().sort_values()
    if len(times) == 1:
        yield partial(_by_offset, pd.DateOffset(days=(days[1:] - days[:-1]).min().days))
    elif span / shortest < len(dates) / _FILLED:
        yield partial(_by_offset, shortest)
    # Any dates fit some weekly pattern, so there must be enough of them to show it again.
    weekdays, is_weekdays = set(local.day_of_week), local.day_of_week.max() < 5
    if days.nunique() >= 2 * len(weekdays):
        yield partial(_by_week, weekdays, times)
    if is_weekdays and days.nunique() > 2:
        yield partial(_by_week, set(range(5)), times)
    if days.nunique() > 2:
        yield partial(_by_week, set(range(7)), times)
        yield from (partial(_by_offset, offset) for offset in _MONTHLY)


def _by_offset(offset: Any, start: pd.Timestamp, stop: pd.Timestamp) -> pd.DatetimeIndex:
    return pd.date_range(start, stop, freq=offset)


def _by_months(months: int, day: int, start: pd.Timestamp, stop: pd.Timestamp) -> pd.DatetimeIndex:
    """The same day of every few months, or the last day of a month that is too short for it."""
    return pd.date_range(start, stop, freq=pd.DateOffset(months=months, day=day))


def _by_week(
    weekdays: set[int], times: pd.TimedeltaIndex, start: pd.Timestamp, stop: pd.Timestamp
) -> pd.DatetimeIndex:
    """The same times of day, on some days of the week."""
    days = pd.date_range(start.tz_localize(None).normalize(), stop.tz_localize(None))
    days = days[days.day_of_week.isin(weekdays)]
    grid = pd.DatetimeIndex(np.add.outer(days.to_numpy(), times.to_numpy()).ravel()).tz_localize(start.tz)
    return grid[(grid >= start) & (grid <= stop)]
