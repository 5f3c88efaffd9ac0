"""``classify --stream-id``."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import driftbayes as db

MANY = "--time time --stream-id unit"


@pytest.fixture
def fleet(run, stream):
    """Three streams of five steps with their rows interleaved. The last has classes of its own."""
    rows = stream[:200]
    units = [
        rows.assign(unit="u"),
        rows.assign(unit="v", x1=-rows["x1"]),
        rows.replace("b", "c").assign(unit="w"),
    ]
    table = pd.concat(units).sort_index(kind="stable").reset_index(drop=True)
    table.to_csv("fleet.csv", index=False)
    return table


def test_each_stream_is_answered_as_if_alone_and_in_input_order(run, fleet):
    run(f"classify fleet.csv {MANY} --workers 1 --out serial.csv")
    run(f"classify fleet.csv {MANY} --workers 2 --out parallel.csv")
    assert Path("parallel.csv").read_bytes() == Path("serial.csv").read_bytes()
    lines = pd.read_csv("serial.csv")
    assert lines.columns.tolist() == ["row", "step", "unit", "predicted", "p_a", "p_b", "p_c"]
    assert lines["unit"].tolist() == fleet["unit"].tolist()
    for unit, rows in fleet.groupby("unit"):
        rows.to_csv("one.csv", index=False)
        run("classify one.csv --time time --ignore unit --out alone.csv")
        alone = pd.read_csv("alone.csv").drop(columns="row")
        np.testing.assert_array_equal(lines.loc[lines["unit"] == unit, alone.columns], alone)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("x1", "oops", "'oops' is not a number"), ("time", 0, "time runs backwards")],
)
def test_a_bad_stream_is_reported_and_the_rest_finish(run, fleet, column, value, message):
    run(f"classify fleet.csv {MANY} --workers 1 --out good.csv")
    spoiled = fleet.astype({column: object})
    spoiled.loc[400, column] = value
    spoiled.to_csv("bad.csv", index=False)
    result = run(f"classify bad.csv {MANY} --workers 1 --out out.csv", status=3)
    assert f"Stream 'v' failed: bad.csv, line 402, column '{column}': {message}" in result.stderr
    good, lines, failed = pd.read_csv("good.csv"), pd.read_csv("out.csv"), fleet["unit"] == "v"
    pd.testing.assert_frame_equal(lines[~failed], good[~failed], check_dtype=False)
    assert lines.loc[failed, ["step", "predicted", "p_a"]].isna().all(axis=None)

    keep = f"{MANY} --workers 1 --state state --out kept.csv"
    run(f"classify bad.csv {keep}", status=3)
    assert list(db.load("state")) == ["u", "w"]
    run(f"classify fleet.csv {keep}")
    kept = pd.read_csv("kept.csv")
    assert len(kept) == len(fleet)
    np.testing.assert_array_equal(kept[400:].drop(columns="row"), good.loc[failed, kept.columns[1:]])


def test_nightly_files_give_the_output_of_the_whole(run, fleet):
    run(f"classify fleet.csv {MANY} --workers 1 --out whole.csv")
    for night in (fleet[:240], fleet[240:], fleet[240:]):
        night.to_csv("night.csv", index=False)
        run(f"classify night.csv {MANY} --workers 1 --state state --out out.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_nothing_is_written_if_every_stream_fails(run, fleet):
    fleet.assign(label=None).to_csv("fleet.csv", index=False)
    result = run(f"classify fleet.csv {MANY} --workers 1 --out out.csv", status=1)
    assert "No stream could be classified" in result.stderr
    assert not Path("out.csv").exists()
