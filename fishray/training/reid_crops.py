"""`fishray reid crops`: extract crops of identified animals, filter them, and split them for training."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.errors import FishrayError, UsageError
from fishray.formats.mot import SOURCE
from fishray.formats.tabular.writers import write_csv
from fishray.pipeline.open_results import open_results
from fishray.progress import Progress, ignore_progress
from fishray.reid.crop_dataset import (
    CROPS_FILE,
    FILTER_RESULTS,
    HELD_OUT,
    KEPT,
    MIN_IDENTITIES,
    TRAINING,
    CropMeasurements,
    compute_perceptual_hash,
    find_missing_files,
    measure_sharpness,
    select_held_out_identities,
)
from fishray.reid.embedder import Pixels, extract_crop, resize_crop
from fishray.results.columns import stack_columns
from fishray.results.frame_reader import FrameReader
from fishray.results.lease import acquire_lease
from fishray.results.readers import read_box_rows, select_videos_with_boxes
from fishray.results.run_records import validate_outside_archive, validate_outside_tables
from fishray.results.store import Results, make_file_stem, read_parquet, write_parquet
from fishray.results.videos import Video, read_videos
from fishray.schemas import BOX_COLUMNS
from fishray.settings.loading import load_settings
from fishray.settings.models import CropSettings
from fishray.storage.files import compute_digest, map_io
from fishray.storage.identity import compute_content_hash
from fishray.storage.location import Location, PathLike
from fishray.video.encode import encode_image

_COLUMNS = ["sequence_id", "track_id", "video_id", "frame", *BOX_COLUMNS]

_MEASUREMENT_SCHEMA = pa.schema(
    {"file": pa.string(), "short_side_px": pa.float32(), "sharpness": pa.float32(), "hash": pa.uint64()}
)
_MAX_SIDE_PX = 512  # no network has a larger input
_JPEG_QUALITY = 95
_WRITE_BATCH_SIZE = 256
_SWEEP_FILE = "sweep.csv"


@dataclass(frozen=True)
class CropSummary:
    """The field names are the keys of `fishray reid crops --json`."""

    folder: str
    settings: dict[str, Any]
    verdicts: dict[str, int]  # crop count per filter result
    parts: dict[str, dict[str, int]]  # sequence, identity and image counts per split
    sweep: list[dict[str, Any]]


def extract_reid_crops(
    results: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> CropSummary:
    """Write `images/`, `crops.parquet` and `sweep.csv`. A rerun decodes only the videos whose boxes changed.

    Args:
        results: A results directory whose labels or tracks have track ids.
        out: The output directory: empty, or an earlier output for the same `results`.
        config: A YAML settings file.
        overrides: Settings by dotted key, such as `{"reid.crops.min_side_px": 32}`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The crop counts per filter result, per split and per combination of thresholds.

    Raises:
        UsageError: `out` holds other files, or lies inside the archive or a table's directory.
        FishrayError: No box has a track id, or fewer than four identities pass the filters.
    """
    settings, store = load_settings(config, overrides).reid.crops, open_results(results)
    video_count, directory = _count_videos(store, settings), Location.from_path(out)
    _prepare_output_directory(directory, store)
    with acquire_lease(Results(directory.url)):
        (directory / CROPS_FILE).delete()  # if filtering fails, the old file must not be read as the new result
        crops = _extract_crops(_CropExtractor(store, directory, settings.padding), settings, video_count, progress)
        progress("Filtering crops", "", 0, 0)
        return _filter_crops(directory, crops, settings)


def _iter_identified_boxes(results: Results, settings: CropSettings) -> Iterator[tuple[Video, pa.Table]]:
    """Yield each video that has usable boxes, with those boxes, in sequence and chapter order."""
    table = "labels" if settings.source == "labels" else "corrected_tracks"
    videos = sorted(read_videos(results), key=lambda video: (video.sequence_id, video.chapter))
    for video in select_videos_with_boxes(results, table, videos):
        if len(boxes := read_box_rows(results, table, video).filter(_build_box_filter(settings)).select(_COLUMNS)):
            yield video, _sample_boxes(boxes, settings.most_per_identity)


def _build_box_filter(settings: CropSettings) -> pc.Expression:
    """Exclude ignored labels, and interpolated track boxes, whose animal may be occluded."""
    has_area = (pc.field("x2") > pc.field("x1")) & (pc.field("y2") > pc.field("y1"))
    is_excluded = pc.field("ignore" if settings.source == "labels" else "interpolated")
    is_usable = has_area & pc.field("track_id").is_valid() & ~is_excluded
    return is_usable & (pc.field("class_name") == settings.class_name) if settings.class_name else is_usable


def _sample_boxes(boxes: pa.Table, max_per_track: int) -> pa.Table:
    boxes = boxes.sort_by([("track_id", "ascending"), ("frame", "ascending")])
    _, starts, counts = np.unique(boxes["track_id"].to_numpy(), return_index=True, return_counts=True)
    rows = [
        start + np.linspace(0, n - 1, min(n, max_per_track), dtype=int) for start, n in zip(starts, counts, strict=True)
    ]
    return boxes.take(np.concatenate(rows)).sort_by("frame")


class _Crop(NamedTuple):
    row: int  # row index in the box table
    jpeg: bytes
    measurements: dict[str, object]


@dataclass(frozen=True)
class _CropExtractor:
    results: Results
    directory: Location
    padding: float

    def ensure_crops(self, video: Video, boxes: pa.Table) -> tuple[str, pa.Table]:
        """Return the cache name, and `boxes` with their crop measurements. Boxes on damaged frames are omitted."""
        name = f"{make_file_stem(video.video_id)}-{compute_digest(video.content_hash, self.padding, boxes.to_pydict())}"
        index_file = self._index_directory / f"{name}.parquet"
        if not index_file.exists() or find_missing_files(self.directory, crops := read_parquet(index_file)):
            crops = self._write_crops(boxes, self._iter_crops(name, video, boxes))
            write_parquet(index_file, crops, {})
        return name, crops

    def delete_stale_crops(self, names: set[str]) -> None:
        """Delete the images and index files whose cache name is not in `names`."""
        for index_file, _ in self._index_directory.iter_children():
            if (name := index_file.name.removesuffix(".parquet")) not in names:
                if (images := self.directory / "images" / name).exists():
                    images.filesystem.rm(images.url, recursive=True)
                index_file.delete()

    @property
    def _index_directory(self) -> Location:
        return self.directory / "_work" / "cuts"

    def _iter_crops(self, name: str, video: Video, boxes: pa.Table) -> Iterator[_Crop]:
        frames, track_ids = boxes["frame"].to_numpy(), boxes["track_id"].to_numpy()
        corners, reader = stack_columns(boxes, BOX_COLUMNS), FrameReader(self.results, _resolve_frame_source(video))
        for frame, pixels in reader.iter_selected_frames(np.unique(frames)):
            for row in range(*np.searchsorted(frames, [frame, frame + 1])):
                crop, unpadded = (extract_crop(pixels, corners[row], padding) for padding in (self.padding, 0))
                measurements = {
                    "file": f"images/{name}/{track_ids[row]}/{frame:07}.jpg",
                    "short_side_px": min(unpadded.shape[:2]),
                    "sharpness": measure_sharpness(crop),
                    "hash": compute_perceptual_hash(crop),
                }
                yield _Crop(row, _encode_jpeg(crop), measurements)

    def _write_crops(self, boxes: pa.Table, crops: Iterator[_Crop]) -> pa.Table:
        def write_crop(crop: _Crop) -> None:
            (self.directory / str(crop.measurements["file"])).write(crop.jpeg)

        by_row: dict[int, dict[str, object]] = {}
        while batch := list(islice(crops, _WRITE_BATCH_SIZE)):
            list(map_io(write_crop, batch, self.directory))
            by_row |= {crop.row: crop.measurements for crop in batch}
        boxes = boxes.take(np.fromiter(by_row, np.int64))
        measured = pa.Table.from_pylist([*by_row.values()], _MEASUREMENT_SCHEMA)
        return pa.table(boxes.columns + measured.columns, boxes.column_names + measured.column_names)


def _encode_jpeg(crop: Pixels) -> bytes:
    height, width = np.minimum(crop.shape[:2], _MAX_SIDE_PX).tolist()
    return encode_image(resize_crop(crop, (width, height)), "jpeg", _JPEG_QUALITY)


def _resolve_frame_source(video: Video) -> Video:
    """Point an imported MOTChallenge sequence at its `img1` directory. Return any other `video` unchanged."""
    if video.model != SOURCE:
        return video
    frames = Location(video.path) / "img1"
    if not frames.exists():
        raise FishrayError(f"{frames}: no such directory, so the sequence has no images to extract crops from")
    return replace(video, path=frames.url, content_hash=compute_content_hash(frames))


def _count_videos(results: Results, settings: CropSettings) -> int:
    if count := sum(1 for _ in _iter_identified_boxes(results, settings)):
        return count
    of_class = f" of class '{settings.class_name}'" if settings.class_name else ""
    hint = "; import some, or set reid.crops.source=tracks" if settings.source == "labels" else ""
    raise FishrayError(f"{results.root}: its {settings.source} hold no box{of_class} with a track id{hint}")


def _prepare_output_directory(directory: Location, results: Results) -> None:
    validate_outside_archive(results, validate_outside_tables(results, directory))
    marker, source = directory / "_work" / "crops_of.txt", results.root.url.encode()
    if marker.exists() and marker.read() != source:
        raise UsageError(f"{directory} holds the crops of {marker.read().decode()}; choose another --out")
    if not marker.exists() and any(directory.iter_children()):
        raise UsageError(f"{directory} is not empty; choose another --out")
    marker.write(source)


def _extract_crops(extractor: _CropExtractor, settings: CropSettings, video_count: int, progress: Progress) -> pa.Table:
    tables: dict[str, pa.Table] = {}
    for video, boxes in _iter_identified_boxes(extractor.results, settings):
        progress("Extracting crops", "videos", len(tables), video_count)
        name, tables[name] = extractor.ensure_crops(video, boxes)
    extractor.delete_stale_crops(set(tables))
    return pa.concat_tables(tables.values())


def _filter_crops(directory: Location, crops: pa.Table, settings: CropSettings) -> CropSummary:
    sequences = pc.index_in(crops["sequence_id"], pc.unique(crops["sequence_id"])).to_numpy()
    identity_keys, identities = np.unique(np.column_stack([sequences, crops["track_id"]]), axis=0, return_inverse=True)
    columns = (crops[name].to_numpy() for name in ("short_side_px", "sharpness", "hash"))
    measurements = CropMeasurements(identities.ravel(), *columns)
    sweep, results = list(measurements.iter_threshold_sweep(settings)), measurements.classify_crops(settings)
    write_csv(directory / _SWEEP_FILE, pa.Table.from_pylist(sweep))
    counts = {result: int(np.sum(results == result)) for result in FILTER_RESULTS}
    kept = np.unique(measurements.identities[results == KEPT])
    _require_min_identities(directory, len(kept), len(identity_keys), counts)
    held_out = kept[select_held_out_identities(identity_keys[kept, 0], settings.holdout_share, settings.seed)]
    crops = _append_filter_columns(crops, results, np.isin(measurements.identities, held_out))
    write_parquet(directory / CROPS_FILE, crops, settings.model_dump())
    parts = {part: _count_split(crops.filter(pc.field("part") == part)) for part in (TRAINING, HELD_OUT)}
    return CropSummary(directory.url, settings.model_dump(), counts, parts, sweep)


def _require_min_identities(directory: Location, kept: int, total: int, counts: dict[str, int]) -> None:
    if kept < 2 * MIN_IDENTITIES:
        details = ", ".join(f"{count:,} {result}" for result, count in counts.items())
        raise FishrayError(
            f"{kept} of {total} identities are left after cleaning (crops: {details}), and {2 * MIN_IDENTITIES} are "
            f"needed; {directory / _SWEEP_FILE} shows what other reid.crops thresholds would keep"
        )


def _append_filter_columns(crops: pa.Table, results: NDArray[np.str_], is_held_out: NDArray[np.bool_]) -> pa.Table:
    parts = pa.array(np.where(is_held_out, HELD_OUT, TRAINING), mask=results != KEPT)
    return crops.append_column("verdict", pa.array(results)).append_column("part", parts)


def _count_split(crops: pa.Table) -> dict[str, int]:
    identities = crops.group_by(["sequence_id", "track_id"]).aggregate([])
    return {"sequences": len(pc.unique(crops["sequence_id"])), "identities": len(identities), "images": len(crops)}
