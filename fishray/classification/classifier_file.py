"""The classifier's file: safetensors, with its classes and its backbone in the header.

It includes the embeddings of its examples, so that another campaign can add its own names to them.
"""

import hashlib
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel, TypeAdapter

from fishray.classification.class_list import ClassList
from fishray.classification.classifier import Classifier, Examples
from fishray.errors import FishrayError
from fishray.storage.files import compute_digest
from fishray.storage.location import Location

FORMAT_VERSION = 1
_METADATA_KEY = "fishray-classifier"
_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 100_000_000  # as the safetensors format specifies


@dataclass(frozen=True)
class BackboneReference:
    name: str
    image_size: int
    key: str  # `PreparedBackbone.key`


class ClassifierHeader(BaseModel):
    format_version: int = FORMAT_VERSION
    digest: str  # of the arrays and `class_names`
    backbone: BackboneReference
    class_names: list[str]
    class_list: ClassList


class StoredClassifier(NamedTuple):
    header: ClassifierHeader
    classifier: Classifier
    examples: Examples


def encode_classifier(
    classifier: Classifier, examples: Examples, backbone: BackboneReference, class_list: ClassList
) -> bytes:
    arrays, names = _collect_arrays(classifier, examples), classifier.class_names
    digest = _digest_arrays(arrays, names)
    header = ClassifierHeader(digest=digest, backbone=backbone, class_names=names, class_list=class_list)
    return safetensors.numpy.save(arrays, {_METADATA_KEY: header.model_dump_json()})


def compute_classifier_digest(classifier: Classifier, examples: Examples) -> str:
    return _digest_arrays(_collect_arrays(classifier, examples), classifier.class_names)


def read_classifier_header(file: Location) -> ClassifierHeader:
    try:
        if (length := int.from_bytes(file.read(0, _LENGTH_BYTES), "little")) > _MAX_HEADER_BYTES:
            raise ValueError
        return _parse_header(file, file.read(0, _LENGTH_BYTES + length))
    except (ValueError, LookupError, TypeError) as error:
        raise _create_format_error(file) from error


def read_classifier(file: Location) -> StoredClassifier:
    try:
        header = _parse_header(file, content := file.read())
        arrays = safetensors.numpy.load(content)
        if _digest_arrays(arrays, header.class_names) != header.digest:
            raise ValueError
        weights = {each.name: arrays[each.name] for each in fields(Classifier) if each.name != "class_names"}
        names = [header.class_names[index] for index in arrays["example_classes"]]
    except FileNotFoundError:
        raise FishrayError(f"{file}: no such classifier file") from None
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise _create_format_error(file) from error
    examples = Examples(arrays["example_embeddings"], names, [None] * len(names))
    return StoredClassifier(header, Classifier(header.class_names, **weights), examples)


def _collect_arrays(classifier: Classifier, examples: Examples) -> dict[str, np.ndarray]:
    arrays = {name: array for name, array in vars(classifier).items() if name != "class_names"}
    arrays["example_embeddings"] = examples.embeddings
    arrays["example_classes"] = np.array(list(map(classifier.class_names.index, examples.class_names)), np.int64)
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _digest_arrays(arrays: dict[str, np.ndarray], class_names: list[str]) -> str:
    return compute_digest(
        class_names, {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()}
    )


def _parse_header(file: Location, content: bytes) -> ClassifierHeader:
    parse_object = TypeAdapter(dict).validate_json
    length = int.from_bytes(content[:_LENGTH_BYTES], "little")
    text = parse_object(content[_LENGTH_BYTES : _LENGTH_BYTES + length])["__metadata__"][_METADATA_KEY]
    if parse_object(text)["format_version"] > FORMAT_VERSION:
        raise FishrayError(f"{file}: written by a later fishray; upgrade to use it")
    return ClassifierHeader.model_validate_json(text)


def _create_format_error(file: Location) -> FishrayError:
    return FishrayError(f"{file}: is damaged, or was not written by `fishray classify`")
