"""A model that a function in the user's Python file returns."""

import sys
import traceback
import types
import uuid
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any


def built_by(path: Path, function: str, *, trust: bool) -> Any:
    """The code runs in the file's folder and can import from there, since notebooks have a directory of their own."""
    if not path.is_file():
        raise ValueError(f"The model file {path} does not exist.")
    if not trust:
        raise ValueError(
            f"Opening {path}:{function} runs the code in that file. If you trust its source, pass --trust-model "
            "(in Python, trust=True)."
        )
    file = path.absolute()
    module = types.ModuleType(f"neuroprofile_model_{uuid.uuid4().hex}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    sys.path.insert(0, str(file.parent))
    try:
        # Standard output may be a table on its way to a file.
        with chdir(file.parent), redirect_stdout(sys.stderr):
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
            if callable(found := getattr(module, function, None)):
                return found()
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(file)
        ]
        place = f" at line {lines[-1]}" if lines else ""
        raise ValueError(f"{path}:{function} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(file.parent))
    raise ValueError(f"{path} has no function named {function!r}. Name one that returns the model.")
