import os
import subprocess
import sys
import time
import warnings
from functools import partial

import distributed
import numpy as np
import pytest
from typer.testing import CliRunner

import driftbayes as db
from driftbayes.cli import app
from driftbayes.parallel import WorkerError, map_in_order

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")


@pytest.fixture(scope="module")
def cluster():
    options = {
        "n_workers": 2,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options, scheduler_kwargs={"dashboard": False}) as cluster:
        yield cluster


@pytest.fixture(params=["serial", "processes", "dask"])
def route(request):
    if request.param == "dask":
        return {"scheduler": request.getfixturevalue("cluster").scheduler_address}
    return {"workers": 1 if request.param == "serial" else 2}


def test_order_errors_and_warnings_are_the_same_on_every_route(route):
    def job(number):
        time.sleep(0.02 * (3 - number))
        if number == 2:
            warnings.warn("two", stacklevel=1)
        return 6 // number

    with pytest.warns(UserWarning, match="two"):
        results = list(map_in_order(job, range(4), on_error=lambda n, error: (n, type(error)), **route))
    assert results == [(0, ZeroDivisionError), 6, 3, 2]
    with pytest.raises(ZeroDivisionError):
        list(map_in_order(job, [1, 0, 3], **route))


@pytest.mark.slow
def test_streams_equal_a_plain_loop_and_a_bad_one_is_reported(route):
    streams = {seed: db.simulate.rotating(steps=4, random_seed=seed).batches() for seed in range(3)}
    streams["bad"] = [*streams[0][:2], np.full((5, 2), np.inf)]
    template = db.KalmanParticleClassifier(particles=100, random_state=0)
    results = db.classify_streams(streams, template, **route)
    assert list(results) == list(streams)
    assert "infinity" in str(results["bad"].error)
    assert not hasattr(template, "classes_")
    for seed in range(3):
        alone = db.KalmanParticleClassifier(particles=100, random_state=0)
        np.testing.assert_array_equal(results[seed].probabilities, [alone.update(*b) for b in streams[seed]])


def test_streams_go_on_from_their_own_classifiers():
    batches = db.simulate.rotating(steps=4, random_seed=0).batches()
    first = db.classify_streams({"a": batches[:2]})["a"].classifier
    rest = db.classify_streams({"a": batches[2:]}, {"a": first})["a"]
    np.testing.assert_array_equal(
        rest.probabilities, db.classify_streams({"a": batches})["a"].probabilities[2:]
    )
    assert first.step_ == 1


@pytest.mark.slow
def test_the_command_line_on_a_cluster(cluster, tmp_path):
    rows = db.simulate.rotating(steps=4, random_seed=0).to_frame()
    rows.assign(unit=rows.index % 3).to_csv(tmp_path / "in.csv", index=False)
    line = ["classify", str(tmp_path / "in.csv"), "--time", "time", "--stream-id", "unit"]
    serial = CliRunner().invoke(app, [*line, "--workers", "1"])
    remote = CliRunner().invoke(app, [*line, "--scheduler", cluster.scheduler_address])
    assert remote.stdout.count("\n") == 801
    assert remote.stdout == serial.stdout


@pytest.mark.slow
def test_a_worker_lost_mid_run_changes_nothing(cluster, tmp_path):
    class Fatal:
        """Rows that end the first worker to read them."""

        def __init__(self, X, marker):
            self.X, self.marker = X, marker

        def __array__(self, dtype=None, copy=None):
            if not self.marker.exists():
                self.marker.touch()
                os._exit(1)
            return self.X

    streams = {seed: db.simulate.rotating(steps=4, random_seed=seed).batches() for seed in range(6)}
    classify = partial(
        db.classify_streams, classifier=db.KalmanParticleClassifier(particles=100, random_state=0)
    )
    expected = classify(streams, workers=1)
    streams[3][2] = Fatal(streams[3][2].X, tmp_path / "died")
    results = classify(streams, scheduler=cluster.scheduler_address)
    assert (tmp_path / "died").exists()
    for seed in streams:
        np.testing.assert_array_equal(results[seed].probabilities, expected[seed].probabilities)


def test_a_local_worker_that_dies_is_named():
    with pytest.raises(WorkerError, match="was killed"):
        list(map_in_order(os._exit, [1, 1], workers=2))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_workers_do_not_outlive_a_killed_run():
    code = """
import os, time
from driftbayes.parallel import map_in_order
for _ in map_in_order(time.sleep, [0, 200, 200], workers=2):
    os.kill(os.getpid(), 9)
"""
    # This returns only once every process that shares the output has ended.
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=150).returncode == -9


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1.5}, {"workers": 2, "scheduler": "unused"}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match="workers"):
        map_in_order(abs, [1], **options)
