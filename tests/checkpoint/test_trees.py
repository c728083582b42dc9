"""What a tree may hold, and what happens when it does not match the checkpoint."""

import collections
import copy
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import fpar
from tests.checkpoint import runs
from tests.checkpoint.runs import Average, Fussy, exactly, weights
from tests.helpers import CPUS, Batch, Tagged, randn, same


@dataclasses.dataclass
class State:
    w: object
    step: int


@pytest.mark.parametrize(
    "value",
    [
        None,
        2**70,
        "text",
        {},
        [],
        (1, [2.5, {"a": None}]),
        {"z": {"y": 1, "empty": {}}, "a": 2},
        {0: "a", 1: "b"},
        {"a.b": 1, "a": {"b": 2}},
        collections.Counter("aab"),
        State(None, 3),
        random.Random(0).getstate(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_values_come_back_as_they_were(tmp_path, value):
    fpar.save(tmp_path, {"value": value, "value.other": 1, "w": torch.ones(2)})
    loaded = fpar.load(tmp_path, {"value": "anything", "w": torch.ones(2)})["value"]
    assert loaded == value and repr(loaded) == repr(value)


def test_arrays_are_plain_values(tmp_path):
    fpar.save(tmp_path, {"random": (state := np.random.RandomState(0).get_state())})
    np.testing.assert_equal(fpar.load(tmp_path, {"random": None})["random"], state)


@pytest.mark.parametrize(
    "wrap",
    [lambda w, n: w, lambda w, n: [w, n], lambda w, n: {1: (n, w), 0: n}, Batch, State],
    ids=["bare", "list", "dict", "namedtuple", "dataclass"],
)
def test_any_container_can_be_the_tree(tmp_path, wrap):
    fpar.save(tmp_path, wrap(fpar.shard(torch.arange(5), CPUS), 3))
    loaded = fpar.load(tmp_path, wrap(torch.zeros(5, dtype=torch.long), 0))
    assert repr(loaded) == repr(wrap(torch.arange(5), 3))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.complex128, torch.float8_e4m3fn]
)
def test_dtypes_and_strides_survive(tmp_path, dtype):
    x = torch.arange(20.0).view(4, 5).to(dtype).T
    fpar.save(tmp_path, {"plain": x, "copies": fpar.replicate(x, CPUS), "row": x[1]})
    into = {"plain": torch.zeros_like(x), "copies": torch.zeros_like(x), "row": x[0].clone()}
    exactly(fpar.load(tmp_path, into), {"plain": x, "copies": x, "row": x[1]})
    assert into["plain"].stride() == x.stride()


def test_a_subclass_is_stored_as_a_plain_tensor(tmp_path):
    fpar.save(tmp_path, {"x": torch.ones(2).as_subclass(Tagged)})
    into = torch.zeros(2).as_subclass(Tagged)
    assert fpar.load(tmp_path, {"x": into})["x"] is into and into.tolist() == [1, 1]


def test_a_piece_that_is_a_view_is_stored_without_the_rest(tmp_path):
    fpar.save(tmp_path, {"x": fpar.scatter(torch.ones(100_000), CPUS)})
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 420_000


def test_backward_notices_that_a_load_has_changed_its_inputs(tmp_path):
    fpar.save(tmp_path, {"w": torch.ones(2)})
    y = (w := torch.zeros(2, requires_grad=True)).sin().sum()
    fpar.load(tmp_path, {"w": w})
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()


def test_entries_at_the_top_can_be_left_out(tmp_path):
    fpar.save(tmp_path, runs.unbroken(2))
    assert fpar.load(tmp_path, {"step": 0}) == {"step": 2}
    exactly(fpar.load(tmp_path, {"params": weights()})["params"], runs.unbroken(2)["params"])


OPTIMIZERS = {
    **dict.fromkeys(["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"], ()),
    "Adam": {"amsgrad": True},
    "AdamW": {"fused": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.5, "lr": torch.tensor(0.01, dtype=torch.double)},
}


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")  # In torch 2.16.
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_elementwise_optimizer_resumes_on_fewer_lanes(tmp_path, name):
    options = lambda: copy.deepcopy(dict(OPTIMIZERS[name]))
    make = lambda a, b: getattr(torch.optim, name)([*a, *b], **options())
    fpar.save(tmp_path, runs.train(runs.start(fpar.shard(weights(), CPUS), make), 3))
    state = fpar.load(tmp_path, runs.start(fpar.shard(weights(1), CPUS[:2]), make))
    same(fpar.gather(runs.train(state, 5)["params"]), runs.unbroken(5, make)["params"])


@pytest.mark.parametrize("name", ["Adafactor", "LBFGS"])
def test_other_optimizers_resume_on_whole_tensors_and_are_refused_on_pieces(tmp_path, name):
    def start(params):
        options = {"max_iter": 2} if name == "LBFGS" else {}
        optimizer = getattr(torch.optim, name)(fpar.tree_leaves(params), **options)
        return {"params": params, "optimizer": optimizer}

    def step(state):
        def closure():
            state["optimizer"].zero_grad()
            (value := sum(x.cos().sum() for x in fpar.tree_leaves(state["params"]))).backward()
            return value.detach()

        state["optimizer"].step(closure)
        return state

    new = lambda seed: {"w": weights(seed)["w"].requires_grad_()}
    fpar.save(tmp_path, state := step(start(new(0))))
    exactly(step(fpar.load(tmp_path, start(new(1))))["params"], step(state)["params"])
    with pytest.raises(ValueError, match="needs whole tensors"):
        fpar.load(tmp_path, start(fpar.shard(new(1), CPUS)))
    with pytest.raises(ValueError, match=r"needs whole tensors|only some pieces"):
        fpar.save(tmp_path, step(start(fpar.shard(new(1), CPUS))))


@pytest.mark.parametrize("saved_at", [0, 1])
def test_a_run_can_be_rolled_back(tmp_path, saved_at):
    fpar.save(tmp_path, state := runs.train(runs.start(fpar.shard(weights(), CPUS)), saved_at))
    state = runs.train(fpar.load(tmp_path, runs.train(state, 4)), 3)
    same(fpar.gather(state["params"]), runs.unbroken(3)["params"])


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
def test_a_modules_optimizer_is_stored_under_the_names_of_its_parameters(tmp_path, form):
    model = nn.Linear(4, 5)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    fpar.save(tmp_path, {"optimizer": optimizer, "model": form(model)})
    params = fpar.shard(dict(nn.Linear(4, 5).named_parameters()), CPUS)
    fresh = torch.optim.Adam(reversed(fpar.tree_leaves(params)))
    fpar.load(tmp_path, {"model": params, "optimizer": fresh})
    moment = torch.cat([fresh.state[own["weight"]]["exp_avg"] for own in params])
    exactly(moment, optimizer.state[model.weight]["exp_avg"])
    assert len(fresh.state) == 3


def test_an_optimizer_that_lacks_some_pieces_is_refused(tmp_path):
    for layout in fpar.shard, lambda *args: fpar.tree_map(torch.clone, fpar.replicate(*args)):
        optimizer = torch.optim.Adagrad([(w := layout(randn(5), CPUS))[1]])
        with pytest.raises(ValueError, match=r"pieces of optimizer\.state\.w\.sum"):
            fpar.save(tmp_path, {"w": w, "optimizer": optimizer})


def test_pieces_that_were_not_stepped_together_are_refused(tmp_path):
    state = runs.start(fpar.shard(weights(), CPUS))
    piece = state["params"][0]["w"]
    for message in "state for only some pieces", "taken more steps for some pieces":
        state["optimizer"].zero_grad()
        piece.grad = torch.ones_like(piece)
        state["optimizer"].step()
        with pytest.raises(ValueError, match=rf"optimizer has {message} of params\.w"):
            fpar.save(tmp_path, state)
        state = runs.train(state, state["step"] + 1)


def test_an_object_gets_state_that_it_did_not_have_yet(tmp_path):
    state = {"sums": {3: randn(2), 1: [randn(), 5]}, "count": 2}
    fpar.save(tmp_path, {"own": Average(**state, w=fpar.shard(w := randn(5), CPUS))})
    fpar.load(tmp_path, {"own": (own := Average(sums=None, w=fpar.shard(randn(5), CPUS[:2])))})
    exactly({**own.state, "w": fpar.gather(own.state["w"])}, {**state, "w": w})


def test_an_object_that_refuses_its_state_leaves_everything_as_it_was(tmp_path):
    def tree(version):
        inner = {"w": fpar.shard(weights(version), CPUS), "mean": torch.ones(2) * version}
        return {
            "w": weights(version),
            "a": Average(n=version),
            "b": Fussy(version=version, **inner),
        }

    fpar.save(tmp_path, tree(2))
    pieces = (into := tree(1))["b"].state["w"]
    with pytest.raises(KeyError, match="unknown version"):
        fpar.load(tmp_path, into)
    assert into["a"].state == {"n": 1} and into["b"].state["w"] is pieces
    exactly((into["w"], fpar.gather(pieces)), (weights(1), weights(1)))
    exactly(into["b"].state["mean"], torch.ones(2))


def with_params(**changes):
    def change(state):
        params = {**state["params"], **changes}
        return {"params": {name: x for name, x in params.items() if x is not ...}}

    return change


def with_optimizer(make):
    return lambda state: runs.start(state["params"], make)


with torch.inference_mode():
    INFERENCE = randn()

MISMATCHES = {
    "shape": (with_params(out=randn(3)), r"params\.out is .* \(3,\), but .* \(2,\)"),
    "dtype": (with_params(out=torch.ones(2)), r"params\.out is torch\.float32 .*float64"),
    "extra leaf": (with_params(new=randn(2)), r"params\.new is a tensor here"),
    "missing leaf": (with_params(out=...), r"has params\.out, but the tree has no"),
    "value for a tensor": (with_params(out=None), r"params\.out is a plain value here"),
    "tensor for a value": (lambda state: {**state, "step": randn()}, "step is a tensor here"),
    "extra value": (lambda state: {**state, "epoch": 0}, "epoch is a plain value here"),
    "only an extra value": (lambda state: {"epoch": 0}, "epoch is a plain value here"),
    "extra object": (lambda state: {**state, "own": Average()}, "own is an object of type Aver"),
    "expanded": (with_params(out=randn().expand(2)), r"params\.out cannot be .* expanded"),
    "inference": (with_params(scale=INFERENCE), r"params\.scale cannot be .* inference"),
    "groups": (
        with_optimizer(lambda a, b: torch.optim.AdamW([*a, *b])),
        "optimizer has 1 parameter groups, but the checkpoint has 2",
    ),
    "members": (
        with_optimizer(lambda a, b: runs.adamw(b, a)),
        r"optimizer has params\.b in parameter group 0 only in this optimizer",
    ),
    "optimizer": (
        with_optimizer(lambda a, b: torch.optim.Adam([{"params": a}, {"params": b}])),
        "optimizer is of type Adam, but the saved one was of type AdamW",
    ),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_names_the_leaf_and_changes_nothing(tmp_path, case):
    fpar.save(tmp_path, runs.unbroken(3))
    state = runs.start({name: fpar.shard(x, CPUS) for name, x in weights(1).items()})
    change, message = MISMATCHES[case]
    with pytest.raises(ValueError, match=f"load: .*{message}"):
        fpar.load(tmp_path, change(state))
    exactly({name: fpar.gather(x) for name, x in state["params"].items()}, weights(1))
    assert not state["optimizer"].state and state["schedule"].last_epoch == 0


def test_tied_tensors_refuse_two_different_values(tmp_path):
    fpar.save(tmp_path, {"a": randn(5), "b": randn(5)})
    tied = fpar.shard(dict.fromkeys("ab", w := randn(5)), CPUS)
    with pytest.raises(ValueError, match="a and b are one tensor here"):
        fpar.load(tmp_path, tied)
    exactly(fpar.gather(tied)["a"], w)


def test_shards_at_the_top_must_have_every_leaf(tmp_path):
    fpar.save(tmp_path, {"first": weights(), "second": weights()})
    with pytest.raises(ValueError, match=r"has second\.b, but the tree has no"):
        fpar.load(tmp_path, fpar.shard({"first": weights()}, CPUS))


UNSAVABLE = {
    "meta": (lambda: nn.Linear(2, 2, device="meta"), TypeError, r"x\.weight is not a dense"),
    "sparse": (lambda: randn(2).to_sparse(), TypeError, "x is not a dense"),
    "lambda": (lambda: lambda: 0, TypeError, "x is a function, which cannot be pickled"),
    "hidden": (lambda: types.SimpleNamespace(w=randn(2)), TypeError, "x is a SimpleNamespace with"),
    "generator": (torch.Generator, TypeError, "x is a Generator"),
    "clash": (lambda: {"a.b": randn(), "a": {"b": 1}}, ValueError, r"two leaves .* 'x\.a\.b'"),
    "reshaped": (
        lambda: fpar.tree_map(torch.flatten, fpar.shard(randn(5, 2), CPUS)),
        ValueError,
        "x no longer has the shapes",
    ),
}


@pytest.mark.parametrize("case", UNSAVABLE)
def test_what_cannot_be_saved_is_named_before_anything_is_written(tmp_path, case):
    make, error, message = UNSAVABLE[case]
    with pytest.raises(error, match=f"save: {message}"):
        fpar.save(tmp_path / "new", {"x": make()})
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("call", [fpar.save, fpar.load])
def test_bad_paths_are_refused(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match="path comes first"):
        call({"step": 1}, "folder")
    with pytest.raises(ValueError, match="path is empty"):
        call("", {"step": 1})
    with pytest.raises(ValueError, match="is a URL"):
        call(f"file://{tmp_path}/folder", {"step": 1})
