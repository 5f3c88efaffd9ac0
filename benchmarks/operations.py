"""Measure the command line as an operator meets it: start-up, large files, kills, and many streams.

Usage: python benchmarks/operations.py {startup,accuracy} DATA_FOLDER
       python benchmarks/operations.py {demo,large,oversized,kills,streams}

DATA_FOLDER holds streams/Keystroke.csv.gz and streams/UG_2C_2D.csv.gz. Every figure is for a whole process,
from its start to its exit, with the caches of Numba and Python filled. Linux only.
"""

import argparse
import filecmp
import io
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import xlsxwriter

COMMAND = [str(Path(sys.executable).with_name("driftbayes"))]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def measure(*arguments, may_refuse=False):
    """Return the seconds, the peak resident megabytes, the CPU seconds and the exit status of one run."""
    began = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], **QUIET)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, int(may_refuse)):
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return (
        time.perf_counter() - began,
        usage.ru_maxrss / 1024,
        usage.ru_utime + usage.ru_stime,
        process.returncode,
    )


def write_streams(path, *, steps, rows, streams=1, features=2):
    """Write two classes that circle slowly, labelled at step 0, a step at a time to save memory."""
    rng, writer = np.random.default_rng(0), None
    for step in range(steps):
        label = rng.integers(2, size=rows * streams)
        angle = 0.02 * step + np.pi * label
        X = rng.normal(size=(features, len(label)))
        X[:2] += 3 * np.array([np.cos(angle), np.sin(angle)])
        columns = {f"x{index + 1}": values for index, values in enumerate(X.round(5))}
        columns["label"] = pa.array(label, mask=np.full(len(label), step > 0))
        if streams > 1:
            columns["unit"] = np.repeat(np.arange(streams), rows)
        table = pa.table(columns)
        writer = writer or pyarrow.csv.CSVWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def startup(data):
    keystroke = ["classify", data / "streams/Keystroke.csv.gz", "--batch-size", 200, "--out", "out.csv"]
    for name, arguments in [("--help", ["--help"]), ("classify Keystroke", keystroke)]:
        seconds = [measure(*arguments)[0] for _ in range(6)][1:]
        print(f"{name}: median {statistics.median(seconds):.2f} s, slowest of 5 {max(seconds):.2f} s")


def demo(_):
    os.environ["NUMBA_CACHE_DIR"] = str(Path("empty").resolve())
    print(f"demo: {measure('demo')[0]:.1f} s while it compiles, then {measure('demo')[0]:.1f} s")


def accuracy(data):
    for name, rows in [("Keystroke", 200), ("UG_2C_2D", 1000)]:
        for method in ("drift", "kalman-particle"):
            print(name, method, flush=True)
            options = ["--batch-size", str(rows), "--method", method]
            line = [*COMMAND, "evaluate", data / f"streams/{name}.csv.gz", *options]
            subprocess.run(line, check=True, stderr=subprocess.DEVNULL)


def large(_):
    for steps in (2, 1_000, 10_000):  # the first fills the cache
        write_streams("in.csv", steps=steps, rows=1000)
        seconds, megabytes, cpu, _ = measure("classify", "in.csv", "--batch-size", 1000, "--out", "out.csv")
        with open("out.csv") as lines:
            rows = sum(1 for _ in lines) - 1
        print(f"{rows:,} rows: {seconds:.1f} s, {cpu:.1f} s of CPU, peak {megabytes:.0f} MB", flush=True)


def oversized(_):
    """Small files that describe something enormous."""
    header = ",".join(f"x{index}" for index in range(2000)) + ",label"
    Path("blank.csv").write_text(header + "\n" * 500_000)
    Path("short.csv").write_text(header + "\n1" * 250_000)
    write_streams("in.csv", steps=2, rows=50)
    table = pyarrow.csv.read_csv("in.csv").to_pylist()
    for name in ("unused", "used"):
        with xlsxwriter.Workbook(f"{name}.xlsx") as book:
            sheets = {"unused": book.add_worksheet(), "used": book.add_worksheet()}
            for line, row in enumerate([table[0], *(row.values() for row in table)]):
                sheets["used"].write_row(line, 0, list(row))
            sheets[name].write("BZ1048576", "stray")
    np.save(zeros := io.BytesIO(), np.zeros(100_000))
    array = {"$array": "float64", "start": 0, "shape": [100_000], "order": "C"}
    with zipfile.ZipFile("repeats.ckpt", "w", zipfile.ZIP_DEFLATED) as archive:
        manifest = {"format": 1, "kind": "DriftClassifier", "content": [array] * 1000}
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("float64.npy", zeros.getvalue())
    measure("classify", "in.csv")  # fills the cache
    for line in ("blank.csv", "short.csv", "unused.xlsx", "used.xlsx", "in.csv --state repeats.ckpt"):
        seconds, megabytes, cpu, status = measure("classify", *line.split(), may_refuse=True)
        outcome = "refused" if status else "read"
        print(
            f"{line}: {outcome} in {seconds:.1f} s, {cpu:.1f} s of CPU, peak {megabytes:.0f} MB", flush=True
        )


def kills(_, wanted=50):
    """Kill a fresh run at a moment uniform over its work, run it again, and compare with an unbroken run.

    The runs are forks of this process, after its imports, during which a kill would test nothing.
    """
    from driftbayes.cli import app

    write_streams("in.csv", steps=1000, rows=500)
    plain = ["classify", "in.csv", "--batch-size", "500", "--out"]
    app([*plain, "expected.csv"], standalone_mode=False)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # the other threads are idle

    def run(kill_after=None):
        if not (child := os.fork()):
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
                os._exit(app([*plain, "run/out.csv", "--state", "run/state"], standalone_mode=False) or 0)
            finally:
                os._exit(1)
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def as_expected():
        return Path("run/out.csv").read_bytes() == Path("expected.csv").read_bytes()

    rng, found, identical = np.random.default_rng(0), Counter(), 0
    Path("run").mkdir()
    began = time.perf_counter()
    run()
    working = time.perf_counter() - began
    while found.total() < wanted:
        for path in Path("run").iterdir():
            path.unlink()
        if run(rng.uniform(0, working)) != -signal.SIGKILL:
            continue
        left = [re.sub(r"\d+-\d+\.", "", path.name) for path in sorted(Path("run").iterdir())]
        found[" ".join(left)] += 1
        assert "out.csv" not in left or as_expected(), "a partial output was visible"
        identical += run() == 0 and as_expected()
    print(f"{identical} of {wanted} killed runs ended identical. The kills left these files:")
    for files, times in found.most_common():
        print(f"{times:4} {files}")


def streams(_):
    """500 instruments for a month, and for a year."""
    for steps, rows in ((30, 100), (365, 30)):
        write_streams("in.csv", steps=steps, rows=rows, streams=500, features=4)
        write_streams("warm.csv", steps=2, rows=rows, streams=2, features=4)
        options = ["--batch-size", rows, "--stream-id", "unit"]
        measure("classify", "warm.csv", *options, "--workers", 1)
        one, two = (
            measure("classify", "in.csv", *options, "--workers", n, "--out", f"{n}.csv")[0] for n in (1, 2)
        )
        print(
            f"{steps} steps of {rows} rows: one worker {one:.1f} s, two {two:.1f} s, {one / two:.2f} times "
            f"as fast; identical output: {filecmp.cmp('1.csv', '2.csv', shallow=False)}",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (startup, demo, accuracy, large, oversized, kills, streams)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", nargs="?", type=lambda name: Path(name).resolve())
    given = parser.parse_args()
    if given.part in ("startup", "accuracy") and given.data is None:
        parser.error(f"{given.part} needs the data folder")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        parts[given.part](given.data)
