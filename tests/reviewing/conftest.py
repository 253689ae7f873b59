import contextlib
import shutil

import pytest

from tests.reviewing.faulty_results import ReviewClient, write_faulty_survey
from tests.reviewing.pages import VIEWPORT, ReviewPage, run_server_thread


@pytest.fixture(scope="session")
def faulty_survey(tmp_path_factory):
    return write_faulty_survey(tmp_path_factory.mktemp("faulty"))


@pytest.fixture
def results(faulty_survey, tmp_path):
    return shutil.copytree(faulty_survey, tmp_path / "results")


@pytest.fixture
def client(results):
    return ReviewClient(results)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL. The test fails if a page raises an error."""
    context, pages = browser.new_context(viewport=VIEWPORT), []

    def open_url(url):
        pages.append(ReviewPage(context.new_page()))
        pages[-1].page.goto(url)
        return pages[-1]

    yield open_url
    context.close()
    assert [error for page in pages for error in page.errors] == []


@pytest.fixture
def open_review(open_page):
    """Return a function that serves a results directory and opens the URL fragment `route`."""
    with contextlib.ExitStack() as stack:

        def open_route(results, route="", **options):
            page = open_page(f"{stack.enter_context(run_server_thread(results, **options))}#{route}")
            if route.startswith("sequence") and "gallery" not in route:
                page.page.wait_for_selector("canvas[data-step]")
            return page

        yield open_route
