"""Patch `__call__` on chosen classes of Module, for as long as some context needs it.

Unlike the other patches, this one is not installed before the first lane, and it is removed again.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from fpar._torch.compiling import never_compiled
from fpar._torch.here import here

_Method = Callable[..., Any]


class CallOverrides:
    """The classes whose `__call__` is overridden, with a count of the contexts that need each.

    Args:
        dispatch: In a lane, an overridden `module(*args, **kwargs)` becomes
            `dispatch(module, run, *args, **kwargs)`, where `run` makes the original call.
    """

    def __init__(self, dispatch: _Method) -> None:
        self.count = 0  # The number of open contexts. torch.compile guards on this.
        self._dispatch = dispatch
        self._lock = threading.Lock()
        self._users: Counter[type] = Counter()
        # The `__call__` that each class defines itself, or None if it inherits one.
        self._originals: dict[type, _Method | None] = {}

    def add(self, classes: Sequence[type]) -> None:
        """Override `__call__` on these classes, until a matching `remove`."""
        with self._lock:
            self.count += 1
            self._users.update(classes)
            for cls in classes:
                if cls not in self._originals:
                    original = self._originals[cls] = vars(cls).get("__call__")
                    _set_call(cls, _override(cls, original, self._dispatch))

    def remove(self, classes: Sequence[type]) -> None:
        """Restore `__call__` on those of the classes that no other context needs."""
        with self._lock:
            self.count -= 1
            self._users -= Counter(classes)
            for cls in classes:
                if cls not in self._users:
                    _set_call(cls, self._originals.pop(cls))


def _set_call(cls: Any, method: _Method | None) -> None:
    if method is None:
        del cls.__call__
    else:
        cls.__call__ = method


# torch.compile guards on the function's identity, so a new function would cause a recompilation.
@functools.lru_cache(maxsize=64)
def _override(cls: Any, original: _Method | None, dispatch: _Method) -> _Method:
    @never_compiled
    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = super(cls, self).__call__ if original is None else functools.partial(original, self)
        if here.lane is None and not here.replaying:
            return run(*args, **kwargs)
        return dispatch(self, run, *args, **kwargs)

    return __call__
