"""Runs functions in this process or on Ray actors. Ray starts lazily, so small jobs skip its start-up time."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fishray.cluster.resources import ActorPoolConfig, Node, plan_cpu_pool
from fishray.settings import ClusterSettings
from fishray.storage.files import map_in_threads
from fishray.storage.location import Location

if TYPE_CHECKING:
    from fishray.cluster.actor_pool import Source, Transform

_ACTOR_STARTUP_FRACTION = 0.5  # of `cluster.min_work_s`; the rest is Ray's own start-up
_THREAD_COUNT = 4
_TASK_S = 5


class Executor(contextlib.ExitStack):
    def __init__(self, settings: ClusterSettings, required_paths: Sequence[Location] = ()) -> None:
        """An actor that cannot access one of `required_paths` fails the job."""
        super().__init__()
        self._settings, self._required_paths = settings, required_paths
        self._is_connected, self._counters = False, dict[str, Any]()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The cluster's nodes. The first access connects to Ray."""
        from fishray.cluster.connection import connect_ray

        self.enter_context(connect_ray(self._settings.address))
        self._is_connected = True
        return self._list_nodes()

    @property
    def joins_cluster(self) -> bool:
        return bool(self._settings.address or os.environ.get("RAY_ADDRESS"))

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], estimated_s: float, threaded: bool = False
    ) -> Iterator[Result]:
        """Map on one CPU actor per core, or in this process if `estimated_s` is below the actors' start-up time.

        `threaded` uses a thread pool in this process, for functions that wait for I/O or release the GIL.
        """
        is_connected = self._is_connected
        if estimated_s < self._settings.min_work_s * (_ACTOR_STARTUP_FRACTION if is_connected else 1) or not items:
            return map_in_threads(function, items, _THREAD_COUNT) if threaded else map(function, items)
        if is_connected:  # The autoscaler may have started GPU nodes since, which must not get this work.
            self.nodes = self._list_nodes()
        pool = plan_cpu_pool(self.nodes, estimated_s)
        # Ray's overhead is about 10 ms per task, so group items, but leave at least 4 tasks per actor.
        task_count = max(round(estimated_s / _TASK_S), 4 * pool.actor_count)
        return self.map_on_pool(replace(pool, items_per_task=max(1, len(items) // task_count)), function, items)

    def map_on_pool[Item, Result](
        self, pool: ActorPoolConfig, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        if items and self.nodes:
            from fishray.cluster.actor_pool import map_on_actors

            results = map_on_actors(function, items, pool, self._required_paths, self._settings.patience_s)
            self.callback(results.close)  # A pool must stop before Ray does, even if the caller keeps the iterator.
            yield from results

    def stream_rows(
        self, pool: ActorPoolConfig, function: "Transform", rows: Sequence[pa.Table], source: "Source | None" = None
    ) -> Generator[pa.Table | None]:
        """See `stream_through_actors`."""
        if rows and self.nodes:
            from fishray.cluster.actor_pool import stream_through_actors

            yield from stream_through_actors(
                function, rows, pool, source, self._required_paths, self._settings.patience_s
            )

    def count_metric(self, name: str, increment: float, tags: dict[str, str]) -> None:
        """Add to one of Ray's counters. A private cluster exports none."""
        if self._is_connected and self.joins_cluster and increment:
            from ray.util.metrics import Counter

            if name not in self._counters:
                self._counters[name] = Counter(name, tag_keys=tuple(tags))
            self._counters[name].inc(increment, tags)

    def _list_nodes(self) -> list[Node]:
        from fishray.cluster.nodes import list_available_nodes

        return list_available_nodes(self._settings.node_groups)
