"""timm and transformers classifiers, from the Hugging Face Hub or from a folder in its form."""

import os
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
from huggingface_hub import hf_hub_download
from packaging.version import Version
from PIL import Image

from neuroprofile.data.labels import distinct_names
from neuroprofile.images.framing import framed
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.models.torch import TorchModel
from neuroprofile.storage.files import read_json

Loaded = tuple[Any, Preprocess, str, list[str] | None]  # the third is why the second will not do, if so
_CONVNEXT_STOPS_CROPPING = 384  # pixels
# Earlier versions can run a repository's code unasked. pip enforces these only if the extra `hf` is named.
OLDEST_VERSIONS = {
    "timm": "1.0.26",  # earlier ones unpickle the file that a config's hf_hub_filename names
    "transformers": "5.3",  # earlier ones can run code that config.json names
}
# A config can name a kernel for transformers to download from the Hub and run, and so can flash_attention_2.
# None replaces its choice with PyTorch's own code, also in sub-configs.
_NO_HUB_KERNELS = {
    "attn_implementation": None,
    "_attn_implementation": None,  # transformers 5.3 lets this spelling in a config override the first
    "experts_implementation": None,
    "_experts_implementation": None,
    "use_kernels": False,
}


class HubModel(TorchModel):
    """`place` is OWNER/NAME, OWNER/NAME@REVISION or a folder."""

    def __init__(self, place: str, *, trust: bool) -> None:
        try:
            config = read_json(_file(place, "config.json"))
            load = _from_timm if "architecture" in config else _from_transformers
            module, self.preprocess, self.preprocess_problem, names = load(place, trust)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # three libraries and an HTTP client
            raise ValueError(f"hf:{place} cannot be loaded: {' '.join(str(error).split())[:400]}") from error
        super().__init__(module, trust=trust)
        self.class_names = names and distinct_names(names)
        self.synsets = _synsets(self.class_names or [])


def _synsets(names: list[str]) -> dict[str, str]:
    """If the last classes are ImageNet's 1,000, in order. Some models have a background class before them."""
    if len(names) not in (1000, 1001):
        return {}
    from timm.data import ImageNetInfo

    info, own = ImageNetInfo("imagenet-1k"), names[-1000:]
    alike = [info.index_to_description(k).lower()[:3] == name.lower()[:3] for k, name in enumerate(own)]
    return dict(zip(info.label_names(), own, strict=True)) if np.mean(alike) > 0.9 else {}


def _split(place: str) -> tuple[str, str | None]:
    repository, _, revision = (place, "", "") if Path(place).is_dir() else place.partition("@")
    return repository, revision or None


def _file(place: str, name: str) -> Path:
    repository, revision = _split(place)
    path = Path(place, name) if Path(place).is_dir() else hf_hub_download(repository, name, revision=revision)
    return Path(path).resolve(True)


def _require_safe_version(library: ModuleType) -> None:
    name = library.__name__
    oldest = OLDEST_VERSIONS[name]
    if Version(library.__version__) < Version(oldest):
        raise ValueError(
            f"{name} {library.__version__} can run a repository's code while loading it. "
            f'Run: pip install "{name}>={oldest}"'
        )


def _from_timm(place: str, trust: bool) -> Loaded:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    _require_safe_version(timm)
    if not trust:
        _file(place, "model.safetensors")  # or timm would unpickle another file
    model = timm.create_model(f"{'local-dir' if Path(place).is_dir() else 'hf-hub'}:{place}", pretrained=True)
    if not model.num_classes:
        raise ValueError("it gives features, and has no classifier. Train a head on it.")
    config = resolve_model_data_config(model)
    size = config["input_size"][1:]
    larger = [int(side / config["crop_pct"]) for side in size]
    fits = config["crop_mode"] == "squash" or (config["crop_mode"] != "border" and size[0] == size[1])
    problem = "" if fits else "timm pads its pictures or fits them to an oblong, which Preprocess cannot do."
    preprocess = Preprocess(
        scale=1 / 255,
        mean=config["mean"],
        std=config["std"],
        resize=larger if config["crop_mode"] == "squash" or size[0] != size[1] else larger[0],
        crop=size,
        interpolation=config["interpolation"],
    )
    names = model.pretrained_cfg.get("label_names")
    if not names and (subset := infer_imagenet_subset(model)):
        names = list(map(ImageNetInfo(subset).index_to_description, range(model.num_classes)))
    return model, preprocess, problem, names if isinstance(names, list) else None


def _from_transformers(place: str, trust: bool) -> Loaded:
    import transformers
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    _require_safe_version(transformers)
    repository, revision = _split(place)
    options = {"revision": revision or "main", "trust_remote_code": trust}
    # Or transformers would post the name of a model without safetensors to a service that converts it.
    with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        further = {"use_safetensors": None if trust else True, "output_loading_info": True, **_NO_HUB_KERNELS}
        model, loading = AutoModelForImageClassification.from_pretrained(repository, **options, **further)
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"it has no weights for {missing[0]}, which would be random. Name a trained model.")
    names = [model.config.id2label[k] for k in range(model.config.num_labels)]
    return model, *_imitating(AutoImageProcessor.from_pretrained(repository, **options)), names


def _as_preprocess(config: dict[str, Any]) -> Preprocess:
    def size(given: dict[str, int]) -> Any:
        return given.get("shortest_edge") or (given["height"], given["width"])

    resize = size(config["size"]) if config.get("do_resize") else None
    crop = size(config["crop_size"]) if config.get("do_center_crop") else None
    if (share := config.get("crop_pct")) and resize and crop:  # as in PoolFormer
        sides = [int(side / share) for side in np.ravel(resize)]
        resize = sides[0] if len(set(sides)) == 1 else sides
    elif share and isinstance(resize, int):
        crops = resize < _CONVNEXT_STOPS_CROPPING
        resize, crop = (int(resize / share), resize) if crops else ((resize, resize), None)
    return Preprocess(
        scale=config["rescale_factor"] if config.get("do_rescale") else 1.0,
        mean=config["image_mean"] if config.get("do_normalize") else None,
        std=config["image_std"] if config.get("do_normalize") else None,
        bgr=bool(config.get("do_flip_channel_order")),
        resize=resize,
        crop=crop,
        interpolation=Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower(),
    )


def _imitating(processor: Any) -> tuple[Preprocess, str]:
    """Some processors have steps that their configuration does not show, so it is checked against their pixels."""
    y, x = np.indices((300, 400))
    smooth = np.stack([x * 255 / 400, y * 255 / 300, (x + y) / 6], axis=-1).astype(np.uint8)
    pictures = np.stack([0 * smooth, 0 * smooth + 255, smooth])
    own = np.stack([processor(Image.fromarray(x))["pixel_values"][0] for x in pictures]).transpose(0, 2, 3, 1)

    def miss(preprocess: Preprocess, rows: slice) -> float:
        ours = preprocess.normalised(np.asarray(framed(pictures[rows], preprocess.framing), np.float32))
        return abs(ours - own[rows]).mean() / np.ptp(own) if ours.shape[1:] == own.shape[1:] else np.inf

    stated = _as_preprocess(processor.to_dict())
    if miss(stated, slice(2)) > 1e-4:  # black and white show any arithmetic
        black, white = own[:2].mean(axis=(1, 2), dtype=float).round(6)
        stated = replace(stated, scale=1 / 255, mean=black / (black - white), std=1 / (white - black))
    options = [stated]
    if isinstance(stated.resize, int):  # as LeViT's enlarges it
        options.append(replace(stated, resize=int(256 / 224 * stated.resize)))
    best = min(options, key=lambda each: miss(each, slice(2, 3)) * (1 if each is stated else 2))
    is_same = miss(best, slice(2, 3)) < 0.75 / min(own.shape[1:3])  # its crop may lie a pixel from ours
    return best, "" if is_same else f"The model's processor gives other pixels than {best}."
