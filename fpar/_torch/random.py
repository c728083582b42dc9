"""The random generators of lanes.

torch's default generators are global, so lanes that shared one would draw in whatever order they
happened to run. A card's only lane uses that card's default generator, and all other generators of
lanes are private (`random_lanes`). Three patches put them to use: `patches.random_ops` redirects
the ops that draw, `patches.random_state` redirects the functions that seed, save and restore a
generator, and `patches.checkpoint_draws` prepares each checkpoint to repeat its draws.
"""

from fpar._torch.random_lanes import LaneGenerators
from fpar._torch.random_seeds import Seeds, common_generators, propose_seed
from fpar._torch.random_split import SplitGenerators, source_of

__all__ = [
    "LaneGenerators",
    "Seeds",
    "SplitGenerators",
    "common_generators",
    "propose_seed",
    "source_of",
]
