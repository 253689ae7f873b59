"""The report's charts of abundance over time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup
from numpy.typing import NDArray

from fishray.analysis.report_data import DeploymentData, format_class_name
from fishray.html.charts import SERIES_COLOUR_COUNT, Series, draw_line_chart, draw_scatter_chart, draw_sparkline
from fishray.results.readers import VideoTimeline, read_covered_frames
from fishray.results.store import Results
from fishray.schemas import SCHEMAS

_BIN_COLUMNS = ["class_name", "start_s", "mean_count"]
_MAX_POINTS = 120
_MIN_BINS = 20  # a deployment with fewer time bins is plotted from `frame_counts`


@dataclass(frozen=True)
class AbundanceCharts:
    chart: Markup
    sparkline: Markup
    bins: pa.Table  # the deployment's `time_bins` rows, for the classes of the overview chart


def draw_abundance_charts(
    results: Results, deployment: DeploymentData, overview_classes: list[str | None]
) -> AbundanceCharts | None:
    if not deployment.is_analysed or not results.get_file("time_bins", deployment.name).has_file():
        return None
    bins = results.read_table("time_bins", deployment.name)
    overview_bins = _filter_classes(bins, overview_classes).select(_BIN_COLUMNS)
    names = [row["class_name"] for row in deployment.nonzero_counts[:SERIES_COLOUR_COUNT]]
    if not names or not len(bins):
        return AbundanceCharts(Markup(), Markup(), overview_bins)
    span_s, bin_s = pc.max(bins["end_s"]).as_py(), bins["end_s"][0].as_py() - bins["start_s"][0].as_py()
    has_only_peaks = deployment.nonzero_counts[0]["mean_count"] is None  # EventMeasure labels only peak frames
    if span_s < _MIN_BINS * bin_s and not has_only_peaks:
        series = list(_iter_frame_series(results, deployment, names, span_s))
    else:
        series = list(_iter_bin_series(bins, names, span_s, bin_s))
    draw = draw_scatter_chart if has_only_peaks else draw_line_chart
    chart = draw(series, _format_time_label(span_s), "Maximum count", from_zero=True)
    return AbundanceCharts(chart, Markup() if has_only_peaks else draw_sparkline(series[0]), overview_bins)


def draw_mean_count_chart(tables: Iterable[pa.Table], names: list[str | None]) -> Markup:
    """Plot MeanCount by bin, averaged over deployments, for the bins in which at least half of them have video."""
    rows = pa.concat_tables([SCHEMAS["time_bins"].empty_table().select(_BIN_COLUMNS), *tables])
    means = rows.group_by(["class_name", "start_s"]).aggregate([("mean_count", "mean"), ("mean_count", "count")])
    min_count = max(1, (pc.max(means["mean_count_count"]).as_py() or 0) / 2)
    means = means.filter(pc.field("mean_count_count") >= min_count).sort_by("start_s")
    starts_s = np.unique(means["start_s"].to_numpy())
    if len(starts_s) < 3:
        return Markup()
    axis, series = _TimeAxis(starts_s[-1], np.diff(starts_s).min()), []
    for name in names:
        rows = _filter_classes(means, [name])
        series.append(axis.resample_mean(name, rows["start_s"].to_numpy(), rows["mean_count_mean"].to_numpy()))
    return draw_line_chart(series, _format_time_label(starts_s[-1]), "MeanCount", from_zero=True)


@dataclass(frozen=True)
class _TimeAxis:
    span_s: float
    step_s: float  # interval of the data; each chart point aggregates an integer number of steps

    def resample_max(self, name: str | None, times_s: NDArray, values: NDArray) -> Series:
        maxima = np.full(self._point_count, np.nan)
        np.fmax.at(maxima, self._to_point_indices(times_s), values)
        return self._make_series(name, [None if math.isnan(value) else int(value) for value in maxima])

    def resample_mean(self, name: str | None, times_s: NDArray, values: NDArray) -> Series:
        indices = self._to_point_indices(times_s)
        totals, sizes = (np.bincount(indices, weights, self._point_count) for weights in (values, None))
        means = [total / size if size else None for total, size in zip(totals, sizes, strict=True)]
        return self._make_series(name, means)

    @property
    def _width_s(self) -> float:
        return self.step_s * max(1, math.ceil(self.span_s / self.step_s / _MAX_POINTS))

    @property
    def _point_count(self) -> int:
        return int(self.span_s / self._width_s + 1e-6) + 1

    def _to_point_indices(self, times_s: NDArray) -> NDArray[np.int64]:
        # Window times are rounded to microseconds, which can put a frame just before its own point.
        return np.clip((times_s + 1e-6) / self._width_s, 0, self._point_count - 1).astype(np.int64)

    def _make_series(self, name: str | None, values: list) -> Series:
        times = np.arange(self._point_count) * self._width_s / _choose_time_unit(self.span_s)[1]
        return Series(format_class_name(name), times.tolist(), values)


def _iter_bin_series(bins: pa.Table, names: list[str | None], span_s: float, bin_s: float) -> Iterator[Series]:
    for name in names:
        rows = _filter_classes(bins, [name])
        yield _TimeAxis(span_s, bin_s).resample_max(name, rows["start_s"].to_numpy(), rows["max_n"].to_numpy())


def _iter_frame_series(
    results: Results, deployment: DeploymentData, names: list[str | None], span_s: float
) -> Iterator[Series]:
    analysed_s = np.unique(np.concatenate([np.empty(0), *_iter_analysed_times(results, deployment)]))
    analysed_s = analysed_s[(analysed_s > -1e-6) & (analysed_s < span_s)]
    axis = _TimeAxis(span_s, float(np.percentile(np.diff(analysed_s), 90)) if len(analysed_s) > 1 else span_s)
    counts = results.read_table("frame_counts", deployment.name, ["class_name", "window_time_s", "count"])
    for name in names:
        rows = _filter_classes(counts, [name])
        times_s, values = np.r_[analysed_s, rows["window_time_s"].to_numpy()], rows["count"].to_numpy()
        yield axis.resample_max(name, times_s, np.r_[np.zeros(len(analysed_s)), values])


def _iter_analysed_times(results: Results, deployment: DeploymentData) -> Iterator[NDArray]:
    counted = (row for row in deployment.sequences if row["counted"])
    starts_s = {row["sequence_id"]: row["offset_s"] - row["window_start_s"] for row in counted}
    for video in deployment.videos:
        if deployment.source == "labels" or (video.has_detections and video.frames_analysed):
            times_s = VideoTimeline(results, video).get_times_s(read_covered_frames(results, deployment.source, video))
            yield starts_s[video.sequence_id] + video.offset_s + times_s


def _filter_classes(rows: pa.Table, names: list[str | None]) -> pa.Table:
    return rows.filter(pc.is_in(rows["class_name"], pa.array(names, pa.string())))


def _format_time_label(span_s: float) -> str:
    return f"{_choose_time_unit(span_s)[0]} into the deployment"


def _choose_time_unit(span_s: float) -> tuple[str, int]:
    return ("Seconds", 1) if span_s < 180 else ("Minutes", 60) if span_s < 4 * 3600 else ("Hours", 3600)
