"""The campaign queue, its answers, and the review status that follows from them."""

import pyarrow.parquet as pq
import pytest

from fishray.results.manifest import write_manifest
from fishray.results.store import Results, get_stored_settings
from fishray.schemas import EDITED_FRAMES
from tests.reviewing.faulty_results import ReviewClient, make_track, write_campaign
from tests.support.tracked_results import FIRST, REEF, query_rows, recount_results

BOXES = [(5 + 30 * index, 36, 25 + 30 * index, 50) for index in range(4)]
STATUS_SQL = "SELECT deployment, max_n, review_status FROM counts ORDER BY 1"


def post_queue(client, **request):
    return client.http.post("/api/queue", json=request).raise_for_status().json()


def answer_question(client, question, **changes):
    client.sequence, client.revision = question["sequence"], question["revision"]
    kept = [box["track"] for box in question["boxes"] if box["track"] not in changes.get("false_tracks", ())]
    client.apply_edit("confirm_frame", step=question["step"], **{"kept": kept} | changes)


def confirm_all_questions(client):
    frames = []
    while questions := post_queue(client)["questions"]:
        answer_question(client, questions[0])
        frames.append(questions[0]["frame"])
    return frames


def test_the_status_is_the_same_in_the_table_the_list_and_the_player(tmp_path):
    tracks = make_track(1, range(30), BOXES[0]) + make_track(2, range(10, 20), BOXES[1])
    client = ReviewClient(results := write_campaign(tmp_path, tracks))

    def get_statuses():
        live = {client.get_json("deployments")["deployments"][0]["status"], client.get_json("overview")["status"]}
        return live | {query_rows(results, STATUS_SQL)[0][2]}

    assert get_statuses() == {"unreviewed"}
    client.apply_edit("accept", tracks=[1])
    assert get_statuses() == {"partial"}
    client.apply_edit("review", start=0, stop=3)
    assert get_statuses() == {"partial"}
    frames = confirm_all_questions(client)
    assert get_statuses() == {"confirmed"}
    assert 10 <= frames[0] < 20
    assert len(frames) <= 3, "near-duplicates were asked"
    client.apply_edit("set_box", step=next(iter(set(range(10, 20)) - set(frames))), box=BOXES[2])
    assert get_statuses() == {"partial"}


def test_weak_detections_lead_to_a_count_above_the_models_peak(tmp_path):
    tracks = make_track(1, range(8), BOXES[0]) + make_track(2, range(8), BOXES[1]) + make_track(3, [25], BOXES[0])
    tracks += [row for box in BOXES[1:] for row in make_track(None, [25], box, score=0.5)]
    client = ReviewClient(results := write_campaign(tmp_path, tracks))
    while (question := post_queue(client)["questions"][0])["frame"] != 25:
        answer_question(client, question)
    assert "Weak detections" in question["reason"]
    assert question["suggestions"] == list(map(list, BOXES[1:]))
    answer_question(client, question, added=[{"box": box} for box in question["suggestions"]])
    assert query_rows(results, "SELECT class_name, max_n, max_n_frame FROM counts") == [("fish", 4, 25)]
    assert query_rows(results, "SELECT count(*) FROM labels WHERE frame = 25") == [(4,)]


def test_a_false_track_is_deleted_whole_and_a_duplicate_only_where_it_overlaps(tmp_path):
    tracks = make_track(1, range(20), BOXES[0]) + make_track(2, range(30), BOXES[1])
    tracks += make_track(3, range(15, 30), (6, 37, 24, 50)) + make_track(4, range(30), BOXES[2])
    client = ReviewClient(write_campaign(tmp_path, tracks))
    before = client.get_boxes()
    assert "no box in frame 3" in client.get_edit_error("confirm_frame", step=3, kept=[3])
    client.apply_edit("confirm_frame", step=16, kept=[1], false_tracks=[2, 3])
    assert {(track, step) for track, step in before} - client.get_boxes().keys() == {
        *((2, step) for step in range(30)),
        *((3, step) for step in range(15, 20)),
        (4, 16),
    }
    client.apply_edit("undo")
    assert client.get_boxes() == before


def test_a_false_box_deletes_nothing_beyond_a_confirmed_box(tmp_path):
    client = ReviewClient(write_campaign(tmp_path, make_track(1, range(30), BOXES[0])))
    client.apply_edit("confirm_frame", step=10, kept=[1])
    client.apply_edit("confirm_frame", step=20, kept=[], false_tracks=[1])
    assert sorted(step for _, step in client.get_boxes()) == list(range(11))


def test_the_queue_puts_a_doubtful_count_before_an_empty_deployment(tmp_path):
    tracks = make_track(None, [3], BOXES[0], "a.mp4", score=0.05) + make_track(1, [9], BOXES[0], "b.mp4", score=0.3)
    client = ReviewClient(results := write_campaign(tmp_path, tracks), "a")
    response = post_queue(client, count=4)
    assert [(each["deployment"], each["frame"]) for each in response["questions"]] == [("b", 9), ("a", 3)]
    assert response["work"]["questions"] == sum(n for (n,) in query_rows(results, "SELECT open_questions FROM counts"))
    assert [each["deployment"] for each in post_queue(client, count=4, excluded=["b"])["questions"]] == ["a"]
    answer_question(client, response["questions"][0], false_tracks=[1])
    confirm_all_questions(client)
    assert query_rows(results, STATUS_SQL) == [("a", 0, "confirmed"), ("b", 0, "confirmed")]
    assert post_queue(client, is_exhaustive=True)["questions"]


def test_deployments_are_listed_and_asked_by_window_across_recordings(tmp_path):
    tracks = make_track(1, [2], BOXES[0]) + [row for n in (2, 3) for row in make_track(n, [25], BOXES[n])]
    tracks += make_track(1, [5], BOXES[0], "x1.mp4") + [
        r for n in (1, 2, 3) for r in make_track(n, [7], BOXES[n], "x2.mp4")
    ]
    sheet = f"deployment,path,start_s,end_s\nearly,{FIRST},0,0.5\nlate,{FIRST},0.5,1\ndrop,x1.mp4,,\ndrop,x2.mp4,,"
    client = ReviewClient(results := recount_results(write_campaign(tmp_path, tracks), sheet))
    listed = [
        (row["name"], [each["name"] for each in row["sequences"]], [count["max_n"] for count in row["counts"]])
        for row in client.get_json("deployments")["deployments"]
    ]
    assert listed == [("drop", ["x1", "x2"], [3]), ("early", [REEF], [1]), ("late", [REEF], [2])]
    question = post_queue(client, excluded=[REEF])["questions"][0]
    assert (question["deployment"], question["sequence"], question["frame"]) == ("drop", "x2", 7)
    confirm_all_questions(client)
    assert {status for *_, status in query_rows(results, STATUS_SQL)} == {"confirmed"}


def test_a_box_in_an_ignore_region_is_shown_as_not_counted(tmp_path):
    tracks = make_track(1, range(30), BOXES[0]) + make_track(2, [20], BOXES[3])
    tracks += make_track(None, [5], BOXES[0])
    results = recount_results(write_campaign(tmp_path, tracks), ignore_regions="0 30 30 64")
    question = post_queue(ReviewClient(results))["questions"][0]
    assert (question["frame"], [box["isIgnored"] for box in question["boxes"]]) == (20, [True, False])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_counts_of_an_earlier_release_are_queued_and_a_damaged_sequence_blocks_no_other(tmp_path, is_damaged):
    results = write_campaign(tmp_path, [row for name in "ab" for row in make_track(1, [9], BOXES[0], f"{name}.mp4")])
    counts = pq.read_table(file := results / "counts/counts.parquet")
    pq.write_table(counts.drop_columns(["review_status", "open_questions", "review_priority"]), file)
    if is_damaged:
        next(results.glob("tracks/a-*")).write_bytes(b"")
    response = post_queue(ReviewClient(results, "b"), count=2)
    assert sorted(each["deployment"] for each in response["questions"]) == ["a", "b"][is_damaged:]
    assert [message[:2] for message in response["errors"]] == ["a:"] * is_damaged


def test_the_list_keeps_its_answers_while_the_tables_are_being_rewritten(tmp_path):
    client = ReviewClient(results := write_campaign(tmp_path, make_track(1, range(30), BOXES[0])))
    answer_question(client, post_queue(client)["questions"][0], added=[{"box": BOXES[1]}])
    confirm_all_questions(client)
    store = Results(results)
    write_manifest(store, store.read_rows("deployments"), {}, is_finished=False)
    row = client.get_json("deployments")["deployments"][0]
    assert (row["status"], row["counts"]) == ("confirmed", [{"class_name": "fish", "max_n": 2}])


def test_the_counts_that_an_edit_returns_are_those_of_the_next_overview(tmp_path):
    tracks = [row for n in range(1, 25) for row in make_track(n, range(n + 3, n + 5), BOXES[n % 3])]
    client = ReviewClient(write_campaign(tmp_path, tracks + make_track(30, [9], BOXES[3])))
    client.apply_edit("set_class", tracks=[20], class_name="ray")
    for action, arguments in [
        ("delete_tracks", {"tracks": [30]}),
        ("undo", {}),
        ("set_id", {"tracks": [14], "to": 11}),
        ("set_class", {"tracks": [21], "class_name": "ray"}),
        ("set_box", {"step": 1, "box": BOXES[0]}),
        ("confirm_frame", {"step": 9, "kept": [30], "false_tracks": [6]}),
    ]:
        client.get_json("overview")
        preview, expected = client.apply_edit(action, **arguments)["counts"], client.get_json("overview")["counts"]
        for column in ("max_n", "mean_count", "track_count"):
            assert [row[column] for row in preview] == pytest.approx([row[column] for row in expected]), action


def test_a_species_stays_partial_until_every_track_is_named(tmp_path):
    client = ReviewClient(
        results := write_campaign(tmp_path, [*make_track(1, [5], BOXES[0]), *make_track(2, [9], BOXES[1])])
    )
    client.apply_edit("review", start=0, stop=30)
    for track, expected in [(1, "partial"), (2, "confirmed")]:
        client.apply_edit("set_class", tracks=[track], class_name="bream")
        assert client.get_json("deployments")["deployments"][0]["status"] == expected
        assert client.get_json("overview")["status"] == expected
        assert query_rows(results, "SELECT review_status FROM counts WHERE class_name = 'bream'") == [(expected,)]


def test_frames_that_were_reviewed_in_an_earlier_release_confirm_a_count(tmp_path):
    ReviewClient(results := write_campaign(tmp_path, make_track(1, [5], BOXES[0]))).apply_edit(
        "review", start=0, stop=30
    )
    assert query_rows(results, STATUS_SQL) == [(REEF, 1, "confirmed")]
    table = (store := Results(results)).read_table("corrected_tracks", REEF)
    store.write_table("corrected_tracks", REEF, table, {EDITED_FRAMES: get_stored_settings(table)[EDITED_FRAMES]})
    assert query_rows(recount_results(results, bin_s=1), STATUS_SQL) == [(REEF, 1, "confirmed")]
