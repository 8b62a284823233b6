from dataclasses import replace

import numpy as np
import pandas as pd

from neuroprofile.study.tables import SET_TITLES, CaptionedTable, CaptionedTables, distance_summary_tables


def test_latex_escapes_cells_headings_and_captions():
    cells = pd.DataFrame(
        {"class": ["$a_$", "<b>x", r"\x{y}", "[1]"], "95% interval": ["≤0.001", "a&b", "#~^", "*"]}
    )
    lines = CaptionedTable(cells, "50% of A_1").latex(label="tab:a_1").splitlines()
    assert r"\caption{50\% of A\_1}" in lines and r"\label{tab:a_1}" in lines
    assert r"\begin{tabular}{lr}" in lines
    # A bare [ or * at the start of a row would be read as an argument of the line break before it.
    assert [line for line in lines if line.endswith(r"\\")] == [
        r"class & 95\% interval \\",
        r"\$a\_\$ & $\le$0.001 \\",
        r"\textless{}b\textgreater{}x & a\&b \\",
        r"\textbackslash{}x\{y\} & \#\textasciitilde{}\textasciicircum{} \\",
        r"{[}1] & {*} \\",
    ]


def test_names_stay_text_in_a_notebook():
    html = CaptionedTables(one=CaptionedTable(pd.DataFrame({"<b>x": ["<b>x"]}), "<b>x"))._repr_html_()
    assert "<b>x" not in html and html.count("&lt;b&gt;x") == 3


def test_the_papers_figures_and_table_numbers_stand_beside_ours_only_where_there_are_any(toy_dataset):
    rows = [
        (name, k, 1200 * (k == 0), np.nan if k else 2.04) for name in SET_TITLES for k in range(9, -1, -1)
    ]
    ours = pd.DataFrame(rows, columns=["set", "class", "n", "mean"])
    ours = ours.assign(std=ours["mean"], min=ours["mean"], max=ours["mean"])
    own_data = replace(toy_dataset, class_names=list("abcdefghij"))
    alone, beside = (
        distance_summary_tables(ours, replace(own_data, is_paper_data=same)) for same in (False, True)
    )
    cells, caption = alone["distances_train"]
    assert cells.to_numpy().tolist()[:2] == [["0 a", "1,200", *["2.0"] * 4], ["1 b", "0", *["-"] * 4]]
    assert caption.startswith("Distances of")
    cells, caption = beside["distances_train"]
    assert "the paper's Table II," in caption and cells["paper mean"][0] == "457.5"
    assert beside["distances_rotation_bounded"].cells.equals(alone["distances_rotation_bounded"].cells)
    assert beside["distances_rotation_bounded"].caption.startswith("Distances of")
