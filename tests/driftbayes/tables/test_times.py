"""A time column gives the same instants however it is spelt, or asks."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driftbayes.operations.steps import Schedule
from driftbayes.tables import Columns, Notation, TableError, cells, open_table, read_table

SPELLINGS = [
    "%Y-%m-%d %H:%M",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y/%m/%d %H:%M:%S",
    "%d/%m/%Y %H:%M",
    "%m/%d/%Y %I:%M:%S %p",
    "%m/%d/%y %I %p",
    "%d.%m.%y %H:%M",
    "%d.%m.%Y %H.%M",
    "%d-%b-%y %H:%M",
    "%d %B %Y, %I:%M%p",
    "%d%b%Y %H:%M",
    "%A, %B %d, %Y at %H:%M",
    "%a %b %d %H:%M:%S %Y",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%H:%M %d/%m/%Y",
    "%y/%m/%d %H:%M",
    "%Y%m%d%H",
    "%Y%m%d%H%M",
    "%Y%m%d%H%M%S",
    "%Y%m%dT%H%M%S",
    "%Y%m%d %H%M",
    "%Y-%m-%d_%H",
    "%Y %m %d %H",
    "%Y年%m月%d日 %H:%M",
]


def write(folder, times, header="t"):
    lines = (f"{time};1;x\n" for time in times)
    (folder / "t.csv").write_text(f"{header};a;label\n" + "".join(lines), encoding="utf-8")
    return folder / "t.csv"


def seconds(times):
    return [pd.Timestamp(time).timestamp() for time in times]


def read(folder, times, header="t", **notation):
    path = write(folder, times, header)
    return read_table(path, Columns(time=header.replace(";", ",")), Notation(**notation)).times.tolist()


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(derandomize=True, max_examples=4, deadline=None)
@given(day=st.integers(0, 9000), hours=st.sampled_from([1, 5, 24]))
def test_any_spelling_is_read_or_the_formats_that_are_offered_include_it(
    tmp_path_factory, spelling, day, hours
):
    folder = tmp_path_factory.getbasetemp()
    times = pd.date_range(pd.Timestamp("2003-05-28") + pd.Timedelta(days=day), periods=40, freq=f"{hours}h")
    written = [re.sub(r"%\w", lambda code, time=time: time.strftime(code[0]), spelling) for time in times]
    try:
        readings = [read(folder, written)]
    except TableError as error:
        offered = re.findall(r"--time-format '(.*?)'", str(error))
        readings = [read(folder, written, time_format=form) for form in offered]
    assert seconds(times) in readings


@pytest.mark.parametrize(
    ("written", "notation"),
    [
        (["2025-01-31 23:00", "2025-01-31 24:00"], {}),
        (["2025013123", "2025013124"], {}),
        (["31|01|25 23", "31|01|25 24"], {"time_format": "%d|%m|%y %H"}),
        (["1/31/2025 11:00 PM", "2/1/2025"], {}),
        (["January 31st 2025 11:00 p.m.", "Feb. 1st 2025 12:00 a.m."], {}),
        (["2025-01-31 18:00-05:00", "2025-02-01 05:30+0530"], {}),
        (["1738364400000", "1738368000000"], {"time_format": "epoch"}),
    ],
)
def test_an_hour_across_midnight(tmp_path, written, notation):
    assert read(tmp_path, written, **notation) == seconds(["2025-01-31 23:00", "2025-02-01"])


def test_date_and_time_in_columns_of_their_own(tmp_path):
    expected = seconds(["2025-01-31 23:00", "2025-02-01"])
    assert read(tmp_path, ["31/01/2025;23:00", "31/01/2025;24:00"], "Date;Time") == expected
    assert read(tmp_path, ["2025;1;31;23", "2025;2;1;0"], "y;m;d;h") == expected
    times = pd.to_datetime(expected, unit="s")
    pd.DataFrame({"d": times.normalize(), "h": times.time, "a": 1, "label": "x"}).to_excel(
        tmp_path / "t.xlsx", index=False
    )
    typed = read_table(tmp_path / "t.xlsx", Columns(time="d,h"), Notation(time_format="%Y-%d-%m %H:%M:%S"))
    assert typed.times.tolist() == expected


def test_digits_that_jump_like_dates_are_asked_about(tmp_path):
    written = ["250130", "250131", "250201"]
    with pytest.raises(TableError, match="--time-format '%y%m%d' or --time-format number"):
        read(tmp_path, written)
    assert read(tmp_path, written, time_format="number") == [250130, 250131, 250201]
    assert read(tmp_path, range(250101, 250111)) == list(range(250101, 250111))


def steps(path, every, **notation):
    schedule = Schedule.from_options("t", every, None)
    with open_table(path, Columns(time="t"), Notation(**notation)) as reader:
        return [len(step.rows) for step in schedule.cut(schedule.read(reader), "t.csv", "t")]


@pytest.mark.parametrize("per_second", [1, 1000, 10**9])
def test_epoch_times_are_dates_or_numbers_as_every_asks(tmp_path, per_second):
    path = write(tmp_path, per_second * (1_738_368_000 + 3600 * np.arange(-2, 3)))
    assert steps(path, "1D") == steps(path, str(86_400 * per_second)) == [2, 3]


@pytest.mark.parametrize(
    ("zone", "day"), [("Europe/Berlin", "2025-10-26"), ("America/New_York", "2025-11-02")]
)
@pytest.mark.parametrize(("gap", "each", "block"), [("10min", 1, 64), ("30min", 3, 64), ("1h", 2, 1 << 20)])
def test_the_hour_that_repeats(tmp_path, monkeypatch, zone, day, gap, each, block):
    monkeypatch.setattr(cells, "_BLOCK_BYTES", block)
    start = pd.Timestamp(day, tz=zone)
    times = pd.date_range(start, start + pd.Timedelta("25h"), freq=gap).repeat(each)
    written = times.strftime("%Y-%m-%d %H:%M")
    assert read(tmp_path, written, timezone=zone) == seconds(times)
    assert steps(tmp_path / "t.csv", "1D", timezone=zone) == [len(times) - each, each]  # a day of 25 hours
    assert len(steps(tmp_path / "t.csv", "1h", timezone=zone)) == 26


@pytest.mark.parametrize(
    ("written", "notation", "message"),
    [
        (["2025-03-30 02:30"], {"timezone": "Europe/Berlin"}, "does not exist in Europe/Berlin"),
        (["2025-03-30"], {"timezone": "Mars/Olympus"}, "not a time zone"),
        (["2025-03-30"], {"time_format": "%Q"}, "not in the codes of strptime"),
        (["2025-03-30 13:00 PM"], {}, "not a date"),
        (["2025-03-30 12:00 EST"], {}, "not a date"),
        (["2025-03-30", "now", "2025-03-31"], {}, "line 3.*not a date"),
        (["soon", "2025-03-30", "2025-03-31"], {}, "line 2.*not a date"),
    ],
)
def test_the_cause_is_named(tmp_path, written, notation, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, written, **notation)


def times_of(tmp_path, *stamps, **notation):
    (tmp_path / "t.csv").write_text("t;x;label\n" + "".join(f"{stamp};1;a\n" for stamp in stamps), "utf-8")
    return read_table(tmp_path / "t.csv", Columns(time="t"), Notation(**notation)).times


@pytest.mark.parametrize(
    ("stamp", "time_format"),
    [
        ("2025/1/31 下午 11:00", None),
        ("2025年1月31日(金) 午後11:00", None),
        ("2025. 1. 31. 오후 11:00:00", None),
        ("Jan 31, 2025 11 PM", None),
        ("2025-01-31 23h00", None),
        ("2025-01-31 23h00m00s", None),
        ("2025-01-31 23h", None),
        ("31/1/2025 23:0:0", None),
        ("2025-01-31T22-01:00", None),
        ("2025-01-31 21:30 \N{MINUS SIGN}01:30", None),
        ("20250131230000000", None),
        ("20250131230000.0", None),
        ("31/01/2025 11:00 PM", "%d/%m/%Y %H:%M %p"),
        ("31/01/2025 23:00 PM", "%d/%m/%Y %H:%M %p"),
    ],
)
def test_an_hour_before_midnight_is_not_misread(tmp_path, stamp, time_format):
    assert times_of(tmp_path, stamp, time_format=time_format) == pd.Timestamp("2025-01-31 23:00").timestamp()


@pytest.mark.parametrize(
    "stamps",
    [
        ["31/1/2025 11:00 \N{GREEK SMALL LETTER MU}\N{GREEK SMALL LETTER MU}"],
        ["2025-01-31 22:00-23:00"],
        ["2025-01-31 08:00\N{EN DASH}09:00"],
        ["--", "10:00", "11:00"],
        ["-00:10", "00:20"],
        ["01312025", "02012025", "02022025"],
    ],
)
def test_no_part_of_a_time_is_dropped_in_silence(tmp_path, stamps):
    with pytest.raises(TableError, match="line 2"):
        times_of(tmp_path, *stamps)


def test_the_minute_is_not_taken_for_the_month(tmp_path):
    with pytest.raises(TableError, match="The month is %m"):
        times_of(tmp_path, "31/01/2025", time_format="%d/%M/%Y")


def test_a_clock_kept_as_a_number_gets_its_zeros_back(tmp_path):
    clocks, exact = (
        [0, 15, 100, 930, 2345],
        seconds(f"2025-01-31 {clock}" for clock in ["0:00", "0:15", "1:00", "9:30", "23:45"]),
    )
    assert read(tmp_path, [f"2025-01-31;{clock}" for clock in clocks], "day;hhmm") == exact
    by_day_of_year = [f"2025;31;{clock}" for clock in clocks]
    assert read(tmp_path, by_day_of_year, "year;day;hhmm", time_format="%Y %j %H%M") == exact


def test_joined_columns_are_never_one_number(tmp_path):
    with pytest.raises(TableError, match="--time-format"):
        read(tmp_path, ["31;900", "31;930", "32;900"], "day;hhmm")
