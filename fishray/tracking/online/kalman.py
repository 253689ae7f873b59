"""The constant-velocity Kalman filter of ByteTrack and BoT-SORT.

Their noise is diagonal, so the 8 × 8 filter separates into four filters of a value and its velocity. The unit of time
is the sequence's median step, for which the noise values were published.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fishray.jit import Record, kernel, make_record_dtype

# Standard deviations, as fractions of the box's size, except for the aspect ratio.
VALUE_NOISE = 1 / 20
VELOCITY_NOISE = 1 / 160
INITIAL_VALUE_NOISE = 2 * VALUE_NOISE
INITIAL_VELOCITY_NOISE = 10 * VELOCITY_NOISE
ASPECT_NOISE = 1e-2
ASPECT_VELOCITY_NOISE = 1e-5
ASPECT_MEASUREMENT_NOISE = 1e-1

AXIS = make_record_dtype(
    value=np.float64, velocity=np.float64, variance=np.float64, covariance=np.float64, velocity_variance=np.float64
)
FILTER = make_record_dtype(
    x=AXIS,
    y=AXIS,
    width=AXIS,  # the width, or width / height if by_aspect
    height=AXIS,
    by_aspect=np.bool_,
)


@kernel
def init_filter(motion: Record, box: Record, by_aspect: bool) -> None:
    motion.by_aspect = by_aspect
    x, y, width, height = _to_measurement(box, by_aspect)
    scale_x = height if by_aspect else width
    _init_axis(motion.x, x, INITIAL_VALUE_NOISE * scale_x, INITIAL_VELOCITY_NOISE * scale_x)
    _init_axis(motion.y, y, INITIAL_VALUE_NOISE * height, INITIAL_VELOCITY_NOISE * height)
    _init_axis(motion.height, height, INITIAL_VALUE_NOISE * height, INITIAL_VELOCITY_NOISE * height)
    if by_aspect:
        _init_axis(motion.width, width, ASPECT_NOISE, ASPECT_VELOCITY_NOISE)
    else:
        _init_axis(motion.width, width, INITIAL_VALUE_NOISE * scale_x, INITIAL_VELOCITY_NOISE * scale_x)


@kernel
def predict_state(motion: Record, elapsed: float) -> None:
    height = motion.height.value
    scale_x = height if motion.by_aspect else motion.width.value
    _predict_axis(motion.x, elapsed, VALUE_NOISE * scale_x, VELOCITY_NOISE * scale_x)
    _predict_axis(motion.y, elapsed, VALUE_NOISE * height, VELOCITY_NOISE * height)
    _predict_axis(motion.height, elapsed, VALUE_NOISE * height, VELOCITY_NOISE * height)
    if motion.by_aspect:
        _predict_axis(motion.width, elapsed, ASPECT_NOISE, ASPECT_VELOCITY_NOISE)
    else:
        _predict_axis(motion.width, elapsed, VALUE_NOISE * scale_x, VELOCITY_NOISE * scale_x)


@kernel
def correct_state(motion: Record, box: Record) -> None:
    x, y, width, height = _to_measurement(box, motion.by_aspect)
    noise_y = VALUE_NOISE * motion.height.value
    noise_x = noise_y if motion.by_aspect else VALUE_NOISE * motion.width.value
    _correct_axis(motion.x, x, noise_x)
    _correct_axis(motion.y, y, noise_y)
    _correct_axis(motion.height, height, noise_y)
    _correct_axis(motion.width, width, ASPECT_MEASUREMENT_NOISE if motion.by_aspect else noise_x)


@kernel
def reset_size_velocity(motion: Record) -> None:
    motion.height.velocity = 0.0
    if not motion.by_aspect:
        motion.width.velocity = 0.0


@kernel
def warp_state(motion: Record, warp: NDArray[np.float32]) -> None:
    xx, xy, yx, yy = np.float64(warp[0, 0]), np.float64(warp[0, 1]), np.float64(warp[1, 0]), np.float64(warp[1, 1])
    _transform_axes(motion.x, motion.y, xx, xy, yx, yy)
    motion.x.value += warp[0, 2]
    motion.y.value += warp[1, 2]
    if motion.by_aspect:
        _transform_axes(motion.width, motion.height, 1.0, 0.0, 0.0, math.sqrt(xy * xy + yy * yy))
    else:
        _transform_axes(motion.width, motion.height, abs(xx), abs(xy), abs(yx), abs(yy))


@kernel
def estimate_box(motion: Record, box: Record) -> None:
    height = motion.height.value
    width = motion.width.value * height if motion.by_aspect else motion.width.value
    box.x1, box.x2 = motion.x.value - width / 2, motion.x.value + width / 2
    box.y1, box.y2 = motion.y.value - height / 2, motion.y.value + height / 2


@kernel
def _to_measurement(box: Record, by_aspect: bool) -> tuple[float, float, float, float]:
    width, height = box.x2 - box.x1, box.y2 - box.y1
    return box.x1 + width / 2, box.y1 + height / 2, width / height if by_aspect else width, height


@kernel
def _init_axis(axis: Record, value: float, noise: float, velocity_noise: float) -> None:
    axis.value, axis.velocity = value, 0.0
    axis.variance, axis.covariance, axis.velocity_variance = noise * noise, 0.0, velocity_noise * velocity_noise


@kernel
def _predict_axis(axis: Record, elapsed: float, noise: float, velocity_noise: float) -> None:
    axis.value += elapsed * axis.velocity
    axis.variance += elapsed * (2 * axis.covariance + elapsed * axis.velocity_variance + noise * noise)
    axis.covariance += elapsed * axis.velocity_variance
    axis.velocity_variance += elapsed * velocity_noise * velocity_noise


@kernel
def _correct_axis(axis: Record, measured: float, noise: float) -> None:
    precision = 1 / (axis.variance + noise * noise)
    gain, velocity_gain = axis.variance * precision, axis.covariance * precision
    innovation = measured - axis.value
    axis.value += gain * innovation
    axis.velocity += velocity_gain * innovation
    axis.velocity_variance -= velocity_gain * axis.covariance
    axis.covariance *= 1 - gain
    axis.variance *= 1 - gain


@kernel
def _transform_axes(u: Record, v: Record, uu: float, uv: float, vu: float, vv: float) -> None:
    """Apply a 2 × 2 matrix, ignoring the correlation that a rotation introduces between the axes."""
    u.value, v.value = uu * u.value + uv * v.value, vu * u.value + vv * v.value
    u.velocity, v.velocity = uu * u.velocity + uv * v.velocity, vu * u.velocity + vv * v.velocity
    uu, uv, vu, vv = uu * uu, uv * uv, vu * vu, vv * vv
    u.variance, v.variance = uu * u.variance + uv * v.variance, vu * u.variance + vv * v.variance
    u.covariance, v.covariance = uu * u.covariance + uv * v.covariance, vu * u.covariance + vv * v.covariance
    u.velocity_variance, v.velocity_variance = (
        uu * u.velocity_variance + uv * v.velocity_variance,
        vu * u.velocity_variance + vv * v.velocity_variance,
    )
