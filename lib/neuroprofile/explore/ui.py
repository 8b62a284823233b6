"""The explorer's controls, and the small pieces of HTML that its panels are made of.

The functions that take text escape it. `side_by_side` and `card` take HTML that the other functions made.
"""

import traceback
from collections.abc import Callable
from html import escape

import ipywidgets as widgets
import numpy as np
from PIL import Image

from neuroprofile.display import RED, inline, thumbnail

_SLIDER_DECIMALS = 9  # a dragged slider reports values such as 71.00000000000003


def heading(text: str) -> str:
    """A bold line, which a screen reader announces as a heading."""
    return (
        f'<div role="heading" aria-level="3" style="font-weight:bold;margin:6px 0 4px">{escape(text)}</div>'
    )


def lines(*texts: str) -> str:
    """Each text on a line of its own."""
    return "".join(f"<div>{escape(text)}</div>" for text in texts)


def facts(values: dict[str, str]) -> str:
    """A table with a row for each name and its value."""
    style = "text-align:left;vertical-align:top;padding-right:8px;white-space:nowrap"
    rows = [
        f'<tr><th scope="row" style="{style}">{escape(name)}</th><td>{escape(value)}</td></tr>'
        for name, value in values.items()
    ]
    return f"<table>{''.join(rows)}</table>"


def picture(image: np.ndarray, value_range: tuple[float, float], side: int, alt: str) -> str:
    """An image (height, width, channels), fitted into a square of `side` pixels.

    `value_range` has the pixel values to show as black and as white, and `alt` is the text for a screen reader.
    """
    pixels = thumbnail(image, value_range, 2 * side)  # twice the size, for high-resolution screens
    url = inline(Image.fromarray(pixels).save, "png", compress_level=1)
    style = f"display:block;width:{side}px;height:{side}px;object-fit:contain;image-rendering:pixelated"
    return f'<img alt="{escape(alt)}" src="{url}" style="{style}">'


def side_by_side(parts: list[str], min_width: int) -> str:
    """A grid with as many equal columns of at least `min_width` pixels as fit."""
    cells = "".join(f"<div>{part}</div>" for part in parts)
    template = f"repeat(auto-fill,minmax({min_width}px,1fr))"
    return f'<div style="display:grid;grid-template-columns:{template};gap:10px">{cells}</div>'


def card(*parts: str) -> str:
    """A box of text, in the colours of JupyterLab's theme.

    Its classes keep MathJax from reading a class name such as `$a_$` as a formula.
    """
    style = "line-height:1.45;padding:2px 6px;overflow-wrap:anywhere"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def labelled(label: str, width: str = "auto") -> dict[str, object]:
    """Keyword arguments that give a control its label, lined up with the labels of the other controls."""
    return {"description": label, "style": {"description_width": "85px"}, "layout": {"width": width}}


def columns(*parts: widgets.Widget) -> widgets.Box:
    """Widgets that stand side by side where there is room, and otherwise one above the other."""
    cells = [widgets.VBox([part], layout={"flex": "1 1 340px", "min_width": "0"}) for part in parts]
    return widgets.Box(cells, layout={"flex_flow": "row wrap", "grid_gap": "0 12px"})


class Updates:
    """Runs the panels' callbacks. Jupyter would only log an exception in one, so it is shown in the widget `alert`."""

    def __init__(self) -> None:
        self.alert = widgets.HTML()
        self._is_running = False

    def on_change(self, callback: Callable[[], None], *controls: widgets.ValueWidget) -> None:
        """Run `callback` whenever the value of one of the controls changes."""
        for control in controls:
            control.observe(lambda _: self.run(callback), "value")

    def run(self, callback: Callable[[], None]) -> None:
        """Run `callback`, unless another is running.

        A callback can therefore set several controls without triggering theirs, and must then redraw by itself.
        """
        if self._is_running:
            return
        self._is_running = True
        try:
            callback()
            self.alert.value = ""
        except Exception as error:
            message = lines("The last update failed, so what is shown may be out of date.", repr(error))
            details = (
                f"<details><summary>Traceback</summary><pre>{escape(traceback.format_exc())}</pre></details>"
            )
            self.alert.value = card(
                f'<div role="alert" style="border:2px solid {RED};padding:6px">{message}{details}</div>'
            )
        finally:
            self._is_running = False


class NumberSlider(widgets.HBox):
    """A number box and a slider, each of which follows the other.

    Read the value from `box`, because the slider rounds a typed number to its own steps. The box also carries the
    label, because a screen reader finds none on a slider.
    """

    def __init__(self, label: str, *, value: float, low: float, high: float, step: float) -> None:
        limits = {"min": low, "max": high, "step": step}
        self.slider = widgets.FloatSlider(**limits, readout=False, tooltip=label, layout={"flex": "1 1 0"})
        self.box = widgets.BoundedFloatText(value, **limits, **labelled(label, "170px"))
        self._follow_box()
        self.box.observe(self._follow_box, "value")
        self.slider.observe(self._follow_slider, "value")
        super().__init__([self.box, self.slider])

    def _nearest_step(self) -> float:
        """The position of the slider that is closest to the number in the box."""
        slider = self.slider
        n_steps = round((self.box.value - slider.min) / slider.step)
        position = min(slider.min + slider.step * n_steps, slider.max)
        return round(position, _SLIDER_DECIMALS)

    def _follow_box(self, _event: object = None) -> None:
        self.slider.value = self._nearest_step()

    def _follow_slider(self, _event: object) -> None:
        position = round(self.slider.value, _SLIDER_DECIMALS)
        # A slider that only followed the box must not overwrite the typed number with its rounded one.
        if position != self._nearest_step():
            self.box.value = position
