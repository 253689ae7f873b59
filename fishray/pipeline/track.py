"""Tracks one sequence: reads stored detections, and writes `tracks` and `track_summaries`."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fishray.counting.measures import summarise_tracks
from fishray.results.columns import collect_class_names, stack_columns
from fishray.results.detections import ContiguousChapters, read_contiguous_chapters
from fishray.results.imported_tracks import read_imported_tracks
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS, SCHEMAS, STATIC_TRACK_IDS
from fishray.storage.files import compute_digest
from fishray.storage.location import Location
from fishray.tracking.columns import Tracks
from fishray.tracking.settings import TrackerSettings, get_algorithm_version


def get_video_fingerprints(videos: list[Video]) -> list[tuple]:
    return [(v.video_id, v.content_hash, v.detect_key, v.status, v.frames_analysed, v.offset_s) for v in videos]


def compute_tracks_keys(sequences: dict[str, list[Video]], tracker: TrackerSettings) -> dict[str, str]:
    """Return, by sequence ID, a digest of every input of the sequence's tracks."""
    tracker_key = compute_digest(get_algorithm_version(tracker), tracker.dump_effective_json())
    return {name: compute_digest(tracker_key, get_video_fingerprints(videos)) for name, videos in sequences.items()}


def compute_imported_key(file: Location, chapters: list[Video]) -> str:
    return f"imported-{compute_digest(file.name, get_video_fingerprints(chapters))}"


def restore_imported_tracks(results: Results, chapters: list[Video], file: Location) -> None:
    write_tracks(results, chapters[0].sequence_id, *read_imported_tracks(file, chapters))


def track_chapters(results: Results, chapters: list[Video], tracker: TrackerSettings) -> None:
    animals, scenery = _track_groups(chapters, read_contiguous_chapters(results, chapters, tracker.with_reid), tracker)
    tracks, settings = _append_tracks(animals, scenery), dict[str, Any](tracker=tracker.model_dump())
    if len(scenery):
        settings[STATIC_TRACK_IDS] = sorted(tracks["track_id"][len(animals) :].unique().to_pylist())
        tracks = tracks.sort_by([("sequence_time_s", "ascending"), ("track_id", "ascending")])
    write_tracks(results, chapters[0].sequence_id, tracks, settings)


def build_tracks_table(chapters: list[Video], groups: list[ContiguousChapters], tracker: TrackerSettings) -> pa.Table:
    """Run `tracker` on each of `groups`, which are the detections of `chapters`, and return the animals' tracks."""
    return _track_groups(chapters, groups, tracker)[0]


def write_tracks(results: Results, sequence_id: str, tracks: pa.Table, settings: dict) -> None:
    summaries = _build_summary_rows(tracks)
    is_static = np.isin(summaries["track_id"], settings.get(STATIC_TRACK_IDS, []))
    results.write_table("tracks", sequence_id, tracks, settings)
    results.write_table(
        "track_summaries", sequence_id, summaries.append_column("static", pa.array(is_static)), settings
    )


def _track_groups(chapters: list[Video], groups: list[ContiguousChapters], tracker: TrackerSettings) -> list[pa.Table]:
    """Return the tracks of the animals and those of the scenery."""
    from fishray.tracking.tracker import track_animals_and_scenery  # Numba takes a second to import.

    sequence_id, class_names = chapters[0].sequence_id, collect_class_names(chapters)
    tables = [SCHEMAS["tracks"].empty_table()] * 2
    for group in groups:
        for index, tracks in enumerate(track_animals_and_scenery(group.columns, tracker)):
            if len(tracks.steps):
                tables[index] = _append_tracks(
                    tables[index], _build_track_rows(sequence_id, group, tracks, class_names)
                )
    return tables


def _append_tracks(tracks: pa.Table, others: pa.Table) -> pa.Table:
    """The IDs of `others` continue those of `tracks`."""
    track_ids = pc.add(others["track_id"], pc.max(tracks["track_id"]).as_py() or 0)
    return pa.concat_tables([tracks, others.set_column(1, others.field("track_id"), track_ids)])


def _build_track_rows(
    sequence_id: str, group: ContiguousChapters, tracks: Tracks, class_names: list[str | None]
) -> pa.Table:
    is_interpolated = tracks.detection_rows < 0
    columns = {
        "sequence_id": pa.repeat(sequence_id, len(tracks.steps)),
        "track_id": tracks.track_ids,
        "sequence_time_s": group.columns.times_s[tracks.steps],
        **{name: group.frames[name].take(tracks.steps) for name in ("video_id", "frame", "time_s")},
        "detection_index": pa.array(group.detection_indices[tracks.detection_rows], mask=is_interpolated),
        **dict(zip(BOX_COLUMNS, tracks.boxes.T, strict=True)),
        "score": pa.array(group.columns.scores[tracks.detection_rows], mask=is_interpolated),
        "class_name": pa.array(class_names, pa.string()).take(tracks.class_ids),
        "interpolated": is_interpolated,
    }
    return pa.table(columns, SCHEMAS["tracks"]).take(np.lexsort([tracks.track_ids, tracks.steps]))


def _build_summary_rows(tracks: pa.Table) -> pa.Table:
    detected = tracks.filter(pc.invert(tracks["interpolated"]))
    track_ids, times_s, scores = (detected[name].to_numpy() for name in ("track_id", "sequence_time_s", "score"))
    first_rows, measures = summarise_tracks(track_ids, times_s, stack_columns(detected, BOX_COLUMNS), scores)
    identity = {name: detected[name].take(first_rows) for name in ("sequence_id", "track_id", "class_name")}
    return pa.table(identity | {name: pa.array(values, mask=np.isnan(values)) for name, values in measures.items()})
