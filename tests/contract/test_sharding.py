"""`shard`: the function sees whole tensors, and gradients come back in pieces."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

import fpar
from tests.helpers import TRANSFORMS, randn, same


class Net(nn.Module):
    """It has parameters that are tied, 0-d, unused, and shorter than the number of lanes."""

    def __init__(self, recompute=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 5), nn.Linear(5, 11)
        block = lambda: nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 2), nn.Tanh(), nn.Linear(2, 5))
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.scale, self.unused = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(4))
        self.head.weight, self.recompute = self.embed.weight, recompute

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.recompute else block(x))
        return self.head(x * self.scale)


def task(rows=7, dtype=torch.double, **options):
    torch.manual_seed(0)
    model = Net(**options).to(dtype)

    def loss(params, ids):
        return nn.functional.cross_entropy(functional_call(model, params, ids[:, 0]), ids[:, 1])

    return model, dict(model.named_parameters()), loss, torch.randint(11, (rows, 2))


def shard(lanes, tree):
    return fpar.shard(lanes.put(tree), lanes.devices)


def check_step(lanes, loss, params, batch, expected=None, **options):
    step = fpar.grad_and_value(loss, **lanes.options, **options)
    sharded = shard(lanes, params)
    expected = expected or torch.func.grad_and_value(loss)(params, batch)
    for _ in range(2):  # The second call fetches ahead in the order of the first.
        grads, value = step(sharded, lanes.put(batch))
        same((fpar.gather(grads), value), expected)


def test_pieces_are_detached_contiguous_copies_that_gather_to_the_whole(lanes):
    tree = {
        "rows": randn(3, 7).T.requires_grad_(),
        "wide": randn(1, 8),
        "short": randn(2),
        "scalar": torch.tensor(3),
        "empty": randn(0, 4),
        "name": "text",
    }
    before = fpar.tree_map(torch.clone, tree)
    sharded = shard(lanes, tree)
    whole = fpar.gather(sharded)
    assert whole.pop("name") == before.pop("name")
    same(whole, before)
    for piece in fpar.tree_leaves(sharded):
        assert piece.is_leaf and piece.is_contiguous() and piece.numel() <= 9
        assert piece.requires_grad == (piece.shape[1:] == (3,) and len(piece) > 1)
        piece.detach().zero_()
    same(tree["rows"], before["rows"])


@pytest.mark.parametrize("rows", [7, 2, 1])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 1}, {"micro_batch": 2}], ids=str)
def test_a_step_on_a_stock_module(lanes, rows, options):
    _, params, loss, batch = task(rows)
    check_step(lanes, loss, params, batch, **options)


def test_activation_checkpointing(lanes):
    _, params, plain, batch = task()
    _, _, loss, _ = task(recompute=True)
    params = fpar.tree_map(lambda p: p.detach() + 0.1, params)
    check_step(lanes, loss, params, batch, torch.func.grad_and_value(plain)(params, batch))


@pytest.mark.cpu_lanes
def test_autocast(lanes):
    _, params, loss, batch = task(dtype=torch.float32)
    step = fpar.grad_and_value(loss, **lanes.options)
    with torch.autocast("cpu"):
        grads, value = step(shard(lanes, params), batch)
        same((fpar.gather(grads), value), step(params, batch))
        expected = torch.func.grad_and_value(loss)(params, batch)
    same((fpar.gather(grads), value), expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("release", ["data", "meta"])
def test_training_ends_as_on_one_device_without_the_modules_own_weights(lanes, release):
    reference, plain, plain_loss, batch = task()
    model, params, loss, _ = task()
    params = shard(lanes, params)
    if release == "meta":
        model.to("meta")
        model.head.weight = model.embed.weight
    else:
        for param in model.parameters():
            param.data = torch.empty(0)
    optimizers = [torch.optim.AdamW(fpar.tree_leaves(tree), 0.1) for tree in (plain, params)]
    step = fpar.grad_and_value(loss, **lanes.options, materialize_grads=False)
    for _ in range(3):
        reference.zero_grad()
        plain_loss(plain, batch).backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        grads, norm = fpar.clip_by_global_norm(step(params, lanes.put(batch))[0], 0.5)
        fpar.set_grads(params, grads)
        for optimizer in optimizers:
            optimizer.step()
        same(norm, expected)
    same(fpar.gather(params), plain)


@pytest.mark.parametrize("rows", [7, 2])
@pytest.mark.parametrize("adapters", ["plain", "replicated", "sharded"])
def test_frozen_sharded_weights_under_adapters(lanes, adapters, rows):
    def loss(own, x, frozen):
        for w, (a, b) in zip(frozen, own):
            x = (x @ w.T + x @ a @ b).tanh()
        return x.square().mean()

    frozen, x = [randn(5, 5) for _ in range(3)], randn(rows, 5)
    own = [(randn(5, 1), randn(1, 5)) for _ in frozen]
    place = {"plain": lambda tree, _: tree, "replicated": fpar.replicate, "sharded": fpar.shard}
    step = fpar.grad_and_value(loss, **lanes.options)
    placed = place[adapters](lanes.put(own), lanes.devices)
    grads, value = step(placed, lanes.put(x), shard(lanes, frozen))
    if adapters != "plain":
        grads = fpar.gather(grads) if adapters == "sharded" else fpar.gather(grads, dim=None)
    same((grads, value), torch.func.grad_and_value(loss)(own, x, frozen))


@pytest.mark.parametrize("rows", [7, 2])
def test_a_tree_of_sharded_replicated_and_plain_parameters(lanes, rows):
    loss = lambda p, x: ((x @ p[0]).tanh() * p[1] + p[2]).square().mean()
    params, x = [randn(4, 5), randn(5), randn(5)], randn(rows, 4)
    w, scale, bias = lanes.put(params)
    mixed = [fpar.shard(w, lanes.devices), fpar.replicate(scale, lanes.devices), bias]
    grads, _ = fpar.grad_and_value(loss, **lanes.options)(mixed, lanes.put(x))
    same([fpar.gather(grads[0]), fpar.gather(grads[1], dim=None), grads[2]], grad(loss)(params, x))


ROUTES = {
    "reversed": [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]],
    "different": [[0], [1, 2, 1, 2, 1], [2, 0]],
    "none": [[], [0, 1, 2, 3], [3]],
}


@pytest.mark.parametrize("routes", ROUTES)
def test_lanes_may_use_different_weights_in_different_orders(lanes, routes):
    def follow(params, x, route):
        for i in route:
            x = (x @ params[i]).tanh()
        return x

    def whole(params, x):
        parts = zip(x.split([3, 2, 2]), ROUTES[routes])
        return torch.cat([follow(params, *part) for part in parts]).square().mean()

    loss = lambda p, x: follow(p, x, ROUTES[routes][fpar.axis_index()]).square().mean()
    params, x = [randn(5, 5) for _ in range(4)], randn(7, 5)
    check_step(lanes, loss, params, x, torch.func.grad_and_value(whole)(params, x))


def test_collectives_between_the_layers(lanes):
    def loss(params, x, total=fpar.psum):
        for w in params:
            x = (x @ w).tanh()
            x = x - total(x.sum(0)) / 7
        return x.pow(3).mean()

    params, x = [randn(5, 5) for _ in range(4)], randn(7, 5)
    # What the lanes learn from a call in which they differ must not put them out of step.
    uneven = lambda params, x: sum((x @ w).mean() for w in params[fpar.axis_index() :])
    fpar.grad_and_value(uneven, **lanes.options)(shard(lanes, params), lanes.put(x))
    check_step(lanes, loss, params, x, torch.func.grad_and_value(loss)(params, x, lambda x: x))


def test_lanes_that_reach_a_collective_with_different_weights_get_an_error(lanes):
    def loss(params, x):
        x = x * fpar.psum(params[1].sum())
        return fpar.psum((x @ params[0] if fpar.axis_index() else x).sum()).sin()

    step = fpar.grad_and_value(loss, **lanes.options)
    with pytest.raises(RuntimeError, match="sharded parameters"):
        step(shard(lanes, [randn(5, 5), randn(5, 5)]), lanes.put(randn(7, 5)))


def test_a_failing_lane_is_an_error_and_the_next_step_works(lanes):
    def failing(params, x):
        x = x @ params[0]
        if fpar.axis_index() == 1:
            raise KeyError("no such thing")
        return (x @ params[1]).sum()

    params, x = [randn(5, 5), randn(5, 5)], randn(7, 5)
    with pytest.raises((KeyError, RuntimeError), match="no such thing"):
        fpar.grad_and_value(failing, **lanes.options)(shard(lanes, params), lanes.put(x))
    check_step(lanes, lambda p, x: (x @ p[0] @ p[1]).mean(), params, x)


USES = {
    "views": lambda w, x: x @ w.T.flatten()[2:22].view(5, 4),
    "split": lambda w, x: sum(x @ part.T.sum(1) for part in w.chunk(2)),
    "rows": lambda w, x: sum(x * row for row in w),
    "index": lambda w, x: x @ w[torch.tensor([4, 0, 0])].T,
    "cast": lambda w, x: x @ w.float().double(),
    "written cast": lambda w, x: x @ w.float().mul_(2).double(),
    "written clone": lambda w, x: x @ w.clone().mul_(2),
    "like": lambda w, x: x @ (torch.ones_like(w) + w.new_ones(5) + w),
    "item": lambda w, x: x @ w * w[0, 0].item() * w.tolist()[1][1],
    "like a view": lambda w, x: x @ (w + torch.ones_like(w.T).T.view(25).sum()),
    "format": lambda w, x: x @ w * float(f"{w[0, 0]:.2f}"),
    "data": lambda w, x: x @ w @ w.data,
    "inner jvp": lambda w, x: torch.func.jvp(lambda x: (x @ w).sin(), (x,), (x,))[1],
    "detach": lambda w, x: x @ w @ w.detach(),
    "cat": lambda w, x: x @ torch.cat([w, w.T], 1),
    "inner derivative": lambda w, x: vmap(grad(lambda row: (row @ w).sin().sum()))(x),
}


@pytest.mark.parametrize("use", USES)
def test_a_sharded_tensor_acts_as_a_whole_one(lanes, use):
    loss = lambda w, x: USES[use](w, x).sin().mean()
    w, x = randn(5, 5, requires_grad=True), randn(7, 5)
    (expected,) = torch.autograd.grad(value := loss(w, x), w)
    step = fpar.grad_and_value(loss, **lanes.options)
    grads, actual = step(shard(lanes, w), lanes.put(x))
    same((fpar.gather(grads), actual), (expected, value), atol=1e-6, rtol=1e-6)


@pytest.mark.cpu_lanes
def test_a_sparse_gradient_comes_back_dense(lanes):
    loss = lambda w, ids, sparse=True: nn.functional.embedding(ids, w, sparse=sparse).sin().mean()
    w, ids = randn(5, 4), torch.randint(5, (7,))
    check_step(lanes, loss, w, ids, torch.func.grad_and_value(loss)(w, ids, False))


MAPS = {
    "data_parallel": lambda f, w, x, lanes: fpar.data_parallel(f, w, x, **lanes.options),
    "spmd": lambda f, w, x, lanes: fpar.spmd(f, in_dims=(None, 0), **lanes.options)(w, x),
    "parallel_apply": lambda f, w, x, lanes: fpar.gather(
        fpar.parallel_apply(f, w, fpar.scatter(x, lanes.devices), streams=lanes.streams)
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("rows", [7, 2])
@pytest.mark.parametrize("kind", MAPS)
def test_every_map(lanes, kind, rows, mode):
    model, params, _, batch = task(rows)
    f, sharded = lambda p, ids: functional_call(model, p, ids), shard(lanes, params)
    with mode():
        same(MAPS[kind](f, sharded, lanes.put(batch), lanes), model(batch))


def test_a_returned_weight_outlives_the_call(lanes):
    w = randn(5, 4)
    with torch.no_grad():
        returned = fpar.spmd(lambda w: w.T, out_dims=None, **lanes.options)(shard(lanes, w))
    assert type(returned) is torch.Tensor
    same(returned, w.T)


def test_backward_after_a_map_fills_the_pieces(lanes):
    w, x = randn(5, 4, requires_grad=True), randn(7, 5)
    sharded, f = shard(lanes, w), lambda w, x: (x @ w).sin()
    fpar.data_parallel(f, sharded, lanes.put(x), **lanes.options).sum().backward()
    f(w, x).sum().backward()
    same(fpar.gather(fpar.tree_map(lambda piece: piece.grad, sharded)), w.grad)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rows", [7, 2])
def test_transforms_around_a_map(lanes, transform, rows):
    f = lambda w, x: (x @ w).tanh()
    split = lambda w, x: fpar.data_parallel(f, fpar.shard(w, lanes.devices), x, **lanes.options)
    w, x = randn(4, 2), randn(rows, 4)
    same(TRANSFORMS[transform](split)(*lanes.put((w, x))), TRANSFORMS[transform](f)(w, x))


def test_the_gradient_of_a_gradient(lanes):
    loss = lambda w, x: (x @ w).sin().mean()
    w, x = randn(5, 4), randn(7, 5)
    step = fpar.grad_and_value(loss, **lanes.options)
    penalty = lambda sharded: fpar.gather(step(sharded, lanes.put(x))[0]).square().sum()
    expected = grad(lambda w: grad(loss)(w, x).square().sum())(w)
    same(grad(lambda w: penalty(fpar.shard(w, lanes.devices)))(lanes.put(w)), expected)
    same(fpar.gather(grad(penalty)(shard(lanes, w))), expected)


def test_a_gradient_penalty_inside_the_loss(lanes):
    def loss(w, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad((x @ w[0]).tanh().matmul(w[1]).sum(), x, create_graph=True)
        return slope.square().mean()

    w, x = [randn(5, 4, requires_grad=True), randn(4, requires_grad=True)], randn(7, 5)
    check_step(lanes, loss, w, x, (list(torch.autograd.grad(loss(w, x), w)), loss(w, x)))


WRITES = {
    "all": lambda w: w.mul_(2),
    "view": lambda w: w[0].zero_(),
    "data": lambda w: (setattr(w, "data", w * 2), w)[1],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_sharded_tensor_is_an_error_and_changes_nothing(lanes, mode, write):
    w = randn(5, 4)
    sharded = shard(lanes, {"w": w})
    with mode(), pytest.raises(RuntimeError, match="in place, but it is sharded"):
        fpar.data_parallel(lambda p, x: x * write(p["w"]).sum(), sharded, lanes.put(randn(7)))
    same(fpar.gather(sharded), {"w": w})


def test_sharded_batch_norm_statistics_are_not_silently_left_unchanged(lanes):
    model = nn.BatchNorm1d(4, affine=False)
    buffers = shard(lanes, {"running_mean": model.running_mean, "running_var": model.running_var})
    f = lambda state, x: nn.functional.batch_norm(x, **state, training=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"running_mean.*in place"):
        fpar.data_parallel(f, buffers, lanes.put(torch.randn(7, 4)))


def test_a_sharded_tensor_that_is_kept_cannot_be_used_later(lanes):
    kept = []
    with torch.no_grad():
        fpar.parallel_apply(kept.append, shard(lanes, {"w": randn(5)}))
    assert "size=(5,)" in repr(kept[0]["w"])
    with pytest.raises(RuntimeError, match=r"\['w'\] is sharded, and was used while"):
        kept[0]["w"] + 1


@pytest.mark.cpu_lanes
def test_a_loss_that_uses_the_modules_own_weights_is_an_error(lanes):
    model = nn.Linear(4, 1)
    step = fpar.grad_and_value(lambda params, x: model(x).mean(), **lanes.options)
    with pytest.raises((ValueError, RuntimeError), match="does not use its params"):
        step(shard(lanes, dict(model.named_parameters())), torch.randn(7, 4))


@pytest.mark.one_process
def test_the_checker_takes_sharded_parameters(lanes):
    params, x = shard(lanes, randn(5, 4, requires_grad=True)), lanes.put(randn(7, 5))
    fpar.testing.assert_matches_one_device(lambda w, x: x @ w, params, x)
    with pytest.raises(AssertionError):
        fpar.testing.assert_matches_one_device(lambda w, x: (x - x.mean(0)) @ w, params, x)


@pytest.mark.cpu_lanes
def test_a_loss_that_has_no_values_is_a_clear_error(lanes):
    step = fpar.grad_and_value(lambda w, x: (x @ w).mean() * torch.ones((), device="meta"))
    with pytest.raises((ValueError, RuntimeError), match="Release only the parameters"):
        step(shard(lanes, randn(5, 4)), randn(7, 5))


@pytest.mark.one_process
def test_sharding_inside_a_loss_is_differentiated(lanes):
    loss = lambda w, x: (x @ fpar.gather(fpar.shard(w, ["cpu"] * 3), x.device)).sin().mean()
    w, x = randn(5, 4), randn(7, 5)
    grads, _ = fpar.grad_and_value(loss, **lanes.options)(*lanes.put((w, x)))
    same(grads, grad(lambda w: (x @ w).sin().mean())(w))


@pytest.mark.cpu_lanes
@pytest.mark.eager_only
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformers_fast_path_in_inference_mode(lanes):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(7, 4, 8), torch.arange(4).expand(7, 4) > 2
    f = lambda p, batch: functional_call(model, p, batch[0], {"src_key_padding_mask": batch[1]})
    sharded = shard(lanes, dict(model.named_parameters()))
    with torch.inference_mode():
        actual = fpar.data_parallel(f, sharded, (x, padding))
        same(actual[:, :3], model(x, src_key_padding_mask=padding)[:, :3])


def test_bad_input(lanes):
    errors, w = (TypeError, ValueError, RuntimeError), lanes.put(randn(5, 4))
    for tree, options, message in [
        ({"m": nn.Linear(2, 2)}, {}, r"shard: params\['m'\] is a Linear.*named_parameters"),
        ({"w": w.to("meta")}, {}, r"\['w'\] is not a dense tensor.*before you release"),
        (fpar.shard(w, lanes.devices), {}, "sharded already"),
        (fpar.scatter(w, lanes.devices), {}, "is split over the lanes already"),
        (w, {"axis_name": "rows"}, "axis_name names the axis 'rows'"),
    ]:
        with pytest.raises(errors, match=message):
            fpar.shard(tree, lanes.devices, **options)
    with pytest.raises(errors, match=r"reduce: .* Join them with fpar\.gather"):
        fpar.reduce(fpar.shard(w, lanes.devices))
    with pytest.raises(errors, match=r"is from fpar\.shard, which is for weights"):
        fpar.data_parallel(lambda _, x: x, (), fpar.shard(w, lanes.devices))
    with torch.no_grad(), pytest.raises(errors, match="shape"):
        fpar.parallel_apply(torch.sum, fpar.tree_map(torch.flatten, fpar.shard(w, lanes.devices)))
