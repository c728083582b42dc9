"""Mark what the caller and the lanes are doing, for whoever is listening."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any, Literal

Kind = Literal["call", "move", "compute", "wait"]
_NOTHING = contextlib.nullcontext()


def span(kind: Kind, name: str, lane: Any = None) -> AbstractContextManager[Any]:
    """Time a stretch of a lane's work, or of the caller's if `lane` is None."""
    return _NOTHING
