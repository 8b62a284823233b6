import json
import re
from base64 import b64decode
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from neuroprofile import Audit, Classifier
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.page import page_html
from neuroprofile.display import threshold_text
from neuroprofile.stats.estimates import clearly_first
from neuroprofile.storage.tables import read_table


@pytest.fixture
def page(audited):
    return BeautifulSoup((audited.folder / "report.html").read_text(encoding="utf-8"), "html.parser")


def words_of(element):
    return " ".join(element.text.split())


def body_rows(page, table_id):
    return [[words_of(cell) for cell in row.select("th, td")] for row in page.select(f"#{table_id} tbody tr")]


def page_with(folder, **tables):
    """The page of an audit, with some of its tables replaced."""

    class WithTables(AuditFolder):
        def table(self, name):
            return tables[name] if name in tables else super().table(name)

    return BeautifulSoup(page_html(WithTables(folder)), "html.parser")


def test_the_contents_list_every_section_and_every_link_leads_somewhere(page):
    sections = [section["id"] for section in page.select("main > section")]
    assert sections == [
        *("summary", "robustness", "classes", "slices", "error_detection", "deployment"),
        *("undetected_errors", "labels", "ood", "method"),
    ]
    assert [link["href"] for link in page.select("nav a")] == [f"#{name}" for name in sections[1:]]
    assert not [link["href"] for link in page.select("a") if not page.find(id=link["href"][1:])]


def test_it_is_small_with_its_long_tables_folded_and_names_no_folder(audited, page):
    assert str(audited.home) not in str(page) and len(str(page)) < 3e6
    assert page.select("details table") == page.select(".wide:not(#table-watch) table")


def test_no_sentence_runs_into_the_next(page):
    texts = [part.text for part in page.select("p, figcaption, dd, li:not(:has(pre))")]
    assert not [text for text in texts if re.search(r"[a-z%)]\.[A-Z][a-z]", text)]


def test_the_summary_words_the_figures(audited, page):
    figures = json.loads((audited.folder / "audit.json").read_text())
    summary = words_of(page.select_one("#summary"))
    assert f"Accuracy is {figures['accuracy']:.1%} on the clean" in summary
    assert "The gate passed" in summary and "The most harmful is rotation" in summary
    assert f"Accuracy: {figures['accuracy']:.1%} on 897 clean images." in audited.said
    drop = figures["changes"]["rotation"]["drop"]
    assert f"{100 * drop:.1f} percentage points, under rotation" in audited.said


def test_each_transformation_is_drawn_against_the_same_images_before_it(audited, page):
    outcomes = read_table(audited.folder / "tables/outcomes.csv")
    is_right = outcomes.query("change == 'unchanged'").set_index("source").right
    rows = body_rows(page, "drops")
    assert len(rows) == 2
    for name, before, after, drop, _ in rows:
        transformed = outcomes[outcomes.change == name]
        expected = is_right[transformed.source].mean(), transformed.right.mean()
        assert [before, after] == [f"{accuracy:.1%}" for accuracy in expected]
        assert float(drop) == pytest.approx(100 * (expected[0] - expected[1]), abs=0.051)


def streams_with(alarms):
    return pd.DataFrame(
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


@pytest.mark.parametrize(
    ("alarms", "sentences", "totals"),
    [
        (
            [50, 125],
            "an alarm in 2 of the 2 streams. The alarm came after 50 to 125 images.",
            [["With an alarm", "400", "100", "3", "220", "23"]],
        ),
        (
            [50, None],
            "an alarm in 1 of the 2 streams. The alarm came after 50 images.",
            [
                ["With an alarm", "200", "0", "0", "120", "20"],
                ["Without an alarm", "200", "100", "3", "100", "3"],
            ],
        ),
    ],
    ids=["two alarms", "one alarm"],
)
def test_the_streams_of_the_watch_are_added_up(audited, alarms, sentences, totals):
    page = page_with(audited.folder, watch=streams_with(alarms))
    assert sentences in words_of(page.select_one("#alarms"))
    assert body_rows(page, "watched") == totals
    assert body_rows(page, "coverage") == [
        ["Clean images", "90%", "0.6%"],
        ["All transformed images", "25%", "3.0%"],
    ]
    use = words_of(page.select_one("#use"))
    assert f"under {sum(map(bool, alarms))} of the 2 transformations" in use
    assert "The default target of 2% errors cannot be guaranteed." in use


def test_the_export_stands_with_the_fixed_threshold_and_not_with_the_watch(page):
    assert "export" not in page.select_one("#summary").text
    assert page.select_one("#export").find_previous("h3")["id"] == "fixed-threshold"


@pytest.mark.parametrize("form", ["file", "function", "live"])
def test_the_code_of_the_first_screen_runs_as_printed(audited, tmp_path, monkeypatch, form):
    path = audited.model.path
    test = audited.images[900:], audited.labels[900:]
    quick = {"changes": [], "views": 0, "out": tmp_path / "audit"}
    namespace = {"new_images": test[0][:40]}
    if form == "file":
        audit = Audit.load(audited.folder)
    elif form == "function":
        (tmp_path / "net.py").write_text(f"def load():\n    return {str(path)!r}\n")
        audit = Audit.run(f"{tmp_path}/net.py:load", test, trust=True, input_scale=1 / 255, **quick)
    else:
        namespace["model"] = Classifier(path, input_scale=1 / 255)
        audit = Audit.run(namespace["model"], test, **quick)
    code = (
        BeautifulSoup((audit.folder / "report.html").read_text(), "html.parser").select_one("#use pre").text
    )
    assert ("trust=True" in code) == (form == "function")

    monkeypatch.chdir(audit.folder)
    exec(code, namespace)
    threshold = audit.threshold(max_error=audit.table("watch").max_error[0])
    expected = audit.score(namespace["new_images"]).risk <= threshold
    assert expected.any() and namespace["accepted"].tolist() == expected.tolist()


def test_without_a_threshold_the_first_screen_says_how_many_images_it_takes(audited, command):
    done = command((audited.images[900:960], audited.labels[900:960]))
    assert "The model cannot yet be deployed at a target of 5% errors." in done.verdict
    advice = re.search(r"would take about (\d+) test images, and this audit had 60", done.verdict)
    assert advice[0] in done.said and "audit.watch" not in done.verdict
    # The advice can be followed.
    enough = slice(900, 900 + int(advice[1]))
    assert "audit.watch(max_error=" in command((audited.images[enough], audited.labels[enough])).verdict


def test_more_images_are_not_advised_for_a_model_that_is_too_often_wrong(audited):
    outcomes = read_table(audited.folder / "tables/outcomes.csv")
    outcomes = outcomes.assign(risk=0.25, right=outcomes.index % 4 > 0)
    no_rows = {
        name: read_table(audited.folder / f"tables/{name}.csv").head(0) for name in ("watch", "thresholds")
    }
    use = words_of(page_with(audited.folder, outcomes=outcomes, **no_rows).select_one("#use"))
    assert "cannot yet be deployed" in use and "more test images are unlikely to help" in use
    assert "Improve the model" in use and "Label more" not in use


def test_a_threshold_on_the_confidence_is_advised_if_the_risk_has_none(audited):
    thresholds = read_table(audited.folder / "tables/thresholds.csv").query("score == 'confidence'")
    no_streams = read_table(audited.folder / "tables/watch.csv").head(0)
    use = words_of(page_with(audited.folder, thresholds=thresholds, watch=no_streams).select_one("#use"))
    row = thresholds.query("max_error == 0.05 and images == 'unchanged'").iloc[0]
    assert f"its confidence is {threshold_text(row.threshold, 'confidence')}" in use
    assert f"accepts {row.accepted:.0%} of the clean images" in use and "cannot yet be deployed" not in use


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
    assert threshold_text(0.99998765, "confidence") == "≥ 0.9999877"
    assert threshold_text(0.85812, "confidence") == "≥ 0.859"
    # The digits of a threshold on the confidence start after its nines.
    text = re.sub(r"(≥\s0\.)9*\d{3}\b", r"\1", page.select_one("#deployment").get_text(" "))
    assert not re.search(r"[1-9]\d{3}", " ".join(re.findall(r"0\.\d+", text)))


def test_confident_errors_are_counted_out_of_all_and_of_the_evaluated(audited, page):
    rows = read_table(audited.folder / "tables/outcomes.csv").query("change == 'unchanged'")
    sure, evaluated = ~rows.right & (rows.confidence >= 0.9), ~rows.fitted_on
    assert f"On {sure.sum()} of all {len(rows)} clean images, the model is wrong" in page.text
    assert f"has {(sure & evaluated).sum()} of these errors, among its {evaluated.sum()} clean" in page.text


def test_a_blamed_change_comes_with_its_original_and_their_difference(page):
    cases = page.select(".gallery.transformed li")
    assert cases
    for case in cases:
        pictures = (Image.open(BytesIO(b64decode(x["src"].partition(",")[2]))) for x in case.select("img"))
        before, after, difference = (np.asarray(picture.convert("L"), int) for picture in pictures)
        assert np.array_equal(difference < 255, before != after) and difference.min() == 0


def test_the_risk_is_praised_only_where_it_clearly_leads(audited, page):
    lead = read_table(audited.folder / "tables/aurocs.csv").query(
        "score == 'confidence' and images == 'unchanged'"
    )
    on_clean = words_of(page.select_one("#risk-or-confidence")).partition("On transformed")[0]
    assert "On clean images, the risk has an AUROC" in on_clean
    assert ("significantly better than" in on_clean) == (lead.difference_low.item() > 0)


def test_galleries_name_their_files_and_class_names_stay_text(audited, page):
    cases = page.select(".gallery li")
    assert len(cases) > 3 and "<b>zero" in page.text
    for case in cases:
        row = audited.files[case.select_one(".file").text]
        assert case.b.text.startswith(audited.names[audited.labels[row]])


@pytest.mark.parametrize(("width", "in_view"), [(1280, "#use"), (360, "#accuracy")], ids=["desktop", "phone"])
def test_it_is_offline_fits_the_screen_and_opens_with_the_summary(audited, browser_page, width, in_view):
    requests = []
    browser_page.on("request", lambda request: requests.append(request.url))
    browser_page.set_viewport_size({"width": width, "height": 700})
    browser_page.goto((audited.folder / "report.html").as_uri())
    assert browser_page.evaluate(f"document.querySelector('{in_view}').getBoundingClientRect().bottom") < 700
    browser_page.evaluate("document.querySelectorAll('details').forEach(part => { part.open = true })")
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= width
    assert browser_page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_it_prints_whole(audited, lost_in_print):
    assert lost_in_print(audited.folder / "report.html") == []
