"""`fishray classify`: embed the tracks, learn from those that have names, and name the others."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fishray.classification.assignment import SpeciesAssigner
from fishray.classification.campaign import CampaignTracks
from fishray.classification.class_list import ClassList, update_class_list, validate_new_name
from fishray.classification.classifier import Examples, fit_classifier
from fishray.classification.classifier_file import (
    BackboneReference,
    StoredClassifier,
    read_classifier,
    read_classifier_header,
)
from fishray.classification.embedding import EmbeddingPool, embed_missing_crops
from fishray.classification.examples import (
    ExampleImage,
    get_examples_file,
    get_imported_classifier_file,
    list_example_images,
    read_example_settings,
    read_external_examples,
    store_example_images,
)
from fishray.classification.learning import collect_examples, list_example_names, store_classifier
from fishray.classification.stored_state import SpeciesState, get_classifier_file, write_backbone
from fishray.classification.track_tables import SequenceInputs
from fishray.classification.validation import ClassScore, Confusion, cross_validate
from fishray.cluster.executor import Executor
from fishray.errors import UsageError
from fishray.formats.taxa import Taxon, read_taxa
from fishray.pipeline.refresh import refresh_counts
from fishray.progress import Progress, ignore_progress
from fishray.reid.backbone import PreparedBackbone, fetch_backbone
from fishray.results.columns import collect_class_names
from fishray.results.configuration import Configuration
from fishray.results.database import connect_database
from fishray.results.manifest import read_errors, read_tracked_sequences
from fishray.results.recovery import lock_results
from fishray.results.store import Results
from fishray.results.transaction import Transaction
from fishray.results.videos import read_videos
from fishray.settings import Settings
from fishray.settings.loading import load_settings
from fishray.settings.models import ClassifySettings
from fishray.storage.files import validate_output_file
from fishray.storage.location import Location, PathLike

_log = logging.getLogger("fishray")


@dataclass(frozen=True)
class ClassificationSummary:
    is_trained: bool  # false until two classes have examples
    embedded_crop_count: int  # the crops that this call embedded
    reviewed_track_counts: dict[str, int]  # by class: the tracks that a person named
    predicted_track_counts: dict[str, int]  # by class: the tracks that the classifier or the detector named
    unnamed_track_count: int
    scores: list[ClassScore] = field(default_factory=list)  # cross-validated
    confusions: list[Confusion] = field(default_factory=list)  # the commonest first
    split_by: str | None = None  # what the folds keep together: "deployment", or "track" if there are too few
    errors: list[str] = field(default_factory=list)  # of sequences whose tables could not be updated


def classify_tracks(
    results: PathLike,
    *,
    examples: PathLike | None = None,
    classes: PathLike | None = None,
    classifier: PathLike | None = None,
    rename: Mapping[str, str] | None = None,
    remove: Iterable[str] = (),
    save: PathLike | None = None,
    replace: bool = False,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> ClassificationSummary:
    """Give the tracks species, learnt from the tracks named in review, from imported labels and from examples.

    The directory remembers `examples`, `classes` and `classifier`, and later runs classify their new videos.

    Args:
        results: An existing results directory.
        examples: A directory with one subdirectory of crops per class. "" removes the stored examples.
        classes: A taxa sheet, whose rows are added to the class list.
        classifier: A file that `save` wrote for another campaign, whose examples are added. "" removes them.
        rename: New names by old name. A class that is renamed to another class is merged into it.
        remove: Classes to take off the list. They must have no examples.
        save: A `.safetensors` file to which the classifier is copied.
        replace: Overwrite an existing `save`.
        config: A YAML file of settings.
        overrides: Settings by dotted key, such as `{"classify.min_probability": 0.9}`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The number of tracks per class, and the cross-validated scores.

    Raises:
        UsageError: An argument or a setting is invalid.
        FishrayError: An input or the backbone is unreadable, or `results` has no tracks or is in use.
    """
    store = Results.existing(results)
    save_file = validate_output_file(Location.from_path(save), (".safetensors",), replace) if save else None
    sources = _Sources.from_arguments(examples, classes, classifier)
    edits = _ClassEdits(rename or {}, [remove] if isinstance(remove, str) else list(remove))
    with lock_results(store):
        refresh_counts(store, read_videos(store))
        read_tracked_sequences(store)  # raises if there are none
        stored = Configuration.from_results(store)
        settings = _load_settings(stored, config, overrides or {}, sources.classifier)
        with Executor(settings.cluster, required_paths=[store.root]) as executor:
            job = _ClassifyJob(store, settings, sources, edits, executor, progress)
            crop_count = job.embed_crops()
            species, training_set = job.publish_classifier(stored)
            refresh_counts(store, read_videos(store), executor=executor, progress=progress)
    if save_file:
        if not training_set.is_trainable:
            raise UsageError(f"{save_file}: there is no classifier to save until two classes have examples")
        save_file.write(get_classifier_file(store).read())
    return _summarise_classes(store, species, training_set, crop_count)


@dataclass(frozen=True)
class _Sources:
    """A source that the command does not name is None, and one that it removes is ""."""

    taxa: dict[str, Taxon]
    example_path: PathLike | None
    images: list[ExampleImage]
    classifier_path: PathLike | None
    classifier: StoredClassifier | None

    @classmethod
    def from_arguments(cls, examples: PathLike | None, classes: PathLike | None, classifier: PathLike | None) -> Self:
        return cls(
            read_taxa(os.fspath(classes), is_class_list=True) if classes else {},
            examples,
            list_example_images(Location.from_path(examples)) if examples else [],
            classifier,
            read_classifier(Location.from_path(classifier)) if classifier else None,
        )

    def extend_class_list(self, class_list: ClassList) -> ClassList:
        imported = self.classifier.header.class_list.entries if self.classifier else ()
        new_taxa = {entry.name: entry.taxon for entry in imported if not class_list.find_name(entry.name)}
        return class_list.add_taxa(new_taxa).add_taxa(self.taxa)


@dataclass(frozen=True)
class _ClassEdits:
    new_names: Mapping[str, str]
    removed_names: list[str]

    def apply_edits(self, results: Results, class_list: ClassList, example_names: list[str]) -> ClassList:
        for old, new in self.new_names.items():
            validate_new_name(results, class_list, new)
            class_list = class_list.rename_class(old, new)
        for name in self.removed_names:
            if class_list.find_name(name) in set(map(class_list.resolve_name, example_names)):
                raise UsageError(f"'{name}' has named tracks or examples, so it cannot be removed; merge it instead")
            class_list = class_list.remove_class(name)
        return class_list


class _ClassifyJob:
    """The caller holds the lock. The published classes do not change until `publish_classifier`."""

    def __init__(
        self,
        results: Results,
        settings: Settings,
        sources: _Sources,
        edits: _ClassEdits,
        executor: Executor,
        progress: Progress,
    ) -> None:
        self._results, self._settings, self._sources, self._edits = results, settings, sources, edits
        self._videos, self._progress = read_videos(results), progress
        self._backbone, backbone = _fetch_backbone(settings.classify)
        self._pool = EmbeddingPool.from_reference(self._backbone, settings.cluster, executor, progress, backbone)
        self._species = self._create_assigner(sources.extend_class_list(ClassList.from_results(results)))
        self._check_sources()

    def embed_crops(self) -> int:
        """Embed the example images and the tracks. Return the number of the tracks' new crops."""
        results, path, images = self._results, self._sources.example_path, self._sources.images
        if path == "":
            get_examples_file(results).delete()
        elif not path and (stored := read_example_settings(results)) and stored["backbone_key"] != self._backbone.key:
            images = list_example_images(Location(path := stored["directory"]))
        if path:
            store_example_images(results, Location.from_path(path), images, self._backbone.key, self._pool)
        return embed_missing_crops(self._read_inputs(), self._pool, is_forced=True)

    def publish_classifier(self, stored: Configuration) -> tuple[SpeciesAssigner, Examples]:
        results, sources = self._results, self._sources
        self._progress("Training", "", 0, 0)
        if sources.classifier_path:
            get_imported_classifier_file(results).write(Location.from_path(sources.classifier_path).read())
        elif sources.classifier_path == "":
            get_imported_classifier_file(results).delete()
        campaign = CampaignTracks.from_inputs(self._read_inputs())
        external = read_external_examples(results, self._backbone.key)
        names = list_example_names(self._species, campaign, external)
        with update_class_list(results) as update:  # Review may have added names meanwhile.
            extended = sources.extend_class_list(update.class_list).add_names(names)
            update.class_list = self._edits.apply_edits(results, extended, names)
        species = self._create_assigner(update.class_list)
        training_set = collect_examples(species, campaign, external)
        classifier = fit_classifier(training_set) if training_set.is_trainable else None
        self._store_settings(stored)
        store_classifier(results, species, classifier, training_set)
        write_backbone(results, self._backbone)
        if len(campaign) and not campaign.is_generic.any():
            _log.warning("note: the detector has named every track; classify.generic_classes selects those to rename")
        if campaign.unembedded_count:
            _log.warning("note: %s track(s) have no crop, so only a person can name them", campaign.unembedded_count)
        return species, training_set

    def _check_sources(self) -> None:
        for name in filter(self._species.is_generic, {image.class_name for image in self._sources.images}):
            raise UsageError(f"{self._sources.example_path}: '{name}' is the class of unnamed tracks, not a species")
        path = self._sources.classifier_path
        file = get_imported_classifier_file(self._results) if path is None else path and Location.from_path(path)
        if file and file.exists() and (other := read_classifier_header(file).backbone).key != self._backbone.key:
            raise UsageError(
                f"{file}: learnt from {other.name} at {other.image_size} px, whose embeddings differ from those of "
                f'{self._backbone.name} at {self._backbone.image_size} px; use that backbone, or --classifier ""'
            )

    def _create_assigner(self, class_list: ClassList) -> SpeciesAssigner:
        state = SpeciesState(class_list, self._backbone)
        return SpeciesAssigner(state, self._settings.classify, collect_class_names(self._videos))

    def _read_inputs(self) -> SequenceInputs:
        return SequenceInputs.from_results(self._results, self._species, self._videos)

    def _store_settings(self, stored: Configuration) -> None:
        settings = stored.settings.model_copy(update={"classify": self._settings.classify})
        if (current := stored.model_copy(update={"settings": settings})) != stored:
            for change in current.describe_changes(stored):
                _log.warning("changed %s", change)
            current.write_file((transaction := Transaction(self._results)).staged)
            transaction.commit()


def _load_settings(
    stored: Configuration, config: PathLike | None, overrides: Mapping[str, Any], imported: StoredClassifier | None
) -> Settings:
    """An imported classifier brings its backbone."""
    base = stored.dump_base_settings()
    if imported:
        backbone = imported.header.backbone
        base["classify"] |= {"backbone": backbone.name, "image_size": backbone.image_size}
    settings = load_settings(config, overrides, None, base)
    if any(settings.model_dump(mode="json")[name] != values for name, values in base.items() if name != "classify"):
        _log.warning("note: `classify` applies only the classify and cluster settings")
    if (directory := Path(settings.classify.backbone)).is_dir():  # A nightly run has another working directory.
        classify = settings.classify.model_copy(update={"backbone": str(directory.absolute())})
        return settings.model_copy(update={"classify": classify})
    return settings


def _fetch_backbone(settings: ClassifySettings) -> tuple[BackboneReference, PreparedBackbone]:
    backbone = fetch_backbone(settings.backbone, settings.image_size)
    return BackboneReference(settings.backbone, settings.image_size, backbone.key), backbone


def _summarise_classes(
    results: Results, species: SpeciesAssigner, training_set: Examples, crop_count: int
) -> ClassificationSummary:
    with connect_database(results, tables=["track_classes"]) as database:
        rows = database.sql(
            "SELECT source, class_name, count(*) FROM track_classes GROUP BY ALL ORDER BY ALL"
        ).fetchall()
    reviewed = {name: count for source, name, count in rows if name and source == "review"}
    predicted = {name: count for source, name, count in rows if name and source == "model"}
    summary = ClassificationSummary(
        training_set.is_trainable,
        crop_count,
        reviewed,
        predicted,
        sum(count for _, name, count in rows if name is None),
        errors=list(read_errors(results).values()),
    )
    return (
        dataclasses.replace(summary, **vars(cross_validate(species, training_set))) if summary.is_trained else summary
    )
