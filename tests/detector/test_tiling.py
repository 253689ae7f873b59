"""Tiled detection: the tiles, the merging of their boxes, and the commands that use them."""

import dataclasses

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fishray
from fishray.detector.loading import STARTER_PATH
from fishray.detector.postprocess import Boxes
from fishray.detector.tiling import merge_view_boxes, plan_views
from fishray.detector.training.tiles import write_tiles
from fishray.formats.yolo import read_dataset
from fishray.synthetic.scene import Scene
from fishray.video.encode import write_video
from tests.support.archives import use_serial_executor
from tests.support.synthetic_images import to_label_rows, write_data_yaml, write_labelled_image

FRAME_SIZE, FRAME_SIZE_4K = (1000, 700), (3840, 2160)


def make_small_fish_scene(seed, size, fish_count, length_px):
    scene, rng = Scene(seed, fish_count, duration_s=1, size=size, moving_camera=False), np.random.default_rng(seed)
    scene._fish = [
        dataclasses.replace(fish, length_px=length_px, midway_s=0, midway=tuple(rng.uniform(0.02, 0.98, 2) * size))
        for fish in scene._fish
    ]
    return scene


def measure_recall(expected, actual):
    """Return the fraction of the `expected` boxes that an `actual` box matches at IoU 0.5."""
    expected, actual = np.reshape(expected, (-1, 1, 4)), np.reshape(actual, (1, -1, 4))
    sides = np.minimum(expected[..., 2:], actual[..., 2:]) - np.maximum(expected[..., :2], actual[..., :2])
    shared, areas = sides.clip(0).prod(2), [(boxes[..., 2:] - boxes[..., :2]).prod(2) for boxes in (expected, actual)]
    return (shared >= 0.5 * (sum(areas) - shared)).any(1).mean()


def merge_perfect_boxes(animals, class_ids, in_whole_frame=True):
    """Merge the boxes of a detector that finds exactly the visible part of each animal in each view."""
    views, view_boxes, class_ids = plan_views(FRAME_SIZE, 300), [], np.array(class_ids)
    for index, view in enumerate(views):
        corners = np.clip(animals, np.tile(view[:2], 2), np.tile(view[2:], 2)) - np.tile(view[:2], 2)
        is_seen = (corners[:, 2:] > corners[:, :2]).all(1) & (in_whole_frame or index > 0)
        scores = np.random.default_rng(index).uniform(0.3, 0.9, is_seen.sum()).astype(np.float32)
        view_boxes.append(Boxes(corners[is_seen].astype(np.float32), scores, class_ids[is_seen]))
    return merge_view_boxes(views, view_boxes)


@given(st.integers(1, 4000), st.integers(1, 2200), st.integers(200, 4500))
def test_tiles_are_equal_and_cover_the_frame_with_overlap(width, height, tile_px):
    whole, *tiles = plan_views((width, height), tile_px)

    assert whole.tolist() == [0, 0, width, height]
    assert bool(tiles) == (max(width, height) > tile_px)
    for axis, length in enumerate((width, height) if tiles else ()):
        starts, ends = (np.unique(np.array(tiles)[:, column]) for column in (axis, axis + 2))
        assert (starts[0], ends[-1]) == (0, length)
        assert (ends - starts == min(tile_px, length)).all()
        assert (ends[:-1] - starts[1:] >= 0.2 * tile_px - 1).all()


@given(st.integers(0, 990), st.integers(0, 690), st.integers(8, 900), st.integers(8, 600), st.booleans())
def test_an_animal_of_any_size_and_position_gets_one_whole_box(left, top, width, height, in_whole_frame):
    animal = [left, top, min(left + width, FRAME_SIZE[0]), min(top + height, FRAME_SIZE[1])]

    assert merge_perfect_boxes([animal], [0], in_whole_frame).corners.tolist() == [animal]


def test_neighbours_and_other_classes_are_not_merged():
    school = [[x, y, x + 40, y + 20] for x in range(200, 560, 30) for y in range(180, 340, 22)]
    animals, class_ids = [*school, school[0], [150, 150, 650, 400]], [0] * len(school) + [1, 0]

    merged = merge_perfect_boxes(animals, class_ids)

    actual = np.column_stack([merged.corners, merged.class_ids]).tolist()
    assert sorted(actual) == sorted(np.column_stack([animals, class_ids]).tolist())
    assert (np.diff(merged.scores) <= 0).all()


def test_tiles_find_40_pixel_animals_in_4k_video_once_each(starter, tmp_path, tmp_path_factory, monkeypatch):
    use_serial_executor(monkeypatch)
    frames = [make_small_fish_scene(seed, FRAME_SIZE_4K, 60, 40).render_frame(0) for seed in range(5)]
    for index, frame in enumerate(frames):
        write_video(tmp_path / f"{index}.mp4", [frame.pixels], FRAME_SIZE_4K, 10)

    def score_run(results, overrides):
        """Return the recall, and the number of boxes per animal that was found."""
        fishray.run(tmp_path, results, "starter", overrides=overrides)
        recalls, match_count = [], 0
        for index, frame in enumerate(frames):
            sql = f"SELECT x1, y1, x2, y2 FROM detections WHERE score >= 0.25 AND video_id = '{index}.mp4'"
            expected, actual = list(frame.boxes.values()), np.column_stack(fishray.query(results, sql).columns)
            recalls.append(measure_recall(expected, actual))
            match_count += sum(measure_recall(box, expected) for box in actual)
        return np.mean(recalls), match_count / max(1, 60 * sum(recalls))

    recall, boxes_per_animal = score_run(tmp_path_factory.mktemp("tiled"), {"detect.tile_px": 448})

    assert recall >= 0.9
    assert boxes_per_animal < 1.03
    assert score_run(tmp_path_factory.mktemp("whole"), {})[0] < 0.5


@pytest.fixture
def data(tmp_path):
    """One image whose fish are 10 pixels long at an `image_size` of 256."""
    frame = make_small_fish_scene(1, (1024, 576), 12, 40).render_frame(0)
    write_labelled_image(tmp_path, "0.png", frame.pixels, to_label_rows(frame))
    return write_data_yaml(tmp_path, ["fish"])


@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_diagnose_warns_of_small_labels_and_scores_tiles(data, backend):
    model = STARTER_PATH.with_name("model-0.2.safetensors")  # On twelve fish, the scores need fixed weights.
    overrides = {"detect.image_size": 256, "detect.backend": backend}

    whole = fishray.diagnose(data, model, overrides=overrides)
    tiled = fishray.diagnose(data, model, overrides=overrides | {"detect.tile_px": 256})

    assert tiled.overall.map50 > 0.85 > whole.overall.map50
    assert "100% of the labels are under 12 pixels long" in whole.warnings[0]
    assert not any("pixels long" in warning for warning in tiled.warnings)


def test_explain_uses_the_scale_of_a_tile(starter, data, tmp_path):
    overrides = {"detect.image_size": 128, "detect.tile_px": 256}

    explanation = fishray.explain(
        tmp_path / "images/0.png", model="starter", out=tmp_path / "map.png", masks=16, overrides=overrides
    )

    assert explanation.importance.shape == (288, 512)


def test_a_run_warns_of_small_detections(starter, tmp_path, monkeypatch, caplog):
    use_serial_executor(monkeypatch)
    size = (448, 256)
    for length_px in (40, 11):
        pixels = make_small_fish_scene(2, size, 40, length_px).render_frame(0).pixels
        write_video(tmp_path / f"{length_px}.mp4", [pixels], size, 10)

        fishray.run(tmp_path / f"{length_px}.mp4", tmp_path / f"results-{length_px}", "starter")

        assert ("of the detections are under 12 pixels long" in caplog.text) == (length_px == 11)


def test_training_tiles_show_each_label_on_its_animal_at_the_scale_of_detection(data, tmp_path):
    source = np.zeros((576, 1024, 3), np.uint8)
    write_labelled_image(tmp_path, "0.png", source, [(0, 0.1, 0.2, 0.04, 0.03), (0, 0.39, 0.3, 0.05, 0.04)])
    dataset = read_dataset(data)
    for x, y, width, height in dataset.train[0].boxes * (source.shape[1::-1] * 2):
        cv2.rectangle(source, np.round([x - width / 2, y - height / 2, width, height]).astype(int), (255,) * 3, -1)
    cv2.imwrite(str(dataset.train[0].path), source)

    whole, *tiles = write_tiles(dataset, 400, 320, tmp_path / "tiles").train

    np.testing.assert_allclose(whole.boxes, dataset.train[0].boxes, atol=1e-5)
    assert sum(len(tile.boxes) for tile in tiles) >= len(whole.boxes)
    assert any(not len(tile.boxes) for tile in tiles)
    for tile in tiles:
        pixels = cv2.imread(str(tile.path))
        assert pixels.shape == (320, 320, 3)
        assert all(pixels[int(y * 320), int(x * 320)].min() > 200 for x, y, _, _ in tile.boxes)


@pytest.mark.parametrize("tile_px", [None, 256])
def test_training_warns_of_small_labels_unless_it_uses_tiles(data, tmp_path, caplog, tile_px):
    overrides = {"train.image_size": 96, "train.epochs": 1, "train.batch_size": 2, "train.threads": 1}

    result = fishray.train(data, tmp_path / "model", "starter", overrides=overrides | {"train.tile_px": tile_px})

    assert ("set train.tile_px" in caplog.text) == (tile_px is None)
    assert (result["map50"] > 0.3) == (tile_px is not None)
