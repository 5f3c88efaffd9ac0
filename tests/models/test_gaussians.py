"""The drift model's density, against one written with SciPy."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp

import driftbayes as db
from driftbayes.models import START_SPEED, Mixture, drifting_gaussians, log_variance_walk

GAPS = np.array([0.0, 0.5, 3.0, 1.0])


def ragged_batches(rng, features=2, missing=False):
    sizes, batches = [12, 5, 0, 7], []
    for step, (size, dt) in enumerate(zip(sizes, GAPS, strict=True)):
        y = np.arange(size) % 2
        X = rng.normal(size=(size, features)) * (1 + np.arange(features)) + 4 * y[:, None]
        if missing and step == 3:
            X[0, 0] = X[1, 1:] = np.nan
        batches.append((X, np.where((step == 0) | (np.arange(size) < 2), y, np.nan), dt or 1))
    return batches


def random_point(model, rng):
    return {name: 0.3 * rng.normal(size=value.shape) for name, value in model.initial_point(0).items()}


def evaluate(model, outputs, point):
    outputs = model.replace_rvs_by_values(outputs)
    return model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE")(
        point
    )


def rows_log_density(batches, owner, log_weight, component):
    """Sum over rows and the components that each label allows; ``component(k, t, present)`` is frozen."""
    total = 0.0
    for t, (X, y, _) in enumerate(batches):
        for x, label in zip(X, y, strict=True):
            present, allowed = ~np.isnan(x), np.flatnonzero(np.isnan(label) | (owner == label))
            total += logsumexp(
                [log_weight[k, t] + component(k, t, present).logpdf(x[present]) for k in allowed]
            )
    return total


@pytest.mark.parametrize("covariance", ["diagonal", "spherical"])
def test_the_papers_model(covariance):
    rng = np.random.default_rng(0)
    batches = ragged_batches(rng, missing=True)
    start = Mixture(
        np.arange(2), np.array([0.4, 0.6]), rng.normal(size=(2, 2)), np.eye(2) * [[[2.0]], [[3.0]]]
    )
    model = drifting_gaussians(batches, covariance=covariance, variance_drift=0.2, start=start)
    point = random_point(model, rng)

    drift, shift, steps = np.exp(point["mean_drift_log__"]), point["shift"], point["log_variance_change_step"]
    change = np.cumsum(np.where(GAPS, 0.2 * np.sqrt(GAPS), 1.0) * steps, axis=-1).reshape(2, -1, 4)
    sd = np.sqrt(np.array([2.0, 3.0])[:, None, None] * np.exp(change)) + np.zeros((2, 2, 4))
    mean = start.mean[..., None] + np.sqrt(0.4 * 2 + 0.6 * 3) * shift
    expected = (
        stats.norm(np.log(0.2), 0.75).logpdf(np.log(drift))
        + stats.norm(0, np.where(GAPS, drift * np.sqrt(GAPS), 1.0)).logpdf(np.diff(shift, prepend=0)).sum()
        + stats.norm.logpdf(steps).sum()
        + rows_log_density(
            batches,
            start.owner,
            np.log(start.weight)[:, None] + np.zeros(4),
            lambda k, t, present: stats.multivariate_normal(mean[k, present, t], sd[k, present, t] ** 2),
        )
    )
    assert model.compile_logp(mode="FAST_COMPILE")(point) == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("covariance", "share_drift"), [("full", 0.3), ("pooled", 0.0)])
def test_the_widened_model(covariance, share_drift):
    rng = np.random.default_rng(1)
    batches = ragged_batches(rng, features=3, missing=True)
    owner, weight = np.array([0, 0, 1]), np.array([0.2, 0.3, 0.5])
    first = stats.wishart(6, np.eye(3)).rvs(3, random_state=rng)[
        [0, 1, 2] if covariance == "full" else [0, 0, 0]
    ]
    start = Mixture(owner, weight, rng.normal(size=(3, 3)), first)
    drifts = {"mean_drift": 0.4, "velocity_drift": 0.1, "variance_drift": 0.2, "share_drift": share_drift}
    model = drifting_gaussians(
        batches, covariance=covariance, tail_df=5, common_drift=0.36, start=start, **drifts
    )
    point = random_point(model, rng)

    def walk(name, start_sd, drift):
        return np.cumsum(np.where(GAPS, drift * np.sqrt(GAPS), start_sd) * point[f"{name}_step"], axis=-1)

    velocity = 0.8 * walk("velocity", START_SPEED, 0.1) + 0.6 * walk("common_velocity", START_SPEED, 0.1)
    shift = point["shift"] + 0.6 * walk("common_shift", 0, 0.4) + np.cumsum(velocity * GAPS, axis=-1)
    mean = start.mean[..., None] + np.linalg.cholesky(np.average(first, axis=0, weights=weight)) @ shift
    change = np.broadcast_to(walk("log_variance_change", 1, 0.2), (3, 3, 4))
    shear = np.broadcast_to(walk("shear", 1, 0.2) / np.sqrt(2), (3, 3, 4))
    if share_drift:
        share = weight[:, None] * np.exp(walk("log_share_change", 1, 0.3))
    else:
        share = weight[:, None] * np.exp(point["log_share_change_level"])[:, None] + np.zeros(4)
        share[:2], share[2] = 0.5 * share[:2] / share[:2].sum(axis=0), 0.5

    def component(k, t, present):
        lower = np.eye(3)
        lower[np.tril_indices(3, -1)] = shear[k, :, t]
        root = np.linalg.cholesky(first[k]) @ np.linalg.inv(lower) * np.exp(change[k, :, t] / 2)
        return stats.multivariate_t(mean[k, present, t], (root @ root.T)[np.ix_(present, present)], df=5)

    expected = rows_log_density(batches, owner, np.log(share / share.sum(axis=0)), component)
    assert evaluate(model, [model.observedlogp], point)[0] == pytest.approx(expected, rel=1e-9)


def test_dimensions_carry_the_users_names():
    X = pd.DataFrame({"a": [0.0, 1, 5, 6], "b": [1.0, 0, 4, 7]})
    model = drifting_gaussians([(X, list("uuvv")), db.Batch(X[["b", "a"]], dt=2.5)])
    assert model.named_vars_to_dims["mean"] == ("class", "feature", "time")
    assert [model.coords[dim] for dim in ("class", "feature", "time")] == [("u", "v"), ("a", "b"), (0, 2.5)]
    np.testing.assert_array_equal(model.rvs_to_values[model["x"]].eval()[4:], X)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([np.eye(2)], {}, "no labelled rows"),
        ([(np.eye(2), [0, 1]), np.eye(3)], {}, r"Batch 1 has shape \(3, 3\)"),
        ([(np.eye(2), [0, 1]), np.full((1, 2), np.inf)], {}, "infinite"),
        ([(np.eye(2), [0, 1]), (np.eye(2), None, 0)], {}, "must be positive"),
        ([(np.eye(2), [0, 1])], {"covariance": "tied"}, "one of"),
        ([(np.eye(2), [0, 1])], {"mean_drift": -1}, "mean_drift"),
        ([(np.eye(2), [0, 1])], {"components": [1, 2, 3]}, "one for each"),
    ],
)
def test_bad_input_is_named(batches, options, message):
    with pytest.raises(ValueError, match=message):
        drifting_gaussians(batches, **options)


@pytest.mark.slow
def test_predictive_draws_and_pointwise_likelihood():
    rng = np.random.default_rng(2)
    batches = ragged_batches(rng)
    model = drifting_gaussians(batches, covariance="full", mean_drift=0.2, variance_drift=0.1)
    quickly = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
    with model:
        draws = pm.sample_prior_predictive(300, random_seed=0, **quickly)
        draws["posterior"] = draws["prior"].dataset.isel(draw=[0] * 2000).assign_coords(draw=np.arange(2000))
        x = pm.sample_posterior_predictive(
            draws, random_seed=0, progressbar=False, **quickly
        ).posterior_predictive["x"]
        draws["posterior"] = draws["prior"].isel(draw=slice(3))
        pointwise = pm.compute_log_likelihood(draws, progressbar=False, **quickly).log_likelihood["x"]
    assert draws["prior_predictive"]["x"].shape == (1, 300, 24, 2)
    assert pointwise.shape == (1, 3, 24)
    # Row 1 is labelled 1 at time 0. Its first feature has no earlier one to be conditioned on.
    given = draws["prior"].isel(chain=0, draw=0, time=0, feature=0).sel({"class": 1})
    standardised = (x[0, :, 1, 0] - given["mean"]) / np.exp(given["log_variance"] / 2)
    assert stats.kstest(standardised, "norm").pvalue > 0.001


def test_the_transformed_variance_model_is_the_papers_equation_8():
    rng = np.random.default_rng(3)
    residuals, t = rng.normal(size=9), rng.normal(size=4)
    z = np.log((residuals[:8:2] ** 2 + residuals[1:8:2] ** 2) / 2)
    prior = stats.norm(0, np.sqrt([10, 0.3, 0.3, 0.3])).logpdf(np.diff(t, prepend=0)).sum()
    log_density = log_variance_walk(residuals, walk_variance=0.3).compile_logp(mode="FAST_COMPILE")
    assert log_density({"log_variance": t}) == pytest.approx(prior + stats.gumbel_l(t).logpdf(z).sum())
    zeros = log_variance_walk(np.zeros(8)).compile_logp(mode="FAST_COMPILE")
    assert np.isfinite(zeros({"log_variance": t}))
