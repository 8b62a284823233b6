"""Listings and the exports of other tools, through an audit and through scoring."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroprofile import Audit
from neuroprofile.cli import main

SMALL = {"input_scale": 1 / 255, "search_size": 2, "copies": 100, "errors_size": 100, "changes": ["noise"]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def listing(audited, held, tmp_path):
    """100 digits in the folder "set", each with its label and the model's own prediction."""
    images = held[0][:100]
    (tmp_path / "set").mkdir()
    files = [str(tmp_path / f"set/{k:03}.png") for k in range(len(images))]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(image[..., 0]).save(file)
    return pd.DataFrame(
        {"file": files, "label": held[1][:100], "own": audited.model.logits(images).argmax(axis=1)}
    )


def test_scores_keep_the_index_of_a_frame(audited, listing):
    audit = Audit.load(audited.folder)
    shuffled = listing[:12].sample(frac=1, random_state=0)
    with_blanks = shuffled.reindex([500, *shuffled.index[:5], 501, *shuffled.index[5:]])
    frames = [
        shuffled,
        shuffled.set_axis([7] * 12),
        shuffled.set_index("file"),
        shuffled.set_index("label", append=True),
        with_blanks,
        with_blanks.rename_axis("case"),
    ]
    for frame in frames:
        expected = frame.own.dropna().astype(int).rename("prediction")
        for source in (frame, frame["file"]) if "file" in frame else [frame]:
            pd.testing.assert_series_equal(audit.score(source).prediction, expected)
            pd.testing.assert_series_equal(audit.watch().score(source).prediction, expected)


def test_a_missing_file_is_left_out_of_a_bulk_job_but_stops_an_audit(audited, listing, tmp_path, capsys):
    listing.to_csv(tmp_path / "list.csv", index=False)
    (tmp_path / "set/009.png").unlink()
    command = ["score", audited.folder, tmp_path / "list.csv", "--out", tmp_path / "scores.csv"]
    assert main(list(map(str, command))) == 2
    assert "009.png" in capsys.readouterr().err
    assert list(pd.read_csv(tmp_path / "scores.csv").prediction) == list(listing.own.drop(9))
    with pytest.raises(ValueError, match="1 missing image"):
        Audit.run(audited.model.path, tmp_path / "list.csv", **SMALL)


@pytest.mark.parametrize("form", ["Roboflow", "Parquet"])
def test_an_export_is_audited_and_scored(audited, listing, tmp_path, form):
    if form == "Roboflow":
        source = tmp_path / "set"
        one_hot = pd.get_dummies(listing.label, dtype=int)
        listing[["file"]].join(one_hot).to_csv(source / "_classes.csv", index=False)
    else:
        source = tmp_path / "test.parquet"
        cells = [{"bytes": file.read_bytes(), "path": file.name} for file in sorted(tmp_path.glob("set/*"))]
        listing[["label"]].assign(image=cells).to_parquet(source)
    audit = Audit.run(audited.model.path, source, despite="repeats", **SMALL)
    assert audit.figures["accuracy"] == (listing.label == listing.own).mean()
    assert list(audit.score(source).prediction) == list(listing.own)
    assert main(["score", str(audit.folder), str(source), "--out", str(tmp_path / "scores.csv")]) == 0
    assert list(pd.read_csv(tmp_path / "scores.csv").prediction) == list(listing.own)


def test_a_listings_numbers_are_the_names_of_the_training_folders(audited, listing, folders, tmp_path):
    names = np.array(sorted(str(k) for k in range(1, 11)))  # 1, 10, 2, ...
    train = tmp_path / folders(audited.images[:100], names[audited.labels[:100]])
    test = listing.assign(label=names[listing.label])
    audit = Audit.run(audited.model.path, test, train=train, despite="repeats", **SMALL)
    assert audit.figures["accuracy"] == (listing.label == listing.own).mean()
