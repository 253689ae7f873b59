"""Seeded random sequences of commands, archive changes, file damage and kills, on a disk and on S3.

`FISHRAY_TEST_SEQUENCES=500 pytest tests/end_to_end/test_state_machine.py` runs that many sequences on each.
"""

import contextlib
import functools
import itertools
import os
import shutil
import sys
import uuid

import av
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import fishray
from fishray.detector.backends.base import load_network
from fishray.results.inventory import ALL_TABLES, DETECTION_TABLES
from fishray.results.store import Results, read_parquet
from fishray.storage.identity import compute_content_hash
from fishray.storage.location import Location
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene
from tests.reviewing.faulty_results import ReviewClient
from tests.support.archives import use_serial_executor

NAMES = ["a.mkv", "b.mkv", "reef/GX010001.MP4", "reef/GX020001.MP4"]
RECORDING_COUNT, IMPORTED_X = 5, 77.5
BASE_OVERRIDES = {"detect.image_size": 160, "detect.camera_motion": False}
COMPARED_TABLES = ("frames", "detections", "tracks", "track_summaries", "counts", "frame_counts", "time_bins")

indices = st.integers(0, 999)
kill_points = st.none() | st.integers(0, 45)


class SimulatedKill(BaseException):
    pass


@contextlib.contextmanager
def kill_at(operation_index):
    """From that write or deletion on, every one fails, so that no clean-up code has any effect."""
    counter = itertools.count()

    def guard_method(method):
        def call_method(*arguments):
            if operation_index is not None and next(counter) >= operation_index:
                raise SimulatedKill
            return method(*arguments)

        return call_method

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SimulatedKill):
        for name in ("write", "delete", "delete_children", "create_exclusive"):
            patch.setattr(Location, name, guard_method(getattr(Location, name)))
        yield


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """The bytes of each synthetic recording, whole and as a cut-off upload, and the recording of each content hash."""
    directory, contents, by_hash = tmp_path_factory.mktemp("recordings"), {}, {}
    for number in range(RECORDING_COUNT):
        source, path = directory / f"{number}.mp4", directory / f"{number}.mkv"
        record_scene(Scene(seed=number, fish_count=2 + number % 2, duration_s=1, size=(192, 108)), [source], 8, 10)
        with av.open(source) as mp4, av.open(path, "w") as mkv:  # Matroska is readable when it is cut off.
            stream = mkv.add_stream_from_template(mp4.streams.video[0])
            for packet in filter(lambda packet: packet.size, mp4.demux()):
                packet.stream = stream
                mkv.mux(packet)
        whole = path.read_bytes()
        contents[number] = {"whole": whole, "cut": whole[: len(whole) * 9 // 10]}
        for content in contents[number].values():
            path.write_bytes(content)
            by_hash[compute_content_hash(Location.from_path(path))] = number
    return contents, by_hash


class ResultsMachine(RuleBasedStateMachine):
    def __init__(self, recordings, scratch, storage_root):
        super().__init__()
        self.contents, self.recording_by_hash = recordings
        self.scratch = scratch / uuid.uuid4().hex
        self.archive, self.results = self.scratch / "videos", f"{storage_root}/{uuid.uuid4().hex}"
        self.files = {}  # the recording at each name
        self.versions = dict.fromkeys(range(RECORDING_COUNT), "whole") | {0: "cut"}
        self.labelled, self.edited, self.counted = set(), set(), set()  # recordings
        self.expected = {"detect.fps": None, "tracker.confirm_steps": 2, "count.line": None}

    @initialize()
    def analyse_archive(self):
        for name, recording in zip(NAMES[:3], range(3), strict=True):
            self.put_file(name, recording)
        self.summary = fishray.run(self.archive, self.results, "starter", tracker="botsort", overrides=BASE_OVERRIDES)

    def put_file(self, name, recording):
        (self.archive / name).parent.mkdir(parents=True, exist_ok=True)
        (self.archive / name).write_bytes(self.contents[recording][self.versions[recording]])
        self.files[name] = recording

    def get_recording(self, video):
        return self.recording_by_hash.get(video.content_hash)

    def pick_video(self, index):
        """Return a video with intact results whose file is in place, or None."""
        videos = [
            video
            for video in self.summary.videos
            if video.has_detections and not video.update_status and not self.summary.errors
            if self.files.get(video.video_id) == self.get_recording(video)
        ]
        return videos[index % len(videos)] if videos else None

    def list_imported(self):
        """Return the content and detection key of each sequence's chapters, for the sequences with imported tracks."""
        store = Results(self.results)
        sequences = fishray.by_sequence(fishray.read_videos(store))
        return {
            tuple((video.content_hash, video.detect_key, video.offset_s) for video in chapters): name
            for name, chapters in sequences.items()
            if store.get_file("tracks", name).exists()
            and IMPORTED_X in store.read_table("tracks", name)["x1"].to_pylist()
        }

    def apply_command(self, command, overrides, kill_point):
        """A killed command has changed either all that it names or nothing."""
        previous, self.expected = self.expected, self.expected | overrides
        with kill_at(kill_point):
            command(overrides=overrides)
        stored = {key: value for key, value in fishray.config(self.results).items() if key in self.expected}
        assert stored == self.expected or (kill_point is not None and stored == previous)
        self.expected = stored

    @rule(kill_point=kill_points)
    def run_pipeline(self, kill_point):
        imported = {} if self.summary.errors else self.list_imported()
        self.apply_command(functools.partial(fishray.run, self.archive, self.results), {}, kill_point)
        if not (summary := fishray.status(self.results)).errors:
            sequences = fishray.by_sequence(summary.videos).values()
            present = {tuple((v.content_hash, v.detect_key, v.offset_s) for v in chapters) for chapters in sequences}
            assert imported.keys() & present <= self.list_imported().keys()

    @rule(fps=st.sampled_from([None, 5]), deadline=st.sampled_from([None, None, "0s"]), kill_point=kill_points)
    def redo_detection(self, fps, deadline, kill_point):
        def run_redo(overrides):
            fishray.run(self.archive, self.results, overrides=overrides | {"cluster.deadline": deadline}, redo=True)

        self.apply_command(run_redo, {"detect.fps": fps}, kill_point)
        self.counted &= set(self.files.values()) | {
            self.get_recording(video) for video in self.summary.videos if video.video_id not in self.files
        }

    @rule(
        overrides=st.sampled_from(
            [{"tracker.confirm_steps": 1}, {"tracker.confirm_steps": 2}, {"count.line": "vertical"}, {}]
        ),
        kill_point=kill_points,
    )
    def track_again(self, overrides, kill_point):
        self.apply_command(functools.partial(fishray.track, self.results), overrides, kill_point)

    @rule(index=indices)
    def import_labels(self, index):
        if video := self.pick_video(index):
            recording = self.get_recording(video)
            (file := self.scratch / "labels.csv").write_text(
                f"frame,x1,y1,x2,y2,class_name\n1,5,5,30,20,L{recording}\n"
            )
            fishray.import_csv(file, self.results, video=video.video_id, replace=True)
            self.labelled.add(recording)

    @rule(index=indices)
    def import_tracks(self, index):
        if video := self.pick_video(index):
            (file := self.scratch / "tracks.csv").write_text(f"frame,track_id,x1,y1,x2,y2\n0,1,{IMPORTED_X},5,99,20\n")
            fishray.import_csv(file, self.results, table="tracks", video=video.video_id)
            assert video.sequence_id in self.list_imported().values()

    @rule(index=indices)
    def edit_tracks(self, index):
        if (video := self.pick_video(index)) and (recording := self.get_recording(video)) not in self.edited:
            chapters = fishray.by_sequence(self.summary.videos)[video.sequence_id]
            step = sum(each.frames_analysed or 0 for each in chapters if each.chapter < video.chapter)
            client = ReviewClient(self.results, video.sequence_id)
            client.apply_edit("set_box", step=step, box=[150, 2, 170, 12], class_name=f"E{recording}")
            self.edited.add(recording)

    @rule(names=st.permutations(NAMES))
    def rename_or_swap_files(self, names):
        moved = {names[1]: self.files.pop(names[0], None), names[0]: self.files.pop(names[1], None)}
        for name, recording in moved.items():
            (self.archive / name).unlink(missing_ok=True)
            if recording is not None:
                self.put_file(name, recording)

    @rule(name=st.sampled_from(NAMES), index=indices)
    def replace_or_add_file(self, name, index):
        unused = sorted(set(range(RECORDING_COUNT)) - set(self.files.values()))
        self.put_file(name, unused[index % len(unused)])

    @rule(index=indices)
    def delete_file(self, index):
        if len(self.files) > 1:
            name = sorted(self.files)[index % len(self.files)]
            (self.archive / name).unlink()
            del self.files[name]

    @rule()
    def complete_upload(self):
        names = [v.video_id for v in self.summary.videos if self.get_recording(v) == 0 == self.files.get(v.video_id)]
        if names and self.versions[0] == "cut":
            self.versions[0] = "whole"
            self.put_file(names[0], 0)
            self.run_pipeline(None)

    @rule(index=indices, kill_point=kill_points)
    def remove_video(self, index, kill_point):
        if videos := self.summary.videos:
            video = videos[index % len(videos)]
            with kill_at(kill_point):
                fishray.remove(self.results, video.video_id)
            self.counted.discard(self.get_recording(video))

    @rule(index=indices, kind=st.sampled_from(["delete", "empty", "cut"]))
    def damage_file(self, index, kind):
        root = Location.from_path(self.results)
        paths = [
            path
            for path in sorted(root.list_files_recursively())
            if path.partition("/")[0] in (*ALL_TABLES, "runs", "_config.json", "_manifest", "_work")
        ]
        path = paths[index % len(paths)]
        content = (root / path).read()
        (root / path).delete() if kind == "delete" else (root / path).write(
            content[: len(content) // 2 * (kind == "cut")]
        )
        if path.startswith(("_config", "_manifest")):  # Losing a file and its backup together is beyond repair.
            self.run_pipeline(None)
        elif path.startswith(DETECTION_TABLES):
            damaged = [
                v for v in self.summary.videos if Results(self.results).get_file("frames", v.video_id).name in path
            ]
            self.counted -= set(map(self.get_recording, damaged))
            assert fishray.status(self.results).errors or not any(video.has_detections for video in damaged)

    @invariant()
    def check_nothing_is_lost(self):
        self.summary = summary = fishray.status(self.results)
        recordings = {video.video_id: self.get_recording(video) for video in summary.videos}
        detected = [video for video in summary.videos if video.has_detections]
        self.check_labels(recordings)
        if summary.errors:  # Damaged detections, which only a run repairs.
            assert all("detections/" in error or "frames/" in error or "tracks/" in error for error in summary.errors)
            return
        counted_names = {row["deployment"] for row in summary.counts if row["max_n"] is not None}
        counted = {recordings[video.video_id] for video in detected if video.sequence_id in counted_names}
        assert counted == set(map(self.get_recording, detected)) >= self.counted
        self.counted = counted
        incomplete_names = {video.sequence_id for video in summary.videos if video.status != "ok"}
        assert not [row for row in summary.counts if row["complete"] and row["deployment"] in incomplete_names]
        shown = {
            (row["max_n_video_id"], row["class_name"])
            for row in summary.counts
            if row["class_name"] not in ("fish", None) and row["max_n"]
        }
        assert shown == {
            (video.video_id, f"E{recording}")
            for video in detected
            if (recording := recordings[video.video_id]) in self.edited
        }

    def check_labels(self, recordings):
        """Each label is on its own recording, or is detached while that recording has no row."""
        store, shown = Results(self.results), set()
        for video_id in recordings:
            if store.get_file("labels", video_id).exists():
                shown |= {
                    (row["video_id"], row["class_name"]) for row in store.read_table("labels", video_id).to_pylist()
                }
        assert shown == {(name, f"L{number}") for name, number in recordings.items() if number in self.labelled}
        root = store.edits_directory / "detached"
        paths = [path for path in root.list_files_recursively() if path.endswith("/labels.parquet")]
        detached = {name for path in paths for name in read_parquet(root / path)["class_name"].to_pylist()}
        assert detached | {name for _, name in shown} == {f"L{number}" for number in self.labelled}

    def teardown(self):
        if hasattr(self, "summary") and sys.exception() is None:
            self.compare_with_clean_run()
        shutil.rmtree(self.scratch, ignore_errors=True)
        root = Location.from_path(self.results)
        if root.is_local:
            shutil.rmtree(root.url, ignore_errors=True)

    def compare_with_clean_run(self):
        """A clean run knows no absent video, conflict, edit or imported track, so those are settled or left out."""
        self.summary = fishray.run(self.archive, self.results, redo=True)
        if absent_ids := [video.video_id for video in self.summary.videos if video.video_id not in self.files]:
            fishray.remove(self.results, absent_ids)
        self.counted = set(self.files.values())
        self.check_nothing_is_lost()
        assert not self.summary.errors
        clean = self.scratch / "clean"
        fishray.run(self.archive, clean, "starter", tracker="botsort", overrides=BASE_OVERRIDES | self.expected)
        assert fishray.read_videos(Results(self.results)) == fishray.read_videos(Results(clean))
        skipped = {v.sequence_id for v in self.summary.videos if self.get_recording(v) in self.edited}
        skipped |= set(self.list_imported().values())
        for table in COMPARED_TABLES:
            assert read_rows(self.results, table, skipped) == read_rows(clean, table, skipped), table


def read_rows(results, table, skipped_names):
    files = sorted((file for file, _ in (Results(results).root / table).iter_children()), key=str)
    rows = [row for file in files for row in read_parquet(file).to_pylist()]
    # A class that an edit has added to the class list gives every deployment a row, and a number of unnamed tracks.
    rows = (
        [row | {"unnamed_track_count": None} for row in rows if row["class_name"] in ("fish", None) or row.get("max_n")]
        if table in ("counts", "time_bins")
        else rows
    )
    return [row for row in rows if row.get("deployment", row.get("sequence_id")) not in skipped_names]


@pytest.mark.parametrize(("storage", "sequence_count"), [("disk", 12), ("s3", 3)])
def test_no_sequence_of_steps_loses_or_corrupts_anything(
    storage, sequence_count, recordings, starter, tmp_path, monkeypatch, request
):
    use_serial_executor(monkeypatch)
    network = load_network(starter, "openvino", "auto", 1, 0.05)  # compiled once, not once per run
    monkeypatch.setattr("fishray.pipeline.detect.load_network", lambda *_: network)
    root = request.getfixturevalue("s3_bucket") if storage == "s3" else tmp_path
    options = settings(
        max_examples=int(os.environ.get("FISHRAY_TEST_SEQUENCES", sequence_count)),
        stateful_step_count=10,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )

    @seed(int(os.environ.get("FISHRAY_TEST_SEED", 15)))
    def create_machine():
        return ResultsMachine(recordings, tmp_path, root)

    run_state_machine_as_test(create_machine, settings=options)
