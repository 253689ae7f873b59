"""The state behind the species screen: the campaign's tracks, and a classifier that is refitted after every answer."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.campaign import CampaignTracks
from fishray.classification.class_list import add_class, rename_class, update_class_list
from fishray.classification.classifier import Classifier, Examples, fit_classifier
from fishray.classification.classifier_file import compute_classifier_digest
from fishray.classification.examples import read_external_examples
from fishray.classification.learning import collect_examples, list_example_names, store_classifier
from fishray.classification.suggestions import TrackGroup, suggest_groups
from fishray.classification.track_tables import SequenceInputs, read_sequence_inputs
from fishray.corrections.box_table import IntArray
from fishray.errors import UsageError
from fishray.results.edit_log import EditConflictError, EditLogReference
from fishray.results.store import Results
from fishray.reviewing.requests import EditAction, SetClassAction, TrackStatusAction
from fishray.reviewing.sequence import ReviewSequence
from fishray.schemas import NOT_AN_ANIMAL

Json = dict[str, Any]
TrackReference = tuple[str, int]  # sequence ID and track ID

_POOL_SIZE = 10_000  # the tracks that one update considers; a larger campaign is sampled anew each time
_PAGE_SIZE = 48


class _SequenceEdit(NamedTuple):
    sequence_id: str
    edit_count: int
    rows: IntArray
    previous_names: np.ndarray


@dataclass(frozen=True)
class _Model:
    species: SpeciesAssigner
    examples: Examples

    @cached_property
    def classifier(self) -> Classifier | None:
        return fit_classifier(self.examples) if self.examples.is_trainable else None


class SpeciesSession:
    """Names are stored as ordinary edits, so the player shows them, and they survive re-tracking."""

    def __init__(self, results: Results) -> None:
        self._results, self._lock = results, threading.RLock()
        self._inputs: SequenceInputs | None = None
        self._campaign: CampaignTracks | None = None
        self._external: list[Examples] = []
        self._model: _Model | None = None
        self._skipped: set[TrackReference] = set()
        self._undo_stack: list[list[_SequenceEdit]] = []
        self._update_count = 0

    def load_campaign(self) -> bool:
        """Read the tracks again if they have changed. Return False if `fishray classify` has not embedded them."""
        with self._lock:
            inputs = read_sequence_inputs(self._results)
            if not (inputs and inputs.species.state.backbone):
                self._inputs = self._campaign = self._model = None
                return False
            keys = {name: inputs.compute_summary_key(name) for name in inputs.names}
            is_same = self._inputs and self._inputs.species.generic_names == inputs.species.generic_names
            if self._campaign is None or not is_same or self._campaign.summary_keys != keys:
                self._campaign, self._undo_stack = CampaignTracks.from_inputs(inputs), []
            self._external = read_external_examples(self._results, inputs.species.state.backbone.key)
            self._inputs, self._model = inputs, None
            return True

    def build_suggestions(self) -> Json:
        """Return the classes, and the groups of tracks whose names would teach the classifier most."""
        with self._lock:
            campaign, model = self._get_campaign(), self._get_model()
            named_rows, names = campaign.list_given_names(model.species)
            is_open = campaign.is_generic.copy()
            is_open[named_rows] = False
            open_count, rng = int(is_open.sum()), np.random.default_rng(self._update_count)
            is_open[[row for each in self._skipped if (row := campaign.find_row(*each)) is not None]] = False
            pool = np.sort(rng.permutation(np.flatnonzero(is_open))[:_POOL_SIZE])
            embeddings = campaign.embeddings[pool]
            prediction = model.classifier.predict_classes(embeddings) if model.classifier else None
            groups = suggest_groups(embeddings, model.examples, model.classifier, prediction, rng)
            predicted = Counter[str | None]()
            if model.classifier and prediction and len(pool):
                outputs, indices, _ = model.species.choose_classes(model.classifier, prediction)
                predicted = Counter(outputs[index] for index in indices.tolist())
            scale, named_counts = open_count / max(len(pool), 1), Counter(names)
            class_names = dict.fromkeys([*model.species.class_names, *named_counts, *filter(None, predicted)])
            classes = [
                {"name": name, "namedCount": named_counts[name], "predictedCount": round(scale * predicted[name])}
                for name in class_names
            ]
            digest = model.classifier and compute_classifier_digest(model.classifier, model.examples)
            return {
                "classes": classes,
                "groups": [self._describe_group(group, pool) for group in groups],
                "trackCount": len(campaign),
                "unnamedCount": open_count - round(scale * (predicted.total() - predicted[None])),
                "isEstimate": len(pool) < open_count,
                "isTrained": bool(model.classifier),
                "isPublished": digest == model.species.state.classifier_digest,
                "canUndo": bool(self._undo_stack),
            }

    def list_class_tracks(self, class_name: str | None) -> list[Json]:
        """Return the least certain tracks that the classifier gives `class_name`, then those that people gave it.

        None selects the tracks that stay unnamed.
        """
        with self._lock:
            campaign, model = self._get_campaign(), self._get_model()
            named_rows, names = campaign.list_given_names(model.species)
            rows = np.setdiff1d(np.flatnonzero(campaign.is_generic), named_rows)
            order, probabilities = np.arange(len(rows) if class_name is None else 0), None
            if model.classifier and len(rows):
                prediction = model.classifier.predict_classes(campaign.embeddings[rows])
                outputs, indices, probabilities = model.species.choose_classes(model.classifier, prediction)
                order = np.flatnonzero(np.array(outputs, np.object_)[indices] == class_name)
                order = order[np.argsort(probabilities[order], kind="stable")]
            page = order[:_PAGE_SIZE]
            probability = (
                float(probabilities[page].mean()) if class_name and probabilities is not None and len(page) else None
            )
            groups = [TrackGroup(page, class_name, probability)]
            named = named_rows[[name == class_name for name in names]] if len(names) else named_rows
            pages = [
                TrackGroup(np.arange(len(named))[i : i + _PAGE_SIZE], class_name)
                for i in range(0, len(named), _PAGE_SIZE)
            ]
            described = [self._describe_group(group, rows) for group in groups if len(group.rows)]
            return described + [self._describe_group(page, named) | {"isNamed": True} for page in pages]

    def name_tracks(self, tracks: list[TrackReference], text: str | None) -> str:
        """Give `tracks` the class `text`, or delete them if it is None. Return the class as it is spelled."""
        with self._lock:
            campaign, inputs = self._get_campaign(), self._read_inputs()
            rows_by_sequence = defaultdict(list)
            for (sequence_id, _), row in zip(tracks, self._find_rows(tracks), strict=True):
                rows_by_sequence[sequence_id].append(row)
            if any(campaign.summary_keys[each] != self._compute_key(inputs, each) for each in rows_by_sequence):
                raise EditConflictError  # The track IDs may have changed.
            name, edits = NOT_AN_ANIMAL if text is None else add_class(self._results, text), []
            try:
                for sequence_id, rows in rows_by_sequence.items():
                    edits.append(self._edit_sequence(inputs, sequence_id, np.unique(rows), name))
            finally:
                self._undo_stack += [edits] if edits else []
                self._record_edits(edits)
            return name

    def undo_naming(self) -> Json:
        """Undo the latest `name_tracks`, and return its tracks as a group."""
        with self._lock:
            if not self._undo_stack:
                raise UsageError("there is nothing to undo")
            campaign, inputs, edits = self._get_campaign(), self._read_inputs(), self._undo_stack.pop()
            if any(
                campaign.summary_keys[each.sequence_id] != self._compute_key(inputs, each.sequence_id) for each in edits
            ):
                raise EditConflictError
            try:
                for edit in edits:
                    sequence = self._open_sequence(inputs, edit.sequence_id)
                    for _ in range(edit.edit_count):
                        sequence, _ = sequence.apply_history_action("undo")
                    campaign.stored_names[edit.rows] = edit.previous_names
            finally:
                self._record_edits(edits)
            rows = np.concatenate([edit.rows for edit in edits])
            return self._describe_group(TrackGroup(np.arange(len(rows)), None), rows)

    def skip_tracks(self, tracks: list[TrackReference]) -> None:
        with self._lock:
            self._skipped.update(tracks)

    def rename_class(self, old: str, new: str) -> str:
        with self._lock:
            name = rename_class(self._results, old, new)
            self._record_edits([])
            return name

    def publish_classifier(self) -> None:
        """Store the present classifier, so that the counts use it."""
        with self._lock:
            names = list_example_names(self._get_model().species, self._get_campaign(), self._external)
            with update_class_list(self._results) as update:
                update.class_list = update.class_list.add_names(names)
            self._record_edits([])
            if not (model := self._get_model()).classifier:
                raise UsageError("the classifier needs examples of two classes")
            store_classifier(self._results, model.species, model.classifier, model.examples)
            self._record_edits([])

    def read_thumbnail(self, track: TrackReference) -> bytes:
        """It takes no lock once the campaign is loaded, so that crops appear while the classifier is being fitted."""
        if (campaign := self._campaign) is None or not (inputs := self._inputs):
            campaign, inputs = self._get_campaign(), self._read_inputs()
        store, row = inputs.species.get_store(self._results), campaign.find_row(*track)
        if row is None or not store:
            raise UsageError(f"track {track[1]} of {track[0]} has no crop")
        return store.read_thumbnail(*(campaign.table[name][row].as_py() for name in ("crop_file", "crop_row")))

    def _get_campaign(self) -> CampaignTracks:
        if self._campaign is None:
            self.load_campaign()
        if self._campaign is None:
            raise UsageError("the tracks have no embeddings yet; run `fishray classify`")
        return self._campaign

    def _get_model(self) -> _Model:
        if not self._model:
            campaign, species = self._get_campaign(), (self._inputs or self._read_inputs()).species
            self._model = _Model(species, collect_examples(species, campaign, self._external))
        return self._model

    def _read_inputs(self) -> SequenceInputs:
        if not (inputs := read_sequence_inputs(self._results)):
            raise EditConflictError
        return inputs

    def _compute_key(self, inputs: SequenceInputs, sequence_id: str) -> str | None:
        return inputs.compute_summary_key(sequence_id) if sequence_id in inputs.tracks_keys else None

    def _find_rows(self, tracks: list[TrackReference]) -> list[int]:
        rows = [self._get_campaign().find_row(*track) for track in tracks]
        for sequence_id, track_id in (track for track, row in zip(tracks, rows, strict=True) if row is None):
            raise UsageError(f"{sequence_id} has no track {track_id} with a crop")
        return [row for row in rows if row is not None]

    def _open_sequence(self, inputs: SequenceInputs, sequence_id: str) -> ReviewSequence:
        chapters = inputs.sequences[sequence_id]
        edit_log = inputs.edit_logs.get(sequence_id) or EditLogReference.create_empty(chapters)
        return ReviewSequence.from_results(self._results, chapters, edit_log, "")

    def _edit_sequence(self, inputs: SequenceInputs, sequence_id: str, rows: IntArray, name: str) -> _SequenceEdit:
        campaign, actions = self._get_campaign(), list[EditAction]()
        previous_names, track_ids = campaign.stored_names[rows], campaign.table["track_id"].take(rows).to_numpy()
        is_deleted = previous_names == NOT_AN_ANIMAL
        if name == NOT_AN_ANIMAL and not is_deleted.all():
            actions = [TrackStatusAction(action="delete_tracks", tracks=track_ids[~is_deleted].tolist())]
        elif name != NOT_AN_ANIMAL:
            actions = (
                [TrackStatusAction(action="accept", tracks=track_ids[is_deleted].tolist())] if is_deleted.any() else []
            )
            actions.append(SetClassAction(action="set_class", tracks=track_ids.tolist(), class_name=name))
        sequence = self._open_sequence(inputs, sequence_id)
        for action in actions:
            sequence, _ = sequence.apply_edit(action)
        campaign.stored_names[rows] = None if inputs.species.is_generic(name) else name
        return _SequenceEdit(sequence_id, len(actions), rows, previous_names)

    def _record_edits(self, edits: list[_SequenceEdit]) -> None:
        """The campaign's columns already include `edits`, so only its keys need to follow."""
        self._inputs, self._model, self._update_count = self._read_inputs(), None, self._update_count + 1
        keys = {edit.sequence_id: self._inputs.compute_summary_key(edit.sequence_id) for edit in edits}
        self._get_campaign().summary_keys.update(keys)

    def _describe_group(self, group: TrackGroup, pool: IntArray) -> Json:
        columns = ["sequence_id", "track_id", "step", "sequence_time_s", "crop_row"]
        rows = self._get_campaign().table.select(columns).take(pool[group.rows]).to_pylist()
        tracks = [dict(zip(("sequence", "track", "step", "time", "crop"), row.values(), strict=True)) for row in rows]
        return {"className": group.class_name, "probability": group.probability, "tracks": tracks}
