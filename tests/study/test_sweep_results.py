import pandas as pd
import pytest

from neuroprofile.storage.files import write_json
from neuroprofile.storage.tables import write_table
from neuroprofile.study.variability import SweepResults


def describe(folder, shared):
    content = {"format": "neuroprofile sweep", "format_version": 1, "shared_settings": shared}
    write_json(folder / "sweep.json", content)


def test_results_keep_labels_as_text_and_leave_out_failed_cells(tmp_path):
    with pytest.raises(ValueError, match="There is no sweep"):
        SweepResults(tmp_path)
    describe(tmp_path, {})
    with pytest.raises(ValueError, match=r"cells\.csv is missing"):
        SweepResults(tmp_path)
    cells = {
        "cell": ["a", "b"],
        "data": ["=x", "y"],
        "network": "007",
        "seed": 1,
        "status": ["done", "failed"],
    }
    for name, table in (("cells", cells), ("claims", {"cell": ["a"]}), ("deltas", {"cell": []})):
        write_table(tmp_path / f"{name}.csv", pd.DataFrame(table))
    results = SweepResults(tmp_path)
    assert results.runs["group"].tolist() == results.claims["group"].tolist() == ["007 on =x"]
    assert results.detectors.empty


@pytest.mark.parametrize(("shared", "standard"), [({"baselines": "fast"}, "wide"), ({"c": "0.5"}, None)])
def test_the_standard_group_is_the_one_with_the_studys_own_settings(tmp_path, shared, standard):
    describe(tmp_path, shared)
    names = ["narrow", "mixed", "mixed", "wide"]
    cells = {"cell": list("abcd"), "data": "fashion-mnist", "network": names, "seed": 1, "status": "done"}
    cells |= {"architecture": "cnn", "width": [128, 1024, 128, 1024]}
    for name, table in (("cells", cells), ("claims", {"cell": ["a"]}), ("deltas", {"cell": ["a"]})):
        write_table(tmp_path / f"{name}.csv", pd.DataFrame(table))
    assert (SweepResults(tmp_path).overview()["standard"] or {}).get("group") == standard
