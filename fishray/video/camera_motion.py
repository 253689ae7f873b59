"""Camera motion between two frames, estimated from sparse optical flow."""

import cv2
import numpy as np
from numpy.typing import NDArray

from fishray.video.decode import Pixels

_MAX_WIDTH_PX = 480
_MAX_CORNERS = 120
_MIN_INLIERS = 10
_MIN_INLIER_FRACTION = 0.4  # with fewer inliers, the flow is noise, waves or drifting particles
_FOREGROUND_MARGIN_PX = 3  # at half resolution; keeps the optical flow window off the foreground

IDENTITY_MOTION = np.eye(2, 3, dtype=np.float32)


def downscale_to_grey(pixels: Pixels) -> NDArray:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    while max(grey.shape) > _MAX_WIDTH_PX:
        grey = cv2.resize(grey, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return grey


def estimate_motion(previous: NDArray, current: NDArray, foreground_boxes: NDArray, size: tuple[int, int]) -> NDArray:
    """Return the 2 × 3 similarity transform from `previous` to `current`, or identity if it cannot be estimated.

    The transform and `foreground_boxes`, the detections in `current`, are in pixels of a frame of `size`. Corners are
    tracked backwards, so no boxes are needed for `previous`, which may belong to another segment.
    """
    scale = np.divide(current.shape[::-1], size)
    coarse = cv2.pyrDown(current)  # corners can be located at half resolution; only their flow must be precise
    mask = _build_background_mask(coarse, foreground_boxes, scale / 2)
    corners = cv2.goodFeaturesToTrack(coarse, _MAX_CORNERS, 0.01, 6, mask=mask)
    if corners is None or len(corners) < _MIN_INLIERS:
        return IDENTITY_MOTION
    corners = 2 * corners
    origins, status, _ = cv2.calcOpticalFlowPyrLK(
        current, previous, corners, corners.copy(), winSize=(8, 8), criteria=(3, 10, 0.03)
    )
    is_tracked = status.ravel() == 1
    if is_tracked.sum() < _MIN_INLIERS:
        return IDENTITY_MOTION
    before, after = ((points.reshape(-1, 2)[is_tracked] + 0.5) / scale for points in (origins, corners))
    matrix, inliers = cv2.estimateAffinePartial2D(before, after, ransacReprojThreshold=0.7 / scale[0], maxIters=200)
    if matrix is None or inliers.sum() < max(_MIN_INLIERS, _MIN_INLIER_FRACTION * is_tracked.sum()):
        return IDENTITY_MOTION
    return matrix.astype(np.float32)


def _build_background_mask(grey: NDArray, foreground_boxes: NDArray, scale: NDArray) -> NDArray:
    mask = np.ones_like(grey)
    padded = foreground_boxes * np.tile(scale, 2) + _FOREGROUND_MARGIN_PX * np.array([-1, -1, 1, 1])
    for x1, y1, x2, y2 in np.maximum(padded, 0).astype(int):
        mask[y1:y2, x1:x2] = 0
    return mask
