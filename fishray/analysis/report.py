"""`fishray report`: a self-contained HTML page that summarises a results directory."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib import metadata
from typing import NamedTuple

from markupsafe import Markup

from fishray.analysis.model_groups import ModelGroup, find_differing_keys, group_by_model
from fishray.analysis.report_charts import AbundanceCharts, draw_abundance_charts, draw_mean_count_chart
from fishray.analysis.report_data import DeploymentData, ReportData, format_class_name, get_review_status
from fishray.analysis.report_evidence import DECODE_THREAD_COUNT, EvidenceFrame, ImageBudget, read_evidence_frames
from fishray.auditing.api import read_audit
from fishray.errors import FishrayError
from fishray.html.charts import SERIES_COLOUR_COUNT, draw_bar_chart
from fishray.html.templating import render_page
from fishray.pipeline.open_results import open_results
from fishray.progress import Progress, ignore_progress
from fishray.results.database import to_name_list
from fishray.results.store import Results
from fishray.storage.files import map_in_threads, validate_output_file, write_chunks
from fishray.storage.location import Location, PathLike

_MAX_BARS = 10


class DeploymentSection(NamedTuple):
    deployment: DeploymentData
    abundance: AbundanceCharts | None
    evidence: list[EvidenceFrame]


def write_report(
    results: PathLike,
    out: PathLike | None = None,
    *,
    deployments: Iterable[str] = (),
    title: str = "Survey report",
    pictures: int = 2000,
    progress: Progress = ignore_progress,
) -> str:
    """Write the HTML report and return its path.

    Args:
        results: Results directory, local or on S3.
        out: Output file, which is overwritten; by default `RESULTS/report.html`.
        deployments: Deployments to include; by default all.
        title: Heading of the page.
        pictures: Maximum number of evidence frames. An unreadable video only omits its images.
        progress: Called after each deployment.

    Raises:
        FishrayError: `results` is not a results directory, a deployment does not exist, or `out` is not an HTML file.
    """
    store = open_results(results)
    file = Location.from_path(out) if out else store.root / "report.html"
    validate_output_file(file, (".html", ".htm"), replace=True)
    data = ReportData.from_results(store, to_name_list(deployments))
    write_chunks(file, [_render_report(store, data, title, max(0, pictures), progress).encode()])
    return file.url


def _render_report(results: Results, data: ReportData, title: str, max_images: int, progress: Progress) -> str:
    classes, budget = data.summarise_classes(), ImageBudget.from_deployments(data.deployments, max_images)
    chart_classes = [summary.name for summary in classes[:SERIES_COLOUR_COUNT]]

    def build_section(deployment: DeploymentData) -> DeploymentSection:
        charts = draw_abundance_charts(results, deployment, chart_classes)
        return DeploymentSection(deployment, charts, read_evidence_frames(results, deployment, budget))

    sections = []
    for section in map_in_threads(build_section, data.deployments, DECODE_THREAD_COUNT):
        sections.append(section)
        progress("Gathering evidence", "deployments", len(sections), len(data.deployments))
    bins = (section.abundance.bins for section in sections if section.abundance)
    groups = group_by_model(results, data.deployments)
    models = [group.model for group in groups] or [video.model for video in data.videos if video.model]
    unnamed_class = data.find_unnamed_class()
    detect_settings = [{"model": group.model} | group.settings for group in groups]
    return render_page(
        "report.html",
        heading=title,
        sections=sections,
        classes=classes,
        unnamed_class=unnamed_class,
        total=data.summarise_total(),
        review_statuses=Counter(deployment.review_status for deployment in data.deployments if deployment.is_analysed),
        get_review_status=get_review_status,
        **_read_audit_section(results, data),
        gaps=list(data.iter_coverage_gaps()),
        statuses=Counter(video.status for video in data.videos if video.status != "skipped"),
        states=Counter(deployment.state for deployment in data.deployments),
        mean_count_chart=draw_mean_count_chart(bins, chart_classes),
        max_n_chart=_draw_max_n_chart(data.deployments, show_classes=len(classes) > 1),
        omitted_image_count=budget.omitted_count,
        format_class_name=lambda name: format_class_name(name) + " (unnamed)" * (name in unnamed_class),
        models=sorted({model.rpartition("/")[2] for model in models}),
        model_groups=groups,
        model_labels=_label_deployments(groups),
        differing_keys=find_differing_keys([group.settings for group in groups if group.settings]),
        settings=results.read_settings("counts") | {"detect": detect_settings},
        version=metadata.version("fishray"),
        created_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )


def _read_audit_section(results: Results, data: ReportData) -> dict[str, object]:
    sites = {deployment.get_metadata("site") for deployment in data.deployments}
    try:
        audit = read_audit(results, "site" if len(sites) > 1 else None, {item.name for item in data.deployments})
    except FishrayError as error:  # A damaged sample must not cost the rest of the report.
        return {"audit": None, "audit_error": str(error)}
    return {"audit": audit, "audit_error": None}


def _label_deployments(groups: list[ModelGroup]) -> dict[str, list[str]]:
    """Return labels such as "model 2" by deployment name, or none if there is only one group."""
    labels: dict[str, list[str]] = {}
    for number, group in enumerate(groups if len(groups) > 1 else (), 1):
        for name in group.deployments:
            labels.setdefault(name, []).append(f"model {number}")
    return labels


def _draw_max_n_chart(deployments: list[DeploymentData], show_classes: bool) -> Markup:
    top_rows = ((data.nonzero_counts or data.counts)[0] for data in deployments if data.is_analysed)
    rows = sorted(top_rows, key=lambda row: -row["max_n"])[:_MAX_BARS]
    labels = [
        row["deployment"] + (f" ({format_class_name(row['class_name'])})" if show_classes and row["max_n"] else "")
        for row in rows
    ]
    return draw_bar_chart(labels, [row["max_n"] for row in rows], "Highest MaxN") if rows else Markup()
