"""Audits of a tiny transformer on made-up sentences."""

import copy
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from tiny_text import CLASS_NAMES, sentences, tiny_sentiment

from neuroprofile import Audit, Classifier, ErrorModel, Perturbation, Typos, find_failures, show_explorer
from neuroprofile.changes.suite import Suite
from neuroprofile.cli import main
from neuroprofile.storage.bundled import code_cells

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"copies": 150, "errors_size": 100, "search_size": 25}
# Each is labelled as the model does not predict it, so that it turns up among the errors.
AWKWARD = [
    '<script>alert("x")</script> the film was great',
    "=HYPERLINK(1), the film was great",
    'the film,\nwas "great" 🎬 映画 \x07',
]
EMPTY_ROWS = [5, 17]
LONG_ROW = 9
COPY_ROW = 30


def plain_predictions(texts, model_and_tokenizer=None):
    model, tokenizer = model_and_tokenizer or tiny_sentiment()
    with torch.no_grad():
        logits = [model(**tokenizer(text, truncation=True, return_tensors="pt")).logits for text in texts]
    return torch.cat(logits).argmax(dim=1).numpy()


@pytest.fixture(scope="module")
def table():
    texts, labels = sentences(700, seed=1)
    texts[:3] = AWKWARD
    labels[:3] = 1 - plain_predictions(AWKWARD)
    texts[LONG_ROW] = "the film was good and " * 500_000
    texts[COPY_ROW] = texts[COPY_ROW - 1].upper()
    texts[EMPTY_ROWS[0]] = ""
    texts[EMPTY_ROWS[1]] = " \u200b\t"
    rows = np.arange(len(texts))
    names = np.array(CLASS_NAMES)[labels]
    return pd.DataFrame(
        {"text": texts, "label": names, "site": np.where(rows % 3, "web", "app"), "author": rows // 2}
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory, table):
    """A folder with the model, its test set, and their audit by the command."""
    home = tmp_path_factory.mktemp("text")
    for part in tiny_sentiment():
        part.save_pretrained(home / "model")
    table.to_csv(home / "test.csv", index=False)
    flags = [
        "--by",
        "site",
        "--group",
        "author",
        "--set",
        *(f"{name}={size}" for name, size in SMALL.items()),
    ]
    command = [
        "audit",
        f"hf:{home / 'model'}",
        "--test",
        str(home / "test.csv"),
        "--out",
        str(home / "first"),
    ]
    assert main([*command, *flags, "--require", "accuracy>=0.7"]) == 0
    return home


@pytest.fixture(scope="module")
def audit(home):
    return Audit.load(home / "first")


def test_the_accuracy_is_that_of_a_plain_loop_over_the_texts_that_count(audit, table):
    kept = table.drop(index=[*EMPTY_ROWS, COPY_ROW])
    texts = [text[:2000] for text in kept.text]
    is_right = np.array(CLASS_NAMES)[plain_predictions(texts)] == kept.label
    assert audit.figures["accuracy"] == pytest.approx(is_right.mean())
    assert audit.figures["slices"]["site"]["app"]["accuracy"] == pytest.approx(
        is_right[kept.site == "app"].mean()
    )
    assert audit.figures["kind"] == "text"


def test_empty_truncated_and_duplicate_texts_are_counted_and_named(audit, table):
    tokenizer = tiny_sentiment()[1]
    too_long = [row for row, text in enumerate(table.text) if len(tokenizer(text[:2000])["input_ids"]) > 64]
    assert LONG_ROW in too_long
    assert audit.table("truncated").source.tolist() == too_long
    assert audit.table("empty").source.tolist() == EMPTY_ROWS
    assert (audit.figures["empty"], audit.figures["truncated"]) == (2, len(too_long))
    duplicates = audit.table("duplicates")
    assert duplicates[["text", "match_text"]].values.tolist() == [
        [table.text[COPY_ROW], table.text[COPY_ROW - 1]]
    ]
    notes = " ".join(audit.figures["notes"])
    assert "2 empty texts, in rows 5 and 17" in notes
    assert "truncated" in notes


def test_a_transformation_that_the_tokenizer_undoes_has_no_effect(audit):
    assert audit.figures["changes"].keys() == {"typos", "swaps", "drops", "case", "punctuation", "phrases"}
    assert audit.figures["no_effect"] == ["case"]
    assert "case (no effect)" in (audit.folder / "report.html").read_text()


def test_the_failures_are_real_and_the_page_marks_their_edits(audit, table):
    failures = audit.table("failures")
    assert len(failures) > 10
    assert (plain_predictions(failures.changed_text) == failures.prediction).all()
    assert (plain_predictions(failures.text) == failures.label).all()
    page = BeautifulSoup((audit.folder / "report.html").read_text(), "html.parser")
    shown = page.select("#robustness .written")
    mildest = audit.table("mildest")
    assert len(shown) == len(mildest) > 0
    for case, row in zip(shown, mildest.itertuples(), strict=True):
        assert "".join(part.text for part in case.children if part.name != "ins") == row.text
        assert "".join(part.text for part in case.children if part.name != "del") == row.changed_text


def test_users_text_stays_text(audit):
    html = (audit.folder / "report.html").read_text()
    page = BeautifulSoup(html, "html.parser")
    assert not page.select("script")
    assert AWKWARD[0] in page.text
    assert "\x07" not in html
    assert not re.search(r"(?i)image|picture|pixel", page.body.text)
    assert audit.table("outcomes").text[:3].tolist() == AWKWARD
    assert pd.read_csv(audit.folder / "tables/outcomes.csv").text[1] == f"'{AWKWARD[1]}"


def test_a_texts_scores_do_not_depend_on_its_batch_or_its_container(audit, tmp_path):
    texts = [*sentences(20, seed=2)[0], "NA", *AWKWARD]
    together = audit.score(texts)
    alone = pd.concat([audit.score(text) for text in texts])
    assert alone.risk.to_numpy() == pytest.approx(together.risk, abs=1e-4)
    assert (together.prediction == plain_predictions(texts)).all()
    frame = pd.DataFrame({"text": texts}, index=range(100, 100 + len(texts)))
    frame.to_json(tmp_path / "new.jsonl", orient="records", lines=True)
    assert audit.score(frame).risk.to_dict() == dict(zip(frame.index, together.risk, strict=True))
    assert audit.score(tmp_path / "new.jsonl").equals(together)
    assert audit.score([]).empty


def test_a_string_is_never_opened_as_a_file(audit, home):
    with pytest.raises(ValueError, match="could be a text or a file"):
        audit.score(str(home / "test.csv"))
    assert len(audit.score([str(home / "test.csv")])) == 1


def test_a_watch_rejects_empty_texts_and_takes_labels(audit):
    texts, labels = sentences(400, seed=3)
    texts[:3] = ["", None, "  \n"]
    watch = audit.watch(max_error=0.2, spot_check_rate=0.3)
    scores = watch.score(texts).assign(label=labels)
    assert not scores.accepted[:3].any()
    assert scores.accepted.mean() > 0.3
    watch.add_labels(scores[scores.spot_check])
    accuracy = watch.status().accuracy
    assert accuracy.low <= (scores.prediction == labels).mean() <= accuracy.high


def test_a_refit_measures_the_new_source(audit):
    texts, labels = sentences(200, seed=4)
    texts = [text.replace("o", "0") for text in texts]
    better = audit.refit((texts, labels))
    assert better.figures["accuracy"] == pytest.approx((plain_predictions(texts) == labels).mean())
    assert Audit.load(better.folder).score(texts[:5]).risk.notna().all()


def test_the_nightly_job_shows_the_texts_and_takes_their_labels_back(home, tmp_path, capsys):
    texts, labels = sentences(120, seed=5)
    texts[:4] = [*AWKWARD, ""]
    pd.DataFrame({"id": range(120), "text": texts}).to_csv(tmp_path / "new.csv", index=False)
    command = ["score", str(home / "first"), str(tmp_path / "new.csv"), "--max-error", "0.2"]
    assert main([*command, "--spot-checks", "40", "--out", str(tmp_path / "scores.csv")]) == 0
    scores = pd.read_csv(tmp_path / "scores.csv", keep_default_na=False)
    assert scores.text[2:].tolist() == texts[2:]
    assert not scores.accepted[3]
    scores["label"] = np.where(scores.spot_check, np.array(CLASS_NAMES)[labels], "")
    scores.to_csv(tmp_path / "labelled.csv", index=False)
    capsys.readouterr()
    assert (
        main([*command, "--labels", str(tmp_path / "labelled.csv"), "--out", str(tmp_path / "again.csv")])
        == 0
    )
    assert "40 " in capsys.readouterr().err


def test_a_worse_model_fails_its_gate_and_junit_names_the_texts(home, table, tmp_path):
    model, tokenizer = copy.deepcopy(tiny_sentiment())
    with torch.no_grad():
        model.classifier.bias += torch.tensor([4.0, -4.0])
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "worse")
    command = [
        "audit",
        f"hf:{tmp_path / 'worse'}",
        "--test",
        str(home / "test.csv"),
        "--out",
        str(tmp_path / "next"),
    ]
    command += ["--against", str(home / "first"), "--require", "against.accuracy>=-0.01"]
    command += [
        "--junit",
        str(tmp_path / "gates.xml"),
        "--set",
        *(f"{name}={size}" for name, size in SMALL.items()),
    ]
    assert main(command) == 1
    newly_wrong = Audit.load(tmp_path / "next").table("newly_wrong").query("change == 'unchanged'")
    assert (plain_predictions(newly_wrong.text, (model, tokenizer)) != newly_wrong.label).all()
    assert newly_wrong.text.iloc[0] in ElementTree.parse(tmp_path / "gates.xml").find(".//failure").text


def test_the_suite_replays_on_its_own_model(home, tmp_path):
    suite = Suite.load(home / "first/suite.npz")
    assert (plain_predictions(suite.images) != suite.cases.label).all()
    command = ["replay", str(home / "first/suite.npz"), "--model", f"hf:{home / 'model'}"]
    assert main([*command, "--max-failure-rate", "0.99", "--junit", str(tmp_path / "replay.xml")]) == 1
    assert len(ElementTree.parse(tmp_path / "replay.xml").findall(".//failure")) == len(suite)


def test_what_needs_images_is_refused(audit, tmp_path):
    with pytest.raises(ValueError, match="An audit of text cannot be exported"):
        audit.export(tmp_path / "guarded.onnx")
    assert "explorer cannot show an audit of text" in show_explorer(audit.folder).data
    for options, message in [
        ({"changes": ["blur"]}, "not a transformation of texts"),
        ({"resize": 8}, "does not apply"),
    ]:
        with pytest.raises(ValueError, match=message):
            Audit.run(tiny_sentiment(), sentences(20), **options)


class Wrapped:
    """A user's own object, which takes only lists of strings."""

    def __init__(self, model_and_tokenizer=None):
        self.net = Classifier(model_and_tokenizer or tiny_sentiment(), layers="auto")

    def trace(self, texts):
        assert type(texts) is list
        assert texts
        return self.net.trace(texts)


@pytest.mark.parametrize("setting", [{"resize": 8}, {"crop": 8}, {"bits": 12}, {"image_shape": [8, 8, 1]}])
def test_a_setting_for_images_is_refused_for_the_texts_of_an_own_object(setting):
    texts, labels = sentences(40, seed=6)
    (name,) = setting
    for test in ((texts, labels), pd.DataFrame({"text": texts, "label": labels})):
        with pytest.raises(ValueError, match=f"{name} is for images only"):
            Audit.run(Wrapped(), test, **setting)


def test_an_own_object_with_an_own_perturbation():
    def without_start(texts, strength):
        assert type(texts) is list
        return [" ".join(text.split()[int(strength) :]) for text in texts]

    texts, labels = sentences(200, seed=6)
    audit = Audit.run(
        Wrapped(), (texts, labels), changes={"cut": Perturbation(without_start, [2, 4])}, **SMALL
    )
    failures = audit.table("failures").fillna("")
    assert len(failures) > 0
    assert failures.changed_text.tolist() == [
        without_start([x.text], x.strength)[0] for x in failures.itertuples()
    ]
    assert Audit.load(audit.folder, model=Wrapped()).score(texts[:3]).equals(audit.score(texts[:3]))
    other = copy.deepcopy(tiny_sentiment())
    with torch.no_grad():
        other[0].classifier.bias += 1
    with pytest.raises(ValueError, match="is not the model"):
        Audit.load(audit.folder, model=Wrapped(other))
    with pytest.raises(ValueError, match="must return as many strings"):
        Audit.run(Wrapped(), (texts, labels), changes={"bad": Perturbation(lambda texts, _: texts[0], [1])})


@pytest.mark.parametrize("make", [Wrapped, lambda: Classifier(tiny_sentiment())])
def test_the_search_and_the_error_model_take_texts(make, tmp_path):
    net = make()
    texts, labels = sentences(200, seed=7)
    failures = find_failures(net, texts[:50], labels[:50], Typos())
    assert len(failures) > 0
    assert (plain_predictions([texts[row] for row in failures.source]) == failures.label).all()
    errors = ErrorModel(net, size=100).fit(texts, labels)
    errors.save(tmp_path / "errors.npz")
    new = ["", *sentences(5, seed=8)[0]]
    assert ErrorModel.load(tmp_path / "errors.npz", net).risk(new) == pytest.approx(errors.risk(new))
    assert errors.risk(new)[0] > 0.99
    with np.load(tmp_path / "errors.npz") as stored:
        assert json.loads(str(stored["facts"]))["kind"] == "text"
        assert not any(texts[0] in str(stored[name].tolist()) for name in stored)


def test_the_audits_notebook_takes_texts(audit, home, tmp_path, capsys):
    namespace = {}
    parameters, *others = code_cells("audit")
    exec(parameters, namespace)
    namespace |= {
        "model": f"hf:{home / 'model'}",
        "test": home / "test.csv",
        "changes": ["typos"],
        "run_dir": tmp_path,
    } | SMALL
    exec("\n".join(others), namespace)
    assert f"is {audit.figures['accuracy']:.1%}" in capsys.readouterr().out
