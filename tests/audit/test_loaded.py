import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax

from neuroprofile import Audit, Monitor
from neuroprofile.cli import main
from neuroprofile.storage.tables import csv_text


@pytest.fixture(scope="module")
def audit(audited, tmp_path_factory):
    moved = shutil.copytree(audited.folder, tmp_path_factory.mktemp("server") / "moved")
    shutil.rmtree(moved / "traces/unchanged")
    return Audit.load(moved)


def test_its_tuned_monitor_gives_the_p_values_that_the_audit_was_judged_by(audited, audit):
    judged = audit.table("outcomes").query("change == 'unchanged' and not fitted_on")
    scores = audit.score(audited.images[judged.file.map(audited.files)])
    assert "weights: tuned" in repr(Monitor.load(audited.folder / "monitor.npz"))
    assert scores.p_value.tolist() == pytest.approx(judged.p_value.tolist())
    assert (judged.p_value <= 0.05).mean() < 0.09


def test_it_gives_the_table_of_the_command(audited, audit, capsys):
    assert main(["score", str(audited.folder), str(audited.home / "test")]) == 0
    table, written = audit.watch().score(audited.home / "test"), capsys.readouterr().out
    assert csv_text(table.loc[:, :"accepted"]) == written
    assert not pd.read_csv(io.StringIO(written)).isna().any(axis=None)
    own = softmax(audited.model.logits(audited.images[table.source.map(audited.files)]), axis=1)
    assert table.confidence.to_numpy() == pytest.approx(own.max(axis=1), abs=1e-5)


def test_one_image_in_any_form(audited, audit):
    name, row = next(iter(audited.files.items()))
    image, path = audited.images[row], audited.home / "test" / name
    expected = audit.score(audited.images[row : row + 1]).drop(columns="source")
    for given in (
        image,
        image[..., 0],
        image[None, ..., 0],
        path,
        str(path),
        Image.open(path).convert("RGB"),
        [image],
    ):
        pd.testing.assert_frame_equal(audit.score(given).drop(columns="source"), expected)
    assert audit.score([path, path]).source.tolist() == [str(path)] * 2
    assert audit.score([path, image, Image.open(path)]).risk.tolist() == pytest.approx(
        [expected.risk[0]] * 3, rel=1e-3
    )
    assert list(audit.score([]).columns) == ["source", *expected]


def test_bad_images_are_refused(audited, audit):
    with pytest.raises(ValueError, match=r"shape \(9, 9, 1\)"):
        audit.score(np.zeros((2, 9, 9, 1)))
    with pytest.raises(ValueError, match="same scale as the test set"):
        audit.score(audited.images[:3] / 255)


@pytest.mark.parametrize("upload", [b"no image", io.BytesIO(b"no image"), [io.BytesIO(b"no image")]])
def test_an_unreadable_upload_is_refused_in_plain_words(audit, upload):
    with pytest.raises(ValueError, match=r"The upload cannot be read.*damaged") as refusal:
        audit.score(upload)
    assert "BytesIO" not in str(refusal.value)


def test_threads_get_their_own_answers(audited, audit):
    batches = [audited.images[start : start + 1 + start % 4] for start in range(900, 924)]
    with ThreadPoolExecutor(8) as pool:
        for batch, table in zip(batches, list(pool.map(audit.score, batches)), strict=True):
            pd.testing.assert_frame_equal(table, audit.score(batch))


def test_another_model_is_refused(audited):
    with pytest.raises(ValueError, match="is not the model"):
        Audit.load(audited.folder, model=audited.model.rounded(8).path)


def test_a_function_is_found_again_by_name_and_known_by_its_weights(audited, tmp_path):
    code = """
import torch
def load():
    torch.manual_seed({})
    nn = torch.nn
    return nn.Sequential(nn.AvgPool2d(9), nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10))
"""
    (tmp_path / "net.py").write_text(code.format(0))
    settings = {
        "despite": "chance",
        "test": audited.home / "test",
        "test_size": 40,
        "resize": 72,
        "changes": "noise",
        "trust": True,
    }
    audited.run(tmp_path / "audit", model=f"{tmp_path}/net.py:load", **settings)
    assert not (tmp_path / "audit/data/test_images.npy").exists()
    moved = (tmp_path / "audit").rename(tmp_path / "moved")
    before = Audit.load(moved, trust=True).score(audited.images[:3])
    with pytest.raises(ValueError, match="trust"):
        Audit.load(moved)
    shutil.copy(tmp_path / "net.py", tmp_path / "kept.py")
    (tmp_path / "net.py").write_text(code.format(1))
    with pytest.raises(ValueError, match="is not the model"):
        Audit.load(moved, trust=True)
    after = Audit.load(moved, trust=True, model=f"{tmp_path}/kept.py:load").score(audited.images[:3])
    pd.testing.assert_frame_equal(before, after)
