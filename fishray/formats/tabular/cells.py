"""Parsers for spreadsheet cells: numbers, durations, angles, booleans and dates. Ambiguous values raise ValueError."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable

MAX_SECONDS = 100 * 86_400

_SPACES = str.maketrans({"−": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "})
_PLAIN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[., '])\d{3}((?P=mark)\d{3})*(?P<decimals>(?!(?P=mark))[.,]\d+)?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"([^a-z]+)(h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_BOOLEANS = dict.fromkeys(("yes", "y", "true", "t", "1", "x"), True)
_BOOLEANS |= dict.fromkeys(("no", "n", "false", "f", "0"), False)
_TIME = re.compile(
    r"(?<![\d:])(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<meridiem>[ap]\.?m\.?)?"
    r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?)?$"
)
_FIELD_ORDERS = {"day-first": (2, 0), "month-first": (2, 1), "year-first": (0, 2)}  # indices of the year and the day
_MAX_DATE_LENGTH = 80


def parse_number(text: str, decimal_mark: str | None = None) -> float:
    """Accept `.` or `,` as the decimal mark. In an ambiguous value such as 1,200 it must be `decimal_mark`, if set."""
    text = text.translate(_SPACES).strip()
    grouped = _GROUPED.fullmatch(text)
    if grouped and not _PLAIN.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    elif grouped and decimal_mark and decimal_mark not in text:
        raise ValueError(f"the mark may stand for thousands or decimals; leave it out, or write '{decimal_mark}'")
    if not _PLAIN.fullmatch(text) or not math.isfinite(number := float(text.replace(",", "."))):
        raise ValueError("expected a number")
    return number


def parse_nonnegative_integer(text: str, decimal_mark: str | None = None) -> int:
    """For an integer, the mark in 1,200 must separate thousands. 1,000 remains ambiguous: it could be 1."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,](?!000)\d{3}", text):
        text = text[:-4] + text[-3:]
    number = parse_number(text, decimal_mark)
    if not (number.is_integer() and 0 <= number < 1e9):
        raise ValueError("expected a non-negative integer")
    return int(number)


def parse_seconds(text: str, unit_s: int | None, decimal_mark: str | None = None) -> float:
    """`unit_s` is the unit in the column's heading, in seconds, or None if the heading has no unit."""
    text = text.lower()
    if clock := _CLOCK.fullmatch(text):
        if clock[1] is None and unit_s is None and text.strip("0:"):
            raise ValueError("it may be minutes and seconds, or hours and minutes; write it as h:mm:ss")
        seconds = float(clock[1] or 0) * 3600 + float(clock[2]) * 60 + parse_number(clock[3])
        if clock[1] is None and unit_s == _SECONDS_IN["h"]:  # h:mm
            seconds *= 60
    elif with_unit := _WITH_UNIT.fullmatch(text):
        seconds = parse_number(with_unit[1], decimal_mark) * _SECONDS_IN[with_unit[2][0]]
    else:
        seconds = parse_number(text, decimal_mark) * (unit_s or 1)
        if seconds and unit_s is None:
            raise ValueError("it has no unit; write h:mm:ss or '5 min', or end the heading in _s or _min")
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError(f"expected a time from 0 to {MAX_SECONDS // 86_400} days")
    return seconds


def parse_degrees(text: str, hemispheres: str, limit: int) -> float:
    """Decimal degrees, or degrees with minutes and seconds. `hemispheres` is NS or EW."""
    text = text.translate(_SPACES).upper()
    letters = [letter for letter in text if letter in hemispheres]
    parts = re.sub(f"[{hemispheres}°º'\"\N{PRIME}\N{DOUBLE PRIME}\N{RIGHT SINGLE QUOTATION MARK}]", " ", text).split()
    if not 1 <= len(parts) <= 3 or len(letters) + text.count("-") > 1:
        raise ValueError(f"expected degrees, with a sign or one of {' and '.join(hemispheres)}")
    numbers = [abs(parse_number(part)) for part in parts]
    degrees = sum(number / 60**index for index, number in enumerate(numbers))
    if degrees > limit or any(number >= 60 for number in numbers[1:]):
        raise ValueError(f"expected degrees from -{limit} to {limit}")
    return -degrees if "-" in text or letters == [hemispheres[1]] else degrees


def parse_metres(text: str, decimal_mark: str | None = None) -> float:
    return parse_number(text.lower().removesuffix("m"), decimal_mark)


def parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected yes or no")
    return _BOOLEANS[text.lower()]


def parse_date_time(text: str, order: str | None) -> tuple[str, str | None]:
    """Return the ISO 8601 date, and the time of day or None. `order` is `day-first`, `month-first` or None."""
    text = " ".join(text[:_MAX_DATE_LENGTH].lower().split())
    time = _TIME.search(text)
    day = text[: time.start()].removesuffix("t") if time else text
    return _parse_date(day, order).isoformat(), _format_time(time) if time else None


def parse_time_of_day(text: str) -> str:
    if not (time := _TIME.fullmatch(" ".join(text.lower().split()))):
        raise ValueError("expected a time of day, such as 14:05 or 14:05:30+08:00")
    return _format_time(time)


def match_class_name(known_names: Iterable[str | None], name: str) -> str:
    """Return the only one of `known_names` that matches `name`. Otherwise return `name`, as a separate class.

    Names match if `normalize_class_name` makes them equal.
    """
    normalized = normalize_class_name(name)
    matches = {other for other in known_names if other and normalize_class_name(other) == normalized}
    return matches.pop() if len(matches) == 1 else name


def normalize_class_name(name: str) -> str:
    """Ignore letter case, Unicode forms and accents, and treat `_` and `-` as spaces."""
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())
    # Only these combining marks are accents; others, such as the Japanese voicing marks, distinguish words.
    return " ".join(re.sub("[\u0300-\u036f]", "", decomposed).replace("_", " ").replace("-", " ").split())


def _format_time(time: re.Match[str]) -> str:
    hour = int(time["hour"])
    if time["meridiem"] and hour <= 12:
        hour = hour % 12 + (12 if time["meridiem"].startswith("p") else 0)
    zone = re.sub("[a-z]", "", time["zone"]) or "Z" if time["zone"] else ""
    return datetime.time.fromisoformat(f"{hour:02}:{time['minute']}:{time['second'] or '00'}{zone}").isoformat()


def _parse_date(text: str, order: str | None) -> datetime.date:
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)\b", r"\1-\2-\3", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text))
    fields = re.findall(r"\d+|[^\W\d]+", re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "", text))
    dates = {date for option in _list_date_orders(fields, order) if (date := _parse_date_fields(fields, option))}
    if len(dates) > 1:
        choices = " or ".join(map(str, sorted(dates)))
        raise ValueError(f"it could be {choices}; write YYYY-MM-DD, or give the date order (count.date_order)")
    if not dates:
        raise ValueError(f"not a {f'{order} ' if order else ''}date; write it as YYYY-MM-DD")
    return dates.pop()


def _list_date_orders(fields: list[str], order: str | None) -> list[str]:
    if len(fields) != 3:
        return []
    if len(fields[0]) == 4 and fields[0].isdigit():
        return ["year-first"]
    if not "".join(fields).isdigit():  # a month name makes the order unambiguous
        return ["day-first", "month-first"]
    return [order] if order else list(_FIELD_ORDERS)


def _parse_date_fields(fields: list[str], order: str) -> datetime.date | None:
    """Return None unless `fields` are a date in `order`. dateutil alone would silently try another order."""
    from dateutil.parser import parse  # slow to import, and `status` does not need it

    year, day = (fields[index] for index in _FIELD_ORDERS[order])
    try:
        date = parse("/".join(fields), dayfirst=order == "day-first", yearfirst=order == "year-first").date()
    except (ValueError, OverflowError):
        return None
    is_in_order = year in (f"{date.year:04}", f"{date:%y}") and day.zfill(2) == f"{date:%d}"
    return date if is_in_order else None
