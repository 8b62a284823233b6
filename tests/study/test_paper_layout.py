import numpy as np
import pandas as pd

from neuroprofile.study import paper_layout as layout
from neuroprofile.study.resources import paper_tables


def test_latex_escapes_cells_headings_and_captions():
    cells = pd.DataFrame(
        {"class": ["$a_$", "<b>x", r"\x{y}", "[1]"], "95% interval": ["≤0.001", "a&b", "#~^", "*"]}
    )
    lines = layout.latex(cells, "50% of A_1").splitlines()
    assert r"\caption{50\% of A\_1}" in lines
    assert r"\begin{tabular}{lr}" in lines
    # A bare [ or * at the start of a row would be read as an argument of the line break before it.
    assert [line for line in lines if line.endswith(r"\\")] == [
        r"class & 95\% interval \\",
        r"\$a\_\$ & $\le$0.001 \\",
        r"\textless{}b\textgreater{}x & a\&b \\",
        r"\textbackslash{}x\{y\} & \#\textasciitilde{}\textasciicircum{} \\",
        r"{[}1] & {*} \\",
    ]


def test_the_papers_figures_stand_beside_ours_only_where_there_are_any():
    ours = pd.DataFrame({"set": "noise", "class": [1, 0], "n": [0, 1200], "mean": [np.nan, 2.04]})
    ours = ours.assign(std=ours["mean"], min=ours["mean"], max=ours["mean"])
    theirs = pd.DataFrame(
        {"set": "noise", "class": [0, 1], "n": [7, 8], "mean": [5.0, 6.0], "std": [1.0, 2.0]}
    )
    alone = layout.distance_layout(ours, "noise", ["cat", "dog"], None)
    beside = layout.distance_layout(ours, "noise", ["cat", "dog"], theirs)
    assert alone.to_numpy().tolist() == [["cat", "1,200", *["2.0"] * 4], ["dog", "0", *["-"] * 4]]
    assert beside["paper mean"].tolist() == ["5.0", "6.0"]
    assert layout.distance_layout(ours, "noise", ["cat", "dog"], theirs.assign(set="test")).equals(alone)


def test_only_the_papers_own_sets_get_a_table_number():
    distances, _ = paper_tables()
    assert layout.paper_number(distances, "train") == "Table II. "
    assert layout.paper_number(distances, "rotation_bounded") == layout.paper_number(None, "train") == ""
