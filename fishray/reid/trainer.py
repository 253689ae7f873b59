"""ReID training: batch sampling, augmentation, loss, retrieval scores and checkpoints."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fishray.errors import FishrayError, UsageError
from fishray.reid.crop_dataset import CropSet, Identity, read_crop
from fishray.reid.embedder import ARCHITECTURES, Pixels, ReidNetworkConfig, fetch_reid_model
from fishray.reid.networks import ReidNetwork, load_reid_network
from fishray.settings.models import ReidTrainSettings
from fishray.storage.location import Location

_ROTATION_DEGREES, _ZOOM, _SHIFT = 10.0, 0.1, 0.06
_BRIGHTNESS, _CONTRAST, _TINT = 0.2, 0.15, 0.06  # a stronger tint would erase distinguishing colours

_LABEL_SMOOTHING = 0.1
_LEARNING_RATE_DECAY = 0.1
_MAX_LOADER_WORKERS = 8
_MAX_CROPS_PER_END = 8  # per identity: gallery crops come from its start, query crops from its end

RetrievalScores = dict[str, float | None]


@dataclass(frozen=True)
class EpochBatches(Dataset):
    """Each batch depends only on the seed, `epoch` and its index, so a resumed run gets the same batches."""

    identities: list[Identity]
    settings: ReidTrainSettings
    epoch: int

    def __len__(self) -> int:
        return max(sum(len(identity.files) for identity in self.identities) // self.settings.batch_size, 1)

    def __getitem__(self, step: int) -> tuple[Pixels, NDArray[np.int64]]:
        """Return the crops of batch `step`, and the index in `identities` of each."""
        rng = np.random.default_rng([self.settings.seed, self.epoch, step])
        crop_count = self.settings.crops_per_identity
        identity_count = min(self.settings.batch_size // crop_count, len(self.identities))
        indices = rng.choice(len(self.identities), identity_count, replace=False)
        crops = [crop for index in indices for crop in self._sample_crops(self.identities[index], crop_count, rng)]
        return np.stack(crops), np.repeat(indices, crop_count)

    def _sample_crops(self, identity: Identity, count: int, rng: np.random.Generator) -> list[Pixels]:
        indices = rng.choice(len(identity.files), count, replace=len(identity.files) < count)
        crops = (read_crop(identity.files[i], (self.settings.width_px, self.settings.height_px)) for i in indices)
        return [_perturb_colours(_perturb_geometry(crop, rng), rng) for crop in crops]


@dataclass(frozen=True)
class ReidCheckpoint:
    weights: dict[str, torch.Tensor]
    optimiser_state: dict[int, dict[str, torch.Tensor]]  # by parameter index
    history: dict[str, Any]

    def write_file(self, file: Location) -> None:
        text = torch.frombuffer(bytearray(json.dumps(self.history).encode()), dtype=torch.uint8)
        groups: dict[Any, dict[str, torch.Tensor]] = {"weights": self.weights, "history": {"json": text}}
        groups |= self.optimiser_state
        named = {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}
        file.write(safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in named.items()}))

    @classmethod
    def from_file(cls, file: Location) -> Self:
        groups: dict[str, dict[str, torch.Tensor]] = {}
        try:
            for key, tensor in safetensors.torch.load(file.read()).items():
                group, name = key.split("/")
                groups.setdefault(group, {})[name] = tensor
            weights, history = groups.pop("weights"), json.loads(groups.pop("history")["json"].numpy().tobytes())
            return cls(weights, {int(group): tensors for group, tensors in groups.items()}, history)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise FishrayError(f"{file}: cannot be resumed from ({error}); delete it to start again") from None


class ReidLoss(nn.Module):
    """Cross-entropy plus triplet loss. Its identity classifier is not saved in the model file."""

    def __init__(self, network: ReidNetwork, identity_count: int, margin: float) -> None:
        super().__init__()
        self.network, self.margin = network, margin
        self.classifier = nn.Linear(network.dimensions, identity_count, bias=False)

    def forward(self, crops: Tensor, identities: Tensor) -> Tensor:
        features = self.network.extract_features(crops)
        identity_loss = nn.functional.cross_entropy(
            self.classifier(features), identities, label_smoothing=_LABEL_SMOOTHING
        )
        return identity_loss + compute_triplet_loss(nn.functional.normalize(features), identities, self.margin)


def compute_triplet_loss(embeddings: Tensor, identities: Tensor, margin: float) -> Tensor:
    """Batch-hard triplet loss: each crop's hardest positive must be `margin` closer than its hardest negative."""
    distances, is_positive = torch.cdist(embeddings, embeddings), identities[:, None] == identities
    hardest_positive = distances.masked_fill(~is_positive, 0).amax(1)
    hardest_negative = distances.masked_fill(is_positive, torch.inf).amin(1)
    return (hardest_positive - hardest_negative + margin).relu().mean()


class LabelledEmbeddings(NamedTuple):
    embeddings: NDArray[np.float32]
    identities: NDArray[np.int64]


def score_identities(
    identities: list[Identity], embed: Callable[[Pixels], NDArray[np.float32]], size: tuple[int, int]
) -> RetrievalScores:
    """Score retrieval among all `identities`, and within each sequence, which is the case that matters to a tracker."""

    def embed_end(direction: int) -> LabelledEmbeddings:
        ends = [_sample_first_third(identity.files[::direction]) for identity in identities]
        vectors = [embed(np.stack([read_crop(file, size) for file in files])) for files in ends]
        return LabelledEmbeddings(np.concatenate(vectors), np.repeat(np.arange(len(ends)), list(map(len, ends))))

    gallery, queries = embed_end(1), embed_end(-1)
    sequences = np.unique([identity.sequence_id for identity in identities], return_inverse=True)[1]
    sequence_scores = {
        f"{name}_in_sequence": value for name, value in score_retrieval(queries, gallery, sequences).items()
    }
    return score_retrieval(queries, gallery, np.zeros_like(sequences)) | sequence_scores


def score_retrieval(
    queries: LabelledEmbeddings, gallery: LabelledEmbeddings, groups: NDArray[np.int64]
) -> RetrievalScores:
    """Return mAP and rank-1 within `groups` (one id per identity). A query without negatives is not scored."""
    precisions, gallery_groups = [], groups[gallery.identities]
    for embedding, identity in zip(*queries, strict=True):
        in_group = gallery_groups == groups[identity]
        is_positive = gallery.identities[in_group] == identity
        if not is_positive.all():
            precisions.append(_compute_precisions((gallery.embeddings @ embedding)[in_group], is_positive))
    if not precisions:
        return {"mAP": None, "rank1": None}
    return {
        "mAP": float(np.mean([values.mean() for values in precisions])),
        "rank1": float(np.mean([values[0] == 1 for values in precisions])),
    }


class ReidTrainer:
    def __init__(self, crops: CropSet, settings: ReidTrainSettings) -> None:
        torch.manual_seed(settings.seed)
        torch.set_num_threads(settings.threads or torch.get_num_threads())
        self._crops, self._settings = crops, settings
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self.network = _initialize_network(settings, crops.settings.padding)
        self._loss_module = ReidLoss(self.network, len(crops.training), settings.triplet_margin).to(self._device)
        self._frozen = self.network.backbone.stages[: settings.frozen_stages].requires_grad_(False)
        self._optimiser = torch.optim.AdamW(
            self._loss_module.parameters(), weight_decay=settings.weight_decay, fused=True
        )

    def train_network(self, checkpoint: Location, on_epoch: Callable[[int], None]) -> dict[str, Any]:
        """Train, resuming from `checkpoint`. The last epoch is kept, so the held-out split selects nothing."""
        history = self._resume_checkpoint(checkpoint) if checkpoint.exists() else self._create_history()
        for epoch in range(len(history["losses"]), self._settings.epochs):
            on_epoch(epoch)
            history["losses"].append(self._train_epoch(epoch))
            ReidCheckpoint(self._loss_module.state_dict(), self._optimiser.state_dict()["state"], history).write_file(
                checkpoint
            )
        on_epoch(self._settings.epochs)
        return self._score_held_out() | history

    @property
    def _provenance(self) -> dict[str, Any]:
        return {"crops": self._crops.key, **self._settings.model_dump(exclude={"threads"})}

    def _create_history(self) -> dict[str, Any]:
        return {"before_training": self._score_held_out(), "losses": [], "recipe": self._provenance}

    def _resume_checkpoint(self, file: Location) -> dict[str, Any]:
        stored = ReidCheckpoint.from_file(file)
        if changed := [name for name, value in self._provenance.items() if stored.history["recipe"].get(name) != value]:
            raise UsageError(f"{file} belongs to a training with other {', '.join(changed)}; choose another --out")
        self._loss_module.load_state_dict(stored.weights)
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": stored.optimiser_state})
        return stored.history

    def _train_epoch(self, epoch: int) -> float:
        self._loss_module.train()
        self._frozen.eval()
        rate = self._settings.learning_rate * _LEARNING_RATE_DECAY ** (epoch // self._settings.step_epochs)
        self._optimiser.param_groups[0]["lr"] = rate
        worker_count = (
            min(self._settings.threads or os.cpu_count() or 1, _MAX_LOADER_WORKERS) if self._device == "cuda" else 0
        )
        batches = DataLoader(EpochBatches(self._crops.training, self._settings, epoch), None, num_workers=worker_count)
        loss = sum(self._train_step(*batch) for batch in batches) / len(batches)
        if not math.isfinite(loss):
            raise FishrayError(f"training diverged in epoch {epoch + 1}; lower reid.train.learning_rate")
        return loss

    def _train_step(self, crops: torch.Tensor, identities: torch.Tensor) -> float:
        loss = self._loss_module(crops.to(self._device), identities.to(self._device))
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        return loss.item()

    def _score_held_out(self) -> RetrievalScores:
        return score_identities(self._crops.held_out, self.network.eval().embed_crops, self.network.design.input_size)


def _initialize_network(settings: ReidTrainSettings, padding: float) -> ReidNetwork:
    """Build or load `settings.model`. A model file keeps its architecture, width and embedding size."""
    input_config: dict[str, Any] = {"input_size": (settings.width_px, settings.height_px), "padding": padding}
    if settings.model in ARCHITECTURES:
        sizes = settings.model_dump(include={"osnet_width", "embedding_size"})
        return ReidNetwork(ReidNetworkConfig(architecture=settings.model, **sizes, **input_config), settings.pretrained)
    if "." not in settings.model:
        raise UsageError(f"no architecture is called '{settings.model}'; there are {' and '.join(ARCHITECTURES)}")
    network = load_reid_network(fetch_reid_model(settings.model))
    network.design = network.design.model_copy(update=input_config)
    return network


def _perturb_geometry(crop: Pixels, rng: np.random.Generator) -> Pixels:
    height, width = crop.shape[:2]
    angle, zoom, *shift = rng.uniform(-1, 1, 4) * (_ROTATION_DEGREES, _ZOOM, _SHIFT * width, _SHIFT * height)
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1 + zoom)
    warp[:, 2] += shift
    mirrored = cv2.flip(crop, 1) if rng.random() < 0.5 else crop
    return np.asarray(cv2.warpAffine(mirrored, warp, (width, height), borderMode=cv2.BORDER_REPLICATE), np.uint8)


def _perturb_colours(crop: Pixels, rng: np.random.Generator) -> Pixels:
    brightness, contrast, *tint = 1 + rng.uniform(-1, 1, 5) * (_BRIGHTNESS, _CONTRAST, _TINT, _TINT, _TINT)
    gains, grey = brightness * np.array(tint), np.mean(cv2.mean(crop)[:3])
    mixing = np.column_stack([np.diag(gains * contrast), gains * (1 - contrast) * grey])
    return np.asarray(cv2.transform(crop, mixing), np.uint8)


def _compute_precisions(similarities: NDArray[np.float32], is_positive: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the precision at each positive, best first. Negatives win ties, so a constant embedding ranks last."""
    positives = np.sort(similarities[is_positive])[::-1]
    ranks = np.arange(1, len(positives) + 1)
    return ranks / (ranks + (similarities[~is_positive] >= positives[:, None]).sum(axis=1))


def _sample_first_third(files: list[Path]) -> list[Path]:
    third = max(len(files) // 3, 1)
    return [files[index] for index in np.linspace(0, third - 1, min(third, _MAX_CROPS_PER_END), dtype=int)]
