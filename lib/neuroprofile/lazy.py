"""Public names that are imported on first use, so that a program pays only for what it uses."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from inspect import getsource
from typing import Any


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """The `__getattr__`, `__dir__` and `__all__` of a package (PEP 562).

    The package's `__init__.py` lists its public names once, as ordinary imports under `if TYPE_CHECKING:`.
    Editors and type checkers read those imports, and so does this function. Python does not run them.
    """
    module_of = _deferred_imports(getsource(sys.modules[package]))
    names = sorted(module_of)

    def get_attribute(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(module_of[name]), name)

    return get_attribute, names.copy, names


def _deferred_imports(source: str) -> dict[str, str]:
    """The module of each name that `source` imports inside its one top-level `if` statement."""
    (block,) = (statement for statement in ast.parse(source).body if isinstance(statement, ast.If))
    module_of = {}
    for statement in block.body:
        if isinstance(statement, ast.ImportFrom) and statement.module:
            for alias in statement.names:
                module_of[alias.name] = statement.module
    return module_of
