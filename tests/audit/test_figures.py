"""What an audit measures, against the model's own answers."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage, stats
from sklearn.metrics import roc_auc_score

from neuroprofile import Audit
from neuroprofile.cli import main
from neuroprofile.storage.tables import read_table


@pytest.fixture(scope="module")
def figures(audited):
    return json.loads((audited.folder / "audit.json").read_text())


@pytest.fixture(scope="module")
def outcomes(audited):
    table = read_table(audited.folder / "tables/outcomes.csv")
    return table.assign(row=table.file.map(audited.files))


def test_accuracy_is_the_models_own_with_wilsons_interval(audited, figures):
    right = audited.model.logits(audited.images[900:]).argmax(axis=1) == audited.labels[900:]
    interval = stats.binomtest(right.sum(), len(right)).proportion_ci(method="wilson")
    assert [figures[f"accuracy{end}"] for end in ("", "_low", "_high")] == pytest.approx(
        [right.mean(), *interval]
    )


def test_every_figure_lies_in_its_interval(figures):
    flat = pd.json_normalize(figures).iloc[0]
    keys = [key for key in flat.index if f"{key}_low" in flat and flat[key] is not None]
    assert len(keys) == 2 + 10 * 4 + 2 * 3 + 4 + 6
    for key in keys:
        assert flat[f"{key}_low"] <= flat[key] <= flat[f"{key}_high"]


def test_a_changed_row_is_its_file_under_the_change_that_it_names(audited, figures, outcomes):
    rows = outcomes[outcomes.change == "brightness"]
    changed = (audited.images[rows.row] * (1 + rows.strength.to_numpy())[:, None, None, None]).clip(0, 255)
    right = audited.model.logits(changed).argmax(axis=1) == audited.labels[rows.row]
    assert figures["changes"]["brightness"]["accuracy"] == pytest.approx(right.mean())
    assert (rows.how.str.endswith("darker") == (rows.strength < 0)).all()


def test_each_failure_is_real_and_no_milder_turn_fails(audited, figures):
    failures = read_table(audited.folder / "tables/failures.csv").query("change == 'rotation'")
    assert 0 < figures["changes"]["rotation"]["failure_rate"] == len(failures) / 30
    for case in failures.itertuples():
        image = audited.images[audited.files[case.file], ..., 0].astype(float)
        angles = [case.rotate, *range(1 - int(case.strength), int(case.strength))]
        turned = [
            ndimage.rotate(image, angle, reshape=False, order=1, mode="grid-constant") for angle in angles
        ]
        first, *milder = audited.model.logits(turned).argmax(axis=1)
        assert first == case.prediction != case.label and set(milder) == {case.label}


def test_the_risk_is_judged_on_other_images_and_is_the_one_that_score_gives(audited, figures, outcomes):
    assert outcomes.groupby("file").fitted_on.nunique().max() == 1
    rows = outcomes.query("change == 'unchanged' and not fitted_on")
    audit = Audit.load(audited.folder)
    scores = audit.score(audited.images[rows.row])
    wrong = scores.prediction != audited.labels[rows.row]
    assert figures["errors"]["auroc"] == pytest.approx(roc_auc_score(wrong, scores.risk))
    assert figures["errors"]["confidence_auroc"] == pytest.approx(roc_auc_score(wrong, -scores.confidence))
    novelty = pd.concat([scores.novelty, audit.score(audited.home / "noise.npy").novelty])
    assert figures["novelty"]["auroc"] == pytest.approx(roc_auc_score([0] * len(rows) + [1] * 100, novelty))
    thresholds = read_table(audited.folder / "tables/thresholds.csv").query(
        "max_error == 0.05 and images == 'unchanged'"
    )
    risk, confidence = thresholds.itertuples()
    assert risk.threshold == pytest.approx(audit.threshold(max_error=0.05))
    for row, accepted in (
        (risk, scores.risk <= risk.threshold),
        (confidence, scores.confidence >= confidence.threshold),
    ):
        assert (row.accepted, row.wrong) == pytest.approx((accepted.mean(), wrong[accepted].mean()))


def test_progress_tells_the_time_left(audited):
    assert re.search(r"Auditing: 100%.* (\d+)/\1 ", audited.said)


def test_replay_names_files_and_sees_through_a_constant_model(audited, tmp_path, capsys):
    suite, junit = str(audited.folder / "suite.npz"), tmp_path / "replay.xml"
    assert main(["replay", suite, "--model", str(audited.model.path), "--junit", str(junit)]) == 0
    said = capsys.readouterr()
    assert "source images: 100.0%" in said.out and "dropped" not in said.err
    named = [
        re.search(r"\((.*)\)", case.get("name"))[1] for case in ElementTree.parse(junit).iter("testcase")
    ]
    assert named and set(named) <= set(audited.files)

    first, bias, second, _ = audited.model.weights
    cat = audited.model.sibling("always_cat", [first, bias, 0 * second, np.eye(10)[2]])
    assert main(["replay", suite, "--model", str(cat.path)]) == 0
    said, expected = capsys.readouterr(), np.mean([name.startswith("cat/") for name in set(named)])
    assert f"source images: {expected:.1%}" in said.out and "dropped" in said.err
