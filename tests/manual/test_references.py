"""Every relative link, anchor and source path in the Markdown pages leads somewhere."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    [*ROOT.glob("*.md")]
    + [page for folder in ("docs", "examples", "models") for page in (ROOT / folder).rglob("*.md")]
)
SOURCES = [
    "/" + path.relative_to(ROOT).as_posix() + "/" * path.is_dir()
    for folder in ("benchmarks", "cpp", "docs", "examples", "glowbridge", "models", "tests")
    for path in (ROOT / folder, *(ROOT / folder).rglob("*"))
]
# Anywhere in code, a path that starts at one of the repository's folders is a source path.
ROOTED = re.compile(
    r"(?<![\w/.-])(?:benchmarks|cpp|docs|examples|glowbridge|models|tests)/[\w/.*-]*"
)
# So is a code span that is just a folder, or a Python or kernel file. It may be a path's last part.
PARTIAL = re.compile(r"[a-z_][\w/*]*(?:/|\.py|\.hpp)")
# These are a bundle's files, and those that a page has the reader write.
NOT_SOURCES = re.compile(
    r"net\.hpp|glowbridge_.*\.hpp|(test_|tests/builtin/test_)?determinant\.py|pedal\.py"
)


def tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield token
        yield from token.children or ()


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    found, parsed = set(), list(tokens(page))
    for at, token in enumerate(parsed):
        if token.type == "heading_open":
            text = "".join(child.content for child in parsed[at + 1].children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            numbered = (f"{slug}-{number}" for number in range(1, len(found) + 2))
            found.add(next(name for name in (slug, *numbered) if name not in found))
    return found


def broken_links(page):
    for token in tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


def missing_paths(page):
    for token in tokens(page):
        if token.type in ("code_inline", "fence"):
            for path in ROOTED.findall(token.content) or filter(PARTIAL.fullmatch, [token.content]):
                pattern = re.compile("/" + re.escape(path).replace(r"\*", r"\w*") + "/?$")
                if not NOT_SOURCES.fullmatch(path) and not any(map(pattern.search, SOURCES)):
                    yield path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_page_refers_only_to_what_exists(page):
    assert [*broken_links(page), *missing_paths(page)] == []


def test_broken_references_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[a](#a-title) [b](#other) [c](page.md) [d](gone.md) [e](https://example.org)\n"
        "`graph/` `gone/` `micro*.hpp` `gone.hpp` `pytest tests/manual`\n```\nls tests/gone\n```\n"
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
    assert list(missing_paths(page)) == ["gone/", "gone.hpp", "tests/gone"]


def test_the_readme_lists_every_page():
    links = {token.attrs.get("href") for token in tokens(ROOT / "README.md")}
    assert {page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")} <= links
