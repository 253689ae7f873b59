"""Request bodies of the review API. A step is an index into the sequence's analysed frames."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from fishray.formats.annotations import validate_corners

TrackId = Annotated[int, Field(ge=1, lt=10**9)]
TrackIds = Annotated[list[TrackId], Field(min_length=1)]
Step = Annotated[int, Field(ge=0, lt=2**31)]
ClassName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Corners = Annotated[tuple[float, float, float, float], AfterValidator(validate_corners)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class SetBoxAction(_StrictModel):
    """Set the box of `track` at `step`. If `track` is None, start a new track."""

    action: Literal["set_box"]
    step: Step
    box: Corners
    track: TrackId | None = None
    class_name: ClassName | None = None


class DeleteBoxAction(_StrictModel):
    action: Literal["delete_box"]
    track: TrackId
    step: Step


class InterpolateAction(_StrictModel):
    action: Literal["interpolate"]
    track: TrackId
    start: Step = 0
    stop: Step | None = None


class TrackStatusAction(_StrictModel):
    action: Literal["accept", "delete_tracks"]
    tracks: TrackIds


class SetClassAction(_StrictModel):
    action: Literal["set_class"]
    tracks: TrackIds
    class_name: ClassName


class SetIdAction(_StrictModel):
    """Give `tracks` the id `to` from `step` on. An existing id merges; None splits off a new track."""

    action: Literal["set_id"]
    tracks: TrackIds
    to: TrackId | None = None
    step: Step = 0


class SwapAction(_StrictModel):
    action: Literal["swap"]
    tracks: tuple[TrackId, TrackId]
    step: Step


class FrameRangeAction(_StrictModel):
    action: Literal["review", "unreview", "take_imported"]
    start: Step
    stop: Step


class AddedBox(_StrictModel):
    box: Corners
    class_name: ClassName | None = None


class ConfirmFrameAction(_StrictModel):
    """State that the animals at `step` are exactly those of the `kept` tracks and the `added` boxes.

    The `false_tracks` are also deleted from the neighbouring frames. Any other box is deleted from this frame only.
    """

    action: Literal["confirm_frame"]
    step: Step
    kept: list[TrackId]
    false_tracks: list[TrackId] = []
    added: list[AddedBox] = []


class AddBoxesAction(_StrictModel):
    """Extend `track` from its box at `step` with unchecked `boxes`, by later step, and interpolate between."""

    action: Literal["add_boxes"]
    track: TrackId
    step: Step
    boxes: Annotated[dict[Step, Corners], Field(min_length=1)]


class HistoryAction(_StrictModel):
    action: Literal["undo", "redo"]


EditAction = (
    SetBoxAction
    | DeleteBoxAction
    | InterpolateAction
    | TrackStatusAction
    | SetClassAction
    | SetIdAction
    | SwapAction
    | FrameRangeAction
    | ConfirmFrameAction
    | AddBoxesAction
)


class EditRequest(_StrictModel):
    sequence: str
    revision: str  # the client's revision, for optimistic concurrency control
    edit: Annotated[EditAction | HistoryAction, Field(discriminator="action")]


class QueueRequest(_StrictModel):
    count: Annotated[int, Field(ge=0, le=8)] = 1
    excluded: list[str] = []  # sequences whose questions the client already has, or has skipped
    is_exhaustive: bool = False  # also offer the questions that are unlikely to change a count


class AuditRequest(_StrictModel):
    sample: Annotated[int, Field(ge=1, le=100_000)]


class FrameReference(_StrictModel):
    video: str
    frame: Step


class SegmentRequest(_StrictModel):
    sequence: str
    step: Step
    point: tuple[float, float]


class FollowRequest(_StrictModel):
    sequence: str
    step: Step
    track: TrackId


class CancelRequest(_StrictModel):
    job: str
