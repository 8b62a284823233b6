"""Small transformers models, from folders in the Hub's form. The release checks have timm and the Hub itself."""

import json
import os
import shutil
import sys
import tomllib
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from neuroprofile import Classifier, Preprocess
from neuroprofile.images.hub_processors import as_configured
from neuroprofile.models.hub import OLDEST_VERSIONS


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
    preprocess = as_configured(processor.to_dict())
    ours = preprocess.normalised(preprocess.framing.of(Image.fromarray(picture))[None].astype(np.float32))[0]
    own = np.asarray(processor(Image.fromarray(picture))["pixel_values"][0])
    assert ours == pytest.approx(np.moveaxis(own, 0, -1), abs=1e-4)


@pytest.fixture
def hub_folder(small_transformer, tmp_path):
    def with_processor(kind, **options):
        folder = shutil.copytree(small_transformer, tmp_path / kind)
        (folder / "preprocessor_config.json").write_text(
            json.dumps({"image_processor_type": kind, **options})
        )
        return folder

    return with_processor


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "include_top": True}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "rescale_offset": True, "include_top": False}),
        ("Levit", {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}),
    ],
)
def test_steps_that_a_configuration_does_not_show(hub_folder, kind, options):
    folder = hub_folder(f"{kind}ImageProcessor", **options)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8))
    # The one that resizes with Pillow, as we do. With torchvision, a few values round to the next level.
    processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    own = np.moveaxis(processor(picture)["pixel_values"][0], 0, -1)
    preprocess = Classifier(f"hf:{folder}").preprocess
    assert preprocess.normalised(np.float32([preprocess.framing.of(picture)]))[0] == pytest.approx(
        own, abs=1e-4
    )


def test_a_processor_that_cannot_be_imitated_asks_for_a_preprocessing(hub_folder):
    folder = hub_folder("ViTImageProcessor", size=8, do_pad=True, pad_size={"height": 12, "width": 12})
    with pytest.raises(ValueError, match="gives different pixel values"):
        Classifier(f"hf:{folder}")
    assert Classifier(f"hf:{folder}", preprocess=Preprocess(resize=8)).preprocess.resize == 8


def test_a_revision_is_asked_for_and_no_conversion_is(small_transformer, monkeypatch):
    asked = []

    def stand_in(kind):
        load = kind.from_pretrained

        def from_folder(name, revision, **options):
            asked.append((name, revision, os.environ.get("DISABLE_SAFETENSORS_CONVERSION")))
            return load(small_transformer, **options)

        monkeypatch.setattr(kind, "from_pretrained", from_folder)

    stand_in(transformers.AutoModelForImageClassification), stand_in(transformers.AutoImageProcessor)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(
        "neuroprofile.models.hub.hf_hub_download", lambda _, name, revision: small_transformer / name
    )
    Classifier("hf:owner/name@v2")
    assert asked == [("owner/name", "v2", "1"), ("owner/name", "v2", None)]


def test_a_share_to_crop_is_ignored_by_a_processor_that_does_not_crop(hub_folder):
    folder = hub_folder("ViTImageProcessor", size={"height": 8, "width": 8}, crop_pct=0.875)
    preprocess = Classifier(f"hf:{folder}").preprocess
    assert (preprocess.resize, preprocess.crop) == ((8, 8), None)


@pytest.fixture
def no_kernels(monkeypatch):
    """Stand-ins for the functions through which transformers downloads kernels."""

    def refuse(*arguments, **options):
        pytest.fail("A kernel was asked for.")

    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", refuse)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", refuse, raising=False)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", refuse, raising=False)


def write_into_config(folder, entries, section=None):
    config = json.loads((folder / "config.json").read_text())
    (config[section] if section else config).update(entries)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"]
)
@pytest.mark.parametrize(
    "kernel", ["kernels-community/some-kernel", "flash_attention_2", {"": "owner/kernel"}]
)
def test_a_configuration_cannot_ask_for_a_kernel(small_transformer, tmp_path, no_kernels, key, kernel):
    folder = shutil.copytree(small_transformer, tmp_path / "model")
    write_into_config(folder, {key: kernel})
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    expected = Classifier(f"hf:{small_transformer}").trace(images).logits
    assert np.array_equal(Classifier(f"hf:{folder}").trace(images).logits, expected)


@pytest.mark.parametrize("section", [None, "vision_config"])
@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "experts_implementation"])
def test_nor_can_a_part_of_a_configuration(small_transformer, tmp_path, no_kernels, section, key):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.CLIPConfig(vision_config={"image_size": 8, "patch_size": 4, **sizes})
    transformers.CLIPForImageClassification(config).save_pretrained(tmp_path)
    shutil.copy(small_transformer / "preprocessor_config.json", tmp_path)
    kernel = "kernels-community/some-kernel"
    write_into_config(tmp_path, {key: kernel if section else {"vision_config": kernel}}, section)
    vision = Classifier(f"hf:{tmp_path}").backend.native.config.vision_config
    assert vision._attn_implementation == "sdpa"
    assert vision._experts_implementation != kernel


def test_an_old_transformers_is_refused(small_transformer, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.2.0")
    with pytest.raises(ValueError, match=r'transformers 5\.2\.0 .* pip install "transformers>=5\.3"'):
        Classifier(f"hf:{small_transformer}")


def test_an_old_timm_is_refused_before_it_loads_anything(tmp_path, monkeypatch):
    timm = MagicMock(__name__="timm", __version__="1.0.25")
    monkeypatch.setitem(sys.modules, "timm", timm)
    monkeypatch.setitem(sys.modules, "timm.data", timm.data)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ValueError, match=r'timm 1\.0\.25 .* pip install "timm>=1\.0\.26"'):
        Classifier(f"hf:{tmp_path}")
    timm.create_model.assert_not_called()


def test_the_extra_asks_for_the_versions_that_loading_requires():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    required = {f"{name}>={oldest}" for name, oldest in OLDEST_VERSIONS.items()}
    extras = project["optional-dependencies"]
    assert required <= {*extras["hf"], *extras["text"]}
    assert "neuroprofile[text]" in extras["hf"]
    assert not any("timm" in requirement for requirement in extras["text"])
