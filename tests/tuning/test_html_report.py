"""The tuning report, in a real browser."""

import pytest

import fishray
from tests.support.printing import assert_fits_a4
from tests.support.tuning_sequences import SMALL_SEARCH, import_tanks, patch_search_in_process

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(browser):
    return browser.new_page()


def test_the_page_shows_the_comparison_the_generations_and_every_setting(page, tmp_path, monkeypatch):
    patch_search_in_process(monkeypatch)
    results, requests = import_tanks(tmp_path, {"a": {}, MARKUP: {}}), []
    tuning = fishray.tune(results, tmp_path / "tuned", search="ga", overrides=SMALL_SEARCH | {"tune.holdout": MARKUP})
    page.on("request", lambda request: requests.append(request.url))

    page.goto(url := (tmp_path / "tuned/report.html").as_uri())

    assert requests == [url]
    assert page.inner_text("#verdict") == tuning.verdict
    assert MARKUP in page.inner_text("#comparison") and not page.locator("img").count()
    fitness = page.locator("#comparison td:nth-child(2)").all_inner_texts()
    splits = (tuning.held_out, tuning.tuning)
    rows = [metrics for split in splits for metrics in (split.current, split.defaults, split.tuned, None)]
    assert fitness == [f"{metrics['fitness']:.2f}" if metrics else "–" for metrics in rows]
    lines = [line.get_attribute("d") for line in page.locator("#generations .line").all()]
    assert [line.count("L") for line in lines] == [SMALL_SEARCH["tune.generations"]] * 3
    assert page.locator("figcaption").all_inner_texts() == [change.setting for change in tuning.changes]
    assert all(figure.locator(".dot, .bar").count() >= 2 for figure in page.locator("figure").all())
    assert page.locator("#leaders th.number").count() == 8
    assert_fits_a4(page)
