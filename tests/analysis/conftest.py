from pathlib import Path

import pytest


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a page. Fail on a console message, page error, dialog or subresource request."""
    page, errors = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, errors.append)
    page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))

    def open_file(path):
        page.goto(Path(path).as_uri())
        return page

    yield open_file
    page.close()
    assert not errors
