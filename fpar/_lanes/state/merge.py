"""Compare the lanes' copies of each tensor, and give the caller's tensor their mean.

| The copies | Result |
|---|---|
| Agree, to rounding | Their mean |
| Differ, and are running statistics of a norm layer | Their mean, weighted by rows |
| Differ, and are any other buffer | That mean, and a warning |
| Differ, and are a parameter or an attribute | An error, and nothing is changed |
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fpar._alerts import when_known
from fpar._comm.backend import Backend
from fpar._comm.moves import Parts
from fpar._devices import streams
from fpar._devices.packing import buckets
from fpar._devices.transfer import allow_new_version, move
from fpar._lanes.state import messages
from fpar._lanes.state.compare import differ, same_values, weighted_mean
from fpar._lanes.state.entry import Entry, Rule
from fpar._lanes.state.table import StateTable
from fpar._lanes.state.writers import Update, find_updates
from fpar._torch.context import without_modes

_NO_CONTEXT = contextlib.nullcontext()


class _Merged(NamedTuple):
    """Some updates, and their new values in one flat tensor."""

    updates: list[Update]
    flat: Tensor

    def values(self) -> Iterator[tuple[Entry, Tensor]]:
        pieces = self.flat.split([update.shape.numel() for update in self.updates])
        return ((u.entry, piece.view(u.shape)) for u, piece in zip(self.updates, pieces))


def merge(table: StateTable, rows: Sequence[int] | None, micro_batches: bool) -> None:
    """Update the caller's tensors, or raise before any of them is changed.

    Args:
        table: The state that the lanes have left.
        rows: How many rows each lane had, if that is known. These are the weights of a mean.
        micro_batches: Whether each lane called the user's function more than once.
    """
    backend, caller = table.backend, table.backend.caller
    with without_modes():
        table.hand_off_to_caller()
        findings = _Findings(table)
        if micro_batches:
            for entry in table.entries.values():
                if entry.label.kind != "buffer" and not entry.compare_only:
                    entry.if_different = messages.repeated_unevenly
        for entry in table.snapshots.values():
            if not entry.compare_only:
                was_written = ~same_values(entry.target, entry.before)
                findings.add(messages.written_by_kernel, [entry], was_written)
        updates, mismatches = find_updates(table, rows)
        dropped = [(messages.dropped, label) for label in table.dropped]
        messages.report(caller, [*mismatches, *dropped], late=False)

        merged = [_merge(backend, bucket, rows, findings) for bucket in _buckets(updates)]
        values = [pair for part in merged for pair in part.values() if not pair[0].compare_only]
        if micro_batches:
            for entry, value in values:
                if messages.is_worth_checking(messages.repeated, entry):
                    findings.add(messages.repeated, [entry], ~same_values(value, entry.before))
        failed = findings.report()

        # If two buffers share memory, the one that is known to have been written must go last.
        writes = [(entry.written(), entry, value) for entry, value in values]
        for written, entry, value in sorted(writes, key=lambda write: write[0]):
            # If an error is still to be reported, the device keeps the old values.
            if failed is not None and value.shape == entry.before.shape:
                value = torch.where(failed.to(value.device), entry.before, value)
            _write(entry, value, written)


def _buckets(updates: list[Update]) -> Iterator[list[Update]]:
    """Yield groups of updates that can be merged as one flat tensor."""
    groups: dict[Hashable, list[Update]] = {}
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
    """Gather and merge one bucket of copies, and add a finding for each tensor that may differ."""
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
    """Possible problems, each with a flag that says whether it is real and may be on a device."""

    def __init__(self, table: StateTable) -> None:
        self._table = table
        self._findings: list[messages.Finding] = []
        self._flags: list[Tensor] = []

    def add(self, rule: Rule, entries: list[Entry], flags: Tensor) -> None:
        if flags.is_meta:
            return
        self._findings += [(messages.rule_for(rule, entry), entry.label) for entry in entries]
        self._flags.append(flags.reshape(-1))

    def report(self) -> Tensor | None:
        """Warn or raise for the problems whose flags are set.

        If a device has not computed the flags yet, the report is left to a later call. The result
        is then a flag for whether that will be an error, or None if it cannot be one.
        """
        if not self._flags:
            return None
        table, findings = self._table, self._findings
        device = next((f.device for f in self._flags if not f.is_cpu), self._flags[0].device)
        flags = torch.cat([f.to(device, non_blocking=True) for f in self._flags])
        report = functools.partial(messages.report_flagged, table.backend.caller, findings)
        # The processes of a job have to raise in the same call.
        if when_known(flags, report, in_job=table.has_remote_lanes):
            return None
        errors = [flag for flag, (rule, _) in zip(flags, findings) if rule in messages.ERRORS]
        return torch.stack(errors).any() if errors else None


def _write(entry: Entry, value: Tensor, written: bool) -> None:
    """Give the target its merged value. It gets a new version only if a lane's copy had one."""
    target = entry.target
    same_form = (value.shape, value.dtype) == (target.shape, target.dtype)
    with torch.inference_mode() if target.is_inference() else _NO_CONTEXT:
        # A replaced weight gets new memory, because a graph may have saved an alias of the old.
        if not same_form or entry.replaced:
            target.data = value.clone()
        elif written:
            target.copy_(value)
            allow_new_version(target)
        elif 0 not in target.stride():  # Nothing can have been written to an expanded tensor.
            target.data.copy_(value)
