import contextlib
import datetime

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.errors import FishrayError
from fishray.formats.deployments import read_deployment_sheet
from fishray.formats.tabular import reader as sheet
from fishray.formats.tabular.cells import (
    parse_date_time,
    parse_degrees,
    parse_nonnegative_integer,
    parse_number,
    parse_seconds,
)

CLEAN = """deployment,path,start_s,end_s,latitude,depth_m,date,bait,tag,temperature
007,reef/a.mp4,90,3690,-34.5,12.5,2026-03-14,sardine,01,18.25
Süd,reef/b,,,-34.25,8,2026-03-15,=1+1,02,
"""
FIRST = {"window_start_s": 90, "window_end_s": 3690, "latitude": -34.5, "depth_m": 12.5, "date": "2026-03-14"}
SECOND = {"latitude": -34.25, "depth_m": 8, "date": "2026-03-15"}
EXPECTED = [
    ("007", "reef/a.mp4", FIRST | {"bait": "sardine", "tag": "01", "temperature": 18.25}),
    ("Süd", "reef/b", SECOND | {"bait": "=1+1", "tag": "02"}),
]
VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
    "tabs and Windows line ends": CLEAN.replace(",", "\t").replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + CLEAN,
    "title and empty rows": "Survey, March\n\nsep=,\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "padded": CLEAN.replace(",", " , ").replace("\n", ",,\n"),
    "other headings": CLEAN.replace("deployment,path,start_s", "OpCode,File Name,Start (s)").replace("bait", "BAIT"),
    "clock times": CLEAN.replace("start_s,end_s", "Window start,duration").replace("90,3690", "0:01:30,60 min"),
    "minutes": CLEAN.replace("start_s,end_s", "start_min,end_min").replace("90,3690", "1.5,61.5"),
    "units and month names": CLEAN.replace("-34.5,12.5,2026-03-14", "34° 30' S,12.5 m,14 March 2026"),
    "days past twelve": CLEAN.replace("2026-03-14", "14/03/2026").replace("2026-03-15", "3/15/2026"),
    "decomposed accents": CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}"),
    "separate directory column": CLEAN.replace("path", "folder,file").replace("reef/", "reef,"),
    "not available": CLEAN.replace("b,,,", "b,NA,n/a,"),
}


def read_csv_text(tmp_path, text, date_order=None):
    (tmp_path / "sheet.csv").write_bytes(text.encode())
    return read_rows(tmp_path / "sheet.csv", date_order)


def read_rows(path, date_order=None):
    return [(row.deployment, row.path, row.values) for row in read_deployment_sheet(str(path), date_order)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_as_the_clean_file(tmp_path, variant):
    assert read_csv_text(tmp_path, VARIANTS[variant]) == EXPECTED


def test_a_workbook_reads_as_the_clean_file(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the survey"])
    times = datetime.time(0, 1, 30), datetime.timedelta(seconds=3690)
    second_sheet = workbook.create_sheet()
    for row in (
        ["Reef survey"],
        [],
        CLEAN.splitlines()[0].upper().split(","),
        ["007", "reef/a.mp4", *times, -34.5, 12.5, datetime.datetime(2026, 3, 14), "sardine", "01", 18.25],
    ):
        second_sheet.append(row)
    workbook.save(tmp_path / "sheet.xlsx")
    assert read_rows(tmp_path / "sheet.xlsx") == EXPECTED[:1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2026-03-15", "03/04/2026", r"cell G3 \(date\) is '03/04/2026': it could be 2026-03-04 or 2026-04-03"),
        ("2026-03-15", "2026-02-30", "cell G3 .* not a date"),
        ("2026-03-15", "46096", "cell G3 .* not a date"),
        ("start_s", "start", "cell C2 .* no unit"),
        ("3690", '"3,690"', "cell D2 .* thousands or decimals"),
        ("3690", "60", r"row 2: the end \(60 s\) is not after the start"),
        ("-34.5", "114.9", "cell E2 .* from -90 to 90"),
        ("12.5", "12,5", "row 2: has more cells than the header"),
        ("007", "", "cell A2 .* a value is required"),
        ("bait", "Depth", "'depth_m' and 'Depth' both give depth_m"),
        ("bait", "window begins", "'window begins' is not window_start"),
        ("sardine", '"sardine', "row 2: a quotation mark is never closed"),
        ("deployment,path", "name,where", "no header row; it needs a column 'deployment' or 'path'"),
    ],
)
def test_error_names_the_cell_and_cause(tmp_path, old, new, cause):
    with pytest.raises(FishrayError, match=rf"sheet\.csv.*{cause}"):
        read_csv_text(tmp_path, CLEAN.replace(old, new))


def test_lower_ranked_alias_is_an_extra_column_and_other_separators_are_text(tmp_path):
    assert read_csv_text(tmp_path, 'opcode,sample,note\nA,B,"calm, clear;"') == [
        ("B", "B", {"opcode": "A", "note": "calm, clear;"})
    ]


def test_integer_thousands_separator_is_unambiguous_except_before_000():
    assert [parse_nonnegative_integer(text, ".") for text in ("11,347", "11.347", "2.0")] == [11347, 11347, 2]
    with pytest.raises(ValueError, match="thousands or decimals"):
        parse_nonnegative_integer("1,000", ".")


def test_date_order_resolves_an_ambiguous_date(tmp_path):
    dates = [
        read_csv_text(tmp_path, "path,date\na,03/04/26", order)[0][2]["date"] for order in ("day-first", "month-first")
    ]
    assert dates == ["2026-04-03", "2026-03-04"]


def test_unsupported_missing_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "text.xlsx").write_text(CLEAN)
    for name, cause in {"text.xlsx": "not an xlsx workbook", "old.xls": "save it as", "gone.csv": "cannot be"}.items():
        with pytest.raises(FishrayError, match=f"{name}: {cause}"):
            read_rows(tmp_path / name)
    monkeypatch.setattr(sheet, "MAX_BYTES", 99)
    with pytest.raises(FishrayError, match="the limit"):
        read_csv_text(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026-03-14T09:05:00+0800", ("2026-03-14", "09:05:00+08:00")),
        ("2026-03-14T09:05Z", ("2026-03-14", "09:05:00+00:00")),
        ("Sat, March 14th 2026 12:05 am", ("2026-03-14", "00:05:00")),
        ("14-Mar-26 9:05", ("2026-03-14", "09:05:00")),
        ("20260314", ("2026-03-14", None)),
        ("05.05.2026", ("2026-05-05", None)),
    ],
)
def test_dates_with_times(text, expected):
    assert parse_date_time(text, None) == expected


@settings(derandomize=True, deadline=None)
@given(
    st.dates(datetime.date(1990, 1, 1), datetime.date(2060, 1, 1)),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%y", "%y-%m-%d"]),
)
def test_date_is_parsed_correctly_or_rejected(date, date_format):
    try:
        assert parse_date_time(date.strftime(date_format), None) == (date.isoformat(), None)
    except ValueError as error:
        assert date.isoformat() in str(error)


@settings(derandomize=True, deadline=None)
@given(st.integers(-(10**9), 10**9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers(cents, separators):
    assert parse_number(f"{cents / 100:,.2f}".translate(str.maketrans(",.", separators))) == cents / 100


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("0123456789.,:-+/ eNSmh°'", max_size=12))
def test_any_cell_gives_a_value_in_range_or_an_error(text):
    with contextlib.suppress(ValueError):
        assert 0 <= parse_seconds(text, 60) < 1e7
    with contextlib.suppress(ValueError):
        assert abs(parse_degrees(text, "NS", 90)) <= 90
    with contextlib.suppress(ValueError):
        assert len(parse_date_time(text, None)[0]) == 10
