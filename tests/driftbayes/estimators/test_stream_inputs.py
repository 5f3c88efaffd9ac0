"""Awkward inputs, and the right answer to each, for every streaming classifier."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import driftbayes as db

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")

GENERATIVE = ["DriftClassifier", "KalmanParticleClassifier"]
ALL = [*GENERATIVE, "DriftGPClassifier"]
CENTRES = np.array([[-3.0, 0.0], [3.0, 0.0], [0.0, 7.0]])


@pytest.fixture(params=ALL)
def new(request):
    return getattr(db, request.param)(random_state=0)


@pytest.fixture(params=GENERATIVE)
def generative(request):
    return getattr(db, request.param)(random_state=0)


def batch(rng, classes=(0, 1), rows=60):
    y = rng.permutation(np.resize(classes, rows))
    return CENTRES[y] + rng.normal(size=(rows, 2)), y


def valid(probabilities):
    return np.isfinite(probabilities).all() and np.allclose(probabilities.sum(axis=1), 1)


@pytest.mark.slow
def test_scikit_learn_accepts_it(new):
    check_estimator(new, on_skip=None)


def test_it_works_in_a_pipeline_and_clones_unfitted(new):
    X, y = batch(np.random.default_rng(0))
    assert make_pipeline(StandardScaler(), new).fit(X, y).score(X, y) > 0.95
    with pytest.raises(NotFittedError):
        clone(new).predict(X)


def test_update_is_partial_fit_then_predict_proba(new):
    rng = np.random.default_rng(1)
    first, (X, _) = batch(rng), batch(rng)
    other = clone(new).fit(*first)
    other.predict_proba(X)  # changes nothing
    np.testing.assert_allclose(
        new.fit(*first).update(X), other.partial_fit(X).predict_proba(X, steps_ahead=0)
    )


def test_a_missing_feature_is_skipped(generative):
    rng = np.random.default_rng(2)
    X, y = batch(rng, rows=400)
    X[::7, 1] = np.nan
    generative.fit(X, y)
    X, y = batch(rng, rows=400)
    X[::3, 1], X[0] = np.nan, np.nan
    probabilities = generative.update(X)
    assert valid(probabilities)
    assert np.mean(probabilities.argmax(axis=1) == y) > 0.98
    np.testing.assert_allclose(probabilities[0], 0.5, atol=0.02)  # a row with no values has the prior


def test_missing_values_give_valid_probabilities(new):
    rng = np.random.default_rng(3)
    (X, y), (later, truth) = batch(rng), batch(rng)
    X[::5, 1] = later[::4, 1] = np.nan
    assert np.mean(new.fit(X, y).update(later).argmax(axis=1) == truth) > 0.9


@pytest.mark.parametrize("wild", [1e6, -1e300])
@pytest.mark.parametrize("step", [0, 1])
def test_a_wild_row_does_not_move_the_default_classifier(wild, step):
    rng = np.random.default_rng(4)
    batches = [batch(rng, rows=200) for _ in range(4)]
    batches[step][0][0] = wild
    classifier = db.DriftClassifier(random_state=0).fit(*batches[0])
    for X, _ in batches[1:]:
        assert valid(classifier.update(X))
    filtered = classifier.to_datatree()["filtered"]
    assert np.abs(filtered["mean"] - CENTRES[:2]).max() < 0.4  # four standard errors
    assert np.abs(filtered["log_variance"][-1]).max() < 0.5


def test_a_wild_row_makes_the_particle_filter_say_that_it_collapsed():
    rng = np.random.default_rng(5)
    classifier = db.KalmanParticleClassifier(random_state=0).fit(*batch(rng))
    X, _ = batch(rng)
    X[0] = 1e6
    with pytest.warns(db.DriftWarning, match="collapsed"):
        assert valid(classifier.update(X))


def test_a_class_with_no_spread(new):
    probabilities = new.fit([[0.0], [0.0], [5.0], [6.0]], list("aabb")).predict_proba([[0.0]])
    assert valid(probabilities)
    assert probabilities[0, 0] > 0.5


def test_a_far_query_goes_to_the_nearer_class(new):
    probabilities = new.fit([[0.0], [1.0], [5.0], [6.0]], list("aabb")).predict_proba([[30.0]])
    assert probabilities[0, 1] > 0.55


@pytest.mark.parametrize("kind", ["constant column", "equal columns", "wide", "lone row", "all constant"])
def test_degenerate_tables_fit(new, kind):
    rng = np.random.default_rng(6)
    X, y = batch(rng, rows=12)
    X = {
        "constant column": np.column_stack([X, np.full(12, 0.1)]),
        "equal columns": X[:, [0, 0, 1]],
        "wide": np.column_stack([X, rng.normal(size=(12, 16))]),
        "all constant": np.ones_like(X),
    }.get(kind, X)
    if kind == "lone row":
        X[0], y[0] = CENTRES[2], 2
    probabilities = new.fit(X, y).update(X)
    assert valid(probabilities)
    assert kind == "all constant" or np.mean(probabilities.argmax(axis=1) == y) > 0.9


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e9), (np.array([1e-6, 1e6]), 5)])
def test_units_do_not_matter(new, scale, offset):
    rng = np.random.default_rng(7)
    batches = [batch(rng) for _ in range(4)]

    def run(convert):
        classifier = clone(new).fit(convert(batches[0][0]), batches[0][1])
        return np.vstack([classifier.update(convert(X / 2)) for X, _ in batches[1:]])

    np.testing.assert_allclose(run(lambda X: X * scale + offset), run(lambda X: X), atol=0.01)


def test_empty_and_single_row_batches_advance_time(new):
    rng = np.random.default_rng(8)
    new.fit(*batch(rng))
    assert new.update(np.empty((0, 2)), dt=2.5).shape == new.update([]).shape == (0, 2)
    assert new.update([[3.0, 0.0]]).argmax() == 1
    assert new.health_["time"].tolist() == [0, 2.5, 3.5, 4.5]


def test_an_absent_class_grows_uncertain_and_is_found_again(generative):
    rng = np.random.default_rng(9)
    generative.fit(*batch(rng, rows=200))
    for _ in range(3):
        generative.partial_fit(batch(rng, rows=200)[0])
    for _ in range(20):
        X, _ = batch(rng, classes=(0,), rows=200)
        assert np.mean(generative.update(X).argmax(axis=1) == 0) > 0.95
    sd = generative.to_datatree()["filtered"]["mean_sd"].sel({"class": 1, "feature": 0})
    assert sd[-1] > sd[3]
    for _ in range(2):
        X, y = batch(rng, rows=200)
        probabilities = generative.update(X)
    assert np.mean(probabilities.argmax(axis=1) == y) > 0.97


def test_a_new_label_becomes_a_new_class(new):
    rng = np.random.default_rng(10)
    names = np.array(["m", "z", "a"], dtype=object)
    X, y = batch(rng)
    new.fit(X, names[y])
    X, y = batch(rng, classes=(0, 1, 2), rows=90)
    new.partial_fit(X, np.where(np.arange(90) < 45, names[y], None))
    assert new.classes_.tolist() == ["m", "z", "a"]
    X, y = batch(rng, classes=(0, 1, 2), rows=90)
    assert new.score(X, names[y]) > 0.95
    assert new.to_datatree()["filtered"]["share"].sel({"class": "a"}).isnull().values.tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("kind", ALL)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(step=st.integers(1, 8), seed=st.integers(0, 100))
@pytest.mark.filterwarnings("ignore:The recursion limit")  # PyTensor raises it on import
def test_late_labels_give_the_same_result_as_prompt_ones(kind, step, seed):
    rng = np.random.default_rng(seed)
    batches = [batch(rng, classes=(0, 1, 2) if index else (0, 1)) for index in range(9)]
    prompt, late = (getattr(db, kind)(random_state=0).fit(*batches[0]) for _ in range(2))
    for index, (X, y) in enumerate(batches[1:], start=1):
        prompt.partial_fit(X, y if index == step else None)
        late.partial_fit(X)
    late.add_labels(batches[step][1], step=step)
    np.testing.assert_array_equal(late.predict_proba(X), prompt.predict_proba(X))
    pd.testing.assert_frame_equal(late.health_, prompt.health_)


def test_labels_past_the_window_are_refused(new):
    rng = np.random.default_rng(11)
    new.set_params(label_window=2).fit(*batch(rng))
    for _ in range(5):
        X, y = batch(rng)
        new.partial_fit(X)
    assert new.add_labels(y[:2], step=3, rows=[0, 1]).health_["labelled"].tolist() == [60, 0, 0, 2, 0, 0]
    for step in (2, 6):
        with pytest.raises(ValueError, match="steps 3 to 5"):
            new.add_labels(y, step=step)
    with pytest.raises(ValueError, match="positions in the batch"):
        new.add_labels([0], rows=[60])


@pytest.mark.parametrize(
    "names", [["no", "yes"], [False, True], [-1, 1], pd.Categorical(["b", "c"], categories=["a", "b", "c"])]
)
def test_labels_come_back_as_given(new, names):
    X, y = batch(np.random.default_rng(12))
    predicted = new.fit(X, pd.Series(names).iloc[y]).predict(CENTRES[:2]).tolist()
    assert [(label, type(label)) for label in predicted] == [(label, type(label)) for label in list(names)]


@pytest.mark.parametrize("blank", [None, np.nan, pd.NA, "", " "])
def test_a_blank_is_never_a_class(new, blank):
    rng = np.random.default_rng(13)
    X, y = batch(rng)
    new.fit(X, [blank, *y[1:].tolist()]).partial_fit(X, [blank, *y[1:].astype(float)])
    assert new.classes_.tolist() == [0, 1]
    assert new.classes_.dtype.kind == "i"
    assert new.health_["labelled"].tolist() == [59, 59]


def test_columns_are_matched_by_name(new):
    X, y = batch(np.random.default_rng(14))
    frame = pd.DataFrame(X, columns=["a", "b"])
    new.fit(frame, y)
    np.testing.assert_array_equal(new.predict_proba(frame[["b", "a"]]), new.predict_proba(frame))
    with pytest.raises(ValueError, match="- c"):
        new.predict_proba(frame.rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match="Column 'b' is not numeric"):
        new.update(frame.assign(b="oops"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda classifier, X, y: classifier.update(X * np.inf), "infinity"),
        (lambda classifier, X, y: classifier.update(X[:, :1]), "expecting 2 features"),
        (lambda classifier, X, y: classifier.update(X, y[:5]), "one label for each of 60 rows"),
        (lambda classifier, X, y: classifier.update(X, y + 0.5), "continuous"),
        (lambda classifier, X, y: classifier.update(X, dt=0), "positive"),
        (lambda classifier, X, y: classifier.predict(X, steps_ahead=-1), "steps_ahead"),
        (lambda classifier, X, y: classifier.fit(X[:, :1], 0 * y), "only one class"),
        (lambda classifier, X, y: classifier.fit(X, [None] * 60), "no labelled rows"),
        (
            lambda classifier, X, y: classifier.update(np.tile(X, (4, 1)), np.arange(240)),
            "classes is past the limit",
        ),
    ],
)
def test_bad_input_is_named_and_changes_nothing(new, call, message):
    X, y = batch(np.random.default_rng(15))
    before = pickle.dumps(new.fit(X, y))
    with pytest.raises(ValueError, match=message):
        call(new, X, y)
    assert pickle.dumps(new) == before


def test_the_callers_array_may_be_reused(new):
    rng = np.random.default_rng(16)
    first, (X, y) = batch(rng), batch(rng)
    expected = clone(new).fit(*first).partial_fit(X, y).predict_proba(CENTRES)
    new.fit(*first).partial_fit(X)
    X[:] = 0
    np.testing.assert_array_equal(new.add_labels(y).predict_proba(CENTRES), expected)


def test_memory_is_flat(new):
    rng = np.random.default_rng(17)
    new.set_params(history=5, label_window=3).fit(*batch(rng))
    sizes = [len(pickle.dumps(new.partial_fit(*batch(rng)))) for _ in range(60)]
    assert max(sizes[40:]) < 1.2 * max(sizes[:20])
    assert new.health_.index.tolist() == [56, 57, 58, 59, 60]


@pytest.mark.slow
def test_a_new_process_resumes_from_a_pickle_or_a_checkpoint(new, tmp_path):
    rng = np.random.default_rng(18)
    new.fit(*batch(rng)).partial_fit(batch(rng)[0]).save(tmp_path / "saved")
    X, y = batch(rng)
    (tmp_path / "pickled").write_bytes(pickle.dumps((new, X, y)))
    script = (
        "import pickle, numpy, driftbayes; first, X, y = pickle.load(open('pickled', 'rb'));"
        "numpy.save('out', [c.add_labels(y).update(X) for c in (first, driftbayes.load('saved'))])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), [new.add_labels(y).update(X)] * 2)


def test_query_takes_rows_from_each_class_in_turn(new):
    rng = np.random.default_rng(19)
    new.fit(*batch(rng))
    X, _ = batch(rng)
    predicted = new.update(X).argmax(axis=1)
    rows = new.query(X, 6)
    assert len(set(rows)) == 6
    assert np.bincount(predicted[rows]).tolist() == [3, 3]
    assert sorted(new.query(X, 100)) == list(range(60))
    assert not set(rows) & set(new.add_labels(new.predict(X)[rows], rows=rows).query(X, 6))


def test_declared_classes_are_sorted_with_the_rest(new):
    X, y = batch(np.random.default_rng(30), classes=(1, 2))
    assert new.partial_fit(X, y, classes=[0, 1, 2]).classes_.tolist() == [0, 1, 2]
    assert np.mean(new.predict_proba(X).argmax(axis=1) == y) > 0.95


@pytest.mark.parametrize("label", [-1, "1"])
def test_a_new_class_that_looks_like_a_slip_is_pointed_out(generative, label):
    X, y = batch(np.random.default_rng(31))
    with pytest.warns(db.DriftWarning, match="starts a new class"):
        generative.fit(X, y).partial_fit(X, [label] * len(X))


def test_score_skips_unlabelled_rows(new):
    new.fit(*batch(np.random.default_rng(32)))
    assert new.score(CENTRES[[0, 1, 1]], [0, 0, None], steps_ahead=0) == 0.5


def test_one_row_a_step_does_not_shrink_the_variances():
    rng = np.random.default_rng(33)
    classifier = db.KalmanParticleClassifier(mean_walk=0.01, particles=200, random_state=0).fit(*batch(rng))
    for step in range(600):
        classifier.partial_fit(*batch(rng, classes=[step % 2], rows=1))
    last = classifier.to_datatree(draws=1)["filtered"].isel(time=-1)
    assert (np.abs(last["log_variance"]) < 3.5 * last["log_variance_sd"]).all()
