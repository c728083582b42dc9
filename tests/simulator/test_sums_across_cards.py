"""Gradients and large psums are spread over the cards, and large broadcasts are relayed."""

import pytest
import torch
from torch import accelerator, nn
from torch.func import functional_call, grad

import fpar
from fpar._devices import exchange
from tests import simulator
from tests.helpers import OUTERMOST, same

CARDS = A, B, C, D = [torch.device("sim", index) for index in range(simulator.DEVICES)]
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _no_races():
    with simulator.checked():
        yield


def nbytes(tree):
    return sum(leaf.nbytes for leaf in fpar.tree_leaves(tree))


def ring(size, cards):
    return 2 * (cards - 1) / cards * size


def chain(params, x):
    for w in params:
        x = torch.tanh(x @ w)
    return x.square().mean()


def layers(count, width):
    return [torch.randn(width, width) / width**0.5 for _ in range(count)]


def scaled(params, x):
    """Every leaf's gradient is different, and depends on the lane's rows."""
    return sum((w * w).sum() * (k + 1) for k, w in enumerate(params)) * x.mean()


MODELS = {
    "one large leaf": lambda: [torch.randn(1_200_001)],
    "equal leaves": lambda: [torch.randn(256, 256) for _ in range(24)],
    "a large leaf among small ones": lambda: [torch.randn(n) for n in (5, 700_001, 33, 1, 4097)],
    "small leaves": lambda: [torch.randn(67) for _ in range(50)],
    "two dtypes": lambda: [
        torch.randn(50_001).to([torch.float, torch.double][k % 2]) for k in range(9)
    ],
}


@pytest.mark.parametrize("lanes", [[A, B], [C, A, B], CARDS, [A, B, A, C, B]])
@pytest.mark.parametrize("model", MODELS)
def test_with_resident_parameters_no_card_sends_more_than_in_a_ring(model, lanes):
    params, x = MODELS[model](), torch.rand(11)
    resident, shards = fpar.replicate(params, lanes), fpar.scatter(x, lanes)
    with simulator.counted() as counts:
        grads, _ = fpar.grad_and_value(scaled)(resident, shards)
    for card in set(lanes):
        assert counts.bytes_moved(card) <= 1.1 * ring(nbytes(params), len(set(lanes)))
    assert counts.host_syncs == []
    same(grads[0], grad(scaled)(params, x), rtol=1e-5, atol=1e-5)
    for own, device in zip(grads, lanes):
        same(own, grads[0], rtol=0, atol=0)
        assert {leaf.device for leaf in own} == {device}
    assert len({leaf.data_ptr() for leaf in fpar.tree_leaves(grads)}) == len(lanes) * len(params)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}])
def test_plain_parameters_do_not_all_pass_through_the_first_card(options):
    params, x = layers(12, 256), torch.randn(11, 256)
    on_card, shards = [w.to(A) for w in params], fpar.scatter(x, CARDS)
    with simulator.counted() as counts:
        grads, _ = fpar.grad_and_value(chain, **options)(on_card, shards)
    assert counts.bytes_moved(destination=A) <= 1.01 * ring(nbytes(params), 4)
    same(grads, grad(chain)(params, x))


def test_buckets_leave_during_backward_on_streams_of_their_own():
    marker = torch.ones(3, dtype=torch.uint8)

    def near_the_end(grad):
        fpar.barrier()
        marker.to(grad.device)

    def loss(params, x):
        hidden = x @ params[0]
        hidden.register_hook(near_the_end)
        return chain(params[1:], hidden)

    params, x = fpar.replicate(layers(17, 256), CARDS), fpar.scatter(torch.randn(9, 256), CARDS)
    with simulator.counted() as counts:
        fpar.grad_and_value(loss)(params, x)
    copies = counts.transfers()
    first_marker = [copy.nbytes for copy in copies].index(marker.nbytes)
    assert sum(copy.nbytes for copy in copies[:first_marker]) > 0.8 * counts.bytes_moved()
    computing = [accelerator.current_stream(card) for card in CARDS]
    assert not any(copy.stream in computing for copy in copies[:first_marker])


def test_a_card_holds_little_more_than_its_gradients(monkeypatch):
    monkeypatch.setattr(exchange, "MAX_CHUNK_BYTES", 1 << 16)
    for params in layers(16, 256), [torch.randn(1024, 1024)]:
        resident = fpar.replicate(params, CARDS)
        x = fpar.scatter(torch.randn(5, len(params[0])), CARDS)
        step = fpar.grad_and_value(chain)
        for _ in range(2):  # These steps also compare the replicas.
            step(resident, x)
        with simulator.counted() as counts:
            step(resident, x)
        assert max(counts.peak_bytes) < 1.4 * nbytes(params)


@pytest.mark.parametrize("materialize", [False, True])
def test_leaves_that_some_or_all_lanes_do_not_use(materialize):
    def loss(params, x):  # Each lane uses one leaf, and none uses the last.
        return sum((params[int(k) % 3] * k).square().sum() for k in x.tolist())

    params, x = [torch.randn(300_000) for _ in range(4)], torch.tensor([3.0, 1, 1, 2])
    step = fpar.grad_and_value(loss, reduction="sum", materialize_grads=materialize)
    resident = fpar.replicate(params, CARDS)
    with simulator.counted() as counts:
        grads, _ = step(resident, x)
    expected = grad(loss)(params, x)
    for own, card in zip(grads, CARDS):
        same(own, expected if materialize else [*expected[:3], None])
        assert counts.bytes_moved(card) <= 1.1 * ring(nbytes(params[:3]), 4)


def test_gradients_keep_their_parameters_strides_and_count_their_own_versions():
    params = [torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last), torch.randn(5, 7).T]
    grads, _ = fpar.grad_and_value(scaled)(fpar.replicate(params, CARDS), torch.rand(9))
    for own in grads:
        assert [g.stride() for g in own] == [p.stride() for p in params]
    product = grads[1][0] * (w := torch.ones((), device=B, requires_grad=True))
    grads[1][1].zero_()
    product.sum().backward()
    same(w.grad, grads[0][0].sum())


def test_idle_lanes_get_the_gradients_too():
    params, x = layers(5, 256), torch.randn(3, 256)
    step = fpar.grad_and_value(chain, sizes=[0, 2, 0, 1])
    for own in step(fpar.replicate(params, CARDS), x)[0]:
        same(own, grad(chain)(params, x))


def test_a_lane_that_fails_in_backward_leaves_no_copy_in_flight():
    def fail(_):
        raise KeyError("in backward")

    def loss(params, x):
        hidden = x @ params[0]
        if fpar.axis_index() == 2:
            hidden.register_hook(fail)
        return chain(params[1:], hidden)

    params, x = layers(9, 256), torch.randn(9, 256)
    resident = fpar.replicate(params, CARDS)
    with pytest.raises(KeyError, match="in backward"):
        fpar.grad_and_value(loss)(resident, x)
    same(fpar.grad_and_value(chain)(resident, x)[0][3], grad(chain)(params, x))


@pytest.mark.parametrize("lanes", [[C, A, B], CARDS])
@pytest.mark.parametrize("model", ["one large leaf", "a large leaf among small ones", "two dtypes"])
def test_a_large_psum_is_spread_over_the_cards_and_adds_in_order(model, lanes):
    terms = [MODELS[model]() for _ in lanes]
    shards = fpar.Shards([[t.to(d) for t in own] for own, d in zip(terms, lanes)], lanes)
    with simulator.counted() as counts:
        sums = fpar.parallel_apply(fpar.psum, shards)
    for own, card in zip(sums, lanes):
        assert counts.bytes_moved(card) <= 1.1 * ring(nbytes(terms[0]), len(lanes))
        same(own, [sum(parts) for parts in zip(*terms)], rtol=0, atol=0)
    same(list(shards), terms, rtol=0, atol=0)
    assert counts.host_syncs == []


def test_a_large_psum_of_a_tensor_that_was_uploaded_on_a_side_stream():
    x = torch.randn(3, 300_000)
    same(fpar.pmap(fpar.psum, devices=[A, B, C])(x), x.sum(0).expand_as(x))


@pytest.fixture
def _everything_is_large(monkeypatch):
    monkeypatch.setattr("fpar._devices.all_reduce.MIN_CHUNK_BYTES", 0)
    monkeypatch.setattr("fpar._devices.relay.MAX_PACKED_BYTES", 0)


@pytest.mark.usefixtures("_everything_is_large")
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("out_dims", [0, None])
@pytest.mark.parametrize("transform", OUTERMOST)
def test_spread_sums_and_relayed_broadcasts_under_every_transform(transform, out_dims, explicit):
    def fn(w, x, psum=lambda tree: tree):
        total, wide, count = psum(((x @ w).sin().sum(0), (x.T @ x @ w).T, (x > 0).sum()))
        total = total * wide.sum(1) / count
        return total if out_dims is None else (x @ w) * total

    lanes = [C, A, D, B]
    streams = [torch.Stream(card) for card in lanes] if explicit else None
    split = lambda w, x: fpar.data_parallel(
        lambda w, x: fn(w, x, fpar.psum), w, x, lanes, out_dims=out_dims, streams=streams
    )
    w, x = torch.randn(3, 2, dtype=torch.double), torch.randn(9, 3, dtype=torch.double)
    same(OUTERMOST[transform](split)(w.to(A), x.to(A)), OUTERMOST[transform](fn)(w, x))


def test_a_large_broadcast_and_its_backward_use_a_tree():
    w = torch.ones(MIB, device=B, requires_grad=True)
    with simulator.counted() as out:
        replicas = fpar.replicate(w, CARDS)
    loss = fpar.reduce(fpar.parallel_apply(lambda w: w.sum() * (fpar.axis_index() + 1), replicas))
    with simulator.counted() as back:
        loss.backward()
    assert (out.bytes_moved(B), out.bytes_moved()) == (2 * w.nbytes, 3 * w.nbytes)
    assert back.bytes_moved(destination=B) // w.nbytes == 2
    same(w.grad, torch.full((MIB,), 10.0))


def test_the_buffers_of_53_batch_norms_travel_together():
    model = nn.Sequential(*[nn.BatchNorm1d(8) for _ in range(53)]).to(A)
    params = fpar.replicate(dict(model.named_parameters()), CARDS)
    x = fpar.scatter(torch.randn(18, 8), CARDS)
    step = fpar.grad_and_value(lambda p, x: functional_call(model, p, x).square().mean())
    with simulator.counted() as counts:
        step(params, x)
    for card in B, C, D:  # Two dtypes of buffers, and a chunk of the gradients in each phase.
        assert len(counts.transfers(A, card)) == 4
    assert len(counts.transfers()) < 50
    assert model[52].num_batches_tracked.item() == 1
