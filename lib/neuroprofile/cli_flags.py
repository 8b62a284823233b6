"""The commands' flags and their help."""

import argparse
from pathlib import Path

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
