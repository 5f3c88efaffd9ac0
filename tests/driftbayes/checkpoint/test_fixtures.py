"""The checkpoints and pickles of every released format open, answer as they did, and go on.

The files stand for those on users' disks. Never write a released format's files again: if a test here fails,
a migration has to learn the old form.
"""

import json
import lzma
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import driftbayes as db
from driftbayes.checkpoint.release import names

FIXTURES = Path(__file__).parent / "fixtures"
recipe = SimpleNamespace(**runpy.run_path(str(FIXTURES / "write.py")))
SAVED = sorted(FIXTURES.glob("format-*/*.xz"))

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")


def opened(path, tmp_path):
    name, form, _ = path.name.split(".")
    content = lzma.decompress(path.read_bytes())
    if form == "pickle":
        return name, pickle.loads(content)
    code = {name: {"model": build} for name, build in recipe.FILTERS.items()}
    code["gp_own_kernel"] = {"kernel": recipe.own_kernel}
    (tmp_path / name).write_bytes(content)
    return name, db.load(tmp_path / name, **{key: make() for key, make in code.get(name, {}).items()})


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_it_answers_as_it_did_and_goes_on(path, tmp_path):
    name, saved = opened(path, tmp_path)
    expected = json.loads(path.with_name(f"{name}.json").read_text())
    np.testing.assert_allclose(recipe.answers(name, saved), expected, atol=1e-5)
    saved = pickle.loads(pickle.dumps(saved))  # and in today's format
    np.testing.assert_allclose(recipe.answers(name, saved), expected, atol=1e-5)
    if name in recipe.FILTERS:
        saved.step(y=1.0)
        assert saved.steps == (65 if name == "filter_window" else 5)
    elif hasattr(saved, "update"):
        *_, (_, late), (X, y) = recipe.batches(name)
        if name != "holding":  # whose latest batch is noise
            saved.add_labels(late)
        assert np.mean(saved.classes_[saved.update(X).argmax(axis=1)] == y) > 0.9
        assert saved.health_.index.tolist() == list(range(recipe.STEPS + 1))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/nightly.txz")), ids=lambda path: path.parent.name)
def test_a_nightly_job_goes_on_with_each_row_once(path, tmp_path):
    shutil.unpack_archive(path, tmp_path, "xztar", filter="data")
    recipe.nightly(tmp_path, slice(50, None))  # both the earlier run and this one cut a step in two
    assert pd.read_csv(tmp_path / "out.csv")["sample"].tolist() == list(range(240))


@pytest.mark.parametrize("name", ["tracking", "wide", "kalman", "online_gp", "gp"])
def test_a_pickle_names_no_class_of_the_library_but_its_own(name, tmp_path):
    """So every attribute goes through the schema, and the classes behind them are free to change."""
    _, saved = opened(FIXTURES / "format-1" / f"{name}.ckpt.xz", tmp_path)
    if hasattr(saved, "update"):
        saved.update(recipe.batches(name)[-1][0])
    found = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module.partition(".")[0], name))
            return super().find_class(module, name)

    (tmp_path / "pickle").write_bytes(pickle.dumps(saved))
    with (tmp_path / "pickle").open("rb") as file:
        Spy(file).load()
    assert {name for package, name in found if package == "driftbayes"} == {type(saved).__name__}


def test_the_filters_old_model_opens_as_records():
    class Outer(pickle.Unpickler):
        def find_class(self, module, name):
            return (
                names.record_type(module, name)
                if "driftbayes" in module
                else super().find_class(module, name)
            )

    with lzma.open(FIXTURES / "format-1" / "filter.pickle.xz") as file:
        space = names.loads(Outer(file).load().state["_space"])
    assert (space.name, space.state["time_dim"]) == ("StateSpace", "time")


def test_old_names_outlive_their_classes_and_their_modules(tmp_path):
    """In a copy of the library, one pickled class is removed from its module, and another's module is."""
    for folder in ("driftbayes", "inference", "models"):
        source = Path(__file__).parents[3] / folder
        shutil.copytree(source, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "inference" / "kalman_particle.py").unlink(missing_ok=True)
    (tmp_path / "driftbayes" / "estimators" / "stream.py").write_text("kept = 1")
    code = (
        "from driftbayes.inference.kalman_particle import State; from driftbayes.estimators import stream;"
        "print(State(1, 2).args, stream.Step().name, stream.kept, hasattr(stream, 'Misspelt'))"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "(1, 2) Step 1 False\n", result.stderr
