"""What CUDA's generators refuse during graph capture, and what makes cuDNN's RNNs wait."""

import contextlib

from .backend import DEVICES
from .native import library


@contextlib.contextmanager
def capturing():
    """Refuse new generators and new seeds, as the capture of a CUDA graph does. Ops still run."""
    library().sim_set_capturing(True)
    try:
        yield
    finally:
        library().sim_set_capturing(False)


def seedings():
    """How often each card's default generator has been seeded or given a state."""
    return [library().sim_seedings(index) for index in range(DEVICES)]
