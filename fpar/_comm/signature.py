"""What a lane says that it is doing at a collective, and the errors for lanes that disagree."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

_SAME_ORDER = "Every lane must make the same collective calls in the same order, in backward too."


class Signature(NamedTuple):
    """A description of one collective call. Every lane that takes part must give the same one."""

    action: str
    leaves: tuple[tuple[Any, ...], ...] = ()  # The path, dtype and shape of each.

    def renamed(self, action: str) -> Signature:
        return Signature(action, self.leaves)

    def without_shapes(self) -> Signature:
        return Signature(self.action, tuple([leaf[:2] for leaf in self.leaves]))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.300}"


def describe_absence(waiter: int, signature: Signature, absent: int, error: str | None) -> str:
    """The message for a lane that waits for one that has returned, or has raised `error`."""
    why = f"returned without it. {_SAME_ORDER}" if error is None else f"raised {error}"
    return f"lane {waiter} called {signature.action}, but lane {absent} {why}"


def describe_deadlock(waits: Iterable[tuple[int, str]]) -> str:
    """The message for lanes that wait for each other in different groups, given their actions."""
    doing = [f"lane {lane} called {action}" for lane, action in sorted(waits)]
    return f"the lanes wait for each other on different axes: {', '.join(doing[:8])}. {_SAME_ORDER}"


def describe_mismatch(a: int, ours: Signature, b: int, theirs: Signature) -> str:
    """The message for two lanes whose signatures differ."""
    if a > b:
        return describe_mismatch(b, theirs, a, ours)
    if ours.action != theirs.action:
        return f"lane {a} called {ours.action}, but lane {b} called {theirs.action}. {_SAME_ORDER}"
    odd = [
        ", ".join([_describe_leaf(*leaf) for leaf in one.leaves if leaf not in other.leaves][:4])
        for one, other in ((ours, theirs), (theirs, ours))
    ]
    return (
        f"{ours.action}: lane {a} has {odd[0] or 'no such leaf'}, but lane {b} has "
        f"{odd[1] or 'no such leaf'}. Every lane must pass the same structure, shapes and dtypes."
    )


def _describe_leaf(path: str, dtype: Any, shape: Any = None) -> str:
    return f"{path} as {dtype!s:.80}" + ("" if shape is None else f" of shape {tuple(shape)}")
