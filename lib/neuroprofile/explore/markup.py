"""Small pieces of HTML. Whatever is given as text is escaped here."""

from base64 import b64encode
from html import escape
from io import BytesIO

import numpy as np
from PIL import Image

from neuroprofile.plots.pictures import for_display
from neuroprofile.plots.theme import INK


def heading(text: str) -> str:
    return (
        f'<div role="heading" aria-level="3" style="font-weight:bold;margin:6px 0 4px">{escape(text)}</div>'
    )


def lines(*texts: str) -> str:
    return "".join(f"<div>{escape(text)}</div>" for text in texts)


def facts(pairs: dict[str, str]) -> str:
    rows = "".join(
        f'<tr><th scope="row" style="text-align:left;vertical-align:top;padding-right:8px;white-space:nowrap">'
        f"{escape(name)}</th><td>{escape(value)}</td></tr>"
        for name, value in pairs.items()
    )
    return f"<table>{rows}</table>"


def picture(image: np.ndarray, value_range: tuple[float, float], side: int, alt: str) -> str:
    """An image (height, width, channels), fitted into a square of `side` pixels."""
    shown = Image.fromarray((255 * for_display(image, value_range)).round().astype(np.uint8))
    shown.thumbnail((2 * side, 2 * side))  # more would slow every update and show nothing
    shown.save(encoded := BytesIO(), "PNG", compress_level=1)
    return (
        f'<img alt="{escape(alt)}" src="data:image/png;base64,{b64encode(encoded.getvalue()).decode()}" '
        f'style="display:block;width:{side}px;height:{side}px;object-fit:contain;image-rendering:pixelated">'
    )


def side_by_side(parts: list[str], least_width: int) -> str:
    """As many equal columns as fit."""
    cells = "".join(f"<div>{part}</div>" for part in parts)
    columns = f"repeat(auto-fill,minmax({least_width}px,1fr))"
    return f'<div style="display:grid;grid-template-columns:{columns};gap:10px">{cells}</div>'


def card(*parts: str) -> str:
    """On white in any JupyterLab theme, since the project's colours are chosen for that."""
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="background:white;color:{INK};line-height:1.45;'
        f'padding:2px 6px;overflow-wrap:anywhere">{"".join(parts)}</div>'
    )
