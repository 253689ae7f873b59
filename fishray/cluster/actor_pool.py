"""Streams Arrow rows through Ray Data: an optional task operator, and then a pool of actors."""

import atexit
import contextlib
import functools
import itertools
import logging
import os
import pickle
import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import pyarrow as pa
import ray.data
from ray import cloudpickle
from ray.data.exceptions import ExecutionTimeoutError

from fishray.cluster.resources import ActorPoolConfig
from fishray.errors import FishrayError
from fishray.storage.location import Location

_POLL_INTERVAL_S, _HEARTBEAT_S = 0.1, 1.0
_MIN_SOURCE_TASKS, _MAX_SOURCE_TASKS = 2, 128
_ERROR_COLUMN = "fishray_error"  # An error is passed on as a row, or Ray would wrap it in its own tracebacks.

Transform = Callable[[pa.Table], pa.Table]
Source = Callable[[pa.Table], Iterator[pa.Table]]


def stream_through_actors(
    function: Transform,
    rows: Sequence[pa.Table],
    pool: ActorPoolConfig,
    source: Source | None = None,
    required_paths: Sequence[Location] = (),
    timeout_s: float = -1,
) -> Generator[pa.Table | None]:
    """Yield `function(row)` in completion order, and None each second in which nothing completes.

    Each of `rows` is a table of one row, and is one task, which may run twice. If there is a `source`, the actors take
    the rows that it yields for each of `rows`, while it is still running. Each actor keeps one copy of `function`.

    Raise `FishrayError` if no task finishes for `timeout_s`; -1 disables the timeout. An exception in the calling
    thread, such as one from a signal handler, kills the actors and propagates unchanged.
    """
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    actor_count = pool.actor_count if source else min(pool.actor_count, len(rows))

    def build_dataset() -> ray.data.Dataset:
        # `from_blocks` schedules no task, which would deadlock behind a pool that reserves every core.
        dataset = ray.data.from_blocks(list(rows))
        dataset.context.enable_progress_bars = False
        dataset.context.execution_no_progress_timeout_s = timeout_s
        dataset.context.target_max_block_size = 1  # so that each row is a block, and so a task
        # Pass references: Ray Data stores several copies of arguments, and a model could fill the store.
        if source:
            tasks = ray.data.TaskPoolStrategy(
                size=min(max(actor_count, _MIN_SOURCE_TASKS), _MAX_SOURCE_TASKS, len(rows))
            )
            arguments = {"fn_args": [[ray.put(source)], required_paths], "compute": tasks}
            # These tasks mostly wait for storage. They reserve no core, for the same reason as above.
            dataset = dataset.map_batches(_run_source, batch_size=None, batch_format="pyarrow", num_cpus=0, **arguments)
        arguments = {
            "fn_constructor_args": [ray.put(function), required_paths],
            **_build_actor_options(pool, actor_count),
        }
        return dataset.map_batches(_MapActor, batch_size=1, batch_format="pyarrow", **arguments)

    try:
        with contextlib.closing(_DatasetReader(build_dataset)) as reader:
            for table in reader.iter_tables():
                if table is not None and _ERROR_COLUMN in table.column_names:
                    raise FishrayError(table[_ERROR_COLUMN][0].as_py())
                yield table
    except ExecutionTimeoutError as error:
        raise FishrayError(
            f"no actor finished a task within {timeout_s:g} s (cluster.patience_s). Each actor needs "
            f"{pool.cpus:g} CPUs and {pool.gpus:g} GPUs; check that the cluster has them available"
        ) from error


def map_on_actors[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    pool: ActorPoolConfig,
    required_paths: Sequence[Location] = (),
    timeout_s: float = -1,
) -> Generator[Result]:
    """Like `stream_through_actors`, for Python objects."""
    rows = list(map(_pickle_values, itertools.batched(items, pool.items_per_task)))
    transform = functools.partial(_map_pickled, function)
    with contextlib.closing(stream_through_actors(transform, rows, pool, None, required_paths, timeout_s)) as tables:
        for table in filter(None, tables):
            yield from _unpickle_values(table)


def _pickle_values(values: Sequence[object]) -> pa.Table:
    return pa.table({"values": [cloudpickle.dumps(values)]})


def _unpickle_values(table: pa.Table) -> list[Any]:
    return [value for content in table["values"].to_pylist() for value in pickle.loads(content)]


def _map_pickled(function: Callable[[Any], Any], table: pa.Table) -> pa.Table:
    return _pickle_values(list(map(function, _unpickle_values(table))))


class _DatasetReader:
    """Executes a dataset in another thread, so that no signal handler runs inside Ray's code.

    Ray converts or discards some exceptions, and leaves the actors running if one precedes the first result.
    """

    def __init__(self, build_dataset: Callable[[], ray.data.Dataset]) -> None:
        self._thread = ThreadPoolExecutor(1, "fishray-dataset")
        self._batches = self._iter_batches(build_dataset)
        self._ray_executor: Any = None

    def iter_tables(self) -> Iterator[pa.Table | None]:
        while True:
            future = self._thread.submit(next, self._batches, None)
            for poll_count in itertools.count(1):
                # A signal that another thread receives does not interrupt a blocking wait.
                if wait([future], _POLL_INTERVAL_S).done:
                    break
                if poll_count % round(_HEARTBEAT_S / _POLL_INTERVAL_S) == 0:
                    yield None
            if (table := future.result()) is None:
                return
            yield table

    def close(self) -> None:
        """Kill the actors, and wait until the thread has left Ray's code, after which `ray.shutdown` is safe."""
        closed = self._thread.submit(self._batches.close)
        while wait([closed], _POLL_INTERVAL_S / 5).not_done:
            if self._ray_executor:
                self._ray_executor.shutdown(force=True)  # has no effect until the execution has started
        self._thread.shutdown()

    def _iter_batches(self, build_dataset: Callable[[], ray.data.Dataset]) -> Generator[pa.Table]:
        dataset = build_dataset()
        # Ray Data has no public way to cancel an execution that has not produced a batch.
        self._ray_executor = ray_executor = dataset._create_executor()
        dataset._create_executor = lambda: ray_executor
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


def _run_source(table: pa.Table, source: list[ray.ObjectRef], required_paths: Sequence[Location]) -> Iterator[pa.Table]:
    try:
        yield from _fetch_function(source[0], tuple(required_paths))(table)
    except (FishrayError, OSError) as error:
        yield pa.table({_ERROR_COLUMN: [str(error)]})


@functools.lru_cache(maxsize=1)
def _fetch_function(function: ray.ObjectRef, required_paths: tuple[Location, ...]) -> Callable[[pa.Table], Any]:
    for path in required_paths:
        if not path.exists():
            raise FishrayError(f"{path}: the node {socket.gethostname()} cannot access it; use S3 or a shared disk")
    return ray.get(function)


class _MapActor:
    def __init__(self, function: ray.ObjectRef, required_paths: Sequence[Location]) -> None:
        # Skip Ray's C++ destructors: they can deadlock after the node stops monitoring, which leaks the process.
        atexit.register(os._exit, 0)
        self._arguments = function, tuple(required_paths)

    def __call__(self, table: pa.Table) -> pa.Table:
        try:
            return table if _ERROR_COLUMN in table.column_names else _fetch_function(*self._arguments)(table)
        except (FishrayError, OSError) as error:
            return pa.table({_ERROR_COLUMN: [str(error)]})


def _build_actor_options(pool: ActorPoolConfig, actor_count: int) -> dict[str, Any]:
    """The pool starts at its full size, and releases actors, and so their nodes, as the work runs out."""
    sizes = {"min_size": 1, "max_size": actor_count, "initial_size": actor_count}
    # A second task queued at each actor hides Ray's dispatch latency.
    strategy = ray.data.ActorPoolStrategy(**sizes, max_tasks_in_flight_per_actor=2)
    selector = {"ray.io/node-id": f"!in({','.join(pool.excluded_node_ids)})"} if pool.excluded_node_ids else None
    return {"compute": strategy, "num_cpus": pool.cpus, "num_gpus": pool.gpus or None, "label_selector": selector}
