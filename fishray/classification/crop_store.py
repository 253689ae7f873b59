"""The embeddings and thumbnails of track crops, in `_species/crops/<backbone key>/`, with one file per video content.

A crop is identified by its frame and box, never by a track, so it serves every tracker and model that finds that box.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fishray.corrections.box_table import BoxTable, IntArray, encode_frame_keys
from fishray.corrections.overlay import find_overlaps
from fishray.errors import DamagedFileError
from fishray.results.columns import stack_columns
from fishray.results.store import Results, read_parquet, write_parquet
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS
from fishray.storage.files import compute_digest
from fishray.storage.location import Location

Embeddings = NDArray[np.float16]  # (rows, dimensions)

CROP_SCHEMA = pa.schema(
    [
        ("frame", pa.int64()),
        *((name, pa.float32()) for name in BOX_COLUMNS),
        ("quality", pa.float32()),  # ranks the crops of a track for display
        ("embedding", pa.binary()),  # float16; Parquet decodes bytes much faster than lists
        ("thumbnail", pa.binary()),  # JPEG
    ]
)
_SAME_CROP_IOU = 0.7  # a smoothed or redrawn box still shows the same pixels
_ROW_GROUP_SIZE = 64  # small, so that reading one thumbnail is fast
NO_CROP = -1
# Embeddings and thumbnails hardly compress, and are read several times faster without it.
EMBEDDING_OPTIONS = {"compression": "none", "use_dictionary": False, "write_statistics": False}


@dataclass(frozen=True)
class CropStore:
    results: Results
    backbone_key: str

    @property
    def directory(self) -> Location:
        return get_cache_directory(self.results) / "crops" / self.backbone_key

    def get_file(self, video: Video) -> Location:
        return self.directory / f"{compute_digest(video.content_hash, video.index_version)}.parquet"

    def list_file_sizes(self) -> dict[str, int]:
        """Return the sizes by file name. A file only grows, so its size is a version that survives copying."""
        return {file.name: info["size"] for file, info in self.directory.iter_children()}

    def read_crops(self, video: Video, columns: list[str]) -> pa.Table:
        file = self.get_file(video)
        return read_parquet(file, columns) if file.has_file() else CROP_SCHEMA.empty_table().select(columns)

    def delete_if_damaged(self, video: Video) -> None:
        try:
            self.read_crops(video, CROP_SCHEMA.names)
        except DamagedFileError:
            self.get_file(video).delete()

    def append_crops(self, video: Video, crops: pa.Table) -> None:
        """Stored rows keep their indices."""
        stored = self.read_crops(video, CROP_SCHEMA.names).replace_schema_metadata()
        self.results.confirm_lease()
        write_parquet(
            self.get_file(video),
            pa.concat_tables([stored, crops]),
            {},
            row_group_size=_ROW_GROUP_SIZE,
            **EMBEDDING_OPTIONS,
        )

    def read_thumbnail(self, file_name: str, row: int) -> bytes:
        group, offset = divmod(row, _ROW_GROUP_SIZE)
        try:
            with (file := self.directory / file_name).open() as stream:
                thumbnails = pq.ParquetFile(stream).read_row_group(group, ["thumbnail"], use_threads=False)
            return thumbnails["thumbnail"][offset].as_py()
        except (pa.ArrowException, IndexError) as error:
            raise DamagedFileError(f"{file}: has no thumbnail {row}; `fishray classify` rebuilds it") from error


@dataclass(frozen=True)
class SequenceCrops:
    """The stored crops of a sequence's chapters, sorted by frame."""

    boxes: BoxTable
    qualities: NDArray[np.float32]
    embeddings: Embeddings
    file_rows: IntArray  # the row of each crop in its chapter's file

    @classmethod
    def from_store(cls, store: CropStore | None, chapters: list[Video]) -> Self:
        columns = CROP_SCHEMA.names[:-1]
        tables = [store.read_crops(video, columns).replace_schema_metadata() for video in chapters] if store else []
        crops = pa.concat_tables([CROP_SCHEMA.empty_table().select(columns), *tables])
        row_counts = [len(table) for table in tables]
        frame_keys = encode_frame_keys(np.repeat(np.arange(len(tables)), row_counts), crops["frame"].to_numpy())
        file_rows, order = np.concatenate([np.arange(count) for count in (0, *row_counts)]), frame_keys.argsort()
        boxes = BoxTable.from_frame_keys(frame_keys, np.zeros(len(crops)), boxes=stack_columns(crops, BOX_COLUMNS))
        embeddings = decode_embeddings(crops["embedding"])
        return cls(boxes[order], crops["quality"].to_numpy()[order], embeddings[order], file_rows[order])

    def match_boxes(self, boxes: BoxTable) -> IntArray:
        """Return the crop that each of `boxes`, which are sorted by frame, overlaps most, or `NO_CROP`."""
        rows, crops, ious = find_overlaps(boxes, self.boxes)
        order = np.argsort(ious, kind="stable")
        order = order[ious[order] >= _SAME_CROP_IOU]
        matches = np.full(len(boxes), NO_CROP)
        matches[rows[order]] = crops[order]  # The last assignment to a row has the highest IoU.
        return matches

    def pool_tracks(self, boxes: BoxTable) -> tuple[IntArray, Embeddings, IntArray]:
        """Return the sorted IDs of the tracks that have crops, their mean embeddings, and each one's best crop."""
        matches = self.match_boxes(boxes)
        track_ids, crops = boxes.track_ids[matches != NO_CROP], matches[matches != NO_CROP]
        order = np.lexsort([-self.qualities[crops], track_ids])
        track_ids, starts, crop_counts = np.unique(track_ids[order], return_index=True, return_counts=True)
        if not len(track_ids):
            return track_ids, self.embeddings[:0], crops
        sums = np.add.reduceat(self.embeddings[crops[order]].astype(np.float32), starts)
        return track_ids, (sums / crop_counts[:, None]).astype(np.float16), crops[order][starts]


def get_cache_directory(results: Results) -> Location:
    return results.root / "_species"


def encode_embeddings(embeddings: Embeddings) -> pa.Array:
    return pa.array([row.tobytes() for row in embeddings.astype(np.float16)], pa.binary())


def decode_embeddings(column: pa.ChunkedArray) -> Embeddings:
    """Return the rows of `column` that are not NULL."""
    column = (column.drop_null() if column.null_count else column).cast(pa.large_binary())
    values = column.chunk(0) if column.num_chunks == 1 and not column.chunk(0).offset else column.combine_chunks()
    if not len(values):
        return np.empty((0, 0), np.float16)
    content = values.buffers()[2].slice(0, pc.sum(pc.binary_length(values)).as_py())
    return np.frombuffer(content, np.float16).reshape(len(values), -1)
