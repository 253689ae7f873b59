"""The effect of each edit action on the boxes that the review API returns."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from fishray.corrections.overlay import apply_annotations
from fishray.results.store import Results
from fishray.reviewing.queue import list_suspect_tracks
from fishray.reviewing.sequence import TrackStatistics
from fishray.reviewing.sequence_cache import SequenceCache
from tests.reviewing.faulty_results import (
    CHAPTER_FRAME_COUNT,
    LOWER,
    MISSED,
    ROCK,
    SWAP_FRAME,
    UPPER,
    ReviewClient,
    get_true_box,
    iter_faulty_tracks,
    write_faulty_survey,
)
from tests.support.tracked_results import REEF

STEP_COUNT = 2 * CHAPTER_FRAME_COUNT


def get_trajectory(boxes, track):
    return {step: box for (box_track, step), box in boxes.items() if box_track == track}


def get_true_trajectory(animal, steps=range(STEP_COUNT)):
    return {step: get_true_box(animal, step) for step in steps}


def choose_random_edit(rng, boxes):
    """Return an action, its arguments and the expected boxes after it, in which a new track has the id None."""
    (track, step), (other, _) = rng.choices(sorted(boxes), k=2)
    x, y = rng.choice(list(boxes.values()))[:2] if rng.random() < 0.7 else (rng.randrange(100), rng.randrange(50))
    box, random_step = [x + rng.randrange(3), y, x + 20.0, y + 8.0], rng.randrange(STEP_COUNT)  # often overlaps a box

    def replace_ids(new_ids):
        return {
            (new_ids.get(box_track, box_track) if box_step >= step else box_track, box_step): value
            for (box_track, box_step), value in boxes.items()
        }

    return rng.choice(
        [
            ("set_box", {"track": track, "step": random_step, "box": box}, boxes | {(track, random_step): box}),
            ("set_box", {"step": step, "box": box, "class_name": "ray"}, boxes | {(None, step): box}),
            ("delete_box", {"track": track, "step": step}, {k: v for k, v in boxes.items() if k != (track, step)}),
            ("delete_tracks", {"tracks": [track]}, {k: v for k, v in boxes.items() if k[0] != track}),
            ("swap", {"tracks": [track, other], "step": step}, replace_ids({track: other, other: track})),
            ("set_id", {"tracks": [track], "step": step}, replace_ids({track: None})),
            ("set_class", {"tracks": [track], "class_name": "eel"}, boxes),
            ("accept", {"tracks": [track]}, boxes),
            ("review", {"start": step, "stop": min(STEP_COUNT, step + 9)}, boxes),
            ("unreview", {"start": step, "stop": min(STEP_COUNT, step + 20)}, boxes),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_change_only_their_targets_and_can_be_undone_and_redone(results, client, seed):
    rng, states = random.Random(seed), [client.get_boxes()]
    while len(states) < 16 and states[-1]:
        action, arguments, expected = choose_random_edit(rng, states[-1])
        if (response := client.post_edit(action, **arguments)).status_code == 200:
            states.append({(track or response.json()["track"], step): box for (track, step), box in expected.items()})
        assert response.status_code in (200, 400)
        assert client.get_boxes() == states[-1], (action, arguments)
    assert_corrections_survive_retracking(results, rng)
    restarted = ReviewClient(results)
    for history_action, expected in [("undo", state) for state in states[-2::-1]] + [
        ("redo", state) for state in states[1:4]
    ]:
        restarted.apply_edit(history_action)
        assert restarted.get_boxes() == expected


def assert_corrections_survive_retracking(results, rng):
    """Simulate another tracker by assigning random track ids to blocks of 6 steps of the same detections."""
    sequence = SequenceCache(Results(results)).load_sequence(REEF).sequence
    ids = {block: rng.sample(range(1, 7), 3) for block in range(STEP_COUNT // 6)}
    steps, before = sequence.frame_index.find_steps(sequence.tracked.frame_keys), sequence.corrected.rows
    new_ids = [ids[step // 6][track - 1] for step, track in zip(steps, sequence.tracked.track_ids, strict=True)]
    after = apply_annotations(
        sequence.tracked.replace_columns(track_ids=new_ids), sequence.annotations, sequence.frame_index
    ).rows

    def count_boxes(rows, ids):
        return Counter(zip(rows.frame_keys, rows.track_ids * ids, map(tuple, rows.boxes), strict=True))

    before, after = before[before.is_animal], after[after.is_animal]
    assert count_boxes(after[after.checked], True) == count_boxes(before[before.checked], True)
    assert count_boxes(after, False) == count_boxes(before, False)
    assert len(set(zip(after.frame_keys, after.track_ids, strict=True))) == len(after)


def test_interpolated_boxes_follow_their_keyframes(client):
    track = client.add_missed_animal(10, 50)
    assert get_trajectory(client.get_boxes(), track) == get_true_trajectory(MISSED, range(10, 51))
    x1, y1, x2, y2 = get_true_box(MISSED, 30)
    client.apply_edit("set_box", track=track, step=30, box=[x1, y1 - 40, x2, y2 - 40])
    assert [client.get_boxes()[track, step][1] - y1 for step in (10, 20, 30, 45, 50)] == [0, -20, -40, -10, 0]
    assert "no gap" in client.get_edit_error("interpolate", track=track)


def test_merge_joins_fragments_and_rejects_disjoint_boxes(client):
    later = client.apply_edit("set_id", tracks=[1], step=SWAP_FRAME)["track"]
    assert "do not overlap in frame 0" in client.get_edit_error("set_id", tracks=[2], to=1)
    client.apply_edit("set_id", tracks=[2], to=1, step=SWAP_FRAME)
    client.apply_edit("set_id", tracks=[later], to=2)
    duplicate = client.apply_edit("set_box", step=5, box=[10, 34, 30, 42], class_name="ray")["track"]
    client.apply_edit("set_id", tracks=[duplicate], to=1)
    client.apply_edit("set_id", tracks=[2], to=77)
    boxes = client.get_boxes()
    assert get_trajectory(boxes, 1) == get_true_trajectory(UPPER)
    assert get_trajectory(boxes, 77) == get_true_trajectory(LOWER)
    assert {track for track, _ in boxes} == {1, 3, 77}


def test_accept_restores_a_deleted_track(client):
    client.apply_edit("delete_tracks", tracks=[3])
    assert [track["state"] for track in client.get_json("overview")["tracks"]] == ["open", "open", "deleted"]
    assert "deleted" in client.get_edit_error("set_box", track=3, step=0, box=[0, 0, 9, 9])
    client.apply_edit("accept", tracks=[1, 3])
    assert [track["state"] for track in client.get_json("overview")["tracks"]] == ["accepted", "open", "accepted"]
    assert get_trajectory(client.get_boxes(), 3) == get_true_trajectory(ROCK)


def test_new_tracker_boxes_inherit_from_overlapping_annotations(results, client):
    client.apply_edit("delete_tracks", tracks=[client.apply_edit("set_id", tracks=[3], step=20)["track"]])
    client.apply_edit("delete_tracks", tracks=[3])
    client.apply_edit("review", start=0, stop=10)
    sequence = SequenceCache(Results(results)).load_sequence(REEF).sequence
    annotations, tracked = sequence.annotations, sequence.tracked
    shifted = tracked.replace_columns(boxes=tracked.boxes + 1, track_ids=tracked.track_ids + 4)

    def count_boxes_by_track(annotations):
        rows = apply_annotations(shifted, annotations, sequence.frame_index).rows
        return Counter(rows.track_ids[rows.is_animal].tolist())

    # The rock is dropped if 40 of its 60 boxes are deleted (track 4), but not if only 20 are (track 3).
    assert count_boxes_by_track(annotations[annotations.track_ids != 3]) == {1: STEP_COUNT, 2: STEP_COUNT}
    assert count_boxes_by_track(annotations[annotations.track_ids != 4]) == {1: STEP_COUNT, 2: STEP_COUNT, 7: 40}


@pytest.mark.parametrize(
    ("action", "arguments", "message"),
    [
        ("accept", {"tracks": [9]}, "no track 9"),
        ("undo", {}, "nothing to undo"),
        ("set_box", {"step": STEP_COUNT, "box": [0, 0, 1, 1]}, "only 60"),
        ("set_box", {"step": 0, "box": [5, 5, 1, 1]}, "left, top, right and bottom"),
        ("set_class", {"tracks": [1], "class_name": " "}, "class_name"),
        ("set_id", {"tracks": [1], "step": 0}, "no box before"),
        ("review", {"start": 5, "stop": 5}, "must end after"),
        ("unreview", {"start": 0, "stop": 5}, "changes nothing"),
        ("take_imported", {"start": 0, "stop": 5}, "imported labels"),
    ],
)
def test_invalid_edit_is_rejected_and_not_stored(results, client, action, arguments, message):
    assert message in client.get_edit_error(action, **arguments)
    assert not (results / "edits").exists()


def test_queue_ranks_max_n_first_and_drops_resolved_items(tmp_path):
    def iter_track(track_id, frames, lane, score=0.9, jump_frame=99, speed=1):
        for frame in frames:
            x = speed * frame + 50 * (frame >= jump_frame)
            corners = {"x1": x, "y1": 9 * lane, "x2": x + 10, "y2": 9 * lane + 8}
            yield next(iter_faulty_tracks(1)) | corners | {"frame": frame, "track_id": track_id, "score": score}

    boxes = [
        *(box for lane in (1, 2, 3, 4) for box in iter_track(lane, range(5), lane, score=1 - lane / 10)),
        *(box for lane in (5, 6, 7) for box in iter_track(lane, range(6, 11), lane)),
        *iter_track(8, range(12, 20), 1, jump_frame=16),
        *iter_track(9, range(21, 26), 1, score=0.3),
        *iter_track(10, range(26, 30), 1),
    ]
    client = ReviewClient(write_faulty_survey(tmp_path, boxes=boxes))

    def get_queue():
        return [(item["kind"], item["track"], item["step"]) for item in client.get_json("overview")["queue"]]

    track_items = [("join", 8, 16), ("weak", 9, 23)]
    assert get_queue() == [("maxn", None, 0), *track_items]
    client.apply_edit("review", start=0, stop=11)
    assert get_queue() == track_items


def test_queue_lists_a_stationary_track(results):
    corrected = SequenceCache(Results(results)).load_sequence(REEF).sequence.corrected
    slowed = replace(corrected, rows=corrected.rows.replace_columns(times_s=corrected.rows.times_s * 5))
    assert [(item.kind, item.track) for item in list_suspect_tracks(TrackStatistics.from_corrected(slowed))] == [
        ("still", 3)
    ]


def test_a_box_is_clipped_to_the_frame(client):
    client.apply_edit("set_box", track=1, step=0, box=[-5, 60, 20, 70])
    assert client.get_boxes()[1, 0] == [0, 60, 20, 64]
    assert "inside the frame" in client.get_edit_error("set_box", track=1, step=0, box=[130, 0, 150, 9])


def test_deleting_a_keyframe_updates_the_boxes_that_were_interpolated_from_it(client):
    track = client.add_missed_animal(10, 50)
    client.apply_edit("set_box", track=track, step=30, box=[0, 0, 9, 9])
    client.apply_edit("delete_box", track=track, step=30)
    assert get_trajectory(client.get_boxes(), track) == get_true_trajectory(MISSED, set(range(10, 51)) - {30})
    client.apply_edit("delete_box", track=track, step=50)
    assert list(get_trajectory(client.get_boxes(), track)) == [10]


def test_followed_boxes_are_interpolated_and_replaced_up_to_the_next_drawn_box(client):
    track = client.apply_edit("set_box", step=0, box=get_true_box(MISSED, 0))["track"]
    client.apply_edit("add_boxes", track=track, step=0, boxes={3: [0, 0, 9, 9], 9: [0, 0, 9, 9]})
    client.apply_edit("set_box", track=track, step=7, box=get_true_box(MISSED, 7))
    boxes = {step: get_true_box(MISSED, step) for step in (3, 6, 9)}
    client.apply_edit("add_boxes", track=track, step=0, boxes=boxes)
    trajectory = get_trajectory(client.get_boxes(), track)
    assert [step for step in range(10) if trajectory[step] != get_true_box(MISSED, step)] == [8, 9]
