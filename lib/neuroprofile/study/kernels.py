"""A notebook's kernel, which can start and import its libraries while the notebook before it still runs."""

import os
import uuid
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from neuroprofile.progress import PROGRESS_FILE
from neuroprofile.study.stage import BATCH_VARIABLE, TRUST_VARIABLE
from neuroprofile.study.stages import STAGES


class Kernel(KernelManager):
    """With no folders to search, "python3" is this interpreter, whatever kernels the user has installed."""

    def __init__(self, stage: str, folder: Path, *, trust: bool) -> None:
        super().__init__(
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
        )
        self.stage, self.folder, self.token = stage, folder, uuid.uuid4().hex
        self.code_hash = STAGES[stage].code_hash()
        self.progress_file = folder / ".work" / f"{stage}.progress"
        self.environment = {
            BATCH_VARIABLE: self.token,
            TRUST_VARIABLE: "1" if trust else "",
            PROGRESS_FILE: str(self.progress_file),
        }
        self._clients: list[Any] = []

    def start(self) -> None:
        if self.has_kernel:
            return
        (directory := self.folder / "notebooks").mkdir(exist_ok=True)
        imports = [
            f"--IPKernelApp.exec_lines=_ = __import__({module!r}); del _" for module in _imports(self.stage)
        ]
        if os.name == "posix":  # ipykernel only starts to watch its parent after these lines
            orphaned = f"__import__('os').getppid() != {os.getpid()}"
            imports.append(f"--IPKernelApp.exec_lines=if {orphaned}: __import__('os')._exit(1)")
        options = ["--log-level=ERROR", "--HistoryManager.enabled=False", *imports]
        self.start_kernel(cwd=str(directory), env=os.environ | self.environment, extra_arguments=options)

    def client(self, **options: Any) -> Any:
        self._clients.append(
            super().client(**options)
        )  # papermill leaves a kernel that it did not start open
        return self._clients[-1]

    def stop(self) -> None:
        while self._clients:
            self._clients.pop().stop_channels()
        if self.has_kernel:
            self.shutdown_kernel(now=True)


def _imports(stage: str) -> list[str]:
    """The slow imports of a stage: its notebook's from this package, and TensorFlow if it runs the network."""
    lines = [line for cell in STAGES[stage].code_cells() for line in cell.splitlines()]
    modules = [line.split()[1] for line in lines if line.startswith("from neuroprofile")]
    plotting = ["neuroprofile.plots.theme"] * ("neuroprofile.plots" in modules)
    return modules + plotting + ["neuroprofile.network.classifier"] * ("network" in STAGES[stage].code)
