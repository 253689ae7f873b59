import cv2
import numpy as np

from fishray.synthetic.scene import Scene
from fishray.video.camera_motion import IDENTITY_MOTION, downscale_to_grey, estimate_motion

NO_BOXES = np.empty((0, 4))


def make_texture(seed, shape):
    noise = np.random.default_rng(seed).uniform(0, 255, shape).astype(np.uint8)
    return cv2.GaussianBlur(noise, (0, 0), 1.5)


def test_a_pan_is_measured_in_pixels_of_the_frame():
    scene = Scene(seed=5, fish_count=0, duration_s=2)
    before, after = (downscale_to_grey(scene.render_frame(time_s).pixels) for time_s in (0.0, 0.3))

    motion = estimate_motion(before, after, NO_BOXES, (1920, 1080))

    true_shift = 3 * (scene.get_camera_offset(0) - scene.get_camera_offset(0.3))
    np.testing.assert_allclose(motion @ (960, 800, 1) - (960, 800), true_shift, atol=1)
    assert np.hypot(*true_shift) > 15


def test_a_roll_and_zoom_are_measured():
    before, true_motion = make_texture(0, (200, 320)), cv2.getRotationMatrix2D((160, 100), 1.5, 1.02)

    motion = estimate_motion(before, cv2.warpAffine(before, true_motion, (320, 200)), NO_BOXES, (320, 200))

    np.testing.assert_allclose(motion[:, :2], true_motion[:, :2], atol=0.002)


def test_foreground_motion_is_masked_out():
    before, after = make_texture(0, (200, 320)), make_texture(0, (200, 320))
    school = cv2.equalizeHist(make_texture(1, (160, 220)))
    before[20:180, 30:250], after[20:180, 34:254] = school, school

    unmasked = estimate_motion(before, after, NO_BOXES, (320, 200))
    masked = estimate_motion(before, after, np.array([[34, 20, 254, 180]]), (320, 200))

    assert unmasked[0, 2] > 3
    np.testing.assert_allclose(masked, IDENTITY_MOTION, atol=0.1)


def test_images_without_matching_features_give_identity():
    flat = np.full((200, 320), 90, np.uint8)

    assert np.array_equal(estimate_motion(flat, flat, NO_BOXES, (320, 200)), IDENTITY_MOTION)
    assert np.array_equal(
        estimate_motion(make_texture(0, flat.shape), make_texture(1, flat.shape), NO_BOXES, (320, 200)), IDENTITY_MOTION
    )
