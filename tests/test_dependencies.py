"""One pass through each library that the product leans on. CI also runs it on their lowest versions."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import driftbayes as db
from driftbayes.tables import write_table

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("default")]
STREAM = db.simulate.rotating(steps=3, rows_per_class=30, random_seed=0)


def test_a_filter_and_its_reference_agree_and_are_written_as_netcdf(tmp_path):
    with pm.Model(coords={"time": range(3)}) as model:
        level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", level, 1.0, observed=[0.1, -0.4, 1.2], dims="time")
    particle_filter = db.ParticleFilter(model, random_seed=0)
    particle_filter.run().to_netcdf(tmp_path / "result.nc")
    with xr.open_datatree(tmp_path / "result.nc") as result:
        assert "posterior" in result
    last = db.sample_reference(model, random_seed=0)["posterior"]["level"].isel(time=-1)
    assert abs(float(last.mean()) - particle_filter.mean("level")) < 0.25 * float(last.std())


@pytest.mark.parametrize("kind", ["DriftGPClassifier", "GPClassifier"])
def test_a_gp_is_fitted_pickled_and_exported(kind, tmp_path):
    classifier = pickle.loads(pickle.dumps(getattr(db, kind)(random_state=0).fit(STREAM.X[0], STREAM.y[0])))
    assert np.mean(classifier.predict(STREAM.X[0]) == STREAM.y[0]) > 0.9
    classifier.to_datatree().to_netcdf(tmp_path / "posterior.nc")


def test_the_command_line_keeps_a_state_and_writes_a_report(tmp_path):
    write_table(STREAM.to_frame().rename_axis("sample").reset_index(), tmp_path / "in.parquet")
    line = "classify in.parquet --method kalman-particle --time time --id sample --state s --out o.xlsx"
    line += " --report r.html"
    for _ in range(2):
        subprocess.run([sys.executable, "-m", "driftbayes", *line.split()], cwd=tmp_path, check=True)
    assert len(pd.read_excel(tmp_path / "o.xlsx", engine="calamine")) == 180
    assert "<h1>" in (tmp_path / "r.html").read_text("utf-8")


def test_text_stays_text_in_a_workbook(tmp_path):
    cells = ["=1+1", "{=1+1}", "+1", "http://a.example"]
    write_table(pd.DataFrame({"text": cells}), tmp_path / "out.xlsx")
    assert pd.read_excel(tmp_path / "out.xlsx", engine="calamine", dtype=str)["text"].tolist() == cells
