import jax.numpy as jnp
import numpy as np
from scipy import stats

from v2xlab.core.random import CounterRng, Split, to_uniform
from v2xlab.core.reductions import make_index_column


def test_uniform_excludes_both_ends():
    low, high = to_uniform(jnp.array([0, 2**32 - 1], jnp.uint32))
    assert 0 < low < high < 1


def test_samples_have_the_expected_distributions(keys):
    rng, index = keys(500), make_index_column(400)
    assert stats.kstest(np.ravel(rng.uniform(index)), "uniform").pvalue > 0.001
    assert stats.kstest(np.ravel(rng.normal(index)), "norm").pvalue > 0.001
    counts = np.bincount(np.ravel(rng.integer(index, 7)))
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 0.001


def test_adjacent_indices_drops_and_folds_are_independent(keys):
    rng, index = keys(500), make_index_column(400)
    samples = np.asarray(rng.uniform(index))
    pairs = [
        (samples[1:], samples[:-1]),
        (samples[:, 1:], samples[:, :-1]),
        (samples, rng.fold(0).uniform(index)),
        (rng.fold(0).uniform(index), rng.fold(1).uniform(index)),
    ]
    for first, second in pairs:
        counts, _, _ = np.histogram2d(np.ravel(first), np.ravel(second), 16, [[0, 1], [0, 1]])
        assert stats.chisquare(counts.ravel()).pvalue > 0.001


def test_no_drop_is_in_two_splits_or_seeds():
    rngs = [
        CounterRng.from_seed(seed, split).fold(jnp.arange(50_000))
        for seed in range(3)
        for split in Split
    ]
    keys = np.concatenate(
        [np.uint64(rng.low) << np.uint64(32) | np.uint64(rng.high) for rng in rngs]
    )
    assert len(np.unique(keys)) == len(keys)
