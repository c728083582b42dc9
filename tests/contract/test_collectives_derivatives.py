import zlib

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import fpar
from tests.collectives.definitions import CASES, stacked
from tests.contract.conftest import ON_ACCELERATOR
from tests.helpers import OUTERMOST, TRANSFORMS, randn, same


def pmap(lanes, fn, **options):
    mapped = fpar.pmap(fn, **options, **lanes.options)
    # Under torch.func, a plain `to` cannot cross devices.
    return lambda *args: fpar.gather([mapped(*args)], lanes.home)


def in_a_lane(names):
    """A function of one lane's `w` (2) and `x` (3, 2) that is curved before and after each."""

    def f(w, x):
        y = (w * x).sin()
        return torch.stack([(CASES[name][0](y) * w[0]).cos().sum() for name in names])

    return f


def in_all_lanes(names):
    """The same, by the definitions, with the lanes along the first dimension."""

    def f(w, x):
        y = (w[:, None] * x).sin()
        each = [stacked(CASES[name][1])(y).flatten(1) for name in names]
        return torch.stack([(z * w[:, :1]).cos().sum(1) for z in each], 1)

    return f


def _same_tangent_in_each_lane(f):
    return lambda w, x: jacfwd(lambda t: f(w + t, x))(w.new_zeros(2))


INNER = {**TRANSFORMS, "grad of grad": lambda f: TRANSFORMS["grad"](TRANSFORMS["grad"](f))}

# What a transform in every lane amounts to. Lanes' cotangents add up, and their bases coincide.
AS_A_WHOLE = {
    **INNER,
    "vmap": lambda f: lambda w, x: torch.stack([f(w, x), f(2 * w, x)], 1),
    "jacrev": lambda f: lambda w, x: jacrev(lambda w: f(w, x).sum(0))(w).transpose(0, 1),
    "jacfwd": _same_tangent_in_each_lane,
    "hessian": lambda f: _same_tangent_in_each_lane(TRANSFORMS["grad"](f)),
    "functionalize": lambda f: f,
}


def compare(lanes, names, outer, inner):
    w, x = randn(3, 2), randn(3, 3, 2)
    split = pmap(lanes, INNER[inner](in_a_lane(names)))
    expected = OUTERMOST[outer](AS_A_WHOLE[inner](in_all_lanes(names)))(w, x)
    actual = OUTERMOST[outer](split)(*lanes.put((w, x)))
    same(actual, expected, msg=lambda text: f"{inner} of {names} in {outer}: {text}")


@pytest.mark.slow
@pytest.mark.parametrize("outer", OUTERMOST)
def test_every_collective_under_every_pair_of_transforms(lanes, outer, request):
    inners = [inner for inner in INNER if not inner == outer == "functionalize"]  # As in torch.
    if (kind := request.node.callspec.params["lanes"]) in ON_ACCELERATOR:
        # These are slow, so the arrangements of devices share the pairs out between them.
        start = (ON_ACCELERATOR.index(kind) + zlib.crc32(outer.encode())) % len(ON_ACCELERATOR)
        inners = inners[start :: len(ON_ACCELERATOR)]
    for inner in inners:
        compare(lanes, list(CASES), outer, inner)


@pytest.mark.parametrize("name", CASES)
def test_second_derivative_in_a_lane_when_nothing_curves_after_the_collective(lanes, name):
    collective, definition = CASES[name]
    twice = lambda f: grad(lambda x: grad(lambda x: f(x.sin()).sum())(x).square().sum())
    x = randn(3, 3, 2)
    same(pmap(lanes, twice(collective))(lanes.put(x)), twice(stacked(definition))(x))


def test_nan_in_a_lane_of_weight_0_reaches_no_gradient(lanes):
    mean = lambda x, mask: fpar.pmean((x * mask).sum() / mask.sum(), weight=mask.sum())
    x, mask = randn(3, 2), torch.tensor([[1.0, 1.0], [0.0, 0.0], [0.0, 1.0]])
    same(pmap(lanes, grad(mean))(*lanes.put((x, mask))), mask.double())


def test_derivatives_pass_gradcheck(lanes):
    f = pmap(lanes, in_a_lane(["psum", "pmax", "tiled all_gather", "partial ppermute"]))
    w, x = lanes.put((randn(3, 1), randn(3, 3, 2)))
    fn, inputs = lambda w: f(w, x).sum(1), [w.requires_grad_()]
    # With a thread for each device, backward adds gradients in the order that they arrive.
    options = {"check_batched_grad": True, "nondet_tol": 1e-12}
    assert gradcheck(fn, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert gradgradcheck(fn, inputs, check_fwd_over_rev=True, **options)


def test_gradient_in_a_lane_is_that_of_all_lanes_outputs(lanes):
    def table(w, x):
        rows = [
            grad(fpar.psum)(x),
            fpar.pmean(grad(lambda w: w * x)(w)),
            grad(lambda w: fpar.pmean(w * x))(w),
        ]
        return torch.stack(rows)

    w, x = torch.ones(3), torch.tensor([1.0, 2.0, 3.0])
    expected = torch.tensor([[3.0, 3.0, 3.0], [2.0, 2.0, 2.0], [1.0, 2.0, 3.0]])
    same(pmap(lanes, table, out_dims=1)(*lanes.put((w, x))), expected)


def test_lanes_that_tie_share_the_gradient(lanes):
    x = torch.tensor([[1.0, 5.0], [1.0, 2.0], [0.0, 2.0]])
    for collective, reduction in (fpar.pmax, torch.amax), (fpar.pmin, torch.amin):
        split = pmap(lanes, collective, out_dims=0)
        actual = grad(lambda x, split=split: split(x)[0].sum())(lanes.put(x))
        same(actual, grad(lambda x, reduction=reduction: reduction(x, 0).sum())(x))


@pytest.mark.parametrize("inner", ["none", "grad", "jvp", "vmap"])
def test_uneven_and_empty_shards_to_second_order(lanes, inner):
    def in_lane(w, x):
        whole = fpar.all_gather((w * x).sin(), tiled=True)
        columns = fpar.all_to_all((w * x).cos(), split_dim=1, concat_dim=0, tiled=True)
        part = fpar.psum_scatter(whole.square(), dim=1, tiled=True)
        return (columns * part).sum()

    def whole(w, x):
        return 3 * ((w * x).cos() * (w * x).sin().square()).sum()

    linear = {
        "none": lambda f: f,
        "grad": grad,
        "jvp": TRANSFORMS["jvp"],
        "vmap": TRANSFORMS["vmap"],
    }[inner]
    options = {"in_dims": (None, 0), "out_dims": "sum", "sizes": [3, 0, 1], **lanes.options}
    split = fpar.spmd(linear(in_lane), output_device=lanes.home, **options)
    w, x = randn(2), randn(4, 2)
    hessian = OUTERMOST["hessian"]
    same(hessian(split)(*lanes.put((w, x))), hessian(linear(whole))(w, x))


@pytest.mark.parametrize("driver", ["backward", "autograd.grad", "batched"])
def test_lanes_drive_plain_autograd_to_second_order(lanes, driver):
    names = list(CASES)

    def second_order(f):
        def run(w, x):
            w = w.detach().requires_grad_()
            (g,) = torch.autograd.grad(f(w, x).sin().sum(), w, create_graph=True)
            if driver == "backward":
                g.square().sum().backward()
                return w.grad
            if driver == "batched":
                both = torch.stack([g, 2 * g]).detach()
                return torch.autograd.grad(g, w, both, is_grads_batched=True)[0].sum(0)
            return torch.autograd.grad(g.square().sum(), w)[0]

        return run

    w, x = randn(3, 2), randn(3, 3, 2)
    actual = pmap(lanes, second_order(in_a_lane(names)))(*lanes.put((w, x)))
    same(actual, second_order(in_all_lanes(names))(w, x))


def test_lanes_train_resident_leaves_when_the_caller_turns_grad_off(lanes):
    def step(w, x):
        with torch.enable_grad():
            fpar.psum((w * x).sum()).sin().backward()
        return w.grad

    w, x = randn(2), randn(7, 2)
    replicas = fpar.replicate(lanes.put(w).requires_grad_(), detach=True, **lanes.options)
    with torch.no_grad():
        actual = fpar.spmd(step, out_dims="sum", **lanes.options)(replicas, lanes.put(x))
    same(actual, 3 * grad(lambda w: (w * x).sum().sin())(w))


# On processes it raises: the second backward of the other lanes never reaches the collective.
TWICE = pytest.param("double backward", marks=pytest.mark.one_process)


@pytest.mark.parametrize("outer", ["none", "grad", "jvp", "vmap", "hessian", TWICE])
def test_outer_transform_that_reaches_one_lane_only(lanes, outer):
    def in_lane(w, x):
        return fpar.psum(((w if fpar.axis_index() == 1 else 1) * x).sin()) * x * w

    def whole(w, x):
        return (x[0].sin() + (w * x[1]).sin() + x[2].sin()) * x * w

    w, x = randn(2), randn(3, 2)
    split = pmap(lanes, in_lane, in_dims=(None, 0))
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), OUTERMOST[outer](whole)(w, x))


@pytest.mark.parametrize("inner", ["jvp", "vmap", "forward_ad", "backward"])
def test_lanes_differ_in_which_leaves_are_followed(lanes, inner):
    def in_lane(w, x):
        a, b = fpar.psum([(w * x, x), (x, x), (x, w.sin())][fpar.axis_index()])
        return a * b * w

    def whole(w, x):
        return (w[0] * x[0] + x[1] + x[2]) * (x[0] + x[1] + w[2].sin()) * w

    def raw_forward(f):
        def run(w, x):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(f(forward_ad.make_dual(w, w.cos()), x)).tangent

        return run

    def backward(f):
        def run(w, x):
            w = w.detach().requires_grad_()
            f(w, x).sum().backward()
            return w.grad

        return run

    extra = {"forward_ad": raw_forward, "backward": backward}
    w, x = randn(3, 2), randn(3, 2)
    actual = pmap(lanes, (TRANSFORMS | extra)[inner](in_lane))(*lanes.put((w, x)))
    same(actual, (AS_A_WHOLE | extra)[inner](whole)(w, x))


def test_leaf_that_needs_no_gradient_does_not_start_to(lanes):
    def flags(w, x):
        return torch.tensor([t.requires_grad for t in fpar.psum((w, x, x.long()))]).long()

    w, x = lanes.put((randn(3), randn(3)))
    assert pmap(lanes, flags)(w.requires_grad_(), x).tolist() == [[1, 0, 0]] * 3


@pytest.mark.parametrize("where", ["inside", "outside", "autograd"])
@pytest.mark.parametrize("name", ["psum", "pmax", "tiled all_gather", "ring", "pbroadcast"])
def test_writes_to_inputs_and_results_stay_in_their_lane(lanes, name, where):
    collective, definition = CASES[name]

    def in_lane(x):
        y = 2 * x
        a, b = collective((y, y))
        y.zero_()
        a.mul_(fpar.axis_index() + 2)
        fpar.barrier()
        return (a + b).sin().sum()

    def whole(x):
        scale = torch.tensor([3.0, 4.0, 5.0]).view(3, 1, 1)
        return (stacked(definition)(2 * x) * scale).sin().sum()

    x = randn(3, 3, 2)
    given = lanes.put(x).clone()
    if where == "inside":
        actual = pmap(lanes, grad(in_lane))(given)
    elif where == "outside":
        actual = grad(lambda x: pmap(lanes, in_lane)(x).sum())(given)
    else:
        (actual,) = torch.autograd.grad(pmap(lanes, in_lane)(given.requires_grad_()).sum(), given)
    same(actual, grad(whole)(x))


def softmax_loss(w, x, collectives=True):
    """A mean over rows in which every row depends on all the others."""
    pmax, psum = (fpar.pmax, fpar.psum) if collectives else (lambda t: t, lambda t: t)
    scores = (x @ w).tanh()
    scores = (scores - pmax(scores.amax(0))).exp()
    return (scores / psum(scores.sum(0)) * x[:, :1]).square().mean()


@pytest.mark.parametrize("rows", [7, 2, 1])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("how", ["grad_and_value", "data_parallel"])
def test_training_through_collectives_has_no_factor_of_n(lanes, how, checkpointed, rows):
    def loss(w, x):
        assert fpar.axis_size() == min(rows, 3)
        if checkpointed:
            inner = lambda w, x: softmax_loss(w, x) * fpar.axis_size() / min(rows, 3)
            outer = lambda w, x: (
                checkpoint(inner, w.clone(), x, use_reentrant=False).square().sqrt()
            )
            return checkpoint(outer, w, x, use_reentrant=False)
        return softmax_loss(w, x)

    w, x = randn(2, 2), randn(rows, 2)
    if how == "grad_and_value":
        actual = fpar.grad_and_value(loss, **lanes.options)(*lanes.put((w, x)))
    else:
        leaf = lanes.put(w).clone().requires_grad_()
        value = fpar.data_parallel(loss, leaf, lanes.put(x), out_dims="mean", **lanes.options)
        actual = torch.autograd.grad(value, leaf)[0], value
    same(actual, torch.func.grad_and_value(softmax_loss)(w, x, False))


@pytest.mark.parametrize("outer", ["vmap", "jvp", "grad", "double backward"])
def test_transforms_around_training_with_collectives(lanes, outer):
    step = fpar.grad_and_value(softmax_loss, create_graph=True, **lanes.options)
    w, x = randn(2, 2), randn(7, 2)
    actual = OUTERMOST[outer](lambda w, x: step(w, x)[0])(*lanes.put((w, x)))
    same(actual, OUTERMOST[outer](lambda w, x: grad(softmax_loss)(w, x, False))(w, x))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_rows_of_a_lane_of_weight_0_still_reach_the_other_losses(lanes, checkpointed, create_graph):
    def loss(w, batch, gather=lambda h: fpar.all_gather(h, tiled=True)):
        x, mask = batch
        similarity = lambda h: (h @ gather(h).T).logsumexp(1)
        h = (x @ w).tanh()
        if checkpointed and not create_graph:  # torch.func refuses checkpoints.
            return checkpoint(similarity, h, use_reentrant=False).mul(mask).sum() / mask.sum()
        return similarity(h).mul(mask).sum() / mask.sum()

    w, batch = randn(2, 2), (randn(7, 2), torch.tensor([1, 0, 1, 0, 0, 1, 0]).double())
    options = {"weight": lambda batch: batch[1].sum(), "create_graph": create_graph}
    actual = fpar.grad_and_value(loss, **options, **lanes.options)(*lanes.put((w, batch)))
    value = loss(w.requires_grad_(), batch, lambda h: h)
    same(actual, (torch.autograd.grad(value, w)[0], value))


@pytest.mark.parametrize("create_graph", [False, True])
def test_lane_that_sends_a_constant_takes_part_in_the_training_backward(lanes, create_graph):
    def loss(w, x):
        sent = (x @ w).sum(0) if fpar.axis_index() == 0 else x.new_zeros(2)
        return (x * fpar.pbroadcast(sent)).sin().sum()

    w, x = randn(2, 2), randn(7, 2)
    step = fpar.grad_and_value(loss, reduction="sum", create_graph=create_graph, **lanes.options)
    expected = torch.func.grad_and_value(lambda w: (x * (x[:3] @ w).sum(0)).sin().sum())(w)
    same(step(*lanes.put((w, x))), expected)


@pytest.mark.parametrize("name", ["psum", "pmax", "all_gather", "partial ppermute"])
def test_leaf_that_no_lane_uses_gets_no_gradient(lanes, name):
    collective, definition = CASES[name]

    def loss(params, x):
        w, unused = params
        steep = (0 * unused).sqrt()  # Even a gradient of 0 would give NaN here.
        return collective((w * x[0], collective(steep)))[0].sin().sum()

    w, x = randn(2), randn(3, 2)
    step = fpar.grad_and_value(loss, reduction="sum", materialize_grads=False, **lanes.options)
    grads, _ = step(*lanes.put(((w, randn(2)), x)))
    same(grads, (grad(lambda w: stacked(definition)(w * x).sin().sum())(w), None))


def test_nested_vmaps_and_second_order_forward_mode_in_a_lane(lanes):
    def f(collective, x):
        tangent = lambda g: lambda x: jvp(g, (x,), (x.cos(),))[1]
        return tangent(tangent(lambda x: collective(x.sin()).square()))(x)

    x = randn(3, 4, 5)
    actual = pmap(lanes, lambda x: f(vmap(vmap(fpar.psum), 1, 1), x))(lanes.put(x))
    same(actual, f(lambda x: x.sum(0).expand_as(x), x))
