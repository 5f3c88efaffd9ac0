"""The time column: numbers, or dates in one format that the file leaves no doubt about."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from .values import NumberParser

_ISO = "ISO8601"
_SHORT_YEAR = re.compile(r"^(\d\d?[./-]\d\d?[./-])(\d\d)(?=$| )")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?")


class TimeParser:
    """Reads one file's times. Dates become seconds since 1970 in UTC, and numbers stay as they are."""

    def __init__(self, time_format: str | None, numbers: NumberParser) -> None:
        self._formats = None if time_format is None else [time_format]
        self._numbers = numbers
        self._ambiguous = False

    @property
    def has_dates(self) -> bool:
        """Whether the cells read so far are dates."""
        return bool(self._formats)

    def __call__(self, cells: pa.Array) -> NDArray[np.float64]:
        """Return the times, with NaN for each cell that is not one."""
        if self._formats is None:
            first = next((cell for cell in cells.to_pylist() if cell), None)
            if first is None:
                return np.full(len(cells), np.nan)
            self._formats = _possible_formats(first)
        if not self._formats:
            values, refused = self._numbers(cells)
            return np.where(refused, np.nan, values)
        encoded = cells.dictionary_encode()
        readings = {form: _seconds(encoded.dictionary.to_pylist(), form) for form in self._formats}
        fewest = min(np.isnan(reading).sum() for reading in readings.values())
        self._formats = [form for form, reading in readings.items() if np.isnan(reading).sum() == fewest]
        seconds, other = readings[self._formats[0]], readings[self._formats[-1]]
        self._ambiguous = not np.array_equal(seconds, other, equal_nan=True)
        return np.where(seconds == other, seconds, np.nan)[encoded.indices.to_numpy()]

    def explain(self, cell: str) -> str:
        """Say what is wrong with a refused cell and how to cure it."""
        if not cell:
            return "is empty. Every row needs a time"
        if self._formats and self._ambiguous and not np.isnan(_seconds([cell], self._formats[0])[0]):
            choices = " or ".join(f"--time-format '{form}'" for form in self._formats)
            return f"could have its day and month either way round. Give {choices}"
        if self._formats:
            return f"is not a date in the format {self._formats[0]}. Correct it, or give --time-format"
        return "is not a number or a date such as 2025-03-31 14:00. Correct it, or give --time-format"


def _possible_formats(cell: str) -> list[str]:
    """Return the date formats that ``cell`` could be in; none for a number."""
    if re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d", cell):
        return ["%Y%m%d"]  # as numbers, the last day of a month and the next would be 70 apart
    if re.fullmatch(r"[+-]?[\d ,]*([.,]\d*)?([eE][+-]?\d+)?", cell):
        return []
    if not np.isnan(_seconds([cell], _ISO)[0]):
        return [_ISO]
    if _CLOCK.fullmatch(cell):
        return ["%H:%M" + ":%S" * (cell.count(":") - 1) + ".%f" * cell.count(".")]
    in_full = _SHORT_YEAR.sub(r"\g<1>20\2", cell)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that only one order fits
        guesses = [guess_datetime_format(in_full, dayfirst=day_first) for day_first in (True, False)]
    # No one writes the month first with dots, or the day between the year and the month.
    formats = [form for form in dict.fromkeys(guesses) if form and not re.match(r"%m\.%d|%Y.%d", form)]
    return [form if in_full == cell else form.replace("%Y", "%y") for form in formats]


def _seconds(cells: list[str], form: str) -> NDArray[np.float64]:
    moments = pd.to_datetime(cells, format=form, utc=True, errors="coerce")
    return (moments - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds().to_numpy()
