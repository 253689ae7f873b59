"""The HTML page of `fishray compare`."""

from typing import TYPE_CHECKING, NamedTuple

from fishray.analysis.count_changes import CountChange
from fishray.analysis.report_data import DeploymentData, Row, format_class_name
from fishray.analysis.report_evidence import (
    DECODE_THREAD_COUNT,
    EvidenceFrame,
    ImageBudget,
    list_evidence_counts,
    read_evidence_frames,
)
from fishray.html.templating import render_page
from fishray.progress import Progress
from fishray.results.store import Results
from fishray.storage.files import map_in_threads

if TYPE_CHECKING:
    from fishray.analysis.compare import Comparison

_MAX_TABLE_ROWS = 2000


class ComparedDirectory(NamedTuple):
    results: Results
    deployments: dict[str, DeploymentData]


class FramePair(NamedTuple):
    """A frame is None if that side has no MaxN above 0, or if its counts are out of date."""

    change: CountChange
    old: EvidenceFrame | None
    new: EvidenceFrame | None


def render_comparison(
    comparison: "Comparison", old: ComparedDirectory, new: ComparedDirectory, max_images: int, progress: Progress
) -> str:
    changes = [change for change in comparison.changes if "max_n" in change.columns and any(change.get_values("max_n"))]
    selected = changes[: max_images // 2]
    old_frames = _read_frames(old, [change.old for change in selected], "Reading the old frames", progress)
    new_frames = _read_frames(new, [change.new for change in selected], "Reading the new frames", progress)
    keys = ((change, (change.deployment, change.class_name)) for change in selected)
    return render_page(
        "comparison.html",
        comparison=comparison,
        rows=comparison.changes[:_MAX_TABLE_ROWS],
        pairs=[FramePair(change, old_frames.get(key), new_frames.get(key)) for change, key in keys],
        omitted_pair_count=len(changes) - len(selected),
        format_class_name=format_class_name,
    )


def _read_frames(
    directory: ComparedDirectory, rows: list[Row | None], activity: str, progress: Progress
) -> dict[tuple[str, str | None], EvidenceFrame]:
    """Return the evidence of `rows` by deployment and class."""
    eligible = [row for row in rows if row and row in list_evidence_counts(directory.deployments[row["deployment"]])]
    budget = ImageBudget.from_rows(eligible, page_image_count=2 * len(rows))
    frames: dict[tuple[str, str | None], EvidenceFrame] = {}

    def read_deployment_frames(name: str) -> list[EvidenceFrame]:
        return read_evidence_frames(directory.results, directory.deployments[name], budget)

    for done_count, evidence in enumerate(map_in_threads(read_deployment_frames, budget.rows, DECODE_THREAD_COUNT), 1):
        frames |= {(frame.count["deployment"], frame.count["class_name"]): frame for frame in evidence}
        progress(activity, "deployments", done_count, len(budget.rows))
    return frames
