"""Steer random ops to the lane's generators.

A dispatch key that is on only in lanes falls through for every op that draws nothing. It sits just
above the back ends, so its kernels see plain tensors, after autograd, transforms and modes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from fpar._torch.compiling import never_compiled
from fpar._torch.random_seeds import CPU, KEY, Generators, current, replay_privately
from fpar._torch.random_split import is_split

_COMPOSITES = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
_libraries: list[torch.library.Library] = []  # A collected Library takes its kernels with it.
_default_generator_locks: dict[torch.device, threading.Lock] = {}


def install() -> None:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((everything, aten))
    key = torch._C._dispatch_key_name(KEY)
    if not torch._C._dispatch_has_backend_fallback(KEY):
        everything.fallback(torch.library.fallthrough_kernel, key)
    for op in _random_ops():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            aten.impl(op, _kernel(op), key, with_keyset=True)


def _random_ops() -> Iterator[OpOverload]:
    """The ops that draw for themselves. Composites, such as `rand`, draw through these."""
    accelerator = torch.accelerator.current_accelerator() or CPU
    back_ends = {"CPU", torch._C._dispatch_key_for_device(accelerator.type)}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.partition(".")
        if not packet.startswith("aten::"):
            continue
        # Several times quicker than making an OpOverload for each of 3,000 ops.
        *_, tags = torch._C._get_operation_overload(packet, overload)
        if torch.Tag.nondeterministic_seeded in tags and (
            any(has_kernel(name, key) for key in back_ends)
            or not any(has_kernel(name, key) for key in _COMPOSITES)
        ):
            yield getattr(getattr(torch.ops.aten, packet[len("aten::") :]), overload or "default")


def _kernel(op: OpOverload) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    position = names.index("generator") if "generator" in names else None
    lower_keys = torch._C._dispatch_keyset_full_after(KEY)

    @never_compiled
    def kernel(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return op.redispatch(keys & lower_keys, *args, **kwargs)

        generators = current.generators
        # Autograd's and TorchScript's threads inherit the key, but not the lane.
        if generators is None or keys.has(DispatchKey.Meta):
            return run()
        replay_privately()
        device = _device_of(*args, *kwargs.values())
        if position is None:
            # The CPU's kernels draw through ops that do take a generator.
            return run() if device == CPU else _on_default_generator(run, generators, device)
        given = args[position] if position < len(args) else kwargs.get("generator")
        if (
            given is None
            or _is_accelerator_default(given)
            or (generators.common and is_split(given))
        ):
            args, kwargs["generator"] = args[:position], generators.drawing_on(device)
        return run()

    return kernel


def _is_accelerator_default(generator: torch.Generator) -> bool:
    # cuDNN's RNNs name it when they draw their seed, and it may be holding another lane's state.
    defaults = getattr(torch.get_device_module(generator.device), "default_generators", ())
    return any(generator._cdata == default._cdata for default in defaults)  # type: ignore[attr-defined]


def _device_of(*arguments: Any) -> torch.device:
    with torch._C.DisableTorchFunction():
        for argument in arguments:
            device = argument.device if isinstance(argument, torch.Tensor) else argument
            if isinstance(device, torch.device) and device.type != "cpu":
                return indexed(device)
    return CPU


def indexed(device: torch.device) -> torch.device:
    if device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def _on_default_generator(
    run: Callable[[], Any], generators: Generators, device: torch.device
) -> Any:
    """Lend the lane's state to the device's default generator, for an op that takes no other.

    Fused dropout, attention and RNNs are such ops. They read the generator as they are launched.
    """
    module, generator = torch.get_device_module(device), generators.on(device)
    before = generator.get_state()
    with _default_generator_locks.setdefault(device, threading.Lock()):
        current.generators = None
        try:
            outside = module.get_rng_state(device)
            module.set_rng_state(before, device)
            try:
                result = run()
                after = module.get_rng_state(device)
            finally:
                module.set_rng_state(outside, device)
        finally:
            current.generators = generators
    # Attention without dropout comes here too, and must not advance the caller's generator.
    if generators.seeds.drawn or not _same(before, after):
        generators.drawing_on(device).set_state(after)
    return result


def _same(state: torch.Tensor, other: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return state.equal(other)
