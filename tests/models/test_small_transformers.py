"""Small transformers models, with random weights, match one device."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS

transformers = pytest.importorskip("transformers")


@pytest.fixture(params=["gpt2", "llama"])
def model(request):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        request.param,
        vocab_size=23,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        bos_token_id=0,
        eos_token_id=None,
        pad_token_id=0,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def enable_checkpointing(model):
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)()


def retrained(model):
    twin = copy.deepcopy(model)
    for p in twin.parameters():
        p.data += torch.randn_like(p) / 4
    return twin, dict(twin.named_parameters())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_hidden_states_and_gradients_match(model, checkpointing):
    twin, params = retrained(model)
    if checkpointing:
        enable_checkpointing(model)
    ids, f = torch.randint(1, 23, (7, 5)), fpar.functional(model)

    def fn(params, ids):
        out = f(params, ids, output_hidden_states=True, use_cache=False)
        return out.logits, *out.hidden_states

    out = twin(ids, output_hidden_states=True)
    want = out.logits, *out.hidden_states
    for _ in range(2):
        got = fpar.data_parallel(fn, params, ids, CPUS)
        assert_close(got, want)
    grads = [torch.autograd.grad(y[0].square().mean(), list(params.values())) for y in (got, want)]
    assert_close(*grads)
    assert len(model(ids, output_hidden_states=True, use_cache=False).hidden_states) == 3


def test_generate_matches(model):
    twin, params = retrained(model.eval())
    ids, generate = torch.randint(1, 23, (7, 3)), fpar.functional(model, "generate")
    got = fpar.data_parallel(lambda p, x: generate(p, x, max_new_tokens=4), params, ids, CPUS)
    assert_close(got, twin.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_sharded_step_matches_without_the_modules_own_weights(model, checkpointing):
    twin, params = retrained(model)
    if checkpointing:
        enable_checkpointing(model)
    for param in model.parameters():
        param.data = torch.empty(0)
    ids, f = torch.randint(1, 23, (7, 5)), fpar.functional(model)
    step = fpar.grad_and_value(lambda p, ids: f(p, ids, labels=ids, use_cache=False).loss)
    grads, value = step(fpar.shard(params, CPUS), ids)
    (want := twin(ids, labels=ids).loss).backward()
    assert_close((fpar.gather(grads), value), ({k: p.grad for k, p in params.items()}, want))
