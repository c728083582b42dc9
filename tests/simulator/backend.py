"""Register the simulator with torch, with a `torch.sim` module shaped like `torch.cuda`."""

import functools
import types

import torch
from torch import accelerator

from .native import library

DEVICES = 4


@functools.cache
def install():
    """Make `sim` this process's accelerator. It cannot be undone."""
    native = library()
    torch.utils.rename_privateuse1_backend("sim")
    native.sim_install()
    torch._register_device_module("sim", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def _index(device):
    index = device if isinstance(device, int) else torch.device(device or "sim").index
    return accelerator.current_device_index() if index is None else index


def _device_module():
    generators = [torch.ops.simulator.default_generator(index) for index in range(DEVICES)]

    def manual_seed_all(seed):
        for generator in generators:
            generator.manual_seed(seed)

    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _lazy_init=lambda: None,  # Without it, torch 2.11's synchronize does nothing.
        _is_in_bad_fork=lambda: False,
        _initialized=True,  # Without it, checkpoint silently skips the device's random state.
        device_count=lambda: DEVICES,
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda device: accelerator.device_index(_index(device)),
        synchronize=accelerator.synchronize,
        current_stream=accelerator.current_stream,
        Stream=torch.Stream,
        Event=torch.Event,
        is_current_stream_capturing=lambda: bool(library().sim_is_capturing()),
        default_generators=generators,
        manual_seed=lambda seed: generators[_index(None)].manual_seed(seed),
        manual_seed_all=manual_seed_all,
        seed=lambda: generators[_index(None)].seed(),
        initial_seed=lambda: generators[_index(None)].initial_seed(),
        get_rng_state=lambda device="sim": generators[_index(device)].get_state(),
        set_rng_state=lambda state, device="sim": generators[_index(device)].set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module
