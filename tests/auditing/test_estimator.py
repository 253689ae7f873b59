import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.auditing.estimator import AnsweredDraws, build_design, estimate_mean

DEPLOYMENT_IDS = np.repeat(np.arange(12), 400)


def make_population():
    """The model misses a fraction of the animals that differs by deployment. Frames stand for 0.2 s or 1 s."""
    rng = np.random.default_rng(0)
    truth = rng.poisson(DEPLOYMENT_IDS / 2)
    predicted = rng.binomial(truth, rng.uniform(0.5, 1, 12)[DEPLOYMENT_IDS])
    return truth, predicted, np.where(predicted > 1, 0.2, 1)


def simulate_audits(sizes, answered_count=None, is_in_domain=DEPLOYMENT_IDS >= 0):
    """Return the true mean, and 400 estimates as rows of (mean, low, high)."""
    truth, predicted, weights_s = make_population()
    designs = [build_design(DEPLOYMENT_IDS, predicted, weights_s, size) for size in sizes]
    true_mean, model_mean = (np.average(counts, weights=weights_s * is_in_domain) for counts in (truth, predicted))
    estimates, rng = [], np.random.default_rng(1)
    for _ in range(400):
        samples = []
        for design, size in zip(designs, sizes, strict=True):
            indices, *columns = (column[:answered_count] for column in design.draw_frames(rng))
            errors = (truth - predicted)[indices]
            samples.append(AnsweredDraws(*columns, weights_s[indices], errors, is_in_domain[indices], size, model_mean))
        estimates.append(estimate_mean(samples))
    return true_mean, np.array(estimates)


@pytest.mark.parametrize(
    "arguments",
    [([150],), ([150], 60), ([101, 50],), ([150], None, DEPLOYMENT_IDS % 3 == 2), ([20],)],
    ids=["complete", "unfinished", "enlarged", "domain", "fewer strata than deployments"],
)
def test_estimate_is_unbiased_and_its_interval_covers_the_true_mean(arguments):
    true_mean, estimates = simulate_audits(*arguments)
    means, lows, highs = estimates.T
    assert abs(means.mean() - true_mean) < 3 * means.std() / np.sqrt(len(means))
    assert 0.92 <= np.mean((lows <= true_mean) & (true_mean <= highs)) <= 0.985


def test_interval_is_much_narrower_than_without_a_model():
    truth, _, weights_s = make_population()
    _, lows, highs = simulate_audits([150])[1].T
    assert np.mean(highs - lows) < 0.5 * 2 * 1.96 * np.sqrt(np.cov(truth, aweights=weights_s) / 150)


def test_sample_without_errors_gives_the_rule_of_three():
    ones = np.ones(100)
    sample = AnsweredDraws(np.arange(100) // 2, ones * 1e-9, ones, 0 * ones, ones > 0, 100, model_mean=2)
    assert estimate_mean([sample]) == pytest.approx((2, 1.97, 2.03))


@settings(deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 500), st.floats(0.01, 60)), min_size=1, max_size=60),
    st.integers(1, 70),
)
def test_every_frame_can_be_drawn_and_none_is_drawn_twice(frames, size):
    design = build_design(*map(np.array, zip(*frames, strict=True)), size)
    draws = design.draw_frames(np.random.default_rng(0))
    assert len(set(draws.indices)) == len(draws.indices) == min(size, len(frames))
    assert (1 / draws.probabilities).sum() == pytest.approx(len(frames))
