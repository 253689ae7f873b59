"""Fetch model files, convert and cache them for OpenVINO, and look up their classes. Does not import torch."""

import contextlib
import functools
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fishray.detector.backends.box_head import BoxBranch
from fishray.detector.pretrained import BACKBONE_FILE, fetch_hub_file, needs_dinov2, read_dinov2_weights
from fishray.environment import get_cache_directory
from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.formats.tabular.cells import match_class_name
from fishray.storage.location import Location

INT8_SUFFIX, ONNX_SUFFIX = ".int8", ".onnx"
TRANSFORMERS_SUFFIX = ".transformers"  # a repository's files, packed into one
FORMAT_VERSION = 1  # of `.int8` files, whose graph has the inputs and outputs that `export.convert_model` writes

STARTER_PATH = Path(__file__).with_name("starter") / "model.safetensors"
LARGE_STARTER_PATH = STARTER_PATH.with_name("large.safetensors")
DESCRIPTION_FILE, GRAPH_FILE, GRAPH_WEIGHTS_FILE = "model.json", "graph.xml", "graph.bin"
BOX_BRANCHES_FILE, ERROR_FILE = "box_branches.npz", "error.txt"
DEFAULT_NMS_IOU = 0.7
MAX_MODEL_BYTES = 2 * 2**30

EXPORT_HINT = (
    "Export it to ONNX with the program that trained it, and give --model that file: `python export.py --include onnx "
    "--weights FILE` for YOLOv5, `yolo export format=onnx model=FILE` for ultralytics, `model.export()` for RF-DETR"
)

_SUFFIXES = (".safetensors", ".pt", INT8_SUFFIX, ONNX_SUFFIX, TRANSFORMERS_SUFFIX)
_TRANSFORMERS_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
_HUB_REPOSITORY = re.compile(r"hf://([^/]+/[^/]+)/?")
_CONVERSION_VERSION = 4  # increment when the output of `export.convert_model` changes


@dataclass(frozen=True)
class Int8Graph:
    graph: bytes
    weights: bytes


@dataclass(frozen=True)
class ModelFile:
    name: str  # as given by the user
    suffix: str
    content: bytes
    int8: Int8Graph | None = None  # if set, `content` is the original float model
    backbone: bytes = b""  # the published weights that `content` omits, if any

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content + (self.int8.graph + self.int8.weights if self.int8 else b"")).hexdigest()

    @property
    def is_external(self) -> bool:
        """Whether it is another library's model, which fishray can run but not convert or train."""
        return self.suffix in (ONNX_SUFFIX, TRANSFORMERS_SUFFIX)

    def write_to_directory(self, directory: str) -> Path:
        path = Path(directory, f"model{self.suffix}")
        path.write_bytes(self.content)
        if self.backbone:
            path.with_name(BACKBONE_FILE).write_bytes(self.backbone)
        return path


@dataclass(frozen=True)
class PreparedModel:
    """A converted model as picklable data, so that it can be sent to nodes without a shared file system."""

    file: ModelFile
    class_names: list[str]
    image_size: int
    strides: tuple[int, ...]  # empty for an external model, which has no graph either
    graph: bytes
    graph_weights: bytes
    box_branches: list[BoxBranch]  # if not empty, `graph` omits the box branches
    nms_iou: float = DEFAULT_NMS_IOU  # used if `detect.nms_iou` is unset

    @property
    def stride(self) -> int:
        """The sides of an input are multiples of this."""
        return max(self.strides, default=1)


def fetch_model(name: str) -> ModelFile:
    """Read the model `name`: a starter, a file on disk, in S3 or on the hub, or a transformers model's directory."""
    if repository := _HUB_REPOSITORY.fullmatch(name):
        paths = [fetch_hub_file(repository[1], file_name) for file_name in _TRANSFORMERS_FILES]
        return _pack_transformers_model(name, list(map(Location.from_path, paths)))
    source = Location.from_path({"starter": STARTER_PATH, "starter-large": LARGE_STARTER_PATH}.get(name, name))
    suffix = Path(source.name).suffix.lower()
    if suffix not in _SUFFIXES:
        if (source / _TRANSFORMERS_FILES[0]).exists():
            return _pack_transformers_model(name, [source / file_name for file_name in _TRANSFORMERS_FILES])
        raise UsageError(
            f"{name}: a model is 'starter', 'starter-large', hf://owner/repository, a transformers model's directory, "
            f"or a file that ends in {', '.join(_SUFFIXES[:-1])}" + (f". {EXPORT_HINT}" if suffix else "")
        )
    try:
        if source.get_info()["size"] > MAX_MODEL_BYTES:
            raise FishrayError(f"{name}: larger than the limit for a model, 2 GiB")
        content = source.read()
        suffix, content, int8 = _unpack_int8_model(content) if suffix == INT8_SUFFIX else (suffix, content, None)
    except FileNotFoundError:
        raise FishrayError(f"{name}: no such model file") from None
    except (OSError, ValueError, OverflowError) as error:  # The hub's client overflows on a very large timeout.
        raise FishrayError(f"{name}: the model cannot be read: {error}") from error
    return ModelFile(name, suffix, content, int8, read_dinov2_weights() if needs_dinov2(content) else b"")


def prepare_model(file: ModelFile) -> PreparedModel:
    """Return `file` with its OpenVINO graph. The first call converts it, which takes some seconds, and caches it."""
    directory, description = _convert_detector(file), read_description(file)
    class_names, image_size, strides = (description[key] for key in ("class_names", "image_size", "strides"))
    if file.is_external:
        return PreparedModel(file, class_names, image_size, (), b"", b"", [])
    graph, weights = ((directory / name).read_bytes() for name in (GRAPH_FILE, GRAPH_WEIGHTS_FILE))
    if file.int8:
        graph, weights = file.int8.graph, file.int8.weights
    branches, nms_iou = _read_box_branches(directory), description.get("nms_iou", DEFAULT_NMS_IOU)
    return PreparedModel(file, class_names, image_size, tuple(strides), graph, weights, branches, nms_iou)


def read_description(file: ModelFile) -> dict[str, Any]:
    """Return what the conversion of `file` found out about it."""
    return json.loads((_convert_detector(file) / DESCRIPTION_FILE).read_text())


def _convert_detector(file: ModelFile) -> Path:
    return convert_cached(replace(file, int8=None), "fishray.detector.export", _CONVERSION_VERSION)


def pack_int8_model(suffix: str, original: bytes, int8: Int8Graph, attributes: dict[str, Any]) -> bytes:
    header = json.dumps({"format_version": FORMAT_VERSION, "suffix": suffix, "facts": attributes}).encode()
    entries = {"notes": header, "original": original, "graph": int8.graph, "weights": int8.weights}
    return _pack_files(entries)


def unpack_files(content: bytes) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in safetensors.numpy.load(content).items()}


def convert_cached(file: ModelFile, module: str, version: int | str) -> Path:
    """Return the cache directory with the output of `python -m module` for `file`. Run it on a cache miss."""
    directory = get_cache_directory() / "models" / f"{file.sha256}-{metadata.version('openvino')}-{version}"
    if not directory.exists():
        _run_converter_process(directory, file, module)
    return directory


def find_class_id(model: PreparedModel, name: str) -> int | None:
    model_name = match_class_name(model.class_names, name)
    return model.class_names.index(model_name) if model_name in model.class_names else None


def match_class_ids(model: PreparedModel, names: list[str], source: str) -> list[int]:
    """Return the model's class id for each of `names`. Raise `UsageError` unless both hold the same set of names."""
    ids = list(range(len(names))) if names == model.class_names else [find_class_id(model, name) for name in names]
    matched_ids = [i for i in ids if i is not None]
    mismatches = {
        "only in the data set": [name for name, i in zip(names, ids, strict=True) if i is None],
        "only in the model": [name for i, name in enumerate(model.class_names) if i not in matched_ids],
        "twice in the data set": [model.class_names[i] for i in set(matched_ids) if matched_ids.count(i) > 1],
    }
    if details := "; ".join(f"{kind}: {format_name_list(classes)}" for kind, classes in mismatches.items() if classes):
        raise UsageError(
            f"{source}: its classes are not those of the model {model.file.name} ({details}). "
            "Correct 'names', or add --any-class to score the boxes whatever their class."
        )
    return matched_ids


def _pack_files(contents: dict[str, bytes]) -> bytes:
    return safetensors.numpy.save({name: np.frombuffer(content, np.uint8) for name, content in contents.items()})


def _pack_transformers_model(name: str, files: list[Location]) -> ModelFile:
    if missing := [file.name for file in files if not file.exists()]:
        raise FishrayError(f"{name}: has no {missing[0]}; a transformers model needs {', '.join(_TRANSFORMERS_FILES)}")
    if files[-1].get_info()["size"] > MAX_MODEL_BYTES:
        raise FishrayError(f"{name}: larger than the limit for a model, 2 GiB")
    contents = {file_name: file.read() for file_name, file in zip(_TRANSFORMERS_FILES, files, strict=True)}
    return ModelFile(name, TRANSFORMERS_SUFFIX, _pack_files(contents))


def _unpack_int8_model(content: bytes) -> tuple[str, bytes, Int8Graph]:
    """Return the suffix and content of the original model, and the INT8 graph."""
    try:
        entries = unpack_files(content)
        header = json.loads(entries["notes"])
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError("written by a later fishray; upgrade to use it")
        suffix = ".pt" if header["suffix"] == ".pt" else ".safetensors"
        return suffix, entries["original"], Int8Graph(entries["graph"], entries["weights"])
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError("not a file that `fishray quantise` wrote") from error


def _read_box_branches(directory: Path) -> list[BoxBranch]:
    with np.load(directory / BOX_BRANCHES_FILE) as stored:
        arrays = list(stored.values())
    layers = list(zip(arrays[::2], arrays[1::2], strict=True))
    return [BoxBranch(*layers[first : first + 3]) for first in range(0, len(layers), 3)]


def _run_converter_process(directory: Path, file: ModelFile, module: str) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary:
        staging = Path(temporary, "output")
        staging.mkdir()
        # -P: a Python file in the working directory must not shadow a library.
        program = [sys.executable, "-P", "-m", module]
        arguments = [*program, str(file.write_to_directory(temporary)), str(staging), file.name]
        process = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if process.returncode:
            log_path, error_path = directory.with_name(f"{directory.name}.log"), staging / ERROR_FILE
            log_path.write_bytes(process.stdout)
            if error_path.exists():
                cause = error_path.read_text("utf-8")
            else:  # the process was killed, or an import failed
                last_line = process.stdout.decode(errors="replace").strip().rpartition("\n")[2]
                cause = f"{file.name}: conversion for OpenVINO exited with status {process.returncode}. {last_line}"
            raise FishrayError(f"{cause.strip()} (full log: {log_path})")
        with contextlib.suppress(OSError):  # another process has already filled the cache
            staging.rename(directory)
