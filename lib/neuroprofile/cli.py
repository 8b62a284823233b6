"""The `neuroprofile` command. Each subcommand imports what it needs, so that --help answers at once."""

import argparse
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

DONE, GATE_FAILED, BAD_INPUT, STAGE_FAILED, INTERRUPTED = 0, 1, 2, 3, 130
_PREPROCESS_FLAGS = ("input_scale", "mean", "std", "bgr", "resize", "crop", "interpolation")
_SETTING_FLAGS = ("model", "train", "test", "classes", "layer", *_PREPROCESS_FLAGS)
_MODELS = "a .keras, .h5, .onnx or .tflite file, file.py:function or hf:OWNER/NAME"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.command(options)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        sys.stderr.close()
        return DONE
    except (ValueError, OSError) as error:
        _say(f"neuroprofile: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        _say("neuroprofile: interrupted")
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neuroprofile",
        description="When a neural network gets an input wrong, did its inner activity give that away?",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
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
    group.add_argument("--interpolation", metavar="NAME", help="bilinear, bicubic, nearest or lanczos")

    run = commands.add_parser("run", parents=[preparing], help="run the notebooks and write report.html")
    run.set_defaults(command=_run)
    run.add_argument(
        "--preset", choices=("paper", "quick"), default="paper", help="full size (default), or a small check"
    )
    run.add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: runs/PRESET)")
    run.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="NAME=VALUE", help="change settings"
    )
    run.add_argument("--stages", metavar="01-06,08", help="which notebooks to run (default: all)")
    run.add_argument("--model", help=f"study this model instead of training one: {_MODELS}")
    run.add_argument(
        "--train", metavar="PATH", help="training images: IDX, npy, npz, CSV or a folder per class"
    )
    run.add_argument("--test", metavar="PATH", help="held-out images, in any of those forms")
    run.add_argument(
        "--classes",
        metavar="A,B,...|FILE",
        help="class names in the order of the model's outputs, or a file with one a line",
    )
    run.add_argument(
        "--layer", metavar="NAME", help="the layer to profile (default: what feeds the output layer)"
    )

    score = commands.add_parser("score", parents=[trusting], help="score new images against a finished run")
    score.set_defaults(command=_score)
    score.add_argument("run_dir", type=Path, metavar="RUN_DIR")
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
    replay.set_defaults(command=_replay)
    replay.add_argument("suite", type=Path, metavar="SUITE")
    replay.add_argument(
        "--model", required=True, help=f"{_MODELS}; by default it is preprocessed as the suite's was"
    )
    replay.add_argument(
        "--max-failure-rate", type=float, default=1.0, metavar="R", help="exit 1 if a larger share fails"
    )
    replay.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")

    sweep = commands.add_parser(
        "sweep", help="run a grid of settings, on a local or an existing Dask cluster"
    )
    sweep.set_defaults(command=_sweep)
    sweep.add_argument("file", type=Path, metavar="FILE.yml")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="the sweep's folder (default: runs/FILE)")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="an existing Dask scheduler")

    explore = commands.add_parser("explore", parents=[trusting], help="open a finished run in JupyterLab")
    explore.set_defaults(command=_explore)
    explore.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    return parser


def _run(options: argparse.Namespace) -> int:
    from neuroprofile.run.execution import StageFailed
    from neuroprofile.run.runner import run_study
    from neuroprofile.run.settings import changed, preset_settings
    from neuroprofile.run.stages import concerns, select_stages

    changes: dict[str, object] = {}
    for item in options.set:
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {item!r}.")
        changes[name] = value
    changes |= {name: value for name in _SETTING_FLAGS if (value := getattr(options, name)) is not None}
    if options.classes and "," not in options.classes and Path(options.classes).is_file():
        changes["classes"] = Path(options.classes).read_text(encoding="utf-8-sig").strip().splitlines()
    settings = changed(preset_settings(options.preset), changes)
    stages = [name for name in select_stages(options.stages) if options.stages or concerns(name, settings)]
    folder = options.out or Path("runs", options.preset)
    # Treated as Ctrl-C, so that the kernels are stopped too.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_study(folder, options.preset, settings, stages, trust=options.trust_model)
    except StageFailed as error:
        _say(f"neuroprofile: {error}")
        return STAGE_FAILED
    finally:
        signal.signal(signal.SIGTERM, usual)
    return DONE


def _score(options: argparse.Namespace) -> int:
    from neuroprofile.csv_tables import csv_text
    from neuroprofile.files import written_whole
    from neuroprofile.run.folder import Run
    from neuroprofile.run.scoring import score_images

    if options.out and options.out.resolve() == options.images.resolve():
        raise ValueError(f"--out would write over the images in {options.images}. Choose another file.")
    run = Run(options.run_dir, trust=options.trust_model)
    tables = score_images(run, options.images, false_alarm_rate=options.false_alarm_rate, say=_say)
    with ExitStack() as stack:
        stream = sys.stdout
        if options.out:
            scratch = stack.enter_context(written_whole(options.out))
            stream = stack.enter_context(scratch.open("w", encoding="utf-8", newline=""))
        for number, table in enumerate(tables):
            stream.write(csv_text(table, header=number == 0))
    return DONE


def _replay(options: argparse.Namespace) -> int:
    from neuroprofile.changes.replay import failure_rates, junit_xml
    from neuroprofile.changes.suite import Suite
    from neuroprofile.files import write_text
    from neuroprofile.models.classifier import Classifier
    from neuroprofile.run.preprocessing import preprocess_under
    from neuroprofile.run.settings import changed

    if not 0 <= options.max_failure_rate <= 1:
        raise ValueError(f"--max-failure-rate is a share from 0 to 1, not {options.max_failure_rate:g}.")
    suite = Suite.load(options.suite)
    flags = changed({}, {name: getattr(options, name) for name in _PREPROCESS_FLAGS})
    net = Classifier(options.model, trust=options.trust_model)
    net.preprocess = suite.preprocess
    if (own := net.backend.preprocess) and own != suite.preprocess and net.identity() != suite.identity:
        _say("This is not the suite's model, so it is preprocessed as its own configuration says.")
        net.preprocess = own
    net.preprocess = preprocess_under(flags, net.preprocess)
    outcome = suite.replay(net)
    if options.junit:
        write_text(options.junit, junit_xml(outcome, suite.class_names))
    print(failure_rates(outcome, suite.class_names))
    if outcome.failed.mean() > options.max_failure_rate:
        _say(f"neuroprofile: that is above the --max-failure-rate of {options.max_failure_rate:g}.")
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


def _say(text: str) -> None:
    print(text, file=sys.stderr)
