"""Each lane reads the features that its own rows made, however the hook stores them."""

import functools
import threading

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))


def assert_matches_one_device(fn, model):
    params = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    for _ in range(10):
        x = torch.randn(7, 4)
        assert_close(fpar.data_parallel(fn, params, x, CPUS), fn(params, x))


def in_lanes(model, x):
    return fpar.data_parallel(lambda p, x: functional_call(model, p, x), {}, x, CPUS)


def keep(module, args, output, store):
    store["features"] = output


class Extractor(nn.Module):
    def __init__(self, model, hook, meet):
        super().__init__()
        self.model, self.store, self.meet = model, {}, meet
        self.handle = model[0].register_forward_hook(hook(self))

    def keep(self, module, args, output):
        self.store["features"] = output

    def forward(self, x):
        y = self.model(x)
        self.meet()
        return y, self.store


@pytest.mark.parametrize(
    "hook",
    [
        lambda self: self.keep,
        lambda self: lambda module, args, output: self.store.update(features=output),
        lambda self: functools.partial(keep, store=self.store),
    ],
)
def test_hooks_that_store_in_the_module_stay_parallel(model, hook):
    x, barrier = torch.randn(7, 4), threading.Barrier(3, timeout=20)
    got = in_lanes(Extractor(model, hook, barrier.wait), x)
    assert_close(got, (model(x), {"features": model[0](x)}))


def test_hook_that_stores_in_an_outside_dict_gives_each_lane_its_rows(model):
    store = {}
    model[0].register_forward_hook(functools.partial(keep, store=store))
    assert_matches_one_device(lambda p, x: (functional_call(model, p, x), store["features"]), model)


def test_hook_that_appends_to_an_outside_list_gives_each_lane_its_rows(model):
    store = []
    model[0].register_forward_hook(lambda module, args, output: store.append(output))

    def fn(params, x):
        store.clear()
        return functional_call(model, params, x), torch.cat(store)

    assert_matches_one_device(fn, model)


def test_hook_that_assigns_an_outer_name_gives_each_lane_its_rows(model):
    caught = None

    def hook(module, args, output):
        nonlocal caught
        caught = output

    model[0].register_forward_hook(hook)
    assert_matches_one_device(lambda p, x: (functional_call(model, p, x), caught), model)


def test_hook_that_stores_on_its_layer_gives_each_lane_its_rows(model):
    model[0].register_forward_hook(lambda module, args, output: setattr(module, "seen", output))
    assert_matches_one_device(lambda p, x: (functional_call(model, p, x), model[0].seen), model)


def test_hook_that_keys_its_store_by_layer_gives_each_lane_its_rows(model):
    store, names = {}, {layer: name for name, layer in model.named_modules()}
    model[0].register_forward_hook(
        lambda m, args, output: store.update({m: output, names[m]: args})
    )
    assert_matches_one_device(
        lambda p, x: (functional_call(model, p, x), store[model[0]], store["0"]), model
    )


def test_hook_of_a_helper_that_holds_the_model_gives_each_lane_its_rows(model):
    class Probe:
        def __init__(self):
            self.model = model
            model[0].register_forward_hook(self.hook)

        def hook(self, module, args, output):
            self.logits = self.model[2](output)

    probe = Probe()
    assert_matches_one_device(lambda p, x: (functional_call(model, p, x), probe.logits), model)


def test_hooks_registered_in_a_lane_run_in_that_lane_alone(model):
    def fn(params, x):
        store = []
        with model[0].register_forward_hook(lambda module, args, output: store.append(output)):
            y = functional_call(model, params, x)
        return y, torch.cat(store)

    assert_matches_one_device(fn, model)
    assert not model[0]._forward_hooks


def test_attribute_set_by_forward_is_the_lanes_own():
    class Gated(nn.Linear):
        calls = 0

        def forward(self, x):
            self.gate = super().forward(x).sigmoid()
            self.calls += 1
            return x * self.gate

    model = Gated(4, 4)
    assert_matches_one_device(lambda p, x: (functional_call(model, p, x), model.gate), model)
    assert model.calls == 20


def test_observers_of_every_kind_see_every_row(model):
    seen = {name: [] for name in ("pre", "post", "kwargs", "back_pre", "back")}
    layer = model[2]
    layer.register_forward_pre_hook(lambda m, args: seen["pre"].append(len(args[0])))
    layer.register_forward_hook(lambda m, args, y: seen["post"].append(len(y)), always_call=True)
    layer.register_forward_hook(lambda m, a, k, y: seen["kwargs"].append(len(y)), with_kwargs=True)
    layer.register_full_backward_pre_hook(lambda m, g: seen["back_pre"].append(len(g[0])))
    layer.register_full_backward_hook(lambda m, _, g: seen["back"].append(len(g[0])))
    in_lanes(model, torch.randn(7, 4)).sum().backward()
    assert {name: sorted(rows) for name, rows in seen.items()} == {k: [2, 2, 3] for k in seen}


def test_observer_that_logs_in_the_module_sees_every_row(model):
    model.rows = []
    model[0].register_forward_hook(lambda m, args, y: model.rows.append(len(y)))
    in_lanes(model, torch.randn(7, 4))
    assert sorted(model.rows) == [2, 2, 3]


def test_observer_whose_closure_holds_the_model_keeps_its_effects(model):
    calls = 0

    def hook(module, args, output):
        nonlocal calls
        calls += module is model[0]

    model[0].register_forward_hook(hook)
    in_lanes(model, torch.randn(7, 4))
    assert calls == 3


def test_backward_hook_may_belong_to_a_helper_that_holds_the_model(model):
    class Probe:
        def hook(self, module, grad_input, grad_output):
            self.rows += len(grad_output[0])

    probe = Probe()
    probe.model, probe.rows = model, 0
    model[2].register_full_backward_hook(probe.hook)
    in_lanes(model, torch.randn(7, 4)).sum().backward()
    assert probe.rows == 7


def test_old_style_backward_hook_outlives_the_call(model):
    calls = []
    model[1].register_backward_hook(lambda *_: calls.append(1))
    in_lanes(model, torch.randn(7, 4)).sum().backward()
    assert len(calls) == 3


def test_a_finaliser_that_removes_hooks_does_not_run_for_replicas(model):
    class Tidy(nn.Sequential):
        def __del__(self):
            self.handle.remove()

    tidy, x = Tidy(model), torch.randn(7, 4)
    tidy.handle = model.register_forward_hook(lambda module, args, output: output + 1)
    want = tidy(x)
    for _ in range(2):
        assert_close(in_lanes(tidy, x), want)


def test_hooks_may_fill_nested_containers_of_the_module(model):
    class Collects(nn.Sequential):
        def forward(self, x):
            self.store["first"].clear()
            y = super().forward(x)
            barrier.wait()
            return y, torch.cat(self.store["first"])

    outer, x, barrier = Collects(model), torch.randn(7, 4), threading.Barrier(3, timeout=20)
    outer.store = {"first": []}
    model[0].register_forward_hook(lambda m, args, y: outer.store["first"].append(y))
    for _ in range(2):
        got = in_lanes(outer, x)
        assert_close(got[1], nn.functional.linear(x, model[0].weight, model[0].bias))


def test_hooks_that_store_nothing_stay_parallel(model):
    class Meets(nn.Module):
        def forward(self, x):
            barrier.wait()
            return x

    x, barrier = torch.randn(7, 4), threading.Barrier(3, timeout=20)
    model.register_forward_hook(lambda module, args, output: torch.relu(output))
    assert_close(in_lanes(nn.Sequential(model, Meets()), x), model(x))


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_loss_on_caught_features_has_the_one_device_gradient(model, micro_batch):
    store = []
    model[0].register_forward_hook(lambda module, args, output: store.append(output))

    def loss(params, x):
        store.clear()
        return functional_call(model, params, x).mean() + torch.cat(store).square().mean()

    params, x = dict(model.named_parameters()), torch.randn(7, 4)
    got = fpar.grad_and_value(loss, devices=CPUS, micro_batch=micro_batch)(params, x)
    assert_close(got, torch.func.grad_and_value(loss)(params, x))


def test_nested_lanes_run_the_hook_of_the_lane_that_made_them(model):
    def fn(_, x):
        with model.register_forward_hook(lambda module, args, output: output + 1):
            return in_lanes(model, x)

    x = torch.randn(7, 4)
    assert_close(fpar.data_parallel(fn, {}, x, CPUS), model(x) + 1)


def test_lanes_that_hold_the_hook_lock_can_meet_in_a_collective(model):
    store = {}
    model[0].register_forward_hook(functools.partial(keep, store=store))

    def fn(params, x):
        functional_call(model, params, x)
        features = store["features"]
        return features - fpar.psum(features.sum(0))

    x = torch.randn(7, 4)
    assert_close(fpar.data_parallel(fn, {}, x, CPUS), model[0](x) - model[0](x).sum(0))
