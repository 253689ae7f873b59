"""The report, in Chromium."""

import base64
import io
import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fishray
from fishray.analysis.report_charts import draw_abundance_charts
from fishray.analysis.report_data import ReportData
from fishray.results.manifest import invalidate_sequences
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos, write_videos
from tests.support.audits import write_labels
from tests.support.clips import read_frame_number
from tests.support.printing import assert_fits_a4
from tests.support.species_results import SNAPPER
from tests.support.tracked_results import BROKEN, EMPTY, FIRST, REEF, SECOND, recount_results, write_survey

MARKUP = "</script><img src=x onerror=alert(1)>\"'"


@pytest.fixture
def open_report(open_page):
    return lambda results, **options: open_page(fishray.report(results, **options))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return write_survey(tmp_path_factory.mktemp("survey"))


def read_summaries(page):
    return [" ".join(text.split()) for text in page.locator(".deployment summary").all_inner_texts()]


def read_figure_frame_number(figure):
    image = base64.b64decode(figure.locator("img").get_attribute("src").partition(",")[2])
    return read_frame_number(np.asarray(Image.open(io.BytesIO(image))))


def update_video(results, video_id, **columns):
    store = Results(results)
    videos = [replace(video, **columns) if video.video_id == video_id else video for video in read_videos(store)]
    write_videos(store, videos, {})


def set_video_model(results, video_id, model, detect_key, settings):
    store = Results(results)
    store.write_table("detections", video_id, store.read_table("detections", video_id), settings | {"model": model})
    update_video(results, video_id, model=model, detect_key=detect_key)


def test_one_model_is_stated_once(open_report, tmp_path):
    results = write_survey(tmp_path)
    for video_id, detect_key in {FIRST: "key", SECOND: "key", EMPTY: "key@15"}.items():
        set_video_model(results, video_id, "models/new.pt", detect_key, {"fps": 5})
    update_video(results, BROKEN, model="old.pt")
    page = open_report(results)
    assert page.inner_text(".subtitle").startswith("Model or source: new.pt ·")
    assert not page.locator("#models").count()


@pytest.mark.parametrize(("model", "fps", "settings"), [("new.pt", 5, ["", ""]), ("old.pt", 1, ["fps: 5", "fps: 1"])])
def test_mixed_models_are_shown_by_deployment(open_report, tmp_path, model, fps, settings):
    results = write_survey(tmp_path)
    for video_id in (FIRST, EMPTY):
        set_video_model(results, video_id, "old.pt", "old-key", {"fps": 5, "image_size": 640})
    set_video_model(results, SECOND, model, "new-key", {"fps": fps, "image_size": 640})
    Results(results).get_file("detections", FIRST).write(b"damaged")
    page = open_report(results)

    assert page.inner_text(".subtitle").startswith("2 models or detection settings")
    assert [row.locator("td").all_inner_texts() for row in page.locator("#models tbody tr").all()] == [
        ["model 1", "old.pt", settings[0], "2", f"{REEF}, sand"],
        ["model 2", model, settings[1], "1", REEF],
    ]
    assert read_summaries(page)[1:] == [
        f"{REEF} model 1 · model 2 · 4 s 2 cod 1 ray not reviewed complete",
        "sand model 1 · 2 s 0 seen not reviewed complete",
    ]


def test_videos_that_were_not_updated_are_gaps_and_keep_their_counts(open_report, tmp_path):
    results = write_survey(tmp_path)
    update_video(results, FIRST, update_status="conflict", update_error="another recording is at this path")
    update_video(results, EMPTY, update_status="pending")
    page = open_report(results)
    assert page.locator("#gaps td").all_inner_texts()[3:] == [
        *("update conflict", FIRST, "another recording is at this path. Its earlier results are shown."),
        *("update pending", EMPTY, "It awaits detection again. Its earlier results are shown."),
    ]
    assert read_summaries(page)[1] == f"{REEF} 4 s 2 cod 1 ray not reviewed complete"


def test_failed_empty_and_counted_deployments_all_differ(open_report, results):
    page = open_report(results)
    assert read_summaries(page) == [
        "broken – not analysed",
        f"{REEF} 4 s 2 cod 1 ray not reviewed complete",
        "sand 2 s 0 seen not reviewed complete",
    ]
    assert page.locator("#gaps td").all_inner_texts() == ["failed", BROKEN, "moov atom not found"]
    assert page.locator("#classes tbody tr").first.inner_text().split() == ["cod", "1", "of", "2", "1.00", "2"]


def test_the_evidence_is_the_frame_of_max_n_with_the_counted_boxes(open_report, results):
    page = open_report(results)
    figures = page.locator("figure").all()

    assert list(map(read_figure_frame_number, figures)) == [18, 36]
    assert [figure.locator(".box").count() for figure in figures] == [2, 1]
    assert f"{SECOND} at 0:00.6, frame 18" in figures[0].inner_text()
    figures[0].click()
    image, box = (page.locator(f"dialog {selector}").first.bounding_box() for selector in ("img", ".box"))
    assert (box["x"] - image["x"]) / image["width"] * 128 == pytest.approx(28.25, abs=1)
    page.keyboard.press("Escape")
    page.uncheck("#boxes")
    assert not figures[0].locator(".box").first.is_visible()


def test_evidence_excludes_boxes_in_ignore_regions(open_report, tmp_path):
    page = open_report(recount_results(write_survey(tmp_path), ignore_regions="0 30 128 41"))
    assert page.locator("figure").first.locator("title").all_text_contents() == ["Ignored", "Track 2, score 0.90"]


def test_names_are_escaped(open_report, tmp_path):
    quoted = '"' + MARKUP.replace('"', '""') + '"'
    results = write_survey(tmp_path, classes=(MARKUP, "{{ 7 * 7 }}"))
    page = open_report(recount_results(results, f"deployment,file,site\n{quoted},reef,{quoted}\n"), title=MARKUP)
    assert page.locator("h1").inner_text() == MARKUP
    assert read_summaries(page)[0] == f"{MARKUP} {MARKUP} · 4 s 2 {MARKUP} 1 {{{{ 7 * 7 }}}} not reviewed complete"
    assert page.locator("img").count() == 2


def test_changed_video_omits_only_its_image(open_report, tmp_path):
    results = write_survey(tmp_path)
    (tmp_path / "videos" / SECOND).write_bytes(b"another video")
    changed, intact = open_report(results).locator("figure").all()
    assert "not the video that these results were made from" in changed.inner_text()
    assert [changed.locator("img").count(), changed.locator(".box").count(), intact.locator("img").count()] == [0, 2, 1]


def test_invalidated_counts_are_flagged_out_of_date(open_report, tmp_path):
    results = write_survey(tmp_path)
    invalidate_sequences(Results(results), [REEF])
    page = open_report(results, deployments=[REEF])
    assert read_summaries(page) == [f"{REEF} 4 s 2 cod 1 ray not reviewed out of date"]
    assert not page.locator("figure").count()


def test_omitted_image_count_is_shown(open_report, results):
    page = open_report(results, pictures=1)
    assert page.locator("figcaption b").all_inner_texts() == ["MaxN 2 · cod"]
    assert "1 evidence frame" in page.inner_text("#deployments")


def test_long_report_loads_images_lazily(open_report, tmp_path):
    sheet = "deployment,file\nA,reef\n" + "".join(f"lost {number},lost-{number}.mp4\n" for number in range(40))
    page = open_report(recount_results(write_survey(tmp_path), sheet))
    assert not page.locator("img[src]").count()
    assert page.locator("#gaps .badge", has_text="missing").count() == 40
    page.click(".deployment summary")
    page.wait_for_function("() => document.images[0].naturalWidth == 128", timeout=5000)


def write_counts(directory, rows, class_names=(), statuses=None):
    """Write a results directory that has only `rows` of `counts`, and one video per deployment."""
    results, names = Results(directory), list(dict.fromkeys(row["deployment"] for row in rows))
    common = {"counted": True, "counts_key": "k", "complete": True, "effort_s": 3600, "source": "tracks"}
    common |= {"date": "2024-02-02", "depth_m": 2}
    results.write_rows("deployments", [common | {"deployment": name, "sequence_id": name} for name in names], {})
    results.write_rows("counts", [common | row for row in rows], {})
    for table in ("crossings", "groups", "frame_counts", "time_bins"):
        results.write_rows(table, [], {})
    for table, name in itertools.product(("frame_counts", "time_bins"), names):
        shutil.copy(results.get_file(table).url, results.get_file(table, name).url)
    for table in ("frame_counts", "time_bins"):
        results.get_file(table).delete()
    statuses = dict.fromkeys(names, "ok") | (statuses or {})
    videos = (Video(name, name, name, status=statuses[name], class_names=list(class_names)) for name in names)
    write_videos(results, videos, {})
    return directory


def read_names(page):
    return page.locator(".deployment .name b").all_inner_texts()


def read_class_rows(page):
    return [" ".join(text.split()) for text in page.locator("#classes tbody tr:visible").all_inner_texts()]


@pytest.mark.parametrize(("unnamed_count", "expected"), [(0, "bream 1 of 5 2.20 11"), (3, "bream 1 of 5 4 ≥ 2.20 11")])
def test_species_named_in_one_deployment_is_averaged_over_all(open_report, tmp_path, unnamed_count, expected):
    rows = [{"deployment": name, "class_name": "fish", "max_n": unnamed_count} for name in "abcde"]
    rows += [{"deployment": "a", "class_name": "bream", "max_n": 11}, {"deployment": "failed", "class_name": "fish"}]
    *unnamed, bream = read_class_rows(open_report(write_counts(tmp_path, rows, ["fish"])))
    assert bream == expected
    assert unnamed == (["fish (unnamed) 5 of 5 0 3.00 3"] if unnamed_count else [])


def test_search_matches_statuses_whole_numbers_and_unaccented_text(open_report, tmp_path):
    classes = {"drop-02": "Mérou", "drop-12": "cod", "drop-20": "cod fry", "reef 2": "ray"}
    rows = [{"deployment": name, "class_name": value, "max_n": 2} for name, value in classes.items()]
    rows[1] |= {"complete": False}
    page = open_report(write_counts(tmp_path, rows, statuses={"drop-12": "partial"}))
    searches = {
        "2": ["drop-02", "reef 2"],
        "partial": ["drop-12"],
        "drop complete": ["drop-02", "drop-20"],
        "MEROU": ["drop-02"],
        "2024-02 cod": ["drop-12", "drop-20"],
        "not reviewed": list(classes),
        "reviewed": [],
        "1": ["drop-12"],
    }
    for text, expected in searches.items():
        page.fill("#search", text)
        assert read_names(page) == expected, text
    page.click("#classes a[data-class=cod]")
    assert read_names(page) == ["drop-12"]


def test_92_taxa_can_be_sorted_filtered_and_printed(open_report, tmp_path):
    names = [f"Pseudochromidae Pseudoplesiops multisquamatus{number}" for number in range(92)]
    rows = [{"deployment": "a", "class_name": name, "max_n": 1 + 20 * index} for index, name in enumerate(names)]
    page = open_report(write_counts(tmp_path, rows))

    assert len(read_class_rows(page)) == 12 and read_class_rows(page)[0].endswith("91 1 of 1 1,821.00 1,821")
    page.click("#classes th >> text=Highest")
    page.click("#classes th >> text=Highest")
    assert [row.split()[-1] for row in read_class_rows(page)[:7]] == ["1", "21", "41", "61", "81", "101", "121"]
    page.fill("#class-search", "TUS9 pseudo")
    assert len(read_class_rows(page)) == 3
    page.fill("#class-search", "")
    page.click("#all-classes")
    assert len(read_class_rows(page)) == 92
    page.reload()
    assert_fits_a4(page)
    assert len(read_class_rows(page)) == 92


def test_printed_long_report_has_every_evidence_frame(open_report, tmp_path):
    sheet = "deployment,file\nZ,reef\n" + "".join(f"lost {number},lost-{number}.mp4\n" for number in range(40))
    page = open_report(recount_results(write_survey(tmp_path), sheet, line="vertical"))

    assert page.pdf(format="A4").count(b"/Subtype /Image") == 2

    assert len(read_names(page)) == 40 and not page.locator("details[open]").count()
    assert_fits_a4(page)


def test_audit_is_shown_or_its_absence_is_stated(open_report, tmp_path):
    results = recount_results(write_survey(tmp_path), f"deployment,file,site\nA,reef,north\nB,{EMPTY},south\n")
    assert "No audit has been done" in open_report(results, pictures=0).inner_text("#audit")
    fishray.audit(results, 1000)
    assert "too few frames are checked" in open_report(results, pictures=0).inner_text("#audit")
    write_labels(results, ["cod"])
    page = open_report(results, pictures=0)
    cells = page.locator("#audit tbody tr").first.locator("td").all_inner_texts()
    assert cells == ["all animals", "180", "1.00", "1.00 to 1.00", "0.77", "-0.23", "-0.23 to -0.23"]
    assert "south" in page.text_content("#audit details")
    assert "-1.00" in open_report(results, pictures=0, deployments=["B"]).inner_text("#audit")
    (results / "audit/sample.json").write_text("")
    assert "sample.json: cannot be read" in open_report(results, pictures=0).inner_text("#audit")


def test_a_thousand_deployments_can_be_paged_ordered_and_searched(open_report, tmp_path):
    write_counts(tmp_path, [{"deployment": f"drop-{n:04}", "class_name": "cod", "max_n": n % 997} for n in range(1000)])
    page = open_report(tmp_path)

    assert len(read_summaries(page)) == 40
    page.click("#more")
    assert page.inner_text("#shown") == "Showing 80 of 1,000"
    page.select_option("#order", "maxn")
    assert read_summaries(page)[0].startswith("drop-0996")
    page.fill("#search", "DROP-0777 cod")
    assert read_summaries(page) == ["drop-0777 2024-02-02 · 2 m · 60 min 777 cod not reviewed complete"]


@pytest.mark.parametrize("bin_s", [60, 0.1])
def test_abundance_line_breaks_at_a_missing_chapter(tmp_path, bin_s):
    def count_line_segments(sheet):
        store = Results(recount_results(results, sheet, bin_s=bin_s))
        deployment = ReportData.from_results(store, ["A"]).deployments[0]
        return draw_abundance_charts(store, deployment, []).sparkline.count("M")

    results = write_survey(tmp_path)
    assert count_line_segments(f"deployment,file,offset_s\nA,reef,0\nA,{EMPTY},4\n") == 1
    assert count_line_segments(f"deployment,file,offset_s\nA,reef,0\nA,{EMPTY},6\n") == 2


def test_species_are_unknown_until_the_tracks_are_named(open_report, species_campaign, embedded_results):
    snappers = [track for track, name in species_campaign.get_species("north").items() if name == SNAPPER]
    species_campaign.name_tracks(embedded_results, "north", snappers)
    max_n = species_campaign.compute_max_ns()["north", SNAPPER]

    page = open_report(embedded_results, pictures=0)

    assert f"{SNAPPER} 1 of 3 1 ≥ {max_n / 3:.2f} {max_n}" in read_class_rows(page)
    assert page.inner_text("#classes tfoot").startswith("All animals together")
    for name in ("north", "south"):
        species_campaign.name_tracks(embedded_results, name, species_campaign.get_species(name))
    assert f"{SNAPPER} 1 of 3 {max_n / 3:.2f} {max_n}" in read_class_rows(open_report(embedded_results, pictures=0))
