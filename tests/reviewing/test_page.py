"""`fishray review` and its page, end to end in Chromium."""

import pytest
from playwright.sync_api import expect

import fishray
from tests.reviewing.faulty_results import (
    CHAPTER_FRAME_COUNT,
    LOWER,
    MISSED,
    ROCK,
    SWAP_FRAME,
    UPPER,
    get_true_box,
    read_class_counts,
)
from tests.reviewing.pages import TIMEOUT_MS, run_server
from tests.support.tracked_results import REEF, query_rows

MARKUP = "<img src=x onerror=alert(1)>"


def open_sequence(page):
    page.page.get_by_text(REEF).click()
    page.page.wait_for_selector("canvas[data-step]")
    return page


def test_corrections_survive_a_server_kill_and_retracking(results, open_page):
    with run_server(results) as url:
        page = open_sequence(open_page(url))
        page.assert_counts(3, 3)
        page.seek_to_step(SWAP_FRAME)
        page.click_box(get_true_box(UPPER, SWAP_FRAME))
        page.click_box(get_true_box(LOWER, SWAP_FRAME), shift=True)
        page.press_keys("w", expected_notice="Swapped tracks 2 and 1 from frame 20")
        page.click_box(get_true_box(ROCK, 0))
        page.press_keys("x", expected_notice="Deleted track 3")
        page.assert_counts(2, 2)
        page.seek_to_step(10)
        page.drag_mouse(*get_true_box(MISSED, 10), expected_notice="Started track 4")
        page.seek_to_step(49)
        page.drag_mouse(*get_true_box(MISSED, 49), expected_notice="Added track 4's box")
        page.press_keys("i", expected_notice="Interpolated 38 boxes")
        page.enter_class_name("co", "Set track 4 to cod")
        page.press_keys("Control+a", "r", expected_notice="Marked 60 frame(s)")
    page.press_keys("Shift+R", expected_notice="Not saved")
    with run_server(results, url.split(":")[2].strip("/")):
        page.press_keys("Control+z", expected_notice="Undone: Marked 60")
        fishray.track(results, tracker="bytetrack")
        page.page.reload()
        page.assert_counts(3, 3)
        page.assert_text(".counts", "partly reviewed")
        page.press_keys("Control+Shift+z", expected_notice="Redone: Marked 60")
    counts = read_class_counts(results)
    assert (counts["max_n"], counts["max_n_frame"], counts["max_n_track_ids"]) == (3, 10, [1, 2, 4])
    assert (counts["track_count"], counts["mean_count"], counts["reviewed"]) == (3, pytest.approx(2 + 40 / 60), True)
    y_range_sql = "SELECT track_id, round(min(y1)), round(max(y1)), count(*) FROM {} GROUP BY 1 ORDER BY 1"
    for name in ("corrected_tracks", "labels"):
        assert query_rows(results, y_range_sql.format(name)) == [
            (1, 33, 33, 2 * CHAPTER_FRAME_COUNT),
            (2, 44, 44, 2 * CHAPTER_FRAME_COUNT),
            (4, 55, 55, 40),
        ]


def test_boxes_gallery_keys_and_a_second_tab(results, open_page):
    with run_server(results) as url:
        page, other_page = open_sequence(open_page(url)), open_sequence(open_page(url))
        page.drag_mouse(14, 37, 24, 17, expected_notice="Moved track 1's box")
        page.assert_text(".selection", "Track1")
        page.page.wait_for_timeout(300)
        page.drag_mouse(34, 21, 44, 26, expected_notice="Moved track 1's box")
        other_page.press_keys("ArrowDown", "x", expected_notice="elsewhere")
        page.press_keys("?")
        page.assert_text("dialog", "Swap two from here")
        page.press_keys("Escape", "Space")
        page.page.wait_for_selector(f"canvas[data-step='{2 * CHAPTER_FRAME_COUNT - 1}']")
        page.press_keys("g")
        expect(page.page.locator(".crop img.loaded")).to_have_count(3, timeout=TIMEOUT_MS)
        page.page.locator("[data-track='2']").click()
        page.press_keys("c")
        page.page.keyboard.type(MARKUP)
        page.press_keys("Enter", expected_notice=f"Set track 2 to {MARKUP}")
        expect(page.page.locator(".tile")).to_have_count(2, timeout=TIMEOUT_MS)
        page.press_keys("Control+a", "a", expected_notice="Accepted 2 tracks")
        page.assert_text(".tiles", "No track is left to check")
        page.press_keys("q")
        page.assert_text(".list tbody", MARKUP)
    moved_box_sql = "SELECT round(x1), round(y1), round(x2), round(y2) FROM corrected_tracks WHERE y1 < 30"
    assert query_rows(results, moved_box_sql) == [(14, 13, 44, 26)]
    assert query_rows(results, "SELECT DISTINCT reviewed FROM corrected_tracks") == [(True,)]
