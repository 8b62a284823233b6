import ast
from itertools import combinations, pairwise
from types import SimpleNamespace

import matplotlib
import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from neuroprofile.changes.families import Change
from neuroprofile.display import for_display
from neuroprofile.plots import charts
from neuroprofile.plots.theme import undrawable
from neuroprofile.storage.bundled import notebook_path
from neuroprofile.study import pictures

AWKWARD = ["<b>x", "=1+1", "$a_$"]
HUNDRED = [f"{k} a rather long class name" for k in range(100)]


def is_definition(node):
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]).isupper() and isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)


def defined_in(stage):
    """A notebook's imports, constants and functions, without running its other statements."""
    cells = nbformat.read(notebook_path(stage), 4).cells
    tree = ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    tree.body = list(filter(is_definition, tree.body))
    exec(compile(tree, stage, "exec"), names := {})
    return SimpleNamespace(**names)


def dots(names):
    table = pd.DataFrame({"class": names, "share": np.linspace(0, 1, len(names)), "set": "test"})
    return charts.dots(table, row="class", value="share", hue="set")


def heat_map(names):
    matrix = pd.DataFrame(np.eye(len(names)), names, names)
    return charts.heat_maps({"": matrix}, spec=".0%", limits=(0, 1), label="share")


def distance_panels(names):
    predictions = np.arange(30 * len(names)) % len(names)
    table = pd.DataFrame(
        {"set": "train", "prediction": predictions, "distance": 10.0 + np.arange(len(predictions))}
    )
    return defined_in("06_figures").class_panels(table, dict(enumerate(names)), ["train", "test"])


def sheet(names):
    return pictures.image_sheet([("", np.zeros((4, 6, 3)), name) for name in names], (0, 1))


def drawn_texts(figure):
    FigureCanvasAgg(figure).draw()
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]


@pytest.mark.parametrize("plot", [dots, heat_map, distance_panels, sheet])
def test_class_names_stay_plain_text(plot):
    plain = {text.get_text() for text in drawn_texts(plot(AWKWARD)) if not text.get_parse_math()}
    assert set(AWKWARD) <= plain


@pytest.mark.parametrize("plot", [dots, heat_map])
def test_a_hundred_row_labels_do_not_overlap(plot):
    figure = plot(HUNDRED)
    drawn_texts(figure)
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(boxes) >= 20
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(box.x0 >= 0 for box in boxes)


def test_a_hundred_slanted_column_labels_do_not_overlap():
    figure = heat_map(HUNDRED)
    drawn_texts(figure)
    ax = figure.axes[0]
    # The boxes around slanted text overlap even where the text does not, so measure between the baselines.
    label = ax.get_xticklabels()[0]
    places = [ax.transData.transform((x, 0))[0] for x in ax.get_xticks()]
    between = min(right - left for left, right in pairwise(places)) * np.sin(np.radians(label.get_rotation()))
    assert len(places) >= 20
    assert between >= label.get_fontsize() * figure.dpi / 72


def test_a_heat_map_writes_each_known_value_in_its_cell_unless_it_is_small():
    matrix = pd.DataFrame([[np.nan, 0.9, 0.1], [0.2, np.nan, 0.5]])
    ax = charts.heat_maps({"": matrix}, spec=".0%", limits=(0, 1), label="share", hide_under=0.3).axes[0]
    assert {text.get_position(): text.get_text() for text in ax.texts} == {
        (1.5, 0.5): "90%",
        (2.5, 1.5): "50%",
    }
    assert ax.get_xticks().tolist() == [0.5, 1.5, 2.5]


def test_lines_draw_the_tables_own_values_under_one_legend():
    table = pd.DataFrame(
        {
            "x": [1, 2] * 3,
            "y": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
            "line": ["one class"] * 4 + ["all classes"] * 2,
            "unit": [0, 0, 1, 1, -1, -1],
            "panel": "blur",
        }
    )
    figure = charts.lines(table, x="x", y="y", panel="panel", hue="line", faint="one class")
    drawn = [list(line.get_ydata()) for line in figure.axes[0].lines if len(line.get_ydata())]
    assert drawn == [[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["one class", "all classes"]
    assert figure.axes[0].get_legend() is None


def test_each_ridge_peaks_at_its_sets_ratio():
    table = pd.DataFrame({"set": ["test", "noise"], "ratio": [0.5, 1.5], "passes": [True, False]})
    figure = defined_in("06_figures").ridges(table, {"test": "test", "noise": "noise"})
    for ax, ratio in zip(figure.axes, table.ratio, strict=True):
        x, y = ax.collections[0].get_paths()[0].vertices.T
        assert y.max() == 1
        assert x[y == 1].min() <= ratio <= x[y == 1].max() < 1.05 * ratio


def test_an_empty_sheet_says_so():
    assert [text.get_text() for text in drawn_texts(sheet([]))] == ["There are no such images in this run."]


def test_an_empty_set_keeps_its_ridge():
    table = pd.DataFrame({"set": "test", "ratio": [0.5, 0.7, 0.9, 1.5], "passes": [True, True, True, False]})
    for rows, expected in ((table, "test: 75% not flagged"), (table[:0], "test: no images")):
        figure = defined_in("06_figures").ridges(rows, {"test": "test", "noise": "noise"})
        texts = {text.get_text() for text in drawn_texts(figure)}
        assert {expected, "noise: no images"} <= texts


def test_a_class_without_distances_keeps_its_panel():
    table = pd.DataFrame({"set": "train", "prediction": [0], "distance": [np.nan]})
    figure = defined_in("06_figures").class_panels(table, {0: "cat", 1: "dog"}, ["train"])
    texts = {text.get_text() for text in drawn_texts(figure)}
    assert {"cat", "dog"} <= texts


@pytest.mark.parametrize(
    "plot",
    [
        lambda table: charts.dots(table, row="class", value="share", hue="set"),
        lambda table: charts.dots(table, row="class", value="share", hue="set", panel="set"),
        lambda table: charts.lines(table, x="class", y="share", panel="set", hue="set", shares=True),
    ],
    ids=["dots", "dots in panels", "lines"],
)
def test_a_chart_of_an_empty_table_still_names_what_it_measures(plot):
    figure = plot(pd.DataFrame(columns=["class", "share", "set"]))
    assert "share" in {text.get_text() for text in drawn_texts(figure)}


@pytest.mark.parametrize(
    ("stage", "plot"),
    [
        ("01_train", "learning_curves"),
        ("04_derive_data", "failing_angles"),
        ("04_derive_data", "draw_method"),
        ("07_transformations", "draw_confusions"),
        ("variability", "verdict_bars"),
        ("variability", "margin_dots"),
    ],
)
def test_a_notebook_draws_nothing_of_an_empty_table(stage, plot):
    assert getattr(defined_in(stage), plot)(pd.DataFrame()) is None


def test_images_are_shown_on_the_datas_own_range():
    grey = for_display(np.array([[[-1.0], [0.0], [3.0]]]), (-1, 1))
    assert grey.tolist() == [[[0] * 3, [0.5] * 3, [1] * 3]]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", ["W" * 30, "a rather long class name", "很长的类别名称" * 4])
def test_long_names_do_not_overlap_in_a_gallery(name):
    boxes = [
        text.get_window_extent() for text in drawn_texts(sheet([name] * 10)) if name[:3] in text.get_text()
    ]
    assert len(boxes) == 10 and not any(one.overlaps(other) for one, other in pairwise(boxes))


def test_a_name_of_several_words_wraps_and_stays_whole():
    texts = [text.get_text() for text in drawn_texts(sheet(["→ 9 Ankle boot with laces"]))]
    assert [" ".join(text.split()) for text in texts if "\n" in text] == ["→ 9 Ankle boot with laces"]


def test_the_gallery_shows_the_mildest_failure_in_either_direction(toy_dataset):
    cases = pd.DataFrame({"family": "brightness", "label": 0, "prediction": 1, "strength": [-0.6, 0.1, -0.2]})
    suite = pd.DataFrame(index=cases.index).assign(**Change()._asdict()).join(cases)
    figure = pictures.gallery.__wrapped__(
        SimpleNamespace(cases=suite, images=np.zeros((3, 4, 4, 1))), toy_dataset
    )
    assert {text.get_text() for text in drawn_texts(figure)} >= {"0 a\n→ 1 b\n0.1"}


def test_letters_that_no_font_has_bring_a_warning():
    with matplotlib.rc_context({"font.family": ["DejaVu Sans"]}):
        assert "letters of 猫, so" in undrawable(["café", "кошка", "猫"])
        assert undrawable(["café", "кошка"]) is None
