"""Scoring of search rounds on Ray Tune.

Tune stops an actor as soon as no trial is pending, which happens at the end of every round, and an actor takes longer
to start than a batch to score. So a trial is a worker that lasts the whole search: each step scores one batch from a
shared queue.
"""

import fishray.cluster  # noqa: F401  # disables Ray's telemetry, so it must precede `import ray`

# isort: split

import asyncio
import contextlib
import logging
import math
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import fsspec
import pyarrow.fs
import ray
from ray import cloudpickle, tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from fishray.cluster.isolation import override_environment
from fishray.cluster.resources import Node, plan_cpu_pool
from fishray.errors import FishrayError
from fishray.storage.location import Location
from fishray.tuning.trial_history import Scorer, TrackerKey, TrackerMetrics, TrialHistory

TrialResult = dict[str, Any]
Batch = list[TrackerKey]

_MAX_ATTEMPTS = 3  # per batch
_MIN_BATCH_S = 0.1  # amortizes Tune's overhead per step
_MAX_BATCH_S = 10.0  # bounds the work per actor that a crash loses
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # they duplicate TrialHistory and double the overhead per trial
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # otherwise `fit` returns normally after Ctrl-C
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # results have no fitness: the driver computes it
    "TUNE_GLOBAL_CHECKPOINT_S": "3600",  # a search resumes from its stored scores, not from Tune's state
    "RAY_AIR_NEW_OUTPUT": "0",  # the new reporter prints even with verbose=0
}


@dataclass(frozen=True)
class WorkerPoolConfig:
    scorer: Scorer
    nodes: list[Node]
    max_actors: int | None
    scratch_directory: Location  # Tune's storage; PBT needs it to be accessible from every node
    timeout_s: float

    @property
    def size(self) -> int:
        core_count = plan_cpu_pool(self.nodes).actor_count
        return min(self.max_actors or core_count, core_count)


class ScoringTrainable(tune.Trainable):
    def setup(self, config: dict[str, Any], packed_scorer: bytes) -> None:
        self._packed_scorer = packed_scorer

    @cached_property
    def _scorer(self) -> Scorer:
        """Loaded after `setup`, because Tune discards an actor that is still starting when another becomes idle."""
        return pickle.loads(self._packed_scorer)

    def score_batch(self, batch: Batch) -> TrialResult:
        """Return the scores, pickled so that Tune does not flatten them. `unpack_scores` is the inverse."""
        try:
            return {"scores": pickle.dumps(self._scorer(batch))}
        except FishrayError as error:  # returned, because Tune would retry an exception and wrap its message
            return {"scores": pickle.dumps(error)}


def unpack_scores(result: TrialResult) -> TrackerMetrics:
    if isinstance(scores := pickle.loads(result["scores"]), FishrayError):
        raise scores
    return scores


def run_rounds(rounds: Iterator[Batch], history: TrialHistory, pool: WorkerPoolConfig, candidate_s: float) -> None:
    """Score each of `rounds`, from `history.iter_unscored`. One candidate takes about `candidate_s` seconds."""
    driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # a worker node may be preempted
    queue = _BatchQueue.options(label_selector=driver_node).remote()  # type: ignore[attr-defined]
    batches = (split_into_batches(keys, pool.size, candidate_s) for keys in rounds)
    searcher = _RoundSearcher(batches, history, queue, pool.size)
    # Tune calls `suggest` only while fewer than `max_concurrent_trials` are running.
    config = tune.TuneConfig(search_alg=searcher, num_samples=-1, max_concurrent_trials=pool.size + 1)
    try:
        run_trials(_QueueTrainable, pool, config, stopper=_SearchStopper(searcher))
    finally:
        ray.kill(queue)


def split_into_batches(keys: list[TrackerKey], actor_count: int, candidate_s: float) -> list[Batch]:
    """Split `keys` evenly: one batch per actor, unless that violates `_MIN_BATCH_S` or `_MAX_BATCH_S`."""
    total_s = len(keys) * candidate_s
    batches_per_actor = math.ceil(total_s / _MAX_BATCH_S / actor_count)
    batch_count = max(1, min(actor_count * batches_per_actor, len(keys), int(total_s / _MIN_BATCH_S)))
    return [keys[start::batch_count] for start in range(batch_count)]


def run_trials(
    trainable: type, pool: WorkerPoolConfig, config: tune.TuneConfig, cpus: int = 1, stopper: tune.Stopper | None = None
) -> None:
    """Run an experiment of `ScoringTrainable` trials with `cpus` each, then delete its scratch directory."""
    trainable = tune.with_parameters(trainable, packed_scorer=cloudpickle.dumps(pool.scorer))
    scratch = pool.scratch_directory
    run_config = tune.RunConfig(
        name=scratch.name,
        storage_path=fsspec.core.strip_protocol(scratch.parent.url),
        # Given only a URL, Ray creates its own client, which may query the cloud metadata service.
        storage_filesystem=pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(scratch.filesystem)),
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        failure_config=tune.FailureConfig(max_failures=-1),  # _Watchdog limits the attempts
        callbacks=[_Watchdog(pool.timeout_s)],
        stop=stopper,
        verbose=0,
    )
    try:
        with _configure_tune():
            tune.Tuner(tune.with_resources(trainable, {"cpu": cpus}), tune_config=config, run_config=run_config).fit()
    except tune.TuneError as error:  # unwrap a FishrayError from a hook
        cause: BaseException | None = error
        while cause and not isinstance(cause, FishrayError):
            cause = cause.__cause__ or cause.__context__
        raise cause or error from None
    finally:
        with contextlib.suppress(FileNotFoundError):
            scratch.filesystem.rm(scratch.url, recursive=True)


@contextlib.contextmanager
def _configure_tune() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with override_environment(_TUNE_ENVIRONMENT):
            yield
    finally:
        logger.setLevel(level)


class _Watchdog(tune.Callback):
    """Aborts the search after `timeout_s` without a result, or `_MAX_ATTEMPTS` consecutive failures of one trial."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._last_result_s = timeout_s, time.monotonic()
        self._failure_counts = Counter[str]()

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Any, **info: Any) -> None:
        self._last_result_s, self._failure_counts[trial.trial_id] = time.monotonic(), 0

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if time.monotonic() - self._last_result_s > self._timeout_s:
            message = f"no candidate was scored for {self._timeout_s:g} s (cluster.patience_s)"
            raise FishrayError(f"{message}; check that the cluster has a free CPU")

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._failure_counts[trial.trial_id] += 1
        if self._failure_counts[trial.trial_id] == _MAX_ATTEMPTS:
            cause = Path(trial.error_file).read_text().strip().rpartition("\n")[2]
            raise FishrayError(f"a batch of candidates failed {_MAX_ATTEMPTS} times: {cause}")


@ray.remote(num_cpus=0)
class _BatchQueue:
    """A FIFO queue that delivers a worker's last batch again after the worker is restarted."""

    def __init__(self) -> None:
        self._batches: asyncio.Queue[Batch] = asyncio.Queue()
        self._deliveries: dict[str, asyncio.Task[Batch]] = {}

    async def put_batches(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._batches.put_nowait(batch)

    async def get_batch(self, trial_id: str, is_first_step: bool) -> Batch:
        if not (is_first_step and trial_id in self._deliveries):
            self._deliveries[trial_id] = asyncio.create_task(self._batches.get())
        try:
            return await self._deliveries[trial_id]
        except asyncio.QueueShutDown:
            return []

    async def close(self) -> None:
        """Make every pending and later `get_batch` return an empty batch."""
        self._batches.shutdown(immediate=True)


class _QueueTrainable(ScoringTrainable):
    def step(self) -> TrialResult:
        return self.score_batch(ray.get(self.config["queue"].get_batch.remote(self.trial_id, self.iteration == 0)))


class _RoundSearcher(Searcher):
    """Enqueues a round once the previous one is scored, and suggests a worker per batch, up to `max_workers`."""

    def __init__(self, rounds: Iterator[list[Batch]], history: TrialHistory, queue: Any, max_workers: int) -> None:
        super().__init__()
        self.is_finished, self._worker_count, self._max_workers = False, 0, max_workers
        self._rounds, self._history, self._queue = rounds, history, queue
        self._batches: list[Batch] = []
        self._results: list[TrialResult] = []

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        try:
            while self._results:  # here, because Tune treats an exception in `on_trial_result` as a trial failure
                self._history.add_scores(unpack_scores(self._results.pop()))
            if all(batch[0] in self._history.scores for batch in self._batches):
                self._batches = next(self._rounds, [])
                self._queue.put_batches.remote(self._batches)
        except Exception:
            self._finish_search()
            raise
        if not self._batches:
            self._finish_search()
            return Searcher.FINISHED
        if self._worker_count >= min(len(self._batches), self._max_workers):
            return None
        self._worker_count += 1
        return {"queue": self._queue}

    def _finish_search(self) -> None:
        """Unblock the workers: Tune waits up to 10 s for a running step before it stops an actor."""
        self.is_finished = True
        self._queue.close.remote()

    def on_trial_result(self, trial_id: str, result: TrialResult) -> None:
        self._results.append(result)

    def on_trial_complete(self, trial_id: str, result: TrialResult | None = None, error: bool = False) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for `Tuner.restore`, which is not used."""
        return {}


class _SearchStopper(tune.Stopper):
    def __init__(self, searcher: _RoundSearcher) -> None:
        self._searcher = searcher

    def __call__(self, trial_id: str, result: TrialResult) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._searcher.is_finished
