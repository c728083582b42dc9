"""Before the first map, check that torch still works as fpar expects, and install the patches."""

from __future__ import annotations

import threading

from fpar._torch import checks, transforms
from fpar._torch.compatibility import reporting_changes
from fpar._torch.patches import (
    checkpoint_draws,
    forward_mode,
    functional_call,
    module_hooks,
    random_ops,
    random_state,
    shared_compiles,
)

_PATCHES = checkpoint_draws, forward_mode, functional_call, module_hooks, random_ops, random_state
_lock = threading.Lock()
_ready = False


def prepare() -> None:
    """Get torch ready for lanes. Call this before every map, not only the first.

    The program may import the compiler at any time, and it is patched at the next map after that.
    """
    if not _ready:
        _check_and_install()
    shared_compiles.install_if_imported()


def _check_and_install() -> None:
    global _ready
    with _lock, reporting_changes():
        if _ready:
            return
        checks.run(checks.BEFORE_PATCHING)
        with transforms.untransformed():
            for patch in _PATCHES:
                patch.install()
        checks.run(checks.AFTER_PATCHING)
        _ready = True
