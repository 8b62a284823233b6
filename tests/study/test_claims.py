from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from neuroprofile.stats.by_class import compare_sets
from neuroprofile.study import tables
from neuroprofile.study.claims import judge_claims
from neuroprofile.study.templating import report_environment

pytestmark = pytest.mark.filterwarnings("error")
PAPER_DATA = SimpleNamespace(n_classes=10, is_paper_data=True)
TRAIN = np.linspace(0, 100, 40)
# Of each class's 20 failures, how many lie beyond every training image: delta is minus that share.
BEYOND = [16, 20, 10, 14, 8, 4, 13, 19, 12, 18]


def failures(beyond):
    return np.concatenate([np.full(20 - beyond, 50.0), np.linspace(300, 600, beyond)])


def agreeable_cells():
    cells = {("noise", k): np.linspace(1000, 1100, 200) for k in (6, 8)}
    for k in range(10):
        cells |= {("train", k): TRAIN, ("test", k): TRAIN, ("rotation", k): failures(BEYOND[k])}
    return cells


def table_of(cells):
    rows = [(name, k, value) for (name, k), values in cells.items() for value in values]
    return pd.DataFrame(rows, columns=["set", "prediction", "distance"])


def judge(changes=None, tests=None, neurons=None):
    distances = table_of(agreeable_cells() | (changes or {}))
    return judge_claims(distances, PAPER_DATA, tests=tests, neurons=neurons).set_index("claim")


def other_data(n_classes):
    return SimpleNamespace(n_classes=n_classes, is_paper_data=False)


def classes(name, numbers, values):
    return {(name, k): values for k in numbers}


def test_a_run_built_to_agree_upholds_every_claim():
    claims = judge()
    assert list(claims.index) == [2, 3, 4, 5, 6, 7, 9, 10]
    assert set(claims["verdict"]) == {"holds"}
    assert claims["ours"][6].endswith("1, 7, 9, 0, 3, 6, 8, 2, 4, 5")
    assert claims["ours"][7].startswith("33.0% of 200 failures")
    assert claims["ours"][9] == "the effect is large in 8 of 10 classes; delta is -1.000 to -0.200"
    assert claims["ours"][10].startswith("100.0% of 40 failures")


def test_the_paper_column_comes_from_its_tables():
    paper = judge()["paper"]
    assert paper[2] == "the effect is negligible in 10 of 10 classes; delta is -0.139 to 0.016"
    assert "8 of 8 classes" in paper[3] and "94.7%" in paper[4] and "7 of 10" in paper[9]
    assert paper[6].split(": ")[1].startswith("1, 7, 9, 0")
    assert "675" in paper[7] and "6 of the 6" in paper[10]


@pytest.mark.parametrize(
    ("claim", "changes", "verdict"),
    [
        (2, classes("test", range(5), TRAIN + 50), "partly"),
        (2, classes("test", range(6), TRAIN + 50), "fails"),
        (2, classes("test", [0], [900] * 4), "holds"),
        (2, classes("test", range(10), [1] * 4), "untested"),
        (3, classes("noise", [6], TRAIN - 500), "partly"),
        (4, classes("noise", [3], [1000] * 5), "partly"),
        (4, classes("noise", [0], [1000] * 100), "holds"),
        (4, classes("noise", [3], [1000] * 101), "fails"),
        (5, classes("rotation", [0], TRAIN), "partly"),
        (6, classes("rotation", [1], failures(11)), "partly"),
        (6, classes("rotation", range(10), failures(20)), "fails"),
        (6, classes("rotation", [0], []), "untested"),
        (7, classes("rotation", range(10), failures(15)), "holds"),
        (7, classes("rotation", range(10), failures(16)), "fails"),
        (7, classes("rotation", range(1, 10), failures(20)) | {("rotation", 0): [1] * 60}, "holds"),
        (9, classes("rotation", [0], TRAIN), "holds"),
        (9, classes("rotation", [0, 1], TRAIN), "partly"),
        (9, classes("rotation", [0, 1, 2, 3], []), "partly"),
        (9, classes("rotation", [0, 1, 2, 3, 6], TRAIN), "fails"),
        (10, classes("rotation", [6, 8], TRAIN + 2000), "fails"),
        (10, classes("noise", [6, 8], [1000] * 99), "untested"),
    ],
)
def test_verdicts_turn_where_the_rules_say(claim, changes, verdict):
    assert judge(changes)["verdict"][claim] == verdict


@pytest.mark.parametrize(
    ("shares", "verdict"),
    [([0.9, np.nan], "holds"), ([1, 0.89], "partly"), ([0.5, 0.5], "fails"), ([np.nan] * 2, "untested")],
)
def test_normality_claim(shares, verdict):
    neurons = pd.DataFrame({"n": [100, 100], "non_normal_share": shares})
    assert judge(neurons=neurons)["verdict"][1] == verdict


def agreeing_tests():
    row = {"es_p_valid": 1e-4, "ks_p": 1e-9, "ad_p": 0.001, "ranksum_p": 1e-9, "cliffs_delta": -0.9}
    return pd.DataFrame([{"set": "noise", "cohens_d": -2.0} | row] * 10)


@pytest.mark.parametrize(
    ("dissenting_rows", "first_d", "verdict"),
    [(1, -2, "holds"), (2, -2, "partly"), (0, 2, "partly"), (2, 2, "fails")],
)
def test_agreement_claim(dissenting_rows, first_d, verdict):
    tests = agreeing_tests()
    tests.loc[tests.index < dissenting_rows, "ks_p"] = 0.006
    tests.loc[0, "cohens_d"] = first_d
    assert judge(tests=tests)["verdict"][8] == verdict


def test_anderson_darlings_floor_rejects_at_any_level():
    claims = judge_claims(table_of(agreeable_cells()), other_data(100), tests=agreeing_tests())
    assert claims.set_index("claim")["verdict"][8] == "holds"


def test_each_rotation_set_gets_its_own_verdict():
    claims = judge(classes("rotation_bounded", range(10), TRAIN))
    assert list(claims.index[claims["set"] == "rotation_bounded"]) == [5, 6, 7, 9, 10]
    assert list(claims["verdict"][9]) == ["holds", "fails"]


def test_other_data_is_described_without_the_paper():
    cells = classes("train", range(3), TRAIN) | classes("rotation", [0, 1], failures(20))
    claims = judge_claims(table_of(cells | {("noise", 2): TRAIN + 900}), other_data(3))
    claims = claims.set_index("claim")
    assert set(claims["paper"]) == {""}
    assert list(claims["verdict"].loc[[4, 6, 9]]) == ["not applicable", "not applicable", "partly"]
    assert claims["ours"][4].startswith("class 2 gets 100.0%")


def test_nothing_holds_without_evidence():
    distances = table_of(classes("train", range(10), TRAIN))
    tests = compare_sets(distances, list("abcdefghij"), ["test", "noise", "rotation"], seed=0)
    claims = judge_claims(distances, PAPER_DATA, tests=tests)
    assert set(claims["verdict"]) == {"untested"}
    assert not claims["ours"].str.contains("nan").any()


def test_slips_quote_the_tables():
    figures = [
        "2.8e-08",
        "7 of the 10",
        "2.6e-23",
        "2 and 3 share a standard deviation of 385.7",
        "18 of the 18",
    ]
    slips = report_environment().get_template("appendix/slips.html.j2").render(paper_tables=tables)
    for slip, figure in zip(slips.splitlines(), figures, strict=True):
        assert figure in slip
