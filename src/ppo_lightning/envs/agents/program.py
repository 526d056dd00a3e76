"""Running `env.command` for one episode, so that none of its processes outlives the episode or the trainer."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from tempfile import TemporaryFile
from threading import Thread
from typing import Any, cast

import psutil

from ppo_lightning.user_code.calling import Failure

KEEPER = ("/bin/sh", "-c", "trap '' HUP INT TERM USR1 USR2; read _; kill -s KILL 0")
"""Leads the program's process group, and kills the group when its input ends, even because the trainer was killed."""
KEPT_BYTES = 2**16
SHOWN_CHARACTERS = 2000
DRAINING_SECONDS = 1


class Program:
    def __init__(self, command: Sequence[str], folder: str | None, variables: Mapping[str, str], row: bytes) -> None:
        """Start the program, with `row` on its standard input."""
        self._keeper = subprocess.Popen(KEEPER, stdin=subprocess.PIPE, process_group=0)
        try:
            with TemporaryFile() as given:
                given.write(row)
                given.seek(0)
                self._process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env={**os.environ, **variables},
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    process_group=self._keeper.pid,
                )
        except BaseException:
            self._end_group()
            raise
        self._output = _Tail(cast(BufferedReader, self._process.stdout))
        self._errors = _Tail(cast(BufferedReader, self._process.stderr))

    def result(self) -> Any:
        """Wait for the program. Return the value on the last line of its output, or a `Failure`."""
        status = self._process.wait()
        self._end_group()
        output = self._output.text().strip()
        if status:
            how = f"ended with status {status}" if status > 0 else f"was killed by signal {-status}"
            return Failure(f"{how}.\n{(self._errors.text().strip() or output)[-SHOWN_CHARACTERS:]}".strip())
        line = output.splitlines()[-1].strip() if output else "null"
        with suppress(ValueError):
            return float(line)
        with suppress(ValueError, RecursionError):
            return json.loads({"None": "null", "True": "true", "False": "false"}.get(line, line))
        return line

    def kill(self) -> None:
        """End the program and all that it has started, including any processes that have left its group."""
        descendants = []
        if self._process.returncode is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        self._end_group()

    def _end_group(self) -> None:
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        self._keeper.wait()


class _Tail:
    """Reads a pipe on a thread of its own, and keeps only the end, so that a program may print any amount."""

    def __init__(self, pipe: BufferedReader) -> None:
        self._kept = b""
        self._thread = Thread(target=self._read, args=(pipe,), daemon=True)
        self._thread.start()

    def text(self) -> str:
        self._thread.join(DRAINING_SECONDS)  # A daemon that the program has started may hold the pipe open.
        return self._kept.decode(errors="replace")

    def _read(self, pipe: BufferedReader) -> None:
        with pipe:
            while chunk := pipe.read1(KEPT_BYTES):
                self._kept = (self._kept + chunk)[-KEPT_BYTES:]
