"""Each card needs its own compiled code, and has Dynamo's limits to itself."""

import pytest
import torch
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._dynamo.testing import CompileCounter

import fpar
from fpar._torch.compiler import capture
from tests import simulator
from tests.compiling import failures, fresh_compiler, without_inductor
from tests.helpers import randn, same

CARDS = [f"sim:{index}" for index in range(simulator.DEVICES)]


def loss(w, x):
    return (x @ w + torch.ones(1, device=x.device)).square().mean()


def lanes_with_compiled_code(call):
    """Return the result of `call`, and the lanes that ran compiled code in it."""
    with pytest.MonkeyPatch.context() as patch:
        lanes, original = set(), capture.LossGraph.__call__

        def noted(self, *inputs):
            lanes.add(fpar.axis_index())
            return original(self, *inputs)

        patch.setattr(capture.LossGraph, "__call__", noted)
        return call(), lanes


@pytest.mark.slow
def test_every_card_runs_compiled_code_with_uneven_shards_and_short_batches(monkeypatch, caplog):
    monkeypatch.setattr(capture, "_VERSIONS", 3)  # For one size, for any size, and for one row.
    step, w = fpar.grad_and_value(loss, devices=CARDS, compile=True), randn(5)
    with without_inductor() as graphs, torch._dynamo.config.patch(accumulated_recompile_limit=3):
        for rows in 16, 14, 9, 6, 3, 27:
            x = randn(rows, 5)
            on_card = w.to(CARDS[0]), x.to(CARDS[0])
            (grad, _), lanes = lanes_with_compiled_code(lambda args=on_card: step(*args))
            same(grad.cpu(), torch.func.grad(loss)(w, x))
            assert lanes == set(range(min(rows, len(CARDS))))
    assert len(graphs) == 3 * len(CARDS) and not failures(caplog)


def test_a_compiled_step_never_waits_for_a_card():
    step = fpar.grad_and_value(loss, devices=CARDS[:3], compile=True)
    w, x = randn(5).to(CARDS[0]), randn(8, 5).to(CARDS[0])
    with without_inductor():
        step(w, x)
        with simulator.checked(), simulator.counted() as counts:
            _, lanes = lanes_with_compiled_code(lambda: step(w, x))
    assert lanes == {0, 1, 2} and counts.host_syncs == []


def test_the_users_own_compile_has_its_limit_on_each_card_and_outside_lanes():
    counter = CompileCounter()
    compiled = torch.compile(lambda x: x * 2, backend=counter, fullgraph=True, dynamic=False)
    run = lambda rows: fpar.spmd(compiled, devices=CARDS)(torch.ones(4 * rows, device="sim:0"))
    with fresh_compiler(), torch._dynamo.config.patch(recompile_limit=2):
        for rows in 2, 3, 2:
            same(run(rows).cpu(), torch.full((4 * rows,), 2.0))
        assert counter.frame_count == 2 * len(CARDS)
        compiled(torch.ones(1))
        with pytest.raises(FailOnRecompileLimitHit):
            run(4)
