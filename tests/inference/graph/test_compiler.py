"""The interpreter and the compiled machine, against PyTensor's and PyMC's own compiled code."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import driftbayes as db
from driftbayes.inference.graph.derivatives import PARTIALS
from driftbayes.inference.graph.interpreter import BatchedFunction
from driftbayes.inference.graph.kernels import FUSIBLE
from driftbayes.inference.graph.operations import FORMULAS, on_numbers, operands
from driftbayes.inference.graph.program import DataInputs, Program
from driftbayes.inference.graph.scalars import Tape
from driftbayes.inference.graph.tangents import tangents
from driftbayes.inference.graph.tracing import trace
from driftbayes.inference.state_space import StateSpace

NO_DATA = np.empty(0)


def compiled(function, values):
    tape = Tape()
    inputs = tape.vector(len(values))
    (outputs,) = trace(tape, function, inputs)
    return Program([], inputs, DataInputs(), list(outputs.flat))(values, values, NO_DATA).reshape(
        *outputs.shape, -1
    )


@pytest.mark.parametrize("operation", FORMULAS)
def test_the_machine_computes_each_formula(operation):
    rng, tape = np.random.default_rng(0), Tape()
    inputs = tape.vector(len(operands(FORMULAS[operation])))
    values = np.c_[rng.normal(0, 3, (len(inputs), 400)), rng.integers(-3, 30, (len(inputs), 201))]
    found = Program([], inputs, DataInputs(), [tape.apply(operation, *inputs)])(values, values, NO_DATA)[0]
    with np.errstate(all="ignore"):
        expected = np.array([on_numbers(operation)(*column) for column in values.T])
    np.testing.assert_allclose(
        found[np.isfinite(expected)], expected[np.isfinite(expected)], rtol=1e-11, atol=1e-13
    )
    assert not np.isfinite(found[~np.isfinite(expected)]).any()


@pytest.mark.parametrize("lanes", ["particles", "filters"])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 600), rows=st.integers(0, 3))
def test_fused_kernels_give_the_same_bits(lanes, seed, count, rows):
    rng, tape = np.random.default_rng(seed), Tape()
    theta, inputs, datum, row = tape.vector(2), tape.vector(3), tape.input(), tape.vector(1)
    names = sorted(FUSIBLE & FORMULAS.keys() | {"Tanh"})

    def grown(pool, steps):
        for name in rng.choice(names, steps):
            pool = [*pool, tape.apply(name, *rng.choice(pool, len(operands(FORMULAS[name]))))]
        return pool

    pool = grown([*theta, *inputs, datum, tape.constant(0.5), tape.draw("Normal"), tape.draw("Uniform")], 40)
    (total,) = tape.fold(
        row, [inputs[0]], lambda carried: [carried[0] + grown([*pool, *row], 8)[-1] * row[0]]
    )
    program = Program(theta, inputs, DataInputs([datum], [row]), grown([*pool, total], 12)[-20:], lanes)
    keys = rng.integers(2**62, size=count if lanes == "filters" else 1)
    arguments = rng.normal(size=(2, count)), rng.normal(size=(3, count)), np.r_[0.7, 2, rows, 1.0, -2.0, 3.0]
    before, instructions = program(*arguments, keys=keys), len(program.code(0))
    assert len(program.code(10**9)) < instructions
    np.testing.assert_array_equal(program(*arguments, keys=keys), before)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(program))(*arguments, keys=keys), before)


@pytest.mark.parametrize("operation", sorted({*PARTIALS, "Mul", "Sqr", "Sub"} - {"Cosh", "GammaLn", "Mod"}))
def test_a_tangent_is_the_slope_of_its_formula(operation):
    tape = Tape()
    inputs = tape.vector(len(operands(FORMULAS[operation])))
    value, points = (
        tape.apply(operation, *inputs),
        np.random.default_rng(0).uniform(0.2, 1.2, (len(inputs), 50)),
    )
    program = Program([], inputs, DataInputs(), [value, *(tangents([value], x)[0] for x in inputs)])
    for nudge, slope in zip(
        1e-6 * np.eye(len(inputs))[..., None], program(points, points, NO_DATA)[1:], strict=True
    ):
        up, down = (program(x, x, NO_DATA)[0] for x in (points + nudge, points - nudge))
        np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-6, atol=1e-8)


def matrix(x):
    return (
        pt.outer(x, x) + pt.eye(3) + pt.tril(pt.ones((3, 3)), -1) * 0.1
    )  # not symmetric, so triangles differ


def index(x):
    return (x > 0).astype("int64")


FORMS = {
    "sum of truths": lambda x: ((x > -1) + (x > 0)) * 1.0,
    "clip with crossed bounds": lambda x: pt.clip(x, 0.5, -0.5),
    "repeated index, counted once": lambda x: pt.inc_subtensor(x[[0, 0, 1]], x, ignore_duplicates=True),
    "repeated index": lambda x: x[[0, 0, 1]].inc(x),
    "mask": lambda x: x[x > 0].set(2.0),
    "blocks": lambda x: pt.linalg.block_diag(matrix(x), x[None]),
    "upper Cholesky": lambda x: pt.linalg.cholesky(matrix(x), lower=False),
    "solve by a root": lambda x: pt.linalg.cho_solve((pt.linalg.cholesky(matrix(x)), True), x),
    "bits": lambda x: ((4 * x).astype("int64") & 5) ^ (index(x) | 2) ^ ~index(x),
    "whole division": lambda x: pt.stack([(9 * x).astype("int64") // 4, (9 * x).astype("int64") % 4]),
    "ifelse": lambda x: pytensor.ifelse(x[0] > 0, x + 1, pt.exp(x)),
    "look-up": lambda x: matrix(x)[index(x)[0], -index(x)],
    "look-up beside a slice": lambda x: matrix(x)[1:, index(x)],
    "unstable softplus": lambda x: pt.log(1 + pt.exp(800 + x)),
    "log of a sigmoid": lambda x: pt.log(pt.sigmoid(x - 800)),
    "powers": lambda x: pt.stack([abs(x) ** -1.5, x**3, pt.exp(x) ** 0.3, pt.sign(x) * pt.ceil(x)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_interpreter_and_the_machine_mean_what_pytensor_does(form):
    x, values = pt.tensor(shape=(3,)), np.random.default_rng(1).normal(size=(3, 20))
    graph = FORMS[form](x)
    oracle = pytensor.function(
        [x], graph, mode=pytensor.compile.get_mode("FAST_COMPILE").including("stabilize")
    )
    expected, function = (
        np.stack([oracle(column) for column in values.T], axis=-1),
        BatchedFunction([x], [], [graph]),
    )
    np.testing.assert_allclose(function(values)[0], expected, rtol=1e-12)
    np.testing.assert_allclose(compiled(function, values), expected, rtol=1e-12)


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_fold_goes_over_any_number_of_rows(rows):
    tape, rng = Tape(), np.random.default_rng(rows)
    x, scale, row = tape.input(), tape.input(), tape.vector(2)
    first, second = tape.fold(
        row, [x, tape.zero], lambda c: [0.5 * c[0] + row[0] * scale, c[1] + (x * row[1]).exp()]
    )
    table, values = rng.normal(size=(rows, 2)), rng.normal(size=(1, 300))
    program = Program([], [x], DataInputs([scale], [row]), [first * scale, second])
    expected = values[0], np.exp(values * table[:, 1:]).sum(axis=0)
    for entry in table[:, 0]:
        expected = 0.5 * expected[0] + 3 * entry, expected[1]
    found = program(values, values, np.r_[3.0, 2, rows, table.ravel()])
    np.testing.assert_allclose(found, [3 * expected[0], expected[1]], rtol=1e-12)


LINKS = [
    lambda h, x: h + x,
    lambda h, x: pt.tanh(h) * x,
    lambda h, x: pt.switch(h > x, h**2, -h),
    lambda h, x: (h > 0) * x,
    lambda h, x: pt.log(1 + pt.exp(3 * h)) - x,
    lambda h, x: pt.as_tensor([0.3, -1.0])[(h > 0).astype("int64")] + pt.maximum(h, x),
    lambda h, x: pt.clip(h, -1, x) / (1 + x**2),
]
LIKELIHOODS = [
    lambda m, s: pm.Normal.dist(m, s),
    lambda m, s: pm.StudentT.dist(3 + s, mu=m),
    lambda m, s: pm.Poisson.dist(pt.exp(m) * s),
    lambda m, s: pm.NegativeBinomial.dist(mu=pt.exp(m), alpha=s),
    lambda m, s: pm.Binomial.dist(5, logit_p=m),
    lambda m, s: pm.Gamma.dist(s, pt.exp(m)),
    lambda m, s: pm.Censored.dist(pm.Normal.dist(m, s), lower=1, upper=None),
    lambda m, s: pm.ZeroInflatedPoisson.dist(0.7, pt.exp(m)),
]


def random_model_agrees(links, likelihood, is_walk, seed, mode):
    rng = np.random.default_rng(seed)
    with pm.Model(coords={"time": range(4)}) as model:
        scale, start = pm.LogNormal("scale", 0, 0.3), pm.Normal.dist()
        if is_walk:
            signal = pm.GaussianRandomWalk("h", sigma=scale, init_dist=start, dims="time")
        else:
            signal = pm.AR("h", [0.5], sigma=scale, init_dist=start, dims="time")
        for place, link in enumerate(links):
            signal = link(signal, pm.Data(f"x{place}", rng.normal(size=4), dims="time"))
        model.register_rv(likelihood(signal, scale), "y", observed=rng.integers(1, 5, 4), dims="time")
    space, states, compiled, interpreted = StateSpace.from_model(model), [np.empty((0, 6))], 0.0, 0.0
    for step in range(4):
        stage, segment = space.stage(step), space.own_segment(step)
        states += stage.advance(states[-1], rng.normal(size=(stage.noise_size, 6)), *stage.arguments(segment))
        assert stage.bootstrap_program is not None
        compiled += stage.log_likelihood(states[-1], segment)
        interpreted += stage.interpreted_likelihood(states[-1], segment)
    values, oracle = space.free_values(states[1:]), model.compile_logp(model["y"], mode=mode)
    expected = [
        oracle({"h": h, "scale_log__": np.log(s)})
        for h, s in zip(values["h"].T, values["scale"], strict=True)
    ]
    np.testing.assert_allclose([compiled, interpreted], [expected] * 2, rtol=1e-6)


MODELS = st.lists(st.sampled_from(LINKS), min_size=1, max_size=3), st.sampled_from(LIKELIHOODS), st.booleans()


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(*MODELS, st.integers(0, 1000))
def test_random_models_have_pymcs_likelihood_both_ways(links, likelihood, is_walk, seed):
    random_model_agrees(links, likelihood, is_walk, seed, "FAST_COMPILE")


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=8, database=None)
@given(*MODELS, st.integers(0, 1000))
def test_random_models_have_the_likelihood_that_pymc_compiles(links, likelihood, is_walk, seed):
    random_model_agrees(links, likelihood, is_walk, seed, None)


def test_a_sum_of_booleans_is_a_boolean_as_its_type_says():
    """PyTensor's Numba backend counts them instead, so the random models leave this out."""
    random_model_agrees([lambda h, x: ((h > -1) + (h > 0)) * x], LIKELIHOODS[0], True, 0, "FAST_COMPILE")


@pytest.mark.slow
@pytest.mark.parametrize("has_parameter", [False, True])
def test_what_cannot_be_compiled_is_interpreted(has_parameter):
    def model(function):
        with pm.Model(coords={"time": range(3)}) as found:
            scale = pm.LogNormal("scale", -1, 0.3) if has_parameter else 0.4
            h = pm.GaussianRandomWalk("h", sigma=scale, init_dist=pm.Normal.dist(), dims="time")
            pm.Normal("y", function(h), 1.0, observed=[0.2, 1.0, 0.7], dims="time")
        return found

    forms = lambda h: pt.log(h + pt.sqrt(1 + h**2)), pt.arcsinh
    filters = [db.ParticleFilter(model(form), particles=300, random_seed=0) for form in forms]
    assert ["interpreted" in pf.describe() for pf in filters] == [False, True]
    trees = [pf.run(replicates=8, smooth=True, draws=100) for pf in filters]
    for pick in (
        lambda t: t["filter_stats"]["log_evidence"],
        lambda t: t["posterior"]["h"][:, :, 0].mean("draw"),
    ):
        first, second = (pick(tree).to_numpy() for tree in trees)
        assert abs(first.mean() - second.mean()) < 4 * np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / 8)
