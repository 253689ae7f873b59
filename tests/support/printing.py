"""Checks a page as Chromium prints it."""

A4_CONTENT_WIDTH_PX = 703  # 210 mm, less two margins of 12 mm


def assert_fits_a4(page):
    """No table, code block or scrolling area is cut off, and the legends' swatches are printed."""
    page.set_viewport_size({"width": A4_CONTENT_WIDTH_PX, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    cut_elements = page.evaluate(
        """[...document.querySelectorAll("html, section, .scroll, pre, .chip")]
            .filter((e) => e.scrollWidth > e.clientWidth + 1
                || (e.matches(".scroll") && e.scrollHeight > e.clientHeight + 1))
            .map((e) => e.outerHTML.slice(0, 120))"""
    )
    assert cut_elements == []
    assert page.evaluate("getComputedStyle(document.body).printColorAdjust") == "exact"
