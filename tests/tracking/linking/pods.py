"""Simulated drone footage of a pod of diving dolphins, as detections. Lengths are in metres unless named `_px`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fishray.counting.measures import filter_tracks, measure_abundance
from fishray.counting.observations import ObservationArrays
from fishray.settings import Settings
from fishray.tracking.columns import SequenceDetections, make_unknown_camera_motion
from fishray.tracking.tracker import track_sequence
from tests.tracking.linking.swimmers import FRAME_SIZE

JOB_FILE = Path(__file__).parents[3] / "jobs/drone-survey.yaml"
PIXELS_PER_METRE = 24
BODY_LENGTH, BODY_WIDTH = 2.5, 0.6
MIN_SPACING = 3.0


@dataclass(frozen=True)
class PodScenario:
    """Each animal is visible for 3 to 5 s per surfacing, and wanders around its position in the formation."""

    duration_s: float = 150
    fps: float = 5
    dive_s: tuple[float, float] = (5, 30)
    wander: float = 0.5  # the standard deviation around the position in the formation, per axis
    turn_degrees: float = 20  # the standard deviation of the pod's heading around its random mean
    turnover: float = 0.2  # the probability that an animal joins late or leaves early
    # `measured` and `unknown` are the camera motion of a drone that follows the pod. `fixed` watches a slow pod pass.
    camera: Literal["measured", "unknown", "fixed"] = "measured"


def simulate_pod(seed: int, scenario: PodScenario) -> tuple[SequenceDetections, np.ndarray]:
    """Return the detections of 2 to 12 animals, and each row's animal index, which is -1 for a false positive."""
    rng, times_s = np.random.default_rng(seed), np.arange(scenario.duration_s * scenario.fps) / scenario.fps
    headings = rng.uniform(0, 2 * np.pi) + np.radians(scenario.turn_degrees) * _make_noise(rng, times_s, 120).real
    speed = 20 / scenario.duration_s if scenario.camera == "fixed" else rng.uniform(1, 3)
    path = np.cumsum(speed * (1 + 0.1 * _make_noise(rng, times_s, 60).real) * np.exp(1j * headings)) / scenario.fps
    camera = np.full_like(path, path.mean()) if scenario.camera == "fixed" else path + 2 * _make_noise(rng, times_s, 60)
    rows = []
    for animal, offset in enumerate(_make_formation(rng, rng.integers(2, 13))):
        positions = path + offset * np.exp(1j * headings) + scenario.wander * _make_noise(rng, times_s, 40)
        cosines, sines = np.abs(np.cos(headings)), np.abs(np.sin(headings))
        sizes = BODY_LENGTH * (cosines + 1j * sines) + BODY_WIDTH * (sines + 1j * cosines)
        sizes *= rng.uniform(0.85, 1.15)
        for steps in _list_surfacings(rng, times_s, scenario):
            scores = rng.normal(rng.uniform(0.6, 0.9), 0.08, len(steps))
            rows.append((steps, (positions - camera)[steps], sizes[steps], scores, np.full(len(steps), animal)))
    for start_s in rng.uniform(0, scenario.duration_s, round(scenario.duration_s / 5)):  # breaking waves
        steps = np.flatnonzero((times_s >= start_s) & (times_s < start_s + rng.uniform(0.2, 0.8)))
        position = (
            camera[int(start_s * scenario.fps)] + complex(*(rng.uniform(-0.5, 0.5, 2) * FRAME_SIZE)) / PIXELS_PER_METRE
        )
        scores = rng.uniform(0.1, 0.5, len(steps))
        rows.append((steps, position - camera[steps], np.full(len(steps), 1.5 + 1.5j), scores, np.full(len(steps), -1)))
    steps, centres, sizes, scores, animals = map(np.concatenate, zip(*rows, strict=True))
    centres_px = centres * PIXELS_PER_METRE + complex(*FRAME_SIZE) / 2
    boxes = (centres_px[:, None] + np.outer(sizes, [-0.5, 0.5]) * PIXELS_PER_METRE).view(np.float64)
    boxes = (boxes + rng.normal(0, 2, boxes.shape)).clip(0, FRAME_SIZE * 2)
    kept = np.flatnonzero((rng.random(len(steps)) > 0.08) & ((boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 8))
    kept = kept[np.argsort(steps[kept], kind="stable")]
    motion = make_unknown_camera_motion(len(times_s))
    if scenario.camera == "measured":
        motion[1:, :, :2] = np.eye(2)
        motion[1:, :, 2] = -np.diff(camera)[:, None].view(np.float64) * PIXELS_PER_METRE
        motion[1:, :, 2] += rng.normal(0, 0.3, (len(times_s) - 1, 2))
    columns = (steps[kept], boxes[kept], scores[kept].clip(0.05, 0.99), np.zeros(len(kept), int))
    return SequenceDetections(times_s, motion, *columns, FRAME_SIZE), animals[kept]


def count_animals(animal_ids: np.ndarray) -> int:
    return len(set(animal_ids.tolist()) - {-1})


def compute_group_size_errors(seeds: range, scenario: PodScenario, settings: Settings) -> np.ndarray:
    """Return one row per seed: the errors of the `groups` table's `track_count` and `max_n`."""
    errors = []
    for seed in seeds:
        detections, animal_ids = simulate_pod(seed, scenario)
        tracks, weights_s = (
            track_sequence(detections, settings.tracker),
            np.full_like(detections.times_s, 1 / scenario.fps),
        )
        columns = (tracks.steps, tracks.class_ids, tracks.track_ids, np.ones_like(tracks.steps), tracks.boxes[:, :2])
        observations = ObservationArrays(
            detections.times_s, weights_s, *columns, detections.scores[tracks.detection_rows]
        )
        detected = observations.select_rows(tracks.detection_rows >= 0)
        abundance = measure_abundance(
            filter_tracks(detected, settings.count.group_min_track_s, settings.count.group_min_score)
        )
        errors.append(np.array([abundance.track_count, abundance.max_n]) - count_animals(animal_ids))
    return np.array(errors)


def _make_noise(rng, times_s, period_s):
    """Return smooth complex noise with unit variance per axis, and periods from half to twice `period_s`."""
    frequencies = 2 * np.pi / (period_s * 2 ** rng.uniform(-1, 1, (2, 4, 1)))
    x, y = np.sin(frequencies * times_s + rng.uniform(0, 2 * np.pi, (2, 4, 1))).sum(axis=1) / np.sqrt(2)
    return x + 1j * y


def _make_formation(rng, animal_count):
    offsets, radius = [], MIN_SPACING * np.sqrt(animal_count)
    while len(offsets) < animal_count:
        offset = radius * np.sqrt(rng.random()) * np.exp(2j * np.pi * rng.random())
        if all(abs(offset - other) >= MIN_SPACING for other in offsets):
            offsets.append(offset)
    return offsets


def _list_surfacings(rng, times_s, scenario):
    """Return the steps of each of one animal's surfacings."""
    is_present, surfacings, start_s = np.ones(len(times_s), bool), [], -5 * scenario.dive_s[1] * rng.uniform(1, 2)
    if rng.random() < scenario.turnover:
        is_present = (times_s < rng.uniform(0.3, 0.7) * scenario.duration_s) ^ (rng.random() < 0.5)
    while start_s < scenario.duration_s:
        end_s = start_s + rng.uniform(3, 5)
        steps = np.flatnonzero((times_s >= start_s) & (times_s < end_s))
        if len(steps) and is_present[steps[0]]:
            surfacings.append(steps)
        start_s = end_s + rng.uniform(*scenario.dive_s)
    return surfacings
