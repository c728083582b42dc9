"""Write and read blocks of tensors with the storage layer of `torch.distributed.checkpoint`.

Each process works on its own share without torch's collectives, because fpar's own messages notice
a process that fails. The result is an ordinary checkpoint of torch's.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path as FilePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from fpar._checkpoint.contents import Block, Path, key_of
from fpar._checkpoint.folder import METADATA, Draft

FORMAT = 1
# torch's metadata maps each key to its path. Our notes are under this key, which no leaf has.
_NOTES = "\0fpar"


class _Writer(dcp.DefaultSavePlanner):
    """Gives torch's writer the data of each item."""

    def __init__(self, data: Mapping[MetadataIndex, Tensor | io.BytesIO]) -> None:
        super().__init__()
        self._data = data

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        return self._data[write_item.index]


def write_share(
    folder: FilePath,
    tensors: Mapping[Path, list[Block]],
    values: Mapping[Path, io.BytesIO],
    containers: Mapping[Path, Any],
) -> None:
    """Write one process's blocks and pickled values, as a checkpoint of their own."""
    items, data = [], dict[MetadataIndex, Tensor | io.BytesIO]()
    for path, blocks in tensors.items():
        for block in blocks:
            index, tensor = MetadataIndex(key_of(path), block.offsets), block.values
            if block.is_first and tensor is not None and index not in data:
                chunk = dcp.ChunkStorageMetadata(torch.Size(block.offsets), tensor.shape)
                about = TensorWriteData(
                    chunk, TensorProperties(tensor.dtype), torch.Size(block.shape)
                )
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=about))
                data[index] = tensor
    for path, pickled in values.items():
        items.append(dcp.WriteItem(index := MetadataIndex(key_of(path)), WriteItemType.BYTE_IO))
        data[index] = pickled
    (plan,), metadata = create_default_global_save_plan([dcp.SavePlan(items)], False)
    paths = {key_of(path): path for path in (*tensors, *values)}
    notes = {"format": FORMAT, "containers": dict(containers)}
    metadata = dataclasses.replace(metadata, planner_data={**paths, _NOTES: notes})
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    (plan,) = writer.prepare_global_plan([writer.prepare_local_plan(plan)])
    writer.finish(metadata, [writer.write_data(plan, _Writer(data)).wait()])


def merge_shares(draft: Draft, processes: int) -> bytes:
    """Return the contents of `.metadata` for all the processes' shares together."""
    first, *_ = shares = [_read_share(draft, process) for process in range(processes)]
    entries, paths, places = dict[str, Any](), dict[str, Any](), {}
    for process, share in enumerate(shares):
        paths = share.planner_data | paths
        for key, entry in share.state_dict_metadata.items():
            if entries.setdefault(key, entry) is not entry:
                _add_chunks(key, entries[key], entry)
        for index, place in share.storage_data.items():
            name = draft.final_name(process, place.relative_path)
            places[index] = dataclasses.replace(place, relative_path=name)
    ordered = {key: entries.get(key) for key in (*first.planner_data, *paths) if key != _NOTES}
    for key, entry in ordered.items():
        if entry is None or not _is_covered(entry):
            raise ValueError(
                f"save: the pieces of {key} do not make up one whole tensor. Every process must "
                "pass the same tree, and an optimizer must have all the pieces of a parameter."
            )
    about = dataclasses.replace(first.storage_meta, checkpoint_id=str(draft.folder))
    merged = {"state_dict_metadata": ordered, "planner_data": paths, "storage_data": places}
    return pickle.dumps(dataclasses.replace(first, **merged, storage_meta=about))


def _add_chunks(key: str, entry: Any, other: Any) -> None:
    forms = [(x.size, x.properties.dtype) for x in (entry, other) if hasattr(x, "chunks")]
    if len(forms) < 2 or forms[0] != forms[1]:
        raise ValueError(
            f"save: the processes disagree about the shape or the dtype of {key}. Every process "
            "must pass the same tree."
        )
    entry.chunks += other.chunks


def _read_share(draft: Draft, process: int) -> Any:
    if not (draft.part(process) / METADATA).exists():
        raise FileNotFoundError(
            f"save: process 0 cannot see what process {process} wrote in {draft.folder}. Use a "
            "folder on a file system that all the hosts share."
        )
    return dcp.FileSystemReader(draft.part(process)).read_metadata()


def _is_covered(entry: dcp.TensorStorageMetadata | dcp.BytesStorageMetadata) -> bool:
    if isinstance(entry, dcp.BytesStorageMetadata):
        return True
    return sum(chunk.sizes.numel() for chunk in entry.chunks) == entry.size.numel()


class _Reader(dcp.DefaultLoadPlanner):
    """Tells torch's reader where each item goes."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[MetadataIndex, Tensor] = {}
        self.values: dict[str, Any] = {}

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        tensor = self.tensors[read_item.dest_index]
        for dim, (start, length) in enumerate(zip(read_item.dest_offsets, read_item.lengths)):
            tensor = tensor.narrow(dim, start, length)
        return tensor

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.values[read_item.dest_index.fqn] = torch.load(value, weights_only=False)


class Stored:
    """A checkpoint whose files have been found to be all there.

    Attributes:
        entries: By key, what torch's metadata says about each tensor and each plain value.
        paths: The path of each of those.
        identity: A hash that tells this checkpoint from any other.
        containers: As in `Contents`, for the states of the objects. Other tools write none.
    """

    def __init__(self, folder: FilePath) -> None:
        self.folder, file = folder, folder / METADATA
        if not file.is_file():
            raise FileNotFoundError(
                f"load: there is no checkpoint at {folder}, because {file} does not exist. Pass a "
                "folder that fpar.save has finished writing."
            )
        self._reader = dcp.FileSystemReader(folder)
        self.identity = hashlib.sha256(file.read_bytes()).hexdigest()
        try:
            metadata = self._reader.read_metadata()
            self._reader.set_up_storage_reader(metadata, True)
        except Exception as error:
            raise ValueError(f"load: {file} is damaged or cut short ({error!r:.200}).") from error
        known = metadata.planner_data or {}
        notes = known.get(_NOTES, {"format": FORMAT, "containers": {}})
        if notes["format"] > FORMAT:
            raise ValueError(
                f"load: {folder} was saved in format {notes['format']}, by a later release. "
                "Upgrade fpar."
            )
        self.entries, self._places = metadata.state_dict_metadata, metadata.storage_data
        self.paths: dict[str, Path] = {key: tuple(known.get(key, (key,))) for key in self.entries}
        self.containers: dict[Path, tuple[str, list[Any]]] = notes["containers"]
        self._check_files()

    def keys_under(self, path: Path) -> list[str]:
        """Return the keys of the leaf at this path, or else of all the leaves below it."""
        if key_of(path) in self.entries:
            return [key_of(path)]
        depth, name = len(path), key_of(path)
        return [k for k, at in self.paths.items() if len(at) > depth and key_of(at[:depth]) == name]

    def _check_files(self) -> None:
        ends: dict[str, int] = {}
        for place in self._places.values():
            ends[place.relative_path] = max(
                ends.get(place.relative_path, 0), place.offset + place.length
            )
        for name, end in ends.items():
            if not (file := self.folder / name).is_file():
                raise FileNotFoundError(
                    f"load: {file} is missing from the checkpoint. Copy the whole folder."
                )
            if (size := file.stat().st_size) < end:
                raise ValueError(
                    f"load: {file} is cut short: it has {size:,} of {end:,} bytes. Copy the file "
                    "again."
                )

    def read(
        self, tensors: Mapping[Path, list[Block]], keys: Iterable[str]
    ) -> tuple[dict[MetadataIndex, Tensor], dict[str, Any]]:
        """Return the blocks as new CPU tensors, which `fill` takes, and the values under `keys`."""
        planner, zero = _Reader(), torch.Size([0])
        items = [
            dcp.ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero)
            for index in map(MetadataIndex, keys)
        ]
        for path, blocks in tensors.items():
            items += self._requests(key_of(path), blocks, planner)
        by_file: dict[str, list[dcp.ReadItem]] = {}
        for item in items:
            by_file.setdefault(self._places[item.storage_index].relative_path, []).append(item)
        for name, own in by_file.items():
            try:
                self._reader.read_data(dcp.LoadPlan(own), planner).wait()
            except Exception as error:
                file = self.folder / name
                raise ValueError(f"load: {file} could not be read ({error!r:.200}).") from error
        return planner.tensors, planner.values

    def _requests(self, key: str, blocks: list[Block], planner: _Reader) -> Iterator[dcp.ReadItem]:
        entry: Any = self.entries[key]
        if not _is_covered(entry):
            raise ValueError(f"load: the checkpoint at {self.folder} has only a part of {key}.")
        for block in blocks:
            index, target = MetadataIndex(key, block.offsets), block.values
            if target is not None and target.numel() and index not in planner.tensors:
                planner.tensors[index] = torch.empty(target.shape, dtype=target.dtype, device="cpu")
                chunk = dcp.ChunkStorageMetadata(torch.Size(block.offsets), target.shape)
                yield from create_read_items_for_chunk_list(key, entry, [chunk])


def fill(tensors: Mapping[Path, list[Block]], staged: dict[MetadataIndex, Tensor]) -> None:
    """Copy what `Stored.read` returned into the blocks, and free it."""
    for path, blocks in tensors.items():
        indices = [MetadataIndex(key_of(path), block.offsets) for block in blocks]
        for index, block in zip(indices, blocks):
            if (target := block.values) is not None and target.numel():
                target.copy_(staged[index])
        for index in indices:
            staged.pop(index, None)
