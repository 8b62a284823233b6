"""The `neuroprofile` command. Each subcommand imports what it needs, since some need an extra."""

import argparse
import os
import re
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from neuroprofile.audit.settings import PREPROCESSING, AuditSettings, SharedSettings, changed
from neuroprofile.checks import StageFailed, needing, require_count, require_number
from neuroprofile.display import counted, printable
from neuroprofile.models.opening import absolute_name, model_files
from neuroprofile.serving.sources import require_spare
from neuroprofile.storage.files import write_text
from neuroprofile.storage.junit import junit_xml, remove_earlier
from neuroprofile.study.settings import Settings, preset_settings
from neuroprofile.study.stages import concerns, select_stages

DONE, GATE_FAILED, BAD_INPUT, STAGE_FAILED, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 3, 130, 141
# Where a setting's flag departs from `--its-name VALUE`.
_FLAGS: dict[str, dict[str, Any]] = {
    "bgr": {"action": argparse.BooleanOptionalAction},
    "require": {"action": "extend", "nargs": "+", "metavar": "'KEY>=X'"},
    "despite": {"action": "extend", "type": lambda text: text.split(","), "metavar": "CHECK,..."},
    "classes": {"metavar": "A,B,...|FILE"},
}


def main(arguments: Sequence[str] | None = None) -> int:
    (early := argparse.ArgumentParser(add_help=False)).add_argument("--junit", type=Path, nargs="?")
    with suppress(OSError):
        remove_earlier(early.parse_known_args(arguments)[0].junit)
    options = _parser().parse_args(arguments)
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that kernels are stopped too
    try:
        with warnings.catch_warnings():
            say_once = cache(_say)
            warnings.showwarning = lambda message, *_, **__: say_once(f"Warning: {printable(str(message))}")
            return options.command(options)
    except BrokenPipeError:  # the reader, such as head, left before the work was done
        _discard(sys.stdout)
        _say("")
        return PIPE_CLOSED
    except (ValueError, OSError, StageFailed) as error:
        _say(f"neuroprofile: {error}")
        return STAGE_FAILED if isinstance(error, StageFailed) else BAD_INPUT
    except MemoryError as error:
        _say(f"neuroprofile: out of memory ({str(error) or 'no detail'}). Use fewer or smaller images.")
        return STAGE_FAILED
    except KeyboardInterrupt:
        _say("neuroprofile: interrupted")
        return INTERRUPTED
    except Exception:  # Python's own status for these is that of a failed gate
        _say(traceback.format_exc())
        return STAGE_FAILED
    finally:
        signal.signal(signal.SIGTERM, usual)


def _parser() -> argparse.ArgumentParser:
    question = "When a neural network gets an input wrong, did its inner activity give that away?"
    parser = argparse.ArgumentParser(prog="neuroprofile", description=question)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, settings: Iterable[str] = (), required: str = "") -> Any:
        """With a flag for each of these settings, whose help is the setting's own."""
        own = commands.add_parser(function.__name__[1:], help=function.__doc__, description=function.__doc__)
        own.set_defaults(command=function)
        add = own.add_argument
        for name in settings:
            meaning = re.sub(r"\[|\]\(.*?\)|`", "", str(AuditSettings.model_fields[name].description))
            flag = "--size" if name == "search_size" else f"--{name.replace('_', '-')}"
            add(flag, dest=name, required=name == required, help=meaning, **_FLAGS.get(name, {}))
        add("--trust-model", action="store_true", help="Let your model, changes and detectors run their code")
        if function in (_audit, _run):
            add("--set", action="extend", nargs="+", default=[], metavar="NAME=VALUE", help="Any setting")
        return add

    shared = "test", "train", "classes", "label_column", "label_offset", "despite", "layer", *PREPROCESSING
    own = "unfamiliar", "by", "group", "changes", "search_size", "against", "require"
    add = command(_audit, (*shared, *own), "test")
    add("model", metavar="MODEL", help="A .keras, .h5, .onnx or .tflite file, file.py:function or hf:NAME")
    add("--out", type=Path, default="runs/audit", metavar="DIR", help="The folder (default: runs/audit)")
    add("--junit", type=Path, metavar="FILE", help="Also write the gates as JUnit XML")

    add = command(_run, ("model", *shared))
    add("--preset", choices=("paper", "quick"), default="paper", help="Full size (default), or a small check")
    add("--out", type=Path, metavar="DIR", help="The run folder (default: runs/PRESET)")
    add("--changes", metavar="FILE.py:NAME,...", help="Transformations of your own to add")
    add("--detectors", metavar="FILE.py:NAME,...", help="Detectors of your own to add")
    add("--stages", metavar="01-06,08", help="Which notebooks to run (default: all)")

    add = command(_score)
    add("run_dir", type=Path, metavar="RUN_DIR")
    add("images", type=Path, metavar="IMAGES")
    add("--model", help="Where the folder's model is now, if it has moved")
    add("--out", type=Path, metavar="FILE", help="A .csv, .csv.gz or .parquet (default: standard output)")
    add("--false-alarm-rate", type=float, default=0.05, metavar="R", help="Flag p-values up to this (0.05)")
    add("--max-error", type=float, metavar="X", help="The share of accepted answers that may be wrong (0.02)")
    meaning = "Exit 1 unless the low end of the estimate holds"
    add("--require", action="append", default=[], metavar="'accuracy>=X'", help=meaning)
    add("--workers", type=int, metavar="N", help="Spread the pictures over so many processes")
    add("--scheduler", metavar="ADDRESS", help="Or over the workers of an existing Dask scheduler")

    add = command(_export)
    add("audit", type=Path, metavar="AUDIT")
    add("--out", type=Path, required=True, metavar="FILE.onnx", help="Where to write")
    add("--max-error", type=float, default=0.02, metavar="X", help="For the file's own threshold (0.02)")
    add("--model", help="Where the audit's model is now, if it has moved")

    add = command(_replay, ("model", *PREPROCESSING), "model")
    add("suite", type=Path, metavar="SUITE")
    add("--max-failure-rate", type=float, metavar="R", help="Exit 1 if a larger share fails")
    add("--junit", type=Path, metavar="FILE", help="Also write JUnit XML")

    add = command(_sweep)
    add("file", type=Path, metavar="FILE.yml")
    add("--out", type=Path, metavar="DIR", help="The sweep's folder (default: runs/FILE)")
    add("--scheduler", metavar="ADDRESS", help="An existing Dask scheduler")

    command(_explore)("run_dir", type=Path, metavar="RUN_DIR")
    return parser


def _audit(options: argparse.Namespace) -> int:
    """Find where a model breaks, on one page."""
    from neuroprofile.audit.audit import Audit
    from neuroprofile.audit.junit import gate_cases

    settings = changed({}, _settings_given(options), AuditSettings)
    places = [*(settings[name] for name in ("test", "train", "unfamiliar", "against")), options.classes]
    inputs = [*map(Path, filter(None, places)), *model_files(settings["model"])]
    require_spare("--junit", options.junit, inputs, options.out)
    if options.junit and not settings["require"]:
        _say("Warning: --junit will hold no test, since there is no --require.")
    began = time.monotonic()
    audit = Audit.run(out=options.out, trust=options.trust_model, **settings)
    accuracy, worst = audit.figures["accuracy"], audit.table("changes").iloc[0]
    _say(f"Accuracy: {accuracy:.1%}. Under the worst change, {worst.change}: {worst.accuracy:.1%}.")
    for gate in audit.figures["gates"]:
        _say(f"Gate {gate['require']} {'passed' if gate['passed'] else 'FAILED'}: {gate['message']}")
    _say(f"Report: {audit.folder / 'report.html'}")
    if options.junit:
        write_text(options.junit, junit_xml(gate_cases(audit), time.monotonic() - began))
    return DONE if audit.passed else GATE_FAILED


def _run(options: argparse.Namespace) -> int:
    """Run the study's notebooks and write report.html."""
    with needing("study"):
        from neuroprofile.study.runner import run_study

    settings = changed(preset_settings(options.preset), _settings_given(options), Settings)
    stages = [name for name in select_stages(options.stages) if options.stages or concerns(name, settings)]
    folder = options.out or Path("runs", options.preset)
    run_study(folder, options.preset, settings, stages, trust=options.trust_model)
    return DONE


def _score(options: argparse.Namespace) -> int:
    """Score new images against a run or an audit."""
    from neuroprofile.audit.gates import Gate
    from neuroprofile.cli.folders import open_folder
    from neuroprofile.serving.bulk import Job, batches_of, write_scores
    from neuroprofile.serving.score_files import table_writer
    from neuroprofile.serving.scoring import Scorer

    gates = [*map(Gate.parse, options.require)]
    if any((gate.key, gate.sign[0]) != ("accuracy", ">") for gate in gates):
        raise ValueError("score can only require 'accuracy>=X'.")
    if options.max_error is not None:
        require_number("--max-error", options.max_error, above=0, at_most=1)
    if options.workers is not None:
        require_count("--workers", options.workers)
        if options.scheduler:
            raise ValueError("Give --workers or --scheduler, not both.")
    run = open_folder(options.run_dir, trust=options.trust_model)
    named = run.manifest.records.get(run.source_name, {}).get("settings", {}).get("model")
    require_spare("--out", options.out, [options.images, *model_files(options.model, named)])
    output = table_writer(options.out)
    scorer = Scorer(run, options.model)
    if gates and not scorer.errors:
        raise ValueError("--require needs an error model. Run the stage 10_errors.")
    with output as write:
        job = Job.of(run, options.model and absolute_name(options.model))
        spread = job, options.workers, options.scheduler
        batches = batches_of(scorer, options.images, options.false_alarm_rate, *spread)
        accuracy, unreadable = write_scores(scorer, batches, options.max_error, write, _say)
    if unreadable:
        raise ValueError(f"The table is written, but lacks {counted(unreadable, 'unreadable picture')}.")
    failed = [x for x in gates if accuracy and not x.holds_for(accuracy.low)]
    for gate in gates:
        _say(f"Gate {gate} {'FAILED' if gate in failed else 'passed'}, at the interval's low end.")
    return GATE_FAILED if failed else DONE


def _export(options: argparse.Namespace) -> int:
    """Write the audited model and its risk as one ONNX file."""
    from neuroprofile.audit.audit import Audit

    audit = Audit.load(options.audit, trust=options.trust_model, model=options.model)
    _say(f"Checked and written: {audit.export(options.out, max_error=options.max_error)}")
    return DONE


def _replay(options: argparse.Namespace) -> int:
    """Try a suite of failures on a model, which by default is preprocessed as the suite's was."""
    from neuroprofile.audit.settings import preprocess_under
    from neuroprofile.changes.replay import failure_rates, junit_cases, on_originals
    from neuroprofile.changes.suite import Suite
    from neuroprofile.images.preprocess import Preprocess
    from neuroprofile.models.classifier import Classifier
    from neuroprofile.trace import same_model

    if (limit := options.max_failure_rate) is not None and not 0 <= limit < 1:
        raise ValueError(f"--max-failure-rate is a share from 0 to 1, and must be under 1, not {limit:g}.")
    require_spare("--junit", options.junit, [options.suite, *model_files(options.model)])
    if not (suite := Suite.load(options.suite)) and limit is not None:
        raise ValueError(f"{options.suite} has no cases, so --max-failure-rate would test nothing.")
    flags = changed({}, {name: getattr(options, name) for name in PREPROCESSING}, SharedSettings)
    stored = Preprocess(**suite.preprocess)
    net = Classifier(options.model, trust=options.trust_model, preprocess=stored)
    own = net.backend.preprocess or stored
    if own != stored and not same_model(net.identity(), suite.identity):
        _say("This is not the suite's model, so it is preprocessed as its own configuration says.")
        net.preprocess = own
    net.preprocess = preprocess_under(flags, net.preprocess)
    began = time.monotonic()
    outcome, originals = suite.replay(net), suite.originals_right(net)
    if options.junit:
        cases = junit_cases(outcome, suite.class_names)
        write_text(options.junit, junit_xml(cases, time.monotonic() - began))
    _say(failure_rates(outcome, suite.class_names), sys.stdout)
    if originals is not None:
        _say(on_originals(originals), sys.stdout)
    if limit is not None and outcome.failed.mean() > limit:
        _say(f"neuroprofile: that is above the --max-failure-rate of {limit:g}.")
        return GATE_FAILED
    return DONE


def _sweep(options: argparse.Namespace) -> int:
    """Run a grid of settings, on a local or an existing Dask cluster."""
    from neuroprofile.study.sweep import run_sweep

    folder = options.out or Path("runs", options.file.stem)
    failed = run_sweep(options.file, folder, scheduler=options.scheduler, trust=options.trust_model)
    return STAGE_FAILED if failed else DONE


def _explore(options: argparse.Namespace) -> int:
    """Open a finished run or audit in JupyterLab."""
    from neuroprofile.cli.folders import open_folder
    from neuroprofile.explore.exploring import open_explorer

    return open_explorer(open_folder(options.run_dir, trust=options.trust_model))


def _settings_given(options: argparse.Namespace) -> dict[str, object]:
    """Flags win over --set."""
    if bad := [item for item in options.set if "=" not in item]:
        raise ValueError(f"--set takes NAME=VALUE, not {bad[0]!r}.")
    given: dict[str, object] = dict(item.split("=", 1) for item in options.set)
    flags = {name: getattr(options, name, None) for name in (*AuditSettings.model_fields, "detectors")}
    return given | {name: value for name, value in flags.items() if value is not None}


def _say(text: str, stream: TextIO | None = None) -> None:
    """That nobody reads a message does not change the outcome."""
    stream = stream or sys.stderr
    try:
        print(text, end="\n" * bool(text), file=stream, flush=True)
    except BrokenPipeError:
        _discard(stream)


def _discard(stream: TextIO) -> None:
    """Python would try again to write what is left when it exits, and change the status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
