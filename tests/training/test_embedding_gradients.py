"""On CPU lanes a large embedding's gradient is summed by rows, and nothing shows it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fpar
from tests.helpers import CPUS, randn, same

WORDS, WIDTH = 2**14, 64  # From 2**20 elements, docs/performance.md says, a table is large.
TOKENS = torch.tensor([[0, 5, 5], [WORDS - 1, 0, 2], [5, 7, 1], [3, 3, 3], [9, 0, 5]])


def by_step(fn, w, tokens=TOKENS, **options):
    return fpar.grad_and_value(fn, devices=CPUS, reduction="sum", **options)(w, tokens)[0]


def by_micro_batches(fn, w, tokens=TOKENS):
    return by_step(fn, w, tokens, micro_batch=1)


def by_backward(fn, w, tokens=TOKENS):
    w = w.detach().requires_grad_()
    fpar.data_parallel(fn, w, tokens, CPUS, out_dims="sum").backward()
    return w.grad


def unsplit(fn, w, tokens=TOKENS):
    w = w.detach().requires_grad_()
    fn(w, tokens).backward()
    return w.grad


def lookup(w, tokens, **options):
    return F.embedding(tokens, w, **options).sin().sum()


def padded(w, tokens):
    return lookup(w, tokens, padding_idx=0) + lookup(w, tokens, padding_idx=-1)


def tied(w, tokens):
    return F.linear(F.embedding(tokens, w), w).tanh().sum()


def beside_an_expanded_gradient(w, tokens):
    return lookup(w, tokens) + w.sum() * len(tokens)


def beside_a_sparse_lookup(w, tokens):
    return lookup(w, tokens) + lookup(w, tokens + 0, sparse=True)


def only_sparse(w, tokens):
    return lookup(w, tokens, sparse=True)


def int32_and_strided(w, tokens):
    return F.embedding(tokens.int().t(), w).sum()


def scaled_table(w, tokens):
    return lookup(w * 2, tokens)


def scaled_by_frequency(w, tokens):
    return sum(lookup(w, row, scale_grad_by_freq=True) for row in tokens)


def checkpointed(w, tokens):
    return checkpoint(lookup, w, tokens, use_reentrant=False)


def hook_on_the_result(w, tokens):
    found = F.embedding(tokens, w)
    found.register_hook(lambda grad: 3 * grad)
    return found.sin().sum()


def hook_on_the_node(w, tokens):
    found = F.embedding(tokens, w)
    found.grad_fn.register_hook(lambda grads, _: (3 * grads[0],))
    return found.sin().sum()


def backward_inside_backward(w, tokens):
    found = F.embedding(tokens, w)
    inner, y = found.sum(), found.sin()
    y.register_hook(lambda g: g * torch.autograd.grad(inner, w, retain_graph=True)[0].any())
    return y.sum()


@pytest.mark.parametrize("call", [by_step, by_micro_batches, by_backward])
@pytest.mark.parametrize(
    "fn",
    [
        lookup,
        padded,
        tied,
        beside_an_expanded_gradient,
        beside_a_sparse_lookup,
        only_sparse,
        int32_and_strided,
        scaled_table,
        scaled_by_frequency,
        checkpointed,
        hook_on_the_result,
        hook_on_the_node,
        backward_inside_backward,
    ],
)
def test_gradients_are_the_one_device_ones(fn, call):
    w = randn(WORDS, WIDTH)
    actual, expected = call(fn, w), unsplit(fn, w)
    assert actual.layout == expected.layout
    same(actual.to_dense(), expected.to_dense())


@pytest.mark.parametrize("call", [by_step, by_backward])
def test_a_hook_on_the_table_sees_the_lookup(call):
    def fn(w, tokens):
        w.register_hook(lambda grad: 3 * grad)
        return lookup(w, tokens)

    w = randn(WORDS, WIDTH)
    same(call(fn, w), unsplit(fn, w))


@pytest.mark.parametrize("call", [by_step, by_backward])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_narrow_and_transposed_tables_keep_their_kind(call, dtype):
    w = torch.randn(WIDTH, WORDS).to(dtype).t()
    actual, expected = call(lookup, w), unsplit(lookup, w)
    assert actual.stride() == expected.stride()
    same(actual, expected, atol=0.05, rtol=0.05)


def test_second_derivatives_go_through_the_lookup():
    found = []
    values = randn(WORDS, WIDTH)
    for call in lookup, lambda *a: fpar.data_parallel(lookup, *a, CPUS, out_dims="sum"):
        w = values.clone().requires_grad_()
        (slope,) = torch.autograd.grad(call(w, TOKENS), w, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), w))
    same(*found)


@pytest.mark.parametrize("call", [by_step, by_backward])
def test_no_lane_fills_a_table(call):
    ops = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(func.overloadpacket)
            return func(*args, **kwargs or {})

    with Record():
        call(lookup, randn(WORDS, WIDTH))
    assert torch.ops.aten.embedding_dense_backward not in ops
    assert ops.count(torch.ops.aten.index_add_) == len(CPUS)
