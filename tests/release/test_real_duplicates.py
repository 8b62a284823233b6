"""Duplicates in public sets of pictures. docs/duplicates.md has the figures."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroprofile import load_images
from neuroprofile.data.dataset import Split
from neuroprofile.images.duplicates import find_duplicates

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from _real import PACS, PHOTOGRAPHS, SMALL_PHOTOGRAPHS, place

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif("NEUROPROFILE_REAL" not in os.environ, reason="NEUROPROFILE_REAL is not set."),
]
# Each copy, with its match. These pairs are model-labelled, from pictures of the two side by side.
TEXTURE_COPIES = {
    "bubbly/bubbly_0134.jpg": "bubbly/bubbly_0052.jpg",
    "chequered/chequered_0178.jpg": "chequered/chequered_0103.jpg",
    "cobwebbed/cobwebbed_0080.jpg": "cobwebbed/cobwebbed_0064.jpg",
    "crosshatched/crosshatched_0131.jpg": "crosshatched/crosshatched_0069.jpg",
    "crosshatched/crosshatched_0140.jpg": "crosshatched/crosshatched_0095.jpg",
}
PACS_COPIES = {
    "art_painting/horse/pic_089.jpg": "art_painting/horse/pic_066.jpg",
    "cartoon/elephant/pic_400.jpg": "cartoon/elephant/pic_253.jpg",
    "cartoon/house/pic_296.jpg": "cartoon/house/pic_107.jpg",
}


def pictures(paths, preprocess):
    images = load_images(pd.DataFrame({"file": paths}), preprocess=preprocess, lazy=True).images
    return Split(images, np.zeros(len(paths), int), np.arange(len(paths)))


@pytest.mark.parametrize(
    ("folder", "pattern", "copies"),
    [("DeepTexture/images", "*/*", TEXTURE_COPIES), (PACS, "*/*/*", PACS_COPIES)],
)
def test_only_real_copies_are_left_out(folder, pattern, copies):
    paths = sorted(place(folder).glob(pattern))
    names = np.array([path.relative_to(place(folder)).as_posix() for path in paths])
    pairs = find_duplicates(pictures(paths, SMALL_PHOTOGRAPHS)).pairs
    assert dict(zip(names[pairs.position], names[pairs.match_position], strict=True)) == copies


@pytest.mark.parametrize("preprocess", [PHOTOGRAPHS, SMALL_PHOTOGRAPHS], ids=["224", "112"])
@pytest.mark.parametrize(("scale", "quality"), [(1, 90), (1, 50), (0.75, 90), (0.5, 75)])
def test_resized_and_recompressed_photographs_are_found(preprocess, scale, quality, tmp_path):
    """The limits were chosen on other photographs: some of the training flowers, and some of PACS."""
    paths = sorted(place("flower_photos/dataset/val").glob("*/*.jpg"))[2::4]
    copies = [tmp_path / f"{number}.jpg" for number in range(len(paths))]
    for path, copy in zip(paths, copies, strict=True):
        with Image.open(path) as picture:
            size = [round(scale * side) for side in picture.size]
            picture.resize(size, Image.BICUBIC).save(copy, quality=quality)
    pairs = find_duplicates(pictures(copies, preprocess), pictures(paths, preprocess)).pairs
    print(f"{len(pairs)} of {len(paths)} found")
    assert pairs.match_position.equals(pairs.position)
    assert len(pairs) >= 0.8 * len(paths)
