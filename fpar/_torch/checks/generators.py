"""Checks that the patches really redirect torch's random functions to a lane's generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch.utils import checkpoint as torch_checkpoint

from fpar._torch.checks.samples import sample
from fpar._torch.compatibility import CheckFailed, require
from fpar._torch.random_defaults import CPU
from fpar._torch.random_replay import Replay
from fpar._torch.random_seeds import Generators, Seeds


def check_state_functions() -> None:
    other = torch.Generator(CPU).manual_seed(1).get_state()
    with _lane_generator() as generator:
        own = generator.get_state()
        require(torch.get_rng_state().equal(own), "torch.get_rng_state cannot be redirected")
        require(
            torch.initial_seed() == generator.initial_seed(),
            "torch.initial_seed cannot be redirected",
        )
        torch.set_rng_state(other)
        require(generator.get_state().equal(other), "torch.set_rng_state cannot be redirected")


def check_draws() -> None:
    draws = {
        "torch.rand": lambda: torch.rand(2, dtype=torch.float32, device=CPU),
        "dropout": lambda: torch.dropout(sample(), 0.5, True),
    }
    with _lane_generator() as generator:
        for name, draw in draws.items():
            before = generator.get_state()
            draw()
            require(not generator.get_state().equal(before), f"{name} cannot be redirected")


def check_checkpoints_replay() -> None:
    """Open a checkpoint's hooks for a stub of its state, as `checks.checkpoints` does."""
    frame = SimpleNamespace(recompute_fn=lambda: None, unpack_error_cb=None)
    with _lane_generator(), torch_checkpoint._checkpoint_hook(frame):
        contexts = getattr(frame.recompute_fn, "contexts", ())
    require(Replay in contexts, "the start of a checkpoint cannot be observed")


@contextlib.contextmanager
def _lane_generator() -> Iterator[torch.Generator]:
    """Act as a lane whose draws do not advance the default generator, and give its generator."""
    default_state = torch.default_generator.get_state()
    seeds = Seeds()
    seeds.drawn = True  # With this set, a draw has no need to advance the default generator.
    generators = Generators(seeds, 0)
    try:
        with generators:
            yield generators.on(CPU)
    except CheckFailed:  # The function under test may have changed the default generator instead.
        torch.default_generator.set_state(default_state)
        raise
