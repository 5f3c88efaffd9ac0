"""The machine's random draws, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

from driftbayes.inference.graph.program import DataInputs, Program
from driftbayes.inference.graph.scalars import Tape

COUNT = 100_000


def drawn(operation, *parameters, lanes="particles"):
    tape, nothing = Tape(), np.empty((0, COUNT))
    keys = np.arange(COUNT) if lanes == "filters" else np.array([7])
    program = Program([], [], DataInputs(), [tape.draw(operation, *parameters)], lanes)
    return program(nothing, nothing, np.empty(0), keys=keys)[0]


@pytest.mark.parametrize(
    ("operation", "parameters", "oracle"),
    [
        ("Uniform", (), stats.uniform()),
        ("Normal", (), stats.norm()),
        *(("Gamma", (shape,), stats.gamma(shape)) for shape in (0.05, 1.0, 40.0)),
        *(("Poisson", (mean,), stats.poisson(mean)) for mean in (0.2, 29.0, 30.0, 1e6)),
        *(
            ("Binomial", pair, stats.binom(*pair))
            for pair in [(1, 0.5), (700, 0.04), (62, 0.5), (300, 0.85), (10**7, 0.3)]
        ),
    ],
    ids=lambda value: value.dist.name if hasattr(value, "dist") else str(value),
)
def test_draws_have_their_distribution(operation, parameters, oracle):
    values = drawn(operation, *parameters)
    mass = oracle.pmf(values) if hasattr(oracle, "pmf") else 0.0
    uniform = oracle.cdf(values) - mass * np.random.default_rng(0).random(COUNT)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert abs(values.var() / oracle.var() - 1) < 4 * np.sqrt((oracle.stats("k") + 2) / COUNT) + 1e-4


def test_normals_with_keys_of_their_own_are_independent_and_antithetic_ones_are_normal():
    own, paired = drawn("Normal", lanes="filters"), drawn("Normal", lanes="filter")
    assert stats.kstest(own, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(own[1:], own[:-1])[0, 1]) < 4 / np.sqrt(COUNT)
    assert stats.kstest(np.unique(np.abs(paired)), "halfnorm").pvalue > 1e-3
    assert abs(paired.sum()) < 1e-8


@pytest.mark.parametrize(
    "case", [("Gamma", -1.0), ("Poisson", -1.0), ("Poisson", np.inf), ("Binomial", 3, 1.5)], ids=str
)
def test_an_invalid_parameter_gives_nan(case):
    assert np.isnan(drawn(*case)).all()
