import json

import pytest
from bs4 import BeautifulSoup

from neuroprofile.files import read_table


@pytest.fixture
def page(audited):
    return BeautifulSoup((audited.folder / "report.html").read_text(encoding="utf-8"), "html.parser")


def test_it_is_short_with_its_tables_folded_and_names_no_folder(audited, page):
    assert [section["id"] for section in page.select("main > section")] == [
        *("verdict", "breaks", "slices", "telling", "slips", "labels", "strangers", "against")
    ]
    assert str(audited.home) not in str(page) and len(str(page)) < 3e6
    assert page.select("details table") == page.select(".wide:not(#table-watch) table")
    for fold in page.select("details"):
        fold.decompose()
    assert len(page.body.get_text(" ").split()) < 1500


def test_the_verdict_words_the_figures(audited, page):
    figures = json.loads((audited.folder / "audit.json").read_text())
    verdict, weakest = page.select_one("#verdict"), read_table(audited.folder / "tables/classes.csv").iloc[0]
    assert f"{figures['accuracy']:.1%}" in verdict.text and "The gate passed" in verdict.text
    assert f"rotation (−{100 * figures['changes']['rotation']['drop']:.1f} points)" in verdict.text  # noqa: RUF001
    assert f"weakest on {audited.names[weakest['class']]} ({weakest.accuracy:.0%})" in verdict.text
    assert 1 <= len(verdict.select("ol li")) <= 3


def test_confidence_is_recommended_unless_the_risk_clearly_leads(audited, page):
    lead = read_table(audited.folder / "tables/aurocs.csv").query(
        "score == 'confidence' and images == 'unchanged'"
    )
    assert ("use confidence" in page.select_one("#telling p").text) == (lead.difference_low.item() <= 0)


def test_galleries_name_their_files_and_class_names_stay_text(audited, page):
    cases = page.select(".gallery li")
    assert len(cases) > 3 and "<b>zero" in page.text
    for case in cases:
        row = audited.files[case.select_one(".file").text]
        assert case.b.text.startswith(audited.names[audited.labels[row]])


@pytest.mark.parametrize("width", [1280, 360], ids=["desktop", "phone"])
def test_it_is_offline_fits_the_screen_and_opens_with_the_verdict(audited, browser_page, width):
    requests = []
    browser_page.on("request", lambda request: requests.append(request.url))
    browser_page.set_viewport_size({"width": width, "height": 700})
    browser_page.goto((audited.folder / "report.html").as_uri())
    assert browser_page.evaluate("document.querySelector('#verdict ol').getBoundingClientRect().bottom") < 700
    browser_page.evaluate("document.querySelectorAll('details').forEach(part => { part.open = true })")
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= width
    assert browser_page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_it_prints_whole(audited, lost_in_print):
    assert lost_in_print(audited.folder / "report.html") == []
