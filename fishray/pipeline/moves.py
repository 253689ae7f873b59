"""Commits changes to the `videos` table, together with the files that belong to the changed rows."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fishray.pipeline.diff import ArchiveDiff
from fishray.results.inventory import DETECTION_TABLES
from fishray.results.label_transfer import copy_video_table, transfer_labels
from fishray.results.store import Results
from fishray.results.transaction import Transaction
from fishray.results.videos import Video, read_videos, write_videos

_VIDEO_TABLES = (*DETECTION_TABLES, "telemetry")


def commit_videos(
    results: Results,
    transaction: Transaction,
    rows: Mapping[str, Video],
    settings: Mapping[str, Any],
    departed: Sequence[Video] = (),
    arrived_ids: Collection[str] = (),
) -> None:
    """Commit `rows` as the `videos` table. The content of `departed` has left those rows; `arrived_ids` have new."""
    write_videos(transaction.staged, rows.values(), settings)
    for video in departed:
        for table in _VIDEO_TABLES:
            transaction.delete_file(results.get_file(table, video.video_id))
    arrived, departed_ids = [rows[video_id] for video_id in sorted(arrived_ids)], {v.video_id for v in departed}
    kept = [video for video in read_videos(results) if video.video_id in rows and video.video_id not in departed_ids]
    with transfer_labels(results, transaction, departed, arrived, [(video, rows[video.video_id]) for video in kept]):
        transaction.commit()


def find_moves(diff: ArchiveDiff, scanned_ids: set[str], damaged_ids: Collection[str], redo: bool) -> dict[str, Video]:
    """Return, by the ID of a scanned job, the row with its content whose path is now empty or holds other content."""
    vacated: dict[str | None, list[Video]] = defaultdict(list)
    for video_id in sorted(diff.absent_ids | diff.displaced_ids):
        vacated[diff.rows[video_id].content_hash].append(diff.rows[video_id])
    target_ids = [video_id for video_id in sorted(scanned_ids) if not diff.rows[video_id].has_detections]
    target_ids += sorted(diff.displaced_ids) if redo else []
    moves = {}
    for video_id in target_ids:  # The list grows: a move frees its source's name for the recording that is there now.
        content_hash = diff.jobs[video_id].content_hash if video_id in scanned_ids else None
        sources = vacated[content_hash] if content_hash else []
        is_occupied = diff.rows[video_id].has_detections
        if sources and not (is_occupied and not _has_intact_results(sources[0], damaged_ids)):
            moves[video_id] = source = sources.pop(0)
            target_ids += [source.video_id] if source.video_id in diff.displaced_ids and not redo else []
    return moves


def apply_moves(diff: ArchiveDiff, moves: Mapping[str, Video], damaged_ids: Collection[str]) -> list[Video]:
    """Update `diff`, and return the rows whose content has left them."""
    departed = {source.video_id: source for source in moves.values()}
    departed |= {video_id: diff.rows[video_id] for video_id in moves.keys() & diff.displaced_ids}
    for video_id in departed:
        del diff.rows[video_id]
        if video_id in diff.displaced_ids:
            diff.rows[video_id] = diff.jobs[video_id]
    diff.displaced_ids -= departed.keys()
    diff.absent_ids -= departed.keys()
    for video_id, source in moves.items():
        if _has_intact_results(source, damaged_ids):
            job = diff.jobs[video_id]
            diff.rows[video_id] = replace(source, video_id=video_id, path=job.path, file_stamp=job.file_stamp)
            is_current = source.detect_key == job.detect_key and source.status == "ok"
            diff.flag_row(video_id, None if is_current else "pending")
            if is_current:
                del diff.jobs[video_id]
    return list(departed.values())


def stage_moved_tables(results: Results, transaction: Transaction, source: Video, target: Video) -> None:
    for table in _VIDEO_TABLES if target.has_detections else ():
        if (file := results.get_file(table, source.video_id)).has_file():
            copy_video_table(file, transaction.staged, table, target)


def _has_intact_results(video: Video, damaged_ids: Collection[str]) -> bool:
    return video.has_detections and video.video_id not in damaged_ids
