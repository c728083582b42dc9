"""Compiled dropout has the right rate, and its masks are independent and repeatable.

The bounds are five standard deviations, and every test is seeded.
"""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fpar
from fpar._torch.compiler.dropout import random_bits
from fpar._torch.compiler.inductor import keeps_order_of_draws
from tests.compiling import failures, fresh_compiler, without_inductor
from tests.helpers import CPUS, randn, same

pytestmark = pytest.mark.slow
KEYS = [(0, 0), (1, 0), (0, 1), (-1, -1), (123456789, -987654321), (123456789, -987654320)]


@pytest.fixture(params=["quick", pytest.param("inductor", marks=pytest.mark.inductor)])
def compiler(request, caplog):
    with without_inductor() if request.param == "quick" else fresh_compiler():
        yield
    assert not failures(caplog)


def bits(key, start=0, count=1 << 18):
    index = torch.arange(start, start + count)
    return random_bits(index.int(), (index >> 32).int(), torch.tensor(key, dtype=torch.int32))


def assert_rate(mask, p):
    assert abs(mask.double().mean() - p) < 5 * math.sqrt(p * (1 - p) / mask.numel())


def assert_independent(a, b):
    correlation = torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1]
    assert abs(correlation) < 5 / math.sqrt(a.numel())


def test_the_bits_are_those_of_unsigned_arithmetic():
    def lowbias32(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    for key, start in itertools.product(KEYS, [0, 2**31 - 50, 2**32 - 50, 2**40]):
        index, (a, b) = np.arange(start, start + 100), np.int32(key).view(np.uint32)
        low, high = index.astype(np.uint32), (index >> 32).astype(np.uint32)
        expected = lowbias32(lowbias32(low ^ a) + (high ^ b))
        assert bits(key, start, 100).tolist() == expected.view(np.int32).tolist()


@pytest.mark.parametrize("key", KEYS)
def test_every_bit_is_fair_and_elements_are_independent(key):
    values = bits(key)
    for bit in range(32):
        assert_rate(values >> bit & 1, 0.5)
    for lag in 3, 5, 7, 768, *(2**i for i in range(17)):
        assert_independent(values[lag:] < 0, values[:-lag] < 0)
    top = (values >> 29 & 7).view(-1, 4)  # Each pattern of four neighbours is equally likely.
    counts = torch.bincount((top * 8 ** torch.arange(4)).sum(1), minlength=4096)
    assert abs(((counts - 16) ** 2 / 16).sum() - 4095) < 5 * math.sqrt(2 * 4095)


def test_similar_keys_and_distant_indices_give_independent_bits():
    streams = [bits(key) for key in KEYS]
    streams += [bits((5, 7), start) for start in (0, 2**31, 2**32, 2**32 + 2**31, 2**33)]
    for a, b in itertools.combinations(streams, 2):
        assert_independent(a < 0, b < 0)


def test_masks_differ_by_layer_lane_and_step_and_follow_the_seed(compiler):
    rates = 0.1, 0.1, 0.5, 0.999
    layers = lambda x: torch.stack([F.dropout(x, p) for p in rates])
    run = fpar.pmap(layers, devices=CPUS, compile=True)

    def two_steps(seed):
        torch.manual_seed(seed)
        return torch.stack([run(torch.ones(3, 100_003)) for _ in range(2)])

    values = torch.cat([two_steps(0), two_steps(1)])
    assert torch.equal(values[:2], two_steps(0))
    for layer, p in zip(values.unbind(2), rates):
        assert_rate(layer == 0, p)
        same(layer.unique(), torch.tensor([0, 1 / (1 - p)]))
    for a, b in itertools.combinations((values[:, :, :3] == 0).flatten(0, 2), 2):
        assert_independent(a, b)


def attend(x):
    ones = torch.ones_like(x)[None, :, :1]
    return F.scaled_dot_product_attention(ones, ones, x[None], dropout_p=0.5)[0]


DROPOUTS = {
    "elements": F.dropout,
    "transposed": lambda x: F.dropout(x.T, 0.3).T,
    "in place": lambda x: F.dropout(x.clone(), inplace=True),
    "channels": lambda x: F.dropout1d(x[..., None])[..., 0],
    "attention": attend,
    "checkpoint": lambda x: checkpoint(F.dropout, x, use_reentrant=False),
    "nested checkpoints": lambda x: checkpoint(DROPOUTS["checkpoint"], x, use_reentrant=False),
    "with another draw": lambda x: F.dropout(x * torch.rand_like(x)),
}


@pytest.mark.parametrize("kind", DROPOUTS)
def test_every_backward_uses_the_mask_of_its_forward(compiler, kind):
    # The output is linear in w, column by column, so that it shows what the gradient must be.
    w, x, dropout = randn(37, requires_grad=True), randn(30, 37), DROPOUTS[kind]
    fn = lambda w, x: dropout(x * w)
    y = fpar.data_parallel(fn, w, x, CPUS, compile=True)
    if keeps_order_of_draws():
        same(torch.autograd.grad(y.sum(), w, create_graph=True)[0], y.sum(0) / w)
    else:
        with pytest.raises(RuntimeError, match="cannot repeat its random draws"):
            torch.autograd.grad(y.sum(), w, create_graph=True)
    same(torch.autograd.grad(y.sum(), w)[0], y.sum(0) / w)

    def loss(w, x):
        return (y := fn(w, x)).sum(), y

    step = fpar.grad_and_value(loss, devices=CPUS, has_aux=True, reduction="sum", compile=True)
    grads, (_, other) = step(w, x)
    same(grads, other.sum(0) / w)
    assert not torch.equal(y, other)


def test_rates_of_zero_and_one_are_exact(compiler):
    run = fpar.spmd(lambda x: (F.dropout(x, 0.0), F.dropout(x, 1.0)), devices=CPUS, compile=True)
    same(run(x := randn(9, 3)), (x, torch.zeros_like(x)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_call_recomputes_the_same_masks(graphs, reentrant):
    class Identity(torch.autograd.Function):  # This compiles only when grad is off.
        forward = backward = staticmethod(lambda _, x: x.clone())

    w, x = randn(37, requires_grad=True), randn(30, 37)
    fn = lambda w, x: F.dropout(Identity.apply(x * w))
    run = lambda w: fpar.data_parallel(fn, w, x, CPUS, compile=True)
    (y := checkpoint(run, w, use_reentrant=reentrant)).sum().backward()
    same(w.grad, y.sum(0) / w)


@pytest.mark.inductor
def test_masks_do_not_repeat_in_a_tensor_of_billions_of_elements(caplog):
    def parts(one):  # Inductor computes only the elements that are returned.
        y = F.dropout(one.expand(2**32 + 2**16))
        return [y[start : start + 2**16].bool() for start in (0, 2**31, 2**32)]

    with fresh_compiler(), torch.no_grad():
        masks = fpar.spmd(parts, devices=["cpu"], compile=True)(torch.ones(1))
    assert not failures(caplog)
    for a, b in itertools.combinations(masks, 2):
        assert_rate(b, 0.5)
        assert_independent(a, b)
