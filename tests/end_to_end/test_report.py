import re
import zlib
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from neuroprofile.study import BeyondImages, judge_beyond_images
from neuroprofile.study.article import write_report
from neuroprofile.study.folder import Run

REFERENCE = Path(__file__).parents[2] / "docs/report.html"


@pytest.fixture(scope="module")
def report(quick_run):
    return BeautifulSoup((quick_run / "report.html").read_text(encoding="utf-8"), "html.parser")


def test_a_quick_run_first_says_that_it_is_not_the_study(report):
    assert "not the study" in next(report.body.stripped_strings)


def test_every_figure_has_alt_text_and_a_numbered_caption(report):
    figures = report.find_all("figure")
    assert len(figures) == len(report.select("img:not([alt=''])")) >= 10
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
    executed.write_text(executed.read_text().replace("run.finish(", "as_it_was_then = run.finish("))
    page = write_report(Run(run_copy)).read_text()
    assert page.count("as_it_was_then") == 1 and "# Parameters" not in page


def test_the_headline_words_the_saved_shares(report, quick_run):
    shares = pd.read_csv(quick_run / "tables/passing.csv").set_index("set").share
    for name in ("rotation", "noise"):
        assert f"{shares[name]:.0%}" in report.header.text
    caught = pd.read_csv(quick_run / "tables/caught.csv").set_index("set").loc["rotation_random"]
    for words in (f"flags {caught.monitor:.0%}", f"confidence flags {caught.max_softmax:.0%}"):
        assert words in report.header.text


def test_the_open_part_is_short_and_in_a_readers_words(report):
    parts = report.select("header, main > section:not(#appendix)")
    assert not any(part.details for part in parts)
    text = " ".join(part.text for part in parts)
    assert len(text.split()) < 2600
    assert re.findall(r"\w+_\w+|logits?|fgsm|pgd|[Cc]laim \d+", re.sub(r"tables/\S+", "", text)) == []
    assert text.index("AUROC") == text.index("AUROC, the chance")


def test_a_figures_numbers_are_in_the_tables_that_it_links(report, quick_run):
    def linked(figure):
        links = report.select(f"#figure-{figure} a")
        return {cell.text for link in links for cell in report.select(f"{link['href']} td")}

    for figure, table, column, spec in (
        ("headline", "passing", "share", ".1%"),
        ("distances", "summary", "mean", ".1f"),
        ("deltas", "tests", "cliffs_delta", ".3f"),
        ("contest", "detectors", "auroc", ".3f"),
        ("wrong_or_right", "wrong_or_right", "auroc", ".3f"),
        ("beyond_deltas", "beyond_tests", "cliffs_delta", ".3f"),
        ("beyond_detection", "beyond_detection", "auroc", ".3f"),
    ):
        rows = pd.read_csv(quick_run / f"tables/{table}.csv")
        drawn = rows[(rows["set"] != "rotation_bounded") | (figure != "distances")][column].dropna()
        assert {format(value, spec) for value in drawn} <= linked(figure), figure


def test_the_verdicts_beyond_images_are_those_of_the_reference_results(report):
    verdicts = judge_beyond_images(BeyondImages.load())
    assert [cell.text for cell in report.select("#table-beyond_evidence .verdict")] == list(verdicts.verdict)
    _, *rows = (
        [cell.text for cell in row.select("td")] for row in report.select("#table-beyond_verdicts tr")
    )
    by_statement = verdicts.groupby("statement").verdict.agg(list)
    assert len(rows) == 3 and all(by_statement[statement] == shown for statement, *shown in rows)
    lead = report.select_one("#beyond p")
    words = {"holds": "holds on", "partly": "holds in part on", "fails": "fails on"}
    assert words[verdicts.verdict.iloc[-1]] in lead.b.text and "not from this run" in lead.text


def test_the_worked_example_is_one_of_the_studys_failures(quick_run):
    turned = pd.read_csv(quick_run / "tables/method.csv").iloc[-1]
    failures = pd.read_csv(quick_run / "tables/distances.csv").query("set == 'rotation'").distance
    assert turned.distance == pytest.approx(failures.quantile(0.5, interpolation="higher"), rel=0.02)


def test_the_report_prints_whole(quick_run, lost_in_print):
    assert lost_in_print(quick_run / "report.html") == []


def test_the_reference_report_prints_whole(lost_in_print):
    assert lost_in_print(REFERENCE) == []


def test_no_figures_text_prints_under_six_points(quick_run, browser_page):
    browser_page.set_viewport_size({"width": 688, "height": 1000})
    browser_page.emulate_media(media="print")
    browser_page.goto((quick_run / "report.html").as_uri())
    drawn = "images => images.map(x => [x.closest('figure').id, x.height * x.naturalWidth / x.naturalHeight])"
    smallest = {}
    for name, pixels in browser_page.locator("figure img:first-child").evaluate_all(drawn):
        pdf = (quick_run / f"figures/{name.removeprefix('figure-')}.pdf").read_bytes()
        points = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1])
        content = zlib.decompressobj().decompress(pdf.partition(b"stream\n")[2])
        smallest[name] = min(map(float, re.findall(rb"([\d.]+)\s+Tf", content))) * 0.75 * pixels / points
    assert len(smallest) > 20 and {name: size for name, size in smallest.items() if size < 6} == {}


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
    assert page.evaluate("document.images[0].width") <= width
    page.evaluate("document.querySelectorAll('details').forEach(part => { part.open = true })")
    assert page.evaluate(overflow) == 0
    misleading = """[...document.querySelectorAll('.scroll > table')].filter(table =>
        (table.offsetWidth > table.parentElement.clientWidth)
        != (parseFloat(getComputedStyle(table, '::before').width) > 0)
    ).map(table => table.closest('[id]').id)"""
    assert page.evaluate(misleading) == []
    assert (
        page.evaluate("[...document.images].filter(image => !image.naturalWidth).map(image => image.alt)")
        == []
    )
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert errors == []
