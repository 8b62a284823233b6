import json

import numpy as np
import pytest
from bs4 import BeautifulSoup

from neuroprofile import Audit, ErrorModel


def audit_of(audited, folder, model, images, labels, **settings):
    np.savez(folder / "test.npz", x=images, y=labels)
    said = audited.run(folder / "audit", model=model.path, test=folder / "test.npz", **settings)
    text = BeautifulSoup((folder / "audit/report.html").read_text(), "html.parser").body.get_text(" ")
    assert not {"nan", "nan%", "None", "unknown", "inf"} & set(
        text.replace("(", " ").replace(".", " ").split()
    )
    return json.loads((folder / "audit/audit.json").read_text()), " ".join(text.split()), said


def test_200_images_without_training_ones_and_a_kill_on_the_way(audited, tmp_path, monkeypatch):
    arguments = audited, tmp_path, audited.model, audited.images[900:1100], audited.labels[900:1100]

    def killed(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ErrorModel, "learn", killed)
        audit_of(*arguments)
    np.load(tmp_path / "audit/traces/rotation/logits.npy", mmap_mode="r+")[:] = 0
    figures, text, said = audit_of(*arguments, unfamiliar=audited.home / "noise.npy")
    kept = set(said.partition("Kept from an earlier audit: ")[2].strip(".\n").split(", "))
    assert kept == {"unchanged", "brightness", "rotation search", "brightness search"}
    assert figures["novelty"]["auroc"] > 0.8 and figures["changes"]["rotation"]["accuracy"] > 0.5
    assert "can be certified for a target of 1% errors. A guarantee would take about" in text


def test_two_classes_and_no_error(audited, tmp_path):
    first, bias, second, last = audited.model.weights
    model = audited.model.sibling("two", [first, bias, second[:, :2], last[:2]])
    images = audited.images[:900][audited.labels[:900] < 2]
    labels = model.logits(images).argmax(axis=1)
    figures, text, _ = audit_of(
        audited, tmp_path, model, images, labels, changes="brightness", require="errors.auroc>=0.1"
    )
    assert figures["accuracy"] == 1 and figures["errors"]["auroc"] is None
    assert "5 wrong" in figures["left_out"]["errors.auroc"] and not figures["gates"][0]["passed"]
    assert "The gate failed" in text


def test_1000_classes_of_one_image_each(audited, tmp_path):
    first, bias = audited.model.weights[:2]
    hidden = np.maximum(audited.images[:1000].reshape(-1, 64) / 255 @ first + bias, 0)
    model = audited.model.sibling("nearest", [first, bias, hidden.T, -(hidden**2).sum(axis=1) / 2])
    settings = {
        "changes": "rotation",
        "copies": 200,
        "errors_size": 50,
        "unfamiliar": audited.home / "noise.npy",
    }
    figures, text, _ = audit_of(audited, tmp_path, model, audited.images[:1000], np.arange(1000), **settings)
    assert figures["accuracy"] > 0.99 and figures["novelty"]["auroc"] is None
    assert "no class has the 5 test images" in text and "an average of 4 inputs per class" in text
    scores = Audit.load(tmp_path / "audit").score(audited.images[7])
    assert scores.prediction[0] == 7 and 0 < scores.risk[0] < 1 and scores.novelty.isna().all()


def test_30_images_claim_nothing_that_they_cannot_show(audited, tmp_path):
    np.savez(tmp_path / "train.npz", x=audited.images[:30], y=audited.labels[:30])
    np.save(tmp_path / "one.npy", audited.images[:1])
    images, labels = (
        audited.images[900:][audited.labels[900:] < 2][:30],
        audited.labels[900:][audited.labels[900:] < 2][:30],
    )
    settings = {"train": tmp_path / "train.npz", "unfamiliar": tmp_path / "one.npy", "changes": "brightness"}
    figures, text, _ = audit_of(audited, tmp_path, audited.model, images, labels, **settings)
    assert "at least 5 out-of-distribution inputs" in figures["left_out"]["novelty.auroc"]
    assert figures["fallback"] in text and "only the model's confidence after calibration" in text
    assert "finds nothing novel" not in text
    with pytest.warns(match="too few calibration images to flag"):
        Audit.load(tmp_path / "audit").score(images[0])
