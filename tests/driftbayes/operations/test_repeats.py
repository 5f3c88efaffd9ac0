"""Rows that merely resemble old ones are new."""

from contextlib import suppress

import numpy as np
import pytest

from driftbayes.operations.copies import without_copies
from driftbayes.operations.repeats import NEW, DoubtfulRows, find_repeats
from driftbayes.operations.seen import Seen, describe
from driftbayes.tables import Chunk, TableError


def smooth(rng, rows):
    return np.cumsum(rng.normal(0, 0.01, (rows, 2)), axis=0).round(2)


SENSORS = {
    "precise": lambda rng, rows: rng.normal(size=(rows, 2)),
    "one feature": lambda rng, rows: rng.normal(size=(rows, 1)).round(3),
    "two decimals": lambda rng, rows: rng.normal(size=(rows, 2)).round(2),
    "whole numbers": lambda rng, rows: rng.normal(0, 3, (rows, 3)).round(),
    "binary": lambda rng, rows: rng.integers(2, size=(rows, 12)).astype(float),
    "sparse and wide": lambda rng, rows: rng.poisson(np.arange(30) > 9, (rows, 30)).astype(float),
    "slow": smooth,
    "slow beside noise": lambda rng, rows: np.column_stack([smooth(rng, rows)[:, 0], rng.normal(size=rows)]),
    "stuck": lambda rng, rows: rng.normal(size=(rows, 2))[np.minimum(np.arange(rows), rows // 4)],
    "tray": lambda rng, rows: np.column_stack([np.arange(rows) % (rows // 2), rng.normal(size=rows)]),
}


def search(old, new, timed, later=0.0):
    def described(X):
        times = np.zeros(len(X)) if timed else None
        chunk = Chunk((), np.arange(len(X)), X, np.full(len(X), None), times=times)
        return describe(chunk, by_id=False)

    (seen := Seen()).add(described(old), 0, 10)
    rows = described(new)
    rows["time"] = rows["moment"] = later
    return find_repeats(rows, Seen(*seen.to_arrays()), 0.0 if timed else None)


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("sensor", SENSORS)
def test_the_rest_of_a_step_is_new(sensor, timed):
    rng = np.random.default_rng(0)
    for rows in [6, 40, 400] * 5:
        old, new = np.split(SENSORS[sensor](rng, rows), 2)
        assert (search(old, new, timed) == NEW).all()
        assert (search(old, new, timed=True, later=1.0) == NEW).all()


@pytest.mark.parametrize("sensor", sorted(SENSORS.keys() - {"stuck"}))
def test_an_overlap_is_found_to_the_row(sensor):
    rng = np.random.default_rng(1)
    for _ in range(10):
        X = SENSORS[sensor](rng, 400)
        assert (search(X[:200], X[150:], timed=True) != NEW).tolist() == [True] * 50 + [False] * 200


@pytest.mark.parametrize("sensor", ["two decimals", "whole numbers", "binary", "sparse and wide"])
def test_a_step_in_another_order_is_never_taken_for_new(sensor):
    rng = np.random.default_rng(2)
    X = SENSORS[sensor](rng, 200)
    with suppress(DoubtfulRows):
        assert (search(X, rng.permutation(X), timed=False) != NEW).all()


def test_a_corrected_row_among_repeated_ones_is_not_taken_for_new():
    X = np.random.default_rng(5).normal(size=(100, 12)).round(2)
    again = X[::2].copy()
    again[7, 3] += 0.5
    with pytest.raises(DoubtfulRows, match="some of the values"):
        search(X, again, timed=True)


def in_one_file(X, times=None, ids=None):
    rows = Chunk((), np.arange(len(X)), X, np.full(len(X), None), ids=ids, times=times)
    chunks = (rows[start : start + 10_000] for start in range(0, len(X), 10_000))
    return sum(len(chunk) for chunk, _ in without_copies(chunks, "in.csv"))


@pytest.mark.parametrize("sensor", SENSORS)
def test_rows_that_are_equal_by_accident_are_no_copies(sensor):
    rng = np.random.default_rng(3)
    for rows in [6, 40, 400, 4000] * 3:
        X = SENSORS[sensor](rng, rows)
        assert in_one_file(X) == in_one_file(X, np.zeros(rows)) == in_one_file(X, np.arange(rows) / 2) == rows


def test_a_first_file_tells_copies_from_replicates():
    X = np.random.default_rng(6).normal(size=(60, 2)).round(4)
    ids, again = np.arange(60).astype(str).astype(object), np.r_[:30, :60]
    rounded = np.vstack([X[:30], X[:30].round(2), X[30:]])
    for names in ids, np.tile(ids[:30], 2):
        with pytest.raises(TableError, match="line 30: this has the identifier of line 0"):
            in_one_file(rounded, again // 30.0, names[again])
    with pytest.raises(TableError, match="line 59: this has the identifier of line 3"):
        in_one_file(X, ids=ids[np.r_[:59, 3]])
    assert in_one_file(X, ids=np.repeat(ids[:30], 2)) == 60
    assert in_one_file(X, np.r_[:59, 58.0], np.full(60, "sensor", dtype=object)) == 60


def test_a_copy_is_found_however_far_down_it_begins():
    X = np.random.default_rng(4).normal(size=(50_000, 2))
    with pytest.raises(TableError, match="line 50000: the rows from here on repeat those from line 0"):
        in_one_file(np.tile(X, (2, 1)))
