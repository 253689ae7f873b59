"""Builders of CVAT for video XML fragments."""


def format_document(meta, tracks):
    return f"<annotations><version>1.1</version><meta>{meta}</meta>{tracks}</annotations>"


def format_task(source="a.mp4", start=0, stop=59, step=None, size=(128, 64), task_id=1):
    return (
        f"<task><id>{task_id}</id><name>my task</name><source>{source}</source><start_frame>{start}</start_frame>"
        f"<stop_frame>{stop}</stop_frame><frame_filter>{f'step={step}' if step else ''}</frame_filter>"
        f"<original_size><width>{size[0]}</width><height>{size[1]}</height></original_size></task>"
    )


def format_track(shapes, track_id=0, label="cod", task_id=1):
    return f'<track id="{track_id}" label="{label}" task_id="{task_id}">{shapes}</track>'


def format_box(frame, left, outside=0):
    return f'<box frame="{frame}" outside="{outside}" keyframe="1" xtl="{left}" ytl="10" xbr="{left + 20}" ybr="20"/>'
