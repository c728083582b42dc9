"""These tests run in each of three processes on simulated cards: `pytest --backend=sim-job`."""

import pytest
import torch

import fpar
from tests import simulator


@pytest.fixture
def job():
    """A new job for each test, so that none has another's plans or deferred checks."""
    fpar.distributed.shutdown()
    with simulator.checked():
        yield fpar.distributed.init(timeout=20)
    torch.distributed.barrier()


@pytest.fixture
def me(job):
    return fpar.distributed.process_index()


@pytest.fixture
def card(job, me):
    return job[me]
