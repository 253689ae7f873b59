"""The examples that come from outside the campaign: a directory of crops, and the classifier of another campaign.

Both are kept in `RESULTS/species/` as embeddings, so that later training needs neither source.
"""

import contextlib
import hashlib
import re
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from fishray.classification.class_list import validate_class_name
from fishray.classification.classifier import Examples
from fishray.classification.classifier_file import read_classifier
from fishray.classification.crop_store import Embeddings, decode_embeddings, encode_embeddings
from fishray.errors import DamagedFileError, FishrayError, UsageError
from fishray.formats.images import IMAGE_SUFFIXES, decode_image, filter_by_suffix, list_visible_files, strip_suffix
from fishray.formats.tabular.cells import normalize_class_name
from fishray.results.store import Results, get_stored_settings, read_parquet, write_parquet
from fishray.schemas import NOT_AN_ANIMAL
from fishray.storage.files import map_io
from fishray.storage.location import Location

if TYPE_CHECKING:
    from fishray.classification.embedding import CropEmbedder, EmbeddingPool

_CROP_NAME = re.compile(r"(?P<track>.+)_(?P<number>\d{1,2})")
_MAX_CROPS_PER_TRACK = 5
_IMAGES_PER_JOB = 32


class ExampleImage(NamedTuple):
    file: Location
    class_name: str
    track: str  # shared by the crops of one animal


def list_example_images(directory: Location) -> list[ExampleImage]:
    """`directory` has one subdirectory per class. Files `NAME_0.jpg`, `NAME_1.jpg` … are crops of one track."""
    if not directory.exists():
        raise UsageError(f"{directory}: no such directory of examples")
    by_class: dict[str, list[Location]] = defaultdict(list)
    for file in sorted(filter_by_suffix(IMAGE_SUFFIXES, list_visible_files(directory)), key=str):
        subdirectory, separator, _ = file.url.removeprefix(directory.prefix).partition("/")
        if separator:
            is_negative = normalize_class_name(subdirectory) == NOT_AN_ANIMAL
            by_class[NOT_AN_ANIMAL if is_negative else validate_class_name(subdirectory)].append(file)
    if not by_class:
        raise UsageError(f"{directory}: --examples needs one subdirectory of images per class, and found no such image")
    return [
        ExampleImage(file, name, track)
        for name, files in by_class.items()
        for file, track in zip(files, _group_crops(files, directory), strict=True)
    ]


def store_example_images(
    results: Results, directory: Location, images: list[ExampleImage], backbone_key: str, pool: "EmbeddingPool"
) -> None:
    """Replace the stored examples. An image that was embedded before is recognised by its content."""
    contents = list(map_io(Location.read, [image.file for image in images], directory))
    digests, embeddings = [hashlib.sha256(content).hexdigest() for content in contents], {}
    with contextlib.suppress(DamagedFileError):
        if get_stored_settings(stored := read_parquet(get_examples_file(results)))["backbone_key"] == backbone_key:
            embeddings = dict(zip(stored["sha256"].to_pylist(), decode_embeddings(stored["embedding"]), strict=True))
    entries = zip(digests, images, contents, strict=True)
    missing = list(
        {key: (key, image.file, content) for key, image, content in entries if key not in embeddings}.values()
    )
    jobs, done = [missing[start : start + _IMAGES_PER_JOB] for start in range(0, len(missing), _IMAGES_PER_JOB)], 0
    for batch_digests, batch in pool.map_jobs(_embed_images, jobs, len(missing)):
        embeddings |= dict(zip(batch_digests, batch, strict=True))
        pool.progress("Embedding examples", "images", done := done + len(batch), len(missing))
    columns = {
        "class_name": [image.class_name for image in images],
        "track": [image.track for image in images],
        "sha256": digests,
        "embedding": encode_embeddings(np.array([embeddings[digest] for digest in digests])),
    }
    results.confirm_lease()
    metadata = {"backbone_key": backbone_key, "directory": directory.url}
    write_parquet(get_examples_file(results), pa.table(columns), metadata)


def read_example_settings(results: Results) -> dict[str, str]:
    """Return the `directory` and the `backbone_key` of the stored examples, or {} if there are none."""
    file = get_examples_file(results)
    return get_stored_settings(read_parquet(file, [])) if file.exists() else {}


def read_external_examples(results: Results, backbone_key: str) -> list[Examples]:
    sets = []
    if (file := get_examples_file(results)).exists():
        _check_backbone(file, get_stored_settings(table := read_parquet(file))["backbone_key"], backbone_key)
        _, first, tracks = np.unique(table["track"].to_numpy(), return_index=True, return_inverse=True)
        crops = decode_embeddings(table["embedding"]).astype(np.float32)
        np.add.at(sums := np.zeros((len(first), crops.shape[1]), np.float32), tracks, crops)
        means = (sums / np.bincount(tracks)[:, None]).astype(np.float16)
        sets.append(Examples(means, table["class_name"].take(first).to_pylist(), [None] * len(first)))
    if (file := get_imported_classifier_file(results)).exists():
        imported = read_classifier(file)
        _check_backbone(file, imported.header.backbone.key, backbone_key)
        sets.append(imported.examples)
    return sets


def get_examples_file(results: Results) -> Location:
    return results.species_directory / "examples.parquet"


def get_imported_classifier_file(results: Results) -> Location:
    return results.species_directory / "imported-classifier.safetensors"


def _check_backbone(file: Location, stored_key: str, expected_key: str) -> None:
    if stored_key != expected_key:
        raise FishrayError(f"{file}: has the embeddings of another backbone; run `fishray classify`")


def _group_crops(files: list[Location], directory: Location) -> list[str]:
    """A long or lone series, such as `cod_1.jpg` to `cod_20.jpg`, numbers different animals."""
    paths = [file.url.removeprefix(directory.prefix) for file in files]
    matches = [_CROP_NAME.fullmatch(strip_suffix(path)) for path in paths]
    tracks = [match["track"] if match else path for match, path in zip(matches, paths, strict=True)]
    sizes = Counter(tracks)
    return [
        track if len(sizes) > 1 and sizes[track] <= _MAX_CROPS_PER_TRACK else path
        for track, path in zip(tracks, paths, strict=True)
    ]


def _embed_images(worker: "CropEmbedder", images: list[tuple[str, Location, bytes]]) -> tuple[list[str], Embeddings]:
    """`images` are (digest, file, content), because the file may not be accessible from the actor's node."""
    crops = [worker.embedder.prepare_crop(decode_image(content, file)) for _, file, content in images]
    return [digest for digest, _, _ in images], worker.embedder.embed_crops(crops)
