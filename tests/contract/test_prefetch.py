import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fpar
from tests.helpers import CPUS, Batch, randn, same


def whole(shards, **options):
    return fpar.gather(shards, "cpu", **options)


@pytest.mark.parametrize("depth", [1, 2, 50])
def test_batches_come_in_order_in_every_epoch(lanes, depth):
    loader = DataLoader(TensorDataset(randn(23, 2), torch.arange(23)), batch_size=7)
    batches = fpar.prefetch(loader, lanes.devices, depth=depth)
    assert len(batches) == 4
    for _ in range(2):
        same([whole(shards) for shards in batches], list(loader))


def test_training_on_prefetched_batches_equals_one_device(lanes):
    loss = lambda w, batch: (batch.x @ w - batch.y).square().mean()
    batches = [Batch(randn(rows, 2), randn(rows)) for rows in (7, 8, 7, 2)]
    step = fpar.grad_and_value(loss, **lanes.options)
    expected = randn(2)
    w = lanes.put(expected)
    for shards, batch in zip(fpar.prefetch(batches, lanes.devices), batches, strict=True):
        w = w - 0.1 * step(w, shards)[0]
        expected = expected - 0.1 * torch.func.grad(loss)(expected, batch)
    same(w, expected)


def test_loader_may_reuse_its_buffers(lanes):
    def loader():
        batch = {"x": lanes.put(torch.zeros(4)), "n": np.zeros(4), "all": np.zeros(1), "ids": []}
        for i in range(5):
            batch["x"][:], batch["n"][:], batch["all"][:], batch["ids"][:] = i, i, i, [i] * 4
            yield batch

    dim = {"all": None, "ids": "items"}
    seen = list(fpar.prefetch(loader(), lanes.devices, dim=dim))
    for i, batch in enumerate(whole(shards, dim=dim) for shards in seen):
        assert batch["x"].tolist() == batch["n"].tolist() == batch["ids"] == [i] * 4
        assert batch["all"].tolist() == [i]


def test_dim_and_sizes_are_as_in_scatter(lanes):
    x = randn(2, 6)
    (shards,) = fpar.prefetch([x], lanes.devices, dim=1, sizes=lambda rows: [1, rows - 1, 0])
    widths = fpar.parallel_apply(lambda x: torch.tensor(x.shape[1]), shards)
    assert whole(widths).tolist() == [1, 5, 0]
    same(whole(shards, dim=1), x)


def test_gradients_reach_the_batches(lanes):
    batches = [randn(4, requires_grad=True) for _ in range(3)]
    for shards in fpar.prefetch(batches, lanes.devices):
        whole(fpar.tree_map(torch.square, shards)).sum().backward()
    same([x.grad for x in batches], [2 * x for x in batches])


def test_loaders_exception_comes_after_the_batches_before_it(lanes):
    def loader():
        yield from (torch.full((3,), i) for i in range(4))
        raise OSError("disk gone")

    seen = []
    with pytest.raises(OSError, match="disk gone"):
        for shards in fpar.prefetch(loader(), lanes.devices):
            seen.append(int(whole(shards)[0]))
    assert seen == [0, 1, 2, 3]


def test_reads_no_further_ahead_than_depth_and_stops_when_abandoned():
    read, closed = [], []

    class Endless:
        def __iter__(self):
            try:
                while True:
                    read.append(None)
                    yield torch.ones(3)
            finally:
                closed.append(True)

    threads = threading.active_count()
    batches = fpar.prefetch(Endless(), CPUS, depth=3)
    assert not read
    for used, _ in enumerate(batches, 1):
        assert len(read) == used + 3
        if used == 2:
            break
    assert (len(read), closed, threading.active_count()) == (5, [True], threads)


def test_keeps_no_batch_that_it_has_handed_out():
    batches = iter(fpar.prefetch((torch.ones(3) for _ in range(9)), CPUS))
    gc.disable()
    try:
        shard = weakref.ref(next(batches)[0])
        assert shard() is None
    finally:
        gc.enable()


def test_has_a_length_only_if_the_loader_does():
    batches = fpar.prefetch(iter([torch.ones(3)]), CPUS)
    assert not hasattr(batches, "__len__")
    assert len(list(batches)) == 1
    assert list(fpar.prefetch([], CPUS)) == []


def test_random_loader_and_random_steps_repeat_with_the_seed():
    def run():
        torch.manual_seed(1)
        batches = fpar.prefetch((torch.rand(4) for _ in range(6)), CPUS)
        return [whole(shards) + torch.rand(4) for shards in batches]

    same(run(), run(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batches": 3}, TypeError, "iterable"),
        ({"depth": 0}, ValueError, "depth is 0"),
        ({"depth": 1.5}, TypeError, "depth is 1.5"),
        ({"devices": []}, ValueError, "devices is empty"),
        ({"dim": "sum"}, ValueError, "dim has 'sum'"),
    ],
)
def test_bad_arguments_are_refused_before_any_batch(options, error, message):
    with pytest.raises(error, match=f"prefetch: .*{message}"):
        fpar.prefetch(**{"batches": [torch.ones(3)], "devices": CPUS, **options})


def test_bad_batch_is_named_in_its_turn():
    batches = iter(fpar.prefetch([torch.ones(3), Batch(torch.ones(3), torch.ones(2))], CPUS))
    next(batches)
    with pytest.raises(ValueError, match=r"prefetch: batch\.y has 2 rows"):
        next(batches)
