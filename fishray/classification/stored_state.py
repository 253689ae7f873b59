"""The files in `RESULTS/species/` that decide the tracks' classes: class list, backbone and classifier."""

import functools
from dataclasses import asdict, dataclass, field
from typing import Self

from pydantic import TypeAdapter, ValidationError

from fishray.classification.class_list import ClassList
from fishray.classification.classifier import Classifier
from fishray.classification.classifier_file import BackboneReference, read_classifier, read_classifier_header
from fishray.errors import FishrayError
from fishray.results.store import Results
from fishray.storage.files import compute_digest
from fishray.storage.location import Location

_BACKBONE_FILE, _CLASSIFIER_FILE = "backbone.json", "classifier.safetensors"


@dataclass(frozen=True)
class SpeciesState:
    class_list: ClassList
    backbone: BackboneReference | None = None  # None until `fishray classify` has run
    classifier_digest: str | None = None  # None until there were enough names to train
    trained_names: list[str] = field(default_factory=list)

    @classmethod
    def from_results(cls, results: Results) -> Self | None:
        """Return None if `results` has none of the files. That costs one listing."""
        names = {file.name for file, _ in results.species_directory.iter_children()}
        class_list = ClassList.from_results(results) if names else ClassList()
        if _BACKBONE_FILE not in names:
            return cls(class_list) if class_list else None
        backbone = _read_backbone(results.species_directory / _BACKBONE_FILE)
        if _CLASSIFIER_FILE in names:
            header = read_classifier_header(get_classifier_file(results))
            if header.backbone.key == backbone.key:
                return cls(class_list, backbone, header.digest, header.class_names)
        return cls(class_list, backbone)

    @functools.cached_property
    def key(self) -> str:
        return compute_digest(asdict(self.class_list), self.backbone and self.backbone.key, self.classifier_digest)

    def load_classifier(self, results: Results) -> Classifier | None:
        return _load_cached(get_classifier_file(results), self.classifier_digest) if self.classifier_digest else None


def get_classifier_file(results: Results) -> Location:
    return results.species_directory / _CLASSIFIER_FILE


def write_backbone(results: Results, backbone: BackboneReference) -> None:
    results.confirm_lease()
    (results.species_directory / _BACKBONE_FILE).write(TypeAdapter(BackboneReference).dump_json(backbone, indent=1))


def copy_species_files(source: Results, target: Results) -> None:
    for file, info in source.species_directory.iter_children():
        if info["type"] == "file":
            (target.species_directory / file.name).write(file.read())


def _read_backbone(file: Location) -> BackboneReference:
    try:
        return TypeAdapter(BackboneReference).validate_json(file.read())
    except ValidationError:
        raise FishrayError(f"{file}: is damaged; delete it and run `fishray classify`") from None


@functools.lru_cache(maxsize=2)
def _load_cached(file: Location, digest: str) -> Classifier:
    return read_classifier(file).classifier
