from collections import Counter

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from neuroprofile.report.study import write_report
from neuroprofile.run.folder import Run


@pytest.fixture(scope="module")
def report(quick_run):
    return BeautifulSoup((quick_run / "report.html").read_text(encoding="utf-8"), "html.parser")


def test_a_quick_run_first_says_that_it_is_not_the_study(report):
    assert "not the study" in next(report.body.stripped_strings)


def test_every_figure_has_alt_text_and_a_numbered_caption(report):
    figures = report.find_all("figure")
    assert len(figures) == len(report.find_all("img")) >= 10
    for number, figure in enumerate(figures, start=1):
        assert len(figure.img["alt"].split()) >= 3, figure["id"]
        lead, *caption = figure.figcaption.stripped_strings
        assert lead == f"Figure {number}."
        assert len(caption[0].split()) >= 3, figure["id"]


def test_every_internal_link_has_one_target(report):
    targets = Counter(element["id"] for element in report.select("[id]"))
    links = {link["href"][1:] for link in report.select("a[href^='#']")}
    assert {section["id"] for section in report.select("main > section")} < links
    assert {link: targets[link] for link in links if targets[link] != 1} == {}


def test_the_report_does_not_reveal_where_it_was_made(report, quick_run):
    assert str(quick_run) not in str(report)


@pytest.mark.parametrize("lost", ["tables/evasion.csv", "tables/claims.csv", "figures/turns.png"])
def test_a_finished_stages_missing_result_is_an_error_and_the_page_stays(run_copy, lost):
    before = (run_copy / "report.html").read_bytes()
    (run_copy / lost).unlink()
    with pytest.raises(ValueError, match=f"{lost} is missing"):
        write_report(Run(run_copy))
    assert (run_copy / "report.html").read_bytes() == before


def test_the_code_shown_is_the_code_that_ran(run_copy):
    executed = run_copy / "notebooks/02_extract.ipynb"
    executed.write_text(executed.read_text().replace("run.finish()", "run.finish()  # as it was then"))
    page = write_report(Run(run_copy)).read_text()
    assert page.count("as it was then") == 1 and "# Parameters" not in page


def test_the_headline_words_the_saved_shares(report, quick_run):
    shares = pd.read_csv(quick_run / "tables/passing.csv").set_index("set").share
    for name in ("rotation_bounded", "noise"):
        assert f"{shares[name]:.0%}" in report.header.text


@pytest.mark.parametrize("width", [1280, 360], ids=["desktop", "phone"])
def test_the_report_is_one_offline_file_that_fits_the_screen(quick_run, browser_page, width):
    page, address = browser_page, (quick_run / "report.html").as_uri()
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("requestfailed", lambda request: errors.append(request.url[:200]))
    # Whatever the page's own policy blocks shows up as a console error.
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(address)
    overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
    assert page.evaluate(overflow) == 0
    page.evaluate("document.querySelectorAll('details').forEach(part => { part.open = true })")
    assert page.evaluate(overflow) == 0
    assert (
        page.evaluate("[...document.images].filter(image => !image.naturalWidth).map(image => image.alt)")
        == []
    )
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert errors == []
