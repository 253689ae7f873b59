"""ReID crop data sets: quality measurements, filtering, the held-out split, and reading a crops directory."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fishray.errors import FishrayError, format_name_list
from fishray.reid.embedder import Pixels, resize_crop
from fishray.results.store import get_stored_settings, read_parquet
from fishray.settings.models import CropSettings
from fishray.storage.files import compute_digest, map_io
from fishray.storage.location import Location

Mask = NDArray[np.bool_]

CROPS_FILE = "crops.parquet"
TRAINING, HELD_OUT = "training", "held_out"
MIN_IDENTITIES = 2  # per split: retrieval needs at least one negative
KEPT = "kept"
FILTER_RESULTS = ("small", "blurred", "duplicate", "few_images", KEPT)  # a crop gets the first that applies
_SWEEP_THRESHOLDS: dict[str, tuple] = {
    "min_side_px": (16, 32, 48, 64, 96),
    "duplicate_bits": (None, 0, 4, 8),
    "min_sharpness": (0, 5, 10, 25, 50, 100),
    "min_images": (5, 10, 20),
}
_HASHED_SIZE, _HASHED_FREQUENCIES = (32, 32), 8


def measure_sharpness(crop: Pixels) -> float:
    """Return the variance of the Laplacian of `crop`."""
    return float(cv2.Laplacian(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), cv2.CV_32F).var())


def compute_perceptual_hash(crop: Pixels) -> int:
    """Return a 64-bit hash: one bit per low-frequency DCT coefficient, set if it exceeds their median."""
    grey = cv2.cvtColor(resize_crop(crop, _HASHED_SIZE), cv2.COLOR_RGB2GRAY)
    lowest = np.asarray(cv2.dct(grey.astype(np.float32)))[:_HASHED_FREQUENCIES, :_HASHED_FREQUENCIES]
    return int.from_bytes(np.packbits(lowest > np.median(lowest)).tobytes())


@dataclass(frozen=True)
class CropMeasurements:
    """One value per crop in each array, so that thresholds can be applied without reading the images."""

    identities: NDArray[np.int64]  # zero-based
    short_sides_px: NDArray[np.floating]
    sharpness: NDArray[np.floating]
    hashes: NDArray[np.uint64]

    def classify_crops(self, settings: CropSettings) -> NDArray[np.str_]:
        large, sharp = self.short_sides_px >= settings.min_side_px, self.sharpness >= settings.min_sharpness
        distinct = self._find_distinct(large & sharp, settings.duplicate_bits)
        enough = self._count_per_identity(distinct)[self.identities] >= settings.min_images
        return np.select([~large, ~sharp, ~distinct, ~enough], FILTER_RESULTS[:-1], KEPT)

    def iter_threshold_sweep(self, settings: CropSettings) -> Iterator[dict[str, float | None]]:
        """Yield the kept image and identity counts for each combination of `_SWEEP_THRESHOLDS` and `settings`."""
        sides, bits, *others = (
            dict.fromkeys([*values, getattr(settings, name)]) for name, values in _SWEEP_THRESHOLDS.items()
        )
        for side, max_bits in itertools.product(sides, bits):
            # Only a sharper crop can displace a duplicate, so the sharpness filter can be applied afterwards.
            distinct = self._find_distinct(self.short_sides_px >= side, max_bits)
            for min_sharpness, min_images in itertools.product(*others):
                counts = self._count_per_identity(distinct & (self.sharpness >= min_sharpness))
                kept = counts[counts >= min_images]
                thresholds = dict(zip(_SWEEP_THRESHOLDS, (side, max_bits, min_sharpness, min_images), strict=True))
                yield thresholds | {"images": int(kept.sum()), "identities": len(kept)}

    def _count_per_identity(self, usable: Mask) -> NDArray[np.int64]:
        return np.bincount(self.identities[usable], minlength=len(self._indices_by_sharpness))

    def _find_distinct(self, usable: Mask, max_bits: int | None) -> Mask:
        if max_bits is None:
            return usable
        distinct = np.zeros_like(usable)
        for indices in self._indices_by_sharpness:
            remaining = indices[usable[indices]]
            while len(remaining):
                distinct[remaining[0]] = True
                remaining = remaining[np.bitwise_count(self.hashes[remaining] ^ self.hashes[remaining[0]]) > max_bits]
        return distinct

    @cached_property
    def _indices_by_sharpness(self) -> list[NDArray[np.int64]]:
        """The crop indices of each identity, in descending order of sharpness."""
        return np.split(np.lexsort((-self.sharpness, self.identities)), np.bincount(self.identities).cumsum()[:-1])


def select_held_out_identities(sequences: NDArray[np.int64], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask over identities, given their `sequences`. Prefer whole sequences, so backgrounds are unseen too."""
    rng = np.random.default_rng(seed)
    by_sequence = _sample_groups(sequences, fraction, rng)
    return by_sequence if by_sequence.any() else _sample_groups(np.arange(len(sequences)), fraction, rng)


@dataclass(frozen=True)
class Identity:
    sequence_id: str
    files: list[Path]  # in time order


@dataclass(frozen=True)
class CropSet:
    training: list[Identity]
    held_out: list[Identity]
    settings: CropSettings
    key: str  # digest of the crop list


@contextlib.contextmanager
def open_crop_set(directory: Location) -> Iterator[CropSet]:
    """Open the output of `fishray reid crops`. Remote crops are downloaded to a temporary directory."""
    if not (directory / CROPS_FILE).exists():
        raise FishrayError(f"{directory}: has no {CROPS_FILE}; `fishray reid crops` makes one")
    table = read_parquet(directory / CROPS_FILE, ["sequence_id", "track_id", "file", "part"])
    settings, used = CropSettings(**get_stored_settings(table)), table.filter(pc.is_valid(table["part"]))
    if missing := find_missing_files(directory, used):
        raise FishrayError(f"{directory}: {len(missing)} crop(s) are missing: {format_name_list(missing)}")
    with tempfile.TemporaryDirectory() as temporary:
        files = [directory / name for name in used["file"].to_pylist()]
        paths = list(map_io(lambda file: _ensure_local_file(file, temporary), files, directory))
        crops = used.append_column("path", [paths])
        training, held_out = (_group_identities(directory, crops, part) for part in (TRAINING, HELD_OUT))
        yield CropSet(training, held_out, settings, compute_digest(used.to_pydict()))


def find_missing_files(directory: Location, crops: pa.Table) -> list[str]:
    """Return the `file` values of `crops` that do not exist. Lists once per video, to save S3 requests."""
    names = crops["file"].to_pylist()
    prefixes = {"/".join(name.split("/")[:2]) for name in names}
    present = {f"{prefix}/{name}" for prefix in prefixes for name in (directory / prefix).list_files_recursively()}
    return [name for name in names if name not in present]


def read_crop(file: Path, size: tuple[int, int]) -> Pixels:
    content = np.fromfile(file, np.uint8)
    crop = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB) if len(content) else None
    if crop is None:
        raise FishrayError(f"{file}: not a readable image")
    return resize_crop(np.asarray(crop, np.uint8), size)


def _sample_groups(groups: NDArray[np.int64], fraction: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Select the shuffled prefix of groups closest to `fraction`; none if a split would be below `MIN_IDENTITIES`."""
    names, sizes = np.unique(groups, return_counts=True)
    order = rng.permutation(len(names))
    totals = sizes[order].cumsum()
    valid_ends = np.flatnonzero(np.minimum(totals, len(groups) - totals) >= MIN_IDENTITIES)
    count = min(valid_ends, key=lambda last: abs(totals[last] - fraction * len(groups)), default=-1) + 1
    return np.isin(groups, names[order[:count]])


def _ensure_local_file(file: Location, temporary: str) -> str:
    if file.is_local:
        return file.url
    copy = Path(temporary, f"{compute_digest(file.url)}-{file.name}")
    copy.write_bytes(file.read())
    return str(copy)


def _group_identities(directory: Location, crops: pa.Table, part: str) -> list[Identity]:
    groups = crops.filter(pc.equal(crops["part"], part)).group_by(["sequence_id", "track_id"], use_threads=False)
    rows = groups.aggregate([("path", "list")]).to_pylist()
    if len(rows) < MIN_IDENTITIES:
        raise FishrayError(f"{directory / CROPS_FILE}: the {part} part has fewer than {MIN_IDENTITIES} identities")
    return [Identity(row["sequence_id"], list(map(Path, row["path_list"]))) for row in rows]
