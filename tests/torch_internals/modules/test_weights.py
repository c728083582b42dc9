"""Modules in lanes use the weights that they are given, and stay as they were."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fpar
from tests.helpers import CPUS
from tests.modules import Net, assert_matches_torch, in_lanes, other_weights


def test_lanes_inside_one_module_at_once_each_see_their_own_weights():
    inside = threading.Barrier(3, timeout=20)

    def run(self, x):
        inside.wait()
        y = self.a(x)
        inside.wait()
        return y

    model, x = Net(run), torch.arange(7.0)[:, None].expand(7, 4)
    got = fpar.data_parallel(
        lambda _, x: functional_call(model, {"a.bias": x[0]}, x * 0), {}, x, CPUS
    )
    assert got[:, 0].tolist() == [0, 0, 0, 3, 3, 5, 5]


def tied():
    model = Net()
    model.b.weight = model.a.weight
    return model


def shared():
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    return nn.Sequential(block, nn.Linear(4, 4), block)


def recurrent():
    model = Net(lambda self, x: self.rnn(x[:, None])[0])
    model.rnn = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
    return model


def old_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(nn.Linear(4, 4))


def nested():
    return Net(lambda self, x: functional_call(self.a, {"weight": 2 * self.b.weight}, x))


@pytest.mark.parametrize(
    "build",
    [
        Net,
        tied,
        shared,
        recurrent,
        nested,
        old_weight_norm,
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)).eval(),
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)).eval(),
        lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
        lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
        lambda: torch.fx.symbolic_trace(Net()),
    ],
)
def test_model_matches_one_device(build):
    assert_matches_torch(build())


@pytest.mark.parametrize("build", [Net, tied, shared])
@pytest.mark.parametrize("tie_weights", [True, False])
def test_weights_left_out_come_from_the_module_or_their_tie(build, tie_weights):
    model = build()
    name, weight = next(iter(other_weights(model).items()))
    assert_matches_torch(model, {name: weight}, tie_weights=tie_weights)


def test_plain_attributes_none_and_unknown_names_are_set_as_torch_sets_them():
    model = Net(lambda self, x: self.a(x) * self.scale + self.c(x) + self.extra)
    model.scale, model.c = torch.ones(4), nn.Linear(4, 4, bias=False)
    params = {name: torch.randn(4, requires_grad=True) for name in ("scale", "c.bias", "extra")}
    assert_matches_torch(model, params | {"a.bias": None})
    assert not hasattr(model, "extra")


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({"a.weight": torch.ones(4, 4), "b.weight": torch.zeros(4, 4)}, {}),
        ({"a.weight": torch.ones(4, 4), "nothing": torch.ones(1)}, {"strict": True}),
        ({"a.weight": torch.ones(4, 4)}, {"strict": True}),
        ({"nothing.weight": torch.ones(4, 4)}, {}),
        ({"a.weight": 3}, {}),
        ({"training": torch.ones(())}, {}),
    ],
)
def test_bad_params_get_torchs_error(params, options):
    model, x = tied(), torch.randn(7, 4)
    with pytest.raises((ValueError, RuntimeError, AttributeError, TypeError)) as want:
        functional_call(model, params, x, **options)
    with pytest.raises(want.type) as got:
        in_lanes(model, params, x, **options)
    assert str(want.value) in str(got.value)


def test_strict_accepts_one_name_of_a_tie():
    assert_matches_torch(tied(), strict=True)


def test_reassigned_entry_is_written_back_to_the_dict():
    def run(self, x):
        self.total = self.total + x
        return x

    def fn(_, x):
        state = {"total": torch.ones(4)}
        functional_call(model, state, x)
        return state["total"]

    model, x = Net(run), torch.randn(7, 4)
    model.total = own = torch.zeros(4)
    assert_close(fpar.data_parallel(fn, {}, x, CPUS), x + 1)
    assert model.total is own


def test_cached_parametrizations_are_not_shared_between_calls():
    model = parametrizations.weight_norm(nn.Linear(4, 4))
    params, x = [other_weights(model), other_weights(model)], torch.randn(7, 4)

    def fn(params, x):
        return [functional_call(model, p, x) for p in params]

    with parametrize.cached():
        got = fpar.data_parallel(fn, params, x, CPUS)
    assert_close(got, fn(params, x))


def test_setting_a_parametrized_weight_is_refused():
    model = parametrizations.weight_norm(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="weight is a property"):
        in_lanes(model, {"weight": torch.ones(4, 4)}, torch.randn(7, 4))


def test_checkpoint_recomputes_with_the_given_weights():
    model = Net(
        lambda self, x: checkpoint(lambda x: self.b(self.a(x).tanh()), x, use_reentrant=False)
    )
    params, x = other_weights(model), torch.randn(7, 4)
    got, want = in_lanes(model, params, x), functional_call(Net(), params, x)
    assert_close(*(torch.autograd.grad(y.sum(), list(params.values())) for y in (got, want)))


def test_lazy_module_is_an_error_that_names_the_leaf():
    with pytest.raises(ValueError, match=r"0\.weight is not initialised"):
        in_lanes(nn.Sequential(nn.LazyLinear(3)), {}, torch.randn(7, 4))


def test_parameters_made_in_forward_are_refused():
    def run(self, x):
        if not hasattr(self, "late"):
            self.late = nn.Linear(4, 4)
        return self.late(x)

    with pytest.raises(RuntimeError, match=r"late\.weight"):
        in_lanes(Net(run), {}, torch.randn(7, 4))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_parts_run_but_cannot_take_weights():
    model = Net()
    model.a, x = torch.jit.script(model.a), torch.randn(7, 4)
    assert_matches_torch(model, {"b.bias": torch.randn(4, requires_grad=True)})
    with pytest.raises(RuntimeError, match=r"a\.weight is in a ScriptModule"):
        in_lanes(model, other_weights(model), x)
    with pytest.raises(RuntimeError, match="Jitted"):
        in_lanes(model.a, {}, x)


def test_tensor_subclass_reaches_forward():
    class Tagged(torch.Tensor):
        pass

    model = Net(lambda self, x: x * (type(self.a.weight) is Tagged))
    x = torch.randn(7, 4)
    assert_close(in_lanes(model, {"a.weight": torch.ones(4, 4).as_subclass(Tagged)}, x), x)


def test_changes_to_the_module_between_calls_are_seen():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0))
    assert_matches_torch(model)
    assert_matches_torch(model.eval())
    model[1] = nn.Linear(4, 2)
    assert_matches_torch(model)
    model[0].register_forward_hook(lambda module, args, out: out + 1)
    assert_matches_torch(model)


@pytest.mark.parametrize("build", [Net, recurrent, shared])
def test_a_call_holds_no_tensor_and_no_module(build):
    model = build()
    params = other_weights(model)
    gc.disable()
    try:
        in_lanes(model, params, torch.randn(7, 4))
        refs = [weakref.ref(model), *map(weakref.ref, params.values())]
        del model, params
        assert [ref() for ref in refs] == [None] * len(refs)
    finally:
        gc.enable()


# Buffers.


@pytest.mark.parametrize("passed", [False, True])
def test_batch_norm_statistics_move_toward_the_whole_batch(passed):
    model, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    buffers = dict(copy.deepcopy(model).named_buffers()) if passed else {}
    in_lanes(model, buffers, x)
    state = buffers or dict(model.named_buffers())
    assert_close(state["running_mean"], 0.1 * x.mean(0))
    assert state["num_batches_tracked"] == 1
    assert model.num_batches_tracked == (not passed)


def assigns_its_buffer(value, persistent=True):
    def run(self, x):
        self.kept = value(self, x)
        return x

    model = Net(run)
    model.register_buffer("kept", torch.ones(4), persistent=persistent)
    return model


def test_reassigned_buffer_gets_the_mean():
    model, x = assigns_its_buffer(lambda self, x: self.kept + x.mean(0)), torch.randn(7, 4)
    with pytest.warns(UserWarning, match="'kept'.*whole_batch"):
        in_lanes(model, {}, x)
    assert_close(model.kept, 1 + x.mean(0))


def test_reassigned_buffer_in_a_dict_that_the_lanes_share_gets_the_mean():
    model, x = assigns_its_buffer(lambda self, x: self.kept + x.mean(0)), torch.randn(7, 4)
    buffers = {"kept": torch.zeros(4)}
    twice = lambda _, x: functional_call(model, buffers, functional_call(model, buffers, x))
    with pytest.warns(UserWarning, match="'kept'.*whole_batch"):
        fpar.data_parallel(twice, {}, x, CPUS)
    assert_close(buffers["kept"], 2 * x.mean(0))


def test_resized_buffer_is_an_error_unless_it_is_a_cache():
    def grow(self, x):
        self.size = 9
        return torch.zeros(9)

    with pytest.raises(RuntimeError, match=r"'kept' from \(\(4,\).*persistent=False"):
        in_lanes(assigns_its_buffer(grow), {}, torch.randn(7, 4))
    model = assigns_its_buffer(grow, persistent=False)
    model.size = 4
    in_lanes(model, {}, torch.randn(7, 4))
    assert len(model.kept) == model.size == 4


# fpar.functional.


def test_functional_runs_any_method_in_and_outside_lanes():
    class Encoder(Net):
        def encode(self, x, *, params):
            return self.a(x) * params

    model, x = Encoder(), torch.randn(7, 4)
    params, encode = other_weights(model), fpar.functional(model, "encode")
    want = 2 * nn.functional.linear(x, params["a.weight"], params["a.bias"])
    assert_close(encode(params, x, params=2), want)
    assert_close(fpar.data_parallel(lambda p, x: encode(p, x, params=2), params, x, CPUS), want)


def test_functional_updates_buffers_as_torch_does():
    def build():
        return nn.Sequential(nn.BatchNorm1d(4), assigns_its_buffer(lambda self, x: x[:, 0] + 1))

    ours, theirs, x = build(), build(), torch.randn(7, 4)
    ours.load_state_dict(theirs.state_dict())
    params = other_weights(ours)
    assert_close(fpar.functional(ours)([params, {}], x), functional_call(theirs, params, x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_functional_is_safe_in_plain_threads():
    inside = threading.Barrier(3, timeout=20)
    f = fpar.functional(Net(lambda self, x: (inside.wait(), self.a.bias, inside.wait())[1]))
    biases = list(torch.randn(3, 4))
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(lambda bias: f({"a.bias": bias}, None), biases)), biases)


def test_functional_says_what_is_wrong_with_its_arguments():
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        fpar.functional(len)
    with pytest.raises(ValueError, match="Net has no method 'generate'"):
        fpar.functional(Net(), "generate")
    with pytest.raises(TypeError, match="params comes first"):
        fpar.functional(Net())(torch.ones(4))
    with pytest.raises(ValueError, match=r"a\.bias.*more than one"):
        fpar.functional(Net())([{"a.bias": torch.ones(4)}] * 2, torch.ones(4))
