"""`fishray quantise`: create an INT8 model, calibrated on the user's videos."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fishray.detector.backends.base import load_network
from fishray.detector.loading import INT8_SUFFIX, PreparedModel, fetch_model, pack_int8_model, prepare_model
from fishray.detector.postprocess import Letterbox
from fishray.detector.quantization import quantise_graph
from fishray.errors import FishrayError, UsageError
from fishray.metrics.detection_errors import FrameBoxes, measure_agreement
from fishray.progress import Progress, ignore_progress
from fishray.results.frame_reader import decode_selected_source, index_source
from fishray.settings import DetectSettings, Settings
from fishray.settings.loading import load_settings
from fishray.storage.archive import ArchiveFile, list_videos
from fishray.storage.location import Location, PathLike
from fishray.video.container import InvalidVideoError
from fishray.video.decode import Pixels
from fishray.video.scaling import FrameScaler

_MAX_VIDEOS = 50
FRAME_LIMITS = (4, 2000)


@dataclass(frozen=True)
class CalibrationSample:
    letterbox: Letterbox
    padded: Pixels  # shape (1, height, width, RGB)


def quantise_model(
    videos: PathLike,
    out: PathLike,
    model: PathLike,
    *,
    frames: int = 150,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> dict[str, Any]:
    """Quantize a detector to INT8, and compare it with float32 on frames that were not used for calibration.

    Args:
        videos: A video, or a directory of videos, local or on S3.
        out: The `.int8` file to write.
        model: `"starter"` or a model file.
        frames: The number of calibration frames, from 4 to 2,000. As many again are compared.
        config: A YAML settings file.
        overrides: Settings by dotted key, such as `{"detect.image_size": 640}`.
        progress: Called with (activity, unit, done, total).

    Returns:
        `model` (the file's path), frame and box counts, agreement fractions (`share_*`) and `network_speed_up`.

    Raises:
        UsageError: `out` exists or has another suffix, or `frames` is out of range.
        FishrayError: The model or the videos cannot be read, or the model detects nothing in them.
    """
    settings, file = load_settings(config, overrides), Location.from_path(out)
    _validate_arguments(file, frames)
    files = list_videos(Location.from_path(videos), settings.archive.exclude)
    progress("Preparing the model", "", 0, 0)
    original = prepare_model(replace(fetch_model(str(model)), int8=None))
    if original.file.is_external:
        raise UsageError(f"{model}: fishray can run this kind of model, but cannot quantize it")
    progress("Reading frames", "", 0, 0)
    samples = list(_sample_archive(files, 2 * frames, original, settings))
    calibration, compared = samples[::2], samples[1::2]
    expected, float_s = _detect_samples(original, compared, settings.detect) if compared else ([], 0)
    if not expected or not measure_agreement(expected, expected).box_count:
        raise FishrayError(f"{videos}: the model finds no animal in {len(compared)} frames; give videos that show some")
    progress("Calibrating", "", 0, 0)
    int8 = quantise_graph(original, [sample.padded for sample in calibration])
    predicted, int8_s = _detect_samples(prepare_model(replace(original.file, int8=int8)), compared, settings.detect)
    agreement = measure_agreement(predicted, expected)
    metrics = {
        "frames_calibrated": len(calibration),
        "frames_compared": len(compared),
        "boxes_compared": agreement.box_count,
        "share_found_by_both": agreement.matched_fraction,
        "share_equal": agreement.equal_fraction,
        "share_of_frames_with_same_count": agreement.same_count_fraction,
        "network_speed_up": float_s / int8_s,
    }
    file.write(pack_int8_model(original.file.suffix, original.file.content, int8, metrics))
    return {"model": file.url, **metrics}


def _validate_arguments(file: Location, frames: int) -> None:
    if not file.name.lower().endswith(INT8_SUFFIX):
        raise UsageError(f"{file}: --out must name a file that ends in {INT8_SUFFIX}")
    if file.exists():
        raise UsageError(f"{file} exists, and results may depend on it; choose another --out")
    if not FRAME_LIMITS[0] <= frames <= FRAME_LIMITS[1]:
        raise UsageError(f"--frames must be from {FRAME_LIMITS[0]} to {FRAME_LIMITS[1]:,}, not {frames}")


def _sample_archive(
    files: Sequence[ArchiveFile], count: int, model: PreparedModel, settings: Settings
) -> Iterator[CalibrationSample]:
    """Yield about `count` frames, evenly spaced over `files` and over each file's duration."""
    selected = [files[index] for index in _select_evenly(len(files), min(count // 2, _MAX_VIDEOS))]
    errors = []
    for file in selected:
        try:
            yield from _sample_video(Location(file.path), -(-count // len(selected)), model, settings)
        except (InvalidVideoError, ValueError) as error:  # skip the file: `fishray run` reports it
            errors.append(f"{file.path}: {error}")
    if len(errors) == len(selected):
        raise FishrayError(errors[0])


def _sample_video(
    source: Location, count: int, model: PreparedModel, settings: Settings
) -> Iterator[CalibrationSample]:
    index = index_source(source, settings.archive.folder_fps)
    size = settings.detect.image_size or model.image_size
    letterbox = Letterbox.from_frame_size((index.width, index.height), size, model.stride)
    scale = FrameScaler(index, letterbox.scaled_size)
    for _, frame in decode_selected_source(source, index, np.array(_select_evenly(len(index.timestamps), count))):
        if frame:
            yield CalibrationSample(letterbox, letterbox.pad_images([scale(frame)]))


def _select_evenly(length: int, count: int) -> list[int]:
    return np.unique((np.arange(count) + 0.5) * length // count).astype(int).tolist()


def _detect_samples(
    model: PreparedModel, samples: list[CalibrationSample], settings: DetectSettings
) -> tuple[list[FrameBoxes], float]:
    """Return the boxes of each of `samples`, and the median inference time per frame on one core, in seconds."""
    network, frames, durations_s = load_network(model, "openvino", "float32", 1, settings.min_score), [], []
    for sample in samples:
        started_s = time.perf_counter()
        (boxes,) = network.detect_boxes(sample.padded, sample.letterbox, settings.nms_iou or model.nms_iou)
        durations_s.append(time.perf_counter() - started_s)
        scale = max(sample.letterbox.scaled_size) / max(sample.letterbox.frame_size)
        frames.append((boxes.corners * scale, boxes.class_ids, boxes.scores))
    return frames, float(np.median(durations_s))
