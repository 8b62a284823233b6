"""The types of what an audit takes. The frameworks are optional, so their objects are described by what they do."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile.models.classifier import Classifier
from neuroprofile.storage.files import PathLike

# A callable is a keras.Model or a torch.nn.Module.
Model = Classifier | PathLike | Callable[..., object]
# An iterable is a data set object of PyTorch, TensorFlow or Hugging Face, or a list of single inputs.
Inputs = PathLike | ArrayLike | pd.DataFrame | pd.Series | BinaryIO | Iterable[object]
LabelledInputs = PathLike | tuple[ArrayLike, ArrayLike] | pd.DataFrame | Iterable[object]
