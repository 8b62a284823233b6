"""Every block of Python in the README and docs/ runs, and every name and flag in their tables exists."""

import inspect
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tiny_text import sentences, tiny_sentiment

import neuroprofile
from neuroprofile import Audit, Classifier, ProfileModel
from neuroprofile.changes.families import Batch
from neuroprofile.cli import main
from neuroprofile.images.corruptions import clipped
from neuroprofile.study.folder import Run
from neuroprofile.study.stage import Stage

ROOT = Path(__file__).parents[2]
TEXTS = {
    path.stem: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}
BLOCKS = {name: re.findall(r"(?ms)^```python\n(.*?)^```", text) for name, text in TEXTS.items()}
# What must be true of the names that a page's examples leave.
OUTCOMES = {
    "README": lambda n: n["audit"].figures["accuracy"] > 0.8,
    "audit": lambda n: n["audit"].figures["changes"].keys() == {"glare", "blur"},
    "duplicates": lambda n: n["duplicates"][["source", "match_source"]].values.tolist() == [[60, 0]],
    "errors": lambda n: n["low"] < n["value"] < n["high"] and len(n["accepted"]) == len(n["new_images"]),
    "image-files": lambda n: (
        n["test"].images.shape[1:] == (8, 8, 1) and np.array_equal(n["pixels"], n["test_images"])
    ),
    "monitor": lambda n: "weights: tuned" in repr(n["monitor"]) and n["flagged"].mean() < 0.2,
    "refit": lambda n: n["better"].figures["errors"]["auroc"] > n["better"].figures["refit"]["old_auroc"],
    "slices": lambda n: n["audit"].figures["slices"]["camera"]["A"]["n"] == 30,
    "study-library": lambda n: n["deltas"].cliffs_delta.tolist() == [-1.0, -0.5],
    "tables": lambda n: n["audit"].figures["accuracy"] > 0.9 and n["scores"].index.equals(n["test"].index),
    "text": lambda n: (
        (n["failures"].text != n["failures"].changed_text).all()
        and n["scores"].risk[1] > 0.99
        and n["narrow"].figures["changes"].keys() == {"typos", "signature"}
    ),
    "traces": lambda n: (
        n["again"].figures["accuracy"] == n["audit"].figures["accuracy"] > 0.8
        and n["scores"].accepted.mean() > 0.5
    ),
    "watch": lambda n: (
        n["status"].accepted == n["scores"].accepted.mean() > 0.3
        and n["resumed"].status().labels == n["scores"].spot_check.sum() > 30
    ),
    "transformations": lambda n: 0 < n["failures"].strength.abs().max() <= 100,
}
# These pages need more than the names below, so each has a test of its own.
TESTED_APART = ("your-own-model", "contributing", "serving", "extending")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def followed(small_transformer, tmp_path_factory):
    """A folder in which your-own-model.md has been followed, and the names that each of its examples left."""
    folder, names, left = tmp_path_factory.mktemp("examples"), {}, []
    Image.new("RGB", (30, 20), "teal").save(folder / "photo.jpg")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for block in BLOCKS["your-own-model"]:
            if "def untrained" in block:
                Path("network.py").write_text(block)
            exec(block.replace("timm/resnet18.a1_in1k", str(small_transformer)), names)
            left.append(dict(names))
    return folder, left


def test_the_guides_profiles_and_failures(followed):
    names = followed[1][-2]
    expected = names["model"](names["test"].images / 255).numpy()
    assert names["trace"].logits == pytest.approx(expected, abs=1e-3)
    assert (expected.argmax(axis=1) == names["test"].labels).mean() > 0.8
    assert names["distances"].shape == (len(expected),)
    assert 0 < names["failures"].rotate.abs().max() <= 30


def test_the_guides_model_from_another_framework(followed):
    names = followed[1][-1]
    mlp, images, failures = names["mlp"], names["test_images"], names["failures"]
    assert names["trace"].probabilities == pytest.approx(mlp.predict_proba(images.reshape(-1, 64) / 16))
    turned = [neuroprofile.transform(images[[x.source]], rotate=x.rotate) for x in failures.itertuples()]
    assert (mlp.predict(np.reshape(turned, (-1, 64)) / 16) != failures.label).all()


@pytest.mark.parametrize("page", [page for page in BLOCKS if BLOCKS[page] and page not in TESTED_APART])
def test_the_examples_of_a_page(followed, page, monkeypatch):
    folder, guide = followed[0], followed[1][-2]
    monkeypatch.chdir(folder)
    images, labels = guide["test"].images, guide["test"].labels
    if page == "watch":  # the digits come writer by writer, which a watch notices as a shift
        order = np.random.default_rng(0).permutation(len(labels))
        images, labels = images[order], labels[order]
    for row in range(60):
        Path(f"test/{labels[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row, ..., 0]).save(f"test/{labels[row]}/{row}.png")
    rows = [f"test/{labels[k]}/{k}.png,{labels[k]},{'AB'[k % 2]},{k // 2}" for k in range(60)]
    Path("listing.csv").write_text("\n".join(["file,label,camera,patient", *rows]))
    names = {
        "model": guide["module" if page == "monitor" else "model"],
        "net": Classifier("mine.keras", input_scale=1 / 255),
    }
    for kind, rows in {"": slice(50), "test_": slice(60), "held_out_": slice(300)}.items():
        names |= {f"{kind}images": images[rows], f"{kind}labels": labels[rows]}
    names |= {"train_images": guide["train"].images, "train_labels": guide["train"].labels}
    names |= {"new_images": images[300:], "new_labels": labels[300:], "image": images[0]}
    if page == "text":
        texts, labels = sentences(100)
        pd.DataFrame({"text": texts, "label": labels}).to_csv("reviews.csv", index=False)
        for part in tiny_sentiment():
            part.save_pretrained("tiny")
    for block in BLOCKS[page]:
        exec(block.replace("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "tiny"), names)
    assert OUTCOMES[page](names)


def test_the_examples_for_contributors(quick_run, tmp_path):
    folder = shutil.copytree(quick_run, tmp_path / "run")
    names = {"Stage": Stage, "ProfileModel": ProfileModel, "clipped": clipped, "run_dir": folder, "c": 2}
    exec("\n".join(BLOCKS["contributing"]), names)
    assert Run(folder).profiles().c == 2
    grey = Batch(np.full((1, 2, 2, 1), 100), np.zeros(1), np.zeros(1), 0)
    assert (names["haze"](grey, 0.2, values=Run(folder).dataset.values) == 151).all()


def test_each_call_in_the_library_reference_has_those_arguments():
    owner, calls = (
        Audit,
        re.findall(r"`([\w.]+)\((.*?)\)`", "".join(re.findall(r"(?m)^\| (.*?) \|", TEXTS["library"]))),
    )
    for name, arguments in calls:
        first, *rest = name.split(".")
        target = getattr(neuroprofile, first) if first else owner
        owner = target if inspect.isclass(target) else owner
        function = getattr(target, rest[0]) if rest else target
        assert set(re.findall(r"(\w+)=", arguments)) <= set(inspect.signature(function).parameters), name
    assert len(calls) > 40


def test_each_flag_in_the_docs_belongs_to_a_command(capsys):
    for command in ("audit", "run", "score", "export", "replay", "sweep", "explore"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    ours = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    lines = [
        line for text in TEXTS.values() for line in re.findall(r"`--[^`]+|neuroprofile [a-z]+ [^`\n]+", text)
    ]
    assert set(re.findall(r"--[a-z-]+", " ".join(lines))) - ours == {
        "--no-nanny",
        "--local-directory",
    }  # Dask's
