"""`neuroprofile run`: the notebooks in order, skipping those whose results still stand."""

import sys
import time
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

from neuroprofile.study.execution import StageFailed, execute
from neuroprofile.study.kernels import Kernel
from neuroprofile.study.manifest import SOURCE_SETTINGS, Manifest, locked, source_hashes
from neuroprofile.study.report import write_report
from neuroprofile.study.run import Run
from neuroprofile.study.settings import Settings
from neuroprofile.study.stages import LAST_OF_PAPER, STAGES, later_than


def run_study(
    folder: Path, preset: str, settings: Settings, stages: list[str], *, trust: bool = False
) -> None:
    folder = folder.absolute()
    Manifest(folder).require_ours()
    if "01_train" in stages:
        source_hashes("01_train", settings)
    with locked(folder), ExitStack() as running:
        manifest = Manifest(folder)
        _protect_users_work(manifest, settings, stages)
        settings = _with_unselected_inputs(manifest, settings, stages)
        manifest.preset, manifest.settings = preset, settings
        manifest.save()
        kernels = [Kernel(name, folder, trust=trust) for name in stages]
        for kernel in kernels:
            running.callback(kernel.stop)
        for kernel, following in zip_longest(kernels, kernels[1:]):
            name, manifest = kernel.stage, Manifest(folder)
            if reason := manifest.why_run(name, settings):
                _say(f"{name}: running ({reason})")
                _run_stage(kernel, settings, following)
            else:
                manifest.records[name]["preset"] = preset  # its own settings are the same under both
                manifest.save()
                _say(f"{name}: up to date")
            kernel.stop()
            for warning in Run(folder).notes(name)["warnings"].values():
                _say(f"Warning: {warning}")
            if name == LAST_OF_PAPER and name != stages[-1]:
                _say(f"First report: {write_report(Run(folder))}")
        if missing := Manifest(folder).first_missing((LAST_OF_PAPER,)):
            _say(f"No new report: it needs {missing} and the stages after it, up to {LAST_OF_PAPER}.")
        else:
            _say(f"Report: {write_report(Run(folder))}")


def _run_stage(kernel: Kernel, settings: Settings, following: Kernel | None) -> None:
    name, folder, started = kernel.stage, kernel.folder, time.monotonic()
    parameters = {n: settings[n] for n in STAGES[name].settings if settings[n] is not None}
    executed = execute(kernel, parameters, following)
    manifest = Manifest(folder)
    # papermill takes an interrupt, or sys.exit(0), for success.
    if manifest.records.get(name, {}).get("batch") != kernel.token:
        raise StageFailed(
            f"{name}.ipynb stopped before its last cell. Repeat the command to go on from there."
        )
    executed.replace(folder / "notebooks" / executed.name)
    seconds = round(time.monotonic() - started, 1)
    manifest.records[name] |= {"code": kernel.code_hash, "seconds": seconds}
    manifest.save()
    _say(f"{name}: done in {seconds:.0f} s")


def _protect_users_work(manifest: Manifest, settings: Settings, stages: list[str]) -> None:
    if "01_train" not in stages:
        return
    earlier = manifest.records.get("01_train", {}).get("sources", {})
    if forgotten := [f"--{name}" for name in SOURCE_SETTINGS if name in earlier and not settings[name]]:
        raise ValueError(
            f"{manifest.folder} holds a study made with {' '.join(forgotten)}, and this command would replace it. "
            "Repeat those flags, or choose another --out."
        )
    for name in SOURCE_SETTINGS:
        path, folder = Path(settings[name] or "/").resolve(), manifest.folder.resolve()
        if path.is_relative_to(folder) and STAGES["01_train"].declares(path.relative_to(folder).as_posix()):
            raise ValueError(f"The run would write over its own input, {path}. Choose another --out.")


def _with_unselected_inputs(manifest: Manifest, settings: Settings, stages: list[str]) -> Settings:
    """Check the earlier stages that will not run, and keep the user's files that they were given."""
    for name in STAGES:
        if name in stages or not (readers := [later for later in later_than(name) if later in stages]):
            continue
        if not manifest.stands(name):
            raise ValueError(
                f"{readers[0]} needs {name}, which is missing or out of date. Add it to --stages."
            )
        record = manifest.records[name]
        other_files = [
            n for n, found in source_hashes(name, settings).items() if record["sources"].get(n) != found
        ]
        if different := manifest.different_settings(name, settings) + other_files:
            raise ValueError(
                f"{name} was run with other values of {', '.join(different)}. Repeat the preset and settings that "
                "it had, or add it to --stages."
            )
        settings = settings | {n: record["settings"][n] for n in record["sources"] if not settings[n]}
    return settings


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
