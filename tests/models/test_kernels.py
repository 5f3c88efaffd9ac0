"""Each kernel against its formula, written out for one pair of rows at a time."""

import json
import math

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from sklearn.gaussian_process import kernels as sk

from driftbayes.inference import gp
from driftbayes.inference.gp.covariance import interpret
from driftbayes.models import kernels

LS = np.array([0.7, 1.5, 3.0])
VARIANCES = np.array([2.0, 0.5, 0.1])


def value(tensor):
    return interpret([], [tensor])()[0]


def r(x, z):
    return math.dist(x / LS, z / LS)


def matern(nu, distance):
    if distance == 0:
        return 1.0
    if nu > 50:  # the Bessel function overflows, so integrate over the length scale instead
        mixing = stats.gamma(nu, scale=1 / nu)
        return integrate.quad(lambda g: mixing.pdf(g) * np.exp(-(distance**2) / (2 * g)), 0.3, 2)[0]
    z = math.sqrt(2 * nu) * distance
    return 2 ** (1 - nu) / math.gamma(nu) * z**nu * special.kv(nu, z)


def neural_network(x, z):
    x, z, sigma = np.r_[1, x], np.r_[1, z], np.diag(np.r_[0.3, VARIANCES])
    return math.asin(2 * x @ sigma @ z / math.sqrt((1 + 2 * x @ sigma @ x) * (1 + 2 * z @ sigma @ z)))


FORMULAS = {
    "constant": (kernels.Constant(1.7), lambda x, z: 1.7),
    "linear": (kernels.Linear(3, VARIANCES), lambda x, z: sum(VARIANCES * x * z)),
    "polynomial": (kernels.Polynomial(3, c=0, d=3, offset=0.6), lambda x, z: (x @ z + 0.6) ** 3),
    "squared exponential": (kernels.SquaredExponential(3, LS), lambda x, z: math.exp(-(r(x, z) ** 2) / 2)),
    "gamma-exponential": (kernels.GammaExponential(3, 0.3, LS), lambda x, z: math.exp(-(r(x, z) ** 0.3))),
    "exponential": (kernels.Exponential(3, LS), lambda x, z: math.exp(-r(x, z))),
    "rational quadratic": (
        kernels.RationalQuadratic(3, 0.78, LS),
        lambda x, z: (1 + r(x, z) ** 2 / (2 * 0.78)) ** -0.78,
    ),
    "neural network": (kernels.NeuralNetwork(3, VARIANCES, 0.3), neural_network),
    "periodic": (
        kernels.Periodic(3, 1.3, LS),
        lambda x, z: math.exp(-sum(np.sin(np.pi * (x - z) / 1.3) ** 2 / LS**2) / 2),
    ),
    "radial periodic": (
        kernels.RadialPeriodic(3, 1.3, 0.8),
        lambda x, z: math.exp(-2 * math.sin(np.pi * math.dist(x, z) / 1.3) ** 2 / 0.8**2),
    ),
    "relevance": (kernels.ARD(kernels.Matern(3, 2.5), 1 / LS), lambda x, z: matern(2.5, r(x, z))),
    "sum and product": (
        2.0 * kernels.Linear(3, active_dims=[1]) * kernels.Matern(3, 1.5, LS) + 0.4,
        lambda x, z: 2 * x[1] * z[1] * matern(1.5, r(x, z)) + 0.4,
    ),
    "Matern inf": (kernels.Matern(3, np.inf, LS), lambda x, z: math.exp(-(r(x, z) ** 2) / 2)),
    **{
        f"Matern {nu}": (kernels.Matern(3, nu, LS), lambda x, z, nu=nu: matern(nu, r(x, z)))
        for nu in (0.2, 0.5, 1.0, 1.5, 3.7, 6.5, 26.0, 300.0)
    },
}


@pytest.mark.parametrize("name", FORMULAS)
def test_kernel_matches_its_formula_directly_and_after_being_stored(name):
    kernel, formula = FORMULAS[name]
    X, Z = np.random.default_rng(0).normal(size=(2, 4, 3))
    square, cross = (np.array([[formula(x, z) for z in rows] for x in X]) for rows in (X, Z))
    assert isinstance(kernel, pm.gp.cov.BaseCovariance)
    # PyMC adds 1e-12 under its square roots, which moves the exponential kernel's diagonal by 1e-6.
    np.testing.assert_allclose(value(kernel(X)), square, atol=2e-6)

    form = kernels.KernelForm(json.loads(json.dumps(kernels.KernelForm.of(kernel, 3).tree)), 3)
    covariance, at = gp.Covariance.of(form), gp.Hyperparameters.as_given(form)
    np.testing.assert_allclose(covariance(at, X), square, atol=2e-6)
    np.testing.assert_allclose(covariance(at, X, Z), cross, atol=1e-8)
    np.testing.assert_allclose(covariance.diagonal(at, X), np.diag(square), atol=1e-12)


def test_white_noise_ties_a_row_only_to_itself():
    X = np.zeros((3, 2))
    kernel = kernels.WhiteNoise(0.5)
    np.testing.assert_allclose(value(kernel(X)), 0.25 * np.eye(3))
    np.testing.assert_allclose(value(kernel(X, X)), 0)


def test_constants_and_noise_combine_by_name_without_a_compiler(caplog):
    X, form = np.arange(6.0).reshape(3, 2), kernels.KernelForm.of("constant + constant * white_noise", 2)
    matrix = gp.Covariance(form)(gp.Hyperparameters.as_given(form), X)
    np.testing.assert_allclose(matrix, 1 + 0.3**2 * np.eye(3))
    assert caplog.text == ""  # PyTensor logs a failed rewrite, and carries on


def test_the_papers_presets_match_scikit_learn():
    expected = {
        "K1": 66**2 * sk.RBF(67),
        "K2": 2.4**2 * sk.RBF(90) * sk.ExpSineSquared(1.3, 1),
        "K3": 0.66**2 * sk.RationalQuadratic(1.2, 0.78),
        "K4": 0.18**2 * sk.RBF(0.134) + sk.WhiteKernel(0.19**2),
        "learned": 34.5**2 * sk.RBF(41.8)
        + 3.27**2 * sk.RBF(180) * sk.ExpSineSquared(1.44, 1)
        + 0.446**2 * sk.RationalQuadratic(0.957, 17.7)
        + 0.197**2 * sk.RBF(0.138)
        + sk.WhiteKernel(0.0336),
    }
    expected["GPML"] = expected["K1"] + expected["K2"] + expected["K3"] + expected["K4"]
    X = np.random.default_rng(1).normal(size=(8, 4)) * np.geomspace(0.03, 30, 8)[:, None]
    for name, peer in expected.items():
        form = kernels.KernelForm.of(name, 4)
        np.testing.assert_allclose(
            gp.Covariance.of(form)(gp.Hyperparameters.as_given(form), X), peer(X), atol=1e-8
        )


VALID = [name for name in kernels.NAMES if name not in ("K2", "GPML", "learned")]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(VALID), st.integers(1, 5), st.floats(0.05, 20), st.integers(0, 2**32 - 1))
def test_kernels_are_covariances_and_ignore_dropped_features(name, n_kept, scale, seed):
    rng = np.random.default_rng(seed)
    X, form = scale * rng.normal(size=(12, 6)), kernels.KernelForm.of(name, 6)
    covariance, parameters = gp.Covariance.of(form), np.array([*form.parameters.values()])
    columns, relevance = rng.permutation(6)[:n_kept], np.zeros(6)
    relevance[columns] = rng.uniform(0.2, 2, n_kept)
    narrow = covariance(gp.Hyperparameters(columns, relevance[columns], 1.0, 2.0, parameters), X[:, columns])
    wide = covariance(gp.Hyperparameters(np.arange(6), relevance, 1.0, 2.0, parameters), X)
    np.testing.assert_allclose(narrow, wide, atol=1e-5 * wide.max())
    np.testing.assert_allclose(wide, wide.T, atol=1e-9 * wide.max())
    assert np.linalg.eigvalsh(wide)[0] > -1e-5 * wide.max()


def test_only_what_amplitude_and_relevance_cannot_express_is_learned():
    assert kernels.KernelForm.of("K1", 2).parameters == {}
    assert kernels.KernelForm.of("K4", 2).parameters == {"WhiteNoise.sigma": 0.19}
    kernel = 2.0 * kernels.Matern(2, 1.5, ls=3.0) + 0.5 * kernels.Matern(2, 1.5, ls=0.25)
    assert kernels.KernelForm.of(kernel, 2).parameters == {"weight.value": 0.5, "Matern.ls": 0.25}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kernels.Matern(2, nu=0), "nu > 0"),
        (lambda: kernels.GammaExponential(2, gamma=2.5), "gamma <= 2"),
        (lambda: kernels.named("rbf", 2), "Choose from .*squared_exponential"),
        (lambda: kernels.KernelForm.of(sk.RBF(), 2), "pm.gp.cov object or a name"),
        (lambda: kernels.KernelForm.of(kernels.Linear(3), 2), "input_dim=3"),
        (lambda: kernels.KernelForm.of(kernels.Matern(2, 1.5, ls=LS), 2), "shape"),
        (lambda: kernels.KernelForm.of(kernels.Matern(2, 1.5, ls=-1.0), 2), "positive"),
        (lambda: kernels.KernelForm.of(kernels.Linear(2, -1.0), 2), "negative"),
        (lambda: kernels.KernelForm.of(kernels.Matern(2, 1.5, pm.HalfNormal.dist()), 2), "random variable"),
        (lambda: kernels.KernelForm.of(kernels.Polynomial(2, c=0, d=1.5, offset=1), 2), "whole number"),
        (lambda: kernels.KernelForm.of(pm.gp.cov.Covariance(2), 2), "full and diag"),
    ],
)
def test_bad_kernels_are_refused_with_the_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()
