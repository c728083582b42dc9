"""Checkpoints move between threads and processes, fpar and torch, and one release and the next."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import fpar
from tests.checkpoint import runs
from tests.checkpoint.runs import exactly, weights
from tests.helpers import CPUS, same
from tests.pages import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def fresh(devices=None, seed=1):
    return runs.start(fpar.shard(weights(seed), devices))


def in_two_processes(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    devices = fpar.distributed.init(timeout=60)
    mesh = init_device_mesh(devices[0].type, (2,))
    split = lambda x: distribute_tensor(x, mesh, [Shard(x.ndim - 1)]) if x.ndim else x
    theirs = {"params": {name: split(x) for name, x in weights(1).items()}}
    dcp.load(theirs, checkpoint_id=folder / "threads")
    dcp.save(theirs, checkpoint_id=folder / "dtensor")
    resumed = runs.train(fpar.load(folder / "threads", fresh()), 6)
    fpar.save(folder / "processes", runs.train(fresh(seed=0), 3))
    ends = theirs["params"]["w"].full_tensor(), fpar.gather(resumed["params"])
    return fpar.tree_map(torch.Tensor.cpu, ends)


@pytest.mark.slow
def test_a_run_moves_between_three_threads_two_processes_and_dtensor(tmp_path):
    fpar.save(tmp_path / "threads", runs.train(fresh(CPUS, seed=0), 3))
    halfway, expected = (runs.unbroken(steps)["params"] for steps in (3, 6))
    for read, resumed in fpar.distributed.launch(in_two_processes, tmp_path, processes=2):
        same((read, resumed), (halfway["w"], expected))
    resumed = runs.train(fpar.load(tmp_path / "processes", fresh(CPUS)), 6)
    same(fpar.gather(resumed["params"]), expected)
    loaded = fpar.load(tmp_path / "dtensor", {"params": fresh(CPUS)["params"]})
    same(fpar.gather(loaded["params"]), halfway)


def test_torchs_load_reads_whole_tensors(tmp_path):
    fpar.save(tmp_path, runs.train(fresh(CPUS, seed=0), 3))
    state = {"params": weights(1), "step": 0, "schedule": {"last_epoch": 0}}
    dcp.load(state, checkpoint_id=tmp_path)
    same(state, {"params": runs.unbroken(3)["params"], "step": 3, "schedule": {"last_epoch": 3}})


def test_torchs_converter_makes_one_file_with_the_documented_names(tmp_path):
    fpar.save(tmp_path / "folder", runs.train(fresh(CPUS, seed=0), 3))
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "whole.pt")
    state, run = torch.load(tmp_path / "whole.pt"), runs.unbroken(3)
    assert state.keys() == run.keys() and state["schedule"] == run["schedule"].state_dict()
    same(state["params"], run["params"])
    moments = {f"params.{name}": run["optimizer"].state[x] for name, x in run["params"].items()}
    same(state["optimizer"]["state"], moments)
    assert [group["params"] for group in state["optimizer"]["param_groups"]] == [
        ["params.w"],
        ["params.b", "params.out", "params.scale"],
    ]


def test_a_checkpoint_of_torchs_can_be_loaded_and_replaced(tmp_path):
    log = [{"loss": 2.0}, {"loss": 1.0}]
    writer = dcp.FileSystemWriter(tmp_path, per_thread_copy_ahead=0)  # The simulator needs this.
    dcp.save({"params": weights(), "log": log}, storage_writer=writer)
    state = fpar.load(tmp_path, {"params": fpar.shard(weights(1), CPUS), "log": None})
    exactly(fpar.gather(state["params"]), weights())
    assert state["log"] == log
    fpar.save(tmp_path, state)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("lanes", [1, 2, 3])
def test_the_stored_checkpoint_of_format_1_resumes(lanes):
    """It holds `runs.train(fresh(CPUS, seed=0), 3)`. Never remake it: users have such files."""
    state = fpar.load(ROOT / "tests/stored/checkpoint-1", fresh(CPUS[:lanes]))
    assert state["step"] == 3
    same(fpar.gather(runs.train(state, 6)["params"]), runs.unbroken(6)["params"])
