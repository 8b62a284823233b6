"""The `neuroprofile` command: `parser` has its flags, and `commands` what each subcommand does.

This is the only package that may import `study`.
"""

import argparse
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from neuroprofile.checks import StageFailed
from neuroprofile.cli.console import BAD_INPUT, INTERRUPTED, PIPE_CLOSED, STAGE_FAILED, discard, say
from neuroprofile.cli.parser import build_parser
from neuroprofile.display import printable
from neuroprofile.storage.junit import remove_earlier


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, by default that of `sys.argv`. Errors become a message and the exit status that is returned."""
    _remove_earlier_junit(arguments)
    options = build_parser().parse_args(arguments)
    # SIGTERM is treated like Ctrl-C, so that the notebooks' kernels are stopped too.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            say_once = cache(say)
            warnings.showwarning = lambda message, *_, **__: say_once(f"Warning: {printable(str(message))}")
            return options.command(options)
    except BrokenPipeError:  # the reader, such as head, left before the work was done
        discard(sys.stdout)
        say("", end="")  # finds out whether standard error was the same pipe
        return PIPE_CLOSED
    except (ValueError, OSError, StageFailed) as error:
        say(f"neuroprofile: {error}")
        return STAGE_FAILED if isinstance(error, StageFailed) else BAD_INPUT
    except MemoryError as error:
        say(f"neuroprofile: out of memory ({str(error) or 'no detail'}). Use fewer or smaller inputs.")
        return STAGE_FAILED
    except KeyboardInterrupt:
        say("neuroprofile: interrupted")
        return INTERRUPTED
    except Exception:  # Python's own status for these is that of a failed gate
        say(traceback.format_exc())
        return STAGE_FAILED
    finally:
        signal.signal(signal.SIGTERM, usual_handler)


def _remove_earlier_junit(arguments: Sequence[str] | None) -> None:
    """This reads --junit on its own, since the other arguments may be wrong, and no old results may stay then."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--junit", type=Path, nargs="?")
    options, _ = parser.parse_known_args(arguments)
    with suppress(OSError):
        remove_earlier(options.junit)
