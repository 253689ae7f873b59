"""Runs SAM 2.1 (Ravi et al. 2024) on square crops of a frame, and converts its masks to boxes.

The network's input is 256 px instead of the 1024 px that it was trained on, which costs a sixteenth. A crop around one
animal still shows it in more detail than the whole frame would at 1024 px.
"""

import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike, NDArray
from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

from fishray.detector.postprocess import IMAGENET_MEAN, IMAGENET_STD
from fishray.detector.pretrained import fetch_hub_file
from fishray.errors import FishrayError
from fishray.video.decode import Pixels

SAM_REPOSITORY = "facebook/sam2.1-hiera-tiny"
SAM_DIRECTORY_VARIABLE = "FISHRAY_SAM_DIR"
_MODEL_FILES = ("config.json", "model.safetensors")
_INPUT_SIZE = 256
_MEAN, _STD = np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)
_POINT_LABELS, _BOX_LABELS = [1], [2, 3]  # SAM's prompt types: a foreground point; top left and bottom right corners
_MEMORY_STEPS = 16  # the network attends to no older frame, apart from the prompted one
_MIN_COMPONENT_FRACTION = 0.2  # of the largest component's area; smaller ones are speckles or other animals
_PADDING_FACTOR, _MAX_PADDING = 0.25, 0.08  # fractions of the box's size, on each side
_EDGE_PX = 2  # of the network's input

type Corners = NDArray[np.float64]  # (4,): x1, y1, x2, y2 in frame pixels


@dataclass(frozen=True)
class Region:
    """A rectangle of whole pixels inside the frame. It is square unless the frame is too small."""

    origin: NDArray[np.int64]
    size: NDArray[np.int64]
    frame_size: NDArray[np.int64]

    @classmethod
    def from_centre(cls, centre: ArrayLike, side: float, pixels: Pixels) -> Self:
        frame_size = np.array(pixels.shape[1::-1])
        size = np.minimum(max(1, round(side)), frame_size)
        return cls((centre - size / 2).round().astype(int).clip(0, frame_size - size), size, frame_size)

    def prepare_input(self, pixels: Pixels) -> torch.Tensor:
        (left, top), (right, bottom) = self.origin, self.origin + self.size
        interpolation = cv2.INTER_AREA if self.size.min() > _INPUT_SIZE else cv2.INTER_CUBIC
        crop = cv2.resize(pixels[top:bottom, left:right], (_INPUT_SIZE, _INPUT_SIZE), interpolation=interpolation)
        return torch.from_numpy((crop.astype(np.float32) / 255 - _MEAN) / _STD).permute(2, 0, 1)

    def to_input(self, points: ArrayLike) -> NDArray[np.float64]:
        return (np.reshape(points, (-1, 2)) - self.origin) / self.size * _INPUT_SIZE

    def to_frame(self, points: ArrayLike) -> NDArray[np.float64]:
        return (np.reshape(points, (-1, 2)) / _INPUT_SIZE * self.size + self.origin).ravel()


class Proposal(NamedTuple):
    """One of the masks that the network proposes."""

    box: Corners
    quality: float  # the network's estimate of the mask's IoU
    is_truncated: bool  # it touches an edge of the region that is not an edge of the frame
    region: Region

    @property
    def padded_box(self) -> Corners:
        """An uncertain mask leaves out fins and blurred edges, which a labeller's box includes."""
        fraction = min(_MAX_PADDING, _PADDING_FACTOR * max(0, 1 - self.quality))
        padding = fraction * (self.box[2:] - self.box[:2]) + 0.5
        return (self.box + np.r_[-padding, padding]).clip(0, np.tile(self.region.frame_size, 2))


class SamNetwork:
    """Thread-safe. The state of each followed animal is in its own session."""

    def __init__(self, directory: str | None = None) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = _load_model(_find_model_directory(directory)).to(self._device).eval()
        self._lock, self._decoder_outputs = threading.Lock(), tuple[torch.Tensor, ...]()
        # The model returns only its best mask, without the quality.
        self._model.mask_decoder.register_forward_hook(self._store_decoder_outputs)

    def create_session(self, region: Region, prompt: ArrayLike) -> Sam2VideoInferenceSession:
        """`prompt` is a point (x, y) or a box (x1, y1, x2, y2) of the session's first frame."""
        session = Sam2VideoInferenceSession(
            inference_device=self._device, inference_state_device=self._device, dtype=torch.float32
        )
        points = torch.tensor(region.to_input(prompt), dtype=torch.float32)
        labels = torch.tensor(_POINT_LABELS if len(points) == 1 else _BOX_LABELS, dtype=torch.int32)
        inputs = {"point_coords": points[None, None], "point_labels": labels[None, None]}
        session.add_point_inputs(session.obj_id_to_idx(1), 0, inputs)
        session.obj_with_new_inputs = [1]
        return session

    def propose_masks(
        self, session: Sam2VideoInferenceSession, step: int, region: Region, pixels: Pixels
    ) -> list[Proposal]:
        """Process frame `step` of `session`. Return the proposals by descending quality, or [] if nothing is seen."""
        with self._lock, torch.inference_mode():
            self._model(session, frame_idx=step, frame=region.prepare_input(pixels))
            logits, qualities, _, presence = self._decoder_outputs
        (session.processed_frames or {}).pop(step - 1, None)
        session.output_dict_per_obj[0]["non_cond_frame_outputs"].pop(step - _MEMORY_STEPS, None)
        if step and presence.item() <= 0:  # A prompt asserts that there is an animal.
            return []
        masks = zip(logits[0, 0].float().cpu().numpy(), qualities.flatten().tolist(), strict=True)
        proposals = (_convert_mask(mask, quality, region) for mask, quality in masks)
        return sorted(filter(None, proposals), key=lambda proposal: -proposal.quality)

    def _store_decoder_outputs(self, module: torch.nn.Module, inputs: Any, outputs: tuple[torch.Tensor, ...]) -> None:
        self._decoder_outputs = outputs


def _convert_mask(logits: NDArray[np.float32], quality: float, region: Region) -> Proposal | None:
    mask = (cv2.resize(logits, (_INPUT_SIZE, _INPUT_SIZE)) > 0).astype(np.uint8)
    components = cv2.connectedComponentsWithStats(mask)[2][1:]  # left, top, width, height, area
    if not len(components):
        return None
    components = components[components[:, 4] >= _MIN_COMPONENT_FRACTION * components[:, 4].max()]
    start, stop = components[:, :2].min(0), (components[:, :2] + components[:, 2:4]).max(0)
    is_cut_before = (start < _EDGE_PX) & (region.origin > 0)
    is_cut_after = (stop > _INPUT_SIZE - _EDGE_PX) & (region.origin + region.size < region.frame_size)
    return Proposal(region.to_frame([start, stop]), quality, bool((is_cut_before | is_cut_after).any()), region)


def _find_model_directory(directory: str | None) -> Path:
    """Use `directory`, then `FISHRAY_SAM_DIR`, then Hugging Face's cache, and only then the hub."""
    if directory := directory or os.environ.get(SAM_DIRECTORY_VARIABLE):
        if missing := [name for name in _MODEL_FILES if not Path(directory, name).is_file()]:
            raise FishrayError(f"{directory}: has no {missing[0]}; it must hold the files of {SAM_REPOSITORY}")
        return Path(directory)
    try:
        paths = [fetch_hub_file(SAM_REPOSITORY, name) for name in _MODEL_FILES]
    except FishrayError as error:
        raise FishrayError(f"{str(error).removesuffix('.')} in {SAM_DIRECTORY_VARIABLE}.") from error
    return paths[0].parent


def _load_model(directory: Path) -> Sam2VideoModel:
    transformers.logging.set_verbosity_error()  # The published configuration has deprecated keys.
    transformers.logging.disable_progress_bar()
    try:
        config: Any = Sam2VideoConfig.from_pretrained(directory, local_files_only=True)
        config.image_size = config.prompt_encoder_config.image_size = _INPUT_SIZE
        config.vision_config.backbone_feature_sizes = [[_INPUT_SIZE // stride] * 2 for stride in (4, 8, 16)]
        config.memory_attention_rope_feat_sizes = [_INPUT_SIZE // 16] * 2
        loaded: Any = Sam2VideoModel.from_pretrained(
            directory, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # transformers and safetensors raise many types for a damaged file
        raise FishrayError(f"{directory}: cannot be read as a SAM 2 model: {error}") from error
    model, report = loaded
    if missing := report["missing_keys"]:  # transformers would run them with random values
        raise FishrayError(f"{directory}: is not a SAM 2 video model: it lacks {len(missing)} of the weights")
    return model
