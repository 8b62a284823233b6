"""The flags of each subcommand."""

import argparse
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from neuroprofile.audit.settings import PREPROCESSING, AuditSettings
from neuroprofile.cli import commands

# The settings that have a flag of their own. --set reaches the others.
_INPUT_SETTINGS = (
    "test",
    "train",
    "classes",
    "label_column",
    "label_offset",
    "despite",
    "layer",
    *PREPROCESSING,
)
_AUDIT_SETTINGS = (
    "kind",
    "text_column",
    "feature_columns",
    "unfamiliar",
    "by",
    "group",
    "changes",
    "search_size",
    "against",
    "require",
)
# Where a setting's flag departs from `--its-name VALUE`.
_FLAGS: dict[str, dict[str, Any]] = {
    "bgr": {"action": argparse.BooleanOptionalAction},
    "require": {"action": "extend", "nargs": "+", "metavar": "'KEY>=X'"},
    "despite": {"action": "extend", "type": lambda text: text.split(","), "metavar": "CHECK,..."},
    "classes": {"metavar": "A,B,...|FILE"},
    "search_size": {"metavar": "N"},
}
# The backticks and the links of a setting's description, which is Markdown.
_MARKUP = re.compile(r"\[|\]\(.*?\)|`")
_FINISHED_FOLDER = "The folder of a finished audit or study run."
_MOVED_MODEL = (
    "The model's current path or file.py:function, if the folder has no copy and cannot find the model."
)


def build_parser() -> argparse.ArgumentParser:
    """The parser. Its result has the subcommand's function as `command`."""
    parser = argparse.ArgumentParser(
        prog="neuroprofile",
        description="Test a classifier's robustness, and estimate from its activations which predictions are wrong.",
        epilog="Start with audit. For the options of a command, run: neuroprofile COMMAND --help",
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for add_subcommand in (
        _add_audit,
        _add_run,
        _add_score,
        _add_export,
        _add_replay,
        _add_sweep,
        _add_explore,
    ):
        add_subcommand(subparsers)
    return parser


def _add_audit(subparsers: Any) -> None:
    add = _subcommand(subparsers, commands.audit, _INPUT_SETTINGS + _AUDIT_SETTINGS, required="test")
    add(
        "model",
        metavar="MODEL",
        help="The model to audit: a .keras, .h5, .onnx or .tflite file, file.py:function for a function that "
        "returns the model, or hf:NAME for a Hugging Face model.",
    )
    add(
        "--out",
        type=Path,
        default="runs/audit",
        metavar="DIR",
        help="The folder for the report and the other results (default: runs/audit).",
    )
    add("--junit", type=Path, metavar="FILE", help="Also write the result of each gate as JUnit XML.")


def _add_run(subparsers: Any) -> None:
    add = _subcommand(subparsers, commands.run, ("model", *_INPUT_SETTINGS))
    add(
        "--preset",
        choices=("paper", "quick"),
        default="paper",
        help="paper (the default) is the full study. quick is a small run that checks that everything works.",
    )
    add("--out", type=Path, metavar="DIR", help="The folder for the results (default: runs/PRESET).")
    add(
        "--changes", metavar="FILE.py:NAME,...", help="Your own transformations, to add to the built-in ones."
    )
    add("--detectors", metavar="FILE.py:NAME,...", help="Your own detectors, to add to the benchmark.")
    add("--stages", metavar="01-06,08", help="The numbers of the notebooks to run (default: all).")


def _add_score(subparsers: Any) -> None:
    add = _subcommand(subparsers, commands.score)
    add("run_dir", type=Path, metavar="RUN_DIR", help=_FINISHED_FOLDER)
    add(
        "images",
        type=Path,
        metavar="INPUTS",
        help="The inputs to score: a folder of images, an array file, or a table.",
    )
    add("--model", help=_MOVED_MODEL)
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="The .csv, .csv.gz or .parquet file for the table of scores (default: standard output).",
    )
    add(
        "--false-alarm-rate",
        type=float,
        default=0.05,
        metavar="R",
        help="Flag an input as out-of-distribution if its p-value is at most R. This is the false-positive rate "
        "on inputs like the test set (default: 0.05).",
    )
    add(
        "--max-error",
        type=float,
        metavar="X",
        help="The target for the error rate among accepted predictions (default: 0.02).",
    )
    _add_max_missed(add)
    add(
        "--on-alarm",
        choices=("reject", "adapt"),
        default="reject",
        help="What to do if the inputs have shifted from the test set. reject (the default) accepts nothing until "
        "labels support a new risk threshold. adapt estimates a threshold without labels, and can miss the target.",
    )
    add(
        "--spot-checks",
        type=int,
        metavar="N",
        help="Mark a random sample of N rows of the table, for a person to label.",
    )
    add(
        "--labels",
        type=Path,
        metavar="TABLE",
        help="The table that an earlier call wrote for these inputs, with its 'label' column filled in. "
        "The accuracy is then measured from those labels.",
    )
    add(
        "--label-column",
        metavar="NAME",
        help="The column of INPUTS that holds the labels (default: a column named label, class or similar).",
    )
    add(
        "--text-column",
        metavar="NAME",
        help="The column of INPUTS that holds the texts (default: the one that the audit used).",
    )
    add(
        "--ignore-labels",
        action="store_true",
        help="Ignore any labels that come with the inputs, such as the names of subfolders.",
    )
    add(
        "--require",
        action="append",
        default=[],
        metavar="'accuracy>=X'",
        help="Exit with status 1 unless the lower bound of the accuracy's 95%% interval meets this condition.",
    )
    add("--workers", type=int, metavar="N", help="Score the inputs in N parallel processes.")
    add("--scheduler", metavar="ADDRESS", help="Score the inputs on the Dask cluster at this address.")


def _add_export(subparsers: Any) -> None:
    add = _subcommand(subparsers, commands.export)
    add("audit", type=Path, metavar="AUDIT", help="The folder of a finished audit.")
    add("--out", type=Path, required=True, metavar="FILE.onnx", help="The ONNX file to write.")
    add(
        "--max-error",
        type=float,
        default=0.02,
        metavar="X",
        help="The target for the error rate among accepted predictions. It sets the risk threshold that is "
        "stored in the file (default: 0.02).",
    )
    _add_max_missed(add)
    add("--model", help=_MOVED_MODEL)


def _add_replay(subparsers: Any) -> None:
    add = _subcommand(subparsers, commands.replay, ("model", *PREPROCESSING), required="model")
    add("suite", type=Path, metavar="SUITE", help="The suite.npz from the folder of an audit or a study run.")
    add(
        "--max-failure-rate",
        type=float,
        metavar="R",
        help="Exit with status 1 if the model misclassifies more than this fraction of the cases.",
    )
    add("--junit", type=Path, metavar="FILE", help="Also write the result of each case as JUnit XML.")


def _add_sweep(subparsers: Any) -> None:
    add = _subcommand(subparsers, commands.sweep)
    add("file", type=Path, metavar="FILE.yml", help="A YAML file that lists the settings to vary.")
    add("--out", type=Path, metavar="DIR", help="The folder for the results (default: runs/FILE).")
    add(
        "--scheduler",
        metavar="ADDRESS",
        help="Run on the Dask cluster at this address (default: start a local cluster).",
    )


def _add_explore(subparsers: Any) -> None:
    add = _subcommand(subparsers, commands.explore)
    add("run_dir", type=Path, metavar="RUN_DIR", help=_FINISHED_FOLDER)


def _add_max_missed(add: Callable[..., object]) -> None:
    """Add --max-missed, whose value is a list of pairs (class name, share)."""
    add(
        "--max-missed",
        type=_class_and_share,
        action="append",
        default=[],
        metavar="CLASS=X",
        help="The largest fraction of the inputs of CLASS that may be misclassified and still accepted, "
        "as in defect=0.1. Repeat the flag for more classes.",
    )


def _class_and_share(text: str) -> tuple[str, float]:
    """The last = counts, since a class name may contain one."""
    name, _, share = text.rpartition("=")
    if name:
        with suppress(ValueError):
            return name, float(share)
    raise argparse.ArgumentTypeError(f"give a class name and a fraction, as in defect=0.1, not {text!r}")


def _subcommand(
    subparsers: Any, command: Callable[..., int], settings: Iterable[str] = (), required: str | None = None
) -> Callable[..., object]:
    """Add a subcommand, with a flag for each of `settings`, and return its `add_argument`.

    `required` names a setting whose flag must be given.
    """
    description = str(command.__doc__)
    summary = description.partition("\n")[0]
    parser = subparsers.add_parser(command.__name__, help=summary, description=description)
    parser.set_defaults(command=command)
    add = parser.add_argument
    for name in settings:
        meaning = _MARKUP.sub("", str(AuditSettings.model_fields[name].description))
        flag = "--size" if name == "search_size" else f"--{name.replace('_', '-')}"
        add(flag, dest=name, required=name == required, help=meaning, **_FLAGS.get(name, {}))
    add(
        "--trust-model",
        action="store_true",
        help="Allow code from the model's files, or from your own transformations and detectors, to run. "
        "This is needed for file.py:function and for Keras Lambda layers. Use it only with files that you trust.",
    )
    if command in (commands.audit, commands.run):
        add(
            "--set",
            action="extend",
            nargs="+",
            default=[],
            metavar="NAME=VALUE",
            help="Change any setting that docs/settings.md lists, as in --set seed=1 max_rotation=15.",
        )
    return add
