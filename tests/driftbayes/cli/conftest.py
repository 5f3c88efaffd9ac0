import pytest
from typer.testing import CliRunner

import driftbayes as db
from driftbayes.cli import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command line in this process, in an empty folder, and check its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, **options):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False, **options)
        assert result.exit_code == status, result.stderr
        return result

    return run


@pytest.fixture
def labelled():
    """Twelve steps of 40 rows: ``time``, ``x1``, ``x2``, and a ``label`` of ``a`` or ``b``."""
    table = db.simulate.rotating(steps=12, rows_per_class=20, rotation=2, random_seed=0).to_frame()
    return table.assign(time=table["time"].astype(int), label=table["label"].map({0: "a", 1: "b"}))


@pytest.fixture
def stream(labelled, tmp_path):
    """The same with labels at step 0 only, saved as ``in.csv``."""
    table = labelled.assign(label=labelled["label"].where(labelled["time"] == 0))
    table.to_csv(tmp_path / "in.csv", index=False)
    return table
