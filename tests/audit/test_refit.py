"""`Audit.refit`, on digits that are moved by one of their eight pixels. The model gets most of those wrong."""

import io
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score

from neuroprofile import Audit
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.cli import main
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.error_model.refitting import refit
from neuroprofile.storage.files import digest

pytestmark = pytest.mark.filterwarnings("ignore:At a false-alarm rate")


def moved(images):
    return np.roll(images, 1, axis=2)


def verdict_of(audit):
    page = BeautifulSoup((audit.folder / "report.html").read_text(encoding="utf-8"), "html.parser")
    return " ".join(page.select_one("#summary").text.split())


@pytest.fixture(scope="module")
def refitted(audited, tmp_path_factory):
    order = np.random.default_rng(0).permutation(len(audited.images))
    images = moved(audited.images)[order]
    labels = audited.labels[order]
    first = Audit.load(audited.folder)
    before = digest(audited.folder)
    better = first.refit((images[:400], labels[:400]), out=tmp_path_factory.mktemp("refit") / "second")
    return SimpleNamespace(
        first=first,
        before=before,
        better=better,
        labelled=(images[:400], labels[:400]),
        new=images[400:],
        wrong=audited.model.logits(images[400:]).argmax(axis=1) != labels[400:],
        scores=better.score(images[400:]),
    )


def test_the_new_risk_finds_the_errors_and_keeps_its_target(refitted):
    old = refitted.first.score(refitted.new)
    wrong = refitted.wrong
    assert wrong.mean() > 0.5
    assert refitted.scores.prediction.equals(old.prediction)
    assert roc_auc_score(wrong, old.risk) < 0.8
    assert roc_auc_score(wrong, refitted.scores.risk) > 0.95
    accepted = refitted.scores.risk <= refitted.better.threshold(max_error=0.1)
    assert wrong[accepted].mean() <= 0.1
    assert accepted[~wrong].mean() >= 0.5


def test_new_images_score_like_the_out_of_fold_ones(refitted):
    outcomes = refitted.better.table("outcomes")
    for name in ("risk", "unfamiliarity"):
        assert ks_2samp(outcomes[name], refitted.scores[name]).pvalue > 0.01, name
    watch = refitted.better.watch(max_error=0.1)
    assert watch.add(refitted.scores).accepted.any()
    assert not watch.status().alarm


def test_the_old_source_is_unfamiliar_now(refitted, audited):
    assert refitted.better.score(audited.images[:100]).unfamiliarity.mean() > 2


def test_the_first_audit_is_not_changed(refitted, audited):
    assert digest(audited.folder) == refitted.before
    for out in (audited.folder, audited.folder / "tables", audited.folder / "../first"):
        with pytest.raises(ValueError, match="never changes the first audit"):
            refitted.first.refit(refitted.labelled, out=out)


def test_the_page_and_the_figures_leave_out_what_was_not_measured(refitted):
    figures = refitted.better.figures
    outcomes = refitted.better.table("outcomes")
    old_risks = refitted.first.score(refitted.labelled[0][outcomes.source]).risk
    assert figures["refit"]["old_auroc"] == pytest.approx(roc_auc_score(~outcomes.right, old_risks), abs=1e-3)
    assert figures["errors"]["auroc"] == pytest.approx(roc_auc_score(~outcomes.right, outcomes.risk))
    assert figures["refit"]["guaranteed"]
    assert "changes" not in figures
    page = (refitted.better.folder / "report.html").read_text(encoding="utf-8")
    text = BeautifulSoup(page, "html.parser").body.text
    for words in ("mildest", "copies", "transformed", "guarantee does not apply", " nan"):
        assert words not in text.lower()


def test_the_loaded_audit_the_command_and_the_exported_file_agree(refitted, tmp_path, capsys):
    images = refitted.new[:200]
    expected = refitted.scores[:200]
    np.save(tmp_path / "new.npy", images)
    assert main(["score", str(refitted.better.folder), str(tmp_path / "new.npy")]) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).risk.to_numpy() == pytest.approx(
        expected.risk, abs=1e-4
    )

    loaded = Audit.load(refitted.better.folder)
    session = onnxruntime.InferenceSession(loaded.export(tmp_path / "guarded.onnx", max_error=0.1))
    risk, unfamiliarity = session.run(["risk", "unfamiliarity"], {"images": images})
    assert risk == pytest.approx(expected.risk, abs=1e-3)
    assert unfamiliarity == pytest.approx(expected.unfamiliarity, abs=1e-2)


def test_a_second_refit_on_the_same_labels_does_not_flatter_itself(refitted):
    images, labels = refitted.labelled
    rows = np.arange(len(labels))
    risks = []
    for audit in (refitted.first, refitted.better):
        folder = AuditFolder(audit.folder)
        net = folder.classifier(layers=True)
        result = refit(
            folder.errors(net).fitted_, Split(images, labels, rows), net.trace(images), rows, seed=0
        )
        risks.append(result.fitted.held_out.risks)
    assert risks[1] == pytest.approx(risks[0])


def test_few_labels_of_the_old_source_do_no_harm(refitted, audited):
    # These lack a class, are named in words, and hold a duplicate.
    rows = np.random.default_rng(0).permutation(900 + np.flatnonzero(audited.labels[900:] != 7))[:50]
    rows = np.append(rows, rows[0])
    with pytest.warns(UserWarning) as caught:
        same = refitted.first.refit((audited.images[rows], np.take(audited.names, audited.labels[rows])))
    assert any("No labelled input is of class h." in str(each.message) for each in caught)
    assert len(same.table("outcomes")) == 50
    images = audited.images[900:]
    wrong = audited.model.logits(images).argmax(axis=1) != audited.labels[900:]
    old, new = (roc_auc_score(wrong, audit.score(images).risk) for audit in (refitted.first, same))
    assert new > old - 0.02


def test_rejected_images_alone_carry_no_guarantee(refitted, audited):
    risks = refitted.first.score(audited.images[900:]).risk
    rows = 900 + np.flatnonzero(risks > refitted.first.threshold(max_error=0.02))
    with pytest.warns(UserWarning, match="rejects every one.*guarantee does not apply") as caught:
        biased = refitted.first.refit((audited.images[rows], audited.labels[rows]))
    assert caught[-1].filename == __file__
    assert not biased.figures["refit"]["guaranteed"]
    assert biased.figures["warnings"] == [str(caught[-1].message)]
    assert verdict_of(biased).startswith("Warning. The labelled inputs do not look like a random sample")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda images, labels: (images / 255, labels), "same scale as the first audit"),
        (lambda images, labels: (images[:, :6], labels), "shape"),
        (lambda images, labels: (images, np.where(labels, "cat", "dgo")), "'dgo', which are not among"),
        (lambda images, labels: (images, np.where(labels, "cat", "OOD")), "takes no out-of-distribution"),
        (lambda images, labels: (images, labels - 1), "takes no out-of-distribution"),
        (lambda images, labels: (images, (labels + 1) % 10), "numbered differently"),
    ],
)
def test_wrong_inputs_are_refused(refitted, audited, spoil, cause):
    with pytest.raises(ValueError, match=cause):
        refitted.first.refit(spoil(audited.images[:200], audited.labels[:200]))


def test_the_predictions_in_a_table_of_scores_are_not_taken_for_labels(refitted, audited):
    scores = refitted.first.score([audited.home / "test" / name for name in list(audited.files)[:20]])
    with pytest.raises(ValueError, match="table of scores without labels"):
        refitted.first.refit(scores)


def test_a_setting_that_would_change_the_model_is_refused(refitted):
    with pytest.raises(ValueError, match="no setting 'input_scale'"):
        refitted.first.refit(refitted.labelled, input_scale=1)


def test_a_stored_audit_is_refitted_and_then_not_needed(tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "formats/version_3/audit.tar.xz", tmp_path, filter="data"
    )
    with warnings.catch_warnings(action="ignore"):
        better = Audit.load(tmp_path / "audit").refit(tmp_path / "test/listing.csv", out=tmp_path / "second")
    images = np.load(tmp_path / "later.npy")
    shutil.rmtree(tmp_path / "audit")
    assert Audit.load(tmp_path / "second").score(images).equals(better.score(images))
    # The listing has the first audit's columns, so its slices and groups are kept.
    outcomes = better.table("outcomes")
    assert outcomes.group.nunique() < len(outcomes) / 2
    assert "camera" in better.figures["slices"]
