"""DriftClassifier on streams that are not Gaussian, where it weighs several accounts."""

import pickle

import numpy as np
import pandas as pd
import pytest

import driftbayes as db

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")


def skewed(rng, share=0.5, rows=200, gap=3.0):
    """Two heavy-tailed, skewed classes, apart in the first of three columns."""
    y = (rng.random(rows) < share).astype(int)
    X = rng.standard_t(3, size=(rows, 3)) * 0.7
    X[:, 0] += gap * y
    X[:, 2] = rng.lognormal(0, 0.7, rows)
    return X, y


def weights(classifier):
    return classifier.health_.filter(like="weight_").rename(columns=lambda name: name.removeprefix("weight_"))


@pytest.mark.parametrize("seed", range(3))
def test_erratic_shifts_and_gains_are_undone(seed):
    rng = np.random.default_rng(seed)
    classifier, accuracy = db.DriftClassifier(random_state=seed).fit(*skewed(rng)), []
    for _ in range(6):
        X, y = skewed(rng)
        moved = X * rng.lognormal(0, 0.7, 3) + rng.normal(0, 6, 3)
        accuracy.append(np.mean(classifier.update(moved).argmax(axis=1) == y))
    assert np.mean(accuracy) > 0.9  # with no drift, the best is 0.94
    assert weights(classifier)[["settled", "rescaled", "rescaled_forest"]].iloc[-1].sum() > 0.9
    np.testing.assert_allclose(weights(classifier).sum(axis=1), 1)


@pytest.mark.parametrize("seed", range(3))
def test_new_shares_are_not_taken_for_a_shift(seed):
    rng = np.random.default_rng(seed)
    first, gains = skewed(rng, rows=400, gap=2), []
    classifier, static = (db.DriftClassifier(random_state=seed).fit(*first) for _ in range(2))
    for share in (0.1, 0.9, 0.05, 0.95):
        X, y = skewed(rng, share, rows=400, gap=2)
        gains.append(np.mean(classifier.update(X).argmax(axis=1) == y) - static.score(X, y))
    assert np.mean(gains) > 0.01
    assert weights(classifier)[["shares", "rescaled", "tracker"]].iloc[-1].sum() > 0.8


@pytest.mark.parametrize("seed", range(3))
def test_the_tracker_keeps_its_lead_where_heavy_tailed_classes_turn(seed):
    rng = np.random.default_rng(seed)
    classifier = db.DriftClassifier(components=1, random_state=seed)  # more could mimic the tails
    for step in range(22):
        y = rng.integers(2, size=200 if step else 400)
        angle = 0.15 * step + np.pi * y
        X = 3.5 * np.c_[np.cos(angle), np.sin(angle)] + rng.standard_t(3, size=(len(y), 2))
        answers = classifier.update(X, None if step else y).argmax(axis=1)
    assert np.mean(answers == y) > 0.93
    assert classifier.health_["doubted"].all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("heavy", [False, True])
def test_late_labels_on_queried_rows_find_a_boundary_that_the_rows_cannot_show(seed, heavy):
    rng = np.random.default_rng(seed)

    def draw(column):
        X = rng.choice([-2.0, 2.0], size=(200, 2)) + 0.5 * rng.standard_t(3 if heavy else 300, size=(200, 2))
        return X, (X[:, column] > 0).astype(int)

    classifier, waiting = db.DriftClassifier(random_state=seed).fit(*draw(0)), []
    for step in range(1, 9):
        X, y = draw(1)
        rows = classifier.partial_fit(X).query(X, 10)
        waiting.append({"y": y[rows], "step": step, "rows": rows})
        if step > 2:
            classifier.add_labels(**waiting.pop(0))
    assert classifier.score(*draw(1)) > 0.9


def test_gaussian_streams_build_no_other_account():
    stream = db.simulate.rotating(steps=10, rotation=0.5, random_seed=0)
    classifier = db.DriftClassifier(random_state=0).fit(stream.X[0], stream.y[0])
    for X in stream.X[1:]:
        classifier.partial_fit(X)
    assert weights(classifier)["tracker"].eq(1).all()


@pytest.mark.parametrize(
    ("pins", "barred"),
    [
        ({"mean_drift": 0.0}, ["settled", "rescaled", "rescaled_forest"]),
        ({"variance_drift": 0.0, "covariance": "diagonal"}, ["settled", "rescaled", "rescaled_forest"]),
        ({"share_drift": 0.0, "components": 2}, ["shares", "settled"]),
        ({"cautious": True, "mean_drift": 0.07}, ["tracker", "wandering", "travelling", "settled", "shares"]),
    ],
)
def test_pins_hold_in_a_pool(pins, barred):
    rng = np.random.default_rng(4)
    classifier = db.DriftClassifier(random_state=0, **pins).fit(*skewed(rng))
    classifier.partial_fit(skewed(rng)[0] + 1).partial_fit(*skewed(rng))
    assert classifier.health_["doubted"].all()
    assert not weights(classifier)[barred].any(axis=None)
    for name in pins.keys() - {"cautious"}:
        assert set(classifier.hypotheses_[name]) == {(2, 2) if name == "components" else pins[name]}


@pytest.mark.parametrize("cautious", [None, True])
def test_a_pool_takes_awkward_batches_and_late_labels_exactly(cautious, tmp_path):
    rng = np.random.default_rng(5)
    batches = [skewed(rng, rows=rows) for rows in (200, 0, 1, 2, 80, 80)]
    for X, _ in batches:
        X[rng.random(X.shape) < 0.1] = np.nan
    batches[0][0][0] = batches[4][0][0] = 1e200
    batches[4][0][:, 1], batches[5][0][-15:], batches[5][1][-15:] = np.nan, rng.normal(-12, 1, (15, 3)), 2
    prompt, late = (db.DriftClassifier(cautious=cautious, random_state=0).fit(*batches[0]) for _ in range(2))
    for X, y in batches[1:]:
        prompt.partial_fit(X, y)
        late.partial_fit(X)
    late.save(tmp_path / "saved")
    late = db.load(tmp_path / "saved")
    for step, (_, y) in list(enumerate(batches))[2:]:
        late.add_labels(y, step=step)
    np.testing.assert_array_equal(late.predict_proba(X), prompt.predict_proba(X))
    pd.testing.assert_frame_equal(late.health_, prompt.health_)
    assert late.health_["doubted"].all()
    assert late.score(X, y, steps_ahead=0) > 0.85


def test_a_pool_does_not_depend_on_units():
    def run(scale, offset):
        rng = np.random.default_rng(6)
        X, y = skewed(rng)
        classifier = db.DriftClassifier(random_state=0).fit(X * scale + offset, y)
        return classifier.update((skewed(rng)[0] + 1) * scale + offset)

    np.testing.assert_allclose(run(np.array([1e-9, 1e9, 1]), [0, 0, 1e6]), run(1, 0), atol=1e-3)


def test_a_pool_takes_up_a_column_that_was_constant():
    rng = np.random.default_rng(7)
    X, y = skewed(rng, gap=1)
    classifier = db.DriftClassifier(cautious=True, random_state=0).fit(X * [1, 0, 1], y)
    for labelled in (True, False):
        X, y = skewed(rng, gap=1)
        X[:, 1] += 8 * y
        answers = classifier.update(X, y if labelled else None).argmax(axis=1)
    assert classifier.tracked_features_.tolist() == [0, 1, 2]
    assert np.mean(answers == y) > 0.95


def test_a_pools_memory_is_flat():
    rng = np.random.default_rng(8)
    classifier = db.DriftClassifier(cautious=True, history=2, label_window=0, random_state=0)
    sizes = [len(pickle.dumps(classifier.partial_fit(*skewed(rng, rows=1500)))) for _ in range(6)]
    assert sizes[-1] < 1.05 * sizes[3]


@pytest.mark.parametrize("rows", [1, 2])
def test_tiny_batches_keep_classes_of_two_clusters(rows):
    rng = np.random.default_rng(rows)
    cluster = rng.integers(4, size=2000)
    X, y = rng.normal(size=(2000, 2)) + np.outer(cluster, [0, 5]), cluster % 2
    classifier = db.DriftClassifier(random_state=0).fit(X[:400], y[:400])
    for start in range(400, 1000, rows):
        classifier.partial_fit(X[start : start + rows])
        assert start % 50 or classifier.score(X[1000:], y[1000:]) > 0.95


@pytest.mark.parametrize("kind", ["DriftClassifier", "DriftGPClassifier"])
def test_categories_are_features(kind):
    rng = np.random.default_rng(9)
    table = pd.DataFrame({"site": rng.choice(list("abcde"), 600), "noise": rng.normal(size=600)})
    y = table["site"].isin(["b", "d"])
    classifier = getattr(db, kind)(random_state=0).fit(table[:200], y[:200])
    assert np.mean(classifier.update(table[200:400]).argmax(axis=1) == y[200:400]) > 0.98
    assert classifier.add_labels(y[200:400]).score(table[400:], y[400:]) > 0.98
