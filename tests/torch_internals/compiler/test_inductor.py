"""Steps that are compiled to machine code give the one-device answer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, grad_and_value, vmap

import fpar
from tests.compiling import failures, fresh_compiler
from tests.helpers import CPUS, Batch, randn, same

pytestmark = [pytest.mark.inductor, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def _compiled_something(caplog):
    with fresh_compiler(), fpar.trace() as trace:
        yield
    assert "Compiled: " in repr(trace)
    assert not failures(caplog)


def test_weights_micro_batches_and_aux_on_uneven_shards():
    model = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 4)).double()
    params, batch = dict(model.named_parameters()), Batch(randn(20, 3), torch.randint(4, (20,)))
    batch.y[::5] = -100

    def loss(p, batch):
        return F.cross_entropy(logits := functional_call(model, p, batch.x), batch.y), logits

    options = {"has_aux": True, "micro_batch": 4, "weight": lambda b: (b.y >= 0).sum()}
    step = fpar.grad_and_value(loss, devices=CPUS, compile=True, **options)
    same(step(params, batch), grad_and_value(loss, has_aux=True)(params, batch))


def test_buffers_are_updated_as_in_an_eager_step():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double(), randn(12, 3)

    def two_steps(compile):
        own = copy.deepcopy(model)
        loss = lambda p, x: functional_call(own, p, x).sin().mean()
        step = fpar.grad_and_value(loss, devices=CPUS, compile=compile)
        return [step(dict(own.named_parameters()), x) for _ in range(2)], own.state_dict()

    same(two_steps(True), two_steps(False))


def test_autocast():
    w, x = torch.randn(8, 8), torch.randn(12, 8)
    loss = lambda w, x: ((y := x @ w).float().square().mean(), y)
    with torch.autocast("cpu"):
        actual = fpar.grad_and_value(loss, devices=CPUS, has_aux=True, compile=True)(w, x)
        same(actual, grad_and_value(loss, has_aux=True)(w, x), atol=0.03, rtol=0.03)


def test_per_sample_gradients():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).double(), randn(9, 3)
    params = {name: p.detach() for name, p in model.named_parameters()}
    each = vmap(grad(lambda p, x: functional_call(model, p, x).sum()), in_dims=(None, 0))
    same(fpar.data_parallel(each, params, x, CPUS, compile=True), each(params, x))


def test_a_stock_language_model_is_one_graph():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model, tokens = LlamaForCausalLM(config), torch.randint(50, (6, 5))
    params = dict(model.named_parameters())

    def loss(p, x):
        return functional_call(model, p, x, {"labels": x, "use_cache": False}).loss

    with fpar.trace() as trace:
        grads, value = fpar.grad_and_value(loss, devices=CPUS, compile=True)(params, tokens)
    same(value, expected := loss(params, tokens))
    same(list(grads.values()), list(torch.autograd.grad(expected, list(params.values()))))
    assert "in loss (" in repr(trace)
    assert repr(trace).count("%)") == 1
