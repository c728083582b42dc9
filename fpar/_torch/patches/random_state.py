"""Make torch's functions for seeding, saving and restoring act on the lane's generators.

`checkpoint` replays dropout through them, so without this its gradients would be wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from fpar._torch.compiling import never_compiled
from fpar._torch.patches.random_ops import indexed
from fpar._torch.random_seeds import CPU, Generators, current


def install() -> None:
    _redirect_cpu()
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        _redirect_accelerator(accelerator.type)


class _DefaultGenerator:
    """Stands for the lane's CPU generator in a lane, and for torch's elsewhere."""

    @never_compiled
    def __getattr__(self, name: str) -> Any:
        generators = current.generators
        return getattr(torch.default_generator if generators is None else generators.on(CPU), name)


def _redirect_cpu() -> None:
    # These functions read the global `default_generator`. Pointing their code at another name
    # reaches those who have already imported them, and leaves that global a real Generator.
    stand_in = "_fpar_default_generator"
    setattr(torch.random, stand_in, _DefaultGenerator())
    for fn in vars(torch.random).values():
        if isinstance(fn, FunctionType) and "default_generator" in fn.__code__.co_names:
            names = [stand_in if n == "default_generator" else n for n in fn.__code__.co_names]
            fn.__code__ = fn.__code__.replace(co_names=tuple(names))


def _redirect_accelerator(kind: str) -> None:
    def on(generators: Generators, device: Any = kind) -> torch.Generator:
        named = torch.device(kind, device) if isinstance(device, int) else device or kind
        return generators.on(indexed(torch.device(named)))

    def get_rng_state(generators: Generators, device: Any = kind) -> torch.Tensor:
        return on(generators, device).get_state()

    def set_rng_state(generators: Generators, new_state: torch.Tensor, device: Any = kind) -> None:
        on(generators, device).set_state(new_state)

    def manual_seed(generators: Generators, seed: int) -> None:
        on(generators).manual_seed(int(seed))

    def manual_seed_all(generators: Generators, seed: int) -> None:
        generators.seed_accelerators(int(seed))

    def seed(generators: Generators) -> None:
        on(generators).seed()

    def seed_all(generators: Generators) -> None:
        generators.seed_accelerators(torch.Generator().seed())

    def initial_seed(generators: Generators, device: Any = kind) -> int:
        return on(generators, device).initial_seed()

    module = torch.get_device_module(kind)
    seeding = manual_seed, manual_seed_all, seed, seed_all, initial_seed
    in_lane: Any
    for in_lane in get_rng_state, set_rng_state, *seeding:
        name = in_lane.__name__
        if original := getattr(module, name, None):
            patched = _either(in_lane, original)
            # torch.cuda.get_rng_state_all, for one, looks the others up in torch.cuda.random.
            for namespace in module, getattr(module, "random", None):
                if getattr(namespace, name, None) is original:
                    setattr(namespace, name, patched)
    if generic := getattr(torch.accelerator, "random", None):  # It is newer than torch 2.13.
        for in_lane in get_rng_state, initial_seed:
            setattr(generic, in_lane.__name__, _either(in_lane, getattr(generic, in_lane.__name__)))


def _either(in_lane: Callable[..., Any], outside: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(outside)
    @never_compiled
    def patched(*args: Any, **kwargs: Any) -> Any:
        if (generators := current.generators) is None:
            return outside(*args, **kwargs)
        return in_lane(generators, *args, **kwargs)

    return patched
