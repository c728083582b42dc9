"""The first map notices a change in torch's internals, and its checks go unnoticed otherwise."""

import contextlib
import threading

import pytest
import torch
import torch._dynamo  # One check runs only if the compiler has been imported.
from torch._C import _autograd as autograd
from torch._C import _functorch as functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils import checkpoint as torch_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import fpar
from fpar._torch import checks, engine, graph, memory, random_seeds, settings, transforms
from fpar._torch.patches import setup
from tests.helpers import CPUS, run_script


def first_map():
    """Run a map as if it were the first. Installing the patches again changes nothing."""
    setup._ready = False
    return list(fpar.parallel_apply(fpar.axis_index, devices=CPUS))


def in_module(function, module):
    function.__module__ = module.__name__
    return function


class HookWithRenamedVariable(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, state):
        pack = in_module(lambda tensor: (state, tensor), torch_checkpoint)
        super().__init__(pack, lambda packed: state.recompute_fn())


class HookWithRenamedAttribute(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, frame):
        pack = in_module(lambda tensor: (frame, tensor), torch_checkpoint)
        super().__init__(pack, lambda packed: frame.rerun())


class MovedCheckpointFunction(torch.autograd.Function):
    __module__ = "torch.utils.elsewhere"

    @staticmethod
    def forward(ctx, fn, preserve_rng_state, *args):
        return fn(*args)


def nothing(*args, **kwargs):
    return None


def run_unwrapped(recomputation, *args):
    return recomputation._fn(*args)


def rand_from_default_generator(*args, real=torch.rand, **kwargs):
    return real(*args, **kwargs, generator=torch.default_generator)


GONE = object()
DEFAULT = torch.default_generator
PLAIN_HOOKS = torch_checkpoint._checkpoint_hook.__base__
# Each is the check that must fail, and the change. Where fpar binds one of torch's functions on
# import, the change is made to fpar's name for it.
CHANGES = [
    ("patched_names_are_used", forward_ad.dual_level, "__enter__", nothing),
    ("patched_names_are_used", torch.random, "manual_seed", lambda seed: DEFAULT.manual_seed(seed)),
    ("versions", transforms, "_version", lambda tensor: 0),
    ("versions", autograd, "_unsafe_set_version_counter", nothing),
    ("shared_memory", memory, "_storage_use_count", lambda storage: 2),
    ("shared_memory", memory, "_is_alias_of", lambda a, b: False),
    ("pytree_registry", _pytree, "SUPPORTED_NODES", {}),
    ("module_internals", torch.nn.utils.stateless, "_untie_named_tensors_map", GONE),
    ("module_internals", torch.nn.RNNBase, "_init_flat_weights", nothing),
    ("aliases", torch._C, "_swap_tensor_impl", nothing),
    ("aliases", type(torch.nn.Parameter), "__instancecheck__", GONE),
    ("link", graph.FparLink, "apply", lambda rule, outputs, *inputs: outputs),
    ("link", functorch, "set_single_level_autograd_function_allowed", GONE),
    ("hooks", torch.Tensor, "_post_accumulate_grad_hooks", property(nothing, nothing)),
    ("engine_signature", engine, "_engine_run_backward", lambda outputs, cotangents: ()),
    ("transforms", transforms, "depth", lambda: 0),
    ("transforms", functorch, "is_batchedtensor", lambda tensor: False),
    ("transforms", functorch, "_unwrap_functional_tensor", GONE),
    ("transforms", pyfunctorch, "temporarily_clear_interpreter_stack", contextlib.nullcontext),
    ("settings", settings, "apply_settings", lambda wanted: wanted),
    ("context", pyfunctorch, "temporarily_restore_interpreter_stack", contextlib.nullcontext),
    ("context", torch._C, "_len_torch_function_stack", lambda: 0),
    ("hooks_lead_to_frame", torch_checkpoint, "_checkpoint_hook", GONE),
    ("hooks_lead_to_frame", torch_checkpoint, "_checkpoint_hook", HookWithRenamedVariable),
    ("hooks_lead_to_frame", torch_checkpoint, "_checkpoint_hook", HookWithRenamedAttribute),
    ("recomputation", torch_checkpoint, "_run_fn_with_dynamo_disabled", run_unwrapped),
    ("reentrant", torch_checkpoint, "CheckpointFunction", MovedCheckpointFunction),
    ("state_functions", torch, "get_rng_state", DEFAULT.get_state),
    ("state_functions", torch, "set_rng_state", DEFAULT.set_state),
    ("state_functions", torch, "initial_seed", DEFAULT.initial_seed),
    ("draws", torch, "rand", rand_from_default_generator),
    ("checkpoints_replay", torch_checkpoint._checkpoint_hook, "__enter__", PLAIN_HOOKS.__enter__),
]


@pytest.mark.parametrize(
    ("check", "owner", "name", "value"), CHANGES, ids=[f"{c[0]}-{c[2]}" for c in CHANGES]
)
def test_a_change_in_torch_is_reported_with_the_version_and_the_remedy(check, owner, name, value):
    first_map()
    state = DEFAULT.get_state()
    with pytest.MonkeyPatch.context() as patch:
        if value is GONE:
            patch.delattr(owner, name)
        else:
            patch.setattr(owner, name, value)
        with pytest.raises(RuntimeError, match=rf"has changed \(check_{check}: ") as caught:
            first_map()
        with pytest.raises(RuntimeError, match="has changed"):  # So is every later map.
            fpar.parallel_apply(int, devices=CPUS)
    assert f"torch {torch.__version__}" in str(caught.value) and "Upgrade fpar" in str(caught.value)
    assert DEFAULT.get_state().equal(state)
    assert first_map() == [0, 1, 2]


def test_every_check_is_shown_to_fail():
    every = {check.__name__ for check in (*checks.BEFORE_PATCHING, *checks.AFTER_PATCHING)}
    assert every == {f"check_{change[0]}" for change in CHANGES}


@pytest.mark.parametrize("name", ["_storage_Use_Count", "_is_fwd_grad_enabled"])
def test_a_name_that_is_gone_is_reported_on_import(name):
    out = run_script(f"""
        import torch
        del torch._C.{name}
        try:
            import fpar
        except RuntimeError as error:
            print(error)
    """)
    assert "has changed" in out and name in out


def test_the_checks_import_nothing_and_leave_no_trace():
    run_script("""
        import sys, threading, torch, fpar
        modules, state = set(sys.modules), torch.get_rng_state()
        fpar._torch.patches.setup.prepare()
        assert [name for name in set(sys.modules) - modules if "sympy" in name] == []
        assert "torch._dynamo" not in sys.modules and threading.active_count() == 1
        assert torch.get_rng_state().equal(state) and not torch.cuda.is_initialized()
    """)


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "dual level": forward_ad.dual_level,
    "device": lambda: torch.device("meta"),
    "dtype": lambda: default_dtype(torch.float16),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "no hooks": lambda: torch.autograd.graph.disable_saved_tensors_hooks("disabled"),
    "checkpoint debug": lambda: torch_checkpoint.set_checkpoint_debug_enabled(True),
    "no early stop": lambda: torch_checkpoint.set_checkpoint_early_stop(False),
    "lane generators": lambda: random_seeds.Generators(random_seeds.Seeds(), 0),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_first_map_works_under_a_mode(mode):
    state = DEFAULT.get_state()
    with MODES[mode]():
        assert first_map() == [0, 1, 2]
    assert DEFAULT.get_state().equal(state)


def backward_of_checkpoint(fn, x, reentrant):
    x = x.requires_grad_()
    torch_checkpoint.checkpoint(fn, x, use_reentrant=reentrant).backward()
    return x.grad


DERIVATIVES = {
    "grad": lambda fn, x: torch.func.grad(fn)(x),
    "jvp": lambda fn, x: torch.func.jvp(fn, (x,), (torch.ones(()),))[1],
    "vmap": lambda fn, x: torch.vmap(torch.func.grad(fn))(x[None])[0],
    "checkpoint": lambda fn, x: backward_of_checkpoint(fn, x, reentrant=False),
    "reentrant checkpoint": lambda fn, x: backward_of_checkpoint(fn, x, reentrant=True),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_the_first_map_does_not_disturb_an_enclosing_derivative(name):
    first = True

    def fn(x):
        nonlocal first
        square = x * x
        if first:  # A checkpoint's recomputation makes no checks, so it must not miss them.
            first = not first_map()
        return square * x

    assert DERIVATIVES[name](fn, torch.tensor(2.0)) == 12


def test_the_callers_dispatch_mode_sees_none_of_the_checks():
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            raise AssertionError(op)

    with Refuse():
        assert first_map() == [0, 1, 2]


def test_the_checks_run_where_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    ran = []
    checks.run([*checks.BEFORE_PATCHING, lambda: ran.append(True)])
    assert ran


def test_a_library_may_replace_torchs_checkpointing(monkeypatch):
    monkeypatch.setattr(torch_checkpoint, "checkpoint", nothing)
    monkeypatch.setattr(torch_checkpoint, "CheckpointFunction", type("TheirFunction", (), {}))
    assert first_map() == [0, 1, 2]
