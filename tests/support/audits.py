"""Labels for the survey of `tracked_results`, which stand for a reviewer's answers."""

import numpy as np
import pyarrow as pa

from fishray.results.labels import build_range_rows, write_imported
from fishray.results.store import Results
from fishray.results.videos import read_videos
from fishray.schemas import SCHEMAS
from tests.support.tracked_results import FRAMES


def write_labels(directory, class_names, frames=None, settings=None):
    """Label one animal of each of `class_names`, side by side, in `frames` (by video ID) or in every frame."""
    results = Results(directory)
    for video in filter(lambda video: video.has_detections, read_videos(results)):
        numbers = np.arange(FRAMES) if frames is None else np.unique(np.array(frames.get(video.video_id, []), int))
        rows = [
            {"sequence_id": video.sequence_id, "video_id": video.video_id, "frame": frame, "time_s": frame / video.fps}
            | {"x1": 20 * index, "y1": 2, "x2": 20 * index + 10, "y2": 8, "class_name": name}
            | {"count": 1, "ignore": False, "interpolated": False}
            for frame in numbers.tolist()
            for index, name in enumerate(class_names)
        ]
        labels = pa.Table.from_pylist(rows, SCHEMAS["labels"])
        write_imported(results, video.video_id, labels, build_range_rows(video, numbers), settings or {})


def group_frames(audit_frames):
    frames = {}
    for item in audit_frames:
        frames.setdefault(item.video_id, []).append(item.frame)
    return frames
