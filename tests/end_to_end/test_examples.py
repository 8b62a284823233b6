"""Every block of Python in the README and docs/ runs, and so do the commands of the guides.

Every name and flag in their tables exists.
"""

import inspect
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from tiny_text import sentences, tiny_sentiment

import neuroprofile
from neuroprofile import Audit, ProfileModel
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
    "README": lambda n: n["audit"].figures["accuracy"] > 0.8 and len(n["scores"]) == len(n["new_images"]),
    "audit": lambda n: (
        n["audit"].figures["changes"].keys() == {"glare", "blur"}
        and "against.accuracy" in Path("gates.xml").read_text()
    ),
    "duplicates": lambda n: n["duplicates"][["source", "match_source"]].values.tolist() == [[100, 0]],
    "errors": lambda n: n["low"] < n["value"] < n["high"] and len(n["accepted"]) == len(n["new_images"]),
    "image-files": lambda n: (
        n["test"].images.shape[1:] == (8, 8, 1) and np.array_equal(n["pixels"], n["test_images"])
    ),
    "monitor": lambda n: "weights: tuned" in repr(n["monitor"]) and n["flagged"].mean() < 0.2,
    "nightly": lambda n: (
        pd.read_csv("monday-checked.csv").label.dropna().tolist()
        == n["new_labels"][n["checked"].source].tolist()
        and len(n["checked"]) == 100
    ),
    "refit": lambda n: n["after"] > n["before"] and n["scores"].accepted.any(),
    "slices": lambda n: (
        n["audit"].figures["slices"]["camera"]["A"]["n"] == 100
        and n["audit"].table("weak_spots").empty
        and n["audit"].table("slices").accepted.isna().all()
        and Audit.load("audits/slices").figures["accuracy"] == n["audit"].figures["accuracy"]
    ),
    "study": lambda n: (
        np.allclose(n["trace"].logits, n["model"](n["test_images"] / 255), atol=1e-3)
        and n["distances"].shape == n["test_labels"].shape
        and 0 < n["failures"].rotate.abs().max() <= 30
    ),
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
        and n["shifted_scores"].accepted.mean() < 0.1
        and n["resumed"].status().labels == n["scores"].spot_check.sum() > 30
    ),
    "transformations": lambda n: 0 < n["failures"].strength.abs().max() <= 100,
}
# The variables of your-own-model.md that the other pages may use.
FROM_THE_FIRST_AUDIT = [
    "model",
    "module",
    *(f"{part}_{kind}" for part in ("train", "test", "new") for kind in ("images", "labels")),
]
# These pages need more than those names, so each has a test of its own.
TESTED_APART = ("your-own-model", "contributing", "serving", "extending")
# On these pages the commands are run too, in turn with the Python.
WITH_COMMANDS = ("audit", "nightly", "slices")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def followed(small_transformer, tmp_path_factory):
    """A folder in which your-own-model.md has been followed, and the names that its examples left."""
    folder, names = tmp_path_factory.mktemp("examples"), {}
    Image.new("RGB", (30, 20), "teal").save(folder / "photo.jpg")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for block in BLOCKS["your-own-model"]:
            if "def untrained" in block:
                Path("network.py").write_text(block)
            exec(block.replace("timm/resnet18.a1_in1k", str(small_transformer)), names)
    return folder, names


def test_the_first_audit_and_its_scores_are_the_models_own(followed):
    names = followed[1]
    tested, new = (
        names["model"](names[images] / 255).numpy().argmax(axis=1) for images in ("test_images", "new_images")
    )
    assert names["audit"].figures["accuracy"] == pytest.approx((tested == names["test_labels"]).mean())
    assert names["scores"].prediction.tolist() == new.tolist()
    accepted = names["scores"].accepted
    assert accepted.mean() > 0.5 and (new != names["new_labels"])[accepted].mean() <= 0.05


def test_the_guides_model_from_another_framework(followed):
    names = followed[1]
    mlp, net, images, labels = names["mlp"], names["TracedMLP"](), names["test_images"], names["test_labels"]
    rows = images.reshape(-1, 64) / 255
    assert net.trace(images).probabilities == pytest.approx(mlp.predict_proba(rows))
    assert names["mlp_audit"].figures["accuracy"] == pytest.approx(mlp.score(rows, labels))
    failures = neuroprofile.find_failures(net, images, labels, neuroprofile.Rotation(limit=30))
    rotated = [neuroprofile.transform(images[[x.source]], rotate=x.rotate) for x in failures.itertuples()]
    assert (mlp.predict(np.reshape(rotated, (-1, 64)) / 255) != failures.label).all()


@pytest.mark.parametrize("page", [page for page in BLOCKS if BLOCKS[page] and page not in TESTED_APART])
def test_the_examples_of_a_page(followed, page, monkeypatch):
    folder, guide = followed
    monkeypatch.chdir(folder)
    names = {name: guide[name] for name in FROM_THE_FIRST_AUDIT}
    if page == "README":  # its audit tries all nine transformations, so a few images keep it quick
        names |= {name: guide[name][:60] for name in ("test_images", "test_labels")}
    if page == "text":
        texts, labels = sentences(100)
        pd.DataFrame({"text": texts, "label": labels}).to_csv("reviews.csv", index=False)
        for part in tiny_sentiment():
            part.save_pretrained("tiny")
    for language, block in re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", TEXTS[page]):
        if language == "python":
            exec(block.replace("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "tiny"), names)
        elif page in WITH_COMMANDS:
            program, *arguments = shlex.split(block.replace("\\\n", ""))
            assert program == "neuroprofile" and main(arguments) == 0
    assert OUTCOMES[page](names)


def test_the_service_takes_the_guides_requests_in_the_folder_of_the_other_guides(followed, monkeypatch):
    folder, guide = followed
    monkeypatch.chdir(folder)
    exec("\n".join(BLOCKS["watch"]), {name: guide[name] for name in FROM_THE_FIRST_AUDIT})
    service = {}
    exec(BLOCKS["serving"][0], service)
    upload = re.search(r"curl --data-binary @(\S+)", TEXTS["serving"])[1]
    header, value, labels = re.search(r"curl -H '(.+?): (.+?)' -d '(.+?)'", TEXTS["serving"]).groups()
    with TestClient(service["app"]) as client:
        response = client.post("/classify", content=Path(upload).read_bytes())
        assert response.json()["prediction"] == guide["new_labels"][0]
        assert client.post("/labels", content=labels, headers={header: value}).json()["labels"] == 0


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
