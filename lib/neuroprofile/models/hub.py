"""timm and transformers classifiers, from the Hugging Face Hub or from a folder in its form."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

from neuroprofile.data.pictures import framed
from neuroprofile.files import read_json
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.models.torch import TorchModel

Loaded = tuple[Any, Preprocess, list[str] | None]
_CONVNEXT_STOPS_CROPPING = 384  # pixels


class HubModel(TorchModel):
    """`place` is OWNER/NAME or a folder."""

    def __init__(self, place: str, *, trust: bool) -> None:
        try:
            config = read_json(_file(place, "config.json"))
            load = _from_timm if "architecture" in config else _from_transformers
            module, self.preprocess, names = load(place, trust)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # three libraries and an HTTP client
            raise ValueError(f"hf:{place} cannot be loaded: {' '.join(str(error).split())[:400]}") from error
        super().__init__(module, trust=trust)
        counts = Counter(names)  # ImageNet has two cranes
        self.class_names = names and [f"{n} ({k})" if counts[n] > 1 else n for k, n in enumerate(names)]


def _file(place: str, name: str) -> Path:
    return Path(Path(place, name) if Path(place).is_dir() else hf_hub_download(place, name)).resolve(True)


def _from_timm(place: str, trust: bool) -> Loaded:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    if not trust:
        _file(place, "model.safetensors")  # or timm would unpickle another file
    model = timm.create_model(f"{'local-dir' if Path(place).is_dir() else 'hf-hub'}:{place}", pretrained=True)
    if not model.num_classes:
        raise ValueError("it gives features, and has no classifier. Train a head on it.")
    config = resolve_model_data_config(model)
    size = config["input_size"][1:]
    larger = [int(side / config["crop_pct"]) for side in size]
    if config["crop_mode"] == "border":
        raise ValueError("it pads its pictures, which Preprocess cannot do. Pad them, and pass the module.")
    if config["crop_mode"] != "squash" and size[0] != size[1]:
        warnings.warn(f"timm would keep a picture's proportions, but we resize it to {larger}.", stacklevel=2)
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
    return model, preprocess, names if isinstance(names, list) else None


def _from_transformers(place: str, trust: bool) -> Loaded:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model, loading = AutoModelForImageClassification.from_pretrained(
        place, trust_remote_code=trust, use_safetensors=None if trust else True, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"it has no weights for {missing[0]}, which would be random. Name a trained model.")
    processor = AutoImageProcessor.from_pretrained(place, trust_remote_code=trust)
    preprocess = _as_preprocess(processor.to_dict())
    _compare(preprocess, processor)
    return model, preprocess, [model.config.id2label[k] for k in range(model.config.num_labels)]


def _as_preprocess(config: dict[str, Any]) -> Preprocess:
    def size(given: dict[str, int]) -> Any:
        return given.get("shortest_edge") or (given["height"], given["width"])

    resize = size(config["size"]) if config.get("do_resize") else None
    crop = size(config["crop_size"]) if config.get("do_center_crop") else None
    if (share := config.get("crop_pct")) and resize and crop:  # as in PoolFormer
        sides = [int(side / share) for side in np.ravel(resize)]
        resize = sides[0] if len(set(sides)) == 1 else sides
    elif share and resize:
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


def _compare(preprocess: Preprocess, processor: Any) -> None:
    """Some processors have steps that their configuration does not show. A smooth picture forgives a pixel's shift."""
    y, x = np.indices((300, 400))
    picture = np.stack([x * 255 / 400, y * 255 / 300, (x + y) / 6], axis=-1).astype(np.uint8)
    own = np.moveaxis(np.asarray(processor(Image.fromarray(picture))["pixel_values"][0]), 0, -1)
    ours = preprocess.normalised(np.asarray(framed(picture[None], preprocess.framing), np.float32))[0]
    if ours.shape != own.shape or abs(ours - own).mean() > 0.02 * np.ptp(own):
        warnings.warn(f"The model's processor differs from {preprocess}. Pass your own.", stacklevel=2)
