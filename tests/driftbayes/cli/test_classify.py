import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import driftbayes as db
from driftbayes.cli import app


def table(result):
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("drift", "DriftClassifier"),
        ("kalman-particle", "KalmanParticleClassifier"),
        ("gp", "DriftGPClassifier"),
    ],
)
@pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")
def test_equals_the_python_interface_with_uneven_dates(run, stream, method, kind):
    days = np.array([0, 1, 2, 5, 6])
    stream = stream[stream["time"] < len(days)]
    dates = pd.Timestamp("2025-03-01") + pd.to_timedelta(days[stream["time"]], "D")
    stream.assign(time=dates).to_csv("in.csv", index=False)
    lines = table(run(f"classify in.csv --time time --method {method} --seed 3"))

    classifier = getattr(db, kind)(random_state=3)
    steps = zip(stream.groupby("time"), [1, 1, 1, 3, 1], strict=True)
    expected = np.vstack(
        [classifier.update(rows[["x1", "x2"]], rows["label"], dt) for (_, rows), dt in steps]
    )
    assert lines.columns.tolist() == ["row", "step", "predicted", "p_a", "p_b"]
    assert lines["row"].tolist() == list(range(len(stream)))
    assert lines["step"].tolist() == stream["time"].tolist()
    np.testing.assert_allclose(lines[["p_a", "p_b"]], expected, atol=1e-7)
    assert lines["predicted"].tolist() == classifier.classes_[expected.argmax(axis=1)].tolist()


def test_every_way_to_give_the_same_steps(run, stream):
    expected = run("classify in.csv --time time").stdout
    assert run("classify in.csv --batch-size 40 --ignore time").stdout == expected
    assert (
        run("classify - --batch-size 40 --features x1,x2", input=Path("in.csv").read_bytes()).stdout
        == expected
    )
    minutes = pd.to_timedelta(stream["time"] * 1440 + stream.index % 40, "min")
    stream.assign(time=pd.Timestamp("2025-03-01") + minutes).to_excel("in.xlsx", index=False)
    assert run("classify in.xlsx --time time --every 1D").stdout == expected


def test_an_identifier_is_carried_and_a_late_class_gets_a_column(run, stream):
    stream.loc[200:204, ["x1", "label"]] = 30.0, "c"
    stream.assign(row=[f"{n:04}" for n in stream.index]).to_csv("in.csv", index=False)
    result = run("classify in.csv --time time --id row --out out.parquet")
    lines = pd.read_parquet("out.parquet")
    assert "the label 'c' starts a new class" in result.stderr
    assert lines["input_row"][7] == "0007"
    assert lines["p_c"][:200].max() == 0
    assert set(lines["predicted"][200:205]) == {"c"}
    np.testing.assert_allclose(lines[["p_a", "p_b", "p_c"]].sum(axis=1), 1, atol=1e-6)


def put(column, value, row=400):
    return lambda rows: rows.assign(**{column: rows[column].astype(object).mask(rows.index == row, value)})


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda rows: rows.drop(columns="label"), "--time time", "no column 'label'"),
        (
            lambda rows: rows.assign(label=None),
            "--time time",
            "lines 2 to 41: the first step has no labelled",
        ),
        (lambda rows: rows.replace("b", "a"), "--time time", "only one class, 'a'"),
        (put("x2", "broken"), "--time time", "line 402, column 'x2': 'broken' is not a number"),
        (put("x1", np.inf), "--time time", "line 402, column 'x1': 'inf' is infinite"),
        (put("time", 2), "--time time", "line 402, column 'time': time runs backwards"),
        (lambda rows: rows.assign(label=rows["x1"]), "--time time", "classes is past the limit of 200"),
        (None, "", "column 'time': this looks like an identifier or a time"),
        (None, "--time time --every 1D", "are plain numbers"),
        (None, "--time time --every often", "a fixed span"),
        (None, "--every 1D", "--time"),
        (None, "--time time --batch-size 5", "not both"),
        (None, "--batch-size 2000000", "past the limit of 1,000,000"),
        (None, "--time time --workers 2", "--stream-id"),
        (None, "--time time --report in.csv", "would be overwritten"),
    ],
)
@pytest.mark.parametrize("keep", ["", "--out out.csv --state state"])
def test_bad_input_gets_one_message_and_leaves_nothing(run, stream, spoil, options, message, keep):
    (spoil or pd.DataFrame.copy)(stream).to_csv("in.csv", index=False)
    result = run(f"classify in.csv {options} {keep}", status=1)
    (error,) = [line for line in result.stderr.splitlines() if not line.startswith("Warning: ")]
    assert error.startswith("Error: ")
    assert message in error
    assert result.stdout == ""
    assert {path.name for path in Path().iterdir()} <= {"in.csv", "state.lock"}


def test_a_format_that_cannot_be_written_is_refused(run, stream):
    assert ".xls files" in run("classify in.csv --time time --out out.xls", status=2).stderr


def test_a_missing_file(run):
    assert (
        run("classify absent.csv", status=1).stderr
        == "Error: Cannot read absent.csv: No such file or directory\n"
    )


def test_a_pipe_gets_each_answer_before_the_next_batch_is_sent(run, stream):
    expected = run("classify in.csv --time time").stdout.splitlines(keepends=True)
    rows = Path("in.csv").read_text().splitlines(keepends=True)
    command = [sys.executable, "-m", "driftbayes", "classify", "-", "--batch-size", "40", "--ignore", "time"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with ThreadPoolExecutor(1) as reader, subprocess.Popen(command, text=True, **pipes) as process:
        try:
            for start, end in [(0, 41), (41, 81), (81, 121)]:
                process.stdin.writelines(rows[start:end])
                process.stdin.flush()
                answer = [reader.submit(process.stdout.readline) for _ in range(start, end)]
                assert [line.result(timeout=200) for line in answer] == expected[start:end]
        finally:
            process.kill()


@pytest.mark.parametrize("command", ["", "demo", "classify", "undo", "evaluate", "gp", "validate"])
def test_help(run, command):
    assert f"driftbayes {command}".strip() in run(f"{command} --help").stdout


@pytest.mark.parametrize(("stream_name", "source"), [("stdout", "in.csv"), ("stdin", "-")])
def test_a_closed_standard_stream_gets_a_message(stream, tmp_path, monkeypatch, capsys, stream_name, source):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream_name, None)
        status = app(f"classify {source} --time time --state state".split(), standalone_mode=False)
    assert (status, "is closed" in capsys.readouterr().err, Path("state").exists()) == (1, True, False)
