"""Runs a detector as ultralytics' validator does, and derives its scores, best threshold and errors."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fishray.detector import postprocess
from fishray.detector.backends.base import NetworkPool
from fishray.detector.loading import PreparedModel
from fishray.detector.postprocess import (
    Boxes,
    Letterbox,
    decode_validation_boxes,
    map_boxes_to_frame,
    plan_validation_letterboxes,
)
from fishray.detector.tiling import Tiler, count_small_boxes, iter_small_box_warnings
from fishray.errors import format_name_list
from fishray.formats.images import decode_image_file, read_image, resize_image
from fishray.formats.yolo import LabelledImage
from fishray.metrics.detection import (
    SCORE_GRID,
    SIZE_NAMES,
    DetectionCounts,
    ImageBoxes,
    Matching,
    Ranking,
    compute_mean_curves,
    find_best_f1_index,
    rank_classes,
    select_labelled_rankings,
)
from fishray.metrics.detection_errors import DetectionErrors, find_false_negatives, find_false_positives
from fishray.settings import Settings
from fishray.storage.location import Location

_BoxColumns = tuple[NDArray, NDArray, NDArray]  # corners, class ids and scores of one image

PAPER_SCORE = 0.25
_MIN_RELIABLE_LABELS = 100
_MAX_SUGGESTED_THRESHOLD = 0.95


@dataclass(frozen=True)
class ValidationRun:
    """Predictions matched to labels. Image indices refer to `files`."""

    files: list[Location]
    frame_sizes: list[tuple[int, int]]
    class_names: list[str]
    matching: Matching
    image_size: int
    backend: str
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DetectionScores:
    """Precision, recall and mAP are means over the classes that have labels, as in ultralytics; None without labels."""

    precision: float | None
    recall: float | None
    map50: float | None
    map50_95: float | None
    labels: int
    at_0_25: DetectionCounts
    at_threshold: DetectionCounts

    @classmethod
    def from_rankings(cls, rankings: Sequence[Ranking], best_index: int, threshold: float) -> Self:
        at_paper, at_threshold = (DetectionCounts.from_rankings(rankings, score) for score in (PAPER_SCORE, threshold))
        if not (scored := select_labelled_rankings(rankings)):
            return cls(None, None, None, None, 0, at_paper, at_threshold)
        precision, recall, _ = compute_mean_curves(scored)[:, best_index].tolist()
        by_iou = np.mean([ranking.average_precisions for ranking in scored], axis=0)
        labels = sum(ranking.label_count for ranking in scored)
        return cls(precision, recall, float(by_iou[0]), float(by_iou.mean()), labels, at_paper, at_threshold)


@dataclass(frozen=True)
class Diagnosis:
    data: str
    split: str
    model: str
    images: int
    image_size: int
    backend: str
    overall: DetectionScores
    classes: dict[str, DetectionScores]
    sizes: dict[str, DetectionScores]
    threshold: float  # maximizes F1; 0.25 if there is no suggestion
    suggested_settings: dict[str, float]  # `overrides` for `run` and `track`; empty if there is no suggestion
    misses: dict[str, int]  # by cause, at the threshold
    false_alarms: dict[str, int]
    warnings: list[str]
    files: list[str] = field(default_factory=list)

    @property
    def suggested_options(self) -> str:
        return " ".join(f"--set {key}={value:g}" for key, value in self.suggested_settings.items())

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)


def run_validation(
    model: PreparedModel,
    images: Sequence[LabelledImage],
    class_ids: list[int] | None,
    settings: Settings,
    on_progress: Callable[[int, int], None],
) -> ValidationRun:
    """Run `model` on `images`. `class_ids` maps the data set's class ids to the model's; None ignores classes."""
    images = sorted(images, key=lambda image: str(image.path))  # the validator's order for equal aspect ratios
    files = [Location(image.path.as_posix()) for image in images]
    frame_sizes = [read_image(file)[1] for file in files]  # also detects corrupt images before inference
    image_size = settings.detect.image_size or model.image_size
    labels = ImageBoxes.from_images([_convert_labels(image, class_ids) for image in images])
    # The limit is at least the largest label count of an image, so that it does not reduce recall.
    max_boxes = int(np.bincount(labels.image_indices).max(initial=postprocess.MAX_BOXES))
    pool = NetworkPool(model, settings, postprocess.MIN_SCORE, len(images))
    letterboxes = plan_validation_letterboxes(frame_sizes, image_size, model.stride)
    nms_iou, any_class = settings.detect.nms_iou or model.nms_iou, class_ids is None
    tile_px = settings.detect.tile_px
    tiler = Tiler(tile_px, image_size, model.stride, pool.batch_size) if tile_px else None
    predictor = _ValidationPredictor(model, pool, files, letterboxes, nms_iou, max_boxes, any_class, tiler)
    matching = Matching.from_boxes(predictor.predict_all(on_progress), labels)
    class_names = ["any class"] if class_ids is None else model.class_names
    by_image = zip(images, frame_sizes, strict=True)
    counts = (count_small_boxes(image.boxes[:, 2:] * size, size, image_size, tile_px) for image, size in by_image)
    warnings = list(iter_small_box_warnings(counts, "labels", "detect"))
    return ValidationRun(files, frame_sizes, class_names, matching, image_size, pool.name, warnings)


class ErrorAnalysis:
    """The best threshold of a validation run, and the errors at that threshold."""

    def __init__(self, validation: ValidationRun, settings: Settings) -> None:
        self.validation, self._settings = validation, settings
        self.rankings = rank_classes(validation.matching, len(validation.class_names))
        self._best_index = find_best_f1_index(self.rankings)
        best = min(round(float(SCORE_GRID[self._best_index]), 2), _MAX_SUGGESTED_THRESHOLD)
        best = max(best, settings.detect.min_score)  # boxes below `min_score` are never stored
        self._can_suggest = DetectionCounts.from_rankings(self.rankings, best).hits > 0
        self.threshold = best if self._can_suggest else PAPER_SCORE
        self.false_negatives = find_false_negatives(validation.matching, self.threshold)
        self.false_positives = find_false_positives(validation.matching, self.threshold)

    def build_diagnosis(self, data: str, split: str, model: str) -> Diagnosis:
        validation, names = self.validation, self.validation.class_names
        by_size = {name: rank_classes(validation.matching, len(names), size) for size, name in enumerate(SIZE_NAMES)}
        return Diagnosis(
            data=data,
            split=split,
            model=model,
            images=len(validation.files),
            image_size=validation.image_size,
            backend=validation.backend,
            overall=self._compute_scores(self.rankings),
            classes={name: self._compute_scores([ranking]) for name, ranking in zip(names, self.rankings, strict=True)},
            sizes={name: self._compute_scores(rankings) for name, rankings in by_size.items()},
            threshold=self.threshold,
            suggested_settings=suggest_tracker_settings(self.threshold, self._settings) if self._can_suggest else {},
            misses=dict(Counter(self.false_negatives.causes.tolist()).most_common()),
            false_alarms=dict(Counter(self.false_positives.causes.tolist()).most_common()),
            warnings=list(self._iter_warnings(split)),
        )

    def build_error_table(self) -> pa.Table:
        """Return the false negatives, then the false positives, worst first, with corners in source pixels."""
        errors = {"miss": self.false_negatives, "false alarm": self.false_positives}
        return pa.concat_tables(self._build_error_rows(*item) for item in errors.items())

    def _compute_scores(self, rankings: Sequence[Ranking]) -> DetectionScores:
        return DetectionScores.from_rankings(rankings, self._best_index, self.threshold)

    def _build_error_rows(self, kind: str, errors: DetectionErrors) -> pa.Table:
        boxes, rows, validation = errors.boxes, errors.rows, self.validation
        corners = boxes.corners[rows].clip(0, 1) * np.tile(validation.frame_sizes, 2)[boxes.image_indices[rows]]
        columns = {
            "mistake": pa.repeat(kind, len(rows)),
            "cause": pa.array(errors.causes.tolist(), pa.string()),
            "image": pa.array([file.url for file in validation.files]).take(boxes.image_indices[rows]),
            "class_name": pa.array(validation.class_names).take(boxes.class_ids[rows]),
            "score": pa.array(errors.scores.round(3), mask=errors.scores == 0),
        }
        return pa.table(columns | dict(zip(("x1", "y1", "x2", "y2"), corners.round(1).T, strict=True)))

    def _iter_warnings(self, split: str) -> Iterator[str]:
        yield from self.validation.warnings
        if not self._can_suggest:
            yield "no box scoring at least detect.min_score matches a label, so no threshold is suggested"
        if split == "train":
            yield "a model scores better on its training images than on new video; choose the threshold on val"
        if split == "test" and self._can_suggest:
            yield "the threshold was chosen on the test images, so scores at it are optimistic; choose it on val"
        if (count := len(self.validation.matching.labels)) < _MIN_RELIABLE_LABELS:
            yield f"with only {count} labels, the scores and the threshold are imprecise"
        by_name = zip(self.validation.class_names, self.rankings, strict=True)
        if absent := [name for name, ranking in by_name if not ranking.label_count]:
            yield f"the means leave out the classes that have no labels here: {format_name_list(absent)}"


def suggest_tracker_settings(threshold: float, settings: Settings) -> dict[str, float]:
    """Return overrides that set the high-score thresholds to `threshold`, and cap the low-score ones at it."""
    tracker, linker = settings.tracker, settings.tracker.linker
    keys = ["high_score", "new_track_score"]
    keys += ["low_score"] if threshold < tracker.low_score else []
    keys += ["linker.min_track_score"] if linker else []
    keys += ["linker.min_box_score"] if linker and threshold < linker.min_box_score else []
    return {f"tracker.{key}": threshold for key in keys}


def _convert_labels(image: LabelledImage, class_ids: list[int] | None) -> _BoxColumns:
    """Convert YOLO rows to corners and model class ids, dropping duplicate rows."""
    rows = np.unique(np.column_stack([image.class_ids, image.boxes]), axis=0)
    dataset_ids, centres, sides = rows[:, 0].astype(np.int64), rows[:, 1:3], rows[:, 3:]
    ids = np.zeros_like(dataset_ids) if class_ids is None else np.take(class_ids, dataset_ids)
    return np.hstack([centres - sides / 2, centres + sides / 2]), ids, np.ones(len(rows))


@dataclass(frozen=True)
class _ValidationPredictor:
    model: PreparedModel
    pool: NetworkPool
    files: list[Location]
    letterboxes: dict[int, Letterbox]
    nms_iou: float
    max_boxes: int
    any_class: bool
    tiler: Tiler | None

    def predict_all(self, on_progress: Callable[[int, int], None]) -> ImageBoxes:
        """Predict every image, grouped by input size because each new size triggers a compilation."""
        by_size = itertools.groupby(self.letterboxes, lambda image: self.letterboxes[image].input_size)
        batches = [batch for _, images in by_size for batch in self.pool.split_batches(list(images))]
        predictions = {}
        for image, boxes in zip(self.letterboxes, self.pool.map_batches(self._predict_batch, batches), strict=True):
            predictions[image] = boxes
            on_progress(len(predictions), len(self.files))
        return ImageBoxes.from_images([predictions[image] for image in range(len(predictions))])

    def _predict_batch(self, images: Sequence[int]) -> list[_BoxColumns]:
        if self.tiler:
            return [self._predict_tiled(self.tiler, image) for image in images]
        outputs = self.pool(np.concatenate([self._load_input(image) for image in images]))
        return [self._decode_output(image, *output) for image, output in zip(images, outputs, strict=True)]

    def _load_input(self, image: int) -> NDArray[np.uint8]:
        letterbox = self.letterboxes[image]
        return letterbox.pad_images([resize_image(decode_image_file(self.files[image]), letterbox.scaled_size)])

    def _decode_output(self, image: int, edges: NDArray, logits: NDArray) -> _BoxColumns:
        boxes = self._decode_boxes(self.letterboxes[image], edges, logits)
        return self.letterboxes[image].to_normalized(boxes.corners), boxes.class_ids, boxes.scores

    def _predict_tiled(self, tiler: Tiler, image: int) -> _BoxColumns:
        def detect(tiles: NDArray[np.uint8], letterbox: Letterbox) -> list[Boxes]:
            decoded = (self._decode_boxes(letterbox, *output) for output in self.pool(tiles))
            return [map_boxes_to_frame(boxes.corners, boxes.scores, boxes.class_ids, letterbox) for boxes in decoded]

        boxes = tiler.detect_frame(decode_image_file(self.files[image]), detect, self.max_boxes)
        return boxes.corners / np.tile(self.letterboxes[image].frame_size, 2), boxes.class_ids, boxes.scores

    def _decode_boxes(self, letterbox: Letterbox, edges: NDArray, logits: NDArray) -> Boxes:
        logits, strides = logits.max(0, keepdims=True) if self.any_class else logits, self.model.strides
        return decode_validation_boxes(edges, logits, strides, letterbox.input_size, self.nms_iou, self.max_boxes)
