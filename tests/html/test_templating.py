import jinja2
import pytest

from fishray.html.templating import render_page


@pytest.mark.parametrize(("values", "name"), [({}, "tuning"), ({"tuning": object()}, "preset")])
def test_undefined_variable_or_attribute_is_an_error(values, name):
    with pytest.raises(jinja2.UndefinedError, match=f"'{name}'"):
        render_page("tuning.html", **values)
