"""The drifting softmax GP is the model that its docstring writes down."""

import numpy as np
import pymc as pm
import pytest
from pytensor.graph.replace import graph_replace
from scipy.linalg import helmert
from scipy.spatial.distance import cdist
from scipy.special import softmax

import driftbayes as db
from driftbayes.models import drifting_softmax_gp

BATCHES = [
    ([[0.0], [1.0], [2.0]], ["a", "b", "c"]),
    (np.empty((0, 1)), None, 2.0),
    ([[0.3], [1.4]], ["b", None], 0.25),
]


def evaluate(model, name, **values):
    given = {model[key]: model[key].type.filter_variable(pm.math.constant(v)) for key, v in values.items()}
    return graph_replace(model[name], given).eval(mode="FAST_COMPILE")


@pytest.mark.filterwarnings("ignore:RNG Variable")
def test_probabilities_follow_the_equations():
    rng = np.random.default_rng(0)
    points = np.array([[0.0], [0.9], [2.0]])
    model = drifting_softmax_gp(
        BATCHES,
        4 * pm.gp.cov.ExpQuad(1, 0.8),
        drift=7.0,
        learn_kernel=False,
        inducing_points=points,
        standardize=False,
    )
    value_step, level_step = rng.normal(size=(3, 3, 2)), rng.normal(size=(3, 2))

    def correlation(X):
        return np.exp(-cdist(X, points, "sqeuclidean") / (2 * 0.8**2))

    K = correlation(points) + model["nugget"].get_value() * np.eye(3)
    value, level = [2 * np.linalg.cholesky(K) @ value_step[0]], [level_step[0]]
    for t, sd in enumerate(7 * np.sqrt([2.0, 0.25]), start=1):
        damping = (1 + 2 * sd**2 / model["ceiling"].get_value() ** 2) ** -0.5
        value.append(damping * (value[-1] + sd * np.linalg.cholesky(K) @ value_step[t]))
        level.append(damping * (level[-1] + sd * level_step[t]))
    latent = [level[t] + correlation(BATCHES[t][0]) @ np.linalg.solve(K, value[t]) for t in (0, 2)]
    np.testing.assert_allclose(
        evaluate(model, "probability", value_step=value_step, level_step=level_step),
        softmax(np.vstack(latent) @ helmert(3), axis=1),
        rtol=1e-6,
    )
    assert model.coords["labelled_row"] == (0, 1, 2, 3)
    assert model.coords["time"] == (0.0, 2.0, 2.25)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([([[0.0], [1.0]], ["a", "a"])], {}, "two classes"),
        ([([[0.0], [np.nan]], ["a", "b"])], {}, "missing values"),
        (BATCHES, {"drift": -1.0}, "drift must be"),
        (BATCHES, {"inducing_points": [[0.0, 1.0]]}, r"shape \(points, 1\)"),
        (BATCHES, {"kernel": "gaussian"}, "Unknown kernel"),
    ],
)
def test_bad_input_is_named(batches, options, message):
    with pytest.raises(ValueError, match=message):
        drifting_softmax_gp(batches, **options)


@pytest.mark.slow
@pytest.mark.parametrize("learn_kernel", [False, True])
def test_it_is_filtered_as_nuts_would_sample_it(learn_kernel):
    """Building the filter checks its steps against the model's own densities."""
    model = drifting_softmax_gp(BATCHES, "matern52", learn_kernel=learn_kernel)
    pf = db.ParticleFilter(model, particles=2000, random_seed=0)
    pf.run()
    for _ in range(4):
        pf.step(dt=0.1, x=[[0.0], [2.0]] * 3, label=[0, 2] * 3)
    labels = pf.forecast(dt=0.1, x=[[[0.0], [2.0]]])["predictions"]["label"][0].to_numpy()
    assert ((labels == [0, 2]).mean(axis=0) > 0.6).all()
