"""Start Jupyter kernels that run this interpreter and listen on no network."""

import contextlib
import tempfile

import pytest

pytest.importorskip("ipykernel")
from jupyter_client import AsyncKernelManager, KernelManager
from jupyter_client.kernelspec import KernelSpecManager


@contextlib.contextmanager
def kernel_manager(asynchronous=False):
    # Not pytest's folder: a socket's path may have only about a hundred characters.
    with tempfile.TemporaryDirectory() as folder:
        yield (AsyncKernelManager if asynchronous else KernelManager)(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            ip=f"{folder}/kernel",
            connection_file=f"{folder}/kernel.json",
        )
