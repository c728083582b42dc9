"""Find the tensors that have changed, and the lanes whose copies of them count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fpar._devices import streams
from fpar._devices.transfer import move
from fpar._lanes.state import messages
from fpar._lanes.state.compare import same_values
from fpar._lanes.state.table import Entry, StateTable
from fpar._torch.memory import can_alias
from fpar._torch.transforms import versions

Form = tuple[torch.dtype, torch.Size]
Forms = dict[int, Form | None]  # Of each lane's copy. None is for a lane that left it unchanged.


class Update(NamedTuple):
    """An entry whose copies are to be merged. They all have this dtype and shape."""

    entry: Entry
    lanes: list[int]
    dtype: torch.dtype
    shape: torch.Size


def find_updates(
    table: StateTable, rows: Sequence[int] | None
) -> tuple[list[Update], list[messages.Finding]]:
    """The updates, and what is wrong with the entries whose copies are not even alike."""
    backend = table.backend
    if len(backend.places) < len(backend.devices):
        changed = _in_any_process(table)
    else:
        entries = [entry for entry in table.entries.values() if _has_changed(entry, wait=False)]
        if table.has_written_weights:
            _add_readers(table, entries)
        changed = [(e, {i: (t.dtype, t.shape) for i, t in e.copies.items()}) for e in entries]
    updates, findings = [], []
    for entry, forms in changed:
        lanes = sorted([lane for lane in forms if rows and rows[lane]] or forms)
        form = forms[lanes[0]]
        if form is not None and all(forms[lane] == form for lane in lanes):
            updates.append(Update(entry, lanes, *form))
        elif entry.label.kind != "buffer":
            findings.append((messages.rule_for(messages.differs, entry), entry.label))
        elif not entry.label.is_cache:
            findings.append((messages.resized, entry.label))
    return updates, findings


def _has_changed(entry: Entry, wait: bool) -> bool:
    """Whether a copy may differ from the old value. An accelerator is asked only with `wait`."""
    before = entry.before
    if entry.written() and not (wait and not entry.compare_only):
        return True
    if not can_alias(before) or before.is_meta:
        return entry.written()
    for copy in entry.copies.values():
        if not (wait or (copy.is_cpu and before.is_cpu)):
            return True
        copy = copy.to(before.device)
        unchanged = copy.dtype == before.dtype and torch.equal(copy, before)
        if not (unchanged or same_values(copy, before)):
            return True
    return False


def _add_readers(table: StateTable, entries: list[Entry]) -> None:
    """A lane that used a weight and did not write it has the old value as its copy."""
    for lane, place in table.backend.places.items():
        origins = table.arguments.origins(lane)
        bases = [base for ref in table.used[lane].values() if (base := ref()) is not None]
        read = {id(origins.get(id(base), base)) for base in bases}
        for entry in entries:
            if lane not in entry.copies and id(entry.target) in read:
                source = streams.current(entry.before.device)
                (entry.copies[lane],) = copies = move([entry.before], place, source)
                (entry.versions[lane],) = versions(copies)


def _in_any_process(table: StateTable) -> list[tuple[Entry, Forms]]:
    """Pair the processes' entries: buffers by the order of their use, and the others by name."""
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
    own: Any = [buffers, changed, split, list(forms.items())]
    each_buffers, each_changed, each_split, each_forms = zip(*backend.gather_objects({lane: own}))
    keys = list(dict.fromkeys(key for found in each_changed for key in found))
    if keys:
        messages.check_pairing(backend.caller, each_buffers, each_split)
    each = [dict(found) for found in each_forms]
    for key in keys:
        if not all(key in found for found in each):
            raise messages.changed_in_some(backend.caller, key.partition(" ")[2])
    return [(entries[key], {i: found[key] for i, found in enumerate(each)}) for key in keys]
