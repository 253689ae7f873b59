"""Converts reviewed frames to `labels` and `label_ranges`. Annotations in other frames affect only the counts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fishray.corrections.box_table import (
    AnnotationKind,
    BoxOrigin,
    BoxTable,
    IntArray,
    build_box_columns,
    convert_to_box_table,
    decode_frame_keys,
    encode_frame_keys,
    is_in_sorted,
)
from fishray.corrections.corrected_tracks import get_active_annotations
from fishray.corrections.overlay import map_track_ids, match_track_ids
from fishray.errors import DamagedFileError
from fishray.results.columns import expand_frame_ranges
from fishray.results.edit_log import EditHistory, EditLogReference, find_edit_logs
from fishray.results.labels import (
    LABEL_TABLES,
    PEAKS_ONLY,
    build_range_rows,
    get_expected_revisions,
    lock_label_tables,
    read_applied_revisions,
    read_imported,
)
from fishray.results.store import Results, get_stored_settings
from fishray.results.videos import Video, by_sequence
from fishray.schemas import SCHEMAS

SOURCE = "review"


@dataclass(frozen=True)
class ImportedLabels:
    """A sequence's labels from other tools, with one table per chapter."""

    chapters: list[Video]
    labels: list[pa.Table]
    ranges: list[pa.Table]

    @classmethod
    def from_results(cls, results: Results, chapters: list[Video]) -> Self:
        labels, ranges = ([read_imported(results, name, video.video_id) for video in chapters] for name in LABEL_TABLES)
        return cls(chapters, labels, ranges)

    def select_boxes(self, condition: pc.Expression) -> BoxTable:
        rows = pa.concat_tables(table.replace_schema_metadata() for table in self.labels)
        return convert_to_box_table(rows.filter(condition & pc.field("x1").is_valid()), self.chapters)

    @cached_property
    def boxes(self) -> BoxTable:
        return self.select_boxes(~pc.field("ignore"))

    @cached_property
    def labelled_frame_keys(self) -> IntArray:
        indices = (index for index in range(len(self.chapters)) if not self.has_only_peaks(index))
        frame_keys = (encode_frame_keys(index, expand_frame_ranges(self.ranges[index])) for index in indices)
        return np.concatenate([np.empty(0, np.int64), *frame_keys])

    def has_only_peaks(self, chapter_index: int) -> bool:
        ranges = self.ranges[chapter_index]
        return b"fishray" in (ranges.schema.metadata or {}) and PEAKS_ONLY in get_stored_settings(ranges)


def refresh_labels(results: Results, videos: list[Video]) -> dict[str, EditLogReference]:
    """Apply pending edits to the label tables, and return the logs that they now include. The caller needs no lease."""
    edit_logs = find_edit_logs(results, videos)
    if get_expected_revisions(edit_logs) == read_applied_revisions(results):
        return edit_logs
    with lock_label_tables(results) as tables:
        edit_logs = find_edit_logs(results, videos)  # Read again under the lock, or a newer revision could be undone.
        expected = get_expected_revisions(edit_logs)
        stale_ids = {video_id for video_id, _ in expected.items() ^ tables.revisions.items()}
        tables.write_revisions(tables.revisions | dict.fromkeys(stale_ids))
        for name, chapters in by_sequence(videos).items():
            if name in edit_logs and not stale_ids.isdisjoint(edit_logs[name].video_keys):
                try:
                    annotations = get_active_annotations(EditHistory.from_results(results, edit_logs[name]), chapters)
                    imported = ImportedLabels.from_results(results, chapters)
                except DamagedFileError:  # Its labels stay as they are, and stale. The other sequences go on.
                    stale_ids -= edit_logs[name].video_keys.keys()
                    expected |= dict.fromkeys(edit_logs[name].video_keys)
                    continue
                for video, labels, ranges in merge_reviewed_frames(imported, annotations):
                    tables.write_overlay(video.video_id, labels, ranges)
                    stale_ids.discard(video.video_id)
        for video_id in stale_ids:
            tables.remove_overlay(video_id)
        tables.write_revisions(expected)
    return edit_logs


def merge_reviewed_frames(
    imported: ImportedLabels, annotations: BoxTable
) -> Iterator[tuple[Video, pa.Table, pa.Table]]:
    """Yield (video, labels, ranges) per chapter with reviewed frames, where annotations replace imported boxes."""
    is_reviewed = (annotations.kinds == AnnotationKind.REVIEWED_FRAME) & (annotations.origins != BoxOrigin.BETWEEN)
    reviewed_keys = annotations.frame_keys[is_reviewed]
    animals = annotations[annotations.is_animal & is_in_sorted(annotations.frame_keys, reviewed_keys)]
    rows = _build_label_rows(_assign_imported_ids(animals, imported), imported.chapters)
    chapter_indices, frames = decode_frame_keys(reviewed_keys)
    for index in np.unique(chapter_indices).tolist():
        if imported.has_only_peaks(index):  # One file cannot mix peak-only and fully labelled ranges.
            continue
        video, reviewed_frames = imported.chapters[index], frames[chapter_indices == index]
        kept = imported.labels[index].filter(pc.field("ignore") | ~pc.field("frame").isin(reviewed_frames))
        labels = pa.concat_tables([rows.filter(pc.field("video_id") == video.video_id), kept.cast(rows.schema)])
        ranges = build_range_rows(video, np.union1d(reviewed_frames, expand_frame_ranges(imported.ranges[index])))
        yield video, labels.sort_by([("frame", "ascending"), ("track_id", "ascending")]), ranges


def _assign_imported_ids(animals: BoxTable, imported: ImportedLabels) -> BoxTable:
    """Give each track that matches an imported track its ID, and renumber other tracks that collide with one."""
    imported_ids = {value for table in imported.labels for value in table["track_id"].drop_null().unique().to_pylist()}
    if not imported_ids:
        return animals
    new_ids = match_track_ids(animals, imported.boxes[imported.boxes.track_ids >= 0])
    annotated_ids = set(animals.track_ids.tolist())
    unused_ids = itertools.filterfalse((imported_ids | annotated_ids).__contains__, itertools.count(1))
    new_ids |= {track_id: next(unused_ids) for track_id in sorted((annotated_ids & imported_ids) - new_ids.keys())}
    return animals.replace_columns(track_ids=map_track_ids(animals.track_ids, new_ids))


def _build_label_rows(animals: BoxTable, chapters: list[Video]) -> pa.Table:
    constants = {"detection_index": None, "count": 1, "ignore": False, "source": SOURCE}
    columns = build_box_columns(animals, chapters)
    columns |= {name: pa.repeat(value, len(animals)) for name, value in constants.items()}
    columns["interpolated"] = np.isin(animals.origins, [BoxOrigin.GAP_FILLED, BoxOrigin.BETWEEN])
    return pa.table(columns).select(SCHEMAS["labels"].names).cast(SCHEMAS["labels"])
