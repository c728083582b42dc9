"""Which `Shards` have a layout, and that it survives being stored."""

import copy
import io
import pickle

import pytest
import torch

import fpar
from tests.helpers import CPUS, same
from tests.pages import ROOT

X = torch.arange(12.0).view(4, 3)


def pieces():
    return fpar.scatter({"w": torch.arange(3.0), "b": torch.ones(())}, CPUS)


def gradient(shards):
    def loss(params, x):
        return (x @ fpar.all_gather(params["w"], tiled=True) * params["b"]).mean()

    return fpar.gather(fpar.grad_and_value(loss)(shards, X)[0])["w"]


def saved_and_loaded(shards):
    torch.save(shards, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def without_layout(shards):
    return fpar.Shards(list(shards), shards.devices)


@pytest.mark.parametrize(
    "through",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda shards: pickle.loads(pickle.dumps(shards)),
        lambda shards: fpar.tree_map(torch.maximum, shards, without_layout(shards)),
        lambda shards: fpar.Shards(list(shards), CPUS, like=shards),
        lambda shards: torch.func.grad(
            lambda s: sum(x.square().sum() / 2 for x in fpar.tree_leaves(s))
        )(shards),
        lambda shards: torch.func.jvp(lambda s: s, (shards,), (without_layout(shards),))[1],
        lambda shards: fpar.replicate(shards),
        lambda _: next(iter(fpar.prefetch([{"w": torch.arange(3.0), "b": torch.ones(())}], CPUS))),
        lambda _: torch.load(ROOT / "tests/stored/shards-2.pt"),
    ],
)
def test_the_layout_is_kept(through):
    same(gradient(through(pieces())), X.mean(0))


@pytest.mark.parametrize(
    "through",
    [
        without_layout,
        lambda shards: fpar.parallel_apply(lambda own: own, shards),
        lambda shards: fpar.spmd(lambda own: own, out_dims="keep")(shards),
        lambda shards: fpar.tree_map(torch.maximum, without_layout(shards), shards),
    ],
)
def test_other_shards_have_none(through):
    with pytest.warns(UserWarning, match=r"params\['w'\].*like="):
        gradient(through(pieces()))


def test_a_leaf_that_changes_shape_loses_its_layout():
    shards = fpar.tree_map(lambda t: t[:, None], fpar.scatter(torch.arange(7.0), CPUS))
    with pytest.raises(ValueError, match=r"\(3, 1\) in the first lane.*like="):
        fpar.grad_and_value(lambda w, x: w.sum() * x.mean())(shards, X)


def test_items_are_pieces():
    experts = fpar.scatter(list(torch.arange(3.0)), CPUS, dim="items")
    grads, _ = fpar.grad_and_value(lambda own, x: own[0] * x.sum(), reduction="sum")(experts, X)
    same(fpar.gather(grads, dim="items"), [piece.sum() for piece in X.tensor_split(3)])


@pytest.mark.parametrize(
    "values, like, error, message",
    [
        (list(pieces()), [1], TypeError, "like must be Shards"),
        (list(pieces()), pieces()[:2], ValueError, "like has 2 entries"),
        ([{"w": torch.ones(2)}] * 3, pieces(), ValueError, r"values\[i\]\['w'\] does not have"),
        ([{"v": torch.ones(1)}] * 3, pieces(), ValueError, r"values\[i\]\['v'\] does not have"),
    ],
)
def test_like_must_fit(values, like, error, message):
    with pytest.raises(error, match=f"Shards: {message}"):
        fpar.Shards(values, CPUS, like=like)


def test_replicas_are_checked_again_after_many_steps():
    replicas = fpar.replicate(torch.ones(3), CPUS)
    step = fpar.grad_and_value(lambda w, x: (x @ w).mean())
    for _ in range(300):
        step(replicas, X)
    replicas[2][0] = -1
    with pytest.warns(UserWarning, match="different values for params"):
        for _ in range(256):
            step(replicas, X)
