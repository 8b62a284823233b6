"""A failed input check stops the audit before its long steps, and names the flag that fixes it."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from neuroprofile import Audit
from neuroprofile.cli import main
from neuroprofile.data.label_checks import Weights, check_labels
from neuroprofile.storage.files import digest


def refusal(done):
    assert done.status == 2 and not list(Path("out").glob("traces/*/.stamp")), done.said
    return done.said


def with_outputs(model, name, change):
    return model.sibling(name, [*model.weights[:2], *map(change, model.weights[2:])]).path


@pytest.mark.parametrize(
    ("divisor", "flags"), [(1, ["--mean", "0.9", "--std", "0.1"]), (255, []), (1 / 16, [])]
)
def test_the_advised_preprocessing_gives_the_right_figure(held, command, divisor, flags):
    test = held[0] / divisor, held[1]
    advice = re.search(r": (--input-scale.*) fits this model better", refusal(command(test, *flags)))[1]
    assert command(test, *flags, *advice.split()).figures["accuracy"] == pytest.approx(
        held[2].mean(), abs=0.01
    )


def test_a_user_who_means_it_says_so_and_it_is_no_baseline(held, command):
    done = command(held[:2], "--mean", "0.9", "--std", "0.1", "--despite", "preprocessing", out="first")
    assert done.status == 0 and "was overridden with --despite preprocessing" in done.verdict
    assert "first cannot be the baseline" in refusal(command(held[:2], "--against", "first"))
    assert (
        "first cannot be the baseline"
        in command(held[:2], "--against", "first", "--despite", "preprocessing").verdict
    )


def test_a_stored_audit_that_only_warned_or_kept_quiet_is_no_baseline(audited, held, command):
    rolled = with_outputs(audited.model, "rolled", lambda each: np.roll(each, 3, axis=-1))
    assert command(held[:2], "--despite", "classes", model=rolled, out="first").status == 0
    figures, manifest = (json.loads(Path(f"first/{name}.json").read_text()) for name in ("audit", "manifest"))
    Path("first/audit.json").write_text(json.dumps(figures | {"warnings": []}))
    manifest["stages"]["audit"]["files"]["audit.json"] = digest(Path("first/audit.json"))
    Path("first/manifest.json").write_text(json.dumps(manifest))
    assert "first cannot be the baseline" in refusal(command(held[:2], "--against", "first"))


def test_folders_with_numbers_for_names(held, command, folders):
    test = folders(held[0], held[1] * 2 + 2)  # as text, 2 comes after 18
    advice = re.search(r"--classes [\d,]+", refusal(command(test)))[0]
    assert advice == "--classes 2,4,6,8,10,12,14,16,18,20"
    done = command(test, *advice.split())
    assert done.figures["accuracy"] == held[2].mean() and not done.figures["warnings"]


def test_two_classes_in_each_others_place(held, command, folders):
    test = folders(held[0], np.array(list("abcdefhgij"))[held[1]])
    assert "--classes a,b,c,d,e,f,h,g,i,j" in refusal(command(test))


def test_a_weak_model_passes_the_label_checks():
    for seed in range(50):
        generator = np.random.default_rng(seed)
        labels = generator.integers(n := generator.choice([2, 5, 30]), size=256)
        predictions = np.where(generator.random(256) < 0.4, labels, generator.integers(n, size=256))
        assert check_labels(predictions, labels, Weights.of(labels, labels), [*map(str, range(n))], 0) is None


def test_a_background_class_first(audited, held, command, folders):
    model = with_outputs(audited.model, "background", lambda x: np.insert(x, 0, -9 * (x.ndim == 1), axis=-1))
    assert "--label-offset 1" in refusal(command(held[:2], model=model))
    assert command(held[:2], "--label-offset", "1", model=model).figures["accuracy"] == held[2].mean()
    named = folders(held[0], np.array(list("abcdefghij"))[held[1]]), "--classes", "a,b,c,d,e,f,g,h,i,j,none"
    assert "give --classes none,a,b" in command(*named, model=model).said
    assert "labels that are numbers" in command(*named, "--label-offset", "1", model=model).said


def test_12_bits_in_16(held, command, folders):
    test = folders((held[0] * (4095 / 255)).round().astype(np.uint16), held[1])
    said = refusal(command(test))
    assert "--bits 12" in said and "--input-scale" not in said
    assert command(test, "--bits", "12").figures["accuracy"] == held[2].mean()


def test_a_multi_label_model_is_refused(audited, held, command):
    model = onnx.load(with_outputs(audited.model, "several", lambda each: each + 3 * (each.ndim == 1)))
    model.graph.node.append(onnx.helper.make_node("Sigmoid", ["y"], ["p"]))
    model.graph.output[0].name = "p"
    onnx.save(model, "several.onnx")
    said = refusal(command(held[:2], model="several.onnx"))
    assert "multi-label" in said and "--input-scale" not in said


def test_chance_stops_an_audit_and_fails_the_gate_of_one_against_a_sound_audit(audited, held, command):
    constant = with_outputs(audited.model, "constant", lambda each: each * (each.ndim == 1))
    assert "near chance" in refusal(command(held[:2], model=constant))
    command(held[:2], out="first")
    assert (
        command(held[:2], "--against", "first", "--require", "against.accuracy>=-0.02", model=constant).status
        == 1
    )


def test_other_sets_and_new_images_must_be_on_the_test_sets_scale(audited, held, command):
    np.savez("train.npz", x=audited.images[:900] / 255, y=audited.labels[:900])
    assert "The train set: The pixel values range from 0 to 1" in refusal(
        command(held[:2], "--train", "train.npz")
    )
    assert main(["score", str(audited.folder), "train.npz"]) == 2
    audit = Audit.load(audited.folder)
    with pytest.raises(ValueError, match="same scale as the test set"):
        audit.score(held[0][0] / 255)
    assert len(audit.score(held[0][:2] // 100)) == 2, "dark images are images"


@pytest.mark.parametrize("place", ["test", "seg_test", "pictures"])
def test_one_folder_too_high(held, command, folders, place):
    folders(held[0][:40], held[1][:40], f"data/{place}")
    said = refusal(command("data"))
    assert place in said and "--classes" not in said


@pytest.mark.parametrize("start", [0, 1])
def test_class_files_as_people_save_them(held, command, folders, start):
    names = list("jihgfedcba")
    assert "neither an existing file" in refusal(command(held[:2], "--classes", "labels.txt"))
    Path("labels.txt").write_text("".join(f"{k} {name}\n" for k, name in enumerate(names, start)))
    done = command(folders(held[0], np.array(names)[held[1]]), "--classes", "labels.txt")
    assert done.figures["accuracy"] == held[2].mean() and list(done.figures["classes"]) == names
    Path("labels.txt").write_text("\n".join(["crane", *names[1:9], "crane"]))
    assert "crane (9)" in command(held[:2], "--classes", "labels.txt").figures["classes"]


def test_sets_side_by_side_and_a_list_of_files_are_told_what_they_are(held, command, folders):
    for name in ("training_set", "test_set"):
        folders(held[0][:4], held[1][:4] % 2, f"data/{name}")
    assert "not classes" in refusal(command("data"))
    Path("labels.csv").write_text("file,label\nIMG_1.JPG,cat\nIMG_2.JPG,dog\n")
    assert "2 missing images" in refusal(command("labels.csv"))


def test_one_dark_picture_is_scored_after_an_audit_of_bright_deep_ones(held, command, folders):
    assert command(folders(held[0].astype(np.uint16) * 250, held[1])).status == 0
    assert len(Audit.load("out").score(folders(held[0][:1].astype(np.uint16) * 50, [0], "dark"))) == 1
