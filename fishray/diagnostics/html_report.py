"""The HTML report of a diagnosis: scores, curves by threshold, and the worst false negatives and false positives."""

from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from fishray.detector.postprocess import suppress_overlaps
from fishray.diagnostics.validation import Diagnosis, ErrorAnalysis
from fishray.formats.images import decode_image_file
from fishray.html.charts import Series, draw_line_chart
from fishray.html.templating import encode_data_url, render_page
from fishray.metrics.detection import SCORE_GRID, SIZE_NAMES, ImageBoxes, classify_sizes, compute_mean_curves
from fishray.metrics.detection_errors import DetectionErrors
from fishray.video.drawing import ZoomedCrop

CROP_SIZE = (400, 300)
_CANDIDATES_PER_EXAMPLE = 10
_DUPLICATE_IOU = 0.3

_CHART_STEP = 5  # of SCORE_GRID
_CAUSE_DESCRIPTIONS = {
    "unseen": "no box fits the label, at any score",
    "low score": "a box fits, but scores below the threshold",
    "shared box": "the box that fits went to a neighbour",
    "poor box": "box and label overlap, but with an IoU below 0.5",
    "wrong class": "the box fits, but has another class",
    "background": "no label of its class is there; look for an unlabelled animal",
    "duplicate": "a better box has the label already",
}


@dataclass(frozen=True)
class BoxOutline:
    rectangle: list[float]  # x, y, width, height in pixels of the crop
    is_label: bool
    is_subject: bool
    note: str


@dataclass(frozen=True)
class ErrorExample:
    image_url: str
    outlines: list[BoxOutline]
    path: PurePosixPath
    class_name: str
    cause: str
    score: float
    size_name: str
    centre: list[int]  # in source pixels, for `explain --at`


def render_diagnosis_report(diagnosis: Diagnosis, analysis: ErrorAnalysis, examples: int) -> str:
    return render_page(
        "diagnosis.html",
        diagnosis=diagnosis,
        model_name="/".join(PurePath(diagnosis.model).parts[-2:]),
        curves=_plot_curves(analysis),
        misses=select_worst_examples(analysis, analysis.false_negatives, examples),
        false_alarms=select_worst_examples(analysis, analysis.false_positives, examples),
        meanings=_CAUSE_DESCRIPTIONS,
        picture_size=CROP_SIZE,
    )


def select_worst_examples(analysis: ErrorAnalysis, errors: DetectionErrors, count: int) -> list[ErrorExample]:
    return [_build_example(analysis, errors, rank) for rank in select_diverse_ranks(errors, count)]


def select_diverse_ranks(errors: DetectionErrors, count: int) -> list[int]:
    """Return the ranks of `count` errors, preferring one per image and position, since video frames repeat them."""
    boxes, rows = errors.boxes, errors.rows
    _, first_in_image = np.unique(boxes.image_indices[rows], return_index=True)
    first_in_image = np.sort(first_in_image)[: _CANDIDATES_PER_EXAMPLE * count]
    leading, priorities = rows[first_in_image], 1 / (1 + first_in_image)
    distinct = suppress_overlaps(boxes.corners[leading], priorities, boxes.class_ids[leading], _DUPLICATE_IOU)
    preferred = [*first_in_image[distinct].tolist(), *first_in_image.tolist(), *range(min(count, len(rows)))]
    return sorted(list(dict.fromkeys(preferred))[:count])


def _build_example(analysis: ErrorAnalysis, errors: DetectionErrors, rank: int) -> ErrorExample:
    boxes, row = errors.boxes, int(errors.rows[rank])
    image = int(boxes.image_indices[row])
    file, frame_size = analysis.validation.files[image], analysis.validation.frame_sizes[image]
    corners = _to_pixels(boxes, row, frame_size)
    crop = ZoomedCrop.from_box(corners, frame_size, CROP_SIZE)
    matching = analysis.validation.matching
    outlines = [
        _build_outline(analysis, crop, table, other_row, is_subject=table is boxes and other_row == row)
        for table in (matching.labels, matching.predictions)
        for other_row in table.get_rows(image)
        if table.scores[other_row] >= analysis.threshold
    ]
    return ErrorExample(
        image_url=encode_data_url(crop.crop_image(decode_image_file(file)), 75),
        outlines=sorted(filter(_is_in_view, outlines), key=lambda outline: outline.is_subject),
        path=PurePosixPath(file.url),
        class_name=analysis.validation.class_names[boxes.class_ids[row]],
        cause=str(errors.causes[rank]),
        score=float(errors.scores[rank]),
        size_name=SIZE_NAMES[classify_sizes(boxes.area_fractions[[row]])[0]],
        centre=corners.reshape(2, 2).mean(0).round().astype(int).tolist(),
    )


def _build_outline(
    analysis: ErrorAnalysis, crop: ZoomedCrop, boxes: ImageBoxes, row: int, is_subject: bool
) -> BoxOutline:
    validation = analysis.validation
    x1, y1, x2, y2 = crop.transform_box(_to_pixels(boxes, row, validation.frame_sizes[boxes.image_indices[row]]))
    is_label, name = boxes is validation.matching.labels, validation.class_names[boxes.class_ids[row]]
    note = f"label: {name}" if is_label else f"model: {name} {boxes.scores[row]:.2f}"
    return BoxOutline([round(value, 1) for value in (x1, y1, x2 - x1, y2 - y1)], is_label, is_subject, note)


def _to_pixels(boxes: ImageBoxes, row: int, frame_size: tuple[int, int]) -> NDArray[np.float64]:
    return boxes.corners[row].clip(0, 1) * np.tile(frame_size, 2)


def _is_in_view(outline: BoxOutline) -> bool:
    x, y, width, height = outline.rectangle
    return -width <= x <= CROP_SIZE[0] and -height <= y <= CROP_SIZE[1]


def _plot_curves(analysis: ErrorAnalysis) -> Markup:
    scores = SCORE_GRID[::_CHART_STEP].tolist()
    curves = compute_mean_curves(analysis.rankings)[:, ::_CHART_STEP].tolist()
    lines = [Series(name, scores, curve) for name, curve in zip(("Precision", "Recall", "F1"), curves, strict=True)]
    marker = Series(f"Threshold {analysis.threshold:g}", [analysis.threshold] * 2, [0.0, 1.0])
    return draw_line_chart([*lines, marker], "Score threshold", "Mean over classes", from_zero=True)
