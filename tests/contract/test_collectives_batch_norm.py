import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import fpar
from tests.helpers import OUTERMOST, TRANSFORMS, randn, same

LAYERS = {
    "1d": (lambda: nn.BatchNorm1d(2), (2,)),
    "1d over time": (lambda: nn.BatchNorm1d(2, eps=0.1, momentum=0.3), (2, 3)),
    "2d": (lambda: nn.BatchNorm2d(2), (2, 3, 2)),
    "3d": (lambda: nn.BatchNorm3d(2), (2, 2, 1, 3)),
    "cumulative": (lambda: nn.BatchNorm1d(2, momentum=None), (2,)),
    "no affine": (lambda: nn.BatchNorm1d(2, affine=False), (2,)),
    "no statistics": (lambda: nn.BatchNorm1d(2, track_running_stats=False).eval(), (2,)),
    "evaluation": (lambda: nn.BatchNorm1d(2).eval(), (2,)),
}


def pair(lanes, model):
    """The model on one device, and a copy for the lanes."""
    for parameter in model.double().parameters():
        nn.init.normal_(parameter)
    return model, copy.deepcopy(model).to(lanes.home)


def parameters(model):
    return dict(model.named_parameters())


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_equals_one_device_on_uneven_one_row_and_empty_shards(lanes, layer):
    make, shape = LAYERS[layer]
    whole, split = pair(lanes, make())
    for sizes in [4, 1, 2], [0, 6, 1]:
        x = randn(7, *shape).requires_grad_()
        given = lanes.put(x.detach()).requires_grad_()
        mapped = fpar.spmd(fpar.functional(split), in_dims=(None, 0), sizes=sizes, **lanes.options)
        with fpar.sync_batch_norm():
            actual = mapped(parameters(split), given)
        expected = whole(x)
        same(actual, expected)
        same(
            torch.autograd.grad(actual.sin().sum(), [given, *split.parameters()]),
            torch.autograd.grad(expected.sin().sum(), [x, *whole.parameters()]),
        )
        same(split.state_dict(), whole.state_dict())


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(inplace=True), nn.Linear(2, 2)
            )
            for _ in range(2)
        )
        self.checkpointed = checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x.sin().mean()


@pytest.mark.parametrize("entered", ["around", "inside"])
@pytest.mark.parametrize("how", ["grad_and_value", "data_parallel"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_step_equals_one_device(lanes, checkpointed, how, entered):
    whole, split = pair(lanes, Net(checkpointed))
    context = lambda where: fpar.sync_batch_norm() if where == entered else contextlib.nullcontext()

    def loss(params, x):
        with context("inside"):
            return fpar.functional(split)(params, x)

    x, params = randn(7, 2), parameters(split)
    expected = whole(x)
    if how == "grad_and_value":
        with context("around"):
            grads, value = fpar.grad_and_value(loss, **lanes.options)(params, lanes.put(x))
        expected.backward()  # A recomputation updates the statistics again, here as there.
        same(split.state_dict(), whole.state_dict())
    else:
        with context("around"):
            value = fpar.data_parallel(loss, params, lanes.put(x), out_dims="mean", **lanes.options)
        value.backward()
        grads = {name: parameter.grad for name, parameter in params.items()}
        same(split.state_dict(), whole.state_dict())
        expected.backward()
    same((grads, value), ({name: p.grad for name, p in whole.named_parameters()}, expected))


def _norm(w, x):
    return F.batch_norm((x * w).tanh(), None, None, w, w.sin(), training=True).sin()


def _by_definition(w, x):
    x = (x * w).tanh()
    return ((x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * w + w.sin()).sin()


@pytest.mark.parametrize("outer", OUTERMOST)
def test_transform_around_the_map(lanes, outer):
    def split(w, x):
        with fpar.sync_batch_norm():
            return fpar.data_parallel(_norm, w, x, output_device=lanes.home, **lanes.options)

    w, x = randn(2), randn(4, 2)
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), OUTERMOST[outer](_by_definition)(w, x))


@pytest.mark.parametrize("inner", ["grad", "jvp", "vmap", "hessian", "functionalize"])
def test_transform_in_the_lanes(lanes, inner):
    summed = lambda f: lambda w, x: f(w, x).sum(0)
    transform = {"grad": torch.func.jacrev, "hessian": torch.func.hessian}.get(inner)
    transform = transform or TRANSFORMS[inner]
    w, x = randn(2), randn(4, 2)
    with fpar.sync_batch_norm():
        fn = transform(summed(_norm))
        actual = fpar.data_parallel(fn, *lanes.put((w, x)), out_dims="sum", **lanes.options)
    same(actual, transform(summed(_by_definition))(w, x))


@pytest.mark.parametrize("op", ["F.batch_norm", "torch.batch_norm", "under grad"])
@pytest.mark.parametrize("given", ["argument", "closure"])
def test_bare_statistics_are_updated_once(lanes, op, given):
    def norm(statistics, x):
        if op == "torch.batch_norm":
            return torch.batch_norm(x, None, None, *statistics, True, 0.2, 1e-5, False)
        f = lambda x: F.batch_norm(x, *statistics, training=True, momentum=0.2)
        return torch.func.grad(lambda x: f(x).sin().sum())(x) if op == "under grad" else f(x)

    x, expected = randn(7, 2), (randn(2), randn(2).exp())
    actual = lanes.put(copy.deepcopy(expected))
    fn = norm if given == "argument" else lambda _, x: norm(actual, x)
    with fpar.sync_batch_norm():
        y = fpar.data_parallel(fn, actual, lanes.put(x), **lanes.options)
    same(y, norm(expected, x))
    same(actual, expected)


def test_ensemble_under_vmap_keeps_statistics_for_each_member(lanes):
    members = [pair(lanes, nn.BatchNorm1d(2))[0] for _ in range(2)]
    state = lanes.put(torch.func.stack_module_state(members))
    member = lambda state, x: functional_call(members[0], state, x)
    x = randn(7, 2)
    with fpar.sync_batch_norm():
        fn = torch.vmap(member, (0, None))
        actual = fpar.data_parallel(fn, state, lanes.put(x), out_dims=1, **lanes.options)
    same(actual, torch.stack([member(x) for member in members]))
    same(state[1], torch.func.stack_module_state(members)[1])


def test_a_large_mean_costs_no_precision(lanes):
    x = 1e4 + 0.05 * torch.randn(300, 2)
    norm = nn.BatchNorm1d(2, momentum=1.0).to(lanes.home)
    with fpar.sync_batch_norm():
        y = fpar.data_parallel(fpar.functional(norm), {}, lanes.put(x), **lanes.options)
    same(y, F.batch_norm(x.double(), None, None, training=True).float())
    same(norm.running_var, x.double().var(0).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("weights", ["float32", "half"])
def test_half_precision_and_channels_last(lanes, dtype, weights):
    whole = nn.BatchNorm2d(3).to(torch.float if weights == "float32" else dtype)
    split = copy.deepcopy(whole).to(lanes.home)
    x = (100 * torch.randn(7, 3, 8, 8)).to(dtype, memory_format=torch.channels_last)

    def in_lane(params, x):
        y = fpar.functional(split)(params, x)
        assert y.is_contiguous(memory_format=torch.channels_last)
        return y

    with torch.autocast("cpu", dtype), fpar.sync_batch_norm():
        actual = fpar.data_parallel(in_lane, parameters(split), lanes.put(x), **lanes.options)
        expected = whole(x)
    same(actual, expected, rtol=2e-2, atol=2e-2)
    same(split.state_dict(), whole.state_dict(), rtol=2e-2, atol=2e-2)


def test_one_row_in_all_is_an_error_that_leaves_the_statistics(lanes):
    whole, split = pair(lanes, nn.BatchNorm1d(2))
    mapped = fpar.spmd(lambda x: fpar.functional(split)({}, x), **lanes.options)
    with fpar.sync_batch_norm(), pytest.raises(ValueError, match="more than 1 value per channel"):
        mapped(lanes.put(randn(1, 2)))
    same(split.state_dict(), whole.state_dict())
