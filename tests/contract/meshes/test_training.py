import pytest
import torch
import torch.nn.functional as F
from torch.func import grad_and_value
from torch.utils.checkpoint import checkpoint

import fpar
from fpar import Dims
from tests.helpers import OUTERMOST, Batch, randn, same

# The data axis splits `w1` too, as in ZeRO, and the loss gathers it.
DIMS = {"g": None, "w1": Dims(data=0, model=1), "w2": Dims(model=0), "b": None}


def weights():
    return {"g": randn(5), "w1": randn(5, 7), "w2": randn(7, 5), "b": randn(5)}


def one_device(p, x, total=lambda y: y):
    return (x + total((x * p["g"] @ p["w1"]).tanh() @ p["w2"]) + p["b"]).sin().square()


def in_lane(p, x):
    w1 = fpar.all_gather(p["w1"], "data", tiled=True)
    return one_device({**p, "w1": w1}, x, lambda y: fpar.psum(y, "model"))


def skip_if_unsupported(outer, has_empty_lanes):
    if outer == "double backward" and has_empty_lanes and fpar.distributed.process_count() > 1:
        pytest.skip("in a job, a second backward cannot pass through a lane with no rows")


def gathered(result):
    return fpar.gather(result[0]), result[1]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("rows", [9, 1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_are_those_of_one_device(lanes, mesh, reduction, rows, create_graph):
    reduced = lambda fn: lambda p, x: getattr(fn(p, x), reduction)()
    p, x = weights(), randn(rows, 5)
    step = fpar.grad_and_value(reduced(in_lane), reduction=reduction, create_graph=create_graph)
    for _ in range(2):  # A job plans its buckets in the first step.
        actual = step(fpar.scatter(lanes.put(p), mesh, dim=DIMS), lanes.put(x))
        same(gathered(actual), grad_and_value(reduced(one_device))(p, x))


@pytest.mark.parametrize("rows", [3, 1])
@pytest.mark.parametrize("outer", OUTERMOST)
def test_transforms_around_a_step(lanes, mesh, outer, rows):
    skip_if_unsupported(outer, rows == 1)
    p = weights()
    flat = lambda grads: torch.cat([grad.flatten() for grad in grads.values()])
    scaled = lambda w: {name: leaf.to(w.device) * w[i] for i, (name, leaf) in enumerate(p.items())}
    step = fpar.grad_and_value(lambda p, x: in_lane(p, x).mean(), create_graph=True)

    def split(w, x):
        return flat(fpar.gather(step(fpar.scatter(scaled(w), mesh, dim=DIMS), x)[0], lanes.home))

    whole = lambda w, x: flat(torch.func.grad(lambda p: one_device(p, x).mean())(scaled(w)))
    w, x = randn(4), randn(rows, 5)
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), OUTERMOST[outer](whole)(w, x))


@pytest.mark.parametrize("rows", [11, 3])
@pytest.mark.parametrize("outer", ["none", "grad", "jvp", "vmap", "double backward"])
def test_three_axes(lanes, make_mesh, rows, outer):
    skip_if_unsupported(outer, rows == 3)
    mesh, p = make_mesh(replica=2, data=2, model=2), weights()
    options = {"in_dims": Dims(replica=0, data=0), "create_graph": outer != "none"}
    step = fpar.grad_and_value(lambda p, x: in_lane(p, x).mean(), **options)
    scaled = lambda w: {name: leaf.to(w.device) * w[i] for i, (name, leaf) in enumerate(p.items())}
    flat = lambda grads: torch.cat([grad.flatten() for grad in grads.values()])

    def split(w, x):
        return flat(fpar.gather(step(fpar.scatter(scaled(w), mesh, dim=DIMS), x)[0], lanes.home))

    whole = lambda w, x: flat(torch.func.grad(lambda p: one_device(p, x).mean())(scaled(w)))
    w, x = randn(4), randn(rows, 5)
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), OUTERMOST[outer](whole)(w, x))


def test_an_optimizer_keeps_the_copies_equal(lanes, mesh):
    p, loss = weights(), lambda fn: lambda p, x: fn(p, x).mean()
    pieces = fpar.scatter(lanes.put(p), mesh, dim=DIMS)
    step, descend = fpar.grad_and_value(loss(in_lane)), lambda p, g: p - 0.1 * g
    for x in randn(4, 7, 5):
        pieces = fpar.tree_map(descend, pieces, step(pieces, lanes.put(x))[0])
        p = fpar.tree_map(descend, p, torch.func.grad(loss(one_device))(p, x))
    same(fpar.gather(pieces), p)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_micro_batches_may_use_collectives_on_the_other_axes(lanes, mesh, resident, reduction):
    def loss(p, batch, total=lambda y: y):
        y = one_device(p, batch.x.T, total) * batch.y
        return getattr(y, reduction)(), y

    p, batch = weights(), Batch(randn(5, 9), randn(5))
    pieces = fpar.scatter(lanes.put(p), mesh, dim={**DIMS, "w1": Dims(model=1)})
    inputs, options = lanes.put(batch), {"in_dims": Batch(1, None)}
    if resident:  # The layout says where the rows are.
        inputs, options = fpar.scatter(inputs, mesh, dim=options["in_dims"]), {}
    step = fpar.grad_and_value(loss, has_aux=True, micro_batch=2, reduction=reduction, **options)
    actual = step(pieces, inputs, lambda y: fpar.psum(y, "model"))
    same(gathered(actual), grad_and_value(loss, has_aux=True)(p, batch))


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_a_second_batch_axis_may_split_the_sequence(lanes, mesh, micro_batch):
    loss = lambda w, batch: (batch.x @ w - batch.y[:, None]).square().mean()
    w, batch = randn(2), Batch(randn(7, 5, 2), randn(7))
    options = {"in_dims": Batch(Dims(data=0, model=1), 0), "micro_batch": micro_batch}
    step = fpar.grad_and_value(loss, devices=mesh, **options)
    same(step(*lanes.put((w, batch))), grad_and_value(loss)(w, batch))


def test_weight_counts_each_slice_once(lanes, mesh):
    def loss(p, batch, fn=one_device):
        return (fn(p, batch.x) * batch.y).sum() / batch.y.sum()

    p, batch = weights(), Batch(randn(7, 5), (randn(7, 5) > 0).double())
    step = fpar.grad_and_value(loss, weight=lambda batch: batch.y.sum())
    actual = step(fpar.scatter(lanes.put(p), mesh, dim=DIMS), lanes.put(batch), in_lane)
    same(gathered(actual), grad_and_value(loss)(p, batch))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_with_nothing_split_all_lanes_compute_one_loss(lanes, mesh, reduction):
    p, x = weights(), randn(4, 5)
    step = fpar.grad_and_value(lambda p, x: in_lane(p, x).sum(), in_dims=None, reduction=reduction)
    actual = step(fpar.scatter(lanes.put(p), mesh, dim=DIMS), lanes.put(x))
    same(gathered(actual), grad_and_value(lambda p: one_device(p, x).sum())(p))


def test_a_piece_that_only_one_slice_uses_gets_that_gradient(lanes, mesh):
    def loss(p, x):
        uses_it = fpar.axis_index("data") == 1
        return x.sum() * (fpar.psum(p["some"].sum(), "model") if uses_it else p["all"].sum())

    p, x = {"some": randn(4), "none": randn(4), "all": randn(2)}, randn(5)
    dims = {"some": Dims(model=0), "none": Dims(model=0), "all": None}
    step = fpar.grad_and_value(loss, reduction="sum", materialize_grads=False)
    for _ in range(2):
        grads = fpar.gather(step(fpar.scatter(lanes.put(p), mesh, dim=dims), lanes.put(x))[0])
        assert grads.pop("none") is None
        same(grads, {"some": x[3:].sum().expand(4), "all": x[:3].sum().expand(2)})


@pytest.mark.parametrize("how", ["step", "create_graph", "grad of a map"])
def test_pipeline_stages_may_differ_in_structure(lanes, mesh, how):
    stages = [{"w": randn(2, 4)}, {"w": randn(4, 3), "b": randn(3)}, {"v": (randn(3, 1),)}]
    layers = [
        lambda p, h: h @ p["w"],
        lambda p, h: h.tanh() @ p["w"] + p["b"],
        lambda p, h: (h.sin() @ p["v"][0]).square().mean(),
    ]

    def loss(own, h):
        stage = fpar.axis_index("model")
        for turn, layer in enumerate(layers[:2]):
            out = layer(own[0], h) if stage == turn else h.new_zeros(0)
            h = fpar.ppermute(out, "model", perm=[(turn, turn + 1)])
        return fpar.psum(layers[2](own[0], h) if stage == 2 else h.new_zeros(()), "model")

    def whole(stages, h):
        for layer, p in zip(layers, stages):
            h = layer(p, h)
        return h

    pieces, x = fpar.scatter(lanes.put(stages), mesh, dim=Dims(model="items")), randn(5, 2)
    if how == "grad of a map":
        split = lambda stages: fpar.scatter(stages, mesh, dim=Dims(model="items"))
        mean = lambda stages: fpar.data_parallel(loss, split(stages), lanes.put(x), out_dims="mean")
        actual = grad_and_value(mean)(lanes.put(stages))
    else:
        step = fpar.grad_and_value(loss, create_graph=how == "create_graph")
        actual = gathered(step(pieces, lanes.put(x)))
    same(actual, grad_and_value(whole)(stages, x))


def test_a_pipeline_stage_may_have_no_parameters(lanes, mesh):
    def loss(own, h):
        for turn in range(3):
            h = h @ own[0] if own and turn == fpar.axis_index("model") else h
            h = fpar.ppermute(h, "model", perm=[(turn, (turn + 1) % 3)])
        return fpar.pbroadcast(h.sum(), "model", source=0)

    layers, x = [randn(2, 2), randn(2, 2)], randn(5, 2)
    pieces = fpar.scatter(lanes.put(layers), mesh, dim=Dims(model="items"))
    actual = fpar.grad_and_value(loss, reduction="sum")(pieces, lanes.put(x))
    same(gathered(actual), grad_and_value(lambda w: (x @ w[0] @ w[1]).sum())(layers))


@pytest.mark.parametrize("change", [lambda x: x, lambda x: x.repeat(1, 2)], ids=["same", "wider"])
def test_a_resident_batch_may_be_on_a_later_axis(lanes, make_mesh, change):
    mesh, loss = make_mesh(model=2, data=3), lambda w, batch: (w * batch[0]).sin().sum()
    w, batch = randn(), (randn(7, 2), list("abcdefg"))
    shards = fpar.tree_map(change, fpar.scatter(lanes.put(batch), mesh, dim=Dims(data=0)))
    actual = fpar.grad_and_value(loss, reduction="sum", micro_batch=2)(lanes.put(w), shards)
    same(actual, grad_and_value(loss)(w, (change(batch[0]),)))


def test_vmap_over_an_ensemble_of_pieces(lanes, mesh):
    loss = lambda w, x, total=lambda y: y: total((x @ w).sin().sum(1)).mean()
    ensemble, x, dims = randn(2, 4, 7), randn(5, 4), Dims(model=2)
    step = lambda w: fpar.grad_and_value(loss)(w, lanes.put(x), lambda y: fpar.psum(y, "model"))[0]
    grads = torch.vmap(step)(fpar.scatter(lanes.put(ensemble), mesh, dim=dims))
    same(fpar.gather(grads), torch.vmap(torch.func.grad(loss), (0, None))(ensemble, x))


@pytest.mark.cpu_lanes
class TestRandomDraws:
    EACH = Dims(data="stack", model="stack")

    def test_lanes_with_the_same_rows_draw_alike_after_draws_of_different_sizes(self, mesh):
        def fn(generator):
            for source in None, generator:
                torch.rand(1 + 20 * fpar.axis_index("model"), generator=source)
            return torch.stack([torch.rand(4), torch.rand(4), torch.rand(4, generator=generator)])

        mapped = fpar.spmd(fn, devices=mesh, in_dims=None, out_dims=self.EACH)
        generator = torch.Generator().manual_seed(1)
        first, second = mapped(generator), mapped(generator)
        assert torch.equal(first, first[:, :1].expand_as(first))
        assert len(torch.cat([first, second]).unique()) == 2 * 2 * 3 * 4
        torch.manual_seed(0)
        assert torch.equal(mapped(generator.manual_seed(1)), first)

    def test_lanes_with_different_rows_draw_differently(self, mesh):
        options = {"in_dims": Dims(data=0, model=0), "out_dims": self.EACH}
        draws = fpar.data_parallel(lambda *_: torch.rand(2), (), randn(6), mesh, **options)
        assert len(draws.unique()) == 12

    @pytest.mark.eager_only
    @pytest.mark.parametrize("inside", [True, False])
    def test_a_checkpoint_repeats_the_draws(self, mesh, inside):
        def block(p, x):
            hidden = F.dropout(F.dropout(x, 0.3) @ p["w1"], 0.3)
            return F.dropout(fpar.psum(hidden @ p["w2"], "model"), 0.3).sin().mean()

        def gradients(fn):
            torch.manual_seed(1)
            pieces = fpar.scatter(p, mesh, dim={"w1": Dims(model=1), "w2": Dims(model=0)})
            if inside:
                return fpar.gather(fpar.grad_and_value(fn)(pieces, x)[0])
            loss = fpar.data_parallel(fn, pieces, x, out_dims="mean")
            return torch.autograd.grad(loss, list(p.values()))

        p, x = {"w1": randn(5, 7).requires_grad_(), "w2": randn(7, 5).requires_grad_()}, randn(9, 5)
        recomputed = lambda p, x: checkpoint(block, p, x, use_reentrant=False)
        same(gradients(recomputed), gradients(block))


def test_dropout_keeps_replicated_activations_equal_on_one_kind_of_device(lanes, mesh):
    if len({device.type for device in mesh}) > 1:
        pytest.skip("different kinds of device have different generators")

    def fn(w, x):
        return F.dropout(fpar.psum(F.dropout(x @ w).sum(1, keepdim=True), "model") * x)

    pieces = fpar.scatter(lanes.put(randn(50, 7)), mesh, dim=Dims(model=1))
    y = fpar.data_parallel(fn, pieces, lanes.put(randn(9, 50)))  # It raises if the copies differ.
    assert 0.35 < (y == 0).double().mean() < 0.65
