"""How things are shown to people: colours, numbers and lists in words, thumbnails, summaries and progress bars.

It imports no plotting library, so that scoring can use it.
"""

import io
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Iterable
from decimal import ROUND_DOWN, Context
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from PIL import Image
from tqdm import tqdm

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PINK = "#CC79A7"
SKY = "#56B4E9"

# Greys for text, for secondary marks and for guide lines.
INK = "#222222"
GREY = "#777777"
FAINT = "#bbbbbb"

# The colour and the line style of each of the study's sets of images, in every figure.
SET_STYLES = {
    "train": (GREY, "-"),
    "test": (BLUE, "--"),
    "noise": (INK, ":"),
    "rotation": (RED, "-"),
    "rotation_bounded": (ORANGE, "-."),
}

FLOAT_FORMAT = ".3g"  # three significant digits, for a column that has no format of its own
AXIS_QUANTILES = [0.0005, 0.9995]  # a histogram's axis leaves out the most extreme value in a thousand
AXIS_MARGIN = 1.15  # the factor by which a logarithmic axis reaches beyond those quantiles; chosen by eye

# XML cannot hold these, and a terminal would obey some of them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` with each control character replaced by Unicode's replacement character."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def short(label: object, most: int = 24) -> str:
    """A label on one line, cut to at most `most` characters with an ellipsis."""
    text = " ".join(str(label).split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def listed(items: Iterable[object], most: int = 6) -> str:
    """Items as in a sentence: "a, b and c". Beyond `most` of them, the list ends like "e and 4 more"."""
    words = [str(item) for item in items]
    if len(words) > most:
        n_shown = most - 1
        words = [*words[:n_shown], f"{len(words) - n_shown} more"]
    if len(words) > 1:
        return f"{', '.join(words[:-1])} and {words[-1]}"
    return "".join(words) or "none"


def counted(n: int, noun: str) -> str:
    """A count with its noun: "1 image" or "2,000 images"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def percent(share: float, digits: int = 0) -> str:
    """A share between 0 and 1 as a percentage, in words that still fit a sentence if it is missing."""
    return "an unknown share" if pd.isna(share) else f"{share:.{digits}%}"


def threshold_text(threshold: float, score: str = "risk") -> str:
    """A threshold on the risk or the confidence, to three digits, and rounded so as to accept no more."""
    three_digits = Context(prec=3, rounding=ROUND_DOWN)
    if score == "risk":
        return f"≤ {three_digits.create_decimal(str(threshold)):g}"
    # Its distance from 1 is what gets three digits, or they might all be nines.
    return f"≥ {1 - three_digits.create_decimal(str(1 - threshold)):f}"


def span(values: ArrayLike, spec: str) -> str:
    """The range of some numbers as "low to high", each in the format `spec`. Missing values are ignored."""
    known = pd.Series(values, dtype=float).dropna()
    if known.empty:
        return "not measurable"
    low = format(known.min(), spec)
    high = format(known.max(), spec)
    return low if low == high else f"{low} to {high}"


def as_text(table: pd.DataFrame, formats: dict[str, str] | str = FLOAT_FORMAT) -> pd.DataFrame:
    """A table with every cell as text.

    `formats` maps some columns to the format spec of their numbers, or is one spec for all floats.
    """
    float_spec = formats if isinstance(formats, str) else FLOAT_FORMAT
    column_specs = {} if isinstance(formats, str) else formats

    def cell_text(value: Any, column: str) -> str:
        """One cell as text. A missing value is a dash."""
        if isinstance(value, str):
            return value
        if pd.isna(value):
            return "-"
        if isinstance(value, bool):
            return "yes" if value else "no"
        default_spec = "," if isinstance(value, int) else float_spec
        return format(value, column_specs.get(column, default_spec))

    columns = {}
    for name in table:
        columns[str(name)] = [cell_text(value, name) for value in table[name].astype(object)]
    return pd.DataFrame(columns)


class Summarised(ABC):
    """A base class whose objects show a few facts about themselves, in a terminal and in a notebook."""

    @abstractmethod
    def _summary(self) -> dict[str, str]:
        """The name and the text of each fact, in the order in which to show them."""

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}: {value}" for name, value in self._summary().items())
        return f"<{type(self).__name__} {facts}>"

    def _repr_html_(self) -> str:
        caption = f"<caption><b>{type(self).__name__}</b></caption>"
        rows = ""
        for name, value in self._summary().items():
            rows += f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(value)}</td></tr>'
        # These classes keep Jupyter from reading dollar signs in a user's text as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{rows}</table>'


def progress(description: str | None, total: int, unit: str = "images") -> tqdm:
    """A progress bar on standard error. It is silent without a description, or where TQDM_DISABLE is set."""
    # Passing disable=False would override that variable.
    silence = {} if description else {"disable": True}
    return tqdm(desc=description, total=total, unit=f" {unit}", mininterval=1, **silence)


def log_edges(values: pd.Series, bins: int = 36) -> np.ndarray:
    """The edges (bins + 1,) of a histogram on a logarithmic axis, which leave out the most extreme values."""
    positive = values[(values > 0) & np.isfinite(values)]
    low, high = positive.quantile(AXIS_QUANTILES) if len(positive) else (1, 10)
    return np.geomspace(low / AXIS_MARGIN, high * AXIS_MARGIN, bins + 1)


def for_display(image: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """An image (height, width, channels) with values in `value_range`, as RGB from 0 to 1.

    A fourth channel is dropped as alpha. Any other number of channels than three or four is averaged to grey.
    """
    low, high = value_range
    scaled = np.clip((np.asarray(image, float) - low) / (high - low), 0, 1)
    if scaled.shape[2] in (3, 4):
        return scaled[..., :3]
    return scaled.mean(axis=2, keepdims=True).repeat(3, axis=2)


def thumbnail(image: np.ndarray, value_range: tuple[float, float], side: int = 192) -> np.ndarray:
    """An image (height, width, channels) as RGB bytes, shrunk to fit a square of `side` pixels."""
    rgb = np.rint(255 * for_display(image, value_range)).astype(np.uint8)
    picture = Image.fromarray(rgb)
    picture.thumbnail((side, side))
    return np.asarray(picture)


def inline(save: Callable[..., object], kind: str, **options: Any) -> str:
    """A picture as a data URL, for a page that needs no other file.

    Args:
        save: a Pillow image's `save`, or a matplotlib figure's `savefig`.
        kind: the file format, such as "png" or "svg".
        options: passed on to `save`.
    """
    buffer = io.BytesIO()
    save(buffer, format=kind, **options)
    subtype = "svg+xml" if kind == "svg" else kind
    return f"data:image/{subtype};base64,{b64encode(buffer.getvalue()).decode()}"
