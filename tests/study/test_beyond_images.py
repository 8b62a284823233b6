"""The experiment on text and on a table: its data, its rules, and the notebook on a tiny model."""

import json
import shutil
from dataclasses import replace

import beyond_images
import nbformat
import numpy as np
import pandas as pd
import pytest
from tiny_text import sentences, tiny_sentiment

from neuroprofile.stats import compare_sets, summarise
from neuroprofile.storage.bundled import ROOT, code_cells
from neuroprofile.study import BEYOND_RULES, BeyondImages, PublicData, judge_beyond_images
from neuroprofile.study.beyond_images import verdicts
from neuroprofile.study.beyond_images.public_data import SENSOR_FILES, SENTENCE_FILES
from neuroprofile.study.stages import REFERENCE_BEYOND_IMAGES

GASES = ["Argon", "Neon", "Xenon"]
ROWS_IN_A_BATCH = 60
CONCENTRATION = 999


@pytest.fixture
def data_folder(tmp_path):
    """Made-up sentences and readings, in the files and formats of the public ones."""
    folder = tmp_path / "public"
    for file in (SENTENCE_FILES[0], SENSOR_FILES[0]):
        (folder / file).parent.mkdir(parents=True)
    for seed, file in enumerate(SENTENCE_FILES):
        lines = [f"{label} {text}\n" for text, label in zip(*sentences(200, seed), strict=True)]
        (folder / file).write_text("".join(lines), encoding="utf-8")
    generator = np.random.default_rng(0)
    centres = generator.uniform(5, 10, (len(GASES), 6))
    for file in SENSOR_FILES:
        labels = generator.integers(len(GASES), size=ROWS_IN_A_BATCH)
        batch = pd.DataFrame(generator.normal(centres[labels]))
        batch.insert(0, "concentration", CONCENTRATION)
        batch.insert(0, "gas", np.array(GASES)[labels])
        batch.to_csv(folder / file, header=False, index=False)
    return folder


def test_sentences_arrive_intact(data_folder):
    (data_folder / SENTENCE_FILES[1]).write_text('1 NA\n0 "crème" , 1 brûlée\u2028too\n', encoding="utf-8")
    train, test = PublicData(data_folder).sentences()
    assert (list(train.images), list(train.labels)) == tuple(map(list, sentences(200, 0)))
    assert (list(test.images), list(test.labels)) == (["NA", '"crème" , 1 brûlée\u2028too'], [1, 0])


def test_each_reading_is_in_one_split_with_its_gas_and_without_its_concentration(data_folder):
    train, test, gases = PublicData(data_folder).gas_sensors(seed=0)
    lines = [line.split(",") for file in SENSOR_FILES for line in (data_folder / file).read_text().split()]
    assert gases == GASES and sorted([*train.rows, *test.rows]) == list(range(len(lines)))
    for split in (train, test):
        assert [gases[label] for label in split.labels] == [lines[row][0] for row in split.rows]
        assert split.images == pytest.approx(np.array([lines[row][2:] for row in split.rows], float))


def test_missing_data_is_named_with_its_source(data_folder, monkeypatch):
    monkeypatch.delenv("NEUROPROFILE_REAL", raising=False)
    with pytest.raises(ValueError, match=r"NEUROPROFILE_REAL is not set.*harvardnlp.*BrechtDewilde1"):
        PublicData()
    monkeypatch.setenv("NEUROPROFILE_REAL", str(data_folder))
    (data_folder / "BDProject/data/batch4.dat").unlink()
    with pytest.raises(
        ValueError, match=r"lacks BDProject/data/batch4.dat.*BrechtDewilde1/BDProject"
    ) as error:
        PublicData()
    assert "harvardnlp" not in str(error.value)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (SENTENCE_FILES[0], "1 fine\n<html>\n", "Line 2 of"),
        (SENSOR_FILES[0], "", "batch1.dat is not a table"),
        (SENSOR_FILES[0], "Neon,10,1.5\n", "missing values"),
    ],
)
def test_a_damaged_file_is_refused(data_folder, file, content, message):
    (data_folder / file).write_text(content)
    data = PublicData(data_folder)
    with pytest.raises(ValueError, match=message):
        data.sentences()
        data.gas_sensors(seed=0)


@pytest.mark.parametrize(
    ("comparisons", "verdict"),
    [
        ("holds holds holds", "holds"),
        ("holds partly holds", "partly"),
        ("holds holds fails", "partly"),
        ("fails holds fails", "fails"),
        ("holds holds untested", "untested"),
        ("fails fails untested", "fails"),
    ],
)
def test_the_rule_for_separation(comparisons, verdict):
    assert verdicts.separation_verdict(comparisons.split()) == verdict


@pytest.mark.parametrize(
    ("auroc_low", "confidence_lead_low", "verdict"),
    [(0.8, -0.01, "holds"), (0.8, 0.01, "partly"), (0.5, -0.2, "fails"), (np.nan, np.nan, "untested")],
)
def test_the_rule_for_detection(auroc_low, confidence_lead_low, verdict):
    assert verdicts.detection_verdict(auroc_low, confidence_lead_low) == verdict


@pytest.mark.parametrize(
    ("computed", "separates", "verdict"),
    [
        ("holds holds", "holds holds", "holds"),
        ("holds holds", "holds fails", "partly"),
        ("holds holds", "partly partly", "partly"),
        ("holds holds", "fails fails", "fails"),
        ("holds fails", "holds holds", "fails"),
        ("holds holds", "holds untested", "untested"),
    ],
)
def test_the_rule_for_the_last_sentence(computed, separates, verdict):
    assert verdicts.last_sentence_verdict(computed.split(), separates.split()) == verdict


def made_up_results(network, shifts, *, unscored, auroc_low):
    """The tables of one network with one class, whose sets are the distances 0 to 49 plus their `shifts`."""
    sets = {"train": 0} | shifts
    parts = [pd.DataFrame({"set": name, "distance": np.arange(50.0) + shift}) for name, shift in sets.items()]
    distances = pd.concat(parts).assign(prediction=0)
    detection = {
        "set": ["clean", "transformed", "transformed"],
        "detector": ["distance", "distance", "confidence"],
        "auroc": 0.9,
        "auroc_low": [0.0, auroc_low, 0.85],
        "difference_low": -0.1,
    }
    tables = {
        "networks": pd.DataFrame({"neurons": [3]}),
        "sets": pd.DataFrame({"set": ["test"], "n": [200], "scored": [200 - unscored]}),
        "summary": summarise(distances, ["only"], list(sets)),
        "tests": compare_sets(distances, ["only"], list(shifts), seed=0),
        "detection": pd.DataFrame(detection),
    }
    return {name: table.assign(network=network) for name, table in tables.items()}


def test_each_network_is_judged_on_its_own_tables():
    text = made_up_results("text", {"test": 1, "noise": 100, "failures": 30}, unscored=0, auroc_low=0.8)
    table = made_up_results("table", {"test": 30, "noise": -100, "failures": 30}, unscored=1, auroc_low=0.4)
    tables = {name: pd.concat([text[name], table[name]]) for name in text}
    judged = judge_beyond_images(BeyondImages(**tables))
    assert judged.groupby("network").verdict.agg(" ".join).to_dict() == {
        "text": "holds holds holds holds holds holds",
        "table": "fails fails fails holds fails fails",
        "both": "fails",
    }


def test_unfinished_or_newer_results_are_refused(tmp_path):
    folder = shutil.copytree(REFERENCE_BEYOND_IMAGES, tmp_path / "results")
    results = BeyondImages.load(folder)
    replace(results, provenance=results.provenance | {"format_version": 2}).save(folder)
    with pytest.raises(ValueError, match="format version 2"):
        BeyondImages.load(folder)
    (folder / "experiment.json").unlink()
    with pytest.raises(ValueError, match="no finished results"):
        BeyondImages.load(folder)


def test_the_reference_results_have_the_notebooks_default_settings():
    defaults = {}
    exec(code_cells("beyond_images", "parameters")[0], None, defaults)
    provenance = BeyondImages.load().provenance
    assert provenance["settings"] == {name: value for name, value in defaults.items() if value is not None}
    assert list(provenance["sources"]) == [*SENTENCE_FILES, *SENSOR_FILES]


def test_the_page_states_the_rules_and_the_reference_verdicts():
    page = (ROOT / "docs/beyond-images.md").read_text(encoding="utf-8")
    for statement, rule in BEYOND_RULES.items():
        assert f"| {statement} | {rule} |" in page
    judged = judge_beyond_images(BeyondImages.load())
    for statement, rows in judged[judged.network != "both"].groupby("statement"):
        assert f"| {statement} | {' | '.join(rows.verdict)} |" in page


def test_the_notebook_runs_under_papermill_and_publishes_no_sentence(data_folder, tmp_path, monkeypatch):
    model, tokenizer = tiny_sentiment()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEUROPROFILE_REAL", data_folder.name)  # relative, while the kernel works elsewhere
    root = tmp_path / "project"
    beyond_images.repeat(
        root, text_model=f"hf:{tmp_path / 'model'}", noise_size=60, search_size=80, n_other_seeds=1
    )

    results = BeyondImages.load(root / "data/reference/beyond_images")
    texts, labels = sentences(200, seed=1)
    logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    n_correct = (logits.argmax(dim=1).numpy() == labels).sum()
    networks = results.networks.set_index("network")
    assert networks.test_accuracy["text"] == n_correct / 200 and networks.test_accuracy["table"] > 0.8
    assert networks.searched["text"] == 80 and (networks.failed > 5).all()
    sizes = results.summary.groupby(["network", "set"]).n.sum()
    assert sizes["text", "test"] == n_correct and sizes["text", "noise"] == sizes["table", "noise"] == 60
    assert sizes.xs("failures", level="set").to_dict() == networks.failed.to_dict()
    n_wrong = results.detection.set_index(["network", "set", "detector"]).n
    assert (
        n_wrong["text", "clean", "distance"] == 200 - n_correct < n_wrong["text", "transformed", "distance"]
    )

    assert set(results.other_seeds.network) == {"seed 1"}

    notebook = nbformat.read(root / "notebooks/beyond_images.ipynb", as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    assert "widget" not in json.dumps(outputs)
    last = judge_beyond_images(results).iloc[-1]
    assert f'{last.statement}: the verdict is "{last.verdict}"' in outputs[-1].text
    published = json.dumps(notebook) + "".join(path.read_text() for path in root.glob("data/*/*/*"))
    assert [text for text in texts + sentences(200, seed=0)[0] if text.lower() in published.lower()] == []
