"""`fishray diagnose`, through the command and the public function."""

import csv
import dataclasses
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.detector.loading import match_class_ids
from fishray.detector.postprocess import decode_anchor_corners, decode_validation_boxes, suppress_overlaps, to_scores
from fishray.diagnostics.validation import suggest_tracker_settings
from fishray.errors import FishrayError, UsageError
from fishray.settings.loading import load_settings
from tests.support.synthetic_images import (
    FAST_OVERRIDES,
    render_image,
    to_label_rows,
    write_data_yaml,
    write_labelled_image,
    write_synthetic_dataset,
)

OPTIONS = [
    "--model",
    "starter",
    *(part for key, value in FAST_OVERRIDES.items() for part in ("--set", f"{key}={value}")),
]
BACKGROUND_LABEL = (0, 0.05, 0.1, 0.05, 0.1)


@pytest.fixture
def data(tmp_path, starter):
    return write_synthetic_dataset(tmp_path / "set", ["Fish"])


def test_the_command_prints_scores_and_options_that_track_accepts(data, tmp_path):
    printed = CliRunner().invoke(app, ["diagnose", str(data), *OPTIONS, "--out", str(tmp_path / "out")]).stdout

    stored = json.loads((tmp_path / "out/diagnosis.json").read_text())
    assert json.loads(CliRunner().invoke(app, ["diagnose", str(data), *OPTIONS, "--json"]).stdout) == stored | {
        "files": []
    }
    assert stored["overall"]["labels"] == sum(len(render_image(seed).boxes) for seed in range(4))
    assert stored["overall"]["map50"] > 0.5 and f"{stored['overall']['map50']:.3f}" in printed
    options = next(line for line in printed.splitlines() if "--set" in line).split()[1::2]
    tracker = load_settings(overrides=dict(option.split("=") for option in options)).tracker
    assert tracker.high_score == tracker.new_track_score == tracker.linker.min_track_score == stored["threshold"]


def test_a_directory_without_a_yaml_file_has_the_same_scores(data):
    expected = fishray.diagnose(data, "starter", overrides=FAST_OVERRIDES).overall
    data.unlink()

    assert fishray.diagnose(
        data.parent, "starter", any_class=True, overrides=FAST_OVERRIDES
    ).overall.map50 == pytest.approx(expected.map50, abs=1e-3)


def test_injected_errors_are_listed_with_their_positions(data, tmp_path):
    drawn = render_image(9, fish_count=2)
    write_labelled_image(data.parent, "unlabelled.png", drawn.pixels, [])
    write_labelled_image(data.parent, "water.png", np.full((200, 400, 3), (20, 90, 120), np.uint8), [BACKGROUND_LABEL])
    before = sorted(data.parent.rglob("*"))

    diagnosis = fishray.diagnose(data, "starter", out=tmp_path / "out", examples=0, overrides=FAST_OVERRIDES)

    rows = list(csv.DictReader((tmp_path / "out/mistakes.csv").read_text().splitlines()))
    boxes = [(row["mistake"], row["image"].rpartition("/")[2], [float(row[c]) for c in list(row)[-4:]]) for row in rows]
    assert ("miss", "water.png", [10, 10, 30, 30]) in boxes
    false_boxes = np.array([box for *key, box in boxes if key == ["false alarm", "unlabelled.png"]])
    assert np.abs(false_boxes[:, None] - list(drawn.boxes.values())).max(2).min() < 6
    assert len(rows) == sum(diagnosis.misses.values()) + sum(diagnosis.false_alarms.values())
    assert sorted(data.parent.rglob("*")) == before


def test_only_the_chosen_split_is_read(data):
    write_labelled_image(data.parent / "later", "a.png", render_image(0).pixels, to_label_rows(render_image(0)))
    write_data_yaml(data.parent, ["fish"], train="gone", val="gone", test="later/images")

    diagnosis = fishray.diagnose(data, "starter", split="test", overrides=FAST_OVERRIDES)

    assert diagnosis.images == 1 and "choose it on val" in diagnosis.warnings[0]


def test_unusual_images_and_boxes_get_crops(tmp_path, starter):
    pixels, point, whole = render_image(0).pixels, (0, 1, 1, 0, 0), (0, 0.5, 0.5, 1, 1)
    write_labelled_image(tmp_path, "grey.JPG", pixels[..., 0], [point])
    write_labelled_image(tmp_path, "deep.png", 257 * pixels[..., 0].astype(np.uint16), [whole])
    write_labelled_image(tmp_path, "clear.tiff", np.dstack([pixels, pixels[..., :1]]), [whole])
    write_labelled_image(tmp_path, "thin.png", np.zeros((1, 3000, 3), np.uint8), [whole, point])

    diagnosis = fishray.diagnose(
        write_data_yaml(tmp_path, ["fish"]), "starter", out=tmp_path / "out", overrides=FAST_OVERRIDES
    )

    assert (tmp_path / "out/diagnosis.html").read_text().count("label subject") == sum(diagnosis.misses.values()) >= 2


def test_the_result_is_independent_of_the_thread_count(data, monkeypatch):
    monkeypatch.setattr("fishray.detector.backends.base._IMAGES_PER_REPLICA", 1)

    one, two = (
        fishray.diagnose(data, "starter", overrides=FAST_OVERRIDES | {"cluster.threads": count}) for count in (1, 2)
    )

    assert one == two


def test_no_threshold_is_suggested_without_true_positives(tmp_path):
    write_labelled_image(tmp_path, "water.png", np.full((64, 64, 3), 90, np.uint8), [BACKGROUND_LABEL])

    diagnosis = fishray.diagnose(
        write_data_yaml(tmp_path, ["fish"]), "starter", out=tmp_path / "out", overrides=FAST_OVERRIDES
    )

    assert (diagnosis.overall.map50, diagnosis.suggested_settings) == (0, {})
    assert "None can be suggested" in (tmp_path / "out/diagnosis.html").read_text()


@pytest.mark.parametrize("threshold", [0.05, 0.12, 0.6])
@pytest.mark.parametrize("preset", ["linked", "slr-tdr", "sort"])
def test_a_suggestion_is_valid_adds_no_linker_and_caps_its_min_box_score(threshold, preset):
    before = load_settings(tracker=preset)

    after = load_settings(overrides=suggest_tracker_settings(threshold, before), tracker=preset).tracker

    assert after.high_score == threshold and (after.linker is None) == (before.tracker.linker is None)
    assert after.linker is None or after.linker.min_box_score <= threshold


@pytest.mark.parametrize(
    ("model_names", "names", "expected"),
    [
        (["fish"], ["Fish "], [0]),
        (["small fish", "crab"], ["CRAB", "Small_Fish"], [1, 0]),
        (["Ray", "ray"], ["ray", "Ray"], [1, 0]),
        (["fish"], ["salmon"], "only in the data set: salmon; only in the model: fish"),
        (["fish", "crab"], ["fish"], r"\(only in the model: crab\)"),
        (["fish"], ["fish", "Fish"], "twice in the data set: fish"),
    ],
)
def test_classes_are_matched_by_name(starter, model_names, names, expected):
    model = dataclasses.replace(starter, class_names=model_names)
    if isinstance(expected, list):
        assert match_class_ids(model, names, "data.yaml") == expected
    else:
        with pytest.raises(UsageError, match=f"data.yaml: .*{expected}.*--any-class"):
            match_class_ids(model, names, "data.yaml")


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:999])


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (
            lambda directory: write_data_yaml(directory, ["salmon"]),
            {},
            "data.yaml: its classes are not those of the model starter",
        ),
        (lambda directory: truncate_file(directory / "images/2.png"), {}, "2.png: not a readable image"),
        (lambda directory: (directory / "images/2.png").write_text("text"), {}, "2.png: not an image"),
        (lambda directory: (directory / "labels").rename(directory / "x"), {}, "no image of 'val' has a box"),
        (lambda directory: (directory / "data.yaml").unlink(), {}, "data.yaml"),
        (lambda directory: (directory / "out").touch(), {}, "--out must name a directory"),
        (lambda directory: None, {"split": "test"}, "has no 'test' images"),
        (lambda directory: None, {"split": "valid"}, "--split must be"),
        (lambda directory: None, {"examples": 501}, "--examples must be from 0 to 500"),
    ],
)
def test_bad_input_is_rejected_before_any_detection(data, monkeypatch, corrupt, options, message):
    monkeypatch.setattr("fishray.detector.backends.base.load_network", lambda *_: pytest.fail("detection started"))
    corrupt(data.parent)

    with pytest.raises(FishrayError, match=message):
        fishray.diagnose(data, "starter", out=data.parent / "out", **options)


@pytest.mark.parametrize("max_boxes", [1, 4, 30, 5000])
def test_limiting_nms_to_the_top_candidates_keeps_the_same_boxes(max_boxes):
    rng, size = np.random.default_rng(max_boxes), (96, 96)
    edges, logits = rng.uniform(6, 7, (4, 144)).astype(np.float32), rng.uniform(-5, 5, (1, 144)).astype(np.float32)
    scores = to_scores(logits[0])
    kept = suppress_overlaps(decode_anchor_corners(edges, np.arange(144), (8,), size), scores, np.zeros(144, int), 0.3)

    assert (
        decode_validation_boxes(edges, logits, (8,), size, 0.3, max_boxes).scores.tolist()
        == scores[kept[:max_boxes]].tolist()
    )
