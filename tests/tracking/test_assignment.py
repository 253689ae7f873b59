import lap
import numpy as np
import pytest

from fishray.tracking.assignment import solve_assignment


@pytest.mark.parametrize("decimals", [1, 12], ids=["many ties", "no ties"])
def test_the_total_equals_laps(decimals):
    rng = np.random.default_rng(decimals)
    for _ in range(400):
        costs, limit = rng.random(rng.integers(1, 30, 2)).round(decimals), rng.uniform(0.05, 1)
        costs[rng.random(costs.shape) < rng.random()] = 2
        rows, columns = rng.permutation(np.argwhere(costs < 2)).T
        selected = solve_assignment(rows, columns, limit - costs[rows, columns])
        rows, columns = rows[selected], columns[selected]
        assert len(set(rows)) == len(set(columns)) == len(rows)
        _, best, _ = lap.lapjv(costs, extend_cost=True, cost_limit=limit)
        assert (limit - costs[rows, columns]).sum() == pytest.approx((limit - costs[best >= 0, best[best >= 0]]).sum())


def test_one_good_pair_beats_two_poor_ones():
    assert solve_assignment([0, 0, 1], [0, 1, 0], [0.9, 0.4, 0.4]).tolist() == [True, False, False]
    assert solve_assignment([0, 0, 1], [0, 1, 0], [0.7, 0.4, 0.4]).tolist() == [False, True, True]


def test_no_edges():
    assert solve_assignment([], [], []).shape == (0,)


def test_a_problem_too_large_for_a_dense_matrix():
    rows = np.repeat(np.arange(200_000), 2)
    offsets = np.tile([0, 1], 200_000)
    assert (solve_assignment(rows, rows + offsets, 1 + offsets) == offsets).all()


@pytest.mark.parametrize(("column", "weight", "cause"), [(-1, 1, "negative"), (0, np.nan, "finite")])
def test_invalid_edges_are_rejected(column, weight, cause):
    with pytest.raises(ValueError, match=cause):
        solve_assignment([0], [column], [weight])
