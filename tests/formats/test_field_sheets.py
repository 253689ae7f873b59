"""Sheets as field teams write them: window headings, encodings and contradictory rows."""

import random

import pytest

from fishray.errors import FishrayError
from fishray.formats.deployments import read_deployment_sheet, read_group_counts, read_segments
from fishray.formats.taxa import read_taxa
from tests.support.fuzzing import mutate_bytes

FIELD_SHEET = """OpCode,Site,Latitude,Date,Time,Depth (m),Time on bottom,Soak (min),Water temp (°C),Comments
BRUV01,Récif Nord,34° 30' S,14/03/2026,9:15,31.5,0:00:02,60,19.5,
"""
FIELD_VALUES = {"site": "Récif Nord", "latitude": -34.5, "date": "2026-03-14", "time": "09:15:00", "depth_m": 31.5}
FIELD_VALUES |= {"window_start_s": 2, "window_end_s": 3602, "water_temp_c": 19.5}


@pytest.fixture
def write_sheet(tmp_path):
    def write_file(content):
        (tmp_path / "sheet.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / "sheet.csv")

    return write_file


@pytest.fixture
def read_values(write_sheet):
    return lambda content, **options: [
        row.values for row in read_deployment_sheet(write_sheet(content), None, **options)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_field_sheet_is_read_in_each_encoding(read_values, encoding, newline):
    assert read_values(FIELD_SHEET.replace("\n", newline).encode(encoding)) == [FIELD_VALUES]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("site", ["é", "µ°±²§", "Ålesund – Øy", "São Tomé"])
def test_short_text_is_decoded_exactly(read_values, encoding, site):
    assert read_values(f"path,site\na,{site}".encode(encoding)) == [{"site": site}]


@pytest.mark.parametrize("content", [b"path,site\na,\x81\x8d", "path,site\na,b".encode("utf-16-le")])
def test_other_encodings_are_rejected(read_values, content):
    with pytest.raises(FishrayError, match=r"sheet\.csv: not UTF-8, UTF-16 or Windows-1252"):
        read_values(content)


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("Start time,End time", "0:01:30,1:31:30"),
        ("start time,soak time (s)", "0:01:30,5400"),
        ("TimeStart (mins),TimeEnd (mins)", "1.5,91.5"),
        ("Time on bottom,Time off bottom", "0:01:30,1:31:30"),
        ("Time on seabed (mm:ss),Soak (h)", "01:30,1.5"),
        ("Period start [hh:mm:ss],Soak duration (hh:mm)", "00:01:30,1:30"),
        ("Begin,Finish time", "90 s,91.5 min"),
    ],
)
def test_window_headings_are_understood(read_values, write_sheet, headings, cells):
    text = f"OpCode,{headings}\nA,{cells}"
    assert read_values(text) == [{"window_start_s": 90, "window_end_s": 5490}]
    assert [(row.start_s, row.end_s) for row in read_segments(write_sheet(text))] == [(90, 5490)]


@pytest.mark.parametrize(
    "heading",
    ["duraton", "Strat time", "start tmie", "SoakTme", "Bottom time", "Start frame", "Settling time", "from", "End 2"],
)
def test_an_unused_column_that_resembles_a_window_is_rejected(read_values, heading):
    with pytest.raises(FishrayError, match=rf"sheet\.csv: column B '{heading}' looks like part of the counting window"):
        read_values(f"OpCode,{heading}\nA,5")
    assert list(read_values(f"OpCode,Note {heading}\nA,5")[0].values()) == [5]


def test_a_misspelt_column_of_a_group_count_sheet_is_rejected(write_sheet):
    with pytest.raises(FishrayError, match="column C 'duraton' looks like"):
        read_group_counts(write_sheet("video,count,duraton\na,3,0:01:00"))


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        *((name, "5") for name in ("Start depth", "end_lat", "start_m", "Sea state", "state", "spot", "top", "trend")),
        *((name, "5") for name in ("strata", "Bottom", "Bottom temp", "count_min", "length_min", "Video duration")),
        *(("Time in", "9:15"), ("Start time (UTC)", "9:15"), ("Started", "2026-03-14"), ("Finished", "yes")),
    ],
)
def test_other_columns_are_copied(read_values, heading, cell):
    assert list(map(str, read_values(f"OpCode,{heading}\nA,{cell}")[0].values())) == [cell]


def test_metadata_without_windows_keeps_time_columns_as_data(read_values):
    values = read_values("Sample,Start time,End,Bottom time\nA,9:15,10:15,60", has_windows=False)
    assert values == [{"start_time": "9:15", "end": "10:15", "bottom_time": 60}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,Time on bottom (min)\na,60", "column B .* may be the window's start or its duration"),
        ("path,Start (mm:ss)\na,4.30", "cell B2 .* a time with a colon"),
        ("path,Ends\na,60", "column B 'Ends' has no unit"),
        ("path,Soak\na,60", "cell B2 .* no unit"),
        ("path,End time,Soak (min)\na,0:30:00,60", r"disagree: cell B2 \(End time\), cell C2 \(Soak"),
        ("Sample,Latitude\ns,60.1\ns,60.9", r"row 3, cell B3 .* is 60.9, but 60.1 in .*row 2, cell B2"),
        ("Sample,bait\ns,squid\nt,crab\ns,\ns,crab", "row 5, cell B5 .* 'squid' in .*row 2"),
        ("Sample,Soak (min)\ns,60\ns,30", "row 3, cell B3 .*row 2, cell B2"),
        ("Sample,path,site\ns,a,North\ns,b,South", "row 3, cell C3 .*row 2"),
        ("Sample,path,camera,depth\ns,a,L,10\ns,b,R,30", "row 3, cell D3 .*row 2"),
    ],
)
def test_ambiguous_and_contradictory_cells_are_named(read_values, text, cause):
    with pytest.raises(FishrayError, match=rf"sheet\.csv.*{cause}"):
        read_values(text)


@pytest.mark.parametrize(
    "text",
    [
        "Sample,site,depth\ns,North,5\ns,north,5.0",
        "Sample,path,latitude,time\ns,a,60.1,9:00\ns,b,60.2,9:30",
        "Sample,path,camera,card\ns,a,L,1\ns,b,R,2",
    ],
)
def test_compatible_rows_are_accepted(read_values, text):
    assert len(read_values(text)) == 2


def test_taxa_are_compared_without_invisible_characters(write_sheet):
    text = "class,scientific name\nblue\xa0cod\u200b,Parapercis\u202fcolias\n"
    assert read_taxa(write_sheet(text))["blue cod"].scientific_name == "Parapercis colias"
    with pytest.raises(FishrayError, match="row 3: 'blue cod' already has another taxon, in row 2"):
        read_taxa(write_sheet(text + "blue cod,Gadus"))


@pytest.mark.parametrize(
    ("read_rows", "text"),
    [
        (lambda path: read_deployment_sheet(path, None), FIELD_SHEET),
        (
            lambda path: read_deployment_sheet(path, None),
            "path;camera;offset_s;ignore;line\na;L;1,5;0 0 9 9;vertical\n",
        ),
        (read_group_counts, "video,start,end,count\na,0:00:01,0:00:09,3\n"),
        (read_taxa, "class,family,genus,species\nfish,Sparidae,Pagrus,auratus\n"),
    ],
    ids=["field", "cameras", "groups", "taxa"],
)
def test_a_mutated_sheet_is_read_or_rejected_with_its_name(write_sheet, read_rows, text):
    generator, outcomes = random.Random(0), set()
    for _ in range(60):
        path = write_sheet(mutate_bytes(text.encode(generator.choice(["utf-8", "cp1252", "utf-16"])), generator))
        try:
            read_rows(path)
            outcomes.add("read")
        except FishrayError as error:
            assert str(error).startswith(path)
            outcomes.add("rejected")
    assert outcomes == {"read", "rejected"}
