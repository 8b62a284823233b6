import numpy as np
import pandas as pd
import pytest

from neuroprofile import Audit
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.cli.folders import open_folder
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
