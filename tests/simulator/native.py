"""Build the C++ half, once for each version of its sources and of torch, and load it."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "csrc"
BUILDS = Path(__file__).parent / "build"
COMPILER = os.environ.get("CXX", "g++")
HOST = -1


@functools.cache
def library():
    loaded = ctypes.CDLL(str(build()))
    loaded.sim_take_reports.restype = loaded.sim_take_journal.restype = ctypes.c_char_p
    loaded.sim_exchange_journaling.restype = loaded.sim_has_context.restype = ctypes.c_bool
    loaded.sim_thread_has_context.restype = ctypes.c_bool
    return loaded


def build():
    key = hashlib.sha256(torch.__version__.encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        key.update(source.read_bytes())
    target = BUILDS / f"simulator-{key.hexdigest()[:12]}.so"
    if not target.exists():
        BUILDS.mkdir(exist_ok=True)
        # The rename is atomic, so a concurrent build never loads half a file.
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            _compile(Path(scratch, target.name)).replace(target)
    return target


def _compile(output):
    root = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", abi, f"-I{root}/include"]
    links = [f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([COMPILER, *flags, SOURCES / "simulator.cpp", "-o", output, *links], check=True)
    return output


def place_of(device):
    """The number by which the C++ half knows a device."""
    device = torch.device(device)
    return HOST if device.type == "cpu" else device.index


def device_at(place):
    return torch.device("cpu") if place == HOST else torch.device("sim", place)
