"""Shorthand for a call, and for the error that it should raise."""

import re

import pytest
import torch

import fpar
from tests.helpers import CPUS

X = torch.arange(7.0)


def cpus(count):
    return fpar.devices("cpu", count)


def run(fn, inputs=X, devices=CPUS, **options):
    """`data_parallel` of a function that has no parameters."""
    return fpar.data_parallel(lambda _, shard: fn(shard), (), inputs, devices, **options)


def weights(module):
    return dict(module.named_parameters())


def raises(error, *parts):
    """Expect an error whose message has these parts, in this order."""
    return pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, parts)))
