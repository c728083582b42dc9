"""Random generators that are private to a lane.

torch's default generators are global, so lanes that shared one would draw in whatever order they
happened to run. Each lane therefore gets generators of its own. Two patches put them to use:
`patches.random_ops` redirects the ops that draw, and `patches.random_state` redirects the functions
that seed, save and restore a generator.
"""

from fpar._torch.random_seeds import Generators, Seeds, common_generators, propose_seed
from fpar._torch.random_split import SplitGenerators, source_of

__all__ = [
    "Generators",
    "Seeds",
    "SplitGenerators",
    "common_generators",
    "propose_seed",
    "source_of",
]
