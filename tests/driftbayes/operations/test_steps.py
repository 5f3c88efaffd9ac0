from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driftbayes import LimitError
from driftbayes.operations.steps import Clock, Schedule
from driftbayes.tables import Chunk, TableError


def chunk(times):
    rows = len(times)
    return Chunk(
        ("a",), np.arange(rows), np.zeros((rows, 1)), np.full(rows, None), times=np.array(times, float)
    )


def sizes(schedule, *chunks):
    return [len(step.rows) for step in schedule.cut(chunks, "t.csv", "time")]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    times=st.lists(st.integers(0, 12), min_size=1, max_size=30).map(sorted),
    cuts=st.sets(st.integers(1, 29)),
    batch_size=st.none() | st.integers(1, 9),
)
def test_steps_do_not_depend_on_how_the_file_was_chunked(times, cuts, batch_size):
    whole = chunk(times)
    edges = [0, *sorted(cut for cut in cuts if cut < len(times)), len(times)]
    steps = list(Schedule(batch_size).cut((whole[a:b] for a, b in pairwise(edges)), "t.csv", "time"))
    key = np.arange(len(times)) // batch_size if batch_size else np.array(times)
    assert [step.rows.lines.tolist() for step in steps] == [
        np.flatnonzero(key == k).tolist() for k in np.unique(key)
    ]
    assert [step.moment for step in steps] == [None if batch_size else k for k in np.unique(key)]


def test_bins():
    days = [pd.Timestamp(day).timestamp() for day in ("2024-03-02", "2024-03-03 23:59", "2024-03-04")]
    assert sizes(Schedule.from_options("time", "1W", None), chunk(days)) == [2, 1]  # the 4th is a Monday
    assert sizes(Schedule.from_options("time", "1d", None), chunk(days)) == [1, 1, 1]
    assert sizes(Schedule.from_options("time", "0.1", None), chunk([0.2, 0.29, 0.3, 0.31])) == [2, 2]


def test_time_that_runs_backwards_between_chunks():
    with pytest.raises(TableError, match="line 0, column 'time': time runs backwards"):
        sizes(Schedule(), chunk([1, 3]), chunk([2]))


def test_an_endless_step_is_refused_without_reading_on():
    with pytest.raises(LimitError, match="batch rows"):
        next(Schedule().cut(iter(lambda: chunk(np.zeros(300_000)), None), "t.csv", "time"))


@pytest.mark.parametrize(
    ("binned", "moments", "expected"),
    [
        (False, [0, 90, 92, 94, 100], [1, 1, 1, 1, 3]),
        (True, [5, 8, 9], [1, 3, 1]),
        (False, [None] * 2, [1, 1]),
    ],
)
def test_gaps_are_measured_in_usual_gaps(binned, moments, expected):
    clock, found = Clock(binned), []
    for moment in moments:
        clock, dt = clock.advance(moment)
        found.append(dt)
    assert found == expected


@pytest.mark.parametrize(
    ("every", "expected"), [("1M", [1, 2, 1, 1]), ("quarter", [3, 1, 1]), ("1Y", [4, 1])]
)
def test_calendar_bins(every, expected):
    days = ["2024-01-31 23:59", "2024-02-01", "2024-02-29 12:00", "2024-04-01", "2025-01-01"]
    times = [pd.Timestamp(day).timestamp() for day in days]
    assert sizes(Schedule.from_options("time", every, None), chunk(times)) == expected


@pytest.mark.parametrize(
    ("gaps", "gap", "seconds", "far"),
    [
        ((1.0,) * 5, 3 * 86_400, 1, False),  # a weekend, for a logger that writes each second
        ((3600.0,) * 5, 31 * 86_400, 1, True),  # a mistyped month
        ((86_400.0,) * 5, 28 * 86_400, 1, False),  # a shutdown
        ((86_400.0,) * 5, 366 * 86_400, 1, True),
        ((), 90 * 86_400, 1, False),  # the wait after calibration
        ((365 * 86_400.0,), 366 * 86_400, 1, False),
        ((1.0,) * 5, 40, None, False),
        ((1.0,) * 5, 4000, None, True),
    ],
)
def test_which_gaps_are_far_beyond_the_usual(gaps, gap, seconds, far):
    assert bool(Clock(False, 0.0, gaps).describe_leap(gap, seconds)) == far
