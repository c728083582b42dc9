"""`fpar.spmd` on a mesh against `jax.shard_map` with `check_vma=False`.

JAX runs this file as a script, in a process of its own: its threads would make `fork` unsafe.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.collectives.test_against_jax import assert_equals_jaxs, run_in_jax

SHAPE = {"a": 2, "b": 2, "c": 2}
# A layout has the axes that split each of two dimensions.
BLOCKS, ROWS, FLAT = (("a",), ("b", "c")), (("a", "c"), ()), (("a", "b", "c"), ())
TILED = {"tiled": True}
# Each is a collective, its axes, its options in fpar's spelling, and the layouts in and out.
CASES = [
    ("psum", "b", {}, BLOCKS, (("a",), ("c",))),
    ("psum", ("a", "c"), {}, BLOCKS, ((), ("b",))),
    ("psum", "b", {}, ROWS, ROWS),
    ("pmean", ("c", "b", "a"), {}, FLAT, ((), ())),
    ("pmean", "a", {}, BLOCKS, FLAT),
    ("all_gather", ("b", "c"), {"dim": 1, **TILED}, BLOCKS, (("a",), ())),
    ("all_gather", ("c", "a"), TILED, FLAT, (("b",), ())),
    ("psum_scatter", "b", {"dim": 1, **TILED}, ROWS, (("a", "c"), ("b",))),
    ("psum_scatter", ("c", "a"), TILED, BLOCKS, BLOCKS),
    ("all_to_all", "c", {"split_dim": 0, "concat_dim": 1, **TILED}, BLOCKS, FLAT),
    ("all_to_all", ("a", "b"), {"split_dim": 1, "concat_dim": 0, **TILED}, FLAT, BLOCKS),
    ("ppermute", "a", {"perm": [(0, 1)]}, BLOCKS, BLOCKS),
    ("ppermute", ("a", "c"), {"perm": [(0, 1), (1, 2), (2, 3), (3, 0)]}, FLAT, FLAT),
]
X, W = np.random.default_rng(0).normal(size=(8, 8)), np.array([0.7, -1.3])


def measure(lib, name, axes, options, layout_in, layout_out):
    """The same program for both libraries, as lists of numbers."""
    collective = lib.collective(name, axes, options)
    f = lib.map(lambda w, x: w[1] * collective(lib.sin(w[0] * x)), layout_in, layout_out)
    loss, w, x = lambda w, x: lib.sin(f(w, x)).sum(), lib.array(W), lib.array(X)
    results = {
        "value": f(w, x),
        "grad of the replicated argument": lib.grad(loss)(w, x),
        "grad of the split argument": lib.grad(loss, 1)(w, x),
        "jvp of grad": lib.jvp(lib.grad(loss), (w, x), (w, x))[1],
    }
    return {key: value.tolist() for key, value in results.items()}


def with_jax():
    import jax
    from jax.sharding import PartitionSpec

    def collective(name, axes, options):
        spelling = {"split_dim": "split_axis", "concat_dim": "concat_axis"}
        spelling["dim"] = "axis" if name == "all_gather" else "scatter_dimension"
        options = {spelling.get(key, key): value for key, value in options.items()}
        return lambda x: getattr(jax.lax, name)(x, axes, **options)

    def shard_map(f, layout_in, layout_out):
        spec = lambda layout: PartitionSpec(*[axes or None for axes in layout])
        specs = {"in_specs": (PartitionSpec(), spec(layout_in)), "out_specs": spec(layout_out)}
        return jax.jit(jax.shard_map(f, mesh=mesh, check_vma=False, **specs))

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), list(SHAPE.values())), tuple(SHAPE))
    basics = {"array": jax.numpy.asarray, "sin": jax.numpy.sin, "grad": jax.grad, "jvp": jax.jvp}
    return SimpleNamespace(collective=collective, map=shard_map, **basics)


def with_fpar():
    import torch
    from torch.func import grad, jvp

    import fpar

    def spmd(f, layout_in, layout_out):
        dims = lambda layout: fpar.Dims(**{a: i for i, axes in enumerate(layout) for a in axes})
        mesh = fpar.Mesh(fpar.devices("cpu", 8), **SHAPE)
        return fpar.spmd(
            f, devices=mesh, in_dims=(None, dims(layout_in)), out_dims=dims(layout_out)
        )

    collective = lambda name, axes, options: lambda x: getattr(fpar, name)(x, axes, **options)
    basics = {"array": torch.tensor, "sin": torch.sin, "grad": grad, "jvp": jvp}
    return SimpleNamespace(collective=collective, map=spmd, **basics)


@pytest.fixture(scope="module")
def oracle():
    return run_in_jax(__name__, devices=8)


@pytest.mark.slow
@pytest.mark.parametrize("case", range(len(CASES)), ids=[case[0] for case in CASES])
def test_values_and_outer_derivatives_equal_jaxs(oracle, case):
    assert_equals_jaxs(measure(with_fpar(), *CASES[case]), oracle[case])


if __name__ == "__main__":
    json.dump([measure(with_jax(), *case) for case in CASES], sys.stdout)
