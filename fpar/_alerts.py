"""Warn the user of what a call has found, without making the host wait for an accelerator."""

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

Report = Callable[[list[Any], bool], None]  # It gets the values, and whether their call has ended.

# While this is a list, warnings go into it and no check is put off. The checker uses that.
collected: ContextVar[list[str] | None] = ContextVar("fpar_collected_warnings", default=None)
pending: deque[tuple[streams.Event, Tensor, Report]] = deque()


def warn(message: str) -> None:
    """Warn at the line of the user's code that called fpar."""
    if (messages := collected.get()) is not None:
        messages.append(message)
        return
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "fpar":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def state_error(message: str) -> RuntimeError:
    """An error about a Module's state. The checker gives its message as the cause."""
    if (messages := collected.get()) is not None:
        messages.append(message)
    return RuntimeError(message)


def when_known(values: Tensor, report: Report, wait: bool = False) -> bool:
    """Call `report` with the values of a vector, and say whether that has happened already.

    If they are on an accelerator, and unless told to `wait`, a later call reports them.
    """
    if values.is_meta:
        return True
    if values.is_cpu or wait or collected.get() is not None:
        report(values.tolist(), False)
        return True
    (on_host,) = move([values], CPU_PLACE, non_blocking=True)
    pending.append((streams.Event(streams.current(values.device)), on_host, report))
    return False


def report_finished(wait: bool = False) -> None:
    """Make the reports of earlier calls whose values have reached the host."""
    while pending:
        try:
            mark, values, report = item = pending.popleft()
        except IndexError:  # Another thread has taken it.
            return
        if not mark.is_reached(wait):
            pending.appendleft(item)
            return
        with torch.no_grad():
            report(values.tolist(), True)


@atexit.register
def _report_the_rest() -> None:
    """No call follows the last one, and an exception here could not stop anything."""
    while pending:
        with contextlib.suppress(Warning):
            try:
                report_finished(wait=True)
            except RuntimeError as error:
                warn(str(error))
