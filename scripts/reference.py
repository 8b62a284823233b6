"""`make reference`: publish a finished full-size run as the project's reference results."""

import base64
import io
import shutil
import sys
from pathlib import Path

import nbformat
import pandas as pd
from nbformat import NotebookNode
from PIL import Image

from neuroprofile.plots.templating import tidy
from neuroprofile.storage.bundled import ROOT, notebook_path
from neuroprofile.storage.files import write_json, write_text
from neuroprofile.storage.tables import read_table, write_table
from neuroprofile.study.article import Article
from neuroprofile.study.folder import Run
from neuroprofile.study.settings import PLACES, preset_settings
from neuroprofile.study.stages import PER_IMAGE_TABLES, STAGES

_NOTE = (
    "*The outputs below are those of the reference run, with the `paper` preset. Run All replaces them with a "
    "small run of your own.*"
)
_COLOURS = 96

_START, _END = "<!-- findings -->\n", "<!-- end of findings -->\n"
_REAL_NETWORKS = ("resnet-20", "resnet-8", "flowers")


def publish(run: Run, root: Path) -> None:
    """Write data/reference/, figures/, docs/report.html, the notebooks' outputs and the README's findings."""
    standard = preset_settings("paper")
    for name in STAGES:
        if reason := run.manifest.why_run(name, standard):
            raise ValueError(
                f"{run.folder} is not the standard study on this code ({name}: {reason}). Run make study."
            )
    readme = (root / "README.md").read_text(encoding="utf-8")
    before, _, rest = readme.partition(_START)
    if _END not in rest:
        raise ValueError(f"README.md has lost the lines {_START.strip()} and {_END.strip()}.")
    article, real = Article(run), _real_networks(root)

    tables = [path for path in (run.folder / "tables").iterdir() if path.stem not in PER_IMAGE_TABLES]
    _mirror(tables, root / "data" / "reference")
    _mirror(list((run.folder / "figures").glob("*.png")), root / "figures")
    write_text(root / "docs" / "report.html", article.html)
    records = {
        name: record | {"settings": {n: value for n, value in record["settings"].items() if n not in PLACES}}
        for name, record in run.manifest.records.items()
    }
    write_json(root / "data" / "reference" / "stages.json", records)
    for name in STAGES:
        notebook = with_outputs(notebook_path(name), run.folder / "notebooks" / f"{name}.ipynb")
        write_text(root / "notebooks" / f"{name}.ipynb", nbformat.writes(notebook) + "\n")
    findings = article.environment.get_template("findings.md.j2").render(real=real).split("\n\n")
    bullets = "".join(f"- {tidy(finding).unescape()}\n" for finding in findings if finding.strip())
    write_text(root / "README.md", before + _START + bullets + _END + rest.partition(_END)[2])


def _real_networks(root: Path) -> pd.DataFrame:
    """The means of the error model's contest: from `make real-benchmark` if that has run here, else as kept."""
    kept = root / "data" / "reference" / "real" / "wrong_or_right.csv"
    paths = {name: root / "runs" / "contest" / f"{name}_aurocs.csv" for name in _REAL_NETWORKS}
    if all(path.exists() for path in paths.values()):
        table = pd.concat({name: read_table(path) for name, path in paths.items()}, names=["network"])
        means = table[(table["set"] == "mean") & (table.reference == "risk, views=1")]
        write_table(kept, means.drop(columns=["set", "reference"]).reset_index("network"))
    return read_table(kept)


def _mirror(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.iterdir():
        if old.is_file():
            old.unlink()
    for file in files:
        shutil.copyfile(file, folder / file.name)


def with_outputs(notebook: Path, executed: Path, note: str = _NOTE) -> NotebookNode:
    """Progress and warnings are left out: they tell of the machine, and not of the results."""
    merged, ran = (nbformat.read(path, as_version=4) for path in (notebook, executed))
    done = [c for c in ran.cells if c.cell_type == "code" and "injected-parameters" not in c.metadata.tags]
    cells = [cell for cell in merged.cells if cell.cell_type == "code"]
    for number, (cell, source) in enumerate(zip(cells, done, strict=True), start=1):
        cell.execution_count = number
        cell.outputs = [_small(each, number) for each in source.outputs if each.get("name") != "stderr"]
    cells[0].outputs = [nbformat.v4.new_output("display_data", {"text/markdown": note})]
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


if __name__ == "__main__":
    try:
        publish(Run(sys.argv[1]), ROOT)
    except ValueError as error:
        sys.exit(str(error))
