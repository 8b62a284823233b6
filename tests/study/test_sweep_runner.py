import hashlib
import json
import socket
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import onnx
import pytest

from neuroprofile import Classifier
from neuroprofile.data.dataset import Dataset
from neuroprofile.serving import cluster
from neuroprofile.storage.manifest import RUN, locked
from neuroprofile.storage.tables import read_table
from neuroprofile.study import sweep
from neuroprofile.study.manifest import stage_source_hashes
from neuroprofile.study.settings import PRESETS
from neuroprofile.study.stages import settings_taken
from neuroprofile.study.sweep import run_sweep

TABLES = {
    "accuracy": "class,n_train,train_accuracy,n_test,test_accuracy\n0,30,1.0,3,1.0\n1,10,0.6,1,0.0\n2,0,,0,\n",
    "claims": "claim,set,rule,ours,verdict,statement\n2,test,a rule,seed {seed},holds,Alike\n",
    "tests": "set,class,class_name,n_other,ks_p,cliffs_delta,delta_low,delta_high\n"
    "noise,0,'=1+1,5,0.1,-0.{seed},-1.0,0.0\nnoise,1,007,0,,,,\n",
    "detectors": "detector,set,auroc\nmonitor,mean,0.{seed}\n",
}


class StandIn:
    """Answers in place of a cluster, last cell first."""

    def __init__(self, folder):
        self.file, self.out = folder / "grid.yml", folder / "out"
        self.tables, self.failing, self.interrupting = dict(TABLES), None, None

    def __call__(self, work, cells, scheduler):
        for cell in reversed(cells):
            seed = cell.settings["seed"]
            if seed == self.interrupting:
                raise KeyboardInterrupt
            self.ran.append(seed)
            files = {
                f"tables/{name}.csv": text.format(seed=seed).encode() for name, text in self.tables.items()
            }
            if model := cell.settings["model"] if str(cell.settings["model"]).endswith(".onnx") else None:
                facts = Dataset("", False, [], [], [], "", 1.0, Classifier(model).identity())
                files["data/dataset.json"] = json.dumps(asdict(facts)).encode()
            hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            records = {}
            for stage in cell.stages:
                sources = stage_source_hashes({name: cell.settings[name] for name in settings_taken(stage)})
                records[stage] = {"settings": cell.settings, "sources": sources, "files": hashes}
            manifest = {
                "format": RUN.format,
                "format_version": RUN.version,
                "preset": "quick",
                "settings": {},
                "stages": records,
            }
            files["manifest.json"] = json.dumps(manifest).encode()
            yield cell, OSError("out of luck") if seed == self.failing else files

    def sweep(self, grid, stages="01-05", trust=False):
        self.ran = []
        self.file.write_text(f"stages: {stages}\ngrid: {grid}")
        return run_sweep(self.file, self.out, scheduler=None, trust=trust)

    def table(self, name):
        return read_table(self.out / f"{name}.csv")


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "spread", answers := StandIn(tmp_path))
    return answers


def test_summaries_follow_the_file_whatever_order_cells_end_in(stand_in):
    assert stand_in.sweep("[{name: a, seed: 1}, {seed: 2, width: 8}]") == []
    first, second = stand_in.table("cells")["cell"]
    assert (stand_in.out / "cells.csv").read_text().splitlines() == [
        "cell,data,network,seed,test_accuracy,train_accuracy,status,width",
        f"{first},fashion-mnist,a,1,0.75,0.9,done,1024",
        f"{second},fashion-mnist,cnn-8,2,0.75,0.9,done,8",
    ]
    assert (stand_in.out / "deltas.csv").read_text().splitlines()[:3] == [
        "cell,set,class,class_name,n_other,cliffs_delta,delta_low,delta_high",
        f"{first},noise,0,'=1+1,5,-0.1,-1.0,0.0",
        f"{first},noise,1,007,0,,,",
    ]
    assert stand_in.table("claims").iloc[1].tolist() == [second, 2, "test", "Alike", "seed 2", "holds"]
    assert stand_in.table("detectors").iloc[1].tolist() == [second, "monitor", "mean", 0.2]


def test_a_rerun_runs_only_new_cells_and_summarises_only_listed_ones(stand_in):
    stand_in.sweep("{seed: [1, 2]}")
    del stand_in.tables["detectors"]
    stand_in.sweep("{seed: [2, 3]}")
    assert stand_in.ran == [3]
    assert stand_in.table("claims")["ours"].tolist() == ["seed 2", "seed 3"]
    stand_in.sweep("{seed: 3}")
    assert not (stand_in.out / "detectors.csv").exists()


def test_an_earlier_sweeps_tables_are_gone_before_any_cell_runs(stand_in, monkeypatch):
    stand_in.sweep("{seed: [1, 2]}")
    left_by_a_kill = []

    def spread(*arguments):
        left_by_a_kill.append(list(stand_in.out.glob("*.csv")))
        return stand_in(*arguments)

    monkeypatch.setattr(sweep, "spread", spread)
    stand_in.sweep("{seed: 3, width: 8}")
    assert left_by_a_kill == [[]]


def test_a_failed_cell_is_reported_and_tried_again(stand_in, capsys):
    stand_in.failing = 2
    [name] = stand_in.sweep("{seed: [1, 2]}")
    assert f"[1/2] {name}: failed: OSError: out of luck" in capsys.readouterr().err
    assert stand_in.table("cells")["status"].tolist() == ["done", "failed"]
    assert (stand_in.out / "failed" / name / "error.txt").read_text() == "OSError: out of luck\n"
    stand_in.failing = None
    assert stand_in.sweep("{seed: [1, 2]}") == []
    assert stand_in.ran == [2]
    assert not (stand_in.out / "failed" / name).exists()


def test_tables_have_their_columns_when_every_cell_failed(stand_in):
    stand_in.failing = 1
    stand_in.sweep("{seed: 1}")
    assert (stand_in.out / "claims.csv").read_text() == "cell,claim,set,statement,ours,verdict\n"


def test_an_interrupted_sweep_keeps_what_it_has(stand_in):
    stand_in.interrupting = 1
    with pytest.raises(KeyboardInterrupt):
        stand_in.sweep("{seed: [1, 2]}")
    assert stand_in.table("cells")["status"].tolist() == ["pending", "done"]


def test_a_changed_model_file_runs_again_and_a_missing_one_stops_the_sweep(stand_in, tmp_path):
    with pytest.raises(ValueError, match=r"net\.keras does not exist"):
        stand_in.sweep("{model: net.keras}")
    for content, ran in (("one", [0]), ("one", []), ("two", [0])):
        (tmp_path / "net.keras").write_text(content)
        stand_in.sweep("{model: net.keras}")
        assert stand_in.ran == ran


def test_an_edited_change_runs_only_the_cells_that_use_it(stand_in, tmp_path):
    grid = "[{seed: 1}, {seed: 2, changes: 'mine.py:haze'}]"
    for factor, expected in ((1, [2, 1]), (1, []), (2, [2])):
        (tmp_path / "mine.py").write_text(f"def haze(images, strength): return images + {factor} * strength")
        stand_in.sweep(grid, stages="01-07", trust=True)
        assert stand_in.ran == expected


def test_a_changed_default_runs_again(stand_in, monkeypatch):
    stand_in.sweep("{seed: 1}")
    monkeypatch.setitem(PRESETS["paper"], "epochs", 99)
    stand_in.sweep("{seed: 1}")
    assert stand_in.ran == [1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cells.csv", "mine", "would write over its cells.csv"),
        ("sweep.json", "{}", "not written by a neuroprofile sweep"),
        ("sweep.json", '{"format": "neuroprofile sweep", "format_version": 2}', "Upgrade"),
    ],
)
def test_a_foreign_folder_is_left_alone(stand_in, name, content, message):
    stand_in.out.mkdir()
    (stand_in.out / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        stand_in.sweep("{seed: 1}")
    assert [path.read_text() for path in stand_in.out.iterdir()] == [content]


def test_one_sweep_per_folder(stand_in):
    with locked(stand_in.out), pytest.raises(ValueError, match="busy"):
        stand_in.sweep("{seed: 1}")


@pytest.mark.release
def test_without_the_extra_results_can_be_read_and_a_sweep_names_it():
    script = (
        "import sys; sys.modules.update(dask=None, distributed=None, yaml=None)\n"
        "import neuroprofile.study.variability; print('readable')\n"
        "import neuroprofile.study.sweep"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last = result.stderr.splitlines()[-1]
    assert result.stdout == "readable\n" and "pip install" in last and "sweep" in last


def test_an_unreachable_scheduler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    (tmp_path / "grid.yml").write_text("grid: {seed: 1}")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(ValueError, match=f"Cannot reach a Dask scheduler at {address}"):
            run_sweep(tmp_path / "grid.yml", tmp_path / "out", scheduler=address)


def test_an_altered_table_is_made_again(stand_in):
    stand_in.sweep("{seed: [1, 2]}")
    joined, cell = stand_in.out / "claims.csv", stand_in.table("cells")["cell"][0]
    before = joined.read_text()
    for path in (joined, stand_in.out / "cells" / cell / "tables/claims.csv"):
        path.write_text(path.read_text().replace("holds", "fails"))
    stand_in.sweep("{seed: [1, 2]}")
    assert stand_in.ran == [1] and joined.read_text() == before


def test_other_weights_beside_an_onnx_file_run_its_cell_again(stand_in, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[n,4] x) => (float[n,2] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((4, 2), np.float32), "w"))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0
    )
    for value, expected in ((1, [0]), (1, []), (2, [0])):
        np.full(8, value, np.float32).tofile(tmp_path / "m.onnx.data")
        stand_in.sweep("{model: m.onnx}")
        assert stand_in.ran == expected
