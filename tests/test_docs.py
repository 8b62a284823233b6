from pathlib import Path

import numpy as np
import pytest
from settings_page import current_text

from neuroprofile import transform

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_of_settings_is_up_to_date():
    assert (DOCS / "settings.md").read_text(encoding="utf-8") == current_text(), "run: make settings-page"


def test_the_guides_example_of_another_framework(guide):
    names = {}
    exec(*guide("A model from another framework", "python"), names)
    mlp, images, failures = names["mlp"], names["test_images"], names["failures"]
    probabilities = mlp.predict_proba(images.reshape(len(images), -1) / 16)
    assert names["trace"].probabilities == pytest.approx(probabilities)
    assert names["distances"].shape == (len(images),)
    turned = np.concatenate(
        [transform(images[[row.source]], rotate=row.rotate) for row in failures.itertuples()]
    )
    assert (mlp.predict(turned.reshape(len(turned), -1) / 16) != failures.label).all()
