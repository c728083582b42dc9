"""Saves that are killed or run out of disk, damaged files, and folders that hold more."""

import errno
import os
import pickle
import re
import shutil
import signal
import sys

import pytest
import torch

import fpar
from tests.checkpoint.runs import exactly, weights
from tests.distributed.jobs import running
from tests.helpers import CPUS, run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses signals, rlimits or flock")
TOUCHES_THE_DISK = "open|mkdir|write|flush|close|__exit__|fsync|rename|replace|unlink|remove|rmdir"


def save(folder, step):
    fpar.save(folder, {"params": fpar.shard(weights(step), CPUS), "step": step})


def step_in(folder):
    """Load the checkpoint, check that all of it is from one save, and say which."""
    state = fpar.load(folder, {"params": weights(99), "step": None})
    exactly(state["params"], weights(state["step"]))
    return state["step"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def data_file(folder):
    (file,) = folder.glob("*.distcp")
    return file


def states_during(call, folder):
    """Return each state that the folder has on the disk, which is what a kill would leave."""

    def look(frame, event, function):
        may_write = event == "c_return" and re.match(TOUCHES_THE_DISK, function.__name__)
        if may_write and (now := contents(folder)) != states[-1]:
            states.append(now)

    states, before = [contents(folder)], sys.getprofile()
    sys.setprofile(look)
    try:
        call()
    finally:
        sys.setprofile(before)
    assert states[-1] == contents(folder)
    return states


@pytest.mark.parametrize("is_first", [False, True])
def test_after_each_step_of_a_save_the_old_checkpoint_or_the_new_is_whole(tmp_path, is_first):
    save(tmp_path / ("other" if is_first else "live"), 1)
    live, steps = tmp_path / "live", []
    for i, state in enumerate(states_during(lambda: save(live, 2), live)):
        (folder := tmp_path / str(i)).mkdir()
        for path, data in sorted(state.items()):
            copy = folder / path.relative_to(live)
            copy.mkdir() if data is False else copy.write_bytes(data)
        if is_first and not (folder / ".metadata").exists():
            with pytest.raises(FileNotFoundError, match="no checkpoint"):
                step_in(folder)
            steps.append(1)
        else:
            steps.append(step_in(folder))
        save(folder, 3)
        assert step_in(folder) == 3 and len(os.listdir(folder)) == 2
    assert steps == sorted(steps) and steps.count(1) > 10 and steps.count(2) > 3


KILLED = """
import os, signal, fpar
from tests.checkpoint.runs import weights

def replace(source, target, real=os.replace):
    if os.path.basename(target) == ".metadata" and os.path.dirname(target) == {folder!r}:
        os.kill(os.getpid(), signal.SIGKILL)
    real(source, target)

os.replace = replace
fpar.save({folder!r}, {{"params": weights(2), "step": 2}})
"""


@on_linux
@pytest.mark.slow
def test_a_process_killed_at_the_last_moment_leaves_the_old_checkpoint_and_no_lock(tmp_path):
    save(tmp_path, 1)
    with running([sys.executable, "-c", KILLED.format(folder=str(tmp_path))]) as process:
        assert process.wait(timeout=60) == -signal.SIGKILL
    assert step_in(tmp_path) == 1
    save(tmp_path, 3)
    assert step_in(tmp_path) == 3 and len(os.listdir(tmp_path)) == 2


FULL = """
import resource, torch, fpar

fpar.load({folder!r}, {{"step": 0}})  # Imports may write files.
for limit in 0, 300, 2_000, 100_000, 399_000:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        fpar.save({folder!r}, {{"x": fpar.shard(torch.ones(100_000), ["cpu"] * 3), "step": 2}})
    except OSError as error:
        print(error)
"""


@on_linux
@pytest.mark.slow
def test_a_write_that_the_system_cuts_short_leaves_the_folder_as_it_was(tmp_path):
    save(tmp_path, 1)
    before = contents(tmp_path)
    errors = run_script(FULL.format(folder=str(tmp_path))).splitlines()
    message = f"[Errno {errno.EFBIG}] save: could not write to {tmp_path} (File too large)."
    assert errors == [message] * 5 and contents(tmp_path) == before


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=repr
)
@pytest.mark.parametrize("call", ["mkdir", "fsync", "rename", "replace", "unlink"])
def test_a_save_that_fails_at_any_step_leaves_one_checkpoint(tmp_path, monkeypatch, call, error):
    def failing(*args, **options):
        if (calls.append(args) or len(calls)) == count:
            raise error
        return real(*args, **options)

    real = getattr(os, call)
    for count in range(1, 100):
        save(tmp_path, 1)
        before, calls, raised = contents(tmp_path), [], False
        assert len(before) == 2
        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                save(tmp_path, 2)
            except type(error):
                raised = True
        if step_in(tmp_path) == 1:
            assert raised and contents(tmp_path) == before
        else:
            assert not raised or type(error) is KeyboardInterrupt
        if len(calls) < count:
            break


def test_what_a_killed_save_left_is_removed_before_more_is_written(tmp_path, monkeypatch):
    save(tmp_path, 1)
    orphan = shutil.copy(data_file(tmp_path), tmp_path / f"fpar-{'0' * 32}_0_0.distcp")
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(orphan.exists()))
    save(tmp_path, 2)
    assert seen and not any(seen)


@on_linux
def test_a_second_save_cannot_start_while_one_is_writing(tmp_path, monkeypatch):
    def intrude(_):
        with pytest.raises(RuntimeError, match="another save is writing"):
            save(tmp_path, 2)

    monkeypatch.setattr(os, "fsync", intrude)
    save(tmp_path, 1)
    assert step_in(tmp_path) == 1


@pytest.mark.parametrize("name", ["notes.txt", "src/main.py", ".metadata", "__0_0.distcp"])
def test_a_folder_that_is_not_a_checkpoint_is_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="is not a checkpoint"):
        save(tmp_path, 1)
    with pytest.raises(FileExistsError, match="is a file"):
        save(tmp_path / name, 1)
    assert contents(tmp_path) == before


def test_a_checkpoint_of_nothing_can_be_replaced(tmp_path):
    fpar.save(tmp_path, {})
    assert fpar.load(tmp_path, {}) == {}
    save(tmp_path, 1)
    assert step_in(tmp_path) == 1


def test_other_files_in_a_checkpoint_are_kept(tmp_path):
    save(tmp_path, 1)
    save(tmp_path / "best", 0)
    names = ["config.json", "mine.distcp", "_1_2.distcp", "fpar-notes.tmp"]
    for name in names:
        (tmp_path / name).write_text("mine")
    save(tmp_path, 2)
    assert all((tmp_path / name).read_text() == "mine" for name in names)
    assert (step_in(tmp_path), step_in(tmp_path / "best")) == (2, 0)


@on_linux
def test_a_checkpoint_can_be_moved_and_reached_through_a_link(tmp_path):
    save(tmp_path / "new" / "parents", 1)
    (tmp_path / "latest").symlink_to((tmp_path / "new" / "parents").rename(tmp_path / "moved"))
    assert step_in(tmp_path / "latest") == 1
    save(tmp_path / "latest", 2)
    assert step_in(tmp_path / "moved") == 2


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
    "one byte short": lambda file: os.truncate(file, file.stat().st_size - 1),
    "zeroed at the end": lambda file: file.write_bytes(file.read_bytes()[:-900] + bytes(900)),
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("which", ["metadata", "data"])
def test_a_damaged_file_is_named_and_changes_nothing(tmp_path, which, how):
    save(tmp_path, 1)
    DAMAGE[how](file := tmp_path / ".metadata" if which == "metadata" else data_file(tmp_path))
    into = {"params": fpar.shard(weights(2), CPUS[:2]), "step": 0}
    error = FileNotFoundError if how == "missing" else ValueError
    with pytest.raises(error, match=f"load: .*{re.escape(str(file))}"):
        fpar.load(tmp_path, into)
    exactly(fpar.gather(into["params"]), weights(2))
    save(tmp_path, 3)
    assert step_in(tmp_path) == 3


def edit_metadata(folder, change):
    change(metadata := pickle.loads((folder / ".metadata").read_bytes()))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_tensor_with_a_piece_missing_is_refused(tmp_path):
    save(tmp_path, 1)
    edit_metadata(tmp_path, lambda about: about.state_dict_metadata["params.w"].chunks.pop())
    with pytest.raises(ValueError, match=r"only a part of params\.w"):
        step_in(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    fpar.save(tmp_path, {"x": torch.ones(2)})
    edit_metadata(tmp_path, lambda about: about.planner_data["\0fpar"].update(format=2))
    with pytest.raises(ValueError, match="format 2, by a later release"):
        fpar.load(tmp_path, {"x": torch.ones(2)})
