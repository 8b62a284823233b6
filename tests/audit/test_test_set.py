"""The test set is checked before it is believed."""

import numpy as np
import pandas as pd
import pytest

from neuroprofile import Audit
from neuroprofile.arrays import ValueRange


def test_a_class_without_test_images_is_named_and_promised_nothing(held, command):
    images, labels, _ = held
    done = command((images[labels != 7], labels[labels != 7]), "--require", "classes.7.accuracy>=0.1")
    assert done.status == 1 and "of the 10 classes: '7'." in done.verdict
    scores = Audit.load("out").score(images)
    assert scores.risk.isna().equals(scores.prediction == 7) and scores.risk.isna().any()


@pytest.mark.parametrize("label", [0, "Total", ""])
def test_a_row_of_totals_is_no_image(held, command, label):
    table = pd.DataFrame(held[0].reshape(-1, 64).astype(int)).add_prefix("pixel").assign(label=held[1])
    pd.concat([table, pd.DataFrame([{**table.sum(), "label": label}])]).to_csv("test.csv", index=False)
    assert command("test.csv").figures["changes"] == command(held[:2], out="clean").figures["changes"]


def test_no_single_image_sets_the_range(held, command):
    images = held[0].astype(np.float32)
    images[5] *= 1.5
    assert ValueRange.of(images)[:2] == (0, 255)
    images[5] *= 50
    assert "Row 5 of the test set" in command((images, held[1])).said
