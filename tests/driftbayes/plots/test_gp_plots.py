"""The GP's figures show the numbers that they claim to."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import driftbayes as db


@pytest.fixture(scope="module")
def fitted():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=["noise", r"$\oops$", "_b"])
    y = np.where(X.iloc[:, 1] + 0.6 * X.iloc[:, 2] > 0, "_up", r"$\down$")
    return db.GPClassifier(inference="laplace", random_state=0).fit(X, y), X, y


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())  # fails if a name was taken for mathematics


def test_relevance_bars_are_the_kept_features_in_order(fitted, ax):
    db.plots.plot_relevance(fitted[0], ax=ax)
    assert [bar.get_width() for bar in ax.patches] == fitted[0].relevance_[1:].tolist()
    assert ax.get_title() == "2 of 3 features kept"


def test_reliability_points_are_confidence_against_accuracy(ax):
    probabilities = np.repeat([[0.6, 0.4], [0.1, 0.9]], [10, 11], axis=0)
    y = ["a"] * 5 + ["b"] * 13 + ["a"] * 2 + [None]
    db.plots.plot_reliability(y, probabilities, label="$x", ax=ax)
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.6, 0.5], [0.9, 0.8]])


def test_surface_takes_each_class_colour_on_its_side(fitted, ax):
    classifier, X, y = fitted
    db.plots.plot_probability_surface(classifier, X[X.columns[::-1]], y, resolution=11, ax=ax)
    image = ax.collections[0].get_array()
    blue_over_red = image[..., 2] - image[..., 0]
    assert blue_over_red[2, 2] > 0.2
    assert blue_over_red[8, 8] < -0.2
    assert len(ax.get_legend().get_texts()) == 2


def test_bad_arguments_are_refused(fitted, ax):
    classifier, X, y = fitted
    with pytest.raises(ValueError, match="two different"):
        db.plots.plot_probability_surface(classifier, X, features=["noise", "absent"], ax=ax)
    with pytest.raises(ValueError, match="classes_"):
        db.plots.plot_reliability(y, np.ones((80, 3)) / 3, ax=ax)


def test_figures_take_categories_and_columns_named_by_numbers(ax):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=[450, 550])
    X["site"] = ["u", "v", "w"] * 20
    classifier = db.GPClassifier("linear", random_state=0).fit(X, (X[450] > 0) | (X["site"] == "u"))
    db.plots.plot_probability_surface(classifier, X, features=[550, 450], resolution=5, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("550", "450")
    bars = db.plots.plot_relevance(classifier, ax=Figure().subplots())
    assert {label.get_text() for label in bars.get_yticklabels()} == {"450", "site"}
