"""What the templates of both pages can use."""

from collections.abc import Callable, Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from numpy import log
from pandas import notna

from neuroprofile import wording


def new_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("neuroprofile.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "as": format,
        "counted": wording.counted,
        "listed": wording.listed,
        "percent": wording.percent,
        "span": wording.span,
        "rows": lambda table: table.to_dict("records"),
        "headed": lambda table: table.rename(columns=lambda name: name.replace("_", " ")),
        "log": log,
    }
    environment.tests["known"] = notna
    environment.globals["listing"] = _listing
    return environment


def _listing(items: Iterable[Any], caller: Callable[[Any], str], most: int = 6) -> Markup:
    """The body of a `call` block for each item, as in "a, b and c"."""
    return Markup(wording.listed((caller(item).strip() for item in items), most))
