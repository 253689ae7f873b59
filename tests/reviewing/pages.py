"""Runs the review server for Chromium, and drives its page."""

import contextlib
import queue
import re
import subprocess
import threading

from playwright.sync_api import expect

import fishray
from tests.support.archives import build_command

TIMEOUT_MS = 30_000
VIEWPORT = {"width": 1366, "height": 650}
IMAGE_SIZE = (128, 64)


@contextlib.contextmanager
def run_server(results, port=0):
    """Yield the server's URL. On exit the process is killed with SIGKILL, so that it cannot flush anything."""
    server = subprocess.Popen(build_command("review", results, "--port", port), stdout=subprocess.PIPE, text=True)
    try:
        yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
    finally:
        server.kill()
        server.communicate()


@contextlib.contextmanager
def run_server_thread(results, **options):
    """Yield the URL of a server in this process, which starts faster."""
    urls, stop = queue.Queue(), threading.Event()
    options |= {"port": 0, "on_ready": urls.put, "stop": stop}
    (thread := threading.Thread(target=fishray.review, args=[results], kwargs=options)).start()
    try:
        yield urls.get(timeout=120)
    finally:
        stop.set()
        thread.join()


class ReviewPage:
    def __init__(self, page):
        self.page, self.errors, self.image_size = page, [], IMAGE_SIZE
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and self.errors.append(message.text))

    def assert_text(self, selector, text):
        expect(self.page.locator(selector).first).to_contain_text(text, timeout=TIMEOUT_MS)

    def assert_element_count(self, selector, count):
        expect(self.page.locator(selector)).to_have_count(count, timeout=TIMEOUT_MS)

    def press_keys(self, *keys, expected_notice=None):
        for key in keys:
            self.page.keyboard.press(key)
        if expected_notice:
            self.assert_text("body", expected_notice)

    def seek_to_step(self, step):
        self.press_keys("Home", *["Shift+ArrowRight"] * (step // 10), *["ArrowRight"] * (step % 10))
        self.page.wait_for_selector(f"canvas[data-step='{step}']")

    def to_page_coordinates(self, x, y):
        """Convert from the pixels of the image, which is centred in the canvas."""
        area, (width, height) = self.page.locator("canvas.frame-view").bounding_box(), self.image_size
        scale = min(area["width"] / width, area["height"] / height)
        return (
            area["x"] + area["width"] / 2 + (x - width / 2) * scale,
            area["y"] + area["height"] / 2 + (y - height / 2) * scale,
        )

    def click_box(self, box, shift=False):
        (self.page.keyboard.down if shift else self.page.keyboard.up)("Shift")
        self.page.mouse.click(*self.to_page_coordinates((box[0] + box[2]) / 2, (box[1] + box[3]) / 2))
        self.page.keyboard.up("Shift")

    def drag_mouse(self, x1, y1, x2, y2, expected_notice=None):
        self.page.mouse.move(*self.to_page_coordinates(x1, y1))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_page_coordinates(x2, y2), steps=2)
        self.page.mouse.up()
        self.press_keys(expected_notice=expected_notice)

    def enter_class_name(self, text, expected_notice):
        self.press_keys("c")
        self.page.keyboard.type(text)
        self.press_keys("Enter", expected_notice=expected_notice)

    def assert_counts(self, max_n, tracks):
        self.assert_text(".max-n", str(max_n))
        self.assert_text(".track-count", str(tracks))

    def wait_until_saved(self):
        expect(self.page.locator(".saving")).to_have_text("Saved", timeout=TIMEOUT_MS)

    def wait_for_question(self):
        """Return its video and frame, after the time in which the page ignores a repeated key."""
        canvas = self.page.wait_for_selector(".question:not(.waiting) canvas[data-question]")
        self.page.wait_for_timeout(250)
        video_id, _, frame = canvas.get_attribute("data-question").rpartition(" ")
        return video_id, int(frame)

    @contextlib.contextmanager
    def delay_saves(self):
        """Hold the edit requests until the block ends."""
        self.page.evaluate(
            """() => {
                const [send, released] = [window.fetch, new Promise((resolve) => (window.releaseSaves = resolve))];
                window.fetch = async (url, options) => (url.includes("edits") && (await released), send(url, options));
            }"""
        )
        yield
        self.page.evaluate("releaseSaves()")
        self.wait_until_saved()
