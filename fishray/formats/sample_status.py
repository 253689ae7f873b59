"""The `successful_count` and `successful_length` columns of GlobalArchive's metadata."""

from collections.abc import Mapping
from typing import Any

from fishray.formats.tabular.cells import parse_boolean


def read_success_flag(values: Mapping[str, Any], column: str) -> bool | None:
    """Return None if `values[column]` is missing, or is neither yes nor no."""
    try:
        return parse_boolean(str(values.get(column)))
    except ValueError:
        return None
