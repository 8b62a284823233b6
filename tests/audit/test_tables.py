"""Audits of rows of numbers, and of stored traces."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from onnx import helper, numpy_helper
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from neuroprofile import Audit, Classifier, ErrorModel, Monitor, Perturbation, Trace, find_failures
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.settings import AuditSettings, changed
from neuroprofile.changes.kinds import kind_of_set
from neuroprofile.cli import main
from neuroprofile.data.dataset import Split
from neuroprofile.images.flattened import look_like_images
from neuroprofile.rows.duplicates import find_duplicates
from neuroprofile.rows.reading import read_rows
from neuroprofile.serving.scoring import pooled_classes
from neuroprofile.storage.bundled import code_cells

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FEATURES = [f"x{number}" for number in range(16)]  # as many as a picture of 4 x 4 has pixels
CENTRES = 3 * np.eye(3, 16, dtype=np.float32)
FIRST = np.hstack([np.eye(16), -np.eye(16)]).astype(np.float32)
SECOND = np.vstack([CENTRES.T, -CENTRES.T])
GAIN = Perturbation(lambda rows, strength: rows + strength * np.eye(16)[0], [-1, 1, 2])


def labelled_rows(seed, n=900):
    """Three Gaussian classes. Where the feature x5 is large, the first three are much noisier."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=n)
    noise = generator.normal(size=(n, 16))
    noise[:, :3] *= np.where(noise[:, [5]] > 0.8, 4, 1)
    return np.float32(CENTRES[labels] + noise), labels


def trace_of(rows):
    hidden = np.maximum(np.asarray(rows) @ FIRST, 0)
    return Trace(hidden, hidden @ SECOND, layers={"input": np.asarray(rows)})


class Own:
    def trace(self, rows):
        assert len(rows)
        return trace_of(rows)


def as_onnx(folder):
    steps = [("MatMul", ["x", "w0"], "a"), ("Relu", ["a"], "r"), ("MatMul", ["r", "w1"], "y")]
    graph = helper.make_graph(
        [helper.make_node(kind, inputs, [name]) for kind, inputs, name in steps],
        "rows",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 16])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 3])],
        [numpy_helper.from_array(FIRST, "w0"), numpy_helper.from_array(SECOND, "w1")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), folder / "m.onnx"
    )
    return folder / "m.onnx"


def as_torch(folder):
    import torch

    model = torch.nn.Sequential(
        torch.nn.Linear(16, 32, False), torch.nn.ReLU(), torch.nn.Linear(32, 3, False)
    )
    model.load_state_dict({"0.weight": torch.tensor(FIRST.T), "2.weight": torch.tensor(SECOND.T)})
    return model


def as_keras(folder):
    import keras

    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((16,)), dense(32, "relu", False), dense(3, "softmax", False)])
    model.set_weights([FIRST, SECOND])
    return model


def accuracy_of(rows, labels):
    return ((rows @ CENTRES.T).argmax(axis=1) == labels).mean()


def words_for_a_reader(folder):
    page = BeautifulSoup((folder / "report.html").read_text(), "html.parser")
    tables = [f"{path.name} {path.read_text()}" for path in folder.glob("tables/*")]
    descriptions = [picture["alt"] for picture in page.select("img")]
    return " ".join([page.body.text, (folder / "audit.json").read_text(), *descriptions, *tables])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a model, a table, and their audit by the command."""
    home = tmp_path_factory.mktemp("rows")
    rows, labels = labelled_rows(0, 2000)
    table = pd.DataFrame(rows, columns=FEATURES).assign(
        label=labels, site=np.where(rows[:, 9] > 0, "north", "south")
    )
    table.to_csv(home / "test.csv", index=False)
    command = ["audit", str(as_onnx(home)), "--test", str(home / "test.csv"), "--out", str(home / "first")]
    assert main([*command, "--by", "site"]) == 0
    return home


@pytest.fixture(scope="module")
def audit(home):
    return Audit.load(home / "first")


def test_a_table_has_no_transformations_and_no_word_of_images(audit):
    assert audit.figures["accuracy"] == pytest.approx(accuracy_of(*labelled_rows(0, 2000)))
    assert audit.figures["kind"] == "rows"
    assert audit.table("changes").empty
    assert audit.figures["slices"]["site"].keys() == {"north", "south"}
    assert not re.findall(r"(?i).{,30}(?:image|picture|pixel).{,30}", words_for_a_reader(audit.folder))


def test_a_weak_spot_is_named_by_its_feature(audit):
    spot = audit.table("weak_spots").iloc[0]
    assert (spot.trait, spot.side) == ("x5", "over")
    assert "ows with x5 over" in words_for_a_reader(audit.folder)


def test_new_rows_are_read_by_their_headings(audit, home, tmp_path):
    rows, labels = labelled_rows(1)
    scores = audit.score(rows)
    assert (scores.prediction == (rows @ CENTRES.T).argmax(axis=1)).all()
    assert roc_auc_score(scores.prediction != labels, scores.risk) > 0.75
    shuffled = pd.DataFrame(rows, columns=FEATURES).assign(id=1)[["id", *FEATURES[::-1]]]
    assert audit.score(shuffled).equals(scores)
    for one in (rows[0], rows[0].tolist(), shuffled.iloc[0], shuffled.iloc[0].to_dict()):
        assert audit.score(one).risk.tolist() == pytest.approx([scores.risk[0]], abs=1e-4)
    shuffled.to_csv(tmp_path / "new.csv", index=False)
    assert (
        main(["score", str(audit.folder), str(tmp_path / "new.csv"), "--out", str(tmp_path / "out.csv")]) == 0
    )
    assert pd.read_csv(tmp_path / "out.csv").risk.to_numpy() == pytest.approx(scores.risk)
    with pytest.raises(ValueError, match="x3"):
        audit.score(shuffled.drop(columns="x3"))
    with pytest.raises(ValueError, match=r"shape \(15,\)"):
        audit.score(rows[:, 1:])
    with pytest.raises(ValueError, match="NaN or infinity, first in row 1"):
        audit.score(np.vstack([rows[0], np.full(16, np.nan)]))


@pytest.mark.parametrize(("position", "label_column"), [(16, None), (16, "column 17"), (3, "column 4")])
def test_the_file_that_was_audited_can_be_scored_without_a_header(position, label_column, tmp_path):
    rows, labels = labelled_rows(0, 200)
    np.savetxt(tmp_path / "test.csv", np.insert(rows, position, labels, axis=1), "%.9g", delimiter=",")
    np.savetxt(tmp_path / "new.csv", rows, "%.9g", delimiter=",")
    audit = Audit.run(as_onnx(tmp_path), tmp_path / "test.csv", label_column=label_column)
    for name in ("test.csv", "new.csv"):
        assert (audit.score(tmp_path / name).prediction == (rows @ CENTRES.T).argmax(axis=1)).all()


@pytest.fixture(scope="module")
def headerless(tmp_path_factory):
    """The folder of an audit whose test set has no header, and its labels in the fourth column."""
    home = tmp_path_factory.mktemp("headerless")
    rows, labels = labelled_rows(0, 200)
    np.savetxt(home / "test.csv", np.insert(rows, 3, labels, axis=1), "%.9g", delimiter=",")
    return str(
        Audit.run(as_onnx(home), home / "test.csv", label_column="column 4", out=home / "audit").folder
    )


@pytest.mark.parametrize(("position", "flags"), [(3, []), (0, ["--label-column", "column 1"])])
def test_the_command_sets_the_column_of_labels_aside(headerless, position, flags, tmp_path, capsys):
    rows, labels = labelled_rows(1, 100)
    np.savetxt(tmp_path / "new.csv", np.insert(rows, position, labels, axis=1), "%.9g", delimiter=",")
    assert main(["score", headerless, str(tmp_path / "new.csv"), *flags]) == 0
    accuracy = np.mean((rows @ CENTRES.T).argmax(axis=1) == labels)
    assert f"Measured accuracy: {accuracy:.1%}" in capsys.readouterr().err


def test_a_feature_in_the_place_of_the_audits_labels_is_not_taken_for_labels(headerless, tmp_path, capsys):
    rows, _ = labelled_rows(1, 100)
    rows[:, 3] = rows[:, 3] > 0
    np.savetxt(tmp_path / "new.csv", rows, "%.9g", delimiter=",")
    command = ["score", headerless, str(tmp_path / "new.csv")]
    assert main(command) == 0
    assert "Labels: none" in capsys.readouterr().err
    assert main([*command, "--label-column", "column 4"]) == 2
    assert "'column 4' cannot hold the labels" in capsys.readouterr().err


def test_the_warning_about_small_classes_names_them():
    calibration = SimpleNamespace(min_class_size=100)
    for classes, start in (([1], "class 1."), ([0, 2], "classes 0 and 2."), ([0, 1, 2], "every class.")):
        calibration.pooled_classes = np.array(classes)
        warning = pooled_classes(SimpleNamespace(calibration_=calibration), ["0", "1", "2"], "row")
        assert warning.startswith(f"There are fewer than 100 calibration rows for {start}")


@pytest.mark.parametrize("name", ["input_scale", "mean", "std"])
def test_the_help_says_that_rows_are_scaled_too(name):
    assert "feature" in AuditSettings.model_fields[name].description


def test_named_features_need_no_guess_at_a_spare_column(tmp_path):
    (tmp_path / "new.csv").write_text("1,0.5,0.25\n1,1.5,0.75\n0,2.5,0.125\n")
    data, _ = read_rows(tmp_path / "new.csv", feature_columns=["column 1", "column 2"])
    assert data.images.tolist() == [[1, 0.5], [1, 1.5], [0, 2.5]]


def test_messages_about_rows_do_not_speak_of_images(audit, tmp_path):
    rows, _ = labelled_rows(0, 50)
    with pytest.raises(ValueError, match="cannot be exported") as export:
        audit.export(tmp_path / "guarded.onnx")
    with pytest.raises(ValueError, match="has no labels") as unlabelled:
        Audit.run(Own(), rows, kind="rows")
    for message in (export.value, unlabelled.value, repr(audit.watch(max_error=0.2))):
        assert not re.search("image|picture|pixel|folder", str(message))


@pytest.mark.parametrize("n_wrong", [0, 30])
def test_the_page_says_when_the_measured_errors_exceed_the_target(n_wrong, monkeypatch):
    stored_table = AuditFolder.table

    def table(self, name):
        found = stored_table(self, name)
        if name == "watch":
            return found.assign(n=200, accepted=0.5, n_wrong=n_wrong, wrong=n_wrong / 100)
        return found

    monkeypatch.setattr(AuditFolder, "table", table)
    rows, labels = labelled_rows(0, 1500)
    is_easy = rows[:, 5] < 0.8
    audit = Audit.run(Own(), (rows[is_easy], labels[is_easy]), kind="rows")
    page = BeautifulSoup((audit.folder / "report.html").read_text(encoding="utf-8"), "html.parser")
    assert page.find(id="coverage")
    notes = [note.text for note in page.find_all(id="over-target")]
    assert len(notes) == bool(n_wrong)
    assert all("30 errors among 100 accepted predictions" in note for note in notes)


def test_rows_on_another_scale_are_rejected(audit):
    rows = labelled_rows(2, 200)[0]
    assert audit.watch(max_error=0.1).score(rows).accepted.mean() > 0.5
    assert not audit.watch(max_error=0.1).score(rows * 30).accepted.any()


@pytest.fixture(scope="module", params=[0, 1, 2])
def tumours(request):
    """A small ReLU network for a table of positive features, as a function that traces rows, and its test set."""
    rows, labels = load_breast_cancer(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(
        rows, labels, test_size=0.7, random_state=request.param
    )
    scaler = StandardScaler().fit(train)
    mlp = MLPClassifier([16], learning_rate_init=0.01, max_iter=50, random_state=request.param)
    mlp.fit(scaler.transform(train), train_labels)

    def trace(rows):
        hidden = np.maximum(scaler.transform(rows) @ mlp.coefs_[0] + mlp.intercepts_[0], 0)
        return Trace(hidden, hidden @ mlp.coefs_[1] + mlp.intercepts_[1])

    return trace, test, test_labels


@pytest.mark.parametrize("as_traces", [False, True])
def test_a_row_in_a_wrong_unit_has_a_high_risk_however_confident_the_network_is(tumours, as_traces, tmp_path):
    trace, rows, labels = tumours
    if as_traces:
        audit, given = Audit.from_traces(trace(rows), labels, out=tmp_path), trace
    else:
        audit, given = Audit.run(SimpleNamespace(trace=trace), (rows, labels), out=tmp_path), np.asarray
    assert audit.score(given(rows)).risk.median() < 0.05
    for factor in (10, 100, 10_000, -10):
        scores = audit.score(given(rows * factor))
        assert scores.confidence.median() > 0.999
        assert scores.risk.min() > 0.5


@pytest.mark.parametrize("make", [as_torch, as_keras, lambda folder: Own()])
def test_each_framework_with_a_perturbation_and_standardised_features(make, tmp_path):
    rows, labels = labelled_rows(3, 200)
    mean = np.arange(16)
    model = make(tmp_path)
    audit = Audit.run(
        model, (rows + mean, labels), mean=mean.tolist(), changes={"gain": GAIN}, search_size=40
    )
    assert audit.figures["accuracy"] == pytest.approx(accuracy_of(rows, labels))
    failures = audit.table("failures")
    moved = rows[failures.source] + failures.strength.to_numpy()[:, None] * np.eye(16)[0]
    assert len(failures) > 0
    assert ((moved @ CENTRES.T).argmax(axis=1) == failures.prediction).all()
    assert not re.search(r"(?i)image|picture|pixel", words_for_a_reader(audit.folder))
    assert Audit.load(audit.folder, model=model).score(rows + mean).equals(audit.score(rows + mean))


@pytest.mark.parametrize("form", ["frame", "pair", "csv", "parquet", "jsonl", "npz"])
def test_a_table_is_not_taken_for_a_listing_of_pictures(form, tmp_path):
    rows, labels = labelled_rows(3, 50)
    table = pd.DataFrame(rows[:, :3], columns=FEATURES[:3]).assign(id=range(50), label=labels)
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    np.savez(tmp_path / "t.npz", x=rows[:, :3], y=labels)
    source = {"frame": table, "pair": (table[FEATURES[:3]], labels)}.get(form, tmp_path / f"t.{form}")
    settings = SimpleNamespace(**changed({}, {}, AuditSettings))
    assert kind_of_set(source, Classifier(Own()), settings).name == "rows"
    listing = table.assign(name=[f"{row}.png" for row in range(50)])
    assert kind_of_set(listing, Classifier(Own()), settings).name == "images"
    assert kind_of_set(table.assign(review="good"), Classifier(Own()), settings).name == "text"


def test_the_search_and_the_error_model_take_rows(tmp_path):
    rows, labels = labelled_rows(4)
    failures = find_failures(Own(), rows, labels, GAIN)
    can_fail = np.zeros(len(rows), bool)
    for strength in GAIN.strengths:
        can_fail |= (GAIN.function(rows, strength) @ CENTRES.T).argmax(axis=1) != labels
    assert (
        failures.source.tolist() == np.flatnonzero(can_fail & (trace_of(rows).predictions == labels)).tolist()
    )

    ErrorModel(Own()).fit(rows, labels).save(tmp_path / "errors.npz")
    errors = ErrorModel.load(tmp_path / "errors.npz", Own())
    rows, labels = labelled_rows(5)
    assert roc_auc_score(trace_of(rows).predictions != labels, errors.risk(rows)) > 0.75
    with pytest.raises(ValueError, match=r"shape \(5,\), but the held-out ones have \(16,\)"):
        errors.risk(rows[:, :5])


def test_arrays_with_more_axes_are_rows_on_request():
    class OnSeries:
        def trace(self, series):
            assert series.shape[1:] == (8, 2)
            return trace_of(series.reshape(-1, 16))

    rows, labels = labelled_rows(6, 100)
    audit = Audit.run(OnSeries(), (rows.reshape(-1, 8, 2), labels), kind="rows")
    assert audit.figures["accuracy"] == pytest.approx(accuracy_of(rows, labels))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes": ["blur"]}, "blur is not a transformation of rows"),
        ({"require": ["changes.typos.drop<=0.1"]}, "typos"),
        ({"mean": [1, 2]}, "mean has 2 values, but a row has 16 features"),
        ({"kind": "text"}, "takes numbers, not texts"),
    ],
)
def test_what_does_not_suit_rows_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Audit.run(as_onnx(tmp_path), labelled_rows(0, 50), **options)


def test_an_own_object_that_misbehaves_is_refused():
    class Random:
        def trace(self, rows):
            return trace_of(rows + np.random.default_rng().normal(size=rows.shape))

    class Bare:
        def trace(self, rows):
            return rows @ CENTRES.T

    with pytest.raises(ValueError, match="different logits for the same input"):
        Audit.run(Random(), labelled_rows(0, 50))
    with pytest.raises(ValueError, match="must return a Trace with a row for each input, not a ndarray"):
        Audit.run(Bare(), labelled_rows(0, 50))


def test_flattened_images_are_told_from_tables_and_signals():
    digits = load_digits()
    assert look_like_images(digits.data[:200])
    assert look_like_images(digits.data[:200] / 16 - 0.3)
    assert look_like_images(np.column_stack([np.arange(200), digits.data[:200], digits.target[:200]]))
    for seed in range(20):
        generator = np.random.default_rng(seed)
        noise = generator.normal(size=(50, generator.integers(4, 20) ** 2))
        scales = generator.lognormal(0, 2, noise.shape[1])
        side = int(noise.shape[1] ** 0.5)
        sensors = np.tile(noise[:, :side], side) + noise / 10
        for rows in (noise, noise * scales, noise.cumsum(axis=1).round(), noise > 1, sensors):
            assert not look_like_images(rows)


def test_equal_rows_are_duplicates_only_beside_a_continuous_feature():
    def positions(rows):
        return find_duplicates(
            Split(rows, np.zeros(len(rows), int), np.arange(len(rows))), None
        ).pairs.position

    measured = labelled_rows(0, 100)[0]
    measured[[40, 70]] = measured[3]
    assert positions(measured).tolist() == [40, 70]
    assert positions(np.random.default_rng(0).integers(2, size=(100, 4))).empty


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    rows, labels = labelled_rows(0)
    train, train_labels = labelled_rows(7)
    return Audit.from_traces(
        trace_of(rows),
        np.array(["a", "b", "c"])[labels],
        train=(trace_of(train), np.array(["a", "b", "c"])[train_labels]),
        unfamiliar=trace_of(labelled_rows(8, 100)[0] + 3),
        columns={"half": np.arange(len(rows)) % 2},
        by=["half"],
        out=tmp_path_factory.mktemp("stored"),
    )


def test_stored_traces_give_the_figures_of_the_model_itself(stored):
    rows, labels = labelled_rows(0)
    strangers = labelled_rows(8, 100)[0] + 3
    live = Audit.run(Own(), (rows, labels), train=labelled_rows(7), unfamiliar=strangers)
    assert stored.figures["accuracy"] == live.figures["accuracy"] == pytest.approx(accuracy_of(rows, labels))
    assert stored.figures["errors"]["confidence_auroc"] == live.figures["errors"]["confidence_auroc"]
    assert stored.figures["errors"]["auroc"] == pytest.approx(live.figures["errors"]["auroc"], abs=0.02)
    assert stored.figures["novelty"]["auroc"] == pytest.approx(live.figures["novelty"]["auroc"])
    evaluated = stored.table("outcomes").query("not fitted_on")
    risks = np.append(evaluated.risk, stored.score(trace_of(strangers)).risk)
    expected = roc_auc_score(np.arange(len(risks)) >= len(evaluated), risks)
    assert stored.figures["novelty"]["risk_auroc"] == pytest.approx(expected, abs=1e-3)
    assert expected > 0.95
    assert stored.figures["slices"]["half"]["1"]["n"] == 450
    words = words_for_a_reader(stored.folder)
    assert not re.search(r"(?i)image|picture|pixel|mildest|audit\.export", words)


def test_an_audit_of_traces_scores_watches_refits_and_compares(stored, tmp_path):
    rows, labels = labelled_rows(9, 400)
    trace = trace_of(rows)
    scores = Audit.load(stored.folder).watch(max_error=0.1).score(trace)
    assert (scores.prediction == trace.predictions).all()
    assert 0.3 < scores.accepted.mean() < 1
    assert stored.refit((trace, labels)).figures["accuracy"] == pytest.approx(accuracy_of(rows, labels))

    np.savez(tmp_path / "new.npz", activations=trace.activations, logits=trace.logits, layer_input=rows)
    assert stored.score(tmp_path / "new.npz").risk.equals(scores.risk)

    rows, labels = labelled_rows(0)
    worse = Audit.from_traces(
        trace_of(rows + 2 * np.eye(16)[0]), labels, classes=["a", "b", "c"], against=stored
    )
    expected = accuracy_of(rows + 2 * np.eye(16)[0], labels) - accuracy_of(rows, labels)
    assert worse.figures["against"]["accuracy"] == pytest.approx(expected)


def test_the_progress_bar_of_an_audit_without_transformations_reaches_its_end(capsys):
    rows, labels = labelled_rows(0, 200)
    Audit.from_traces(trace_of(rows), labels)
    assert re.search(r"Auditing: 100%.* (\d+)/\1 ", capsys.readouterr().err.rpartition("\r")[2])


def test_other_traces_are_refused(stored):
    rows, labels = labelled_rows(0, 50)
    trace = trace_of(rows)
    with pytest.raises(ValueError, match="takes a Trace"):
        stored.score(rows)
    with pytest.raises(ValueError, match="lacks the layer 'input'"):
        stored.score(Trace(trace.activations, trace.logits))
    with pytest.raises(ValueError, match="one label for each of 50 rows"):
        Audit.from_traces(trace, labels[1:])
    with pytest.raises(ValueError, match="cannot be transformed"):
        Audit.from_traces(trace, labels, changes={"gain": GAIN})


def test_stored_traces_need_no_framework(stored):
    script = f"""
import json, sys, numpy as np
from neuroprofile import Audit, Trace
Audit.load({str(stored.folder)!r}).score(Trace(np.ones((2, 32)), np.eye(2, 3), layers={{"input": np.ones((2, 16))}}))
print(json.dumps(sorted({{"torch", "tensorflow", "keras", "onnxruntime", "transformers"}} & set(sys.modules))))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert json.loads(done.stdout or "null") == [], done.stderr


def test_a_monitor_is_tuned_on_rows():
    labels = np.arange(600) % 3
    training, tuning, rows = CENTRES[labels] + np.random.default_rng(0).normal(size=(3, 600, 16))
    monitor = Monitor().fit(trace_of(training), labels).tune(Own(), tuning, labels)
    trace = trace_of(rows)
    assert roc_auc_score(trace.predictions != labels, monitor.score(trace)) > 0.8


def test_the_audits_notebook_takes_a_table(audit, home, tmp_path, capsys):
    namespace = {}
    parameters, *others = code_cells("audit")
    exec(parameters, namespace)
    namespace |= {"model": home / "m.onnx", "test": home / "test.csv", "by": ["site"], "run_dir": tmp_path}
    exec("\n".join(others), namespace)
    assert f"is {audit.figures['accuracy']:.1%}" in capsys.readouterr().out
