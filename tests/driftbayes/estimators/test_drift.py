"""DriftClassifier on whole streams."""

import numba
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import driftbayes as db

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")

PINNED = {
    "covariance": "diagonal",
    "components": 1,
    "tail_df": np.inf,
    "mean_drift": 0.2,
    "velocity_drift": 0,
    "variance_drift": 0.05,
    "share_drift": 0,
    "common_drift": 0,
}


def follow(stream, **options):
    classifier = db.DriftClassifier(random_state=0, **options).fit(stream.X[0], stream.y[0])
    errors = [
        np.mean(classifier.update(X).argmax(axis=1) != y)
        for X, y in zip(stream.X[1:], stream.y[1:], strict=True)
    ]
    return classifier, np.array(errors)


def blobs(rng, centres, rows=200):
    y = np.arange(rows) % len(centres)
    return np.asarray(centres, dtype=float)[y] + rng.normal(size=(rows, len(centres[0]))), y


@pytest.mark.parametrize("name", db.simulate.SCENARIOS)
@pytest.mark.parametrize("rows", [150, 600])
def test_it_stays_near_the_oracle(name, rows):
    stream = db.simulate.scenario(name, rows=rows, random_seed=100)
    assert follow(stream)[1].mean() < stream.oracle_error()[1:].mean() + 0.005


def test_without_velocity_crossing_classes_swap_and_it_warns():
    stream = db.simulate.scenario("crossing", random_seed=1)
    with pytest.warns(db.DriftWarning, match="swap"):
        classifier, errors = follow(stream, **PINNED)
    assert errors[-1] > 0.99
    assert classifier.health_["may_swap"].loc[[5, 30, 55]].tolist() == [False, True, False]

    rows = classifier.query(stream.X[-1], 4)
    classifier.add_labels(stream.y[-1][rows], rows=rows)
    assert classifier.score(stream.X[-1], stream.y[-1]) > 0.99


def test_one_wrong_label_does_not_swap_the_tracks():
    rng = np.random.default_rng(2)
    classifier = db.DriftClassifier(random_state=0).fit(*blobs(rng, [[-4, 0], [4, 0]]))
    X, y = blobs(rng, [[-4, 0], [4, 0]])
    assert classifier.partial_fit(X).add_labels([1], rows=[0]).score(X, y) > 0.99


def test_labels_find_a_class_that_has_leapt_away():
    rng = np.random.default_rng(3)
    classifier = db.DriftClassifier(random_state=0).fit(*blobs(rng, [[-4, 0], [4, 0]]))
    for step in range(5):
        X, y = blobs(rng, [[-4, 0], [-25, 20]])
        classifier.partial_fit(X, np.where(np.arange(200) < 10, y, np.nan) if step == 1 else None)
    assert classifier.score(X, y) > 0.99


def test_a_small_new_class_is_flagged_and_queried_before_an_old_one_hides_it():
    rng = np.random.default_rng(15)
    classifier = db.DriftClassifier(random_state=0).fit(*blobs(rng, [[-2, 0], [2, 0]]))
    X, y = blobs(rng, [[-2, 0], [2, 0]], rows=300)
    X[:36], y[:36] = rng.normal([0, 8], 1, size=(36, 2)), 2
    with pytest.warns(db.DriftWarning, match="fit no class"):
        classifier.partial_fit(X)
    assert classifier.novelty(X)[:36].min() > classifier.novelty(X)[36:].max()
    rows = classifier.query(X, 4)
    assert classifier.add_labels(y[rows], rows=rows).score(X, y) > 0.96


def two_classes(rng, share=0.5):
    y = (rng.random(100) < share).astype(int)
    return rng.normal(size=(100, 2)) + np.outer(y, [4, 0]), y


def stuck(rng, step):
    X, y = two_classes(rng)
    return X * [1, not 2 < step < 20], y


def flagged(rng, step):
    X, y = two_classes(rng)
    return np.column_stack([X, np.arange(100) < (3 if step < 10 else 40)]), y


def counts(rng, step):
    y = rng.integers(2, size=200)
    return rng.poisson(np.where(y[:, None], [3, 0.3, 2, 0.1], [0.5, 2, 0.4, 0.1])), y


HARD_STILL_STREAMS = {
    "absent": lambda rng, step: two_classes(rng, 0 if 3 < step < 24 else 0.5),
    "alternating": lambda rng, step: two_classes(rng, step % 2 if step else 0.5),
    "stuck": stuck,
    "flagged": flagged,
    "counts": counts,
}


@pytest.mark.parametrize("name", HARD_STILL_STREAMS)
@pytest.mark.parametrize("seed", [16, 17, 18])
def test_absent_classes_and_tied_values_do_no_harm(name, seed):
    rng = np.random.default_rng(seed)
    first, *later = [HARD_STILL_STREAMS[name](rng, step) for step in range(34)]
    classifier, static = (
        db.DriftClassifier(random_state=0).fit(*first),
        LinearDiscriminantAnalysis().fit(*first),
    )
    gain = [np.mean(classifier.update(X).argmax(axis=1) == y) - static.score(X, y) for X, y in later]
    assert np.mean(gain[-8:]) > -0.03


def test_the_rigid_committee_can_stand_still_and_labels_repair_it():
    rng = np.random.default_rng(19)
    X, y = two_classes(rng)
    classifier = db.DriftClassifier(cautious=True, mean_drift=0, random_state=0).fit(X, y)
    before = classifier.predict_proba(X)
    np.testing.assert_allclose(classifier.partial_fit(X + 1).predict_proba(X), before)
    rows = classifier.partial_fit(X).query(X, 8)
    assert classifier.add_labels(1 - y[rows], rows=rows).score(X, 1 - y) > 0.9


def test_a_faulty_batch_is_flagged_and_does_no_lasting_harm():
    rng = np.random.default_rng(4)
    centres = [[-3, 0], [3, 0]]
    classifier = db.DriftClassifier(random_state=0).fit(*blobs(rng, centres))
    classifier.partial_fit(blobs(rng, centres)[0])
    with pytest.warns(db.DriftWarning, match="fit no class"):
        classifier.partial_fit(rng.uniform(-100, 100, size=(200, 2)))
    X, y = blobs(rng, centres)
    assert np.mean(classifier.update(X).argmax(axis=1) == y) > 0.98
    assert classifier.health_["holding"].tolist() == [False, False, True, False]


def test_classes_that_are_not_clusters_are_moved_only_together():
    def draw(rng, shift):
        X = rng.normal(size=(400, 2)) + np.where(rng.random((400, 1)) < 0.5, [0, -3], [0, 3])
        return X + shift, (X[:, 0] + rng.normal(size=400) > 0).astype(int)

    def skew(X):
        return np.column_stack([X[:, 0], X[:, 1] + 0.15 * X[:, 1] ** 2])

    rng = np.random.default_rng(5)
    X, y = draw(rng, [0, 0])
    with pytest.warns(db.DriftWarning, match="not separate clusters"):
        classifier = db.DriftClassifier(random_state=0).fit(skew(X), y)
    accuracy = []
    for step in range(1, 100):
        X, y = draw(rng, [0.05 * step, 0])
        accuracy.append(np.mean(classifier.update(skew(X)).argmax(axis=1) == y))
    assert np.mean(accuracy[-30:]) > 0.73  # the best possible is 0.75


def test_novelty_is_a_calibrated_tail_probability():
    rng = np.random.default_rng(6)
    classifier = db.DriftClassifier(random_state=0, **PINNED).fit(*blobs(rng, [[-9, 0], [9, 0]], rows=4000))
    assert stats.kstest(10 ** -classifier.novelty(blobs(rng, [[-9, 0], [9, 0]])[0]), "uniform").pvalue > 0.001
    far = classifier.novelty([[9, 6], [9, 60], [9, 6000]])
    assert np.isfinite(far).all()
    assert 5 < far[0] < far[1] < far[2]


def test_pins_hold_and_are_the_arguments_of_the_model():
    stream = db.simulate.rotating(steps=6, rotation=0.3, random_seed=7)
    classifier, _ = follow(stream, **PINNED)
    assert classifier.hypotheses_.to_dict("records") == [PINNED | {"weight": 1, "components": (1, 1)}]
    assert [variable.name for variable in classifier.to_pymc(stream.batches()).free_RVs] == [
        "shift",
        "log_variance_change_step",
    ]
    partly = follow(stream, components=[2, 1], velocity_drift=0.05)[0].hypotheses_
    assert len(partly) > 1
    assert set(partly["components"]) == {(2, 1)}
    assert set(partly["velocity_drift"]) == {0.05}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": [1, 2, 3]}, "each of the 2 classes"),
        ({"features": ["z"]}, "names or positions"),
        ({"covariance": "tied"}, "pooled"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        db.DriftClassifier(**options).fit(*blobs(np.random.default_rng(8), [[0, 0], [3, 3]]))


def test_threads_do_not_change_the_result(monkeypatch):
    rng = np.random.default_rng(9)
    batches, results = [blobs(rng, [np.zeros(14), np.ones(14)], rows=1500) for _ in range(3)], []
    for threads in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        classifier = db.DriftClassifier(random_state=0).fit(*batches[0])
        results.append([classifier.update(X) for X, _ in batches[1:]])
    np.testing.assert_array_equal(*results)


def test_a_wide_stream_tracks_the_useful_columns_and_finds_more_without_labels(tmp_path):
    rng = np.random.default_rng(10)

    def draw(angle):
        centre = np.zeros(300)
        centre[[17, 200]] = 2 * np.cos(angle), 2 * np.sin(angle)
        X, y = blobs(rng, [centre, -centre])
        return pd.DataFrame(X).add_prefix("g"), y

    classifier = db.DriftClassifier(random_state=0).fit(*draw(0))
    assert "g17" in classifier.tracked_features_
    assert "g200" not in classifier.tracked_features_
    for angle in np.linspace(0.1, np.pi, 25):
        X, y = draw(angle)
        classifier.partial_fit(X)
    assert {"g17", "g200"} <= set(classifier.tracked_features_)
    assert len(classifier.tracked_features_) < 8
    assert classifier.score(X, y) > 0.94
    classifier.save(tmp_path / "wide")
    np.testing.assert_array_equal(db.load(tmp_path / "wide").update(X), classifier.update(X))


@pytest.mark.slow
def test_labels_revise_the_choice_of_columns():
    rng = np.random.default_rng(11)
    first, later = np.zeros((2, 2, 150))
    first[:, 3] = later[:, 40] = -2, 2
    classifier = db.DriftClassifier(random_state=0).fit(*blobs(rng, first, rows=100))
    for _ in range(25):
        classifier.partial_fit(*blobs(rng, later, rows=100))
    assert 40 in classifier.tracked_features_
    assert 3 not in classifier.tracked_features_
    assert classifier.score(*blobs(rng, later)) > 0.94


def test_a_column_that_was_constant_is_tracked_once_it_matters():
    rng = np.random.default_rng(12)
    X, y = blobs(rng, [[-2, 0], [2, 0]])
    classifier = db.DriftClassifier(random_state=0).fit(X * [1, 0], y)
    assert classifier.tracked_features_.tolist() == [0]
    assert classifier.partial_fit(blobs(rng, [[-2, -3], [2, 3]])[0]).tracked_features_.tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("pins", [PINNED | {"mean_drift": 0.1}, {}], ids=["pinned", "default"])
def test_intervals_cover_the_truth_on_draws_from_the_model(pins):
    template = db.simulate.rotating(steps=15, random_seed=13).batches()
    model = db.models.drifting_gaussians(template, mean_drift=0.1, variance_drift=0.05)
    covered = []
    for stream in db.simulate.from_model(model, draws=30, random_seed=0):
        filtered = follow(stream, **pins)[0].to_datatree(draws=1)["filtered"]
        covered.append(
            [
                (np.abs(filtered[name] - stream.truth[name]) < 1.645 * filtered[f"{name}_sd"]).mean()
                for name in ("mean", "log_variance")
            ]
        )
    assert (np.abs(np.mean(covered, axis=0) - 0.9) < 3 * stats.sem(covered)).all()


@pytest.mark.slow
def test_the_fast_update_agrees_with_the_general_filter_and_nuts_on_its_own_model():
    stream = db.simulate.rotating(steps=3, rows_per_class=30, rotation=0.2, random_seed=20)
    classifier = follow(stream, cautious=False, **PINNED)[0]
    fast, model = classifier.to_datatree()["filtered"].isel(time=-1), classifier.to_pymc(stream.batches())
    filtered = db.ParticleFilter(model, particles=4000, random_seed=0).run(replicates=2)
    for tree in filtered, db.sample_reference(model, draws=600, tune=300, chains=2, random_seed=0):
        for name in "mean", "log_variance":
            draws = tree["posterior"][name].isel(time=-1)
            centre, sd = draws.mean(["chain", "draw"]), draws.std(["chain", "draw"])
            # The approximation's own allowance, plus three Monte Carlo errors at an ESS of 400.
            assert (np.abs(fast[name] - centre) / sd < 0.25 + 3 / 400**0.5).all()
            assert (np.abs(fast[f"{name}_sd"] / sd - 1) < 0.1 + 3 / 800**0.5).all()


def test_plots_show_each_class_with_its_name_as_text():
    stream = db.simulate.rotating(steps=4, rotation=0.1, random_seed=14)
    classifier = (
        db.DriftClassifier().fit(stream.X[0], np.array(["$x^{$", "_b"])[stream.y[0]]).partial_fit(stream.X[1])
    )
    tracks, health = db.plots.plot_tracks(classifier, stream.truth), db.plots.plot_health(classifier)
    tracks.canvas.draw()
    assert [text.get_text().strip() for text in tracks.legends[0].get_texts()] == [r"\$x^{\$", "_b", "truth"]
    np.testing.assert_array_equal(health.axes[0].lines[0].get_ydata(), classifier.health_["confidence"])
