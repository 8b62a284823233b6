"""`neuroprofile score` with spot checks and labels. The true figures come from the model in plain NumPy."""

import copy
import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroprofile import Audit
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.cli import main
from neuroprofile.serving.bulk import open_inputs
from neuroprofile.serving.nightly.labels import own_labels
from neuroprofile.serving.nightly.returned_table import read_returned_table
from neuroprofile.serving.reviewed import UNLABELLED
from neuroprofile.serving.score_files import table_writer
from neuroprofile.serving.scoring import Scorer

N = 120


@pytest.fixture(scope="module")
def night(audited, held, tmp_path_factory):
    """A flat folder of pictures whose names look like formulas, and the same as an array."""
    home = tmp_path_factory.mktemp("night")
    images, labels, is_right = (each[:N] for each in held)
    (home / "pictures").mkdir()
    files = [f"-{row:03}.png" for row in range(N)]
    for image, name in zip(images, files, strict=True):
        Image.fromarray(image[..., 0]).save(home / "pictures" / name)
    np.save(home / "night.npy", images)
    return SimpleNamespace(
        pictures=home / "pictures",
        array=home / "night.npy",
        files=files,
        images=images,
        labels=labels,
        names=np.array(audited.names, object)[labels],
        is_right=is_right,
    )


@pytest.fixture(scope="module")
def scorer_once(audited):
    scorer = Scorer(AuditFolder(audited.folder))
    return lambda folder, model: scorer


@pytest.fixture
def score(audited, scorer_once, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("neuroprofile.cli.nightly.Scorer", scorer_once)

    def run(images, *flags):
        status = main(["score", *map(str, [audited.folder, images, "--max-error", "0.1", *flags])])
        out, said = capsys.readouterr()
        table = pd.read_csv(io.StringIO(out), keep_default_na=False) if out else None
        return SimpleNamespace(status=status, table=table, said=said)

    return run


def filled_in(table, labels):
    return table.assign(label=np.where(table.spot_check, labels, ""))


def test_spot_checks_add_three_columns_and_mark_exactly_so_many(score, night):
    plain = score(night.array)
    marked = score(night.array, "--spot-checks", 40).table
    assert [*marked] == [*plain.table, "spot_check", "spot_check_probability", "label"]
    assert marked[[*plain.table]].equals(plain.table) and "Labels: none" in plain.said
    assert marked.spot_check.sum() == 40 and set(marked.label) == {""}
    assert marked.spot_check_probability.sum() == pytest.approx(40, abs=1)


def test_a_table_comes_back_from_a_spreadsheet(score, night):
    table = filled_in(score(night.pictures, "--spot-checks", 40).table, night.labels.astype(str))
    table.to_csv("exact.csv", index=False)
    exact = score(night.pictures, "--labels", "exact.csv")
    assert "Measured accuracy" in exact.said and "from 40 labels" in exact.said
    assert exact.table.label.str.lstrip("'").tolist() == np.where(table.spot_check, night.names, "").tolist()

    table["label"] = table.label.where(table.index % 2 == 0, exact.table.label)  # indices and names
    edited = table[table.spot_check].sort_values("risk").round(1).assign(spot_check="TRUE", note="seen")
    edited["source"] = edited.source.str.lstrip("'")
    edited.to_csv("edited.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    again = score(night.pictures, "--labels", "edited.csv")
    assert again.said == exact.said and again.table.equals(exact.table)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.parquet"])
def test_every_format_that_is_written_is_read_back(tmp_path, name):
    sources = ["=a.png", "b;c.png", "é.png", "d.png"]
    table = pd.DataFrame(
        {"source": sources[2::-1], "label": ["-1", "", "=1+1"], "spot_check": [True, False, True]}
    )
    with table_writer(tmp_path / name) as write:
        write(table)
    returned = read_returned_table(tmp_path / name, sources, ["cat", "=1+1"])
    assert returned.labels.tolist() == [1, UNLABELLED, -1, UNLABELLED]
    assert returned.is_marked.tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,label\na.png,cat\nb.png,cow\n", "'b.png' has the label 'cow'"),
        ("source,label\na.png,1\nb.png,2\n", "'b.png' has the label '2'"),
        ("source,label\na.png,cat\na.png,dog\n", "two different labels"),
        ("source,label\nz.png,cat\n", "from other inputs"),
        ("source,risk\na.png,0.1\n", "one column named label"),
        ("source,label\n", "no rows"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_returned_table(tmp_path / "t.csv", ["a.png", "b.png"], ["cat", "dog"])


def test_other_images_with_the_same_names_are_refused(score, night):
    filled_in(score(night.array, "--spot-checks", 40).table, night.names).to_csv("t.csv", index=False)
    np.save("other.npy", night.images[::-1])
    refused = score("other.npy", "--labels", "t.csv")
    assert refused.status == 2 and refused.table is None and "from other inputs" in refused.said


def test_edited_marks_do_not_choose_the_sample(score, night):
    first = score(night.array, "--spot-checks", 40).table
    easy = night.is_right & (night.is_right.cumsum() <= 40)
    filled_in(first.assign(spot_check=easy), night.names).to_csv("t.csv", index=False)
    again = score(night.array, "--labels", "t.csv", "--require", "accuracy>=0.7")
    assert again.table.spot_check.equals(first.spot_check) and "outside the random sample" in again.said
    assert again.status == 1 and "Measured accuracy: between" in again.said


def test_out_never_loses_labels(score, night, tmp_path):
    table = filled_in(score(night.array, "--spot-checks", 40).table, night.labels.astype(str))
    table.assign(note="mine").to_csv("t.csv", index=False)
    before = (tmp_path / "t.csv").read_bytes()
    assert "holds 40 labels" in score(night.array, "--spot-checks", 40, "--out", "t.csv").said
    assert "would lose" in score(night.array, "--labels", "t.csv", "--out", "t.csv").said
    assert (tmp_path / "t.csv").read_bytes() == before
    table.to_csv("t.csv", index=False)
    first, second = (score(night.array, "--labels", "t.csv", "--out", "t.csv") for _ in range(2))
    assert first.status == 0 and first.said == second.said and pd.read_csv("t.csv").label.count() == 40


def test_an_alarm_fails_the_gate_until_labels_support_it(score, night, held):
    noise = np.random.default_rng(0).integers(256, size=(40, 8, 8, 1), dtype=np.uint8)
    np.save("mixed.npy", np.concatenate([held[0][:360], noise]))
    first = score("mixed.npy", "--spot-checks", 100, "--require", "accuracy>=0.6")
    assert first.status == 1 and not first.table.accepted.any()
    for words in (
        "unknown, because the inputs have shifted",
        "Nothing is accepted",
        "only labels can measure",
        "--labels",
    ):
        assert words in first.said
    assert score("mixed.npy", "--on-alarm", "adapt").table.accepted.any()

    filled_in(first.table, [*map(str, held[1][:360]), *["OOD"] * 40]).to_csv("t.csv", index=False)
    truth = held[2][:360].sum() / 400
    second = score("mixed.npy", "--labels", "t.csv", "--require", "accuracy>=0.6")
    assert second.status == 0 and second.table.accepted[:360].mean() > 0.5
    narrowly = score("mixed.npy", "--labels", "t.csv", "--require", f"accuracy>={truth}")
    assert narrowly.status == 1 and "More spot checks would narrow" in narrowly.said
    clearly = score("mixed.npy", "--labels", "t.csv", "--require", "accuracy>=0.99")
    assert clearly.status == 1 and "Even the upper bound" in clearly.said


def test_a_labelled_listing_is_measured_without_its_missing_file(score, night):
    files = [str(night.pictures / name) for name in night.files]
    files[3] = str(night.pictures / "gone.png")
    pd.DataFrame({"file": files, "label": night.names}).to_csv("list.csv", index=False)
    run = score("list.csv")
    is_right = np.delete(night.is_right, 3)
    assert f"Measured accuracy: {is_right.mean():.1%}" in run.said and f"from {N - 1} labels" in run.said
    assert f"accepted predictions: {1 - is_right[run.table.accepted].mean():.1%}" in run.said


def test_a_listings_labels_may_be_few_or_faulty(score, night):
    listing = pd.DataFrame({"file": [night.pictures / name for name in night.files], "label": night.names})
    listing.assign(label=listing.label.where(~night.is_right)).to_csv("few.csv", index=False)
    assert "Estimated accuracy" in score("few.csv").said
    listing.assign(label="unicorn").to_csv("odd.csv", index=False)
    refused = score("odd.csv")
    assert refused.status == 2 and "'unicorn'" in refused.said and "--ignore-labels" in refused.said
    assert "Labels: none" in score("odd.csv", "--ignore-labels").said


def test_labels_are_read_as_the_test_sets_were(scorer_once, night, tmp_path):
    scorer = copy.copy(scorer_once(None, None))
    scorer.settings = {"label_column": "digit seen", "label_offset": 1}
    listing = pd.DataFrame({"file": [night.pictures / name for name in night.files[:3]], "label": "train"})

    def labels_of(table):
        table.to_csv(tmp_path / "list.csv", index=False)
        inputs = open_inputs(scorer, tmp_path / "list.csv", 0.05)
        return own_labels(scorer, inputs, None)

    assert labels_of(listing.assign(digit_seen=["0", "", "OOD"]))[0].tolist() == [1, UNLABELLED, -1]
    assert labels_of(listing) is None


def test_a_table_beside_the_pictures_gives_their_labels(score, night, folders, tmp_path):
    folder = tmp_path / folders(night.images[:30], ["all"] * 30)
    table = pd.DataFrame({"file_name": [f"all/{row}.png" for row in range(30)], "label": night.names[:30]})
    table[::-1].to_csv(folder / "metadata.csv", index=False)
    pictures = [(folder / name).read_bytes() for name in table.file_name]
    table[["label"]].assign(image=pictures).to_parquet("inside.parquet")
    for source in (folder, "inside.parquet"):
        assert f"Measured accuracy: {night.is_right[:30].mean():.1%}" in score(source).said


def test_a_table_of_scores_as_a_listing_has_no_labels(score, night):
    table = score(night.pictures).table
    table.assign(source=[night.pictures / name for name in night.files]).to_csv("list.csv", index=False)
    assert "Labels: none" in score("list.csv").said


def test_class_folders_and_labelled_arrays_are_measured_and_other_folders_scored(score, night, folders):
    measured = f"Measured accuracy: {night.is_right.mean():.1%}"
    assert measured in score(folders(night.images, night.names)).said
    np.savez("named.npz", x=night.images, y=night.names.astype(str))
    np.savez("numbered.npz", x=night.images, y=night.labels)
    assert measured in score("named.npz").said and measured in score("numbered.npz").said
    cameras = score(folders(night.images[:20], ["cat", "roof"] * 10, "cameras"))
    assert cameras.status == 0 and "Labels: none" in cameras.said


def test_max_missed_lowers_the_threshold_as_in_python(score, night, audited):
    audit = Audit.load(audited.folder)
    threshold = audit.threshold(max_error=0.1, max_missed={"d": 0.15})
    table = score(night.array, "--max-missed", "d=0.15").table
    assert 0 < threshold < audit.threshold(max_error=0.1) and table.accepted.equals(table.risk <= threshold)
