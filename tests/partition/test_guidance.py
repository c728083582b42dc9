"""Errors name the remedy that is right for the input, and mapped functions keep their names."""

import itertools
import sys

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fpar
from tests.helpers import CPUS, randn, same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch_geometric needs TorchScript")
def test_a_batch_of_graphs_is_pointed_to_items():
    from torch_geometric.data import Batch, Data

    graphs = [Data(x=randn(nodes, 2)) for nodes in range(1, 8)]
    with pytest.raises(TypeError, match='list of its samples, pass in_dims="items"'):
        fpar.data_parallel(lambda _, batch: batch.x, (), Batch.from_data_list(graphs), CPUS)
    nodes = lambda _, graphs: Batch.from_data_list(graphs).x
    same(fpar.data_parallel(nodes, (), graphs, CPUS, in_dims="items"), nodes((), graphs))


def test_patches_beside_their_counts_are_pointed_to_items():
    batch = {"counts": torch.ones(7), "patches": randn(19, 4)}
    with pytest.raises(ValueError, match=r'several entries for each row.*"items"'):
        fpar.scatter(batch, CPUS)


@pytest.mark.parametrize("part", [lambda wrapper: wrapper, lambda wrapper: wrapper._module])
def test_opacus_is_pointed_to_per_sample_gradients(part):
    from opacus import GradSampleModule

    wrapper = GradSampleModule(nn.Sequential(nn.Linear(2, 2)))
    model = part(wrapper)
    with pytest.raises(TypeError, match=r"Opacus.*vmap\(grad\(loss\)\).*per-sample gradient"):
        fpar.data_parallel(
            fpar.functional(model), dict(model.named_parameters()), torch.ones(7, 2), CPUS
        )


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


@pytest.mark.parametrize("transform", [fpar.spmd, fpar.pmap, fpar.grad_and_value])
def test_a_mapped_function_has_the_name_and_docstring_of_its_function(transform):
    def loss(params, x):
        """What it computes."""

    mapped = transform(loss)
    assert (mapped.__name__, mapped.__doc__) == ("loss", "What it computes.")


def test_keywords_reach_pmap_and_weight_and_may_be_shards():
    x, scales = randn(3, 2), fpar.scatter(torch.arange(3.0), CPUS)
    same(fpar.pmap(lambda x, scale: x * scale)(x, scale=scales), x * torch.arange(3.0)[:, None])
    weight = lambda x, power: len(x) ** power
    mean = fpar.spmd(lambda x, power: x.mean(), devices=CPUS, out_dims="mean", weight=weight)
    same(mean(rows := randn(7), power=1), rows.mean())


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
