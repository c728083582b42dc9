"""The processes that save or load one checkpoint together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fpar._backends import open_backend
from fpar._comm.backend import Backend
from fpar._devices.discovery import CPU, JobDevices


class Job:
    """All the processes of the current job, or this one alone if there is none."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        (self.process,), self.size = backend.places, len(backend.devices)

    def share(self, value: Any) -> list[Any]:
        """Wait for all processes, and return the value of each. It raises if one has failed."""
        return self._backend.gather_objects({self.process: value})


@contextlib.contextmanager
def joined(caller: str) -> Iterator[Job]:
    """A context in which an error in one process is an error in all."""
    with open_backend(caller, JobDevices.current or [CPU], None) as backend:
        yield Job(backend)
