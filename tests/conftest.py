"""Settings for every test. The cores go to pytest's workers, so each worker keeps to one thread."""

import os

import pytest

for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
    os.environ.setdefault(name, "1")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture
def with_the_kernel(monkeypatch):
    """Build filters with ``parameters="kernel"``, which otherwise only an old checkpoint can hold."""
    monkeypatch.setattr("driftbayes.inference.smc.PARAMETER_METHODS", ("auto", "deferred", "kernel"))


def pytest_xdist_auto_num_workers(config):
    """Use every core for the whole suite, but run named tests in this process, where a debugger works."""
    return 0 if config.args_source == pytest.Config.ArgsSource.ARGS else None
