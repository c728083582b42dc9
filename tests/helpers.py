"""What many tests share."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import fpar

CPUS = fpar.devices("cpu", 3)


class Batch(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


class Tagged(torch.Tensor):
    """Its results are of its class, as a subclass's are by default."""


def randn(*shape, **options):
    return torch.randn(shape, dtype=torch.double, **options)


def same(actual, expected, **options):
    """Equal to rounding, on whatever device."""
    on_host = lambda tree: fpar.tree_map(torch.Tensor.cpu, tree)
    torch.testing.assert_close(on_host(actual), on_host(expected), **options)


def relative_error(actual, expected):
    """The norm of the difference over that of `expected`, on whatever device."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def run_script(source, timeout=60):
    """Run Python in a process of its own, and return what it printed."""
    command = [sys.executable, "-W", "error::UserWarning", "-c", textwrap.dedent(source)]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}  # From any folder.
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def public_names():
    for module in fpar, fpar.distributed, fpar.testing:
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def _scalar(f):
    return lambda w, x: f(w, x).sin().sum()


def _pullback(f):
    def run(w, x):
        y, back = vjp(lambda w: f(w, x), w)
        return back(y.cos())[0]

    return run


def _double_backward(f):
    def run(w, x):
        w = w.clone().requires_grad_()
        (g,) = torch.autograd.grad(_scalar(f)(w, x), w, create_graph=True)
        return torch.autograd.grad(g.square().sum(), w)[0]

    return run


# Each takes a function of (w, x) that returns a tensor, and gives another such function.
TRANSFORMS = {
    "none": lambda f: f,
    "grad": lambda f: grad(_scalar(f)),
    "vjp": _pullback,
    "jvp": lambda f: lambda w, x: jvp(lambda w: f(w, x), (w,), (w.cos(),))[1],
    "vmap": lambda f: lambda w, x: vmap(f, (-1, None))(torch.stack([w, 2 * w], -1), x),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": lambda f: hessian(_scalar(f)),
    "functionalize": functionalize,
}
OUTERMOST = {**TRANSFORMS, "double backward": _double_backward}
