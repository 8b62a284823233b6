"""The exit statuses of the command, and its way of printing. docs/run-folder.md explains the statuses."""

import os
import sys
from typing import TextIO

DONE = 0
GATE_FAILED = 1
BAD_INPUT = 2  # as argparse gives for a wrong flag
STAGE_FAILED = 3
INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
PIPE_CLOSED = 141  # 128 + SIGPIPE


def say(text: str, stream: TextIO | None = None, *, end: str = "\n") -> None:
    """Print a message, by default to standard error. If its reader has left, the command still goes on."""
    stream = stream or sys.stderr
    try:
        print(text, end=end, file=stream, flush=True)
    except BrokenPipeError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Point a closed pipe at the null device. Otherwise Python writes to it at exit, and changes the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
