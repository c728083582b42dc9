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
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._devices import streams
from fpar._devices.streams import CPU_PLACE
from fpar._devices.transfer import move

# A report is called with a check's values, and with whether the call that ran the check has ended.
Report = Callable[[list[Any], bool], None]


class _DeferredReport(NamedTuple):
    copied: streams.Event  # It is reached once `values` have arrived on the CPU.
    values: Tensor
    report: Report


# While this holds a list, warnings are appended to it instead of being shown, and no report is
# deferred. `fpar.testing` uses that to explain a mismatch.
collected: ContextVar[list[str] | None] = ContextVar("fpar_collected_warnings", default=None)
pending: deque[_DeferredReport] = deque()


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


def when_known(values: Tensor, report: Report, wait: bool = False) -> bool:
    """Call `report` with the values of a vector, either now or during a later call.

    The report is deferred if the values are on an accelerator, unless `wait` is true. Returns False
    if it was deferred.
    """
    if values.is_meta:
        return True
    if values.is_cpu or wait or collected.get() is not None:
        report(values.tolist(), False)
        return True
    (on_cpu,) = move([values], CPU_PLACE, non_blocking=True)
    pending.append(_DeferredReport(streams.Event(streams.current(values.device)), on_cpu, report))
    return False


def report_finished(wait: bool = False) -> None:
    """Make the deferred reports whose values have reached the CPU, or with `wait`, all of them."""
    while pending:
        try:
            deferred = pending.popleft()
        except IndexError:  # Another thread has taken the last one.
            return
        if not deferred.copied.is_reached(wait):
            pending.appendleft(deferred)
            return
        with torch.no_grad():
            deferred.report(deferred.values.tolist(), True)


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
