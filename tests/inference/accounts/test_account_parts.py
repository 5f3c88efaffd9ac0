"""The pool's parts, against closed forms and plain versions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from driftbayes.inference.accounts import Boundary, Frame, Memory, Scores, constants
from driftbayes.inference.accounts.weighing import EnergyDistance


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
    np.testing.assert_allclose(
        boundary.probabilities(rows[:24], rows[24:]), softmax(mode[24:], axis=1), atol=1e-3
    )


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


def test_labels_take_over_from_rows():
    scores = Scores({}, 0.0, {}, 0.0).with_rows({"shifted": 0.0, "rescaled": 0.05}, 200)
    weights = [
        scores.with_labels({"shifted": -2.0, "rescaled": -0.2}, labels).weights(["shifted", "rescaled"])[
            "rescaled"
        ]
        for labels in (1, 30)
    ]
    assert weights[0] < 0.01 < 0.99 < weights[1]


def test_a_boundary_that_has_just_joined_is_as_far_from_the_rows_as_one_that_is_still():
    distance, marks = {"shifted": 0.01, "still": 0.5}, dict.fromkeys(["shifted", "still", "boundary"], -0.1)
    joined, scored = (
        Scores({}, 0.0, {}, 0.0).with_rows(known, 200).with_labels(marks, 2).weights(marks)
        for known in (distance, distance | {"boundary": 0.5})
    )
    assert joined == scored
    assert joined["shifted"] > 0.99
