"""Count settings. A change to any of them invalidates only the counts."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from fishray.counting.observations import parse_line, parse_regions


class CountSettings(BaseModel):
    """[Counts](counts.md) has the definitions and the sheets' columns."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    deployments: str | None = Field(
        default=None,
        description="A CSV or xlsx sheet of deployments. Unset keeps the stored sheet; an empty string removes it.",
    )
    segments: str | None = Field(
        default=None, description="A sheet of survey segments, each a group. It is kept like `deployments`."
    )
    date_order: Literal["day-first", "month-first"] | None = Field(
        default=None, description="How to read a date such as 03/04/2026 in a sheet; unset rejects it."
    )
    source: Literal["auto", "tracks", "labels"] = Field(
        default="auto", description="`auto` counts tracks, and labels only for videos without detection results."
    )
    ignore_regions: str | None = Field(
        default=None, description="Rectangles `x1 y1 x2 y2; …` in which nothing is counted, where the sheet gives none."
    )
    line: str | None = Field(
        default=None,
        description="Count crossings of `vertical`, `horizontal` or `x1 y1 x2 y2`, where the sheet gives no line.",
    )
    bin_s: float = Field(default=60, ge=0.1, description="Length of a time bin.")
    group_silence_s: float = Field(
        default=120, gt=0, description="An encounter ends when no animal of its class is seen for longer than this."
    )
    group_min_track_s: float = Field(default=1, ge=0, description="Shorter tracks are excluded from groups.")
    group_min_score: float = Field(
        default=0.3, ge=0, le=1, description="Tracks with a lower mean score are excluded from groups."
    )
    gps_order: Literal["auto", "latitude-first", "longitude-first"] = Field(
        default="auto", description="The order within `GPS(…)` in DJI subtitles; `auto` infers it from the format."
    )

    @field_validator("ignore_regions")
    @classmethod
    def _check_regions(cls, text: str | None) -> str | None:
        parse_regions(text)
        return text or None

    @field_validator("line")
    @classmethod
    def _check_line(cls, text: str | None) -> str | None:
        parse_line(text)
        return text or None
