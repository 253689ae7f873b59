"""Gives each track its class: a person's name if it has one, otherwise the classifier's, otherwise none."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.classification.class_list import ClassList
from fishray.classification.classifier import Classifier, Prediction
from fishray.classification.crop_store import CropStore, SequenceCrops, decode_embeddings
from fishray.classification.sequence_tracks import TrackColumns
from fishray.classification.stored_state import SpeciesState
from fishray.corrections.box_table import BoxTable, IntArray, encode_frame_keys
from fishray.formats.tabular.cells import normalize_class_name
from fishray.results.columns import collect_class_names, stack_columns
from fishray.results.configuration import Configuration
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS, NOT_AN_ANIMAL, SCHEMAS
from fishray.settings.models import ClassifySettings
from fishray.storage.files import compute_digest

_GENERIC_NAMES = ("fish", "animal")
_MIN_CANDIDATE_PROBABILITY = 0.01
_MIN_GROUP_FRACTION = 0.8  # of the probability of its genus or family, which a species needs
_MIN_DISCARD_PROBABILITY = 0.95  # A track that is wrongly discarded is missing even from the total.
_ASSIGNMENT_VERSION = 2  # part of the cache keys; increment it when the same inputs give other classes


class TrackClass(NamedTuple):
    class_name: str | None  # None if unnamed
    probability: float | None = None
    source: str = "model"
    candidates: list[str] | None = None  # the classes that the track could still be; None stands for all


class ClassChoices(NamedTuple):
    class_names: list[str | None]  # ends with None, for unnamed tracks
    indices: IntArray  # into `class_names`, per track
    probabilities: NDArray[np.float64]


@dataclass(frozen=True)
class SpeciesAssigner:
    """It holds no weights, so that it is cheap to send to an actor."""

    state: SpeciesState
    settings: ClassifySettings
    detector_names: list[str | None]

    @classmethod
    def from_results(cls, results: Results, videos: list[Video]) -> Self | None:
        """Return None if `results` has neither a class list nor embeddings."""
        if not (state := SpeciesState.from_results(results)):
            return None
        return cls(state, Configuration.from_results(results).settings.classify, collect_class_names(videos))

    @property
    def class_list(self) -> ClassList:
        return self.state.class_list

    @cached_property
    def key(self) -> str:
        thresholds = self.settings.min_probability, self.settings.min_familiarity
        generic_names = sorted(map(str, self.generic_names))
        return compute_digest(_ASSIGNMENT_VERSION, self.state.key, thresholds, generic_names, self.class_names)

    @cached_property
    def generic_names(self) -> set[str | None]:
        """The detector's classes that say only that a track is an animal. Tracks of these classes are unnamed."""
        if self.settings.generic_classes is not None:
            keys = set(map(normalize_class_name, self.settings.generic_classes))
        else:
            only_name = self.detector_names[0] if len(self.detector_names) == 1 else None
            is_generic = only_name and not self.class_list.find_name(only_name)
            keys = {*_GENERIC_NAMES, *([normalize_class_name(str(only_name))] if is_generic else [])}
        return {None, *(name for name in self.detector_names if name and normalize_class_name(name) in keys)}

    @cached_property
    def class_names(self) -> list[str]:
        """The classes over which counts are zero-filled: the list's, and the classifier's genera and families."""
        groups = self.class_list.list_groups(self._resolve_trained_names(self.state.trained_names))
        return [name for name in dict.fromkeys([*self.class_list.names, *groups]) if not self.is_generic(name)]

    def is_generic(self, name: str | None) -> bool:
        return name is None or normalize_class_name(name) in self._generic_keys

    def resolve_name(self, name: str | None) -> str | None:
        """Return the present spelling of a stored name. A generic name stays as it is."""
        return name if self.is_generic(name) else self.class_list.resolve_name(name)

    def resolve_names(self, boxes: pa.Table) -> pa.Table:
        stored = boxes["class_name"].unique()
        resolved = pa.array(map(self.resolve_name, stored.to_pylist()), pa.string())
        names = resolved.take(pc.index_in(boxes["class_name"], stored))
        return boxes.set_column(boxes.column_names.index("class_name"), "class_name", names)

    def list_possible_classes(self, name: str | None) -> list[str]:
        """Return the species that an animal of the class `name` could be; none if `name` is itself a species."""
        if name is None or self.is_generic(name):
            return self._species_names
        return [member for member in self.class_list.list_members(name) if member in self._species_names]

    def get_store(self, results: Results) -> CropStore | None:
        return CropStore(results, self.state.backbone.key) if self.state.backbone else None

    def classify_tracks(self, results: Results, chapters: list[Video], boxes: pa.Table) -> pa.Table:
        """Return the `track_classes` of `boxes`, which are rows of `tracks` or `corrected_tracks` of `chapters`."""
        store = self.get_store(results) if self.state.classifier_digest else None
        tracks = TrackColumns.from_boxes(_convert_boxes(boxes, chapters), SequenceCrops.from_store(store, chapters))
        return self._build_table(results, chapters[0].sequence_id, tracks)

    def classify_summary(self, results: Results, sequence_id: str, summary: pa.Table) -> pa.Table:
        """Like `classify_tracks`, for the rows of `SequenceTracks.build_summary`."""
        rows = summary.filter(~pc.field("deleted"))
        tracks = TrackColumns(
            ids=rows["track_id"].to_numpy(),
            class_names=rows["class_name"].to_pylist(),
            is_reviewed=rows["reviewed"].to_numpy(),
            is_embedded=rows["embedding"].is_valid().to_numpy(),
            embeddings=decode_embeddings(rows["embedding"]),
            best_crops=np.empty(0, np.int64),
        )
        return self._build_table(results, sequence_id, tracks)

    def choose_classes(self, classifier: Classifier, prediction: Prediction) -> ClassChoices:
        """Name each track at the lowest rank whose probability and familiarity reach their thresholds."""
        members, membership = self._build_membership(classifier)
        probabilities = (prediction.probabilities @ membership).clip(0, 1)
        is_familiar = prediction.familiarities.clip(0) @ membership >= self.settings.min_familiarity
        thresholds = [
            max(self.settings.min_probability, _MIN_DISCARD_PROBABILITY * (name == NOT_AN_ANIMAL)) for name in members
        ]
        is_accepted = (probabilities >= thresholds) & is_familiar
        for index, group in enumerate(members.values()):  # A likely relative defers the choice to the group.
            within = [other for other, names in enumerate(members.values()) if set(names) < set(group)]
            is_accepted[:, within] &= probabilities[:, within] >= _MIN_GROUP_FRACTION * probabilities[:, [index]]
        ranks = np.array([len(group) > 1 for group in members.values()]) * np.arange(len(members))
        scores = np.where(is_accepted, probabilities - 2 * ranks, -np.inf)  # species, then genera, then families
        indices = np.column_stack([scores, np.full(len(scores), np.finfo(float).min)]).argmax(1)
        padded = np.column_stack([probabilities, np.zeros(len(scores))])
        return ClassChoices([*members, None], indices, padded[np.arange(len(scores)), indices])

    def decide_classes(self, classifier: Classifier, prediction: Prediction) -> list[TrackClass]:
        """Like `choose_classes`, with the candidates of each track that is not named to species."""
        members, membership = self._build_membership(classifier)
        names = [name for name in members if name in self._species_names]
        probabilities = prediction.probabilities @ membership[:, [list(members).index(name) for name in names]]
        untrained = [name for name in self._species_names if name not in members]
        (outputs, indices, chosen), decisions = self.choose_classes(classifier, prediction), []
        for row, index, probability in zip(probabilities, indices.tolist(), chosen.round(4).tolist(), strict=True):
            if (name := outputs[index]) and len(members[name]) == 1:
                decisions.append(TrackClass(name, probability, candidates=[]))
                continue
            ranked = np.argsort(-row, kind="stable")
            candidates = [names[each] for each in ranked[row[ranked] >= _MIN_CANDIDATE_PROBABILITY]] + untrained
            candidates = [each for each in candidates if not name or each in members[name]]
            decisions.append(TrackClass(name, probability if name else None, candidates=candidates))
        return decisions

    def get_given_class(self, stored_name: str | None, is_reviewed: bool) -> TrackClass:
        """Return the class that a person or the detector gave, which is unnamed for a generic `stored_name`."""
        if stored_name is None or self.is_generic(stored_name):
            return TrackClass(None)
        name = self.class_list.find_name(stored_name) or stored_name
        if is_reviewed or stored_name not in self.detector_names:
            return TrackClass(name, 1.0, "review", self.list_possible_classes(name))
        return TrackClass(name, candidates=self.list_possible_classes(name))

    def _build_table(self, results: Results, sequence_id: str, tracks: TrackColumns) -> pa.Table:
        stored = list(zip(tracks.class_names, tracks.is_reviewed.tolist(), strict=True))
        given = {pair: self.get_given_class(*pair) for pair in set(stored)}
        classes = [given[pair] for pair in stored]
        is_selected = tracks.is_embedded & np.array([each.class_name is None for each in classes], np.bool_)
        if is_selected.any() and (classifier := self.state.load_classifier(results)):
            prediction = classifier.predict_classes(tracks.embeddings[is_selected[tracks.is_embedded]])
            decisions = self.decide_classes(classifier, prediction)
            for row, decision in zip(np.flatnonzero(is_selected), decisions, strict=True):
                if not (decision.class_name == NOT_AN_ANIMAL and tracks.is_reviewed[row]):
                    classes[row] = decision
        columns = {name: [each[index] for each in classes] for index, name in enumerate(TrackClass._fields)}
        identity = {"sequence_id": pa.repeat(sequence_id, len(classes)), "track_id": tracks.ids}
        return pa.table(identity | columns, SCHEMAS["track_classes"])

    def _build_membership(self, classifier: Classifier) -> tuple[dict[str, list[str]], NDArray[np.float64]]:
        """Return the members of each class, genus and family, and the matrix that sums the classifier's outputs."""
        resolved = list(map(self._resolve_trained_name, classifier.class_names))
        names = self._resolve_trained_names(classifier.class_names)
        members = {name: [name] for name in names} | self.class_list.list_groups(names)
        membership = np.array([[name in group for group in members.values()] for name in resolved], float)
        return members, membership.reshape(len(resolved), len(members))

    def _resolve_trained_name(self, name: str) -> str | None:
        """Return None for a class that has been removed from the list since the training."""
        return name if name == NOT_AN_ANIMAL else self.class_list.find_name(name)

    def _resolve_trained_names(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self._resolve_trained_name, names))))

    @cached_property
    def _generic_keys(self) -> set[str]:
        """`fish` is no species even where the detector lacks that class, as in imported tracks or labels."""
        default_keys = _GENERIC_NAMES if self.settings.generic_classes is None else ()
        return {*default_keys, *(normalize_class_name(name) for name in self.generic_names if name)}

    @cached_property
    def _species_names(self) -> list[str]:
        names = self.class_list.names
        return [name for name in names if not self.is_generic(name) and not self.class_list.list_members(name)]


def _convert_boxes(boxes: pa.Table, chapters: list[Video]) -> BoxTable:
    if "interpolated" in boxes.column_names:
        boxes = boxes.filter(~pc.field("interpolated"))
    chapter_indices = pc.index_in(boxes["video_id"], pa.array([video.video_id for video in chapters]))
    return BoxTable.from_frame_keys(
        encode_frame_keys(chapter_indices.to_numpy(), boxes["frame"].to_numpy()),
        np.zeros(len(boxes)),
        track_ids=boxes["track_id"].to_numpy(),
        boxes=stack_columns(boxes, BOX_COLUMNS),
        class_names=boxes["class_name"].to_numpy(),
        checked=boxes["reviewed"].to_numpy() if "reviewed" in boxes.column_names else False,
    ).sort_by_frame()
