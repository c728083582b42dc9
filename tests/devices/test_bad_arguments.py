"""Bad devices and functions get an error that says what and where."""

import itertools

import pytest
import torch
from torch import nn

import fpar
from tests.helpers import CPUS, randn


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
def test_bad_devices(devices, error, message):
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
def test_bad_requests_for_devices(args, error):
    with pytest.raises(error, match="devices: "):
        fpar.devices(*args)


def test_every_spelling_of_the_cpu_is_one_device():
    assert fpar.replicate(1, ["cpu", "cpu:1", torch.device("cpu")]).devices == CPUS


def test_shards_on_other_devices_are_refused():
    with pytest.raises(ValueError, match=r"params\['w'\] is Shards on .* the call runs on"):
        fpar.data_parallel(torch.mul, {"w": fpar.replicate(randn(1), CPUS[:2])}, randn(7), CPUS)


def test_a_module_is_not_a_function():
    with pytest.raises(TypeError, match=r"fpar\.functional"):
        fpar.data_parallel(nn.Linear(1, 1), {}, randn(7, 1), CPUS)


def test_parallel_apply_takes_a_function_for_each_lane():
    results = fpar.parallel_apply([abs, str, float], -2, devices=CPUS)
    assert list(results) == [2, "-2", -2.0]
    with pytest.raises(ValueError, match="2 functions for 3 devices"):
        fpar.parallel_apply([abs, str], -2, devices=CPUS)


@pytest.mark.parametrize("transform", [lambda f: f, torch.func.grad, torch.func.functionalize])
def test_writing_to_params_is_an_error_that_names_the_leaf(transform):
    fn = lambda params, x: (params["w"].mul_(1) * x).sum()
    call = lambda x: fpar.data_parallel(fn, {"w": torch.ones(1)}, x, CPUS, out_dims="sum")
    with pytest.raises(RuntimeError, match=r"modified params\['w'\] in place"):
        transform(call)(torch.ones(7))


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (lambda w, x: w * x, {}, ValueError, r"0-d tensor, not .* shape \(3,\)"),
        (lambda w, x: ((w * x).sum(), 1), {}, TypeError, "has_aux=True"),
        (lambda w, x: (w * x).sum(), {"has_aux": True}, TypeError, r"\(loss, aux\)"),
        (torch.mul, {"reduction": "none"}, ValueError, "reduction is 'none'"),
        (torch.mul, {"micro_batch": 0}, ValueError, "micro_batch is 0"),
        (torch.mul, {"weight": 3}, TypeError, "weight must be a function"),
        (torch.mul, {"weight": lambda x: -1}, ValueError, "weight in lane 0 is -1"),
        (lambda w, x: fpar.psum(w.sum()), {"micro_batch": 1}, RuntimeError, "micro_batch"),
    ],
)
def test_bad_training_options(fn, options, error, message):
    with pytest.raises(error, match=message):
        fpar.grad_and_value(fn, devices=CPUS, **options)(randn(1), randn(7))


def test_forgetting_functional_call_is_an_error_and_not_zero_gradients():
    model = nn.Linear(3, 1).double()
    step = fpar.grad_and_value(lambda _, x: model(x).mean(), devices=CPUS)
    with pytest.raises(ValueError, match=r"params\['weight'\] from a Module.*functional_call"):
        step(dict(model.named_parameters()), randn(7, 3))
    assert model.weight.grad is None
