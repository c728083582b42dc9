"""Compare the lanes' copies of each tensor, and give the caller's tensor their mean.

| The copies | Result |
|---|---|
| Agree, to rounding | Their mean |
| Differ, and are running statistics of a norm layer | Their mean, weighted by rows |
| Differ, and are any other buffer | That mean, and a warning |
| Differ, and are a parameter or an attribute | An error, and nothing is changed |
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._alerts import when_known
from fpar._comm.backend import Backend, Parts
from fpar._devices import streams
from fpar._devices.packing import buckets
from fpar._devices.transfer import allow_new_version, move
from fpar._lanes.state import messages
from fpar._lanes.state.compare import differ, same_values, weighted_mean
from fpar._lanes.state.table import Entry, StateTable
from fpar._lanes.state.writers import Update, find_updates
from fpar._torch.context import without_modes


class _Merged(NamedTuple):
    """Some updates, and their new values in one flat tensor."""

    updates: list[Update]
    flat: Tensor

    def values(self) -> Iterator[tuple[Entry, Tensor]]:
        pieces = self.flat.split([update.shape.numel() for update in self.updates])
        return ((u.entry, piece.view(u.shape)) for u, piece in zip(self.updates, pieces))


def merge(table: StateTable, rows: Sequence[int] | None, micro_batches: bool) -> None:
    """Update the caller's tensors, or raise before any is changed."""
    backend, caller = table.backend, table.backend.caller
    with without_modes():
        table.take_over()
        findings = _Findings(backend)
        for entry in table.entries.values() if micro_batches else ():
            if entry.label.kind != "buffer" and not entry.compare_only:
                entry.if_different = "repeated_unevenly"
        for entry in (entry for entry in table.snapshots.values() if not entry.compare_only):
            findings.add(
                messages.written_by_kernel, [entry], ~same_values(entry.target, entry.before)
            )
        updates, unlike = find_updates(table, rows)
        messages.report(caller, [*unlike, *((messages.dropped, x) for x in table.dropped)], False)
        merged = [_merge(backend, alike, rows, findings) for alike in _alike(updates)]
        for entry, value in (pair for part in merged if micro_batches for pair in part.values()):
            if messages.is_worth_checking(messages.repeated, entry) and not entry.compare_only:
                findings.add(messages.repeated, [entry], ~same_values(value, entry.before))
        failed = findings.report()
        # Of two buffers on the same memory, the one that is known to have been written goes last.
        values = [pair for part in merged for pair in part.values() if not pair[0].compare_only]
        for written, entry, value in sorted(
            ((e.written(), e, v) for e, v in values), key=lambda x: x[0]
        ):
            if failed is not None and value.shape == entry.before.shape:
                value = torch.where(failed.to(value.device), entry.before, value)
            _write(entry, value, written)


def _alike(updates: list[Update]) -> Iterator[list[Update]]:
    """Groups of updates that can be merged as one flat tensor."""
    groups: dict[Any, list[Update]] = {}
    for update in updates:
        label = update.entry.label
        key = update.dtype, update.entry.target.device, label.is_norm_statistic, *update.lanes
        groups.setdefault(key, []).append(update)
    for alike in groups.values():
        samples = [next(iter(update.entry.copies.values())) for update in alike]
        for positions in buckets(range(len(alike)), samples):
            yield [alike[i] for i in positions]


def _merge(
    backend: Backend, updates: list[Update], rows: Sequence[int] | None, findings: _Findings
) -> _Merged:
    entries, lanes = [update.entry for update in updates], updates[0].lanes
    parts: Parts = {lane: [] for lane in backend.places}
    for lane in parts.keys() & lanes:
        with streams.on(place := backend.places[lane]):
            own = move([entry.copies[lane] for entry in entries], place)
            parts[lane] = [torch.cat([copy.reshape(-1) for copy in own])]
    collected = backend.gather(parts, entries[0].target.device)
    first, *others = copies = [collected[lane][0] for lane in lanes]
    if not others or (first.is_cpu and all(torch.equal(first, other) for other in others)):
        return _Merged(updates, first)
    if any(messages.is_worth_checking(messages.differs, entry) for entry in entries):
        befores = [
            u.entry.before if u.entry.before.shape == u.shape and not u.entry.compare_only else None
            for u in updates
        ]
        sizes = [update.shape.numel() for update in updates]
        findings.add(messages.differs, entries, differ(copies, sizes, befores))
    return _Merged(updates, weighted_mean(copies, [(rows and rows[lane]) or 1 for lane in lanes]))


class _Findings:
    """What comparisons have found, as flags that may still be on a device."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._findings: list[messages.Finding] = []
        self._flags: list[Tensor] = []

    def add(self, rule: messages.Rule, entries: list[Entry], flags: Tensor) -> None:
        if flags.is_meta:
            return
        self._findings += [(messages.rule_for(rule, entry), entry.label) for entry in entries]
        self._flags.append(flags.reshape(-1))

    def report(self) -> Tensor | None:
        """Warn or raise. If that has to wait, return a flag for whether it will be an error."""
        if not self._flags:
            return None
        backend, findings = self._backend, self._findings
        device = next((f.device for f in self._flags if not f.is_cpu), self._flags[0].device)
        flags = torch.cat([f.to(device, non_blocking=True) for f in self._flags])
        report = functools.partial(messages.report_flagged, backend.caller, findings)
        # The processes of a job have to raise in the same call.
        if when_known(flags, report, wait=len(backend.places) < len(backend.devices)):
            return None
        errors = [flag for flag, (rule, _) in zip(flags, findings) if rule in messages.ERRORS]
        return torch.stack(errors).any() if errors else None


def _write(entry: Entry, value: Tensor, written: bool) -> None:
    """Like the lanes' own writes, this gives the target a new version only if they had one."""
    target = entry.target
    alike = (value.shape, value.dtype) == (target.shape, target.dtype)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        # A graph may have saved an alias of a weight that the Module has since replaced.
        if not alike or entry.replaced:
            target.data = value.clone()
        elif written:
            target.copy_(value)
            allow_new_version(target)
        elif 0 not in target.stride():  # Nothing can have been written to an expanded tensor.
            target.data.copy_(value)
