import numpy as np
import pytest

from fishray.metrics.detection import SIZE_NAMES, classify_sizes


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_both_limits_belong_to_medium(precision):
    sides = np.array([0, 31.9, 32, 96, 96.1, 640], precision) / 640

    assert [SIZE_NAMES[size] for size in classify_sizes(sides**2)] == ["small"] * 2 + ["medium"] * 2 + ["large"] * 2
