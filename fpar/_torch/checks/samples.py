"""The tensor on which the checks work."""

from __future__ import annotations

import torch
from torch import Tensor


def sample(requires_grad: bool = False) -> Tensor:
    """Return a new vector of two ones, whatever the default device and dtype are."""
    return torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=requires_grad)
