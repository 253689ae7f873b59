"""Embeds the crops that tracks lack. Actors decode only the selected frames, and return embeddings and thumbnails."""

import functools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fishray.classification.classifier_file import BackboneReference
from fishray.classification.crop_selection import compute_visibility, select_crop_candidates
from fishray.classification.crop_store import (
    CROP_SCHEMA,
    NO_CROP,
    CropStore,
    SequenceCrops,
    encode_embeddings,
    get_cache_directory,
)
from fishray.classification.sequence_tracks import SequenceTracks
from fishray.classification.track_tables import SequenceInputs, read_keys, write_keys
from fishray.cluster.executor import Executor
from fishray.cluster.resources import plan_detection_pool
from fishray.corrections.box_table import IntArray, decode_frame_keys
from fishray.errors import DamagedFileError, FishrayError
from fishray.progress import Progress
from fishray.reid.backbone import PreparedBackbone, convert_backbone, fetch_backbone, load_backbone
from fishray.reid.crop_dataset import measure_sharpness
from fishray.reid.embedder import Embedder, Pixels, extract_crop, resize_crop
from fishray.results.edit_log import EditLogReference
from fishray.results.frame_reader import FrameReader
from fishray.results.store import Results
from fishray.results.videos import Video
from fishray.schemas import BOX_COLUMNS
from fishray.settings import ClusterSettings, Settings
from fishray.storage.files import compute_digest
from fishray.video.encode import encode_image

_CROPS_PER_JOB = 128
_SEQUENCES_PER_S, _DECODED_CROPS_PER_S = 20, 30  # rough rates, used only to decide whether to start actors
_THUMBNAIL_PX, _THUMBNAIL_PADDING, _THUMBNAIL_QUALITY = 192, 0.1, 82

_log = logging.getLogger("fishray")


class CropJob(NamedTuple):
    """Each crop has two candidate boxes, of which the sharper is embedded."""

    video: Video
    frames: IntArray  # (crops, 2)
    boxes: NDArray[np.float32]  # (crops, 2, 4)
    qualities: NDArray[np.float64]  # (crops, 2)


@dataclass
class CropEmbedder:
    """The function of an actor. It loads the network on first use."""

    backbone: PreparedBackbone
    on_gpu: bool
    threads: int
    _embedder: Embedder | None = field(default=None, repr=False)

    @property
    def embedder(self) -> Embedder:
        self._embedder = self._embedder or load_backbone(self.backbone, self.on_gpu, self.threads)
        return self._embedder


@dataclass(frozen=True)
class EmbeddingPool:
    """Runs jobs on Ray actors, on a GPU if the cluster has one, or in this process if they are few."""

    get_backbone: Callable[[], PreparedBackbone]  # not called unless there is something to embed
    cluster: ClusterSettings
    executor: Executor
    progress: Progress

    @classmethod
    def from_reference(
        cls,
        reference: BackboneReference,
        cluster: ClusterSettings,
        executor: Executor,
        progress: Progress,
        fetched: PreparedBackbone | None = None,
    ) -> Self:
        @functools.cache
        def prepare_backbone() -> PreparedBackbone:
            progress("Preparing the backbone", "", 0, 0)
            if (backbone := fetched or fetch_backbone(reference.name, reference.image_size)).key != reference.key:
                raise FishrayError(
                    f"{reference.name}: its weights have changed since the last training; run `fishray classify`"
                )
            return convert_backbone(backbone)

        return cls(prepare_backbone, cluster, executor, progress)

    def map_jobs[Job, Result](
        self, function: Callable[[CropEmbedder, Job], Result], jobs: Sequence[Job], crop_count: int
    ) -> Iterator[Result]:
        if not jobs:
            return iter(())
        backbone = self.get_backbone()
        if crop_count * (backbone.cpu_s_per_crop + 1 / _DECODED_CROPS_PER_S) < self.cluster.min_work_s:
            threads = self.cluster.threads or min(4, os.cpu_count() or 1)
            return map(functools.partial(function, CropEmbedder(backbone, False, threads)), jobs)
        self.progress("Starting Ray", "", 0, 0)
        pool = plan_detection_pool(self.executor.nodes, Settings(cluster=self.cluster))
        embedder = CropEmbedder(backbone, bool(pool.actor_pool.gpus), pool.threads)
        return self.executor.map_on_pool(pool.actor_pool, functools.partial(function, embedder), jobs)


def embed_missing_crops(
    inputs: SequenceInputs, pool: EmbeddingPool, is_forced: bool = False, should_stop: Callable[[], bool] = bool
) -> int:
    """Embed the tracks that have too few crops, and return the number of new crops.

    `_species/embedded.json` records the finished sequences, which are skipped unless `is_forced`. A video that cannot
    be read causes a warning, and is tried again by the next call.
    """
    results, crops_per_track = inputs.results, inputs.species.settings.crops_per_track
    if not (store := inputs.species.get_store(results)):
        return 0
    finished = read_keys(keys_file := get_cache_directory(results) / "embedded.json")
    names = [
        name
        for name in inputs.names
        if is_forced or finished.get(name) != compute_digest(inputs.compute_boxes_key(name), crops_per_track)
    ]
    items = [(inputs.sequences[name], inputs.edit_logs.get(name)) for name in names]
    plan = functools.partial(_plan_sequence, store, crops_per_track)
    jobs = [job for each in pool.executor.map(plan, items, len(items) / _SEQUENCES_PER_S) for job in each]
    crop_count, unfinished_names = _run_jobs(store, pool, jobs, should_stop)
    current = replace(inputs)  # lists the crop files again
    finished_names = (name for name in inputs.names if name not in unfinished_names)
    write_keys(keys_file, {n: compute_digest(current.compute_boxes_key(n), crops_per_track) for n in finished_names})
    return crop_count


def _plan_sequence(
    store: CropStore, crops_per_track: int, sequence: tuple[list[Video], EditLogReference | None]
) -> list[CropJob]:
    chapters, edit_log = sequence
    for video in chapters:
        store.delete_if_damaged(video)
    try:
        boxes = SequenceTracks.from_results(store.results, chapters, edit_log).boxes
    except DamagedFileError:  # The refresh reports it.
        return []
    has_crop = SequenceCrops.from_store(store, chapters).match_boxes(boxes) != NO_CROP
    rows = select_crop_candidates(boxes, has_crop, chapters, crops_per_track)
    rows = rows[np.argsort(boxes.frame_keys[rows].min(1), kind="stable")]
    chapter_indices, frames = decode_frame_keys(boxes.frame_keys[rows])
    sizes = np.sqrt(np.prod((boxes.boxes[:, 2:] - boxes.boxes[:, :2]).clip(0), axis=1))
    qualities, jobs = (sizes * compute_visibility(boxes, chapters))[rows], []
    for index, video in enumerate(chapters):
        selected = np.flatnonzero((chapter_indices[:, 0] == index) & (video.size_bytes is not None))
        for start in range(0, len(selected), _CROPS_PER_JOB):
            batch = selected[start : start + _CROPS_PER_JOB]
            jobs.append(CropJob(video, frames[batch], boxes.boxes[rows[batch]], qualities[batch]))
    return jobs


def _run_jobs(
    store: CropStore, pool: EmbeddingPool, jobs: list[CropJob], should_stop: Callable[[], bool]
) -> tuple[int, set[str]]:
    """Store a video's crops once its jobs are done. Return the number of crops, and the unfinished sequences."""
    total, done, stored_count = sum(len(job.frames) for job in jobs), 0, 0
    job_counts, videos = Counter(job.video.video_id for job in jobs), {job.video.video_id: job.video for job in jobs}
    tables, errors = defaultdict[str, list[pa.Table]](list), dict[str, str]()

    def store_crops(video_id: str) -> None:
        nonlocal stored_count
        if len(crops := pa.concat_tables(tables.pop(video_id)).sort_by([("frame", "ascending"), ("x1", "ascending")])):
            store.append_crops(videos[video_id], crops)
            stored_count += len(crops)

    job_results = pool.map_jobs(functools.partial(_embed_job, store.results), jobs, total)
    if jobs:
        pool.progress("Embedding", "crops", 0, total)
    try:
        for video_id, crop_count, crops, error in job_results:
            tables[video_id].append(crops)
            job_counts[video_id] -= 1
            errors |= {video_id: error} if error else {}
            if not job_counts[video_id]:
                store_crops(video_id)
            pool.progress("Embedding", "crops", done := done + crop_count, total)
            if should_stop():
                break
    finally:
        for video_id in list(tables):
            store_crops(video_id)
    for error in errors.values():
        _log.warning("warning: %s; its new tracks stay unnamed", error)
    return stored_count, {video.sequence_id for name, video in videos.items() if job_counts[name] or name in errors}


def _embed_job(results: Results, worker: CropEmbedder, job: CropJob) -> tuple[str, int, pa.Table, str | None]:
    """Return the video's ID, the number of requested crops, the crops, and the error that ended decoding, if any."""
    embedder, error = worker.embedder, None
    best: dict[int, tuple[float, int, Pixels, bytes]] = {}  # (sharpness, candidate, resized crop, thumbnail) by crop
    try:
        for frame, pixels in FrameReader(results, job.video).iter_selected_frames(np.unique(job.frames)):
            for index, candidate in np.argwhere(job.frames == frame).tolist():
                box = job.boxes[index, candidate]
                crop = embedder.prepare_crop(extract_crop(pixels, box, 0))
                if (sharpness := measure_sharpness(crop)) > best.get(index, (-1,))[0]:
                    best[index] = sharpness, candidate, crop, _encode_thumbnail(pixels, box)
    except FishrayError as cause:
        error = str(cause)
    selected = np.array(list(best), np.int64), np.array([entry[1] for entry in best.values()], np.int64)
    columns = {
        "frame": job.frames[selected],
        **dict(zip(BOX_COLUMNS, job.boxes[selected].T, strict=True)),
        "quality": job.qualities[selected].astype(np.float32),
        "embedding": encode_embeddings(embedder.embed_crops([entry[2] for entry in best.values()])),
        "thumbnail": [entry[3] for entry in best.values()],
    }
    return job.video.video_id, len(job.frames), pa.table(columns, CROP_SCHEMA), error


def _encode_thumbnail(pixels: Pixels, box: NDArray[np.float32]) -> bytes:
    crop = extract_crop(pixels, box, _THUMBNAIL_PADDING)
    scale = min(1, _THUMBNAIL_PX / max(crop.shape[:2]))
    size = max(1, round(crop.shape[1] * scale)), max(1, round(crop.shape[0] * scale))
    return encode_image(resize_crop(crop, size), "jpeg", _THUMBNAIL_QUALITY)
