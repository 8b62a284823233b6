"""Each count in a verdict, counted again in the table that the published report shows."""

import re
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

REPORT = BeautifulSoup((Path(__file__).parents[2] / "docs/report.html").read_text("utf-8"), "html.parser")
OUR_GROUP = "cnn-1024 on fashion-mnist"


def shown(name):
    head, *rows = (
        [cell.text.strip() for cell in row.select("th, td")] for row in REPORT.select(f"#table-{name} tr")
    )
    return pd.DataFrame(rows, columns=head)


def text_of(selector):
    return " ".join(REPORT.select_one(selector).text.split())


def said(section, pattern):
    return [int(word.replace("none", "0")) for word in re.search(pattern, text_of(f"#{section}")).groups()]


def outcomes(rows):
    return [(rows.outcome == outcome).sum() for outcome in ("better", "not significant", "worse")]


def ends(intervals):
    """The low and the high ends of a column of intervals, as text."""
    both = intervals.str.split(" to ", expand=True)
    return both[0], both[1]


def test_no_sentence_runs_into_the_next():
    assert not [p.text for p in REPORT.select("p, figcaption") if re.search(r"[a-z%)]\.[A-Z][a-z]", p.text)]


def test_the_claims_that_hold():
    verdicts = shown("verdicts")["verdict in this run"].tolist()
    assert verdicts == [evidence.select_one(".verdict").text for evidence in REPORT.select(".evidence")]
    assert said("claims", r"paper's (\d+) claims, (\d+) hold") == [len(verdicts), verdicts.count("holds")]
    assert said("claims", r"(\d+) holds? partly") == [verdicts.count("partly")]


def test_the_seeds_in_which_each_claim_holds():
    table = shown("variability_claims").query("`rotation angles` != 'small'")
    assert shown("verdicts").iloc[:, -1].tolist() == table[f"for {OUR_GROUP}"].tolist()


def test_the_seeds_range_for_noise_includes_this_run():
    others = shown("variability_missed").set_index("network")["noise images missed"][OUR_GROUP]
    own = re.search(r"In this run, it misses (\d+)%", text_of("header"))[1]
    shares = [int(own), *map(int, re.findall(r"\d+", others))]
    assert f"misses {min(shares)}% to {max(shares)}% of them" in text_of("header")


@pytest.mark.parametrize(
    ("delta", "inside", "sentence"),
    [
        ("the paper's delta", "paper inside the interval", r"with our other seeds in (\d+) of (\d+)"),
        ("this run's delta", "this run inside the interval", r"consistent with them in (\d+) of (\d+)"),
    ],
)
def test_the_classes_inside_the_prediction_interval(delta, inside, sentence):
    rows = shown("agreement")
    low, high = (end.astype(float) for end in ends(rows["95% prediction interval"]))
    is_inside = rows[delta].astype(float).between(low, high)
    assert said("claims", sentence) == [is_inside.sum(), len(rows)]
    assert (rows[inside] == "yes").equals(is_inside)


def test_the_claims_that_hold_in_every_run():
    scopes = shown("variability_scopes").query("`rotation angles` != 'small'")
    holds, judged = scopes.holds.astype(int), scopes["runs that can judge it"].astype(int)
    expected = [len(scopes), (holds == judged).sum(), (holds > judged / 2).sum()]
    assert said("variability", r"paper's (\d+) claims, (\w+) hold.*? half of the runs is (\d+)") == expected


def test_the_runs_in_which_the_monitor_is_better():
    runs = shown("variability_monitor").query("detector == 'our monitor'")
    best = runs.drop_duplicates(["network", "seed"])
    better, level, worse = outcomes(best)
    assert said("variability", r"better in (\d+) runs? and significantly worse in (\w+)") == [better, worse]
    assert said("variability", r"In (\d+) of the (\d+) runs, the difference") == [level, len(best)]
    assert shown("variability_outcomes").iloc[0, 2:].astype(int).tolist() == outcomes(best)
    papers = runs[runs.baseline == "the paper's distance"]
    assert said("variability", r"paper's distance in (\d+)") == outcomes(papers)[:1]
    better, _, worse = outcomes(best[best.network == OUR_GROUP])
    if better or worse:
        assert said("monitor", r"better in (\d+) runs? and significantly worse in (\w+)") == [better, worse]
    else:
        assert "not significantly better or worse in any run" in text_of("#monitor")


def test_the_sets_on_which_a_baseline_is_better():
    sets = shown("contest").query("set != 'mean'")
    low, high = ends(sets["95% interval of the difference"])
    # A sign survives rounding, as in -0.0000.
    expected = [(~low.str.startswith("-")).sum(), len(sets), high.str.startswith("-").sum()]
    assert (
        said("monitor", r"better on (\d+) of the (\d+) sets. It is significantly worse on (\d+)") == expected
    )


def test_the_targets_that_transformed_images_exceed():
    rows = shown("thresholds").query("images == 'transformed' and `error rate among accepted` != '-'")
    for target, rate in zip(rows["target error rate"], rows["error rate among accepted"], strict=True):
        excess = float(rate.rstrip("%")) - float(target.rstrip("%"))
        is_reported = f"With a target of {target}, the error rate" in text_of("#errors")
        assert excess == 0 or is_reported == (excess > 0)


def test_the_other_transformations_and_the_fine_tuning():
    others = shown("families").query("transformation not in ['rotation', 'rotated and back']")
    costly = others["images with a failure"].str.rstrip("%").astype(float) >= 10
    assert said("transformations", r"(\d+) other transformations, (\d+)") == [len(others), costly.sum()]
    is_better = shown("fine_tuning_leads")["95% interval"].str.startswith("+")
    assert said("transformations", r"than that for (\d+) of (\d+)") == [is_better.sum(), len(is_better)]


def test_the_failure_rates_before_and_after_fine_tuning():
    table = pd.read_csv(Path(__file__).parents[2] / "data/reference/fine_tuning.csv")
    rates = table.set_index(["family", "model"]).failure_rate
    for family in ("rotation", "translation", "scaling"):
        shares = said("transformations", rf"For {family} alone, the share goes from (\d+)% to (\d+)%")
        expected = 100 * rates[family][["original", "failures"]]
        assert shares == pytest.approx(expected.tolist(), abs=0.51)


def test_the_verdicts_that_no_variant_changes():
    moved = shown("moved")["variants that change the verdict"]
    assert said("sensitivity", r"Of the (\d+) claims.*?, (\d+) kept") == [len(moved), (moved == "0").sum()]


@pytest.mark.parametrize(
    "section", ["claims", "transformations", "monitor", "errors", "sensitivity", "variability"]
)
def test_a_sections_verdict_links_to_its_table_and_says_whose_it_is(section):
    lead = REPORT.select_one(f"#{section} p")
    assert lead.select("a[href^='#table-']") and re.search("this run|this network|every network", lead.b.text)
