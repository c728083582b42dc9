"""The error that fpar raises when a private part of torch is not as it expects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

# What Python raises when a name is gone or a signature has changed.
SIGNS_OF_CHANGE = (AttributeError, ImportError, LookupError, TypeError)


class CheckFailed(Exception):
    """A private part of torch still exists, but it behaves differently."""


def require(condition: object, problem: str) -> None:
    """Raise `CheckFailed` with `problem` as its message, unless `condition` holds."""
    if not condition:
        raise CheckFailed(problem)


@contextlib.contextmanager
def reporting_changes() -> Iterator[None]:
    """Turn the errors that a changed torch causes into one that names the version and a remedy."""
    try:
        yield
    except (CheckFailed, *SIGNS_OF_CHANGE) as error:
        raise RuntimeError(
            f"fpar relies on a detail of torch that torch {torch.__version__} has changed "
            f"({error}). Upgrade fpar, or install a torch that its docs list as tested."
        ) from error
