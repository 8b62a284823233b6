"""What every command promises of exit statuses and files, tried on an audit's folder and a released run's."""

import csv
import errno
import io
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from neuroprofile import Audit, Classifier, ErrorModel, Monitor, ProfileModel, load_images
from neuroprofile.changes.suite import Suite
from neuroprofile.cli import main
from neuroprofile.storage.archives import opened_archive
from neuroprofile.trace import Signature


@pytest.fixture
def folder(audited, tmp_path):
    return shutil.copytree(audited.folder, tmp_path / "audit")


def status(*arguments):
    return main([*map(str, arguments)])


def flipped(content, generator, last=None):
    damaged = bytearray(content)
    damaged[-1 - generator.integers(min(len(content), last or len(content)))] ^= 1 << generator.integers(8)
    return damaged


@pytest.mark.parametrize(
    ("name", "kind"),
    [("suite", "suite"), ("profiles", "profiles"), ("monitor", "monitor"), ("errors", "error model")],
)
def test_a_flipped_bit_in_an_archive_is_named_or_harmless(audited, tmp_path, name, kind):
    content, path = (audited.folder / f"{name}.npz").read_bytes(), tmp_path / "damaged.npz"
    expected, generator = dict(np.load(io.BytesIO(content))), np.random.default_rng(0)
    directory, refused = len(content) - content.index(b"PK\1\2"), 0
    for last in [directory] * 150 + [None] * 30:
        path.write_bytes(flipped(content, generator, last))
        try:
            with opened_archive(path, f"neuroprofile {kind}", 9) as arrays:
                assert {key: each.tobytes() for key, each in arrays.items()} == {
                    key: each.tobytes() for key, each in expected.items()
                }
        except ValueError as error:
            assert "damaged.npz" in str(error)
            refused += 1
    assert refused > 60
    path.write_bytes(content[:-30])
    loaders = {"suite": Suite.load, "profiles": ProfileModel.load, "monitor": Monitor.load}
    with pytest.raises(ValueError, match=r"damaged\.npz"):
        loaders.get(name, lambda path: ErrorModel.load(path, Classifier(audited.model.path)))(path)


def test_a_flipped_bit_in_the_manifest_is_bad_input_or_harmless(audited, folder, capsys):
    content, generator = (folder / "manifest.json").read_bytes(), np.random.default_rng(0)
    command = "score", folder, audited.home / "test" / next(iter(audited.files))
    assert status(*command) == 0
    expected = capsys.readouterr()
    without_files = json.loads(content)
    del without_files["stages"]["audit"]["files"]
    for damaged in (json.dumps(without_files).encode(), *(flipped(content, generator) for _ in range(60))):
        (folder / "manifest.json").write_bytes(damaged)
        outcome, said = status(*command), capsys.readouterr()
        assert (outcome, said.out) in ((0, expected.out), (2, "")), said.err


@pytest.mark.parametrize(
    "name", ["tables/real_distances.csv", "data/dataset.json", "traces/network.json", "audit.json"]
)
def test_an_edited_file_is_refused(folder, name):
    (folder / name).write_text((folder / name).read_text() + "\n")
    with pytest.raises(ValueError, match=f"{name} is not the file"):
        Audit.load(folder)


def test_no_output_replaces_an_input_or_a_folders_file(audited, folder, tmp_path, capsys):
    model, images = shutil.copy(audited.model.path, tmp_path / "m.onnx"), tmp_path / "x_new.npy"
    np.save(images, audited.images[:3])
    np.save(tmp_path / "y_new.npy", audited.labels[:3])
    (tmp_path / "link.xml").symlink_to(model)
    os.link(images, tmp_path / "same.csv")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output in (model, tmp_path / "link.xml", folder / "suite.npz", folder / "tables/new.xml"):
        assert status("replay", folder / "suite.npz", "--model", model, "--junit", output) == 2
    for output in (
        images,
        tmp_path / "same.csv",
        tmp_path / "y_new.npy",
        folder / "manifest.json",
        folder / "data/../errors.npz",
    ):
        assert status("score", folder, images, "--out", output) == 2
    assert capsys.readouterr().err.count("Choose another file") == 9
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert status("score", folder, images, "--out", folder / "scores.csv") == 0


@pytest.mark.parametrize(
    ("model", "weights"),
    [("m.onnx", "m.onnx.data"), ("net.py:load", "weights.pt"), ("hf:vit", "vit/config.json")],
)
def test_no_output_replaces_weights_beside_a_model(tmp_path, monkeypatch, capsys, model, weights):
    monkeypatch.chdir(tmp_path)
    Path("vit").mkdir()
    Path(weights).touch()
    assert status("replay", "suite.npz", "--model", model, "--junit", weights) == 2
    assert "would overwrite the input" in capsys.readouterr().err


@pytest.mark.parametrize(("command", "expected"), [("replay", 1), ("score", 141)])
@pytest.mark.release
def test_a_closed_pipe_does_not_turn_the_status_to_0(audited, command, expected):
    arguments = {
        "replay": ["first/suite.npz", "--model", "digits.onnx", "--max-failure-rate", "0.5"],
        "score": ["first", "noise.npy"],
    }
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "neuroprofile", command, *arguments[command]]
    assert subprocess.run(words, cwd=audited.home, stdout=writer, stderr=writer).returncode == expected
    os.close(writer)


def test_a_fault_of_our_own_is_no_failed_gate(audited, monkeypatch):
    monkeypatch.setattr(Suite, "load", lambda path: {}["oops"])
    assert status("replay", "suite.npz", "--model", audited.model.path) == 3


def test_awkward_file_names_give_one_row_each_as_text(audited, tmp_path):
    (tmp_path / "new").mkdir()
    for name in (b"a\r=1+1.png", b"caf\xe9.png", b"=x.png"):
        Image.fromarray(audited.images[0, ..., 0]).save(tmp_path / "new" / os.fsdecode(name))
    assert status("score", audited.folder, tmp_path / "new", "--out", tmp_path / "scores.csv") == 0
    with (tmp_path / "scores.csv").open(newline="", encoding="utf-8") as file:
        assert [row["source"] for row in csv.DictReader(file)] == ["'=x.png", "a\r=1+1.png", r"caf\xe9.png"]


def test_an_audit_takes_such_names_too(audited, tmp_path):
    home = tmp_path / "déjà"
    for row in range(40):
        (parent := home / "test" / os.fsdecode(b"%d\xe9" % (row % 10))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(audited.images[row, ..., 0]).save(parent / os.fsdecode(b"\xe9\r%d.png" % row))
    audited.run(home / "audit", model=audited.model.path, test=home / "test", changes="rotation")
    assert Audit.load(home / "audit").score(audited.images[3]).class_name[0] == r"3\xe9"
    assert r"\xe9/\xe9" in (home / "audit/report.html").read_text()


def test_a_full_disk_names_the_file(audited, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        outcome = status(
            "score", audited.folder, audited.home / "noise.npy", "--out", tmp_path / "scores.csv"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome == 2 and "scores.csv cannot be written: File too large" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_no_memory_is_not_put_down_to_permissions(audited, monkeypatch):
    def exhausted(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(np, "load", exhausted)
    with pytest.raises(MemoryError, match=r"noise\.npy"):
        load_images(audited.home / "noise.npy")


def test_a_batch_counts_the_logits_as_well_as_the_pixels():
    lengths = [next(Signature("", 8, classes, {}).batches((10**6, 4, 4, 1))).stop for classes in (10, 1000)]
    assert lengths[1] * 1000 < 10**6 and lengths[0] > 20 * lengths[1]


@pytest.mark.release
def test_it_computes_where_numba_can_keep_no_cache():
    script = """
from numba.core import caching
caching.CacheImpl._locator_classes = []
import neuroprofile.detectors.monitor, neuroprofile.detectors.histograms
from neuroprofile.arrays import compiled
print(compiled()(lambda x: x + 1)(1))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "2\n"


@pytest.mark.parametrize("damage", [lambda path: path.write_text(path.read_text()[:200]), Path.unlink])
def test_a_lost_manifest_is_no_dead_end(audited, folder, capsys, damage):
    damage(folder / "manifest.json")
    assert status("score", folder, audited.home / "noise.npy") == 2
    assert "Repeat the command that made the folder" in capsys.readouterr().err
    assert status("run", "--out", folder) == 2
    said = audited.run(folder, model=audited.model.path, test=audited.home / "test", changes="brightness")
    assert "Kept from an earlier audit: unchanged" in said
    assert Audit.load(folder).figures["accuracy"] == Audit.load(audited.folder).figures["accuracy"]
