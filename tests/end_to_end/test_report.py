import io
import re
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from neuroprofile.plots import heat_maps
from neuroprofile.study import BeyondImages, judge_beyond_images
from neuroprofile.study.article import _page_sized_strips, write_report
from neuroprofile.study.folder import Run
from neuroprofile.study.stages import REFERENCE_SWEEP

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
    caught = pd.read_csv(quick_run / "tables/caught.csv").set_index("set")
    expected = caught.loc[["rotation_matched", "rotation_survivors"], ["distance", "max_softmax", "monitor"]]
    shown = [cell.text for cell in report.select("header #table-flagged td.number")]
    assert shown == [f"{share:.0%}" for share in expected.T.to_numpy().ravel()]


def test_the_first_screen_says_that_the_result_reverses_on_digits(report):
    missed = pd.read_csv(REFERENCE_SWEEP / "passing.csv").query("set == 'rotation'")
    digits = missed.share[missed.cell.str.startswith("digits")]
    said = report.select_one("header #opposite").text
    assert "digits" in said and f"{digits.min():.0%} to {digits.max():.0%}" in said


def test_each_verdict_links_to_its_rule_and_its_measurement(report, quick_run):
    claims = pd.read_csv(quick_run / "tables/claims.csv")
    labels = report.select("#table-verdicts .verdict")
    assert [label.text for label in labels] == claims.verdict.tolist()
    for label, claim in zip(labels, claims.itertuples(), strict=True):
        evidence = report.select_one(label.parent["href"]).text
        assert claim.rule in evidence and f"{claim.verdict} {claim.ours}".lower() in evidence.lower()


def test_the_table_behind_claim_eight_has_the_count_that_decides_it(report):
    assert report.select("#claim-8 a[href='#table-test_agreement']")
    rows = [
        [cell.text for cell in row.select("td")] for row in report.select("#table-test_agreement tbody tr")
    ]
    n_agreeing = sum(len(set(row[2:6])) == 1 for row in rows)
    assert n_agreeing == [row[6] for row in rows].count("yes")
    said = report.select_one("#claim-8").text
    assert f"agree in {n_agreeing} of {len(rows)} comparisons" in said
    signs = [row[-1] for row in rows if row[-1] != "-"]
    assert f"same sign as {signs.count('yes')} of {len(signs)} deltas" in said


def test_the_largest_loss_is_a_significant_one(report, quick_run):
    margins = pd.read_csv(quick_run / "tables/variability_monitor.csv").query(
        "against == 'the best baseline'"
    )
    worst = margins[margins.difference_high < 0].sort_values("difference").iloc[0]
    assert f"is {-worst.difference:.4f}, for {worst.group}" in report.select_one("#variability").text


def test_apfd_follows_from_auroc_and_the_share_of_errors(report, quick_run):
    n_images = (pd.read_csv(quick_run / "tables/parts.csv").part == "report").sum()
    clean = pd.read_csv(quick_run / "tables/wrong_or_right.csv").query("set == 'unchanged'")
    error_rate = clean.n / n_images
    assert clean.apfd.tolist() == pytest.approx(list((1 - error_rate) * clean.auroc + error_rate / 2))
    errors = pd.read_csv(quick_run / "tables/detectors.csv").query(
        "set == 'errors' and detector == 'monitor'"
    )
    for name, values in {"error_detection": clean.apfd, "benchmark": errors.apfd}.items():
        assert {f"{value:.3f}" for value in values} <= {
            cell.text for cell in report.select(f"#table-{name} td")
        }


def test_each_exhibit_of_the_paper_has_a_file_that_is_fit_to_publish(report, quick_run):
    rows = [[cell.text for cell in row.select("td")] for row in report.select("#table-paper_files tbody tr")]
    assert len(rows) == 2 + 8
    for item, _, file, data in rows:
        assert (quick_run / data).exists()
        if file.endswith(".tex"):
            latex = (quick_run / file).read_text(encoding="utf-8")
            assert f"paper's {item}," in latex and rf"\label{{tab:{Path(file).stem}}}" in latex
    for pdf in quick_run.glob("figures/*.pdf"):
        content = pdf.read_bytes()
        assert b"/FontFile2" in content and b"/Type3" not in content, pdf.name


def test_the_open_part_is_in_the_fields_terms(report):
    parts = report.select("header, main > section:not(#appendix)")
    assert not any(part.details for part in parts)
    text = " ".join(part.text for part in parts)
    private_words = r"\w+_\w+|fgsm|pgd|\b(?:turn(?:s|ed|ing)?|rivals?|answers|famil(?:y|ies))\b"
    assert re.findall(private_words, re.sub(r"tables/\S+", "", text)) == []
    assert "0.5 is chance" in text[text.index("AUROC") :].partition(". ")[0] + ". "


def test_no_sentence_runs_into_the_next(report):
    assert [
        p.text for p in report.select("p, li, figcaption") if re.search(r"[a-z\d%)]\.[A-Z][a-z]", p.text)
    ] == []


def test_a_figures_numbers_are_in_the_tables_that_it_links(report, quick_run):
    def linked(figure):
        links = report.select(f"#figure-{figure} a")
        return {cell.text for link in links for cell in report.select(f"{link['href']} td")}

    for figure, table, column, spec in (
        ("headline", "passing", "share", ".1%"),
        ("distances", "summary", "mean", ".1f"),
        ("deltas", "tests", "cliffs_delta", "z.3f"),
        ("contest", "detectors", "auroc", ".3f"),
        ("wrong_or_right", "wrong_or_right", "auroc", ".3f"),
        ("beyond_deltas", "beyond_tests", "cliffs_delta", "z.3f"),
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
    words = {"holds": "holds on", "partly": "holds partly on", "fails": "fails on"}
    assert words[verdicts.verdict.iloc[-1]] in lead.b.text and "not from this run" in lead.text


def test_the_worked_example_is_one_of_the_studys_failures(quick_run):
    turned = pd.read_csv(quick_run / "tables/method.csv").iloc[-1]
    failures = pd.read_csv(quick_run / "tables/distances.csv").query("set == 'rotation'").distance
    assert turned.distance == pytest.approx(failures.quantile(0.5, interpolation="higher"), rel=0.02)


def test_the_report_prints_whole(quick_run, lost_in_print):
    assert lost_in_print(quick_run / "report.html") == []


def test_a_tall_figure_is_never_cut_between_a_title_and_its_panel():
    matrix = pd.DataFrame(np.eye(10)).rename_axis(index="true class", columns="predicted class")
    figure = heat_maps(
        dict.fromkeys("ABCDEFGHIJKLM", matrix), spec=".0%", limits=(0, 1), label="share", hide_under=2
    )
    figure.savefig(png := io.BytesIO())
    image = Image.open(png).convert("RGB")
    cuts = np.cumsum([strip.height for strip in _page_sized_strips(image)])[:-1]
    panels = [ax.get_tightbbox() for ax in figure.axes]  # with their titles and labels
    assert len(cuts) >= 2 and not any(box.y0 < image.height - cut < box.y1 for cut in cuts for box in panels)


def test_no_number_prints_on_two_lines(quick_run, browser_page):
    browser_page.set_viewport_size({"width": 688, "height": 1000})
    browser_page.emulate_media(media="print")
    browser_page.goto((quick_run / "report.html").as_uri())
    lines = browser_page.evaluate(
        """[...document.querySelectorAll('td')].filter(cell => /^[\\d.]+e-\\d+$/.test(cell.textContent)).map(cell => {
            const text = document.createRange()
            text.selectNodeContents(cell)
            return new Set([...text.getClientRects()].map(box => box.top)).size
        })"""
    )
    assert len(lines) > 10 and set(lines) == {1}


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
    # For each table that scrolls, how far its first column moves.
    moves = page.evaluate(
        """[...document.querySelectorAll('.scroll:has(> table)')].filter(box => box.scrollWidth > box.clientWidth)
        .map(box => {
            box.scrollLeft = box.scrollWidth
            return Math.round(box.getBoundingClientRect().left - box.querySelector('td').getBoundingClientRect().left)
        })"""
    )
    assert set(moves) == ({0} if width == 360 else set())
    assert (
        page.evaluate("[...document.images].filter(image => !image.naturalWidth).map(image => image.alt)")
        == []
    )
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert errors == []
