"""Where `sync_batch_norm` applies: under checkpoints, in compiled code, and outside a lane."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpar
from tests.helpers import CPUS, randn, same


def normalise(x):
    return F.batch_norm(x, None, None, training=True)


def test_sync_batch_norm_changes_nothing_outside_a_lane_or_after_its_end():
    x = randn(6, 2)
    expected = normalise(x)
    with fpar.sync_batch_norm(), fpar.sync_batch_norm():
        assert torch.equal(normalise(x), expected)
        same(fpar.spmd(normalise, devices=CPUS)(x), expected)
    same(fpar.spmd(normalise, devices=CPUS)(x), torch.cat(list(map(normalise, x.chunk(3)))))


def test_sync_batch_norm_lasts_through_a_checkpoint_around_the_map():
    x = randn(7, 2).requires_grad_()
    with fpar.sync_batch_norm():
        y = checkpoint(
            lambda x: fpar.spmd(normalise, devices=CPUS)(x).sin(), x, use_reentrant=False
        )
    same(torch.autograd.grad(y.sum(), x), torch.autograd.grad(normalise(x).sin().sum(), x))


def test_sync_batch_norm_in_part_of_a_checkpoint_stays_in_that_part():
    def block(x):
        with fpar.sync_batch_norm():
            x = normalise(x).sin()
        return normalise(x).sin()

    x = randn(9, 2).requires_grad_()
    y = fpar.spmd(lambda x: checkpoint(block, x, use_reentrant=False), devices=CPUS)(x)
    expected = torch.cat(list(map(normalise, normalise(x).sin().chunk(3)))).sin()
    same(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_sync_batch_norm_refuses_a_reentrant_checkpoint():
    mapped = fpar.spmd(lambda x: checkpoint(normalise, x, use_reentrant=True), devices=CPUS)
    with fpar.sync_batch_norm(), pytest.raises(RuntimeError, match="use_reentrant=False"):
        mapped(randn(7, 2).requires_grad_())


def test_sync_batch_norm_applies_to_a_compiled_model():
    model, x = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(2)).double(), randn(7, 2)
    compiled = torch.compile(model, backend="aot_eager")
    with fpar.sync_batch_norm():
        same(fpar.data_parallel(fpar.functional(compiled), {}, x, CPUS), normalise(x.tanh()))
    same(model[1].running_mean, 0.1 * x.tanh().mean(0))


def test_sync_batch_norm_does_not_confuse_the_ops_that_compiled_code_leaves_to_eager():
    torch.compiler.reset()
    uncompiled = torch.compiler.disable(lambda fn, x: fn(x), recursive=False)
    call, x = torch.compile(lambda fn, x: uncompiled(fn, x), backend="aot_eager"), randn(3, 2)
    with fpar.sync_batch_norm():
        rank, count, values = [call(fn, x) for fn in (torch.Tensor.dim, torch.numel, torch.tanh)]
    assert (rank, count) == (2, 6)
    same(values, x.tanh())


def test_sync_batch_norm_may_be_entered_in_compiled_code():
    @torch.compile(backend="aot_eager")
    def block(x):
        with fpar.sync_batch_norm():
            return normalise(x.sin())

    x = randn(6, 2)
    same(fpar.spmd(block, devices=CPUS)(x), normalise(x.sin()))


def test_sync_batch_norm_applies_to_torchs_own_synchronised_layer():
    model, x = nn.SyncBatchNorm(2).double(), randn(7, 2)
    with fpar.sync_batch_norm():
        same(fpar.data_parallel(fpar.functional(model), {}, x, CPUS), normalise(x))


def test_sync_batch_norm_applies_to_an_exported_model():
    model, x = nn.BatchNorm1d(2, track_running_stats=False).double(), randn(6, 2)
    exported = torch.export.export(model, (x[:2],)).module()
    with fpar.sync_batch_norm():
        same(fpar.data_parallel(fpar.functional(exported), {}, x, CPUS), model(x))


def test_sync_batch_norm_of_no_rows_leaves_the_statistics():
    norm = nn.BatchNorm1d(2)
    with fpar.sync_batch_norm():
        y = fpar.spmd(lambda x: fpar.functional(norm)({}, x), devices=CPUS)(torch.ones(0, 2))
    assert y.shape == (0, 2)
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(6), {}, "rows and channels"),
        (torch.ones(6, 2), {"weight": torch.ones(1)}, "weight has shape"),
        (torch.ones(6, 2), {"running_mean": torch.ones(2)}, "or neither"),
        (torch.ones(6, 2), {"eps": 0}, "eps must be positive"),
    ],
)
def test_sync_batch_norm_checks_its_arguments(x, options, message):
    options = {"running_mean": None, "running_var": None, "training": True, **options}
    with fpar.sync_batch_norm(), pytest.raises(ValueError, match=message):
        fpar.spmd(lambda x: F.batch_norm(x, **options), devices=CPUS)(x)
