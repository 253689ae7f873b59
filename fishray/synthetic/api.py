"""Record synthetic scenes as videos, and `fishray demo`, which runs the pipeline on them."""

import csv
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fishray.analysis.report import write_report
from fishray.detector.loading import fetch_model, prepare_model
from fishray.errors import UsageError
from fishray.pipeline.api import run_pipeline
from fishray.pipeline.status import ResultsSummary
from fishray.progress import Progress, ignore_progress
from fishray.storage.location import PathLike
from fishray.synthetic.scene import SPECIES, Scene
from fishray.synthetic.species import SpeciesDemo, run_species_demo
from fishray.video.chapters import group_chapters
from fishray.video.decode import Pixels
from fishray.video.encode import write_video

_FPS = 10
_TRUTH_FILE = "true_tracks.csv"


@dataclass(frozen=True)
class GroundTruthBox:
    frame: int  # zero-based, counted across all chapters
    track_id: int
    corners: tuple[float, float, float, float]
    class_name: str | None = None


def record_scene(scene: Scene, files: list[Path], frames_per_file: int, fps: int) -> list[GroundTruthBox]:
    """Encode `scene` as consecutive chapters in `files`, and return its ground-truth boxes."""
    truth: list[GroundTruthBox] = []

    def iter_images(first_frame: int) -> Iterator[Pixels]:
        for frame in range(first_frame, first_frame + frames_per_file):
            rendered = scene.render_frame(frame / fps)
            for track_id, corners in rendered.boxes.items():
                species = scene.species[track_id - 1]
                truth.append(GroundTruthBox(frame, track_id, corners, species.name if species else None))
            yield rendered.pixels

    for chapter, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_video(file, iter_images(chapter * frames_per_file), (scene.width, scene.height), fps)
    return truth


@dataclass(frozen=True)
class _Recording:
    files: tuple[str, ...]
    seconds_per_file: int
    fish_count: int
    seed: int


_RECORDINGS = (
    _Recording(("reef/GX010042.MP4", "reef/GX020042.MP4"), 5, fish_count=7, seed=1),
    _Recording(("seagrass/GX010107.MP4",), 8, fish_count=4, seed=2),
    _Recording(("sand/GX010311.MP4",), 3, fish_count=0, seed=3),
)


@dataclass(frozen=True)
class DemoResult:
    summary: ResultsSummary
    true_counts: dict[str, tuple[int, int]]  # MaxN and track count, by deployment
    report: str  # path of the HTML report
    species: SpeciesDemo
    true_species_counts: dict[tuple[str, str], int]  # MaxN, by deployment and species


def run_demo(out: PathLike = "fishray-demo", *, progress: Progress = ignore_progress) -> DemoResult:
    """Write synthetic videos and their ground truth, and run the pipeline on them with the starter model.

    Args:
        out: A local directory. It receives `videos/`, `true_tracks.csv` and `results/`; and for the counts by species
            `taxa.csv`, `examples/` and `species-results/`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The run's summary, the true MaxN and track count of each deployment, the path of the HTML report, and
        the counted and true MaxN by species.

    Raises:
        UsageError: `out` is a URL.
    """
    if "://" in str(out):
        raise UsageError(f"{out}: the demo writes only to a local directory")
    directory = Path(out)
    with ThreadPoolExecutor(1) as background:
        background.submit(lambda: prepare_model(fetch_model("starter")))  # convert the model during rendering
        truth = _render_archive(directory / "videos", progress)
        progress("Preparing the model", "", 0, 0)
    _write_ground_truth(directory / _TRUTH_FILE, truth)
    summary = run_pipeline(directory / "videos", directory / "results", "starter", redo=True, progress=progress)
    report_path = write_report(directory / "results", title="Demo survey, on synthetic footage")
    true_boxes = {
        name: [(box.frame / _FPS, box.corners, box.class_name) for box in boxes] for name, boxes in truth.items()
    }
    true_species_counts = {
        (name, species.name): _count_ground_truth([box for box in boxes if box.class_name == species.name])[0]
        for name, boxes in truth.items()
        for species in SPECIES
    }
    true_counts = {name: _count_ground_truth(boxes) for name, boxes in truth.items()}
    species_demo = run_species_demo(directory, true_boxes, progress)
    return DemoResult(summary, true_counts, report_path, species_demo, true_species_counts)


def _render_archive(directory: Path, progress: Progress) -> dict[str, list[GroundTruthBox]]:
    truth = {}
    for done, recording in enumerate(_RECORDINGS):
        progress("Rendering synthetic videos", "recordings", done, len(_RECORDINGS))
        scene = Scene(
            recording.seed, recording.fish_count, recording.seconds_per_file * len(recording.files), species=SPECIES
        )
        sequence_id, _ = group_chapters(recording.files)[recording.files[0]]
        files = [directory / name for name in recording.files]
        truth[sequence_id] = record_scene(scene, files, recording.seconds_per_file * _FPS, _FPS)
    return truth


def _write_ground_truth(path: Path, truth: dict[str, list[GroundTruthBox]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["sequence_id", "sequence_time_s", "track_id", "x1", "y1", "x2", "y2", "species"])
        for name, boxes in truth.items():
            writer.writerows([name, box.frame / _FPS, box.track_id, *box.corners, box.class_name] for box in boxes)


def _count_ground_truth(boxes: list[GroundTruthBox]) -> tuple[int, int]:
    return max(Counter(box.frame for box in boxes).values(), default=0), len({box.track_id for box in boxes})
