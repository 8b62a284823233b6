"""The explorer's controls and small pieces of HTML. Whatever is given as text is escaped here."""

import traceback
from collections.abc import Callable
from html import escape

import ipywidgets as widgets
import numpy as np
from PIL import Image

from neuroprofile.display import INK, RED, inline, thumbnail


def heading(text: str) -> str:
    style = "font-weight:bold;margin:6px 0 4px"
    return f'<div role="heading" aria-level="3" style="{style}">{escape(text)}</div>'


def lines(*texts: str) -> str:
    return "".join(f"<div>{escape(text)}</div>" for text in texts)


def facts(pairs: dict[str, str]) -> str:
    head = '<th scope="row" style="text-align:left;vertical-align:top;padding-right:8px;white-space:nowrap">'
    rows = "".join(f"<tr>{head}{escape(name)}</th><td>{escape(x)}</td></tr>" for name, x in pairs.items())
    return f"<table>{rows}</table>"


def picture(image: np.ndarray, value_range: tuple[float, float], side: int, alt: str) -> str:
    """An image (height, width, channels), fitted into a square of `side` pixels."""
    source = inline(Image.fromarray(thumbnail(image, value_range, 2 * side)).save, "png", compress_level=1)
    style = f"display:block;width:{side}px;height:{side}px;object-fit:contain;image-rendering:pixelated"
    return f'<img alt="{escape(alt)}" src="{source}" style="{style}">'


def side_by_side(parts: list[str], least_width: int) -> str:
    """As many equal columns as fit."""
    cells = "".join(f"<div>{part}</div>" for part in parts)
    columns = f"repeat(auto-fill,minmax({least_width}px,1fr))"
    return f'<div style="display:grid;grid-template-columns:{columns};gap:10px">{cells}</div>'


def card(*parts: str) -> str:
    """On white in any JupyterLab theme, since the project's colours are chosen for that."""
    style = f"background:white;color:{INK};line-height:1.45;padding:2px 6px;overflow-wrap:anywhere"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


class Updates:
    """Runs the panels' callbacks. An exception in one appears in `alert`, where Jupyter would only log it."""

    def __init__(self) -> None:
        self.alert = widgets.HTML()
        self._running = False

    def on_change(self, callback: Callable[[], None], *controls: widgets.ValueWidget) -> None:
        for control in controls:
            control.observe(lambda _: self.run(callback), "value")

    def run(self, callback: Callable[[], None]) -> None:
        # A callback that sets other controls redraws once itself, not once for each of them.
        if self._running:
            return
        self._running = True
        try:
            callback()
            self.alert.value = ""
        except Exception as error:
            self.alert.value = card(
                f'<div role="alert" style="border:2px solid {RED};padding:6px">',
                lines("The last update failed, so what is shown may be out of date.", repr(error)),
                f"<details><summary>Traceback</summary><pre>{escape(traceback.format_exc())}</pre></details></div>",
            )
        finally:
            self._running = False


class Dial(widgets.HBox):
    """A slider beside a number box. The box carries the label, since a screen reader finds none on a slider.

    It also holds the value: a slider would round what is typed to its own steps.
    """

    def __init__(self, label: str, value: float, low: float, high: float, step: float) -> None:
        limits = {"min": low, "max": high, "step": step}
        self.slider = widgets.FloatSlider(**limits, readout=False, tooltip=label, layout={"flex": "1 1 0"})
        self.box = widgets.BoundedFloatText(value, **limits, **labelled(label, "170px"))
        self._follow_box()
        self.box.observe(self._follow_box, "value")
        self.slider.observe(self._follow_slider, "value")
        super().__init__([self.box, self.slider])

    def _nearest_step(self) -> float:
        low, step = self.slider.min, self.slider.step
        return round(min(low + step * round((self.box.value - low) / step), self.slider.max), 9)

    def _follow_box(self, _: object = None) -> None:
        self.slider.value = self._nearest_step()

    def _follow_slider(self, _: object) -> None:
        value = round(self.slider.value, 9)  # a dragged slider reports values such as 71.00000000000003
        if value != self._nearest_step():
            self.box.value = value


def labelled(label: str, width: str = "auto") -> dict[str, object]:
    """Options that line a control's label up with the others."""
    return {"description": label, "style": {"description_width": "85px"}, "layout": {"width": width}}


def columns(*parts: widgets.Widget) -> widgets.Box:
    """Side by side where there is room, else one above the other."""
    cells = [widgets.VBox([part], layout={"flex": "1 1 340px", "min_width": "0"}) for part in parts]
    return widgets.Box(cells, layout={"flex_flow": "row wrap", "grid_gap": "0 12px"})
