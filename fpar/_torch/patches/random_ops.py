"""Make random ops draw from the lane's generators.

Each op that draws gets a kernel on a dispatch key that lanes turn on. All other ops fall through
that key. The key ranks just above the back ends, so the kernels run after autograd, transforms and
dispatch modes, and see only plain tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from fpar._torch.compiling import never_compiled
from fpar._torch.random_defaults import (
    CPU,
    default_generator,
    default_state,
    has_state,
    known_draws,
    lock,
    plain_dispatch,
    set_default_state,
)
from fpar._torch.random_seeds import KEY, Generators, current
from fpar._torch.random_split import is_split

T = TypeVar("T")

_COMPOSITES = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
# A Library unregisters its kernels when it is garbage-collected, so these are kept alive.
_libraries: list[torch.library.Library] = []


@functools.cache
def install() -> None:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((everything, aten))
    key = torch._C._dispatch_key_name(KEY)
    if not torch._C._dispatch_has_backend_fallback(KEY):
        everything.fallback(torch.library.fallthrough_kernel, key)
        # Ops such as `torch.cond` are dispatched in Python, which does not know of that fallback.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(KEY)
        for higher_order_op in list(torch._ops._higher_order_ops.values()):
            higher_order_op.fallthrough(KEY)
    for op in _random_ops():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            aten.impl(op, _kernel(op), key, with_keyset=True)


def _random_ops() -> Iterator[OpOverload]:
    """Yield the ops that draw directly. Composite ops, such as `rand`, draw by calling these."""
    accelerator = torch.accelerator.current_accelerator() or CPU
    back_ends = {"CPU", torch._C._dispatch_key_for_device(accelerator.type)}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.partition(".")
        if not packet.startswith("aten::"):
            continue
        # This is several times quicker than making an OpOverload for each of the 3,000 ops.
        *_, tags = torch._C._get_operation_overload(packet, overload)
        if torch.Tag.nondeterministic_seeded in tags and (
            any(has_kernel(name, key) for key in back_ends)
            or not any(has_kernel(name, key) for key in _COMPOSITES)
        ):
            yield getattr(getattr(torch.ops.aten, packet[len("aten::") :]), overload or "default")


def _kernel(op: OpOverload) -> Callable[..., object]:
    """Return a kernel that runs `op` on the lane's generator."""
    names = [argument.name for argument in op._schema.arguments]
    position = names.index("generator") if "generator" in names else None
    lower_keys = torch._C._dispatch_keyset_full_after(KEY)

    @never_compiled
    def kernel(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> object:
        def run() -> object:
            return op.redispatch(keys & lower_keys, *args, **kwargs)

        generators = current.generators
        # Autograd's and TorchScript's threads inherit the key, but not the lane's generators.
        if generators is None or keys.has(DispatchKey.Meta):
            return run()
        device = _device_of(*args, *kwargs.values())
        if position is None:
            if device == generators.access.card:
                return _on_own_card(run, generators, device, draws=False)
            # The op takes no generator. On the CPU, such ops draw by calling ops that do take one.
            return run() if device == CPU else _on_default_generator(run, generators, device)
        given = args[position] if position < len(args) else kwargs.get("generator")
        if (
            given is None
            or _is_accelerator_default(given)
            or (generators.common and is_split(given))
        ):
            if device == generators.access.card:
                args, kwargs["generator"] = args[:position], generators.on(device)
                return _on_own_card(run, generators, device, draws=True)
            given = generators.drawing_on(device)
            args, kwargs["generator"] = args[:position], given
        elif not is_split(given):
            return run()
        result = run()
        generators.after_draw(given)
        return result

    return kernel


def _on_own_card(
    run: Callable[[], T], generators: Generators, card: torch.device, draws: bool
) -> T:
    """Call `run` in a lane that uses the card's default generator.

    Args:
        draws: Whether the op counts as a draw even if it leaves the generator as it was.
    """
    with lock(card):
        known_draws[card] += 1
        if not generators.reseeds:
            return run()
        generator = default_generator(card)
        if _has_advanced(generator):  # A kernel outside ATen has drawn since the last op.
            generators.after_draw(generator)
        result = run()
        if draws or _has_advanced(generator):
            generators.after_draw(generator)
        return result


def _has_advanced(generator: torch.Generator) -> bool:
    """Return whether anything has drawn from the generator since it was seeded."""
    with plain_dispatch():
        seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return not has_state(generator, seeded.get_state())


def _is_accelerator_default(generator: torch.Generator) -> bool:
    """Return whether this is the default generator of an accelerator.

    cuDNN's RNNs pass it explicitly when they draw their seed. It has to be replaced all the same,
    because `_on_default_generator` may have loaded another lane's state into it.
    """
    defaults = getattr(torch.get_device_module(generator.device), "default_generators", ())
    return any(generator._cdata == default._cdata for default in defaults)  # type: ignore[attr-defined]


def _device_of(*arguments: object) -> torch.device:
    """Return the first accelerator that the arguments name or are on, or else the CPU."""
    with torch._C.DisableTorchFunction():
        for argument in arguments:
            device = argument.device if isinstance(argument, torch.Tensor) else argument
            if isinstance(device, torch.device) and device.type != "cpu":
                return indexed(device)
    return CPU


def indexed(device: torch.device) -> torch.device:
    """Return `device`, with the current accelerator's index if it has no index."""
    if device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def _on_default_generator(run: Callable[[], T], generators: Generators, device: torch.device) -> T:
    """Call `run` with the lane's state loaded into the device's default generator.

    This is for ops that take no generator, such as fused dropout, attention and RNNs. They read
    the default generator when they are launched, so its state can be restored straight afterwards.
    """
    generator = generators.on(device)
    with plain_dispatch():
        before = generator.get_state()
    with lock(device):
        current.generators = None  # The ops that this one calls must reach the default generator.
        try:
            outside = default_state(device)
            set_default_state(device, before)
            try:
                result = run()
                after = default_state(device)
            finally:
                set_default_state(device, outside)
        finally:
            current.generators = generators
    # Attention without dropout comes here too, and must not advance the caller's generator.
    if (generators.seeds.drawn and not generators.reseeds) or not has_state(generator, after):
        generators.after_draw(generators.drawing_on(device).set_state(after))
    return result
