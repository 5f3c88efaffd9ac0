"""The guide's look ahead, against the closed form."""

import numpy as np
import pymc as pm
from scipy import stats

from driftbayes.inference.smc.guide import Guide
from driftbayes.inference.state_space import StateSpace


def look_ahead(model, y):
    """Return the guide's view of the second step from 50 particles, and those particles' variables."""
    space = StateSpace.from_model(model)
    first, second, start = space.stage(0), space.stage(1), space.own_segment(0)
    noise = np.random.default_rng(0).normal(size=(first.noise_size, 50))
    (previous,) = first.advance(np.empty((0, 50)), noise, *first.arguments(start))
    guide = Guide(
        second, previous, np.full(50, 1 / 50), second.segment([space.feeds.parse({"y": y}, 1)]), key=0
    )
    return guide.look_ahead(previous), {name: space.report(name, 0, previous, start) for name in space.free}


def test_it_is_the_predictive_density_of_a_gaussian_walk_whatever_its_scale():
    with pm.Model(coords={"time": range(3)}) as model:
        scale = pm.LogNormal("scale", -1, 0.5)
        h = pm.GaussianRandomWalk("h", sigma=scale, init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", h, 0.3, observed=np.zeros(3), dims="time")
    found, values = look_ahead(model, 1.5)
    exact = stats.norm(values["h"], np.hypot(values["scale"], 0.3)).logpdf(1.5)
    np.testing.assert_allclose(found - found[0], exact - exact[0], atol=1e-5)


def test_it_is_flat_when_a_step_has_a_draw_that_cannot_be_guided():
    with pm.Model(coords={"time": range(3)}) as model:
        h = pm.GaussianRandomWalk("h", sigma=0.5, init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", h + 3 * pm.Poisson("spikes", 0.5, dims="time"), 0.3, observed=np.zeros(3), dims="time")
    assert not look_ahead(model, 1.5)[0].any()
