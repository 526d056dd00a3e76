"""A process of its own for the simulated accelerator, which changes torch's global settings for good."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import run_on_simulated_device


@pytest.fixture(scope="session")
def simulator():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def on_device(simulator):
    """Call a function of `jobs.py` in that process."""
    return lambda name, *args, **kwargs: simulator.submit(
        run_on_simulated_device, name, Path.cwd(), args, kwargs
    ).result()
