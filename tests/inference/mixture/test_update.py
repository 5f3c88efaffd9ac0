"""The compiled update of one hypothesis, against plain dense versions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import logsumexp, softmax

from driftbayes.inference.mixture import constants, rows, update
from driftbayes.inference.mixture import moments as beliefs
from driftbayes.inference.mixture.moments import Dynamics, Moments, Shape
from driftbayes.models import Mixture

OWNER = np.array([0, 1, 1])


def random_mixture(rng, features, pooled=False):
    covariance = stats.wishart(features + 8, np.eye(features) / (features + 8)).rvs(3, random_state=rng)
    covariance = covariance.reshape(3, features, features)[[0, 0, 0] if pooled else [0, 1, 2]]
    return Mixture(OWNER, rng.dirichlet([9, 9, 9]), 2 * rng.normal(size=(3, features)), covariance)


def draw(rng, mixture, count):
    source = rng.choice(3, count, p=mixture.weight)
    return np.array([rng.multivariate_normal(mixture.mean[k], mixture.covariance[k]) for k in source]), source


def plain_sums(x, labels, mixture, df):
    """The E step, a row at a time."""
    features = x.shape[1]
    total, members = 0.0, np.zeros(3)
    first, second = np.zeros((3, features)), np.zeros((3, features, features))
    for row, label in zip(x, labels, strict=True):
        seen = ~np.isnan(row)
        log_joint = [
            np.log(weight * (constants.LABEL_ERROR if label not in (-1, owner) else 1))
            + stats.multivariate_t(mean[seen], covariance[np.ix_(seen, seen)], df).logpdf(row[seen])
            for owner, weight, mean, covariance in zip(
                OWNER, mixture.weight, mixture.mean, mixture.covariance, strict=True
            )
        ]
        wild = stats.multivariate_t(np.zeros(seen.sum()), df=1).logpdf(row[seen])
        log_joint.append(wild + np.log(constants.WILD_SHARE * (1 if label == -1 else constants.LABEL_ERROR)))
        total += logsumexp(log_joint)
        for k, soft in enumerate(softmax(log_joint)[:3]):
            covariance, residual = mixture.covariance[k], (row - mixture.mean[k])[seen]
            inverse = np.linalg.inv(covariance[np.ix_(seen, seen)])
            regression = covariance[:, seen] @ inverse
            precision = 1 if np.isinf(df) else (df + seen.sum()) / (df + residual @ inverse @ residual)
            filled = regression @ residual
            members[k] += soft
            first[k] += soft * precision * filled
            second[k] += soft * (
                precision * np.outer(filled, filled) + covariance - regression @ covariance[seen]
            )
    return total, members, first, np.tril(second)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([(1, 1), (9, 2), (270, 3), (20, 13)]),
    df=st.sampled_from([4.0, np.inf]),
    missing=st.booleans(),
)
def test_the_e_step_matches_a_plain_one(seed, size, df, missing):
    rng = np.random.default_rng(seed)
    mixture = random_mixture(rng, size[1])
    x, _ = draw(rng, mixture, size[0])
    x[:, 1:][missing & (rng.random(x[:, 1:].shape) < 0.3)] = np.nan
    labels = rng.integers(-1, 2, size[0])
    components = rows.Components(OWNER, mixture.weight, mixture.mean, *beliefs.whiten(mixture.covariance), df)
    sums = rows.sum_rows(rows.standard_blocks(x, labels), components)
    for fast, plain in zip(
        (sums.log_likelihood, sums.rows, sums.first, sums.second),
        plain_sums(x, labels, mixture, df),
        strict=True,
    ):
        np.testing.assert_allclose(fast, plain, rtol=1e-8, atol=1e-8)


def test_labelled_rows_with_a_known_pooled_covariance_give_kalmans_filter():
    rng = np.random.default_rng(0)
    shape, dynamics, dt = Shape(beliefs.POOLED, np.inf, 0.0), Dynamics(0.3, 0.1, 0.0, 0.0, 0.6), 1.5
    near = random_mixture(rng, 2, pooled=True)
    # Classes this far apart leave no doubt about membership, and no room for a label to be wrong.
    mixture = Mixture(np.arange(3), near.weight, 15 * np.array([[0.0, 0], [1, 0], [0, 1]]), near.covariance)
    prior = Moments.of(mixture, np.full(3, 5.0), shape).with_unknown_velocity(0.6)
    prior = prior._replace(covariance_rows=np.full(3, 1e9))
    x, source = draw(rng, mixture, 30)
    posterior, evidence, *_ = update.absorb(
        rows.standard_blocks(x, source), prior, shape, dynamics, dt, constants.PASSES
    )

    covariance, together = mixture.covariance[0], 0.6 + 0.4 * np.eye(3)
    transition = np.kron([[1, dt], [0, 1]], np.eye(3))
    spread = transition @ (prior.spread + np.kron(np.diag([0.3**2, 0.1**2]) * dt, together)) @ transition.T
    state, observe = np.kron(spread, covariance), np.kron(np.eye(6)[source], np.eye(2))
    predicted = observe @ state @ observe.T + np.kron(np.eye(30), covariance)
    mean = (transition @ prior.motion).ravel()
    gain = state @ observe.T @ np.linalg.inv(predicted)
    np.testing.assert_allclose(
        posterior.motion.ravel(), mean + gain @ (x.ravel() - observe @ mean), atol=1e-5
    )
    np.testing.assert_allclose(
        np.kron(posterior.spread, covariance), state - gain @ observe @ state, atol=1e-5
    )
    exact = (
        stats.multivariate_normal(observe @ mean, predicted).logpdf(x.ravel())
        + np.log(mixture.weight[source]).sum()
    )
    assert evidence == pytest.approx(exact, abs=1e-3)


def test_soft_labels_reach_the_mode_and_evidence_of_a_grid_posterior():
    rng = np.random.default_rng(1)
    shape, dynamics = Shape(beliefs.POOLED, np.inf, 0.0), Dynamics(0.3, 0.0, 0.0, 0.0, 0.0)
    mixture = Mixture(np.arange(2), np.full(2, 0.5), np.array([[-1.5], [1.5]]), np.ones((2, 1, 1)))
    x = rng.normal(rng.choice([-1.2, 1.9], 200))
    prior = Moments.of(mixture, np.full(2, 9.0), shape).frozen()
    data = rows.standard_blocks(x[:, None], np.full(200, -1))
    posterior, evidence, *_ = update.absorb(data, prior, shape, dynamics, 1.0, constants.PASSES)

    def log_joint(a, b):
        likelihood = np.log((stats.norm.pdf(x - a[..., None]) + stats.norm.pdf(x - b[..., None])) / 2).sum(
            axis=-1
        )
        return likelihood + stats.norm(-1.5, 0.3).logpdf(a) + stats.norm(1.5, 0.3).logpdf(b)

    grid = np.meshgrid(np.linspace(-2.2, -0.2, 81), np.linspace(0.8, 2.8, 81))
    density = log_joint(*grid)
    sd = np.array([np.sqrt(np.cov(axis.ravel(), aweights=softmax(density).ravel(), ddof=0)) for axis in grid])
    mode = optimize.minimize(lambda means: -log_joint(*means[:, None])[0], [-1.0, 1.0]).x
    assert (np.abs(posterior.mean.ravel() - mode) < 0.2 * sd).all()
    np.testing.assert_allclose(np.sqrt(np.diag(posterior.spread)[:2]), sd, rtol=0.1)
    assert evidence == pytest.approx(logsumexp(density) + 2 * np.log(0.025), abs=0.15)


@pytest.mark.parametrize("covariance", ["spherical", "diagonal", "pooled", "full"])
def test_a_vague_prior_gives_the_sample_covariance_in_the_chosen_shape(covariance):
    rng = np.random.default_rng(2)
    shape = Shape(getattr(beliefs, covariance.upper()), np.inf, 0.0)
    centres = np.array([[0.0, 0], [20, 0]])
    groups = [centre + rng.normal(size=(50, 2)) @ rng.normal(size=(2, 2)) / 2 for centre in centres]
    prior = Moments.of(
        Mixture(np.arange(2), np.full(2, 0.5), centres, np.array([np.eye(2)] * 2)), np.ones(2), shape
    )
    prior = prior._replace(spread=np.diag([1e4, 1e4, 0, 0]), covariance_rows=np.full(2, 1e-6))
    data = rows.standard_blocks(np.vstack(groups), np.repeat([0, 1], 50))
    full = np.array([np.cov(group.T) for group in groups])
    expected = {
        "spherical": np.trace(full, axis1=1, axis2=2)[:, None, None] / 2 * np.eye(2),
        "diagonal": full * np.eye(2),
        "pooled": np.array([full.mean(axis=0)] * 2),
        "full": full,
    }[covariance]
    np.testing.assert_allclose(
        update.absorb(data, prior, shape, beliefs.STILL, 0.0, constants.PASSES)[0].covariance,
        expected,
        atol=1e-4,
    )
