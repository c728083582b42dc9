"""`assert_matches_one_device` compares state too, and shows a race on every run."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.func import functional_call

import fpar
from fpar.testing import assert_matches_one_device as check
from tests.contract.test_stateful_libraries import Scored, adapted, alternating, dpo
from tests.helpers import CPUS, randn, same
from tests.modules import Net
from tests.state import KINDS, WRITES, Stateful, trainable
from tests.testing.test_outputs_and_gradients import fails

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Unseen(Stateful):
    """Its outputs do not depend on its state."""

    def forward(self, x):
        super().forward(x)
        return x * self.w


@pytest.mark.parametrize("passed", [False, True])
@pytest.mark.parametrize("value", [torch.amax, lambda x: x.new_tensor(len(x))])
@pytest.mark.parametrize("kind", KINDS)
def test_state_that_depends_on_the_shard_fails_until_it_has_the_whole_batch(kind, value, passed):
    model, x = Unseen(kind, WRITES["data"], value), randn(6, 3)
    params = {"w": model.w, **({"state": model.state} if passed else {})}
    before = model.state.clone(), model.state._version
    with fails("state", "whole_batch"):
        check(fpar.functional(model), params, x)
    with fpar.whole_batch(model):
        check(fpar.functional(model), params, x)
    same((model.state, model.state._version), before, rtol=0, atol=0)


def test_a_moving_average_passes_and_is_still_warned_of_later():
    model, x = Unseen("buffer", WRITES["data"], torch.mean), randn(7, 3)
    check(fpar.functional(model), {}, x)
    with pytest.warns(UserWarning, match="whole_batch"):
        fpar.data_parallel(fpar.functional(model), {}, x, CPUS)


@pytest.mark.parametrize("name", ["accuracy", "ranks"])
def test_a_metric_fails_until_it_has_the_whole_batch(name):
    model, x = Scored(name, call=False), alternating()
    with fails("'metric", "whole_batch"):
        check(fpar.functional(model), trainable(model), x)
    with fpar.whole_batch(model):
        check(fpar.functional(model), trainable(model), x)
    assert model.metric.update_count == 0


def test_a_python_count_of_rows_fails_but_what_forward_only_assigns_passes():
    def run(self, x):
        self.steps, self.last_rows, self.aux = self.steps + 1, len(x), x.mean()
        self.rows += len(x) * self.counts
        return x

    model, x = Net(run), torch.randn(6, 4)
    model.steps = model.rows = model.counts = 0
    check(fpar.functional(model), {}, x)
    model.counts = 1
    with fails(r"afterwards module\.rows is 1, not 6", "whole_batch"):
        check(fpar.functional(model), {}, x)
    assert (model.steps, model.rows) == (0, 0) and not hasattr(model, "aux")


def test_a_switched_adapter_fails_on_every_run_and_a_replica_passes():
    model, pairs = adapted(), torch.randint(6, (7, 2, 5))
    params = trainable(model)
    loss = lambda params, pairs: dpo(model, pairs, lambda x: functional_call(model, params, x))
    for _ in range(10):
        with fails("a race", "disable", r"functional\(model, lambda m, x"):
            check(loss, params, pairs, out_dims="mean")
    check(fpar.functional(model, dpo), params, pairs, out_dims="mean")
    assert trainable(model).keys() == params.keys()


def _stores_its_rows(self, x):
    self.helper.value = x.sum(1, keepdim=True)
    return self.a(x) * self.helper.value


def _steps(self, x):
    self.helper.value += 1
    return self.a(x)


def _sets_a_flag(self, x):
    self.helper.value = 1
    y = self.a(x) if self.helper.value else x
    self.helper.value = 0
    return y


@pytest.mark.parametrize("run", [_stores_its_rows, _steps, _sets_a_flag])
def test_a_race_on_an_object_that_the_module_holds_fails_on_every_run(run):
    model = Net(run)
    model.helper = SimpleNamespace(value=0)
    for _ in range(10):
        with fails("a race", r"helper\.value"):
            check(fpar.functional(model), trainable(model), torch.randn(9, 4))
    assert model.helper.value == 0


def test_a_race_on_a_closure_fails_on_every_run():
    store = {}

    def fn(w, x):
        store["scale"] = x.abs().amax(1, keepdim=True)
        return (x @ w).sin() * store["scale"]

    for _ in range(10):
        with fails("a race", r"store\['scale'\]"):
            check(fn, randn(3, 2), randn(9, 3))


def test_a_module_that_is_called_directly_and_writes_fails():
    model = Unseen("frozen", WRITES["method"])
    before = model.state.clone()
    with fails(r"afterwards model\.state", "a race", "calling it directly"):
        check(lambda _, x: model(x), (), randn(7, 3))
    same(model.state, before, rtol=0, atol=0)


def test_logs_caches_and_hooks_are_no_race():
    model, log, cache, caught = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), [], {}, []
    model[0].register_forward_hook(lambda module, args, output: caught.append(output))

    def fn(params, x):
        log.append(len(x))
        y = functional_call(model, params, x) * cache.setdefault("scale", torch.tensor(2.0))
        return y + caught.pop() + fpar.psum(x.sum())

    check(fn, trainable(model), torch.randn(9, 4))
    assert {9, 4, 3, 2} == set(log)


def test_a_generator_is_named_as_the_cause_and_is_not_advanced():
    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()
    with fails("random numbers"):
        check(lambda g, x: x + torch.rand(len(x), generator=g), generator, torch.ones(7))
    same(generator.get_state(), before)


def test_a_gradient_hook_is_named_as_the_cause():
    def loss(w, x):
        w.register_hook(lambda g: g.clamp(-0.5, 0.5))
        return (x * w).mean()

    with fails("the gradient of params", "gradient hook"):
        check(loss, torch.ones(()), torch.tensor([9.0, -3.0, 2.0, 4.0]), out_dims="mean")


def test_replicas_that_differ_fail():
    replicas = fpar.tree_map(torch.randn_like, fpar.replicate(torch.ones(2), CPUS))
    with fails("replicas in params are not the same", "drifted"):
        check(torch.mul, replicas, torch.ones(7, 2))


def test_a_list_that_gathers_rows_fails():
    model = Net(lambda self, x: self.seen.append(x) or x)
    model.seen = []
    with fails(r"afterwards module\.seen", "whole_batch"):
        check(fpar.functional(model), {}, torch.randn(7, 4))
    assert model.seen == []


def test_a_backward_inside_the_function_leaves_no_gradient():
    critic = nn.Linear(2, 1)
    critic.bias.grad = torch.ones(1)

    def fn(w, x):
        critic(x := x.clone().requires_grad_()).sum().backward()
        return w * x.grad

    check(fn, torch.ones(1), torch.randn(7, 2))
    assert critic.weight.grad is None and critic.bias.grad.tolist() == [1]


def test_an_average_that_starts_as_none_fails():
    def run(self, x):
        self.centre = x.mean() if self.centre is None else (self.centre + x.mean()) / 2
        return x

    model = Net(run)
    model.centre = None
    with fails(r"afterwards module\.centre", "whole_batch"):
        check(fpar.functional(model), {}, torch.randn(7, 4))
    assert model.centre is None
