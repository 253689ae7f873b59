"""`fishray explain`, with the real starter."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.detector.backends.base import load_network
from fishray.detector.loading import STARTER_PATH
from fishray.errors import FishrayError
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene
from tests.support.archives import read_result_table, use_serial_executor
from tests.support.synthetic_images import render_image

SIZE, CROP_BOX = (384, 192), (80, 24, 208, 88)
FAST_OVERRIDES = {"detect.image_size": 192, "detect.backend": "openvino"}


@pytest.fixture
def image(tmp_path, starter, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(render_image(9, SIZE, fish_count=2).pixels).crop(CROP_BOX).save(tmp_path / "two fish.png")
    return tmp_path / "two fish.png"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explained")
    record_scene(Scene(seed=4, fish_count=3, duration_s=1, size=SIZE), [directory / "videos/reef.mp4"], 8, 10)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_serial_executor(monkeypatch)
        model = shutil.copy(STARTER_PATH, directory / "mine.safetensors")
        fishray.run(directory / "videos", directory / "results", model, overrides=FAST_OVERRIDES | {"detect.fps": 5})
    return directory / "results"


def assert_concentrates_on(explanation, box, frame_width):
    """Assert that the map concentrates on the ground-truth `box`, which is not an input of `explain`."""
    importance = explanation.importance
    x1, y1, x2, y2 = (np.array(box) * importance.shape[1] / frame_width).round().astype(int)
    inside = np.zeros(importance.shape, bool)
    inside[y1:y2, x1:x2] = True
    assert inside.mean() < 0.15
    assert inside.flat[importance.argmax()] and importance[inside].mean() > 2 * importance[~inside].std()


def test_each_of_two_fish_gets_a_separate_map(image):
    boxes = np.array(list(render_image(9, SIZE, fish_count=2).boxes.values())) - CROP_BOX[:2] * 2
    assert len(boxes) == 2
    for x1, y1, x2, y2 in boxes:
        centre = (x1 + x2) / 2, (y1 + y2) / 2

        explanation = fishray.explain(image, model="starter", at=centre, masks=120, cells=2, overrides=FAST_OVERRIDES)

        assert_concentrates_on(explanation, (x1, y1, x2, y2), 128)
        assert explanation.share_in_box > 0.5 > 2 * explanation.box_share_of_frame
        heatmap = np.asarray(Image.open(explanation.path)).astype(int)
        rows, columns = np.nonzero((heatmap[..., 0] - heatmap[..., 2] > 90)[-640:])  # the whole frame is 1280 × 640
        assert x1 < np.median(columns) / 10 < x2 and y1 < np.median(rows) / 10 < y2


def test_the_map_of_a_real_fish_concentrates_on_its_label(test_data, starter, tmp_path):
    file = next((test_data / "deepfish").rglob("7463_F4_f000360.jpg"))
    Image.open(file).crop((232, 130, 360, 258)).save(tmp_path / "fish.png")
    settings = FAST_OVERRIDES | {"detect.image_size": 160}

    explanation = fishray.explain(
        tmp_path / "fish.png",
        tmp_path / "map.jpg",
        model="starter",
        at=(68, 63),
        masks=120,
        cells=2,
        overrides=settings,
    )

    labels = np.loadtxt(next((test_data / "deepfish").rglob("7463_F4_f000360.txt")))[:, 1:] * 360 - (232, 130, 0, 0)
    x, y, width, height = labels[np.abs(labels[:, :2] - (68, 63)).sum(1).argmin()]
    assert_concentrates_on(explanation, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), 128)


def test_only_the_seed_changes_a_map(image, monkeypatch):
    def compute_importance(seed, **settings):
        return fishray.explain(
            image, model="starter", masks=16, seed=seed, overrides=FAST_OVERRIDES | settings
        ).importance

    def load_with_batches(*arguments):
        network = load_network(*arguments)
        network.batch_size = 6  # as on a GPU; the last batch is partial
        return network

    first, other = compute_importance(1), compute_importance(2)
    monkeypatch.setattr("fishray.detector.backends.base.load_network", load_with_batches)
    batched = compute_importance(1, **{"detect.backend": "torch"})

    assert np.abs(first - other).max() > 0.2 * first.max()
    np.testing.assert_allclose(batched, first, atol=0.01 * first.max())


def test_a_stored_detection_is_explained_with_the_runs_model_and_size(results):
    expected = [row for row in read_result_table(results, "detections").to_pylist() if row["frame"] == 4][1]

    printed = CliRunner().invoke(
        app, ["explain", str(results), "--video", "reef", "--frame", "4", "--detection", "1", "--masks", "16", "--json"]
    )

    output = json.loads(printed.stdout)
    assert output["subject"]["corners"] == [expected[name] for name in ("x1", "y1", "x2", "y2")]
    assert output["path"].startswith(str(results / "explanations")) and Image.open(output["path"]).width == 1280
    assert "mostly noise" in output["warnings"][0]


def test_a_track_is_explained_at_its_best_box(results):
    boxes = [row for row in read_result_table(results, "tracks").to_pylist() if row["score"]]
    track = boxes[-1]["track_id"]
    best = max((row for row in boxes if row["track_id"] == track), key=lambda row: row["score"])

    explanation = fishray.explain(results, track=track, masks=16)

    assert (explanation.subject.frame, explanation.subject.detection_index) == (best["frame"], best["detection_index"])
    assert explanation.importance.shape == (96, 192)


def test_another_model_needs_the_class_and_is_named_in_a_warning(results, starter, monkeypatch):
    def explain_with(class_names):
        # Reuse the starter's graph under another file name, to skip a conversion.
        file = dataclasses.replace(starter.file, name="other.pt", content=b"other")
        other = dataclasses.replace(starter, file=file, class_names=class_names)
        monkeypatch.setattr("fishray.diagnostics.explain.prepare_model", lambda _: other)
        return fishray.explain(results, model="starter", masks=16, overrides=FAST_OVERRIDES)

    assert "the map is that of other.pt" in explain_with(["FISH"]).warnings[0]
    with pytest.raises(FishrayError, match=r"other\.pt has no class 'fish', only crab"):
        explain_with(["crab"])


def test_a_changed_or_deleted_model_is_rejected_unless_the_results_have_a_copy(results, tmp_path, monkeypatch):
    model = results.parent / "mine.safetensors"
    kept = model.rename(tmp_path / model.name)
    monkeypatch.setattr("fishray.pipeline.models.STARTER_PATH", tmp_path / "no bundled models" / model.name)
    results = shutil.copytree(results, tmp_path / "results")
    try:
        assert fishray.explain(results, masks=16).subject.detection_index == 0
        shutil.rmtree(results / "_models")
        with pytest.raises(FishrayError, match=r"is gone.*--model"):
            fishray.explain(results)
        model.write_bytes(b"retrained")
        with pytest.raises(FishrayError, match="has changed"):
            fishray.explain(results)
    finally:
        shutil.copy(kept, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame": 3}, "no detection matches --frame 3; the nearest frame with one is 2"),
        ({"frame": 4, "detection": 999}, "no detection matches --frame 4 --detection 999; there are"),
        ({"frame": 4, "detection": 10**30}, "--detection must be from 0"),
        ({"track": 999}, "no detection matches --track 999"),
        ({"detection": 0}, "needs --frame"),
        ({"video": "wreck"}, "no video is called 'wreck'"),
        ({"out": "detections/map.png"}, "keeps its tables in"),
        ({"out": "../videos/map.png"}, "inside the archive"),
    ],
)
def test_an_invalid_selection_in_results_is_reported(results, monkeypatch, options, message):
    monkeypatch.chdir(results)
    with pytest.raises(FishrayError, match=message):
        fishray.explain(results, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "needs --model"),
        ({"frame": 0}, "are for a results directory"),
        ({"at": (-5, 1)}, "no detection matches --at -5,1"),
        ({"masks": 10**9}, "--masks must be from 16 to 100,000"),
        ({"out": "map.gif"}, "--out must end in"),
        ({"out": "two fish.png", "replace": True}, "is the image to explain"),
        ({"out": "text.png"}, "add --replace"),
        ({"source": "text.png"}, "text.png: not an image"),
        ({"source": "gone.png"}, "gone.png: not a readable image"),
        ({"source": "clip.mp4"}, "give the results of `fishray run`"),
        ({"overrides": FAST_OVERRIDES | {"detect.min_score": 0.9999}}, "finds nothing"),
    ],
)
def test_bad_input_with_an_image_is_reported(image, options, message):
    for name in ("text.png", "clip.mp4"):
        image.with_name(name).write_text("text")
    with pytest.raises(FishrayError, match=message):
        fishray.explain(**{"source": image, "model": "starter", "overrides": FAST_OVERRIDES} | options)
