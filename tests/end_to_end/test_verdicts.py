"""Each count in a verdict, counted again in the table that the published report shows."""

import re
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup

REPORT = BeautifulSoup((Path(__file__).parents[2] / "docs/report.html").read_text("utf-8"), "html.parser")
OURS = {"data": "fashion-mnist", "network": "cnn-1024", "group": "cnn-1024 on fashion-mnist"}


def shown(name):
    head, *rows = (
        [cell.text.strip() for cell in row.select("th, td")] for row in REPORT.select(f"#table-{name} tr")
    )
    return pd.DataFrame(rows, columns=head)


def said(section, pattern):
    return [*map(int, re.search(pattern, " ".join(REPORT.select_one(f"#{section}").text.split())).groups())]


def outcomes(rows):
    return [(rows.outcome == outcome).sum() for outcome in ("ahead", "level", "behind")]


def test_no_sentence_runs_into_the_next():
    assert not [p.text for p in REPORT.select("p, figcaption") if re.search(r"[a-z%)]\.[A-Z][a-z]", p.text)]


def test_the_claims_that_hold():
    verdicts = [cell.text for cell in REPORT.select("#table-verdicts td:not([colspan]) .verdict")]
    evidence = shown("claim_evidence")
    assert verdicts == evidence.verdict[~evidence.claim.str.contains("small turns")].tolist()
    assert said("claims", r"Of (\d+), (\d+) met it") == [len(verdicts), verdicts.count("holds")]
    assert said("claims", r"(\d+) met it in part") == [verdicts.count("partly")]


def test_the_seeds_in_which_each_claim_holds():
    table = shown("variability_claims").query("set != 'small rotation'")
    assert shown("verdicts").iloc[:-1, 2].tolist() == table[f"for {OURS['group']}"].tolist()


def test_the_classes_in_which_table_eight_replicates():
    rows = shown("variability_deltas").query(
        "set == 'rotation' and data == @OURS['data'] and network == @OURS['network']"
    )
    low, high, paper = (rows[name].astype(float) for name in ("lowest", "highest", "paper"))
    within = (low <= paper) & (paper <= high)
    assert said("claims", r"range in (\d+) classes of (\d+)") == [within.sum(), len(rows)]
    assert (rows.within == "yes").equals(within)
    verdict = "holds" if within.all() else "partly" if within.mean() >= 0.5 else "fails"
    assert REPORT.select("#table-verdicts .verdict")[-1].text == verdict


def test_the_claims_that_hold_in_every_run():
    scopes = (
        shown("variability_scopes").query("set != 'small rotation'").astype({"holds": int, "judged": int})
    )
    expected = [(scopes.holds == scopes.judged).sum(), len(scopes), (scopes.holds > scopes.judged / 2).sum()]
    assert said("variability", r"(\d+) of the paper's (\d+) claims.*? (\d+) hold in most") == expected


def test_the_runs_in_which_the_monitor_leads():
    runs = shown("variability_monitor").query("detector == 'our monitor'")
    best = runs.drop_duplicates(["group", "seed"])
    assert said("variability", r"best established score in (\d+) of (\d+)") == [
        sum(outcomes(best)[:2]),
        len(best),
    ]
    assert shown("variability_outcomes").iloc[0, 2:].astype(int).tolist() == outcomes(best)
    papers = runs[runs.rival == "the paper's distance"]
    assert said("variability", r"paper's distance in (\d+)") == outcomes(papers)[:1]
    own = outcomes(best[best.group == OURS["group"]])
    assert said("monitor", r"ahead in (\d+), level in (\d+) and behind in (\d+)") == own


def test_the_sets_on_which_a_rival_leads():
    sets = shown("contest").query("set != 'mean'")
    # A sign survives rounding, as in -0.0000.
    behind, ahead = sets["lead high"].str.startswith("-"), ~sets["lead low"].str.startswith("-")
    expected = [behind.sum(), len(sets), ahead.sum()]
    assert said("monitor", r"monitor in (\d+) of (\d+) sets, and clearly worse in (\d+)") == expected


def test_the_other_changes_and_the_retraining():
    others = shown("families").query("family not in ['rotation', 'turned and back']")
    costly = others["failure rate"].str.rstrip("%").astype(float) >= 10
    assert said("transformations", r"(\d+) of the (\d+) other kinds") == [costly.sum(), len(others)]
    leads = shown("fine_tuning_leads").low.str.startswith("+")
    assert said("transformations", r"do for (\d+) of (\d+) kinds") == [leads.sum(), len(leads)]


def test_the_verdicts_that_other_readings_leave():
    moved = shown("moved")["variants that change it"]
    assert said("sensitivity", r"Of the (\d+) claims.*?, (\d+) keep") == [len(moved), (moved == "0").sum()]


@pytest.mark.parametrize(
    "section", ["claims", "transformations", "monitor", "errors", "sensitivity", "variability"]
)
def test_a_sections_verdict_links_to_its_table_and_says_whose_it_is(section):
    lead = REPORT.select_one(f"#{section} p")
    assert lead.select("a[href^='#table-']") and re.search("this run|this network|every network", lead.b.text)
