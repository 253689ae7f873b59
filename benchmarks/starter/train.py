"""Train a starter on stored batches: python -m benchmarks.starter.train BATCHES START OUT STEPS [--teacher LARGE]

START is a trained `fishdet-xr-mobile`. Without `--teacher`, its stem, neck and head initialize `fishdet-xr-dinov2`.
With it, START is fine-tuned on the labels and on the teacher's outputs. A START that is a `fishdet-xr-dinov2` is
trained further. OUT is rewritten every 100 steps.
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from ultralytics.nn.tasks import DetectionModel

from benchmarks.starter.batches import IMAGE_SIZE
from benchmarks.starter.losses import DetectionLoss, DistillationLoss
from fishray.detector.architectures import dinov2
from fishray.detector.serialization import DetectorModel, load_model, serialise_model
from fishray.detector.training.initialization import initialize_network
from fishray.detector.training.muon import Muon

_WARM_UP_STEPS, _REPORT_STEPS, _DECAY_FRACTION = 40, 100, 0.7
_LARGE_LEARNING_RATE, _SMALL_LEARNING_RATE, _MOMENTUM, _MAX_GRADIENT_NORM = 0.005, 0.004, 0.9, 10
_FIRST_SHARED_LAYER = 9  # from here on, both architectures have the same layers
_NMS_IOU = 0.5  # On the validation images it removes a quarter of the false boxes that 0.7 leaves.
_LABEL_LOSS_WEIGHT = 0.6  # beside distillation


class StoredTokens(nn.Module):
    """Stands in for DINOv2 in `network`, and returns the `tokens` of the current batch."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        self.i, self.f, self.tokens = dinov2.LAYER_INDEX, 0, Tensor()
        network.model[self.i] = self

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens


def initialize_large_network(small: DetectionModel) -> DetectionModel:
    """Copy the stem, neck and head of `small`. Where a layer has more inputs, the further weights start at zero."""
    network = initialize_network(None, "fishdet-xr-dinov2", ["fish"], seed=0).network
    for index, layer in dinov2.arrange_stem(list(small.model)).items():
        network.model[index].load_state_dict(layer.state_dict())
    targets, sources = (model.model[_FIRST_SHARED_LAYER:].state_dict() for model in (network, small))
    for name, source in sources.items():
        targets[name].zero_()[tuple(map(slice, source.shape))] = source
    return network


def read_batch(path: Path) -> dict[str, Tensor]:
    with np.load(path) as arrays:
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return batch | {
        "pixels": batch["pixels"].permute(0, 3, 1, 2) / 255,
        "tokens": batch["tokens"].permute(0, 3, 1, 2).float(),
    }


def choose_batch(directory: Path, use_counts: dict[Path, int], rng: np.random.Generator) -> Path:
    """Return one of the least used batches. `directory` may still be growing."""
    paths = sorted(directory.glob("*.npz"))
    path = paths[np.argmin([use_counts.get(path, 0) for path in paths] + rng.random(len(paths)))]
    use_counts[path] = use_counts.get(path, 0) + 1
    return path


def train_starter(directory: Path, start: Path, output: Path, step_count: int, teacher_path: Path | None) -> None:
    network = load_model(start, str(start)).network
    network = network if teacher_path or dinov2.find_backbone(network) else initialize_large_network(network)
    saved_network = copy.deepcopy(network)  # without the hooks and stand-ins that training adds
    teacher = load_model(teacher_path, str(teacher_path)).network.fuse(verbose=False) if teacher_path else None
    stored_tokens, trained = StoredTokens(teacher or network), nn.ModuleList([network])
    if teacher:
        teacher.to(memory_format=torch.channels_last).model[-1].training = True  # skips box decoding
        distillation_loss = DistillationLoss(network)
        trained.append(distillation_loss)
    trained.train().to(memory_format=torch.channels_last)
    network.model[: 3 if teacher else dinov2.LAYER_INDEX].requires_grad_(False).eval()  # the costliest layers
    learning_rate = _SMALL_LEARNING_RATE if teacher else _LARGE_LEARNING_RATE
    detection_loss, optimizer = DetectionLoss(network), Muon(trained, learning_rate, _MOMENTUM)
    rng, use_counts, history, start_s = np.random.default_rng(0), {}, [], time.process_time()
    for step in range(1, step_count + 1):
        batch = read_batch(choose_batch(directory, use_counts, rng))
        stored_tokens.tokens = batch["tokens"]
        outputs = network(batch["pixels"])
        losses = detection_loss(outputs, batch)
        if teacher:
            with torch.no_grad():
                teacher_outputs = teacher(batch["pixels"])
            losses = torch.cat(
                [_LABEL_LOSS_WEIGHT * losses, distillation_loss(outputs, teacher_outputs, batch["tokens"])]
            )
        losses.sum().backward()
        nn.utils.clip_grad_norm_(trained.parameters(), _MAX_GRADIENT_NORM)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * min(1, step / _WARM_UP_STEPS, (1.01 - step / step_count) / _DECAY_FRACTION)
        optimizer.step()
        optimizer.zero_grad()
        history.append(losses.detach())
        if step % _REPORT_STEPS == 0 or step == step_count:
            means = torch.stack(history[-_REPORT_STEPS:]).mean(0).numpy().round(3)
            print(f"{time.process_time() - start_s:.0f} CPU s, step {step}: losses {means}", flush=True)
            saved_network.load_state_dict(network.state_dict(), strict=False)
            output.write_bytes(serialise_model(DetectorModel(saved_network, IMAGE_SIZE, _NMS_IOU)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batch_directory", type=Path)
    parser.add_argument("start", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("step_count", type=int)
    parser.add_argument("--teacher", type=Path)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    train_starter(arguments.batch_directory, arguments.start, arguments.output, arguments.step_count, arguments.teacher)


if __name__ == "__main__":
    main()
