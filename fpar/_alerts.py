"""Warn the user about what a call has found, without making the CPU wait for an accelerator.

Some checks compute their result on an accelerator. The result is copied to the CPU in the
background, and a later call reports it once it has arrived.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
import warnings
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fpar._devices import streams
from fpar._devices.streams import CPU_PLACE
from fpar._devices.transfer import move

# A report is called with a check's values, and with whether the call that ran the check has ended.
Report = Callable[[list[Any], bool], None]


class Download:
    """Values on their way from an accelerator to the CPU.

    Args:
        use: What `deliver` does with them.
    """

    def __init__(self, values: Tensor, use: Callable[[Tensor], None]) -> None:
        with torch.inference_mode(False):  # The copy may arrive after that mode has ended.
            (self._on_cpu,) = move([values], CPU_PLACE, non_blocking=True)
        self._copied, self._use = streams.Event(streams.current(values.device)), use

    def has_arrived(self, wait: bool = False) -> bool:
        return self._copied.is_reached(wait)

    def deliver(self) -> None:
        """Call this once the values have arrived."""
        with torch.no_grad():
            self._use(self._on_cpu)


class JobDownloads:
    """The downloads that every process of a job has to deliver in the same call.

    They arrive at a different time in each process. So each is numbered by how many handshakes
    came before it, and in every handshake each process says how far its own have arrived.

    Attributes:
        handshakes: How many of the job's handshakes this process has started.
        arrived_everywhere: The downloads with a lower number have arrived in every process.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[int, Download]] = deque()
        self.handshakes = self.arrived_everywhere = 0

    def add(self, download: Download) -> None:
        self._queue.append((self.handshakes, download))

    def arrived_here(self) -> int:
        """Return a number such that all downloads with a lower one have arrived in this process."""
        late = (number for number, download in self._queue if not download.has_arrived())
        return next(late, self.handshakes + 1)

    def deliver(self, up_to: int) -> None:
        """Deliver the downloads that have arrived in every process, up to this number."""
        while self._queue and self._queue[0][0] < min(self.arrived_everywhere, up_to + 1):
            self._queue.popleft()[1].deliver()

    def deliver_all(self) -> None:
        """Wait for all of this process's downloads, and deliver them."""
        while self._queue:
            _, download = self._queue.popleft()
            download.has_arrived(wait=True)
            download.deliver()

    def clear(self) -> None:
        self._queue.clear()
        self.handshakes = self.arrived_everywhere = 0


# While this holds a list, warnings are appended to it instead of being shown, and no report is
# deferred. `fpar.testing` uses that to explain a mismatch.
collected: ContextVar[list[str] | None] = ContextVar("fpar_collected_warnings", default=None)
pending: deque[Download] = deque()
of_job = JobDownloads()


def warn(message: str) -> None:
    """Issue a warning that points at the line of the user's code that called fpar."""
    if (messages := collected.get()) is not None:
        messages.append(message)
        return
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "fpar":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def state_error(message: str) -> RuntimeError:
    """Return an error about a Module's state, and let `fpar.testing` collect its message."""
    if (messages := collected.get()) is not None:
        messages.append(message)
    return RuntimeError(message)


def when_known(values: Tensor, report: Report, in_job: bool = False) -> bool:
    """Call `report` with the values of a vector, either now or during a later call.

    The report is deferred if the values are on an accelerator. Returns False if it was deferred.

    Args:
        in_job: Whether all the processes of a job have to make the report in the same call.
    """
    if values.is_meta:
        return True
    if values.is_cpu or collected.get() is not None:
        report(values.tolist(), False)
        return True
    download = Download(values, lambda on_cpu: report(on_cpu.tolist(), True))
    (of_job.add if in_job else pending.append)(download)
    return False


def report_finished(wait: bool = False) -> None:
    """Make the deferred reports whose values have reached the CPU, or with `wait`, all of them."""
    if wait:
        of_job.deliver_all()
    while pending:
        try:
            download = pending.popleft()
        except IndexError:  # Another thread has taken the last one.
            return
        if not download.has_arrived(wait):
            pending.appendleft(download)
            return
        download.deliver()


@atexit.register
def _report_at_exit() -> None:
    """Make the last call's reports, which no later call will make.

    Errors become warnings, because an exception at exit could no longer stop anything.
    """
    while pending:
        with contextlib.suppress(Warning):
            try:
                report_finished(wait=True)
            except (RuntimeError, ValueError) as error:
                warn(str(error))
