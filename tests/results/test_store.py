import os

import pyarrow as pa
import pytest

from fishray.errors import FishrayError, UsageError
from fishray.results import store
from fishray.results.store import Results, make_file_stem, read_parquet, write_parquet
from fishray.storage.archive import list_videos
from fishray.storage.location import Location


def test_only_videos_are_listed_in_any_case_and_through_links(tmp_path):
    names = ["a/GX010001.MP4", "a/GL010001.LRV", "a/GX010001.THM", "a/._GX010001.MP4", ".Trash/x.mp4", "b [1]/é.MtS"]
    for name in [*(f"archive/{name}" for name in names), "card/c.mov"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "archive/linked").symlink_to(tmp_path / "card")
    (tmp_path / "archive/a/loop").symlink_to(tmp_path / "archive")
    (tmp_path / "archive/dangling.mp4").symlink_to(tmp_path / "unmounted.mp4")

    video_ids = [file.video_id for file in list_videos(Location.from_path(tmp_path / "archive"))]

    assert video_ids == ["a/GX010001.MP4", "b [1]/é.MtS", "dangling.mp4", "linked/c.mov"]


def test_file_names_are_safe_and_distinct():
    stems = [make_file_stem(key) for key in ("a/b.mp4", "a_b.mp4", "A/b.mp4", "../..", "魚", "x" * 999)]

    assert len({stem.lower() for stem in stems}) == len(stems)
    assert all(len(stem) < 100 and stem.replace("-", "").replace("_", "").isalnum() for stem in stems)


def test_a_failed_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    file = Location.from_path(tmp_path / "a.parquet")
    write_parquet(file, pa.table({"n": [1]}), {})
    monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(FishrayError, match=r"a\.parquet: cannot be written.*No space"):
        write_parquet(file, pa.table({"n": [2]}), {})

    assert read_parquet(file).to_pydict() == {"n": [1]}
    assert os.listdir(tmp_path) == ["a.parquet"]  # noqa: PTH208


def test_a_newer_format_is_rejected(tmp_path, monkeypatch):
    file = Location.from_path(tmp_path / "a.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 99)
        write_parquet(file, pa.table({"n": [1]}), {})

    with pytest.raises(FishrayError, match="format 99, from a later fishray"):
        read_parquet(file)


def test_pruning_keeps_user_files(tmp_path):
    results = Results(tmp_path)
    for file in (
        results.get_file("tracks", "old"),
        results.get_file("tracks", "new"),
        results.root / "tracks/mine.parquet",
    ):
        file.write(b"")

    results.prune_files(["tracks"], ["new"])

    assert {file.name for file in (tmp_path / "tracks").iterdir()} == {
        "mine.parquet",
        f"{make_file_stem('new')}.parquet",
    }


@pytest.mark.parametrize("path", ["s3://key:hunter2@bucket/videos", "https://example.invalid/a.mp4?token=hunter2"])
def test_a_url_with_a_secret_is_rejected_without_echoing_it(path):
    with pytest.raises(UsageError) as raised:
        Location.from_path(path)

    assert "hunter2" not in str(raised.value)
