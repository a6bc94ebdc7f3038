"""Checks that each relative link in the manual leads to a file, and each anchor to a heading in that file."""

import re

import pytest

from tests.support.installs import PROJECT

PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]


def prose_of(page):
    """Returns the page's text without its code blocks, where a comment would look like a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# 1. Don't stop\n```sh\n# comment\n```\n[a](#1-dont-stop) [b](page.md#comment) [c](absent.md)")
    assert broken_links(page) == ["page.md#comment", "absent.md"]
