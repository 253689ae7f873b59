"""`fishray import mot`: MOTChallenge detections, labels, camera motion and tracks."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fishray.errors import FishrayError, UsageError
from fishray.formats import mot
from fishray.formats.mot import DETECTIONS, NO_CLASS, SOURCE, MotRows, MotSequence
from fishray.metrics.trajectories import factorize_keys
from fishray.pipeline.refresh import refresh_counts
from fishray.results.imported_tracks import find_imported_tracks, write_imported_tracks
from fishray.results.labels import write_imported
from fishray.results.manifest import invalidate_sequences
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence, read_videos, write_videos
from fishray.schemas import BOX_COLUMNS, MOTION_COLUMNS
from fishray.storage.location import Location, PathLike
from fishray.tracking.columns import assign_track_classes

SETTINGS = {"imported_from": SOURCE}


@dataclass(frozen=True)
class ImportedSequences:
    """Sequence names by category, and the paths of the track files that match no sequence."""

    sequences: list[str]
    labelled: list[str]
    tracked: list[str]
    without_detections: list[str]
    unused_track_files: list[str]
    unread_paths: list[str]  # directories that are not sequences, and other files in `det` and `gt`


def import_mot(
    folder: PathLike, out: PathLike, *, fps: float | None = None, tracks: PathLike | None = None
) -> ImportedSequences:
    """Import MOTChallenge sequences. If any file is invalid, nothing is written.

    Args:
        folder: A sequence directory, or a directory of them.
        out: The results directory.
        fps: The frames per second of sequences whose seqinfo.ini has no frameRate.
        tracks: A directory of an external tracker's `<sequence>.txt` files.
    Returns:
        The names of the imported sequences.
    Raises:
        FishrayError: A file is invalid, a frame rate is unknown, or the import would overwrite other results.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise UsageError(f"--fps must be above 0, not {fps}")
    directory = Location.from_path(folder)
    paths = {path.name: path for path in mot.find_sequences(directory)}
    unread_paths = mot.list_unread_paths(directory, list(paths.values()))
    track_files = mot.find_track_files(Location.from_path(tracks)) if tracks else {}
    if tracks and not track_files.keys() & paths.keys():
        raise FishrayError(f"{tracks}: no file is named after a sequence, as {next(iter(paths))}.txt would be")
    sequences = [mot.read_sequence(path, fps, track_files.get(name)) for name, path in paths.items()]
    videos, results = list(map(build_sequence_video, sequences)), Results(out)
    with lock_results(results):
        _store_sequences(results, sequences, videos, replace_tracks=bool(tracks))
    return ImportedSequences(
        sequences=list(paths),
        labelled=[sequence.name for sequence in sequences if sequence.labels],
        tracked=[sequence.name for sequence in sequences if sequence.tracks],
        without_detections=[video.video_id for video in videos if not video.has_detections],
        unused_track_files=[file.url for name, file in track_files.items() if name not in paths],
        unread_paths=[path.url for path in unread_paths],
    )


def build_sequence_video(sequence: MotSequence) -> Video:
    video = Video(sequence.name, sequence.path, sequence.name, model=SOURCE, detect_key=SOURCE)
    video.width, video.height = sequence.frame_size or (None, None)
    video.fps, video.duration_s = sequence.fps, sequence.frame_count / sequence.fps
    video.frames_expected, video.content_hash = sequence.frame_count, _hash_sequence(sequence)
    video.class_names = _list_class_names(sequence)
    if _get_detections(sequence) is None:
        video.status, video.error = "failed", f"there is no {DETECTIONS}; only the labels were imported"
    else:
        video.status, video.frames_analysed = "ok", sequence.frame_count
    return video


def store_sequence(results: Results, sequence: MotSequence) -> None:
    if (detections := _get_detections(sequence)) is not None:
        results.write_table("frames", sequence.name, _build_frames_table(sequence), SETTINGS)
        results.write_table("detections", sequence.name, _build_detections_table(sequence, detections), SETTINGS)
    if sequence.labels is not None:
        full_range = {"video_id": [sequence.name], "start_frame": [0], "stop_frame": [sequence.frame_count]}
        labels = _build_labels_table(sequence, sequence.labels)
        write_imported(results, sequence.name, labels, pa.table(full_range), SETTINGS)
    if sequence.tracks is not None:
        write_imported_tracks(
            results, [build_sequence_video(sequence)], _build_tracks_table(sequence, sequence.tracks), SOURCE
        )


def _get_detections(sequence: MotSequence) -> MotRows | None:
    """Without det.txt, use the tracker's boxes as the detections."""
    return sequence.detections or sequence.tracks


def _hash_sequence(sequence: MotSequence) -> str:
    content = hashlib.sha256(repr((sequence.fps, sequence.frame_size)).encode())
    content.update(sequence.camera_motion.tobytes())
    if sequence.class_names:
        content.update(repr(sequence.class_names).encode())
    for rows in filter(None, (_get_detections(sequence), sequence.labels)):
        for column in vars(rows).values():
            content.update(column.tobytes())
    return content.hexdigest()[:16]


def _list_class_names(sequence: MotSequence) -> list[str | None]:
    classes = [rows.classes for rows in (sequence.detections, sequence.tracks) if rows]
    unique_classes = np.unique(np.concatenate([np.empty(0, np.int64), *classes]))
    return list(dict.fromkeys(_build_class_column(sequence, unique_classes).to_pylist())) or [None]


def _build_class_column(sequence: MotSequence, classes: NDArray[np.int64]) -> pa.Array:
    numbers, indices = np.unique(classes, return_inverse=True)
    names = [
        None if number == NO_CLASS else sequence.class_names.get(number, str(number)) for number in numbers.tolist()
    ]
    return pa.array(names, pa.string()).take(indices)


def _build_frame_columns(sequence: MotSequence, frames: NDArray[np.int64]) -> dict[str, Any]:
    return {"video_id": pa.repeat(sequence.name, len(frames)), "frame": frames, "time_s": frames / sequence.fps}


def _build_box_columns(sequence: MotSequence, rows: MotRows) -> dict[str, Any]:
    return {
        **_build_frame_columns(sequence, rows.frames),
        **dict(zip(BOX_COLUMNS, rows.boxes.astype(np.float32).T, strict=True)),
        "score": rows.confidences.astype(np.float32),
        "class_name": _build_class_column(sequence, rows.classes),
    }


def _build_track_columns(sequence: MotSequence, rows: MotRows) -> dict[str, Any]:
    columns = _build_box_columns(sequence, rows)
    return columns | {
        "sequence_id": columns["video_id"],
        "sequence_time_s": columns["time_s"],
        "track_id": rows.ids,
        "detection_index": pa.nulls(len(rows.ids)),
        "interpolated": pa.repeat(False, len(rows.ids)),
    }


def _build_frames_table(sequence: MotSequence) -> pa.Table:
    motion = (pa.array(values, mask=np.isnan(values)) for values in sequence.camera_motion.reshape(-1, 6).T)
    columns = _build_frame_columns(sequence, np.arange(sequence.frame_count))
    columns["weight_s"] = pa.repeat(1 / sequence.fps, sequence.frame_count)
    return pa.table(columns | dict(zip(MOTION_COLUMNS, motion, strict=True)))


def _build_detections_table(sequence: MotSequence, rows: MotRows) -> pa.Table:
    best_first = pa.table(_build_box_columns(sequence, rows)).take(np.lexsort((-rows.confidences, rows.frames)))
    indices = np.arange(len(rows.frames)) - np.searchsorted(rows.frames, rows.frames)
    return best_first.append_column("detection_index", pa.array(indices))


def _build_labels_table(sequence: MotSequence, rows: MotRows) -> pa.Table:
    row_count = len(rows.ids)
    extra = {
        "score": pa.nulls(row_count),
        "count": pa.repeat(1, row_count),
        "ignore": rows.confidences == 0,
        "source": pa.repeat(SOURCE, row_count),
    }
    return pa.table(_build_track_columns(sequence, rows) | extra)


def _build_tracks_table(sequence: MotSequence, rows: MotRows) -> pa.Table:
    track_ids = factorize_keys(rows.ids)[0] + 1
    classes, class_ids = np.unique(rows.classes, return_inverse=True)
    voted = classes[assign_track_classes(track_ids, class_ids, rows.confidences)]
    columns = _build_track_columns(sequence, rows) | {
        "track_id": track_ids,
        "class_name": _build_class_column(sequence, voted),
    }
    return pa.table(columns).take(np.lexsort((track_ids, rows.frames)))


def _store_sequences(results: Results, sequences: list[MotSequence], videos: list[Video], replace_tracks: bool) -> None:
    stored = {video.video_id: video for video in read_videos(results)}
    _reject_overwrites(results, stored, videos)
    changed = {video.video_id for video in videos if replace_tracks or stored.get(video.video_id) != video}
    _invalidate_tracks(results, changed)
    for sequence in sequences:
        if sequence.name in changed:
            store_sequence(results, sequence)
    stored |= {video.video_id: video for video in videos}
    refresh_counts(results, list(stored.values()))
    write_videos(results, stored.values(), SETTINGS)
    results.prune_files(("frames", "detections"), (name for name, video in stored.items() if video.has_detections))


def _reject_overwrites(results: Results, stored: dict[str, Video], videos: list[Video]) -> None:
    if any(video.detect_key != SOURCE for video in stored.values()):
        raise UsageError(f"{results.root} holds the results of a run on videos; choose another --out")
    for video in videos:
        previous = stored.get(video.video_id, video)
        if previous.path != video.path and previous.content_hash != video.content_hash:
            raise UsageError(f"{video.path} would replace {previous.path} in {results.root}; choose another --out")


def _invalidate_tracks(results: Results, names: set[str]) -> None:
    """Invalidate the tracks and counts of an earlier import of the sequences `names`."""
    invalidate_sequences(results, names)
    for name, file in find_imported_tracks(results, by_sequence(read_videos(results))).items():
        if name in names:
            file.delete()
    for name in names:
        for table in ("tracks", "track_summaries"):
            results.get_file(table, name).delete()
