"""Gradients follow the layout of their parameters."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, grad_and_value

import fpar
from tests.helpers import randn, same
from tests.state import hear_from, warned_once

DIMS = {"w": 1, "b": None, "unused": 0}


def whole_loss(params, x):
    return (x @ params["w"] + params["b"]).sin().mean()


def piece_loss(params, x):
    return whole_loss({**params, "w": fpar.all_gather(params["w"], dim=1, tiled=True)}, x)


def weights(columns=5):
    return {"w": randn(3, columns), "b": randn(columns), "unused": randn(columns)}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 8])
@pytest.mark.parametrize("columns", [2, 5, 6])
def test_a_piece_gets_its_own_gradient_and_a_replica_the_sum(lanes, columns, rows, create_graph):
    params = weights(columns)
    pieces = fpar.scatter(lanes.put(params), dim=DIMS, **lanes.options)
    step = fpar.grad_and_value(piece_loss, create_graph=create_graph, streams=lanes.streams)
    for x in randn(3, rows, 3):
        grads, value = step(pieces, lanes.put(x))
        expected, expected_value = grad_and_value(whole_loss)(params, x)
        same((fpar.gather(grads, dim=DIMS), value), (expected, expected_value))
        # The gradients come first, so that their layout is the one that is kept.
        pieces = fpar.tree_map(lambda g, p: (p - g).detach(), grads, pieces)
        params = fpar.tree_map(torch.sub, params, expected)
    hear_from(lanes)


def test_pieces_replicas_and_plain_tensors_mix(lanes):
    params, x = weights(), randn(8, 3)
    mixed = lanes.put(params)
    mixed["w"] = fpar.scatter(mixed["w"], dim=1, sizes=(1, 0, 4), **lanes.options)
    mixed["unused"] = fpar.replicate(mixed["unused"], **lanes.options)
    step = fpar.grad_and_value(piece_loss, materialize_grads=False, streams=lanes.streams)
    grads, _ = step(mixed, lanes.put(x))
    expected = {**grad(whole_loss)(params, x), "unused": None}
    same(fpar.gather(grads, dim={"w": 1, "unused": None}), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_tensor_parallel_weights_train_on_a_batch_that_is_not_split(lanes, reduction):
    def loss(params, x, total=fpar.psum):
        y = total(F.gelu(x @ params["w1"]) @ params["w2"]) + params["b"]
        return getattr(y.square(), reduction)()

    params, x = {"w1": randn(3, 7), "w2": randn(7, 2), "b": randn(2)}, randn(4, 3)
    dims = {"w1": 1, "w2": 0, "b": None}
    pieces = fpar.scatter(lanes.put(params), dim=dims, **lanes.options)
    step = fpar.grad_and_value(loss, in_dims=None, reduction=reduction, streams=lanes.streams)
    grads, value = step(pieces, lanes.put(x))
    same((fpar.gather(grads, dim=dims), value), grad_and_value(loss)(params, x, lambda y: y))


def test_a_lane_with_no_rows_still_serves_its_frozen_piece(lanes):
    params, x = weights(), randn(2, 3)
    piece = fpar.scatter(lanes.put(params["w"]), dim=1, **lanes.options)
    loss = lambda b, x, w: piece_loss({"w": w, "b": b}, x)
    got = fpar.grad_and_value(loss, streams=lanes.streams)(*lanes.put((params["b"], x)), piece)
    same(got, (grad(whole_loss)(params, x)["b"], whole_loss(params, x)))
    rows = lambda w, x: x @ fpar.all_gather(w, dim=1, tiled=True)
    same(fpar.data_parallel(rows, piece, lanes.put(x), streams=lanes.streams), x @ params["w"])


def test_second_derivatives_through_pieces(lanes):
    def split(params, x):
        pieces = fpar.scatter(params, dim=DIMS, **lanes.options)
        grads, _ = fpar.grad_and_value(piece_loss, streams=lanes.streams)(pieces, x)
        return fpar.gather(grads, dim=DIMS)

    norm = lambda f: lambda p, x: sum(g.square().sum() for g in f(p, x).values())
    params, x = weights(), randn(8, 3)
    same(grad(norm(split))(*lanes.put((params, x))), grad(norm(grad(whole_loss)))(params, x))


def test_pieces_that_lost_their_layout_get_a_warning_and_like_puts_it_back(lanes):
    params, x = weights(6), randn(8, 3)
    del params["unused"]
    dims = {"w": 1, "b": None}
    pieces = fpar.scatter(lanes.put(params), dim=dims, **lanes.options)
    bare = fpar.parallel_apply(lambda own: dict(reversed(own.items())), pieces)
    step = fpar.grad_and_value(piece_loss, streams=lanes.streams)
    grads, _ = step(fpar.Shards(bare, bare.devices, like=pieces), lanes.put(x))
    same(fpar.gather(grads, dim=dims), grad(whole_loss)(params, x))
    with warned_once(lanes, r"different values for params\['w'\], but.*like="):
        step(bare, lanes.put(x))


def test_replicas_that_drift_get_a_warning(lanes):
    replicas = fpar.replicate(lanes.put(weights()), **lanes.options)
    step = fpar.grad_and_value(whole_loss, streams=lanes.streams)
    drift = lambda own: {**own, "b": own["b"] + 1e-9 * fpar.axis_index()}
    with warned_once(lanes, r"different values for params\['b'\]"):
        for x in randn(3, 8, 3):
            step(replicas, lanes.put(x))
            replicas = fpar.Shards(
                fpar.parallel_apply(drift, replicas), lanes.devices, like=replicas
            )


def test_the_checker_takes_pieces(lanes):
    pieces = fpar.scatter(lanes.put(weights()), dim=DIMS, **lanes.options)
    options = {"out_dims": "mean", "streams": lanes.streams}
    fpar.testing.assert_matches_one_device(piece_loss, pieces, lanes.put(randn(8, 3)), **options)
