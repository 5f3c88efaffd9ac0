"""The randomised trees, against their definition and against scikit-learn's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn.ensemble import ExtraTreesClassifier

from driftbayes.inference.accounts.forest import Forest


def leaf_of(tree, row):
    node = 0
    while tree.column[node] >= 0:
        value = row[tree.column[node]]
        node = tree.first[node] + (
            tree.missing_side[node] if np.isnan(value) else value > tree.threshold[node]
        )
    return node


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32), rows=st.integers(1, 25), width=st.integers(1, 4), classes=st.integers(1, 4)
)
def test_an_answer_is_the_mean_of_the_bagged_labels_that_share_its_leaves(seed, rows, width, classes):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random((rows + 3, width)) < 0.2, np.nan, rng.integers(4, size=(rows + 3, width)))
    labels = rng.integers(classes, size=rows)
    forest = Forest.grow(x[:rows], labels, np.full(rows, 0.7), seed, 2)
    total = np.full((rows + 3, labels.max() + 1), 1e-9)
    for tree, in_bag in zip(forest.trees, forest.in_bag, strict=True):
        leaves = np.array([leaf_of(tree, row) for row in x])
        for own, leaf in zip(total, leaves, strict=True):
            mates = labels[in_bag & (leaves[:rows] == leaf)]
            own += np.bincount(mates, minlength=len(own)) / max(len(mates), 1)
    np.testing.assert_allclose(forest.probabilities(x), total / total.sum(axis=1, keepdims=True), atol=1e-6)


def test_it_is_as_good_as_scikit_learns_and_held_out_rows_say_how_good():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 5))
    y = (rng.random(4000) < expit(4 * x[:, 0] * x[:, 1])).astype(int)
    forest = Forest.grow(x[:1000], y[:1000], np.full(1000, 0.8), 0, 5)
    peer = ExtraTreesClassifier(60, max_features=None, random_state=0).fit(x[:1000], y[:1000])
    ours, theirs = (
        (one[:, 1] - y[1000:]) ** 2 for one in (forest.probabilities(x[1000:]), peer.predict_proba(x[1000:]))
    )
    assert ours.mean() < theirs.mean() + min(4 * stats.sem(ours - theirs), 0.01)
    held = (forest.probabilities(x[:1000], held_out=True)[:, 1] - y[:1000]) ** 2
    assert abs(held.mean() - ours.mean()) < min(4 * np.hypot(stats.sem(held), stats.sem(ours)), 0.035)
