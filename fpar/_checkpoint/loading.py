"""Fill a tree from a checkpoint. Nothing is changed until all of it has been checked and read."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path as FilePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import MetadataIndex

from fpar._checkpoint import files
from fpar._checkpoint.contents import (
    Blocks,
    Builder,
    Contents,
    Path,
    is_stateful,
    key_of,
    memory_of,
)
from fpar._checkpoint.job import Job
from fpar._checkpoint.optimizers import OptimizerState
from fpar._devices.discovery import CPU
from fpar._lanes.state.compare import checksum
from fpar._shards import Shards
from fpar._trees.containers import open_container
from fpar._trees.structure import flatten

# Given a path, a shape and a dtype, it returns room for a stored tensor, or None for the default.
_NewTensor = Callable[[Path, torch.Size, torch.dtype], Blocks | None]


def load_tree(job: Job, folder: FilePath, into: Any) -> Any:
    stored, contents = files.Stored(folder), Contents("load", job)
    if len(set(job.share(stored.identity))) > 1:
        raise ValueError(
            f"load: the processes see different checkpoints, and this one sees {folder}. Give all "
            "of them the same folder."
        )
    build = contents.add(into)
    objects = {at: _Object(own, at, contents, stored) for at, own in contents.take_objects()}
    keys = _match(contents, stored)
    _check_nothing_is_left(job, contents, stored, keys, may_skip=not _is_filled_whole(into))
    staged, read = stored.read(contents.tensors, [key for own in keys.values() for key in own])
    _check_targets(contents, staged)
    values = {path: _nested(path, own, stored, read) for path, own in keys.items()}
    for own in objects.values():
        own.check(values)
    job.share(None)  # Every process has now read its share.

    # An object of the user's may refuse its state, so those go first and can be undone.
    custom = [path for path, own in objects.items() if own.is_custom]
    is_custom = lambda path: any(path[: len(start)] == start for start in custom)
    theirs = {path: blocks for path, blocks in contents.tensors.items() if is_custom(path)}
    with contextlib.ExitStack() as undo:
        for path in custom:
            undo.callback(objects[path].value.load_state_dict, _snapshot(objects[path].value))
        for block in (block for blocks in theirs.values() for block in blocks):
            undo.callback(block.tensor.copy_, block.tensor.to("cpu", copy=True))
        files.fill(theirs, staged)
        for path in custom:
            objects.pop(path).load(values)
        job.share(None)
        undo.pop_all()
    files.fill({path: x for path, x in contents.tensors.items() if path not in theirs}, staged)
    for own in objects.values():
        own.load(values)
    result = build(values)
    job.share(None)
    return result


def _is_filled_whole(node: Any) -> bool:
    return type(node) is Shards or is_stateful(node)


def _snapshot(owner: Any) -> Any:
    """Copy an object's state, but not the Shards and the other objects in it."""
    state = owner.state_dict()
    leaves = flatten(state, "load", "state", None, lambda node, _: _is_filled_whole(node))[0]
    return copy.deepcopy(state, {id(leaf): leaf for leaf in leaves if _is_filled_whole(leaf)})


class _Object:
    """An object with a `state_dict`, and how to make the state that it will be given."""

    def __init__(self, value: Any, path: Path, contents: Contents, stored: files.Stored) -> None:
        self.value, self.is_custom = value, not isinstance(value, nn.Module | torch.optim.Optimizer)
        self._convert: Callable[[Any], Any] = lambda state: state
        self._check: Callable[[Any], None] = lambda state: None
        if not isinstance(value, nn.Module) and not stored.keys_under(path):
            raise _missing(stored, path, f"an object of type {type(value).__name__}")
        if isinstance(value, nn.Module):
            template = value.state_dict(keep_vars=True)
            # The dict itself is used again, because it carries the versions of the submodules.
            self._convert = lambda state: template.update(state) or template
        elif isinstance(value, torch.optim.Optimizer):
            if key_of((*path, "type")) not in stored.entries:
                raise _missing(stored, path, "an optimizer")
            optimizer = OptimizerState(value, path, contents)
            new = lambda at, *form: optimizer.new_tensor(at[len(path) :], *form)
            template = _template(stored, path, None, new)
            self._check, self._convert = optimizer.check, optimizer.from_store
        else:
            template = _template(stored, path, value.state_dict(), lambda *_: None)
        self._build: Builder = contents.add(template, path)

    def check(self, values: dict[Path, Any]) -> None:
        self._check(self._build(values))

    def load(self, values: dict[Path, Any]) -> None:
        """Give the object its state, whose tensors must have been filled."""
        self.value.load_state_dict(self._convert(self._build(values)))


def _template(stored: files.Stored, path: Path, current: Any, new: _NewTensor) -> Any:
    """Return room for the stored state of an object, which may have more than its `current` one."""
    if _is_filled_whole(current):
        return current
    if isinstance(entry := stored.entries.get(key_of(path)), dcp.TensorStorageMetadata):
        shape, dtype = entry.size, entry.properties.dtype
        device = current.device if isinstance(current, Tensor) else "cpu"
        return new(path, shape, dtype) or torch.empty(shape, dtype=dtype, device=device)
    opened = open_container(current)
    ours = dict(zip(opened[0].keys, opened[1])) if opened else {}
    child = lambda key, is_list: _template(
        stored, (*path, key if is_list else str(key)), ours.get(key), new
    )
    if path in stored.containers:
        kind, keys = stored.containers[path]
        if kind == "dict":
            return {key: child(key, False) for key in keys}
        return (list if kind == "list" else tuple)(child(key, True) for key in keys)
    if opened and entry is None:
        return opened[0].build([child(key, isinstance(opened[0].keys, range)) for key in ours])
    return None  # This is a plain value.


def _match(contents: Contents, stored: files.Stored) -> dict[Path, list[str]]:
    """Check each leaf against the checkpoint, and return the keys of each plain subtree."""
    for path, (block, *_) in contents.tensors.items():
        entry, ours = stored.entries.get(key_of(path)), (block.tensor.dtype, block.shape)
        if not isinstance(entry, dcp.TensorStorageMetadata):
            raise _missing(stored, path, "a tensor")
        if (theirs := (entry.properties.dtype, tuple(entry.size))) != ours:
            raise ValueError(
                f"load: {key_of(path)} is {ours[0]} of shape {ours[1]}, but in {stored.folder} it "
                f"is {theirs[0]} of shape {theirs[1]}. Load it into a tensor with the saved dtype "
                "and shape."
            )
    keys = {}
    for path in contents.values:
        keys[path] = stored.keys_under(path)
        kinds = {type(stored.entries[key]) for key in keys[path]}
        if kinds != {dcp.BytesStorageMetadata}:
            raise _missing(stored, path, "a plain value")
    return keys


def _check_targets(contents: Contents, staged: dict[MetadataIndex, Tensor]) -> None:
    """Raise if a tensor cannot be written to, or would be given two different values."""
    seen: dict[tuple[Any, ...], MetadataIndex] = {}
    for path, blocks in contents.tensors.items():
        for block in blocks:
            tensor, index = block.tensor, MetadataIndex(key_of(path), block.offsets)
            if not tensor.numel():
                continue
            is_expanded = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride()))
            if is_expanded or (tensor.is_inference() and not torch.is_inference_mode_enabled()):
                raise ValueError(
                    f"load: {key_of(path)} cannot be filled in place, because it is an "
                    f"{'expanded' if is_expanded else 'inference'} tensor. Pass a clone of it."
                )
            first = seen.setdefault(memory_of(tensor), index)
            if first != index and checksum(staged[first], CPU) != checksum(staged[index], CPU):
                raise ValueError(
                    f"load: {first.fqn} and {index.fqn} are one tensor here, but have different "
                    "values in the checkpoint. Tie only the tensors that were tied when the "
                    "checkpoint was saved."
                )


def _missing(stored: files.Stored, path: Path, kind: str) -> ValueError:
    return ValueError(
        f"load: {key_of(path)} is {kind} here, but the checkpoint at {stored.folder} does not have "
        f"{kind} under that name. Pass a tree like the one that was saved."
    )


def _check_nothing_is_left(
    job: Job, contents: Contents, stored: files.Stored, keys: dict[Path, list[str]], may_skip: bool
) -> None:
    """Raise if the checkpoint has more than the tree, apart from whole entries at its top."""
    used = {*map(key_of, contents.tensors), *(key for own in keys.values() for key in own)}
    tops = {str(path[0]) for path in (*contents.tensors, *contents.values) if path}
    left = [
        key
        for key, path in stored.paths.items()
        if key not in used
        and (
            not (may_skip and path)
            or str(path[0]) in tops
            or (len(path) == 1 and isinstance(stored.entries[key], dcp.TensorStorageMetadata))
        )
    ]
    # The items of a scattered list are in different processes.
    if unused := set(left).intersection(*job.share(left)):
        raise ValueError(
            f"load: the checkpoint at {stored.folder} has {min(unused)}, but the tree has no such "
            "leaf. Pass a tree like the one that was saved. You may leave out a whole top-level "
            "entry, such as an optimizer, but not a part of an entry. A single tensor may not be "
            "left out, even at the top level."
        )


def _nested(path: Path, keys: list[str], stored: files.Stored, read: dict[str, Any]) -> Any:
    """Return a plain subtree, which may have been stored as one value for each of its entries."""
    if keys == [key_of(path)]:
        return read[keys[0]]
    tree = _Branch()
    for key in keys:
        *parents, last = stored.paths[key][len(path) :]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, _Branch())
        node[last] = read[key]
    return tree.finished()


class _Branch(dict[Any, Any]):
    """A container that is being rebuilt from paths. Only those of a list's items have integers."""

    def finished(self) -> Any:
        done = {key: x.finished() if type(x) is _Branch else x for key, x in self.items()}
        return [done[i] for i in range(len(done))] if set(done) == set(range(len(done))) else done
