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

from neuroprofile.cli_flags import parser_of_commands

DONE, GATE_FAILED, BAD_INPUT, STAGE_FAILED, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 3, 130, 141
_PREPROCESS_FLAGS = ("input_scale", "mean", "std", "bgr", "resize", "crop", "interpolation", "bits")
_SETTING_FLAGS = (
    *("model", "train", "test", "classes", "layer", *_PREPROCESS_FLAGS),
    *("unfamiliar", "changes", "search_size", "against", "require"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser_of_commands().parse_args(arguments)
    from neuroprofile.checks import StageFailed  # only now, since it brings NumPy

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
    from neuroprofile.files import write_text
    from neuroprofile.junit import junit_xml
    from neuroprofile.models.names import model_files
    from neuroprofile.run.audit.places import input_paths
    from neuroprofile.run.audit.runner import run_audit
    from neuroprofile.run.audit.settings import AuditSettings
    from neuroprofile.run.overwriting import require_spare
    from neuroprofile.run.settings import changed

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
    from neuroprofile.run.runner import run_study
    from neuroprofile.run.settings import changed, preset_settings
    from neuroprofile.run.stages import concerns, select_stages

    settings = changed(preset_settings(options.preset), _settings_given(options))
    stages = [name for name in select_stages(options.stages) if options.stages or concerns(name, settings)]
    folder = options.out or Path("runs", options.preset)
    with _terminated_as_interrupted():
        run_study(folder, options.preset, settings, stages, trust=options.trust_model)
    return DONE


def _score(options: argparse.Namespace) -> int:
    from neuroprofile.csv_tables import csv_text
    from neuroprofile.files import writing, written_whole
    from neuroprofile.models.names import model_files
    from neuroprofile.run.folder import Run
    from neuroprofile.run.overwriting import require_spare
    from neuroprofile.run.scoring import score_images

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
    from neuroprofile.changes import replay
    from neuroprofile.changes.suite import Suite
    from neuroprofile.files import write_text
    from neuroprofile.junit import junit_xml
    from neuroprofile.models.classifier import Classifier
    from neuroprofile.models.names import model_files
    from neuroprofile.run.overwriting import require_spare
    from neuroprofile.run.preprocessing import preprocess_under
    from neuroprofile.run.settings import changed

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
        write_text(options.junit, junit_xml(replay.junit_cases(outcome, suite.class_names)))
    _say(replay.failure_rates(outcome, suite.class_names), sys.stdout)
    if originals is not None:
        _say(replay.originals_accuracy(originals), sys.stdout)
        if caution := replay.originals_caution(originals):
            _say(f"Warning: {caution}")
    if limit is not None and outcome.failed.mean() > limit:
        _say(f"neuroprofile: that is above the --max-failure-rate of {limit:g}.")
        return GATE_FAILED
    return DONE


def _sweep(options: argparse.Namespace) -> int:
    from neuroprofile.run.sweep.runner import run_sweep

    failed = run_sweep(
        options.file, options.out or Path("runs", options.file.stem), scheduler=options.scheduler
    )
    return STAGE_FAILED if failed else DONE


def _explore(options: argparse.Namespace) -> int:
    from neuroprofile.explore.launch import open_explorer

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
    from neuroprofile.data.text_lines import numbered_lines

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
