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
}
# The backticks and the links of a setting's description, which is Markdown.
_MARKUP = re.compile(r"\[|\]\(.*?\)|`")


def build_parser() -> argparse.ArgumentParser:
    """The parser. Its result has the subcommand's function as `command`."""
    question = "When a neural network gets an input wrong, did its inner activity give that away?"
    parser = argparse.ArgumentParser(prog="neuroprofile", description=question)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    add = _subcommand(subparsers, commands.audit, _INPUT_SETTINGS + _AUDIT_SETTINGS, required="test")
    add("model", metavar="MODEL", help="A .keras, .h5, .onnx or .tflite file, file.py:function or hf:NAME")
    add("--out", type=Path, default="runs/audit", metavar="DIR", help="The folder (default: runs/audit)")
    add("--junit", type=Path, metavar="FILE", help="Also write the gates as JUnit XML")

    add = _subcommand(subparsers, commands.run, ("model", *_INPUT_SETTINGS))
    add("--preset", choices=("paper", "quick"), default="paper", help="Full size (default), or a small check")
    add("--out", type=Path, metavar="DIR", help="The run folder (default: runs/PRESET)")
    add("--changes", metavar="FILE.py:NAME,...", help="Transformations of your own to add")
    add("--detectors", metavar="FILE.py:NAME,...", help="Detectors of your own to add")
    add("--stages", metavar="01-06,08", help="Which notebooks to run (default: all)")

    add = _subcommand(subparsers, commands.score)
    add("run_dir", type=Path, metavar="RUN_DIR")
    add("images", type=Path, metavar="INPUTS")
    add("--model", help="Where the folder's model is now, if it has moved")
    add("--out", type=Path, metavar="FILE", help="A .csv, .csv.gz or .parquet (default: standard output)")
    add("--false-alarm-rate", type=float, default=0.05, metavar="R", help="Flag p-values up to this (0.05)")
    add("--max-error", type=float, metavar="X", help="The share of accepted answers that may be wrong (0.02)")
    _add_max_missed(add)
    meaning = "Under an alarm, accept only what labels support (default), or guess a threshold"
    add("--on-alarm", choices=("reject", "adapt"), default="reject", help=meaning)
    add("--spot-checks", type=int, metavar="N", help="Mark a random sample of N rows for labelling")
    add("--labels", type=Path, metavar="TABLE", help="The table of these inputs, with its labels filled in")
    add(
        "--label-column",
        metavar="NAME",
        help="A table's column of labels (default: label, class or the like)",
    )
    add("--text-column", metavar="NAME", help="A table's column of texts, if it is not the audit's")
    add("--ignore-labels", action="store_true", help="Do not use the labels that come with the inputs")
    meaning = "Exit 1 unless the low end of the accuracy's interval holds"
    add("--require", action="append", default=[], metavar="'accuracy>=X'", help=meaning)
    add("--workers", type=int, metavar="N", help="Spread the inputs over so many processes")
    add("--scheduler", metavar="ADDRESS", help="Or over the workers of an existing Dask scheduler")

    add = _subcommand(subparsers, commands.export)
    add("audit", type=Path, metavar="AUDIT")
    add("--out", type=Path, required=True, metavar="FILE.onnx", help="Where to write")
    add("--max-error", type=float, default=0.02, metavar="X", help="For the file's own threshold (0.02)")
    _add_max_missed(add)
    add("--model", help="Where the audit's model is now, if it has moved")

    add = _subcommand(subparsers, commands.replay, ("model", *PREPROCESSING), required="model")
    add("suite", type=Path, metavar="SUITE")
    add("--max-failure-rate", type=float, metavar="R", help="Exit 1 if a larger share fails")
    add("--junit", type=Path, metavar="FILE", help="Also write JUnit XML")

    add = _subcommand(subparsers, commands.sweep)
    add("file", type=Path, metavar="FILE.yml")
    add("--out", type=Path, metavar="DIR", help="The sweep's folder (default: runs/FILE)")
    add("--scheduler", metavar="ADDRESS", help="An existing Dask scheduler")

    add = _subcommand(subparsers, commands.explore)
    add("run_dir", type=Path, metavar="RUN_DIR")
    return parser


def _add_max_missed(add: Callable[..., object]) -> None:
    """Add --max-missed, whose value is a list of pairs (class name, share)."""
    meaning = "The share of a class that may be accepted under another class. Repeat it for further classes"
    add("--max-missed", type=_class_and_share, action="append", default=[], metavar="CLASS=X", help=meaning)


def _class_and_share(text: str) -> tuple[str, float]:
    """The last = counts, since a class name may contain one."""
    name, _, share = text.rpartition("=")
    if name:
        with suppress(ValueError):
            return name, float(share)
    raise argparse.ArgumentTypeError(f"give a class name and a share, as in defect=0.1, not {text!r}")


def _subcommand(
    subparsers: Any, command: Callable[..., int], settings: Iterable[str] = (), required: str | None = None
) -> Callable[..., object]:
    """Add a subcommand, with a flag for each of `settings`, and return its `add_argument`.

    `required` names a setting whose flag must be given.
    """
    parser = subparsers.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
    parser.set_defaults(command=command)
    add = parser.add_argument
    for name in settings:
        meaning = _MARKUP.sub("", str(AuditSettings.model_fields[name].description))
        flag = "--size" if name == "search_size" else f"--{name.replace('_', '-')}"
        add(flag, dest=name, required=name == required, help=meaning, **_FLAGS.get(name, {}))
    add("--trust-model", action="store_true", help="Let your model, changes and detectors run their code")
    if command in (commands.audit, commands.run):
        add("--set", action="extend", nargs="+", default=[], metavar="NAME=VALUE", help="Any setting")
    return add
