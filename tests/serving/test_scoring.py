import numpy as np
import pandas as pd
import pytest

from neuroprofile import Audit
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.cli.folders import open_folder
from neuroprofile.serving.one_row import OneRow
from neuroprofile.study.folder import Run


@pytest.mark.parametrize("n_images", [1, 3])
def test_editing_a_table_of_scores_changes_no_other_column_and_no_later_table(audited, n_images):
    audit = Audit.load(audited.folder)
    images = np.array(AuditFolder(audited.folder).split("test").images[:n_images])
    table = audit.score(images)
    expected = pd.DataFrame(table.to_dict("list"))

    table.loc[0, "distance"] = -1.0
    assert table.drop(columns="distance").to_dict("list") == expected.drop(columns="distance").to_dict("list")
    table.loc[0, "class_name"] = "edited"
    table.columns.name = "edited"
    later = audit.score(images)
    assert later.to_dict("list") == expected.to_dict("list")
    assert later.columns.name is None


def test_a_folder_is_opened_as_what_it_is_and_refused_as_anything_else(audited, tmp_path):
    assert isinstance(open_folder(audited.folder), AuditFolder)
    with pytest.raises(ValueError, match="was made by neuroprofile audit"):
        Run(audited.folder)
    with pytest.raises(ValueError, match="There is no run in"):
        open_folder(tmp_path).require_scorable()


def test_a_table_of_one_row_has_its_own_numbers_and_missing_values():
    def columns(number, missing):
        return {
            "source": np.array([number]),
            "name": pd.array(["cat"]),
            "risk": np.array([np.nan if missing else number / 10]),
            "p_value": pd.array([None if missing else number / 100], "Float64"),
            "flagged": pd.array([None if missing else number > 2], "boolean"),
        }

    cases = [columns(1, True), columns(2, False), columns(3, False), columns(4, True)]
    one_row = OneRow(pd.DataFrame(cases[0]))
    tables = [one_row.table(case) for case in cases]
    for table, case in zip(tables, cases, strict=True):
        pd.testing.assert_frame_equal(table, pd.DataFrame(case), check_exact=True, check_index_type=True)
