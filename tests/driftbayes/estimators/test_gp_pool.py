"""The default's pool of priors, its cross-validated score, and weighted rows."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import rankdata
from sklearn.metrics import balanced_accuracy_score, log_loss

import driftbayes as db
from driftbayes.inference import gp
from driftbayes.inference.gp import pooling
from driftbayes.inference.gp.copies import merge_copies
from driftbayes.models import kernels

SEEDS = range(3)


def spectra(seed, n_rows=460):
    """A faint band that marks the class, under baselines thirty times as large."""
    rng, grid, y = np.random.default_rng(seed), np.linspace(0, 1, 150), np.arange(n_rows) % 3
    baselines = 3 * rng.normal(size=(n_rows, 5)) @ np.cos(np.pi * np.outer(np.arange(5), grid))
    bands = 0.1 * np.exp(-np.square((grid - np.array([[0.2], [0.5], [0.8]])) / 0.03))
    return baselines + bands[y] + 0.03 * rng.normal(size=(n_rows, 150)), y


def weak(seed, n_rows=1080):
    """A thousand features, of which each says a little."""
    y = np.arange(n_rows) % 2
    return np.random.default_rng(seed).normal(size=(n_rows, 1000)) + 0.15 * y[:, None], y


def distance(first, second):
    return np.abs(first - second).sum(axis=1).mean() / 2


@pytest.fixture(scope="module")
def pooled():
    X, y = weak(0, 100)
    table = (
        pd.DataFrame(X[:, :200] + 0.25 * y[:, None])
        .add_prefix("x")
        .assign(site=["u", "v", "w", "x", "y"] * 20)
    )
    fitted = db.GPClassifier(class_weight={1: 1.5}, random_state=0).fit(table[:60], y[:60])
    assert (fitted.members_["weight"] > 0).sum() > 1
    return fitted, table[60:]


@pytest.mark.parametrize("seed", SEEDS)
def test_signal_in_directions_of_small_variance_is_found_and_located(seed):
    X, y = spectra(seed)
    fitted = db.GPClassifier(random_state=seed).fit(X[:60], y[:60])
    assert fitted.members_.index[0] == "whitened"
    assert fitted.score(X[60:], y[60:]) > 0.95
    peaks = np.argsort(-fitted.relevance_)[:10] / 149
    # The bands cover a quarter of the grid, so by chance eight of ten lie in them once in 3,000 times.
    assert np.count_nonzero(np.abs(peaks[:, None] - [0.2, 0.5, 0.8]).min(axis=1) < 0.04) >= 8


@pytest.mark.slow
def test_probabilities_are_calibrated_with_far_more_features_than_rows():
    gaps, gains = [], []
    for seed in SEEDS:
        X, y = weak(seed)
        ours = db.GPClassifier(random_state=seed).fit(X[:80], y[:80]).predict_proba(X[80:])
        plain = db.GPClassifier(ard=False, random_state=seed).fit(X[:80], y[:80]).predict_proba(X[80:])
        gaps.append(ours.max(axis=1).mean() - np.mean(ours.argmax(axis=1) == y[80:]))
        gains.append(log_loss(y[80:], plain) - log_loss(y[80:], ours))
    # Eighty held-out rows fix an accuracy near 0.87 to within 0.04, and so the confidence that is fitted.
    assert abs(np.mean(gaps)) < 3 * 0.04 / np.sqrt(len(gaps))
    assert min(gains) > 0


def test_the_score_is_honest_about_choosing_among_noise_and_the_fit_says_so():
    accuracies, warned = [], 0
    for seed in range(6):
        X, y = np.random.default_rng(seed).normal(size=(40, 600)), np.arange(40) % 2
        with warnings.catch_warnings(record=True, action="always") as caught:
            fitted = db.GPClassifier(inference="laplace", random_state=seed).fit(X, y)
        warned += any(one.category is db.NoSkillWarning for one in caught)
        accuracies.append([fitted.cv_scores_["accuracy"].iloc[0], fitted.members_["accuracy"]["sparse"]])
    # The best of 600 noise features classifies about 75% of the rows that it was chosen on.
    assert np.mean(accuracies, axis=0).max() < 0.5 + 3 * 0.5 / np.sqrt(6 * 40)
    assert warned >= 4  # by chance, about one fit in ten leads by a standard error


@pytest.mark.filterwarnings("ignore::driftbayes.NoSkillWarning")
@pytest.mark.parametrize("kernel", [None, "linear"])
def test_copies_of_a_row_are_not_held_out_from_each_other(kernel):
    X, y = np.random.default_rng(0).normal(size=(230, 200)), np.arange(30) % 2
    fitted = db.GPClassifier(kernel, random_state=0).fit(np.tile(X[:30], (3, 1)), np.tile(y, 3))
    scores = fitted.cv_scores_.iloc[0]
    assert scores["rows"] == 30
    assert scores["accuracy"] < 0.5 + 3 * 0.5 / np.sqrt(30)
    if kernel is None:
        assert fitted.predict_proba(X[30:]).max(axis=1).mean() < 0.65


def test_copies_become_weights_but_rows_that_agree_by_chance_do_not():
    X = np.random.default_rng(0).normal(size=(40, 60))[[*range(40), 0, 0, 1]]
    labels = gp.Labels(np.r_[np.arange(40) % 2, 0, 0, 0], 2, weights=np.full(43, 2.0))
    rows, merged = merge_copies(X, labels)
    assert rows.tolist() == [*range(40), 42]  # the last has another label
    assert merged.weights.tolist() == [6] + [2] * 40
    for chance in X[:, :5], (X > 0).astype(float):
        assert merge_copies(chance, labels)[1] is labels


def test_a_wide_table_of_very_few_rows_is_judged_too():
    X = np.random.default_rng(0).normal(size=(6, 100)).repeat(2, axis=0)  # each row has both labels
    with pytest.warns(db.NoSkillWarning, match="On 12 held-out rows"):
        db.GPClassifier(inference="laplace", random_state=0).fit(X, [0, 1] * 6)


def test_a_single_kernel_is_scored_on_request_and_keeps_the_score(tmp_path):
    X = np.random.default_rng(0).normal(size=(90, 2))
    y = np.hypot(*X.T) > 1.4
    line, curve = (db.GPClassifier(name, random_state=0).fit(X, y) for name in ("linear", "matern52"))
    assert curve.members_["accuracy"].isna().all()
    majority = line.cv_scores_.loc["majority class"]
    assert majority["accuracy"] == pytest.approx(1 - y.mean())
    assert majority["log_loss"] == pytest.approx(log_loss(y, np.full(90, y.mean())), abs=1e-3)
    assert curve.cv_scores_["log_loss"].iloc[0] < 0.5 * line.cv_scores_["log_loss"].iloc[0]
    curve.save(tmp_path / "gp")
    pd.testing.assert_frame_equal(db.load(tmp_path / "gp").members_, curve.members_)


def test_a_pool_survives_saving(pooled, tmp_path):
    fitted, queries = pooled
    fitted.save(tmp_path / "gp")
    for copy in (db.load(tmp_path / "gp"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(copy.predict_proba(queries), fitted.predict_proba(queries))
        np.testing.assert_array_equal(copy.relevance_, fitted.relevance_)
        pd.testing.assert_frame_equal(copy.members_, fitted.members_)
        pd.testing.assert_frame_equal(copy.cv_scores_, fitted.cv_scores_)
        assert copy.get_params() == fitted.get_params()


def test_each_member_is_its_pymc_model(pooled):
    fitted, queries = pooled
    assert fitted.relevance_.shape == (queries.shape[1],)
    assert fitted.members_["weight"].sum() == pytest.approx(1)
    for member in fitted._fit.pool.members:
        model, at = fitted.to_pymc(member.name), member.prior.hyperparameters
        whitened = np.eye(60)[:, :2]
        point = {rv: np.asarray(getattr(at, rv.name, whitened)) for rv in model.free_RVs}
        latent = model["latent"].eval(point, mode="FAST_COMPILE")[:, 0]
        first = model.coords["ordered_row"][0]
        matrix = member.prior.covariance(at, member.prior.inputs(fitted._fit.pool.X))
        np.testing.assert_allclose(
            latent * np.sqrt(matrix[first, first]), matrix[first], atol=1e-4 * matrix.max()
        )
        assert fitted.to_datatree(member.name)["posterior"]["latent"].shape[2:] == (60, 2)
    with pytest.raises(ValueError, match="dense"):
        fitted.to_pymc("absent")


def test_the_fitted_kernel_of_a_projected_member_gives_its_evidence():
    X, y = spectra(0, 45)
    fitted = db.GPClassifier(inference="laplace", random_state=0).fit(X, y)
    assert isinstance(fitted.kernel_, kernels.Projected)
    again = db.GPClassifier(fitted.kernel_, learn_kernel=False, inference="laplace").fit(X, y)
    assert again.log_marginal_likelihood_ == pytest.approx(fitted.log_marginal_likelihood_, abs=1e-4)


@pytest.mark.slow
def test_the_pool_agrees_with_nuts():
    X, y = spectra(1, 136)
    options = {"chains": 2, "draws": 600, "tune": 300}
    reference = db.GPClassifier(inference="nuts", nuts_options=options, random_state=0).fit(X[:36], y[:36])
    fitted = db.GPClassifier(random_state=0).fit(X[:36], y[:36])
    pd.testing.assert_frame_equal(reference.members_, fitted.members_)
    assert reference.to_datatree()["posterior"]["feature"].values[0] == "component 1"
    assert distance(fitted.predict_proba(X[36:]), reference.predict_proba(X[36:])) < 0.03


def test_gaps_in_a_wide_table_are_filled_from_the_other_features():
    X, y = spectra(0, 160)
    X[np.random.default_rng(0).random(X.shape) < 0.01] = np.nan
    assert db.GPClassifier(random_state=0).fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.9


@pytest.mark.parametrize("seed", SEEDS)
def test_the_pool_recovers_the_exponents_that_made_the_labels(seed):
    rng, exponents, shares = np.random.default_rng(seed), np.array([2.0, 0.5]), np.array([0.6, 0.3, 0.1])
    members = log_softmax(rng.normal(size=(2, 4000, 3)), axis=2)
    truth = softmax(np.log(shares) + np.einsum("m,mic->ic", exponents, members - np.log(shares)), axis=1)
    labels = gp.Labels(rng.multinomial(1, truth).argmax(axis=1), 3)
    centred = members - np.log(shares)
    centred -= np.einsum("ic,mic->mi", truth, centred)[..., None]
    errors = np.sqrt(np.diag(np.linalg.inv(np.einsum("ic,mic,nic->mn", truth, centred, centred))))
    assert (np.abs(pooling.fit_exponents(members, labels, shares) - exponents) < 4 * errors).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_components_keep_the_rows_geometry_and_drop_the_rest(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(12, 5 + 20 * seed))
    projection, centred = kernels.Projection.of(X), X - X.mean(axis=0)
    gram = centred @ centred.T
    np.testing.assert_allclose(projection(X) @ projection(X).T, gram / np.diag(gram).mean(), atol=1e-10)
    outside = np.linalg.svd(centred)[2][projection.loadings.shape[1] :]
    np.testing.assert_allclose(projection(X.mean(axis=0) + outside), 0, atol=1e-10)


def overlapping(seed=0, n_rows=30):
    rng, y = np.random.default_rng(seed), np.arange(n_rows) % 3
    return rng.normal(size=(n_rows, 3)) + np.eye(3)[y], y, rng.integers(4, size=n_rows)


@pytest.mark.parametrize("multi_class", ["softmax", "one_vs_rest"])
@pytest.mark.parametrize("inference", ["auto", "laplace"])
def test_a_weight_is_a_repeated_row(inference, multi_class):
    X, y, counts = overlapping()
    options = {
        "inference": inference,
        "multi_class": multi_class,
        "learn_kernel": False,
        "standardize": False,
    }
    weighted, repeated, plain = (
        db.GPClassifier(4.0 * kernels.SquaredExponential(3, 2.0), random_state=0, **options).fit(*data)
        for data in [(X, y, counts), (X.repeat(counts, axis=0), y.repeat(counts)), (X, y)]
    )
    assert weighted.log_marginal_likelihood_ == pytest.approx(repeated.log_marginal_likelihood_, abs=1e-4)
    # A probability has a posterior SD near 0.15, and each fit has at least 500 effective draws.
    expected, error = repeated.predict_proba(X), 0.15 * np.sqrt(2 / 500)
    assert (
        distance(weighted.predict_proba(X), expected) < 2 * error < distance(plain.predict_proba(X), expected)
    )


@pytest.mark.parametrize("n_inducing", [None, 8])
def test_weights_give_the_evidence_and_gradient_of_repeated_rows(n_inducing):
    X, y, counts = overlapping()
    form = kernels.KernelForm.of(None, 3)
    covariance, at = gp.Covariance.of(form), gp.Hyperparameters.as_given(form)
    rows = np.r_[np.arange(30), np.arange(30).repeat(counts)]
    weighted = gp.Evidence(covariance, X, gp.Labels(y, 3, weights=counts + 1.0), n_inducing).with_gradient(at)
    repeated = gp.Evidence(covariance, X[rows], gp.Labels(y[rows], 3), n_inducing).with_gradient(at)
    np.testing.assert_allclose(np.hstack(weighted), np.hstack(repeated), atol=1e-4)


def test_weights_enter_the_pymc_likelihood():
    X, y, counts = overlapping(n_rows=9)
    models = [db.models.softmax_gp(X, y, learn_kernel=False, sample_weight=one) for one in (counts, None)]
    whitened = np.random.default_rng(0).normal(size=(9, 3))
    latent = models[0]["latent"].eval({models[0]["whitened"]: whitened}, mode="FAST_COMPILE")
    weighted, plain = (model.compile_logp(mode="FAST_COMPILE")({"whitened": whitened}) for model in models)
    assert weighted - plain == pytest.approx((counts - 1) @ log_softmax(latent, axis=1)[np.arange(9), y])


def test_balanced_classes_move_the_boundary_to_the_middle():
    rng, y = np.random.default_rng(0), np.where(np.arange(200) < 20, "rare", "common")
    X = (rng.normal(size=200) + np.where(y == "rare", 1, -1))[:, None]
    fits = [
        db.GPClassifier("linear", class_weight=one, random_state=0).fit(X, y) for one in (None, "balanced")
    ]
    plain, balanced = (fitted.predict_proba([[0.0]])[0, 1] for fitted in fits)
    assert plain < 0.2
    assert abs(balanced - 0.5) < 0.17  # three standard errors of a logit from 20 rows
    assert fits[1].cv_scores_["accuracy"]["majority class"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_balanced_classes_find_the_rare_one_even_where_the_classes_separate():
    y = np.arange(1400) % 16 == 0
    X = np.random.default_rng(0).normal(size=(1400, 200)) + 0.4 * y[:, None]
    fitted = db.GPClassifier(class_weight="balanced", inference="laplace", random_state=0).fit(
        X[:160], y[:160]
    )
    assert balanced_accuracy_score(y[160:], fitted.predict(X[160:])) > 0.85


def test_a_class_of_no_weight_is_left_out():
    X, y, _ = overlapping(n_rows=18)
    fitted = db.GPClassifier(class_weight={0: 0}, inference="laplace", random_state=0).fit(X, y)
    assert set(fitted.predict(X)) == {1, 2}
    model = fitted.to_pymc()  # NUTS must sample the latent functions that were fitted
    assert model.coords["class"] == (0, 1, 2)
    assert model.rvs_to_values[model["label"]].data.tolist() == y[y != 0].tolist()


def test_weights_that_add_up_to_one_are_questioned():
    X, y, _ = overlapping(n_rows=18)
    with pytest.warns(db.InputWarning, match="18 rows add up to 1,"):
        db.GPClassifier(learn_kernel=False, inference="laplace").fit(X, y, np.full(18, 1 / 18))


@pytest.mark.parametrize(
    ("sample_weight", "class_weight", "message"),
    [
        ([1, 1, 1], None, "each of 4 rows"),
        ([1, -1, 1, 1], None, "not -1"),
        ([1, np.nan, 1, 1], None, "not nan"),
        ([1, 1, 0, 0], None, "only one class"),
        (None, {"c": 2}, "names.*'c'"),
        (None, {"a": -2}, "class_weight.*not -2"),
        (None, "even", "'balanced'"),
    ],
)
def test_bad_weights_are_refused(sample_weight, class_weight, message):
    with pytest.raises(ValueError, match=message):
        db.GPClassifier(class_weight=class_weight).fit([[0], [1], [2], [3]], list("aabb"), sample_weight)


def test_the_kernel_named_linear_has_an_intercept():
    X = np.random.default_rng(0).normal(size=(400, 1))
    assert db.GPClassifier("linear", random_state=0).fit(X[:100], X[:100, 0] > 1).score(X, X[:, 0] > 1) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_ranks_are_the_middle_ranks_and_their_kernel_is_the_same_map(seed):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.lognormal(0, 3, 60), rng.poisson(0.5, 60), np.ones(60)]
    ranks, new = kernels.Ranks.of(X), rng.normal(1, 3, size=(5, 3))
    np.testing.assert_allclose(ranks(X), 12**0.5 * ((rankdata(X, axis=0) - 0.5) / 60 - 0.5), atol=1e-12)
    kernel = kernels.Ranked(kernels.Linear(3), ranks)(new, X).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(
        kernel, kernels.Linear(3)(ranks(new), ranks(X)).eval(mode="FAST_COMPILE"), atol=1e-9
    )


def test_ranks_find_a_threshold_among_the_small_values_of_a_skewed_column(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 3, size=(500, 2))
    y = (X[:, 0] > 0.1) & (X[:, 0] < 1)
    X[rng.random(500) < 0.1, 1] = np.nan
    classifier = db.GPClassifier(random_state=0).fit(X[:160], y[:160])
    assert classifier.members_.index[0] == "ranked"
    assert classifier.score(X[160:], y[160:]) > 0.95
    assert 0 in classifier.to_pymc().coords["feature"]
    classifier.save(tmp_path / "saved")
    np.testing.assert_array_equal(db.load(tmp_path / "saved").predict_proba(X), classifier.predict_proba(X))
