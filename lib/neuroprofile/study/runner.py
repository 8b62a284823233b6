"""`neuroprofile run`: the notebooks in order, skipping those whose results are up to date."""

import os
import sys
import time
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TextIO

from neuroprofile.audit.settings import Values
from neuroprofile.checks import StageFailed
from neuroprofile.models.classifier import Classifier
from neuroprofile.models.preprocessor import preprocess_of
from neuroprofile.serving.sources import SOURCES, source_files
from neuroprofile.storage.manifest import locked
from neuroprofile.study import execution
from neuroprofile.study.additions import addition_files
from neuroprofile.study.article import write_report
from neuroprofile.study.builtin import FOLDER_VARIABLE, named_folder
from neuroprofile.study.folder import Run
from neuroprofile.study.manifest import RunManifest
from neuroprofile.study.stages import (
    BATCH_VARIABLE,
    FIRST_STAGE,
    LAST_OF_PAPER,
    TRUST_VARIABLE,
    needs,
    settings_taken,
)
from neuroprofile.trace import same_model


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
    """Run these `stages` in `folder`, and write the report.

    Args:
        folder: the run folder, which may hold earlier results.
        preset: the name of the preset that `settings` started from.
        settings: every setting of the study.
        stages: in order. The stages that they need must be among them, or up to date in the folder.
        trust: let the user's model, transformations and detectors run their code.
        log: where messages go, by default standard error.
        environment: more variables for the notebooks.
    """
    folder = folder.absolute()
    log = log or sys.stderr
    say = partial(print, file=log, flush=True)
    token = uuid.uuid4().hex  # a stage records it, which shows that it finished under this command
    variables = {
        BATCH_VARIABLE: token,
        TRUST_VARIABLE: "1" if trust else "",
        FOLDER_VARIABLE: str(named_folder() or ""),
        "TQDM_DISABLE": "1",
        # glibc would keep what each thread has freed in a heap of its own: 0.6 GB more at the peak.
        "MALLOC_ARENA_MAX": os.environ.get("MALLOC_ARENA_MAX", "1"),
        **(environment or {}),
    }
    RunManifest.to_write(folder, checked_inputs(settings, trust=trust))
    with locked(folder):
        manifest = RunManifest(folder)
        settings = _with_earlier_inputs(manifest, settings, stages)
        manifest.preset = preset
        manifest.settings = settings
        manifest.save()

        for name in stages:
            began = time.monotonic()
            reason = manifest.why_run(name, settings) or model_change(
                Run(folder, trust=trust), name, settings["model"]
            )
            if reason:
                say(f"{name}: running ({reason})")
                given = {each: settings[each] for each in settings_taken(name) if settings[each] is not None}
                stamp = manifest.stamp(name, settings)
                executed = execution.execute(name, folder, given, variables, bar=log.isatty())
                manifest = RunManifest(folder)
                # papermill takes an interrupted kernel, or sys.exit(0), for success.
                if manifest.records.get(name, {}).get("batch") != token:
                    raise StageFailed(f"{name}.ipynb stopped before its last cell. Repeat the command.")
                executed.replace(folder / "notebooks" / executed.name)
                manifest.records[name]["stamp"] = stamp
            manifest.records[name]["preset"] = preset
            manifest.save()
            say(f"{name}: done in {time.monotonic() - began:.0f} s" if reason else f"{name}: up to date")
            for warning in manifest.records[name]["warnings"]:
                say(f"Warning: {warning}")
            if name == LAST_OF_PAPER and name != stages[-1]:
                say(f"First report: {write_report(Run(folder))}")

        if missing := manifest.first_missing(LAST_OF_PAPER):
            say(f"No new report: it needs {missing} and the stages after it, up to {LAST_OF_PAPER}.")
        else:
            say(f"Report: {write_report(Run(folder))}")


def checked_inputs(settings: Values, *, trust: bool) -> list[Path]:
    """The user's model and sets. A missing one, or an addition that cannot be loaded, is refused before any work."""
    paths = list(source_files(settings).values())
    if addition_files(settings):
        from neuroprofile.study.extensions import require_additions  # only now, since it is slow to import

        require_additions(settings, trust=trust)
    return paths


def model_change(run: Run, stage: str, model: str | None) -> str | None:
    """Why the first stage must run again although the model's file is the same, or None.

    A function or an ONNX file may read other weights than before, and a repository may have new ones.
    """
    if stage != FIRST_STAGE or not model or model.endswith((".keras", ".h5", ".tflite")):
        return None
    try:
        net = Classifier(model, preprocess=preprocess_of(run.dataset), trust=run.trust)
        return None if same_model(net.identity(), run.dataset.weights) else "its model changed"
    except ValueError:  # the stage will say why
        return "its model cannot be opened"


def _with_earlier_inputs(manifest: RunManifest, settings: Values, stages: list[str]) -> Values:
    """`settings`, with the user's model and images that the folder was made with, where they name none.

    This refuses to replace those unasked. It also refuses `stages` that need an earlier stage which will not run, if
    that is out of date or had other settings.
    """
    first = manifest.records.get(FIRST_STAGE, {"sources": {}})
    omitted = [name for name in SOURCES if name in first["sources"] and not settings[name]]
    if omitted and FIRST_STAGE in stages:
        flags = " ".join(f"--{name}" for name in omitted)
        raise ValueError(
            f"{manifest.folder} holds a study made with {flags}, which this would replace. "
            "Repeat those flags, or choose another --out."
        )
    unselected = {name: later for later in stages for name in needs(later) if name not in stages}
    for name, later in unselected.items():
        if not manifest.stands(name):
            raise ValueError(f"{later} needs {name}, which is missing or out of date. Add it to --stages.")
        different = manifest.different_settings(name, settings) + manifest.different_sources(name, settings)
        if different:
            raise ValueError(
                f"{name} was run with other values of {', '.join(different)}. "
                "Repeat the preset and settings that it had, or add it to --stages."
            )
    return settings | {name: first["settings"][name] for name in omitted}
