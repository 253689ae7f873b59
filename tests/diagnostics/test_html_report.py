"""The diagnosis report, in a real browser."""

import base64
import io

import numpy as np
from PIL import Image

import fishray
from fishray.diagnostics.html_report import select_diverse_ranks
from fishray.metrics.detection import ImageBoxes
from fishray.metrics.detection_errors import DetectionErrors
from tests.support.printing import assert_fits_a4
from tests.support.synthetic_images import FAST_OVERRIDES, render_image, write_labelled_image, write_synthetic_dataset

MARKUP = '"><img src=x onerror=alert(1)>'


def test_the_report_shows_the_scores_and_outlines_each_error(browser, starter, tmp_path):
    data, page, requests = write_synthetic_dataset(tmp_path / MARKUP), browser.new_page(), []
    half_red = np.full((300, 500, 3), (20, 90, 120), np.uint8)
    half_red[60:180, 300:310] = half_red[60:180, 440:450] = (255, 0, 0)
    write_labelled_image(
        data.parent, f"{MARKUP}.png", half_red, [(0, 0.75, 0.4, 0.3, 0.4)]
    )  # from one red bar to the other
    write_labelled_image(data.parent, "unlabelled.png", render_image(9, fish_count=2).pixels, [])
    diagnosis = fishray.diagnose(data, "starter", out=tmp_path / "out", overrides=FAST_OVERRIDES)
    page.on("request", lambda request: requests.append(request.url))

    page.goto(url := (tmp_path / "out/diagnosis.html").as_uri())

    assert [address for address in requests if not address.startswith("data:")] == [url]
    assert MARKUP in page.inner_text(".subtitle") and not page.locator("img").count()
    assert f"{diagnosis.overall.map50_95:.3f}" in page.inner_text("#scores tbody tr")
    assert f"tracker.high_score={diagnosis.threshold}" in page.inner_text("#threshold pre")
    assert page.locator("#false-alarms .box.subject").count() == sum(diagnosis.false_alarms.values()) > 0
    figure = page.locator("#misses figure", has_text=MARKUP)
    assert "large, at 375,120" in figure.inner_text()
    content = base64.b64decode(figure.locator("image").get_attribute("href").partition(",")[2])
    rows, columns = np.nonzero(np.asarray(Image.open(io.BytesIO(content)))[..., 0] > 140)
    outline = [float(figure.locator(".label.subject").get_attribute(name)) for name in ("x", "y", "width", "height")]
    np.testing.assert_allclose(outline, [columns.min(), rows.min(), np.ptp(columns), np.ptp(rows)], atol=3)
    assert_fits_a4(page)


def test_repeated_errors_in_one_image_or_position_have_lower_priority():
    rock, weed, shell = np.array([[0, 0, 0.1, 0.1], [0.5, 0.5, 0.6, 0.6], [0.8, 0, 0.9, 0.1]])
    by_image = [[rock, shell], [rock], [rock + 0.01], [weed]]
    boxes = ImageBoxes.from_images(
        [(np.array(corners), np.zeros(len(corners)), np.ones(len(corners))) for corners in by_image]
    )
    errors = DetectionErrors(boxes, np.arange(5), np.array(["background"] * 5), boxes.scores)

    assert [select_diverse_ranks(errors, count) for count in (0, 2, 3, 9)] == [[], [0, 4], [0, 2, 4], [0, 1, 2, 3, 4]]
