"""`Audit.run` on what a program has in hand: live models and arrays."""

import gc
import json
from collections import Counter
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image

from neuroprofile import Audit, Classifier, Preprocess
from neuroprofile.storage import mapped
from neuroprofile.storage.bundled import code_cells

QUICK = {"changes": ["rotation"], "search_size": 5, "preprocess": Preprocess(scale=1 / 255)}


def module_of(digits):
    first, bias, second, last = map(torch.tensor, digits.weights)
    nn = torch.nn
    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    module.load_state_dict({"1.weight": first.T, "1.bias": bias, "3.weight": second.T, "3.bias": last})
    return module


@pytest.fixture(scope="module")
def held_out(audited):
    return audited.images[900:1300], audited.labels[900:1300]


@pytest.fixture(scope="module")
def live(audited, held_out):
    """A PyTorch module, its audit, and how often each image went through it."""
    module, seen = module_of(audited.model), Counter()
    hook = module.register_forward_pre_hook(lambda _, x: seen.update(row.numpy().tobytes() for row in x[0]))
    given = {"train": (audited.images[:300], audited.labels[:300]), "unfamiliar": 255 - audited.images[:20]}
    settings = {"changes": ["noise"], "require": "accuracy>=0.8", "views": 0}
    audit = Audit.run(module, held_out, **given, **QUICK | settings)
    hook.remove()
    return module, audit, seen


def test_a_live_model_and_arrays_give_the_models_own_figures(audited, held_out, live):
    audit, right = live[1], audited.model.logits(held_out[0]).argmax(axis=1) == held_out[1]
    assert audit.passed and audit.figures["accuracy"] == right.mean()
    assert audit.table("outcomes").right[: len(right)].tolist() == right.tolist()
    assert (audit.score(held_out[0]).prediction == held_out[1]).tolist() == right.tolist()
    assert audit.figures["novelty"]["auroc"] > 0.8
    with pytest.raises(ValueError, match=r"no table 'outcome'.*outcomes"):
        audit.table("outcome")


def test_no_training_image_or_changed_copy_is_traced_twice(audited, live):
    training = [(image * np.float32(1 / 255)).tobytes() for image in audited.images[:300]]
    assert {live[2][image] for image in training} == {1}
    # The check of the preprocessing repeats 256 test images. The rest are probes, of which each shape has three.
    assert 256 <= sum(count > 1 for count in live[2].values()) < 256 + 30 < len(live[2]) / 5


def test_a_model_that_cannot_be_saved_is_given_again(audited, held_out, live):
    module, audit, _ = live
    with pytest.raises(ValueError, match="same model again, as model="):
        Audit.load(audit.folder)
    pd.testing.assert_frame_equal(
        Audit.load(audit.folder, model=module).score(held_out[0]), audit.score(held_out[0])
    )
    other = module_of(audited.model)
    other[2] = torch.nn.LeakyReLU(0.1)
    with pytest.raises(ValueError, match="is not the model"):
        Audit.load(audit.folder, model=other)


def test_against_an_audit_in_hand_whose_folder_lasts_as_long_as_it_does(audited, held_out, live):
    worse = Classifier(audited.model.rounded(2).path, input_scale=1 / 255)
    settings = {"changes": "noise", "search_size": 5, "require": ["against.accuracy>=-0.02"]}
    audit = Audit.run(worse, held_out, against=live[1], **settings)
    assert not audit.passed
    assert audit.figures["against"]["accuracy"] == pytest.approx(
        np.mean(worse.predict(held_out[0]) == held_out[1]) - live[1].figures["accuracy"]
    )
    with pytest.raises(ValueError, match="other test inputs"):
        Audit.run(worse, (held_out[0][::-1], held_out[1][::-1]), against=live[1], **settings)
    folder = audit.folder
    assert (folder / "report.html").exists()
    del audit
    gc.collect()
    assert not folder.exists()


def test_a_changed_setting_repeats_only_the_steps_that_follow_from_it(audited, held_out, tmp_path):
    given = {"model": audited.model.path, "test": held_out, "layers": "none", "search_size": 5}
    assert "Kept" not in audited.run(tmp_path, **given)
    said = audited.run(tmp_path, **given, max_rotation=10)
    assert said.endswith("Kept from an earlier audit: unchanged, brightness, brightness search.\n")
    assert Audit.load(tmp_path).table("outcomes").query("change == 'rotation'").strength.max() == 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"serch_size": 3}, "Did you mean search_size"),
        ({"test": np.zeros((20, 8, 8, 1))}, "The test set has no labels"),
        ({"model": lambda images: images}, "A function is not a model"),
        ({"preprocess": {"scale": 2}}, "must be a neuroprofile.Preprocess"),
        ({"changes": ["fog"]}, "some of rotation"),
        ({"model": None}, "needs a model"),
    ],
)
def test_bad_arguments_are_refused_by_name(audited, held_out, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Audit.run(**{"model": audited.model.path, "test": held_out} | arguments)


def test_a_notebook_shows_the_page_whose_links_stay_in_its_frame(live, browser_page):
    html = live[1]._repr_html_()
    assert "Robustness to transformations" in BeautifulSoup(html, "html.parser").iframe["srcdoc"]
    browser_page.set_content(html)
    frame = browser_page.frames[1]
    frame.click("a[href^='#']")
    assert frame.url.startswith("about:srcdoc#") and frame.inner_text("h1") == "Audit of Sequential"


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_notebook_walks_through_the_audit_of_its_parameters(audited, tmp_path, capsys):
    parameters, *cells = code_cells("audit")
    exec(parameters, names := {})
    names |= {
        "model": audited.model.path,
        "test": audited.home / "test",
        "run_dir": tmp_path,
        "input_scale": "1/255",
    }
    names |= {"changes": ["rotation"], "search_size": 5, "max_rotation": 20}
    names["In"] = ["# Parameters\nsearch_size = 5\nmax_rotation = 20\n"]  # as papermill injects them
    exec("\n".join(cells), names)
    figures = Audit.load(tmp_path).figures
    rotated_accuracy = figures["changes"]["rotation"]["accuracy"]
    assert names["by_change"].after.unchanged == pytest.approx(figures["accuracy"])
    assert names["by_change"].after.rotation == pytest.approx(rotated_accuracy)
    assert f"is rotation, with an accuracy of {rotated_accuracy:.1%}." in capsys.readouterr().out
    assert {"model", "test", "out", "max_rotation"} <= set(Audit.arguments_in(names))
    assert names["outcomes"].strength.max() == 20
    with pytest.raises(ValueError, match="Did you mean copies"):
        Audit.arguments_in(names | {"In": ["# Parameters\ncopys = 3\n"]})


def test_scoring_one_picture_opens_it_once(audited):
    audit, path = Audit.load(audited.folder), audited.home / "test" / next(iter(audited.files))
    with patch.object(Image, "open", wraps=Image.open) as opening:
        audit.score(path)
    assert opening.call_count == 1


def test_a_classifier_keeps_its_layers_and_a_pair_may_be_a_list(audited, held_out):
    audit = Audit.run(Classifier(audited.model.path, layers=["a"]), list(held_out), **QUICK)
    assert json.loads((audit.folder / "traces/network.json").read_text())["layers"] == ["a"]


def test_traces_too_large_for_memory_give_the_same_audit(audited, held_out, live, monkeypatch):
    module, in_memory, _ = live
    monkeypatch.setattr(mapped, "LARGE_BYTES", 0)
    given = {"train": (audited.images[:300], audited.labels[:300]), "unfamiliar": 255 - audited.images[:20]}
    settings = {"changes": ["noise"], "require": "accuracy>=0.8", "views": 0}
    on_disk = Audit.run(module, held_out, **given, **QUICK | settings)
    pd.testing.assert_frame_equal(on_disk.table("outcomes"), in_memory.table("outcomes"))
    pd.testing.assert_frame_equal(on_disk.score(held_out[0]), in_memory.score(held_out[0]))
