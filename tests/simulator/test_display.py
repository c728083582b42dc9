"""Shards that are on a device: showing them, and loading them somewhere else."""

import torch

import fpar
from tests.display.reading import both
from tests.display.test_shards import reloaded
from tests.helpers import same

from . import counted

CARDS = ["sim:2", "sim:0", "sim:1"]


def test_display_names_the_devices_and_neither_copies_nor_waits():
    shards = fpar.scatter({"x": torch.ones(7), "n": torch.tensor(1)}, CARDS)
    with counted() as counts:
        shown = both(shards)
    assert counts.copies == counts.host_syncs == []
    assert all("sim:2, sim:0, sim:1" in text and "float32[3|2|2]" in text for text in shown)


def test_shards_loaded_onto_the_host_run_there():
    x = torch.arange(7.0)
    loaded = reloaded(fpar.scatter(x, CARDS), map_location="cpu")
    assert loaded.devices == fpar.devices("cpu", 3)
    same(fpar.gather(fpar.parallel_apply(torch.sin, loaded)), x.sin())
