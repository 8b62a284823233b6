import re
from pathlib import Path

import pytest
from settings_page import current_text

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md", *sorted(DOCS.glob("*.md"))]


def prose(page):
    """A page without its blocks of code."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The explicit ids of a page, and those that GitHub gives to its headings."""
    text = prose(page)
    headings = re.findall(r"(?m)^#+ (.+)", text) if page.suffix == ".md" else []
    from_headings = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return from_headings | set(re.findall(r'\bid="?([\w-]+)', text))


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_page_of_settings_is_up_to_date():
    assert (DOCS / "settings.md").read_text(encoding="utf-8") == current_text(), "run: make settings-page"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_of_a_page_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_each_page_that_the_code_or_a_notebook_names_exists():
    files = [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("lib/**/*.py"), *ROOT.glob("lib/**/*.j2")]
    text = " ".join(file.read_text(encoding="utf-8") for file in files)
    links = set(re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text))
    assert links
    assert [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert {page.name for page in DOCS.glob("*.md")} - linked == set()
