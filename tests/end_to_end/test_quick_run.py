import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from neuroprofile.cli import main
from neuroprofile.storage.bundled import code_cells
from neuroprofile.study.builtin import load_fashion_mnist
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.stages import STAGES

SETS = ["train", "test", "noise", "rotation"]


@pytest.fixture(scope="module")
def distances(quick_run):
    return pd.read_csv(quick_run / "tables/distances.csv")


def stored_trace(run, name):
    """The activations of a set's rows in distances.csv, and their predictions."""
    folder = run / ("traces" if name in ("train", "test") else "derived")
    activations, logits = (np.load(folder / f"{name}_{part}.npy") for part in ("activations", "logits"))
    predictions = logits.argmax(axis=1)
    kept = slice(None) if name == "noise" else predictions == np.load(run / f"data/{name}_labels.npy")
    return activations[kept].astype(float), predictions[kept]


def plain_distance(members, profile):
    """Eq. 1 to 6 with c = 1, from the profiles of the class's training images."""
    total = 0.0
    for seen, value in zip(members.T, profile, strict=True):
        width = seen.std() if seen.min() < seen.max() else 0
        share = np.mean(np.floor(seen / width) == np.floor(value / width) if width else seen == value)
        total -= np.log(share or 1e-45)
    return total


@pytest.mark.parametrize("name", ["train", "test", "noise"])
def test_distances_follow_from_the_stored_traces(quick_run, distances, name):
    known, classes = stored_trace(quick_run, "train")
    activations, predictions = stored_trace(quick_run, name)
    rows = distances[distances["set"] == name]
    assert rows.prediction.tolist() == predictions.tolist()
    chosen = np.flatnonzero(np.isin(predictions, classes))[:25]
    expected = [plain_distance(known[classes == predictions[row]], activations[row]) for row in chosen]
    assert len(expected) == 25
    assert rows.distance.iloc[chosen].tolist() == pytest.approx(expected)


def test_source_is_the_row_in_the_original_split(quick_run, distances):
    train, test = load_fashion_mnist()
    for name, original in (
        ("train", train),
        ("test", test),
        ("rotation", train),
        ("rotation_bounded", train),
    ):
        rows = distances[distances["set"] == name]
        assert len(rows) > 20
        assert rows.label.tolist() == original.labels[rows.source].tolist()
        assert ((rows.prediction != rows.label) == name.startswith("rotation")).all()
    assert distances.label[distances["set"] == "noise"].isna().all()
    kept = np.load(quick_run / "data/test_rows.npy")
    assert np.array_equal(np.load(quick_run / "data/test_images.npy"), test.images[kept])


def test_the_summary_has_every_class_of_every_set(quick_run, distances):
    summary = pd.read_csv(quick_run / "tables/summary.csv").set_index(["set", "class"])
    for name in SETS:
        for k in range(10):
            values = distances.distance[(distances["set"] == name) & (distances.prediction == k)]
            expected = [values.count(), values.mean(), values.min(), values.max()]
            assert summary.loc[(name, k), ["n", "mean", "min", "max"]].tolist() == pytest.approx(
                expected, nan_ok=True
            )


def test_deltas_compare_training_with_the_other_set(quick_run, distances):
    tests = pd.read_csv(quick_run / "tables/tests.csv").rename(columns={"class": "k"})
    rows = tests[(tests.n_train >= 5) & (tests.n_other >= 5)]
    assert set(rows["set"]) >= {"test", "rotation"}
    groups = distances.groupby(["set", "prediction"]).distance
    for row in rows.itertuples():
        pairs = np.subtract.outer(
            *(groups.get_group((name, row.k)).to_numpy() for name in ("train", row.set))
        )
        assert row.cliffs_delta == pytest.approx(np.sign(pairs).mean())


def test_a_rerun_skips_every_stage(run_copy, capsys):
    before = json.loads((run_copy / "manifest.json").read_text())
    (run_copy / "report.html").unlink()
    assert main(["run", "--preset", "quick", "--out", str(run_copy)]) == 0
    said = capsys.readouterr().err.splitlines()
    assert [line for line in said if line.startswith(tuple(STAGES))] == [
        f"{name}: up to date" for name in STAGES
    ]
    assert json.loads((run_copy / "manifest.json").read_text()) == before
    assert (run_copy / "report.html").exists()


def test_a_lost_manifest_means_a_rerun_that_finds_the_network(quick_run, run_copy):
    (run_copy / "manifest.json").write_bytes((quick_run / "manifest.json").read_bytes()[:500])
    (network,) = run_copy.glob("networks/*.keras")
    before = network.stat().st_mtime_ns
    namespace = {"run_dir": run_copy}
    exec("\n".join(code_cells("01_train")[1:]), namespace)
    assert list(run_copy.glob("networks/*.keras")) == [network] and network.stat().st_mtime_ns == before
    assert list(RunManifest(run_copy).records) == ["01_train"]
    assert (run_copy / "tables/accuracy.csv").read_bytes() == (quick_run / "tables/accuracy.csv").read_bytes()


def test_the_error_model_is_judged_on_images_that_it_did_not_learn_from(quick_run):
    tables = {
        name: pd.read_csv(quick_run / f"tables/{name}.csv")
        for name in ("parts", "risk_validation", "wrong_or_right")
    }
    reported = (tables["parts"].part == "report").to_numpy()
    logits = np.load(quick_run / "traces/test_logits.npy").astype(float)
    wrong = logits.argmax(axis=1) != np.load(quick_run / "data/test_labels.npy")
    learnt = tables["risk_validation"].iloc[0]
    assert (learnt.n, learnt.wrong) == pytest.approx(((~reported).sum(), wrong[~reported].mean()))
    expected = roc_auc_score(wrong[reported], -softmax(logits[reported], axis=1).max(axis=1))
    aurocs = tables["wrong_or_right"].set_index(["set", "detector"]).auroc
    assert aurocs["unchanged", "confidence"] == pytest.approx(expected, abs=1e-3)
