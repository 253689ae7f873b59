import numpy as np

from fishray.synthetic.scene import Scene


def test_boxes_cover_the_pixels_that_differ_from_an_empty_scene():
    empty = Scene(seed=2, fish_count=0, duration_s=4).render_frame(2)
    rendered = Scene(seed=2, fish_count=4, duration_s=4).render_frame(2)
    changed = np.abs(rendered.pixels.astype(int) - empty.pixels).max(2) > 12
    boxed = np.zeros_like(changed)

    for x1, y1, x2, y2 in np.array(list(rendered.boxes.values()), int):
        assert changed[y1:y2, x1:x2].mean() > 0.15
        boxed[y1:y2, x1:x2] = True

    assert (list(rendered.boxes), empty.boxes) == ([1, 2, 3, 4], {})
    assert (changed & ~boxed).sum() < 0.01 * changed.sum()
