"""The `neuroprofile` command. Each subcommand imports what it needs, so that --help answers at once."""

import argparse
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

DONE, GATE_FAILED, BAD_INPUT, STAGE_FAILED, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 3, 130, 141
_PREPROCESS_FLAGS = ("input_scale", "mean", "std", "bgr", "resize", "crop", "interpolation", "bits")
_SETTING_FLAGS = (
    *("model", "train", "test", "classes", "layer", *_PREPROCESS_FLAGS),
    *("unfamiliar", "changes", "search_size", "against", "require"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser_of_commands().parse_args(arguments)
    from neuroprofile.checks import StageFailed

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
            return _COMMANDS[options.command](options)
    except BrokenPipeError:  # the reader, such as head, left before the work was done
        _discard(sys.stdout)
        _say("")
        return PIPE_CLOSED
    except (ValueError, OSError) as error:
        _say(f"neuroprofile: {error}")
        return BAD_INPUT
    except MemoryError as error:
        _say(
            f"neuroprofile: out of memory ({str(error) or 'no detail'}). Use fewer or smaller images, or free some."
        )
        return STAGE_FAILED
    except StageFailed as error:
        _say(f"neuroprofile: {error}")
        return STAGE_FAILED
    except KeyboardInterrupt:
        _say("neuroprofile: interrupted")
        return INTERRUPTED
    except Exception:  # Python's own status for these is that of a failed gate
        _say(traceback.format_exc())
        return STAGE_FAILED


def _audit(options: argparse.Namespace) -> int:
    from neuroprofile.audit.audit import input_paths, run_audit
    from neuroprofile.audit.inputs import AuditSettings
    from neuroprofile.files import write_text
    from neuroprofile.junit import junit_xml
    from neuroprofile.models.opening import model_files
    from neuroprofile.runs.manifest import require_spare
    from neuroprofile.runs.settings import changed

    settings = changed({}, _settings_given(options), AuditSettings)
    inputs = [*input_paths(settings), *model_files(settings["model"]), _class_file(options)]
    require_spare("--junit", options.junit, inputs, options.out)
    if options.junit and not settings["require"]:
        _say("Warning: --junit will hold no test, since there is no --require.")
    with _terminated_as_interrupted():
        gates = run_audit(options.out, settings, trust=options.trust_model, say=_say)
    if options.junit:
        write_text(options.junit, junit_xml(gates))
    return GATE_FAILED if any(gate.failure for gate in gates) else DONE


def _run(options: argparse.Namespace) -> int:
    from neuroprofile.runs.settings import changed, preset_settings
    from neuroprofile.runs.stages import concerns, select_stages
    from neuroprofile.study.runner import run_study

    settings = changed(preset_settings(options.preset), _settings_given(options))
    stages = [name for name in select_stages(options.stages) if options.stages or concerns(name, settings)]
    folder = options.out or Path("runs", options.preset)
    with _terminated_as_interrupted():
        run_study(folder, options.preset, settings, stages, trust=options.trust_model)
    return DONE


def _score(options: argparse.Namespace) -> int:
    from neuroprofile.files import csv_text, writing, written_whole
    from neuroprofile.models.opening import model_files
    from neuroprofile.runs.folder import Run
    from neuroprofile.runs.manifest import require_spare
    from neuroprofile.runs.scoring import score_images

    run = Run(options.run_dir, trust=options.trust_model)
    models = model_files(options.model, run.manifest.settings["model"])
    require_spare("--out", options.out, [options.images, *models])
    tables = score_images(
        run, options.images, false_alarm_rate=options.false_alarm_rate, say=_say, model=options.model
    )
    with ExitStack() as stack:
        stream = sys.stdout
        if options.out:
            scratch = stack.enter_context(written_whole(options.out))
            stream = stack.enter_context(scratch.open("w", encoding="utf-8", newline=""))
        for number, table in enumerate(tables):
            with writing(options.out or "The standard output"):
                stream.write(csv_text(table, header=number == 0))
                stream.flush()
    return DONE


def _replay(options: argparse.Namespace) -> int:
    from neuroprofile.changes.suite import (
        Suite,
        failure_rates,
        junit_cases,
        originals_accuracy,
        originals_caution,
    )
    from neuroprofile.files import write_text
    from neuroprofile.junit import junit_xml
    from neuroprofile.models.classifier import Classifier
    from neuroprofile.models.opening import model_files
    from neuroprofile.runs.manifest import require_spare
    from neuroprofile.runs.settings import changed, preprocess_under

    if (limit := options.max_failure_rate) is not None and not 0 <= limit <= 1:
        raise ValueError(f"--max-failure-rate is a share from 0 to 1, not {limit:g}.")
    require_spare("--junit", options.junit, [options.suite, *model_files(options.model)])
    if not (suite := Suite.load(options.suite)) and limit is not None:
        raise ValueError(f"{options.suite} has no cases, so --max-failure-rate would test nothing.")
    flags = changed({}, {name: getattr(options, name) for name in _PREPROCESS_FLAGS})
    net = Classifier(options.model, trust=options.trust_model)
    net.preprocess = suite.preprocess
    if (own := net.backend.preprocess) and own != suite.preprocess and net.identity() != suite.identity:
        _say("This is not the suite's model, so it is preprocessed as its own configuration says.")
        net.preprocess = own
    net.preprocess = preprocess_under(flags, net.preprocess)
    outcome, originals = suite.replay(net), suite.originals_right(net)
    if options.junit:
        write_text(options.junit, junit_xml(junit_cases(outcome, suite.class_names)))
    _say(failure_rates(outcome, suite.class_names), sys.stdout)
    if originals is not None:
        _say(originals_accuracy(originals), sys.stdout)
        if caution := originals_caution(originals):
            _say(f"Warning: {caution}")
    if limit is not None and outcome.failed.mean() > limit:
        _say(f"neuroprofile: that is above the --max-failure-rate of {limit:g}.")
        return GATE_FAILED
    return DONE


def _sweep(options: argparse.Namespace) -> int:
    from neuroprofile.study.sweep import run_sweep

    failed = run_sweep(
        options.file, options.out or Path("runs", options.file.stem), scheduler=options.scheduler
    )
    return STAGE_FAILED if failed else DONE


def _explore(options: argparse.Namespace) -> int:
    from neuroprofile.runs.exploring import open_explorer

    return open_explorer(options.run_dir, trust=options.trust_model)


_COMMANDS = {
    "audit": _audit,
    "run": _run,
    "score": _score,
    "replay": _replay,
    "sweep": _sweep,
    "explore": _explore,
}


def _settings_given(options: argparse.Namespace) -> dict[str, object]:
    from neuroprofile.data.tables import numbered_lines

    given: dict[str, object] = {}
    for item in options.set:
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {item!r}.")
        given[name] = value
    given |= {name: value for name in _SETTING_FLAGS if (value := getattr(options, name, None)) is not None}
    if file := _class_file(options):
        given["classes"] = [line.strip() for _, line in numbered_lines(file) if line.strip()]
    return given


def _class_file(options: argparse.Namespace) -> Path | None:
    named = options.classes and "," not in options.classes and Path(options.classes).is_file()
    return Path(options.classes) if named else None


@contextmanager
def _terminated_as_interrupted() -> Iterator[None]:
    """So that the kernels are stopped too."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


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


_MODELS = "a .keras, .h5, .onnx or .tflite file, file.py:function or hf:OWNER/NAME"
_IMAGES = "IDX, npy, npz, CSV or a folder per class"


def parser_of_commands() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neuroprofile",
        description="When a neural network gets an input wrong, did its inner activity give that away?",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    trusting = argparse.ArgumentParser(add_help=False)
    trusting.add_argument(
        "--trust-model",
        action="store_true",
        help="let the model run code: file.py:function, or a Lambda layer",
    )
    preparing = argparse.ArgumentParser(add_help=False, parents=[trusting])
    group = preparing.add_argument_group("preprocessing", "the model gets (pixels * X - MEAN) / STD")
    group.add_argument("--input-scale", metavar="X", help="multiply pixels by this, such as 1/255")
    group.add_argument("--mean", metavar="R,G,B", help="then subtract this: one number, or one per channel")
    group.add_argument("--std", metavar="R,G,B", help="then divide by this")
    group.add_argument("--bgr", action=argparse.BooleanOptionalAction, help="reverse the channels first")
    group.add_argument("--resize", metavar="N", help="resize the shorter side to N pixels, or both to H,W")
    group.add_argument("--crop", metavar="N", help="then keep the centre, N pixels square or H,W")
    group.add_argument("--interpolation", metavar="NAME", help="bilinear, bicubic, nearest, lanczos or keras")
    group.add_argument("--bits", metavar="N", help="16-bit pictures use only N bits, such as 10 or 12")

    naming = argparse.ArgumentParser(add_help=False, parents=[preparing])
    naming.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="NAME=VALUE", help="change settings"
    )
    naming.add_argument(
        "--classes",
        metavar="A,B,...|FILE",
        help="class names in the order of the model's outputs, or a file with one a line",
    )
    naming.add_argument(
        "--layer", metavar="NAME", help="the layer to profile (default: what feeds the output layer)"
    )

    audit = commands.add_parser("audit", parents=[naming], help="find where a model breaks, on one page")
    audit.add_argument("model", metavar="MODEL", help=_MODELS)
    audit.add_argument("--test", required=True, metavar="PATH", help=f"labelled images: {_IMAGES}")
    audit.add_argument("--train", metavar="PATH", help="its training images, to sharpen the monitor")
    audit.add_argument("--unfamiliar", metavar="PATH", help="images of none of its classes")
    audit.add_argument(
        "--out", type=Path, default=Path("runs/audit"), metavar="DIR", help="the folder (default: runs/audit)"
    )
    audit.add_argument("--changes", metavar="NAME,...", help="the families of changes (default: all nine)")
    audit.add_argument("--size", dest="search_size", metavar="N", help="search at most N test images")
    audit.add_argument("--against", metavar="AUDIT_DIR", help="compare with an earlier audit")
    audit.add_argument(
        "--require",
        action="extend",
        nargs="+",
        metavar="'KEY>=X'",
        help="exit 1 unless this holds in audit.json, such as 'against.accuracy>=-0.02'",
    )
    audit.add_argument("--junit", type=Path, metavar="FILE", help="also write the gates as JUnit XML")

    run = commands.add_parser("run", parents=[naming], help="run the study's notebooks and write report.html")
    run.add_argument(
        "--preset", choices=("paper", "quick"), default="paper", help="full size (default), or a small check"
    )
    run.add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: runs/PRESET)")
    run.add_argument("--stages", metavar="01-06,08", help="which notebooks to run (default: all)")
    run.add_argument("--model", help=f"study this model instead of training one: {_MODELS}")
    run.add_argument("--train", metavar="PATH", help=f"training images: {_IMAGES}")
    run.add_argument("--test", metavar="PATH", help="held-out images, in any of those forms")

    score = commands.add_parser(
        "score", parents=[trusting], help="score new images against a run or an audit"
    )
    score.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    score.add_argument("--model", help="where the folder's model is now, if it has moved")
    score.add_argument("images", type=Path, metavar="IMAGES")
    score.add_argument("--out", type=Path, metavar="CSV", help="where to write (default: standard output)")
    score.add_argument(
        "--false-alarm-rate",
        type=float,
        default=0.05,
        metavar="R",
        help="flag p-values up to this (default: 0.05)",
    )

    replay = commands.add_parser("replay", parents=[preparing], help="try a suite of failures on a model")
    replay.add_argument("suite", type=Path, metavar="SUITE")
    replay.add_argument(
        "--model", required=True, help=f"{_MODELS}; by default it is preprocessed as the suite's was"
    )
    replay.add_argument("--max-failure-rate", type=float, metavar="R", help="exit 1 if a larger share fails")
    replay.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")

    sweep = commands.add_parser(
        "sweep", help="run a grid of settings, on a local or an existing Dask cluster"
    )
    sweep.add_argument("file", type=Path, metavar="FILE.yml")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="the sweep's folder (default: runs/FILE)")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="an existing Dask scheduler")

    explore = commands.add_parser(
        "explore", parents=[trusting], help="open a finished run or audit in JupyterLab"
    )
    explore.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    return parser
