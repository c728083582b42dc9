"""C functions in and under libtorch that Python has no binding for. Each may be missing."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch


@functools.cache
def function(name: str, *, blocking: bool = False) -> Any:
    """A function from libtorch or a library that it links, such as its OpenMP runtime, or None.

    Only a `blocking` one releases the GIL: for the others, getting it back would be the cost.
    """
    for suffix in "so", "dylib":
        path = Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}"
        if path.exists():
            return getattr((ctypes.CDLL if blocking else ctypes.PyDLL)(str(path)), name, None)
    return None


def set_thread_count(count: int) -> int:
    """Limit this thread's intra-op threads, and unlike `set_num_threads`, no later thread's.

    Returns the count now in force, which is unchanged where torch has no OpenMP.
    """
    before = torch.get_num_threads()  # This also lets torch set the thread up first.
    if (omp := function("omp_set_num_threads")) is None:
        return before
    omp(count)
    # MKL keeps its own count. If that is more than it gets, its sparse kernels skip work.
    if mkl := function("MKL_Set_Num_Threads_Local"):
        mkl(count)
    return count
