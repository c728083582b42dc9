"""`assert_matches_one_device` passes what is safe to split, and explains what is not."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fpar
from fpar.testing import assert_matches_one_device as check
from tests.helpers import CPUS


@pytest.fixture
def w():
    return torch.randn(4, 3)


@pytest.fixture
def x():
    return torch.randn(9, 4)


def fails(*parts):
    return pytest.raises(AssertionError, match="(?s)" + ".*".join(parts))


def normalized():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))


def test_outputs_of_every_kind_pass(w, x):
    def fn(w, batch):
        y = batch["x"] @ w
        return {
            "y": y,
            "loss": y.square().mean(),
            "number": y.mean().item(),
            "count": len(y),
            "best": y.argmax(1),
            "array": y.detach().numpy(),
            "names": batch["names"],
            "complex": y * 1j,
            "sparse": y.relu().to_sparse(),
            "rows": list(y),
            "lane": fpar.axis_index(),
            "cache": object(),
        }

    dims = {
        "loss": "mean",
        "number": "mean",
        "count": "sum",
        "rows": "items",
        "lane": "stack",
        "cache": "keep",
    }
    check(fn, w, {"x": x.numpy(), "names": list("abcdefghi")}, out_dims=dims)


@pytest.mark.parametrize("autocast", [False, True])
def test_rounding_in_a_deep_model_is_no_difference(autocast):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(4)))
    with torch.autocast("cpu", enabled=autocast):
        check(fpar.functional(model), dict(model.named_parameters()), torch.randn(20, 16, 32))


@pytest.mark.parametrize("devices", [None, ["cpu"], ["cpu"] * 2, CPUS])
@pytest.mark.parametrize("rows", [3, 4, 6, 7])
def test_shards_are_uneven(w, devices, rows):
    mean_of_lanes = lambda w, x: fpar.pmean((x @ w).mean())
    with fails("output is"):
        check(mean_of_lanes, w, torch.randn(rows, 4), devices, out_dims=None)


@pytest.mark.parametrize("rows", [6, 9])
@pytest.mark.parametrize("reduce, rule", [(torch.clone, 0), (lambda y: y.sin().mean(), "mean")])
def test_batch_norm_is_named(reduce, rule, rows):
    model = normalized()
    fn = lambda params, x: reduce(torch.func.functional_call(model, params, x))
    with fails("batch statistics", "sync_batch_norm"):
        check(fn, dict(model.named_parameters()), torch.randn(rows, 4), out_dims=rule)
    check(fn, model.eval().state_dict(), torch.randn(rows, 4), out_dims=rule)


def test_first_leaf_that_differs_is_named(w, x):
    fn = lambda w, x: {"fine": x @ w, "centered": x - x.mean(0), "later": x.cumsum(0)}
    with fails(r"split as \[4, 3, 2\], output\['centered'\] is", "batch statistics"):
        check(fn, w, x)


def test_collectives_make_batch_statistics_safe(w, x):
    check(lambda w, x: x @ w - fpar.psum((x @ w).sum(0)) / 9, w, x)


@pytest.mark.parametrize("labels", [[0, 1, -100, -100, 2, 1, 0, 1, -100], [0, 1, 2] + [-100] * 6])
def test_mean_over_tokens_needs_a_weight(w, x, labels):
    loss, batch = lambda w, b: F.cross_entropy(b[0] @ w, b[1]), (x, torch.tensor(labels))
    with fails("output is", "Pass weight="):
        check(loss, w, batch, out_dims="mean")
    check(loss, w, batch, out_dims="mean", weight=lambda b: (b[1] >= 0).sum())


@pytest.mark.parametrize(
    "fn, rule, cause",
    [
        (lambda w, x: (x @ w).exp().sum(), "mean", 'Use "sum"'),
        (lambda w, x: (x @ w).exp().mean(), "sum", 'Use "mean"'),
        (lambda w, x: (x @ w).exp().sum() + w.square().sum(), "sum", "regularizer"),
        (lambda w, x: (x @ w).T, 0, "wrong dim"),
        (lambda w, x: w, 0, "wrong dim"),
        (lambda w, x: (x @ w).sum(), 0, "0-d tensor"),
        (lambda w, x: F.dropout(x @ w), 0, "random numbers"),
    ],
)
def test_cause_is_given(w, x, fn, rule, cause):
    with fails(cause):
        check(fn, w, x, out_dims=rule)


def test_splitting_time_is_a_wrong_dim():
    rnn, x = nn.RNN(2, 3), torch.randn(7, 5, 2)
    fn = lambda params, x: fpar.functional(rnn)(params, x)[0]
    with fails("wrong dim"):
        check(fn, dict(rnn.named_parameters()), x)
    check(fn, dict(rnn.named_parameters()), x, in_dims=1, out_dims=1)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_gradients_are_compared_where_values_agree(w, x, requires_grad):
    def fn(params, x):
        y = x @ params["w"]
        return y + (y.mean(0) - y.mean(0).detach())

    with fails(r"the gradient of params\['w'\]"):
        check(fn, {"w": w.requires_grad_(requires_grad)}, x)
    with torch.inference_mode(), fails("the gradient of"):
        check(fn, {"w": w}, x)


def test_gradients_of_inputs_are_compared(x):
    with fails("the gradient of inputs"):
        check(lambda _, x: x + (x.sum() - x.sum().detach()), (), x.requires_grad_())


def test_tolerances_are_respected(w, x):
    fn = lambda w, x: x @ w * (1 + 1e-3 * fpar.axis_index())
    check(fn, w, x, rtol=1e-2)
    check(fn, w, x, atol=0.1)
    with fails("elements differ"):
        check(fn, w, x)


def test_shards_are_accepted(w, x):
    check(lambda w, x: x @ w, fpar.replicate(w, CPUS), fpar.scatter(x, CPUS))


@pytest.mark.parametrize("passed", [False, True])
@pytest.mark.parametrize("safe", [False, True])
def test_nothing_of_the_callers_changes(x, safe, passed):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model = nn.Sequential(
        nn.ReLU(inplace=True), layer, *([] if safe else [normalized(), nn.Dropout()])
    )
    layer.bias.grad = torch.ones(4)
    params = {**dict(model.named_parameters()), **dict(model.named_buffers() if passed else ())}
    state = lambda: (
        model.state_dict(),
        [p.grad for p in model.parameters()],
        x,
        torch.get_rng_state(),
    )
    before = copy.deepcopy(state())
    if safe:
        check(fpar.functional(model), params, x)
    else:
        with fails("Likely cause"):
            check(fpar.functional(model), params, x)
    assert_close(state(), before, rtol=0, atol=0)


def test_an_error_of_the_unsplit_call_keeps_its_type(w, x):
    with pytest.raises(KeyError, match="missing"):
        check(lambda w, x: {}["missing"], w, x)


@pytest.mark.parametrize(
    "inputs, options, error, message",
    [
        (np.ones((1, 4)), {}, ValueError, "would prove nothing"),
        (1.0, {}, ValueError, "would prove nothing"),
        (np.ones(3), {"devices": CPUS, "sizes": (3, 0, 0)}, ValueError, "would prove nothing"),
        (np.ones(3), {"devices": CPUS, "sizes": (3, 1, 0)}, ValueError, "add up to 4"),
        (np.ones(3), {"out_dims": "keep"}, ValueError, "no output to compare"),
        (np.ones(3), {"out_dim": 0}, TypeError, "no option 'out_dim'.*out_dims"),
        (np.ones(3), {"rtol": -1}, ValueError, "rtol is -1"),
    ],
)
def test_bad_arguments_are_not_assertion_errors(inputs, options, error, message):
    with pytest.raises(error, match=f"assert_matches_one_device: .*{message}"):
        check(lambda _, x: x, (), inputs, **options)
