"""Make the default process group of a job that `torchrun` or `launch` started."""

from __future__ import annotations

import os
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.01
_file_store: Any = None
_last_store: Any = None  # Process 0 may be serving it, and the others may come back to it first.


def use_file(path: str, size: int) -> None:
    """Meet through a file, so that no store listens on the network."""
    global _file_store
    _file_store = dist.FileStore(path, size)


def in_job() -> bool:
    return dist.is_available() and (
        dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= {*os.environ}
    )


def join(backend: str, timeout: float) -> None:
    global _last_store
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    limit = timedelta(seconds=timeout)
    shared = _last_store = _file_store or next(dist.rendezvous("env://", timeout=limit))[0]
    shared.set_timeout(limit)
    prefix = _fresh_prefix(dist.PrefixStore("fpar", shared), rank, size, timeout)
    store = dist.PrefixStore(prefix, shared)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)


def _fresh_prefix(store: Any, rank: int, size: int, timeout: float) -> str:
    """A name that all processes share, and that no earlier attempt has used.

    A store outlives restarts, and keeps the addresses of processes that are gone. So each process
    asks under a new name of its own, and process 0 answers until all have confirmed.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"ask/{rank}", name)
        prefix = store.get(f"answer/{name}").decode()
        store.set(f"{prefix}/{rank}", "")
        return prefix
    deadline, absent = time.monotonic() + timeout, list(range(1, size))
    while absent := [peer for peer in absent if not store.check([f"{name}/{peer}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"init: processes {absent} of {size} did not join within the timeout of "
                f"{timeout:g} s. Every process must call fpar.distributed.init()."
            )
        for peer in absent:
            if store.check([f"ask/{peer}"]):
                store.set(f"answer/{store.get(f'ask/{peer}').decode()}", name)
        time.sleep(_POLL_SECONDS)
    return name
