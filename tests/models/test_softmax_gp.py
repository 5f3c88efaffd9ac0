"""The PyMC model's density against the same model written with SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

from driftbayes.inference.gp.covariance import interpret
from driftbayes.models import softmax_gp


def test_density_is_the_stated_model():
    rng = np.random.default_rng(0)
    X = stats.zscore(rng.normal(size=(7, 2)))
    y = np.array([0, 1, 2, 0, 1, 2, 2])
    amplitude, typical, relevance, whitened = 2.0, 0.6, np.array([0.3, 1.4]), rng.normal(size=(7, 3))

    kernel = amplitude**2 * (
        np.exp(-0.5 * cdist(X * relevance, X * relevance, "sqeuclidean")) + 1e-6 * np.eye(7)
    )
    model = softmax_gp(X, y, "squared_exponential")
    order = list(model.coords["ordered_row"])
    latent = np.linalg.cholesky(kernel[np.ix_(order, order)]) @ whitened
    expected = (
        stats.lognorm(1, scale=3).logpdf(amplitude)
        + stats.lognorm(1, scale=2**-0.5).logpdf(typical)
        + stats.halfcauchy(scale=typical).logpdf(relevance).sum()
        + stats.norm.logpdf(whitened).sum()
        + special.log_softmax(latent, axis=1)[np.arange(7), y[order]].sum()
    )
    density = interpret(model.value_vars, [model.logp(jacobian=False)])
    point = np.log(amplitude), np.log(typical), np.log(relevance), whitened
    assert density(*point)[0] == pytest.approx(expected)


def test_dimensions_carry_the_users_names_and_skip_unlabelled_rows():
    X = pd.DataFrame(np.random.default_rng(1).normal(size=(4, 3)), columns=["a", "b", "c"])
    model = softmax_gp(X, ["no", None, "yes", "no"], columns=[0, 2])
    coords = dict(model.coords)
    assert sorted(coords.pop("ordered_row")) == [0, 2, 3]
    assert coords == {
        "row": (0, 2, 3),
        "class": ("no", "yes"),
        "feature": ("a", "c"),
        "parameter": ("NeuralNetwork.variances", "NeuralNetwork.bias_variance"),
    }


@pytest.mark.parametrize(
    ("options", "free"),
    [
        ({"ard": False}, ["amplitude", "typical_relevance", "parameters", "whitened"]),
        ({"learn_kernel": False}, ["whitened"]),
    ],
)
def test_options_remove_hyperparameters(options, free):
    model = softmax_gp([[0.0], [1.0]], [0, 1], **options)
    assert [variable.name for variable in model.free_RVs] == free


@pytest.mark.parametrize(
    ("X", "y", "message"), [([[0.0], [np.nan]], [0, 1], "finite"), ([[0.0], [1.0]], [1, 1], "two classes")]
)
def test_bad_data_is_refused(X, y, message):
    with pytest.raises(ValueError, match=message):
        softmax_gp(X, y)


@pytest.mark.parametrize("columns", [[2], [-1], [0, 0], [], ["a"]])
def test_bad_columns_are_refused(columns):
    with pytest.raises(ValueError, match="positions from 0 to 1"):
        softmax_gp(np.eye(2), [0, 1], columns=columns)
