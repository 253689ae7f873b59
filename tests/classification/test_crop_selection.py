import numpy as np

from fishray.classification.crop_selection import select_crop_candidates
from fishray.classification.examples import list_example_images
from fishray.corrections.box_table import BoxTable
from fishray.results.videos import Video
from fishray.storage.location import Location

CHAPTERS = [Video("a.mp4", "a.mp4", width=1000, height=1000)]


def make_track(track_id, sizes, left=100, first_frame=0):
    frames, sizes = first_frame + np.arange(len(sizes)), np.array(sizes)
    corners = np.column_stack([np.broadcast_to(left, len(sizes)), np.full(len(sizes), 100)])
    boxes = np.column_stack([corners, corners + sizes[:, None]])
    return BoxTable.from_frame_keys(frames, frames / 5, track_ids=track_id, boxes=boxes)


def select_frames(boxes, crop_count, embedded_frames=()):
    boxes = boxes.sort_by_frame()
    rows = select_crop_candidates(boxes, np.isin(boxes.frame_keys, embedded_frames), CHAPTERS, crop_count)[:, 0]
    return sorted(boxes.frame_keys[rows[boxes.track_ids[rows] == 1]].tolist())


def test_largest_box_of_each_third_is_selected():
    assert select_frames(make_track(1, [50, 55, 51, 58, 50, 50, 40, 41, 42]), 3) == [1, 3, 8]


def test_occluded_and_truncated_boxes_are_avoided():
    track = make_track(1, [60, 58, 50], left=[0, 100, 100])
    assert select_frames(track + make_track(2, [60], left=120, first_frame=1), 1) == [2]


def test_only_missing_crops_are_selected():
    track = make_track(1, [50, 55, 51, 58, 50, 50, 40, 41, 42])
    assert select_frames(track, 3, embedded_frames=[0, 2]) == [3]
    assert select_frames(track, 3, embedded_frames=[0, 1, 2]) == []
    assert select_frames(make_track(1, [50]), 3) == [0]


def test_numbered_example_crops_are_one_track_unless_the_series_is_long_or_alone(tmp_path):
    names = ["Cod/7_0.jpg", "Cod/7_1.jpg", "Cod/8_0.jpg", "Ray/ray_1.png", "Ray/ray_2.png", "Ray/.hidden_1.png"]
    for name in [*names, *(f"Eel/{series}_{number}.jpg" for series in "ab" for number in range(6))]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    tracks = {(image.class_name, image.track) for image in list_example_images(Location.from_path(tmp_path))}
    assert [sum(name == each for each, _ in tracks) for name in ("Cod", "Ray", "Eel")] == [2, 2, 12]
