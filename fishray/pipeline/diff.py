"""Compares an archive's listing with the `videos` table, by content wherever a file's version has changed."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

from fishray.errors import UsageError
from fishray.results.frame_reader import resolve_frame_rate
from fishray.results.videos import Interval, UpdateStatus, Video
from fishray.storage.archive import ArchiveFile
from fishray.storage.files import map_in_threads
from fishray.storage.identity import compute_content_hash, is_same_recording
from fishray.storage.location import Location

CONFLICT_MESSAGE = (
    "the file is not the recording that was analysed, or is a shorter copy; "
    "give it another name, or replace the results with --redo or `fishray remove`"
)


class _Content(Enum):
    UNCHANGED = auto()
    REWRITTEN = auto()  # the same hash, but an upload may have filled a range that is not hashed
    GROWN = auto()
    OTHER = auto()


@dataclass
class ArchiveDiff:
    """The published rows, and the work that would bring them up to date. All mappings are by video ID."""

    rows: dict[str, Video] = field(default_factory=dict)  # a video that has no results yet is `pending` here
    jobs: dict[str, Video] = field(default_factory=dict)  # `pending` rows, to scan and detect
    displaced_ids: set[str] = field(default_factory=set)  # rows with results whose path holds another recording
    absent_ids: set[str] = field(default_factory=set)  # rows whose files are not in the listing
    dropped: list[Video] = field(default_factory=list)  # rows without results whose content has left

    @classmethod
    def from_listing(
        cls,
        stored: list[Video],
        archive: Location,
        files: list[ArchiveFile],
        template: Video,
        damaged_ids: Collection[str],
        directory_fps: float | None,
    ) -> Self:
        """`template` has the `model`, `class_names` and `detect_key` that the run gives its videos."""
        diff, previous = cls(), {v.video_id: replace(v, update_status=None, update_error=None) for v in stored}
        contents = map_in_threads(lambda file: _compare_content(previous.get(file.video_id), file), files)
        for file, content in zip(files, list(contents), strict=True):
            row = previous.pop(file.video_id, None)
            key = _get_detect_key(file, row, str(template.detect_key), directory_fps)
            job = replace(template, video_id=file.video_id, path=file.path, detect_key=key)
            job.size_bytes, job.file_stamp = file.size_bytes, file.version
            diff._add_file(row, job, content, is_damaged=file.video_id in damaged_ids)
        for row in previous.values():
            if row.has_detections or not archive.contains(row.path):
                diff.rows[row.video_id] = row
                diff.absent_ids.add(row.video_id)
            else:  # Deleting a broken file ends its failure.
                diff.dropped.append(row)
        return diff

    def record_scan(self, job: Video) -> None:
        self.jobs[job.video_id] = job
        if not self.rows[job.video_id].has_detections:
            self.rows[job.video_id] = job

    def flag_scanned_rows(self, redo: bool) -> None:
        """Flag the rows with results whose files failed their scan, and those whose conflicts `redo` settles."""
        for video_id, job in self.jobs.items():
            if job.status == "failed" and self.rows[video_id].has_detections:
                self.flag_row(video_id, "unreadable", job.error)
            elif redo and video_id in self.displaced_ids:
                self.flag_row(video_id, "pending")

    def add_skipped_jobs(self, needed: Mapping[str, Interval | None]) -> list[Video]:
        """Add and return jobs for the unchanged videos of which frames were skipped that are now `needed`."""
        jobs = []
        for video_id, row in self.rows.items():
            is_readable = video_id not in self.absent_ids and not row.update_status and video_id not in self.jobs
            if is_readable and row.lacks_frames(needed.get(video_id, Interval())):
                job = replace(row, status="pending", error=None, frames_decoded=None, frames_analysed=None)
                self.rows[video_id] = replace(row, update_status="pending") if row.has_detections else job
                self.jobs[video_id] = job
                jobs.append(job)
        return jobs

    def limit_jobs(self, needed: Mapping[str, Interval | None]) -> None:
        """Limit each pending job to the time `needed` and the time that it already has results for, or skip it."""
        for video_id, job in list(self.jobs.items()):
            row, interval = self.rows[video_id], needed.get(video_id, Interval())
            if job.status != "pending":
                continue
            if row.has_detections:
                job.interval = row.interval.join(interval)
            elif not job.duration_s:
                continue
            elif interval or not is_skippable(job):
                job.interval = interval or Interval()
            else:
                self.rows[video_id] = replace(job, status="skipped")
                del self.jobs[video_id]

    def flag_row(self, video_id: str, status: UpdateStatus | None, error: str | None = None) -> None:
        self.rows[video_id] = replace(self.rows[video_id], update_status=status, update_error=error)

    def copy(self) -> Self:
        return type(self)(*map(copy.copy, vars(self).values()))

    def reject_other_archive(self) -> None:
        """Refuse a second archive whose names clash with those of the first, since no file of it would be analysed."""
        for video_id in sorted(self.displaced_ids):
            if (path := self.jobs[video_id].path) != self.rows[video_id].path:
                raise UsageError(
                    f"{path} has the name of {self.rows[video_id].path}, whose results it would replace, but other "
                    "content. Run on a directory that contains both, choose another --out, or add --redo."
                )

    def _add_file(self, row: Video | None, job: Video, content: _Content | OSError, is_damaged: bool) -> None:
        video_id = job.video_id
        if row and row.size_bytes is not None and content is not _Content.OTHER:
            job.index_version = row.index_version  # Its labels and edits refer to the frames of that version.
        if row and content is _Content.UNCHANGED:
            row = replace(row, path=job.path, file_stamp=job.file_stamp)
            if row.detect_key == job.detect_key and row.status != "pending" and not row.retry and not is_damaged:
                self.rows[video_id] = row
                return
        if row and row.has_detections:
            self.rows[video_id] = row
            if isinstance(content, OSError):
                self.flag_row(video_id, "unreadable", str(content))
                return
            if content is _Content.OTHER:
                self.displaced_ids.add(video_id)
                self.flag_row(video_id, "conflict", CONFLICT_MESSAGE)
            else:
                self.flag_row(video_id, "pending")
        else:
            if row and content is _Content.OTHER:
                self.dropped.append(row)
            elif row:  # Until the scan, the hash still ties checkpoints and labels to this row.
                job.content_hash, job.content_samples = row.content_hash, row.content_samples
            self.rows[video_id] = job
        self.jobs[video_id] = job


def is_skippable(scanned: Video) -> bool:
    """A cut-off file shifts the later chapters, so it must become `partial`."""
    return scanned.status == "pending" and not scanned.error


def _compare_content(row: Video | None, file: ArchiveFile) -> _Content | OSError:
    """Return the error if the file must be read to tell, and cannot be."""
    if row is None:
        return _Content.OTHER
    if (row.size_bytes, row.file_stamp) == (file.size_bytes, file.version):
        return _Content.UNCHANGED
    if (
        not row.content_hash or row.size_bytes is None
    ):  # The row was imported or never scanned, so only its name counts.
        return _Content.GROWN
    if not file.size_bytes:
        return OSError("the file is empty")
    source = Location(file.path)
    try:
        if row.size_bytes == file.size_bytes and compute_content_hash(source) == row.content_hash:
            return _Content.REWRITTEN if row.status != "ok" and row.path == file.path else _Content.UNCHANGED
        description = row.content_hash, row.content_samples, row.size_bytes, row.frames_expected or 0
        return _Content.GROWN if is_same_recording(source, *description) else _Content.OTHER
    except OSError as error:
        return error


def _get_detect_key(file: ArchiveFile, row: Video | None, config_key: str, fps: float | None) -> str:
    """Append a frame directory's rate, so that changing it repeats detection. Without a rate, keep the stored key."""
    if not file.is_directory:
        return config_key
    try:
        return f"{config_key}@{resolve_frame_rate(Location(file.path), fps)}"
    except (ValueError, OSError):
        stored_key = row.detect_key if row else None
        return stored_key if stored_key and stored_key.startswith(config_key) else config_key
