import unicodedata

import pytest

from fishray.classification.class_list import ClassList, add_class, get_class_list_file, rename_class
from fishray.errors import FishrayError, UsageError
from fishray.formats.taxa import Taxon, read_taxa
from fishray.results.store import Results
from tests.support.tracked_results import write_survey

SNAPPER = Taxon("Sparidae", "Chrysophrys", "auratus")


def read_class_list(tmp_path, text, base=None):
    (tmp_path / "taxa.csv").write_text(text)
    return (base or ClassList()).add_taxa(read_taxa(str(tmp_path / "taxa.csv"), is_class_list=True))


@pytest.mark.parametrize("text", ["mérou BRUN", unicodedata.normalize("NFD", "Mérou brun"), " merou_brun "])
def test_lookup_ignores_case_unicode_form_and_accents(text):
    assert ClassList().add_names(["Mérou brun", text]).names == ["Mérou brun"]


def test_voicing_marks_distinguish_japanese_names():
    assert ClassList().add_names(["ハタ", "バタ", "ﾊﾀ"]).names == ["ハタ", "バタ"]


def test_completion_matches_word_prefixes_and_ranks_leading_matches_first():
    classes = ClassList().add_names(["Blue wrasse", "Wrasse", "Chaetodon lunulatus", "Chaetodon trifascialis"])
    assert classes.complete_name("wr") == ["Wrasse", "Blue wrasse"]
    assert classes.complete_name("ch LUN") == ["Chaetodon lunulatus"]


def test_sheet_may_give_only_names_or_only_taxa(tmp_path):
    assert read_class_list(tmp_path, "class_name\nCod\nRay\n").names == ["Cod", "Ray"]
    classes = read_class_list(tmp_path, "family,genus,species\nSparidae,Chrysophrys,auratus\nLabridae,,\n")
    assert classes.taxa == {"Chrysophrys auratus": SNAPPER, "Labridae": Taxon("Labridae")}


def test_sheet_gives_typed_classes_their_taxon_and_eventmeasure_names_resolve(tmp_path):
    typed = ClassList().add_names(["snapper", "Pseudocaranx dentex"])
    rows = "Snapper,Sparidae,Chrysophrys,auratus\nTrevally,Carangidae,Pseudocaranx,dentex\n"
    classes = read_class_list(tmp_path, "class_name,family,genus,species\n" + rows, typed)
    assert classes.names == ["Snapper", "Pseudocaranx dentex"]
    assert classes.find_name("Sparidae Chrysophrys auratus") == "Snapper"
    assert classes.find_name("trevally") == "Pseudocaranx dentex"


def test_genus_and_family_classes_have_members_but_a_morphospecies_has_none():
    names = ["Labridae Coris auricularis", "Labridae Coris spp", "Labridae Coris sp1", "Labridae", "Cod"]
    classes = ClassList().add_names(names)
    assert classes.list_members(names[1]) == [names[0], names[2]]
    assert classes.list_members("Labridae") == names[:3]
    assert classes.list_members(names[2]) == classes.list_members("Cod") == []


def test_former_names_follow_renames_and_merges():
    classes = ClassList().add_taxa({"Snaper": SNAPPER, "Pinky": Taxon()})
    classes = classes.rename_class("snaper", "Snapper").rename_class("Pinky", "SNAPPER").rename_class("pinky", "Tāmure")
    assert classes.taxa == {"Tāmure": SNAPPER}
    assert {classes.resolve_name(name) for name in ("Snaper", "Pinky", "snapper")} == {"Tāmure"}
    assert classes.add_taxa({"Pinky": Taxon("Labridae")}).taxa == {"Tāmure": SNAPPER}


@pytest.mark.parametrize("text", ["", " _ ", "Not an animal", "a\x1bb", "x" * 201])
def test_invalid_names_are_rejected(text):
    with pytest.raises(UsageError):
        ClassList().add_names([text])


def test_typed_names_are_stored_except_the_detectors_classes(tmp_path):
    results = Results(write_survey(tmp_path))
    assert add_class(results, "COD") == "cod"
    assert not get_class_list_file(results).exists()
    assert [add_class(results, text) for text in ("Blue  wrasse", "blue-wrasse")] == ["Blue wrasse"] * 2
    assert rename_class(results, "blue wrasse", "Wrasse") == "Wrasse"
    assert ClassList.from_results(results).names == ["Wrasse"]
    with pytest.raises(UsageError, match="class of the detector"):
        rename_class(results, "Wrasse", "Ray")
    with pytest.raises(UsageError, match=r"no class 'Wrase' \(the nearest is 'Wrasse'\)"):
        rename_class(results, "Wrase", "Other")
    get_class_list_file(results).write(b"{")
    with pytest.raises(FishrayError, match=r"classes\.json: not a class list"):
        ClassList.from_results(results)
