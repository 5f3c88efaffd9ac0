"""Validation and calibration pass a sound filter, and fail an unsound one."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from typer.testing import CliRunner

import driftbayes as db
from driftbayes import ReferenceWarning
from driftbayes.cli import app
from driftbayes.inference import reference, state_space

Y = np.random.default_rng(0).normal(size=12).cumsum() / 2


def level(scale=0.5, y=Y, **shape):
    with pm.Model(coords={"time": range(len(y))}) as model:
        h = pm.GaussianRandomWalk("h", sigma=scale, init_dist=pm.Normal.dist(), dims="time", **shape)
        pm.Normal("y", h, 0.7, observed=y, dims="time")
    return model


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    ("options", "length"), [({}, 5), ({"shape": 12}, 12), ({"y": np.where(np.arange(12) == 2, np.nan, Y)}, 5)]
)
def test_a_truncated_model_knows_only_the_early_data(options, length):
    model = level(**options)
    early = reference.up_to(model, state_space.StateSpace.from_model(model), 4)
    path = np.linspace(0, 1, length)
    prior = stats.norm.logpdf(path[0]) + stats.norm(0, 0.5).logpdf(np.diff(path)).sum()
    likelihood = np.nansum(stats.norm(path[:5], 0.7).logpdf(options.get("y", Y)[:5]))
    assert early.compile_logp(mode="FAST_COMPILE")({"h": path}) == pytest.approx(prior + likelihood)
    assert len(model.coords["time"]) == 12


@pytest.mark.parametrize("by_dims", [True, False])
def test_nuts_is_not_given_the_funnel_of_an_unobserved_walk(by_dims):
    with pm.Model(coords={"time": range(len(Y))}) as model:
        length = {"dims": "time"} if by_dims else {"shape": len(Y)}
        h = pm.GaussianRandomWalk("h", sigma=pm.HalfNormal("s"), init_dist=pm.Normal.dist(), **length)
        pm.Normal("y", h, 0.7, observed=Y)
    early = reference.up_to(model, state_space.StateSpace.from_model(model), 4)
    assert len(early.coords["time"]) == 5 if by_dims else early is None


def test_a_truncated_model_of_rows_is_the_model_of_the_first_batches():
    batches = db.simulate.rotating(steps=5, rows_per_class=5, random_seed=0).batches()
    model, direct = db.models.drifting_gaussians(batches), db.models.drifting_gaussians(batches[:3])
    early = reference.up_to(model, state_space.StateSpace.from_model(model), 2)
    rng = np.random.default_rng(0)
    point = {value.name: rng.normal(size=(2, 2, 3) if value.ndim else ()) for value in direct.value_vars}
    found, expected = (m.compile_logp(mode="FAST_COMPILE")(point) for m in (early, direct))
    assert found == pytest.approx(expected)


@pytest.mark.slow
def test_calibration_passes_the_filter_and_fails_a_wrong_scale_or_two_particles():
    report = db.calibrate_filter(level(), random_seed=0)
    assert report.passed
    assert report.plot().get_suptitle() == "Calibration: passed"
    plt.close("all")
    assert not db.calibrate_filter(level(0.1), against=level(), random_seed=0).passed
    assert not db.calibrate_filter(level(), particles=2, proposal="bootstrap", random_seed=0).passed


@pytest.mark.parametrize("option", [{"steps": [12]}, {"var_names": ["x"]}, {"replicates": 1}, {"chains": 1}])
def test_bad_settings_are_named_before_any_sampling(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        db.validate_filter(level(), **option)


@pytest.mark.slow
def test_calibration_is_the_same_in_other_processes():
    ranks = [db.calibrate_filter(level(), simulations=10, random_seed=0, workers=n).ranks for n in (None, 2)]
    xr.testing.assert_identical(*ranks)


@pytest.mark.slow
def test_validation_passes_a_sound_filter_but_not_on_an_unconverged_reference():
    report = db.validate_filter(level(), steps=[4], random_seed=0)
    assert report.verdict == "passed"
    assert report.references[4]["posterior"].sizes["time"] == 5
    assert report.plot().get_suptitle().endswith("passed")
    plt.close("all")
    doubtful = report.references[4].copy()
    doubtful.attrs["converged"] = 0
    assert replace(report, references=report.references | {4: doubtful}).verdict == "reference not converged"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "options"), [(0.5, {"particles": 2}), (0.25, {})], ids=["two particles", "wrong scale"]
)
def test_validation_can_fail(scale, options):
    report = db.validate_filter(level(scale), against=level(), steps=[], random_seed=0, **options)
    assert report.verdict == "failed"
    assert not report.passed


@pytest.mark.slow
def test_a_short_run_is_not_called_converged():
    with pytest.warns(ReferenceWarning, match="bulk ESS"):
        trace = db.sample_reference(level(), draws=10, tune=50, random_seed=0)
    assert not trace.attrs["converged"]


@pytest.mark.slow
def test_initial_values_choose_the_mode_even_where_no_filter_applies():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("root", 0, 10, initval=-5.0) ** 2, 0.1, observed=25.0)
    trace = db.sample_reference(model, random_seed=0)
    assert (trace["posterior"]["root"] < 0).all()
    assert trace["observed_data"]["y"] == 25


def test_the_command_refuses_a_plot_that_it_could_not_write(tmp_path):
    result = CliRunner().invoke(app, ["validate", "--plot", str(tmp_path / "plot.txt")])
    assert result.exit_code == 1
    assert "--plot needs" in result.stderr


@pytest.mark.slow
def test_the_command_validates_the_drift_model_of_a_file(tmp_path):
    frame = db.simulate.rotating(steps=30, rows_per_class=20, random_seed=0).to_frame().head(80)
    frame.to_csv(tmp_path / "stream.csv", index=False)
    outputs = ["--out", str(tmp_path / "table.csv"), "--plot", str(tmp_path / "plot.png")]
    brief = ["--draws", "20", "--particles", "300"]  # far too few for an ESS of 400
    result = CliRunner().invoke(
        app, ["validate", str(tmp_path / "stream.csv"), "--time", "time", *brief, *outputs]
    )
    assert (result.exit_code, result.stdout.splitlines()[0]) == (4, "Verdict: reference not converged")
    assert "smoothed" in (tmp_path / "table.csv").read_text()
    assert (tmp_path / "plot.png").stat().st_size


@pytest.mark.parametrize(("shift", "stretch", "passes"), [(0, 1, True), (0.6, 1, False), (0, 0.5, False)])
def test_a_variable_with_no_variance_is_compared_by_its_ranks(shift, stretch, passes):
    rng = np.random.default_rng(0)
    truth = xr.DataArray(np.exp(rng.standard_t(3, (4, 1000, 20))), dims=("chain", "draw", "entry"))
    particles = np.exp(shift + stretch * rng.standard_t(3, (8, 20, 500)))
    table = reference.compare(particles.mean(axis=-1), particles.std(axis=-1), particles, truth, 0.15)
    assert list(table["passed"]) == [passes] * 20
