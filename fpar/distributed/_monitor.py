"""Abort an accelerator's transfers once the job has failed, so that nothing waits for them.

The CPU does not wait for NCCL's operations, but it does wait for whatever follows them on the
device, as in `loss.item()`. If a member has died, only aborting the communicator ends that wait,
and only another thread can do that.
"""

from __future__ import annotations

import logging
import threading
import time

import torch.distributed as dist

# Transfers that all their members have started get this long to finish.
_GRACE_SECONDS = 1.0


class Monitor:
    """Threads that wait for the job to end, and abort the groups if it has failed.

    Each group has its own, because aborting one communicator may wait for another's operations.
    They are started in advance, because some versions of Python start none during exit.
    """

    def __init__(self) -> None:
        self._ended = threading.Event()
        self._failure: str | None = None
        self._threads: list[threading.Thread] = []

    def watch(self, group: dist.ProcessGroup) -> None:
        options = {"group": group, "is_first": not self._threads}
        thread = threading.Thread(target=self._run, kwargs=options, name="fpar-abort", daemon=True)
        self._threads.append(thread)
        thread.start()

    def abort(self, reason: str) -> None:
        """Have the groups aborted soon. This does not wait."""
        self._failure = self._failure or reason
        self._ended.set()

    def close(self) -> None:
        """End the threads, once they have done any aborting."""
        self._ended.set()
        for thread in self._threads:
            thread.join()

    def _run(self, group: dist.ProcessGroup, is_first: bool) -> None:
        self._ended.wait()
        if self._failure is None:
            return
        time.sleep(_GRACE_SECONDS)
        if is_first:  # The program may use those results before it makes another call.
            logging.getLogger("fpar").warning(
                "fpar.distributed: %s, so the job's transfers are being aborted. Any result that "
                "the device has not finished computing will be wrong.",
                self._failure,
            )
        group.abort()
