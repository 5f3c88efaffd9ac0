"""The compiled primitives against NumPy and SciPy."""

import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from driftbayes.inference import numerics
from driftbayes.inference.numerics.threads import share

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)
schemes = pytest.mark.parametrize("scheme", numerics.SCHEMES)


@quick
@given(st.floats() | st.floats(-750, 750))
def test_exp_and_log_match_numpy_on_any_float(x):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(numerics.vector_exp(x), np.exp(x), rtol=1e-15, atol=1e-323)
        np.testing.assert_allclose(numerics.vector_log(x), np.log(x), rtol=1e-15)


@quick
@given(st.lists(st.floats(-1e4, 1e4) | st.sampled_from([np.nan, np.inf, -np.inf]), min_size=1, max_size=40))
def test_normalise_matches_softmax_over_the_finite_entries(entries):
    weights, log_total, ess = numerics.normalise(np.array(entries))
    clean = np.where(np.isfinite(entries), entries, -np.inf)
    if np.isinf(clean).all():
        assert (weights.sum(), log_total, ess) == (0, -np.inf, 0)
    else:
        np.testing.assert_allclose(weights, special.softmax(clean), atol=1e-14)
        assert log_total == pytest.approx(special.logsumexp(clean))
        assert ess == pytest.approx(1 / (special.softmax(clean) ** 2).sum())


@schemes
@quick
@given(
    st.lists(st.just(0.0) | st.floats(1e-9, 10), min_size=1, max_size=12).filter(any),
    st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=12),
)
def test_ancestors_are_sorted_and_alive(scheme, weights, uniforms):
    ancestors = numerics.SCHEMES[scheme](np.array(weights), np.array(uniforms))
    assert len(ancestors) == len(uniforms)
    assert (np.diff(ancestors) >= 0).all()
    assert (np.array(weights)[ancestors] > 0).all()


@schemes
def test_resampling_is_unbiased(scheme):
    rng, weights = np.random.default_rng(0), np.array([0.03, 0.33, 0.0, 0.47, 0.17])
    offspring = np.array(
        [np.bincount(numerics.SCHEMES[scheme](weights, rng.random(7)), minlength=5) for _ in range(5000)]
    )
    assert (abs(offspring.mean(axis=0) - 7 * weights) <= 4 * stats.sem(offspring)).all()


def test_normal_draws_are_normal_and_streams_independent():
    draws = np.empty((2, 200_001))
    for stream, out in enumerate(draws):
        numerics.fill_normal(numerics.derive_key(0, stream), out)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    assert stats.binomtest(int((abs(draws) > 3.5).sum()), draws.size, 2 * stats.norm.sf(3.5)).pvalue > 1e-3
    pairs = [draws, (draws[0, 1:], draws[0, :-1]), draws[0, :-1].reshape(2, -1)]  # streams, neighbours, twins
    for first, second in pairs:
        assert stats.pearsonr(first, second).pvalue > 1e-3
        assert stats.pearsonr(first**2, second**2).pvalue > 1e-3


@pytest.mark.parametrize("threads", [1, 2])
def test_long_work_comes_in_pieces_and_an_interrupt_abandons_the_rest(threads):
    done = []

    def work(start, stop):
        if done and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.005)
        done.append(stop - start)

    with pytest.raises(KeyboardInterrupt):
        share(work, 1000, threads, 1e11)
    time.sleep(0.05)
    assert max(done) == 2
    assert len(done) < 100
