"""A build hook that puts the notebooks into a wheel without their stored outputs.

An installed package only runs the notebooks. Their outputs would be a third of its size.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NotebooksWithoutOutputs(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = Path(tempfile.mkdtemp())
        for path in Path(self.root, "notebooks").glob("*.ipynb"):
            notebook = json.loads(path.read_bytes())
            for cell in notebook["cells"]:
                if cell["cell_type"] == "code":
                    cell.update(outputs=[], execution_count=None)
            (self._folder / path.name).write_text(json.dumps(notebook, indent=1), encoding="utf-8")
        build_data["force_include"][str(self._folder)] = "neuroprofile/_bundled/notebooks"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
