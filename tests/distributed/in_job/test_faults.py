"""Processes that disagree, raise or stall. Each gets an error, and the job can go on."""

import contextlib
import copy
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fpar
from fpar.distributed import local
from tests.helpers import randn, same
from tests.state import INDIRECT_WRITES, Stateful


def loss(params, x):
    return (x @ params["w"]).square().mean()


@pytest.fixture(autouse=True)
def _the_job_goes_on(job):
    yield
    fpar.distributed.init(timeout=20)
    params, x = {"w": torch.ones(2)}, torch.arange(10.0).view(5, 2)
    same(fpar.grad_and_value(loss)(params, x), torch.func.grad_and_value(loss)(params, x))


def collective(fn):
    return fpar.spmd(fn, out_dims="keep")()


ONES = torch.ones(6, 2)
MISMATCHES = {
    "call": (
        lambda odd: (fpar.replicate if odd else fpar.scatter)(ONES),
        "process 0 is in scatter, but process 2 is in replicate",
    ),
    "collective": (
        lambda odd: collective(lambda: (fpar.pmax if odd else fpar.psum)(ONES)),
        "lane 0 called psum, but lane 2 called pmax",
    ),
    "early return": (
        lambda odd: collective(lambda: odd or fpar.psum(ONES)),
        "lane 0 called psum, but lane 2 returned",
    ),
    "shape": (
        lambda odd: collective(lambda: fpar.psum(ONES.T if odd else ONES)),
        r"lane 0 has .*\(6, 2\).* lane 2 has .*\(2, 6\)",
    ),
    "dtype": (
        lambda odd: collective(lambda: fpar.psum(ONES.int() if odd else ONES)),
        "lane 0 has .*float32.* lane 2 has .*int32",
    ),
    "op": (
        lambda odd: fpar.reduce(local(ONES), op="min" if odd else "max"),
        "op is 'max' in process 0, but 'min' in process 2",
    ),
    "shape of an output": (
        lambda odd: fpar.reduce(local(ONES[odd:])),
        r"\(6, 2\) in lane 0, but \(5, 2\) in lane 2",
    ),
    "sizes": (
        lambda odd: fpar.scatter(ONES, sizes=(1, 2, 3) if odd else None),
        r"\(2, 2\)\] in process 0, but .*\(3, 2\)\] in process 2",
    ),
    "reduction": (
        lambda odd: fpar.grad_and_value(loss, reduction="sum" if odd else "mean")(
            {"w": ONES[0]}, ONES
        ),
        "reduction is 'mean' in process 0, but 'sum' in process 2",
    ),
    "has_aux": (
        lambda odd: fpar.grad_and_value(
            lambda p, x: (loss(p, x), x) if odd else loss(p, x), has_aux=bool(odd)
        )({"w": ONES[0]}, ONES),
        "has_aux is False in process 0, but True in process 2",
    ),
    "weight": (
        lambda odd: fpar.grad_and_value(loss, weight=len if odd else None)({"w": ONES[0]}, ONES),
        "whether weight is given is False in process 0, but True in process 2",
    ),
    "create_graph": (
        lambda odd: fpar.grad_and_value(loss, create_graph=odd)({"w": ONES[0]}, ONES),
        "create_graph is False in process 0, but True in process 2",
    ),
    "an argument that one process refuses": (
        lambda odd: fpar.data_parallel(lambda _, batch: batch, (), (ONES, ONES[odd:])),
        r"inputs\[1\] has 5 rows",
    ),
    "an option that one process refuses": (
        lambda odd: fpar.scatter(ONES, dim="rows" if odd else 0),
        "dim has 'rows'",
    ),
    "an option of gather that one process refuses": (
        lambda odd: fpar.gather(local(ONES), dim="rows" if odd else 0),
        "dim has 'rows'",
    ),
    "a device that one process refuses": (
        lambda odd: fpar.spmd(torch.neg, output_device="nowhere" if odd else "cpu")(ONES),
        "names no device",
    ),
    "nested maps": (
        lambda odd: collective(lambda: fpar.spmd(torch.neg)(ONES * fpar.axis_index())),
        "inside a lane of the job.*only one axis",
    ),
    "one weight": (
        lambda odd: fpar.grad_and_value(loss)({"w": torch.tensor([1.0, 1 + odd / 1e6])}, ONES),
        r"params\['w'\] is .* fingerprint \w+ in process 0, but .* in process 2.*fpar.replicate",
    ),
    "names of params": (
        lambda odd: fpar.data_parallel(lambda p, x: x, {"v" if odd else "w": ONES}, ONES),
        r"process 0 has params\['w'\], but process 2 has params\['v'\]",
    ),
    "rows": (
        lambda odd: fpar.data_parallel(lambda p, x: x, None, torch.arange(1e5) + odd),
        "inputs is .* in process 0, but .* in process 2.*fpar.distributed.local",
    ),
    "captions": (
        lambda odd: fpar.scatter(["a", "b", "d" if odd else "c"]),
        "tree is 3 items .* in process 0, but 3 items .* in process 2",
    ),
    "shape of a replica": (
        lambda odd: fpar.replicate(ONES[odd:]),
        r"tree is .*\(6, 2\) in process 0, but .*\(5, 2\) in process 2",
    ),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_is_an_error_that_shows_both_sides(job, me, name):
    call, message = MISMATCHES[name]
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(int(me == 2))


def test_a_skipped_backward_is_not_paired_with_a_later_call(job, me):
    w = randn(1, requires_grad=True)
    first, second = (fpar.data_parallel(torch.mul, w, randn(3)).sum() for _ in range(2))
    with pytest.raises(RuntimeError, match=r"backward .* process 1 is in another call of"):
        (second if me == 1 else first).backward()
    assert w.grad is None


def test_a_process_that_fails_after_the_others_have_returned_ends_the_job(job, me):
    class Fragile(NamedTuple):
        x: torch.Tensor

    def build(values):  # Joining the outputs calls this on real tensors, after the last message.
        (x,) = values
        if me == 1 and len(x) == len(ONES):
            raise KeyError("too late")
        return Fragile(x)

    Fragile._make = build
    with pytest.raises(KeyError) if me == 1 else contextlib.nullcontext():
        fpar.data_parallel(lambda _, x: Fragile(x), (), ONES)
    with pytest.raises(RuntimeError, match=r"in different calls.*too late.*init\(\)"):
        fpar.gather(local(ONES))


def test_a_process_that_goes_on_after_an_error_in_backward_ends_the_job(job, me):
    def fail(grad):
        if me == 1:
            raise KeyError("in a hook")

    y = fpar.data_parallel(torch.mul, randn(1, requires_grad=True), randn(7))
    y.register_hook(fail)
    with pytest.raises(RuntimeError, match="in different calls"):
        with contextlib.suppress(KeyError):
            y.sum().backward()
        fpar.gather(local(ONES))


def test_processes_may_build_their_steps_at_different_times(job, me):
    params, x = {"w": randn(2)}, randn(7, 2)
    replicas, step = fpar.replicate(params), fpar.grad_and_value(loss)
    for _ in range(5):
        step = fpar.grad_and_value(loss) if me == 1 else step
        same(step(replicas, x)[1], loss(params, x))


def test_a_process_with_no_rows_takes_part_when_a_module_touches_its_replicas(job):
    model, x = Stateful("trainable", lambda t, _: t.data), randn(2, 3)
    step = fpar.grad_and_value(lambda p, x: fpar.functional(model)(p, x).mean())
    same(step(fpar.replicate(dict(model.named_parameters()), detach=True), x)[1], model(x).mean())


def test_a_process_may_write_its_weights_through_a_view_if_all_agree(job):
    x, write = randn(7, 3), INDIRECT_WRITES["view"]
    model = Stateful("frozen", write)
    split = copy.deepcopy(model)
    same((fpar.data_parallel(fpar.functional(split), {}, x), split.state), (model(x), model.state))
    with pytest.raises(RuntimeError, match=r"processes wrote different values.*whole_batch"):
        fpar.data_parallel(fpar.functional(Stateful("frozen", write, torch.mean)), {}, x)


def test_state_that_is_split_over_the_processes_is_refused(job):
    norm = nn.BatchNorm1d(2, affine=False)
    state = {"running_mean": torch.zeros(3, 2)}
    with pytest.raises(RuntimeError, match=r"'running_mean'.*split over the processes.*Shards"):
        fpar.pmap(fpar.functional(norm))(state, torch.randn(3, 4, 2))
    assert not state["running_mean"].any()


def test_lanes_that_update_different_buffers_are_refused(job, me):
    norms = [nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False).double()]
    fn = lambda _, x: fpar.functional(norms[0])({}, x) if me else x
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"lane 0 used the buffers \[\]"):
        fpar.data_parallel(fn, None, torch.randn(6, 2))
    assert not norms[0].running_mean.any()


@pytest.mark.parametrize("when", ["weight", "forward", "collective", "backward"])
def test_an_exception_reaches_every_process_and_changes_nothing(job, me, when):
    def fail(value, now):
        if armed and me == 1 and now == when:
            raise KeyError("no such label")
        return value

    def fn(params, x):
        y = fail(fpar.functional(model)(params, x), "forward")
        y.register_hook(lambda g: fail(g, "backward"))
        return (fpar.pmean(fail(y, "collective").mean()) if when == "collective" else y).mean()

    model, x, armed = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(6, 2), False
    step = fpar.grad_and_value(fn, weight=lambda x: fail(len(x), "weight"))
    step(dict(model.named_parameters()), x)
    before, armed = fpar.tree_map(torch.clone, model.state_dict()), True
    with pytest.raises(KeyError, match="no such label" if me == 1 else "process 1 raised KeyError"):
        step(dict(model.named_parameters()), x)
    same(model.state_dict(), before, atol=0, rtol=0)


def test_an_exception_does_not_wait_for_a_slow_process(job, me):
    def fn():
        if me == 1:
            raise ValueError("bad row")
        if me == 2:
            dist.barrier()  # The others come here only after they have had their error.

    with pytest.raises(ValueError, match="bad row"):
        collective(fn)
    if me != 2:
        dist.barrier()


def test_a_stalled_process_is_named_at_the_timeout(job, me):
    fpar.distributed.init(timeout=1)
    params, x = {"w": randn(2)}, randn(6, 2)
    resident = fpar.replicate(params)

    def stalls(params, x):
        time.sleep(2.5 if me == 2 else 0)
        return loss(params, x)

    with pytest.raises(RuntimeError, match="process 2 did not answer within the timeout of 1 s"):
        fpar.grad_and_value(stalls)(resident, x)
        fpar.scatter(x)
    with pytest.raises(RuntimeError, match=r"the job has ended.*init\(\)"):
        fpar.scatter(x)
    assert fpar.distributed.init(timeout=20) == job
    same(fpar.gather(resident, dim=None), params)


def test_the_jobs_devices_are_refused_after_shutdown(job):
    fpar.distributed.shutdown()
    assert not dist.is_initialized() and fpar.distributed.process_count() == 1
    assert type(fpar.devices()) is tuple
    with pytest.raises(RuntimeError, match="a job that this process is not in"):
        fpar.scatter(torch.ones(3), job)


@pytest.mark.parametrize("intrude", [fpar.scatter, fpar.spmd(torch.neg)])
def test_a_second_thread_is_refused_and_the_running_call_is_unharmed(job, intrude):
    def fn(x):
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="another thread"):
            pool.submit(intrude, ONES).result()
        return x * fpar.psum(1)

    same(fpar.spmd(fn)(ONES), 3 * ONES)
    with ThreadPoolExecutor(1) as pool:  # In turn, any thread may call.
        same(pool.submit(fpar.spmd(torch.neg), ONES).result(), -ONES)
