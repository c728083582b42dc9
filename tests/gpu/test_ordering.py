"""The ordering guarantees of docs/streams.md, with a delay on the stream that must be waited for.

Each scenario returns a tensor that should be full of `value`. Its control runs it again without
fpar's waits and `record_stream` calls, and must get something else. Otherwise the delay hides
nothing and the scenario proves nothing.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from unittest import mock

import pytest
import torch

import fpar
from fpar._devices import copies, streams
from tests.gpu import hardware
from tests.gpu.hardware import delay, synchronize

SIZE = 4096
# Every run has a new value, so memory that an earlier run has left behind is never right.
_values = itertools.count(1.0)


@dataclasses.dataclass
class Run:
    """One run of a scenario. The last lane is on `card`, but not on the caller's stream."""

    devices: list
    streams: list | None
    value: float
    delay: Callable
    under_test: Callable  # Gives the context in which a control removes the ordering.

    @property
    def card(self):
        return self.devices[-1]

    @property
    def options(self):
        return {"devices": self.devices, "streams": self.streams}

    def full(self, value):
        """Return a tensor on the card that is ready on every stream."""
        tensor = torch.full((SIZE,), value, device=self.card)
        synchronize()
        return tensor

    def in_last_lane(self, fn, *args):
        others = [lambda *_: None] * (len(self.devices) - 1)
        return fpar.parallel_apply([*others, fn], *args, **self.options)[-1]

    def delay_last_lane(self):
        if fpar.axis_index() == fpar.axis_size() - 1:
            self.delay()

    def delay_on(self, stream):
        with stream:
            self.delay()

    def delay_backward(self, tensor):
        """Delay the last lane's backward when it reaches `tensor`."""
        if fpar.axis_index() == fpar.axis_size() - 1:
            tensor.register_hook(lambda _: self.delay())
        return tensor


def lanes_start_after_the_callers_work(run):
    x = run.full(0.0)
    run.delay()
    x.fill_(run.value)
    with run.under_test():
        copy = run.in_last_lane(x.clone)
    synchronize()
    return copy


def the_callers_work_starts_after_the_lanes(run, raises=False):
    def lane():
        run.delay()
        x.fill_(run.value)
        if raises:
            raise KeyError("on purpose")

    x = run.full(0.0)
    with run.under_test(), pytest.raises(KeyError) if raises else contextlib.nullcontext():
        run.in_last_lane(lane)
    return x.clone()


def the_callers_work_starts_after_a_lane_that_raised(run):
    return the_callers_work_starts_after_the_lanes(run, raises=True)


def results_may_be_used_at_once(run):
    def lane(_, x):
        run.delay_last_lane()
        return x * run.value

    ones = run.full(1.0)
    with run.under_test():
        return fpar.data_parallel(lane, (), ones, output_device=run.card, **run.options)


def results_may_be_freed_at_once(run):
    def lane():
        return torch.full((SIZE,), run.value, device=run.card), torch.accelerator.current_stream()

    with run.under_test():
        result, lanes_stream = run.in_last_lane(lane)
    synchronize()
    run.delay()
    copy = result.clone()
    del result
    with lanes_stream:  # One of these gets the result's memory, if that is free.
        others = [torch.zeros(SIZE, device=run.card) for _ in range(64)]
    synchronize()
    del others
    return copy


def arguments_may_be_overwritten_at_once(run):
    def lane(w):
        run.delay()
        return w.clone()

    w = run.full(run.value)
    with run.under_test():
        copy = run.in_last_lane(lane, w)
    w.zero_()
    synchronize()
    return copy


def arguments_may_be_freed_at_once(run):
    def lane(w):
        run.delay()
        return w.clone()

    w = run.full(run.value)
    with run.under_test():
        copy = run.in_last_lane(lane, w)
    del w
    others = [torch.zeros(SIZE, device=run.card) for _ in range(64)]
    synchronize()
    del others
    return copy


def pinned_arguments_may_be_overwritten_at_once(run):
    x = torch.empty(SIZE, pin_memory=True).fill_(run.value)
    run.delay_on(streams.side_place(run.card, streams.INBOUND).stream)
    with run.under_test():
        (copy,) = fpar.scatter(x, [run.card])
    x.zero_()
    synchronize()
    return copy


def uploads_may_be_used_at_once(run):
    x = torch.empty(SIZE, pin_memory=True).fill_(run.value)
    run.delay_on(streams.side_place(run.card, streams.INBOUND).stream)
    with run.under_test():
        (copy,) = fpar.scatter(x, [run.card])
    return copy.clone()


def prefetched_batches_may_be_used_at_once(run):
    x = torch.empty(SIZE, pin_memory=True).fill_(run.value)
    run.delay_on(streams.side_place(run.card, streams.PREFETCH).stream)
    with run.under_test():
        ((copy,),) = fpar.prefetch([x], [run.card])
    return copy.clone()


def one_row_for_the_last_lane(run):
    """Return a batch with a row for each lane, whose sum is the last row.

    The weights that go with it are negative, so that no product that forward has freed is right.
    """
    return torch.stack([run.full(0.0)] * (len(run.devices) - 1) + [run.full(run.value)])


def gradients_of_a_map_may_be_used_at_once(run):
    lane = lambda w, x: run.delay_backward(w * x).sum()
    w, x = run.full(-1.0).requires_grad_(), one_row_for_the_last_lane(run)
    total = fpar.data_parallel(lane, w, x, out_dims="sum", **run.options)
    synchronize()
    with run.under_test():
        return torch.autograd.grad(total, w)[0].clone()


def gradients_of_a_step_may_be_used_at_once(run):
    loss = lambda w, x: run.delay_backward(w * x).sum()
    w, x = run.full(-1.0), one_row_for_the_last_lane(run)
    synchronize()
    with run.under_test():
        return fpar.grad_and_value(loss, reduction="sum", **run.options)(w, x)[0].clone()


def sharded_weights_are_gathered_after_their_update(run):
    pieces = fpar.shard(run.full(0.0), run.devices)
    synchronize()
    run.delay()
    for piece in fpar.tree_leaves(pieces):
        piece.fill_(run.value)
    with run.under_test(), torch.no_grad():
        whole = run.in_last_lane(lambda w: w + 0, pieces)
    synchronize()
    return whole


def a_collective_waits_for_every_lane_and_its_input_may_be_overwritten(run):
    def lane(term):
        run.delay_last_lane()
        term.fill_(run.value if fpar.axis_index() == fpar.axis_size() - 1 else 0)
        total = fpar.psum(term)
        term.fill_(-1)
        return total.clone()

    terms = fpar.replicate(run.full(-1.0), **run.options)
    synchronize()
    with run.under_test():
        totals = fpar.parallel_apply(lane, terms, streams=run.streams)
    synchronize()
    return torch.stack([total.cpu() for total in totals])


SCENARIOS = [
    lanes_start_after_the_callers_work,
    the_callers_work_starts_after_the_lanes,
    the_callers_work_starts_after_a_lane_that_raised,
    results_may_be_used_at_once,
    results_may_be_freed_at_once,
    arguments_may_be_overwritten_at_once,
    arguments_may_be_freed_at_once,
    pinned_arguments_may_be_overwritten_at_once,
    uploads_may_be_used_at_once,
    prefetched_batches_may_be_used_at_once,
    gradients_of_a_map_may_be_used_at_once,
    gradients_of_a_step_may_be_used_at_once,
    sharded_weights_are_gathered_after_their_update,
    a_collective_waits_for_every_lane_and_its_input_may_be_overwritten,
]


@contextlib.contextmanager
def without_ordering():
    """Remove fpar's waits, its `record_stream` calls, and its staging of uploads."""
    nothing = lambda *_: None
    unstaged = lambda tensors, device: [x.to(device, non_blocking=True) for x in tensors]
    with (
        mock.patch.multiple(streams, wait=nothing, record=nothing),
        mock.patch.object(streams.Event, "make_wait", nothing),
        mock.patch.object(copies, "_upload", unstaged),
    ):
        yield


@functools.cache
def users_stream(card, number):
    """CUDA has a pool of 32 streams, so new ones for each test would soon be fpar's own too."""
    return torch.Stream(card)


def comes_out_right(scenario, arrangement, under_test):
    card = fpar.devices()[0]
    devices = [*hardware.several_cards(), card] if arrangement == "all-cards" else [card] * 3
    own = arrangement == "users-streams"
    lane_streams = [users_stream(card, lane) for lane in range(3)] if own else None
    run = lambda *parts: Run(devices, lane_streams, next(_values), *parts)
    with users_stream(card, "caller") if own else contextlib.nullcontext():
        # Loading a kernel or getting memory from the driver can make all streams wait for a delay.
        # So both are done in advance.
        for _ in range(2):
            scenario(run(lambda: None, contextlib.nullcontext))
            synchronize()
        assert not hardware.take_races()
        result = scenario(delayed := run(delay, under_test))
        synchronize()
        return not hardware.take_races() and bool((result.cpu() == delayed.value).all())


@pytest.mark.parametrize("arrangement", ["default-streams", "users-streams", "all-cards"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_guarantee(scenario, arrangement):
    assert comes_out_right(scenario, arrangement, contextlib.nullcontext)


@pytest.mark.parametrize("arrangement", ["default-streams", "users-streams"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_control_goes_wrong_without_fpars_ordering(scenario, arrangement):
    # On a busy machine, the host can take longer than a delay.
    assert not all(comes_out_right(scenario, arrangement, without_ordering) for _ in range(3))


def test_backward_runs_on_each_lanes_stream(card):
    def lane(w, x):
        y, forward = w * x, torch.accelerator.current_stream()
        y.register_hook(lambda _: pairs.append((forward, torch.accelerator.current_stream())))
        return y

    w, pairs = torch.ones((), device=card, requires_grad=True), []
    fpar.data_parallel(lane, w, torch.ones(3, device=card), [card] * 3).sum().backward()
    assert len({forward.stream_id for forward, _ in pairs}) == 3
    assert all(forward == backward for forward, backward in pairs)
