"""Duplicates and shared groups, through a whole audit."""

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from scipy.stats import binomtest

from neuroprofile import Audit, Classifier, ErrorModel, GaussianNoise
from neuroprofile.audit.groups import canonical_id

SMALL = {"input_scale": 1 / 255, "search_size": 2, "copies": 100, "errors_size": 50, "changes": ["noise"]}
without_warnings = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def listing(audited, tmp_path_factory):
    """300 different digits, as files."""
    folder = tmp_path_factory.mktemp("listing")
    files = [str(folder / f"{row:03}.png") for row in range(300)]
    for file, image in zip(files, audited.images[900:], strict=False):
        Image.fromarray(image[..., 0]).save(file)
    return pd.DataFrame({"file": files, "label": audited.labels[900:1200]})


def counted_rows(audit):
    return sorted(audit.table("outcomes").query("change == 'unchanged'").source)


def test_training_images_are_left_out_and_counted(audited, held, command):
    images, labels, right = held
    np.savez("train.npz", x=audited.images[:900], y=audited.labels[:900])
    mixed = np.concatenate([audited.images[:300], images]), np.concatenate([audited.labels[:300], labels])
    done = command(mixed, "--train", "train.npz", "--set", "train_size=50")
    assert done.figures["accuracy"] == right.mean()
    assert "300 test images, as each is also a training image" in done.verdict and "300 test" in done.said
    assert pd.read_csv("out/tables/outcomes.csv").source.min() == 300
    assert pd.read_csv("out/tables/duplicates.csv").match_source.tolist() == [*range(300)]
    # What is left still pairs with an audit that knew of no training images.
    assert command(mixed, "--against", "out", "--require", "against.accuracy>=0", out="next").status == 0


def test_the_training_set_is_no_test_set_unless_the_user_insists(held, command):
    assert "397 are also training images" in command(held[:2], "--train", "test.npz").said
    done = command(held[:2], "--train", "test.npz", "--despite", "repeats")
    assert done.figures["accuracy"] == held[2].mean() and "--despite repeats" in done.verdict


def test_ten_copies_of_each_image_count_as_one(held, command):
    images, labels, right = (each[:150] for each in held)
    done = command((np.tile(images, (10, 1, 1, 1)), np.tile(labels, 10)))
    interval = binomtest(right.sum(), 150).proportion_ci(method="wilson")
    assert [done.figures["accuracy_low"], done.figures["accuracy_high"]] == pytest.approx(list(interval))
    assert "1,350 test images, as each is a duplicate of another" in done.verdict


@without_warnings
def test_a_picture_that_is_there_a_hundred_times_gets_no_more_copies(held, command):
    rows = np.append(np.arange(100), np.full(100, 7))
    command((held[0][rows], held[1][rows]))
    copies = pd.read_csv("out/tables/outcomes.csv").query("change == 'noise'").source.value_counts()
    assert len(copies) == 100 and copies.max() <= 4  # 300 copies, or 3 of each on average


def test_the_copies_of_left_out_images_go_to_no_particular_part_of_the_set(held, command):
    rows = np.repeat(np.arange(150), 2)
    command((held[0][rows], held[1][rows]))
    copies = pd.read_csv("out/tables/outcomes.csv").query("change == 'noise'").source.value_counts()
    assert copies.tolist() == [2] * 150


def test_each_duplicate_is_listed_beside_its_match(audited, listing):
    relabelled = listing[:2].assign(label=(listing.label[:2] + 1) % 10)
    test = pd.concat([listing[:201], relabelled])
    audit = Audit.run(audited.model.path, test, train=listing[200:], **SMALL)
    assert len(counted_rows(audit)) == 200
    assert "In 2 pairs of duplicates, the same image has two labels" in " ".join(audit.figures["notes"])

    table = audit.table("duplicates").sort_values("file")
    assert (
        table.file.str[-7:].tolist()
        == table.match_file.str[-7:].tolist()
        == ["000.png", "001.png", "200.png"]
    )
    assert table.match_set.tolist() == ["test", "test", "train"]
    assert table.label.tolist() == test.label.iloc[table.source].tolist()
    assert table.match_label.tolist() == [*test.label.iloc[table.match_source[:2]], listing.label[200]]

    page = BeautifulSoup((audit.folder / "report.html").read_text(), "html.parser")
    assert page.select_one("#duplicates table").text.count("200.png") == 2
    assert len(page.select("#duplicates .gallery li")) == 3


def test_without_duplicates_the_table_is_empty_and_the_page_has_no_section(audited):
    assert Audit.load(audited.folder).table("duplicates").empty
    assert 'id="duplicates"' not in (audited.folder / "report.html").read_text()


def test_an_error_model_leaves_duplicates_out_too(audited, held):
    net = Classifier(audited.model.path, input_scale=1 / 255)
    errors = ErrorModel(net, changes={"noise": GaussianNoise(limit=0.5)}, views=0)
    with pytest.warns(UserWarning, match="200 test images, as each is a duplicate"):
        errors.fit(np.tile(held[0][:100], (3, 1, 1, 1)), np.tile(held[1][:100], 3))
    assert errors.validation_.n[0] == 100


@pytest.mark.parametrize(
    "spellings",
    [
        ["17", "17.0", "017", " 17 ", "17,0", "1.7e+01", "\N{FULLWIDTH DIGIT ONE}7", "\ufeff17"],
        ["0", "000", "0.0"],
        ["100000", "1e+05"],
        ["Zo\u00eb A", "ZOE\u0308  a", "zo\u00eb\N{NO-BREAK SPACE}a"],
    ],
)
def test_spellings_of_one_id_are_equal(spellings):
    assert len({canonical_id(spelling) for spelling in spellings}) == 1


def test_different_ids_stay_different():
    ids = [
        "9007199254740992",
        "9007199254740993",
        "1.1",
        "1.10",
        "1",
        "-1",
        "10",
        "1,000",
        "1e1",
        "1-23",
        "12-3",
    ]
    assert len({canonical_id(each) for each in ids}) == len(ids)


def test_a_rounded_id_is_refused():
    with pytest.raises(ValueError, match="Export the ids again"):
        canonical_id("1.23457E+15")


@without_warnings
def test_a_group_is_recognised_in_any_spelling(audited, listing):
    test = listing[:200].assign(patient=[f"{row // 4:0{1 + row % 4}}" for row in range(200)])
    train = listing[200:].assign(patient=[*(f"{row // 10}.0" for row in range(99)), ""])
    audit = Audit.run(audited.model.path, test, train=train, group="patient", **SMALL)
    assert counted_rows(audit) == [*range(40, 200)]
    outcomes = audit.table("outcomes")
    assert outcomes.groupby(outcomes.source // 4).fitted_on.nunique().max() == 1
    notes = " ".join(audit.figures["notes"])
    assert "blank for 1 training input" in notes
    assert "'0' and '00' count as one group" in notes


@pytest.mark.parametrize("has_columns", [True, False])
@without_warnings
def test_a_training_set_without_the_group_column_is_reported(audited, listing, has_columns):
    test = listing[:200].assign(patient=np.arange(200) // 4)
    train = (
        listing[200:].assign(patient_id=1) if has_columns else (audited.images[:100], audited.labels[:100])
    )
    audit = Audit.run(audited.model.path, test, train=train, group="patient", **SMALL)
    assert "The training set has no column patient" in " ".join(audit.figures["notes"])
