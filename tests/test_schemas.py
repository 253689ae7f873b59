from dataclasses import fields

from fishray.results.videos import Video
from fishray.schemas import SCHEMAS
from schemas.generate import ROOT, generate_files


def test_generated_files_are_current():
    generated = generate_files()

    stale = [path.name for path, text in generated.items() if not path.exists() or path.read_text("utf-8") != text]

    assert not stale, "run `make schemas`"
    assert set(ROOT.glob("schemas/*.json")) <= set(generated)


def test_the_video_class_has_the_tables_columns():
    assert {field.name for field in fields(Video)} == set(SCHEMAS["videos"].names)
