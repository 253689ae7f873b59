"""`fishray explain`: the RISE importance map of one detection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fishray.detector.backends.base import NetworkPool
from fishray.detector.loading import PreparedModel, fetch_model, find_class_id, prepare_model
from fishray.detector.postprocess import Letterbox
from fishray.detector.tiling import compute_network_scale
from fishray.diagnostics import target_detection
from fishray.diagnostics.saliency import MIN_SCORE, ImportanceMap, MaskScorer, RandomMasks, draw_importance
from fishray.diagnostics.target_detection import DetectionSelector, TargetDetection, detect_target, read_source_frame
from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.formats.images import IMAGE_SUFFIXES, decode_image_file, resize_image
from fishray.progress import Progress, ignore_progress
from fishray.results.frame_reader import FrameReader
from fishray.results.readers import choose_video
from fishray.results.run_records import validate_outside_archive, validate_outside_tables
from fishray.results.store import Results, make_file_stem
from fishray.results.videos import read_videos
from fishray.settings import Settings
from fishray.settings.loading import load_settings
from fishray.storage.files import validate_output_file, write_chunks
from fishray.storage.location import Location, PathLike
from fishray.video.decode import Pixels
from fishray.video.encode import encode_image

_LIMITS = {"masks": (16, 100_000), "cells": (1, 64)}
_DEFAULT_LIMITS = (0, 2**63 - 1)
_FORMATS: dict[str, Literal["jpeg", "png", "webp"]] = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
_MIN_PEAK_TO_NOISE = 5  # the maximum of pure noise over a frame is about 4 standard errors


@dataclass(frozen=True)
class Explanation:
    path: str
    subject: TargetDetection
    masks: int
    cell_px: int  # at the network's scale, as is `importance`
    share_in_box: float | None  # fraction of the significant importance; None if there is none
    box_share_of_frame: float  # the expected `share_in_box` of a uniform map
    peak_to_noise: float
    warnings: list[str]
    importance: NDArray[np.float32] = field(repr=False)


def explain_detection(
    source: PathLike,
    out: PathLike | None = None,
    *,
    model: PathLike | None = None,
    video: str | None = None,
    frame: int | None = None,
    detection: int | None = None,
    track: int | None = None,
    at: tuple[float, float] | None = None,
    masks: int = 1000,
    cells: int = 4,
    seed: int = 0,
    replace: bool = False,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> Explanation:
    """Write an image of the RISE importance map of the highest-scoring detection that matches the filters.

    Args:
        source: Image file or results directory.
        out: PNG, JPEG or WebP file. By default it is named after the detection.
        model: Model file. Required for an image; for results, defaults to the model that made the detections.
        video, frame, detection, track: Filters: video name, frame number, index within the frame, and track id.
        at: Filter: a point (x, y) inside the box, in source pixels.
        masks: Number of random masks (16 to 100,000).
        cells: Approximate number of mask cells along each side of the box (1 to 64).
        seed: Seed of the masks.
        replace: Overwrite `out` if it exists.
        config: YAML settings file.
        overrides: Settings by dotted key; they take precedence over `config`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The output path, the detection, and the map at the network's input scale.

    Raises:
        UsageError: An argument is invalid, or no detection matches.
        FishrayError: The image is unreadable, or the model detects nothing there.
    """
    _check_limits(masks=masks, cells=cells, seed=seed, frame=frame, detection=detection, track=track)
    location, file = Location.from_path(source), _validate_output_file(out, source, replace) if out else None
    selector = DetectionSelector(frame, detection, track, at)
    request = _ExplanationRequest(selector, load_settings(config, overrides), masks, file)
    progress("Preparing the model", "", 0, 0)
    if _get_suffix(location) in IMAGE_SUFFIXES:
        inputs = _prepare_from_image(location, model, video, request)
    else:
        inputs = _prepare_from_results(_open_results_directory(location), model, video, request)
    grids = RandomMasks.from_box(inputs.scorer.box, inputs.scorer.letterbox.scaled_size, cells, seed)
    importance = ImportanceMap.from_responses(grids, _compute_responses(inputs.scorer, grids, masks, progress))
    heatmap = draw_importance(inputs.pixels, importance.significant_values, inputs.target, inputs.title)
    write_chunks(inputs.file, [encode_image(heatmap, _FORMATS[_get_suffix(inputs.file)], 90)])
    box, is_noisy = inputs.scorer.box, importance.peak_to_noise < _MIN_PEAK_TO_NOISE
    return Explanation(
        path=inputs.file.url,
        subject=inputs.target,
        masks=masks,
        cell_px=grids.cell_px,
        share_in_box=importance.compute_fraction_inside(box),
        box_share_of_frame=float((box[2:] - box[:2]).prod()),
        peak_to_noise=importance.peak_to_noise,
        warnings=inputs.warnings + ["the map is mostly noise; raise --masks, or lower --cells"] * is_noisy,
        importance=importance.values,
    )


@dataclass(frozen=True)
class _ExplanationInput:
    """The selected detection, its image, and the output file."""

    title: str
    target: TargetDetection
    pixels: Pixels
    scorer: MaskScorer
    file: Location
    warnings: list[str]


@dataclass(frozen=True)
class _ExplanationRequest:
    selector: DetectionSelector
    settings: Settings
    mask_count: int
    output_file: Location | None

    def create_pool(self, model: PreparedModel) -> NetworkPool:
        return NetworkPool(model, self.settings, min(MIN_SCORE, self.settings.detect.min_score), self.mask_count)

    def fit_letterbox(self, model: PreparedModel, pixels: Pixels, stored: Mapping[str, Any]) -> Letterbox:
        """`stored` holds the settings of the detection. With tiles, the whole frame gets a tile's scale."""
        detect, frame_size = self.settings.detect, (pixels.shape[1], pixels.shape[0])
        image_size = detect.image_size or stored.get("image_size", model.image_size)
        scale = compute_network_scale(frame_size, image_size, detect.tile_px or stored.get("tile_px"))
        return Letterbox.from_frame_size(frame_size, round(scale * max(frame_size)), model.stride)


def _prepare_from_image(
    image: Location, model_name: PathLike | None, video: str | None, request: _ExplanationRequest
) -> _ExplanationInput:
    if (video, request.selector.frame, request.selector.track) != (None, None, None):
        raise UsageError(f"{image} is an image, but --video, --frame and --track are for a results directory")
    if not model_name:
        raise UsageError(f"{image} is an image, so it needs --model")
    pixels, model = decode_image_file(image), prepare_model(fetch_model(str(model_name)))
    pool, letterbox = request.create_pool(model), request.fit_letterbox(model, pixels, {})
    scaled = resize_image(pixels, letterbox.scaled_size)
    target = detect_target(str(image), model, pool, letterbox, scaled, request.settings.detect, request.selector)
    name = f"{PurePosixPath(image.name).stem}-importance-{target.detection_index}.png"
    file = request.output_file or Location.from_path(name)
    title = f"{image.name}, detection {target.detection_index}"
    return _ExplanationInput(title, target, pixels, _create_scorer(model, pool, letterbox, scaled, target), file, [])


def _prepare_from_results(
    results: Results, model_name: PathLike | None, video_name: str | None, request: _ExplanationRequest
) -> _ExplanationInput:
    table = "detections" if request.selector.track is None else "tracks"
    video = choose_video(results, table, read_videos(results), video_name)
    target = target_detection.read_stored_target(results, video, request.selector)
    stored = results.read_settings("detections", video.video_id)
    assert target.frame is not None
    name = f"{make_file_stem(video.video_id)}-frame-{target.frame}-detection-{target.detection_index}.png"
    file = request.output_file or results.root / "explanations" / name
    validate_outside_archive(results, validate_outside_tables(results, file))
    model_file = fetch_model(str(model_name)) if model_name else target_detection.fetch_video_model(results, video)
    model = prepare_model(model_file)
    is_same_model, reader = model.file.sha256 == stored.get("model_sha256"), FrameReader(results, video)
    pixels = read_source_frame(reader, video, target.frame)
    letterbox = request.fit_letterbox(model, pixels, stored if is_same_model else {})
    scaled = read_source_frame(reader, video, target.frame, letterbox.scaled_size)
    title = f"{video.video_id}, frame {target.frame}, detection {target.detection_index}"
    warnings = [] if is_same_model else [f"another model made this detection; the map is that of {model.file.name}"]
    scorer = _create_scorer(model, request.create_pool(model), letterbox, scaled, target)
    return _ExplanationInput(title, target, pixels, scorer, file, warnings)


def _create_scorer(
    model: PreparedModel, pool: NetworkPool, letterbox: Letterbox, scaled: Pixels, target: TargetDetection
) -> MaskScorer:
    class_id = None if target.class_name is None else find_class_id(model, target.class_name)
    if class_id is None and target.class_name is not None:
        listed = format_name_list(model.class_names)
        raise UsageError(f"{model.file.name} has no class '{target.class_name}', only {listed}")
    box = np.divide(target.corners, np.tile(letterbox.frame_size, 2)).clip(0, 1)
    scorer = MaskScorer(pool, model.strides, letterbox, scaled, box, class_id)
    if not (box[2:] > box[:2]).all() or not scorer.score_unmasked():
        raise FishrayError(f"{model.file.name} has no detection that overlaps this box and scores {MIN_SCORE} or more")
    return scorer


def _compute_responses(scorer: MaskScorer, grids: RandomMasks, count: int, progress: Progress) -> list[float]:
    def score_masks(indices: Sequence[int]) -> list[float]:
        return scorer.score_masked([grids[index] for index in indices])

    responses = []
    for response in scorer.pool.map_batches(score_masks, scorer.pool.split_batches(range(count))):
        responses.append(response)
        progress("Masking", "masks", len(responses), count)
    return responses


def _open_results_directory(path: Location) -> Results:
    if path.exists() and path.get_info()["type"] == "file":
        raise UsageError(f"{path}: not an image or results directory; for a video, give the results of `fishray run`")
    return Results.existing(path.url)


def _check_limits(**values: int | None) -> None:
    for name, value in values.items():
        minimum, maximum = _LIMITS.get(name, _DEFAULT_LIMITS)
        if value is not None and not minimum <= value <= maximum:
            raise UsageError(f"--{name} must be from {minimum} to {maximum:,}, not {value}")


def _validate_output_file(out: PathLike, source: PathLike, replace: bool) -> Location:
    file = Location.from_path(out)
    if file == Location.from_path(source) and _get_suffix(file) in _FORMATS:
        raise UsageError(f"{file} is the image to explain; choose another --out")
    return validate_output_file(file, tuple(_FORMATS), replace)


def _get_suffix(file: Location) -> str:
    return PurePosixPath(file.name).suffix.lower()
