"""The types of what an audit takes. The frameworks are optional, so their objects are described by what they do."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import pandas as pd
from numpy.typing import ArrayLike

from neuroprofile.models.classifier import Classifier
from neuroprofile.storage.files import PathLike
from neuroprofile.trace import Trace, Traceable

# A callable is a keras.Model, a torch.nn.Module or a pipeline of transformers. A pair is a model and its tokenizer.
Model = Classifier | Traceable | PathLike | Callable[..., object] | tuple[object, object]
# An iterable is a data set object of PyTorch, TensorFlow or Hugging Face, or a list of single inputs.
Inputs = PathLike | ArrayLike | pd.DataFrame | pd.Series | Trace | BinaryIO | Iterable[object]
LabelledInputs = PathLike | tuple[ArrayLike | Trace, ArrayLike] | pd.DataFrame | Iterable[object]
