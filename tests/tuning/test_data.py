import numpy as np
import pytest

from fishray.errors import UsageError
from fishray.settings.tune import TuneSettings
from fishray.tuning.data import choose_held_out, find_first_held_out_step

VIEWS = [f"reef{scene}-{view}" for scene in (1, 2, 3, 12) for view in ("front", "top")]


def select_held_out(names=VIEWS, with_animals=VIEWS, **tune):
    return choose_held_out(names, set(with_animals), TuneSettings(**tune))


def test_holdout_accepts_prefixes_and_glob_patterns():
    assert select_held_out(holdout="reef1") == {"reef1-front", "reef1-top"}
    assert select_held_out(holdout=["reef[23]-top", "reef12-front"]) == {"reef2-top", "reef3-top", "reef12-front"}
    assert select_held_out(holdout="reef2-top", groups="reef2") == {"reef2-front", "reef2-top"}


def test_selection_depends_on_the_seed_not_the_order_and_keeps_groups_together():
    groups = ["reef1", "reef2", "reef3", "reef12"]
    draws = [select_held_out(seed=seed, groups=groups) for seed in range(20)]

    assert {frozenset(draw) for draw in draws} == {frozenset({f"{g}-front", f"{g}-top"}) for g in groups}
    assert draws == [select_held_out(VIEWS[::-1], seed=seed, groups=groups[::-1]) for seed in range(20)]


@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.99])
def test_both_splits_always_have_animals(fraction):
    for seed in range(20):
        assert len(select_held_out(with_animals=VIEWS[:2], seed=seed, holdout_share=fraction) & set(VIEWS[:2])) == 1


def test_one_group_with_animals_is_left_to_be_split_by_time():
    assert select_held_out(with_animals=VIEWS[:2], groups="reef1") == set()
    assert find_first_held_out_step(np.repeat(np.arange(100, 200), 3), 0.3) == 170
    assert find_first_held_out_step(np.array([4, 4, 4, 9]), 0.9) == 9
    assert find_first_held_out_step(np.array([4, 4]), 0.3) is None


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"holdout": "reef4"}, "tune.holdout: 'reef4' matches none of the labelled sequences .reef1-front"),
        ({"groups": "bay"}, "tune.groups: 'bay' matches none"),
        ({"holdout": "reef*"}, "leaves no labelled animal to tune on"),
        ({"holdout": "reef12"}, "have no labelled animal"),
    ],
)
def test_an_invalid_split_is_rejected(tune, message):
    with pytest.raises(UsageError, match=message):
        select_held_out(with_animals=VIEWS[:6], **tune)
