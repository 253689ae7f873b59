import shutil

import cv2
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.reid.crop_dataset import read_crop
from fishray.reid.embedder import extract_crop
from fishray.results.frame_reader import FrameReader
from fishray.results.store import Results
from fishray.results.videos import read_videos
from fishray.schemas import BOX_COLUMNS
from tests.reid.settings import CROP_OVERRIDES, to_cli_arguments
from tests.support.archives import read_result_table
from tests.support.mot_files import write_sequence


def read_crop_rows(directory):
    return pq.read_table(directory / "crops.parquet").to_pylist()


def test_each_crop_shows_its_labelled_box(labelled, crops):
    rows, results = read_crop_rows(crops), Results(labelled)
    images = dict(FrameReader(results, read_videos(results)[1]).iter_frames(0, 20))

    assert len(rows) == len(read_result_table(labelled, "labels"))
    for label in results.read_table("labels", "scene1.mp4").to_pylist()[::5]:
        (row,) = (row for row in rows if all(row[key] == label[key] for key in ("video_id", "frame", "track_id")))
        expected = extract_crop(images[label["frame"]], np.array([label[name] for name in BOX_COLUMNS]), 0.05)
        errors = read_crop(crops / row["file"], expected.shape[1::-1]).astype(int) - expected
        assert np.abs(errors @ (0.3, 0.59, 0.11)).mean() < 2.5  # luma error: JPEG subsamples chroma
        assert np.abs(errors.mean(axis=(0, 1))).max() < 2


def test_whole_sequences_are_held_out(crops):
    rows = read_crop_rows(crops)
    training, held_out = (
        {row["sequence_id"] for row in rows if row["part"] == part} for part in ("training", "held_out")
    )

    assert (len(training), len(held_out), len(training | held_out)) == (2, 1, 3)
    assert all((row["verdict"] == "kept") == bool(row["part"]) for row in rows)


def test_other_thresholds_read_no_video_and_match_the_sweep(labelled, crops, tmp_path, monkeypatch):
    directory = shutil.copytree(crops, tmp_path / "crops")
    monkeypatch.delattr(FrameReader, "iter_selected_frames")
    changed = {"reid.crops.min_side_px": 8, "reid.crops.duplicate_bits": "null", "reid.crops.min_images": 10}

    result = CliRunner().invoke(
        app, ["reid", "crops", str(labelled), "--out", str(directory), *to_cli_arguments(changed)]
    )

    kept = [row for row in read_crop_rows(directory) if row["part"]]
    assert result.exit_code == 0
    assert "reid.crops.min_side_px=16" in result.output
    assert len(kept) > sum(bool(row["part"]) for row in read_crop_rows(crops))
    assert f"\n8,,10,10,{len(kept)}," in (crops / "sweep.csv").read_text()


def test_changed_labels_and_missing_files_are_extracted_again(labelled, tmp_path):
    results, directory = Results(shutil.copytree(labelled, tmp_path / "results")), tmp_path / "crops"
    fishray.reid_crops(results.root.url, directory, overrides=CROP_OVERRIDES | {"reid.crops.most_per_identity": 8})
    (directory / read_crop_rows(directory)[-1]["file"]).unlink()
    labels = results.read_table("labels", "scene0.mp4")
    ignoring = labels.drop_columns("ignore").append_column("ignore", pc.equal(labels["track_id"], 1))
    results.write_table("labels", "scene0.mp4", ignoring, {})

    fishray.reid_crops(results.root.url, directory, overrides=CROP_OVERRIDES | {"reid.crops.most_per_identity": 8})

    rows = read_crop_rows(directory)
    assert {directory / row["file"] for row in rows} == set(directory.rglob("*.jpg"))
    assert [row["track_id"] for row in rows if row["sequence_id"] == "scene0"].count(1) == 0
    assert [row["track_id"] for row in rows if row["sequence_id"] == "scene0"].count(2) == 8


def test_too_strict_thresholds_leave_a_sweep_and_nothing_to_train_on(labelled, crops, tmp_path):
    directory = shutil.copytree(crops, tmp_path / "crops")

    with pytest.raises(FishrayError, match=r"0 of 12 identities are left.* small.*sweep\.csv"):
        fishray.reid_crops(labelled, directory)
    with pytest.raises(FishrayError, match=r"has no crops\.parquet"):
        fishray.reid_train(directory, tmp_path / "model")


def test_invalid_output_directories_are_rejected(labelled_videos, labelled, crops, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    causes = {tmp_path / "mine": "not empty", labelled_videos / "videos" / "crops": "inside the archive"}

    for path, cause in (causes | {labelled / "labels": "keeps its tables"}).items():
        with pytest.raises(UsageError, match=cause):
            fishray.reid_crops(labelled, path)
    with pytest.raises(UsageError, match="holds the crops of"):
        fishray.reid_crops(shutil.copytree(labelled, tmp_path / "other"), crops)
    with pytest.raises(FishrayError, match="no box of class 'ray' with a track id"):
        fishray.reid_crops(labelled, tmp_path / "new", overrides={"reid.crops.class_name": "ray"})
    assert not (tmp_path / "new").exists()


def test_an_imported_mot_sequence_is_cropped_from_its_images(tmp_path):
    labels = "".join(f"{frame},{fish},{20 * fish},10,16,16,1,1,1\n" for frame in (1, 2, 3) for fish in range(4))
    sequence = write_sequence(tmp_path / "tank", {"gt/gt.txt": labels})
    fishray.import_mot(sequence, tmp_path / "results")
    permissive = CROP_OVERRIDES | {
        "reid.crops.min_sharpness": 0,
        "reid.crops.duplicate_bits": None,
        "reid.crops.min_images": 3,
    }
    with pytest.raises(FishrayError, match="img1: no such directory"):
        fishray.reid_crops(tmp_path / "results", tmp_path / "crops", overrides=permissive)
    (sequence / "img1").mkdir()
    for frame in range(1, 41):
        cv2.imwrite(str(sequence / "img1" / f"{frame:06}.png"), np.full((48, 96, 3), 6 * frame, np.uint8))

    fishray.reid_crops(tmp_path / "results", tmp_path / "crops", overrides=permissive)

    greys = [read_crop(tmp_path / "crops" / row["file"], (4, 4)).mean() for row in read_crop_rows(tmp_path / "crops")]
    assert greys == pytest.approx([6] * 4 + [12] * 4 + [18] * 4, abs=1)
