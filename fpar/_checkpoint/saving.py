"""Write a tree as a checkpoint."""

from __future__ import annotations

import contextlib
import io
import json
import pickle
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path as FilePath
from typing import Any

import torch
from torch import Tensor, nn

from fpar._alerts import warn
from fpar._checkpoint import files
from fpar._checkpoint.contents import Contents, Path, key_of
from fpar._checkpoint.folder import Draft
from fpar._checkpoint.job import Job
from fpar._checkpoint.optimizers import OptimizerState
from fpar._lanes.state.compare import checksum


def save_tree(job: Job, folder: FilePath, tree: Any) -> None:
    contents = Contents("save", job)
    contents.add(tree)
    _check_values_are_plain(contents)
    _add_objects(contents)
    own = [(path, value) for path, (value, is_first) in contents.values.items() if is_first]
    values = dict(_pickled(own))
    _check_keys([*contents.tensors, *values])
    _check_copies(job, contents)
    _check_lane_values(job, contents)
    draft = Draft(folder, job.share(uuid.uuid4().hex)[0])
    with draft.created() if contents.is_first else contextlib.nullcontext():
        job.share(None)
        with _writing(folder):
            part = draft.part(job.process)
            files.write_share(part, contents.tensors, values, contents.containers)
        job.share(None)
        if contents.is_first:
            metadata = files.merge_shares(draft, job.size)
            with _writing(folder):
                draft.commit(job.size, metadata)
    job.share(None)


@contextlib.contextmanager
def _writing(folder: FilePath) -> Iterator[None]:
    """Name the folder in an error, which `torch.save` may have turned into a RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"save: could not write to {folder} ({cause.strerror or cause})."
        raise (OSError(cause.errno, message) if cause.errno else OSError(message)) from error


class _TensorFinder(pickle.Pickler):
    found = False

    def persistent_id(self, value: Any) -> int | None:
        self.found |= isinstance(value, Tensor)
        return 0 if self.found else None


def _check_values_are_plain(contents: Contents) -> None:
    """Raise if a value hides tensors, which `load` would leave as they are without a word."""
    for path, (value, _) in contents.values.items():
        finder = _TensorFinder(io.BytesIO())
        with contextlib.suppress(Exception):  # `_pickled` reports what cannot be pickled.
            finder.dump(value)
        if finder.found:
            raise TypeError(
                f"save: {key_of(path)} is a {type(value).__name__} with tensors that fpar cannot "
                "reach, so load could not fill them. Put them in a dict or a dataclass, or give "
                "their owner state_dict and load_state_dict. For a Generator, save get_state()."
            )


def _add_objects(contents: Contents) -> None:
    """List the objects' states."""
    for path, own in contents.take_objects():
        if isinstance(own, torch.optim.Optimizer):
            contents.add(OptimizerState(own, path, contents).to_store(), path)
        else:
            is_module = isinstance(own, nn.Module)
            contents.add(own.state_dict(keep_vars=True) if is_module else own.state_dict(), path)


def _pickled(values: list[tuple[Path, Any]]) -> Iterator[tuple[Path, io.BytesIO]]:
    for path, value in values:
        if (
            type(value) is dict
            and value
            and all(type(key) is str and "." not in key for key in value)
        ):
            # torch's own tools store a dict's entries one by one, too.
            yield from _pickled([((*path, key), child) for key, child in value.items()])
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
                    "make up one tensor. Restore the layout with fpar.Shards(values, devices, "
                    "like=old), or gather the values first."
                )
            drifted.append(key)
    if drifted:
        warn(
            f"save: the lanes' copies of {drifted[0]} differ, and only the first is saved. If they "
            "are pieces of one tensor, pass the Shards or the optimizer itself, not its leaves or "
            'state_dict(). To keep a value for each lane, save fpar.gather(shards, dim="stack").'
        )


def _check_lane_values(job: Job, contents: Contents) -> None:
    """Raise if Shards have a different plain value in each lane, as only one would be saved."""
    own = [[key_of(path), _digest(value)] for path, value in contents.lane_values]
    seen: dict[str, int] = {}
    for key, digest in (copy for each in job.share(own) for copy in each):
        if seen.setdefault(key, digest) != digest:
            raise ValueError(
                f"save: the lanes have different plain values for {key}, which could not be loaded "
                "on another number of lanes. Save a list of them instead of the Shards."
            )


def _digest(value: Any) -> int:
    """Hash the numbers, strings and arrays in a value. Equal values can have unequal pickles."""
    simplify = lambda x: x.tolist() if hasattr(x, "tolist") else type(x).__name__
    return zlib.crc32(json.dumps(value, default=simplify, skipkeys=True).encode())
