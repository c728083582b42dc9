"""Recognise torch's optimizers as a caller."""

from __future__ import annotations

import sys


def called_by_optimizer() -> bool:
    """Whether the function that calls this was called by an optimizer that is reading `params`."""
    return sys._getframe(2).f_globals.get("__name__") == "torch.optim.optimizer"
