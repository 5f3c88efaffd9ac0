"""Every model suits PyMC's own gradient, draws and sampler, down to the smallest sizes."""

import inspect
import logging

import numpy as np
import pymc as pm
import pytest
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.model.transform.optimization import freeze_dims_and_data

from driftbayes import models
from driftbayes.inference.graph.concrete import Concrete

X, Y = np.array([[0.0], [0.4], [1.5], [2.1]]), ["a", "a", "b", "b"]
BATCHES = [(X, Y), (X[1:2] + 0.1, None, 0.5)]
LEARNED = {"velocity_drift": None, "share_drift": None}

SMALLEST = {  # two classes and one feature, so that as many axes as can have length 1
    "softmax_gp": lambda: models.softmax_gp(X[1:3], Y[1:3], "matern52"),
    "drifting_softmax_gp": lambda: models.drifting_softmax_gp(BATCHES, "matern52"),
    "drifting_gaussians": lambda: models.drifting_gaussians(BATCHES),
    "log_variance_walk": lambda: models.log_variance_walk(X[:, 0]),
}
OTHERS = {
    "softmax_gp, default kernel and weights": lambda: models.softmax_gp(X, Y, sample_weight=[1, 2, 1, 3]),
    "drifting_softmax_gp, one step and one point": lambda: models.drifting_softmax_gp(
        BATCHES[:1], "matern52", inducing_points=X[:1], learn_kernel=False
    ),
    "drifting_gaussians, one step": lambda: models.drifting_gaussians(BATCHES[:1], **LEARNED),
    "drifting_gaussians, correlated": lambda: models.drifting_gaussians(
        [(np.c_[X, X[::-1] ** 2], Y), ([[0.3, np.nan]], None)], covariance="full", tail_df=5, **LEARNED
    ),
}
EVERY = SMALLEST | OTHERS
UNCOMPILED = {"mode": "FAST_COMPILE"}

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode", "ignore:RNG Variable")


def _unconstrained(model, value):
    variable = model.values_to_rvs[value]
    transform = model.rvs_to_transforms[variable]
    return variable if transform is None else transform.forward(variable, *variable.owner.inputs)


def test_no_model_is_left_out():
    functions = inspect.getmembers(models, inspect.isfunction)
    assert {name for name, f in functions if inspect.signature(f).return_annotation is pm.Model} == {
        *SMALLEST
    }


@pytest.mark.parametrize("name", [*SMALLEST, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)])
def test_the_gradient_that_pm_sample_asks_for_is_the_slope_of_the_density(name):
    model = freeze_dims_and_data(EVERY[name]())
    shapes = {v.name: Concrete().shape(_unconstrained(model, v)) for v in model.value_vars}
    start = DictToArrayBijection.map({v.name: np.zeros(shapes[v.name]) for v in model.value_vars})
    both = model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars, **UNCOMPILED)

    def at(vector):
        return both(DictToArrayBijection.rmap(RaveledVars(vector, start.point_map_info)))

    point, *directions = np.random.default_rng(0).normal(0, 0.3, (4, len(start.data)))
    for direction in directions:
        slope = (at(point + 1e-5 * direction)[0] - at(point - 1e-5 * direction)[0]) / 2e-5
        assert at(point)[1] @ direction == pytest.approx(slope, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_prior_draws_are_finite_and_have_the_declared_dimensions(name):
    model = EVERY[name]()
    variables = [*model.basic_RVs, *model.deterministics]
    for variable, draws in zip(variables, pm.draw(variables, 3, random_seed=0, **UNCOMPILED), strict=True):
        dims = model.named_vars_to_dims.get(variable.name, ())
        assert draws.shape == (3, *(len(model.coords[dim]) for dim in dims))
        assert np.isfinite(draws).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALLEST)
def test_pm_sample_moves_every_variable(name, caplog):
    caplog.set_level(logging.ERROR, "pymc")
    model = freeze_dims_and_data(
        SMALLEST[name]()
    )  # as the default sampler does, which takes minutes to compile
    options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
    step = pm.NUTS(model=model, step_scale=0.01, max_treedepth=2, compile_kwargs=UNCOMPILED)
    options |= {"step": step, "compile_kwargs": UNCOMPILED}
    posterior = pm.sample(8, tune=0, model=model, random_seed=0, **options)["posterior"]
    for variable in model.free_RVs:
        assert (posterior[variable.name].std("draw") > 0).all()
