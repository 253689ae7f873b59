"""The headings of a sheet's time columns, and the detection of headings that only resemble them."""

import difflib
import re

from fishray.errors import FishrayError
from fishray.formats.tabular.cells import parse_seconds
from fishray.formats.tabular.reader import Sheet, to_snake_case

UNIT_SECONDS = {"": None, "_s": 1, "_min": 60, "_h": 3600}  # by the suffix of the column name
_UNIT_ALIASES = {
    "": ["", "hms", "hmmss", "hhmmss"],
    "_s": ["s", "sec", "secs", "second", "seconds"],
    "_min": ["min", "mins", "minute", "minutes", "mmss"],  # not "m", which may be metres along a transect
    "_h": ["h", "hr", "hrs", "hour", "hours", "hmm", "hhmm"],
}
_INTERVALS = ("window", "soak", "period", "count", "counting", "analysis")
_ON_BOTTOM = "time_on_bottom time_on_seabed time_on_seafloor"

_WINDOW_WORDS = (
    *("start", "started", "starting", "begin", "beginning", "end", "ended", "ending", "stop", "stopped", "finish"),
    *("finished", "duration", "dur", "soak", "soaked", "soaking", "offset", "settle", "settled", "settling"),
    *("touchdown", "landing", "landed", "until"),
)
_TIME_ONLY_WORDS = frozenset(("bottom", "seabed", "seafloor", "from", "to", "analysis"))  # with one of `_TIME_WORDS`
_RECORDING_WORDS = frozenset(("video", "clip", "recording"))
_QUALIFIERS = frozenset(
    (
        *_INTERVALS,
        *("time", "timecode", "timestamp", "tc", "frame", "frames", "ms", "hh", "mm", "ss", "decimal", "total"),
        *_RECORDING_WORDS,
        *("sample", "sampling", "survey", "transect", "deployment", "drop"),
        *("annotation", "observation", "left", "right", "of", "on", "off", "in", "at", "the"),
        *(unit for units in _UNIT_ALIASES.values() for unit in units),
    )
)
_TIME_WORDS = frozenset(("time", "timecode", "min", "mins", "minutes", "s", "sec", "secs", "seconds"))
_MIN_SIMILARITY = 0.85  # one letter missing from 'start', but not 'state'


def build_time_aliases(name: str, synonyms: str) -> dict[str, str]:
    """Return the aliases of a time's columns: `name` (no unit), `name_s`, `name_min` and `name_h`."""
    return {
        name + unit: " ".join(word + unit_alias for word in (name, *synonyms.split()) for unit_alias in unit_aliases)
        for unit, unit_aliases in _UNIT_ALIASES.items()
    }


def build_window_aliases(start_synonyms: str = "", end_synonyms: str = "") -> dict[str, str]:
    starts = f"{_combine_words('start')} begin begin_time {_ON_BOTTOM} {start_synonyms}"
    ends = f"{_combine_words('end stop finish')} time_off_bottom {end_synonyms}"
    durations = f"{_combine_words('duration')} soak soak_time soak_period soak_length window_length period_length"
    return (
        build_time_aliases("start", starts)
        | build_time_aliases("end", ends)
        | build_time_aliases("duration", durations)
    )


def validate_window_headings(sheet: Sheet, extra_columns: list[str]) -> None:
    """Reject a column that may be part of the window, if it would be ignored or its meaning is ambiguous."""
    for name in extra_columns:
        if _resembles_window(sheet.headings[name]) and _contains_times(sheet, name):
            raise FishrayError(
                f"{sheet.path}: {sheet.describe_column(name)} looks like part of the counting window, but is not "
                "used. Rename it to start, end or duration, or begin its heading with 'note' if it is none of them"
            )
    for name in sheet.headings.keys() & {"start_s", "end_s", "duration_s"}:
        if (word := _split_words(sheet.headings[name])[-1]).endswith("s") and word[:-1] in _WINDOW_WORDS:
            raise FishrayError(  # 'Ends' matches 'end_s', because headings are compared without punctuation.
                f"{sheet.path}: {sheet.describe_column(name)} has no unit. Rename it to {name[:-2]}, {name} or "
                f"{name[:-2]}_min, or begin its heading with 'note' if it is not part of the window"
            )
    has_end = any(name + unit in sheet.headings for name in ("end", "duration") for unit in UNIT_SECONDS)
    for name in ("start" + unit for unit in UNIT_SECONDS):
        is_on_bottom = "".join(_split_words(sheet.headings.get(name, ""))).startswith("timeon")
        if is_on_bottom and not has_end and _contains_times(sheet, name):
            raise FishrayError(
                f"{sheet.path}: {sheet.describe_column(name)} may be the window's start or its duration, because "
                "the sheet has no end or duration column. Rename it to start or duration"
            )


def _combine_words(words: str) -> str:
    """Return headings such as 'start_time', 'soak_start' and 'start_of_period' for each of `words`."""
    templates = ["{0}", "{0}_time", "time_{0}"]
    for interval in _INTERVALS:
        templates += [interval + "_{0}", interval + "_{0}_time", "{0}_" + interval, "{0}_of_" + interval]
    return " ".join(template.format(word) for word in words.split() for template in templates)


def _split_words(heading: str) -> list[str]:
    snake_case = to_snake_case(re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", heading))
    return re.sub(r"(?<=[a-z]{3})time", "_time", snake_case).split("_")


def _resembles_window(heading: str) -> bool:
    """Any word of another subject, as in 'start depth' or 'note start', makes it an ordinary column."""
    words = [word for word in _split_words(heading) if not word.isdigit()]
    if words in (["from"], ["to"], ["on", "bottom"], ["off", "bottom"]):
        return True
    has_time_word = not _TIME_WORDS.isdisjoint(words)
    window_words = {word for word in words if _is_window_word(word) or (has_time_word and word in _TIME_ONLY_WORDS)}
    if window_words == {"duration"} and not _RECORDING_WORDS.isdisjoint(words):  # the length of the file
        return False
    other_words = set(words) - window_words - _QUALIFIERS
    return bool(window_words) and all(_is_misspelling(word, "time") for word in other_words)


def _is_window_word(word: str) -> bool:
    return any(_is_misspelling(word, expected) for expected in _WINDOW_WORDS)


def _is_misspelling(word: str, expected: str) -> bool:
    """Also true if they are equal. A misspelling keeps the first letter, so 'top' is not 'stop'."""
    transpositions = (word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(len(word) - 1))
    is_similar = difflib.SequenceMatcher(None, word, expected).ratio() >= _MIN_SIMILARITY
    return word[:1] == expected[0] and (is_similar or expected in transpositions)


def _contains_times(sheet: Sheet, column: str) -> bool:
    """Return whether any cell is a number, a duration or a timecode. Dates and words are not."""
    for text in {row.get_text(column) or "" for row in sheet.iter_rows()}:
        try:
            parse_seconds(text, 1)
        except ValueError:
            if not re.match(r"\d+ ?(:\d|h|min)", text):
                continue
        return True
    return False
