"""RISE's masks and its estimate, on responses whose true importance is known."""

import numpy as np
import pytest

from fishray.diagnostics.saliency import ImportanceMap, RandomMasks


@pytest.mark.parametrize(("size", "cell_px"), [((61, 40), 7), ((30, 50), 4), ((9, 1), 20)])
def test_masks_are_seeded_smooth_and_show_every_pixel_half_the_time(size, cell_px):
    masks = np.array([RandomMasks(size, cell_px, seed=1)[index] for index in range(600)])

    assert masks.shape == (600, *size[::-1]) and (masks.min(), masks.max()) == (0, 1)
    assert np.abs(masks.mean(0) - 0.5).max() < 0.07
    assert np.abs(np.diff(masks)).max() <= 1 / cell_px + 1e-6
    assert masks.std(0).max() < 1.2 * masks.std(0).min()  # without the shift, the grid would show
    assert (RandomMasks(size, cell_px, seed=1)[5] == masks[5]).all() and (
        RandomMasks(size, cell_px, seed=2)[5] != masks[5]
    ).any()


@pytest.mark.parametrize("seed", range(4))
def test_the_map_locates_positive_and_negative_contributions(seed):
    masks, (y, x) = RandomMasks((96, 64), 6, seed), np.random.default_rng(seed).integers(8, 40, 2)
    responses = [0.5 + 0.3 * masks[index][y, x] - 0.3 * masks[index][55, 85] for index in range(400)]

    importance = ImportanceMap.from_responses(masks, responses)

    peak, trough = (np.unravel_index(find(importance.values), (64, 96)) for find in (np.argmax, np.argmin))
    np.testing.assert_allclose([peak, trough], [(y, x), (55, 85)], atol=2)
    assert importance.compute_fraction_inside(np.array([x - 7, y - 7, x + 8, y + 8]) / [96, 64, 96, 64]) > 0.95


def test_responses_that_ignore_the_masks_give_only_the_stated_noise():
    masks = RandomMasks((200, 120), 4, seed=0)

    noise = ImportanceMap.from_responses(masks, np.random.default_rng(0).uniform(0.5, 0.9, 200).tolist())
    constant = ImportanceMap.from_responses(masks, [0.5] * 20)

    assert noise.values.std() == pytest.approx(noise.standard_error, rel=0.1) and noise.peak_to_noise < 5
    assert (constant.peak_to_noise, constant.compute_fraction_inside(np.array([0, 0, 1, 1]))) == (0, None)
