"""Small transformers models, from folders in the Hub's form. The release checks have timm and the Hub itself."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from neuroprofile import Classifier


def test_the_configuration_gives_the_preprocessing_and_the_names(small_transformer, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    picture.save(tmp_path / "photo.png")
    net = Classifier(f"hf:{small_transformer}", layers="auto")
    inputs = transformers.AutoImageProcessor.from_pretrained(small_transformer)(picture, return_tensors="pt")
    with torch.no_grad():
        own = transformers.AutoModelForImageClassification.from_pretrained(small_transformer)(**inputs).logits
    trace = net.trace(tmp_path / "photo.png")
    assert trace.logits == pytest.approx(own.numpy(), abs=1e-4)
    assert net.class_names == ["owl", "crane (1)", "crane (2)", "cat"]
    assert [values.shape for values in trace.layers.values()] == [(1, 16)] * len(trace.layers) != []


def test_a_backbone_without_a_trained_head_is_refused(small_transformer, tmp_path):
    transformers.AutoModel.from_pretrained(small_transformer).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no weights for classifier"):
        Classifier(f"hf:{tmp_path}")
