"""Models from transformers, tiny and random, and pretrained under `make test-pretrained`."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.parametrize(
    "size", ["tiny", pytest.param("pretrained", marks=pytest.mark.pretrained)]
)

TEXTS = [
    "Each lane gets a few rows of the batch",
    "Short",
    "The answer is the same",
    "Rows differ",
    "and the tail is padded to fit",
]
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def fetch(cls, name, **options):
    try:
        return cls.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched: {str(error).splitlines()[0]}")


def tokenize(name, size, side="right"):
    if size == "pretrained":
        tokenizer = fetch(transformers.AutoTokenizer, name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer(TEXTS, padding=True, return_tensors="pt")
    lengths = torch.tensor([len(text.split()) for text in TEXTS])
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    mask = mask if side == "right" else mask.flip(1)
    ids = torch.randint(2, 30, mask.shape) * mask
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})


def gpt2(size, side="right"):
    name = "distilbert/distilgpt2"
    if size == "pretrained":
        model = fetch(transformers.AutoModelForCausalLM, name, **NO_DROPOUT)
    else:
        shape = {"vocab_size": 30, "n_embd": 16, "n_layer": 2, "n_head": 2}
        special = {"bos_token_id": 1, "eos_token_id": 1}
        config = transformers.GPT2Config(**shape, **special, **NO_DROPOUT, initializer_range=0.3)
        model = transformers.GPT2LMHeadModel(config)
    return model, tokenize(name, size, side)


def t5(size):
    name = "google-t5/t5-small"
    if size == "pretrained":
        model = fetch(transformers.AutoModelForSeq2SeqLM, name, dropout_rate=0.0)
    else:
        shape = {"vocab_size": 30, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2}
        config = transformers.T5Config(**shape, dropout_rate=0.0, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    return model, tokenize(name, size)


def resnet(size):
    if size == "pretrained":
        return fetch(transformers.AutoModelForImageClassification, "microsoft/resnet-50")
    shape = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 10}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape))


def labelled(batch):
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return batch


def next_tokens(batch):
    return (batch.labels[:, 1:] != -100).sum()


def language_loss(model):
    def loss(params, batch, frozen=()):
        return functional_call(
            model, (params, dict(frozen)), (), {**batch, "use_cache": False}
        ).loss

    return loss


def distance(ours, theirs):
    """Relative to the norm of all of `theirs`."""
    norm = lambda tensors: math.hypot(*(float(t.detach().norm()) for t in tensors))
    theirs = list(theirs)
    return norm(a - b for a, b in zip(ours, theirs, strict=True)) / norm(theirs)


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def assert_trains_alike(model, batch, weight, steps, rate, *rest):
    """Plain SGD by fpar on `model`, and by torch alone on a copy of it."""
    twin, params, losses = copy.deepcopy(model), trainable(model), []
    optimizer = torch.optim.SGD(trainable(twin).values(), rate)
    step = fpar.grad_and_value(language_loss(model), devices=CPUS, weight=weight)
    for _ in range(steps):
        grads, loss = step(params, batch, *rest)
        want = twin(**batch, use_cache=False).loss
        want.backward()
        assert_close(loss, want, rtol=1e-4, atol=0)
        assert distance(grads.values(), (p.grad for p in trainable(twin).values())) < 1e-3
        params = fpar.tree_map(lambda p, g: p.detach().add(g, alpha=-rate), params, grads)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss)
    assert losses[-1] < losses[0]


def test_fine_tuning_with_padding_tied_embeddings_and_checkpointing(size):
    model, batch = gpt2(size)
    assert model.lm_head.weight is model.transformer.wte.weight
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)()
    assert_trains_alike(model.train(), labelled(batch), next_tokens, 3, 1e-3)


class LowRank(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(base.weight.shape[0], rank) / 30)
        self.up = nn.Parameter(torch.zeros(rank, base.weight.shape[1]))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def test_low_rank_adapters_on_a_frozen_base(size):
    model, batch = gpt2(size)
    model.requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = LowRank(block.attn.c_attn)
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)()
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    assert_trains_alike(model.train(), labelled(batch), next_tokens, 3, 1e-2, frozen)


def test_batched_generation_in_which_lanes_stop_at_different_lengths(size):
    model, batch = gpt2(size, side="left")
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    # The last lane has one row, and stops at that row's first new token.
    first = model.eval().generate(**batch, **{**options, "max_new_tokens": 1})[-1, -1]
    options["eos_token_id"] = int(first)
    fn = lambda params, batch: fpar.functional(model, "generate")(params, **batch, **options)
    want = model.generate(**batch, **options)
    assert want.shape[1] > batch.input_ids.shape[1] + 1
    assert_close(fpar.data_parallel(fn, trainable(model), batch, CPUS, pad=0), want)


def test_a_cache_in_the_output_must_be_kept_in_its_lanes(size):
    model, batch = gpt2(size)
    fn = lambda params, batch: functional_call(model, params, (), dict(batch))
    with torch.no_grad():
        want = model.eval()(**batch)
        (cache,) = want.keys() - {"logits"}  # Its name depends on the release.
        with pytest.raises(TypeError, match=f'{cache}.*"keep"'):
            fpar.data_parallel(fn, {}, batch, CPUS)
        got = fpar.data_parallel(fn, {}, batch, CPUS, out_dims={cache: "keep"})
        assert distance([got.logits], [want.logits]) < 1e-5
    assert len(got[cache]) == 3


def test_t5_trains_and_generates(size):
    model, batch = t5(size)
    fn = lambda params, batch: fpar.functional(model, "generate")(params, **batch, max_new_tokens=4)
    got = fpar.data_parallel(fn, trainable(model.eval()), batch, CPUS, pad=0)
    assert_close(got, model.generate(**batch, max_new_tokens=4))
    tokens = lambda batch: (batch.labels != -100).sum()
    assert_trains_alike(model.train(), labelled(batch), tokens, 2, 1e-3)


def train_resnet(model, batch, split, autocast, steps):
    """Each step's loss and gradients, with AdamW and clipping."""
    params, history = trainable(model), []
    optimizer = torch.optim.AdamW(params.values(), 1e-4)

    def loss(params, batch):
        with fpar.sync_batch_norm():
            return functional_call(model, params, (), batch).loss

    for _ in range(steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            if split:
                grads, value = fpar.grad_and_value(loss, devices=CPUS)(params, batch)
            else:
                value = model(**batch).loss
        grads = grads.values() if split else torch.autograd.grad(value, list(params.values()))
        for p, grad in zip(params.values(), grads):
            p.grad = grad
        assert nn.utils.clip_grad_norm_(params.values(), 0.1) > 0.1
        optimizer.step()
        history.append((value.detach(), list(grads)))
    return history


def images(dtype):
    return {"pixel_values": torch.randn(7, 3, 64, 64, dtype=dtype), "labels": torch.arange(7)}


def test_resnet_with_batch_norm_adamw_and_clipping(size):
    # AdamW turns a gradient's rounding error into a whole step, so float32 runs would drift apart.
    model, batch = resnet(size).double().train(), images(torch.double)
    twin = copy.deepcopy(model)
    got, want = (
        train_resnet(model, batch, True, False, 2),
        train_resnet(twin, batch, False, False, 2),
    )
    assert_close(got, want)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("training", [False, True])
def test_resnet_under_bf16_autocast_is_as_near_float32_as_one_device_is(size, training):
    model, batch = resnet(size).train(training), images(torch.float)
    models = [copy.deepcopy(model) for _ in range(3)]
    seen = set()
    models[0].classifier.register_forward_hook(lambda _, args, output: seen.add(output.dtype))
    settings = [(True, True), (False, True), (False, False)]
    got, want, exact = (train_resnet(m, batch, *s, 1)[0] for m, s in zip(models, settings))
    assert seen == {torch.bfloat16}
    assert_close(got[0], want[0], rtol=5e-2, atol=0)
    assert distance(got[1], exact[1]) < 1.5 * distance(want[1], exact[1])
    statistics = [[b for b in m.buffers() if b.is_floating_point()] for m in models]
    assert distance(statistics[0], statistics[1]) < 1e-2
