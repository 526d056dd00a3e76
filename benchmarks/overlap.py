"""Time a PPO step with and without `ppo.staleness=1`, where sampling and updating each take about a second.

The update is real work on a toy model. The server is the tests' small one, in a process of its own, and waits.
"""

import multiprocessing
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from gpu_check import Checks
from shapes import write_model

STEPS, SECONDS = 8, 1.0


def serve(folder: str, pipe: Connection) -> None:
    sys.path.append(str(Path(__file__).parent.parent))
    from tests.engines.server import running

    def wait(route: str, body: Any) -> None:
        time.sleep(SECONDS * (route == "/v1/completions"))

    torch.set_num_threads(1)
    with running(folder) as server:
        server.before = wait
        pipe.send(server.url)
        pipe.recv()


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_model(toy := Path(folder, "toy"), "toy")
        here, there = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=serve, args=(str(toy), there), daemon=True).start()
        engine = {"kind": "vllm", "url": here.recv()}

        def seconds(staleness: int, epochs: int, steps: int = STEPS) -> dict[str, float]:
            ppo = {"rollout_size": 4, "epochs": epochs, "staleness": staleness}
            # The first two steps check the server.
            timed = Checks(Path(folder), "cpu").train(2 + steps, {"engine": engine, "ppo": ppo})[1][2:]
            return {phase: fmean(step[f"time/{phase}_s"] for step in timed) for phase in ("sample", "update", "step")}

        epochs = round(10 * SECONDS / seconds(0, 10, steps=1)["update"])
        plain, overlapped = seconds(0, epochs), seconds(1, epochs)
        here.send("stop")
    for name, phases in {"ppo.staleness=0": plain, "ppo.staleness=1": overlapped}.items():
        print(name, *(f"{phase} {value:.2f} s" for phase, value in phases.items()), sep="  ")
    print(f"With overlap, a step takes {overlapped['step'] / plain['step']:.2f} of the time.")


if __name__ == "__main__":
    main()
