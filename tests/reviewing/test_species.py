"""The species screen: its routes, and the whole loop in Chromium."""

import csv

import fishray
from tests.reviewing.faulty_results import ReviewClient
from tests.support.species_results import ANTHIAS, SERGEANT, SNAPPER, read_max_ns, read_track_classes
from tests.support.tracked_results import query_rows

MARKUP = "<img src=x onerror=alert(1)>"
NO_THRESHOLDS = {"classify.min_familiarity": 0, "classify.min_probability": 0.01}


def list_offered_tracks(groups):
    return [(track["sequence"], track["track"]) for group in groups for track in group["tracks"]]


def post_names(client, tracks, class_name):
    return client.http.post("/api/species/names", json={"tracks": tracks, "class_name": class_name})


def get_suggestions(client, reload=False):
    return client.http.get("/api/species/suggestions", params={"reload": reload}).json()


def test_groups_are_by_similarity_at_first_and_by_suggestion_afterwards(species_campaign, embedded_results):
    client = ReviewClient(embedded_results, "north")

    def list_species(group):
        return {species_campaign.get_species(name)[track] for name, track in list_offered_tracks([group])}

    groups = get_suggestions(client, reload=True)["groups"]
    assert len(groups[0]["tracks"]) > 1
    assert (len(list_species(groups[0])), {group["className"] for group in groups}) == (1, {None})
    named = [(name, track) for name in ("north", "south") for track in (1, 2, 3)]
    for name, track in named:
        assert post_names(client, [(name, track)], species_campaign.get_species(name)[track]).is_success
    suggestions = get_suggestions(client)
    assert set(list_offered_tracks(suggestions["groups"])).isdisjoint(named)
    suggested = [(group["className"], list_species(group)) for group in suggestions["groups"] if group["className"]]
    assert len(suggested) >= 2
    assert all(species == {name} for name, species in suggested)
    assert (suggestions["isTrained"], suggestions["isPublished"]) == (True, False)
    assert set(read_track_classes(embedded_results, "north").values()) >= {None}

    assert client.http.post("/api/species/classifier", json={}).is_success
    assert get_suggestions(client, reload=True)["isPublished"]
    assert query_rows(embedded_results, "FROM track_classes WHERE source = 'model' AND class_name IS NOT NULL")


def test_undo_restores_every_sequence_and_naming_restores_a_deleted_track(embedded_results):
    client, tracks = ReviewClient(embedded_results, "north"), [("north", 1), ("south", 2)]
    post_names(client, tracks, None)
    assert 1 not in read_track_classes(embedded_results, "north")
    assert post_names(client, tracks, " Blue  wrasse").json() == {"className": "Blue wrasse"}
    assert read_track_classes(embedded_results, "south")[2] == "Blue wrasse"
    for _ in range(2):
        assert list_offered_tracks([client.http.post("/api/species/undo", json={}).json()["group"]]) == tracks
    assert query_rows(embedded_results, "FROM corrected_tracks") == []
    assert client.http.post("/api/species/undo", json={}).json() == {"error": "there is nothing to undo"}


def test_names_are_rejected_after_the_sequence_changed_elsewhere(embedded_results):
    client = ReviewClient(embedded_results, "north")
    get_suggestions(client, reload=True)
    client.apply_edit("set_class", tracks=[2], class_name="Cod")
    assert post_names(client, [("north", 1)], "Ray").status_code == 409
    assert post_names(client, [("north", 99)], "Ray").json() == {"error": "north has no track 99 with a crop"}
    assert get_suggestions(client, reload=True)["classes"] == [{"name": "Cod", "namedCount": 1, "predictedCount": 0}]
    assert post_names(client, [("north", 1)], "Ray").is_success


def test_screen_says_what_to_run_before_there_are_crops(results, open_review):
    open_review(results, "species").assert_text(".species .message", f"fishray classify {results}")


def name_offered_group(review, campaign):
    """Name the active group after its first crop, pulling out the other species. Return the named tracks."""
    tiles = review.page.locator(".species-group.active .species-tile").all()
    keys = [tile.get_attribute("data-track").split() for tile in tiles]
    names = [campaign.get_species(sequence)[int(track)] for track, sequence in keys]
    for tile, name in zip(tiles, names, strict=True):
        if name != names[0]:
            tile.locator(".species-crop").click()
    if review.page.locator(".species-group.active h2").inner_text() == f"{names[0]}?":
        review.press_keys("Enter")
    else:
        type_name(review, names[0].lower()[:3])
    review.wait_until_saved()
    return [(sequence, int(track)) for (track, sequence), name in zip(keys, names, strict=True) if name == names[0]]


def type_name(review, text):
    review.press_keys("c")
    review.page.locator("dialog input").fill(text)
    review.press_keys("Enter")
    review.assert_text("#notices", "track")


def test_naming_classifying_correcting_and_retracking_gives_the_right_counts(
    species_campaign, embedded_results, open_review, tmp_path
):
    results, expected = embedded_results, species_campaign.compute_max_ns()
    fishray.classify(results, classes=species_campaign.directory / "taxa.csv", overrides=NO_THRESHOLDS)
    review, named = open_review(results, "species"), []
    review.page.wait_for_function("() => document.querySelector('.species-crop img')?.naturalWidth > 0")
    while len({species_campaign.get_species(name)[track] for name, track in named}) < 3 or len(named) < 10:
        named += name_offered_group(review, species_campaign)
    assert {name for name, _ in named} == {"north", "south"}
    assert len(named) < 15

    review.page.get_by_role("button", name="Classify the campaign").click()
    review.assert_text(".species-panel footer", "The counts use this classifier")
    assert read_max_ns(results) == expected

    # The reviewer overrules the classifier on one of the tracks that it named.
    sql = "SELECT sequence_id, track_id, class_name FROM track_classes WHERE source = 'model' ORDER BY 1 DESC, 2"
    sequence, track, old_name = query_rows(results, sql)[0]
    new_name = SNAPPER if old_name != SNAPPER else ANTHIAS
    review.page.locator(".class-name", has_text=old_name).click()
    review.assert_text(".species-group.active h2", f"{old_name}?")
    review.wait_until_saved()
    for tile in review.page.locator(".species-group.active .species-tile").all():
        if tile.get_attribute("data-track") != f"{track} {sequence}":
            tile.locator(".species-crop").click()
    type_name(review, new_name.upper())
    review.wait_until_saved()

    fishray.track(results, tracker="linked")
    expected = species_campaign.compute_max_ns({(sequence, track): new_name})
    assert read_max_ns(results) == expected != species_campaign.compute_max_ns()
    fishray.export_globalarchive(results, tmp_path / "archive", campaign="test")
    rows = csv.DictReader((tmp_path / "archive/test_Count.csv").read_text("utf-8-sig").splitlines())
    genera = {ANTHIAS: "Pseudanthias", SERGEANT: "Abudefduf", SNAPPER: "Lutjanus"}
    assert {(row["Sample"], row["Genus"]): int(row["Count"]) for row in rows} == {
        (name, genera[species]): max_n for (name, species), max_n in expected.items() if max_n
    }


def test_pulling_out_renaming_and_opening_the_player(embedded_results, open_review):
    review = open_review(embedded_results, "species")
    tiles = review.page.locator(".species-group.active .species-tile")
    review.assert_text(".species-group.active h2", "Similar tracks")
    key = tiles.first.get_attribute("data-track")
    review.press_keys("ArrowRight", " ")
    type_name(review, MARKUP)
    review.wait_until_saved()
    review.assert_text(".species-group.active h2", "Pulled out")
    assert [tile.get_attribute("data-track") for tile in tiles.all()] == [key]

    review.press_keys("1", expected_notice=f"1 track: {MARKUP}")
    review.page.locator(".class-name", has_text=MARKUP).click()
    review.page.locator("button.rename").click()
    review.page.locator("dialog input").fill("Wrasse")
    review.press_keys("Enter")
    review.assert_text(".species-group h2", "Wrasse")
    track, sequence = key.split()
    assert read_track_classes(embedded_results, sequence)[int(track)] == "Wrasse"

    review.page.locator(f"[data-track='{key}'] a").click()
    review.assert_text(".top h1", sequence)
    review.assert_text(".panel", "Wrasse")
