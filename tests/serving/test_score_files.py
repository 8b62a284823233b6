"""`score --out` writes the format that the name promises."""

import os
import sys

import pandas as pd
import pytest
from PIL import Image

from neuroprofile.cli import main
from neuroprofile.serving import score_files
from neuroprofile.storage.tables import read_table


@pytest.fixture
def score(audited, tmp_path, monkeypatch):
    """Score 30 pictures in batches of 4, and return the exit status."""
    pictures = tmp_path / "pictures"
    pictures.mkdir()
    names = [os.fsdecode(b"caf\xe9.png"), "=1+1.png", *(f"{row}.png" for row in range(28))]
    for name, image in zip(names, audited.images, strict=False):
        Image.fromarray(image[..., 0]).save(pictures / name)

    def parts(scorer, n):
        return [slice(start, min(n, start + 4)) for start in range(0, n, 4)]

    monkeypatch.setattr("neuroprofile.serving.scoring.Scorer.parts", parts)
    return lambda name: main(["score", str(audited.folder), str(pictures), "--out", str(tmp_path / name)])


@pytest.mark.parametrize("name", ["scores.csv.gz", "scores.csv.bz2", "SCORES.CSV.XZ", "scores.txt"])
def test_a_csv_is_compressed_as_its_name_says(score, tmp_path, name):
    assert score(name) == score("plain.csv") == 0
    assert pd.read_csv(tmp_path / name).equals(pd.read_csv(tmp_path / "plain.csv"))


def test_parquet_is_written_in_row_groups_with_the_values_of_the_csv(score, tmp_path, monkeypatch):
    parquet = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(score_files, "ROWS_PER_GROUP", 12)
    assert score("scores.parquet") == score("plain.csv") == 0
    assert parquet.ParquetFile(tmp_path / "scores.parquet").num_row_groups == 3
    found = pd.read_parquet(tmp_path / "scores.parquet")
    pd.testing.assert_frame_equal(found, read_table(tmp_path / "plain.csv"), check_dtype=False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "End the name with") for name in ("x.json", "x.tsv", "x.XLSX", "x.csv.zip", "x.parquet.gz")),
        ("x.parquet", "neuroprofile[parquet]"),
    ],
)
def test_a_format_that_cannot_be_written_is_refused_before_the_model_is_loaded(
    score, tmp_path, monkeypatch, capsys, name, cause
):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.setattr("neuroprofile.serving.scoring.Scorer", None)
    assert score(name) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / name).exists()
