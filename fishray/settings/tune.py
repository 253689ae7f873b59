"""The settings of `fishray tune`: search algorithm, budget, search space, objective and holdout."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Metrics = Mapping[str, float]

PAPER_OBJECTIVE = {"HOTA": 0.6, "IDF1": 0.4}  # the dolphin paper's equation 1

SCORE_METRICS = ("HOTA", "DetA", "AssA", "LocA", "MOTA", "IDF1")
ERROR_METRICS = ("IDSW", "Frag", "identities", "track_count_mae", "track_count_bias", "max_n_mae", "max_n_bias")

Search = Literal["ga", "pbt", "grid", "random", "tpe"]
Value = bool | int | float | str
MAX_CANDIDATES = 100_000

_STRICT = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def compute_fitness(weights: Mapping[str, float], metrics: Metrics) -> float:
    """Return the weighted sum of scores minus absolute errors, so that a bias of either sign is penalized."""
    values = {name: metrics[name] if name in SCORE_METRICS else -abs(metrics[name]) for name in weights}
    return sum(weight * values[name] for name, weight in weights.items())


def check_objective(weights: Mapping[str, float]) -> None:
    for name, weight in weights.items():
        if name not in SCORE_METRICS + ERROR_METRICS:
            raise ValueError(f"'{name}' is not one of the metrics {', '.join(SCORE_METRICS + ERROR_METRICS)}")
        if weight < 0:
            raise ValueError(f"the weight of {name} must not be negative; error metrics are already subtracted")
    if not any(weights.values()):
        raise ValueError("at least one metric needs a weight above 0")


def describe_objective(weights: Mapping[str, float]) -> str:
    terms = (f"{'+' if name in SCORE_METRICS else '−'} {weight:g} {name}" for name, weight in weights.items() if weight)
    return " ".join(terms).removeprefix("+ ")


class ParameterDomain(BaseModel):
    """The values that one setting may take: a range, or a list."""

    model_config = _STRICT

    low: float | None = Field(default=None, description="Lower bound of the range.")
    high: float | None = Field(default=None, description="Upper bound of the range.")
    log: bool = Field(default=False, description="Search the range on a logarithmic scale.")
    grid: tuple[Value, ...] | None = Field(
        default=None, description="Values for grid search; unset is three values, and [] is the tracker's value."
    )
    values: tuple[Value, ...] | None = Field(default=None, min_length=1, description="A list instead of a range.")

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        if isinstance(value, str) and ".." in value:
            return dict(zip(("low", "high"), value.split("..", 1), strict=True))
        if isinstance(value, Value):
            return {"values": _split_commas(value) if isinstance(value, str) else [value]}
        return {"values": value} if isinstance(value, list | tuple) else value

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if self.values is not None and self.low is None and self.high is None and not self.log:
            return self
        if self.values is not None or self.low is None or self.high is None:
            raise ValueError("give either low and high, or a list of values")
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and self.low <= 0:
            raise ValueError("a logarithmic range must start above 0")
        return self


class TuneSettings(BaseModel):
    """`fishray tune` starts from `tracker`. The sizes and rates are the dolphin paper's (6.2)."""

    model_config = _STRICT

    search: Search | None = Field(default=None, description="ga, pbt, grid, random or tpe; unset chooses by tracker.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the split and the search.")
    population: int = Field(default=100, ge=2, description="Candidates in a generation.")
    generations: int = Field(default=10, ge=1, description="Generations; `ga` scores its grid before them.")
    space: dict[str, ParameterDomain | None] | None = Field(
        default=None, description="A range or a list for each setting to search; unset is the preset's space."
    )
    extend_space: bool = Field(
        default=False, description="Merge `space` into the preset's instead of replacing it; null removes a setting."
    )
    objective: dict[str, float] = Field(
        default=PAPER_OBJECTIVE, description="A weight for each metric. Scores are added, and errors subtracted."
    )
    holdout: tuple[str, ...] = Field(
        default=(), description="Sequences to hold out, as names, prefixes or patterns; [] selects them at random."
    )
    holdout_share: float = Field(
        default=0.3, gt=0, lt=1, description="Fraction of the groups, or of a single sequence's labels, to hold out."
    )
    groups: tuple[str, ...] = Field(
        default=(), description="Patterns of sequences to keep on one side of the split, such as views of one scene."
    )
    rules: Literal["plain", "mot17"] = Field(default="plain", description="As in `fishray evaluate --rules`.")
    class_name: str | None = Field(default=None, description="Score only this class.")
    workers: int | None = Field(default=None, ge=1, description="Actors that score candidates; unset is one per core.")
    crossover_probability: float = Field(default=0.4, ge=0, le=1, description="`ga`: probability of a blend crossover.")
    blend_alpha: float = Field(default=0.4, ge=0, le=1, description="`ga`: how far a blend extends beyond the parents.")
    mutation_probability: float = Field(default=0.2, ge=0, le=1, description="`ga`: mutation probability per setting.")
    mutation_sigma: float = Field(default=0.1, gt=0, le=1, description="`ga`: mutation sigma, relative to the range.")
    tournament_size: int = Field(default=3, ge=1, le=100, description="`ga`: candidates per selection tournament.")
    hall_of_fame: int = Field(default=8, ge=0, description="`ga`: best candidates added to every generation.")
    pbt_members: int = Field(default=8, ge=2, le=256, description="`pbt`: members among which a generation is divided.")
    tpe_batch: int = Field(default=10, ge=1, description="`tpe`: candidates proposed between model updates.")

    @field_validator("holdout", "groups", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return _split_commas(value) if isinstance(value, str) else value or ()

    @field_validator("space", mode="before")
    @classmethod
    def _strip_key_prefixes(cls, value: Any) -> Any:
        """`--set tune.space.linker.max_gap_s=…` passes its full dotted key as the name."""
        if not isinstance(value, dict):
            return value
        return {str(name).removeprefix("tune.space.").removeprefix("tracker."): span for name, span in value.items()}

    @field_validator("objective", mode="before")
    @classmethod
    def _split_weights(cls, value: Any) -> Any:
        """Parse text such as `HOTA=1,track_count_mae=2`. The default weight is 1."""
        if not isinstance(value, str):
            return value
        return {name.strip(): weight or 1 for name, _, weight in (term.partition("=") for term in _split_commas(value))}

    @field_validator("objective")
    @classmethod
    def _check_objective(cls, weights: dict[str, float]) -> dict[str, float]:
        check_objective(weights)
        return weights

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.population * self.generations > MAX_CANDIDATES:
            raise ValueError(f"population × generations may be at most {MAX_CANDIDATES:,}")
        return self


def _split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
