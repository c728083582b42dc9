"""A call's tensors are freed as soon as nothing uses them."""

import gc
import weakref

import pytest

import fpar
from tests.helpers import CPUS, randn


def test_only_what_is_returned_outlives_the_lanes():
    logits = []

    def loss(w, x):
        logits.append(weakref.ref(y := x @ w))
        return y.mean()

    value = fpar.data_parallel(loss, randn(3, 1000), randn(7, 3), CPUS, out_dims="mean")
    assert value.untyped_storage().nbytes() == 8
    assert [ref() for ref in logits] == [None] * 3


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("step", [False, True], ids=["data_parallel", "grad_and_value"])
def test_a_calls_tensors_are_freed_without_the_cycle_collector(step, requires_grad):
    seen = []

    def loss(params, batch):
        value = (batch["x"] @ params["w"]).mean()
        seen.extend(map(weakref.ref, [params["w"], batch["x"], value]))
        return value

    def call():
        args = {"w": randn(3, requires_grad=requires_grad)}, {"x": randn(7, 3)}
        if step:
            result = fpar.grad_and_value(loss, devices=CPUS)(*args)
        else:
            result = fpar.data_parallel(loss, *args, CPUS, out_dims="mean")
        seen.extend(map(weakref.ref, fpar.tree_leaves([args, result])))

    gc.disable()
    try:
        call()
        assert [ref() for ref in seen] == [None] * len(seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("outcome", ["returns", "raises", "trains", "backward"])
def test_tensors_are_freed_without_the_cycle_collector(outcome):
    seen = []

    def fn(w, x):
        y = x * w
        seen.extend(map(weakref.ref, (w, x, y)))
        if outcome == "raises":
            raise KeyError
        return fpar.pmean(y.mean()) if outcome == "trains" else y.mean()

    def call():
        w, x = randn(1, requires_grad=True), randn(7)
        seen.extend(map(weakref.ref, (w, x)))
        try:
            if outcome == "trains":
                fpar.grad_and_value(fn, devices=CPUS)(w, x)
            elif outcome == "backward":
                fpar.data_parallel(fn, w, x, CPUS, out_dims="mean").backward()
            else:
                fpar.data_parallel(fn, w, x, CPUS, out_dims="mean")
        except KeyError:
            pass

    gc.disable()
    try:
        call()
        assert len(seen) == 11 and [ref() for ref in seen] == [None] * 11
    finally:
        gc.enable()
