"""The HTML report of a search: comparison with the defaults, fitness by generation, and fitness by setting."""

import itertools
import json
import math
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from fishray.html.charts import Series, draw_bar_chart, draw_line_chart, draw_scatter_chart
from fishray.html.templating import render_page
from fishray.settings.tune import describe_objective
from fishray.tuning.output import TuningResult
from fishray.tuning.space import Dimension, RangeDimension
from fishray.tuning.trial_history import TrialHistory, TrialRecord, select_best_trials

_HALL_OF_FAME_SIZE = 8
_MAX_SCATTER_POINTS = 500  # per chart; limits the file size
_DECIMALS = {"fitness": 2, "HOTA": 2, "DetA": 2, "AssA": 2, "MOTA": 2, "IDF1": 2, "IDSW": 0, "Frag": 0}
_DECIMALS |= {"identities": 0, "track_count_mae": 2, "max_n_mae": 2}


class _SettingChart(NamedTuple):
    setting: str
    chart: Markup


def render_tuning_report(tuning: TuningResult, history: TrialHistory) -> str:
    ranked = select_best_trials(history.trials, len(history.trials))
    decimals = {name: count for name, count in _DECIMALS.items() if name in tuning.tuning.defaults}
    return render_page(
        "tuning.html",
        tuning=tuning,
        objective=describe_objective(tuning.objective),
        parts={"Held out": tuning.held_out, "Tuned on": tuning.tuning},
        decimals=decimals | {name: 2 for name in tuning.objective if name not in decimals},
        leader_metrics=("HOTA", "IDF1") if tuning.tuning.has_labels else ("track_count_mae", "max_n_mae"),
        distinct=len(ranked),
        leaders=ranked[:_HALL_OF_FAME_SIZE],
        generations=_plot_generations(history.trials, tuning.tuning.defaults["fitness"]),
        effects=[_plot_setting(index, dimension, ranked) for index, dimension in enumerate(history.space.dimensions)],
        as_written=json.dumps,
    )


def _plot_generations(trials: list[TrialRecord], default_fitness: float) -> Markup:
    groups = itertools.groupby(trials, lambda entry: entry.generation)
    fitness = {generation: [entry.fitness for entry in entries] for generation, entries in groups}
    lines = {
        "Best so far": list(itertools.accumulate(map(max, fitness.values()), max)),
        "Mean of the generation": [float(np.mean(values)) for values in fitness.values()],
        "Defaults": [default_fitness] * len(fitness),
    }
    return draw_line_chart([Series(name, list(fitness), ys) for name, ys in lines.items()], "Generation", "Fitness")


def _plot_setting(index: int, dimension: Dimension, ranked: list[TrialRecord]) -> _SettingChart:
    """Plot fitness against the dimension at `index`. `ranked` is sorted by descending fitness."""
    if isinstance(dimension, RangeDimension):
        trials_by_name = {"Candidates": ranked[1 :: math.ceil(len(ranked) / _MAX_SCATTER_POINTS)], "Winner": ranked[:1]}
        series = [
            _build_scatter_series(name, entries, index, dimension.log) for name, entries in trials_by_name.items()
        ]
        axis = f"log₁₀ of {dimension.name}" if dimension.log else dimension.name
        return _SettingChart(dimension.name, draw_scatter_chart(series, axis, "Fitness"))
    best = {entry.candidate[index]: entry.fitness for entry in reversed(ranked)}
    values = sorted(best)
    title = f"Best fitness for each value of {dimension.name}"
    chart = draw_bar_chart(list(map(json.dumps, values)), [best[value] for value in values], title, decimals=2)
    return _SettingChart(dimension.name, chart)


def _build_scatter_series(name: str, entries: list[TrialRecord], index: int, log: bool) -> Series:
    values = [float(entry.candidate[index]) for entry in entries]
    notes = [f"{value:g}: fitness {entry.fitness:.2f}" for value, entry in zip(values, entries, strict=True)]
    return Series(name, list(map(math.log10, values)) if log else values, [entry.fitness for entry in entries], notes)
