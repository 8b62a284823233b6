"""`neuroprofile run`: the notebooks in order, skipping those whose results still stand."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TextIO

from neuroprofile.models.classifier import Classifier
from neuroprofile.models.preprocess import preprocess_of
from neuroprofile.runs.execution import Kernel
from neuroprofile.runs.folder import REFERENCE_FILE, Run
from neuroprofile.runs.manifest import RUN, Manifest, locked, recover, source_file, source_hashes
from neuroprofile.runs.settings import SOURCES, Values
from neuroprofile.runs.stages import LAST_OF_PAPER, STAGES, code_hash, library_hash, needs, settings_taken
from neuroprofile.study.article import warnings_of, write_report

_MAY_READ_MORE = (REFERENCE_FILE, "model.onnx")


def run_study(
    folder: Path,
    preset: str,
    settings: Values,
    stages: list[str],
    *,
    trust: bool = False,
    log: TextIO | None = None,
    environment: Mapping[str, str] | None = None,
) -> None:
    """Messages go to `log`, by default standard error. `environment` has more variables for the notebooks."""
    folder, log, library = folder.absolute(), log or sys.stderr, library_hash()
    say = partial(print, file=log, flush=True)
    recover(folder, RUN, say)
    Manifest(folder).require_ours()
    if "01_train" in stages:
        source_hashes("01_train", settings)
    with locked(folder), ExitStack() as running:
        manifest = Manifest(folder)
        _protect_users_work(manifest, settings, stages)
        settings = _with_unselected_inputs(manifest, settings, stages)
        manifest.preset, manifest.settings = preset, settings
        manifest.save()
        kernel = Kernel(folder, log, trust=trust, environment=environment or {})
        running.callback(kernel.stop)
        for name in stages:
            manifest, code = Manifest(folder), code_hash(name, library)
            if reason := manifest.why_run(name, settings, code) or _outside_change(folder, name, trust):
                say(f"{name}: running ({reason})")
                say(f"{name}: done in {_run_stage(kernel, name, settings, code):.0f} s")
            else:
                manifest.records[name]["preset"] = preset  # its own settings are the same under both
                manifest.save()
                say(f"{name}: up to date")
            for warning in warnings_of(Run(folder), name):
                say(f"Warning: {warning}")
            if name == LAST_OF_PAPER and name != stages[-1]:
                say(f"First report: {write_report(Run(folder))}")
        if missing := Manifest(folder).first_missing(LAST_OF_PAPER):
            say(f"No new report: it needs {missing} and the stages after it, up to {LAST_OF_PAPER}.")
        else:
            say(f"Report: {write_report(Run(folder))}")


def _outside_change(folder: Path, name: str, trust: bool) -> str | None:
    """A function or an ONNX file may read other weights than before, and a repository may have new ones."""
    run = Run(folder, trust=trust)
    if (
        name != "01_train"
        or not run.manifest.settings["model"]
        or not any(map(run.manifest.writer, _MAY_READ_MORE))
    ):
        return None
    try:
        net = Classifier(run.manifest.settings["model"], preprocess=preprocess_of(run.dataset), trust=trust)
    except ValueError:  # the stage will say why
        return "its model cannot be opened"
    return None if net.identity() == run.dataset.weights else "its model changed"


def _run_stage(kernel: Kernel, name: str, settings: Values, code: str) -> float:
    started = time.monotonic()
    kernel.finish(name, {n: settings[n] for n in settings_taken(name)})
    manifest = Manifest(kernel.folder)
    seconds = round(time.monotonic() - started, 1)
    manifest.records[name] |= {"code": code, "seconds": seconds}
    manifest.save()
    return seconds


def _protect_users_work(manifest: Manifest, settings: Values, stages: list[str]) -> None:
    if "01_train" not in stages:
        return
    earlier = manifest.records.get("01_train", {}).get("sources", {})
    if forgotten := [f"--{name}" for name in SOURCES if name in earlier and not settings[name]]:
        raise ValueError(
            f"{manifest.folder} holds a study made with {' '.join(forgotten)}, and this command would replace it. "
            "Repeat those flags, or choose another --out."
        )
    manifest.require_apart([path for n in SOURCES if settings[n] and (path := source_file(n, settings[n]))])


def _with_unselected_inputs(manifest: Manifest, settings: Values, stages: list[str]) -> Values:
    """Check the earlier stages that will not run, and keep the user's files that they were given."""
    for name in STAGES:
        if name in stages or not (readers := [later for later in stages if name in needs(later)]):
            continue
        if not manifest.stands(name):
            raise ValueError(
                f"{readers[0]} needs {name}, which is missing or out of date. Add it to --stages."
            )
        record = manifest.records[name]
        if different := manifest.different_settings(name, settings) + manifest.different_sources(
            name, settings
        ):
            raise ValueError(
                f"{name} was run with other values of {', '.join(different)}. Repeat the preset and settings that "
                "it had, or add it to --stages."
            )
        settings = settings | {
            n: record["settings"][n] for n in SOURCES if n in record["sources"] and not settings[n]
        }
    return settings
