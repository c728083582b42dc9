"""Many collectives or Module calls in one lane cost no more each than a few do."""

import itertools
import sys

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fpar
from tests.helpers import CPUS


def python_calls(run, size):
    """The calls made in the caller and in every lane, since any lane may do a collective's work."""
    calls = itertools.count()

    def counted(fn):
        def call(*args):
            before = sys.getprofile()
            sys.setprofile(lambda frame, event, arg: event.endswith("call") and next(calls))
            try:
                return fn(*args)
            finally:
                sys.setprofile(before)

        return call

    counted(run)(size, counted)
    return next(calls)


def collectives(count, counted):
    @counted
    def fn(w, x):
        h = x @ w
        for _ in range(count):
            h = h - fpar.pmean(h.mean(0))
        return h

    fpar.data_parallel(fn, torch.eye(4, requires_grad=True), torch.randn(7, 4), ["cpu"] * 3)


def functional_calls(count, counted):
    @counted
    def fn(states, x):
        for layer, state in zip(layers, states):
            x = functional_call(layer, state, x)
        return x

    layers = [nn.BatchNorm1d(4) for _ in range(count)]
    fpar.data_parallel(fn, [layer.state_dict() for layer in layers], torch.randn(7, 4), CPUS)


@pytest.mark.parametrize("run", [collectives, functional_calls])
def test_the_work_is_linear_in_the_number_of_calls(run):
    python_calls(run, 2)
    assert python_calls(run, 300) < 20 * python_calls(run, 30)
