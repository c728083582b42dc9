"""A trace asks of a device only what every accelerator has."""

import torch

import fpar
from tests.helpers import same

from . import counted


def test_trace_waits_for_events_because_mps_cannot_synchronize_a_stream():
    w, x = torch.tensor(2.0, device="sim:0"), torch.arange(7.0, device="sim:0")
    loss = lambda w, x: fpar.psum((w * x).sum())
    step = fpar.grad_and_value(loss, devices=["sim:0", "sim:1", "sim:0"])
    with counted() as counts, fpar.trace() as t:
        step(w, x)
        found = step(w, x)
    assert set(counts.host_syncs) == {"event"}
    same(found, (torch.tensor(21.0), torch.tensor(42.0)))
    assert "Too many lanes" not in repr(t)
