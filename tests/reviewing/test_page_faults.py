"""In Chromium: the gallery and the player lose no work, repeat none, and fit a small laptop's screen."""

import unicodedata

from playwright.sync_api import expect

from tests.reviewing.faulty_results import (
    LOWER,
    MISSED,
    ROCK,
    SWAP_FRAME,
    UPPER,
    ReviewClient,
    get_true_box,
    make_track,
    write_campaign,
)
from tests.reviewing.pages import VIEWPORT
from tests.support.tracked_results import FIRST, REEF, query_rows, recount_results

PLAYER, GALLERY = f"sequence={REEF}", f"sequence={REEF}&view=gallery"
BOX = (5, 36, 25, 50)


def write_short_tracks(directory, count, video_ids=(FIRST,)):
    """Track n is in frame (n - 1) // 2, so that 1 and 3 can be merged."""
    boxes = {track: (5 + 60 * (track % 2), 36, 45 + 60 * (track % 2), 50) for track in range(1, count + 1)}
    rows = (make_track(track, [(track - 1) // 2], box, name) for name in video_ids for track, box in boxes.items())
    return write_campaign(directory, [row for track in rows for row in track])


def select_tiles(page, *tracks):
    for track in tracks:
        page.page.locator(f"[data-track='{track}']").click()


def read_tracks(results, sequence=REEF):
    """Return each track's class, or "deleted"."""
    tracks = ReviewClient(results, sequence).get_json("overview")["tracks"]
    return {track["id"]: "deleted" if track["state"] == "deleted" else track["className"] for track in tracks}


def test_a_gallery_action_touches_only_the_visible_selection(tmp_path, open_review):
    page = open_review(results := write_short_tracks(tmp_path, 10), GALLERY)
    select_tiles(page, 1, 2, 3)
    page.enter_class_name("Bream", "Set 3 tracks to Bream")
    page.assert_element_count(".tile", 7)
    select_tiles(page, 4, 5)
    page.enter_class_name("Snapper", "Set 2 tracks to Snapper")
    page.assert_element_count(".tile", 5)
    select_tiles(page, 7, 9)
    page.press_keys("j", expected_notice="Merged")
    page.assert_element_count(".tile", 3)
    select_tiles(page, 6)
    page.press_keys("x", expected_notice="Deleted track 6")
    page.page.get_by_role("button", name="All", exact=False).click()
    page.assert_element_count(".tile.deleted", 1)
    page.press_keys("Control+a", "a", expected_notice="Accepted 2 tracks")
    names = ["Bream"] * 3 + ["Snapper"] * 2 + ["deleted"] + ["fish"] * 3
    assert read_tracks(results) == dict(zip([*range(1, 9), 10], names, strict=True))


def test_the_next_page_skips_no_track_after_a_deletion(tmp_path, open_review):
    page = open_review(write_short_tracks(tmp_path, 54), GALLERY)
    select_tiles(page, 1, 2, 3, 4)
    page.press_keys("x")
    page.assert_element_count(".tile", 44)
    page.press_keys("PageDown")
    expect(page.page.locator(".tile .chip")).to_have_text(list(map(str, range(49, 55))))
    select_tiles(page, 49)
    page.press_keys("a", expected_notice="Accepted track 49")
    page.assert_text(".top .status", "partly reviewed")


def test_spellings_of_a_name_are_one_class_and_retyping_it_renames(tmp_path, open_review):
    results = write_short_tracks(tmp_path, 6, ("a.mp4", "b.mp4"))
    client = ReviewClient(results, "a")
    client.apply_edit("set_class", tracks=[1], class_name="bream")
    client.apply_edit("set_class", tracks=[2], class_name="Mérou")
    page = open_review(results, "sequence=b&view=gallery")
    page.page.get_by_role("button", name="All", exact=False).click()
    for track, text, name in [
        (1, "BREAM", "bream"),
        (2, unicodedata.normalize("NFD", "mérou"), "Mérou"),
        (4, "bre", "bream"),
    ]:
        select_tiles(page, track)
        page.enter_class_name(text, f"Set track {track} to {name}")
    page.assert_element_count(".tile.accepted", 3)
    select_tiles(page, 1)
    page.enter_class_name("Bream", "Set track 1 to Bream")
    sql = "SELECT class_name, sum(track_count) FROM counts WHERE class_name != 'fish' GROUP BY 1 ORDER BY 1"
    assert query_rows(results, sql) == [("Bream", 3), ("Mérou", 2)]


def test_a_merge_keeps_the_name_and_a_drawn_fish_is_unnamed(tmp_path, open_review):
    page = open_review(results := write_short_tracks(tmp_path, 3), f"{PLAYER}&track=3")
    page.enter_class_name("Bream", "Set track 3 to Bream")
    page.drag_mouse(*BOX, expected_notice="Started track 4")
    page.press_keys("g")
    page.page.get_by_role("button", name="All", exact=False).click()
    select_tiles(page, 1, 3)
    page.press_keys("j", expected_notice="Merged track 3 into track 1")
    assert read_tracks(results) == {1: "Bream", 2: "fish", 4: "fish"}


def test_one_key_confirms_the_first_item_of_the_players_queue(results, open_review):
    page = open_review(results, PLAYER)
    page.assert_text(".counts .status", "unreviewed")
    page.press_keys("n", expected_notice="3 animals here?")
    page.click_box(get_true_box(ROCK, 0))
    page.press_keys("x", expected_notice="2 animals here?")
    page.wait_until_saved()
    page.press_keys("a", expected_notice="Confirmed 2 animal(s)")
    assert query_rows(results, "SELECT count(*) FROM labels") == [(2,)]


def test_a_refused_edit_is_named_until_it_is_dismissed(results, open_review):
    page = open_review(results, PLAYER)
    page.click_box(get_true_box(UPPER, 0))
    page.click_box(get_true_box(LOWER, 0), shift=True)
    page.press_keys("j", expected_notice="different animals")
    page.click_box(get_true_box(ROCK, 0))
    page.press_keys("x", expected_notice="Deleted track 3")
    page.assert_element_count("#notices .notice", 0)
    page.assert_text("#failures", "Not saved: Change the id (track 1, 2")
    page.assert_text(".saving", "1 edit not saved")
    page.page.get_by_role("button", name="Dismiss").click()
    page.wait_until_saved()


def test_edits_are_applied_in_order_and_once_while_saves_are_delayed(results, open_review):
    page, before = open_review(results, PLAYER), ReviewClient(results).get_boxes()
    with page.delay_saves():
        page.drag_mouse(*get_true_box(MISSED, 0))
        page.seek_to_step(10)
        page.drag_mouse(*get_true_box(MISSED, 10))
        page.drag_mouse(80, 2, 100, 12)
    assert ReviewClient(results).get_boxes().keys() - before.keys() == {(4, 0), (4, 10), (5, 10)}
    page.seek_to_step(SWAP_FRAME)
    page.click_box(get_true_box(UPPER, SWAP_FRAME))
    page.click_box(get_true_box(LOWER, SWAP_FRAME), shift=True)
    with page.delay_saves():
        page.page.locator("[data-command='swap']").dblclick()
        page.press_keys("w")
    expected = ReviewClient(results).get_boxes()
    assert expected[1, SWAP_FRAME] == get_true_box(UPPER, SWAP_FRAME)
    page.click_box(get_true_box(ROCK, 0))
    with page.delay_saves():
        page.press_keys("Control+ArrowLeft", "Control+z")
    page.assert_text("#notices", "Undone: Moved track 3")
    assert ReviewClient(results).get_boxes() == expected


def test_a_nudged_box_stops_at_the_edge_of_the_frame(results, open_review):
    page = open_review(results, PLAYER)
    page.click_box(get_true_box(ROCK, 0))
    page.press_keys(*["Control+ArrowRight"] * 20, expected_notice="Moved track 3")
    page.wait_until_saved()
    assert ReviewClient(results).get_boxes()[3, 0] == [108, 34, 128, 42]


def test_the_list_is_by_deployment_and_sortable(tmp_path, open_review):
    tracks = make_track(1, [2], BOX) + make_track(2, [25], BOX) + make_track(3, [25], (60, 36, 80, 50))
    sheet = f"deployment,path,start_s,end_s\nearly,{FIRST},0,0.5\nlate,{FIRST},0.5,1"
    results = recount_results(write_campaign(tmp_path, tracks), sheet)
    ReviewClient(results).apply_edit("review", start=0, stop=12)
    page = open_review(results)
    expect(page.page.locator(".deployments .status")).to_have_text(["unreviewed", "confirmed"])
    expect(page.page.locator(".peaks")).to_have_text(["2 fish", "1 fish"])
    page.page.get_by_role("button", name="Deployment").click()
    expect(page.page.locator(".deployments .name > a")).to_have_text(["early", "late"])
    page.page.get_by_role("link", name="late").click()
    assert int(page.page.wait_for_selector("canvas[data-step]").get_attribute("data-step")) >= 12


def test_full_species_names_leave_every_control_on_the_screen(tmp_path, open_review):
    client = ReviewClient(results := write_short_tracks(tmp_path, 12))
    for track in range(1, 12):
        client.apply_edit(
            "set_class", tracks=[track], class_name=f"Pomacentridae Neopomacentrus {'bankieri' * 3}{track}"
        )
    page = open_review(results)
    for route, selectors in {
        "deployments": [".deployments td:last-child"],
        PLAYER: [".counts th:last-child", ".queue li", "[data-command='review']", ".timeline"],
        "queue": ["[data-command='confirm']", ".question-crops figure", ".question-loop"],
    }.items():
        page.page.goto(f"{page.page.url.partition('#')[0]}#{route}")
        for selector in selectors:
            expect(page.page.locator(selector).first).to_be_in_viewport(ratio=0.99, timeout=30_000)
        assert page.page.evaluate("document.documentElement.scrollWidth") == VIEWPORT["width"]
