"""Cache invalidation and crash recovery in `refresh_tracks`."""

import itertools
import shutil

import pyarrow as pa
import pytest

import fishray
from fishray.errors import FishrayError
from fishray.results.store import Results
from fishray.storage.location import Location
from tests.support.archives import get_file_mtimes
from tests.support.detection_results import DetectionFixture, make_shoal

TABLES = ("tracks", "track_summaries", "deployments", "counts", "frame_counts", "time_bins", "crossings", "groups")
SHEET = "deployment,path,start_s,site\nA,a.mp4,2,North\nB,b.mp4,0,South"


@pytest.fixture
def survey(tmp_path):
    survey = DetectionFixture(tmp_path / "survey").add_videos({"a.mp4": make_shoal(1), "b.mp4": make_shoal(2)})
    survey.count_fish(SHEET)
    return survey


def list_rewritten_files(survey, action):
    before = get_file_mtimes(survey.results_directory)
    action()
    return {
        f"{file.parent.name}/{file.name[0]}"
        for file, mtime in get_file_mtimes(survey.results_directory).items()
        if mtime != before.get(file)
    }


def test_the_sheet_is_kept_until_it_is_dropped(survey):
    (survey.directory / "sheet.csv").unlink()
    assert list_rewritten_files(survey, survey.count_fish) == set()
    assert list(survey.count_fish()) == ["A", "B"]
    assert list(survey.count_fish(deployments="")) == ["a", "b"] == list(survey.count_fish())
    assert set(survey.read_rows("time_bins", "deployment")) == {("a",), ("b",)}


def test_a_new_window_counts_only_its_deployment_again(survey):
    changed = list_rewritten_files(survey, lambda: survey.count_fish(SHEET.replace(",2,", ",3,")))
    assert changed == {"deployments/d", "counts/c", "groups/g", "crossings/c", "frame_counts/A", "time_bins/A"}
    assert survey.read_rows("counts", "effort_s", class_name="fish") == [(7,), (10,)]


def test_a_new_video_rewrites_no_file_of_other_videos(survey):
    survey.add_videos({"z.mp4": make_shoal(3)})
    assert {name[-1] for name in list_rewritten_files(survey, survey.count_fish)} == {"z", "d", "c", "g"}
    assert survey.read_rows("groups", "max_n") == [(1,), (2,), (3,)]


def test_an_up_to_date_run_opens_no_file_per_video(survey, monkeypatch):
    opened, open_file, open_on_disk = [], Location.open, pa.OSFile
    monkeypatch.setattr(pa, "OSFile", lambda path: opened.append(Location(path).parent.name) or open_on_disk(path))
    monkeypatch.setattr(Location, "open", lambda self: opened.append(self.parent.name) or open_file(self))
    survey.count_fish()
    assert {"videos", "deployments"} <= set(opened) <= {"videos", "deployments", "counts"}


def test_a_deleted_table_is_rebuilt(survey):
    counts = survey.read_rows("counts")
    shutil.rmtree(survey.results_directory / "counts")
    survey.count_fish()
    assert survey.read_rows("counts") == counts


class SimulatedKill(BaseException):
    pass


def inject_kill(monkeypatch, kill_index):
    operation_indices = itertools.count()

    def wrap_operation(operation):
        def call_operation(file, *content):
            if "_work" not in file.url and next(operation_indices) == kill_index:
                raise SimulatedKill
            operation(file, *content)

        return call_operation

    for name in ("write", "delete"):
        monkeypatch.setattr(Location, name, wrap_operation(getattr(Location, name)))


@pytest.mark.parametrize("reverts_change", [False, True])
def test_a_kill_at_any_write_and_one_more_run_give_the_same_tables(survey, tmp_path, monkeypatch, reverts_change):
    def copy_survey(name):
        shutil.copytree(survey.directory, tmp_path / name)
        return DetectionFixture(tmp_path / name)

    def apply_change(fixture):
        fixture.add_videos({"a.mp4": make_shoal(3)}).count_fish("deployment,path\nA,a.mp4\nC,b.mp4", bin_s=4)

    def finish_run(fixture):
        return (
            fixture.add_videos({"a.mp4": make_shoal(1)}).count_fish(SHEET, bin_s=60)
            if reverts_change
            else apply_change(fixture)
        )

    finish_run(expected := copy_survey("expected"))
    for kill_index in itertools.count():
        killed = copy_survey(str(kill_index))
        with monkeypatch.context() as patch:
            inject_kill(patch, kill_index)
            try:
                apply_change(killed)
                break
            except SimulatedKill:
                pass
        finish_run(killed)
        assert [killed.read_rows(name) for name in TABLES] == [expected.read_rows(name) for name in TABLES], kill_index
    assert kill_index > 12


def test_an_invalid_sheet_is_rejected_before_detection(survey, tmp_path):
    results = Results(tmp_path / "new")
    for name in "ab":
        (tmp_path / "archive" / name).mkdir(parents=True)
        (tmp_path / "archive" / name / "x.mp4").touch()

    def check_sheet(text):
        overrides = {"count.deployments": survey.write_file("new.csv", text)}
        fishray.dry_run(tmp_path / "archive", results.root.url, "starter", overrides=overrides)

    check_sheet("path\na")
    for text, cause in {"path,date\na,01/02/2026": "cell B2", "path\nx.mp4": "may be a/x.mp4 or b/x.mp4"}.items():
        with pytest.raises(FishrayError, match=cause):
            check_sheet(text)
    assert not results.root.exists()
