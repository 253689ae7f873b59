"""The callback through which long-running commands report progress."""

from collections.abc import Callable

Progress = Callable[[str, str, int, int], None]  # activity, unit, done, total


def ignore_progress(activity: str, unit: str, done: int, total: int) -> None:
    pass
