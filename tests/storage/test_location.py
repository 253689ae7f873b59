import random
from pathlib import Path

import pytest

from fishray.storage.archive import list_videos
from fishray.storage.location import Location


def test_a_drive_root_is_an_archive(tmp_path, monkeypatch):
    """On Windows, `from_path` gives `E:/` for the root of a drive. Elsewhere, that is a relative path."""
    monkeypatch.chdir(tmp_path)
    Path("E:/DCIM").mkdir(parents=True)
    for name in ("E:/a.mp4", "E:/DCIM/b.mp4"):
        Path(name).write_bytes(b"video")
    root = Location("E:/")

    files = list_videos(root)

    assert [(file.video_id, file.path) for file in files] == [("DCIM/b.mp4", "E:/DCIM/b.mp4"), ("a.mp4", "E:/a.mp4")]
    assert all(root.contains(file.path) and Location(file.path).read() == b"video" for file in files)
    assert [file.video_id for file in list_videos(root / "a.mp4")] == ["a.mp4"]
    assert (root / "a.mp4").parent == root


def test_the_root_directory_contains_every_path():
    assert (Location.from_path("/") / "a").url == "/a"
    assert Location.from_path("/").contains("/a/b")


def test_the_hub_is_read_only():
    with pytest.raises(PermissionError, match=r"hf://owner/repository/report\.html: fishray writes only to disk"):
        Location("hf://owner/repository/report.html").write(b"")


def test_listings_are_sorted_by_name(tmp_path):
    names = [f"{index:02}.parquet" for index in range(40)]
    directory = Location.from_path(tmp_path)
    for name in random.Random(0).sample(names, len(names)):
        (directory / name).write(b"")

    assert directory.list_names() == [file.name for file, _ in directory.iter_children()] == names
    assert list(directory.list_files_recursively()) == names
