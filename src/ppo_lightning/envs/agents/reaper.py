"""A script that waits for the end of its input, and then kills every process that has a given environment variable.

Its input is a pipe from the trainer, and so also ends if the trainer is killed. It imports nothing of the project.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil

SWEEPS = 5
"""A process may start another while it is being killed."""


def sweep(variable: str) -> bool:
    """Kill the process group of each marked process, whose children may have cleared their variables."""
    marked = [
        process.pid for process in psutil.process_iter(["environ"]) if variable in (process.info["environ"] or ())
    ]
    for pid in marked:
        with suppress(OSError):
            os.killpg(os.getpgid(pid), signal.SIGKILL)
    return bool(marked)


def main(variable: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # A scheduler sends its warning to every process of a job.
    sys.stdin.buffer.read()
    for _ in range(SWEEPS):
        if not sweep(variable):
            break


if __name__ == "__main__":
    main(sys.argv[1])
