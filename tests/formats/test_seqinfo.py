import pytest

from fishray.results.frame_reader import resolve_frame_rate
from fishray.storage.location import Location


def read_seqinfo_fps(directory, text):
    (directory / "seqinfo.ini").write_text(text)
    return resolve_frame_rate(Location.from_path(directory / "img1"), 7)


@pytest.mark.parametrize(
    ("text", "fps"),
    [
        ("[sequence]\nframeRate=4 ; measured", 4),
        ("[Sequence]\nframeRate=4.\nseqLength=0\nimWidth=unknown", 4),
        ("[Sequence]\nframeRate=4\n[Original]\nframeRate=60", 4),
        ("[Sequence]\nframeRate=", 7),
    ],
)
def test_frame_rate_is_read_regardless_of_other_keys(tmp_path, text, fps):
    assert read_seqinfo_fps(tmp_path, text) == fps


@pytest.mark.parametrize("value", ["0", "inf", "29,97"])
def test_error_names_the_invalid_frame_rate(tmp_path, value):
    with pytest.raises(ValueError, match=rf"seqinfo\.ini: framerate.*{value}"):
        read_seqinfo_fps(tmp_path, f"[Sequence]\nframeRate={value}")
