"""The warnings and errors for Module state that differs from what one device would have left.

Each kind of problem is a `Rule`: a function from the names of the tensors to the message. The rules
in `ERRORS` raise, and the others warn.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

from torch.utils.weak import WeakIdKeyDictionary

from fpar._alerts import collected, state_error, warn
from fpar._lanes.state.entry import Entry, Rule
from fpar._torch.modules.labels import Label

Finding = tuple[Rule, Label]

_WHOLE_BATCH = (
    "To get the one-device result, call under fpar.whole_batch(module), with the Module that makes "
    "the update."
)
_MOST_NAMED = 8  # A message names at most this many tensors.
# For each Module, the rules and tensor names that have had a warning. Each gets only one.
_warned = WeakIdKeyDictionary()


def differs(names: str) -> str:
    return (
        f"the lanes gave different values to {names}. The Module gets their mean, which suits a "
        f"moving average, but not a count, a maximum or a row write. {_WHOLE_BATCH}"
    )


def conflicts(names: str) -> str:
    return f"the lanes wrote different values to {names}, so no state was changed. {_WHOLE_BATCH}"


def accumulates(names: str) -> str:
    return (
        f"each lane updated {names} from its own rows, and the Module keeps only one lane's value. "
        f"{_WHOLE_BATCH}"
    )


def resized(names: str) -> str:
    return (
        f"the lanes gave different shapes or dtypes to {names}, so their values cannot be merged. "
        f"If it is a cache, register it with persistent=False. {_WHOLE_BATCH}"
    )


def dropped(names: str) -> str:
    return (
        f"the Module registered {names} as it ran, which it does not keep, since each lane made "
        f"its own. If it is a cache, register it with persistent=False. {_WHOLE_BATCH}"
    )


def repeated(names: str) -> str:
    return (
        f"with micro_batch, every micro-batch updates {names} in turn, where one device would "
        "update it once. Leave micro_batch out, or make the update outside fn."
    )


def written_by_kernel(names: str) -> str:
    return (
        f"a kernel wrote to {names}, which the lanes share, so each lane's write was applied. "
        "Register it as a buffer."
    )


def diverged(names: str) -> str:
    return (
        f"the processes wrote different values to {names}, and each may have kept its own. "
        f"{_WHOLE_BATCH}"
    )


def drifts(names: str) -> str:
    return (
        f"the replicas of {names} differ, since each lane updates its own, and a lane that is "
        f"skipped for want of rows updates none. Pass plain tensors instead of Shards. "
        f"{_WHOLE_BATCH}"
    )


def repeated_unevenly(names: str) -> str:
    return f"the lanes ended with different values, so no state was changed: {repeated(names)}"


ERRORS = (conflicts, diverged, repeated_unevenly, resized, written_by_kernel)


def rule_for(rule: Rule, entry: Entry) -> Rule:
    """Return the rule to report for an entry. For `differs`, that depends on the kind of tensor."""
    if rule is not differs:
        return rule
    if entry.if_different is not None:
        return entry.if_different
    return rule if entry.label.kind == "buffer" else conflicts


def is_worth_checking(rule: Rule, entry: Entry) -> bool:
    """Return whether finding this problem would lead to a warning or an error."""
    return not entry.label.is_norm_statistic and _is_new(rule_for(rule, entry), entry.label)


def _is_new(rule: Rule, label: Label) -> bool:
    return collected.get() is not None or (rule, label.key) not in _warned.get(label.owner, ())


def report_flagged(caller: str, findings: list[Finding], flags: list[bool], late: bool) -> None:
    """Report the findings whose flags are set."""
    report(caller, compress(findings, flags), late)


def report(caller: str, findings: Iterable[Finding], late: bool) -> None:
    """Raise for the first kind of error, or else give one warning of each kind.

    `late` means that the findings are from an earlier call, whose device has only now finished.
    """
    labels: dict[Rule, list[Label]] = {}
    for rule, label in findings:
        if _is_new(rule, label):
            labels.setdefault(rule, []).append(label)
    start = f"{caller}: in an earlier call, " if late else f"{caller}: "
    for rule in sorted(labels, key=lambda rule: rule not in ERRORS):
        message = start + rule(_names(labels[rule]))
        if rule in ERRORS:
            raise state_error(message)
        warn(message)
        for label in labels[rule] if collected.get() is None else ():
            _warned.setdefault(label.owner, set()).add((rule, label.key))


def _names(labels: list[Label]) -> str:
    names = sorted(set(map(str, labels)))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def changed_in_some(caller: str, name: str) -> RuntimeError:
    """Return the error for a tensor that only some of a job's processes have changed."""
    return state_error(f"{caller}: {conflicts(name)}")


def check_pairing(caller: str, buffers: Sequence[list[str]], split: Sequence[list[str]]) -> None:
    """Raise unless the tensors that a job's processes have changed can be matched with each other.

    For each process, `buffers` describes the buffers that it used, and `split` names the changed
    tensors of which it had only some rows.
    """
    for lane, theirs in enumerate(buffers):
        if theirs != buffers[0]:
            raise RuntimeError(
                f"{caller}: lane 0 used the buffers {buffers[0]!s:.200}, but lane {lane} used "
                f"{theirs!s:.200}. Across processes, lanes that update buffers must all run the "
                "same Modules in the same order."
            )
    if names := [name for own in split for name in own]:
        raise RuntimeError(
            f"{caller}: the Module updated {names[0]}, which was split over the processes, so none "
            "of them could update all of it. Pass it as Shards, from fpar.scatter."
        )
