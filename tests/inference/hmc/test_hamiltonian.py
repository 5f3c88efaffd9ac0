"""The metric, the move, the chains and tempering, each against a closed form."""

import numpy as np
import pytest
from scipy import special, stats

from driftbayes.inference import hmc
from driftbayes.inference.hmc.kernel import Kernel
from driftbayes.inference.hmc.metric import Metric, fit_metric
from driftbayes.inference.hmc.rescaling import fit_moves, without_funnels
from driftbayes.inference.hmc.tempering import TooFarError, between
from driftbayes.inference.smc.checks import is_rugged


class Gaussians:
    """A mixture with one covariance, whose mass is the sum of ``masses``."""

    cost = 1000

    def __init__(self, means, covariance, masses=(1.0,)):
        self.means, self.precision = np.atleast_2d(means), np.linalg.inv(covariance)
        self.constants = np.log(masses) - np.linalg.slogdet(2 * np.pi * covariance)[1] / 2

    def __call__(self, points):
        gaps = points - self.means[:, :, None]
        pulls = -self.precision @ gaps
        heights = self.constants[:, None] + (gaps * pulls).sum(axis=1) / 2
        total = special.logsumexp(heights, axis=0)
        return total, (np.exp(heights - total)[:, None] * pulls).sum(axis=0)


class LogGamma:
    """Logs of independent Gamma(2) variables: skewed, with a steep side."""

    cost = 1000

    def __call__(self, points):
        return (2 * points - np.exp(points)).sum(axis=0), 2 - np.exp(points)


def walk_covariance(size):
    return 0.01 + np.minimum.outer(np.arange(size), np.arange(size))


def test_the_metric_of_a_gaussian_is_exact_from_draws_that_are_not_of_it():
    rng, covariance = np.random.default_rng(0), walk_covariance(6)
    points = hmc.Points.at(Gaussians(np.zeros(6), covariance), rng.uniform(0, 9, (6, 60)))
    found = fit_metric(points.position, points.gradient, 6, rng).velocity(np.eye(6))
    ratios = np.linalg.eigvals(np.linalg.solve(covariance, found)).real
    assert np.abs(np.log(ratios)).max() < np.log(1.5) + 1e-3  # smaller factors are left out on purpose


def test_a_metric_is_one_gaussian_in_all_its_uses():
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.normal(size=(5, 2)))[0]
    metric = Metric(rng.normal(size=(5, 1)), rng.uniform(1, 3, (5, 1)), directions, np.array([[9.0], [0.1]]))
    covariance, root = metric.velocity(np.eye(5)), metric.draws(np.eye(5)) - metric.mean
    np.testing.assert_allclose(root @ root.T, covariance, atol=1e-4)
    mass = metric.momentum(np.eye(5))
    np.testing.assert_allclose(mass @ mass.T @ covariance, np.eye(5), atol=1e-4)
    points = rng.normal(size=(5, 3))
    for ours, exact in zip(metric(points), Gaussians(metric.mean.T, root @ root.T)(points), strict=True):
        np.testing.assert_allclose(ours, exact)


@pytest.mark.parametrize("step", [0.3, 1.2], ids=["small steps", "steps that are often refused"])
def test_a_move_leaves_the_density_unchanged(step):
    rng, density = np.random.default_rng(0), LogGamma()
    points = start = hmc.Points.at(density, np.log(rng.gamma(2, size=(3, 20_000))))
    kernel = Kernel(
        Metric(np.zeros((3, 1)), np.ones((3, 1)), np.full((3, 1), 3**-0.5), np.array([[2.0]])), step
    )
    for _ in range(5):
        points = kernel.move(density, points, rng).points
    assert (points.position != start.position).mean() > 0.5
    assert stats.kstest(np.exp(points.position).ravel(), stats.gamma(2).cdf).pvalue > 0.001


def test_chains_sample_a_long_walk_and_find_its_mass():
    rng, covariance = np.random.default_rng(0), walk_covariance(60)
    density = Gaussians(np.full(60, 5.0), covariance, [7.0])
    found = hmc.sample(density, np.zeros(60), 1000, rng)
    assert found.has_converged
    assert not found.has_modes
    sds = np.sqrt(np.diag(covariance))
    assert np.abs((found.points.position.mean(axis=1) - 5) / sds).max() < 4 / 400**0.5
    assert np.abs(found.points.position.std(axis=1) / sds - 1).max() < 4 / 800**0.5
    assert hmc.log_mass(density, found.points.position, rng) == pytest.approx(np.log(7), abs=0.25)


def test_modes_are_weighed_by_their_mass_and_not_by_their_chains():
    density = Gaussians([[-1.0, 0], [1, 0]], np.eye(2) / 400, [1.0, 4.0])
    found = hmc.sample(density, np.zeros(2), 1000, np.random.default_rng(0))
    assert found.has_modes
    assert (found.points.position[0] > 0).mean() == pytest.approx(0.8, abs=4 * (0.16 / 250) ** 0.5)
    assert found.log_mass == pytest.approx(np.log(5), abs=0.25)


def test_chains_that_run_out_of_gradients_do_not_claim_to_have_converged():
    density = Gaussians(np.zeros(200), walk_covariance(200))
    assert not hmc.sample(density, np.zeros(200), 1000, np.random.default_rng(0), budget=100).has_converged


def test_tempering_gives_the_draws_and_the_ratio_of_masses():
    start, ratios, means = Gaussians(np.zeros(4), 25 * np.eye(4)), [], []
    for rng in np.random.default_rng(0).spawn(8):
        draws = 5 * rng.standard_normal((4, 512))
        tempered = hmc.temper(between(start, LogGamma()), draws, np.zeros(512), 1000, rng)
        ratios.append(np.exp(tempered.log_ratio))
        means.append(np.exp(tempered.points.position).mean())
    for found, exact in (ratios, 1), (means, 2):
        assert abs(np.mean(found) - exact) < 5 * stats.sem(found) < 0.35


def test_tempering_refuses_to_force_its_way():
    rng, family = (
        np.random.default_rng(0),
        between(Gaussians([0.0], np.eye(1)), Gaussians([500.0], np.eye(1))),
    )
    with pytest.raises(TooFarError, match="5 temperatures"):
        hmc.temper(family, rng.standard_normal((1, 256)), np.zeros(256), 1000, rng, most=5)


GRID = np.linspace(-14, 4, 20_000)


class Hierarchy:
    """Effects with the SD ``exp(x[0])``, which is half-normal, each seen once with unit noise."""

    cost = 1000

    def __init__(self, y, is_centred):
        self.y, self.is_centred = y[:, None], is_centred
        likelihood = stats.norm(0, np.hypot(1, np.exp(GRID))).logpdf(self.y).sum(axis=0)
        self.marginal = GRID - np.exp(2 * GRID) / 2 + likelihood

    def __call__(self, points):
        level, x, sd = points[0], points[1:], np.exp(points[0])
        z, residual = (x / sd, self.y - x) if self.is_centred else (x, self.y - sd * x)
        height = level - sd**2 / 2 - (z**2 + residual**2).sum(axis=0) / 2 - self.is_centred * len(x) * level
        through = (z**2 - 1 if self.is_centred else residual * sd * x).sum(axis=0)
        return height, np.vstack(
            [1 - sd**2 + through, residual - z / sd if self.is_centred else sd * residual - z]
        )

    def exact_draws(self, count, rng):
        sd = np.exp(rng.choice(GRID, count, p=special.softmax(self.marginal)))
        x = rng.normal(self.y * sd**2 / (1 + sd**2), sd / np.hypot(1, sd))
        return np.vstack([np.log(sd), x if self.is_centred else x / sd])


FUNNELS = {
    "centred, with weak data": Hierarchy(np.random.default_rng(0).normal(0, 1.05, 60), True),
    "non-centred, with strong data": Hierarchy(np.random.default_rng(0).normal(0, 12, 60), False),
}


@pytest.mark.parametrize("density", FUNNELS.values(), ids=FUNNELS)
def test_a_move_along_a_funnel_goes_far_and_leaves_the_density_unchanged(density):
    rng = np.random.default_rng(1)
    points = start = hmc.Points.at(density, density.exact_draws(4000, rng))
    (move,) = fit_moves(density, hmc.Points.at(density, density.exact_draws(500, rng)), 64, rng)[1]
    for _ in range(30):
        points, _ = move.move(density, points, rng)
    assert np.corrcoef(start.position[0], points.position[0])[0, 1] < 0.3
    fresh = density.exact_draws(4000, rng)
    assert stats.ks_2samp(points.position[0], fresh[0]).pvalue > 0.001
    assert stats.ks_2samp(points.log_density, density(fresh)[0]).pvalue > 0.001


def test_chains_reach_the_neck_of_a_funnel_within_few_gradients():
    density, rng = FUNNELS["centred, with weak data"], np.random.default_rng(0)
    found, exact = (
        hmc.sample(density, np.zeros(61), 1000, rng, budget=10_000),
        density.exact_draws(20_000, rng)[0],
    )
    assert found.ess >= 400
    for share in 0.1, 0.5:
        below = np.mean(found.points.position[0] < np.quantile(exact, share))
        assert below == pytest.approx(share, abs=4 * (share * (1 - share) / 400) ** 0.5)


@pytest.mark.parametrize("density", FUNNELS.values(), ids=FUNNELS)
def test_the_mass_of_a_funnel_includes_its_neck(density):
    rng = np.random.default_rng(0)
    exact = special.logsumexp(density.marginal) + np.log(GRID[1] - GRID[0]) + 60 * np.log(2 * np.pi)
    assert hmc.log_mass(density, density.exact_draws(1000, rng), rng) == pytest.approx(exact, abs=0.25)


def test_a_straightened_funnel_has_the_gradient_of_its_density():
    density, rng = FUNNELS["centred, with weak data"], np.random.default_rng(0)
    straight, draws = without_funnels(density, density.exact_draws(500, rng), rng)
    nudges = 1e-5 * np.eye(61)
    slopes = (straight(draws[:, :1] + nudges)[0] - straight(draws[:, :1] - nudges)[0]) / 2e-5
    assert straight is not density
    np.testing.assert_allclose(straight(draws[:, :1])[1][:, 0], slopes, rtol=1e-4, atol=1e-4)


class Washboard:
    """A slope with deep grooves, in each of which a chain would stay."""

    cost = 1000

    def __call__(self, points):
        return (300 * np.cos(20 * points) - 200 * points**2).sum(axis=0), -6000 * np.sin(
            20 * points
        ) - 400 * points


@pytest.mark.parametrize(
    "density", [Washboard(), LogGamma(), *FUNNELS.values()], ids=lambda x: type(x).__name__
)
def test_only_many_modes_count_as_rugged(density):
    assert is_rugged(density, np.zeros(61), np.random.default_rng(0)) == isinstance(density, Washboard)
