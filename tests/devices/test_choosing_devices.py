"""How devices are named, and the errors for those that are named wrongly."""

import itertools

import pytest
import torch

import fpar
from tests.helpers import CPUS


@pytest.mark.parametrize(
    ("devices", "error", "message"),
    [
        ([], ValueError, "devices is empty"),
        (["cpu", -1], ValueError, r"devices\[1\] is -1"),
        (["cpu", 99], ValueError, r"devices\[1\] is 99, which does not exist"),
        (["cuda:99"], ValueError, "'cuda:99', which does not exist"),
        (["cuda:256"], ValueError, "'cuda:256'"),
        (["gpu"], ValueError, "'gpu', which names no device"),
        ([True], TypeError, r"devices\[0\] must be"),
        ([None], TypeError, r"devices\[0\] must be"),
        ("cpu", TypeError, "must be a list"),
        (2, TypeError, "must be a list"),
        (["cpu"] * 1025, ValueError, "limit of 1024"),
        (itertools.repeat("cpu"), ValueError, "limit of 1024"),
    ],
)
def test_bad_devices_are_refused_by_position(devices, error, message):
    with pytest.raises(error, match=f"scatter: .*{message}"):
        fpar.scatter(torch.ones(3), devices)
    with pytest.raises(error, match=f"grad_and_value: .*{message}"):
        fpar.grad_and_value(torch.mul, devices=devices)


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (("cpu", 0), ValueError),
        (("cpu", 10**9), ValueError),
        (("tpu",), ValueError),
        (("cpu", 1.5), TypeError),
        ((2,), TypeError),
    ],
)
def test_bad_requests_for_devices_are_refused(args, error):
    with pytest.raises(error, match="devices: "):
        fpar.devices(*args)


def test_every_spelling_of_the_cpu_is_one_device():
    assert fpar.replicate(1, ["cpu", "cpu:1", torch.device("cpu")]).devices == CPUS
