"""The CUDA features that the tests use, and what takes their place on the simulator."""

import contextlib

import pytest
import torch

import fpar
from tests import simulator

# About 0.2 s, in which the host has ample time to queue the rest of a test's work.
DELAY_CYCLES = 400_000_000
WARM_UP = 3  # How often a function runs before it is captured.


def is_cuda():
    return fpar.devices()[0].type == "cuda"


def is_simulated():
    return fpar.devices()[0].type == "sim"


def require_cuda(feature):
    if not is_cuda():
        pytest.skip(f"{feature} needs CUDA")


def several_cards():
    if len(cards := fpar.devices()) < 2:
        pytest.skip("it needs more than one card")
    return list(cards)


def synchronize():
    for card in fpar.devices():
        torch.accelerator.synchronize(card)


def delay():
    """Keep the current stream busy, without blocking the host or any other stream.

    The simulator needs no delay, because it reports every order in which the work could have run.
    """
    if not is_simulated():
        require_cuda("a delay")
        torch.cuda._sleep(DELAY_CYCLES)


def race_check():
    """Return a context that fails if the simulator finds a race in it."""
    return simulator.checked() if is_simulated() else contextlib.nullcontext()


def take_races():
    """Return and clear the races that the simulator has found. A real card reports none."""
    return simulator.reports() if is_simulated() else []


@contextlib.contextmanager
def no_host_waits():
    """Raise a RuntimeError if any thread waits for a card."""
    if is_simulated():
        with simulator.counted() as counts:
            yield
        if counts.host_syncs:
            raise RuntimeError(f"called a synchronizing operation: {counts.host_syncs}")
        return
    require_cuda("detecting a wait")
    try:
        torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(run):
    """Capture `run()` in a CUDA graph, and return a function that replays it and gives its result.

    The simulator has no graphs, so there a replay is another call, in which the host must not wait.
    """
    if is_simulated():
        for _ in range(WARM_UP):
            run()
        return no_host_waits()(run)
    require_cuda("a graph")
    stream = torch.cuda.Stream()
    synchronize()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP):
            run()
    graph = torch.cuda.CUDAGraph()
    # torch does not restore the current stream if the capture fails, so the outer context does.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        result = run()

    def replay():
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def compiler():
    """Start with no compiled code. Inductor generates it, unless the card is simulated."""
    from tests.compiling import fresh_compiler, without_inductor

    with without_inductor() if is_simulated() else fresh_compiler():
        yield
