"""Running `env.command` for one episode, so that none of its processes outlives the rollout or the trainer."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from tempfile import TemporaryFile
from threading import Thread
from typing import Any, cast
from uuid import uuid4

from ppo_lightning.envs.agents import reaper
from ppo_lightning.user_code.calling import Failure

KEPT_BYTES = 2**20
SHOWN_CHARACTERS = 2000
DRAINING_SECONDS = 2


@contextmanager
def reaping() -> Iterator[dict[str, str]]:
    """Yield an environment variable. Each process that has it is killed at the end, even if the trainer has died."""
    variable = f"PPO_LIGHTNING_ROLLOUT_{uuid4().hex}"
    command = sys.executable, "-P", reaper.__file__, variable
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield {variable: "1"}


class Program:
    def __init__(self, command: Sequence[str], folder: str | None, variables: Mapping[str, str], row: bytes) -> None:
        """Start the program with `row` on its standard input, in a session of its own, which Ctrl-C cannot reach."""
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
                start_new_session=True,
            )
        self._output = _Tail(cast(BufferedReader, self._process.stdout))
        self._errors = _Tail(cast(BufferedReader, self._process.stderr))
        self._is_killed = False

    def result(self) -> Any:
        """Wait for the program. Return the value on the last line of its output, or a `Failure`."""
        status = self._process.wait()
        self.kill()
        output = self._output.text()
        if status:
            how = f"ended with status {status}" if status > 0 else f"was killed by signal {-status}"
            return Failure(f"{how}.\n{(self._errors.text() or output)[-SHOWN_CHARACTERS:]}".strip())
        earlier, _, line = output.rpartition("\n")  # JSON may hold other characters at which `splitlines` splits.
        if self._output.is_cut and not earlier:
            return Failure(f"ended its output with a line of more than {KEPT_BYTES} bytes.")
        with suppress(ValueError):
            return float(line)
        with suppress(ValueError, RecursionError):
            return json.loads({"": "null", "None": "null", "True": "true", "False": "false"}.get(line.strip(), line))
        return line

    def kill(self) -> None:
        """End the program's process group. Processes that have left the group are ended by `reaping`."""
        if not self._is_killed:
            self._is_killed = True
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)


class _Tail:
    """Reads a pipe on a thread of its own, and keeps only the end, so that a program may print any amount."""

    def __init__(self, pipe: BufferedReader) -> None:
        self.is_cut = False
        self._kept = bytearray()
        self._thread = Thread(target=self._read, args=(pipe,), daemon=True)
        self._thread.start()

    def text(self) -> str:
        self._thread.join(DRAINING_SECONDS)  # A daemon that the program has started may hold the pipe open.
        return self._kept.decode(errors="replace").strip()

    def _read(self, pipe: BufferedReader) -> None:
        with pipe:
            while chunk := pipe.read1():
                self._kept += chunk
                self.is_cut |= len(self._kept) > KEPT_BYTES
                del self._kept[:-KEPT_BYTES]
