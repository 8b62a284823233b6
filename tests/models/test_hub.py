"""Small transformers models, from folders in the Hub's form. The release checks have timm and the Hub itself."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from neuroprofile import Classifier
from neuroprofile.models.hub import _as_preprocess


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


def test_a_processor_that_both_enlarges_and_crops():
    processor = transformers.PoolFormerImageProcessorPil(
        size={"shortest_edge": 18}, crop_size={"height": 18, "width": 18}
    )
    picture = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    preprocess = _as_preprocess(processor.to_dict())
    ours = preprocess.normalised(preprocess.framing.of(Image.fromarray(picture))[None].astype(np.float32))[0]
    own = np.asarray(processor(Image.fromarray(picture))["pixel_values"][0])
    assert ours == pytest.approx(np.moveaxis(own, 0, -1), abs=1e-4)
