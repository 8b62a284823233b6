import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from neuroprofile.storage import bundled
from neuroprofile.storage.bundled import code_cells
from neuroprofile.study.stages import STAGES

# Each stand-in saves its settings, and those of the stage before it, as a table of its own name.
OPENING = """import pathlib
import pandas as pd
from neuroprofile.storage import bundled
from neuroprofile.study.stage import Stage
bundled.ROOT = pathlib.Path({root!r})
run = Stage({name!r}, globals())"""
SAVING = """used = repr(run.settings) + (run.table({before!r}).used[0] if {before!r} else "")
run.save("{name}", pd.DataFrame({{"used": [used]}}))"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Put stand-ins in the notebooks' place. The function returned rewrites one, with `code` before its end."""
    parameters = {name: code_cells(name, "parameters")[0] for name in STAGES}
    monkeypatch.setattr(bundled, "ROOT", tmp_path)
    (tmp_path / "notebooks").mkdir()

    def write(name, code="pass"):
        sources = [
            OPENING.format(name=name, root=str(tmp_path)),
            SAVING.format(name=name, before=STAGES[name]),
            code,
            f"run.finish({name!r})",
        ]
        cells = [
            new_code_cell(parameters[name], metadata={"tags": ["parameters"]}),
            *map(new_code_cell, sources),
        ]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(
            new_notebook(cells=cells, metadata={"kernelspec": kernel}), bundled.notebook_path(name)
        )

    for name in STAGES:
        write(name)
    return write


@pytest.fixture
def by_hand(folder, stand_in):
    """Run a stand-in's cells as JupyterLab would: all of them, or those at the places `cells`."""

    def run(name, cells=(1, 2, 3, 4), **parameters):
        namespace = {"run_dir": folder, **parameters}
        for place in cells:
            exec(code_cells(name)[place], namespace)
        return namespace["run"]

    return run
