"""Laplace against a dense computation, gradients against differences, and HMC against importance sampling."""

from dataclasses import replace

import arviz_stats
import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats

from driftbayes.inference import gp
from driftbayes.inference.gp import screening
from driftbayes.inference.gp.evidence import maximise
from driftbayes.models import kernels, softmax_gp


def problem(seed, n_rows=12, rank=12, n_classes=3, amplitude=1.0):
    rng = np.random.default_rng(seed)
    return amplitude * rng.normal(size=(n_rows, rank)), np.eye(n_classes)[
        rng.integers(n_classes, size=n_rows)
    ]


def dense_laplace(basis, targets):
    """Return the mode of the weights, their covariance and the evidence, from the one big Hessian."""
    design = np.kron(basis, np.eye(targets.shape[1]))

    def logs(weights):
        return special.log_softmax((design @ weights).reshape(targets.shape), axis=1)

    def loss(weights):
        return 0.5 * weights @ weights - np.sum(targets * logs(weights))

    def slope(weights):
        return weights - design.T @ (targets - np.exp(logs(weights))).ravel()

    def hessian(weights):
        curvature = linalg.block_diag(*(np.diag(p) - np.outer(p, p) for p in np.exp(logs(weights))))
        return np.eye(len(weights)) + design.T @ curvature @ design

    start = np.zeros(design.shape[1])
    mode = optimize.minimize(loss, start, jac=slope, hess=hessian, method="trust-exact", tol=1e-9).x
    evidence = -loss(mode) - 0.5 * np.linalg.slogdet(hessian(mode))[1]
    return mode.reshape(basis.shape[1], -1), np.linalg.inv(hessian(mode)), evidence


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.integers(2, 14), st.integers(1, 14), st.integers(2, 5), st.floats(0.01, 30))
def test_both_laplace_solvers_match_the_dense_one(seed, n_rows, rank, n_classes, amplitude):
    basis, targets = problem(seed, n_rows, rank, n_classes, amplitude)
    mode, _, evidence = dense_laplace(basis, targets)
    for laplace in (gp.ExactLaplace(basis @ basis.T, targets), gp.InducingLaplace(basis, targets)):
        assert laplace.log_evidence == pytest.approx(evidence, abs=1e-4)
        np.testing.assert_allclose(laplace.probabilities, special.softmax(basis @ mode, axis=1), atol=1e-5)


@pytest.mark.parametrize("exact", [True, False])
def test_laplace_draws_have_the_dense_mean_and_covariance(exact):
    basis, targets = problem(0, rank=3)
    mode, covariance, _ = dense_laplace(basis, targets)
    laplace = gp.ExactLaplace(basis @ basis.T, targets) if exact else gp.InducingLaplace(basis, targets)
    n_pairs = 20_000
    draws = laplace.draw_weights(basis, n_pairs, np.random.default_rng(1)).reshape(mode.size, -1)
    np.testing.assert_allclose(draws.mean(axis=1), mode.ravel(), atol=1e-5)
    error = np.sqrt((np.outer(np.diag(covariance), np.diag(covariance)) + covariance**2) / n_pairs)
    assert np.abs((np.cov(draws) - covariance) / error).max() < 4


class OwnKernel(pm.gp.cov.Stationary):
    def full_from_distance(self, dist, squared=False):
        return 1 / (1 + dist)


@pytest.mark.parametrize(
    ("kernel", "n_inducing", "one_vs_rest"),
    [
        *((name, None, False) for name in ("polynomial", "gamma_exponential", "neural_network", "periodic")),
        (kernels.Matern(4, 1.2, ls=[1.0, 2.0, 0.5, 1.0]), None, False),
        (OwnKernel(4, ls=1.5), None, False),
        ("rational_quadratic * matern52 + white_noise", 6, False),
        *(("default", n_inducing, scheme) for n_inducing in (None, 6) for scheme in (False, True)),
    ],
)
def test_evidence_gradient_matches_finite_differences(kernel, n_inducing, one_vs_rest):
    rng = np.random.default_rng(2)
    form = kernels.KernelForm.of(kernel, 4)
    labels = gp.Labels(rng.integers(3, size=20), 3, one_vs_rest)
    evidence = gp.Evidence(gp.Covariance.of(form), rng.normal(size=(20, 4)), labels, n_inducing)

    def at(values):
        return gp.Hyperparameters(np.array([0, 1, 3]), values[1:4], 1.0, values[0], values[4:])

    point = np.array([2.0, 0.5, 1.1, 0.3, *form.parameters.values()])
    steps = 1e-3 * np.eye(len(point))
    expected = [(evidence(at(point + step)) - evidence(at(point - step))) / 2e-3 for step in steps]
    np.testing.assert_allclose(evidence.with_gradient(at(point))[1], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("ard", [True, False])
def test_the_optimiser_finds_the_mode_under_the_pymc_models_prior(ard):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(40, 2))
    codes = (X[:, 0] + 0.5 * rng.normal(size=40) > 0).astype(int)
    form, model = kernels.KernelForm.of(None, 2), softmax_gp(X, codes, ard=ard)
    evidence = gp.Evidence(gp.Covariance.of(form), X, gp.Labels(codes, 2))
    mode = maximise(
        evidence, kernels.Hyperprior.scaled_to(form, X), gp.Hyperparameters.as_given(form), ard, 1e-9
    )
    unknowns = model.free_RVs[:-1]
    prior = model.compile_logp(unknowns, mode="FAST_COMPILE")

    def height(at):
        at = at if ard else replace(at, relevance=np.full(2, at.typical_relevance))
        logs = {f"{unknown.name}_log__": np.log(getattr(at, unknown.name)) for unknown in unknowns}
        return evidence(at) + prior(logs | {"whitened": np.zeros((40, 2))})

    for unknown in unknowns:
        for factor in (0.97, 1.03):
            assert height(replace(mode, **{unknown.name: factor * getattr(mode, unknown.name)})) < height(
                mode
            )


def test_sampler_matches_importance_sampling_where_laplace_does_not():
    rng = np.random.default_rng(4)
    basis = 5 * np.column_stack([np.linspace(-1.5, 1.5, 6), np.full(6, 0.5)])
    targets = np.eye(3)[[0, 0, 1, 1, 2, 2]]
    prior = rng.normal(size=(400_000, 2, 3))
    weights = special.softmax((special.log_softmax(basis @ prior, axis=2) * targets).sum(axis=(1, 2)))
    expected = np.tensordot(weights, prior, 1)
    oracle_error = np.sqrt(np.tensordot(weights**2, (prior - expected) ** 2, 1))

    laplace = gp.InducingLaplace(basis, targets)
    draws = gp.sample_weights(
        basis, targets, laplace.probabilities, laplace.draw_weights(basis, 16, rng), 30, 400, rng
    )
    error = np.hypot(oracle_error, arviz_stats.mcse(draws.astype(float), chain_axis=0, draw_axis=1))
    assert np.abs((draws.mean(axis=(0, 1)) - expected) / error).max() < 4
    assert np.abs((laplace.coefficients - expected) / error).max() > 20


def test_every_class_is_among_the_first_shuffled_rows():
    labels = gp.Labels(np.repeat([0, 1, 2], [5000, 3, 1]), 3)
    order = labels.shuffled_rows(np.random.default_rng(5))
    assert sorted(order) == list(range(5004))
    assert np.bincount(labels.codes[order[:20]]).tolist() == [16, 3, 1]


def test_screening_by_means_is_the_bonferroni_f_test():
    rng = np.random.default_rng(6)
    codes = np.arange(90) % 3
    scores = screening.normal_scores(rng.normal(size=(90, 200)) + codes[:, None] * np.linspace(0, 1, 200))
    p_values = stats.f_oneway(*(scores[codes == label] for label in range(3))).pvalue
    passed = screening.differing_means(scores, np.eye(3)[codes], most=200)
    assert 0 < len(passed) < 200
    assert sorted(passed) == np.flatnonzero(p_values < 0.01 / 200).tolist()


def test_score_tests_raise_about_as_many_false_alarms_as_they_claim():
    rng = np.random.default_rng(7)
    alarms = []
    for _ in range(20):
        scores, one_hot = screening.normal_scores(rng.normal(size=(150, 200))), np.eye(3)[np.arange(150) % 3]
        alarms.append(screening.false_alarms(scores, one_hot - 1 / 3, rng.normal(size=(150, 2))))
    # Four kinds of test each expect one alarm below 1, and the count is about Poisson.
    count = np.sum(np.array(alarms) < 1)
    assert 20 < count < 80 + 4 * np.sqrt(80)
