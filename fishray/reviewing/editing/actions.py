"""Dispatches an edit action to the function that applies it."""

from fishray.corrections.reviewed_labels import ImportedLabels
from fishray.reviewing.editing.boxes import add_boxes, delete_box, interpolate_track, set_box, start_track
from fishray.reviewing.editing.builder import EditBuilder, EditResult
from fishray.reviewing.editing.frames import apply_range_action, confirm_frame
from fishray.reviewing.editing.tracks import accept_tracks, delete_tracks, set_class, set_id, swap_tracks
from fishray.reviewing.requests import (
    AddBoxesAction,
    ConfirmFrameAction,
    DeleteBoxAction,
    EditAction,
    FrameRangeAction,
    InterpolateAction,
    SetBoxAction,
    SetClassAction,
    SetIdAction,
    SwapAction,
    TrackStatusAction,
)


def apply_action(edit: EditBuilder, action: EditAction, imported: ImportedLabels) -> EditResult:
    match action:
        case SetBoxAction():
            action = action.model_copy(update={"box": edit.clip_box(action.step, action.box)})
            return set_box(edit, action, action.track) if action.track else start_track(edit, action)
        case DeleteBoxAction():
            return delete_box(edit, action)
        case InterpolateAction():
            return interpolate_track(edit, action)
        case TrackStatusAction():
            return (accept_tracks if action.action == "accept" else delete_tracks)(edit, action.tracks)
        case SetClassAction():
            return set_class(edit, action)
        case SetIdAction():
            return set_id(edit, action)
        case SwapAction():
            return swap_tracks(edit, action)
        case FrameRangeAction():
            return apply_range_action(edit, action, imported)
        case ConfirmFrameAction():
            return confirm_frame(edit, action)
        case AddBoxesAction():
            return add_boxes(edit, action)
