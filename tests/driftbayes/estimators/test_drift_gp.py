"""DriftGPClassifier as a user meets it. What it shares with the other streams is in test_stream_inputs."""

import pickle

import numpy as np
import pymc as pm
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax

import driftbayes as db
from driftbayes.checkpoint import CheckpointError
from driftbayes.inference.gp.online.belief import Basis, Belief
from driftbayes.limits import LimitError

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")


def quadrants(rng, angle=0.0, rows=150):
    """Opposite quadrants share a class, so no line and no pair of Gaussians separates the classes."""
    X = rng.normal(size=(rows, 2))
    logit = 4 * np.square(X).sum(axis=1) * np.sin(2 * (np.arctan2(X[:, 1], X[:, 0]) - angle))
    return X, (rng.random(rows) < expit(logit)).astype(int)


def follow(speed, steps, seed, share=1.0, **options):
    """Return the classifier, and each step's accuracy before its labels arrived."""
    rng = np.random.default_rng(seed)
    classifier = db.DriftGPClassifier(n_inducing=24, random_state=seed, **options).fit(*quadrants(rng))
    accuracy = []
    for step in range(1, steps):
        X, y = quadrants(rng, speed * step)
        accuracy.append(classifier.score(X, y))
        classifier.partial_fit(X, np.where(rng.random(len(y)) < share, y, np.nan))
    return classifier, np.array(accuracy)


@pytest.mark.parametrize("seed", range(3))
def test_the_drift_rate_is_learned_and_may_be_zero(seed):
    still, moving = (follow(speed, 20, seed)[0].health_[8:] for speed in (0.0, 0.15))
    assert still["drift"].median() < 0.1
    assert still["no_drift"].mean() > 1 / 3  # which is its prior probability
    assert moving["drift"].median() > 0.7
    assert moving["no_drift"].mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("share", "typical", "worst"), [(1.0, 0.8, 0.78), (0.2, 0.75, 0.68)])
def test_it_follows_a_boundary_until_the_classes_have_changed_places(share, typical, worst):
    """The best possible is 0.86. With 30 labels a step it lags, but every seed gets half-way there."""
    accuracy = [follow(0.06, 25, seed, share)[1][-8:].mean() for seed in range(6)]
    assert np.median(accuracy) > typical
    assert min(accuracy) > worst
    rng = np.random.default_rng(1)
    static = db.DriftGPClassifier(random_state=0).fit(*quadrants(rng))
    assert static.score(*quadrants(rng)) > 0.75
    assert static.score(*quadrants(rng, 0.06 * 24)) < 0.3


@pytest.mark.parametrize("seed", [2, 12, 22])
def test_it_recovers_in_two_steps_when_the_classes_swap(seed):
    rng = np.random.default_rng(seed + 1)
    classifier, _ = follow(0.0, 8, seed)
    classifier.partial_fit(*quadrants(rng, np.pi / 2)).partial_fit(*quadrants(rng, np.pi / 2))
    assert classifier.score(*quadrants(rng, np.pi / 2, rows=1000)) > 0.8


@pytest.mark.slow
def test_confidence_returns_soon_after_a_jump():
    confidence = []
    for seed in range(4):
        rng = np.random.default_rng(seed + 100)
        classifier, _ = follow(0.1, 15, seed)
        for _ in range(6):
            classifier.partial_fit(*quadrants(rng, 1.4 + np.pi / 2))
        confidence.append(classifier.predict_proba(quadrants(rng)[0]).max(axis=1).mean())
    assert min(confidence) > 0.75  # the truth's is 0.86


def test_without_labels_it_grows_less_certain():
    classifier, _ = follow(0.15, 8, seed=3)
    X, _ = quadrants(np.random.default_rng(3))
    forecasts = [classifier.predict_proba(X, ahead).max(axis=1).mean() for ahead in (0, 1, 5, 20)]
    assert np.all(np.diff(forecasts) < 0)
    confidence = [classifier.update(X).max(axis=1).mean() for _ in range(20)]
    assert np.all(np.diff(confidence[::4]) < 0)
    assert confidence[-1] < forecasts[0] - 0.1
    assert classifier.health_["log_evidence"].iloc[-20:].eq(0).all()


def test_inducing_points_follow_the_rows():
    rng = np.random.default_rng(4)
    classifier = db.DriftGPClassifier(n_inducing=16, random_state=0)
    for step in range(20):
        X = rng.normal(size=(250, 2)) + np.array([0.7 * step, 0.0])
        classifier.partial_fit(X, X[:, 1] > 0)
    assert cdist(X, classifier.inducing_points_).min(axis=1).mean() < 1  # having travelled 13
    assert classifier.score(X, X[:, 1] > 0) > 0.95


def test_a_relevant_feature_outranks_the_others():
    rng = np.random.default_rng(5)
    classifier = db.DriftGPClassifier(n_inducing=32, random_state=0)
    for _ in range(25):
        X = rng.normal(size=(150, 3))
        classifier.partial_fit(X, np.abs(X[:, 1]) > 0.7)
    assert classifier.relevance_.argmax() == 1
    assert classifier.to_datatree()["filtered"]["log_relevance"].dims == ("time", "feature")


def test_the_work_and_memory_of_a_step_do_not_grow(monkeypatch):
    rng = np.random.default_rng(6)
    rows, conditioned, interpolated = [], Belief.conditioned, Basis.at
    monkeypatch.setattr(Basis, "at", lambda self, X: rows.append(len(X)) or interpolated(self, X))
    monkeypatch.setattr(Belief, "conditioned", lambda b, w, *r: rows.append(len(w)) or conditioned(b, w, *r))
    classifier = db.DriftGPClassifier(
        learn_kernel=False, n_inducing=8, particles=4, label_window=0, history=1, random_state=0
    )
    work, size = [], []
    for _ in range(60):
        rows.clear()
        size.append(len(pickle.dumps(classifier.partial_fit(*quadrants(rng)))))
        work.append(sum(rows))
    assert len(set(work[1:])) == 1
    assert max(size[30:]) < 1.1 * max(size[:30])


@pytest.mark.parametrize("dt", [1e-300, 1e6, 1e300])
def test_any_gap_in_time_is_survived(dt):
    rng = np.random.default_rng(7)
    classifier = db.DriftGPClassifier(n_inducing=24, random_state=0).fit(*quadrants(rng))
    X, y = quadrants(rng, rows=1000)
    for probabilities in classifier.predict_proba(X, dt), classifier.update(X[:9], dt=dt):
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    for _ in range(3):
        classifier.partial_fit(*quadrants(rng))
    assert classifier.score(X, y) > 0.8


class Bump(pm.gp.cov.Stationary):
    def full_from_distance(self, dist, squared=False):
        return 1 / (1 + (dist if squared else dist**2))


def test_a_kernel_of_ones_own_is_given_again_on_loading(tmp_path):
    X, y = quadrants(np.random.default_rng(8))
    classifier = db.DriftGPClassifier(Bump(2, ls=1.0), n_inducing=16, random_state=0).fit(X, y)
    assert classifier.score(X, y) > 0.75
    classifier.save(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="Pass it again"):
        db.load(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="not the one that was fitted"):
        db.load(tmp_path / "saved", kernel="matern32")
    loaded = db.load(tmp_path / "saved", kernel=Bump(2, ls=1.0))
    np.testing.assert_array_equal(loaded.update(X, y), classifier.update(X, y))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_inducing": 5000}, LimitError, "fewer inducing points"),
        ({"label_window": 10**6}, LimitError, "label_window"),
        ({"kernel": "K2"}, ValueError, "not positive semi-definite"),
        ({"drift": -1}, ValueError, "drift"),
    ],
)
def test_impossible_settings_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        db.DriftGPClassifier(random_state=0, **options).fit(*quadrants(np.random.default_rng(9)))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Column 0 only counts up")  # the rows are a sorted grid
def test_probabilities_agree_with_nuts_on_the_same_model():
    rng = np.random.default_rng(10)
    batches = []
    for step, dt in enumerate([1.0, 1.0, 2.0, 0.5]):
        x = np.linspace(-2, 2, 30)[:, None]
        truth = softmax(2 * np.cos(x + 0.4 * step + 2 * np.arange(3)), axis=1)
        batches.append((x, rng.multinomial(1, truth).argmax(axis=1), dt))
    kernel = 4 * pm.gp.cov.Matern52(1, 1.0)
    classifier = db.DriftGPClassifier(kernel, drift=0.7, learn_kernel=False, n_inducing=6, random_state=0)
    for batch in batches:
        online = classifier.update(*batch)

    model = classifier.to_pymc(batches)
    exact = db.sample_reference(model, draws=600, tune=400, chains=2, random_seed=0)["posterior"]
    reference = exact["probability"].mean(("chain", "draw")).to_numpy()[-30:]
    assert np.abs(online - reference).sum(axis=1).mean() / 2 < 0.03
