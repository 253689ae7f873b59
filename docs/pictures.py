"""Makes docs/demo.png from the demo's report: `python docs/pictures.py [DEMO_DIRECTORY]`.

It runs the demo unless it is given the directory of one. It needs playwright, and Chromium on PATH.
"""

import io
import shutil
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import fishray

WIDTH, MAX_BYTES = 1180, 300_000


def take_screenshot(report: Path) -> Image.Image:
    """From the top of the page to the end of the first deployment's counts."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 1600}, color_scheme="light")
        page.goto(report.resolve().as_uri())
        counts = page.locator(".counts").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": counts["y"] + counts["height"] + 10}
        return Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")


def encode_small_png(image: Image.Image) -> bytes:
    """In full colour if that fits, and otherwise with the fewest low bits dropped."""
    for step in (1, 2, 4, 8):
        file = io.BytesIO()
        image.point([value // step * step + step - 1 for value in range(256)] * 3).save(file, "PNG", optimize=True)
        if file.tell() < MAX_BYTES:
            return file.getvalue()
    raise SystemExit(f"the image does not fit in {MAX_BYTES:,} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(sys.argv[1], "results", "report.html") if sys.argv[1:] else Path(fishray.demo(scratch).report)
        Path(__file__).with_name("demo.png").write_bytes(encode_small_png(take_screenshot(report)))
