"""Each ordering guarantee in its smallest form, with nothing else that could provide it.

`mutations.py` runs these once for each wait and `record_stream` in the package: keep them quick.
"""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad

import fpar
from fpar import _alerts
from tests import simulator

A, B = torch.device("sim", 0), torch.device("sim", 1)


@pytest.fixture(autouse=True)
def _no_races():
    with simulator.checked():
        yield


def ones(device=A, **options):
    return torch.ones(4, device=device, **options)


def test_lanes_start_after_the_callers_pending_work():
    x = ones()
    assert fpar.parallel_apply([lambda: None, x.tolist], devices=[A, A])[1] == [1] * 4


def test_the_callers_later_work_starts_after_the_lanes():
    x = ones()
    fpar.parallel_apply([lambda: None, lambda: x.add_(1).shape], devices=[A, A])
    assert x.tolist() == [2] * 4


def test_uploads_are_ready_on_the_callers_stream():
    assert fpar.scatter(ones("cpu"), [A])[0].tolist() == [1] * 4


def test_lanes_that_share_an_upload_each_wait_for_it():
    assert fpar.parallel_apply(torch.Tensor.tolist, ones("cpu"), devices=[A, A])[1] == [1] * 4


def test_what_a_lane_sends_is_ready_in_the_lane_that_gets_it():
    swap = lambda x: fpar.ppermute(x + 1, perm=[(0, 1), (1, 0)]).tolist()
    assert fpar.spmd(swap, devices=[A, A], out_dims="items")(ones()) == [2] * 4


def test_kept_results_may_be_freed_while_the_caller_reads_them():
    kept = fpar.parallel_apply(ones, devices=[A, A])
    doubled = 2 * kept[1]
    del kept
    assert doubled.tolist() == [2] * 4


def test_a_resident_leafs_gradient_may_be_freed_while_the_caller_reads_it():
    leaves = fpar.Shards([ones(requires_grad=True) for _ in range(2)], [A, A])
    fpar.reduce(fpar.parallel_apply(lambda w: (w * w).sum(), leaves)).backward()
    doubled, leaves[1].grad = 2 * leaves[1].grad, None
    assert doubled.tolist() == [4] * 4


def test_what_backward_read_on_a_side_stream_may_be_overwritten_after_it():
    x, frozen = ones(requires_grad=True), fpar.Shards([ones(B)], [B])
    options = {"output_device": A, "streams": [torch.Stream(B)]}
    fpar.data_parallel(torch.mul, frozen, x, **options).sum().backward()
    frozen[0].zero_()
    assert x.grad.tolist() == [1] * 4


@pytest.mark.parametrize("out_dims", ["sum", "keep"])
def test_one_gradient_for_several_streams_is_not_added_to_while_another_reads_it(out_dims):
    def lane(w, _):
        y = w * 2
        return y, y.clone()

    w = ones(requires_grad=True)
    both = fpar.data_parallel(lane, w, ones(), [A] * 3, out_dims=out_dims)
    first, second = map(sum, zip(*both)) if out_dims == "keep" else both
    (first * 2 + second * 3).sum().backward()
    assert w.grad.tolist() == [30] * 4


def test_tangents_of_gradients_may_be_freed_while_another_stream_reads_them():
    w = ones(requires_grad=True)
    (replica,) = fpar.parallel_apply(torch.neg, fpar.replicate(w, [B]), streams=[torch.Stream(B)])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(ones(B), ones(B))
        (grad,) = torch.autograd.grad(replica, w, dual)
        assert forward_ad.unpack_dual(grad).tangent.tolist() == [-1] * 4


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag])
def test_lazily_conjugated_results_are_recorded_and_not_written_to(view):
    with simulator.counted() as counts:
        kept = fpar.parallel_apply(lambda: view(ones(dtype=torch.cfloat) * 1j), devices=[A, A])
    sizes = kept[1].abs()
    del kept
    assert (sizes.tolist(), counts.copies) == ([1] * 4, [])


@pytest.mark.parametrize("in_lane", [False, True])
def test_lanes_on_one_card_do_not_share_autocasts_casts_of_a_weight(in_lane):
    w = torch.eye(4, device=A, requires_grad=True)

    def lane():
        with torch.autocast("sim") if in_lane else contextlib.nullcontext():
            y = ones()[None] @ w
            fpar.psum(1)  # No lane leaves autocast, and clears its cache, before all have cast.
        return y.dtype, y.tolist()

    with torch.autocast("sim", enabled=not in_lane):
        results = fpar.parallel_apply(lane, devices=[A] * 3)
        assert torch.is_autocast_cache_enabled()
    assert list(results) == [(torch.half, [[1] * 4])] * 3


def test_a_buffer_copied_for_an_outer_lane_is_ready_in_the_inner_lane_that_asked():
    norm = torch.nn.BatchNorm1d(1, affine=False).to(A)

    def outer():
        inner = lambda: torch.func.functional_call(norm, {}, ones()[:, None]).shape
        fpar.parallel_apply(inner, devices=[A], streams=[torch.Stream(A)])

    fpar.parallel_apply(outer, devices=[A, A])
    assert norm.running_mean.tolist() == pytest.approx([0.1])


def test_a_snapshot_that_a_lane_made_may_be_freed_while_the_caller_compares_it():
    model = torch.nn.Identity()
    model.table = ones()
    run = lambda: fpar.functional(model)({}, None)
    fpar.parallel_apply(run, devices=[A, A], streams=[torch.Stream(A), torch.Stream(A)])


def test_a_lane_may_free_the_memory_of_a_buffer_that_it_got_through_a_closure():
    def double(module):
        module.state.data = module.state * 2

    model, given = torch.nn.Identity(), {"state": ones()}
    model.register_buffer("state", ones())
    run = lambda: fpar.functional(model, double)(given)
    fpar.parallel_apply(run, devices=[A, A], streams=[torch.Stream(A), torch.Stream(A)])
    assert given["state"].tolist() == [2] * 4


def test_the_last_reports_wait_for_their_device():
    reported = []
    _alerts.when_known(ones(), lambda values, _: reported.append(values))
    with simulator.counted() as counts:
        _alerts.report_finished(wait=True)
    assert reported[-1:] == [[1] * 4] and "event" in counts.host_syncs


def test_prefetched_batches_are_ready_and_may_be_freed_while_in_use():
    doubled = [2 * shards[0] for shards in fpar.prefetch([ones("cpu")] * 2, [A])]
    assert [x.tolist() for x in doubled] == [[2] * 4] * 2


def test_barrier_waits_for_the_lanes_device_work():
    def lane():
        host = ones().to("cpu", non_blocking=True)
        fpar.barrier()
        return host.tolist()

    assert fpar.parallel_apply(lane, devices=[A])[0] == [1] * 4


def test_trace_ends_a_lanes_time_when_its_device_is_done():
    with fpar.trace():
        download = lambda: ones().to("cpu", non_blocking=True)
        on_side = fpar.parallel_apply(download, devices=[A], streams=[torch.Stream(A)])
    assert on_side[0].tolist() == [1] * 4


def test_trace_ends_a_moves_time_when_its_device_is_done():
    with fpar.trace():
        host = fpar.gather(fpar.parallel_apply(ones, devices=[A]), "cpu", non_blocking=True)
    assert host.tolist() == [1] * 4


def test_pieces_may_be_overwritten_after_a_fetch_that_no_lane_waited_for():
    pieces = fpar.shard([ones(), ones()], [A, B])
    with torch.no_grad():
        fpar.parallel_apply(lambda params: (params[0] + 1).shape, pieces)
    assert [piece.add_(1).tolist() for piece in fpar.tree_leaves(pieces)] == [[2, 2]] * 4


def test_gradients_that_cards_sum_on_side_streams_are_ready_and_may_be_freed():
    step = fpar.grad_and_value(lambda w, x: w.sum() * x.sum(), reduction="sum")
    grads, _ = step(fpar.replicate(ones(), [A, B]), ones())
    assert [grad.tolist() for grad in grads] == [[4] * 4] * 2


def test_a_gradient_from_a_stream_of_the_functions_own_is_ready_when_it_is_packed():
    def loss(w, x):
        lanes, own = torch.accelerator.current_stream(), torch.Stream(x.device)
        own.wait_stream(lanes)
        with own:
            total = w.sum() * 2
        lanes.wait_stream(own)
        total.record_stream(lanes)
        return total + x.sum()

    params = fpar.replicate(torch.ones(1 << 17), [A, B])
    grads, _ = fpar.grad_and_value(loss, reduction="sum")(params, ones())
    assert grads[1][-1].item() == 4
