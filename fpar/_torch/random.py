"""Random generators that are private to a lane.

torch's default generators are global, so lanes that share one draw in whatever order they happen
to run. `random_ops` steers each draw to the lane's own, and `random_state` each save and restore.
"""

from __future__ import annotations

import functools

from fpar._torch.patches import random_ops, random_state
from fpar._torch.random_seeds import Generators, Seeds, common_generators, propose_seed
from fpar._torch.random_split import SplitGenerators, source_of

__all__ = [
    "Generators",
    "Seeds",
    "SplitGenerators",
    "common_generators",
    "install",
    "propose_seed",
    "source_of",
]


@functools.cache
def install() -> None:
    """Register the kernels and patches. They act only inside `Generators`."""
    random_ops.install()
    random_state.install()
