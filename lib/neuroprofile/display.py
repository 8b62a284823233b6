"""How things are shown to people: numbers in words, colours, pictures, summaries and progress bars."""

import io
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from tqdm import tqdm

# Okabe and Ito's palette, for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, FAINT = "#222222", "#777777", "#bbbbbb"
SET_STYLES = {
    "train": (GREY, "-"),
    "test": (BLUE, "--"),
    "noise": (INK, ":"),
    "rotation": (RED, "-"),
    "rotation_bounded": (ORANGE, "-."),
}

# XML cannot hold these, and a terminal would obey some of them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def as_text(table: pd.DataFrame, formats: dict[str, str] | str = ".3g") -> pd.DataFrame:
    """Every cell as text. `formats` gives a format spec for each column, or one for all that hold floats."""

    def cell(value: Any, column: str) -> str:
        if isinstance(value, str):
            return value
        if pd.isna(value):
            return "-"
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(formats, dict) and column in formats:
            return format(value, formats[column])
        usual = formats if isinstance(formats, str) else ".3g"
        return format(value, "," if isinstance(value, int) else usual)

    return pd.DataFrame({str(name): [cell(v, name) for v in table[name].astype(object)] for name in table})


def listed(items: Any, most: int = 6) -> str:
    """Items as in a sentence: "a, b and c"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) or "none"


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def percent(share: float, digits: int = 0) -> str:
    return "an unknown share" if pd.isna(share) else f"{share:.{digits}%}"


def span(values: Any, spec: str) -> str:
    """The range of some numbers, as "low to high"."""
    known = pd.Series(values, dtype=float).dropna()
    if known.empty:
        return "not measurable"
    low, high = format(known.min(), spec), format(known.max(), spec)
    return low if low == high else f"{low} to {high}"


class Summarised(ABC):
    """Shows a few facts about itself, in a terminal and in a notebook."""

    @abstractmethod
    def _summary(self) -> dict[str, str]: ...

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}: {value}" for name, value in self._summary().items())
        return f"<{type(self).__name__} {facts}>"

    def _repr_html_(self) -> str:
        row = '<tr><th>{}</th><td style="text-align:left">{}</td></tr>'
        rows = "".join(row.format(*map(escape, pair)) for pair in self._summary().items())
        title = f"<caption><b>{type(self).__name__}</b></caption>"
        return f'<table class="tex2jax_ignore mathjax_ignore">{title}{rows}</table>'


def progress(description: str | None, total: int, unit: str = "images") -> tqdm:
    """A bar on standard error. It is silent without a description, or where TQDM_DISABLE is set."""
    silent = {} if description else {"disable": True}
    return tqdm(desc=description, total=total, unit=f" {unit}", mininterval=1, **silent)


def short(label: object, most: int = 24) -> str:
    text = " ".join(str(label).split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def log_edges(values: pd.Series, bins: int = 36) -> np.ndarray:
    """The edges of a histogram on a logarithmic axis, which leave out the most extreme values."""
    positive = values[(values > 0) & np.isfinite(values)]
    low, high = positive.quantile([0.0005, 0.9995]) if len(positive) else (1, 10)
    return np.geomspace(low / 1.15, high * 1.15, bins + 1)


def for_display(image: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """An image (height, width, channels) as RGB in 0..1. Other than three or four channels are averaged."""
    scaled = np.clip((np.asarray(image, float) - value_range[0]) / (value_range[1] - value_range[0]), 0, 1)
    return scaled[..., :3] if scaled.shape[2] in (3, 4) else scaled.mean(axis=2, keepdims=True).repeat(3, 2)


def thumbnail(image: np.ndarray, value_range: tuple[float, float], side: int = 192) -> np.ndarray:
    """RGB bytes, shrunk to fit a square of `side` pixels."""
    picture = Image.fromarray(np.rint(255 * for_display(image, value_range)).astype(np.uint8))
    picture.thumbnail((side, side))
    return np.asarray(picture)


def inline(save: Callable[..., object], kind: str, **options: Any) -> str:
    """A picture as an address that holds its bytes. `save` is Pillow's, or matplotlib's `savefig`."""
    save(buffer := io.BytesIO(), format=kind, **options)
    return f"data:image/{kind.replace('svg', 'svg+xml')};base64,{b64encode(buffer.getvalue()).decode()}"
