"""Each part of the online GP against a slow, obvious twin."""

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.graph.replace import graph_replace
from scipy import stats
from scipy.integrate import trapezoid
from scipy.special import expit, log_expit, logsumexp, softmax

from driftbayes.inference.gp.online import Prior, inducing
from driftbayes.inference.gp.online.belief import Basis, Belief
from driftbayes.inference.gp.online.prior import Walk
from driftbayes.inference.gp.online.softmax import expected_softmax, sigmoid_moments
from driftbayes.inference.graph.functions import as_numpy
from driftbayes.models import drifting_softmax_gp, kernels

pytestmark = pytest.mark.filterwarnings("ignore:The recursion limit")  # PyTensor raises it on import

WALK = Walk(value_variance=4.0, level_variance=1.0, damping=0.9)


@pytest.fixture(scope="module")
def prior():
    return Prior.of(kernels.KernelForm.of(None, 2), None, True)


def tilted(mean, variance):
    """Return the log mass, mean and variance of a Gaussian times a sigmoid, by quadrature."""
    grid = mean + np.linspace(-12, 12 + variance**0.5, 20_001) * variance**0.5
    log_density = stats.norm.logpdf(grid, mean, variance**0.5) + log_expit(grid)
    density = np.exp(log_density - log_density.max())
    mass = trapezoid(density, grid)
    centre = trapezoid(density * grid, grid) / mass
    return np.log(mass) + log_density.max(), centre, trapezoid(density * (grid - centre) ** 2, grid) / mass


@settings(max_examples=60, deadline=None, derandomize=True)
@given(mean=st.floats(-60, 60), variance=st.floats(0.01, 400))
def test_sigmoid_moments_match_quadrature(mean, variance):
    log_mass, slope, curvature = sigmoid_moments(mean, variance)
    true_log_mass, centre, spread = tilted(mean, variance)
    assert log_mass == pytest.approx(true_log_mass, abs=0.01)
    assert mean + variance * slope == pytest.approx(centre, abs=0.01 * spread**0.5)
    assert variance * (1 - variance * curvature) == pytest.approx(spread, rel=0.02)


@pytest.mark.parametrize("classes", [3, 6])
def test_expected_softmax_is_exact_without_variance_and_close_with_it(classes):
    rng = np.random.default_rng(classes)
    mean, variance = rng.normal(0, 2, (30, classes)), rng.uniform(0, 9, (30, classes))
    np.testing.assert_allclose(expected_softmax(mean, 0 * variance), softmax(mean, axis=1), atol=1e-3)
    sampled = softmax(rng.normal(mean, variance**0.5, (10_000, 30, classes)), axis=2).mean(axis=0)
    assert np.abs(expected_softmax(mean, variance) - sampled).sum(axis=1).mean() / 2 < 0.02


def test_propagation_in_blocks_equals_dense_expectation_propagation():
    rng = np.random.default_rng(0)
    weights, labels = rng.normal(size=(37, 5)), rng.integers(2, size=37)
    start, covariance = rng.normal(size=5), stats.wishart.rvs(8, np.eye(5) / 8, random_state=rng)
    precision, shift, log_evidence = np.zeros(37), np.zeros(37), 0.0

    def posterior():
        joint = np.linalg.inv(np.linalg.inv(covariance) + weights.T * precision @ weights)
        return joint @ (np.linalg.solve(covariance, start) + weights.T @ shift), joint

    for sweep, row in np.ndindex(3, 37):
        precision[row] = shift[row] = 0.0
        mean, joint = posterior()
        sign, cavity = 2 * labels[row] - 1, weights[row] @ joint @ weights[row]
        log_mass, centre, spread = tilted(sign * weights[row] @ mean, cavity)
        precision[row] = 1 / spread - 1 / cavity
        shift[row] = sign * centre / spread - weights[row] @ mean / cavity
        log_evidence += log_mass * (sweep == 0)

    belief, evidence = Belief(start[None], covariance[None]).conditioned(weights, labels, 3)
    np.testing.assert_allclose(belief.mean[0], posterior()[0], atol=1e-3)
    np.testing.assert_allclose(belief.covariance[0], posterior()[1], atol=1e-3)
    assert evidence == pytest.approx(log_evidence, abs=0.01)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_belief_is_close_to_the_exact_posterior(classes):
    rng = np.random.default_rng(1)
    weights = np.column_stack([rng.normal(size=15), np.ones(15)])
    labels = np.digitize(weights[:, 0] + rng.normal(0, 0.7, 15), np.linspace(-1, 1, classes + 1)[1:-1])
    draws = softmax(weights @ rng.normal(0, 1.5, (60_000, 2, classes)), axis=2)
    log_likelihood = np.log(draws[:, np.arange(15), labels]).sum(axis=1)
    exact = np.tensordot(softmax(log_likelihood), draws, 1)

    origin = Belief.zero(classes, 1)
    before = Belief(origin.mean, origin.covariance + origin.walks_per_logit * 1.5**2 * np.eye(2))
    belief, evidence = before.conditioned(weights, labels, 3)
    assert np.abs(expected_softmax(*belief.logits(weights)) - exact).sum(axis=1).mean() / 2 < 0.03
    if classes == 2:  # with more, the correlations that are dropped bias the evidence
        assert evidence == pytest.approx(logsumexp(log_likelihood) - np.log(len(draws)), abs=0.5)


def test_moving_the_points_of_a_prior_belief_gives_the_prior_at_the_new_points(prior):
    rng = np.random.default_rng(2)
    kernel = prior.kernel(prior.decode(np.zeros((1, len(prior.is_rate)))), 0)
    points, new, kept = rng.normal(size=(6, 2)), rng.normal(size=(3, 2)), np.array([0, 2, 5])
    basis = Basis(kernel, points)
    moved = Belief.zero(3, 6).walked(basis, WALK).relocated(basis, basis.relocation(kept, new))
    direct = Belief.zero(3, 6).walked(Basis(kernel, np.vstack([points[kept], new])), WALK)
    np.testing.assert_allclose(moved.covariance, direct.covariance, atol=1e-3)


def test_a_third_class_leaves_the_odds_of_the_first_two(prior):
    rng = np.random.default_rng(3)
    basis = Basis(prior.kernel(prior.decode(prior.draw(1, rng)), 0), rng.normal(size=(4, 2)))
    weights = basis.at(rng.normal(size=(9, 2)))[0]
    two = Belief.zero(2, 4).walked(basis, WALK).conditioned(weights, np.arange(9) % 2, 1)[0]
    mean, variance = two.with_classes(3, basis, 1.0).logits(weights)
    np.testing.assert_allclose(expit(mean[:, 1] - mean[:, 0]), expit(two.logits(weights)[0][:, 0]))
    np.testing.assert_allclose(variance[:, :2].sum(axis=1), two.logits(weights)[1][:, 0])


def test_the_filter_moves_and_decodes_scores_as_the_model_does(prior):
    gaps = [1.0, 7.5, 0.1]
    model = drifting_softmax_gp([(np.eye(2), [0, 1], dt) for dt in [1.0, *gaps]])
    innovations = prior.draw(4, np.random.default_rng(4))
    innovations[2, prior.is_rate] = 3.0  # a jump
    scores = [innovations[0]]
    for dt, innovation in zip(gaps, innovations[1:], strict=True):
        scores.append(prior.move(scores[-1], dt, innovation))
    step = model["score_step"]
    damping = [prior.walks(score[None], dt)[0].damping for score, dt in zip(scores, [0, *gaps], strict=True)]
    assert min(damping) < 0.99
    for name, values in (prior.decode(np.array(scores))._asdict() | {"damping": damping}).items():
        declared = graph_replace(model[name], {step: pt.as_tensor(innovations)})
        np.testing.assert_allclose(values, declared.eval(mode="FAST_COMPILE"))


@pytest.mark.parametrize("score", [0.0, 6.0])
def test_weighted_proposals_have_the_priors_distribution(prior, score):
    rng = np.random.default_rng(5)
    innovations, log_weights = prior.propose(np.full((8000, len(prior.is_rate)), score), rng, leap=True)
    assert len(prior.same_kernel(innovations)) == 2000
    for column, df in zip(innovations.T, np.where(prior.is_rate, 4, 30), strict=True):
        for edge in (-2.0, 0.5, 2.5):
            share = stats.t.cdf(edge, df)
            error = np.sqrt(share * (1 - share) / 2000)
            assert softmax(log_weights) @ (column < edge) == pytest.approx(share, abs=3 * error)


@pytest.mark.parametrize("name", ["default", "matern32 * periodic", "polynomial + white_noise", "constant"])
def test_a_graph_run_by_numpy_equals_pytensor(name):
    rows, X = pt.dmatrix(), np.random.default_rng(6).normal(size=(5, 2))
    kernel = kernels.named(name, 2)
    outputs = [kernel(rows), kernel(rows, rows[:2])]
    for value, output in zip(as_numpy([rows], outputs)(X), outputs, strict=True):
        np.testing.assert_allclose(value, output.eval({rows: X}, mode="FAST_COMPILE"))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), most=st.integers(2, 12), sizes=st.lists(st.integers(0, 30), max_size=4))
def test_inducing_points_are_distinct_rows_and_never_too_many(seed, most, sizes):
    rng = np.random.default_rng(seed)
    points, recent = np.empty((0, 2)), inducing.Recent(np.empty((0, 2)), np.empty(0))
    for size in [3, *sizes]:
        rows = rng.integers(5, size=(size, 2)).astype(float)  # many are equal
        recent = recent.joined(rows, rng.uniform(0.3, 1.0, size))
        kept, new = inducing.follow(points, recent, size, most, rng)
        points = np.vstack([points[kept], new])
        assert 1 <= len(points) == len(np.unique(points, axis=0)) <= most
        assert set(map(tuple, new)) <= set(map(tuple, rows))
