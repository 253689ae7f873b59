"""Every track of a results directory as columns, read from the sequences' summaries."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.classifier import Examples
from fishray.classification.crop_store import Embeddings, decode_embeddings
from fishray.classification.sequence_tracks import SUMMARY_SCHEMA, SequenceTracks, get_summary_file
from fishray.classification.track_tables import SUMMARY_KEY, SequenceInputs
from fishray.corrections.box_table import IntArray
from fishray.errors import DamagedFileError
from fishray.results.store import get_stored_settings, read_parquet
from fishray.schemas import NOT_AN_ANIMAL
from fishray.storage.files import map_in_threads

_READER_THREADS = 4


class ChunkedEmbeddings:
    """The rows of `column` that are not NULL. Joining the chunks would copy hundreds of megabytes."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self._chunks = [each for chunk in column.chunks if len(each := decode_embeddings(pa.chunked_array([chunk])))]
        self._bounds = np.cumsum([0, *map(len, self._chunks)])

    def __getitem__(self, rows: IntArray) -> Embeddings:
        selected = np.empty((len(rows), self._chunks[0].shape[1] if self._chunks else 0), np.float16)
        chunk_indices = self._bounds.searchsorted(rows, "right") - 1
        for index in np.unique(chunk_indices).tolist():
            is_in_chunk = chunk_indices == index
            selected[is_in_chunk] = self._chunks[index][rows[is_in_chunk] - self._bounds[index]]
        return selected


@dataclass(frozen=True)
class CampaignTracks:
    """The tracks that have crops. The species screen updates `stored_names` and `summary_keys` in place."""

    table: pa.Table  # `SUMMARY_SCHEMA` without the embeddings
    embeddings: ChunkedEmbeddings
    stored_names: NDArray[np.object_]  # a person's name as it is stored, `NOT_AN_ANIMAL` if deleted, otherwise None
    is_generic: NDArray[np.bool_]  # false where the detector itself gave a species
    summary_keys: dict[str, str]  # by sequence ID
    deployments: dict[str, str]  # by sequence ID
    unembedded_count: int

    @classmethod
    def from_inputs(cls, inputs: SequenceInputs) -> Self:
        keys = {name: inputs.compute_summary_key(name) for name in inputs.names}
        summaries = map_in_threads(lambda name: _read_summary(inputs, name, keys[name]), keys, _READER_THREADS)
        summary = pa.concat_tables([SUMMARY_SCHEMA.empty_table(), *summaries])
        embeddings, unembedded_count = ChunkedEmbeddings(summary["embedding"]), summary["embedding"].null_count
        table = summary.drop_columns("embedding").filter(summary["embedding"].is_valid()).combine_chunks()
        names, is_generic = np.full(len(table), None, np.object_), np.ones(len(table), np.bool_)
        for pair in table.group_by(["class_name", "reviewed"]).aggregate([]).to_pylist():
            if (given := inputs.species.get_given_class(*(pair[key] for key in ("class_name", "reviewed")))).class_name:
                is_match = pc.equal(table["class_name"], pair["class_name"]).fill_null(False).to_numpy()
                rows = is_match & (table["reviewed"].to_numpy() == pair["reviewed"])
                if given.source == "review":
                    names[rows] = pair["class_name"]
                else:
                    is_generic[rows] = False
        names[table["deleted"].to_numpy()] = NOT_AN_ANIMAL
        deployments = {row["sequence_id"]: row["deployment"] for row in inputs.results.read_rows("deployments")}
        return cls(table, embeddings, names, is_generic, keys, deployments, unembedded_count)

    def __len__(self) -> int:
        return len(self.table)

    def find_row(self, sequence_id: str, track_id: int) -> int | None:
        start, stop = self._row_ranges.get(sequence_id, (0, 0))
        matches = np.flatnonzero(self._track_ids[start:stop] == track_id)
        return start + int(matches[0]) if len(matches) else None

    def list_given_names(self, species: SpeciesAssigner) -> tuple[IntArray, list[str]]:
        """Return the rows that a reviewer or an imported label has named, and the present spelling of each name."""
        names = np.where(self.stored_names.astype(np.bool_), self.stored_names, self._label_names)
        rows = np.flatnonzero(names.astype(np.bool_))
        resolved = {name: species.resolve_name(name) for name in set(names[rows]) if not species.is_generic(name)}
        rows = rows[np.array([name in resolved for name in names[rows]], np.bool_)]
        return rows, [str(resolved[name]) for name in names[rows]]

    def collect_examples(self, species: SpeciesAssigner) -> Examples:
        rows, names = self.list_given_names(species)
        sequence_ids = self.table["sequence_id"].take(rows).to_pylist()
        return Examples(self.embeddings[rows], names, [self.deployments.get(name, name) for name in sequence_ids])

    @cached_property
    def _label_names(self) -> NDArray[np.object_]:
        return self.table["label_name"].to_numpy()

    @cached_property
    def _track_ids(self) -> IntArray:
        return self.table["track_id"].to_numpy()

    @cached_property
    def _row_ranges(self) -> dict[str, tuple[int, int]]:
        if not len(self):
            return {}
        runs = pc.run_end_encode(self.table["sequence_id"].chunk(0))
        stops = runs.run_ends.to_pylist()
        return dict(zip(runs.values.to_pylist(), zip([0, *stops], stops, strict=False), strict=True))


def _read_summary(inputs: SequenceInputs, name: str, key: str) -> pa.Table:
    """Compute the summary if the stored one predates an edit."""
    results = inputs.results
    with contextlib.suppress(DamagedFileError):
        summary = read_parquet(get_summary_file(results, name))
        if get_stored_settings(summary).get(SUMMARY_KEY) == key:
            return summary.replace_schema_metadata()
    tracks = SequenceTracks.from_results(results, inputs.sequences[name], inputs.edit_logs.get(name))
    return tracks.build_summary(results, inputs.species.get_store(results))
