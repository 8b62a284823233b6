"""The preprocessing of timm and transformers models, expressed as a `Preprocess`.

Their own processors resize and normalise in one call, so a transformation under test could not come in between.
`models.hub` finds the two public functions by name. Each returns a `Preprocess`, and the reason why it does not
match the model's own preprocessing, or "" if it does.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from neuroprofile.images.framing import framed
from neuroprofile.images.preprocess import Preprocess

CONVNEXT_STOPS_CROPPING = 384  # pixels; from this size on, ConvNextImageProcessor only resizes
LEVIT_ENLARGEMENT = 256 / 224  # LevitImageProcessor resizes to this multiple of the size that it states
MAX_NORMALISATION_ERROR = 1e-4  # as a share of the range of values; it allows for rounding in float32
MAX_SHIFT = 0.75  # pixels; chosen by trial, so that a crop that is rounded the other way passes


def from_timm(config: dict[str, Any]) -> tuple[Preprocess, str]:
    """`config` comes from `timm.data.resolve_model_data_config`."""
    height, width = config["input_size"][1:]
    enlarged = [int(side / config["crop_pct"]) for side in (height, width)]
    squashes = config["crop_mode"] == "squash"
    preprocess = Preprocess(
        scale=1 / 255,
        mean=config["mean"],
        std=config["std"],
        resize=enlarged if squashes or height != width else enlarged[0],
        crop=(height, width),
        interpolation=config["interpolation"],
    )
    if squashes or (config["crop_mode"] != "border" and height == width):
        return preprocess, ""
    return (
        preprocess,
        "timm pads this model's images or fits them to a non-square shape, which Preprocess cannot do.",
    )


def from_transformers(processor: Any) -> tuple[Preprocess, str]:
    """Some processors have steps that their configuration does not show, so their pixels are compared with ours.

    A black and a white picture reveal the normalisation. A smooth ramp reveals the resizing and the crop.
    """
    y, x = np.indices((300, 400))
    ramp = np.stack([x * 255 / 400, y * 255 / 300, (x + y) / 6], axis=-1).astype(np.uint8)
    pictures = np.stack([np.zeros_like(ramp), np.full_like(ramp, 255), ramp])
    processed = [processor(Image.fromarray(picture))["pixel_values"][0] for picture in pictures]
    expected = np.stack(processed).transpose(0, 2, 3, 1)
    plain_rows = slice(2)
    ramp_row = slice(2, 3)

    def error(preprocess: Preprocess, rows: slice) -> float:
        """The mean absolute difference on some of the pictures, as a share of the range of values."""
        ours = preprocess.normalised(np.asarray(framed(pictures[rows], preprocess.framing), np.float32))
        if ours.shape[1:] != expected.shape[1:]:
            return np.inf
        return abs(ours - expected[rows]).mean() / np.ptp(expected)

    preprocess = as_configured(processor.to_dict())
    if error(preprocess, plain_rows) > MAX_NORMALISATION_ERROR:
        black, white = expected[plain_rows].mean(axis=(1, 2), dtype=float).round(6)
        preprocess = replace(preprocess, scale=1 / 255, mean=black / (black - white), std=1 / (white - black))
    if isinstance(preprocess.resize, int):
        enlarged = replace(preprocess, resize=int(LEVIT_ENLARGEMENT * preprocess.resize))
        # The configured size stays unless the other is clearly better.
        if 2 * error(enlarged, ramp_row) < error(preprocess, ramp_row):
            preprocess = enlarged
    if error(preprocess, ramp_row) < MAX_SHIFT / min(expected.shape[1:3]):
        return preprocess, ""
    return preprocess, f"The model's image processor gives different pixel values from {preprocess}."


def as_configured(config: dict[str, Any]) -> Preprocess:
    """What the configuration of a transformers image processor says that it does."""
    resize = _size(config["size"]) if config.get("do_resize") else None
    crop = _size(config["crop_size"]) if config.get("do_center_crop") else None
    crop_share = config.get("crop_pct")
    if crop_share and resize and crop:  # as in PoolFormer
        sides = [int(side / crop_share) for side in np.ravel(resize)]
        resize = sides[0] if len(set(sides)) == 1 else sides
    elif crop_share and isinstance(resize, int):  # as in ConvNeXt
        if resize < CONVNEXT_STOPS_CROPPING:
            crop = resize
            resize = int(resize / crop_share)
        else:
            resize = (resize, resize)
    return Preprocess(
        scale=config["rescale_factor"] if config.get("do_rescale") else 1.0,
        mean=config["image_mean"] if config.get("do_normalize") else None,
        std=config["image_std"] if config.get("do_normalize") else None,
        bgr=bool(config.get("do_flip_channel_order")),
        resize=resize,
        crop=crop,
        interpolation=Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower(),
    )


def _size(given: dict[str, int]) -> Any:
    return given.get("shortest_edge") or (given["height"], given["width"])
