"""Every relative link in the README and the manual leads to a file, and to a heading that it has."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED_CODE = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED_CODE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each as the file and the anchor that it names."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if ":" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        f"{page.name}: {file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_every_link_resolves():
    assert [link for page in PAGES for link in broken_links(page)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_a_broken_link_is_caught(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`, c\n```\n# d\n```\n[1](#a-b-c) [2](a.md#d) [`3`](b.md) [4](https://example.com) `[5](x)`")
    assert broken_links(page) == ["a.md: a.md#d", "a.md: b.md#"]
