"""C functions in libtorch and the libraries that it links, for which Python has no binding.

Any of them may be missing from a build of torch, so every caller needs a fallback.
"""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

# The OpenMP runtimes of Intel, LLVM and Microsoft.
_OPENMP_DLLS = (
    *("libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll", "libomp140.aarch64.dll"),
    "vcomp140.dll",
)


class _Functions:
    """Each attribute is the C function of that name, or None if it is missing.

    Args:
        find: Returns the library in which to look, or None if there is none.
    """

    def __init__(self, loader: type[ctypes.CDLL], find: Callable[[], ctypes.CDLL | None]) -> None:
        self._loader, self._find = loader, find

    def __getattr__(self, name: str) -> Any:
        found = None
        if (library := self._find()) is not None:
            found = getattr(self._loader(library._name, handle=library._handle), name, None)
        setattr(self, name, found)
        return found


@functools.cache
def _libtorch() -> ctypes.CDLL | None:
    """Return libtorch. Except on Windows, a lookup in it also searches the libraries it links."""
    if sys.platform == "win32":
        return _loaded_dll("torch_cpu.dll")
    folder = Path(torch.__file__).parent / "lib"
    paths = [folder / f"libtorch_cpu.{suffix}" for suffix in ("so", "dylib")]
    path = next(filter(Path.exists, paths), None)
    return None if path is None else ctypes.CDLL(str(path))


def _loaded_dll(name: str) -> ctypes.CDLL | None:
    """Return a DLL only if it is loaded already. A second OpenMP runtime may abort the process."""
    get_handle = ctypes.WinDLL("kernel32").GetModuleHandleW  # type: ignore[attr-defined]
    get_handle.restype = ctypes.c_void_p
    handle = get_handle(name)
    return ctypes.CDLL(name, handle=handle) if handle else None


@functools.cache
def _openmp() -> ctypes.CDLL | None:
    """Return the library with the OpenMP runtime that torch's ops really run on."""
    return next(filter(_controls_torch, _openmp_candidates()), None)


def _openmp_candidates() -> Iterator[ctypes.CDLL | None]:
    if sys.platform == "win32":
        yield from map(_loaded_dll, _OPENMP_DLLS)
    else:
        yield _libtorch()
        # A runtime that was preloaded takes the place of the one that libtorch links.
        yield ctypes.CDLL(None)


def _controls_torch(library: ctypes.CDLL | None) -> bool:
    """Return whether torch sees a change in this library's thread count, which is then undone."""
    if library is None or not hasattr(library, "omp_set_num_threads"):
        return False
    trial = 2 if torch.get_num_threads() == 1 else 1
    before = library.omp_get_max_threads()
    library.omp_set_num_threads(trial)
    try:
        return torch.get_num_threads() == trial
    finally:
        library.omp_set_num_threads(before)


# Functions called through these keep the GIL. That suits quick functions, for which getting it back
# would cost more than the call.
with_gil, openmp = _Functions(ctypes.PyDLL, _libtorch), _Functions(ctypes.PyDLL, _openmp)
openmp_without_gil = _Functions(ctypes.CDLL, _openmp)


def set_thread_count(count: int) -> bool:
    """Set the number of intra-op threads for this thread only, and return whether that worked.

    `torch.set_num_threads` would also affect threads that start later.
    """
    torch.get_num_threads()  # torch initialises a thread once, which would undo the change.
    if omp := openmp.omp_set_num_threads:
        omp(count)
    # MKL keeps its own count. If that exceeds the threads it gets, its sparse kernels skip work.
    if mkl := with_gil.MKL_Set_Num_Threads_Local:
        mkl(count)
    elif not _mkl_follows_openmp(threading.get_ident(), count):
        return False
    return torch.get_num_threads() == count


@functools.lru_cache(maxsize=256)
def _mkl_follows_openmp(thread: int, count: int) -> bool:
    """Return whether MKL uses at most `count` threads in this thread, or torch has no MKL.

    MKL follows OpenMP's count unless it has been given one of its own.
    """
    found = re.search(r"mkl_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())
    return found is None or int(found[1]) <= count
