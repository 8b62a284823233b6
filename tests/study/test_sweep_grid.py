import pytest

from neuroprofile.storage.bundled import ROOT
from neuroprofile.study.settings import preset_settings
from neuroprofile.study.sweep_grid import describe_cells, read_cells, shared_settings


@pytest.fixture
def cells_of(tmp_path):
    def read(text, folder="here"):
        file = tmp_path / folder / "sweep.yml"
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
        return read_cells(file)

    return read


def test_each_entry_is_the_product_of_its_lists_over_the_shared_settings(cells_of):
    cells = cells_of("""
        preset: quick
        settings: {epochs: 2, width: 16}
        grid:
          - {c: [0.5, 2], seed: [1, 2]}
          - {name: wide, width: 64, train_size: null}
    """)
    seen = [(c.label, *(c.settings[n] for n in ("c", "seed", "width", "train_size"))) for c in cells]
    assert seen == [
        (None, 0.5, 1, 16, 3000),
        (None, 0.5, 2, 16, 3000),
        (None, 2.0, 1, 16, 3000),
        (None, 2.0, 2, 16, 3000),
        ("wide", 1.0, 0, 64, None),
    ]


def test_values_mean_what_they_say(cells_of):
    [cell] = cells_of("""
        preset: quick
        stages: [01, 02, 03]
        grid: {floor: 1e-30, seed: 010, input_scale: 1/255, classes: [no, 007], image_shape: [8, 8],
               batch_norm: yes, test_size: none}
    """)
    expected = {"floor": 1e-30, "seed": 10, "input_scale": 1 / 255, "classes": ["no", "007"]}
    expected |= {"image_shape": [8, 8], "batch_norm": True, "test_size": None}
    assert cell.settings == preset_settings("quick") | expected
    assert cell.stages == ["01_train", "02_extract", "03_density"]


def test_a_list_of_lists_varies_a_setting_that_is_itself_a_list(cells_of):
    cells = cells_of("grid: {image_shape: [[4, 16], [8, 8]]}")
    assert [cell.settings["image_shape"] for cell in cells] == [[4, 16], [8, 8]]


def test_paths_start_from_the_file_and_reach_neither_names_nor_tables(cells_of, tmp_path):
    text = "settings: {train: x.npz, test: y.npz}\ngrid: {model: [a/net.keras, b/net.keras]}"
    here, there = cells_of(text), cells_of(text, "there")
    assert here[0].settings["model"] == str(tmp_path / "here/a/net.keras")
    assert describe_cells(here).equals(describe_cells(there))
    assert describe_cells(here)[["data", "network"]].to_numpy().tolist() == [
        ["x.npz", "a/net.keras"],
        ["x.npz", "b/net.keras"],
    ]
    assert shared_settings(here) == {"train": "x.npz", "test": "y.npz"}


def test_a_name_depends_on_settings_and_stages_only(cells_of):
    def name(text):
        return cells_of(text)[0].name

    plain = name("grid: {seed: 1}")
    assert name("settings: {seed: 1, network_cache: nets}\ngrid: {name: other, c: [1, 2]}") == plain
    assert name("grid: {seed: 1, c: 2}") != plain
    assert name("stages: 01-03\ngrid: {seed: 1}") != plain


def test_unnamed_networks_are_told_apart_by_what_varies(cells_of):
    table = describe_cells(cells_of("grid: [{network: mlp, c: [1, 2]}, {activation: tanh}]"))
    assert table["network"].tolist() == [
        "mlp-1024 activation=relu c=1.0",
        "mlp-1024 activation=relu c=2.0",
        "cnn-1024 activation=tanh c=1.0",
    ]
    assert table["architecture"].tolist() == ["mlp", "mlp", "cnn"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected a mapping"),
        ("grid: {seed: [1, 2}", "cannot be read as"),
        ("grid: !!python/object/apply:os.getcwd []", "must be a mapping"),
        ("preset: quick", "grid must be"),
        ("grid: []", "grid must be"),
        ("grids: {seed: 1}", "top-level key .* 'grids'"),
        ("preset: slow\ngrid: {}", "preset must be"),
        ("grid:\n  seed: 1\n  seed: 2", "given twice in the mapping on line 2"),
        ("grid: {widht: 1}", "Did you mean width"),
        ("grid: {trust_model: true}", "no setting named 'trust_model'"),
        ("grid: {seed: []}", "seed cannot be"),
        ("grid: {seed: [1, -1]}", "seed cannot be"),
        ("grid: {layer: {a: b}}", "layer cannot be"),
        ("grid: {name: {a: b}}", "name cannot be"),
        ("settings: {seed: [1, 2]}\ngrid: {}", "Move it to the grid"),
        ("grid: [{name: a, c: 1}, {name: b, c: 1.0}]", "repeats an earlier one"),
        ("stages: 01-02\ngrid: {c: [1, 2]}", "repeats an earlier one"),
        ("stages: 02-05\ngrid: {}", "02_extract needs 01_train"),
    ],
)
def test_a_faulty_file_is_refused_with_the_reason(cells_of, text, message):
    with pytest.raises(ValueError, match=message):
        cells_of(text)


def test_the_reference_sweep_avoids_the_seed_of_the_reference_run():
    table = describe_cells(read_cells(ROOT / "sweeps/reference.yml"))
    assert table.groupby(["data", "network"], sort=False).size().tolist() == [5, 3, 3, 3, 3]
    assert preset_settings("paper")["seed"] not in set(table["seed"])


def test_a_repository_is_no_path(cells_of, tmp_path):
    cells = cells_of("grid: {model: ['hf:owner/name', mine.onnx]}")
    assert [cell.settings["model"] for cell in cells] == ["hf:owner/name", str(tmp_path / "here/mine.onnx")]
    assert describe_cells(cells).network.tolist() == ["hf:owner/name", "mine.onnx"]
