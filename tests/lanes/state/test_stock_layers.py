"""torch's own stateful layers and hooks behave in lanes as on one device."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations

import fpar
from tests.calls import cpus, weights
from tests.helpers import CPUS, randn, same


def test_batch_norm_statistics_move_toward_the_whole_batch():
    norm, x = nn.BatchNorm1d(1), torch.tensor([0.0, 0.0, 10.0, 10.0])[:, None]
    fpar.data_parallel(fpar.functional(norm), weights(norm), x, cpus(2))
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (0.5, 1)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("where", [nn.utils, parametrizations], ids=["hook", "parametrization"])
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_normalized_layers_equal_one_device(where, name):
    def build():
        torch.manual_seed(0)
        return getattr(where, name)(nn.Linear(3, 4).double())

    ours, theirs, x = build(), build(), randn(7, 3)
    for _ in range(2):
        got, want = fpar.data_parallel(fpar.functional(ours), weights(ours), x, CPUS), theirs(x)
        same(got, want)
        same(
            torch.autograd.grad(got.sin().sum(), ours.parameters()),
            torch.autograd.grad(want.sin().sum(), theirs.parameters()),
        )
        same(ours.state_dict(), theirs.state_dict())


def test_features_caught_by_a_hook_come_back_in_order():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    first, caught, x = copy.deepcopy(model[0]), {}, randn(6, 3)
    model[0].register_forward_hook(lambda layer, args, output: caught.update(features=output))
    fn = lambda params, x: (functional_call(model, params, x), caught["features"])
    same(fpar.data_parallel(fn, weights(model), x, cpus(4))[1], first(x))
