"""What lanes share of a Module: its weights' memory, and its Python attributes."""

import copy
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

import fpar
from tests.helpers import CPUS, Tagged, randn, same
from tests.modules import Net, in_lanes
from tests.state import INDIRECT_WRITES, KINDS, WRITES, Stateful, mean_square, trainable

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")


@pytest.mark.parametrize("passed", [False, True])
@pytest.mark.parametrize("kind", ["frozen", "trainable", "attribute"])
def test_a_weight_that_is_only_read_is_not_copied(kind, passed):
    seen = []
    model = Stateful(kind, lambda t, _: seen.append(t.data_ptr()))
    model.state.share_memory_()
    params = {"state": model.state} if passed else {}
    in_lanes(model, params, randn(7, 3))
    fpar.grad_and_value(mean_square(model), devices=CPUS)(params, randn(7, 3))
    assert seen == [model.state.data_ptr()] * 6


def test_weights_keep_their_kind_and_attributes_and_are_plain_afterwards():
    class Marked(nn.Parameter):
        pass

    def run(self, x):
        assert isinstance(self.a.weight, Marked) and self.a.weight.note == "kept"
        assert not isinstance(self.scale, nn.Parameter) and type(self.scale * 2) is torch.Tensor
        assert type(self.scale * x.as_subclass(Tagged)) is Tagged
        copies = copy.deepcopy(self.scale), pickle.loads(pickle.dumps(self.b.bias))
        assert list(map(type, copies)) == [torch.Tensor, nn.Parameter]
        assert f"{self.scale.sum():.1f} {self.gain:.1f} {self.gain!r}" == "4.0 1.0 tensor(1.)"
        assert {type(nn.Parameter(t)) for t in (self.scale, self.b.bias)} == {nn.Parameter}
        self.a.weight.data.add_(1)
        return self.scale

    model = Net(run)
    model.a.weight, model.scale = Marked(torch.zeros(4, 4)), torch.ones(4)
    model.a.weight.note, model.gain = "kept", torch.ones(())
    escaped = fpar.data_parallel(
        fpar.functional(model), {}, torch.ones(7, 4), CPUS, out_dims="keep"
    )
    assert {type(tensor) for tensor in escaped} == {torch.Tensor}
    assert model.a.weight.unique().tolist() == [1]


@pytest.mark.parametrize("write", ["method", "data"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_that_the_lane_made_is_the_lanes_to_read(kind, write):
    model, x = Stateful(kind, WRITES[write], torch.sum), randn(7, 3)

    def fn(x):
        own = torch.zeros(2, 3).double()
        functional_call(model, {"state": own}, x)
        return own[0, 0].item()

    got = fpar.spmd(fn, devices=CPUS, out_dims="stack")(x)
    same(got, torch.tensor([fn(piece) for piece in x.tensor_split(3)]))


@pytest.mark.parametrize(
    "write", [WRITES["method"], WRITES["assigned data"], INDIRECT_WRITES["view"]]
)
@pytest.mark.parametrize("resident", [False, True])
def test_members_of_an_ensemble_each_get_their_own_write(resident, write):
    model, x, states = Stateful("frozen", write, torch.sum), randn(3, 4, 3), randn(3, 2, 3)
    expected = [state.clone() for state in states]
    for state, rows in zip(expected, x):
        functional_call(model, {"state": state}, rows)
    given = fpar.Shards([s.clone() for s in states], CPUS) if resident else states
    fpar.pmap(fpar.functional(model), devices=CPUS)({"state": given}, x)
    same(list(given), expected)


@pytest.mark.parametrize("write", INDIRECT_WRITES)
def test_a_single_lane_may_write_a_weight_in_any_way(write):
    model, x = Stateful("frozen", INDIRECT_WRITES[write]), randn(7, 3)
    split = copy.deepcopy(model)
    same(
        (fpar.data_parallel(fpar.functional(split), {}, x, ["cpu"]), split.state),
        (model(x), model.state),
    )


@pytest.mark.parametrize("write", ["method", "data", "assigned data"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inside_forward", [False, True])
def test_nested_maps_apply_a_write_once(kind, write, inside_forward):
    model, x = Stateful(kind, WRITES[write]), randn(9, 3)
    split = copy.deepcopy(model)
    twice = lambda m, x: in_lanes(m, {}, in_lanes(m, {}, x))
    fn = fpar.functional(split, twice) if inside_forward else lambda _, x: twice(split, x)
    same((fpar.data_parallel(fn, {}, x, CPUS), split.state), (model(model(x)), model.state))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_write_is_applied_once_in_any_mode(kind, mode):
    model, x = Stateful(kind, WRITES["method"]), randn(7, 3)
    split = copy.deepcopy(model)
    with mode():
        same((in_lanes(split, trainable(split), x), split.state), (model(x), model.state))


@pytest.mark.parametrize("kind", ["buffer", "frozen"])
def test_a_write_is_applied_once_under_transforms(kind):
    model, x = Stateful(kind, WRITES["method"]), randn(7, 3)

    def gradients(call):
        states = {"state": torch.arange(12.0).double().view(2, 2, 3)}
        loss = lambda w, state: call(model, {"w": w, **state}, x).sum()
        return vmap(grad(loss), (None, 0))(model.w.detach(), states), states

    same(gradients(in_lanes), gradients(functional_call))


@pytest.mark.parametrize("passed", [False, True])
def test_the_modules_containers_hold_the_tensors_that_it_uses(passed):
    def run(self, x):
        assert self.b.bias in self.skipped and self.scales[self.b.bias] == 2
        for tensor in self.everything:
            tensor.data.mul_(0.5)
        return self.b(self.a(x)) + self.shift

    model, x = Net(run), torch.randn(7, 4)
    model.register_buffer("shift", torch.ones(4))
    model.skipped, model.scales = {model.b.bias}, {model.b.bias: 2}
    model.everything = [*model.parameters(), model.shift]
    split = copy.deepcopy(model)
    params = {"a.weight": split.a.weight} if passed else {}
    value = fpar.grad_and_value(mean_square(split), devices=CPUS)(params, x)[1]
    same((value, split.state_dict()), (model(x).square().mean(), model.state_dict()))


def test_forward_may_differentiate_with_respect_to_an_attribute():
    def run(self, x):
        grid = self.grid.requires_grad_()
        return x * torch.autograd.grad(grid.square().sum(), grid)[0]

    for _ in range(30):
        model, x = Net(run), torch.randn(7, 4)
        model.grid = torch.ones(4)
        same(in_lanes(model, {}, x), 2 * x)
        assert model.grid.requires_grad


def test_a_compiled_module_that_reads_an_attribute_is_compiled_once():
    torch.compiler.reset()
    model, graphs = Net(lambda self, x: self.a(x) * self.scale), []
    model.scale = torch.ones(4)
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for x in torch.randn(5, 9, 4):
        same(in_lanes(model, {}, x), model.a(x))
    assert len(graphs) == 1


def test_a_failed_call_changes_no_state():
    class Fails(Stateful):
        def forward(self, x):
            self.calls += 1
            self.log.append(1)
            return super().forward(x)

    def fn(_, x):
        functional_call(model, {}, x)
        raise KeyError("after the write")

    model = Fails("frozen", WRITES["method"])
    model.calls, model.log, before = 0, [], model.state.clone()
    with pytest.raises(KeyError):
        fpar.data_parallel(fn, {}, randn(7, 3), CPUS)
    assert (model.calls, model.log) == (0, []) and torch.equal(model.state, before)


def test_a_buffer_that_a_single_lane_replaces_keeps_its_old_value_for_backward():
    def run(self, x):
        y = self.a(x) * self.scale
        self.scale = self.scale + 1
        return y

    model, x = Net(run), torch.randn(7, 4)
    model.register_buffer("scale", torch.ones(4))
    expected = grad(mean_square(copy.deepcopy(model)))(trainable(model), x)
    same(fpar.grad_and_value(mean_square(model), devices=["cpu"])(trainable(model), x)[0], expected)
    assert model.scale.tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore:.*with micro_batch")
@pytest.mark.parametrize("kind", ["attribute", "buffer"])
def test_what_earlier_micro_batches_assigned_is_freed(kind):
    def run(self, x):
        self.kept = torch.ones(4)
        assigned.append(weakref.ref(self.kept))
        alive.append(sum(ref() is not None for ref in list(assigned)))
        return self.a(x)

    model, assigned, alive = Net(run), [], []
    model.kept = nn.Buffer(torch.zeros(4)) if kind == "buffer" else torch.zeros(4)
    step = fpar.grad_and_value(mean_square(model), devices=CPUS, micro_batch=1)
    step(trainable(model), torch.randn(90, 4))
    assert max(alive) < 15


def test_a_counter_moves_once_after_a_collective():
    def run(self, x):
        self.calls += 1
        return x

    model = Net(run)
    model.calls = 0
    fn = lambda _, x: functional_call(model, {}, x + fpar.psum(x.sum()))
    for _ in range(50):
        fpar.data_parallel(fn, {}, torch.ones(7, 4), CPUS)
    assert model.calls == 50


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("compiled", ["module", "function"])
@pytest.mark.parametrize("write", [None, "method", "data"])
@pytest.mark.parametrize("kind", ["frozen", "attribute"])
def test_a_compiled_write_is_applied_once(kind, write, compiled, backend):
    torch.compiler.reset()
    model, x = Stateful(kind, WRITES[write] if write else lambda t, v: None), randn(9, 3)
    split = copy.deepcopy(model)
    loss, options = mean_square(split), {"backend": backend, "fullgraph": write is None}
    if compiled == "module":
        split.compile(**options)
    else:
        loss = torch.compile(loss, **options)
    for _ in range(2):
        grads, value = fpar.grad_and_value(loss, devices=CPUS)(trainable(split), x)
        expected = model(x).square().mean()
        same(
            (grads["w"], value, split.state),
            (*torch.autograd.grad(expected, model.w), expected, model.state),
        )


# Python attributes.


def dropping():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0))


def in_both_modes(model, call):
    model.eval()
    first = call()
    model.train()
    return first + call()


def test_changing_a_shared_module_is_an_error_that_names_the_remedy():
    model, barrier = dropping(), threading.Barrier(3, timeout=20)

    def fn(_, x):
        call = lambda: (barrier.wait(), functional_call(model, {}, x), barrier.wait())[1]
        return in_both_modes(model, call)

    message = r"attribute 'training' as False, and another as True.*functional\(model, lambda m, x"
    with pytest.raises(RuntimeError, match=message):
        fpar.data_parallel(fn, {}, torch.randn(7, 4), CPUS)


def test_giving_a_shared_module_a_lanes_tensor_is_an_error():
    model, barrier = Net(lambda self, x: x * self.mask), threading.Barrier(3, timeout=20)

    def fn(_, x):
        for turn in range(3):
            if turn == fpar.axis_index():
                model.mask = x > 0
                y = functional_call(model, {}, x)
            barrier.wait()
        return y

    with pytest.raises(RuntimeError, match="attribute 'mask' as a tensor"):
        fpar.data_parallel(fn, {}, torch.randn(7, 4), CPUS)


def test_there_is_no_race_with_one_lane_or_with_one_value():
    model, x = dropping(), torch.randn(7, 4)
    fn = lambda _, x: in_both_modes(model, lambda: functional_call(model, {}, x))
    same(fpar.data_parallel(fn, {}, x, ["cpu"]), model[0](x))
    same(
        fpar.data_parallel(lambda _, x: functional_call(model.eval(), {}, x), {}, x, CPUS),
        model[0](x),
    )


@pytest.mark.parametrize("split", [False, True])
def test_a_function_may_change_its_replica_freely(split):
    def changes(m, x):
        m.requires_grad_(False)
        m[0].bias, m.note, m.names[0] = nn.Parameter(torch.zeros(4)), "changed", "changed"
        m.append(nn.Linear(4, 4, bias=False))
        m[2].weight.data = torch.eye(4)
        return m.eval()(x)

    model, x = dropping(), torch.randn(7, 4)
    model.names, before = ["first"], copy.deepcopy(model.state_dict())
    f = fpar.functional(model, changes)
    same(fpar.data_parallel(f, {}, x, CPUS) if split else f({}, x), x @ model[0].weight.T)
    assert model.training and not hasattr(model, "note") and model.names == ["first"]
    assert len(model) == 2 and all(p.requires_grad for p in model.parameters())
    same(model.state_dict(), before)


@pytest.mark.parametrize("split", [False, True])
def test_what_forward_changes_in_a_replica_reaches_the_module(split):
    def run(self, x):
        self.calls += 1
        self.log.append("called")
        return self.norm(x)

    model, x = Net(run), torch.randn(7, 4)
    model.calls, model.log, model.norm = 0, [], nn.BatchNorm1d(4)
    f = fpar.functional(model, lambda m, x: m(x) + m.eval()(x))
    fpar.data_parallel(f, {}, x, CPUS) if split else f({}, x)
    assert (model.calls, model.log, model.training) == (2, ["called"] * 2, True)
    same(model.norm.running_mean, 0.1 * x.mean(0))


@pytest.mark.parametrize("split", [False, True])
def test_a_method_that_the_function_calls_updates_buffers(split):
    def run(self, x):
        self.steps = self.steps + 1
        return x

    def fn(m, x):
        m.other = m.other + 1
        return m.forward(x)

    model, x = Net(run), torch.randn(7, 4)
    model.steps, model.other = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
    f = fpar.functional(model, fn)
    fpar.data_parallel(f, {}, x, CPUS) if split else f({}, x)
    assert (model.steps, model.other) == (1, 0)


def test_functional_refuses_a_bound_method():
    model = Net()
    with pytest.raises(TypeError, match="a function whose first argument is the Module"):
        fpar.functional(model, model.forward)


# whole_batch's own arguments, and its reach.


def test_whole_batch_does_nothing_outside_a_map_and_leaves_nothing_behind():
    layer, other, x = nn.Softmax(0), nn.Softmax(0), randn(7)
    with fpar.whole_batch(layer):
        same(layer(x), x.softmax(0))
        each = fpar.spmd(lambda x: other(x), devices=CPUS)(x)
    same(each, torch.cat([piece.softmax(0) for piece in x.tensor_split(3)]))
    same(fpar.spmd(lambda x: layer(x), devices=CPUS)(x), each)
    assert "__call__" not in vars(nn.Softmax)


@pytest.mark.parametrize("compiled", ["module", "function"])
def test_whole_batch_reaches_code_that_was_compiled_without_it(compiled):
    torch.compiler.reset()
    model, x = Net(lambda self, x: self.mix(self.a(x)).sin()), torch.randn(9, 4)
    model.mix, expected = nn.Softmax(0), lambda x: model.a(x).softmax(0).sin()
    fn = fpar.functional(torch.compile(model, backend="eager") if compiled == "module" else model)
    fn = fn if compiled == "module" else torch.compile(fn, backend="eager")
    for _ in range(2):
        same(fpar.data_parallel(fn, {}, x, CPUS), torch.cat(list(map(expected, x.split(3)))))
        with fpar.whole_batch(model.mix):
            same(fpar.data_parallel(fn, {}, x, CPUS), expected(x))


def test_whole_batch_applies_to_a_method_that_functional_runs():
    class Ranks(nn.Module):
        def rank(self, x):
            return x.argsort().argsort()

    layer, x = Ranks(), randn(7)
    with fpar.whole_batch(layer):
        same(fpar.data_parallel(fpar.functional(layer, "rank"), {}, x, CPUS), layer.rank(x))


@pytest.mark.parametrize(
    "modules, options, error, message",
    [
        ([], {}, TypeError, "pass the Modules"),
        ([[nn.Flatten]], {}, TypeError, r"modules\[0\] is .* not a Module"),
        ([nn.Flatten], {"in_dims": "items"}, ValueError, "in_dims has 'items'"),
        ([nn.Flatten], {"in_dims": (0, 0)}, ValueError, "2 entries, but Flatten was called with 1"),
        ([nn.Flatten], {"in_dims": 2}, ValueError, r"in_dims is 2 for .*Flatten\[0\]"),
        ([nn.Flatten], {}, ValueError, r"result of Flatten has shape \(14,\).*7 rows.*out_dims"),
    ],
)
def test_whole_batch_says_what_is_wrong_with_its_arguments(modules, options, error, message):
    with (
        pytest.raises(error, match=f"whole_batch: .*{message}"),
        fpar.whole_batch(*modules, **options),
    ):
        in_lanes(nn.Flatten(0), {}, randn(7, 2))


def test_a_tensor_attribute_can_be_given_as_none():
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = torch.zeros(())

        def forward(self, x):
            return x if self.mask is None else x * self.mask

    f, x = fpar.functional(Masked()), torch.arange(6.0)
    assert torch.equal(fpar.data_parallel(f, {"mask": None}, x, ["cpu"] * 3), x)
