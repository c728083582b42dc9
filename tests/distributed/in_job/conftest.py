"""These tests run in each of three processes at once: `pytest --backend=gloo`."""

import pytest
import torch

import fpar


@pytest.fixture
def job():
    yield fpar.distributed.init(backend="gloo", timeout=20)
    torch.distributed.barrier()  # A test that fails in one process must not upset the next.


@pytest.fixture
def me(job):
    return fpar.distributed.process_index()
