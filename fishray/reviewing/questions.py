"""The JSON body of one question, "how many animals are in this frame?", for the campaign queue and the audit."""

import numpy as np
import pyarrow.compute as pc

from fishray.corrections.box_table import BoxTable, encode_frame_keys
from fishray.corrections.overlay import SAME_BOX_IOU, find_overlaps
from fishray.corrections.review_status import read_detections
from fishray.counting.observations import find_points_in_regions
from fishray.errors import UsageError
from fishray.results.columns import stack_columns
from fishray.results.videos import Video
from fishray.reviewing.editing.builder import get_default_class_name
from fishray.reviewing.responses import Json, describe_chapter
from fishray.reviewing.sequence_cache import OpenSequence
from fishray.schemas import BOX_COLUMNS

_LOOP_OFFSETS_S = np.linspace(-0.8, 0.8, 9)
_MAX_SUGGESTIONS, _MIN_SUGGESTION_SCORE = 8, 0.1
_DEFAULT_BOX_FRACTION = 0.06  # of the frame's size


def build_question(entry: OpenSequence, video_id: str, frame: int) -> Json:
    """`boxes` are those that one key confirms. `suggestions` are uncounted detections, which a click adds."""
    sequence, index, name = entry.sequence, entry.sequence.frame_index, entry.sequence.chapters[0].sequence_id
    chapter = next((number for number, video in enumerate(sequence.chapters) if video.video_id == video_id), -1)
    key = int(encode_frame_keys(chapter, frame))
    if (step := int(index.frame_keys.searchsorted(key))) == len(index) or index.frame_keys[step] != key:
        raise UsageError(f"frame {frame} of {video_id} is not an analysed frame of {name}")
    rows = sequence.corrected.rows
    rows, video = (
        rows[rows.find_frame_slice(key, key)],
        describe_chapter(entry.sequence, entry.deployment_rows, chapter),
    )
    classes = {track: value for review in entry.reviews for track, value in review.get_track_classes(name).items()}
    is_ignored = find_points_in_regions(rows.boxes.reshape(-1, 2, 2).mean(1), video["regions"])
    # A track that no count includes, such as scenery, is only suggested.
    is_shown = rows.is_animal & (is_ignored | rows.checked | np.isin(rows.track_ids, list(classes)))
    times_s = index.sequence_times_s
    loop_steps = times_s.searchsorted(times_s[step] + _LOOP_OFFSETS_S - 1e-6).clip(0, len(index) - 1)
    return video | {
        "sequence": name,
        "revision": sequence.revision,
        "step": step,
        "frame": frame,
        "time": float(times_s[step]),
        "boxes": [
            {"track": track, "corners": _round_corners(rows.boxes[row]), "isIgnored": bool(is_ignored[row])}
            | {"className": classes.get(track, rows.class_names[row])}
            for row, track in enumerate(rows.track_ids.tolist())
            if is_shown[row]
        ],
        "suggestions": _list_suggestions(entry, sequence.chapters[chapter], frame, key, rows[is_shown]),
        "boxSize": _estimate_box_size(rows[is_shown] if is_shown.any() else sequence.tracked[:10_000], video),
        "classNames": entry.class_names,
        "defaultClassName": get_default_class_name(sequence.chapters),
        "loop": np.unique(loop_steps).tolist(),
    }


def _round_corners(box: np.ndarray) -> list[float]:
    return box.astype(float).round(2).tolist()


def _list_suggestions(entry: OpenSequence, video: Video, frame: int, key: int, shown: BoxTable) -> list[list[float]]:
    detections = read_detections(entry.results, video, ["frame", "score", *BOX_COLUMNS])
    detections = detections.filter((pc.field("frame") == frame) & (pc.field("score") >= _MIN_SUGGESTION_SCORE))
    boxes = stack_columns(detections.sort_by([("score", "descending")]), BOX_COLUMNS)
    weak = BoxTable.from_frame_keys(np.full(len(boxes), key), np.zeros(len(boxes)), boxes=boxes)
    rows, _, ious = find_overlaps(weak, shown)
    return list(map(_round_corners, np.delete(boxes, rows[ious >= SAME_BOX_IOU], 0)[:_MAX_SUGGESTIONS]))


def _estimate_box_size(rows: BoxTable, video: Json) -> list[float]:
    """Return the width and height of the box that a click adds where there is no suggestion."""
    if not len(rows):
        return [_DEFAULT_BOX_FRACTION * video[side] for side in ("width", "height")]
    return _round_corners(np.median(rows.boxes[:, 2:] - rows.boxes[:, :2], axis=0))
