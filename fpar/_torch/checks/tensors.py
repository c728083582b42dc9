"""Checks of version counters, shared memory and the pytree registry."""

from __future__ import annotations

import torch

from fpar._torch import memory, pytree, transforms
from fpar._torch.checks.samples import sample
from fpar._torch.compatibility import require


def check_versions() -> None:
    tensor = sample()
    before = transforms.versions([tensor])
    tensor.add_(1)
    require(transforms.versions([tensor]) != before, "a write leaves a tensor's version unchanged")
    transforms.set_version(tensor, *before)
    require(transforms.versions([tensor]) == before, "a tensor's version cannot be restored")


def check_shared_memory() -> None:
    tensor = sample()
    require(memory.are_writable([tensor]), "a new tensor's storage seems to have another user")
    alias = tensor.detach()
    require(not memory.are_writable([tensor]), "an alias does not count as a user of the storage")
    require(memory.share_memory(tensor, alias), "an alias seems to have its own memory")
    require(not memory.share_memory(tensor, sample()), "two new tensors seem to share memory")


def check_pytree_registry() -> None:
    node = pytree.open_registered({"key": torch.float32})
    require(
        node and list(node.keys) == ["key"] and node.build([1]) == {"key": 1},
        "the pytree registry does not flatten and rebuild a dict",
    )
