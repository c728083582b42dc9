"""Seeded random programs of collectives, with delays and faults.

For the long form: FPAR_STRESS_CALLS=10000 pytest -s tests/collectives/test_stress.py
"""

import gc
import os
import random
import time

import psutil
import pytest
import torch

import fpar
from tests.collectives import definitions as by_lists
from tests.helpers import same

CALLS = int(os.environ.get("FPAR_STRESS_CALLS", "400"))
MOST_LANES = 5
FAULTS = {
    "raise": (ZeroDivisionError, "injected"),
    "raise in backward": (ZeroDivisionError, "injected"),
    "return": (RuntimeError, "lane .* called .* but lane"),
    "disagree": (RuntimeError, "called barrier"),
}


def draw_step(rng, count):
    """A collective that keeps a shape of (count, 2), its options, and what follows it."""
    ring = list(enumerate(rng.sample(range(count), count)))
    keep = lambda y: y
    return rng.choice(
        [
            ("psum", {}, keep),
            ("pmean", {}, keep),
            ("pmax", {}, keep),
            ("all_gather", {}, lambda y: y.cumsum(0).mean(0)),
            ("psum_scatter", {}, lambda y: y.expand(count, 2)),
            ("all_to_all", {"split_dim": 0, "concat_dim": 0}, keep),
            ("ppermute", {"perm": ring[: rng.randint(1, count)]}, keep),
            ("pbroadcast", {"source": rng.randrange(count)}, keep),
        ]
    )


def one_call(seed):
    rng = random.Random(seed)
    count = rng.randint(2, MOST_LANES)
    steps = [draw_step(rng, count) for _ in range(rng.randint(1, 3))]
    delays = [[rng.choice([0, 0, 0, 5e-4]) * rng.random() for _ in steps] for _ in range(count)]
    mode = rng.choice(["value", "grad inside", "grad outside", "jvp inside", "grad_and_value"])
    fault = rng.choice(list(FAULTS)) if rng.random() < 0.3 else None
    if fault == "raise in backward" and "grad" not in mode:
        fault = "raise"
    culprit = rng.randrange(count), rng.randrange(len(steps))

    def in_lane(x):
        lane = fpar.axis_index()
        for i, (name, options, finish) in enumerate(steps):
            time.sleep(delays[lane][i])
            if (lane, i) == culprit:
                if fault == "raise":
                    fail()
                elif fault == "raise in backward":
                    x = x.clone()
                    x.register_hook(fail)
                elif fault == "disagree":
                    fpar.barrier()
                elif fault == "return":
                    break
            x = x + finish(getattr(fpar, name)(x.sin(), **options))
        return x.cos().sum()

    def whole(x):
        xs = x.unbind()
        for name, options, finish in steps:
            ys = getattr(by_lists, name)([x.sin() for x in xs], **options)
            xs = [x + finish(y) for x, y in zip(xs, ys)]
        return torch.stack(xs).cos().sum((1, 2))

    x = torch.randn(count, count, 2, dtype=torch.double)
    if fault is None:
        same(split(mode, in_lane, x), unsplit(mode, whole, x), msg=f"wrong value at seed {seed}")
    else:
        with pytest.raises(FAULTS[fault][0], match=FAULTS[fault][1]):
            split(mode, in_lane, x)


def fail(*_):
    raise ZeroDivisionError("injected")


def tangent(f):
    return lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1]


def split(mode, f, x):
    devices = fpar.devices("cpu", len(x))
    if mode == "grad_and_value":
        loss = lambda w, _: f(w[fpar.axis_index()])
        return fpar.grad_and_value(loss, devices=devices, reduction="sum")(x, x)[0]
    if mode == "grad outside":
        return torch.func.grad(lambda x: fpar.pmap(f, devices=devices)(x).sum())(x)
    inner = {"value": f, "grad inside": torch.func.grad(f), "jvp inside": tangent(f)}[mode]
    return fpar.pmap(inner, devices=devices)(x)


def unsplit(mode, f, x):
    if "grad" in mode:
        return torch.func.grad(lambda x: f(x).sum())(x)
    return f(x) if mode == "value" else tangent(f)(x)


def usage():
    gc.collect()
    process = psutil.Process()
    return process.num_threads(), len(gc.get_objects()), process.memory_info().rss / 2**20


@pytest.mark.timeout(120 + CALLS // 10)
def test_no_hang_no_wrong_value_and_no_growth():
    for seed in range(-150, 0):
        one_call(seed)
    before = usage()
    for seed in range(CALLS):
        one_call(seed)
    threads, objects, megabytes = (now - then for now, then in zip(usage(), before))
    print(f"\n{CALLS} calls: {threads:+} threads, {objects:+} objects, {megabytes:+.1f} MiB")
    assert threads <= 0
    assert objects < 200
    assert megabytes < 16
