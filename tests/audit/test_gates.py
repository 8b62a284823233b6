import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy.stats import binomtest

from neuroprofile.audit.figures import RANGES, TITLES
from neuroprofile.audit.gates import Gate
from neuroprofile.cli import main
from neuroprofile.storage.tables import read_table

GATE = "against.accuracy>=-0.02"


def against_first(audited, model, folder, **settings):
    given = {"model": model.path, "test": audited.home / "test", "against": audited.folder, "require": [GATE]}
    audited.run(folder, **given | settings)
    return json.loads((folder / "audit.json").read_text())


def right(audited, model):
    return model.logits(audited.images[900:]).argmax(axis=1) == audited.labels[900:]


def test_weights_rounded_to_8_bits_pass(audited, tmp_path):
    model = audited.model.rounded(8)
    figures = against_first(audited, model, tmp_path)
    assert [gate["passed"] for gate in figures["gates"]] == [True]
    assert "This model is about as accurate as the earlier model." in (tmp_path / "report.html").read_text()
    compared, first = figures["against"], json.loads((audited.folder / "audit.json").read_text())
    assert compared["accuracy"] == pytest.approx(
        right(audited, model).mean() - right(audited, audited.model).mean()
    )
    for name, own in figures["changes"].items():
        assert compared["changes"][name]["accuracy"] == pytest.approx(
            own["accuracy"] - first["changes"][name]["accuracy"]
        )
    assert (
        compared["accuracy_high"] - compared["accuracy_low"]
        < (first["accuracy_high"] - first["accuracy_low"]) / 2
    )


def test_a_constant_model_never_changes_its_mind_and_fails(audited, tmp_path):
    first, bias, second, _ = audited.model.weights
    figures = against_first(
        audited, audited.model.sibling("cat", [first, bias, 0 * second, np.eye(10)[2]]), tmp_path
    )
    assert figures["changes"]["rotation"]["failure_rate"] == 0
    assert [gate["passed"] for gate in figures["gates"]] == [False]


def test_coarse_weights_fail_the_command_which_names_the_broken_images(audited, tmp_path, capsys):
    model, junit = audited.model.rounded(2), tmp_path / "gates.xml"
    places = [
        "--test",
        audited.home / "test",
        "--against",
        audited.folder,
        "--out",
        tmp_path / "next",
        "--junit",
        junit,
    ]
    gates = ["--require", GATE, "accuracy>0.1", "--require", "novelty.auroc>=0.1"]
    assert main(["audit", str(model.path), *map(str, places), *audited.flags, *gates]) == 1
    broken = right(audited, audited.model) & ~right(audited, model)
    expected = {name for name, row in audited.files.items() if broken[row - 900]}
    assert (
        set(read_table(tmp_path / "next/tables/newly_wrong.csv").query("change == 'unchanged'").file)
        == expected
    )
    assert json.loads((tmp_path / "next/audit.json").read_text())["against"]["newly_wrong"] == broken.mean()
    failed, passed, unknown = (case.find("failure") for case in ElementTree.parse(junit).iter("testcase"))
    assert {line.split(":")[0] for line in failed.text.splitlines()[1:]} <= expected
    assert passed is None and "needs --unfamiliar" in unknown.get("message")

    page = BeautifulSoup((tmp_path / "next/report.html").read_text(), "html.parser")
    summary = " ".join(page.select_one("#summary").text.split())
    fall = right(audited, audited.model).mean() - right(audited, model).mean()
    opening = (
        f"This model is worse than the earlier model. Accuracy on clean images fell by {100 * fall:.1f} "
    )
    assert summary.startswith(opening) and opening in capsys.readouterr().err
    fallen = read_table(tmp_path / "next/tables/against_classes.csv").query("difference_high < 0")["class"]
    named = [name.text for name in page.select("#better-or-worse p")[1].select("b")]
    assert len(fallen) > 3 and named == [audited.names[label] for label in fallen]

    newly_wrong = read_table(tmp_path / "next/tables/newly_wrong.csv").groupby("change").file
    galleries = page.select(".new-errors")
    assert len(galleries) == 3
    for name, gallery in zip(["unchanged", "rotation", "brightness"], galleries, strict=True):
        shown = {file.text for file in gallery.select(".file")}
        assert shown and shown <= set(newly_wrong.get_group(name))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"test_size": 800}, "other test inputs"),
        ({"classes": ["=1+1", "<b>zero", "cat", *"defghi", "数字九"], "seed": 1}, "differ in seed"),
        ({"max_rotation": 10}, "differ in rotation"),
        ({"changes": ["rotation"]}, "differ in brightness"),
        ({"border": "reflect"}, "differ in border"),
    ],
)
def test_other_images_or_changes_are_refused_before_any_step(audited, tmp_path, settings, cause):
    with pytest.raises(ValueError, match=cause):
        against_first(audited, audited.model, tmp_path, **settings)
    assert not (tmp_path / "traces").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--require", "acuracy>=0.9"], "Did you mean accuracy"),
        (["--require", "changes.fog.accuracy>=0.9"], "must be one of rotation"),
        (["--require", "changes>=0.9"], "no figure named"),
        (["--require", "accuracy"], "Quote it"),
        (["--require", "accuracy>=nan"], "a number"),
        (["--changes", "fog"], "some of rotation"),
        (["--size", "0"], "search_size cannot be"),
        (["--set", "epochs=3"], "no setting named 'epochs'"),
        (["--against", "test"], "no audit in"),
        (["--against", "first", "--out", "first"], "its own input"),
        (["--out", "test/audit"], "its own input"),
        (["--junit", "digits.onnx"], "overwrite the input"),
        (["--junit", "never/audit.json"], "among the result files"),
        (["--junit", "first/report.html"], "among the result files"),
    ],
)
def test_bad_flags_are_refused_before_any_work(audited, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(audited.home)
    assert main(["audit", "digits.onnx", "--test", "test", "--out", "never", *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not (audited.home / "never").exists()


def test_a_run_does_not_take_over_an_audits_folder(audited, capsys):
    assert main(["run", "--preset", "quick", "--out", str(audited.folder)]) == 2
    assert "made by neuroprofile audit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gate", "passed"),
    [
        ("against.accuracy>=-0.02", True),
        ("against.accuracy > -0.02", False),
        ("against.accuracy<=-0.02", True),
        ("accuracy_low<1", False),
    ],
)
def test_a_gate_at_its_very_bound_and_one_without_a_figure(gate, passed):
    document = {"against": {"accuracy": 0.88 - 0.9}, "accuracy_low": None, "left_out": {}}
    assert Gate.parse(gate).judged(document, {})["passed"] is passed


@pytest.mark.parametrize(
    "gate",
    [
        "changes.noise.drop<=5",
        "changes.noise.drop_high<1",
        "against.accuracy>=-2",
        "against.worst_class>-1",
        "against.newly_wrong<=3",
        "changes.noise.failure_rate<=100%",
        "slices.site.a.b.wrong<2",
        "accuracy>=0",
        "errors.auroc>-0.1",
    ],
)
def test_a_bound_that_no_value_could_miss_is_refused(gate):
    with pytest.raises(ValueError, match="could never fail"):
        Gate.parse(gate)


def test_the_advice_for_a_bound_in_points_can_be_followed():
    with pytest.raises(ValueError) as refusal:
        Gate.parse("changes.noise.drop<=5")
    assert Gate.parse(str(refusal.value).split("'")[1]) == ("changes.noise.drop", "<=", 0.05)


def with_few_sixes(held, count):
    images, labels, right = held
    rows = np.sort(np.r_[np.flatnonzero(labels != 6), np.flatnonzero((labels == 6) & right)[:count]])
    return images[rows], labels[rows], right[rows]


def test_the_worst_low_end_is_the_lowest_of_any_class_or_slice(held, command, folders, tmp_path):
    images, labels, right = with_few_sixes(held, 3)
    place = folders(images, labels)
    files = [f"{place}/{label}/{row}.png" for row, label in enumerate(labels)]
    pd.DataFrame({"file": files, "label": labels, "site": labels}).to_csv("test.csv", index=False)
    done = command("test.csv", "--by", "site", "--require", "worst_class_low>=0.5", "worst_slice_low>=0.5")
    by_class = pd.Series(right).groupby(labels)
    intervals = [binomtest(x.sum(), len(x)).proportion_ci(method="wilson") for _, x in by_class]
    assert by_class.mean().idxmin() != 6 == np.argmin([each.low for each in intervals])
    expected = [by_class.mean().min(), *np.min(intervals, axis=0)]
    for key in ("worst_class", "worst_slice"):
        assert [done.figures[key + end] for end in ("", "_low", "_high")] == pytest.approx(expected)
    assert [gate["passed"] for gate in done.figures["gates"]] == [False, False]


def test_too_few_images_never_make_a_gate_on_the_worst_class_easier(audited, held, command):
    *weights, bias = audited.model.weights
    blind = audited.model.sibling("no sixes", [*weights, bias - 99 * np.eye(10)[6]]).path
    gates = "--require", "worst_class>=0.1", "against.worst_class>=-0.9"
    for count in (4, 1, 0):
        test = with_few_sixes(held, count)[:2]
        assert command(test, *gates[:2], out="first").status == (0 if count else 1)
        done = command(test, "--against", "first", *gates, model=blind)
        assert [gate["passed"] for gate in done.figures["gates"]] == [False, False]
    assert done.figures["untested"] == {"classes": ["6"], "slices": []}
    assert "these classes have no test input: 6" in done.said


def test_a_bound_in_percent_without_its_sign_is_pointed_out_at_once(held, command):
    done = command(held[:2], "--require", "accuracy>=90")
    assert done.status == 1 and "write 'accuracy>=90%'" in done.said.partition("Accuracy:")[0]


@pytest.mark.parametrize(
    ("gate", "value", "message"),
    [
        ("accuracy>=0.9", 0.89996, "Accuracy is 89.996%. The gate requires at least 90%."),
        (
            "classes.{a}.accuracy>0.5",
            0.75,
            "Accuracy on the class {a} is 75%. The gate requires more than 50%.",
        ),
        (
            "errors.auroc>=0.9",
            0.91234,
            "The risk's AUROC for detecting errors is 0.912. The gate requires at least 0.9.",
        ),
        (
            "against.accuracy>=-0.005",
            -0.009,
            "Accuracy fell by 0.9 points. The gate allows a fall of at most 0.5 points.",
        ),
        (
            "against.accuracy>0.01",
            0.02,
            "Accuracy rose by 2 points. The gate requires a rise of more than 1 point.",
        ),
        ("against.accuracy>=0", -0.01, "Accuracy fell by 1 point. The gate allows no fall."),
        (
            "changes.blur.drop_high<=5%",
            0.07,
            "At the upper end of the 95% confidence interval, accuracy under blur fell by 7 points. "
            "The gate allows a fall of at most 5 points.",
        ),
    ],
)
def test_a_message_is_a_sentence_and_does_not_round_a_figure_across_its_bound(gate, value, message):
    gate = Gate.parse(gate)
    assert gate.judged({gate.key: value}, ())["message"] == message


def test_every_figure_has_a_title():
    assert TITLES.keys() == RANGES.keys()
