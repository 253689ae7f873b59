"""Keeps each sequence's summary and `track_classes` up to date. `_species/keys.json` has the keys of their inputs."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Self

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.crop_store import EMBEDDING_OPTIONS, get_cache_directory
from fishray.classification.sequence_tracks import SequenceTracks, get_summary_file
from fishray.results.edit_log import EditLogReference, find_edit_logs
from fishray.results.manifest import Manifest
from fishray.results.store import Results, write_parquet
from fishray.results.videos import Video, by_sequence, read_videos
from fishray.storage.files import compute_digest
from fishray.storage.location import Location, get_version

SUMMARY_KEY = "summary_key"  # in a summary's metadata: the value of `SequenceInputs.compute_summary_key`


@dataclass(frozen=True)
class SequenceInputs:
    """The versions of the files from which the summaries derive. It costs two listings."""

    results: Results
    species: SpeciesAssigner
    sequences: Mapping[str, list[Video]]
    tracks_keys: Mapping[str, str]
    edit_logs: Mapping[str, EditLogReference]

    @classmethod
    def from_results(cls, results: Results, species: SpeciesAssigner, videos: list[Video]) -> Self:
        tracks_keys = Manifest.from_results(results).tracks_keys
        return cls(results, species, by_sequence(videos), tracks_keys, find_edit_logs(results, videos))

    @functools.cached_property
    def names(self) -> list[str]:
        """The sequences that have tracks."""
        return [
            name
            for name, chapters in self.sequences.items()
            if name in self.tracks_keys and any(video.has_detections and video.frames_analysed for video in chapters)
        ]

    def compute_crops_key(self, videos: list[Video]) -> str:
        store = self.species.get_store(self.results)
        sizes = [self._crop_file_sizes.get(store.get_file(video).name) for video in videos] if store else None
        return compute_digest(store and store.backbone_key, sizes)

    def compute_boxes_key(self, name: str) -> str:
        """Digest the sequence's tracks, edits and crops."""
        revision = self.edit_logs[name].revision if name in self.edit_logs else None
        return compute_digest(self.tracks_keys[name], revision, self.compute_crops_key(self.sequences[name]))

    def compute_summary_key(self, name: str) -> str:
        files = (self.results.get_file("labels", video.video_id) for video in self.sequences[name])
        return compute_digest(self.compute_boxes_key(name), [self._label_versions.get(file.name) for file in files])

    @functools.cached_property
    def _crop_file_sizes(self) -> dict[str, int]:
        store = self.species.get_store(self.results)
        return store.list_file_sizes() if store else {}

    @functools.cached_property
    def _label_versions(self) -> dict[str, tuple[int, str]]:
        files = (self.results.root / "labels").iter_children()
        return {file.name: (info["size"], get_version(info)) for file, info in files}


class TrackTables:
    def __init__(self, inputs: SequenceInputs) -> None:
        self._inputs, self._results = inputs, inputs.results
        self._keys_file = get_cache_directory(self._results) / "keys.json"
        self.keys = {
            name: compute_digest(inputs.species.key, inputs.compute_summary_key(name)) for name in inputs.names
        }

    def prepare_tasks(self, forced_names: Collection[str]) -> dict[str, Callable[[], None]]:
        """Return a task for each stale sequence, after invalidating its stored key."""
        inputs, stored = self._inputs, read_keys(self._keys_file)
        valid = {name: key for name, key in self.keys.items() if stored.get(name) == key and name not in forced_names}
        write_keys(self._keys_file, valid)
        return {
            name: functools.partial(
                write_track_tables,
                *(self._results, inputs.species, inputs.sequences[name]),
                *(inputs.edit_logs.get(name), inputs.compute_summary_key(name)),
            )
            for name in self.keys
            if name not in valid
        }

    def commit_keys(self, failed_names: Collection[str]) -> None:
        self._results.prune_files(["track_classes", "_species/tracks"], self.keys)
        write_keys(self._keys_file, {name: key for name, key in self.keys.items() if name not in failed_names})


def read_sequence_inputs(results: Results) -> SequenceInputs | None:
    """Return None if `results` has neither a class list nor embeddings."""
    videos = read_videos(results) if any(results.species_directory.iter_children()) else []
    species = SpeciesAssigner.from_results(results, videos) if videos else None
    return SequenceInputs.from_results(results, species, videos) if species else None


def write_track_tables(
    results: Results, species: SpeciesAssigner, chapters: list[Video], edit_log: EditLogReference | None, key: str
) -> None:
    sequence_id = chapters[0].sequence_id
    summary = SequenceTracks.from_results(results, chapters, edit_log).build_summary(
        results, species.get_store(results)
    )
    write_parquet(get_summary_file(results, sequence_id), summary, {SUMMARY_KEY: key}, **EMBEDDING_OPTIONS)
    provenance = {"classify": species.settings.model_dump(), "classifier": species.state.classifier_digest}
    results.write_table(
        "track_classes", sequence_id, species.classify_summary(results, sequence_id, summary), provenance
    )


def delete_track_tables(results: Results) -> None:
    (get_cache_directory(results) / "keys.json").delete()
    results.prune_files(["track_classes", "_species/tracks"], ())


def read_keys(file: Location) -> dict[str, str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads(file.read())
    return {}


def write_keys(file: Location, keys: dict[str, str]) -> None:
    if keys != read_keys(file):
        file.write(json.dumps(keys).encode())
