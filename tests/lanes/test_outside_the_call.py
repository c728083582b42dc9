"""A call changes nothing outside it: not torch's behaviour, its switches, or the caller's modes."""

import contextlib
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fpar
from tests.helpers import CPUS, run_script, same


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_plain_torch_is_the_same_before_and_after_a_first_map():
    script = "from tests import plain_torch; plain_torch.main({!r})"
    before, after = run_script(script.format("dynamo first"), 190).splitlines()
    (late,) = run_script(script.format("map first"), 190).splitlines()
    assert after == before
    assert late == before


def switches():
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        (cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32),
        (
            torch.get_float32_matmul_precision(),
            cuda.matmul.allow_tf32,
            torch.backends.mkldnn.enabled,
        ),
        (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
        is_in_torch_dispatch_mode(),
    )


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


CONTEXTS = {
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "cudnn": lambda: torch.backends.cudnn.flags(enabled=False, benchmark=True, allow_tf32=False),
    "matmul": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "deterministic": lambda: setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "dispatch mode": lambda: FlopCounterMode(display=False),
    "dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.double),
}


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("name", CONTEXTS)
def test_switches_that_overlapping_lanes_set_are_restored(name, error):
    def fn():
        with contextlib.ExitStack() as stack:
            for action in lambda: stack.enter_context(CONTEXTS[name]()), stack.close:
                for turn in range(3):  # First in, first out: the last restores what the second set.
                    if turn == fpar.axis_index():
                        action()
                    fpar.barrier()
        if error:
            raise error

    before = switches()
    with pytest.raises(error) if error else contextlib.nullcontext():
        fpar.parallel_apply(fn, devices=CPUS)
    assert switches() == before


def settings():
    tiny = (torch.full((), 1e-30) * 1e-10).item()
    return torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled(), tiny


def change_settings(changed):
    torch.set_autocast_dtype("cpu", torch.half if changed else torch.bfloat16)
    torch.set_autocast_cache_enabled(not changed)
    torch.set_flush_denormal(changed)


def test_every_lane_has_the_callers_settings_and_keeps_none_of_its_own():
    in_lanes = lambda fn: list(fpar.parallel_apply(fn, devices=CPUS))
    usual = settings()
    in_lanes(lambda: change_settings(True))
    assert [settings(), *in_lanes(settings)] == [usual] * 4
    try:
        change_settings(True)
        assert in_lanes(settings) == [settings()] * 3 and settings() != usual
    finally:
        change_settings(False)
    assert in_lanes(settings) == [usual] * 3


def modes():
    y = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    threaded = torch.autograd.is_multithreading_enabled()
    return y.dtype, y.requires_grad, torch.is_inference_mode_enabled(), depth, threaded


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_interrupt_inside_any_context_manager_leaves_the_callers_modes(mode):
    """Raise at each line of each `__enter__` and `__exit__` that the caller's thread runs."""
    model, x = nn.BatchNorm1d(2), torch.randn(7, 2)
    call = lambda: fpar.data_parallel(fpar.functional(model), {}, x, ["cpu"] * 2, sizes=(4, 3))
    call()
    outside = modes()

    def interrupt_at(target):
        lines = itertools.count()

        def trace(frame, event, _):
            of_torch = frame.f_globals["__name__"].startswith(("torch", "contextlib"))
            if not of_torch or frame.f_code.co_name not in ("__enter__", "__exit__"):
                return None
            if event == "line" and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt as error:
            return error
        finally:
            sys.settrace(None)

    for target in itertools.count():
        with mode(), torch.autocast("cpu"):
            inside = modes()
            error = interrupt_at(target)
            assert modes() == inside, target
        if error is None:
            break
        del error  # Only now, as when a notebook drops its last traceback.
        assert modes() == outside, target
    assert target > 30


def test_a_checkpoint_in_the_lanes_leaves_the_callers_next_draws_alone():
    def next_draws(run):
        torch.manual_seed(0)
        block = lambda w, x: (w * F.dropout(x)).sin()
        w = torch.ones((), requires_grad=True)
        fpar.data_parallel(
            lambda w, x: run(block, w, x), w, torch.ones(7, 4), CPUS
        ).sum().backward()
        return w.grad, torch.rand(4)

    saved = lambda *args: checkpoint(*args, use_reentrant=False)
    same(next_draws(saved), next_draws(lambda block, *args: block(*args)))
