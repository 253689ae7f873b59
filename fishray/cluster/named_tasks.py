"""Runs independent tasks by name, so that one with bad input blocks no other."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fishray.cluster.executor import Executor
from fishray.errors import DamagedFileError, FishrayError


class TaskResult(NamedTuple):
    name: str
    value: Any
    error: str | None = None


def run_named_tasks(
    executor: Executor, tasks: Mapping[str, Callable[[], Any]], estimated_s: float
) -> Iterator[TaskResult]:
    return executor.map(_run_task, list(tasks.items()), estimated_s)


def _run_task(task: tuple[str, Callable[[], Any]]) -> TaskResult:
    name, function = task
    try:
        return TaskResult(name, function())
    except DamagedFileError as error:
        return TaskResult(name, None, str(error))
    except (FishrayError, OSError):
        raise  # The cause is in the settings or the storage, so every other task would fail too.
    except Exception as error:
        return TaskResult(name, None, f"{type(error).__name__}: {error}")
