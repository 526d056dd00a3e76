"""Two processes that stay alive between tests, and run a command as two ranks under torchrun or srun would."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.helpers import run_as_rank

TIME_OUT = 90


class Pair:
    pools = ()

    def __call__(self, *arguments, fails=False, launcher="torchrun"):
        self.pools = self.pools or [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
        job = find_free_network_port(), Path.cwd(), [*map(str, arguments)], launcher
        try:
            ranks = [pool.submit(run_as_rank, rank, *job) for rank, pool in enumerate(self.pools)]
            results = [rank.result(TIME_OUT) for rank in ranks]
        except BaseException:
            self.close()
            raise
        assert all(bool(result.status) == fails for result in results), results
        return results

    def close(self):
        for process in (process for pool in self.pools for process in pool._processes.values()):
            process.kill()
        self.pools = ()


@pytest.fixture(scope="session")
def two_ranks():
    yield (pair := Pair())
    pair.close()
