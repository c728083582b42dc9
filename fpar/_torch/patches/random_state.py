"""Make torch's functions that seed, save and restore generators act on the lane's generators.

`checkpoint` uses these functions to repeat dropout in its recomputation. Without this patch, its
gradients in a lane would be wrong.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.types import Device

from fpar._torch.compiling import never_compiled
from fpar._torch.patches.random_ops import indexed
from fpar._torch.random_defaults import CPU, lock
from fpar._torch.random_seeds import Generators, current

T = TypeVar("T")


@functools.cache
def install() -> None:
    _redirect_cpu()
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        _redirect_accelerator(accelerator.type)


class _GeneratorProxy:
    """Forwards to the lane's CPU generator in a lane, and to `outside_lanes` elsewhere."""

    def __init__(self, outside_lanes: torch.Generator) -> None:
        self.outside_lanes = outside_lanes

    @never_compiled
    def __getattr__(self, name: str) -> Any:
        generators = current.generators
        return getattr(self.outside_lanes if generators is None else generators.on(CPU), name)


class _RandomModule(ModuleType):
    """The class of `torch.random` once it is patched.

    The module's global `default_generator` holds a proxy. Its attribute of the same name still
    gives the real generator, because users pass that to ops, which accept nothing else.
    """

    @property
    def default_generator(self) -> torch.Generator:
        return vars(self)["default_generator"].outside_lanes

    @default_generator.setter
    def default_generator(self, generator: torch.Generator | _GeneratorProxy) -> None:
        if not isinstance(generator, _GeneratorProxy):
            generator = _GeneratorProxy(generator)
        vars(self)["default_generator"] = generator

    def __reduce__(self) -> tuple[Callable[[str], ModuleType], tuple[str]]:
        # cloudpickle pickles the modules that a function uses, but it knows only plain modules.
        return importlib.import_module, (self.__name__,)


def _redirect_cpu() -> None:
    """Put a proxy in the global through which the functions in `torch.random` find the generator.

    Replacing the functions themselves would miss code that has already imported them by name.
    """
    generator = torch.random.default_generator
    torch.random.__class__ = _RandomModule
    torch.random.default_generator = generator


def _redirect_accelerator(kind: str) -> None:
    """Wrap the functions of the accelerator's module, such as `torch.cuda.get_rng_state`."""

    def card(device: Device = kind) -> torch.device:
        named = torch.device(kind, device) if isinstance(device, int) else device or kind
        return indexed(torch.device(named))

    def get_rng_state(generators: Generators, device: Device = kind) -> torch.Tensor:
        generator = generators.on(card(device))
        with lock(generator.device):
            state = generator.get_state()
        generators.note_saved(card(device), state)
        return state

    def set_rng_state(
        generators: Generators, new_state: torch.Tensor, device: Device = kind
    ) -> None:
        generator = generators.on(card(device))
        with lock(generator.device):
            generator.set_state(new_state)
        generators.note_restored(new_state)

    def manual_seed(generators: Generators, seed: int) -> None:
        generators.seeding(card()).manual_seed(int(seed))

    def manual_seed_all(generators: Generators, seed: int) -> None:
        generators.seed_accelerators(int(seed))

    def seed(generators: Generators) -> None:
        generators.seeding(card()).seed()

    def seed_all(generators: Generators) -> None:
        generators.seed_accelerators(torch.Generator().seed())

    def initial_seed(generators: Generators, device: Device = kind) -> int:
        return generators.on(card(device)).initial_seed()

    module = torch.get_device_module(kind)
    seeding = manual_seed, manual_seed_all, seed, seed_all, initial_seed
    in_lane: Callable[..., object]
    for in_lane in get_rng_state, set_rng_state, *seeding:
        name = in_lane.__name__
        if original := getattr(module, name, None):
            patched = _lane_aware(in_lane, original)
            # Functions such as torch.cuda.get_rng_state_all look these up in torch.cuda.random.
            for namespace in module, getattr(module, "random", None):
                if getattr(namespace, name, None) is original:
                    setattr(namespace, name, patched)
    if generic := getattr(torch.accelerator, "random", None):  # torch 2.13 does not have it yet.
        for in_lane in get_rng_state, initial_seed:
            setattr(
                generic, in_lane.__name__, _lane_aware(in_lane, getattr(generic, in_lane.__name__))
            )


def _lane_aware(in_lane: Callable[..., T], outside: Callable[..., T]) -> Callable[..., T]:
    """Return a function that calls `in_lane` in a lane, and torch's `outside` elsewhere."""

    @functools.wraps(outside)
    @never_compiled
    def patched(*args: object, **kwargs: object) -> T:
        if (generators := current.generators) is None:
            return outside(*args, **kwargs)
        return in_lane(generators, *args, **kwargs)

    return patched
