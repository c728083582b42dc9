"""A training step that is set up wrongly gets an error that names the remedy."""

import pytest
import torch
from torch import nn

import fpar
from tests.helpers import CPUS, randn, same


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
def test_bad_training_options_are_refused(fn, options, error, message):
    with pytest.raises(error, match=message):
        fpar.grad_and_value(fn, devices=CPUS, **options)(randn(1), randn(7))


def test_forgetting_functional_call_is_an_error_and_not_zero_gradients():
    model = nn.Linear(3, 1).double()
    step = fpar.grad_and_value(lambda _, x: model(x).mean(), devices=CPUS)
    with pytest.raises(ValueError, match=r"params\['weight'\] from a Module.*functional_call"):
        step(dict(model.named_parameters()), randn(7, 3))
    assert model.weight.grad is None


@pytest.mark.parametrize("tree", [lambda w: {"w": w}, lambda w: [w, w + 1]])
@pytest.mark.parametrize("group", [lambda shards: shards, lambda shards: [{"params": shards}]])
def test_an_optimizer_that_is_given_shards_of_trees_is_pointed_to_tree_leaves(tree, group):
    with pytest.raises(TypeError, match=r"fpar\.tree_leaves"):
        torch.optim.SGD(group(fpar.replicate(tree(torch.ones(2)), CPUS, detach=True)))


def test_an_optimizer_still_takes_shards_of_one_tensor():
    shards = fpar.replicate(torch.ones(2, requires_grad=True), CPUS, detach=True)
    assert len(torch.optim.SGD(shards).param_groups[0]["params"]) == 3


def test_a_collective_in_a_later_backward_is_pointed_to_grad_and_value():
    class SumsGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return fpar.psum(grad)

    w, x = randn(1, requires_grad=True), randn(7)
    loss = lambda w, x: (SumsGradient.apply(w) * x).sum()
    with pytest.raises(RuntimeError, match=r"psum: .*backward.*fpar\.grad_and_value"):
        fpar.data_parallel(loss, w, x, CPUS, out_dims="sum").backward()
    same(fpar.grad_and_value(loss, devices=CPUS, reduction="sum")(w, x)[0], 3 * x.sum()[None])
