"""`fpar.save` and `fpar.load`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from fpar._checkpoint.job import joined
from fpar._torch.compiling import eager


@eager
def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a tree to a folder, in a form that can be loaded on any number of devices.

    >>> import tempfile
    >>> params = fpar.shard({"w": torch.arange(5.0)}, ["cpu"] * 3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fpar.save(folder, {"params": params, "step": 100})
    ...     fpar.load(folder, {"params": {"w": torch.empty(5)}, "step": 0})
    {'params': {'w': tensor([0., 1., 2., 3., 4.])}, 'step': 100}

    The folder is a checkpoint of `torch.distributed.checkpoint`. Each tensor is stored as a whole
    one, under the keys of its path joined with dots, although every lane writes only its own piece.
    An earlier checkpoint in the folder is replaced in one step, so it survives a save that fails
    or is killed. In a job, every process must make this call, and all must see the same folder.

    Args:
        path: A folder that is new, empty or a checkpoint already.
        tree: It may hold tensors, `Shards`, optimizers, other objects with a `state_dict`, and
            plain values. An optimizer's parameters must be in it too. In a job, everything outside
            `Shards` is taken from process 0, with a warning if another's tensors differ.
    """
    with joined("save") as job, torch.no_grad():
        # torch's checkpoint package is slow to import, so that waits until it is needed.
        from fpar._checkpoint.saving import save_tree

        save_tree(job, _folder(path, "save"), tree)


@eager
def load(path: str | os.PathLike[str], into: Any) -> Any:
    """Fill a tree from a checkpoint, and return it with the stored plain values.

    Tensors, `Shards`, optimizers and other objects with a `state_dict` are filled in place. They
    may have another layout than the saved ones, and an optimizer may be new. If the checkpoint is
    incomplete or does not match the tree, this raises before it changes anything.

    **Load only checkpoints that you trust.** They contain pickles, which can run any code.

    Args:
        path: A folder that `save` wrote.
        into: A tree like the one that was saved, with any placeholder for each plain value. Entries
            at its top may be left out, except for tensors. Its own plain values are not changed,
            so use the tree that is returned.
    """
    with joined("load") as job, torch.no_grad():
        from fpar._checkpoint.loading import load_tree

        return load_tree(job, _folder(path, "load"), into)


def _folder(path: object, caller: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{caller}: path comes first, and must name a folder, not {path!r:.60}.")
    if not os.fspath(path):
        raise ValueError(f"{caller}: path is empty. Name a folder.")
    if "://" in os.fspath(path):  # Otherwise "s3://bucket" would be a local folder named "s3:".
        raise ValueError(f"{caller}: {path} is a URL. Name a folder on a mounted file system.")
    return Path(path)
