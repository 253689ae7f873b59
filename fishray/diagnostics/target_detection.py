"""Selects the detection to explain, from an image file or a results directory."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fishray.detector.backends.base import NetworkPool
from fishray.detector.loading import ModelFile, PreparedModel
from fishray.detector.postprocess import Letterbox, decode_boxes
from fishray.errors import FishrayError, UsageError
from fishray.pipeline.models import fetch_stored_model
from fishray.results.frame_reader import FrameReader
from fishray.results.readers import read_box_rows
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS
from fishray.settings import DetectSettings
from fishray.video.decode import Pixels
from fishray.video.drawing import Corners


@dataclass(frozen=True)
class DetectionSelector:
    """Filters on detections. The match with the highest score is selected."""

    frame: int | None = None
    detection: int | None = None
    track: int | None = None
    at: tuple[float, float] | None = None

    def __str__(self) -> str:
        options = {name: value for name, value in vars(self).items() if value is not None}
        if self.at:
            options["at"] = f"{self.at[0]:g},{self.at[1]:g}"
        return " ".join(f"--{name} {value}" for name, value in options.items())


@dataclass(frozen=True)
class TargetDetection:
    frame: int | None
    detection_index: int
    class_name: str | None
    score: float | None
    corners: Corners  # in the source's pixels

    @property
    def tag(self) -> str:
        return (self.class_name or "box") + ("" if self.score is None else f" {self.score:.2f}")


def detect_target(
    source: str,
    model: PreparedModel,
    pool: NetworkPool,
    letterbox: Letterbox,
    scaled: Pixels,
    settings: DetectSettings,
    selector: DetectionSelector,
) -> TargetDetection:
    """Run the model on `scaled` and select among the boxes that `fishray run` would store."""
    [(edges, logits)] = pool(letterbox.pad_images([scaled]))
    boxes = decode_boxes(edges, logits, model.strides, letterbox, settings.min_score, settings.nms_iou or model.nms_iou)
    columns = dict(zip(BOX_COLUMNS, boxes.corners.T, strict=True)) | {
        "detection_index": np.arange(len(boxes.scores)),
        "class_name": pa.array(model.class_names).take(boxes.class_ids),
        "score": boxes.scores,
    }
    if not len(boxes.scores):
        raise FishrayError(f"{source}: the model finds nothing that scores detect.min_score, {settings.min_score:g}")
    return _select_target(pa.table(columns), selector, source)


def read_stored_target(results: Results, video: Video, selector: DetectionSelector) -> TargetDetection:
    if selector.frame is None and selector.detection is not None:
        raise UsageError("--detection is an index within a frame, so it needs --frame")
    rows = read_box_rows(results, "detections" if selector.track is None else "tracks", video, with_scenery=True)
    if selector.track is not None:
        rows = rows.filter((pc.field("track_id") == selector.track) & ~pc.field("interpolated"))
    if selector.frame is not None and len(rows):
        nearest = rows["frame"][int(np.abs(rows["frame"].to_numpy() - float(selector.frame)).argmin())].as_py()
        if nearest != selector.frame:
            raise UsageError(
                f"{video.video_id}: no detection matches {selector}; the nearest frame with one is {nearest}"
            )
        rows = rows.filter(pc.field("frame") == nearest)
    return _select_target(rows, selector, video.video_id)


def fetch_video_model(results: Results, video: Video) -> ModelFile:
    """Fetch the model that made the detections of `video`, and verify its hash."""
    sha256 = results.read_settings("detections", video.video_id).get("model_sha256")
    if not sha256 or not video.model:
        raise UsageError(f"{video.video_id}: its detections were imported; name a model with --model")
    return fetch_stored_model(results, video.model, sha256)


def read_source_frame(reader: FrameReader, video: Video, frame: int, size: tuple[int, int] | None = None) -> Pixels:
    for _, pixels in list(reader.iter_frames(frame, frame + 1, size)):
        return pixels
    raise FishrayError(f"{video.path}: frame {frame} cannot be decoded")


def _select_target(rows: pa.Table, selector: DetectionSelector, source: str) -> TargetDetection:
    x1, y1, x2, y2 = map(pc.field, BOX_COLUMNS)
    matches = rows.filter((x2 > x1) & (y2 > y1))
    if selector.detection is not None:
        matches = matches.filter(pc.field("detection_index") == selector.detection)
    if selector.at:
        x, y = map(float, selector.at)
        matches = matches.filter((x1 <= x) & (x2 >= x) & (y1 <= y) & (y2 >= y))
    if not len(matches):
        reason = f"no detection matches {selector}" if str(selector) else "has no detection"
        raise UsageError(f"{source}: {reason}" + (f"; there are {len(rows):,}, numbered from 0" if len(rows) else ""))
    [row] = matches.sort_by([("score", "descending")]).slice(0, 1).to_pylist()
    corners = row["x1"], row["y1"], row["x2"], row["y2"]
    return TargetDetection(row.get("frame"), row["detection_index"], row["class_name"], row["score"], corners)
