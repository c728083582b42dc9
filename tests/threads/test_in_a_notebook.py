"""What people do to a notebook, done to a real kernel."""

import textwrap
import time

import pytest

from tests.jupyter import kernel_manager

SETUP = """
import threading, time
from typing import NamedTuple
import torch, fpar

torch.manual_seed(0)
lanes = fpar.devices("cpu", 3)
w, x = torch.randn(4, dtype=torch.double), torch.randn(7, 4, dtype=torch.double)
threads = torch.get_num_threads()

def check():
    loss = lambda w, x: (x @ w).sin().mean()
    expected = torch.func.grad_and_value(loss)(w, x)
    for devices in lanes, lanes[:2]:
        torch.testing.assert_close(fpar.grad_and_value(loss, devices=devices)(w, x), expected)
    total = fpar.spmd(lambda x: fpar.psum(x.sum()), devices=lanes, out_dims=None)
    torch.testing.assert_close(total(x), x.sum())
    torch.testing.assert_close(torch.func.jvp(total, (x,), (x,))[1], x.sum())
    assert torch.is_grad_enabled() and torch.get_num_threads() == threads

def started():
    fpar.barrier()
    if fpar.axis_index() == 0:
        print("started", flush=True)

def spin():
    while True:
        torch.ones(100, 100).exp()
"""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def outputs(self, source, interrupt=False):
        """A cell's outputs by type. With `interrupt`, press stop once it has printed."""
        found = {"stream": ""}

        def receive(message):
            kind, content = message["msg_type"], message["content"]
            if kind != "stream":
                found[kind] = content
                return
            if interrupt and not found["stream"]:
                time.sleep(0.2)
                self.manager.interrupt_kernel()
            found["stream"] += content["text"]

        self.client.execute_interactive(
            textwrap.dedent(source), output_hook=receive, stop_on_error=False, timeout=60
        )
        return found

    def run(self, source):
        outputs = self.outputs(source)
        assert "error" not in outputs, "\n".join(outputs["error"]["traceback"])
        return outputs


@pytest.fixture(scope="module")
def kernel():
    with kernel_manager() as manager:
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(timeout=60)
            kernel = Kernel(manager, client)
            kernel.run(SETUP)
            yield kernel
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


ENDLESS = {
    "computing": "fpar.parallel_apply(lambda: (started(), spin()), devices=lanes)",
    "two lanes": "fpar.parallel_apply(lambda: (started(), spin()), devices=lanes[:2])",
    "first lane done": """
        fpar.parallel_apply(lambda: (started(), fpar.axis_index() and spin()), devices=lanes[:2])
    """,
    "in a collective": """
        def stuck(x):
            started()
            return spin() if fpar.axis_index() == 2 else fpar.psum(x.sum())
        fpar.spmd(stuck, devices=lanes)(x)
    """,
    "under transforms": """
        split = lambda w: fpar.data_parallel(lambda w, x: (started(), spin()), w, x, lanes)
        torch.func.hessian(split)(w)
    """,
    "traced training loop": """
        step = fpar.grad_and_value(lambda w, x: (x @ w).sin().mean(), devices=lanes[:2])
        print("started", flush=True)
        with fpar.trace():
            while True:
                step(w, x)
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("cell", ENDLESS)
def test_interrupted_cell_stops_and_the_next_one_is_right(kernel, cell):
    assert kernel.outputs(ENDLESS[cell], interrupt=True)["error"]["ename"] == "KeyboardInterrupt"
    kernel.run("check()")
    kernel.run("""
        import sys, traceback
        stacks = lambda: str([traceback.extract_stack(f) for f in sys._current_frames().values()])
        deadline = time.monotonic() + 20
        while " in spin>" in stacks():
            assert time.monotonic() < deadline, "a lane is still running"
            time.sleep(0.01)
    """)


def test_cell_that_failed_in_a_lane_runs_once_mended(kernel):
    cell = """
        def f(x):
            return fpar.psum(x.sum() * (scale if fpar.axis_index() == 1 else 2))
        torch.testing.assert_close(fpar.spmd(f, devices=lanes, out_dims=None)(x), 2 * x.sum())
    """
    for _ in range(2):
        error = kernel.outputs(cell)["error"]
        assert error["ename"] == "NameError" and "raised in lane 1" in "".join(error["traceback"])
    kernel.run("scale = 2")
    kernel.run(cell)
    kernel.run("check()")


def test_redefined_function_takes_effect(kernel):
    kernel.run("step = fpar.grad_and_value(lambda w, x: loss(w, x), devices=lanes)")
    for body in "sin", "cos":
        kernel.run(f"def loss(w, x): return (x @ w).{body}().mean()")
        kernel.run("""
            expected = torch.func.grad_and_value(loss)(w, x)
            torch.testing.assert_close(step(w, x), expected)
            torch.testing.assert_close(fpar.grad_and_value(loss, devices=lanes)(w, x), expected)
        """)


def test_redefined_named_tuple_comes_back_as_the_new_class(kernel):
    for fields in ["a", "b"], ["a", "b"], ["b", "a"], ["a", "b", "c"]:
        kernel.run("class Batch(NamedTuple): " + "; ".join(f"{name}: object" for name in fields))
        kernel.run(f"""
            batch = Batch(*(x + i for i in range({len(fields)})))
            for back in (
                fpar.gather(fpar.scatter(batch, lanes)),
                fpar.data_parallel(lambda _, b: b._replace(a=b.a * 1), None, batch, lanes),
            ):
                assert type(back) is Batch
                torch.testing.assert_close(back._asdict(), batch._asdict())
        """)


def test_shards_from_before_a_redefinition_still_work(kernel):
    define = "class State(NamedTuple): w: object"
    kernel.run(f"{define}\nold = fpar.replicate(State(w), lanes)")
    kernel.run(f"{define}\nnew = fpar.replicate(State(w), lanes)")
    kernel.run("""
        both = fpar.tree_map(torch.add, old, new)
        torch.testing.assert_close(fpar.gather(both, dim=None).w, 2 * w)
    """)


def test_shards_and_traces_reach_the_notebook_as_html_and_text(kernel):
    shown = kernel.run("""
        with fpar.trace() as t:
            shards = fpar.scatter(x, lanes)
        shards
    """)["execute_result"]["data"]
    assert all("float64[3|2|2, 4]" in shown[kind] for kind in ("text/html", "text/plain"))
    shown = kernel.run("t")["execute_result"]["data"]
    assert all("Limited by" in shown[kind] for kind in ("text/html", "text/plain"))


def test_every_lanes_prints_reach_the_cell_that_made_the_call(kernel):
    for cell in "ab":
        source = f"fpar.parallel_apply(lambda: print('{cell}', fpar.axis_index()), devices=lanes)"
        printed = kernel.run(source)["stream"]
        assert printed.count(cell) == 3 and all(lane in printed for lane in "012")
