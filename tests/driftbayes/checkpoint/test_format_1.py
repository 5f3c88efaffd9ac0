"""Checkpoints that were written in format 1 still load, answer as they did, and can be continued.

The files in ``fixtures/format-1`` stand for those on users' disks. Never write them again: if a test here
fails, the reader has to learn the old form.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from typer.testing import CliRunner

import driftbayes as db
from driftbayes.checkpoint import KINDS
from driftbayes.cli import app

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
QUERIES = pd.DataFrame({"x1": [-2.0, -0.7, 0.7, 2.0], "x2": [0.0, 1.0, np.nan, 0.5]})
# A state that is misread answers quite differently. Another processor, or a tuned constant, does not.
TOLERANCE = 0.05

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")


def local_level():
    with pm.Model(coords={"time": range(3)}) as model:
        level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", level, 1.0, observed=[0.1, -0.4, 1.2], dims="time")
    return model


def expected(name):
    return json.loads((FOLDER / "expected.json").read_text())[name]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "ParticleFilter"])
def test_classifier(kind):
    classifier = db.load(FOLDER / f"{kind}.ckpt")
    assert type(classifier) is getattr(db, kind)
    assert classifier.classes_.tolist() == ["a", "b"]
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected(kind), atol=TOLERANCE)
    if kind != "GPClassifier":
        assert classifier.update(QUERIES).argmax(axis=1)[[0, -1]].tolist() == [1, 0]
        classifier.add_labels(["a"], step=1, rows=[0])  # runs the saved batches again
        assert classifier.health_["rows"].to_dict() == {0: 24, 1: 24, 2: 24, 3: 4}
        assert classifier.health_["labelled"].tolist() == [24, 1, 0, 0]


def test_particle_filter():
    resumed = db.load(FOLDER / "ParticleFilter.ckpt", model=local_level())
    np.testing.assert_allclose([resumed.mean("level"), resumed.log_evidence], expected("ParticleFilter"))
    resumed.step(y=0.3)
    assert resumed.steps == 4


@pytest.mark.parametrize(
    ("name", "options"), [("state", "--ignore unit"), ("streams", "--stream-id unit --workers 1")]
)
def test_command_line_state_knows_its_rows_and_goes_on(name, options, tmp_path, monkeypatch):
    """These states have absorbed the first three of the four steps in ``rows.csv``."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(FOLDER / f"{name}.ckpt", "state")
    shutil.copy(FOLDER / "rows.csv", "rows.csv")
    loaded = db.load("state")
    classifier = loaded["v"] if name == "streams" else loaded
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected(name), atol=TOLERANCE)

    line = f"classify rows.csv --time time {options} --state state --out out.csv"
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    lines = pd.read_csv("out.csv")
    assert (lines["row"].tolist(), set(lines["step"])) == (list(range(72, 96)), {3})
