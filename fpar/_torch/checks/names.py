"""Checks that private names still exist, and that torch still uses the names that fpar patches."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from types import FunctionType

import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from fpar._torch.compatibility import require

# The names that no other check reaches, or that fpar uses before the other checks have run. Each
# key is the path from `torch` to the object that has them.
_NAMES = {
    "_C": (
        "_DisableTorchDispatch",
        "_dispatch_key_for_device",
        "_get_dispatch_stack_at",
        "_is_fwd_grad_enabled",
        "_is_multithreading_enabled",
        "_is_torch_function_all_disabled",
        "_len_torch_function_stack",
        "_pop_torch_dispatch_stack",
        "_push_on_torch_dispatch_stack",
        "_set_fwd_grad_enabled",
        "_set_multithreading_enabled",
        "_swap_tensor_impl",
        "DisableTorchFunctionSubclass",
    ),
    "_C._functorch": ("is_legacy_batchedtensor",),
    "Generator": ("_cdata", "clone_state"),
    "Tensor": ("_indices", "_values"),
    "autograd.forward_ad": ("_current_level",),
    "": ("_add_batch_dim", "_foreach_norm", "_remove_batch_dim"),
}


def check_names_exist() -> None:
    """Unlike the other checks, this one runs when fpar is imported."""
    for path, names in _NAMES.items():
        for name in names:
            operator.attrgetter(f"{path}.{name}".lstrip("."))(torch)


def check_patched_names_are_used() -> None:
    """A patch works only as long as torch looks the patched name up on each call.

    These functions cannot simply be tried out, because they change process-wide state.
    """
    require_use(eager_transforms.jvp_increment_nesting, "enter_jvp_nesting")
    require_use(eager_transforms.jvp_increment_nesting, "exit_jvp_nesting")
    require_use(forward_ad.dual_level.__enter__, "enter_dual_level")
    require_use(forward_ad.dual_level.__exit__, "exit_dual_level")
    require_use(forward_ad.make_dual, "_current_level")
    require_use(torch.func.functional_call, "_functional_call")
    require_use(torch.random.manual_seed, "default_generator")
    require_use(torch.random.seed, "default_generator")


def require_use(function: Callable[..., object], name: str) -> None:
    """Require that `function` uses `name`, itself or through a function of the same module."""
    pending, seen = [inspect.unwrap(function)], set()
    while pending and name not in pending[-1].__code__.co_names:
        seen.add(caller := pending.pop())
        for used in map(caller.__globals__.get, caller.__code__.co_names):
            if isinstance(used, FunctionType) and used.__module__ == caller.__module__:
                pending += {inspect.unwrap(used)} - seen
    require(pending, f"{function.__qualname__} no longer uses {name}")
