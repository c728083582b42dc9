"""C functions in libtorch and the libraries that it links, for which Python has no binding.

Any of them may be missing from a build of torch, so every caller needs a fallback.
"""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import torch


class _Functions:
    """Each attribute is the C function of that name, or None if it is missing.

    Functions are looked up in libtorch and in the libraries that it links, such as its OpenMP
    runtime.
    """

    def __init__(self, loader: type[ctypes.CDLL]) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        folder = Path(torch.__file__).parent / "lib"
        paths = [folder / f"libtorch_cpu.{suffix}" for suffix in ("so", "dylib")]
        path = next(filter(Path.exists, paths), None)
        found = path and getattr(self._loader(str(path)), name, None)
        setattr(self, name, found)
        return found


# Functions called through `with_gil` keep the GIL. That suits quick functions, for which getting
# it back would cost more than the call. Functions called through `without_gil` release it.
with_gil, without_gil = _Functions(ctypes.PyDLL), _Functions(ctypes.CDLL)


def set_thread_count(count: int) -> int:
    """Set the number of intra-op threads for this thread only, and return the number now in force.

    `torch.set_num_threads` would also affect threads that start later. If torch was built without
    OpenMP, the number stays as it is.
    """
    before = torch.get_num_threads()  # This also makes torch initialise the thread first.
    if (omp := with_gil.omp_set_num_threads) is None:
        return before
    omp(count)
    # MKL keeps its own count. If that exceeds the threads it gets, its sparse kernels skip work.
    if mkl := with_gil.MKL_Set_Num_Threads_Local:
        mkl(count)
    return count
