"""Find the tensors that have changed, and the lanes whose copies of them count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fpar._devices import streams
from fpar._devices.transfer import move
from fpar._lanes.state import messages
from fpar._lanes.state.compare import same_values
from fpar._lanes.state.entry import Entry
from fpar._lanes.state.table import StateTable
from fpar._torch.memory import can_alias
from fpar._torch.transforms import versions

Form = tuple[torch.dtype, torch.Size]
Forms = dict[int, Form]  # The dtype and shape of each lane's copy.


class Update(NamedTuple):
    """An entry to be merged from the copies of `lanes`, which all have this dtype and shape."""

    entry: Entry
    lanes: list[int]
    dtype: torch.dtype
    shape: torch.Size


def find_updates(
    table: StateTable, rows: Sequence[int] | None
) -> tuple[list[Update], list[messages.Finding]]:
    """Return the updates, and a finding for each entry whose copies differ in dtype or shape.

    The copies of lanes that have no rows are left out, unless there are no others.
    """
    if table.has_remote_lanes:
        changed = _changed_in_any_process(table)
    else:
        entries = [entry for entry in table.entries.values() if _has_changed(entry, wait=False)]
        if table.has_written_weights:
            _add_readers(table, entries)
        changed = [(e, {i: (t.dtype, t.shape) for i, t in e.copies.items()}) for e in entries]
    updates, findings = [], []
    for entry, forms in changed:
        lanes = sorted([lane for lane in forms if rows and rows[lane]] or forms)
        form = forms[lanes[0]]
        if all(forms[lane] == form for lane in lanes):
            updates.append(Update(entry, lanes, *form))
        elif entry.label.kind != "buffer":
            findings.append((messages.rule_for(messages.differs, entry), entry.label))
        elif not entry.label.is_cache:
            findings.append((messages.resized, entry.label))
    return updates, findings


def _has_changed(entry: Entry, wait: bool) -> bool:
    """Return whether a copy may differ from the old value.

    With `wait`, the answer is exact. Without it, a copy counts as changed if it has a new version,
    or if it is on an accelerator, where a comparison would make the CPU wait.
    """
    before = entry.before
    if (entry.compare_only or not wait) and entry.written():
        return True
    if not can_alias(before) or before.is_meta:
        return entry.written()
    for copy in entry.copies.values():
        if not (wait or (copy.is_cpu and before.is_cpu)):
            return True
        if not _is_equal(copy.to(before.device), before):
            return True
    return False


def _is_equal(a: Tensor, b: Tensor) -> bool:
    """Return `same_values` as a bool. `torch.equal` is much quicker, but fails on a NaN."""
    if a.dtype != b.dtype:
        return False
    return torch.equal(a, b) or bool((b != b).any() and same_values(a, b))


def _add_readers(table: StateTable, entries: list[Entry]) -> None:
    """Give the old value as its copy to each lane that used a weight and did not write it."""
    for lane, place in table.backend.places.items():
        origins = table.arguments.origins(lane)
        bases = [base for ref in table.used[lane].values() if (base := ref()) is not None]
        read = {id(origins.get(id(base), base)) for base in bases}
        for entry in entries:
            if lane not in entry.copies and id(entry.target) in read:
                source = streams.current(entry.before.device)
                (entry.copies[lane],) = copies = move([entry.before], place, source)
                (entry.versions[lane],) = versions(copies)


def _changed_in_any_process(table: StateTable) -> list[tuple[Entry, Forms]]:
    """Return this process's entries for the tensors that any process of the job has changed.

    Buffers are matched between processes by the order of their use, and other tensors by name.
    """
    backend = table.backend
    if not table.has_entries_in_any_process:
        return []
    (lane,) = backend.places
    entries: dict[str, Entry] = {}
    buffers, changed, seen = [], [], Counter[str]()
    for entry in table.entries.values():
        is_buffer = entry.label.kind == "buffer" and not entry.compare_only
        name = "" if is_buffer else str(entry.label)
        seen[name] += 1
        entries[key := f"{seen[name]} {name}"] = entry
        if is_buffer:
            buffers.append(f"{entry.before.dtype} of shape {tuple(entry.before.shape)}")
        # Another process has no entry for a weight that it did not touch, so this must be exact.
        if _has_changed(entry, wait=not is_buffer):
            changed.append(key)
    split = [
        str(entries[key].label) for key in changed if table.arguments.is_piece(entries[key].target)
    ]
    forms = {key: (e.copies[lane].dtype, e.copies[lane].shape) for key, e in entries.items()}
    own = [buffers, changed, split, list(forms.items())]
    each_buffers, each_changed, each_split, each_forms = zip(*backend.gather_objects({lane: own}))
    keys = list(dict.fromkeys(key for found in each_changed for key in found))
    if keys:
        messages.check_pairing(backend.caller, each_buffers, each_split)
    each = [dict(found) for found in each_forms]
    for key in keys:
        if not all(key in found for found in each):
            raise messages.changed_in_some(backend.caller, key.partition(" ")[2])
    return [(entries[key], {i: found[key] for i, found in enumerate(each)}) for key in keys]
