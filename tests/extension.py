"""A kernel outside ATen that draws from its device's default generator, as flash-attn's does."""

import threading

import torch
from torch.utils.checkpoint import checkpoint

from fpar._torch.random_defaults import default_generator, plain_dispatch

_lock = threading.Lock()


@torch.library.custom_op(
    "fpar_tests::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def noise(x: torch.Tensor) -> torch.Tensor:
    with _lock, plain_dispatch():
        default, copy = default_generator(x.device), torch.Generator(x.device)
        copy.set_state(default.get_state())
        result = torch.empty_like(x).uniform_(generator=copy)
        default.set_state(copy.get_state())
        return result


noise.register_fake(torch.empty_like)


def noisy(w, x):
    """It is linear in `w`, so `(grad * w).sum()` must be the sum of its result."""
    return w * x * noise(x)


def mixed(w, x):
    return torch.native_dropout(w * noise(x) * torch.rand_like(x), 0.5, True)[0] * noise(-x)


def checkpointed(fn, reentrant=False):
    """Call `fn` in two checkpoints, whose recomputations come in the other order."""
    once = lambda w, x: checkpoint(fn, w, x, use_reentrant=reentrant)
    return lambda w, x: once(w, x) + once(w, x)


def assert_same_draws(grad, w, total):
    torch.testing.assert_close((grad * w).sum().cpu(), total.detach().cpu())
