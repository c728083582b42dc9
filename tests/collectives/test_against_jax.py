"""`fpar.pmap` against `jax.pmap` on four host devices.

JAX runs this file as a script, in a process of its own: its threads would make `fork` unsafe.
"""

import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.pages import ROOT

RING = [(0, 1), (1, 2), (2, 3), (3, 0)]
# Each is a name, and options in fpar's spelling. Every lane has an array of shape (4, 8).
CASES = [
    ("psum", {}),
    ("pmean", {}),
    ("pmax", {}),
    ("pmin", {}),
    ("all_gather", {}),
    ("all_gather", {"dim": 2}),
    ("all_gather", {"dim": 1, "tiled": True}),
    ("psum_scatter", {}),
    ("psum_scatter", {"dim": 1, "tiled": True}),
    ("all_to_all", {"split_dim": 0, "concat_dim": 0}),
    ("all_to_all", {"split_dim": 0, "concat_dim": 1}),
    ("all_to_all", {"split_dim": 1, "concat_dim": 0, "tiled": True}),
    ("all_to_all", {"split_dim": 1, "concat_dim": 1, "tiled": True}),
    ("ppermute", {"perm": RING}),
    ("ppermute", {"perm": [(3, 1), (1, 0)]}),
    ("pbroadcast", {"source": 2}),
]
X, W = np.random.default_rng(0).normal(size=(2, 4, 4, 8))


def measure(lib, name, options):
    """The same program for both libraries, as lists of numbers."""
    collective = lib.collective(name, options)
    x, w, pmap, grad = lib.array(X), lib.array(W[0]), lib.pmap, lib.grad
    f = lambda w, x: lib.sin(collective(lib.sin(w * x)) * x[0, 0]).sum() * (lib.axis_index() + 1)
    results = {"value": pmap(lambda w, x: collective(w * x))(w, x)}
    # JAX has no derivative for the first two, and fails in transposing the third.
    if name not in ("pmax", "pmin") and options != {"split_dim": 0, "concat_dim": 1}:
        results |= {
            "grad inside": pmap(grad(f))(w, x),
            "grad outside": grad(lambda w: lib.sin(pmap(f)(w, x)).sum())(w),
            "grad on both sides": grad(lambda w: lib.sin(pmap(grad(f))(w, x)).sum())(w),
            "jvp inside": pmap(lambda w, x: lib.jvp(f, (w, x), (x, w))[1])(w, x),
            "jvp outside": lib.jvp(pmap(grad(f)), (w, x), (w, x))[1],
        }
    return {key: value.tolist() for key, value in results.items()}


def with_jax():
    import jax
    from jax import lax

    def collective(name, options):
        if name == "pbroadcast":  # JAX cannot run it on the CPU.
            return lambda x: lax.all_gather(x, "i")[options["source"]]
        spelling = {"split_dim": "split_axis", "concat_dim": "concat_axis"}
        spelling["dim"] = "axis" if name == "all_gather" else "scatter_dimension"
        options = {spelling.get(key, key): value for key, value in options.items()}
        return functools.partial(getattr(lax, name), axis_name="i", **options)

    assert jax.local_device_count() == 4
    return SimpleNamespace(
        collective=collective,
        pmap=lambda f: jax.pmap(f, "i", in_axes=(None, 0)),
        axis_index=lambda: lax.axis_index("i"),
        array=jax.numpy.asarray,
        sin=jax.numpy.sin,
        grad=jax.grad,
        jvp=jax.jvp,
    )


def with_fpar():
    import torch

    import fpar

    return SimpleNamespace(
        collective=lambda name, options: functools.partial(
            getattr(fpar, name), axis_name="i", **options
        ),
        pmap=lambda f: fpar.pmap(f, "i", in_dims=(None, 0), devices=fpar.devices("cpu", 4)),
        axis_index=lambda: fpar.axis_index("i"),
        array=torch.tensor,
        sin=torch.sin,
        grad=torch.func.grad,
        jvp=torch.func.jvp,
    )


def run_in_jax(module, devices):
    """Run a test module as a script with this many host devices, and return the JSON it prints."""
    env = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "1",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
    }
    # As a module, so that this folder's files do not hide those of the standard library.
    command = [sys.executable, "-m", module]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT, timeout=110)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_equals_jaxs(actual, jaxs):
    assert actual.keys() == jaxs.keys()
    for key, expected in jaxs.items():
        assert np.shape(actual[key]) == np.shape(expected), key
        np.testing.assert_allclose(actual[key], expected, rtol=1e-9, atol=1e-9, err_msg=key)


@pytest.fixture(scope="module")
def oracle():
    return run_in_jax(__name__, devices=4)


@pytest.mark.slow
@pytest.mark.parametrize("case", range(len(CASES)), ids=[name for name, _ in CASES])
def test_values_and_derivatives_equal_jaxs(oracle, case):
    assert_equals_jaxs(measure(with_fpar(), *CASES[case]), oracle[case])


if __name__ == "__main__":
    json.dump([measure(with_jax(), *case) for case in CASES], sys.stdout)
