"""JAX-style functional parallelism for PyTorch: the one-device answer, sooner."""

from fpar import distributed, testing
from fpar._checkpoint.api import load, save
from fpar._collectives.axis import axis_index, axis_size, row_offset
from fpar._collectives.batch_norm import sync_batch_norm
from fpar._collectives.functions import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    pbroadcast,
    pmax,
    pmean,
    pmin,
    ppermute,
    psum,
    psum_scatter,
)
from fpar._collectives.whole_batch import whole_batch
from fpar._devices.discovery import devices
from fpar._functional import functional
from fpar._maps import data_parallel, parallel_apply, pmap, spmd
from fpar._mesh import Mesh
from fpar._moves import gather, reduce, replicate, scatter
from fpar._prefetch import prefetch
from fpar._sharding.api import shard
from fpar._shards import Shards
from fpar._trace import trace
from fpar._training.api import grad_and_value
from fpar._training.gradients import clip_by_global_norm, set_grads
from fpar._trees.dims import Dims
from fpar._trees.mapping import tree_leaves, tree_map

__all__ = [
    "Dims",
    "Mesh",
    "Shards",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "axis_size",
    "barrier",
    "clip_by_global_norm",
    "data_parallel",
    "devices",
    "distributed",
    "functional",
    "gather",
    "grad_and_value",
    "load",
    "parallel_apply",
    "pbroadcast",
    "pmap",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "prefetch",
    "psum",
    "psum_scatter",
    "reduce",
    "replicate",
    "row_offset",
    "save",
    "scatter",
    "set_grads",
    "shard",
    "spmd",
    "sync_batch_norm",
    "testing",
    "trace",
    "tree_leaves",
    "tree_map",
    "whole_batch",
]
