import itertools

import cv2
import numpy as np
import pytest

from fishray.reid.crop_dataset import (
    KEPT,
    CropMeasurements,
    compute_perceptual_hash,
    measure_sharpness,
    select_held_out_identities,
)
from fishray.reid.embedder import extract_crop
from fishray.settings.models import CropSettings
from fishray.synthetic.scene import Scene


def make_random_measurements(seed, count=150):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(0, 2**14, count).astype(np.uint64) << np.uint64(50)
    return CropMeasurements(rng.integers(0, 5, count), rng.uniform(10, 150, count), rng.uniform(0, 150, count), hashes)


def compute_hamming_distance(first, second):
    return (int(first) ^ int(second)).bit_count()


def test_sharpness_detects_blur_and_the_hash_detects_duplicates():
    rendered = Scene(1, 6, 2).render_frame(1)
    first, second, *_ = (extract_crop(rendered.pixels, np.array(box), 0.05) for box in rendered.boxes.values())
    brighter_and_larger = cv2.resize(cv2.convertScaleAbs(first, beta=10), None, fx=2, fy=2)

    assert measure_sharpness(cv2.GaussianBlur(first, (0, 0), 2)) < measure_sharpness(first) / 10
    assert compute_hamming_distance(compute_perceptual_hash(first), compute_perceptual_hash(brighter_and_larger)) <= 4
    assert compute_hamming_distance(compute_perceptual_hash(first), compute_perceptual_hash(second)) > 10


def test_each_crop_gets_the_first_filter_result_that_applies():
    rows = [(0, 63, 99, 0), (0, 64, 9, 0), (0, 64, 20, 0b1), (0, 64, 30, 0), (0, 64, 10, 0xFF), (1, 64, 50, 0)]
    *columns, hashes = np.array(rows).T

    results = CropMeasurements(*columns, hashes.astype(np.uint64)).classify_crops(CropSettings(min_images=2))

    assert results.tolist() == ["small", "blurred", "duplicate", "kept", "kept", "few_images"]


@pytest.mark.parametrize("seed", range(5))
def test_kept_crops_are_distinct_and_each_duplicate_has_a_sharper_match(seed):
    measurements = make_random_measurements(seed)
    results = measurements.classify_crops(CropSettings(min_side_px=20, min_images=2))

    def is_duplicate(first, second):
        same_identity = measurements.identities[first] == measurements.identities[second]
        return same_identity and compute_hamming_distance(measurements.hashes[first], measurements.hashes[second]) <= 4

    kept, duplicates = np.flatnonzero(results == KEPT), np.flatnonzero(results == "duplicate")
    assert len(duplicates)
    assert not any(itertools.starmap(is_duplicate, itertools.combinations(kept, 2)))
    for crop in duplicates:
        assert any(
            is_duplicate(crop, other) and measurements.sharpness[other] > measurements.sharpness[crop] for other in kept
        )


@pytest.mark.parametrize("seed", range(2))
def test_the_sweep_counts_equal_those_of_filtering(seed):
    measurements = make_random_measurements(seed)
    sweep = list(measurements.iter_threshold_sweep(CropSettings(min_side_px=20)))

    assert {row["min_side_px"] for row in sweep} == {16, 20, 32, 48, 64, 96}
    for row in sweep:
        expected = row.pop("images"), row.pop("identities")
        kept = measurements.identities[measurements.classify_crops(CropSettings(**row)) == KEPT]
        assert (len(kept), len(set(kept))) == expected


@pytest.mark.parametrize("seed", range(20))
def test_both_splits_get_identities_and_share_no_sequence(seed):
    rng = np.random.default_rng(seed)
    sequences = np.repeat(np.arange(count := rng.integers(2, 9)), rng.integers(2, 6, count))

    held_out = select_held_out_identities(sequences, rng.uniform(0.01, 0.99), seed)

    assert 2 <= held_out.sum() <= len(sequences) - 2
    assert set(sequences[held_out]).isdisjoint(sequences[~held_out])


def test_one_sequence_is_split_by_identity():
    assert select_held_out_identities(np.zeros(20, int), 0.3, 0).sum() == 6
    assert select_held_out_identities(np.array([0, 0, 0, 1]), 0.3, 0).sum() == 2
