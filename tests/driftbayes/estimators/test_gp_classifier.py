"""GPClassifier as users meet it."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import arviz_stats
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.base import clone
from sklearn.datasets import load_iris, make_classification
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

import driftbayes as db
from driftbayes.inference import gp
from driftbayes.models import kernels

PAPER = {"inference": "laplace", "multi_class": "one_vs_rest", "learn_kernel": False, "standardize": False}


class OwnKernel(pm.gp.cov.Stationary):
    def full_from_distance(self, dist, squared=False):
        return 1 / (1 + dist)


def blobs(seed=0, n_rows=45):
    codes = np.arange(n_rows) % 3
    return np.random.default_rng(seed).normal(size=(n_rows, 3)) + 3 * np.eye(3)[codes], codes


def quick(kernel=None, **options):
    return db.GPClassifier(kernel, **({"inference": "laplace", "random_state": 0} | options))


def distance(first, second):
    return np.abs(first - second).sum(axis=1).mean() / 2


def paper_data(n_rows):
    X, y = make_classification(n_rows, 1000, n_informative=3, n_redundant=20, n_classes=3, random_state=123)
    return train_test_split(X, y, test_size=0.2, random_state=1)


REPEATS = {"check_sample_weight_equivalence_on_dense_data": "Folds and Monte Carlo draws depend on the rows."}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::driftbayes.NoSkillWarning")  # some checks have random labels
@parametrize_with_checks([db.GPClassifier()], expected_failed_checks=lambda _: REPEATS)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("kernel", "published"),
    [("GPML", -68.243), ("learned", -66.055), ("K1", -68.224), ("K3", -55.483), ("K4", -55.457)],
)
def test_the_papers_evidence_at_100_rows(kernel, published):
    X, _, y, _ = paper_data(100)
    assert quick(kernel, **PAPER).fit(X, y).log_marginal_likelihood_ == pytest.approx(published, abs=0.01)


def test_the_papers_k2_is_refused_with_the_reason():
    X, _, y, _ = paper_data(100)
    classifier = quick("K2", **PAPER)
    with pytest.raises(gp.IndefiniteKernelError, match=r"not positive semi-definite.*Periodic"):
        classifier.fit(X, y)
    assert not hasattr(classifier, "classes_")


def test_one_vs_rest_latent_values_match_scikit_learn():
    (X, y), (queries, _) = blobs(), blobs(1)
    ours = quick(4.0 * kernels.SquaredExponential(3, 2.0), **PAPER).fit(X, y)
    peer = GaussianProcessClassifier(4.0 * RBF(2.0), optimizer=None).fit(X, y == 1)
    mean, variance = peer.latent_mean_and_variance(queries)
    our_mean, our_spread = ours.predict_latent(queries)
    np.testing.assert_allclose(our_mean[:, 1], mean, atol=1e-4)
    np.testing.assert_allclose(our_spread[:, 1], np.sqrt(variance), rtol=4 / np.sqrt(2 * 1024))


@pytest.mark.slow
@pytest.mark.parametrize(("n_features", "together"), [(50, [7, 31]), (12, [0, 4, 9])])
def test_finds_features_that_act_only_together(n_features, together):
    X = np.random.default_rng(n_features).normal(size=(600, n_features))
    y = X[:, together].prod(axis=1) > 0
    classifier = quick().fit(X[:300], y[:300])
    assert np.flatnonzero(classifier.relevance_).tolist() == together
    assert classifier.score(X[300:], y[300:]) > 0.85


@pytest.mark.slow
def test_finds_five_features_among_a_thousand_with_gaps_and_little_memory():
    rng = np.random.default_rng(2)
    y = np.arange(300) % 2
    X = rng.normal(size=(300, 1000))
    X[:, :5] += y[:, None]
    X[rng.random(X.shape) < 0.05] = np.nan
    tracemalloc.start()
    relevance = quick().fit(X, y).relevance_
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(np.argsort(-relevance)[:5]) == [0, 1, 2, 3, 4]
    assert np.count_nonzero(relevance) <= 8
    assert peak < 300 * 300 * 1000 * 8 / 10


@pytest.mark.slow
def test_keeps_many_weak_features_that_no_test_can_single_out():
    y = np.arange(600) % 2
    X = np.random.default_rng(3).normal(size=(600, 300)) + 0.25 * y[:, None]
    classifier = quick().fit(X[:200], y[:200])
    assert classifier.relevance_.all()
    assert classifier.score(X[200:], y[200:]) > 0.9


def test_sampling_cures_laplaces_under_confidence():
    X, queries, y, truth = train_test_split(*load_iris(return_X_y=True), random_state=0)
    sampled, laplace = (quick(inference=way).fit(X, y).predict_proba(queries) for way in ("auto", "laplace"))
    assert log_loss(truth, sampled) < 0.7 * log_loss(truth, laplace)


@pytest.mark.parametrize("inference", ["auto", "laplace"])
def test_inducing_points_approach_the_exact_fit(inference):
    (X, y), (queries, _) = blobs(n_rows=300), blobs(1, 200)
    options = {
        "kernel": 9.0 * kernels.SquaredExponential(3, 2.0),
        "learn_kernel": False,
        "inference": inference,
    }
    exact, sparse, crude = (quick(n_inducing=count, **options).fit(X, y) for count in (None, 60, 2))
    assert sparse.log_marginal_likelihood_ == pytest.approx(exact.log_marginal_likelihood_, abs=0.1)
    reference = exact.predict_proba(queries)
    assert (
        distance(sparse.predict_proba(queries), reference)
        < 0.01
        < distance(crude.predict_proba(queries), reference)
    )


@pytest.mark.slow
def test_many_rows_move_to_inducing_points_and_recover_the_true_probabilities():
    rng = np.random.default_rng(4)
    X = rng.normal(size=(7000, 4))
    truth = softmax(np.column_stack([3 * np.sin(2 * X[:, 0]), 2 * X[:, 1], np.zeros(7000)]), axis=1)
    y = rng.multinomial(1, truth).argmax(axis=1)
    tracemalloc.start()
    classifier = db.GPClassifier(random_state=0).fit(X[:6000], y[:6000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2 * 8
    assert np.flatnonzero(classifier.relevance_).tolist() == [0, 1]
    assert distance(classifier.predict_proba(X[6000:]), truth[6000:]) < 0.03


@pytest.mark.exhaustive
def test_the_default_agrees_with_nuts_and_nuts_survives_a_checkpoint(tmp_path):
    X, queries, y, _ = train_test_split(*load_iris(return_X_y=True), train_size=45, random_state=0)
    reference = quick(inference="nuts", nuts_options={"chains": 2, "draws": 1500, "tune": 300}).fit(X, y)
    trace = reference.to_datatree()
    assert trace["posterior"]["relevance"].dims == ("chain", "draw", "feature")
    assert (
        arviz_stats.rhat(trace, var_names=["amplitude", "relevance"]).to_dataset().to_dataarray().max() < 1.02
    )
    assert "diverging" in trace["sample_stats"]
    expected = reference.predict_proba(queries)
    assert distance(db.GPClassifier(random_state=0).fit(X, y).predict_proba(queries), expected) < 0.02
    assert distance(quick().fit(X, y).predict_proba(queries), expected) > 0.05

    reference.save(tmp_path / "nuts")
    restored = db.load(tmp_path / "nuts")
    np.testing.assert_array_equal(restored.predict_proba(queries), expected)
    assert restored.to_datatree()["sample_stats"].equals(trace["sample_stats"])


@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto:UserWarning")
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_loo_matches_refitting_without_each_row(noise):
    X, y = blobs(n_rows=12)
    kernel = kernels.SquaredExponential(3, 3.0) + kernels.WhiteNoise(noise)
    classifier = quick(kernel, inference="auto", learn_kernel=False, standardize=False)
    refits = [
        clone(classifier).fit(np.delete(X, row, 0), np.delete(y, row)).predict_proba(X[[row]])[0, y[row]]
        for row in range(12)
    ]
    # Each of the 12 terms has a Monte Carlo error near 0.025 on either side.
    assert classifier.fit(X, y).loo().elpd == pytest.approx(np.log(refits).sum(), abs=4 * 0.025 * np.sqrt(24))


def test_datatree_has_named_dimensions():
    X, y = blobs()
    labels = np.array(["a", "b", "c"], dtype=object)[y]
    labels[0] = None
    latent = quick(inference="auto").fit(X, labels).to_datatree()["posterior"]["latent"]
    assert latent.dims == ("chain", "draw", "row", "class")
    assert latent["row"].values.tolist() == list(range(1, 45))
    assert (latent.mean(["chain", "draw"]).idxmax("class").values == labels[1:]).mean() > 0.9


def test_the_fitted_kernel_gives_the_fitted_evidence():
    X, y = blobs()
    fitted = quick().fit(np.column_stack([X, np.ones(45)]), y)
    again = quick(fitted.kernel_, learn_kernel=False).fit(np.column_stack([X, np.ones(45)]), y)
    assert again.log_marginal_likelihood_ == pytest.approx(fitted.log_marginal_likelihood_, abs=1e-5)
    np.testing.assert_allclose(again.relevance_, fitted.relevance_)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in kernels.NAMES if name not in ("K2", "GPML", "learned")])
def test_every_named_kernel_learns(name):
    (X, y), (queries, truth) = blobs(), blobs(1)
    accuracy = quick(name).fit(X, y).score(queries, truth)
    assert accuracy < 0.6 if name in ("constant", "white_noise") else accuracy > 0.8


@pytest.mark.parametrize(
    "kernel",
    [None, "K3", kernels.Matern(3, 1.5, [1.0, 2.0, 3.0]) + pm.gp.cov.Linear(3, 0.5, active_dims=[1])],
)
def test_checkpoints_pickles_and_clones_predict_the_same(kernel, tmp_path):
    X, y = blobs()
    X, y = pd.DataFrame(X, columns=["u", "v", "w"]), np.array(["<b>", "$x$", "=1+1"])[y]
    fitted = quick(kernel).fit(X, y)
    fitted.save(tmp_path / "gp")
    restored = db.load(tmp_path / "gp")
    for copy in (restored, pickle.loads(pickle.dumps(fitted)), clone(restored).fit(X, y)):
        np.testing.assert_allclose(copy.predict_proba(X), fitted.predict_proba(X), atol=1e-12)
        np.testing.assert_array_equal(copy.predict(X[["w", "u", "v"]]), fitted.predict(X))
        np.testing.assert_allclose(copy.relevance_, fitted.relevance_)


def test_ones_own_kernel_is_passed_again_on_loading(tmp_path):
    X, y = blobs()
    fitted = quick(OwnKernel(3, ls=2.0)).fit(X, y)
    assert fitted.score(*blobs(1)) > 0.85
    fitted.save(tmp_path / "gp")
    with pytest.raises(db.CheckpointError, match="kernel="):
        db.load(tmp_path / "gp")
    with pytest.raises(db.CheckpointError, match="not the one"):
        db.load(tmp_path / "gp", kernel=OwnKernel(3, ls=5.0))
    restored = db.load(tmp_path / "gp", kernel=OwnKernel(3, ls=2.0))
    np.testing.assert_array_equal(restored.predict_proba(X), fitted.predict_proba(X))


def test_threads_can_share_a_classifier():
    classifier, batches = quick().fit(*blobs()), [blobs(seed, 30 + seed)[0] for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for batch, result in zip(batches, pool.map(classifier.predict_proba, batches), strict=True):
            np.testing.assert_allclose(result, classifier.predict_proba(batch))


@pytest.mark.parametrize(
    ("a", "query", "winner"), [([0, 0], 0, "a"), ([0, 1], 30, "b"), ([0, 1], 1e300, "b")]
)
def test_four_rows_and_far_queries(a, query, winner):
    classifier = db.GPClassifier(random_state=0).fit(np.array([*a, 5, 6])[:, None], ["a", "a", "b", "b"])
    assert classifier.predict_proba([[query]])[0, "ab".index(winner)] > 0.6


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_units_do_not_matter(scale, offset):
    X, y = blobs()
    expected = quick().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(
        quick().fit(X * scale + offset, y).predict_proba(X * scale + offset), expected, atol=1e-4
    )


def test_a_stationary_kernel_as_given_ignores_an_offset():
    X, y = blobs()
    classifier = quick(9.0 * kernels.SquaredExponential(3, 2.0), learn_kernel=False, standardize=False)
    expected = classifier.fit(X, y).predict_proba(X)
    np.testing.assert_allclose(classifier.fit(X + 1e9, y).predict_proba(X + 1e9), expected, atol=1e-4)


def test_unstandardised_features_may_be_huge():
    (X, y), (queries, truth) = blobs(), blobs(1)
    classifier = quick(standardize=False).fit(1e9 * X, y)
    assert classifier.score(1e9 * queries, truth) > 0.9
    assert np.isfinite(classifier.predict_proba(1e200 * queries)).all()


def test_score_skips_rows_without_a_label():
    classifier, queries = quick().fit(*blobs()), 3 * np.eye(3)
    assert classifier.score(queries, [0, None, "new"]) == 0.5
    assert classifier.score(queries, [0, None, 1], sample_weight=[3, 9, 1]) == 0.75
    with pytest.raises(ValueError, match="no labelled rows"):
        classifier.score(queries, [None] * 3)


def test_one_wild_row_does_no_harm():
    X, y = blobs()
    X[0] = 1e6
    assert quick().fit(X, y).score(*blobs(1)) > 0.85


def test_a_missing_value_is_filled_from_its_twin():
    X, y = blobs(n_rows=90)
    classifier = quick().fit(np.hstack([X, X]), y)
    queries = np.tile(blobs(1)[0], 2)
    gappy = np.where(np.arange(6) < 3, np.nan, queries)
    assert distance(classifier.predict_proba(gappy), classifier.predict_proba(queries)) < 0.02


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 999),
    st.integers(2, 12),
    st.sampled_from([1, 3, 30]),
    st.sampled_from([0, 0.3, 1]),
    st.booleans(),
)
def test_awkward_tables_give_probabilities(seed, n_rows, n_features, gaps, one_vs_rest):
    """Ties, constant and repeated columns, more features than rows, gaps, and classes of one row."""
    rng = np.random.default_rng(seed)
    X = rng.integers(2, size=(n_rows, n_features)).astype(float)
    X[rng.random(X.shape) < gaps] = np.nan
    y = np.r_[0, 1, rng.integers(4, size=n_rows - 2)]
    classifier = quick(inference="auto", multi_class="one_vs_rest" if one_vs_rest else "softmax").fit(X, y)
    probabilities = classifier.predict_proba(np.vstack([X, rng.normal(size=(2, n_features))]))
    assert (probabilities > 0).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (classifier.relevance_ >= 0).all()
    assert classifier.predict_proba(X[:0]).shape == (0, len(set(y)))


@pytest.mark.parametrize("labels", [[-1, 0, 1], [True, False, False], ["x", "y", "z"], [1.0, 2.0, np.nan]])
def test_labels_come_back_as_given(labels):
    X, codes = blobs()
    y = pd.Series(labels, dtype="category" if labels[0] == "x" else None)[codes]
    classifier = quick().fit(X, y)
    assert classifier.classes_.tolist() == sorted(y.dropna().unique())
    assert (classifier.predict(X) == y.to_numpy())[y.notna()].mean() > 0.9


@pytest.mark.parametrize(
    ("options", "X", "y", "message"),
    [
        ({}, [[0.0], [np.inf]], [0, 1], "infinity"),
        ({}, [[0.0], [1.0]], [1, 1], "one class"),
        ({}, np.zeros((250_001, 1)), np.arange(250_001) % 2, "limit of 250,000"),
        ({}, np.zeros((202, 1)), np.arange(202) // 2, "limit of 100"),
        ({"inference": "nuts"}, np.zeros((1001, 1)), np.arange(1001) % 2, "limit of 1,000"),
        ({"n_inducing": 5000}, np.zeros((10**5, 1)), np.arange(10**5) % 2, "several GB"),
        ({"inference": "exact"}, [[0.0], [1.0]], [0, 1], "'auto', 'laplace', 'nuts'"),
        ({"n_inducing": 0}, [[0.0], [1.0]], [0, 1], "n_inducing"),
        ({"n_inducing": True}, [[0.0], [1.0]], [0, 1], "n_inducing"),
        ({"nuts_options": {"draws": 5}}, [[0.0], [1.0]], [0, 1], "no effect"),
        ({"inference": "nuts", "multi_class": "one_vs_rest"}, [[0.0], [1.0]], [0, 1], "softmax"),
        ({"kernel": kernels.Linear(2)}, [[0.0], [1.0]], [0, 1], "input_dim=2"),
    ],
)
def test_a_refused_fit_names_the_cause_and_changes_nothing(options, X, y, message):
    classifier, queries = quick().fit(*blobs()), blobs(1)[0]
    before = classifier.predict_proba(queries)
    with pytest.raises(ValueError, match=message):
        classifier.set_params(**options).fit(X, y)
    np.testing.assert_array_equal(classifier.predict_proba(queries), before)
