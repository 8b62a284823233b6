import numpy as np
import pandas as pd
import pytest
from PIL import Image

pytestmark = pytest.mark.release


def test_a_hundred_classes_from_data_alone(neuroprofile, tmp_path):
    generator = np.random.default_rng(0)
    patterns = generator.choice([30, 220], (100, 8, 8, 1))
    for name, per_class in (("train", 12), ("test", 5)):
        labels = np.repeat(np.arange(100), per_class)
        images = generator.normal(patterns[labels], 30).clip(0, 255).astype(np.uint8)
        np.savez(tmp_path / f"{name}.npz", x=images, y=labels)
    neuroprofile(
        "run --preset quick --stages 01-06 --train train.npz --test test.npz --out run "
        "--set network=mlp epochs=10 batch_size=32",
        tmp_path,
    )
    run = tmp_path / "run"
    assert pd.read_csv(run / "tables/accuracy.csv").test_accuracy.mean() > 0.8
    for name in ("summary", "tests"):
        classes = pd.read_csv(run / f"tables/{name}.csv").groupby("set")["class"].agg(list)
        assert classes["test"] == classes["noise"] == classes["rotation"] == list(range(100))
    assert "of the 100 classes of train.npz" in (run / "report.html").read_text(encoding="utf-8")
    for path in (run / "figures").glob("*.png"):
        with Image.open(path) as figure:
            assert figure.height < 2.5 * figure.width, path.name
