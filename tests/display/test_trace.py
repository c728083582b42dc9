"""What a trace records, and what torch's profiler sees."""

import collections
import contextvars
import gc
import pickle
import threading
import time
import weakref

import pytest
import torch
from torch.func import grad, vmap

import fpar
from tests.display.reading import Page
from tests.helpers import CPUS, randn, same


def activities(trace, row):
    """What a row of the timeline shows, in order."""
    (titles,) = [titles for text, titles in Page(trace).rows if "".join(text).startswith(row)]
    return [(title.partition(",")[0], title.partition(": ")[2]) for title in titles]


def test_timeline_shows_moving_computing_and_waiting():
    def late_last(x):
        time.sleep(0.5 * (fpar.axis_index() == 2))
        return fpar.psum(x.sum())

    with fpar.trace() as t:
        fpar.spmd(late_last, devices=CPUS)(randn(7))
    assert activities(t, "caller") == [("moving", "scatter"), ("moving", "gather")]
    computing, moving = ("computing", "spmd"), ("moving", "psum")
    assert activities(t, "lane 0")[:4] == [computing, ("waiting", "psum"), moving, computing]
    assert activities(t, "lane 2")[:3] == [computing, moving, computing]
    page = Page(t)
    for text in repr(t), page.text:
        assert "of 1 call in" in text and all(f"lane {i} (cpu)" in text for i in range(3))
        assert "Limited by imbalance" in text and "Lane 2 computes" in text
    assert any(a.get("title", "").endswith(": psum") for a in page.attributes)


def test_every_function_is_one_call_and_keeps_its_answer():
    w, x = randn(), randn(6)
    loss = lambda w, x: (w * x).sin().sum()
    with fpar.trace() as t:
        shards = fpar.parallel_apply(loss, fpar.replicate(w, CPUS), fpar.scatter(x, CPUS))
        same(fpar.reduce(shards), loss(w, x))
        same(fpar.gather(shards).sum(), loss(w, x))
        same(fpar.pmap(torch.sin, devices=CPUS)(x[:3]), x[:3].sin())
        step = fpar.grad_and_value(loss, devices=CPUS, reduction="sum", micro_batch=1)
        same(step(w, x)[0], grad(loss)(w, x))
        split = lambda w: fpar.data_parallel(loss, w, x, CPUS, out_dims="sum")
        same(vmap(grad(split))(w[None])[0], grad(loss)(w, x))
    assert "of 8 calls" in repr(t)


def test_idle_lanes_keep_the_others_numbers():
    with fpar.trace() as t:
        fpar.data_parallel(torch.mul, randn(), randn(4), CPUS, sizes=[1, 0, 3])
    assert "lane 2" in repr(t) and "lane 1" not in repr(t)


def test_call_from_a_lane_is_that_lanes_computing():
    def inner():
        with fpar.trace() as own:
            fpar.spmd(fpar.psum, devices=CPUS)(randn(3))
        return repr(own)

    with fpar.trace() as t:
        (text,) = fpar.parallel_apply(inner, devices=["cpu"])
    assert "of 1 call" in text and "lane 2" in text
    assert "of 1 call" in repr(t) and "lane 1" not in repr(t)
    assert activities(t, "lane 0") == [("computing", "parallel_apply")]


def test_only_this_threads_calls_inside_the_block_count():
    call = lambda: fpar.spmd(fpar.psum, devices=CPUS)(randn(3))
    with fpar.trace() as outer:
        call()
        thread = threading.Thread(target=contextvars.copy_context().run, args=[call])
        thread.start()
        thread.join()
        with fpar.trace() as inner:
            call()
    call()
    assert "of 2 calls" in repr(outer) and "of 1 call" in repr(inner)


def test_trace_can_be_resumed_but_not_entered_twice():
    t = fpar.trace()
    assert "no calls" in repr(t) and "no calls" in Page(t).text
    for _ in range(2):
        with t:
            fpar.scatter(randn(3), CPUS)
            with pytest.raises(RuntimeError, match="already recording"):
                t.__enter__()
    assert "of 2 calls" in repr(t)


def test_error_in_a_lane_leaves_a_readable_trace_and_stops_recording():
    def fail(x):
        return fpar.psum(x) if fpar.axis_index() else 1 / 0

    with pytest.raises(ZeroDivisionError), fpar.trace() as t:
        fpar.spmd(fail, devices=CPUS)(randn(3))
    assert "lane 2" in repr(t) and "lane 2" in Page(t).text
    fpar.scatter(randn(3), CPUS)
    assert "of 1 call" in repr(t)


def test_trace_holds_no_tensor():
    x = randn(6)
    alive = weakref.ref(x)
    with fpar.trace() as t:
        fpar.spmd(fpar.psum, devices=CPUS, in_dims=None)(x)
    del x
    gc.collect()
    assert alive() is None and b"torch" not in pickle.dumps(t)


def test_long_loop_takes_no_more_room_than_a_short_one():
    def size(calls):
        with fpar.trace() as t:
            for _ in range(calls):
                fpar.spmd(fpar.psum, devices=CPUS)(randn(3))
        assert f"of {calls} calls" in repr(t) and "the last 12 calls" in repr(t)
        return len(pickle.dumps(t))

    assert size(300) < 1.3 * size(20)


@pytest.mark.parametrize(
    ("lanes", "collectives", "note"), [(3, 1200, "first 500 collectives"), (64, 3, "48 more lanes")]
)
def test_busy_call_has_a_small_timeline(lanes, collectives, note):
    with fpar.trace() as t:
        work = lambda: [fpar.barrier() for _ in range(collectives)] and None
        fpar.parallel_apply(work, devices=["cpu"] * lanes)
    assert note in repr(t) and len(repr(t)) < 3000 and len(t._repr_html_()) < 100_000
    assert len(pickle.dumps(t)) < 300_000


def test_profiler_names_lanes_and_collectives_and_sees_their_ops(capfd):
    step = fpar.grad_and_value(lambda w, x: fpar.psum((w * x).sin().sum()), devices=CPUS)
    for _ in range(2):  # The first must leave nothing behind for the second to count twice.
        with torch.profiler.profile() as profile:
            for _ in range(5):
                step(randn(), randn(7))
        seen = collections.Counter()
        for event in profile.events():
            parent = event.cpu_parent
            while parent is not None and not parent.name.startswith("fpar: lane"):
                parent = parent.cpu_parent
            seen[event.name, parent and parent.name] += 1
        assert seen["fpar: grad_and_value", None] == 5
        for lane in range(3):
            for name in "aten::sin", "fpar: psum", "SinBackward0":
                assert seen[name, f"fpar: lane {lane} (cpu)"] == 5
    assert "callback" not in capfd.readouterr().err
    assert not any(fpar.parallel_apply(torch.autograd._profiler_enabled, devices=CPUS))
