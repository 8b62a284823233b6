"""A researcher's own changes and detectors (docs/extending.md)."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from neuroprofile import Trace
from neuroprofile.arrays import Rows
from neuroprofile.changes.copies import Copies
from neuroprofile.cli import main
from neuroprofile.study import BadInput, own_changes, own_detectors
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.sweep_grid import describe_cells, read_cells, shared_settings
from neuroprofile.study.variability import headline_ranges, monitor_margins

GUIDE = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"(?ms)^```(\w+)\n(.*?)^```", GUIDE))
DETECTOR = """import numpy as np
class Mine:
    def fit(self, trace, labels): {fit}
    def score(self, trace): {score}
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stage_with(toy, toy_split, toy_dataset):
    """Writes mine.py, and gives as much of a stage as the additions need. Its traces are lazy arrays."""

    def stage(code, *, changes=None, detectors=None):
        Path("mine.py").write_text(code)
        trace = toy[0].trace(toy_split.images)
        rows = np.arange(len(trace))
        layers = {"early": Rows(trace.activations + 1, rows), "same": Rows(trace.activations, rows)}
        return SimpleNamespace(
            settings=SimpleNamespace(changes=changes, detectors=detectors),
            trust=True,
            dataset=toy_dataset,
            split=lambda name: toy_split,
            trace=lambda name, **_: Trace(Rows(trace.activations, rows), trace.logits, layers=layers),
        )

    return stage


def test_a_detector_gets_numpy_arrays_that_it_may_overwrite(stage_with):
    overwrite = (
        "def overwrite(trace):\n"
        "    assert list(trace.layers) == ['early']\n"
        "    total = trace.activations.sum(axis=1)\n"
        "    for array in (trace.activations, trace.logits, trace.layers['early']):\n"
        "        assert type(array) is np.ndarray\n"
        "        array[:] = 0\n"
        "    return total\n"
    )
    code = DETECTOR.format(fit="overwrite(trace); labels[:] = 0", score="return overwrite(trace)") + overwrite
    run = stage_with(code, detectors=["mine.py:Mine"])
    trace = run.trace("test")
    expected = np.array(trace.activations).sum(axis=1)
    detector = own_detectors(run)["Mine"]
    for _ in range(2):
        assert detector.score(trace) == pytest.approx(expected)
    assert trace.logits.any() and run.split("train").labels.any()
    assert detector.score(trace[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("fit", "score", "message"),
    [
        ("1 / 0", "pass", r"Mine.fit failed at line 3 of .*mine.py: ZeroDivisionError"),
        ("pass", "raise SystemExit(0)", r"Mine.score failed at line 4 of .*mine.py: SystemExit"),
        ("pass", "return trace.logits", r"Mine.score gave an array of shape \(6, 3\) for 6 inputs"),
        ("pass", "pass", r"Mine.score gave an array of shape \(\)"),
        ("pass", "return np.full(len(trace), np.nan)", "Mine.score gave NaN or infinity for 6 of 6"),
        ("pass", "return ['high'] * len(trace)", "Mine.score failed: ValueError"),
    ],
)
def test_a_faulty_detector_is_refused_on_a_few_inputs(stage_with, fit, score, message):
    run = stage_with(DETECTOR.format(fit=fit, score=score), detectors=["mine.py:Mine"])
    with pytest.raises(BadInput, match=message):
        own_detectors(run)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("images[:, 1:]", "The change haze failed.*must keep their shape"),
        ("images * float('nan')", "The change haze failed.*NaN"),
        ("images + {}[strength]", r"The change haze failed at line 1 of .*mine.py: KeyError"),
    ],
)
def test_a_faulty_change_is_refused_on_a_few_images(stage_with, body, message):
    run = stage_with(f"def haze(images, strength): return {body}", changes=["mine.py:haze"])
    with pytest.raises(BadInput, match=message):
        own_changes(run)


def test_a_change_may_be_a_family_or_return_one_and_a_random_one_reads_the_same_twice(stage_with, toy_split):
    code = (
        "import numpy as np\nfrom neuroprofile import Blur, Rotation\n"
        "soft = Blur(limit=2, steps=2)\n"
        "def tilt(): return Rotation(limit=2)\n"
        "def snow(images, strength): return images + strength * np.random.random(images.shape)\n"
    )
    families = own_changes(stage_with(code, changes=["mine.py:soft", "mine.py:tilt", "mine.py:snow"]))
    largest = {name: family.grid((12, 10, 1)).strength.max() for name, family in families.items()}
    assert largest == {"soft": 2, "tilt": 2, "snow": 1}
    for family in families.values():
        copies = Copies.drawn(toy_split, family, 8, fill=0, seed=0)
        assert np.array_equal(copies.images[:], copies.images[:])
        assert not np.array_equal(copies.images[:], toy_split.images[copies.places])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--detectors NearestMean", "file.py:name"),
        ("--changes blur", "file.py:name"),
        ("--changes mine.py:<b>", "file.py:name"),
        ("--changes other.py:haze", "other.py does not exist"),
        ("--changes mine.py:fog", "no function named 'fog'"),
        ("--changes mine.py:np", "must be an object such as"),
        ("--changes mine.py:haze,mine.py:haze", "Two of your additions are called 'haze'"),
        ("--changes mine.py:rotation", "already uses the name 'rotation'"),
        ("--changes mine.py:errors", "already uses the name 'errors'"),
        ("--detectors mine.py:Mahalanobis", "already uses the name 'Mahalanobis'"),
        ("--detectors mine.py:source", "already uses the name 'source'"),
        ("--detectors mine.py:np", r"needs the methods fit\(trace, labels\) and score\(trace\)"),
    ],
)
def test_a_bad_addition_stops_the_command_before_any_stage(arguments, message, capsys):
    Path("mine.py").write_text(BLOCKS["python"])
    assert main(["run", "--out", "out", "--trust-model", *arguments.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "command", ["run --changes mine.py:haze", "run --set detectors=mine.py:NearestMean", "sweep grid.yml"]
)
def test_no_code_runs_without_trust(command, capsys):
    Path("mine.py").write_text("open('ran', 'w').close()\n" + BLOCKS["python"])
    Path("grid.yml").write_text(BLOCKS["yaml"])
    assert main([*command.split(), "--out", "out"]) == 2
    assert "--trust-model" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_a_sweeps_additions_are_found_beside_its_file_and_keep_their_cells_when_moved(tmp_path):
    cells = {}
    for folder in ("here", "there"):
        Path(folder).mkdir()
        Path(folder, "grid.yml").write_text(BLOCKS["yaml"] + "  detectors: [none, [a/x.py:A], [b/x.py:A]]\n")
        cells[folder] = read_cells(Path(folder, "grid.yml"))
    assert cells["here"][0].settings["changes"] == [f"{tmp_path / 'here' / 'mine.py'}:haze"]
    assert [cell.name for cell in cells["here"]] == [cell.name for cell in cells["there"]]
    assert shared_settings(cells["here"])["changes"] == "mine.py:haze"
    assert describe_cells(cells["here"]).detectors[:3].tolist() == ["none", "a/x.py:A", "b/x.py:A"]


def test_an_own_detector_is_in_the_summaries_of_a_sweep():
    aurocs = {"monitor": 0.9, "distance": 0.7, "energy": 0.8, "neighbours_layers": 0.85, "monitor2": 0.95}
    table = pd.DataFrame({"detector": aurocs.keys(), "auroc": aurocs.values()})
    table = table.assign(
        cell="a", group="g", seed=0, set="mean", caught_at_5=0.5, difference=0.9 - table.auroc
    )
    table = table.assign(difference_low=table.difference, difference_high=table.difference)
    assert monitor_margins(table).detector.tolist() == ["monitor2", "energy", "distance"]
    assert set(headline_ranges(pd.DataFrame(), table, pd.DataFrame()).detector) == {
        "monitor",
        "distance",
        "monitor2",
    }


def test_the_guides_example_is_in_every_table_and_an_edit_reruns_only_its_stages(without_kernels):
    Path("mine.py").write_text(BLOCKS["python"])
    Path("other.py").write_text(
        DETECTOR.format(fit="pass", score="return -trace.logit_gap") + "my_gap = Mine()"
    )
    sizes = (
        "data=digits network=mlp width=16 epochs=4 learning_rate=0.01 train_size=500 test_size=150 noise_size=30 "
        "rotation_size=30 bounded_size=10 search_size=10 search_budget=5 attack_steps=1 fine_tune=false "
        "contest_size=20 contest_sets=five baselines=fast evasion_size=4 evasion_budget=5 errors_size=30"
    )
    command = shlex.split(BLOCKS["sh"].replace(":NearestMean", ":NearestMean,other.py:my_gap"))[1:]
    command += ["--stages", "01-08,10", "--set", *sizes.split()]

    def stages_run():
        with without_kernels() as names:
            assert main(command) == 0
        return [name[:2] for name in names]

    def stale_stages():
        manifest = RunManifest(Path("runs/quick"))
        return [name[:2] for name in manifest.records if manifest.why_run(name, manifest.settings)]

    def table(name):
        return pd.read_csv(f"runs/quick/tables/{name}.csv")

    assert len(stages_run()) == 9
    for name in ("failure_rates", "families", "family_turns"):
        assert "haze" in set(table(name).family), name
    for name in ("detectors", "caught", "duels", "wrong_or_right", "estimates"):
        assert "haze" in set(table(name)["set"]), name
    assert "haze" in set(table("risk_validation").change)
    for name in ("detectors", "evasion", "wrong_or_right", "../notes/cost"):
        assert {"NearestMean", "my_gap"} <= set(table(name).detector), name
    # my_gap is a built-in baseline under another name, so it must get the same results.
    results = table("detectors").set_index("detector")
    pd.testing.assert_frame_equal(
        results.loc["my_gap"].set_index("set"), results.loc["logit_gap"].set_index("set")
    )

    report = Path("runs/quick/report.html").read_text(encoding="utf-8")
    assert "Your transformation haze" in report and "Your detector NearestMean" in report
    assert "my_gap" in report and "my gap" not in report
    assert str(Path.cwd()) not in report

    assert stages_run() == []
    Path("other.py").write_text(Path("other.py").read_text() + "\n# edited")
    assert stale_stages() == ["08", "10"]
    Path("mine.py").write_text(BLOCKS["python"] + "# edited")
    assert stale_stages() == ["07", "08", "10"]
