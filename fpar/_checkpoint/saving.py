"""Write a tree as a checkpoint."""

from __future__ import annotations

import io
import uuid
from collections.abc import Iterator
from pathlib import Path as FilePath
from typing import Any

import torch
from torch import nn

from fpar._alerts import warn
from fpar._checkpoint import files
from fpar._checkpoint.contents import Contents, Path, key_of
from fpar._checkpoint.folder import Draft
from fpar._checkpoint.job import Job
from fpar._checkpoint.optimizers import OptimizerState
from fpar._lanes.state.compare import checksum


def save_tree(job: Job, folder: FilePath, tree: Any) -> None:
    contents = Contents("save", job.process)
    contents.add(tree)
    _add_objects(contents)
    values = dict(_pickled(contents))
    _check_keys([*contents.tensors, *values])
    _check_copies(job, contents)
    draft = Draft(folder, job.share(uuid.uuid4().hex)[0])
    if contents.is_first:
        draft.create()
    try:
        job.share(None)
        try:
            files.write_share(
                draft.part(job.process), contents.tensors, values, contents.containers
            )
        except RuntimeError as error:  # torch's own writer reports a full disk like this.
            raise OSError(f"save: could not write to {folder} ({error!s:.200}).") from error
        job.share(None)
        if contents.is_first:
            draft.commit(job.size, files.merge_shares(draft, job.size))
    finally:
        if contents.is_first:
            draft.remove()
    job.share(None)


def _add_objects(contents: Contents) -> None:
    """List the objects' states. Optimizers come last, because they refer to the others' tensors."""
    while contents.objects:
        is_optimizer = lambda path: isinstance(contents.objects[path], torch.optim.Optimizer)
        path = min(contents.objects, key=is_optimizer)
        if isinstance(own := contents.objects.pop(path), torch.optim.Optimizer):
            contents.add(OptimizerState(own, path, contents).to_store(), path)
        else:
            is_module = isinstance(own, nn.Module)
            contents.add(own.state_dict(keep_vars=True) if is_module else own.state_dict(), path)


def _pickled(contents: Contents) -> Iterator[tuple[Path, io.BytesIO]]:
    pending = [(path, value) for path, (value, is_first) in contents.values.items() if is_first]
    for path, value in pending:
        if (
            type(value) is dict
            and value
            and all(type(key) is str and "." not in key for key in value)
        ):
            pending += [((*path, key), child) for key, child in value.items()]  # As torch does.
            continue
        try:
            torch.save(value, buffer := io.BytesIO())
        except Exception as error:
            raise TypeError(
                f"save: {key_of(path)} is a {type(value).__name__}, which cannot be pickled "
                f"({error!s:.200}). Leave it out, or give it state_dict and load_state_dict."
            ) from error
        yield path, buffer


def _check_keys(paths: list[Path]) -> None:
    seen: dict[str, Path] = {}
    for path in paths:
        if seen.setdefault(key_of(path), path) is not path:
            raise ValueError(
                f"save: two leaves would both be stored as {key_of(path)!r}, because the keys of a "
                "path are joined with dots. Rename one of them."
            )


def _check_copies(job: Job, contents: Contents) -> None:
    """Only one copy of a block is saved, so say if the lanes' copies differ."""
    own = [
        [
            key_of(path),
            [*block.offsets],
            block.has_layout,
            [*tensor.shape, checksum(tensor, tensor.device).item()],
        ]
        for path, blocks in contents.tensors.items()
        for block in blocks
        if block.has_copies and (tensor := block.values) is not None
    ]
    seen: dict[tuple[Any, ...], list[int]] = {}
    drifted = []
    for key, offsets, has_layout, facts in (copy for each in job.share(own) for copy in each):
        if seen.setdefault((key, *offsets), facts) != facts:
            if not has_layout:
                raise ValueError(
                    f"save: the lanes have different values for {key}, and no layout says how they "
                    "make up one tensor. Restore it with fpar.Shards(values, devices, like=old), "
                    "or gather them."
                )
            drifted.append(key)
    if drifted:
        warn(
            f"save: the lanes' copies of {drifted[0]} differ, and only the first is saved. To keep "
            'them all, save fpar.gather(shards, dim="stack").'
        )
