"""The input layer, through every estimator: categories, masks, names of any type, and doubtful values."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import BaseEstimator

import driftbayes as db
from driftbayes.estimators.columns import Encoding
from driftbayes.estimators.inputs import check_features, check_training_labels, encoding_of

KINDS = {
    "drift": lambda: db.DriftClassifier(random_state=0),
    "kalman": lambda: db.KalmanParticleClassifier(random_state=0),
    "online_gp": lambda: db.DriftGPClassifier(random_state=0),
    "gp": lambda: db.GPClassifier("squared_exponential", inference="laplace", random_state=0),
}


@pytest.fixture(params=KINDS)
def new(request):
    return KINDS[request.param]


class Reader(BaseEstimator):
    def fit(self, X):
        self.matrix = check_features(self, X, first=True)
        return self


def shifted(rows=80, seed=0):
    y = np.arange(rows) % 2
    return np.random.default_rng(seed).normal([10, -10], size=(rows, 2)) + np.outer(y, [4, -4]), y


def winds(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"wind": rng.choice(list("NESW"), rows), ("gust", 1): rng.normal(size=rows)})
    return table, table["wind"].isin(["N", "S"])


def test_categories_are_features_and_survive_saving(new, tmp_path):
    fitted, (queries, truth) = new().fit(*winds(100, 0)), winds(50, 1)
    assert fitted.n_features_in_ == 2
    assert fitted.score(queries, truth) == 1
    fitted.save(tmp_path / "saved")
    reordered = queries.iloc[:, ::-1].astype({"wind": pd.CategoricalDtype(list("WSXNE"))})
    for copy in (db.load(tmp_path / "saved"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(copy.predict_proba(reordered), fitted.predict_proba(queries))


def test_an_unseen_category_is_named_and_counts_as_missing(new):
    fitted, (queries, _) = new().fit(*winds(100, 0)), winds(5, 1)
    with pytest.warns(db.InputWarning, match="'wind'.*'NW'"):
        unseen = fitted.predict_proba(queries.assign(wind="NW"))
    np.testing.assert_array_equal(unseen, fitted.predict_proba(queries.assign(wind=None)))
    assert np.isfinite(unseen).all()


def test_masks_are_missing_values_and_missing_labels(new):
    X, y = shifted()
    lost, hidden = np.arange(160).reshape(80, 2) % 7 == 0, np.arange(80) >= 50
    masked = np.ma.array(np.where(lost, np.inf, X), mask=lost)
    fitted = new().fit(masked, np.ma.array(np.where(hidden, 9, y), mask=hidden))
    plain = new().fit(np.where(lost, np.nan, X), np.where(hidden, None, y))
    assert fitted.classes_.tolist() == [0, 1]
    np.testing.assert_array_equal(
        fitted.predict_proba(masked), plain.predict_proba(np.where(lost, np.nan, X))
    )


@pytest.mark.parametrize(
    "names",
    [
        [450, 550],
        [1, 0],
        [0, 1],
        [450.5, np.float64(550)],
        ["a", 2],
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]),
        pd.to_datetime(["2020-01-01", "2021-01-01"]),
    ],
)
def test_columns_of_any_name_are_matched_by_name(names, tmp_path):
    X, y = shifted()
    table = pd.DataFrame(X, columns=names)
    KINDS["kalman"]().fit(table, y).save(tmp_path / "saved")
    fitted = db.load(tmp_path / "saved")
    np.testing.assert_array_equal(fitted.predict_proba(table.iloc[:, ::-1]), fitted.predict_proba(table))
    assert fitted.score(table, y) > 0.95


def test_other_names_are_refused_by_name():
    reader = Reader().fit(pd.DataFrame([[1.0, 2.0]], columns=[450, 550]))
    with pytest.raises(ValueError, match=r"Missing: 550\. Not seen before: 650\."):
        check_features(reader, pd.DataFrame([[1.0, 2.0]], columns=[450, 650]))


def test_the_matrix_and_its_names():
    table = pd.DataFrame(
        {
            "wind": ["N", " E ", "S", "", None],
            "wet": ["yes", "no", "no", "yes", None],
            "ward": pd.Categorical([3, 1, 2, 3, np.nan]),
            "size": ["1.5", "2", None, "4", "5"],
            "open": [True, False, None, True, True],
        }
    )
    reader = Reader().fit(table)
    assert " ".join(encoding_of(reader).matrix_names) == (
        "wind=E wind=N wind=S wet=yes ward=1 ward=2 ward=3 size open"
    )
    np.testing.assert_array_equal(reader.matrix[1], [1, 0, 0, 0, 1, 0, 0, 2, 0])
    np.testing.assert_array_equal(reader.matrix[4], [np.nan] * 7 + [5, 1])
    np.testing.assert_array_equal(Reader().fit(table.to_numpy()).matrix[:, :4], reader.matrix[:, :4])
    for ward in ([3.0, 1, 2, 3, np.nan], ["3", "1", "2", "3", ""]):
        np.testing.assert_array_equal(check_features(reader, table.assign(ward=ward)), reader.matrix)
    assert check_features(reader, table[:0]).shape == check_features(reader, []).shape == (0, 9)
    with pytest.raises(ValueError, match="open"):
        check_features(reader, table.drop(columns="open"))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["a", "b", "c", "<d>", None]), min_size=1, max_size=12), st.randoms())
def test_a_rows_encoding_does_not_depend_on_its_batch(cells, random):
    table = pd.DataFrame({"text": cells, "number": range(len(cells))})
    reader, rows = Reader().fit(table), random.choices(range(len(cells)), k=3)
    np.testing.assert_array_equal(check_features(reader, table.iloc[rows]), reader.matrix[rows])
    assert Encoding.from_tree(encoding_of(reader).to_tree()) == encoding_of(reader)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"sample {row}" for row in range(30)], "identifier"),
        (["1.5", "2.5", "oops", "3.5"], "not numeric.*oops"),
        (["1,5", "2,5", "1,5"], "not numeric.*1,5"),
        (pd.date_range("2020", periods=3), "times"),
        (pd.Categorical([f"c{row}" for row in range(1001)]), "limit of 1,000"),
        ([[1], [2]], "numbers or text"),
    ],
)
def test_columns_that_are_no_features_are_refused_by_name(cells, message):
    with pytest.raises(ValueError, match=f"'odd'.*{message}"):
        Reader().fit(pd.DataFrame({"odd": cells}))


@pytest.mark.parametrize("label", [-1, "-1", -1.0])
def test_minus_one_among_text_labels_is_named(label):
    with pytest.warns(db.InputWarning, match="-1"):
        check_training_labels(["ok", "bad", label], 3)
    check_training_labels([label, "0", "1"], 3)


@pytest.mark.parametrize(("code", "scale"), [(-9999, 1), (999, 1), (-999.9, 1), (1e30, 1), (-99, 1e4)])
def test_a_repeated_extreme_value_is_named(code, scale):
    X = scale * shifted()[0]
    X[::7, 0], X[1, 0] = code, np.nan
    with pytest.warns(db.InputWarning, match="Column 'u' repeats") as caught:
        Reader().fit(pd.DataFrame(X, columns=["u", "v"]))
    assert f"{code:g}" in str(caught[0].message)


def test_a_code_that_first_appears_in_a_later_batch_is_named():
    X, _ = shifted()
    reader = Reader().fit(X)
    X[:3, 1] = -9999
    with pytest.warns(db.InputWarning, match="-9999"):
        check_features(reader, X)


@pytest.mark.parametrize("seed", range(3))
def test_ordinary_columns_raise_no_alarm(seed):
    rng = np.random.default_rng(seed)
    columns = [
        rng.integers(2, size=300) * 1000,
        rng.poisson(0.3, 300),
        rng.integers(100, size=300),
        np.minimum(rng.lognormal(0, 2, 300), 30),
        np.maximum(rng.standard_cauchy(300), 0),
        np.r_[1e6, rng.normal(size=299)],
    ]
    assert Reader().fit(np.column_stack(columns)).matrix.shape == (300, 6)  # any warning is an error here
