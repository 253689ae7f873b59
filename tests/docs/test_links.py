"""Every relative link in the manual resolves, and every page can be reached from the README."""

import pytest

from tests.docs.markdown import DOCS, PAGES, ROOT, get_page_id, read_anchors, read_relative_links


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for link in read_relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append(link)

    assert broken_links == []


def test_readme_links_to_every_page():
    linked_pages = {ROOT / link.partition("#")[0] for link in read_relative_links(ROOT / "README.md")}

    assert set(DOCS.rglob("*.md")) - linked_pages == set()
