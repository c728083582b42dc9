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
    """Write a checkpoint to a folder, in a form that can be loaded on any number of devices.

    >>> import tempfile
    >>> params = fpar.shard({"w": torch.arange(5.0)}, ["cpu"] * 3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fpar.save(folder, {"params": params, "step": 100})
    ...     fpar.load(folder, {"params": {"w": torch.empty(5)}, "step": 0})
    {'params': {'w': tensor([0., 1., 2., 3., 4.])}, 'step': 100}

    The folder has the format of `torch.distributed.checkpoint`. Each lane writes only its own
    pieces, but the checkpoint describes whole tensors. A tensor's name is its path in `tree`
    joined with dots, such as `params.w`.

    An earlier checkpoint in the folder is replaced atomically, so it survives a save that fails or
    is killed. In a distributed job, every process must make this call, and all of them must see
    the same folder.

    Args:
        path: A folder that does not exist yet, is empty, or already holds a checkpoint.
        tree: What to save, usually a dict. It may hold tensors, `Shards`, optimizers, other
            objects with a `state_dict`, and plain Python values. If it holds an optimizer, it must
            hold that optimizer's parameters too. In a job, everything outside `Shards` is taken
            from process 0, with a warning if another process has different tensors.
    """
    with joined("save") as job, torch.no_grad():
        # torch's checkpoint package is slow to import, so that waits until it is needed.
        from fpar._checkpoint.saving import save_tree

        save_tree(job, _folder(path, "save"), tree)


@eager
def load(path: str | os.PathLike[str], into: Any) -> Any:
    """Load a checkpoint into existing tensors and objects, and return the restored pytree.

    >>> import tempfile
    >>> state = {"params": fpar.shard(torch.zeros(3), ["cpu", "cpu"]), "step": 0}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fpar.save(folder, {"params": torch.arange(3.0), "step": 100})
    ...     state = fpar.load(folder, state)
    >>> list(state["params"]), state["step"]
    ([tensor([0., 1.]), tensor([2.])], 100)

    Tensors, `Shards`, optimizers and other objects with a `state_dict` are filled in place. They
    may be split over other devices than the saved ones were, and an optimizer may be newly made.
    Plain Python values, such as the step above, cannot be changed in place, so use the pytree that
    is returned.

    If the checkpoint is incomplete or does not match `into`, this raises before it changes
    anything. In a distributed job, every process must make this call.

    **Load only checkpoints that you trust.** They contain pickles, which can run any code.

    Args:
        path: A folder that `save` wrote.
        into: A pytree with the structure of the one that was saved. Any value will do as the
            placeholder for a plain value. You may leave out top-level entries that you do not
            need, unless they are single tensors.
    """
    with joined("load") as job, torch.no_grad():
        from fpar._checkpoint.loading import load_tree

        return load_tree(job, _folder(path, "load"), into)


def _folder(path: object, caller: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{caller}: path comes first, and must name a folder, not {path!r:.60}.")
    if not os.fspath(path):
        raise ValueError(f"{caller}: path is empty. Pass the path of a folder.")
    if "://" in os.fspath(path):  # Otherwise "s3://bucket" would be a local folder named "s3:".
        raise ValueError(
            f"{caller}: {path} is a URL. Pass the path of a folder on a mounted file system."
        )
    return Path(path)
