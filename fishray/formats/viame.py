"""VIAME CSV, as DIVE reads and writes it: id, image or time, frame, box, confidence, length, classes, attributes."""

import csv
import io
import itertools
import math
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fishray.errors import FishrayError, format_name_list
from fishray.formats import annotations as shared
from fishray.formats.annotations import Annotations, Box
from fishray.formats.tabular.writers import escape_formula, unescape_formula
from fishray.formats.viame_rate import Timestamp, infer_fps, parse_timestamp, validate_declared_fps
from fishray.storage.archive import VIDEO_SUFFIXES
from fishray.storage.files import read_text

ID, TIME_OR_IMAGE, FRAME, LEFT, TOP, RIGHT, BOTTOM, CONFIDENCE, LENGTH, CLASSES = range(10)
_HEADER = ["# id", "time", "frame", "left", "top", "right", "bottom", "confidence", "length", "class", "score"]
_VIDEO_KEY, _RATE_KEY, _FRAMES_KEY = "fishray video", "fishray video rate", "fishray frames"
_RANGES_PER_ROW = 200
# DIVE drops comments but keeps track attributes, so each track repeats the rate and the fully labelled frames.
_SAMPLING_ATTRIBUTE = "fishray"
_SAMPLING = re.compile(r"fps=([^:]+):(?:frames=([\d/+-]*)|crc=([0-9a-f]{8}))")
_MAX_ATTRIBUTE_RANGES = 8  # DIVE writes a track attribute on every row
_FIRST_SEPARATOR = re.compile(r'^[ "]*[+-]?[\d.]+[ "]*([,;\t|])', re.MULTILINE)
_COMMENT_SEPARATOR = re.compile(r"^\W*#[^,;\t\n]*([,;\t])", re.MULTILINE)
_SEPARATOR_LINE = re.compile(r'\A"?sep=."?')  # read by Excel
_EXTRA = re.compile(r"\((atr|trk-atr|kp|note|hole|[+-]?poly)\)\s*(\S*)\s*(.*)", re.DOTALL)
_IMAGE = re.compile(r".*\.(bmp|jpe?g|png|tiff?|webp)", re.IGNORECASE)


def read_viame(path: str, fps: float | None = None) -> list[Annotations]:
    """`fps` overrides the rate that the file declares or implies."""
    shared.check_file_size(path)
    text, parser = _SEPARATOR_LINE.sub("", unicodedata.normalize("NFC", read_text(path))), _ViameParser()
    separator = _FIRST_SEPARATOR.search(text) or _COMMENT_SEPARATOR.search(text)
    delimiter = separator[1] if separator else ","
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            parser.add_row([cell.replace("\N{NO-BREAK SPACE}", " ").strip() for cell in row])
    except (ValueError, csv.Error) as error:
        raise FishrayError(f"{path}, line {rows.line_num}: {error}") from None
    try:
        return [parser.to_annotations(fps)]
    except ValueError as error:
        raise FishrayError(f"{path}: {error}") from None


def format_viame(annotations: Annotations) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(itertools.chain(_iter_comment_rows(annotations), _iter_box_rows(annotations)))
    return text.getvalue().encode()


@dataclass
class _ViameParser:
    boxes: list[Box] = field(default_factory=list)
    metadata: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # `key: value` in comments
    timestamps: set[Timestamp] = field(default_factory=set)
    image_names: dict[int, str] = field(default_factory=dict)  # by frame
    video_names: set[str] = field(default_factory=set)  # in column 2
    samplings: set[str] = field(default_factory=set)  # values of _SAMPLING_ATTRIBUTE

    def add_row(self, cells: list[str]) -> None:
        if cells and cells[ID].startswith("#"):
            self._add_comment(cells)
        elif any(cells):
            self.boxes.append(_parse_box(cells))
            shared.check_box_count(len(self.boxes))
            self._add_time_or_image(cells[TIME_OR_IMAGE], self.boxes[-1].frame)
            prefix = f"(trk-atr) {_SAMPLING_ATTRIBUTE} "
            self.samplings.update(cell.removeprefix(prefix) for cell in cells[CLASSES:] if cell.startswith(prefix))

    def _add_comment(self, cells: list[str]) -> None:
        for key, _, value in (cell.lstrip("# ").partition(":") for cell in cells):
            self.metadata[key.strip().lower()].append(value.strip())

    def _add_time_or_image(self, text: str, frame: int) -> None:
        if timestamp := parse_timestamp(text, frame):
            self.timestamps.add(timestamp)
        elif _IMAGE.fullmatch(text) and self.image_names.setdefault(frame, text) != text:
            raise ValueError(f"frame {frame} is both '{self.image_names[frame][:80]}' and '{text[:80]}'")
        elif text.lower().endswith(VIDEO_SUFFIXES):
            self.video_names.add(text)

    def to_annotations(self, fps_override: float | None) -> Annotations:
        if not self.boxes and not self.metadata:
            raise ValueError("the file is empty")
        for names in (self.video_names, set(self.metadata[_VIDEO_KEY])):
            if len(names) > 1:
                raise ValueError(f"it labels several videos ({format_name_list(sorted(names))}); write one file each")
        shared.check_unique_track_frames(self.boxes)
        exported = self._parse_sampling()
        if (frame_ranges := self.metadata.get(_FRAMES_KEY)) is not None:
            covered_frames = shared.parse_frames(" ".join(frame_ranges))
            exported = replace(exported, covered_frames=covered_frames, covered_frames_checksum=None)
        fps, warnings = self._resolve_fps(exported.fps, fps_override)
        return replace(
            exported,
            boxes=_propagate_track_classes(self.boxes),
            video_names=tuple(self.metadata[_VIDEO_KEY]),
            fps=fps,
            video_fps=self._get_declared_fps(_RATE_KEY),
            from_fishray=frame_ranges is not None,
            uses_nearest_frames=frame_ranges is not None or bool(self.samplings),
            warnings=tuple(warnings),
        )

    def _parse_sampling(self) -> Annotations:
        """Return the fields that `_format_sampling` wrote, without boxes."""
        if not self.samplings:
            return Annotations([])
        text, *other_texts = sorted(self.samplings)
        if other_texts:
            raise ValueError(f"its tracks are from different exports: '{text[:60]}' and '{other_texts[0][:60]}'")
        if not (match := _SAMPLING.fullmatch(text)):
            raise ValueError(f"the track attribute '{_SAMPLING_ATTRIBUTE}' was changed to '{text[:60]}'")
        frames = None if match[2] is None else shared.parse_frames(match[2].replace("+", " "))
        return Annotations([], frames, fps=shared.parse_fps(match[1]), covered_frames_checksum=match[3])

    def _resolve_fps(self, exported_fps: float | None, override: float | None) -> tuple[float | None, list[str]]:
        """Return the rate and any warnings. With `override`, a contradiction in the file is not an error."""
        try:
            fps, warnings = self._determine_fps(exported_fps)
        except ValueError:
            if override is None:
                raise
            return override, []
        if override and fps and not math.isclose(override, fps, rel_tol=1e-4):
            return override, [f"--fps {override:g} was used instead of the file's {fps:g} fps"]
        return override or fps, warnings

    def _determine_fps(self, exported_fps: float | None) -> tuple[float | None, list[str]]:
        if self.image_names:
            return None, []  # for an image list, the declared fps is only the playback speed
        if not (declared := self._get_declared_fps("fps") or exported_fps):
            return infer_fps(self.timestamps), []
        if exported_fps and not math.isclose(declared, exported_fps, rel_tol=0.002):
            raise ValueError(
                f"it declares {declared:g} fps, but its tracks were exported at {exported_fps:g} fps; "
                f"annotate it at that rate, or give --fps {exported_fps:.9g} if no box was edited at the other"
            )
        return exported_fps or declared, validate_declared_fps(declared, self.timestamps)

    def _get_declared_fps(self, key: str) -> float | None:
        rates = {shared.parse_fps(text) for text in self.metadata[key] if text not in ("", "None")}
        if len(rates) > 1:
            raise ValueError(f"it declares several frame rates: {' and '.join(self.metadata[key])[:40]}")
        return min(rates, default=None)


def _parse_box(cells: list[str]) -> Box:
    if len(cells) < CLASSES:
        raise ValueError(f"expected {CLASSES} columns or more, not {len(cells)}; a title or header must begin with #")
    if cells[ID][:1].isalpha() or ":" in cells[ID]:
        raise ValueError(f"'{cells[ID][:40]}' is not a track id; a title or header must begin with #")
    track_id, frame = shared.parse_integer(cells[ID], "track id"), shared.parse_frame(cells[FRAME])
    corners = shared.validate_corners(shared.parse_float(cell, "edge of a box") for cell in cells[LEFT:CONFIDENCE])
    trailing_cells = list(filter(None, cells[CLASSES:]))
    extras = filter(None, map(_EXTRA.fullmatch, trailing_cells))
    box = Box(frame, track_id if track_id >= 0 else None, *corners, _parse_best_class(trailing_cells))
    return shared.apply_box_attributes(box, {extra[2]: extra[3] for extra in extras if extra[1] == "atr"})


def _parse_best_class(cells: list[str]) -> str | None:
    pairs = list(itertools.takewhile(lambda cell: not _EXTRA.fullmatch(cell), cells))
    if len(pairs) % 2:
        raise ValueError(f"each class needs a score after it, but the columns from 10 on are {pairs[:6]}")
    scores = [shared.parse_float(cell, "score of a class") for cell in pairs[1::2]]
    return unescape_formula(pairs[2 * scores.index(max(scores))]) if scores else None


def _propagate_track_classes(boxes: list[Box]) -> list[Box]:
    """Some tools write the class only on a track's first row."""
    class_names = {box.track_id: box.class_name for box in reversed(boxes) if box.class_name} | {None: None}
    return [box if box.class_name else box._replace(class_name=class_names.get(box.track_id)) for box in boxes]


def _iter_comment_rows(annotations: Annotations) -> Iterator[list[str]]:
    yield _HEADER
    yield ["# metadata", f"fps: {annotations.fps:.9g}"]
    yield [f"# {_RATE_KEY}: {annotations.video_fps!r}", f"{_VIDEO_KEY}: {annotations.video_names[0]}"]
    frame_ranges = [] if annotations.covered_frames is None else list(shared.format_frames(annotations.covered_frames))
    for start in range(0, len(frame_ranges) or 1, _RANGES_PER_ROW):
        yield [f"# {_FRAMES_KEY}: {' '.join(frame_ranges[start : start + _RANGES_PER_ROW])}"]


def _iter_box_rows(annotations: Annotations) -> Iterator[list[object]]:
    boxes, track_scores = annotations.boxes, _compute_track_scores(annotations.boxes)
    sampling, written_ids = _format_sampling(annotations), set[int]()
    for track_id, box in zip(shared.assign_export_ids(boxes), boxes, strict=True):
        track_score = track_scores.get(box.track_id, 1.0)
        confidence = f"{track_score if box.score is None else box.score:.5g}"
        classes = [escape_formula(box.class_name), f"{track_score:.5g}"] if box.class_name else []
        attributes = shared.get_box_attributes(box) | ({"interpolated": "true"} if box.interpolated else {})
        timestamp = _format_timestamp(box.frame / (annotations.fps or 1))
        extras = [f"(atr) {name} {value}" for name, value in attributes.items()]
        if sampling and track_id not in written_ids:
            written_ids.add(track_id)
            extras.append(f"(trk-atr) {_SAMPLING_ATTRIBUTE} {sampling}")
        corners = map(shared.format_pixels, box.corners)
        yield [track_id, timestamp, box.frame, *corners, confidence, -1, *classes, *extras]


def _format_sampling(annotations: Annotations) -> str | None:
    """The value begins with a letter and has no spaces, so that no tool converts it to a number or splits it."""
    if (frames := annotations.covered_frames) is None:
        return None
    if len(frame_ranges := list(shared.format_frames(frames))) > _MAX_ATTRIBUTE_RANGES:
        return f"fps={annotations.fps:.9g}:crc={shared.compute_frames_checksum(frames)}"
    return f"fps={annotations.fps:.9g}:frames={'+'.join(frame_ranges)}"


def _compute_track_scores(boxes: list[Box]) -> dict[int | None, float]:
    """Return each track's mean score. DIVE stores one score per track and class, and hides low-scoring tracks."""
    scores = defaultdict(list)
    for box in boxes:
        if box.score is not None and box.track_id is not None:
            scores[box.track_id].append(box.score)
    return {track_id: statistics.fmean(values) for track_id, values in scores.items()}


def _format_timestamp(time_s: float) -> str:
    minutes, microseconds = divmod(round(time_s * 1e6), 60_000_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{microseconds / 1e6:09.6f}"
