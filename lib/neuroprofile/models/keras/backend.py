"""TensorFlow and Keras, imported with the settings that they only read at import."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")


@contextmanager
def _without_start_up_notices() -> Iterator[None]:
    """TensorFlow writes these from C++ before it reads its log level. Exceptions still get through."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


with _without_start_up_notices():
    import keras
    import tensorflow as tf

if keras.backend.backend() != "tensorflow":
    raise ValueError(
        f"Keras is set to its {keras.backend.backend()} backend. Set KERAS_BACKEND=tensorflow, or give your "
        "model a trace method that returns a neuroprofile.Trace."
    )

__all__ = ["keras", "tf"]
