import pytest

from neuroprofile.study.stage import Stage
from neuroprofile.study.stages import STAGES


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def table_of():
    """The name of one table that a stage may write."""

    def name(stage):
        path = next(output for output in STAGES[stage].outputs if output.endswith(".csv"))
        return path.removeprefix("tables/").removesuffix(".csv")

    return name


@pytest.fixture
def by_hand(folder, table_of):
    """Finish a stage as a notebook run by hand would, with its settings as its only result."""

    def finish(name, **parameters):
        stage = Stage(name, {"run_dir": folder, **parameters})
        stage.path(f"tables/{table_of(name)}.csv").write_text(repr(stage.settings))
        stage.finish()

    return finish
