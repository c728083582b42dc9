"""Meshes of the contract's lanes. In a job, run these with `--processes` of at least 4."""

import itertools
import math

import pytest

import fpar


@pytest.fixture
def make_mesh(lanes):
    """Make a mesh by repeating the lanes' devices, or from the first of a job's."""

    def make(**sizes):
        count = math.prod(sizes.values())
        if fpar.distributed.process_count() == 1:
            return fpar.Mesh(itertools.islice(itertools.cycle(lanes.devices), count), **sizes)
        if count > len(lanes.devices):
            pytest.skip(f"it needs {count} processes")
        return fpar.Mesh(lanes.devices[:count], **sizes)

    return make


@pytest.fixture
def mesh(make_mesh):
    return make_mesh(data=2, model=3)
