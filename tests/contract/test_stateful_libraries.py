"""Real libraries whose Modules keep state, trained for several steps against one device."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import fpar
from tests.helpers import same
from tests.state import assert_trains_as_one_device, mean_square, placed, trainable, warned_once

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def quantizer(**options):
    VectorQuantize = pytest.importorskip("vector_quantize_pytorch").VectorQuantize
    # The library would otherwise add up its statistics over the job's processes by itself.
    layer = VectorQuantize(dim=3, codebook_size=5, decay=0.5, sync_codebook=False, **options)
    return nn.Sequential(nn.Linear(3, 3), layer)


def quantizer_loss(model):
    def loss(params, x):
        quantized, _, commitment = functional_call(model, params, x)
        return F.mse_loss(quantized, x) + commitment

    return loss


def tokens():
    return torch.randn(8, 4, 3)


def test_a_codebook_is_told_of(lanes):
    model = placed(quantizer(), lanes.home)
    before = model[1].codebook.clone()
    step = fpar.grad_and_value(quantizer_loss(model), **lanes.options)
    with warned_once(lanes, "_codebook.embed'.*whole_batch"):
        for _ in range(3):
            step(trainable(model), lanes.put(tokens()))
    assert not torch.equal(model[1].codebook, before)


@pytest.mark.parametrize("options", [{}, {"use_cosine_sim": True}])
def test_a_codebook_is_exact_under_whole_batch(lanes, options):
    context = lambda model: fpar.whole_batch(model[1])
    assert_trains_as_one_device(quantizer(**options), lanes, quantizer_loss, tokens, context)


@pytest.mark.cpu_lanes
def test_a_codebook_that_draws_its_codes_agrees_between_lanes(lanes):
    model = quantizer(kmeans_init=True, dead_code_threshold_ratio=0.9)
    loss = quantizer_loss(model)
    with fpar.whole_batch(model[1]):
        fpar.testing.assert_matches_one_device(
            loss, trainable(model), tokens(), lanes.devices, out_dims="mean"
        )
        for _ in range(3):  # Any disagreement would be a warning, which is an error here.
            fpar.grad_and_value(loss, **lanes.options)(trainable(model), tokens())
    assert model[1].codebook.any()


def quantization_aware():
    from torch.ao import quantization as q

    layers = q.QuantStub(), nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2), q.DeQuantStub()
    model = nn.Sequential(*layers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.qconfig = q.get_default_qat_qconfig("x86")
        return q.prepare_qat(model)


@pytest.mark.cpu_lanes
def test_weight_observers_are_exact_and_activation_observers_are_told_of(lanes):
    model, x = quantization_aware(), torch.randn(8, 3)
    split = copy.deepcopy(model)
    with warned_once(lanes, r"^(?!.*weight_fake_quant).*activation_post_process.*whole_batch"):
        fpar.grad_and_value(mean_square(split), **lanes.options)(trainable(split), x)
    model(x)
    of_weights = lambda m: {k: v for k, v in m.state_dict().items() if "weight_fake_quant" in k}
    same(of_weights(split), of_weights(model))


@pytest.mark.cpu_lanes
@pytest.mark.parametrize("chosen", ["model", "class", "instances"])
def test_quantization_aware_training_is_exact_under_whole_batch(lanes, chosen):
    def context(model):
        observers = [model[i].activation_post_process for i in (0, 1, 3)]
        choices = {"model": [model], "class": [type(observers[0])], "instances": observers}
        return fpar.whole_batch(*choices[chosen])

    batch = lambda: torch.randn(8, 3)
    assert_trains_as_one_device(quantization_aware(), lanes, batch=batch, context=context)


class Scored(nn.Module):
    def __init__(self, name, call):
        torchmetrics = pytest.importorskip("torchmetrics")
        super().__init__()
        self.metric = {
            "accuracy": lambda: torchmetrics.Accuracy("binary"),
            "error": lambda: torchmetrics.MeanSquaredError(),
            "ranks": lambda: torchmetrics.AUROC("binary"),
        }[name]()
        self.linear, self.call = nn.Linear(3, 1), call

    def forward(self, x):
        score = self.linear(x)[:, 0].sigmoid()
        (self.metric if self.call else self.metric.update)(score.detach(), (x[:, 0] > 0).long())
        return score


def alternating():
    x = torch.randn(12, 3)
    x[:, 0] = x[:, 0].abs() * torch.tensor([1, -1]).repeat(6)
    return x


METRICS = pytest.mark.parametrize("name", ["accuracy", "error", "ranks"])


@pytest.mark.cpu_lanes
@METRICS
@pytest.mark.parametrize("call", [False, True])
def test_a_metric_is_told_of(lanes, name, call):
    model = Scored(name, call)
    before = copy.deepcopy(model.metric.metric_state)
    with pytest.raises((RuntimeError, UserWarning), match=r"the attribute 'metric\..*whole_batch"):
        fpar.grad_and_value(mean_square(model), **lanes.options)(trainable(model), alternating())
    same(model.metric.metric_state, before)
    assert model.metric.update_count == 0


@pytest.mark.cpu_lanes
@METRICS
@pytest.mark.parametrize("call", [False, True])
def test_a_metric_is_exact_under_whole_batch(lanes, name, call):
    model = Scored(name, call)
    context = lambda model: fpar.whole_batch(model.metric if call else model)
    split = assert_trains_as_one_device(model, lanes, batch=alternating, context=context)
    same(split.metric.metric_state, model.metric.metric_state)
    same(split.metric.compute(), model.metric.compute())
    assert split.metric.sync_on_compute == (fpar.distributed.process_count() == 1)
    assert split.metric.update_count == 3


def adapted():
    peft = pytest.importorskip("peft")
    base = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 6)).double()
    config = peft.LoraConfig(r=2, target_modules=["1", "3"], init_lora_weights=False)
    return peft.get_peft_model(base, config)


def dpo(model, pairs, call=None):
    """The loss of direct preference optimisation, with the base model as the reference."""

    def margin():
        logits = (call or model)(pairs[..., :-1])
        scores = logits.log_softmax(-1).gather(-1, pairs[..., 1:, None]).sum((2, 3))
        return scores[:, 0] - scores[:, 1]

    with torch.no_grad(), model.disable_adapter():
        reference = margin()
    return -F.logsigmoid(margin() - reference).mean()


@pytest.mark.parametrize("way", ["grad_and_value", "create_graph", "data_parallel"])
def test_a_preference_loss_is_exact_on_a_replica(lanes, way):
    model = adapted()
    split = placed(model, lanes.home)
    loss = fpar.functional(split, dpo)
    for pairs in torch.randint(6, (3, 7, 2, 5)):
        params, batch = trainable(split), lanes.put(pairs)
        if way == "data_parallel":
            value = fpar.data_parallel(loss, params, batch, out_dims="mean", **lanes.options)
            grads = torch.autograd.grad(value, list(params.values()))
        else:
            step = fpar.grad_and_value(loss, create_graph=way == "create_graph", **lanes.options)
            grads, value = step(params, batch)
        expected = dpo(model, pairs)
        expected_grads = torch.autograd.grad(expected, list(trainable(model).values()))
        same((value, fpar.tree_leaves(grads)), (expected, list(expected_grads)))
        for owner in model, split:
            for param, grad in zip(trainable(owner).values(), expected_grads, strict=True):
                param.data -= grad.to(param.device)
    assert split.get_model_status().enabled is True


@pytest.mark.one_process
@pytest.mark.filterwarnings("ignore:The model contains some adapter layers")  # peft saw the race.
def test_a_preference_loss_that_switches_the_shared_module_is_refused(lanes):
    model = placed(adapted(), lanes.home)
    loss = lambda params, pairs: dpo(model, pairs, lambda x: functional_call(model, params, x))
    with pytest.raises(RuntimeError, match=r"disable.*race.*functional\(model, lambda m, x"):
        fpar.grad_and_value(loss, **lanes.options)(
            trainable(model), lanes.put(torch.randint(6, (7, 2, 5)))
        )
