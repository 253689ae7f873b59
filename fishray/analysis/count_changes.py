"""Finds the rows of `counts` that differ between two results for the same deployments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fishray.analysis.report_data import DeploymentData, Row

COMPARED_COLUMNS = ("max_n", "mean_count", "track_count", "crossings_forward", "crossings_backward")


@dataclass(frozen=True)
class CountChange:
    """One deployment and class. NULL differs from every number, including 0."""

    deployment: str
    class_name: str | None
    max_n_change: int | None  # new minus old; None if either is unknown
    columns: list[str]  # those of `COMPARED_COLUMNS` that differ
    old: Row | None  # the row of `counts`; None if the directory does not count this class
    new: Row | None
    notes: list[str]  # possible causes other than the settings

    def get_values(self, column: str) -> tuple[float | None, float | None]:
        return _get_value(self.old, column), _get_value(self.new, column)


def find_count_changes(pairs: Iterable[tuple[DeploymentData, DeploymentData]]) -> list[CountChange]:
    """Compare each `(old, new)` pair, and return the largest change first."""
    return sorted((change for pair in pairs for change in _iter_changes(*pair)), key=_get_sort_key, reverse=True)


def _iter_changes(old: DeploymentData, new: DeploymentData) -> Iterator[CountChange]:
    old_rows, new_rows = ({row["class_name"]: row for row in deployment.counts} for deployment in (old, new))
    for class_name in old_rows | new_rows:
        old_row, new_row = old_rows.get(class_name), new_rows.get(class_name)
        columns = [name for name in COMPARED_COLUMNS if _get_value(old_row, name) != _get_value(new_row, name)]
        if columns:
            notes = [*_iter_notes("old", old, old_row), *_iter_notes("new", new, new_row)]
            if old.is_analysed and new.is_analysed and round(old.effort_s) != round(new.effort_s):
                notes.append(f"effort: {old.effort_s:,.0f} s → {new.effort_s:,.0f} s")
            max_n_change = _subtract_values(old_row, new_row, "max_n")
            yield CountChange(new.name, class_name, max_n_change, columns, old_row, new_row, notes)


def _iter_notes(side: str, deployment: DeploymentData, row: Row | None) -> Iterator[str]:
    if deployment.state != "complete":
        yield f"{side}: {deployment.state}"
    if deployment.is_analysed and row is None:
        yield f"{side}: no such class"
    if row and row["reviewed"]:
        yield f"{side}: {'from labels' if row['source'] == 'labels' else 'reviewed'}"


def _get_value(row: Row | None, column: str) -> float | None:
    return row[column] if row else None


def _subtract_values(old: Row | None, new: Row | None, column: str) -> int | None:
    return new[column] - old[column] if old and new and None not in (old[column], new[column]) else None


def _get_sort_key(change: CountChange) -> tuple[float, ...]:
    """Rank known changes of MaxN first, then a positive MaxN whose counterpart is unknown, then the other columns."""
    unmatched_max_n = max(filter(None, change.get_values("max_n")), default=0) if change.max_n_change is None else 0
    max_n, *others = (abs(_subtract_values(change.old, change.new, column) or 0) for column in COMPARED_COLUMNS)
    return max_n, unmatched_max_n, *others
