"""MaxN per deployment and class, compared with imported EventMeasure labels or with a sheet of manual counts."""

import difflib
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fishray.classification.class_list import ClassEntry, ClassList
from fishray.counting.measures import measure_abundance
from fishray.counting.observations import ObservationArrays
from fishray.deployments.observations import DeploymentObservations
from fishray.deployments.resolve import Deployment
from fishray.errors import FishrayError, format_name_list
from fishray.evaluation.count_sheet import CountSheet, read_count_sheet
from fishray.evaluation.group_sizes import summarize_errors
from fishray.html.charts import draw_agreement_chart
from fishray.html.templating import render_page
from fishray.pipeline.count import CountPlan, compute_measures
from fishray.results.columns import collect_class_names
from fishray.results.labels import select_labelled_videos
from fishray.results.manifest import Manifest
from fishray.results.store import Results
from fishray.results.videos import read_videos
from fishray.schemas import ALL_ANIMALS
from fishray.storage.files import map_io, validate_output_file, write_chunks
from fishray.storage.location import Location, PathLike

_MAX_LISTED_ERRORS = 50

type MaxNByName = dict[str | None, int | None]  # The key None is all animals. A value of None is unknown.


@dataclass(frozen=True)
class ComparedMaxN:
    deployment: str
    class_name: str
    manual_max_n: int
    max_n: int
    video_id: str | None  # with `video_time_s`, the frame of `max_n`
    video_time_s: float | None

    @property
    def error(self) -> int:
        return self.max_n - self.manual_max_n


@dataclass(frozen=True)
class MaxNScores:
    source: str  # "EventMeasure labels", or the sheet's path
    pooled: dict[str, float]
    pooled_nonzero: dict[str, float]  # without the pairs in which both counts are 0
    classes: dict[str, dict[str, float]]  # by descending manual mean
    pairs: list[ComparedMaxN]
    page: str


def score_max_n(results: Results, sheet: PathLike | None, out: PathLike | None) -> tuple[MaxNScores, list[str]]:
    """Compare the counted tracks with `sheet`, or else with the labels. Write the page; return scores and warnings."""
    page = Location.from_path(out) if out else results.root / "evaluation.html"
    validate_output_file(page, (".html", ".htm"), replace=True)
    plan, warnings = CountPlan.from_results(results, "tracks"), list[str]()
    class_list = _build_class_list(plan)
    if sheet:
        source = os.fspath(sheet)
        rows = read_count_sheet(source, lambda name: bool(class_list.find_name(name)))
        manual = _match_sheet_counts(rows, plan.deployments, class_list, warnings)
    else:
        source, manual = "EventMeasure labels", _read_labelled_counts(results, class_list, warnings)
    class_names = _choose_classes(manual, class_list, collect_class_names(plan.videos), warnings)
    pairs = _compare_deployments(plan, manual, class_names, class_list, warnings)
    if not pairs:
        cause = f": {warnings[-1]}" if warnings else ""
        raise FishrayError(f"{results.root}: no deployment has both complete tracks and counts in {source}{cause}")
    by_class = {name: _summarize_pairs([pair for pair in pairs if pair.class_name == name]) for name in class_names}
    by_class = {name: metrics for name, metrics in by_class.items() if metrics["pairs"]}
    nonzero = [pair for pair in pairs if pair.max_n or pair.manual_max_n]
    classes = dict(sorted(by_class.items(), key=lambda item: -item[1]["manual_mean"]))
    scores = MaxNScores(source, _summarize_pairs(pairs), _summarize_pairs(nonzero), classes, pairs, page.url)
    write_chunks(page, [_render_scores(scores, warnings).encode()])
    return scores, warnings


def _build_class_list(plan: CountPlan) -> ClassList:
    """Add the detector's classes, and names from review that no class list has, to the directory's class list."""
    stored = ClassList.from_results(plan.results)
    counted = (row["class_name"] for row in plan.results.read_rows("counts") if row["source"] == "tracks")
    names = dict.fromkeys([*collect_class_names(plan.videos), *counted])
    return ClassList((*stored.entries, *(ClassEntry(name) for name in names if name and not stored.find_name(name))))


def _read_labelled_counts(results: Results, class_list: ClassList, warnings: list[str]) -> dict[str, MaxNByName]:
    plan, video_ids = (
        CountPlan.from_results(results, "labels"),
        {v.video_id for v in select_labelled_videos(results, read_videos(results), peaks_only=True)},
    )
    manual, incomplete = dict[str, MaxNByName](), []
    for deployment in (item for item in plan.deployments if video_ids & {video.video_id for video in item.videos}):
        observations = plan.create_task(deployment).read_observations(results)
        if not observations.complete:
            incomplete.append(deployment.name)
            continue
        names = {class_list.resolve_name(observations.class_names[i]) for i in np.unique(observations.arrays.class_ids)}
        manual[deployment.name] = {
            name: measure_abundance(_select_class(observations, name or ALL_ANIMALS, class_list)).max_n
            for name in names | {None}
        }
    warnings += _warn_about(incomplete, "deployment(s) are left out, because the labels do not cover their window")
    return manual


def _match_sheet_counts(
    sheet: CountSheet, deployments: list[Deployment], class_list: ClassList, warnings: list[str]
) -> dict[str, MaxNByName]:
    find_deployment, manual = _index_deployments(deployments), defaultdict[str, MaxNByName](dict)
    first_names, unmatched = dict[str, str](), dict[str, None]()
    for count in sheet.counts:
        if not (deployment := find_deployment(count.deployment)):
            unmatched[count.deployment] = None
            continue
        if (other := first_names.setdefault(deployment, count.deployment)).casefold() != count.deployment.casefold():
            raise FishrayError(
                f"{count.source_location}: '{count.deployment}' and '{other}' are both in the deployment "
                f"'{deployment}'; give one MaxN for the deployment"
            )
        counts, name = manual[deployment], class_list.resolve_name(count.class_name)
        known = [value for value in (counts.get(name), count.max_n) if value is not None]
        counts[name] = max(known, default=None)  # Taxa that are one class here may have peaked in different frames.
    names = [deployment.name for deployment in deployments]
    hints = [f"{name} (the nearest is {difflib.get_close_matches(name, names, 1, 0)[0]})" for name in [*unmatched][:5]]
    empty_cells = [count.source_location for count in sheet.counts if count.max_n is None]
    warnings += _warn_about(sheet.unused_headings, "column(s) are not classes of the results, and are left out")
    warnings += _warn_about(empty_cells, "empty count(s) are left out; write 0 where no animal was seen")
    warnings += _warn_about([*hints, *[*unmatched][5:]], "name(s) of the sheet match no deployment")
    return {name: counts for name, counts in manual.items() if set(counts.values()) != {None}}


def _index_deployments(deployments: list[Deployment]) -> Callable[[str], str | None]:
    """Return a lookup by name or, where that is unique, by a video's path or file name, in any letter case."""
    owners, names = defaultdict[str, set[str]](set), {deployment.name for deployment in deployments}
    for deployment in deployments:
        paths = [path for video in deployment.videos for path in (video.video_id, posixpath.basename(video.video_id))]
        for alias in (deployment.name, *paths, *(posixpath.splitext(path)[0] for path in paths)):
            owners[alias.casefold()].add(deployment.name)

    def find_deployment(text: str) -> str | None:
        matches = {text} & names or owners.get(text.replace("\\", "/").casefold(), set())
        return min(matches) if len(matches) == 1 else None

    return find_deployment


def _choose_classes(
    manual: dict[str, MaxNByName], class_list: ClassList, detector_classes: list[str | None], warnings: list[str]
) -> list[str]:
    """Return the classes that both sides know, or all animals if there is none."""
    taxa = sorted({name for counts in manual.values() for name in counts if name})
    shared = [name for name in taxa if name in class_list.names]
    if not shared:
        if taxa[1:]:
            warnings.append(
                f"none of the {len(taxa):,} manual taxa is a class of the results, so all animals are compared. The "
                "manual count is then the largest in one frame that was recorded, which may be too low; "
                "`fishray classify` gives tracks a species"
            )
        return [ALL_ANIMALS]
    generic = detector_classes if len(detector_classes) == 1 else []
    unused = [name for name in class_list.names if name not in shared and name not in generic]
    unmatched = [name for name in taxa if name not in shared]
    warnings += _warn_about(unmatched, "manual taxa are not classes of the results, and are left out")
    warnings += _warn_about(unused, "class(es) never occur in the manual counts, and are left out")
    return shared


def _compare_deployments(
    plan: CountPlan, manual: dict[str, MaxNByName], class_names: list[str], class_list: ClassList, warnings: list[str]
) -> list[ComparedMaxN]:
    tracked_ids = Manifest.from_results(plan.results).tracks_keys.keys()

    def read_tracks(deployment: Deployment) -> DeploymentObservations | None:
        is_tracked = all(item.sequence_id in tracked_ids for item in deployment.counted_sequences if item.chapters)
        return plan.create_task(deployment).read_observations(plan.results) if is_tracked else None

    deployments, pairs, incomplete, corrected = [item for item in plan.deployments if item.name in manual], [], [], []
    for deployment, observations in zip(deployments, map_io(read_tracks, deployments, plan.results.root), strict=True):
        if not observations or not observations.complete:
            incomplete.append(deployment.name)
            continue
        corrected += [deployment.name] * observations.reviewed
        counts = manual[deployment.name]
        largest = max((value for value in counts.values() if value is not None), default=None)
        for name in class_names:
            if (expected := largest if name == ALL_ANIMALS else counts.get(name, 0)) is not None:
                pairs.append(_compare_max_n(observations, name, class_list, expected))
    warnings += _warn_about(corrected, "deployment(s) include corrections from review, so the model alone may be worse")
    warnings += _warn_about(incomplete, "deployment(s) were not completely analysed, and are left out")
    return pairs


def _select_class(observations: DeploymentObservations, name: str, class_list: ClassList) -> ObservationArrays:
    class_ids = [i for i, other in enumerate(observations.class_names) if class_list.resolve_name(other) == name]
    arrays = observations.arrays
    return arrays if name == ALL_ANIMALS else arrays.select_rows(np.isin(arrays.class_ids, class_ids))


def _compare_max_n(
    observations: DeploymentObservations, name: str, class_list: ClassList, manual_max_n: int
) -> ComparedMaxN:
    row = compute_measures(observations, _select_class(observations, name, class_list))
    evidence = row.get("max_n_video_id"), row.get("max_n_video_time_s")
    return ComparedMaxN(observations.deployment.name, name, manual_max_n, row["max_n"], *evidence)


def _summarize_pairs(pairs: list[ComparedMaxN]) -> dict[str, float]:
    if not pairs:
        return {"pairs": 0}
    manual, model = np.array([(pair.manual_max_n, pair.max_n) for pair in pairs]).T
    means = {"pairs": len(pairs), "manual_mean": float(manual.mean()), "model_mean": float(model.mean())}
    return means | summarize_errors(model - manual)


def _warn_about(names: list[str], description: str) -> list[str]:
    return [f"{len(names):,} {description}: {format_name_list(names)}"] if names else []


def _render_scores(scores: MaxNScores, warnings: Iterable[str]) -> str:
    pairs = scores.pairs
    labels = [pair.deployment + (f" ({pair.class_name})" if len(scores.classes) > 1 else "") for pair in pairs]
    manual, model = [pair.manual_max_n for pair in pairs], [pair.max_n for pair in pairs]
    errors = sorted((pair for pair in pairs if pair.error), key=lambda pair: -abs(pair.error))
    return render_page(
        "evaluation.html",
        scores=scores,
        warnings=warnings,
        deployment_count=len({pair.deployment for pair in pairs}),
        chart=draw_agreement_chart(manual, model, labels, "Manual MaxN", "fishray's MaxN"),
        largest_errors=errors[:_MAX_LISTED_ERRORS],
        error_count=len(errors),
    )
