"""Images in files of arrays: IDX (the format of MNIST), .npy and .npz."""

from pathlib import Path

from neuroprofile.data.array_files import read_arrays
from neuroprofile.data.input_set import InputSet
from neuroprofile.images.reading import arrays
from neuroprofile.images.reading.options import ReadOptions


def load_array_file(path: Path, options: ReadOptions) -> InputSet:
    """The images in an IDX, .npy or .npz file, with the labels from that file or from the one beside it."""
    images, labels = read_arrays(path, options.lazy)
    return arrays.image_set(images, labels, path, options)
