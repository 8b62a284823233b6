"""Folders of JPEG files of mixed sizes, and models that the run cannot hold."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from neuroprofile import Classifier, Preprocess
from neuroprofile.changes.suite import CASE_COLUMNS, Suite
from neuroprofile.checks import BadInput
from neuroprofile.cli import main
from neuroprofile.study.folder import Run

NETWORK = """import torch
from torch import nn
def load():
    model = nn.Sequential(nn.AvgPool2d(22), nn.Flatten(), nn.Linear(27, 6), nn.Tanh(), nn.Linear(6, 2))
    model.load_state_dict(torch.load("weights.pt"))
    return model
"""
SMALL = (
    "noise_size=20 rotation_size=8 bounded_size=8 search_size=8 search_budget=4 contest_size=8 evasion_size=4"
)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Smooth pictures that are lighter above (cat) or below (owl)."""
    folder, generator = tmp_path_factory.mktemp("photographs"), np.random.default_rng(0)
    for number in range(80):
        path = folder / ("train", "test")[number % 2] / ("cat", "owl")[number // 40] / f"{number:02}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = generator.integers(0, 200, (4, 4, 3), np.uint8)
        coarse[-(number // 40)] += 55
        Image.fromarray(coarse).resize(tuple(generator.integers(80, 120, 2))).save(path)
    return folder


def as_torchvision_would(path):
    picture = Image.open(path)
    width, height = (72 * side // min(picture.size) for side in picture.size)
    left, top = round((width - 66) / 2), round((height - 66) / 2)
    picture = picture.resize((width, height), Image.Resampling.BILINEAR).crop(
        (left, top, left + 66, top + 66)
    )
    return (np.asarray(picture, np.float32).transpose(2, 0, 1) / 255 - 0.4) / 0.2


@pytest.fixture(scope="module")
def study(neuroprofile, photographs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    torch.manual_seed(0)
    module = eval(NETWORK.splitlines()[3].partition("=")[2], {"nn": torch.nn})
    train, test = (
        torch.tensor(
            np.array([as_torchvision_would(path) for path in sorted(photographs.glob(f"{name}/*/*"))])
        )
        for name in ("train", "test")
    )
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(train), torch.arange(40) // 20).backward()
        optimizer.step()
    torch.save(module.state_dict(), folder / "weights.pt")
    (folder / "network.py").write_text(NETWORK)
    flags = [
        "--model",
        f"{folder}/network.py:load",
        "--trust-model",
        "--preset",
        "quick",
        "--out",
        folder / "run",
    ]
    flags += ["--resize", "72", "--crop", "66", "--input-scale", "1/255", "--mean", "0.4", "--std", "0.2"]
    flags += ["--train", photographs / "train", "--test", photographs / "test"]
    neuroprofile("run", *flags, "--set", *SMALL.split(), "sensitivity_size=6")
    return SimpleNamespace(folder=folder, flags=flags, logits=module(test).detach().numpy(), module=module)


@pytest.mark.release
def test_the_whole_study_runs_and_keeps_no_photograph(study):
    run = Run(study.folder / "run")
    assert run.trace("test").logits == pytest.approx(study.logits, abs=1e-4)
    assert {"fgsm", "pgd"} <= set(run.table("families").family)
    assert "Fine-tuning is left out" in (run.folder / "report.html").read_text(encoding="utf-8")
    assert list(run.folder.rglob("*images*")) == []


@pytest.mark.release
def test_score_and_replay_need_only_trust(study, photographs, tmp_path, capsys):
    score = ["score", str(study.folder / "run"), str(photographs / "test"), "--out", str(tmp_path / "s.csv")]
    assert main(score) == 2 and "--trust-model" in capsys.readouterr().err
    assert main([*score, "--trust-model"]) == 0
    assert pd.read_csv(tmp_path / "s.csv").prediction.tolist() == study.logits.argmax(axis=1).tolist()
    assert main(["replay", str(study.folder / "run/suite.npz"), *study.flags[:3]]) == 0
    assert "cases fail (100.0%)" in capsys.readouterr().out


@pytest.mark.release
def test_photographs_may_move_but_not_change(study, photographs, tmp_path):
    run = Run(shutil.copytree(study.folder / "run", tmp_path / "run"))
    run.manifest.settings["test"] = str(moved := shutil.copytree(photographs / "test", tmp_path / "moved"))
    run.manifest.save()
    assert run.split("test").images[:2].shape == (2, 66, 66, 3)
    shutil.copy(moved / "cat/01.jpg", moved / "cat/03.jpg")
    with pytest.raises(BadInput, match="moved has changed or moved"):
        Run(run.folder).split("test")


@pytest.mark.release
def test_other_weights_behind_the_same_function_make_the_run_stale(study, tmp_path, capsys):
    shutil.copytree(study.folder, tmp_path, dirs_exist_ok=True)
    command = [
        "run",
        *(str(flag).replace(str(study.folder), str(tmp_path)) for flag in study.flags),
        "--stages",
        "01",
    ]
    assert main(command) == 0 and "01_train: up to date" in capsys.readouterr().err
    torch.save({name: -weight for name, weight in study.module.state_dict().items()}, tmp_path / "weights.pt")
    with pytest.raises(BadInput, match="is not the model"):
        Run(tmp_path / "run", trust=True).classifier()
    assert main(command) == 0 and "01_train: running (its model changed)" in capsys.readouterr().err


@pytest.mark.release
def test_a_hub_model_needs_no_flags_and_orders_the_folders_itself(
    neuroprofile, small_transformer, photographs, tmp_path
):
    data = ["--train", photographs / "train", "--test", photographs / "test"]
    neuroprofile(
        "run",
        "--model",
        f"hf:{small_transformer}",
        *data,
        "--out",
        tmp_path,
        "--stages",
        "01",
        "--despite",
        "classes,chance,preprocessing",
    )
    run = Run(tmp_path)
    assert run.split("test").labels.tolist() == [3] * 20 + [0] * 20
    assert (run.dataset.shape, run.dataset.preprocess["std"]) == ((8, 8, 3), [0.2, 0.3, 0.4])
    suite, net = (
        tmp_path / "suite.npz",
        Classifier(f"hf:{small_transformer}", preprocess=Preprocess(bgr=True)),
    )
    images = run.split("test").images[:]
    cases = pd.DataFrame(0, range(40), list(CASE_COLUMNS)).assign(label=net.predict(images))
    # Without failures under the suite's preprocessing, which holds only for the suite's own model.
    for identity, status in ((net.identity(), 0), ("another", 1)):
        Suite(images, cases, net.class_names, net.preprocess.departures(), identity).save(suite)
        assert (
            main(["replay", str(suite), "--model", f"hf:{small_transformer}", "--max-failure-rate", "0"])
            == status
        )
