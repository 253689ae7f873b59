"""The report's data: rows of `videos`, `deployments`, `counts` and `groups`, grouped by deployment."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from fishray.corrections.review_status import combine_statuses
from fishray.deployments.resolve import sequence_sort_key
from fishray.results.columns import collect_class_names
from fishray.results.database import select_deployment_videos
from fishray.results.store import Results
from fishray.results.videos import Video, by_sequence, describe_missing_chapters

Row = dict[str, Any]


@dataclass
class DeploymentData:
    name: str
    sequences: list[Row] = field(default_factory=list)  # its rows of `deployments`
    counts: list[Row] = field(default_factory=list)
    groups: list[Row] = field(default_factory=list)
    total_counts: list[Row] = field(default_factory=list)  # one row if the directory has a class list
    videos: list[Video] = field(default_factory=list)  # of the counted camera only

    @property
    def nonzero_counts(self) -> list[Row]:
        """The rows of `counts` with MaxN > 0, in descending order of MaxN."""
        return sorted((row for row in self.counts if row["max_n"]), key=lambda row: -row["max_n"])

    @property
    def is_analysed(self) -> bool:
        return any(row["max_n"] is not None for row in self.counts)

    @property
    def effort_s(self) -> float:
        return max((row["effort_s"] or 0 for row in self.counts), default=0)

    @property
    def source(self) -> str:
        return self.counts[0]["source"] if self.counts else "tracks"

    @property
    def state(self) -> str:
        if not self.is_analysed:
            return "not analysed"
        if not all(row["counts_key"] for row in self.sequences):
            return "out of date"
        return "complete" if all(row["complete"] for row in self.counts) else "incomplete"

    @property
    def review_status(self) -> str:
        return combine_statuses(map(get_review_status, self.counts))

    def list_statuses(self) -> list[str]:
        """Return the words that the report's search accepts for the deployment, its review and its videos."""
        statuses = [self.state, *([self.review_status] if self.is_analysed else [])]
        statuses += (status for video in self.videos for status in (video.status, video.update_status) if status)
        statuses += ("missing" for row in self.sequences if row["sequence_id"] is None or row["missing_chapters"])
        return list(dict.fromkeys(statuses))

    def get_metadata(self, column: str) -> Any:
        return next((row[column] for row in self.sequences if row.get(column) is not None), None)


class CoverageGap(NamedTuple):
    """A video or deployment that was not fully analysed, or whose stored results could not be updated."""

    kind: str
    name: str
    cause: str


class ClassSummary(NamedTuple):
    name: str | None
    present_count: int
    unknown_count: int  # analysed deployments in which its MaxN is unknown
    analysed_count: int
    mean_max_n: float  # with 0 for unknown
    highest_max_n: int
    may_be_higher: bool = False  # unnamed tracks could raise a MaxN that is known
    is_unnamed: bool = False  # the tracks that have no species yet

    @classmethod
    def from_max_ns(cls, name: str | None, max_ns: list[int | None]) -> Self:
        known = [max_n for max_n in max_ns if max_n is not None]
        present_count, unknown_count = sum(map(bool, known)), len(max_ns) - len(known)
        return cls(name, present_count, unknown_count, len(max_ns), sum(known) / len(max_ns), max(known, default=0))


@dataclass(frozen=True)
class ReportData:
    videos: list[Video]
    deployments: list[DeploymentData]

    @classmethod
    def from_results(cls, results: Results, deployments: list[str]) -> Self:
        videos, by_name = select_deployment_videos(results, deployments), dict[str, DeploymentData]()
        sequences = by_sequence(videos)
        for row in results.read_rows("deployments"):
            if not deployments or row["deployment"] in deployments:
                deployment = by_name.setdefault(row["deployment"], DeploymentData(row["deployment"]))
                deployment.sequences.append(row)
                deployment.videos += sequences.get(row["sequence_id"], []) if row["counted"] else []
        for table in ("counts", "groups", "total_counts"):
            for row in filter(lambda row: row["deployment"] in by_name, results.read_rows(table)):
                getattr(by_name[row["deployment"]], table).append(row)
        return cls(videos, [by_name[name] for name in sorted(by_name, key=sequence_sort_key)])

    def iter_coverage_gaps(self) -> Iterator[CoverageGap]:
        for video in filter(lambda video: not video.is_intact, self.videos):
            yield CoverageGap(video.status, video.video_id, video.error or "It has not been processed yet.")
        for video in filter(lambda video: video.update_status, self.videos):
            cause = (video.update_error or "It awaits detection again").rstrip(".")
            yield CoverageGap(
                f"update {video.update_status}", video.video_id, f"{cause}. Its earlier results are shown."
            )
        for row in (row for deployment in self.deployments for row in deployment.sequences):
            if row["sequence_id"] is None:
                yield CoverageGap("missing", row["deployment"], "The sheet names a video that is not in the archive.")
            if row["missing_chapters"]:
                chapters = describe_missing_chapters(row["missing_chapters"], row["sequence_id"], self.videos)
                yield CoverageGap("missing", row["sequence_id"], f"There is no file for {chapters}.")

    def find_unnamed_class(self) -> list[str | None]:
        """Return the class of a single-class detector if tracks also have species, or else an empty list."""
        rows = (row for data in self.deployments if data.source == "tracks" for row in data.counts)
        detector_classes = collect_class_names(self.videos)
        has_species = any(row["class_name"] not in detector_classes for row in rows)
        return detector_classes if len(detector_classes) == 1 and has_species else []

    def summarise_classes(self) -> list[ClassSummary]:
        """Summarise the classes with any MaxN > 0 over all analysed deployments, by descending prevalence."""
        analysed, detector_classes = (
            [data for data in self.deployments if data.is_analysed],
            collect_class_names(self.videos),
        )
        tables = [{row["class_name"]: row for row in data.counts} for data in analysed]
        # A class without a row is one that review named elsewhere, or one of another model or source.
        has_no_unnamed = [
            data.source == "tracks" and not any(row["class_name"] in detector_classes for row in data.nonzero_counts)
            for data in analysed
        ]
        unnamed_class, summaries = self.find_unnamed_class(), []
        for name in dict.fromkeys(row["class_name"] for data in analysed for row in data.counts if row["max_n"]):
            max_ns = [
                rows[name]["max_n"] if name in rows else 0 if is_zero and name not in detector_classes else None
                for rows, is_zero in zip(tables, has_no_unnamed, strict=True)
            ]
            is_unnamed = name in unnamed_class
            may_be_higher = not is_unnamed and any(rows.get(name, {}).get("unnamed_track_count") for rows in tables)
            summary = ClassSummary.from_max_ns(name, max_ns)
            summaries.append(summary._replace(may_be_higher=may_be_higher, is_unnamed=is_unnamed))
        return sorted(summaries, key=lambda summary: (-summary.present_count, -summary.mean_max_n))

    def summarise_total(self) -> ClassSummary | None:
        """Summarise the MaxN of all animals together, which is not the sum over the classes."""
        max_ns = [row["max_n"] for data in self.deployments if data.is_analysed for row in data.total_counts]
        return ClassSummary.from_max_ns("All animals together", max_ns) if max_ns else None


def get_review_status(row: Row) -> str:
    """A `counts` row of release 0.2.0 or earlier has only `reviewed`."""
    by_flag = "confirmed" if row["source"] == "labels" else "partial" if row["reviewed"] else "unreviewed"
    return row.get("review_status") or by_flag


def format_class_name(name: str | None) -> str:
    return name or "unclassified"
