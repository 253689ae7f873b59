import pytest

from fishray.formats.tabular.cells import match_class_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [("SEA_bream", "Sea bream"), (" sea-bream", "Sea bream"), ("Ray", "Ray"), ("RAY", "RAY"), ("cod", "cod")],
)
def test_name_resolves_to_its_unique_match(name, expected):
    assert match_class_name([None, "Sea bream", "Sea bream", "Ray", "ray"], name) == expected
