"""Both GP classifiers against NUTS on their own models, at the smallest sizes that can tell them apart."""

import arviz_stats
import numpy as np
import pymc as pm
import pytest
from scipy.special import softmax

import driftbayes as db

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::driftbayes.InputWarning")]
KERNEL = 9 * pm.gp.cov.Matern52(1, 1.0)
X = np.linspace(-2, 2, 4).repeat(3)[:, None]


def nuts(model):
    return db.sample_reference(model, draws=1000, tune=300, chains=2, random_seed=0)["posterior"].to_dataset()


def assert_close(found, draws, own_error):
    """Allow four Monte Carlo errors of both methods, which must be small enough to mean something."""
    error = arviz_stats.mcse(draws.to_dataset(name="p"))["p"].to_numpy()[-len(X) :]
    tolerance = 4 * np.hypot(error, own_error)
    assert tolerance.max() < 0.06
    np.testing.assert_array_less(np.abs(found - draws.mean(("chain", "draw"))[-len(X) :]), tolerance)


def test_the_static_gp():
    classifier = db.GPClassifier(KERNEL, learn_kernel=False, random_state=0).fit(X, X[:, 0] > 0)
    latent = nuts(classifier.to_pymc())["latent"]
    own = classifier.to_datatree()["posterior"]["latent"].astype(float)
    draws, own = (values.copy(data=softmax(values, axis=-1)) for values in (latent, own))
    assert_close(
        classifier.predict_proba(X), draws, arviz_stats.mcse(own.to_dataset(name="p"))["p"].to_numpy()
    )


def test_the_online_gp():
    """Its update is deterministic given the rates, and an approximation that is allowed an error of 0.01."""
    rng = np.random.default_rng(0)
    truths = [softmax(2 * np.cos(X + 0.4 * step + 2 * np.arange(3)), axis=1) for step in range(3)]
    batches = [
        (X, rng.multinomial(1, truth).argmax(axis=1), dt) for truth, dt in zip(truths, [1, 1, 2], strict=True)
    ]
    classifier = db.DriftGPClassifier(KERNEL, drift=0.7, learn_kernel=False, n_inducing=4, random_state=0)
    for batch in batches:
        online = classifier.update(*batch)
    assert_close(online, nuts(classifier.to_pymc(batches))["probability"], 0.01)
