"""What PyTorch does not give a thread, every lane gets."""

import contextvars

import functorch
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fpar
from tests.helpers import CPUS, TRANSFORMS, randn, same


def in_lanes(fn):
    return list(fpar.parallel_apply(fn, devices=CPUS))


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        (torch.ones(2, 2) @ torch.ones(2, 2)).dtype,
        torch.ones(1).device,
    )


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: torch.device("meta"),
    ],
)
def test_lanes_see_the_callers_modes_and_then_forget_them(mode):
    outside = modes()
    with mode():
        assert in_lanes(modes) == [modes()] * 3 and modes() != outside
    assert in_lanes(modes) == [outside] * 3


def test_grad_mode_set_in_a_lane_does_not_leak():
    in_lanes(lambda: torch.set_grad_enabled(False))
    assert torch.is_grad_enabled() and all(in_lanes(torch.is_grad_enabled))


def test_context_variables_are_copied():
    variable = contextvars.ContextVar("variable")
    variable.set("caller")
    assert in_lanes(lambda: variable.set("lane").old_value) == ["caller"] * 3
    assert variable.get() == "caller"


def test_function_and_dispatch_modes_see_every_lane():
    class SinIsCos(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    w, x = randn(3, 2), randn(7, 3)
    with SinIsCos(), FlopCounterMode(display=False) as counter:
        out = fpar.data_parallel(lambda w, x: torch.sin(x @ w), w, x, CPUS)
    same(out, (x @ w).cos())
    assert counter.get_total_flops() == 2 * 7 * 3 * 2


def test_saved_tensor_hooks_reach_every_lane():
    packed = []
    w, x = randn(1, requires_grad=True), randn(7)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        fpar.data_parallel(torch.mul, w, x, CPUS)
    assert sorted(map(len, packed)) == [2, 2, 3]


def test_an_enclosing_checkpoint_gives_the_right_gradient():
    rows = lambda w, x: ((x @ w).tanh() @ w).sin()
    w, x = randn(3, 3, requires_grad=True), randn(7, 3)
    (expected,) = torch.autograd.grad(rows(w, x.cos() @ w).square().sum(), w)
    split = lambda w: fpar.data_parallel(rows, w, x.cos() @ w, CPUS).square().sum()
    for _ in range(20):
        same(torch.autograd.grad(checkpoint(split, w, use_reentrant=False), w)[0], expected)


def test_the_profiler_sees_ops_in_every_lane():
    with torch.profiler.profile() as profile:
        fpar.data_parallel(lambda _, x: x.erfinv(), None, torch.rand(7), CPUS)
    assert sum(event.name == "aten::erfinv" for event in profile.events()) == 3


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_the_jit_tracer_is_refused():
    with pytest.raises(RuntimeError, match=r"parallel_apply: torch\.jit\.trace follows one"):
        torch.jit.trace(lambda x: fpar.parallel_apply(torch.sin, x, devices=CPUS)[2], randn(3))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_reach_closures(name):
    whole = lambda w, x: (x @ w).tanh()
    split = lambda w, x: fpar.data_parallel(lambda _, x: whole(w, x), None, x, CPUS)
    w, x = randn(3, 2), randn(7, 3)
    same(TRANSFORMS[name](split)(w, x), TRANSFORMS[name](whole)(w, x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_transforms_work_under_their_functorch_names():
    whole = lambda w, x: (x @ w).tanh().sum()
    split = lambda w, x: fpar.data_parallel(whole, w, x, CPUS, out_dims="sum")
    w, x = randn(4, 3), randn(7, 3)
    actual = functorch.vmap(functorch.grad(split), (0, None))(w, x)
    same(actual, vmap(grad(whole), (0, None))(w, x))


def test_lanes_can_all_use_forward_mode_at_once():
    def by_jvp(w, x):
        return jvp(lambda w: (x @ w).sin(), (w,), (w,))[1]

    def by_hand(w, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual((x @ forward_ad.make_dual(w, w)).sin()).tangent

    w, x = randn(64, 64), randn(100, 64)
    for fn in [by_jvp, by_hand] * 30:
        same(fpar.data_parallel(fn, w, x, CPUS), by_jvp(w, x))


def test_a_dual_level_in_a_dual_level_is_still_refused():
    def enter():
        with forward_ad.dual_level():
            pass

    in_lanes(enter)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="Nested forward mode"):
        in_lanes(enter)


def test_a_map_inside_compiled_code_is_one_graph_break():
    whole = lambda w, x: (x @ w).tanh()
    split = torch.compile(lambda w, x: 2 * fpar.data_parallel(whole, w, x, CPUS), backend="eager")
    w, x = randn(3, 2), randn(7, 3)
    same(split(w, x), 2 * whole(w, x))
