import json
import re
from base64 import b64decode
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.page import page_html
from neuroprofile.display import threshold_text
from neuroprofile.stats.estimates import clearly_first
from neuroprofile.storage.tables import read_table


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


def test_no_sentence_runs_into_the_next(page):
    assert not [p.text for p in page.select("p") if re.search(r"[a-z%)]\.[A-Z][a-z]", p.text)]


def test_the_verdict_words_the_figures(audited, page):
    figures = json.loads((audited.folder / "audit.json").read_text())
    verdict = page.select_one("#verdict")
    assert f"{figures['accuracy']:.1%}" in verdict.text and "The gate passed" in verdict.text
    assert f"rotation (−{100 * figures['changes']['rotation']['drop']:.1f} points)" in verdict.text  # noqa: RUF001
    assert "Add training" not in page.text and len(verdict.select("ol li")) <= 2


def test_the_first_screen_explains_the_risk_and_counts_the_errors_under_change(audited, page):
    changed = read_table(audited.folder / "tables/watch.csv").query("change != 'unchanged'")
    by_watch = (changed.n * changed.accepted * changed.wrong).sum()
    by_threshold = (changed.n * changed.fixed_accepted * changed.fixed_wrong).sum()
    use = " ".join(page.select_one("#use").text.split())
    assert f"an alarm in {changed.alarm_after.count()} of {len(changed)} changed streams" in use
    assert f"let {by_watch:.0f} error" in use and f"(a fixed threshold: {by_threshold:.0f})" in use
    assert "labels can reopen it" in use
    assert "risk, its chance of being wrong" in use and "audit.export(" in use


@pytest.mark.parametrize(
    ("alarms", "sentences"),
    [
        (
            [50, 125],
            "The watch raised an alarm in 2 of 2 changed streams, after 50 to 125 images. "
            "There it accepted 100 of 400 predictions, 3 of them wrong. "
            "The fixed threshold accepted 220, 23 of them wrong.",
        ),
        (
            [50, None],
            "The watch raised an alarm in 1 of 2 changed streams, after 50 images. "
            "There it accepted 0 of 200 predictions. The fixed threshold accepted 120, 20 of them wrong. "
            "In 1 changed stream the watch raised no alarm. "
            "There it accepted 100 of 200 predictions, 3 of them wrong. "
            "The fixed threshold accepted 100, 3 of them wrong.",
        ),
    ],
    ids=["two alarms", "one alarm"],
)
def test_streams_with_an_alarm_are_told_apart_from_those_without(audited, alarms, sentences):
    streams = pd.DataFrame(
        {
            "max_error": 0.05,
            "change": ["unchanged", "noise", "blur"],
            "n": 200,
            "fixed_accepted": [0.9, 0.6, 0.5],
            "fixed_n_wrong": [1, 20, 3],
            "accepted": [0.9, 0, 0.5],
            "wrong": [1 / 180, np.nan, 0.03],
            "n_wrong": [1, 0, 3],
            "alarm_after": [np.nan, *alarms],
            "on_alarm": "reject",
        }
    )

    class WithStreams(AuditFolder):
        def table(self, name):
            return streams if name == "watch" else super().table(name)

    page = BeautifulSoup(page_html(WithStreams(audited.folder)), "html.parser")
    assert " ".join(page.select_one("#watched").text.split()) == sentences


@pytest.mark.parametrize(
    ("low", "high", "count"),
    [
        ([5, 1], [6, 2], 1),
        ([5, 4, 1], [7, 6, 2], 2),
        ([5, 3, 1], [7, 5, 3], 3),
        ([5, 3, 1], [6, 4, 9], 3),
        ([1], [2], 1),
    ],
)
def test_figures_whose_intervals_overlap_are_named_together(low, high, count):
    assert clearly_first(low, high) == count


def test_a_threshold_has_three_digits_and_accepts_no_more(page):
    assert [threshold_text(x) for x in (0.0123999, 0.5, 0.123)] == ["≤ 0.0123", "≤ 0.5", "≤ 0.123"]
    assert threshold_text(0.99998765, "confidence") == "≥ 1 \N{MINUS SIGN} 0.0000123"
    assert not re.search(
        r"[1-9]\d{3}", " ".join(re.findall(r"0\.\d+", page.select_one("#telling").get_text(" ")))
    )


def test_confident_errors_are_counted_out_of_all_and_of_the_judged(audited, page):
    rows = read_table(audited.folder / "tables/outcomes.csv").query("change == 'unchanged'")
    sure, judged = ~rows.right & (rows.confidence >= 0.9), ~rows.fitted_on
    counts = f"{sure.sum()} of all {len(rows)} unchanged images"
    assert f"{counts}, and on {(sure & judged).sum()} of the {judged.sum()} kept" in page.text


def test_a_blamed_change_comes_with_its_original_and_their_difference(page):
    cases = page.select(".gallery.changed li")
    assert cases
    for case in cases:
        pictures = (Image.open(BytesIO(b64decode(x["src"].partition(",")[2]))) for x in case.select("img"))
        before, after, difference = (np.asarray(picture.convert("L"), int) for picture in pictures)
        assert np.array_equal(difference < 255, before != after) and difference.min() == 0


def test_the_risk_is_praised_only_where_it_clearly_leads(audited, page):
    lead = read_table(audited.folder / "tables/aurocs.csv").query(
        "score == 'confidence' and images == 'unchanged'"
    )
    assert ("not clearly better than plain confidence" in page.select_one("#telling p").text) == (
        lead.difference_low.item() <= 0
    )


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
    assert browser_page.evaluate("document.querySelector('#use').getBoundingClientRect().bottom") < 700
    browser_page.evaluate("document.querySelectorAll('details').forEach(part => { part.open = true })")
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= width
    assert browser_page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_it_prints_whole(audited, lost_in_print):
    assert lost_in_print(audited.folder / "report.html") == []
