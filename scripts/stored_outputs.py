"""The reference run's outputs, put into the project's notebooks so that they can be read without running."""

import base64
import io
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from PIL import Image

_NOTE = (
    "*The outputs below are those of the reference run, with the `paper` preset. Run All replaces them with a "
    "small run of your own.*"
)
_COLOURS = 128


def with_outputs(notebook: Path, executed: Path) -> NotebookNode:
    """Progress and warnings are left out: they tell of the machine, and not of the results."""
    merged, ran = (nbformat.read(path, as_version=4) for path in (notebook, executed))
    done = [c for c in ran.cells if c.cell_type == "code" and "injected-parameters" not in c.metadata.tags]
    cells = [cell for cell in merged.cells if cell.cell_type == "code"]
    for number, (cell, source) in enumerate(zip(cells, done, strict=True), start=1):
        cell.execution_count = number
        cell.outputs = [_small(each, number) for each in source.outputs if each.get("name") != "stderr"]
    cells[0].outputs = [nbformat.v4.new_output("display_data", {"text/markdown": _NOTE})]
    return merged


def _small(output: NotebookNode, number: int) -> NotebookNode:
    if "execution_count" in output:
        output.execution_count = number
    if png := output.get("data", {}).get("image/png"):
        picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
        # Not scaled down: blurred edges take more bytes than the pixels saved.
        picture = picture.quantize(_COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
        picture.save(buffer := io.BytesIO(), "PNG", optimize=True)
        output.data["image/png"] = base64.b64encode(buffer.getvalue()).decode()
    return output
