"""Recorded densities and their gradients, against PyMC's own and against each other."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from driftbayes.inference import errors, filters, joint, smc, state_space

RNG = np.random.default_rng(0)
Y, X, GROUP = RNG.normal(size=8), RNG.normal(size=(8, 3)), RNG.integers(3, size=8)
DAYS = np.array([0, 0, 1, 3, 3, 3, 4, 7])


def hierarchy():
    effect = pm.Normal("effect", pm.Flat("centre"), pm.HalfCauchy("spread", 1), shape=3)
    pm.Bernoulli("y", logit_p=effect[GROUP] + X @ pm.Laplace("slopes", 0, 1, shape=3), observed=Y > 0)


def transforms():
    share, low = pm.Dirichlet("share", np.ones(3)), pm.Uniform("low", -1, 1)
    means = pm.Normal("means", shape=3, transform=pm.distributions.transforms.ordered, initval=[-1, 0, 1])
    shift = pm.ZeroSumNormal("shift", shape=3) + pm.Uniform("above", low, 2)
    pm.NormalMixture("y", share, means + shift, pm.Gamma("sd", 2, 1), observed=Y)


def gaussian_process():
    kernel = pm.gp.cov.Matern52(3, pm.LogNormal("length"))
    pm.NegativeBinomial(
        "y", pt.exp(pm.gp.Latent(cov_func=kernel).prior("f", X=X)), pm.Exponential("size", 1), observed=GROUP
    )


def recursion():
    rate, shocks = pm.Beta("rate", 2, 2), pm.StudentT("shocks", 4, shape=8)
    path = pytensor.scan(
        lambda e, x, r: r * pt.tanh(x) + e, [shocks], [pt.zeros(())], [rate], return_updates=False
    )
    pm.Potential("pull", -(path**2).sum())
    pm.Normal("y", path, observed=Y)


@pytest.mark.parametrize("declare", [hierarchy, transforms, gaussian_process, recursion])
def test_the_density_and_its_gradient_are_pymcs(declare):
    with pm.Model() as model:
        declare()
    density, start = joint.JointDensity(model), model.initial_point()
    points, direction = np.random.default_rng(1).uniform(-1, 1, (2, density.size, 3))
    points += density.initial[:, None]
    logp = model.compile_logp(mode=pytensor.compile.Mode("py", None))

    def exact(points):
        parts = np.split(points, np.cumsum([x.size for x in start.values()])[:-1])
        named = dict(zip(start, parts, strict=True))
        return np.array(
            [logp({name: x[:, k].reshape(start[name].shape) for name, x in named.items()}) for k in range(3)]
        )

    heights, gradients = density(points)
    np.testing.assert_allclose(heights, exact(points), rtol=1e-7)
    slopes = (exact(points + 1e-5 * direction) - exact(points - 1e-5 * direction)) / 2e-5
    np.testing.assert_allclose((gradients * direction).sum(axis=0), slopes, rtol=1e-5)
    np.testing.assert_allclose(density.unconstrain(density.constrain(points)), points, atol=1e-9)
    assert density.is_proper == (declare is not hierarchy)


@pytest.mark.slow
def test_an_operation_that_cannot_be_recorded_is_compiled_by_pytensor():
    with pm.Model() as model:
        pm.Potential("bessel", pt.log(pt.i0(pm.Normal("x", shape=2))).sum())
    points = np.array([[0.3, -1.0], [2.0, 0.5]])
    density = joint.JointDensity(model)
    np.testing.assert_allclose(
        density(points)[0], (np.log(np.i0(points)) - points**2 / 2).sum(0) - np.log(2 * np.pi)
    )


def test_a_discrete_unknown_is_refused_by_name():
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("switch", 0.5) + pm.Normal("x"), observed=Y)
    with pytest.raises(errors.UnfilterableModelError, match="'switch' is discrete"):
        joint.JointDensity(model)


def test_whole_paths_have_the_joint_density_in_the_same_coordinates():
    with pm.Model(coords={"time": range(8)}) as model:
        drift = pm.HalfNormal("drift")
        level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        wear = pm.Gamma("loss", 2, pm.LogNormal("rate"), dims="time").cumsum()
        pm.StudentT("y", 4, mu=(level + wear)[pm.Data("day", DAYS)], observed=Y)
    density, space = joint.JointDensity(model), state_space.StateSpace.from_model(model)
    sampler = smc.PathSampler(space, smc.FilterSettings(64, "auto", "systematic", 0.5, 0), "")
    points, record = np.random.default_rng(0).normal(size=(density.size, 5)), smc.own_record(space)[0]
    mapped = sampler.points_of_values(density.constrain(points), record, 5, 0)
    for ours, exact in zip(sampler.posterior(record, 1)(mapped), density(points), strict=True):
        np.testing.assert_allclose(
            np.sort(ours, axis=0) if ours.ndim > 1 else ours,
            np.sort(exact, axis=0) if exact.ndim > 1 else exact,
        )


def test_the_gradient_of_kalman_filters_is_that_of_their_likelihood():
    y = np.where(RNG.random((8, 7)) < 0.2, np.nan, RNG.normal(size=(8, 7)))
    with pm.Model(coords={"time": range(8), "unit": range(7)}) as model:
        drift, noise = pm.LogNormal("drift", dims="unit"), pm.HalfNormal("noise", dims="unit")
        level = pm.GaussianRandomWalk(
            "level", sigma=drift, init_dist=pm.Normal.dist(shape=7), dims=("unit", "time")
        )
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.Normal("y", level.T[pm.Data("day", DAYS)], noise, observed=y)
    space = state_space.StateSpace.from_model(model)
    inner, record = filters.InnerFilter(space), smc.own_record(space)[0]
    sampler = smc.NestedSampler(inner, smc.FilterSettings(64, "auto", "systematic", 0.5, 0))
    target = sampler.target(sampler.start()._replace(record=record))

    def exact(theta):
        return (
            target.log_prior(theta)
            + target.run(theta, filters.Keys.fresh(theta.shape[1], RNG)).log_likelihood
        )

    theta, nudges = np.random.default_rng(0).normal(size=(14, 1)), 1e-5 * np.eye(14)
    height, gradient = inner.marginal.posterior(record, 1)(theta)
    np.testing.assert_allclose(height, exact(theta))
    np.testing.assert_allclose(
        gradient[:, 0], (exact(theta + nudges) - exact(theta - nudges)) / 2e-5, atol=1e-5
    )
