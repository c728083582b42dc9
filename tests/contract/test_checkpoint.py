"""A checkpoint does not depend on the lanes or the layout that it was saved from."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fpar
from tests.checkpoint import runs
from tests.checkpoint.runs import SPLIT, exactly, weights
from tests.helpers import randn, same


@pytest.fixture
def folder(lanes, tmp_path):
    """One folder for all the processes of a job."""
    names = [tmp_path / "checkpoint"]
    if fpar.distributed.process_count() > 1:
        dist.broadcast_object_list(names)
    return names[0]


@pytest.fixture
def odd(lanes):
    """Whether this is the last process of a job, which is the one that misbehaves."""
    if fpar.distributed.process_count() == 1:
        pytest.skip("it needs a job")
    return fpar.distributed.process_index() == fpar.distributed.process_count() - 1


LAYOUTS = {
    "plain": lambda lanes, tree: tree,
    "shard": lambda lanes, tree: fpar.shard(tree, lanes.devices),
    "scatter": lambda lanes, tree: fpar.scatter(tree, dim=SPLIT, **lanes.options),
    "replicate": lambda lanes, tree: fpar.replicate(tree, **lanes.options),
    "mixed": lambda lanes, tree: {
        **tree,
        "w": fpar.scatter(tree["w"], dim=1, sizes=(1, 0, 4), **lanes.options),
        "scale": fpar.shard(tree["scale"], lanes.devices),
    },
}


def laid_out(lanes, layout, seed=0):
    return LAYOUTS[layout](lanes, lanes.put(weights(seed)))


def stepped(lanes, layout, state, until):
    """Train with the one-device gradients, in the layout of the parameters."""
    for step in range(state["step"], until):
        whole = fpar.tree_map(torch.Tensor.detach, runs.unbroken(step)["params"])
        grads = lanes.put(torch.func.grad(runs.loss)(whole, runs.batch(step)))
        fpar.set_grads(state["params"], LAYOUTS[layout](lanes, grads))
        state["optimizer"].step()
        state["schedule"].step()
    return {**state, "step": until}


def kinds(lanes):
    return {torch.device(device).type for device in lanes.devices}


def pieces(tree):
    return [leaf.detach() for leaf in fpar.tree_leaves(tree)]


@pytest.mark.parametrize(("saved", "loaded"), list(itertools.product(LAYOUTS, LAYOUTS)))
def test_any_layout_loads_into_any_other(lanes, folder, saved, loaded):
    fpar.save(folder, {"params": laid_out(lanes, saved), "step": 7})
    params = laid_out(lanes, loaded, seed=1)
    result = fpar.load(folder, {"params": params, "step": None})
    exactly(pieces(params), pieces(laid_out(lanes, loaded)))
    assert result["step"] == 7
    assert all(a is b for a, b in zip(*map(fpar.tree_leaves, (result["params"], params))))


@pytest.mark.parametrize(
    ("saved", "loaded"), [*zip(LAYOUTS, [*LAYOUTS][1:]), ("mixed", "plain"), ("shard", "shard")]
)
def test_an_optimizer_and_its_schedule_resume_in_another_layout(lanes, folder, saved, loaded):
    if saved in ("replicate", "scatter") and len(kinds(lanes)) > 1:
        pytest.skip("each kind of device rounds AdamW's update differently, so the copies drift")
    fpar.save(folder, stepped(lanes, saved, runs.start(laid_out(lanes, saved)), 3))
    state = fpar.load(folder, runs.start(laid_out(lanes, loaded, seed=1)))
    expected = fpar.tree_map(torch.Tensor.detach, runs.unbroken(5)["params"])
    actual = stepped(lanes, loaded, state, 5)["params"]
    same(pieces(actual), pieces(LAYOUTS[loaded](lanes, lanes.put(expected))))


def test_a_sharded_run_ends_with_the_weights_of_an_unbroken_one(lanes, folder):
    fpar.save(folder, runs.train(runs.start(laid_out(lanes, "shard")), 3))
    state = runs.train(fpar.load(folder, runs.start(laid_out(lanes, "shard", seed=1))), 6)
    same(fpar.gather(state["params"]), runs.unbroken(6)["params"])


def test_a_mesh_with_tensor_parallelism_and_sharding_resumes_on_another(lanes, folder):
    def on_mesh(data, model, tree):
        devices = lanes.devices if in_job else [*lanes.devices, *lanes.devices]
        mesh = fpar.Mesh(devices[: data * model], data=data, model=model)
        dims = {name: fpar.Dims(model=dim) for name, dim in SPLIT.items()}
        return fpar.shard(fpar.scatter(lanes.put(tree), mesh, dim=dims), axis_name="data")

    def moments(state):
        own = state["optimizer"].state
        return [own[piece]["exp_avg"] for piece in fpar.tree_leaves(state["params"])]

    in_job = fpar.distributed.process_count() > 1
    shapes = [(1, 3), (3, 1), (2, 2)] if in_job else [(2, 3), (3, 2)]
    fpar.save(folder, run := runs.unbroken(2))
    for shape in shapes:
        if in_job and shape[0] * shape[1] != len(lanes.devices):
            continue
        fpar.save(folder, state := fpar.load(folder, runs.start(on_mesh(*shape, weights(1)))))
        exactly(fpar.gather(state["params"]), run["params"])
        whole = dict(zip(run["params"], moments(run)))
        exactly(moments(state), pieces(on_mesh(*shape, whole)))
    exactly(moments(fpar.load(folder, runs.start(weights(1)))), moments(run))


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2,), (0, 3), (4, 0), (1, 7), (2, 2, 5)])
def test_small_and_empty_leaves_survive(lanes, folder, shape):
    x = randn(*shape)
    fpar.save(folder, {"x": fpar.shard(lanes.put(x), lanes.devices)})
    exactly(fpar.load(folder, {"x": torch.zeros_like(x)})["x"], x)
    sharded = fpar.shard(lanes.put(torch.zeros_like(x)), lanes.devices)
    exactly(fpar.gather(fpar.load(folder, {"x": sharded})["x"]), x)


def test_tied_weights_stay_tied_and_have_one_state(lanes, folder):
    def start(w):
        params = fpar.shard(tied(w), lanes.devices)
        own = list(dict.fromkeys(fpar.tree_leaves(params)))
        return {"params": params, "optimizer": torch.optim.SGD(own, 1.0, momentum=0.5)}

    def step(state):
        for piece in state["optimizer"].param_groups[0]["params"]:
            piece.grad = piece.detach().sin()
        state["optimizer"].step()
        return state

    tied = lambda w: dict.fromkeys("ab", lanes.put(w))
    w = randn(5, 2)
    fpar.save(folder, step(start(w)))
    state = step(fpar.load(folder, start(randn(5, 2))))
    once = w - w.sin()
    same(fpar.gather(state["params"]), dict.fromkeys("ab", once - once.sin() - 0.5 * w.sin()))


def test_a_module_loads_into_pieces_and_back(lanes, folder):
    make = lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))
    (model := make())(torch.randn(6, 4))
    fpar.save(folder, {"model": model.to(lanes.home)})
    sharded = fpar.shard(lanes.put(dict(make().state_dict())), lanes.devices)
    fpar.save(folder, fpar.load(folder, {"model": sharded}))
    fresh = make().to(lanes.home)
    assert fpar.load(folder, {"model": fresh})["model"] is fresh
    exactly(fresh.state_dict(), model.state_dict())


def test_scattered_items_are_stored_in_their_order(lanes, folder):
    deal = lambda items: fpar.scatter(items, dim="items", **lanes.options)
    fpar.save(folder, {"names": deal(list("abcde"))})
    assert fpar.load(folder, {"names": None}) == {"names": list("abcde")}
    assert fpar.gather(fpar.load(folder, {"names": deal([""] * 5)})["names"]) == list("abcde")


def test_scattered_items_may_be_tensors(lanes, folder):
    items = [randn(n) for n in range(1, 6)]
    deal = lambda items: fpar.scatter(lanes.put(items), dim="items", **lanes.options)
    fpar.save(folder, {"x": deal(items)})
    zeros = lambda: [torch.zeros_like(x) for x in items]
    exactly(fpar.load(folder, {"x": zeros()})["x"], items)
    exactly(fpar.gather(fpar.load(folder, {"x": deal(zeros())})["x"], dim="items"), items)


def test_pieces_may_be_on_only_some_of_the_lanes(lanes, folder):
    fpar.save(folder, {"params": fpar.shard(lanes.put(weights()), lanes.devices[1:])})
    into = fpar.shard(lanes.put(weights(1)), lanes.devices[:2])
    exactly(fpar.gather(fpar.load(folder, {"params": into})["params"]), weights())


@pytest.mark.parametrize("value", [lambda i: torch.ones(2) * i, int], ids=["tensor", "number"])
def test_different_values_with_no_layout_are_refused(lanes, folder, value):
    own = fpar.parallel_apply(lambda: value(int(fpar.axis_index())), **lanes.options)
    with pytest.raises(ValueError, match=r"lanes have different (plain )?values for own"):
        fpar.save(folder, {"own": own})
    assert not folder.exists()


def test_replicas_that_have_drifted_are_reported(lanes, folder):
    drift = lambda x: x.add_(fpar.axis_index())
    copies = fpar.replicate(lanes.put(torch.zeros(2)), **lanes.options)
    copies = fpar.tree_map(torch.clone, copies)
    fpar.parallel_apply(drift, copies, streams=lanes.streams)
    with pytest.warns(UserWarning, match="copies of x differ"):
        fpar.save(folder, {"x": copies})
    exactly(fpar.load(folder, {"x": torch.ones(2)})["x"], torch.zeros(2))


def test_an_optimizers_own_state_dict_of_pieces_is_reported_in_a_job(lanes, folder, odd):
    state = runs.train(runs.start(laid_out(lanes, "shard")), 1)
    with pytest.warns(UserWarning, match=r"copies of optimizer\.state.* not its leaves or state_d"):
        fpar.save(folder, {"optimizer": state["optimizer"].state_dict()})


def test_pieces_wrapped_as_parameters_need_their_tree(lanes, folder):
    params = fpar.tree_map(nn.Parameter, laid_out(lanes, "shard"))
    with pytest.raises(ValueError, match=r"optimizer has a parameter .* not in the tree"):
        fpar.save(folder, {"optimizer": torch.optim.Adam(fpar.tree_leaves(params))})


def no_space(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("fault", ["disk", "value", "extra leaf", "dtype", "folder"])
def test_a_save_that_fails_in_one_process_fails_in_all(lanes, folder, odd, monkeypatch, fault):
    fpar.save(folder, {"params": laid_out(lanes, "shard")})
    tree, path = {"params": laid_out(lanes, "shard", seed=1)}, folder
    with monkeypatch.context() as patch:
        if odd and fault == "disk":
            patch.setattr(os, "fsync", no_space)
        if odd and fault == "value":
            tree["x"] = torch.ones(2).to_sparse()
        if odd and fault == "extra leaf":
            tree["x"] = torch.ones(2)
        if odd and fault == "dtype":
            tree = fpar.tree_map(torch.Tensor.float, tree)
        if odd and fault == "folder":
            path = folder.with_name("elsewhere")
        match = r"No space|x is not a dense|pieces of x|dtype of params|cannot see what process"
        with pytest.raises((OSError, RuntimeError, TypeError, ValueError), match=match):
            fpar.save(path, tree)
    fpar.distributed.init(timeout=20)
    exactly(fpar.load(folder, {"params": weights(2)})["params"], weights())
    fpar.save(folder, {"step": 1})
    assert len(os.listdir(folder)) == 2


@pytest.mark.parametrize("fault", ["missing", "another", "leaf", "object"])
def test_a_load_that_fails_in_one_process_changes_nothing_in_any(lanes, folder, odd, fault):
    for name, seed in ("checkpoint", 0), ("another", 2):
        tree = {"params": laid_out(lanes, "shard", seed), "own": runs.Average(version=2)}
        fpar.save(folder.with_name(name), tree)
    own = (runs.Fussy if odd and fault == "object" else runs.Average)(version=1)
    tree = {"params": laid_out(lanes, "shard", seed=1), "own": own}
    if odd and fault == "leaf":
        tree["x"] = torch.ones(2)
    path = folder.with_name(fault) if odd and fault in ("missing", "another") else folder
    match = r"no checkpoint at|different checkpoints|x is a tensor here|unknown version"
    with pytest.raises((OSError, RuntimeError, KeyError, ValueError), match=match):
        fpar.load(path, tree)
    fpar.distributed.init(timeout=20)
    exactly(fpar.gather(tree["params"]), weights(1))
    assert own.state == {"version": 1}
