import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.formats.dji import TelemetryRecord, parse_subtitles

START = "1\n00:01:02,500 --> 00:01:03,000\n"
BRACKETS = START + "2026-05-01 10:00:07.120\n[latitude: 37.25] [longitude: -8.75] [rel_alt: 41.5 abs_alt: 52.25]\n"
FULL_RECORD = TelemetryRecord(62.5, "2026-05-01T10:00:07", 37.25, -8.75, 41.5, 52.25)


@pytest.mark.parametrize(
    ("name", "record_count", "first"),
    [
        ("air2s.srt", 17, (0, "2022-08-07T13:40:40", 41.424724, 2.234156, None, 117)),
        ("broken_incomplete.SRT", 20, (1, "2017-07-03T10:15:03", -34.7383, -58.4563, 20.1, None)),
        ("matrice_300.srt", 381, (0, "2022-06-21T16:06:17", 36.6146, -6.112, 0.3, None)),
        ("mavic_2_style.SRT", 468, (0, "2017-08-05T14:11:51", -20.2533, 149.0251, None, None)),
        ("mavic_mini.SRT", 117, (0, None, 48.0771, -121.7458, 200.7, None)),
        ("mavic_pro.SRT", 468, (1, "2017-08-05T14:11:51", -20.2533, 149.0251, 1.9, None)),
        ("p4_rtk.SRT", 55, (0, None, -34.237922, -58.851745, 85.8, None)),
    ],
)
def test_real_dialects(test_data, name, record_count, first):
    records = parse_subtitles((test_data / "formats" / "dji" / name).read_bytes().decode())
    assert (len(records), records[0]) == (record_count, first)


def test_only_the_invalid_subtitle_is_skipped():
    assert parse_subtitles(f"\0\0 rubbish\r\n\r\n{BRACKETS}\n{START}[latitude: n/a]\n") == [FULL_RECORD]


@pytest.mark.parametrize(
    ("gps", "order", "position"),
    [
        ("GPS(-8.75,37.25,17)", "auto", (37.25, -8.75)),
        ("GPS(37.25,-8.75,0.0M)", "auto", (37.25, -8.75)),
        ("GPS(-20.5,149.5,17)", "auto", (-20.5, 149.5)),
        ("GPS(37.25,-8.75,17)", "latitude-first", (37.25, -8.75)),
        ("GPS(0.0,0.0,0)", "auto", (None, None)),
        ("GPS(170,100,9)", "auto", (None, None)),
    ],
)
def test_the_order_of_a_gps_triple(gps, order, position):
    (record,) = parse_subtitles(f"{START}HOME(1.5,2.5) {gps} BAROMETER:3.5\n", order)
    assert (record.latitude, record.longitude) == position


@settings(derandomize=True, deadline=None, max_examples=len(BRACKETS))
@given(st.integers(0, len(BRACKETS)))
def test_truncated_file_gives_no_wrong_value(length):
    for record in parse_subtitles(BRACKETS[:length]):
        assert all(value in (None, expected) for value, expected in zip(record, FULL_RECORD, strict=True))


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([(0, 0), (0.5, -2.0)], [None, None, 28.647890, -114.591559]),
        ([(0.5, 36.5)], [0.5, 36.5]),
        ([(51.5, -0.5)], [51.5, -0.5]),
        ([(0.5, 3.0), (0.5, 3.2)], [0.5, 3.0, 0.5, 3.2]),
    ],
)
def test_radians_are_converted_only_if_every_position_is_in_their_range(positions, expected):
    text = "".join(f"{START}[latitude: {lat}] [longtitude: {lon}] [altitude: 9]\n\n" for lat, lon in positions)
    degrees = [value for record in parse_subtitles(text) for value in (record.latitude, record.longitude)]
    assert degrees == pytest.approx(expected)
