"""A filter's checkpoint opens with its own model alone, and outlives a change to how states are laid out."""

import numpy as np
import pymc as pm
import pytest

import driftbayes as db
from driftbayes.inference.filters import parts

Y = np.random.default_rng(0).normal(size=(10, 2)) + np.array([5, -5])


def panel(stores=("north", "south"), lift=1.0, y=Y):
    with pm.Model(coords={"time": range(len(y)), "store": stores}) as model:
        drift, start = pm.HalfNormal("drift"), pm.Normal.dist(0, 10, shape=2)
        level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=start, dims=("store", "time"))
        sale = pm.Data("sale", 1.0 * (np.arange(len(y)) == 6), dims="time")
        pm.Normal("y", (level + lift * sale).T, observed=y, dims=("time", "store"))
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pf = db.ParticleFilter(panel(), threads=1, random_seed=0)
    pf.run(draws=5, predictive=False)
    pf.step(y=[5.0, -5.0], sale=0)
    pf.save(path := tmp_path_factory.mktemp("filter") / "state")
    return pf, path


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"stores": ("south", "north")}, "update=True"),
        ({"lift": 3.0}, "another model"),
        ({"y": Y + np.eye(10, 2)}, "2 revised values"),
    ],
    ids=["labels", "a coefficient that one step shows", "data"],
)
def test_another_model_is_refused(saved, other, words):
    with pytest.raises(db.CheckpointError, match=words):
        db.load(saved[1], model=panel(**other))


def test_a_model_with_only_some_of_the_data_or_none_will_do(saved):
    for y in Y[:3], np.full((3, 2), np.nan):
        with pytest.warns() if np.isnan(y).any() else np.errstate():
            model = panel(y=y)
        np.testing.assert_array_equal(db.load(saved[1], model=model).mean("level"), saved[0].mean("level"))


def test_a_later_version_with_its_slots_in_another_order_gives_the_same_posterior(saved, monkeypatch):
    build = parts.ExactPart.__init__
    monkeypatch.setattr(parts.ExactPart, "__init__", lambda self, beliefs: build(self, beliefs[::-1]))
    monkeypatch.setattr(db, "__version__", "9.0.0")
    pf, loaded = saved[0], db.load(saved[1], model=panel())
    assert loaded.steps == 11
    for name in "drift", "level":
        assert np.abs((loaded.mean(name) - pf.mean(name)) / pf.sd(name)).max() < 4 * (2 / 400) ** 0.5
    with pytest.raises(db.CheckpointError, match="another model"):
        db.load(saved[1], model=panel(lift=3.0))
