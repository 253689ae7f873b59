"""Matches the rows of a campaign's Metadata table to its samples and periods."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fishray.formats.deployments import SheetRow, read_deployment_sheet, reject_conflicting_rows
from fishray.formats.tabular.reader import Row

_CAMERA_COLUMNS = {"camera", "counted", "offset_s"}  # may differ between the rows of one sample


class SampleKey(NamedTuple):
    opcode: str
    period: str | None = None  # None for all of the sample's periods

    def __str__(self) -> str:
        return self.opcode if self.period is None else f"{self.opcode}_{self.period}"


def read_metadata(
    path: str, date_order: str | None, period_names: Mapping[str, list[str]]
) -> tuple[dict[SampleKey, SheetRow], list[str]]:
    """Return the matched rows, and a warning for each row without an exact match. `period_names` is by OpCode."""
    # Keys are read from the raw cells, because `values` has the period '02' or '1.10' as a number.
    pairs = [(row, row.source) for row in read_deployment_sheet(path, date_order, has_windows=False) if row.source]
    keys = [SampleKey(opcode, name) for opcode, names in period_names.items() for name in (None, *filter(None, names))]
    name_counts = Counter(name for row, raw_row in pairs for name in _list_sample_names(row, raw_row))
    row_names = [_list_row_names(row, raw_row, name_counts, period_names) for row, raw_row in pairs]
    exact_keys = {f"{key.opcode}-{key.period}": key for key in keys if key.period}  # CheckEM's name for a transect
    exact_keys |= {str(key): key for key in sorted(keys, key=lambda key: key.period is None)}
    exact_matches = [next((exact_keys[name] for name in names if name in exact_keys), None) for names in row_names]
    remaining_keys = defaultdict(list)
    for key in set(keys).difference(exact_matches):
        remaining_keys[_normalize_name(str(key))].append(key)
    matched: dict[SampleKey, list[SheetRow]] = defaultdict(list)
    warnings = []
    for (row, raw_row), names, match in zip(pairs, row_names, exact_matches, strict=True):
        if match is None:
            candidates = next(filter(None, (remaining_keys.get(_normalize_name(name)) for name in names)), [])
            if len(candidates) != 1:
                cause = "several samples" if candidates else "no sample that has points or a period"
                warnings.append(f"{row.place} is not used: '{names[0]}' matches {cause}")
                continue
            match = candidates[0]
            warnings.append(f"{row.place}: '{names[0]}' is read as the sample '{match}'")
        matched[match].append(_drop_missing_values(row, raw_row))
    return {key: _merge_rows(rows) for key, rows in matched.items()}, warnings


def _list_sample_names(row: SheetRow, raw_row: Row) -> list[str]:
    return list(dict.fromkeys(filter(None, (raw_row.parse_cell("opcode", str), row.deployment))))


def _list_row_names(
    row: SheetRow, raw_row: Row, name_counts: Counter[str], period_names: Mapping[str, list[str]]
) -> list[str]:
    """Return the names that the row may match, the most specific first. Only a sample of transects needs the period."""
    names = _list_sample_names(row, raw_row)
    if not (period := raw_row.parse_cell("period", str)):
        return names
    single_period_names = [name for name in names if name_counts[name] == 1 and len(period_names.get(name, ())) < 2]
    return [f"{name}_{period}" for name in names] + single_period_names


def _normalize_name(name: str) -> tuple[str, ...]:
    """Ignore letter case, separators, and the leading zeros that a spreadsheet removes."""
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\W\d_]+", name.casefold()))


def _drop_missing_values(row: SheetRow, raw_row: Row) -> SheetRow:
    """Drop text cells such as NA, which R writes for a missing value."""
    columns = raw_row.sheet.column_indices
    markers = [raw_row.get_text(column) for column in columns if raw_row.parse_cell(column, str) is None]
    return replace(row, values={name: value for name, value in row.values.items() if value not in markers})


def _merge_rows(rows: list[SheetRow]) -> SheetRow:
    values = {name: value for row in reversed(rows) for name, value in row.values.items()}
    reject_conflicting_rows(rows, values.keys() - _CAMERA_COLUMNS)
    return replace(rows[0], values=values)
