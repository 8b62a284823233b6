"""Run a command for only as long as standard input stays open: `python tether.py FOLDER COMMAND...`.

A worker holds the other end of the pipe, and the system closes it however the worker dies. The command,
its kernels and FOLDER then go too. This is run as a script, so that it loads nothing of the package.
"""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def main(folder: str, *command: str) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    abandoned = threading.Event()

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        abandoned.set()

    threading.Thread(target=watch, daemon=True).start()
    while child.poll() is None:
        if abandoned.wait(0.1):
            _kill_descendants()
            shutil.rmtree(folder, ignore_errors=True)
            return 1
    if child.returncode < 0:
        print(f"neuroprofile: the run was ended by signal {-child.returncode}, perhaps for lack of memory.")
    return child.returncode


def _kill_descendants() -> None:
    """One by one, since a kernel leaves its parent's process group."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=3)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
