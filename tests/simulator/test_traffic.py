"""What the moves cost, by counting copies, bytes, memory, waits of the host and contexts."""

import numpy as np
import pytest
import torch
from torch import accelerator, nn
from torch.func import functional_call

import fpar
from fpar._devices import packing as _packing
from fpar._devices import streams as _streams
from tests import simulator
from tests.helpers import run_script, same
from tests.state import KINDS, WRITES, Stateful, mean_square, placed, trainable

CARDS = A, B, C, D = [torch.device("sim", index) for index in range(simulator.DEVICES)]


@pytest.fixture(autouse=True)
def _no_races():
    with simulator.checked():
        yield


def leaves(count, device, size=4):
    dtypes = torch.float32, torch.float64, torch.float16
    return [torch.full((size,), i % 7, dtype=dtypes[i % 3]).to(device) for i in range(count)]


def nbytes(tree):
    return sum(leaf.nbytes for leaf in fpar.tree_leaves(tree))


def dot(params, x):
    return sum((w.sum() * x).mean() for w in params)


@pytest.mark.parametrize("home", ["cpu", A])
def test_3000_leaves_make_one_transfer_for_each_dtype_and_device(home):
    tree = leaves(3000, home, 8)
    with simulator.counted() as out:
        replicas = fpar.replicate(tree, [B, C])
    with simulator.counted() as back:
        sums = fpar.reduce(replicas, home)
    for card in B, C:
        assert len(out.transfers(home, card)) == len(back.transfers(card, home)) == 3
    assert out.bytes_moved() == back.bytes_moved() == 2 * nbytes(tree)
    same(sums[::97], [2 * leaf for leaf in tree[::97]])


def test_scatter_gather_and_their_backwards_are_packed():
    tree = [leaf.requires_grad_() for leaf in leaves(60, A)]
    with simulator.counted() as counts:
        whole = fpar.gather(fpar.scatter(tree, [B, C]), A)
        torch.autograd.backward(whole, [torch.ones_like(leaf) for leaf in whole])
    assert len(counts.transfers()) == 4 * 2 * 3  # Moves, devices and dtypes.


def test_buckets_hold_16_mib_and_a_leaf_over_256_kib_goes_alone():
    small = 256 << 10
    sizes = [small] * 35 + [small + 1] + [small] * 35
    tree = [torch.empty(size, dtype=torch.uint8, device=A).fill_(1) for size in sizes]
    with simulator.counted() as counts:
        fpar.replicate(tree, [B])
    assert sorted(copy.nbytes for copy in counts.transfers()) == [small + 1, 6 * small, 16 << 20]


def test_keeping_one_leaf_keeps_only_its_memory():
    tree, before = leaves(30, A), accelerator.memory_allocated(B)
    kept = fpar.replicate(tree, [B])[0][0]
    assert accelerator.memory_allocated(B) - before == kept.nbytes


@pytest.mark.parametrize("home", ["cpu", A])
@pytest.mark.parametrize("way", ["replicate", "data_parallel", "grad_and_value"])
def test_lanes_on_one_card_share_one_transfer(home, way):
    w, x = torch.ones(500, device=home), fpar.scatter(torch.ones(6), [B, B, B])
    with simulator.counted() as counts:
        if way == "replicate":
            fpar.replicate(w, x.devices)
        elif way == "data_parallel":
            fpar.data_parallel(dot, [w], x, out_dims="mean")
        else:
            fpar.grad_and_value(dot)([w], x)
    assert counts.bytes_moved(home, B) == w.nbytes
    assert (counts.peak_bytes[1] < 2 * w.nbytes) == (way == "data_parallel")


@pytest.mark.parametrize("way", ["reduce", "backward", "grad_and_value"])
def test_a_sum_holds_one_bucket_at_a_time_on_the_first_device(way, monkeypatch):
    monkeypatch.setattr(_packing, "BUCKET_BYTES", 2000)
    params = [torch.ones(250, device=A, requires_grad=True) for _ in range(40)]
    lanes, x = [A if way == "grad_and_value" else B, C, D, B, C, D], torch.ones(6, device=A)
    replicas = fpar.replicate(params, lanes)
    loss = fpar.data_parallel(dot, replicas, x, out_dims="sum")
    square = lambda params, x: dot([w * w for w in params], x)
    with simulator.counted() as counts:
        if way == "reduce":
            fpar.reduce(replicas, A)
        elif way == "backward":
            loss.backward()
        else:
            fpar.grad_and_value(square, devices=lanes)(params, x)
    # A first lane's own gradients cannot be added to, since they may share memory.
    copies = 2 if way == "grad_and_value" else 1
    assert nbytes(params) <= counts.peak_bytes[0] < (copies + 0.2) * nbytes(params)


@pytest.mark.parametrize("explicit", [False, True])
def test_resident_shards_are_never_copied(explicit):
    lanes = [B, A, B]
    streams = [torch.Stream(card) for card in lanes] if explicit else None
    params, x = fpar.replicate(leaves(6, A), lanes), fpar.scatter(torch.ones(7), lanes)
    where = lambda *trees: [leaf.data_ptr() for leaf in fpar.tree_leaves(trees)]
    with simulator.counted() as counts:
        seen = fpar.parallel_apply(where, params, x, streams=streams)
        kept = fpar.data_parallel(lambda *both: both, params, x, out_dims="keep", streams=streams)
        again = fpar.scatter(x, streams=streams), fpar.replicate(params, streams=streams)
    assert counts.copies == []
    assert list(seen) == list(map(where, params, x)) == list(map(where, kept))
    assert where(again) == where(x, params)


def test_one_lane_on_the_parameters_card_copies_only_its_shard():
    params, x = leaves(6, A), torch.ones(7, device=A)
    with simulator.counted() as counts:
        fpar.data_parallel(lambda params, x: x * params[0][0], params, x, [A])
    assert [copy.nbytes for copy in counts.copies] == [x.nbytes]


@pytest.mark.parametrize("pinned", [False, True])
def test_uploads_go_through_pinned_memory_on_a_side_stream(pinned):
    x = torch.empty(6, pin_memory=pinned).fill_(1)
    with simulator.counted() as counts:
        shards = fpar.scatter(x, [A, B])
        x.zero_()
    for copy in counts.transfers("cpu"):
        assert copy.pinned and copy.non_blocking
        assert copy.stream != accelerator.current_stream(copy.destination)
    assert (len(counts.transfers("cpu")), counts.host_syncs) == (2, [])
    same(fpar.gather(shards), torch.ones(6))


def test_copies_and_lanes_run_on_the_streams_that_are_given():
    lanes = [B, A, B]
    streams = [torch.Stream(card) for card in lanes]
    with simulator.counted() as up:
        shards = fpar.scatter(torch.ones(6), lanes, streams=streams)
    with simulator.counted() as down:
        fpar.gather(shards, "cpu", streams=streams)
    assert [c.stream for c in up.transfers()] == [c.stream for c in down.transfers()] == streams
    current = lambda _: accelerator.current_stream()
    assert list(fpar.parallel_apply(current, shards, streams=streams)) == streams


def test_by_default_a_cards_first_lane_is_on_the_callers_stream_and_others_on_their_own():
    with torch.Stream(A) as mine:
        used = fpar.parallel_apply(accelerator.current_stream, devices=[A, B, A, A])
        assert accelerator.current_stream() == mine
    assert used[0] == mine and used[1] == accelerator.current_stream(B)
    assert len({(stream.device_index, stream.stream_id) for stream in used}) == 4


@pytest.mark.parametrize("home", ["cpu", A])
def test_the_host_does_not_wait_for_a_training_step(home):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).to(A)
    params, x, lanes = dict(model.named_parameters()), torch.ones(12, 2, device=home), [A, B, B]
    loss = lambda params, x: fpar.psum(functional_call(model, params, x).mean())
    with simulator.counted() as counts:
        fpar.grad_and_value(loss, devices=lanes)(params, x)
        fpar.data_parallel(loss, params, x, lanes, out_dims="mean").backward()
    assert counts.host_syncs == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_host_does_not_wait_to_compare_state_or_replicas(kind):
    model, lanes = placed(Stateful(kind, WRITES["data"]), A), [A, B, B]
    x, step = torch.ones(7, 3, device=A), fpar.grad_and_value(mean_square(model), devices=lanes)
    with simulator.counted() as counts:
        step(trainable(model), x)
        step(fpar.replicate({"w": model.w}, lanes), x)
        with fpar.whole_batch(model):
            step(trainable(model), x)
    assert counts.host_syncs == []


@pytest.mark.parametrize("number", [3, 0.1, True, 2j, np.float64(0.1), np.int16(3), np.bool_(1)])
def test_the_host_does_not_wait_for_a_number_to_become_a_tensor(number):
    mesh, x = fpar.Mesh(CARDS, data=2, model=2), torch.ones(2, 2, device=A)
    both = fpar.Dims(data=0, model=1)
    with simulator.counted() as counts:
        gathered = fpar.parallel_apply(lambda: fpar.all_gather(number), devices=[A, B, C])
        stacked = fpar.pmap(lambda _: number, devices=mesh, in_dims=both, out_dims=both)(x)
    assert counts.host_syncs == []
    for actual, shape in (gathered[1], (3,)), (stacked, (2, 2)):
        torch.testing.assert_close(actual.cpu(), torch.tensor(number).expand(shape), rtol=0, atol=0)


def test_weights_that_differ_in_the_last_call_are_reported_at_exit():
    source = """
        import warnings, torch
        from tests import simulator
        simulator.install()
        import fpar
        from tests.state import WRITES, Stateful, placed
        model = placed(Stateful("frozen", WRITES["data"], torch.mean), "sim:0")
        fpar.data_parallel(fpar.functional(model), {}, torch.randn(7, 3), [0, 1, 2])
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: print(message)
    """
    assert "in an earlier call, the lanes wrote different values" in run_script(source)


def test_the_host_waits_once_for_each_lanes_small_results_unless_told_not_to():
    shards = fpar.scatter([torch.ones(6) for _ in range(20)], [A, B, C])
    with simulator.counted() as blocking:
        fpar.gather(shards, "cpu")
    with simulator.counted() as non_blocking:
        fpar.gather(shards, "cpu", non_blocking=True)
    assert (len(blocking.host_syncs), non_blocking.host_syncs) == (3, [])


def test_prefetch_copies_ahead_without_holding_up_the_host_or_the_lanes():
    batches = iter(fpar.prefetch([torch.ones(6) for _ in range(5)], [A, B, B], depth=2))
    with simulator.counted() as counts:
        shards = next(batches)
    computing = list(fpar.parallel_apply(lambda _: accelerator.current_stream(), shards))
    assert (len(counts.transfers("cpu")), counts.host_syncs) == (3 * 3, [])
    assert all(c.pinned and c.non_blocking and c.stream not in computing for c in counts.copies)


def test_prefetchs_stream_and_the_callers_do_not_wait_for_each_other_needlessly():
    batches = iter(fpar.prefetch([torch.ones(6) for _ in range(5)], [A], depth=1))
    probe = torch.zeros(1, device=A)
    with simulator.counted() as counts:
        next(batches)
        next(batches)
    with counts.copies[-1].stream:  # Only streams that are free of each other can race.
        probe.add_(1)
    assert any("missing wait" in report for report in simulator.reports())
    simulator.synchronize_all()


def test_prefetched_batches_are_safe_on_whichever_stream_asks_for_them():
    batches = iter(fpar.prefetch([torch.full((4,), i) for i in range(4)], [A]))
    for i in range(4):
        with torch.Stream(A):
            doubled = next(batches)[0] * 2
            assert doubled.tolist() == [2 * i] * 4


def test_no_context_is_made_on_a_card_that_is_not_used():
    printed = run_script("""
        import torch
        from tests import simulator
        simulator.install()
        import fpar
        cards = fpar.devices()
        print(len(cards), simulator.contexts())
        lanes, w = [cards[2], "cpu", cards[2], cards[3]], torch.ones(2, device=cards[2])
        loss = lambda w, x: fpar.psum(torch.dropout(x @ w, 0.5, True).sum())
        fpar.gather(fpar.scatter(torch.ones(8), lanes))
        for batch in fpar.prefetch([torch.ones(8, 2)] * 4, lanes):
            fpar.grad_and_value(loss)(w, batch)
            break
        fpar.data_parallel(loss, w.requires_grad_(), torch.ones(8, 2), lanes, out_dims="sum")
        print(sorted(simulator.contexts()))
    """)
    assert printed.splitlines() == ["4 set()", "[2, 3]"]


def test_a_lane_on_the_first_card_has_a_context_in_its_new_thread():
    printed = run_script("""
        from concurrent.futures import ThreadPoolExecutor
        from tests import simulator
        simulator.install()
        import fpar
        print(ThreadPoolExecutor().submit(simulator.thread_has_context).result())
        print(fpar.parallel_apply(simulator.thread_has_context, devices=[1, 0])[1])
    """)
    assert printed.split() == ["False", "True"]


def test_a_device_with_one_stream_needs_no_record_stream():
    x, default = torch.ones(2), torch.Stream("cpu")
    with pytest.raises(NotImplementedError):  # As on MPS, for which the CPU stands in.
        x.record_stream(default)
    _streams.record([x], _streams.Place(x.device, default))


@pytest.mark.parametrize(
    ("streams", "error", "message"),
    [
        (lambda: torch.Stream(A), TypeError, "must be a list"),
        (lambda: [None], ValueError, "1 streams for 2 devices"),
        (lambda: [None, 3], TypeError, r"streams\[1\] must be a torch.Stream"),
        (lambda: [torch.Stream(B), None], ValueError, r"streams\[0\] is on sim:1, but lane 0"),
    ],
)
def test_bad_streams_are_refused(streams, error, message):
    with pytest.raises(error, match=f"scatter: .*{message}"):
        fpar.scatter(torch.ones(2), [A, B], streams=streams())
