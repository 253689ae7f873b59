"""Resolves `--site` and `--date` to deployment names, so that a query opens only those deployments' files."""

import datetime
from collections.abc import Iterable

from fishray.errors import UsageError, format_name_list
from fishray.results.database import select_deployment_videos, to_name_list
from fishray.results.store import Results


def select_deployments(
    results: Results, deployments: Iterable[str], sites: Iterable[str], dates: Iterable[str]
) -> list[str]:
    """Return [] for all deployments. A filter that matches none raises, or it would look like a zero count."""
    names, site_names, date_texts = map(to_name_list, (deployments, sites, dates))
    if not site_names and not date_texts:
        return names
    ranges, rows = list(map(_parse_date_range, date_texts)), results.read_rows("deployments")
    stored_sites = sorted({row["site"] for row in rows} - {None})
    for site in sorted(set(site_names) - set(stored_sites)):
        raise UsageError(f"{results.root} has no site '{site}'; it has {format_name_list(stored_sites) or 'none'}")
    if names:
        select_deployment_videos(results, names)  # raises on an unknown name
    selected = {
        row["deployment"]
        for row in rows
        if (not names or row["deployment"] in names)
        and (not site_names or row["site"] in site_names)
        and (not ranges or (row["date"] and any(first <= row["date"] <= last for first, last in ranges)))
    }
    if not selected:
        filters = (" or ".join(map(str, values)) for values in (names, site_names, date_texts) if values)
        raise UsageError(f"{results.root}: no deployment matches {' and '.join(filters)}")
    return sorted(selected)


def _parse_date_range(text: str) -> tuple[str, str]:
    """Return inclusive ISO 8601 bounds, which compare correctly as text. Either end of a range may be omitted."""
    first, separator, last = str(text).partition("..")
    bounds = (
        (first or datetime.date.min.isoformat(), last or datetime.date.max.isoformat()) if separator else (first, first)
    )
    try:
        start, end = (datetime.date.fromisoformat(bound.strip()).isoformat() for bound in bounds)
    except ValueError:
        raise UsageError(f"--date must be YYYY-MM-DD or FROM..TO in that form, not '{text}'") from None
    return start, end
