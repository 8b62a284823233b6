"""An audit of 8-bit pictures scores no 12-bit one, wherever in a job it turns up."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroprofile import Audit
from neuroprofile.cli import main


def save(folder, images, twelve_bit_rows):
    for row, image in enumerate(images[..., 0]):
        values = image * np.uint16(16) if row in twelve_bit_rows else image
        Image.fromarray(values).save(folder / f"{row:03}.png")


def test_a_bulk_job_names_and_leaves_out_a_12_bit_picture(audited, tmp_path, capsys):
    save(tmp_path, audited.images[:200], {1, 197})
    assert main(["score", str(audited.folder), str(tmp_path)]) == 2
    output = capsys.readouterr()
    assert [*pd.read_csv(io.StringIO(output.out)).source] == [
        f"{k:03}.png" for k in range(200) if k not in (1, 197)
    ]
    assert "197.png cannot be read" in output.err and "--bits 12" in output.err


def test_a_job_of_nothing_else_stops_at_once(audited, tmp_path, capsys):
    save(tmp_path, audited.images[:200], range(200))
    assert main(["score", str(audited.folder), str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("--bits 12") == 1


def test_nor_does_keras_resizing_pass_for_an_audit_of_deep_pictures(audited, held, folders, tmp_path):
    larger = np.pad(held[0].repeat(2, axis=1).repeat(2, axis=2), [(0, 0), (0, 1), (0, 1), (0, 0)])
    quick = {"changes": ["noise"], "search_size": 2, "copies": 100, "errors_size": 100}
    test = tmp_path / folders(larger, held[1])
    audit = Audit.run(audited.model.path, test, input_scale=1 / 255, interpolation="keras", **quick)
    with pytest.raises(ValueError, match="--bits 12"):
        audit.score(Image.fromarray(held[0][0, ..., 0] * np.uint16(16)))
