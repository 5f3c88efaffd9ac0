"""``classify --state``: whatever happens, the output ends as that of one unbroken run."""

import errno
import io
import itertools
import os
import signal
import sys
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import filelock
import numpy as np
import pandas as pd
import pytest

import driftbayes as db
from driftbayes.checkpoint import read_manifest, write_manifest
from driftbayes.cli import app
from driftbayes.operations import state
from driftbayes.tables import cells

KEEP = "--state state --out out.csv"
BY_TIME, BY_ROWS = "--time time", "--batch-size 40 --ignore time"


@pytest.fixture(autouse=True)
def often(monkeypatch):
    """Read in small chunks and save after every step, so that a small file meets what a large one does."""
    monkeypatch.setattr(cells, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(state, "_WORK_PER_SAVE", 0)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.stem in ("state", "out")}


@pytest.mark.parametrize(
    ("steps", "parts"),
    [
        (BY_TIME, [(0, 200), (200, 480)]),
        (BY_ROWS, [(0, 200), (200, 480)]),
        (BY_ROWS, [(0, 200), (0, 200), (200, 480), (0, 200), (200, 480)]),  # files fed twice
        (BY_ROWS, [(0, 120), (0, 320), (0, 480)]),  # a file that grows
        (BY_TIME, [(0, 240), (120, 360), (240, 480), (0, 480)]),  # exports that overlap
        (BY_TIME, [(0, 240), (0, 0), (240, 480)]),  # a night with no rows
    ],
)
def test_parts_give_the_output_of_the_whole(run, stream, steps, parts):
    expected = run(f"classify in.csv {steps}").stdout
    for start, end in parts:
        # Later files need no label column, nor the same order of columns or the same format.
        part = stream[start:end] if start == 0 else stream[start:end][["x2", "time", "x1"]]
        name = "part.csv" if start == 0 else "part.parquet"
        (part.to_csv if start == 0 else part.to_parquet)(name, index=False)
        run(f"classify {name} {steps} {KEEP}")
    assert Path("out.csv").read_text() == expected
    assert db.load("state").step_ == 11


@pytest.mark.parametrize("steps", [BY_TIME, BY_ROWS])
def test_a_file_that_grows_within_a_step_gives_each_row_one_line(run, stream, steps):
    for end in (100, 110, 110, 480, 480):
        stream[:end].assign(id=range(end)).to_csv("in.csv", index=False)
        run(f"classify in.csv {steps} --id id {KEEP}")
    lines = pd.read_csv("out.csv")
    assert lines["id"].tolist() == lines["row"].tolist() == list(range(480))
    assert db.load("state").health_["rows"].sum() == 480


def test_equal_batches_within_a_file_need_confirming(run, stream):
    pd.concat([stream[:40]] * 4).to_csv("in.csv", index=False)
    assert "line 42: the rows from here on" in run(f"classify in.csv {BY_ROWS} {KEEP}", status=1).stderr
    run(f"classify in.csv {BY_ROWS} {KEEP} --exact-repeats")
    assert len(pd.read_csv("out.csv")) == 160


@pytest.mark.parametrize("name", ["out.csv.gz", "out.tsv", "out.parquet", "out.xlsx"])
def test_earlier_output_is_kept_and_widened_for_a_new_class(run, stream, name):
    stream.loc[400:404, ["x1", "label"]] = 30.0, "=c"
    stream[:200].to_csv("first.csv", index=False)
    stream.to_csv("in.csv", index=False)
    for line in (
        f"in.csv --out whole.{name}",
        *(f"{f}.csv --state state --out {name}" for f in ("first", "in")),
    ):
        run(f"classify {line} {BY_TIME}")
    read = {".parquet": pd.read_parquet, ".xlsx": lambda path: pd.read_excel(path, engine="calamine")}
    read = read.get(Path(name).suffix, pd.read_csv)
    pd.testing.assert_frame_equal(read(name), read(f"whole.{name}"))


def test_labels_typed_into_a_file_already_fed_are_used(run, stream, labelled):
    run(f"classify in.csv {BY_TIME} {KEEP}")
    output = Path("out.csv").read_bytes()
    stream.loc[400:409, "label"] = labelled["label"]
    stream.to_csv("in.csv", index=False)
    assert "Used new labels for 1 earlier step" in run(f"classify in.csv {BY_TIME} {KEEP}").stderr
    run(f"classify in.csv {BY_TIME} --state fresh")
    X = stream[["x1", "x2"]]
    np.testing.assert_array_equal(db.load("state").predict_proba(X), db.load("fresh").predict_proba(X))
    assert Path("out.csv").read_bytes() == output


def test_a_classifier_saved_from_python_is_resumed(run, stream):
    db.DriftClassifier(history=5).fit(stream[:40][["x1", "x2"]], stream["label"][:40]).save("state")
    stream[40:].to_csv("in.csv", index=False)
    run(f"classify in.csv {BY_TIME} {KEEP}")
    assert db.load("state").health_.index.tolist() == [7, 8, 9, 10, 11]


def test_a_state_saved_over_from_python_does_not_wipe_the_output(run, stream):
    run(f"classify in.csv {BY_TIME} {KEEP}")
    db.load("state").save("state")
    before = files()
    assert "Choose another --out" in run(f"classify in.csv {BY_TIME} {KEEP}", status=1).stderr
    assert files() == before


def test_the_longer_output_of_another_state_is_not_cut_short(run, stream):
    run(f"classify in.csv {BY_TIME} --out out.csv")
    before = Path("out.csv").read_bytes()
    for end, options, status in [(80, "--state state", 0), (160, KEEP, 1)]:
        stream[:end].to_csv("in.csv", index=False)
        run(f"classify in.csv {BY_TIME} {options}", status=status)
    assert Path("out.csv").read_bytes() == before


@pytest.mark.parametrize("steps", [BY_TIME, BY_ROWS])
@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.round(4),
        lambda rows: rows.assign(x1=rows["x1"].mask(rows.index == 118, 0.0)),
        lambda rows: rows[20:],
    ],
    ids=["saved by a spreadsheet", "a cell corrected", "starting within the step"],
)
def test_rows_that_come_again_in_another_form_are_not_counted_twice(run, stream, steps, change):
    for rows in (stream[:80], stream[80:120]):
        rows.to_csv("in.csv", index=False)
        run(f"classify in.csv {steps} {KEEP}")
    change(stream[80:200]).to_csv("in.csv", index=False)
    run(f"classify in.csv {steps} {KEEP}")
    assert len(pd.read_csv("out.csv")) == db.load("state").health_["rows"].sum() == 200


@pytest.mark.parametrize("steps", [BY_TIME, BY_ROWS])
@pytest.mark.parametrize("digits", [-1, 0, 9])
def test_a_step_split_between_files_is_not_taken_for_a_repeat(run, stream, steps, digits):
    rows = stream.round({"x1": max(digits, 0), "x2": digits})
    for part in (rows[:100], rows[100:200]):
        part.to_csv("in.csv", index=False)
        run(f"classify in.csv {steps} {KEEP}")
    assert len(pd.read_csv("out.csv")) == 200


class Killed(BaseException):
    pass


def test_a_run_that_is_killed_while_it_waits_on_a_pipe_has_saved_all_that_it_printed(
    run, stream, monkeypatch
):
    class Pipe(io.BytesIO):
        def read1(self, size):
            if data := super().read1(size):
                return data
            raise Killed

    monkeypatch.setattr(state, "_WORK_PER_SAVE", 1e9)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe(stream[:200].to_csv(index=False).encode())))
    with pytest.raises(Killed):
        app(f"classify - {BY_ROWS} --state state".split())
    assert db.load("state").step_ == 4


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_stop_at_every_write_loses_and_repeats_nothing(run, stream, monkeypatch, failure):
    stream[:80].to_csv("first.csv", index=False)
    stream[:160].to_csv("in.csv", index=False)
    expected = run(f"classify in.csv {BY_TIME}").stdout
    run(f"classify first.csv {BY_TIME} {KEEP}")
    start, calls, stop = files(), 0, None

    def fsync(_):
        nonlocal calls
        calls += 1
        if calls == stop:
            raise failure

    monkeypatch.setattr(os, "fsync", fsync)
    run(f"classify in.csv {BY_TIME} {KEEP}")
    assert calls > 10
    for stop in range(1, calls + 1):  # noqa: B007 (fsync reads it)
        for name, content in start.items():
            Path(name).write_bytes(content)
        calls = 0
        if isinstance(failure, Killed):
            with pytest.raises(Killed):
                run(f"classify in.csv {BY_TIME} {KEEP}")
        else:
            assert "No space left on device" in run(f"classify in.csv {BY_TIME} {KEEP}", status=1).stderr
        assert Path("out.csv").read_text() in (start["out.csv"].decode(), expected)
        run(f"classify in.csv {BY_TIME} {KEEP}")
        assert Path("out.csv").read_text() == expected


def forked(line, kill_at=None, room=None):
    """Run a command in a copy of this process: killed at its nth change to a file, or short of room."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # other threads are idle
        child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes = itertools.count(1)

    def deadly(call):
        def counted(*arguments, **options):
            if next(changes) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)

        return counted

    try:
        if room is not None:
            resource = pytest.importorskip("resource")
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        for name in ("fsync", "replace", "unlink"):
            setattr(os, name, deadly(getattr(os, name)))
        os._exit(app(line.split(), standalone_mode=False) or 0)
    finally:
        os._exit(1)


def restore(start):
    for path in Path().iterdir():
        if path.name not in ("first.csv", "in.csv"):
            path.unlink()
    for name, content in start.items():
        Path(name).write_bytes(content)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(("command", "earlier_rows"), [("classify", 80), ("undo", 80), ("undo", 0)])
def test_real_kills_and_full_disks(run, stream, command, earlier_rows):
    options = f"{BY_TIME} --method kalman-particle"
    night = f"classify in.csv {options} {KEEP}"
    stream[:earlier_rows].to_csv("first.csv", index=False)
    stream[:120].to_csv("in.csv", index=False)
    expected = run(f"classify in.csv {options}").stdout
    if earlier_rows:
        run(f"classify first.csv {options} {KEEP}")
    before = files()
    if command == "undo":
        run(night)
    start = files()
    for kill_at in itertools.count(1):
        restore(start)
        if (status := forked(night if command == "classify" else "undo state", kill_at)) == 0:
            break
        assert status == -signal.SIGKILL
        if command == "undo" and kill_at % 2:  # after a kill, either command may come next
            run("undo state")
            assert (files().get("state"), files().get("out.csv")) == (
                before.get("state"),
                before.get("out.csv"),
            )
        run(night)
        assert Path("out.csv").read_text() == expected
        assert not list(Path().glob(".undo*"))
    assert kill_at > 10
    statuses = set()
    for room in (0, 100, len(expected) // 2, len(expected), 1 << 30):
        restore(start)
        statuses.add(forked(night if command == "classify" else "undo state", room=room))
        run(night)
        assert Path("out.csv").read_text() == expected
    assert statuses == {0, 1}


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_an_undo_that_stops_at_any_write_does_all_or_nothing(run, stream, monkeypatch, failure):
    ends = []
    for rows in (80, 120):
        stream[:rows].to_csv("in.csv", index=False)
        run(f"classify in.csv {BY_TIME} {KEEP}")
        ends.append((files()["state"], files()["out.csv"]))
    start, reached = files(), set()
    for stop in range(6):
        restore(start)
        monkeypatch.setattr(os, "fsync", Mock(side_effect=[None] * stop + [failure] + [None] * 9))
        with suppress(Killed):
            run("undo state", status=1)
        reached.add(ends.index((files()["state"], files()["out.csv"])))
    assert reached == {0, 1}


def truncate(_):
    Path("state").write_bytes(Path("state").read_bytes()[:-100])


def drop_a_key(_):
    manifest = read_manifest("state")
    del manifest["run"]["streams"][0]["clock"]
    write_manifest("state", manifest)


def make_newer(_):
    with zipfile.ZipFile("state", "w") as archive:
        archive.writestr("manifest.json", '{"format": 9, "written_by": "9.0"}')


def rewrite(change):
    return lambda rows: change(rows).to_csv("in.csv", index=False)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (truncate, BY_TIME, "damaged, cut short"),
        (drop_a_key, BY_TIME, "record of earlier runs is incomplete"),
        (make_newer, BY_TIME, "upgrade driftbayes"),
        (rewrite(lambda rows: rows.rename(columns={"x2": "y"})), BY_TIME, "no column 'x2'"),
        (rewrite(lambda rows: rows.assign(x3=1.0)), BY_TIME, "did not start with: 'x3'"),
        (
            rewrite(lambda rows: rows.assign(x1=rows["x1"].mask(rows.index == 470, np.inf))),
            BY_TIME,
            "line 472",
        ),
        (rewrite(lambda rows: rows.assign(x1=rows["x2"], x2=rows["x1"])), BY_TIME, "time runs backwards"),
        (len, f"{BY_TIME} --method kalman-particle", "started with --method drift"),
        (len, f"{BY_TIME} --every 2", "started with no --every"),
    ],
)
def test_a_refused_run_harms_nothing(run, stream, spoil, options, message):
    stream[:120].to_csv("first.csv", index=False)
    run(f"classify first.csv {BY_TIME} {KEEP}")
    spoil(stream)
    before = files()
    assert message in run(f"classify in.csv {options} {KEEP}", status=1).stderr
    assert files() == before


def test_a_row_added_in_the_middle_of_an_absorbed_file_is_refused(run, stream):
    run(f"classify in.csv {BY_ROWS} {KEEP}")
    stream.drop(index=100).to_csv("in.csv", index=False)
    assert "no new rows" in run(f"classify in.csv {BY_ROWS} {KEEP}").stderr
    pd.concat([stream[:100], stream[:1].assign(x1=0.5, x2=0.25), stream[100:]]).to_csv("in.csv", index=False)
    assert "lines 82 to 121: these rows have" in run(f"classify in.csv {BY_ROWS} {KEEP}", status=1).stderr


def test_a_second_run_on_one_state_is_refused(run, stream):
    with filelock.FileLock("state.lock"):
        assert "Another run is using state" in run(f"classify in.csv {BY_TIME} {KEEP}", status=1).stderr
    assert not Path("out.csv").exists()


def test_answers_wait_if_the_output_is_some_other_file(run, stream):
    stream[:120].to_csv("first.csv", index=False)
    run(f"classify first.csv {BY_TIME} --state state")
    Path("out.csv").write_text("mine,precious\n1,2\n")
    assert "is not an output of this state" in run(f"classify in.csv {BY_TIME} {KEEP}", status=1).stderr
    assert Path("out.csv").read_text() == "mine,precious\n1,2\n"
    run(f"classify in.csv {BY_TIME} --state state --out other.csv")
    assert pd.read_csv("other.csv")["row"].tolist() == list(range(120, 480))
