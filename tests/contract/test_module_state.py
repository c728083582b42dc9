"""A write to a Module's tensor is applied once, or the user is told that the lanes disagree."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import fpar
from tests.helpers import randn, same
from tests.state import (
    INDIRECT_WRITES,
    KINDS,
    RESIZES,
    WRITES,
    Stateful,
    assert_trains_as_one_device,
    hear_from,
    mean_square,
    placed,
    refused,
    trainable,
    warned_once,
)


def run(model, lanes, x, params=None):
    params = trainable(model) if params is None else params
    return fpar.data_parallel(fpar.functional(model), params, lanes.put(x), **lanes.options)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_that_the_lanes_agree_on_is_applied_once(lanes, kind, write):
    model = Stateful(kind, WRITES[write])
    same(assert_trains_as_one_device(model, lanes).state, model.state)


@pytest.mark.parametrize("write", ["method", "data"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_is_applied_once_when_the_gradient_is_differentiable(lanes, kind, write):
    model = Stateful(kind, WRITES[write])
    same(assert_trains_as_one_device(model, lanes, create_graph=True).state, model.state)


@pytest.mark.parametrize("write", ["method", "data"])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_a_second_call_and_a_later_backward_see_the_written_value(lanes, kind, rows, write):
    model, x = Stateful(kind, WRITES[write]), randn(rows, 3)
    split = placed(model, lanes.home)

    def twice(model):
        def fn(params, x):
            with torch.no_grad():
                shift = functional_call(model, params, x)
            return functional_call(model, params, x) + shift

        return fn

    got = fpar.data_parallel(twice(split), trainable(split), lanes.put(x), **lanes.options)
    want = twice(model)(trainable(model), x)
    gradients = lambda y, m: torch.autograd.grad(y.square().sum(), [*trainable(m).values()])
    same((got, gradients(got, split), split.state), (want, gradients(want, model), model.state))


@pytest.mark.parametrize("write", ["method", "data", "assigned data"])
@pytest.mark.parametrize("kind", ["buffer", "frozen", "attribute"])
@pytest.mark.parametrize("route", ["rest", "keyword", "closure"])
def test_the_write_goes_to_the_tensor_that_was_passed(lanes, route, kind, write):
    if route == "closure" and set(map(torch.device, lanes.devices)) != {torch.device(lanes.home)}:
        route = "rest"  # What a closure holds does not move to other devices.
    model, x = Stateful(kind, WRITES[write]), randn(8, 3)
    split, own = placed(model, lanes.home), model.state.clone()
    expected, given = {"state": own + 1}, lanes.put({"state": own + 1})

    def loss(params, x, state=given):
        return functional_call(split, (params, state), x).mean()

    rest, keywords = [given] * (route == "rest"), {"state": given} if route == "keyword" else {}
    step = fpar.grad_and_value(loss, **lanes.options)
    _, value = step(trainable(split), lanes.put(x), *rest, **keywords)
    want = functional_call(model, expected, x).mean()
    same((value, given, split.state), (want, expected, own))


@pytest.mark.parametrize("kind", ["buffer", "trainable"])
def test_the_function_reads_what_the_module_wrote_to_its_argument(lanes, kind):
    def loss(model):
        return lambda params, x: mean_square(model)(params, x) + params["state"].square().sum()

    model, x = Stateful(kind, WRITES["method"]), randn(8, 3)
    split = placed(model, lanes.home)
    everything = lambda m: m.state_dict(keep_vars=True)
    got = fpar.data_parallel(
        loss(split), everything(split), lanes.put(x), out_dims="mean", **lanes.options
    )
    same(got, loss(model)(everything(model), x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_may_change_its_shape(lanes, kind):
    model = Stateful(kind, RESIZES["grown data"])
    split = placed(model, lanes.home)
    with torch.no_grad():
        for x in randn(8, 3), randn(8, 3):
            same((run(split, lanes, x), split.state), (model(x), model.state))


@pytest.mark.parametrize("write", [*INDIRECT_WRITES, "resize"])
def test_a_buffer_may_be_written_in_any_way(lanes, write):
    resize = lambda t, v: t.resize_(t.numel() + 1).fill_(0.25)
    assert_trains_as_one_device(Stateful("buffer", INDIRECT_WRITES.get(write, resize)), lanes)


@pytest.mark.parametrize("write", INDIRECT_WRITES)
@pytest.mark.parametrize("kind", ["frozen", "attribute"])
@pytest.mark.lanes_race
@pytest.mark.one_process
def test_an_indirect_write_to_a_weight_is_an_error(lanes, kind, write):
    model = placed(Stateful(kind, INDIRECT_WRITES[write]), lanes.home)
    before = model.state.clone()
    with pytest.raises(RuntimeError, match=r"'state' .* through a view.*register it as a buffer"):
        run(model, lanes, randn(8, 3))
    same(model.state, before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["frozen", "attribute"])
@pytest.mark.lanes_race
@pytest.mark.eager_only  # Compiled, it gets the error for an indirect write.
def test_a_kernel_that_writes_to_a_weight_is_an_error(lanes, kind):
    statistics = lambda t, x: F.batch_norm(x, t, torch.ones_like(t), training=True)
    model = placed(Stateful(kind, statistics, lambda x: x, randn(3)), lanes.home)
    with refused(lanes, r"a kernel wrote to the \w+ 'state'"):
        run(model, lanes, randn(8, 3))


@pytest.mark.parametrize("write", ["method", "data"])
def test_buffers_that_differ_get_their_mean_and_one_warning(lanes, write):
    model = Stateful("buffer", WRITES[write], torch.mean)
    split = placed(model, lanes.home)
    with warned_once(lanes, r"the buffer 'state'.*whole_batch"):
        for x in randn(3, 8, 3):
            run(split, lanes, x), model(x)
    same(split.state, model.state)


@pytest.mark.parametrize("write", ["method", "data"])
@pytest.mark.parametrize("kind", ["frozen", "trainable", "attribute"])
def test_weights_that_differ_are_an_error_and_nothing_changes(lanes, kind, write):
    stateful = Stateful(kind, WRITES[write], torch.mean)
    model = placed(nn.Sequential(nn.BatchNorm1d(3).double(), nn.Tanh(), stateful), lanes.home)
    before = copy.deepcopy((model.state_dict(), model[2].state))
    with refused(lanes, r"different values to the \w+ '2.state'.*whole_batch"):
        fpar.grad_and_value(mean_square(model), **lanes.options)(
            trainable(model), lanes.put(randn(8, 3))
        )
    same((model.state_dict(), model[2].state), before, rtol=0, atol=0)


def test_a_weight_that_only_one_lane_writes_is_an_error(lanes):
    write = lambda t, v: t.add_(v) if fpar.axis_index() == 1 else None
    model = placed(Stateful("frozen", write), lanes.home)
    with refused(lanes, "'state'.*whole_batch"):
        run(model, lanes, randn(8, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_copies_that_differ_by_rounding_agree(lanes, dtype):
    nudge = lambda t, _: t.mul_(2 + 2 * torch.finfo(dtype).eps * (fpar.axis_index() == 1))
    model = placed(Stateful("frozen", nudge, first=torch.ones(2, dtype=dtype)), lanes.home)
    run(model, lanes, randn(8, 3))
    hear_from(lanes)
    same(model.state, torch.full((2,), 2, dtype=dtype))


def test_buffers_that_are_only_read_stay_as_they_are(lanes):
    model = Stateful("buffer", lambda t, v: None)
    model.register_buffer("odd", torch.tensor([torch.nan, torch.inf, -torch.inf, 1e-45]))
    model.register_buffer("none", torch.zeros(0))
    model.register_buffer("mask", torch.tensor([True, False]))
    model.register_buffer("large", torch.tensor([2**62 + 1]))
    split = placed(model, lanes.home)
    split.register_buffer("ids", torch.arange(3, device=lanes.home).expand(2, 3), persistent=False)
    run(split, lanes, randn(8, 3))
    hear_from(lanes)
    same(split.state_dict(), model.state_dict(), rtol=0, atol=0, equal_nan=True)


def test_a_momentum_teacher_moves_once_for_each_step(lanes):
    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)

        def forward(self, x):
            with torch.no_grad():
                for old, new in zip(self.teacher.parameters(), self.student.parameters()):
                    old.lerp_(new, 0.5)
            return self.teacher(self.student(x)) - x

    assert_trains_as_one_device(Distilled().double(), lanes)


def test_a_parameter_that_forward_replaces_is_updated(lanes):
    class Replaces(Stateful):
        def forward(self, x):
            y = x * self.w * self.state
            self.state = nn.Parameter(self.state + self.w.detach(), requires_grad=False)
            return y

    assert_trains_as_one_device(Replaces("frozen", None, first=randn(3)), lanes)


@pytest.mark.parametrize("holder", [list, tuple, lambda items: dict(enumerate(items))])
def test_a_tensor_in_a_container_is_written_once(lanes, holder):
    class Counts(nn.Module):
        def forward(self, x):
            self.held[0].data.add_(1)
            return x

    model = Counts()
    model.held = held = holder([count := torch.zeros((), device=lanes.home)])
    run(model, lanes, randn(8, 3))
    assert model.held is held and held[0] is count and count.item() == 1


def test_an_attribute_that_is_updated_from_its_old_value_gets_a_warning(lanes):
    class Accumulates(nn.Module):
        def forward(self, x):
            self.last, self.steps = x.sum(), self.steps + 1
            self.total = self.total + x.sum()
            return x

    model = Accumulates()
    model.last, model.steps, model.total = lanes.put(list(torch.zeros(3).double()))
    with warned_once(lanes, r"updated the attribute 'total' \(in Accumulates\) from.*whole_batch"):
        run(model, lanes, randn(8, 3))
    assert model.steps.item() == 1


@pytest.mark.parametrize("holder", [list, lambda items: dict(enumerate(items))])
def test_an_item_that_is_updated_from_its_old_value_gets_a_warning(lanes, holder):
    class Averages(nn.Module):
        def forward(self, x):
            self.held[0] = (self.held[0].to(x.device) + x.mean()) / 2
            return x

    model = Averages()
    model.held = holder([torch.zeros(()).double()])
    with warned_once(lanes, r"updated the attribute 'held'.*whole_batch"):
        run(model, lanes, randn(8, 3))


def test_a_teacher_that_is_kept_in_a_list_moves_once(lanes):
    class Distilled(nn.Linear):
        def forward(self, x):
            self.hidden[0].weight.data.lerp_(self.weight.data, 0.5)
            return self.hidden[0](x)

    model, x = Distilled(3, 3).double(), randn(8, 3)
    model.hidden = [nn.Linear(3, 3).double().requires_grad_(False)]
    split = placed(model, lanes.home)
    split.hidden[0].to(lanes.home)
    same((run(split, lanes, x), split.hidden[0].weight), (model(x), model.hidden[0].weight))


@pytest.mark.parametrize("rows", [1, 8])
def test_buffers_may_be_assigned_to_each_other_and_carry_a_graph(lanes, rows):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(randn(3))
            self.register_buffer("previous", randn(3))
            self.register_buffer("current", randn(3))

        def forward(self, x):
            self.previous, self.current = self.current, self.current / 2 + self.w
            return x * self.current + self.previous

    model, x = Recurrent(), randn(rows, 3)
    split = placed(model, lanes.home)
    twice = lambda m: lambda params, x: mean_square(m)(params, functional_call(m, params, x))
    grads, value = fpar.grad_and_value(twice(split), **lanes.options)(
        trainable(split), lanes.put(x)
    )
    expected = twice(model)(trainable(model), x)
    same((grads["w"], value), (*torch.autograd.grad(expected, model.w), expected))
    same(split.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["buffer", "frozen"])
def test_resident_replicas_that_a_module_updates_differently_get_a_warning(lanes, kind):
    def train(value):
        model = placed(Stateful(kind, WRITES["data"], value), lanes.home)
        state = fpar.replicate({"state": model.state}, detach=True, **lanes.options)
        loss = lambda params, x, state: functional_call(model, (params, state), x).mean()
        fpar.grad_and_value(loss, **lanes.options)(trainable(model), lanes.put(randn(8, 3)), state)

    with warned_once(lanes, r"the replicas of the \w+ 'state' .* differ"):
        train(lambda x: x.new_ones(()))
        train(torch.amax)


def test_a_weight_that_lanes_update_for_different_numbers_of_micro_batches_is_an_error(lanes):
    model = placed(Stateful("frozen", WRITES["method"]), lanes.home)
    step = fpar.grad_and_value(mean_square(model), micro_batch=2, **lanes.options)
    with refused(lanes, "no state was changed: with micro_batch"):
        step(trainable(model), lanes.put(randn(7, 3)))


def test_a_buffer_that_forward_registers_gets_a_warning(lanes):
    class Lazy(nn.Module):
        def forward(self, x):
            self.register_buffer("centre", x.mean(0))
            return x

    with warned_once(lanes, r"registered the buffer 'centre'.*whole_batch"):
        run(Lazy(), lanes, randn(8, 3))


@pytest.mark.parametrize("kind", ["buffer", "frozen"])
def test_state_that_each_micro_batch_updates_gets_a_warning(lanes, kind):
    model = placed(Stateful(kind, WRITES["method"]), lanes.home)
    step = fpar.grad_and_value(mean_square(model), micro_batch=2, **lanes.options)
    with warned_once(lanes, r"with micro_batch, every micro-batch updates the \w+ 'state'"):
        step(trainable(model), lanes.put(randn(12, 3)))


@pytest.mark.parametrize("rows", [4, 12])
def test_spectral_norm_under_micro_batch_gets_a_warning(lanes, rows):
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)).double().to(lanes.home)
    model.parametrizations.weight.original.data.copy_(randn(3, 3))
    sizes = (4, 0, 0) if rows == 4 else None
    step = fpar.grad_and_value(mean_square(model), micro_batch=2, sizes=sizes, **lanes.options)
    with warned_once(lanes, r"micro_batch.*_u'"):
        step(trainable(model), lanes.put(randn(rows, 3)))


@pytest.mark.parametrize("way", ["data_parallel", "grad_and_value"])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.lanes_race
def test_zero_grad_in_forward_clears_the_callers_gradients(lanes, set_to_none, way):
    class Clears(nn.Linear):
        def forward(self, x):
            self.zero_grad(set_to_none)
            return super().forward(x)

    model, x = Clears(3, 2).double().to(lanes.home), lanes.put(randn(8, 3))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    params = {"weight": model.weight}
    if way == "data_parallel":
        run(model, lanes, x, params)
    else:
        fpar.grad_and_value(mean_square(model), **lanes.options)(params, x)
    for param in model.parameters():
        assert param.grad is None if set_to_none else not param.grad.any()
