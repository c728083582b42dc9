"""What a map takes as its function, and what that function sees."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fpar
from tests.calls import run
from tests.helpers import CPUS, randn


def test_fn_sees_autocast_and_inference_mode():
    w, x = torch.randn(3, 2), torch.randn(7, 3)
    fn = lambda w, x: (x @ w, torch.is_inference_mode_enabled())
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert_close(fpar.data_parallel(fn, w, x, CPUS), (x @ w, True))


def test_seeded_dropout_repeats_and_differs_between_lanes():
    def masks():
        torch.manual_seed(1)
        return run(F.dropout, torch.ones(3, 100))

    first = masks()
    assert torch.equal(first, masks())
    assert len(first.unique(dim=0)) == 3


@pytest.mark.parametrize("transform", [fpar.spmd, fpar.pmap, fpar.grad_and_value])
def test_a_mapped_function_has_the_name_and_docstring_of_its_function(transform):
    def loss(params, x):
        """What it computes."""

    mapped = transform(loss)
    assert (mapped.__name__, mapped.__doc__) == ("loss", "What it computes.")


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
