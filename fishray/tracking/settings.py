"""The tracker's settings, and the published trackers as presets of them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_APPEARANCE_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("with_reid", "reid_min_iou", "reid_min_similarity", "reid_momentum"), True),
    "linker": {"appearance_weight"},
}


class LinkerSettings(BaseModel):
    """Settings of the whole-sequence linker."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_gap_s: float = Field(2.0, gt=0, le=60, description="Longest time an animal may go undetected.")
    link_bias: float = Field(
        0.0, ge=-10, le=10, description="Added to the log odds of every link: higher gives fewer identities."
    )
    min_box_score: float = Field(0.1, ge=0, le=1, description="Boxes that score less are never used.")
    min_track_score: float = Field(
        0.25, ge=0, le=1, description="Only boxes that score more can show that a track is an animal."
    )
    score_odds_ratio: float = Field(
        12.0,
        ge=1,
        le=1000,
        description="A gap is rarely bridged between tracklets whose mean scores differ by this odds ratio.",
    )
    min_motionless_score: float = Field(
        0.75,
        ge=0,
        le=1,
        description="A track that never moves is scenery if its mean score is lower; 0 turns this off.",
    )
    max_dive_s: float = Field(
        0.0, ge=0, le=3600, description="Join the surfacings of animals that dive for up to this long; 0 turns it off."
    )
    dive_link_bias: float = Field(
        0.0, ge=-10, le=10, description="Added to the log odds of every link across a dive: higher gives fewer animals."
    )
    appearance_weight: float = Field(
        1.0, ge=0, le=4, description="With `with_reid`, multiplies the log odds that appearance adds to a link."
    )


class TrackerSettings(BaseModel):
    """Settings of the online engine and of the linker after it. The defaults are the preset `linked`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    high_score: float = Field(default=0.25, ge=0, le=1, description="Boxes scoring this or more are matched first.")
    low_score: float = Field(
        default=0.15, ge=0, le=1, description="Boxes above this and below high_score only recover existing tracks."
    )
    new_track_score: float = Field(default=0.25, ge=0, le=1, description="The minimum score that starts a track.")
    fuse_score: bool = Field(default=True, description="A high box costs 1 − IoU × score instead of 1 − IoU.")
    match_cost_limit: float = Field(
        default=0.8, ge=0, le=1, description="Highest cost at which a confirmed track takes a high box."
    )
    confirm_cost_limit: float = Field(
        default=0.7, ge=0, le=1, description="Highest cost at which an unconfirmed track takes a high box."
    )
    confirm_steps: int = Field(
        default=2, ge=1, le=1000, description="Analysed frames in a row that a new track needs to be reported."
    )
    recovery_min_iou: float = Field(
        default=0.6, ge=0, le=1, description="SLR: the minimum IoU at which a low box recovers a track."
    )
    recover_lost_tracks: bool = Field(
        default=False, description="SLR: low boxes also recover tracks that were missed in the previous frame."
    )
    lost_lifetime_s: float = Field(default=1.0, ge=0, le=3600, description="How long a lost track is kept.")
    lost_lifetime_steps: int | None = Field(
        default=None, ge=0, le=1_000_000, description="The same in analysed frames; if set, it replaces the seconds."
    )
    duplicate_iou: float = Field(
        default=0.85, ge=0, le=1, description="Of a seen and a lost track that overlap more, the younger is dropped."
    )
    box_model: Literal["width-height", "aspect-height"] = Field(
        default="width-height", description="How the Kalman filter describes a box's size."
    )
    camera_motion: bool = Field(default=True, description="Move predictions with the camera, where that is known.")
    tdr_weight: float = Field(
        default=0.05, ge=0, le=1, description="TDR: the cost of a full reversal of direction; 0 turns TDR off."
    )
    tdr_cost_margin: float = Field(
        default=0.08, ge=0, le=1, description="TDR: pairs compete when they cost at most this more than the best."
    )
    tdr_min_sizes_per_step: float = Field(
        default=0.03, ge=0, le=10, description="TDR: the minimum speed, in √(box area) per analysed frame."
    )
    tdr_min_age_steps: int = Field(
        default=3, ge=0, le=1_000_000, description="TDR: the minimum age of a track, in analysed frames."
    )
    with_reid: bool = Field(default=False, description="Use the appearance that `detect.reid_model` has stored.")
    reid_min_iou: float = Field(
        default=0.5, ge=0, le=1, description="Without a linker: appearance counts if the IoU reaches this."
    )
    reid_min_similarity: float = Field(
        default=0.8, ge=0, le=1, description="Without a linker: appearance counts if (1 + cosine) / 2 reaches this."
    )
    reid_momentum: float = Field(
        default=0.9, ge=0, lt=1, description="Without a linker: the momentum of a track's mean embedding."
    )
    linker: LinkerSettings | None = Field(
        default=LinkerSettings(), description="Links tracklets over the whole sequence; null for online tracking."
    )

    @model_validator(mode="after")
    def _check_score_bands(self) -> Self:
        if self.low_score > self.high_score:
            raise ValueError(f"low_score ({self.low_score}) must not exceed high_score ({self.high_score})")
        return self

    def dump_effective_json(self) -> str:
        """Serialize the settings, without the appearance settings unless `with_reid` is set."""
        return self.model_dump_json(exclude=None if self.with_reid else _APPEARANCE_SETTINGS)


def get_algorithm_version(settings: TrackerSettings) -> str:
    """Return the version of the tracks that `settings` produce. Cached tracks are valid while it is unchanged.

    A change to the tracker's output needs a new value here, for exactly the settings that it affects.
    """
    return "0.2.0" if settings.linker is None and settings.lost_lifetime_steps is None else "0.3.0"


_SLR_TDR = TrackerSettings(linker=None)
_SLR = _SLR_TDR.model_copy(update={"tdr_weight": 0.0})
_BOTSORT = _SLR.model_copy(update={"low_score": 0.1, "recovery_min_iou": 0.5})
_BYTETRACK = _BOTSORT.model_copy(update={"box_model": "aspect-height", "camera_motion": False})
_SORT = _BYTETRACK.model_copy(
    update={
        "low_score": _BYTETRACK.high_score,
        "fuse_score": False,
        "match_cost_limit": 0.7,
        "confirm_steps": 3,
        "lost_lifetime_s": 0.0,
        "duplicate_iou": 1.0,
    }
)

DEFAULT_PRESET = "linked"
PRESETS: dict[str, TrackerSettings] = {
    "sort": _SORT,
    "bytetrack": _BYTETRACK,
    "botsort": _BOTSORT,
    "slr": _SLR,
    "slr-tdr": _SLR_TDR,
    DEFAULT_PRESET: TrackerSettings(),
}
