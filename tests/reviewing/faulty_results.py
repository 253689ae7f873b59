"""A results directory with known tracking errors, and an HTTP client that edits it as the review page does."""

import numpy as np
from fastapi.testclient import TestClient

import fishray
from fishray.pipeline.open_results import apply_pending_edits
from fishray.results.imported_tracks import list_imported_tracks
from fishray.results.store import Results
from fishray.reviewing.refresher import TableRefresher
from fishray.reviewing.routes import build_app
from tests.support.clips import index_clip, write_clip
from tests.support.tracked_results import FIRST, REEF, SECOND, describe_video, store_survey

CHAPTER_FRAME_COUNT = 30  # in each of two chapters
SWAP_FRAME = 20
UPPER, LOWER, ROCK, MISSED = range(4)


def get_true_box(animal, frame):
    """Boxes are in the lower half of the image, below the frame number. `frame` is counted across both chapters."""
    x, y = {UPPER: (4 + frame, 33), LOWER: (10 + frame, 44), ROCK: (105, 34), MISSED: (20 + frame, 55)}[animal]
    return [float(x), float(y), float(x + 20), float(y + 8)]


def iter_faulty_tracks(step):
    """Tracks 1 and 2 switch identities at `SWAP_FRAME`, track 3 is a rock, and the `MISSED` animal has no box."""
    for frame in range(0, 2 * CHAPTER_FRAME_COUNT, step):
        animals = {1: UPPER, 2: LOWER} if frame < SWAP_FRAME else {1: LOWER, 2: UPPER}
        for track, animal in (animals | {3: ROCK}).items():
            chapter, number = divmod(frame, CHAPTER_FRAME_COUNT)
            yield (
                {"video_id": (FIRST, SECOND)[chapter], "frame": number, "track_id": track}
                | dict(zip(("x1", "y1", "x2", "y2"), get_true_box(animal, frame), strict=True))
                | {"class_name": "cod", "interpolated": False, "score": 0.9, "detection_index": ROCK - animal}
            )


def write_faulty_survey(directory, step=1, boxes=None, results=None):
    videos = [
        describe_video(write_clip(directory / "videos" / name, CHAPTER_FRAME_COUNT), name) for name in (FIRST, SECOND)
    ]
    videos[1].offset_s = videos[0].duration_s
    times_s = index_clip(directory / "videos" / FIRST).get_times_s(np.arange(CHAPTER_FRAME_COUNT))
    results = results or directory / "results"
    store_survey(Results(results), videos, list(boxes or iter_faulty_tracks(step)), times_s, step, ("cod", "ray"))
    return results


class ReviewClient:
    """Creates its own app unless `share_server_with` is given. The app's table refresher is not started."""

    def __init__(self, results, sequence=REEF, share_server_with=None, token=None):
        store, self.sequence = Results.existing(results), sequence
        app = build_app(store, TableRefresher(lambda: apply_pending_edits(store)), token)
        self.http = share_server_with.http if share_server_with else TestClient(app, base_url="http://localhost:8750")
        self.revision = None if token else self.get_json("revision")["revision"]

    def get_json(self, route, **parameters):
        response = self.http.get(f"/api/{route}", params={"sequence": self.sequence} | parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def post_edit(self, action, **arguments):
        body = {"sequence": self.sequence, "revision": self.revision, "edit": {"action": action} | arguments}
        response = self.http.post("/api/edits", json=body)
        self.revision = response.json().get("revision", self.revision)
        return response

    def apply_edit(self, action, **arguments):
        response = self.post_edit(action, **arguments)
        assert response.status_code == 200, response.text
        return response.json()

    def get_edit_error(self, action, **arguments):
        response = self.post_edit(action, **arguments)
        assert response.status_code == 400, response.text
        return response.json()["error"]

    def get_boxes(self):
        """Return the current boxes by `(track, step)`."""
        rows = self.get_json("boxes", start=0, steps=512)["current"]
        boxes = {(track, step): corners for step, track, *corners, _, _, _ in rows}
        assert len(boxes) == len(rows), "a track has two boxes in one frame"
        return boxes

    def add_missed_animal(self, first=0, last=2 * CHAPTER_FRAME_COUNT - 1, frames_per_step=1):
        def set_box(step, **arguments):
            box = get_true_box(MISSED, step * frames_per_step)
            return self.apply_edit("set_box", step=step, box=box, **arguments)["track"]

        self.apply_edit("interpolate", track=(track := set_box(last, track=set_box(first, class_name="cod"))))
        return track


def read_class_counts(results, class_name="cod"):
    return fishray.query(results, "FROM counts WHERE class_name = ?", [class_name]).to_pylist()[0]


def make_track(track_id, frames, box, video_id=FIRST, **columns):
    """Return the rows of a stationary track. With `track_id` None they are detections that no track uses."""
    row = {"video_id": video_id, "track_id": track_id, "class_name": "fish", "interpolated": False, "score": 0.9}
    row |= dict(zip(("x1", "y1", "x2", "y2"), box, strict=True)) | {"detection_index": 0}
    return [row | {"frame": frame} | columns for frame in frames]


def write_campaign(directory, tracks, results=None):
    """Write the videos that `tracks` name, with the one class `fish`. A second call replaces the tracks."""
    paths = {video_id: directory / "videos" / video_id for video_id in sorted({row["video_id"] for row in tracks})}
    videos = [
        describe_video(path if path.exists() else write_clip(path, CHAPTER_FRAME_COUNT), video_id)
        for video_id, path in paths.items()
    ]
    times_s = index_clip(paths[videos[0].video_id]).get_times_s(np.arange(CHAPTER_FRAME_COUNT))
    for file in list_imported_tracks(Results(results := results or directory / "results")):
        file.delete()
    store_survey(Results(results), videos, tracks, times_s, 1, ("fish",))
    return results
