"""Create the default process group of a job that `torchrun` or `launch` started."""

from __future__ import annotations

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

_POLL_SECONDS = 0.01
_file_store: dist.Store | None = None
# This keeps the store alive after the job ends. Process 0 may be its server, and on a restart the
# other processes may connect to it before process 0 does.
_last_store: dist.Store | None = None


def use_file(path: str, size: int) -> None:
    """Make `join` use a store in this file, so that no store listens on the network."""
    global _file_store
    _file_store = dist.FileStore(path, size)


def in_job() -> bool:
    """Return whether this process has a default group, or was started as part of a job."""
    return dist.is_available() and (
        dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= {*os.environ}
    )


def join(backend: str, timeout: float) -> None:
    """Create the default process group from the environment variables."""
    global _last_store
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    limit = timedelta(seconds=timeout)
    shared = _last_store = _file_store or next(dist.rendezvous("env://", timeout=limit))[0]
    shared.set_timeout(limit)
    prefix = _fresh_prefix(dist.PrefixStore("fpar", shared), rank, size, timeout)
    store = dist.PrefixStore(prefix, shared)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)


def _fresh_prefix(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """Agree with the other processes on a key prefix that no earlier attempt has used.

    A store outlives restarts, and still holds the addresses of processes that are gone. So each
    process sends a request under a new random name. Process 0 answers each request with the prefix,
    and keeps doing so until every process has confirmed it.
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
