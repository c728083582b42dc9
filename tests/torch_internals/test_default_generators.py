"""Kernels outside ATen draw from a device's default generator, whatever the lane's own is."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fpar
from tests.compiling import without_inductor
from tests.extension import assert_same_draws, checkpointed, mixed, noisy
from tests.helpers import CPUS

REFUSAL = r"default generator of .*one lane for each device"


def inputs(device="cpu"):
    w, x = torch.rand(16, dtype=torch.float64), torch.rand(7, 16, dtype=torch.float64)
    return w.to(device).requires_grad_(), x.to(device)


def in_the_step(fn, w, x, devices):
    loss = lambda w, x: checkpointed(fn)(w, x).sum()
    return fpar.grad_and_value(loss, devices=devices, reduction="sum")(w, x)


def after_the_map(fn, w, x, devices, reentrant=False):
    total = fpar.data_parallel(checkpointed(fn, reentrant), w, x, devices).sum()
    total.backward()
    return w.grad, total


def reentrant(fn, w, x, devices):
    return after_the_map(fn, w, x, devices, reentrant=True)


def nested_checkpoints(fn, w, x, devices):
    return after_the_map(lambda w, x: checkpointed(fn)(w, x) * x, w, x, devices)


def nested_map(fn, w, x, devices):
    inner = lambda w, x: fpar.data_parallel(checkpointed(fn), w, x, [x.device]) * x
    return after_the_map(inner, w, x, devices)


def around_the_map(fn, w, x, devices):
    total = checkpointed(lambda w, x: fpar.data_parallel(fn, w, x, devices) * x)(w, x).sum()
    return torch.autograd.grad(total, w)[0], total


def compiled_and_run_again(fn, w, x, devices):
    with without_inductor() as graphs:
        total = fpar.data_parallel(fn, w, x, devices, compile=True).sum()
        assert graphs
        return torch.autograd.grad(total, w, retain_graph=True)[0], total


BACKWARDS = [in_the_step, after_the_map, reentrant, nested_checkpoints, nested_map, around_the_map]
repeats_compiled_draws = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="compiled code may draw in another order"
)
BACKWARDS.append(
    pytest.param(compiled_and_run_again, marks=[pytest.mark.slow, repeats_compiled_draws])
)


@pytest.mark.parametrize("fn", [noisy, mixed])
@pytest.mark.parametrize("backward", BACKWARDS)
def test_a_single_cpu_lane_repeats_an_extensions_draws(backward, fn):
    totals = []
    for _ in range(2):
        w, x = inputs()
        grad, total = backward(fn, w, x, ["cpu"])
        assert_same_draws(grad, w, total)
        totals.append(total)
    assert totals[0] != totals[1]


@pytest.mark.parametrize("fn", [noisy, mixed])
@pytest.mark.parametrize("backward", BACKWARDS)
def test_cpu_lanes_refuse_to_recompute_an_extensions_draws(backward, fn):
    with pytest.raises(RuntimeError, match=REFUSAL):
        backward(fn, *inputs(), CPUS)


def test_an_op_that_names_the_default_generator_is_treated_alike():
    fn = lambda w, x: w * torch.rand(x.shape, generator=torch.default_generator)
    w, x = inputs()
    grad, total = in_the_step(fn, w, x, ["cpu"])
    assert_same_draws(grad, w, total)
    with pytest.raises(RuntimeError, match=REFUSAL):
        in_the_step(fn, w, x, CPUS)


def test_a_recomputation_leaves_the_default_generator_where_the_forward_pass_did():
    def next_draws(run):
        torch.manual_seed(0)
        fn = lambda w, x: run(mixed, w, x) + run(mixed, w, x)
        fpar.data_parallel(fn, *inputs(), ["cpu"]).sum().backward()
        return torch.rand(8)

    saved = next_draws(lambda *args: checkpoint(*args, use_reentrant=False))
    assert saved.equal(next_draws(lambda fn, *args: fn(*args)))


def test_cpu_lanes_may_run_an_extension_outside_their_checkpoints():
    def fn(w, x):
        return checkpoint(F.dropout, noisy(w, x), use_reentrant=False)

    w, x = inputs()
    total = fpar.data_parallel(fn, w, x, CPUS).sum()
    assert_same_draws(torch.autograd.grad(total, w)[0], w, total)


@pytest.mark.timeout(60)
def test_calls_from_other_threads_are_not_taken_for_an_extension():
    def call_from_another_thread():
        draw = lambda: fpar.parallel_apply(lambda: torch.rand(1), devices=["cpu"])
        (thread := threading.Thread(target=draw)).start()
        thread.join()

    def fn(w, x):
        call_from_another_thread()
        return F.dropout(w * x)

    w, x = inputs()
    grad, total = in_the_step(fn, w, x, CPUS)
    assert_same_draws(grad, w, total)


@pytest.mark.timeout(60)
def test_another_threads_draws_do_not_disturb_a_single_cpu_lanes_dropout():
    def fn(w, x):
        (thread := threading.Thread(target=torch.rand, args=(len(calls) + 1,))).start()
        calls.append(thread.join())
        return F.dropout(w * x)

    (w, x), calls = inputs(), []
    grad, total = in_the_step(fn, w, x, ["cpu"])
    assert_same_draws(grad, w, total)
