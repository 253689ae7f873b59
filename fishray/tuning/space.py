"""Search spaces: each preset's default domains, and the mapping between candidates and positions in the unit cube."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fishray.errors import UsageError, validate_model
from fishray.settings.tune import ParameterDomain, Search, TuneSettings, Value
from fishray.tracking.settings import DEFAULT_PRESET, PRESETS, TrackerSettings

_SIGNIFICANT_DIGITS = 4  # values are rounded so that they are readable and near-equal candidates reuse a score

type Dimension = RangeDimension | CategoricalDimension
Candidate = tuple[Value, ...]  # a value for each dimension
Positions = NDArray[np.float64]  # from 0 to 1; the last axis is the dimensions

_GRID_POSITIONS = (0.0, 0.5, 1.0)

# Dolphin paper, 6.2.1 and 6.2.2. Its match_thresh range ends at 0.8, below its own grid, so here it extends to 1.
_PAPER = {
    "high_score": ParameterDomain(low=0.2, high=0.8, grid=(0.25, 0.5, 0.75)),
    "low_score": ParameterDomain(low=0.1, high=0.5, grid=(0.1, 0.2)),
    "new_track_score": ParameterDomain(low=0.2, high=0.8, grid=(0.25, 0.5)),
    "lost_lifetime_steps": ParameterDomain(low=10, high=90, grid=(30, 60)),
    "match_cost_limit": ParameterDomain(low=0.1, high=1, grid=(0.8, 0.9)),
}
_SORT = {
    "high_score": _PAPER["high_score"],
    "new_track_score": _PAPER["new_track_score"],
    "fuse_score": ParameterDomain(values=(True, False)),
    "match_cost_limit": ParameterDomain(low=0.5, high=1, grid=(0.7, 0.8, 0.95)),
    "confirm_cost_limit": ParameterDomain(low=0.5, high=1, grid=()),
    "confirm_steps": ParameterDomain(low=1, high=5, grid=()),
    "lost_lifetime_s": ParameterDomain(low=0, high=5, grid=()),
}
_BYTETRACK = _SORT | {"low_score": ParameterDomain(low=0.1, high=0.5, grid=())}
_SLR = _BYTETRACK | {
    "recovery_min_iou": ParameterDomain(low=0.1, high=0.8, grid=()),
    "recover_lost_tracks": ParameterDomain(values=(True, False), grid=()),
}
_TDR = {
    "tdr_weight": ParameterDomain(low=0, high=0.3, grid=()),
    "tdr_cost_margin": ParameterDomain(low=0.02, high=0.3, grid=()),
    "tdr_min_sizes_per_step": ParameterDomain(low=0, high=0.2, grid=()),
    "tdr_min_age_steps": ParameterDomain(low=1, high=10, grid=()),
}
# The linker revises all but the most certain links, so few settings of the online tracker affect the result.
_LINKED = {
    "linker.max_gap_s": ParameterDomain(low=0.5, high=8, log=True, grid=(1, 2, 4)),
    "linker.link_bias": ParameterDomain(low=-3, high=4, grid=(-1, 0, 1, 2)),
    "linker.min_box_score": ParameterDomain(low=0.05, high=0.5, grid=()),
    "linker.min_track_score": ParameterDomain(low=0.1, high=0.7, grid=(0.25, 0.5)),
    "linker.score_odds_ratio": ParameterDomain(low=2, high=100, log=True, grid=()),
    "high_score": ParameterDomain(low=0.2, high=0.8, grid=()),
    "fuse_score": ParameterDomain(values=(True, False), grid=()),
    "match_cost_limit": ParameterDomain(low=0.5, high=1, grid=()),
    "recovery_min_iou": _SLR["recovery_min_iou"],
    "tdr_weight": _TDR["tdr_weight"],
}
_DIVES = {"linker.dive_link_bias": ParameterDomain(low=-4, high=4, grid=(-2, 0, 2))}
# A group gives one number, so a search for group counts has few settings, or it would overfit.
_MAX_DIVES_S = (0.0, 20.0, 45.0, 90.0, 180.0)
_GROUP_COUNTS = {
    "linker.max_gap_s": ParameterDomain(low=0.3, high=8, log=True, grid=(0.5, 2)),
    "linker.link_bias": ParameterDomain(low=-4, high=4, grid=()),
    "linker.min_track_score": _LINKED["linker.min_track_score"],
}
_REID = {
    "reid_min_iou": ParameterDomain(low=0, high=0.8, grid=()),
    "reid_min_similarity": ParameterDomain(low=0.5, high=1, grid=()),
}
_LINKED_REID = {"linker.appearance_weight": ParameterDomain(low=0, high=2, grid=())}

SPACES = {
    "sort": _SORT,
    "bytetrack": _BYTETRACK,
    "botsort": _PAPER,
    "slr": _SLR,
    "slr-tdr": _SLR | _TDR,
    DEFAULT_PRESET: _LINKED,
}
_DEFAULT_LINKED_SEARCH: Search = "tpe"  # the best in benchmarks/tuning_searches.py


@dataclass(frozen=True)
class RangeDimension:
    name: str
    low: float
    high: float
    log: bool = False
    is_integer: bool = False
    grid: tuple[Value, ...] = ()

    def decode_position(self, position: float) -> Value:
        low, high = self._apply_scale(self.low), self._apply_scale(self.high)
        scaled = low + min(max(position, 0.0), 1.0) * (high - low)
        value = math.exp(scaled) if self.log else scaled
        rounded = round(value) if self.is_integer else float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        clipped = min(max(rounded, self.low), self.high)
        return int(clipped) if self.is_integer else float(clipped)

    def encode_value(self, value: Value | None) -> float:
        """Return the position of `value`, clipped to [0, 1]. None maps to 0.5."""
        if value is None:
            return 0.5
        low, high = self._apply_scale(self.low), self._apply_scale(self.high)
        return (self._apply_scale(min(max(float(value), self.low), self.high)) - low) / (high - low)

    def has_value(self, value: Value) -> bool:
        return self.low <= float(value) <= self.high

    @property
    def min_value(self) -> float:
        return self.low

    def _apply_scale(self, value: float) -> float:
        return math.log(value) if self.log else value


@dataclass(frozen=True)
class CategoricalDimension:
    """A dimension whose values divide [0, 1] into equal intervals."""

    name: str
    values: tuple[Value, ...]
    grid: tuple[Value, ...] = ()

    def decode_position(self, position: float) -> Value:
        return self.values[min(max(int(position * len(self.values)), 0), len(self.values) - 1)]

    def encode_value(self, value: Value | None) -> float:
        return (self.values.index(value) + 0.5) / len(self.values) if value in self.values else 0.5

    def has_value(self, value: Value) -> bool:
        return value in self.values

    @property
    def min_value(self) -> float:
        return min(map(float, self.values))


@dataclass(frozen=True)
class SearchSpace:
    defaults: TrackerSettings  # supplies the settings that are not searched
    dimensions: tuple[Dimension, ...]

    @classmethod
    def from_domains(cls, defaults: TrackerSettings, domains: Mapping[str, ParameterDomain]) -> "SearchSpace":
        if not domains:
            raise UsageError("tune.space: there is no setting to search")
        if {"lost_lifetime_s", "lost_lifetime_steps"} <= domains.keys():
            raise UsageError("tune.space: lost_lifetime_steps replaces lost_lifetime_s, so search only one of them")
        _check_appearance(defaults, domains)
        return cls(defaults, tuple(_build_dimension(defaults, name, domain) for name, domain in domains.items()))

    @property
    def names(self) -> list[str]:
        return [dimension.name for dimension in self.dimensions]

    @property
    def is_categorical(self) -> NDArray[np.bool_]:
        return np.array([isinstance(dimension, CategoricalDimension) for dimension in self.dimensions])

    @property
    def grid_size(self) -> int:
        return math.prod(len(dimension.grid) for dimension in self.dimensions)

    def list_grid(self) -> list[Candidate]:
        return list(map(self._repair_candidate, itertools.product(*(dimension.grid for dimension in self.dimensions))))

    def sample_grid(self, count: int, rng: np.random.Generator) -> list[Candidate]:
        grids = [dimension.grid for dimension in self.dimensions]
        return [self._repair_candidate(grid[rng.integers(len(grid))] for grid in grids) for _ in range(count)]

    def sample_candidates(self, count: int, rng: np.random.Generator) -> list[Candidate]:
        return self.decode_positions(rng.random((count, len(self.dimensions))))

    def decode_positions(self, positions: Positions) -> list[Candidate]:
        rows = (zip(self.dimensions, row, strict=True) for row in positions.tolist())
        return [self._repair_candidate(dimension.decode_position(value) for dimension, value in row) for row in rows]

    def encode_candidates(self, candidates: Iterable[Iterable[Value | None]]) -> Positions:
        rows = [
            [dimension.encode_value(value) for dimension, value in zip(self.dimensions, candidate, strict=True)]
            for candidate in candidates
        ]
        return np.array(rows).reshape(-1, len(self.dimensions))

    def get_default_candidate(self) -> Candidate:
        """Return the candidate nearest to `defaults`."""
        values = [get_setting(self.defaults, name) for name in self.names]
        return self.decode_positions(self.encode_candidates([values]))[0]

    def build_tracker(self, candidate: Candidate) -> TrackerSettings:
        changes = dict(zip(self.names, candidate, strict=True))
        return _merge_settings(self.defaults, _clamp_low_score(self.defaults, changes))

    def _repair_candidate(self, values: Iterable[Value]) -> Candidate:
        """Clamp `low_score`, so that the candidate equals the settings that its tracker uses."""
        named = dict(zip(self.names, values, strict=True))
        return tuple(_clamp_low_score(self.defaults, named)[name] for name in named)


def get_setting(tracker: TrackerSettings, name: str) -> Any:
    section, _, key = name.rpartition(".")
    return getattr(getattr(tracker, section) if section else tracker, key)


def find_nearest_preset(tracker: TrackerSettings) -> str:
    """Return the preset that differs from `tracker` in the fewest settings, and has a linker only if it has one."""
    names = [name for name, preset in PRESETS.items() if (preset.linker is None) == (tracker.linker is None)]
    return min(names, key=lambda name: sum(value != getattr(tracker, key) for key, value in PRESETS[name]))


def choose_space(tracker: TrackerSettings, tune: TuneSettings, fits_group_counts: bool = False) -> SearchSpace:
    inherited = _get_default_domains(tracker, fits_group_counts) if tune.space is None or tune.extend_space else {}
    domains = {**inherited, **(tune.space or {})}
    return SearchSpace.from_domains(tracker, {name: domain for name, domain in domains.items() if domain is not None})


def choose_search(tracker: TrackerSettings, tune: TuneSettings) -> Search:
    return tune.search or ("ga" if tracker.linker is None else _DEFAULT_LINKED_SEARCH)


def _clamp_low_score(defaults: TrackerSettings, changes: dict[str, Any]) -> dict[str, Any]:
    """Limit `low_score` to `high_score`. If they are equal in `defaults` and it is not searched, keep them equal."""
    high = changes.get("high_score", defaults.high_score)
    low = changes.get("low_score", defaults.low_score if defaults.low_score < defaults.high_score else high)
    return changes | {"low_score": min(low, high)}


def _merge_settings(defaults: TrackerSettings, changes: Mapping[str, Any]) -> TrackerSettings:
    values = defaults.model_dump()
    if "lost_lifetime_s" in changes:
        values["lost_lifetime_steps"] = None  # it would take precedence over lost_lifetime_s
    for name, value in changes.items():
        section, key = (values["linker"], name.removeprefix("linker.")) if _is_linker_setting(name) else (values, name)
        section[key] = value
    return validate_model(TrackerSettings, values, "tune.space")


def _is_linker_setting(name: str) -> bool:
    return name.startswith("linker.")


def _check_appearance(defaults: TrackerSettings, names: Collection[str]) -> None:
    for name in (name for name in names if name.startswith(("reid_", "linker.appearance_"))):
        if not defaults.with_reid and "with_reid" not in names:
            raise UsageError(f"tune.space: {name} has no effect unless tracker.with_reid is set or searched")
        if defaults.linker and not _is_linker_setting(name):
            raise UsageError(f"tune.space: {name} has no effect with a linker; search linker.appearance_weight")


def _validate_values(defaults: TrackerSettings, name: str, values: Iterable[Value]) -> tuple[Any, ...]:
    """Return the distinct `values`, converted to the type of the setting `name`."""
    widest = defaults.model_copy(update={"low_score": 0.0, "high_score": 1.0})  # admits any single threshold
    return tuple(dict.fromkeys(get_setting(_merge_settings(widest, {name: value}), name) for value in values))


def _build_dimension(defaults: TrackerSettings, name: str, domain: ParameterDomain) -> Dimension:
    if _is_linker_setting(name) and defaults.linker is None:
        raise UsageError(f"tune.space: {name} needs a tracker with a linker, such as linked")
    values = _validate_values(defaults, name, domain.values or ())
    dimension = CategoricalDimension(name, values) if values else _build_range(defaults, name, domain)
    return replace(dimension, grid=_build_grid(defaults, dimension, domain))


def _build_range(defaults: TrackerSettings, name: str, domain: ParameterDomain) -> RangeDimension:
    low, high = _validate_values(defaults, name, (end for end in (domain.low, domain.high) if end is not None))
    if isinstance(low, bool):
        raise UsageError(f"tune.space: {name} is not a number; give a list such as [true, false]")
    return RangeDimension(name, low, high, domain.log, is_integer=isinstance(low, int))


def _build_grid(defaults: TrackerSettings, dimension: Dimension, domain: ParameterDomain) -> tuple[Value, ...]:
    if domain.grid is None and isinstance(dimension, CategoricalDimension):
        return dimension.values
    if not domain.grid:
        default = dimension.encode_value(get_setting(defaults, dimension.name))
        return tuple(
            dict.fromkeys(map(dimension.decode_position, _GRID_POSITIONS if domain.grid is None else [default]))
        )
    grid = _validate_values(defaults, dimension.name, domain.grid)
    if outside := [value for value in grid if not dimension.has_value(value)]:
        raise UsageError(f"tune.space: the grid value {outside[0]} of {dimension.name} lies outside its domain")
    return grid


def _get_default_domains(tracker: TrackerSettings, fits_group_counts: bool) -> dict[str, ParameterDomain]:
    if tracker.linker and fits_group_counts:
        max_dives_s = tuple(sorted({tracker.linker.max_dive_s, *_MAX_DIVES_S}))
        return {"linker.max_dive_s": ParameterDomain(values=max_dives_s)} | _DIVES | _GROUP_COUNTS
    dive_domains = _DIVES if tracker.linker and tracker.linker.max_dive_s else {}
    appearance_domains = _REID if tracker.linker is None else _LINKED_REID
    return SPACES[find_nearest_preset(tracker)] | dive_domains | (appearance_domains if tracker.with_reid else {})
