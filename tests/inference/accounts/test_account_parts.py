"""The pool's parts, against closed forms and plain versions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from driftbayes.inference.accounts import Boundary, Frame, Memory, Scores, constants
from driftbayes.inference.accounts.weighing import BLEND, EnergyDistance, jumped, stacked, tempered


@pytest.mark.parametrize("shift", [0.0, 0.8])
def test_the_energy_distance_between_normals_is_unbiased(shift):
    rng = np.random.default_rng(0)
    found = []
    for _ in range(400):
        rows, sample = rng.normal(size=(40, 1)), rng.normal(shift, 1, size=(25, 1))
        spread = np.abs(rows - rows.T).sum() / (40 * 39)
        found.append(EnergyDistance(rows)(sample, rng.uniform(1, 3, 25)) * (spread + constants.LEAST_SCALE))
    apart, together = (stats.foldnorm(mean / 2**0.5, scale=2**0.5).mean() for mean in (shift, 0.0))
    assert abs(np.mean(found) - 2 * (apart - together)) < 3.5 * stats.sem(found)


@pytest.mark.parametrize("moving", [False, True])
def test_the_boundary_is_the_mode_of_its_gaussian_process(moving):
    rng = np.random.default_rng(1)
    labels, ages = np.arange(24) % 3, rng.uniform(0, 8, 24) * moving
    rows = rng.uniform(-1, 1, size=(30, 2)) + np.resize(labels, 30)[:, None] / 2
    boundary = Boundary.fit(rows[:24], labels, ages if moving else None)

    x, times = rows - boundary.centre, np.append(ages, np.zeros(6))
    kernel = constants.LEVEL_VARIANCE + sum(
        constants.LINEAR_VARIANCE * z @ z.T + constants.LOCAL_VARIANCE * np.exp(-cdist(z, z))
        for z in (*(x * weights for weights in boundary.column_weights), x @ boundary.whitening)
    )
    root = np.linalg.cholesky(kernel * np.exp(-np.abs(times[:, None] - times) / constants.BOUNDARY_MEMORY))

    def loss(white):
        return (
            white @ white / 2 - log_softmax(root[:24] @ white.reshape(30, 3), axis=1)[range(24), labels].sum()
        )

    mode = root @ optimize.minimize(loss, np.zeros(90)).x.reshape(30, 3)
    np.testing.assert_allclose(boundary.probabilities(rows[24:]), softmax(mode[24:], axis=1), atol=1e-3)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(1, 900), min_size=1, max_size=6))
def test_memory_is_bounded_and_keeps_rare_classes_and_each_rows_own_frame(sizes):
    rng = np.random.default_rng(2)
    memory = Memory.empty(1).joined(np.zeros((3, 1)), np.array([0, 1, 1]), 0.0, Frame.identity(1), rng)
    for time, size in enumerate(sizes, start=1):
        frame = Frame(np.array([float(time)]), np.ones(1))
        memory = memory.joined(np.full((size, 1), time), np.zeros(size, int), 100.0 * time, frame, rng)
    assert len(memory.x) == min(3 + sum(sizes), constants.MEMORY_ROWS)
    assert np.count_nonzero(memory.label) == 2
    assert not memory.frames.into(memory.x).any()


def test_a_frame_passes_over_wild_and_missing_values():
    x = np.random.default_rng(3).normal(5, 2, size=(200, 2))
    clean = x[2:, 0].copy()
    x[0, 0], x[1, 0], x[:, 1] = 1e40, np.nan, np.nan
    frame = Frame.of(x, Frame(np.array([0.0, 7.0]), np.array([1.0, 3.0])))
    np.testing.assert_allclose(frame, [[clean.mean(), 7], [clean.std(), 3]], rtol=1e-4)


def test_a_rare_class_is_kept_whole_and_keeps_its_true_share():
    rng = np.random.default_rng(4)
    labels, shares = (np.arange(3000) < 60).astype(int), []
    for _ in range(30):
        memory = Memory.empty(1).joined(np.zeros((3000, 1)), labels, 0.0, Frame.identity(1), rng)
        assert memory.label.sum() == 60
        shares.append(memory.shares[1])
    assert np.mean(shares) == pytest.approx(0.02, abs=min(4 * stats.sem(shares), 0.001))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), accounts=st.integers(2, 5))
def test_stacking_reaches_the_maximum(seed, accounts):
    rng = np.random.default_rng(seed)
    likelihood, worth, prior = (
        rng.beta(0.5, 0.5, (40, accounts)),
        rng.random(40),
        rng.dirichlet([1] * accounts),
    )

    def loss(logits):
        log_weights = log_softmax(logits)
        return (
            -worth @ np.log(likelihood @ np.exp(log_weights)) - constants.PRIOR_LABELS * prior @ log_weights
        )

    best = softmax(optimize.minimize(loss, np.zeros(accounts)).x)
    np.testing.assert_allclose(stacked(likelihood, worth, prior), best, atol=2e-3)


def test_labels_take_over_from_rows():
    scores = Scores.none().with_rows({"still": 0.0, "rescaled": 0.05}, 200)
    weights = []
    for labels in (1, 600):
        votes = {"still": np.tile([0.2, 0.8], (labels, 1)), "rescaled": np.tile([0.9, 0.1], (labels, 1))}
        taught = scores.with_labels(votes, np.zeros(labels, int), scores.blend(votes, False))
        weights.append(taught.blend(votes, False).weights["rescaled"])
    assert weights[0] < 0.1 < 0.9 < weights[1]


@pytest.mark.parametrize("exponent", [0.5, 1.0, 2.0])
def test_labels_find_the_power_that_calibrates_an_answer(exponent):
    rng, scores = np.random.default_rng(5), Scores.none()
    for _ in range(8):
        truth = rng.dirichlet([2, 2, 2], 300)
        votes, labels = {"still": tempered(truth, 1 / exponent)}, rng.multinomial(1, truth).argmax(axis=1)
        scores = scores.with_labels(votes, labels, scores.blend(votes, False))
    exponents = scores.blend(votes, False).exponents
    assert np.log(exponents["still"] / exponent) == pytest.approx(0, abs=0.25)  # its error is about 0.06
    assert np.log(exponents[BLEND]) == pytest.approx(0, abs=0.3)


def test_swapped_labels_are_a_jump_and_new_shares_are_not():
    rng = np.random.default_rng(6)
    logits = rng.normal(0, 2, 100)
    labels = (rng.random(100) < softmax(np.c_[0 * logits, logits], axis=1)[:, 1]).astype(int)
    expecting_few = {"still": softmax(np.c_[0 * logits, logits - 6], axis=1)}
    assert not jumped(expecting_few, labels)
    assert jumped(expecting_few, 1 - labels)


def test_a_boundary_that_has_just_joined_is_as_far_from_the_rows_as_one_that_is_still():
    scores = Scores.none().with_rows({"rescaled": 0.01, "still": 0.5}, 200)
    assert scores.blend(["rescaled", "still", "boundary"], False).weights["rescaled"] > 0.99
