import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from neuroprofile import cli, transform
from neuroprofile.report.settings_page import current_text

DOCS = Path(__file__).parents[1] / "docs"


def guide_blocks(language):
    guide = (DOCS / "your-own-model.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)


def test_the_page_of_settings_is_up_to_date():
    assert (DOCS / "settings.md").read_text(encoding="utf-8") == current_text(), "run: make settings-page"


def test_the_guides_keras_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in guide_blocks("python")[:-1]:
        exec(block, names)
    expected = names["model"](names["test"].images / 255).numpy()
    assert names["trace"].logits == pytest.approx(expected, abs=1e-3)
    assert (expected.argmax(axis=1) == names["test"].labels).mean() > 0.8
    assert names["distances"].shape == (len(expected),)
    assert 0 < names["failures"].rotate.abs().max() <= 30


def test_the_guides_example_of_another_framework():
    names = {}
    exec(guide_blocks("python")[-1], names)
    mlp, images, failures = names["mlp"], names["test_images"], names["failures"]
    probabilities = mlp.predict_proba(images.reshape(len(images), -1) / 16)
    assert names["trace"].probabilities == pytest.approx(probabilities)
    assert names["distances"].shape == (len(images),)
    turned = np.concatenate(
        [transform(images[[row.source]], rotate=row.rotate) for row in failures.itertuples()]
    )
    assert (mlp.predict(turned.reshape(len(turned), -1) / 16) != failures.label).all()


def test_the_guides_commands_are_understood():
    commands = [shlex.split(line) for block in guide_blocks("sh") for line in block.splitlines()]
    parsed = {cli._parser().parse_args(words[1:]).command for words in commands}
    assert parsed == {cli._run, cli._score}
