"""C functions in and under libtorch that Python has no binding for. Each may be missing."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import torch


class _Functions:
    """Those of libtorch and the libraries that it links, such as its OpenMP runtime, or None."""

    def __init__(self, library: type[ctypes.CDLL]) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        folder = Path(torch.__file__).parent / "lib"
        paths = [folder / f"libtorch_cpu.{suffix}" for suffix in ("so", "dylib")]
        path = next(filter(Path.exists, paths), None)
        found = path and getattr(self._library(str(path)), name, None)
        setattr(self, name, found)
        return found


# Only a `blocking` call releases the GIL: for the others, getting it back would be the cost.
holding, blocking = _Functions(ctypes.PyDLL), _Functions(ctypes.CDLL)


def set_thread_count(count: int) -> int:
    """Limit this thread's intra-op threads, and unlike `set_num_threads`, no later thread's.

    Returns the count now in force, which is unchanged where torch has no OpenMP.
    """
    before = torch.get_num_threads()  # This also lets torch set the thread up first.
    if (omp := holding.omp_set_num_threads) is None:
        return before
    omp(count)
    # MKL keeps its own count. If that is more than it gets, its sparse kernels skip work.
    if mkl := holding.MKL_Set_Num_Threads_Local:
        mkl(count)
    return count
