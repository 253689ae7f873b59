from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fishray
from fishray.errors import FishrayError
from fishray.evaluation.api import choose_sequences
from fishray.results.store import Results
from fishray.results.videos import read_videos, write_videos
from tests.support.mot_files import format_mot_rows, write_files, write_sequence
from tests.support.s3 import record_requests


@pytest.fixture
def import_sequence(tmp_path):
    def import_reef(changes=None, tracks=None, name="results"):
        directory = write_sequence(tmp_path / "reef", changes)
        tracks_directory = None if tracks is None else write_files(tmp_path / "tracks", {"reef.txt": tracks})
        fishray.import_mot(directory, tmp_path / name, tracks=tracks_directory)
        return tmp_path / name

    return import_reef


def evaluate_pooled(results, **options):
    return fishray.evaluate(results, **options).trackers[0].pooled


def test_perfect_tracks_score_100(import_sequence):
    evaluation = fishray.evaluate(import_sequence(tracks=format_mot_rows((8, 9))))
    (scores,) = evaluation.trackers
    assert scores.pooled == scores.sequences["reef"]
    assert [scores.pooled[name] for name in ("HOTA", "MOTA", "IDF1", "IDSW")] == [100, 100, 100, 0]
    assert evaluation.warnings == []


@pytest.mark.parametrize("tracker", ["slr-tdr", "linked"])
def test_stored_replayed_and_exported_tracks_have_equal_scores(import_sequence, tmp_path, tracker):
    results = import_sequence({"det/det.txt": format_mot_rows((-1, -1), 0.9, frames=[*range(1, 12), *range(15, 31)])})
    replayed = evaluate_pooled(results, trackers=[tracker])
    fishray.track(results, tracker=tracker)
    assert evaluate_pooled(results) == replayed
    assert replayed["identities"] == 2
    fishray.export_mot(results, tmp_path / "exported")
    again = import_sequence(tracks=(tmp_path / "exported" / "reef.txt").read_text(), name="again")
    assert evaluate_pooled(again) == pytest.approx(replayed, abs=0.01)


def test_an_empty_track_file_means_all_missed_but_no_file_means_not_scored(tmp_path):
    for name in "abc":
        write_sequence(tmp_path / "set" / name)
    tracks = write_files(tmp_path / "tracks", {"a.txt": format_mot_rows(), "b.txt": ""})
    fishray.import_mot(tmp_path / "set", tmp_path / "results", tracks=tracks)
    evaluation = fishray.evaluate(tmp_path / "results")
    assert evaluation.trackers[0].pooled["MOTA"] == 50
    assert evaluation.warnings == ["1 labelled video(s) have no tracks and are left out: c"]


def test_mot17_rules_ignore_a_track_on_a_distractor(import_sequence):
    results = import_sequence(
        {"gt/gt.txt": format_mot_rows().replace(",1,2,1\n", ",0,2,1\n")}, tracks=format_mot_rows()
    )
    assert evaluate_pooled(results)["MOTA"] == 0
    assert evaluate_pooled(results, rules="mot17")["MOTA"] == 100


def test_one_class_is_scored_with_the_tracks_that_have_none(import_sequence):
    assert (
        evaluate_pooled(import_sequence(tracks=format_mot_rows()), class_name="2", trackers=["sort"])["identities"] == 1
    )
    assert evaluate_pooled(import_sequence(tracks=format_mot_rows()), class_name="2")["MOTA"] == 100
    classless = evaluate_pooled(
        import_sequence(tracks=format_mot_rows().replace(",1,1,1\n", ",1,-1,1\n")), class_name="2"
    )
    assert (classless["identities"], classless["true_identities"]) == (2, 1)


def test_only_frames_that_are_labelled_and_analysed_count(import_sequence):
    results = Results(import_sequence({"gt/gt.txt": format_mot_rows(frames=range(1, 21))}))
    results.write_table(
        "label_ranges", "reef", pa.table({"video_id": ["reef"], "start_frame": [0], "stop_frame": [20]}), {}
    )
    for name in ("frames", "detections"):
        every_other = results.read_table(name, "reef").filter(pc.bit_wise_and(pc.field("frame"), 1) == 0)
        results.write_table(name, "reef", every_other, {})
    fishray.track(results.root.url, tracker="botsort")
    scores = fishray.evaluate(results.root.url, trackers=["stored", "botsort"]).trackers
    assert [tracker.pooled["MOTA"] for tracker in scores] == [100, 100]


@pytest.mark.parametrize(("second_chapter", "identities"), [(2, 2), (3, 4)])
def test_chapters_are_scored_and_exported_as_one_sequence(tmp_path, second_chapter, identities):
    for name, frames, delay in (("a", range(1, 41), 0), ("b", range(41, 61), -40)):
        files = {
            "det/det.txt": format_mot_rows((-1, -1), 0.9, frames, delay),
            "gt/gt.txt": format_mot_rows((1, 2), 1, frames, delay),
        }
        write_sequence(tmp_path / "set" / name, files)
    out = tmp_path / "results"
    fishray.import_mot(tmp_path / "set", out)
    first, second = read_videos(Results(out))
    write_videos(Results(out), [first, replace(second, sequence_id="a", chapter=second_chapter, offset_s=4)], {})
    fishray.track(out, tracker="botsort")
    assert evaluate_pooled(out) == evaluate_pooled(out, trackers=["botsort"])
    assert (evaluate_pooled(out)["identities"], evaluate_pooled(out)["true_identities"]) == (identities, 2)
    fishray.export_mot(out, tmp_path / "exported")
    assert (tmp_path / "exported" / "a.txt").read_text().splitlines()[-1].startswith(f"60,{identities},")


def test_errors_name_the_missing_input(import_sequence):
    with pytest.raises(FishrayError, match="holds no labels"):
        fishray.evaluate(import_sequence({"gt/gt.txt": None}))
    with pytest.raises(FishrayError, match="`fishray track` makes them"):
        fishray.evaluate(import_sequence())
    with pytest.raises(FishrayError, match="needs MOT17's class numbers"):
        fishray.evaluate(import_sequence({"gt/gt.txt": "1,1,1,2,3,4"}, tracks=format_mot_rows()), rules="mot17")


def test_mpntrack_gets_its_published_scores(test_data, tmp_path):
    fishray.import_mot(test_data / "mot17", tmp_path, tracks=test_data / "mot17-results" / "MPNTrack")
    expected = {"HOTA": 59.3, "DetA": 53.687, "AssA": 65.608, "LocA": 90.746, "MOTA": 59.133, "IDF1": 68.001}
    expected |= {"IDSW": 117, "Frag": 189, "identities": 404, "true_identities": 546}
    scores = evaluate_pooled(tmp_path, rules="mot17")
    assert {name: round(scores[name], 3) for name in expected} == expected


@pytest.mark.parametrize(("tracker", "hota"), [("botsort-sparseOptFlow", 46.85), ("sort-pf", 41.86)])
def test_porpoise_trackers_get_their_known_scores(test_data, tmp_path, tracker, hota):
    tracks = test_data / "porpoises-results" / tracker
    fishray.import_mot(test_data / "porpoises-simulated", tmp_path, tracks=tracks)
    assert round(evaluate_pooled(tmp_path)["HOTA"], 2) == hota


def test_unlabelled_videos_cost_no_request(import_sequence, s3_bucket):
    local = Results(import_sequence())
    (video,), remote = read_videos(local), Results(s3_bucket)
    write_videos(remote, [video, *(replace(video, video_id=str(n), sequence_id=str(n)) for n in range(100))], {})
    remote.get_file("label_ranges", video.video_id).write(local.get_file("label_ranges", video.video_id).read())

    with record_requests() as requests:
        assert choose_sequences(remote, needs_tracks=False) == ([[video]], [])

    assert len(requests) < 20
