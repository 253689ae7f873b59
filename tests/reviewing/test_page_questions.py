"""In Chromium: the campaign queue, the audit, and labelling videos that no model has analysed."""

import pytest

import fishray
from fishray.auditing.sample import list_audit_frames
from fishray.results.store import Results
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene
from tests.reviewing.faulty_results import ReviewClient, make_track, write_campaign
from tests.support.archives import FAST_OVERRIDES, use_serial_executor
from tests.support.tracked_results import query_rows

FISH, FALSE_BOX, WEAK_BOX = (5, 36, 25, 50), (50, 36, 70, 50), (95, 36, 115, 50)
TRACKS = [
    *make_track(1, range(30), FISH, "a.mp4"),
    *make_track(2, range(10, 20), FALSE_BOX, "a.mp4", score=0.4),
    *make_track(1, range(30), FISH, "b.mp4"),
    *make_track(None, range(12, 16), WEAK_BOX, "b.mp4", score=0.3),
]


def correct_frame(page, video_id, frame):
    """The false box of `a.mp4` is gone after the first answer. The second fish of `b.mp4` has only weak detections."""
    if video_id == "a.mp4" and page.page.locator(".question-crops figure").count() == 2:
        page.click_box(FALSE_BOX)
        page.assert_text(".question-prompt h1", "1 fish here?")
    elif video_id == "b.mp4" and 12 <= frame < 16:
        page.click_box(WEAK_BOX)
        page.assert_text(".question-prompt h1", "2 fish here?")


def answer_all_questions(page):
    frames = []
    while page.page.wait_for_selector(".question:not(.waiting), main.message h1").text_content().count("here?"):
        frames.append(page.wait_for_question())
        correct_frame(page, *frames[-1])
        page.press_keys("Enter")
    page.wait_until_saved()
    return frames


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_the_queue_confirms_a_campaign(storage, tmp_path, open_review, request):
    results = write_campaign(tmp_path, TRACKS, request.getfixturevalue("s3_bucket") if storage == "s3" else None)
    page = open_review(results)
    page.assert_text(".next", "left")
    page.press_keys("n")
    page.page.wait_for_selector(".question-loop canvas[data-frames]")
    frames = answer_all_questions(page)
    page.assert_text("main.message", "More checking is unlikely to change MaxN")
    page.assert_text(".work", "2 of 2 confirmed")
    assert len(frames) == len(set(frames)) < 10
    sql = "SELECT deployment, max_n, track_count > 1, review_status FROM counts ORDER BY 1"
    assert query_rows(results, sql) == [("a", 1, False, "confirmed"), ("b", 2, True, "confirmed")]
    assert query_rows(results, "SELECT DISTINCT x1, y1, x2, y2 FROM labels WHERE x1 > 30") == [WEAK_BOX]


def test_an_answer_can_be_undone_and_a_stale_one_is_reported(tmp_path, open_review):
    page = open_review(results := write_campaign(tmp_path, TRACKS), "queue")
    first = page.wait_for_question()
    page.press_keys("1", "Enter")
    assert page.wait_for_question() != first
    page.press_keys("Control+z")
    assert page.wait_for_question() == first
    assert query_rows(results, "SELECT DISTINCT review_status FROM counts") == [("unreviewed",)]
    ReviewClient(results, first[0][0]).apply_edit("accept", tracks=[1])
    page.press_keys("Enter")
    page.assert_text("#failures", f"in frame {first[1]} of {first[0]}: the sequence was edited elsewhere")
    for _ in range(2):
        page.wait_for_question()
        page.press_keys("s")
    page.assert_text("main.message", "Only skipped questions are left")
    assert query_rows(results, "FROM labels") == []


def test_the_audit_presents_its_sample_in_order_and_ends_in_an_estimate(tmp_path, open_review):
    page = open_review(results := write_campaign(tmp_path, TRACKS), "audit")
    page.page.get_by_label("Frames").fill("24")
    page.page.get_by_role("button", name="Draw the sample").click()
    skipped = page.wait_for_question()
    page.press_keys("s")
    frames = answer_all_questions(page)
    assert [skipped, *frames] == [(each.video_id, each.frame) for each in list_audit_frames(Results(results))]
    estimate = fishray.audit(results).estimates[0]
    page.assert_text(".estimates tbody", f"fish{estimate.mean_count:.2f}")
    assert estimate.mean_count == pytest.approx(64 / 60, abs=0.15)


def test_a_video_without_a_model_is_labelled_by_a_click_and_a_key(tmp_path, open_review, monkeypatch):
    videos, results, size = tmp_path / "videos", tmp_path / "results", (384, 216)
    scene = Scene(seed=4, fish_count=1, duration_s=4, size=size)
    record_scene(scene, [videos / "dive.mp4"], 40, 10)
    page = open_review(results, videos=videos)
    page.assert_text(".deployments", "not analysed")
    page.page.get_by_role("link", name="dive").click()
    page.page.wait_for_selector("canvas[data-step]")
    page.image_size = size
    page.page.set_default_timeout(180_000)
    page.seek_to_step(8)
    page.click_box(*scene.render_frame(1.6).boxes.values())
    page.page.wait_for_selector(".selection .chip")
    page.press_keys("f")
    page.page.wait_for_selector("canvas[data-step='10']")
    page.press_keys("Escape", expected_notice="Followed track 1")
    assert len(ReviewClient(results, "dive").get_boxes()) < 12, "following was not stopped"
    page.seek_to_step(8)
    page.press_keys("[", "ArrowRight", "ArrowRight", "]", "r", expected_notice="Marked 3 frame(s)")
    sql = "SELECT frame, x1, y1, x2, y2 FROM labels ORDER BY 1"
    assert [frame for frame, *_ in query_rows(results, sql)] == [16, 18, 20]
    for frame, *box in (labels := query_rows(results, sql)):
        assert box == pytest.approx(list(*scene.render_frame(frame / 10).boxes.values()), abs=12)
    assert query_rows(results, "SELECT max_n, source, review_status FROM counts") == [(1, "labels", "partial")]
    use_serial_executor(monkeypatch)
    fishray.run(videos, results, "starter", overrides=FAST_OVERRIDES)
    assert query_rows(results, sql) == labels
