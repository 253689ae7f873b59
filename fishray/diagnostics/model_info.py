"""`fishray model`: describe a model or an architecture."""

import tempfile

from fishray.detector.architectures.builder import ARCHITECTURE_PATTERN, build_architecture_config, build_network
from fishray.detector.loading import fetch_model, read_description
from fishray.detector.serialization import DetectorModel, load_model
from fishray.storage.location import PathLike


def describe_model(name: PathLike) -> dict[str, object]:
    """Describe a model.

    Args:
        name: Model file, "starter", or an architecture such as "fishdet-xr-s", which is built with one class.

    Returns:
        The architecture, classes, training image size in pixels, and except for an ONNX or
        transformers model the parameter count and GFLOPs.

    Raises:
        FishrayError: The model does not exist or cannot be loaded.
    """
    if not ARCHITECTURE_PATTERN.fullmatch(str(name).lower()) and (file := fetch_model(str(name))).is_external:
        description = read_description(file)
        return {
            "architecture": description["architecture"],
            "classes": description["class_names"],
            "image_size": description["image_size"],
        }
    return open_model(name).get_description()


def open_model(name: PathLike) -> DetectorModel:
    """Load a trained model, or build a named architecture with random weights."""
    if ARCHITECTURE_PATTERN.fullmatch(str(name).lower()):
        return DetectorModel(build_network(build_architecture_config(str(name).lower()), ["fish"]))
    file = fetch_model(str(name))
    with tempfile.TemporaryDirectory() as directory:
        return load_model(file.write_to_directory(directory), file.name)
